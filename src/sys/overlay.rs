//! Mounting layers of files as one tree.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;
use nix::unistd::{Uid, chdir, fchdir};

/// Only the host's own root may use overlayfs's `trusted` attributes. Everybody else's are named `user`.
pub fn is_host_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    Uid::effective().is_root() && map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// The attribute of a folder that hides what lower layers have in its place.
pub fn opaque_mark() -> &'static str {
    static IS_HOST_ROOT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(is_host_root);
    if *IS_HOST_ROOT { "trusted.overlay.opaque" } else { "user.overlay.opaque" }
}

/// A mounted tree, in which set-id bits and devices do nothing. Dropping it unmounts it.
pub struct Overlay(OwnedFd);

fn handle(path: &Path) -> nix::Result<OwnedFd> {
    open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
}

impl Overlay {
    /// `target` is an empty folder, and `layers` has the lowest first. `data` holds the content of their stubs, if it
    /// exists. `writable` is the folder for changes and overlayfs's work folder; changes are not synced.
    pub fn mount(
        target: &Path,
        layers: &[PathBuf],
        data: &Path,
        writable: Option<[&Path; 2]>,
    ) -> nix::Result<Self> {
        // The options must fit in a page, so each folder is named by the number of a descriptor.
        let mut handles = Vec::new();
        let mut name = |path: &Path| -> nix::Result<String> {
            let fd = handle(path)?;
            let number = fd.as_raw_fd().to_string();
            handles.push(fd);
            Ok(number)
        };
        let lower = layers.iter().rev().map(PathBuf::as_path).chain([target]).map(&mut name);
        let mut options = format!("index=off,lowerdir={}", lower.collect::<Result<Vec<_>, _>>()?.join(":"));
        options += &match is_host_root() {
            true if data.exists() => format!("::{},redirect_dir=on,metacopy=on", name(data)?),
            true => ",redirect_dir=on,metacopy=off".into(),
            false => ",userxattr".into(),
        };
        let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        match writable {
            Some([upper, work]) => {
                options += &format!(",upperdir={},workdir={},volatile", name(upper)?, name(work)?)
            }
            None => flags |= MsFlags::MS_RDONLY,
        }
        let before = handle(".".as_ref()).or_else(|_| handle("/".as_ref()))?;
        let point = name(target)?;
        chdir("/proc/self/fd")?;
        let mounted = mount(Some("nscell"), point.as_str(), Some("overlay"), flags, Some(options.as_str()));
        fchdir(before).or_else(|_| chdir("/"))?;
        mounted.and_then(|()| handle(target)).map(Self)
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        let _ = umount2(format!("/proc/self/fd/{}", self.0.as_raw_fd()).as_str(), MntFlags::MNT_DETACH);
    }
}
