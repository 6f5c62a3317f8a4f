//! The asynchronous client.

mod connection;
mod private;
mod run;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;
use tokio::net::UnixStream;

use crate::protocol::{
    Audit, Bytes, DEFAULT_SOCKET, ErrorReply, FileChunk, Info, RunRequest, RunResult, SessionOptions,
};
use connection::Connection;
pub use run::{Run, RunEvent};

/// Why a call gave no result.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon declined the request, or failed at it.
    #[error(transparent)]
    Reply(#[from] ErrorReply),
    /// No daemon could be reached or started.
    #[error("{0}")]
    Connect(String),
    /// The connection ended before the reply came.
    #[error("lost the connection to the daemon: {0}")]
    Disconnected(String),
    /// The daemon sent something that this library cannot read.
    #[error("unreadable reply from the daemon: {0}")]
    Protocol(String),
}

/// One connection to a daemon. Clones share it, and any number of calls may be in flight.
///
/// Dropping a call's future cancels its run.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Client").field("private", &self.is_private()).finish_non_exhaustive()
    }
}

impl Client {
    /// Connects to the daemon at `socket`.
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self, Error> {
        let socket = socket.as_ref();
        match UnixStream::connect(socket).await {
            Ok(stream) => Ok(Self { connection: Connection::new(stream, None) }),
            Err(error) => {
                let advice = match error.kind() {
                    io::ErrorKind::NotFound => "; start a daemon with `nscell serve`",
                    io::ErrorKind::ConnectionRefused => {
                        "; no daemon listens there, start one with `nscell serve`"
                    }
                    io::ErrorKind::PermissionDenied => {
                        "; join the socket's group (`sudo usermod -aG nscell $USER`) and log in again"
                    }
                    _ => "",
                };
                Err(Error::Connect(format!("cannot connect to {}: {error}{advice}", socket.display())))
            }
        }
    }

    /// Connects to the socket in `NSCELL_SOCKET`, or else to the system's daemon. When none is named
    /// and none is there, starts a private daemon that lives as long as this client and its clones.
    ///
    /// That needs the `nscell` binary: the one in `NSCELL_BIN`, or else the one on `PATH`.
    pub async fn connect_default() -> Result<Self, Error> {
        match Self::find_socket(None) {
            Some(socket) => Self::connect(socket).await,
            None => {
                let binary = std::env::var_os("NSCELL_BIN").unwrap_or_else(|| "nscell".into());
                Self::start_private(Path::new(&binary), &[]).await
            }
        }
    }

    /// The socket to use, or `None` if none was named and the system has none.
    pub(crate) fn find_socket(named: Option<&Path>) -> Option<PathBuf> {
        let from_env =
            || std::env::var_os("NSCELL_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
        let system = || match std::fs::symlink_metadata(DEFAULT_SOCKET) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => Some(PathBuf::from(DEFAULT_SOCKET)),
        };
        named.map(Path::to_owned).or_else(from_env).or_else(system)
    }

    /// Whether this client started a daemon of its own.
    pub fn is_private(&self) -> bool {
        self.connection.is_private()
    }

    /// Whether the connection has ended. A closed client stays closed: connect again.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    /// Closes the connection for every clone, which cancels its runs, and waits until a private daemon is gone.
    pub async fn close(&self) {
        self.connection.close().await;
    }

    /// Runs a program to its end.
    pub async fn run(&self, request: &RunRequest) -> Result<RunResult, Error> {
        self.call("run", request).await
    }

    /// Starts a run that can be watched, fed and cancelled. Set `stream` in the request to get its output early.
    pub fn start(&self, request: &RunRequest) -> Result<Run, Error> {
        Ok(Run::new(self.clone(), self.connection.send("run", request)?))
    }

    /// Runs a program with no way out, and reports the effects that it tried. The request must not set `allow`.
    pub async fn audit(&self, request: &RunRequest) -> Result<Audit, Error> {
        self.start_audit(request)?.audit().await
    }

    pub(crate) fn start_audit(&self, request: &RunRequest) -> Result<Run, Error> {
        Ok(Run::new(self.clone(), self.connection.send("audit", request)?))
    }

    /// The daemon's runtimes, limits and load.
    pub async fn info(&self) -> Result<Info, Error> {
        self.call("info", &json!({})).await
    }

    /// As [`Self::info`], without waiting for the runtimes to tell their versions.
    pub(crate) async fn quick_info(&self) -> Result<Info, Error> {
        self.call("info", &json!({ "versions": false })).await
    }

    /// Opens a session and returns its id, for [`RunRequest::session`].
    pub async fn open_session(&self, options: &SessionOptions) -> Result<String, Error> {
        #[derive(serde::Deserialize)]
        struct Opened {
            session: String,
        }
        self.call::<Opened>("session_open", options).await.map(|opened| opened.session)
    }

    /// Ends a session, with its processes and files.
    pub async fn close_session(&self, session: &str) -> Result<(), Error> {
        self.call::<IgnoredAny>("session_close", &json!({ "session": session })).await.map(drop)
    }

    /// Writes one chunk of a session's file. At offset 0 the file is created or emptied, and its folders are made.
    pub async fn write_file(&self, session: &str, path: &str, offset: u64, data: &[u8]) -> Result<(), Error> {
        let fields = json!({ "session": session, "path": path, "offset": offset, "data": Bytes::from(data) });
        self.call::<IgnoredAny>("file_write", &fields).await.map(drop)
    }

    /// Reads one chunk of a session's file: at most `length` bytes, and at most 8 MiB.
    pub async fn read_file(
        &self,
        session: &str,
        path: &str,
        offset: u64,
        length: u64,
    ) -> Result<FileChunk, Error> {
        self.call(
            "file_read",
            &json!({ "session": session, "path": path, "offset": offset, "length": length }),
        )
        .await
    }

    /// Sends any operation. `fields` is an object without `id` and `op`.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        op: &str,
        fields: &impl Serialize,
    ) -> Result<T, Error> {
        self.connection.send(op, fields)?.result().await
    }
}
