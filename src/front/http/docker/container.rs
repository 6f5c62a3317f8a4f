//! One container: its session, its state and its output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use tokio::sync::{Mutex, watch};

use super::daemon::Daemon;
use super::error::DockerError;
use super::log::Log;
use super::record::{Phase, Record, STATE_NOTE, State};
use crate::client::{Error, Process};
use crate::protocol::{ProcessState, TerminalSize};

pub const USUAL_TERMINAL: TerminalSize = TerminalSize { rows: 24, columns: 80 };

pub struct Container {
    pub daemon: Arc<Daemon>,
    pub session: String,
    pub record: Record,
    pub state: watch::Sender<State>,
    pub log: Log,
    /// Held to start it, to pause it, or to take its jail away. It holds whether `docker restart` is at work.
    pub turn: Arc<Mutex<bool>>,
    /// Whether a request has named it since the last look.
    was_named: AtomicBool,
    visitors: Arc<()>,
}

/// A stream or a connection, which keeps its container from being idle.
pub struct Visit(#[allow(dead_code, reason = "it is only counted")] Arc<()>);

impl Container {
    pub fn new(daemon: Arc<Daemon>, session: String, record: Record, state: State) -> Arc<Self> {
        let (log, turn, was_named, visitors) = Default::default();
        Arc::new(Self {
            daemon,
            session,
            record,
            state: watch::Sender::new(state),
            log,
            turn,
            was_named,
            visitors,
        })
    }

    pub fn now(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn phase(&self) -> Phase {
        self.state.borrow().phase
    }

    pub async fn until(&self, is_reached: impl FnMut(&State) -> bool) -> State {
        self.state.subscribe().wait_for(is_reached).await.map_or_else(|_| self.now(), |state| state.clone())
    }

    pub fn visit(&self) -> Visit {
        self.was_named.store(true, Ordering::Relaxed);
        Visit(self.visitors.clone())
    }

    /// Whether a client has had to do with it since the last call.
    pub fn was_used(&self) -> bool {
        self.was_named.swap(false, Ordering::Relaxed) || Arc::strong_count(&self.visitors) > 1
    }

    /// Notes the state on the session, for the next gateway.
    pub async fn save(&self) -> Result<(), Error> {
        let state = json!(self.now()).to_string();
        self.daemon.client().await?.set_note(&self.session, STATE_NOTE, &state).await.map(drop)
    }

    pub fn require_running(&self) -> Result<(), DockerError> {
        let id = &self.record.id;
        match self.phase() {
            Phase::Running => Ok(()),
            Phase::Paused => Err(DockerError::conflict(format_args!(
                "container {id} is paused, unpause the container first"
            ))),
            _ => Err(DockerError::conflict(format_args!("container {id} is not running"))),
        }
    }

    /// After its jail has gone: whether that is because its program has ended, or because it was removed.
    pub async fn was_stopped(&self) -> bool {
        let ended =
            tokio::time::timeout(std::time::Duration::from_secs(5), self.until(|state| !state.is_up())).await;
        ended.is_ok_and(|state| state.error.is_empty())
    }

    pub async fn main_process(&self) -> Result<Process, Error> {
        let number = self.state.borrow().process;
        Ok(self.daemon.client().await?.process(&self.session, number))
    }
}

/// As a shell gives it. The error says why the program has none.
pub fn exit_code(ended: &ProcessState) -> Result<i32, String> {
    let own = ended.exit_code.or(ended.signal.map(|signal| 128 + signal));
    let failed = || ended.message.clone().unwrap_or("the daemon has lost the process".into());
    ended.status.map(|_| own.unwrap_or(128 + libc::SIGKILL)).ok_or_else(failed)
}

/// From Docker's `[height, width]`.
pub fn terminal_size(size: Option<[u16; 2]>) -> TerminalSize {
    size.filter(|size| !size.contains(&0))
        .map_or(USUAL_TERMINAL, |[rows, columns]| TerminalSize { rows, columns })
}
