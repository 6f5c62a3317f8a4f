//! The operations on a session's processes.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::errno::Errno;
use tokio::sync::oneshot;

use super::interpreter::State;
use super::process::{Ending, Ends, Process, Surroundings};
use super::registry::Sessions;
use super::session::{Session, Visit, with_errno};
use super::system;
use crate::ipc::init::Exec;
use crate::ipc::layout::WORKSPACE;
use crate::ipc::operation::{Operation, OperationResult, Start};
use crate::languages::Runtime;
use crate::protocol::{ErrorCode, ErrorReply, ProcessOutput, ProcessState, RunRequest};
use crate::server::clients::peer::Caller;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::plan::Plan;
use crate::server::engine::program;
use crate::server::ops::request::{
    ProcessReadOp, ProcessResizeOp, ProcessSignalOp, ProcessStartOp, ProcessWaitOp, ProcessWriteOp,
};
use crate::server::ops::validate::{self, require};
use crate::server::util::cannot;

const MAX_NOTE_BYTES: usize = 8 << 10;
/// How much of each argument a state repeats, and how many of them.
const SHOWN_CHARACTERS: usize = 1024;
const SHOWN_ARGUMENTS: usize = 64;

impl Sessions {
    pub async fn start_process(
        &self,
        op: ProcessStartOp,
        caller: &Caller,
    ) -> Result<ProcessState, ErrorReply> {
        let session = self.visit(&op.session, caller)?;
        let engine = &session.engine;
        let bounds = session.bounds;
        let terminal = op.terminal;
        let (plan, exec) = plan(&session, &op)?;
        let shown = exec.argv.iter().take(SHOWN_ARGUMENTS).map(|word| format!("{word:.SHOWN_CHARACTERS$}"));
        let argv = shown.collect();
        let cwd = exec.cwd.clone();
        let policy = plan.policy()?;

        let (_turn, []) = engine.admit([], &bounds, caller).await.map_err(EarlyEnd::into_error)?;
        if let Ok(State { place: Some(place), .. }) = session.own().state.try_lock().as_deref() {
            self.note_network_use(&session, place);
        }
        let pipes = terminal.is_none().then(Ends::pipes).transpose().map_err(cannot("make a stream"))?;
        let before = session.meter.counters().unwrap_or_default();
        let fds: Vec<BorrowedFd> = pipes.iter().flat_map(|(_, theirs)| theirs).map(AsFd::as_fd).collect();
        let (ended, exit) = oneshot::channel();
        let operation = Operation::Start(Start { exec, policy, terminal }.into());
        let done =
            session.ask(operation, &fds, Some(ended)).await?.map_err(|errno| not_started(errno, &cwd))?;
        let ends = match pipes {
            Some((ends, _)) => Ok(ends),
            None => done.fd.ok_or(Errno::EMFILE.into()).and_then(Ends::terminal),
        };
        let OperationResult { pid, not_executed, .. } = done.outcome;
        let terminal = terminal.is_some();
        let state = ProcessState {
            pid,
            argv,
            terminal,
            not_executed,
            note: op.note,
            running: true,
            ..ProcessState::default()
        };
        match ends.and_then(|ends| {
            Process::follow(
                surroundings(&session),
                (done.number, state),
                ends,
                Ending { exit, before, wall_ms: op.wall_ms },
                op.lossless,
            )
        }) {
            Ok(process) => Ok(session.processes.add(process)),
            Err(error) => {
                let _ = session.ask(Operation::kill(done.number), &[], None).await;
                Err(cannot("follow the process")(error))
            }
        }
    }

    pub fn list_processes(&self, id: &str, caller: &Caller) -> Result<Vec<ProcessState>, ErrorReply> {
        Ok(self.visit(id, caller)?.processes.states())
    }

    fn process(&self, id: &str, number: u64, caller: &Caller) -> Result<(Visit, Arc<Process>), ErrorReply> {
        let session = self.visit(id, caller)?;
        let process = session.processes.get(number);
        let why = if number < session.processes.first && number > 0 {
            "; it was lost when the session restarted"
        } else {
            ""
        };
        let unknown =
            || ErrorReply::new(ErrorCode::NotFound, format_args!("the session has no process {number}{why}"));
        Ok((session, process.ok_or_else(unknown)?))
    }

    pub async fn read_process(
        &self,
        op: ProcessReadOp,
        caller: &Caller,
    ) -> Result<ProcessOutput, ErrorReply> {
        let (session, process) = self.process(&op.session, op.process, caller)?;
        require(op.offset <= process.output_end(), "offset is past the end of the process's output")?;
        session.wait(caller, at_most(op.wait_ms, process.until_output(op.offset))).await?;
        caller.until_caught_up().await?;
        Ok(process.read(op.offset))
    }

    pub async fn wait_for_process(
        &self,
        op: ProcessWaitOp,
        caller: &Caller,
    ) -> Result<ProcessState, ErrorReply> {
        let (session, process) = self.process(&op.session, op.process, caller)?;
        if op.wait_ms != Some(0) {
            process.doubt_a_reader();
        }
        session.wait(caller, at_most(op.wait_ms, process.until_ended())).await?;
        Ok(process.state.borrow().clone())
    }

    pub async fn write_to_process(&self, op: ProcessWriteOp, caller: &Caller) -> Result<(), ErrorReply> {
        let (session, process) = self.process(&op.session, op.process, caller)?;
        let closed = |_| with_errno(ErrorCode::InvalidRequest, Errno::EPIPE, "the process's input is closed");
        session.wait(caller, process.write(&op.data, op.eof)).await?.map_err(closed)
    }

    pub async fn signal_process(&self, op: ProcessSignalOp, caller: &Caller) -> Result<(), ErrorReply> {
        require((1..32).contains(&op.signal), "signal must be a number from 1 to 31")?;
        let (session, process) = self.process(&op.session, op.process, caller)?;
        process.killed_by_client.fetch_or(op.signal == libc::SIGKILL, Ordering::Relaxed);
        let operation = Operation::Signal { started: process.operation, signal: op.signal, alone: op.alone };
        session.ask(operation, &[], None).await?.map(drop).map_err(cannot("send the signal"))
    }

    pub fn resize_process(&self, op: ProcessResizeOp, caller: &Caller) -> Result<(), ErrorReply> {
        let (_, process) = self.process(&op.session, op.process, caller)?;
        require(process.state.borrow().terminal, "the process has no terminal")?;
        process.resize(op.terminal).map_err(cannot("resize the terminal"))
    }
}

fn surroundings(session: &Session) -> Surroundings {
    Surroundings {
        operations: session.operations.clone(),
        meter: session.meter.clone(),
        freezer: session.jail.handle.freezer.clone(),
        bounds: session.bounds,
        engine: session.engine.clone(),
        grants: session.grants.clone(),
        kept_bytes: session.processes.kept_bytes.clone(),
    }
}

fn plan<'a>(session: &'a Session, op: &ProcessStartOp) -> Result<(Plan<'a>, Exec), ErrorReply> {
    validate::at_most(op.note.as_ref().map_or(0, String::len), MAX_NOTE_BYTES, "bytes in note")?;
    require(op.wall_ms != Some(0), "wall_ms must be at least 1")?;
    let mut request = RunRequest::argv(&op.argv);
    let source = op.argv.first().map(|path| session.locate(path)).unwrap_or_default();
    if let Some(language) = &op.language {
        validate::check_path("argv", &source)?;
        request =
            RunRequest { args: op.argv[1..].into(), allow_empty: true, ..RunRequest::code(language, "") };
    }
    (request.env, request.cwd) = (op.env.clone(), op.cwd.clone().or(session.cwd.clone()));
    request.session = Some(session.id.clone());
    request.user.clone_from(&op.user);
    session.adopt(&mut request)?;
    if op.terminal.is_some() {
        request.env.entry("TERM".into()).or_insert("xterm-256color".into());
    }
    let plan = validate::plan_in(&session.engine, session.runtimes()?, request, Some(&session.bounds))?;
    require(!plan.runtime.is_some_and(Runtime::is_compiled), "a process's language must need no compiler")?;
    let mut exec = program::command(&plan, &Path::new(WORKSPACE).join(source).to_string_lossy(), false);
    if session.system.is_some() {
        system::adapt(&mut exec, &plan.request);
    }
    Ok((plan, exec))
}

async fn at_most(wait_ms: Option<u64>, until: impl Future<Output = ()>) {
    let _ = tokio::time::timeout(Duration::from_millis(wait_ms.unwrap_or(u64::MAX)), until).await;
}

fn not_started(errno: Errno, cwd: &str) -> ErrorReply {
    let (code, message) = match errno {
        Errno::EAGAIN => (ErrorCode::Busy, "the session has reached its limit of processes (pids)".into()),
        Errno::ENOSPC => (ErrorCode::Busy, "the session has all the terminals that it can have".into()),
        Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP | Errno::ENAMETOOLONG => {
            (ErrorCode::InvalidRequest, format!("cannot enter {cwd:?}: {}", errno.desc()))
        }
        _ => (ErrorCode::Internal, format!("cannot start the process: {errno}")),
    };
    with_errno(code, errno, message)
}
