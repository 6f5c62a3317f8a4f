//! A session while it has a jail, and the ways in which a request holds it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use nix::errno::Errno;
use tokio::sync::{OwnedMutexGuard, Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::interpreter::{Interpreter, State};
use super::process_table::Processes;
use super::system::{self, System};
use crate::config::limits::Bounds;
use crate::ipc::operation::{Exit, FileOperation, NO_SUCH_USER, Operation};
use crate::languages::Environment;
use crate::protocol::{ErrorCode, ErrorReply, RunRequest};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::{Owner, Tenant};
use crate::server::egress::Grants;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::operations::{Done, Operations, StoppedClocks, Undone};
use crate::server::engine::place::{Place, SharedJail};
use crate::server::ops::validate;
use crate::server::supply::freezer::Frozen;
use crate::server::supply::meter::{Counters, Meter, Shortage};
use crate::server::util::{cannot, lock, now_ms};

/// Connections to one session's ports at one time.
pub const MAX_TUNNELS: usize = 256;

const LOST: &str = "the session's processes and variables are lost, and its files remain";

pub struct Session {
    pub id: String,
    pub owner: Owner,
    pub tenant: Tenant,
    pub label: Option<String>,
    /// The one that it was opened with, whatever has been reloaded since.
    pub engine: Arc<Engine>,
    pub environment: Option<String>,
    /// For code that names none.
    pub language: Option<String>,
    pub system: Option<System>,
    pub bounds: Bounds,
    pub overcommitted: bool,
    /// Absolute.
    pub cwd: Option<String>,
    /// Where its proxy may connect to, if it has one.
    pub grants: Option<Grants>,
    pub env: BTreeMap<String, String>,
    pub allow: Option<Vec<String>>,
    /// The Python of which a worker waits in the jail, or why none does.
    pub warm: Result<String, String>,
    pub operations: Arc<Operations>,
    pub meter: Meter,
    pub processes: Processes,
    /// Room for connections to its ports.
    pub tunnels: Semaphore,
    pub jail: SharedJail,
    /// Oldest first, so the first is its own Python.
    pub interpreters: Mutex<Vec<Arc<Interpreter>>>,
    /// For each connection, the lock on which its runs and file operations queue.
    pub lines: Mutex<HashMap<u64, Weak<tokio::sync::Mutex<()>>>>,
    pub activity: watch::Sender<Activity>,
    /// Set once it has the interpreters that it had in its last jail.
    pub is_ready: OnceLock<()>,
    /// If it outlives this jail: cancelled when it ends for good.
    pub lasts_until: Option<CancellationToken>,
    /// Cancelled when this jail is to end.
    pub closed: CancellationToken,
}

#[derive(Clone, Copy)]
pub struct Activity {
    pub visits: usize,
    pub last_visit_ms: u64,
}

/// Keeps all of a session's processes frozen, and its runs' clocks. The processes go on first.
pub struct Stopped {
    _frozen: Frozen,
    _clocks: StoppedClocks,
}

/// A request's use of a session, which keeps it from being idle.
pub struct Visit {
    session: Arc<Session>,
    _place_in_line: Option<OwnedMutexGuard<()>>,
}

/// Sole use of one of a session's interpreters, for a run.
pub struct Lease {
    pub state: OwnedMutexGuard<State>,
    pub interpreter: Arc<Interpreter>,
    pub session: Visit,
}

/// It is not `not_found`, which tells clients that the session has ended.
fn no_such_interpreter(name: &str) -> ErrorReply {
    ErrorReply::invalid(format_args!(
        "the session has no interpreter \"{name:.64}\"; interpreter_open makes one"
    ))
}

/// An error that names the system's cause.
pub fn with_errno(code: ErrorCode, errno: Errno, message: impl std::fmt::Display) -> ErrorReply {
    ErrorReply { errno: Some(format!("{errno:?}")), ..ErrorReply::new(code, message) }
}

impl Session {
    pub fn outlives_jail(&self) -> bool {
        self.lasts_until.as_ref().is_some_and(|ended| !ended.is_cancelled())
    }

    /// What the end of its jail means for it.
    pub fn fate(&self) -> &'static str {
        if self.outlives_jail() { LOST } else { "the session is closed" }
    }

    /// For a request that was under way when its jail ended. `not_found` tells clients that the session has.
    pub fn gone(&self) -> ErrorReply {
        match self.outlives_jail() {
            true => ErrorReply::invalid(LOST),
            false => ErrorReply::new(ErrorCode::NotFound, "no such session; it has been closed"),
        }
    }

    pub async fn stop(&self) -> Result<Stopped, ErrorReply> {
        let lacking = || {
            ErrorReply::new(
                ErrorCode::NotPermitted,
                "the daemon cannot use the host's freezer; mount that cgroup v1 controller, or boot with cgroup v2",
            )
        };
        let freezer = self.jail.handle.freezer.as_ref().ok_or_else(lacking)?;
        let _clocks = self.operations.stop_clocks().await.map_err(|_| self.no_answer())?;
        Ok(Stopped { _frozen: freezer.freeze().await.map_err(cannot("freeze the session"))?, _clocks })
    }

    fn no_answer(&self) -> ErrorReply {
        if self.closed.is_cancelled() {
            return self.gone();
        }
        let cause = match self.meter.shortage(Counters::default()) {
            Some(shared @ Shortage::Shared) => format!(": {shared}"),
            _ => ", perhaps of files that filled its memory_mb".into(),
        };
        self.closed.cancel();
        ErrorReply::internal(format_args!("the session's jail has died{cause}; {}", self.fate()))
    }

    /// Gives a run the session's environment, variables and budget, and its language where the run names none.
    pub fn adopt(&self, request: &mut RunRequest) -> Result<(), ErrorReply> {
        let own = self.environment.clone();
        if request.environment.is_some() && request.environment != own {
            return Err(ErrorReply::invalid(
                "environment is set by session_open, for the session's whole life",
            ));
        }
        request.environment = own;
        request.user = self.user(request.user.take())?;
        if request.language.is_none() && request.argv.is_none() {
            request.language = self.language.clone();
        }
        request.env = self.env.clone().into_iter().chain(std::mem::take(&mut request.env)).collect();
        request.allow = self.allow.clone();
        request.cwd = request.cwd.as_deref().map(|cwd| self.locate(cwd));
        Ok(())
    }

    /// In a system session: `named`, or else its own user.
    pub fn user(&self, named: Option<String>) -> Result<Option<String>, ErrorReply> {
        system::check_user(named.as_deref(), self.system.is_some())?;
        Ok(named.or_else(|| Some(lock(&self.system.as_ref()?.user).clone())))
    }

    /// Where its runtimes are. Absent: on the host.
    pub fn runtimes(&self) -> Result<Option<&Environment>, ErrorReply> {
        match &self.system {
            Some(system) => system::runtimes(&self.engine, &system.files),
            None => validate::environment(&self.engine, self.environment.as_deref()),
        }
    }

    /// Fails, and closes the session, if the store has not kept what it wrote. No result is worth anything then.
    pub fn check_disk(&self) -> Result<(), ErrorReply> {
        let Some(System { disk, .. }) = &self.system else { return Ok(()) };
        if disk.has_failed() && !self.closed.is_cancelled() {
            self.give_up_disk();
        }
        match disk.is_given_up() {
            true => Err(ErrorReply::internal(
                "the host's storage.dir is full or has failed; the session is closed",
            )),
            false => Ok(()),
        }
    }

    pub fn give_up_disk(&self) {
        tracing::warn!(label = self.label, tenant = %self.tenant.name, "storage.dir has no room for a session");
        self.system.iter().for_each(|system| system.disk.give_up());
        self.closed.cancel();
    }

    /// Makes a working folder, unless it is there.
    pub async fn make_folder(&self, path: &str, user: Option<String>) -> Result<(), ErrorReply> {
        let operation = Operation::File {
            path: path.into(),
            user: self.user(user)?,
            operation: FileOperation::MakeFolder,
        };
        let made = self.ask(operation, &[], None).await?;
        made.map(drop)
            .map_err(|errno| ErrorReply::invalid(format_args!("cannot make {path:?}: {}", errno.desc())))
    }

    /// Its own Python, whose place holds the jail.
    pub fn own(&self) -> Arc<Interpreter> {
        lock(&self.interpreters)[0].clone()
    }

    pub fn interpreter(&self, name: &str) -> Result<Arc<Interpreter>, ErrorReply> {
        let found = lock(&self.interpreters).iter().find(|each| each.name == name).cloned();
        found.ok_or_else(|| no_such_interpreter(name))
    }

    /// A path as init is to be given it.
    pub fn locate(&self, path: &str) -> String {
        let base = self.cwd.as_ref().filter(|_| !path.is_empty() && !path.starts_with('/'));
        base.map_or_else(|| path.into(), |cwd| format!("{cwd}/{path}"))
    }

    /// Has init do an operation. The outer error means that the session is over.
    pub async fn ask(
        &self,
        operation: Operation,
        fds: &[BorrowedFd<'_>],
        exit: Option<oneshot::Sender<Exit>>,
    ) -> Result<Result<Done, Errno>, ErrorReply> {
        let user = match &operation {
            Operation::File { user, .. } | Operation::Archive { user, .. } => user.clone(),
            Operation::Start(start) => start.exec.user.clone(),
            _ => None,
        };
        let answer = self.operations.ask(operation, fds, exit).await;
        self.check_disk()?;
        match answer {
            Err(Undone::Failed(NO_SUCH_USER)) if user.is_some() => Err(ErrorReply::invalid(format_args!(
                "the session has no user or group {:?}",
                user.unwrap_or_default()
            ))),
            Ok(done) => Ok(Ok(done)),
            Err(Undone::Failed(errno)) => Ok(Err(errno)),
            Err(Undone::NoAnswer) => Err(self.no_answer()),
        }
    }

    /// For a wait of no set length, which ends early with the request or the session.
    pub async fn wait<T>(&self, caller: &Caller, until: impl Future<Output = T>) -> Result<T, ErrorReply> {
        let outcome = tokio::select! {
            biased;
            outcome = until => Ok(outcome),
            () = self.closed.cancelled() => Err(self.gone()),
            () = caller.cancel.cancelled() => Err(EarlyEnd::cancelled().into_error()),
        };
        self.check_disk().and(outcome)
    }

    fn line_of(&self, caller: &Caller) -> Arc<tokio::sync::Mutex<()>> {
        let mut lines = lock(&self.lines);
        lines.get(&caller.peer.serial).and_then(Weak::upgrade).unwrap_or_else(|| {
            let line = Arc::default();
            lines.retain(|_, line| line.strong_count() > 0);
            lines.insert(caller.peer.serial, Arc::downgrade(&line));
            line
        })
    }
}

impl Visit {
    pub fn new(session: Arc<Session>) -> Self {
        session.activity.send_modify(|activity| activity.visits += 1);
        Self { session, _place_in_line: None }
    }

    pub fn share(&self) -> Arc<Session> {
        self.session.clone()
    }

    /// Waits for the connection's earlier runs and file operations.
    pub async fn in_line(mut self, caller: &Caller) -> Result<Self, EarlyEnd> {
        let place = caller.cancel.run_until_cancelled(self.line_of(caller).lock_owned()).await;
        self._place_in_line = Some(place.ok_or_else(EarlyEnd::cancelled)?);
        Ok(self)
    }

    /// Waits for the interpreter's earlier runs. A further interpreter waits for nothing else.
    pub async fn lease(self, interpreter: Arc<Interpreter>, caller: &Caller) -> Result<Lease, EarlyEnd> {
        let session = if interpreter.is_own() { self.in_line(caller).await? } else { self };
        let state = caller.cancel.run_until_cancelled(interpreter.state.clone().lock_owned()).await;
        Ok(Lease { state: state.ok_or_else(EarlyEnd::cancelled)?, interpreter, session })
    }
}

impl Deref for Visit {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.activity.send_modify(|activity| {
            activity.visits -= 1;
            activity.last_visit_ms = now_ms();
        });
    }
}

impl Lease {
    pub fn place(&mut self) -> Result<&mut Place, ErrorReply> {
        if self.session.closed.is_cancelled() {
            return Err(self.session.gone());
        }
        self.state.place.as_mut().ok_or_else(|| no_such_interpreter(&self.interpreter.name))
    }
}
