//! A second channel to a session's init, for what goes on beside its jobs. Init serves it even while a job runs.
//!
//! The server sends a number and an [`Operation`], and each [`Report`] has the number of the operation that it is about.

use std::collections::BTreeMap;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::init::{Attempt, Exec, Policy};
use crate::protocol::{FileEntry, Pack, TerminalSize, Unpack};

/// The most entries in one folder's listing, and the most text in them.
pub const MAX_LISTED: usize = 50_000;
pub const MAX_LISTED_BYTES: usize = 8 << 20;
/// How init says that a system session lacks the user or the group that was named.
pub const NO_SUCH_USER: Errno = Errno::ENOKEY;

#[derive(Debug, Serialize, Deserialize)]
pub enum Operation {
    /// In a system session, and only there, it has a user.
    File {
        path: String,
        user: Option<String>,
        operation: FileOperation,
    },
    /// Kills every process, and answers when they are gone.
    KillAll,
    /// Brings the three standard streams, or else sends back the other end of its terminal.
    Start(Box<Start>),
    /// Brings a pipe for the tar stream, and one for an [`ArchiveFailure`]. A child does the work, as a process would.
    Archive {
        user: Option<String>,
        operation: ArchiveOperation,
    },
    /// For the process that operation number `started` started, and unless `alone` for its process group.
    Signal {
        started: u64,
        signal: i32,
        alone: bool,
    },
    /// Brings one more channel for [jobs](super::init), which run beside those of the others. It has an interpreter of its
    /// own, which is killed when the channel closes.
    JobChannel,
    /// Before the jail is frozen: its jobs are charged no time until the next operation, and init does nothing.
    StopClocks,
    StartClocks,
    /// Sends back a new TCP socket of the jail's network.
    Socket {
        ipv6: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileOperation {
    /// Copies the descriptor's content into the file.
    Write {
        offset: u64,
        mode: Option<u32>,
        metadata: Option<BTreeMap<String, String>>,
    },
    /// Opens it for reading and sends it back.
    Open,
    Stat,
    List,
    MoveTo(String),
    LinkTo(String),
    Remove {
        recursive: bool,
    },
    MakeFolder,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ArchiveOperation {
    Pack(Pack),
    Unpack(Unpack),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ArchiveFailure {
    pub errno: Option<i32>,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub exec: Exec,
    pub policy: Option<Policy>,
    pub terminal: Option<TerminalSize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// What came of it, or an errno.
    Done(Result<OperationResult, i32>),
    /// The process that it started has ended.
    Ended(Exit),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OperationResult {
    pub entries: Vec<FileEntry>,
    pub pid: i32,
    pub not_executed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exit {
    /// A wait status.
    pub status: i32,
    /// Why the program could not be executed.
    pub exec_errno: Option<i32>,
    /// What init has killed the jail's processes for.
    pub refused: Option<Attempt>,
}

impl Operation {
    /// Kills the process group of what operation number `started` has started.
    pub fn kill(started: u64) -> Self {
        Self::Signal { started, signal: libc::SIGKILL, alone: false }
    }
}
