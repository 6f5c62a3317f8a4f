//! The operations, with their fields.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::protocol::{
    Bytes, Data, GradeRequest, PutAway, RunRequest, SessionOptions, TerminalSize, ToolError,
};

pub const MAX_CASES: usize = 10_000;

#[derive(Debug)]
pub enum Op {
    Work(Work),
    /// These are about another request of the same connection.
    Cancel(CancelOp),
    Stdin(StdinOp),
    ToolResult(ToolResultOp),
    /// This is about the connection itself.
    ActFor(ActForOp),
}

impl Op {
    /// Where the next frame goes, if the request has said that its data is attached.
    pub fn attachment(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Stdin(StdinOp { attached: true, data, .. }) => Some(data),
            Self::Work(Work::InSession(SessionWork::FileWrite(WriteOp { attached: true, data, .. }))) => {
                Some(data.get_or_insert_default())
            }
            _ => None,
        }
    }

    /// Whether the operation `stdin` can bring it more.
    pub fn has_input(&self) -> bool {
        match self {
            Self::Work(Work::Run(request) | Work::Audit(request)) => request.stdin_open,
            Self::Work(Work::InSession(SessionWork::PortConnect(_) | SessionWork::ArchiveWrite(_))) => true,
            other => matches!(other, Self::Work(Work::Snapshots(SnapshotWork::Load(_)))),
        }
    }
}

#[derive(Debug)]
pub enum Work {
    Run(Box<RunRequest>),
    Audit(Box<RunRequest>),
    Grade(Box<GradeRequest>),
    Card(CardOp),
    Info(InfoOp),
    Reload(NoFields),
    SessionOpen(Box<SessionOptions>),
    SessionClose(SessionOp),
    SessionList(SessionListOp),
    SessionUpdate(SessionUpdateOp),
    SessionPause(PauseOp),
    SessionResume(ResumeOp),
    SessionFork(ForkOp),
    Snapshots(SnapshotWork),
    InSession(SessionWork),
    TestSetOpen(NoFields),
    TestSetWrite(TestSetWriteOp),
    TestSetFinish(TestSetOp),
    TestSetRemove(TestSetOp),
}

impl Work {
    /// The environment whose root and runtimes it needs.
    pub fn plain_environment(&self) -> Option<&str> {
        match self {
            Self::Run(request) | Self::Audit(request) if request.session.is_none() => {
                request.environment.as_deref()
            }
            Self::SessionOpen(options) if !options.system => options.environment.as_deref(),
            Self::Info(op) => op.environment.as_deref(),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub enum SnapshotWork {
    Save(SaveOp),
    Pull(PullOp),
    Load(NoFields),
    Copy(CopyOp),
    List(SnapshotListOp),
    Update(SnapshotUpdateOp),
    Remove(SnapshotOp),
    Export(ExportOp),
}

/// What a session does beside its runs.
#[derive(Debug)]
pub enum SessionWork {
    Changes(SessionOp),
    FileWrite(WriteOp),
    FileRead(ReadOp),
    FileStat(PathOp),
    FileList(PathOp),
    FileMove(TwoPathsOp),
    FileLink(TwoPathsOp),
    FileRemove(RemoveOp),
    FolderMake(PathOp),
    ArchiveRead(ArchiveReadOp),
    ArchiveWrite(ArchiveWriteOp),
    InterpreterOpen(InterpreterOpenOp),
    InterpreterList(SessionOp),
    InterpreterRestart(InterpreterOp),
    InterpreterClose(InterpreterOp),
    ProcessStart(ProcessStartOp),
    ProcessList(SessionOp),
    ProcessRead(ProcessReadOp),
    ProcessWrite(ProcessWriteOp),
    ProcessSignal(ProcessSignalOp),
    ProcessResize(ProcessResizeOp),
    ProcessWait(ProcessWaitOp),
    PortConnect(PortOp),
}

impl SessionWork {
    /// Its session, and whether it only looks at what the server knows.
    pub fn session(&self) -> (&str, bool) {
        match self {
            Self::InterpreterList(SessionOp { session })
            | Self::ProcessList(SessionOp { session })
            | Self::ProcessRead(ProcessReadOp { session, .. })
            | Self::ProcessWait(ProcessWaitOp { session, .. }) => (session, true),
            Self::Changes(SessionOp { session })
            | Self::FileWrite(WriteOp { session, .. })
            | Self::FileRead(ReadOp { session, .. })
            | Self::FileStat(PathOp { session, .. })
            | Self::FileList(PathOp { session, .. })
            | Self::FolderMake(PathOp { session, .. })
            | Self::FileMove(TwoPathsOp { session, .. })
            | Self::FileLink(TwoPathsOp { session, .. })
            | Self::FileRemove(RemoveOp { session, .. })
            | Self::ArchiveRead(ArchiveReadOp { session, .. })
            | Self::ArchiveWrite(ArchiveWriteOp { session, .. })
            | Self::InterpreterOpen(InterpreterOpenOp { session, .. })
            | Self::InterpreterRestart(InterpreterOp { session, .. })
            | Self::InterpreterClose(InterpreterOp { session, .. })
            | Self::ProcessStart(ProcessStartOp { session, .. })
            | Self::ProcessWrite(ProcessWriteOp { session, .. })
            | Self::ProcessSignal(ProcessSignalOp { session, .. })
            | Self::ProcessResize(ProcessResizeOp { session, .. })
            | Self::PortConnect(PortOp { session, .. }) => (session, false),
        }
    }

    /// What it holds, if it may wait for as long as the session lasts.
    pub fn bytes_while_waiting(&self) -> Option<usize> {
        match self {
            Self::ProcessWrite(op) => Some(op.data.len()),
            Self::ProcessRead(_)
            | Self::ProcessWait(_)
            | Self::PortConnect(_)
            | Self::ArchiveRead(_)
            | Self::ArchiveWrite(_) => Some(0),
            _ => None,
        }
    }
}

macro_rules! fields {
    ($($name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty),* })*) => {$(
        #[derive(Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $kind),*
        }
    )*};
}

fields! {
    InfoOp { versions: Option<bool>, environment: Option<String> }
    CardOp { language: String }
    CancelOp { target: Value }
    StdinOp { target: Value, #[serde(default)] data: Bytes, #[serde(default)] eof: bool, #[serde(default)] attached: bool }
    NoFields {}
    TestSetOp { test_set: String }
    TestSetWriteOp { test_set: String, #[serde(default)] offset: u64, data: Bytes }
    ToolResultOp { target: Value, call: u32, value: Option<Data>, exception: Option<ToolError> }
    ActForOp { name: String }
    SessionOp { session: String }
    SessionListOp { session: Option<String> }
    SessionUpdateOp {
        session: String,
        lifetime_ms: Option<u64>,
        network: Option<Vec<String>>,
        user: Option<String>,
        #[serde(default)] notes: BTreeMap<String, String>
    }
    PauseOp { session: String, #[serde(default)] put_away: PutAway }
    ResumeOp { session: String, lifetime_ms: Option<u64> }
    ForkOp { session: String, count: Option<usize>, lifetime_ms: Option<u64> }
    SaveOp {
        session: String,
        name: Option<String>,
        #[serde(default)] tags: Vec<String>,
        config: Option<Value>,
        #[serde(default)] notes: BTreeMap<String, String>,
        #[serde(default)] compact: bool,
        #[serde(default)] leave_out: Vec<std::path::PathBuf>
    }
    CopyOp {
        snapshot: String,
        name: Option<String>,
        #[serde(default)] tags: Vec<String>,
        config: Option<Value>,
        #[serde(default)] notes: BTreeMap<String, String>
    }
    PullOp {
        image: String,
        name: Option<String>,
        username: Option<String>,
        password: Option<String>,
        #[serde(default)] notes: BTreeMap<String, String>
    }
    SnapshotOp { snapshot: String }
    ExportOp { snapshot: String, #[serde(default)] more: Vec<String> }
    SnapshotListOp { snapshot: Option<String>, #[serde(default)] images: bool }
    SnapshotUpdateOp {
        snapshot: String,
        #[serde(default)] tags: Vec<String>,
        #[serde(default)] untag: Vec<String>,
        #[serde(default)] notes: BTreeMap<String, String>
    }
    WriteOp {
        session: String,
        path: String,
        #[serde(default)] offset: u64,
        data: Option<Bytes>,
        #[serde(default)] attached: bool,
        mode: Option<u32>,
        user: Option<String>,
        metadata: Option<BTreeMap<String, String>>
    }
    ReadOp {
        session: String,
        path: String,
        #[serde(default)] offset: u64,
        length: Option<u64>,
        user: Option<String>,
        #[serde(default)] attach: bool
    }
    ArchiveReadOp { session: String, path: String, name: Option<String>, #[serde(default)] follow: bool, user: Option<String> }
    ArchiveWriteOp {
        session: String,
        path: String,
        #[serde(default)] make_folders: bool,
        #[serde(default)] as_file: bool,
        owner: Option<String>,
        mode: Option<u32>,
        user: Option<String>
    }
    PathOp { session: String, path: String, user: Option<String> }
    TwoPathsOp { session: String, path: String, to: String, user: Option<String> }
    RemoveOp { session: String, path: String, #[serde(default)] recursive: bool, user: Option<String> }
    InterpreterOpenOp {
        session: String,
        language: String,
        interpreter: Option<String>,
        cwd: Option<String>,
        #[serde(default)] env: BTreeMap<String, String>
    }
    InterpreterOp { session: String, interpreter: String }
    ProcessStartOp {
        session: String,
        argv: Vec<String>,
        #[serde(default)] env: BTreeMap<String, String>,
        cwd: Option<String>,
        language: Option<String>,
        wall_ms: Option<u64>,
        note: Option<String>,
        user: Option<String>,
        terminal: Option<TerminalSize>,
        #[serde(default)] lossless: bool
    }
    ProcessReadOp { session: String, process: u64, #[serde(default)] offset: u64, wait_ms: Option<u64> }
    ProcessWriteOp { session: String, process: u64, #[serde(default)] data: Bytes, #[serde(default)] eof: bool }
    ProcessSignalOp { session: String, process: u64, signal: i32, #[serde(default)] alone: bool }
    ProcessResizeOp { session: String, process: u64, terminal: TerminalSize }
    ProcessWaitOp { session: String, process: u64, wait_ms: Option<u64> }
    PortOp { session: String, port: u16 }
}
