//! A session, and what it holds beside its cells: files and processes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bytes::Bytes;
use super::limits::Limits;
use super::omit::is_default;
use super::reply::Stream;
use super::result::Status;

/// An open session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub session: String,
    /// The user who opened it.
    pub uid: u32,
    /// The name that this user acted for.
    pub acts_for: Option<String>,
    /// Whose caps it counts against.
    pub tenant: String,
    /// Its name for logs and lists.
    pub label: Option<String>,
    /// Its environment.
    pub environment: Option<String>,
    /// Whether it is a system session.
    pub system: bool,
    /// Whether it is paused.
    pub paused: bool,
    /// Whether it is only on disk, with no process and no memory.
    pub put_away: bool,
    /// How often it has lost its processes and variables, and gone on with its files.
    pub restarts: u32,
    /// When it was opened, since 1970.
    pub opened_ms: u64,
    /// How long ago that was.
    pub age_ms: u64,
    /// When its lifetime ends, since 1970.
    pub ends_ms: Option<u64>,
    /// Its limits.
    pub limits: Limits,
    /// Whether it shares memory with other sessions, and has none reserved.
    pub overcommitted: bool,
    /// What its processes and files use now.
    pub memory_bytes: u64,
    /// The part of that which is files and shared memory.
    pub files_bytes: u64,
    /// The CPU time of its whole life.
    pub cpu_ms: u64,
    /// Some of the names and destinations that its programs were denied, since its last run or process began.
    #[serde(skip_serializing_if = "is_default")]
    pub denied: Vec<String>,
    /// What its client has noted on it.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: BTreeMap<String, String>,
}

/// When a paused system session may lose its processes and variables, so that it holds no memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PutAway {
    /// Only when it would otherwise be closed, after `sessions.max_idle_ms`.
    #[default]
    Never,
    /// When another session needs its room, or after `system.put_away_ms`.
    WhenNeeded,
    /// At once.
    Now,
}

/// A file, a folder or a link in a session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileEntry {
    /// Without its folder.
    pub name: String,
    /// What it is. A link is not followed.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// Its user's name in the session, or else the number.
    #[serde(default)]
    pub owner: String,
    /// The same for its group.
    #[serde(default)]
    pub group: String,
    /// When it was last written, since 1970.
    pub modified_ms: i64,
    /// Where a link points.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Option<String>,
    /// Named texts that were stored with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
}

/// The kinds of [`FileEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A pipe, a socket or a device.
    #[serde(other)]
    Other,
}

/// An interpreter to open in a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InterpreterOptions {
    /// A runtime's name or alias.
    pub language: String,
    /// Its name. Absent: the runtime's.
    pub interpreter: Option<String>,
    /// The folder that it starts in, which is made. Absent: the session's.
    pub cwd: Option<String>,
    /// Variables that it starts with, beside the session's.
    pub env: BTreeMap<String, String>,
}

impl InterpreterOptions {
    /// One that is called as its language is.
    pub fn new(language: impl Into<String>) -> Self {
        Self { language: language.into(), ..Self::default() }
    }
}

/// One of a session's interpreters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InterpreterInfo {
    /// Its name.
    pub interpreter: String,
    /// Its runtime.
    pub language: String,
    /// The folder that it starts in.
    pub cwd: String,
    /// How many cells it has been given since it was opened or restarted.
    pub cells: u64,
}

/// A program to run beside a session's cells.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ProcessOptions {
    /// The program, looked up inside the jail, and its arguments.
    pub argv: Vec<String>,
    /// Variables beside the session's.
    pub env: BTreeMap<String, String>,
    /// The working directory. Absent: the session's.
    pub cwd: Option<String>,
    /// A runtime that needs no compiler. `argv` then begins with a source file for it.
    pub language: Option<String>,
    /// Kills it after this much real time. Absent: never.
    pub wall_ms: Option<u64>,
    /// Text that comes back in its state, up to 8 KiB.
    pub note: Option<String>,
    /// In a system session: a name, a uid or `UID:GID`. Absent: the session's user.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// A terminal in place of pipes.
    pub terminal: Option<TerminalSize>,
    /// Holds the program back for as long as its output is not read, so that none is dropped.
    #[serde(skip_serializing_if = "is_default")]
    pub lossless: bool,
}

impl ProcessOptions {
    /// A program on pipes.
    pub fn argv<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// A process of a session, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ProcessState {
    /// Its number in the session.
    pub process: u64,
    /// Its process id in the jail.
    pub pid: i32,
    /// What was started.
    pub argv: Vec<String>,
    /// Whether it is on a terminal.
    pub terminal: bool,
    /// What its client has noted on it.
    #[serde(skip_serializing_if = "is_default")]
    pub note: Option<String>,
    /// The offset after its output so far.
    pub offset: u64,
    /// Whether it has yet to end.
    pub running: bool,
    /// Whether its program could not be executed. It then ends at once.
    #[serde(skip_serializing_if = "is_default")]
    pub not_executed: bool,
    /// How it ended.
    #[serde(skip_serializing_if = "is_default")]
    pub status: Option<Status>,
    /// If it exited.
    pub exit_code: Option<i32>,
    /// If a signal ended it.
    pub signal: Option<i32>,
    /// Why it failed, in words.
    #[serde(skip_serializing_if = "is_default")]
    pub message: Option<String>,
}

/// What a process has printed, from some offset on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// In the order in which the daemon read it.
    pub output: Vec<OutputPiece>,
    /// Where the next read goes on.
    pub offset: u64,
    /// How many bytes before these were no longer kept.
    pub skipped: u64,
    /// Present once this is the last of the output.
    #[serde(skip_serializing_if = "is_default")]
    pub ended: Option<ProcessState>,
}

/// Some bytes of one stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputPiece {
    /// On a terminal, always standard output.
    pub stream: Stream,
    /// They may begin or end inside a character.
    pub data: Bytes,
}
