//! Reads a jail's figures from its cgroups. Nothing inside the jail can touch them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use crate::host::Version;
use crate::ipc::handover::JailsFolders;
use crate::ipc::spawner::{JailId, Spec, cgroup_of};
use crate::server::util::lock;

#[derive(Clone)]
pub struct Meter {
    cgroups: &'static JailsFolders,
    id: JailId,
    spec: Spec,
    /// Files that have been read, since opening one costs more than reading it. A session keeps none: there can be many.
    open_files: Arc<Mutex<HashMap<&'static str, Arc<File>>>>,
}

/// Totals since the jail was built.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub oom_kills: u64,
    /// How often an overcommitted session has come up against its own memory limit.
    pub limit_hits: u64,
    pub refused_forks: u64,
    pub throttles: u64,
}

/// Whose memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Own,
    /// What overcommitted sessions have together.
    Shared,
    Host,
}

impl std::fmt::Display for Shortage {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Own => "the session's memory_mb was used up",
            Self::Shared => "the memory that overcommitted sessions share ran out (sessions.overcommit_mb)",
            Self::Host => "the host ran out of memory",
        })
    }
}

impl Counters {
    pub fn since(self, before: Self) -> Self {
        Self {
            oom_kills: self.oom_kills.saturating_sub(before.oom_kills),
            limit_hits: self.limit_hits.saturating_sub(before.limit_hits),
            refused_forks: self.refused_forks.saturating_sub(before.refused_forks),
            throttles: self.throttles.saturating_sub(before.throttles),
        }
    }
}

impl Meter {
    pub fn new(cgroups: &'static JailsFolders, id: JailId, spec: &Spec) -> Self {
        Self { cgroups, id, spec: *spec, open_files: Arc::default() }
    }

    fn v2(&self) -> bool {
        self.cgroups.version == Version::V2
    }

    fn open(&self, folder: &File, name: &'static str) -> io::Result<Arc<File>> {
        if let Some(file) = lock(&self.open_files).get(name) {
            return Ok(file.clone());
        }
        let path = format!("{}/{name}", cgroup_of(self.id));
        let file = Arc::new(
            openat(folder, path.as_str(), OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into(),
        );
        lock(&self.open_files).extend((!self.spec.session).then(|| (name, Arc::clone(&file))));
        Ok(file)
    }

    /// The number after `key` in a short file; with an empty key, the number that is the file.
    fn number(&self, folder: &File, file: &'static str, key: &str) -> io::Result<u64> {
        let mut buffer = [0; 1024];
        let length = self.open(folder, file)?.read_at(&mut buffer, 0)?;
        let text = std::str::from_utf8(&buffer[..length]).unwrap_or_default();
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The file for [`cpu_time::read`](crate::ipc::cpu_time::read).
    pub fn open_cpu_time(&self) -> io::Result<Arc<File>> {
        self.open(&self.cgroups.folders.cpu_time, if self.v2() { "cpu.stat" } else { "cpuacct.usage" })
    }

    pub fn oom_kills(&self) -> io::Result<u64> {
        self.number(
            &self.cgroups.folders.memory,
            if self.v2() { "memory.events" } else { "memory.oom_control" },
            "oom_kill ",
        )
    }

    fn limit_hits(&self) -> io::Result<u64> {
        let number = |file, key| self.number(&self.cgroups.folders.memory, file, key);
        if self.v2() {
            return number("memory.events", "oom ");
        }
        Ok(number("memory.failcnt", "")? + number("memory.memsw.failcnt", "").unwrap_or(0))
    }

    pub fn counters(&self) -> io::Result<Counters> {
        let folders = &self.cgroups.folders;
        Ok(Counters {
            oom_kills: self.oom_kills()?,
            limit_hits: if self.spec.overcommitted { self.limit_hits()? } else { 0 },
            refused_forks: self.number(&folders.pids, "pids.events", "max ")?,
            throttles: self
                .spec
                .milli_cpus
                .map_or(Ok(0), |_| self.number(&folders.cpu, "cpu.stat", "nr_throttled "))?,
        })
    }

    /// Only v2 tells it here.
    pub fn is_frozen(&self) -> io::Result<bool> {
        Ok(self.number(&self.cgroups.folders.memory, "cgroup.events", "frozen ")? == 1)
    }

    pub fn memory(&self) -> Option<u64> {
        let file = if self.v2() { "memory.current" } else { "memory.usage_in_bytes" };
        self.number(&self.cgroups.folders.memory, file, "").ok()
    }

    /// Its files are in memory that counts as shared.
    pub fn files_bytes(&self) -> Option<u64> {
        self.number(&self.cgroups.folders.memory, "memory.stat", "shmem ").ok()
    }

    /// Why the kernel has killed for lack of memory since `before`, if it has.
    pub fn shortage(&self, before: Counters) -> Option<Shortage> {
        let killed = self.oom_kills().is_ok_and(|kills| kills > before.oom_kills);
        killed.then(|| match self.reached_memory_limit(before) {
            true => Shortage::Own,
            false if self.spec.overcommitted => Shortage::Shared,
            false => Shortage::Host,
        })
    }

    /// v2 has it from Linux 5.19 on.
    pub fn peak_memory(&self) -> Option<u64> {
        self.number(
            &self.cgroups.folders.memory,
            if self.v2() { "memory.peak" } else { "memory.max_usage_in_bytes" },
            "",
        )
        .ok()
    }

    /// Whether the jail reached its own memory limit. If not, an OOM kill in it was for lack of memory elsewhere.
    pub fn reached_memory_limit(&self, before: Counters) -> bool {
        // For such a session, a limit that it reached earlier in its life says nothing.
        if self.spec.overcommitted && self.limit_hits().is_ok_and(|hits| hits == before.limit_hits) {
            return false;
        }
        // A huge page that does not fit is not counted.
        const SLACK: u64 = 2 << 20;
        if self.v2() {
            return self
                .number(&self.cgroups.folders.memory, "memory.events", "oom ")
                .is_ok_and(|events| events > 0);
        }
        let near = |file| {
            self.number(&self.cgroups.folders.memory, file, "")
                .is_ok_and(|peak| peak + SLACK >= self.spec.memory_mb << 20)
        };
        near("memory.max_usage_in_bytes") || near("memory.memsw.max_usage_in_bytes")
    }
}
