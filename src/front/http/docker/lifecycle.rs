//! Starting, following, stopping and removing a container. A stopped one is a session that has been put away.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::OwnedMutexGuard;

use super::container::{Container, exit_code, terminal_size};
use super::error::DockerError;
use super::health;
use super::ports::Listeners;
use super::record::{Phase, State};
use crate::client::{Error, Process};
use crate::front::clock::now_ms;
use crate::protocol::{ErrorCode, ProcessOptions, ProcessState, PutAway, SessionInfo, Status};

/// Docker's, for a container that ended because its daemon did.
const LOST_CODE: i32 = 255;
/// A container that uses less than this part of a core computes nothing.
const IDLE_CPU_SHARE: u32 = 100;

/// Keeps a stopped container's files within reach. Dropping it puts the container away again.
pub struct Awake(Option<(Arc<Container>, OwnedMutexGuard<bool>)>);

impl Drop for Awake {
    fn drop(&mut self) {
        if let Some((container, turn)) = self.0.take() {
            tokio::spawn(async move {
                container.put_away().await;
                drop(turn);
            });
        }
    }
}

impl Container {
    fn idle_ms(&self) -> u64 {
        self.daemon.settings.idle.as_millis() as u64
    }

    /// Gives it a jail, unless it has one.
    async fn wake(&self) -> Result<(), DockerError> {
        let is_fresh =
            self.phase() == Phase::Created && now_ms() < self.record.created_ms + self.idle_ms() / 4;
        if is_fresh {
            return Ok(());
        }
        let client = self.daemon.client().await?;
        if client.find_session(&self.session).await?.is_some_and(|session| !session.paused) {
            return Ok(client.set_lifetime(&self.session, self.idle_ms()).await.map(drop)?);
        }
        let resume = async |client: crate::client::Client| {
            client.resume_session(&self.session, Some(self.idle_ms())).await
        };
        match self.daemon.with_room(resume).await {
            Err(error) if error.code() == Some(ErrorCode::NotFound) => {
                self.forget();
                Err(DockerError::missing("container", &self.record.id))
            }
            resumed => Ok(resumed.map(drop)?),
        }
    }

    async fn put_away(&self) {
        let put_away = async { self.daemon.client().await?.pause_session(&self.session, PutAway::Now).await };
        if put_away.await.is_err_and(|error| error.code() == Some(ErrorCode::NotFound)) {
            self.forget();
        }
        self.daemon.room_made.notify_one();
    }

    /// Its session is gone.
    pub fn forget(&self) {
        self.state.send_modify(|state| state.phase = Phase::Removed);
        self.log.end_following();
    }

    pub async fn reach_files(self: &Arc<Self>) -> Result<Awake, DockerError> {
        let turn = self.turn.clone().lock_owned().await;
        match self.phase() {
            Phase::Running | Phase::Paused => self.require_running().map(|()| Awake(None)),
            phase => {
                self.wake().await.map(|()| Awake((phase == Phase::Exited).then(|| (self.clone(), turn))))
            }
        }
    }

    /// Says whether it was stopped before.
    pub async fn start(self: &Arc<Self>) -> Result<bool, DockerError> {
        let mut is_restarting = self.turn.lock().await;
        *is_restarting = false;
        match self.phase() {
            Phase::Running => return Ok(false),
            Phase::Paused => {
                return Err(DockerError::conflict("cannot start a paused container, try unpause instead"));
            }
            _ => {}
        }
        let started = self.launch().await;
        if let Err(fault) = &started {
            self.state.send_modify(|state| {
                state.error.clone_from(&fault.message);
                (state.exit_code, state.ends) =
                    (if state.exit_code == 0 { 128 } else { state.exit_code }, state.ends + 1);
            });
            self.log.end_following();
            self.clear(false).await;
        }
        started.map(|()| true)
    }

    async fn launch(self: &Arc<Self>) -> Result<(), DockerError> {
        let config = &self.record.config;
        self.wake().await?;
        let listeners = Listeners::bind(&self.record.ports, self.daemon.uid)?;
        let size = self
            .record
            .host_config
            .get("ConsoleSize")
            .and_then(|size| serde_json::from_value(size.clone()).ok());
        let options = ProcessOptions {
            terminal: config.tty.then(|| terminal_size(size)),
            lossless: true,
            ..ProcessOptions::argv(config.argv())
        };
        let client = self.daemon.client().await?;
        let started = client.start_process(&self.session, &options).await?;
        let process = client.process(&self.session, started.process);
        if started.not_executed {
            let code = exit_code(&process.wait(None).await?).map_err(DockerError::internal)?;
            self.state.send_modify(|state| state.exit_code = code);
            // Docker's command finds its exit code in these words.
            let why = if code == 127 { "executable file not found in $PATH" } else { "permission denied" };
            return Err(DockerError::invalid(format_args!(
                "unable to start container process: exec: {:?}: {why}",
                started.argv[0]
            )));
        }
        self.state.send_modify(|state| {
            let State { name, ends, .. } = std::mem::take(state);
            let process = started.process;
            let pid = started.pid;
            let ports = listeners.ports();
            *state = State {
                name,
                ends,
                phase: Phase::Running,
                started_ms: now_ms(),
                process,
                pid,
                ports,
                ..State::default()
            };
        });
        let close_input = async {
            if !config.open_stdin && !config.tty {
                // It may have ended already.
                let _ = process.write(b"", true).await;
            }
        };
        let _ = tokio::join!(close_input, self.save());
        tokio::spawn(self.clone().follow(process, listeners));
        Ok(())
    }

    /// Goes on with one that an earlier gateway has left.
    pub async fn take_over(self: Arc<Self>, session: SessionInfo) {
        let state = self.now();
        if state.started_ms > 0 && (session.put_away || !state.is_up()) {
            self.log.note_loss();
        }
        match self.main_process().await {
            _ if !state.is_up() => {}
            Ok(process) if !session.put_away => {
                let listeners = Listeners::bind(&state.ports, self.daemon.uid).unwrap_or_default();
                self.state.send_modify(|state| state.ports = listeners.ports());
                tokio::spawn(self.follow(process, listeners));
            }
            _ => self.end(Err("it was stopped while no gateway ran".into())).await,
        }
    }

    async fn follow(self: Arc<Self>, process: Process, listeners: Listeners) {
        let ended = tokio::select! {
            ended = self.take_output(&process) => ended,
            never = listeners.serve(&self) => never,
            never = health::check(&self) => never,
            never = self.keep_alive() => never,
        };
        drop(listeners);
        let ended = ended.map_err(|error| match error {
            Error::Reply(reply) if reply.code == ErrorCode::InvalidRequest => {
                format!("it was idle for {} s, or its jail has failed", self.daemon.settings.idle.as_secs())
            }
            other => DockerError::from(other).message,
        });
        self.end(ended).await;
    }

    async fn take_output(&self, process: &Process) -> Result<ProcessState, Error> {
        let mut offset = 0;
        loop {
            let read = process.read(offset, None).await?;
            if read.skipped > 0 {
                self.log.note_loss();
            }
            for piece in read.output {
                self.log.add(piece).await;
            }
            offset = read.offset;
            if let Some(ended) = read.ended {
                return Ok(ended);
            }
        }
    }

    /// The daemon puts the session away at the end of its lifetime, so that needs no gateway.
    async fn keep_alive<T>(&self) -> T {
        let period = self.daemon.settings.idle / 4;
        let mut cpu_ms = 0;
        loop {
            tokio::time::sleep(period).await;
            let Ok(client) = self.daemon.client().await else { continue };
            let now = client
                .find_session(&self.session)
                .await
                .ok()
                .flatten()
                .map_or(cpu_ms, |session| session.cpu_ms);
            let computed = Duration::from_millis(now.saturating_sub(std::mem::replace(&mut cpu_ms, now)));
            if self.was_used() || computed > period / IDLE_CPU_SHARE {
                let _ = client.set_lifetime(&self.session, self.idle_ms()).await;
            }
        }
    }

    async fn end(&self, ended: Result<ProcessState, String>) {
        let is_restarting = self.turn.lock().await;
        if self.phase() == Phase::Removed {
            return;
        }
        let out_of_memory = ended.as_ref().is_ok_and(|ended| ended.status == Some(Status::OutOfMemory));
        let code = ended.and_then(|ended| exit_code(&ended));
        self.state.send_modify(|state| {
            (state.phase, state.finished_ms, state.ends) = (Phase::Exited, now_ms(), state.ends + 1);
            (state.pid, state.ports, state.out_of_memory) = (0, Vec::new(), out_of_memory);
            (state.exit_code, state.error) =
                code.map_or_else(|error| (LOST_CODE, error), |code| (code, String::new()));
        });
        self.log.end_following();
        self.clear(*is_restarting).await;
    }

    /// After its end.
    async fn clear(&self, is_restarting: bool) {
        if self.record.removes_itself() && !is_restarting {
            let _ = self.close().await;
        } else if self.phase() == Phase::Exited {
            let _ = tokio::join!(self.save(), self.put_away());
        }
    }

    pub async fn signal(&self, signal: i32) -> Result<(), DockerError> {
        if self.phase() == Phase::Paused {
            self.set_paused(false).await?;
        }
        self.require_running()?;
        match self.main_process().await?.signal_alone(signal).await {
            // It has ended meanwhile.
            Err(error) if error.code().is_some_and(|code| code != ErrorCode::Internal) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// Sends `signal`, and SIGKILL if the container is still there after `patience`. Says whether it was running.
    pub async fn stop(&self, signal: i32, patience: Duration) -> Result<bool, DockerError> {
        let before = self.now();
        for (signal, patience) in [(signal, patience), (libc::SIGKILL, Duration::MAX)] {
            match self.signal(signal).await {
                Err(fault) if fault.status == StatusCode::CONFLICT => break,
                sent => sent?,
            }
            let ending = self.until(|state| state.ends > before.ends || !state.is_up());
            if tokio::time::timeout(patience, ending).await.is_ok() {
                break;
            }
            // A reader that takes no more output must not keep it from ending.
            self.log.end_following();
        }
        // By now it has also been put away.
        drop(self.turn.lock().await);
        Ok(before.is_up())
    }

    pub async fn set_paused(&self, is_paused: bool) -> Result<(), DockerError> {
        let _turn = self.turn.lock().await;
        let client = self.daemon.client().await?;
        match (self.phase(), is_paused) {
            (Phase::Running, true) => _ = client.pause_session(&self.session, PutAway::Never).await?,
            (Phase::Paused, false) => _ = client.resume_session(&self.session, Some(self.idle_ms())).await?,
            (_, true) => return self.require_running(),
            (_, false) => {
                return Err(DockerError::conflict(format_args!(
                    "container {} is not paused",
                    self.record.id
                )));
            }
        }
        self.state.send_modify(|state| state.phase = if is_paused { Phase::Paused } else { Phase::Running });
        Ok(self.save().await?)
    }

    pub async fn remove(&self, force: bool) -> Result<(), DockerError> {
        let _turn = self.turn.lock().await;
        let state = self.now();
        if state.is_up() && !force {
            let advice = "stop the container before removing or force remove";
            return Err(DockerError::conflict(format_args!(
                "cannot remove container \"/{}\": container is running: {advice}",
                state.name
            )));
        }
        self.close().await
    }

    async fn close(&self) -> Result<(), DockerError> {
        match self.daemon.client().await?.close_session(&self.session).await {
            Err(error) if error.code() != Some(ErrorCode::NotFound) => return Err(error.into()),
            _ => self.daemon.room_made.notify_one(),
        }
        self.state.send_modify(|state| {
            state.exit_code = if state.is_up() { 128 + libc::SIGKILL } else { state.exit_code };
            state.phase = Phase::Removed;
        });
        self.forget();
        Ok(())
    }
}
