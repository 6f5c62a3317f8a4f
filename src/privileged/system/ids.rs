//! A range of host ids for each system session, and the user namespace that maps it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use caps::CapSet;
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::unistd::{Uid, seteuid};

use crate::config;
use crate::ipc::channel::Channel;
use crate::ipc::layout::SYSTEM_IDS;
use crate::privileged::uids::{lock_range, open_lock_file, write_maps};
use crate::sys;

/// The ids of a session, as the spawner's user namespace numbers them.
#[derive(Clone, Copy, PartialEq)]
pub struct IdRange {
    /// The first of those for its users and groups.
    pub root: u32,
    /// It is not mapped, so no program can take it.
    pub init: u32,
}

/// Without root, every session has the user's subordinate ids, and its init has the user's own.
pub const SUBORDINATE: IdRange = IdRange { root: 1, init: 0 };

pub struct IdRanges {
    first: u32,
    count: u32,
    /// Ranges are taken in turn, so each rests while the kernel finishes with a dead jail.
    next: u32,
}

impl IdRanges {
    pub fn new(config: &config::System) -> Self {
        Self { first: config.uid_base.get(), count: config.uid_ranges.get(), next: 0 }
    }

    /// Also returns the lock by which all daemons of the host know that it is taken.
    pub fn take(&mut self) -> io::Result<(IdRange, File)> {
        let lock = open_lock_file()?;
        for _ in 0..self.count {
            let root = self.first + self.next * (SYSTEM_IDS + 1);
            self.next = (self.next + 1) % self.count;
            if lock_range(&lock, root, SYSTEM_IDS + 1)? {
                return Ok((IdRange { root, init: root + SYSTEM_IDS }, lock));
            }
        }
        Err(Errno::EAGAIN.into())
    }
}

impl IdRange {
    /// Makes the session's user and network namespaces, through a short-lived child. `/proc` must be that of our pid namespace.
    /// `maps` are those for uids and gids, if they are not the session's whole range.
    pub fn make_namespaces(self, maps: Option<[String; 2]>) -> io::Result<[OwnedFd; 2]> {
        let (ours, theirs) = Channel::pair()?;
        // The kernel counts a namespace's processes, watches and signals against its creator, who alone may enter it.
        seteuid(self.init.into())?;
        raise_capabilities()?;
        let child = sys::process::fork(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET, None, || {
            let own = ["/proc/self/ns/user", "/proc/self/ns/net"].map(File::open);
            let _ = theirs.send_bytes(b"!", &own.iter().flatten().map(AsFd::as_fd).collect::<Vec<_>>());
            i32::from(theirs.receive_bytes(&mut [0]).is_err())
        })?;
        drop(theirs);
        seteuid(Uid::from_raw(0))?;
        let [uids, gids] = maps.unwrap_or([(); 2].map(|()| format!("0 {} {SYSTEM_IDS}", self.root)));
        write_maps(child, &uids, &gids)?;
        let (_, namespaces) = ours.receive_bytes(&mut [0])?;
        ours.send_bytes(b"!", &[])?;
        sys::process::reap(true);
        Ok(namespaces.try_into().map_err(|_| Errno::EMFILE)?)
    }
}

/// A change of uid lowers them.
pub fn raise_capabilities() -> nix::Result<()> {
    caps::read(None, CapSet::Permitted)
        .and_then(|all| caps::set(None, CapSet::Effective, &all))
        .map_err(|_| Errno::last())
}
