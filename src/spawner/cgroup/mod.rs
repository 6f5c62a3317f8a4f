//! The daemon's cgroups, all beneath the one that it was started in:
//!
//! ```text
//! OWN/nscell-PID/          locked for as long as the daemon lives
//!     daemon/              v2 only: server, keeper, spawners and zygotes
//!     jails/               limited to the memory budget
//!         ID/              one jail
//! ```
//!
//! On v1 that tree exists once in each hierarchy that holds one of the controllers.

mod jail;
mod locate;
mod tree;

use std::fs::File;

pub use locate::own_cgroups;
pub use tree::{Tree, V2_CONTROLLERS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1 = 1,
    V2 = 2,
}

/// A directory for each controller. Those that share a hierarchy have the same one.
#[derive(Clone, Debug)]
pub struct Controllers<T> {
    pub memory: T,
    pub pids: T,
    pub cpu: T,
    /// Where CPU time is counted: `cpuacct` on v1.
    pub cpu_time: T,
}

impl<T> Controllers<T> {
    fn map<U>(&self, mut convert: impl FnMut(&T) -> U) -> Controllers<U> {
        Controllers {
            memory: convert(&self.memory),
            pids: convert(&self.pids),
            cpu: convert(&self.cpu),
            cpu_time: convert(&self.cpu_time),
        }
    }
}

/// Where the server reads the figures of jails.
#[derive(Debug)]
pub struct JailsFolders {
    pub version: Version,
    pub folders: Controllers<File>,
}
