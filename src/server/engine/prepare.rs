//! What a runtime builds once to speed up later runs, such as precompiled headers.
//!
//! The command comes from the runtime's definition and gets nothing of a request's. It runs in a jail, and the
//! server copies what it made into a folder that every jail can read and none can write.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_util::sync::CancellationToken;

use super::context::Engine;
use super::facts::ReturnedFile;
use super::judge::EarlyEnd;
use super::plan::Plan;
use super::tool::{Finished, Tool};
use crate::ipc::layout::BUILD;
use crate::languages::Runtime;
use crate::protocol::Status;
use crate::server::clients::peer::Caller;
use crate::server::util::lock;

const TIME_LIMIT_MS: u64 = 600_000;

/// Starts the runtime's `prepare` in the background when a program first needs it. The token is cancelled once that
/// has ended, well or badly.
pub fn start(engine: &Arc<Engine>, plan: &Plan, optimize: bool) -> Option<CancellationToken> {
    let runtime = plan.runtime.filter(|_| plan.reading.needs_prepare)?;
    let mut all = lock(&engine.prepared.uses);
    let (uses, ended) = all.entry(runtime.prepared_name(optimize)).or_default();
    *uses += 1;
    // A private daemon may never see a second run.
    let due = 1 + u64::from(engine.private);
    if *uses == due {
        let ended = ended.clone().drop_guard();
        let engine = engine.clone();
        let environment = runtime.environment.clone();
        let language = runtime.name.clone();
        tokio::spawn(async move {
            let is_it = |runtime: &&Runtime| runtime.environment == environment && runtime.name == language;
            let Some(runtime) = engine.catalog.all_runtimes().find(is_it) else { return };
            match prepare(&engine, runtime, optimize).await {
                Ok(()) => tracing::info!(runtime = %runtime.name, "prepared"),
                Err(error) => {
                    let cause = format!("{error:#}");
                    tracing::warn!(runtime = %runtime.name, cause, "cannot prepare; runs will be slower")
                }
            }
            drop(ended);
        });
    }
    (*uses >= due).then(|| ended.clone())
}

async fn prepare(engine: &Arc<Engine>, runtime: &Runtime, optimize: bool) -> Result<()> {
    let tool = Tool::new(engine, runtime, TIME_LIMIT_MS, None);
    let argv = tool.variables(optimize).expand(&runtime.definition.prepare);
    let Finished { result, products, .. } =
        tool.run(argv, &Caller::internal()).await.map_err(EarlyEnd::into_error)?;
    ensure!(result.exit_code.is_some(), "it was stopped; see the limits under [compile]");
    ensure!(result.status == Status::Ok, "{:.500}", result.stderr);

    let handle = engine.prepared.folder.duplicate().context("cannot open the folder")?;
    let folder = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
    let name = runtime.prepared_name(optimize);
    let unfinished = folder.join(format!(".{name}"));
    let finished = folder.join(name);
    tokio::task::spawn_blocking(move || {
        store(products, &unfinished)?;
        Ok(fs::rename(unfinished, finished)?)
    })
    .await?
}

fn store(files: Vec<ReturnedFile>, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for ReturnedFile { path, data, executable } in files {
        let is_inside =
            |relative: &&Path| relative.components().all(|part| matches!(part, Component::Normal(_)));
        let relative = Path::new(&path).strip_prefix(BUILD).ok().filter(is_inside);
        let target = folder.join(relative.context("a file is outside the build folder")?);
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        let mode = if executable { 0o755 } else { 0o644 };
        File::options().write(true).create_new(true).mode(mode).open(target)?.write_all(&data)?;
    }
    Ok(())
}
