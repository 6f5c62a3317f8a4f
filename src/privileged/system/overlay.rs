//! The two kinds of overlay in a system session, and the id-mapped mounts beneath them. Paths are in the working directory.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::unistd::{setfsgid, setfsuid};

use super::ids::{IdRange, SUBORDINATE, raise_capabilities};
use crate::sys;
use crate::sys::mounts::{attach, copy_mount};

pub struct Mounter<'a> {
    pub ids: IdRange,
    /// The session's user namespace.
    pub users: BorrowedFd<'a>,
}

impl Mounter<'_> {
    /// Shows `source` at the new folder `name`, with what root owns on disk owned by the session's root, and so on.
    pub fn map(&self, source: &Path, name: &str) -> io::Result<()> {
        let copy = copy_mount(source, false)?;
        // Without root, the owners on disk are the session's already.
        if self.ids != SUBORDINATE {
            sys::disks::map_owners(copy.as_fd(), self.users, 0)?;
        }
        fs::create_dir(name)?;
        attach(copy, name.as_ref())
    }

    /// As [`Self::map`], for a folder of the host, of which even the session's root may read only what everybody may.
    ///
    /// Overlayfs reads its layers as whoever mounted it. That is an id which owns nothing and overrides no permission.
    pub fn map_public(&self, source: &Path, name: &str) -> io::Result<()> {
        self.map(source, &format!("{name}-all"))?;
        fs::create_dir(format!("{name}-empty"))?;
        fs::create_dir(name)?;
        with_file_id(self.ids.init, || {
            caps::set(None, CapSet::Effective, &[Capability::CAP_SYS_ADMIN].into())
                .map_err(|_| Errno::last())?;
            overlay(name.as_ref(), &format!("lowerdir={name}-all:{name}-empty"))
        })
    }

    /// Mounts `layers`, the highest first, at `target`. Changes go to the folder `number` of the disk.
    pub fn mount_writable(
        &self,
        layers: &str,
        number: usize,
        options: &str,
        target: &Path,
    ) -> io::Result<()> {
        let (upper, work) = (format!("own/{number}/upper"), format!("own/{number}/work"));
        // Only the host's root may have overlayfs note a renamed folder.
        let marks = if self.ids == SUBORDINATE { "userxattr" } else { "redirect_dir=on" };
        let changes = format!("upperdir={upper},workdir={work},{marks}");
        // Overlayfs makes its own files as whoever mounted it.
        self.as_root(|| {
            [upper, work].iter().try_for_each(fs::create_dir_all)?;
            overlay(target, &format!("lowerdir={layers},{changes},index=off,{options}"))
        })
    }

    /// Does `work` with the file ids of the session's root. An id-mapped mount takes no new file from any of the host's.
    pub fn as_root(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        with_file_id(self.ids.root, || {
            raise_capabilities()?;
            work()
        })
    }
}

fn overlay(target: &Path, options: &str) -> io::Result<()> {
    Ok(mount(Some("overlay"), target, Some("overlay"), MsFlags::MS_NODEV, Some(options))?)
}

fn with_file_id(id: u32, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    setfsgid(id.into());
    setfsuid(id.into());
    // These calls report no error, but they return the id that was in force.
    let is_set = setfsgid(id.into()).as_raw() == id && setfsuid(id.into()).as_raw() == id;
    let done = if is_set { work() } else { Err(Errno::EPERM.into()) };
    setfsuid(0.into());
    setfsgid(0.into());
    raise_capabilities()?;
    done
}
