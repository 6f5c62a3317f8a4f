//! What one case could leave behind for the next. A jail in which any of it has changed is not used again.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::ipc::layout::{PLACES, WORKSPACE};

/// Each lists a kind of System V object, after a line of headings.
const IPC_TABLES: [&str; 3] = ["/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"];

#[derive(PartialEq, Eq)]
pub struct Traces(BTreeMap<PathBuf, Stamp>);

/// The inode and the mode, and for all but folders the size and the times of change.
type Stamp = (u64, u32, Option<(u64, [i64; 4])>);

impl Traces {
    /// `None` if they cannot all be read, or are more than `most` files and folders.
    pub fn find(most: usize) -> Option<Self> {
        if IPC_TABLES.iter().any(|table| fs::read_to_string(table).is_ok_and(|text| text.lines().count() > 1))
        {
            return None;
        }
        let scratch = fs::metadata(WORKSPACE).ok()?.dev();
        let mut found = BTreeMap::new();
        let mut paths = Vec::from(PLACES.map(|(_, place)| PathBuf::from(place)));
        while let Some(path) = paths.pop() {
            let file = fs::symlink_metadata(&path).ok()?;
            // The operator's mounts cannot change, and may be vast.
            if file.is_dir() && file.dev() == scratch {
                for entry in fs::read_dir(&path).ok()?.take(most) {
                    paths.push(entry.ok()?.path());
                }
            }
            let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
            found.insert(path, (file.ino(), file.mode(), (!file.is_dir()).then_some((file.size(), times))));
            if found.len() > most {
                return None;
            }
        }
        Some(Self(found))
    }

    pub fn are_unchanged(&self) -> bool {
        Self::find(self.0.len()).is_some_and(|now| now == *self)
    }
}
