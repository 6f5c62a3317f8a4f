//! The messages that clients and the daemon exchange. `docs/protocol.md` describes the wire.
//!
//! Structs here gain fields over time: start from a constructor or `Default`, then set what you need.

mod audit;
mod bytes;
mod data;
pub(crate) mod frame;
mod grading;
mod image;
mod info;
mod judging;
mod limits;
#[allow(dead_code, reason = "only the daemon and the gateway check a file's metadata")]
pub(crate) mod metadata;
mod omit;
mod reply;
mod request;
mod result;
mod session;
#[allow(dead_code, reason = "only the daemon and the gateway check a tenant's name")]
pub(crate) mod tenant;
mod tool;

pub use audit::{Audit, AuditAttempt};
pub use bytes::Bytes;
pub use data::Data;
pub use grading::{Grade, GradeOptions, GradeRequest, Grades, Sample, Verdict};
pub use image::{Pack, SnapshotInfo, SnapshotOptions, Snapshots, Unpack};
pub use info::{EnvironmentInfo, Info, Load, MissingRuntime, PoolInfo, Reloaded, RuntimeInfo};
pub use judging::{Case, CaseIsolation, Compare, JudgeProgram, JudgeProtocol};
pub use limits::Limits;
pub use reply::{ErrorCode, ErrorReply, FileChunk, Stream};
pub use request::{ImportLists, Mount, RunRequest, SessionOptions};
pub use result::{Artifact, Exception, Isolation, NetworkUse, RunResult, Shown, Status};
pub use session::{
    FileEntry, FileKind, InterpreterInfo, InterpreterOptions, OutputPiece, ProcessOptions, ProcessOutput,
    ProcessState, PutAway, SessionInfo, TerminalSize,
};
pub use tenant::TenantLoad;
pub(crate) use tool::MAX_TOOL_BYTES;
pub use tool::{ToolCall, ToolError};

/// The version of the protocol, as `info` reports it. New fields and operations do not raise it.
pub const VERSION: u32 = 1;

/// Where the system's daemon listens.
pub const DEFAULT_SOCKET: &str = "/run/nscell/nscell.sock";

/// The largest request frame that a daemon accepts.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;
