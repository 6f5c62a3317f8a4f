//! Copying mounts, and attaching the copies.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, mkdirat, mknodat, openat2};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

/// For an argument of `mount` that is left out.
pub const NONE: Option<&str> = None;

/// A detached copy of the mount at `path`.
pub fn copy_mount(path: &Path, with_those_beneath: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, with_those_beneath);
    Ok(open_tree(CWD, path, flags)?)
}

pub fn attach(mount: impl AsFd, target: &Path) -> io::Result<()> {
    Ok(move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// A detached copy of `path` in `folder`. No link is followed on the way, and no other mount is entered.
pub fn copy_beneath(folder: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let source = openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?;
    Ok(open_tree(
        source,
        "",
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH,
    )?)
}

/// As [`attach`], but makes the mount point. Links on the way cannot lead off the root's own file system.
pub fn attach_making(mount: OwnedFd, target: &Path) -> io::Result<()> {
    let resolve = ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    let open = |path: &Path| openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(&mount)?.st_mode).is_dir();
    let mut path = PathBuf::from("/");
    let mut reached = open("/".as_ref())?;
    for name in target.iter().skip(1) {
        path.push(name);
        // If it is there already, opening it decides.
        let _ = match is_folder || path != target {
            true => mkdirat(&reached, name, Mode::from_raw_mode(0o755)),
            false => mknodat(&reached, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
        };
        reached = open(&path)?;
    }
    Ok(move_mount(
        mount,
        "",
        reached,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )?)
}
