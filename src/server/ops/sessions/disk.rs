//! A system session's disk, as the server sees it. It is a sparse file or a folder, so the store may run out of room for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nix::sys::statvfs::statvfs;

use crate::ipc::cpu_time;
use crate::ipc::spawner::DiskInfo;
use crate::protocol::ErrorReply;
use crate::server::supply::meter::Meter;

/// With less room than this, a write to the store may have failed.
const LEAST_ROOM_MB: u64 = 2;

/// What rises when a session writes.
enum Gauge {
    /// The sectors that this loop device has written.
    Device(u32),
    /// Nothing counts the writes to a folder, but each takes some of the session's CPU time.
    CpuTime(Meter),
}

impl Gauge {
    fn read(&self) -> Option<u64> {
        match self {
            Self::Device(device) => sectors_written(*device),
            Self::CpuTime(meter) => {
                Some(cpu_time::read(&*meter.open_cpu_time().ok()?).ok()?.as_micros() as u64)
            }
        }
    }

    fn faults(&self) -> Option<u64> {
        if let Self::Device(device) = self { faults(*device) } else { Some(0) }
    }
}

pub struct Disk {
    info: DiskInfo,
    store: PathBuf,
    gauge: Gauge,
    /// The gauge's reading before the session, and at the last call of `growth` and of `has_failed`.
    at_start: u64,
    at_last_growth: AtomicU64,
    at_last_check: AtomicU64,
    given_up: AtomicBool,
    /// Whether a client has been given its path, and may read it after the session's end.
    lent: AtomicBool,
}

/// Whether the file system of `store` has less room than that, or room for fewer files than one to each MiB of it.
pub fn has_less_room(store: &Path, least_mb: u64) -> bool {
    // The folder is made with the first image.
    store.ancestors().find_map(|folder| statvfs(folder).ok()).is_some_and(|space| {
        // Btrfs counts no files.
        let has_few_files = space.files() > 0 && space.files_available() < least_mb;
        has_few_files || (space.blocks_available() * space.fragment_size()) >> 20 < least_mb
    })
}

/// What can be written to the file system of `store` before it has less room than that.
pub fn room_bytes(store: &Path, least_mb: u64) -> u64 {
    let free = store.ancestors().find_map(|folder| statvfs(folder).ok());
    free.map_or(u64::MAX, |space| space.blocks_available() * space.fragment_size())
        .saturating_sub(least_mb.saturating_mul(1 << 20))
}

/// Field number `field` of one of the kernel's files.
fn figure(path: String, field: usize) -> Option<u64> {
    fs::read_to_string(path).ok()?.split_whitespace().nth(field)?.parse().ok()
}

fn sectors_written(device: u32) -> Option<u64> {
    figure(format!("/sys/block/loop{device}/stat"), 6)
}

/// Ext4 counts a write from its cache that failed as a warning.
fn faults(device: u32) -> Option<u64> {
    ["warning_count", "errors_count"]
        .iter()
        .map(|file| figure(format!("/sys/fs/ext4/loop{device}/{file}"), 0))
        .sum()
}

impl Disk {
    /// A disk whose failure could not be noticed is not used.
    pub fn new(info: DiskInfo, store: &Path, meter: &Meter) -> Result<Self, ErrorReply> {
        let gauge = info.device.map_or_else(|| Gauge::CpuTime(meter.clone()), Gauge::Device);
        let at_start = gauge.faults().and(gauge.read());
        let at_start =
            at_start.ok_or_else(|| ErrorReply::internal("cannot read the disk's figures in /sys"))?;
        let at_last_growth = at_start.into();
        let at_last_check = at_start.into();
        Ok(Self {
            info,
            store: store.into(),
            gauge,
            at_start,
            at_last_growth,
            at_last_check,
            given_up: false.into(),
            lent: false.into(),
        })
    }

    /// Whether `growth` is an amount of data, and not only a sign that the session may have written.
    pub fn is_measured(&self) -> bool {
        matches!(self.gauge, Gauge::Device(_))
    }

    /// How much the session has written in all, if that has grown since the last call.
    pub fn growth(&self) -> Option<u64> {
        self.written_since(&self.at_last_growth)
    }

    /// Whether a write has failed, or may have. It is for an open session only, as the device then passes to another.
    pub fn has_failed(&self) -> bool {
        self.gauge.faults() > Some(0)
            || (self.written_since(&self.at_last_check).is_some()
                && has_less_room(&self.store, LEAST_ROOM_MB))
    }

    fn written_since(&self, last: &AtomicU64) -> Option<u64> {
        let now = self.gauge.read()?;
        (last.swap(now, Ordering::Relaxed) < now).then(|| now.saturating_sub(self.at_start))
    }

    pub fn lend(&self) -> String {
        self.lent.store(true, Ordering::Relaxed);
        self.info.changes.clone()
    }

    pub fn is_lent(&self) -> bool {
        self.lent.load(Ordering::Relaxed)
    }

    pub fn give_up(&self) {
        self.given_up.store(true, Ordering::Relaxed);
    }

    pub fn is_given_up(&self) -> bool {
        self.given_up.load(Ordering::Relaxed)
    }
}
