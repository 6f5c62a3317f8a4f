//! Where the keeper leaves the roots that it has assembled, and how a spawner takes them from there.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{chdir, pivot_root};

use crate::config::roots::Root;
use crate::ipc::layout::PLACES;
use crate::sys::mounts::NONE;

/// Covered in the keeper's own mount namespace. Every host has it, and nothing is ever mounted from it.
pub const STAGE: &str = "/dev/pts";

pub fn staged(index: usize) -> PathBuf {
    Path::new(STAGE).join(index.to_string())
}

/// The targets of `root`'s mounts that scratch space would cover.
pub fn late_mounts(root: &Root) -> Vec<PathBuf> {
    let covered = |target: &&PathBuf| PLACES.iter().any(|(_, place)| target.starts_with(place));
    let targets: BTreeSet<_> = root.mounts.iter().map(|mount| mount.target()).filter(covered).collect();
    targets.into_iter().cloned().collect()
}

/// In a spawner: makes a mount namespace of each staged root, with nothing else in it, and stays in the last.
pub fn enter_each(count: usize) -> Result<Vec<OwnedFd>> {
    let own_namespace = || File::open("/proc/self/ns/mnt").map(OwnedFd::from);
    let stage = own_namespace()?;
    let enter = |index| -> Result<OwnedFd> {
        setns(&stage, CloneFlags::CLONE_NEWNS)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        let top = staged(index);
        // Mounts that came from the keeper are locked in place, and `pivot_root` needs one that is not.
        mount(Some(&top), &top, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
            .context("cannot mount the jail's root")?;
        // The kernel lets a jail mount its own /proc only where one is in full view. The jail's then covers this one.
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("proc"), &top.join("proc"), Some("proc"), flags, NONE).context("cannot mount /proc")?;
        chdir(&top)?;
        pivot_root(".", ".")
            .and_then(|()| umount2(".", MntFlags::MNT_DETACH))
            .context("cannot leave the host's root")?;
        chdir("/")?;
        Ok(own_namespace()?)
    };
    (0..count).map(enter).collect()
}
