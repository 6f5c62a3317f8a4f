//! Files of the host that stay open for as long as a catalog is in use.

use std::fmt::Debug;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::fcntl::{AtFlags, OFlag, open};
use nix::sys::stat::{Mode, fstatat};
use serde::{Deserialize, Serialize};

use crate::sys::lock::lock;

/// A descriptor that the keeper opens and the server keeps. It travels beside the catalog's text.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Held {
    #[serde(skip)]
    fd: Mutex<Option<OwnedFd>>,
}

impl Held {
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd: Some(fd).into() }
    }

    pub fn replace(&self, fd: Option<OwnedFd>) -> Option<OwnedFd> {
        std::mem::replace(&mut lock(&self.fd), fd)
    }

    /// A path that leads to it in this process, whatever the permissions of the folders above.
    pub fn path(&self) -> Option<PathBuf> {
        let fd = lock(&self.fd);
        Some(format!("/proc/self/fd/{}", fd.as_ref()?.as_raw_fd()).into())
    }

    pub fn duplicate(&self) -> Option<OwnedFd> {
        lock(&self.fd).as_ref()?.try_clone().ok()
    }
}

/// A program on the host. Its folder is held open, because the server may not be let into the folders above that.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostProgram {
    pub(super) folder: Held,
    name: String,
}

impl HostProgram {
    pub fn open(path: &Path) -> Option<Self> {
        let folder = open(path.parent()?, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        Some(Self { folder: Held::new(folder), name: path.file_name()?.to_str()?.into() })
    }

    /// Changes when the program is upgraded.
    pub fn identity(&self) -> Option<impl Debug + use<>> {
        let folder = lock(&self.folder.fd);
        let file = fstatat(folder.as_ref()?, self.name.as_str(), AtFlags::empty()).ok()?;
        Some((file.st_ino, file.st_size, file.st_ctime, file.st_ctime_nsec))
    }
}
