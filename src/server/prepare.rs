//! What a runtime builds once to speed up later runs, such as precompiled headers.
//!
//! The command comes from the runtime's definition and gets nothing of a request's. It runs in a jail, and the
//! server copies what it made into a folder that every jail can read and none can write.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};

use super::compile::Tool;
use super::peer::Asker;
use super::plan::normalise;
use super::{Daemon, lock};
use crate::jail::BUILD;
use crate::runtime::Runtime;
use crate::runtime::command::Variables;

const TIME_LIMIT_MS: u64 = 600_000;

pub struct Prepared {
    folder: OwnedFd,
    uses: Mutex<HashMap<String, u64>>,
}

impl Prepared {
    pub fn new(folder: OwnedFd) -> Self {
        Self { folder, uses: Mutex::default() }
    }

    /// Starts the runtime's `prepare` in the background on its first use. Runs do without it meanwhile.
    pub fn start_once(&'static self, daemon: &'static Daemon, runtime: &'static Runtime) {
        if runtime.definition.prepare.is_empty() {
            return;
        }
        // A private daemon may never see a second run.
        let due = 1 + u64::from(daemon.private);
        if *lock(&self.uses).entry(runtime.name.clone()).and_modify(|uses| *uses += 1).or_insert(1) == due {
            tokio::spawn(async move {
                match self.prepare(daemon, runtime).await {
                    Ok(()) => tracing::info!(runtime = %runtime.name, "prepared"),
                    Err(error) => {
                        tracing::warn!(runtime = %runtime.name, cause = format!("{error:#}"), "cannot prepare; runs will be slower")
                    }
                }
            });
        }
    }

    async fn prepare(&self, daemon: &'static Daemon, runtime: &Runtime) -> Result<()> {
        let (bounds, asker) = (daemon.tool_bounds(TIME_LIMIT_MS), Asker::internal());
        let argv = Variables::new(runtime, &bounds).expand(&runtime.definition.prepare);
        let grant = daemon.scheduler.admit(&asker, bounds.memory_mb).await.context("cancelled")?;
        let outcome = Tool { runtime, argv, bounds, inputs: None }
            .run(daemon, grant, &asker)
            .await?
            .context("cancelled")?;
        let succeeded = outcome.cause.is_none() && outcome.status.is_some_and(|status| status.success());
        anyhow::ensure!(succeeded, "{:.500}", String::from_utf8_lossy(&outcome.stderr.kept));

        let folder = PathBuf::from(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        let (unfinished, finished) = (folder.join(format!(".{}", runtime.name)), folder.join(&runtime.name));
        tokio::task::spawn_blocking(move || {
            store(outcome.files, &unfinished, bounds.disk_mb << 20)?;
            Ok(fs::rename(unfinished, finished)?)
        })
        .await?
    }
}

fn store(files: Vec<(String, File)>, folder: &Path, mut room: u64) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (path, file) in files {
        let relative = path
            .strip_prefix(BUILD)
            .and_then(|rest| rest.strip_prefix('/'))
            .context("a file is outside the build folder")?;
        let target = folder.join(normalise(relative)?);
        anyhow::ensure!(file.metadata()?.is_file(), "not a regular file");
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        room -= io::copy(&mut file.take(room), &mut File::create(target)?)?;
    }
    Ok(())
}
