//! The folder of environments. An environment appears in it whole or not at all, and leaves it the same way.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Gid, Uid};

use crate::config::environment::{FILES, RECORD, RECORD_VERSION, Record, is_name};

/// The record's name until the environment is whole.
const UNFINISHED: &str = "unfinished";
/// Starts the name of a folder that is no environment any more.
const REMOVED: &str = ".removed-";

pub struct Store {
    pub dir: PathBuf,
}

impl Store {
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            is_name(name),
            "{name:?} cannot be a name: use up to 64 letters, digits and ._+-, and start with a letter or digit"
        );
        Ok(self.dir.join(name))
    }

    /// `fill` gets an empty folder for the files, which nobody else can reach meanwhile.
    pub fn create(&self, name: &str, fill: impl FnOnce(&Path) -> Result<Record>) -> Result<Record> {
        let folder = self.folder(name)?;
        self.sweep();
        let made =
            fs::create_dir_all(&self.dir).and_then(|()| fs::DirBuilder::new().mode(0o700).create(&folder));
        if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            ensure!(folder.join(RECORD).exists(), "{} is being made, or is not nscell's", folder.display());
            bail!("the environment {name} exists; `nscell env remove {name}` removes it");
        }
        made.with_context(|| format!("cannot create {}", folder.display()))?;
        let make = || -> Result<Record> {
            let lock = File::open(&folder)?;
            lock.lock()?;
            File::create(folder.join(UNFINISHED))?;
            let files = folder.canonicalize()?.join(FILES);
            fs::create_dir(&files)?;
            let record = Record { version: RECORD_VERSION, made_at: files.clone(), ..fill(&files)? };
            take_over(&files).context("cannot set the files' owner and permissions")?;
            fs::write(folder.join(UNFINISHED), serde_json::to_string_pretty(&record)? + "\n")?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            fs::rename(folder.join(UNFINISHED), folder.join(RECORD))?;
            Ok(record)
        };
        make().inspect_err(|_| _ = delete(&folder))
    }

    /// Takes the environment out of the list, and returns where its files are until [`Self::sweep`] deletes them.
    pub fn remove(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder(name)?;
        ensure!(folder.join(RECORD).exists(), "there is no environment {name} in {}", self.dir.display());
        let aside = self.dir.join(format!("{REMOVED}{name}-{:08x}", getrandom::u32().unwrap_or_default()));
        fs::rename(&folder, &aside).with_context(|| format!("cannot remove {}", folder.display()))?;
        Ok(aside)
    }

    /// Deletes what a killed command left, and removed environments that no daemon uses any more.
    pub fn sweep(&self) {
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let folder = entry.path();
            let locked = match entry.file_name().to_string_lossy().starts_with(REMOVED) {
                true => folder.join(RECORD),
                false if folder.join(UNFINISHED).is_file() => folder.clone(),
                false => continue,
            };
            let lock = File::open(&locked);
            // It may have been finished since the look above.
            let is_whole = || locked == folder && folder.join(RECORD).exists();
            if lock.as_ref().map_or(true, |file| file.try_lock().is_ok()) && !is_whole() {
                let _ = delete(&folder);
            }
        }
    }
}

/// Makes everything the command's own, readable by all and writable by nobody else. No link is followed.
fn take_over(top: &Path) -> std::io::Result<()> {
    let uid = Uid::effective().as_raw();
    let gid = Gid::effective().as_raw();
    let mut left = vec![top.to_owned()];
    while let Some(path) = left.pop() {
        let found = path.symlink_metadata()?;
        std::os::unix::fs::lchown(&path, Some(uid), Some(gid))?;
        if found.is_dir() || found.is_file() {
            let runs = found.is_dir() || found.permissions().mode() & 0o111 != 0;
            fs::set_permissions(&path, Permissions::from_mode(if runs { 0o755 } else { 0o644 }))?;
        } else if !found.is_symlink() {
            fs::remove_file(&path)?;
        }
        if found.is_dir() {
            for entry in fs::read_dir(&path)? {
                left.push(entry?.path());
            }
        }
    }
    Ok(())
}

pub fn delete(folder: &Path) -> std::io::Result<()> {
    // An image may have folders that their owner cannot write to.
    fs::remove_dir_all(folder).or_else(|_| take_over(folder).and_then(|()| fs::remove_dir_all(folder)))
}
