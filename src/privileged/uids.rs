//! Host uids: a block for each daemon, and from it one for each live jail.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::config;
use crate::ipc::memory_file::memory_file;

/// Each byte stands for one uid, and a daemon holds a lock on those that it uses.
const LOCK_FOLDER: &str = "/run/nscell";
const LOCK_FILE: &str = "/run/nscell/uids.lock";
/// How many daemons can run side by side.
const BLOCKS: u32 = 1024;

/// The first uid is the server's, the second the spawners', and the rest are for jails. Gids are the same numbers.
pub struct UidBlock {
    first: u32,
    count: u32,
    pub lock: File,
    /// After a reload, old and new spawners have the same uids. Each locks a byte of this for each of its jails.
    pub in_use: File,
}

impl UidBlock {
    pub fn claim(wanted: &config::Uids) -> Result<Self> {
        let lock = open_lock_file().with_context(|| format!("cannot open {LOCK_FILE}"))?;
        let count = wanted.count;
        let starts = (0..BLOCKS).map_while(|block| wanted.base.get().checked_add(block.checked_mul(count)?));
        for first in starts.take_while(|first| first.checked_add(count).is_some()) {
            if lock_range(&lock, first, count).with_context(|| format!("cannot lock {LOCK_FILE}"))? {
                return Ok(Self { first, count, lock, in_use: memory_file()? });
            }
        }
        bail!("other daemons hold every block of {count} uids from {} on", wanted.base)
    }

    pub fn server(&self) -> u32 {
        self.first
    }

    pub fn spawner(&self) -> u32 {
        self.first + 1
    }

    /// The id map of spawner number `index` of `total`, and the uids for its jails.
    /// Inside, the spawner is 0 and its jails count from 1.
    pub fn share(&self, index: usize, total: usize) -> Result<(String, UidPool<'_>)> {
        let count = (self.count - 2) / total as u32;
        anyhow::ensure!(count > 0, "uids.count is too low for {total} spawners");
        let first = self.first + 2 + index as u32 * count;
        let pool = UidPool { in_use: Some(&self.in_use), first, count, ..UidPool::default() };
        Ok((format!("0 {} 1\n1 {first} {count}\n", self.spawner()), pool))
    }
}

pub fn open_lock_file() -> std::io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(LOCK_FOLDER)?;
    File::options().append(true).create(true).mode(0o600).open(LOCK_FILE)
}

/// Takes `count` uids for as long as `lock` is open. Says whether they were free.
pub fn lock_range(lock: &File, first: u32, count: u32) -> nix::Result<bool> {
    match fcntl(lock, FcntlArg::F_OFD_SETLK(&bytes(libc::F_WRLCK, first, count))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        locked => locked.map(|_| true),
    }
}

fn bytes(kind: libc::c_int, first: u32, count: u32) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: first.into(), l_len: count.into(), l_pid: 0 }
}

/// A spawner's uids, as its own user namespace numbers them.
#[derive(Default)]
pub struct UidPool<'a> {
    /// Absent without root, when every jail has uid 0.
    in_use: Option<&'a File>,
    /// What uid 1 is on the host.
    first: u32,
    count: u32,
    last_new: u32,
    returned: VecDeque<u32>,
}

impl UidPool<'_> {
    pub fn take(&mut self) -> Option<u32> {
        // A uid rests for a while, as the kernel finishes with a dead jail in the background.
        const RESTING: usize = 256;
        let Some(in_use) = self.in_use else { return Some(0) };
        let mut others = Vec::new();
        let found = loop {
            let uid = if self.returned.len() > RESTING || self.last_new == self.count {
                self.returned.pop_front()
            } else {
                self.last_new += 1;
                Some(self.last_new)
            };
            match uid {
                Some(uid) if !self.lock(in_use, libc::F_WRLCK, uid) => others.push(uid),
                _ => break uid,
            }
        };
        self.returned.extend(others);
        found
    }

    pub fn give_back(&mut self, uid: u32) {
        if let Some(in_use) = self.in_use {
            self.lock(in_use, libc::F_UNLCK, uid);
            self.returned.push_back(uid);
        }
    }

    /// This kind of lock is the process's own, though all spawners share the open file.
    fn lock(&self, in_use: &File, kind: libc::c_int, uid: u32) -> bool {
        fcntl(in_use, FcntlArg::F_SETLK(&bytes(kind, self.first + uid - 1, 1))).is_ok()
    }
}

/// Writes the uid and gid maps of the user namespace that `process` (a pid, or `self`) has just made.
pub fn write_maps(process: impl std::fmt::Display, uids: &str, gids: &str) -> std::io::Result<()> {
    fs::write(format!("/proc/{process}/uid_map"), uids)?;
    fs::write(format!("/proc/{process}/gid_map"), gids)
}
