//! What runs inside a jail before and beside the program.
//!
//! A jail is born as a copy of its spawner, in fresh namespaces. [`setup`] turns that process into a locked-down
//! PID 1. Only then does [`init`] take work from the server: it writes the input files, starts the program, and opens
//! the files that go back. It does all that from inside, without privilege, so no path can lead to the host.

mod collect;
pub mod filter;
mod init;
mod launch;
pub mod message;
pub mod scratch;
pub mod setup;
mod supervisor;
mod workspace;

use std::borrow::Cow;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::{fmt, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// The uid and gid that a program sees.
pub const USER_ID: u32 = 1000;
pub const WORKSPACE: &str = "/sandbox";
pub const HOME: &str = "/home/sandbox";
/// Where a compiler leaves its products, and where a run finds them.
pub const BUILD: &str = "/home/sandbox/.build";
/// The runtimes' support files.
pub const SUPPORT: &str = "/.nscell";
/// What the runtimes' `prepare` commands have built.
pub const PREPARED: &str = "/.nscell/prepared";
/// Where a run with an explicit budget finds the proxy. The port is above those that the kernel hands out.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);

/// A step of set-up that failed. It holds no host path, so it may go to a client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub step: Cow<'static, str>,
    pub errno: i32,
}

impl Failure {
    pub fn new(step: impl Into<Cow<'static, str>>, errno: Errno) -> Self {
        Self { step: step.into(), errno: errno as i32 }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot {}: {}", self.step, Errno::from_raw(self.errno))
    }
}

impl std::error::Error for Failure {}

/// Names the step that a system call belongs to.
pub trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(step, errno_of(&error.into())))
    }
}

pub fn errno_of(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}
