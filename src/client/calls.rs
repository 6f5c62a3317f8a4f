//! One connection, with a method for each operation.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::error::Error;
use super::run::{PendingAudit, Run};
use crate::protocol::{
    Audit, Bytes, FileChunk, Info, Reloaded, RunRequest, RunResult, SessionInfo, SessionOptions,
};

/// How long a daemon may take over a question that needs no jail.
const ANSWER_TIME: Duration = Duration::from_secs(10);

/// One connection to a daemon. Clones share it, and any number of calls may be in flight.
///
/// Dropping a call's future cancels its run.
#[derive(Clone)]
pub struct Client {
    pub(super) connection: Arc<Connection>,
    environment: Option<Arc<str>>,
    file_user: Option<Arc<str>>,
}

/// A request's fields, with the client's environment.
#[derive(Serialize)]
pub(super) struct Placed<'a, T> {
    #[serde(flatten)]
    fields: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    environment: Option<&'a str>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Client").field("private", &self.is_private()).finish_non_exhaustive()
    }
}

impl Client {
    /// Connects to the daemon at `socket`.
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self, Error> {
        Self::connect_to(&Endpoint::Socket(socket.as_ref().into())).await
    }

    /// Connects to the socket in `NSCELL_SOCKET`, or else to the system's daemon. When none is named
    /// and none is there, starts a private daemon that lives as long as this client and its clones.
    ///
    /// That needs the `nscell` binary: the one in `NSCELL_BIN`, or else the one on `PATH`.
    pub async fn connect_default() -> Result<Self, Error> {
        Self::connect_to(&Endpoint::find()).await
    }

    /// Connects to a daemon's socket, or starts a private daemon.
    pub async fn connect_to(endpoint: &Endpoint) -> Result<Self, Error> {
        Ok(Self { connection: endpoint.open().await?, environment: None, file_user: None })
    }

    /// Gives this environment to the runs and sessions that name none, and has `info` list its runtimes.
    pub fn with_environment(self, name: Option<&str>) -> Self {
        Self { environment: name.map(Into::into), ..self }
    }

    /// Has this user do the file operations in system sessions: a name, a uid or `UID:GID`. Absent: the session's user.
    pub fn with_file_user(self, user: Option<&str>) -> Self {
        Self { file_user: user.map(Into::into), ..self }
    }

    /// Sends an operation on a session's files.
    pub(super) async fn call_on_file<T: DeserializeOwned>(
        &self,
        op: &str,
        mut fields: Value,
    ) -> Result<T, Error> {
        if let Some(user) = self.file_user.as_deref() {
            fields["user"] = user.into();
        }
        self.call(op, &fields).await
    }

    /// The fields of such an operation.
    pub(super) fn on_files(&self, session: &str, options: &impl Serialize) -> Value {
        let mut fields = json!(options);
        (fields["session"], fields["user"]) = (session.into(), self.file_user.as_deref().into());
        fields
    }

    pub(super) fn place<T>(&self, fields: T, has_one: bool) -> Placed<'_, T> {
        Placed { fields, environment: self.environment.as_deref().filter(|_| !has_one) }
    }

    fn place_run<'a>(&'a self, request: &'a RunRequest) -> Placed<'a, &'a RunRequest> {
        self.place(request, request.environment.is_some() || request.session.is_some())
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
        self.call("run", &self.place_run(request)).await
    }

    /// As [`Self::run`], with the result as the daemon wrote it: fields that this library does not know are kept.
    pub async fn run_raw(&self, request: &RunRequest) -> Result<Box<RawValue>, Error> {
        self.call("run", &self.place_run(request)).await
    }

    /// Starts a run that can be watched, fed and cancelled. Set `stream` in the request to get its output early.
    pub fn start(&self, request: &RunRequest) -> Result<Run, Error> {
        self.connection.send("run", &self.place_run(request)).map(Run::new)
    }

    /// Runs a program with no way out, and reports the effects that it tried. The request must not set `allow`.
    pub async fn audit(&self, request: &RunRequest) -> Result<Audit, Error> {
        self.start_audit(request)?.report().await
    }

    /// Starts an audit whose program can be fed.
    pub fn start_audit(&self, request: &RunRequest) -> Result<PendingAudit, Error> {
        self.connection.send("audit", &self.place_run(request)).map(PendingAudit::new)
    }

    /// The daemon's runtimes, limits and load.
    pub async fn info(&self) -> Result<Info, Error> {
        self.call("info", &self.place(json!({}), false)).await
    }

    /// As [`Self::info`], without waiting for the runtimes to tell their versions.
    /// Fails if the daemon is silent for 10 s, as a stopped one is.
    pub async fn quick_info(&self) -> Result<Info, Error> {
        let silent = |_| {
            let seconds = ANSWER_TIME.as_secs();
            Error::Connect(format!(
                "the daemon did not answer within {seconds} s; if it is stopped or stuck, continue or restart it"
            ))
        };
        let fields = self.place(json!({ "versions": false }), false);
        tokio::time::timeout(ANSWER_TIME, self.call("info", &fields)).await.map_err(silent)?
    }

    /// Has the daemon read its configuration again. Only root and the user who started it may.
    pub async fn reload(&self) -> Result<Reloaded, Error> {
        self.call("reload", &json!({})).await
    }

    /// A language's own short reference, for a model that does not know it.
    pub async fn card(&self, language: &str) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Card {
            card: String,
        }
        self.call::<Card>("card", &json!({ "language": language })).await.map(|reply| reply.card)
    }

    /// Opens a session and returns its id, for [`RunRequest::session`]. [`Session`](crate::Session) also closes it for you.
    pub async fn open_session(&self, options: &SessionOptions) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Opened {
            session: String,
        }
        self.call::<Opened>("session_open", &self.place(options, options.environment.is_some()))
            .await
            .map(|opened| opened.session)
    }

    /// The caller's open sessions, oldest first. Root and the daemon's owner get everybody's.
    pub async fn list_sessions(&self) -> Result<Vec<SessionInfo>, Error> {
        Ok(self.call::<Listing>("session_list", &json!({})).await?.sessions)
    }

    /// That one among them, if it is open.
    pub async fn find_session(&self, session: &str) -> Result<Option<SessionInfo>, Error> {
        Ok(self.look_up_session(session).await?.ok())
    }

    /// The same, with the reason if it is not.
    pub async fn look_up_session(&self, session: &str) -> Result<Result<SessionInfo, String>, Error> {
        let Listing { mut sessions, reason } =
            self.call("session_list", &json!({ "session": session })).await?;
        Ok(sessions.pop().ok_or(reason))
    }

    /// Changes the user of whatever names no other, in a system session.
    pub async fn set_user(&self, session: &str, user: &str) -> Result<SessionInfo, Error> {
        self.call("session_update", &json!({ "session": session, "user": user })).await
    }

    /// Has a session end this long from now.
    pub async fn set_lifetime(&self, session: &str, lifetime_ms: u64) -> Result<SessionInfo, Error> {
        self.call("session_update", &json!({ "session": session, "lifetime_ms": lifetime_ms })).await
    }

    /// Replaces a session's own list of destinations, and cuts its connections to all others.
    pub async fn set_network(&self, session: &str, network: &[String]) -> Result<SessionInfo, Error> {
        self.call("session_update", &json!({ "session": session, "network": network })).await
    }

    /// Sets one of a session's notes. Empty text removes it.
    pub async fn set_note(&self, session: &str, name: &str, text: &str) -> Result<SessionInfo, Error> {
        self.call("session_update", &json!({ "session": session, "notes": { name: text } })).await
    }

    /// Ends a session, with its processes and files.
    pub async fn close_session(&self, session: &str) -> Result<(), Error> {
        self.call::<IgnoredAny>("session_close", &json!({ "session": session })).await.map(drop)
    }

    /// Writes one chunk of a session's file. At offset 0 the file is created or emptied, and its folders are made.
    pub async fn write_file(&self, session: &str, path: &str, offset: u64, data: &[u8]) -> Result<(), Error> {
        let fields = json!({ "session": session, "path": path, "offset": offset, "data": Bytes::from(data) });
        self.call_on_file::<IgnoredAny>("file_write", fields).await.map(drop)
    }

    /// Reads one chunk of a session's file: at most `length` bytes, and at most 8 MiB.
    pub async fn read_file(
        &self,
        session: &str,
        path: &str,
        offset: u64,
        length: u64,
    ) -> Result<FileChunk, Error> {
        self.call_on_file(
            "file_read",
            json!({ "session": session, "path": path, "offset": offset, "length": length }),
        )
        .await
    }

    /// Sends any operation. `fields` is an object without `id` and `op`.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        op: &str,
        fields: &impl Serialize,
    ) -> Result<T, Error> {
        self.connection.send(op, fields)?.result().await
    }
}

#[derive(Deserialize)]
struct Listing {
    sessions: Vec<SessionInfo>,
    #[serde(default)]
    reason: String,
}
