//! One process beside a session's cells: its streams, and the task that follows it to its end.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot, watch};

use super::transcript::{Capacity, Transcript};
use crate::config::limits::Bounds;
use crate::ipc::init::{Ended, TimeLimit};
use crate::ipc::operation::{Exit, Operation};
use crate::protocol::{ErrorReply, ProcessOutput, ProcessState, RunResult, Stream, TerminalSize};
use crate::server::egress::Grants;
use crate::server::engine::context::Engine;
use crate::server::engine::facts::Facts;
use crate::server::engine::judge::{self, Policy, Role};
use crate::server::engine::operations::Operations;
use crate::server::engine::output::{self, Capture};
use crate::server::ops::installers;
use crate::server::supply::freezer::Freezer;
use crate::server::supply::kept_output::KeptOutput;
use crate::server::supply::meter::{Counters, Meter, Shortage};
use crate::server::util::lock;

/// After each piece of output that pushes out unread output, so that a flood costs the server little.
const FLOOD_PAUSE: Duration = Duration::from_millis(1);
/// A kill for lack of memory is held against a process that ends within once or twice this time.
const BLAME_PERIOD: Duration = Duration::from_secs(5);
/// How much of the end of its output is searched for an installer's failure.
const ADVISED_BYTES: usize = 4096;
const END_OF_INPUT: &[u8] = b"\x04";

pub struct Process {
    /// The number of the operation that started it.
    pub operation: u64,
    /// Its receivers also hear of new output.
    pub state: watch::Sender<ProcessState>,
    transcript: Mutex<Transcript>,
    was_read: Notify,
    /// A pipe, or the terminal. Absent once it is closed.
    input: Mutex<Option<Arc<AsyncFd<OwnedFd>>>>,
    /// Writes queue on this.
    writing: tokio::sync::Mutex<()>,
    pub killed_by_client: AtomicBool,
    pub ended_at: OnceLock<Instant>,
}

/// The server's ends of a process's streams.
pub struct Ends {
    input: OwnedFd,
    outputs: Vec<(Stream, Capture)>,
}

impl Ends {
    /// Also returns the three ends for the program.
    pub fn pipes() -> io::Result<(Self, [OwnedFd; 3])> {
        let (stdin, input) = output::pipe()?;
        let ((out, stdout), (err, stderr)) = (Capture::new(usize::MAX)?, Capture::new(usize::MAX)?);
        let outputs = vec![(Stream::Stdout, out), (Stream::Stderr, err)];
        Ok((Self { input, outputs }, [stdin, stdout, stderr]))
    }

    pub fn terminal(input: OwnedFd) -> io::Result<Self> {
        Ok(Self { outputs: vec![(Stream::Stdout, Capture::of(input.try_clone()?, usize::MAX)?)], input })
    }
}

/// What a process needs of its session.
pub struct Surroundings {
    pub operations: Arc<Operations>,
    pub meter: Meter,
    pub freezer: Option<Arc<Freezer>>,
    pub bounds: Bounds,
    pub engine: Arc<Engine>,
    pub grants: Option<Grants>,
    /// What all of the session's transcripts hold.
    pub kept_bytes: Arc<KeptOutput>,
}

/// What tells how a process has ended.
pub struct Ending {
    pub exit: oneshot::Receiver<Exit>,
    /// The session's counters from before its start.
    pub before: Counters,
    pub wall_ms: Option<u64>,
}

impl Process {
    /// Follows a process that has just started.
    pub fn follow(
        session: Surroundings,
        (operation, state): (u64, ProcessState),
        Ends { input, mut outputs }: Ends,
        Ending { exit, mut before, wall_ms }: Ending,
        is_lossless: bool,
    ) -> io::Result<Arc<Self>> {
        fcntl(&input, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        outputs.iter_mut().try_for_each(|(_, capture)| capture.watch())?;
        let process = Arc::new(Self {
            operation,
            state: watch::Sender::new(state),
            transcript: Transcript::new(session.kept_bytes.clone(), is_lossless).into(),
            was_read: Notify::new(),
            input: Some(Arc::new(crate::sys::reactor::watch(input, Interest::WRITABLE)?)).into(),
            writing: Default::default(),
            killed_by_client: false.into(),
            ended_at: OnceLock::new(),
        });
        let this = process.clone();
        tokio::spawn(async move {
            let mut overdue = None;
            let enforce_limit = async {
                let limit = Duration::from_millis(wall_ms.unwrap_or(u64::MAX));
                match &session.freezer {
                    Some(freezer) => freezer.sleep(limit).await,
                    None => tokio::time::sleep(limit).await,
                }
                overdue = wall_ms;
                let _ = session.operations.ask(Operation::kill(operation), &[], None).await;
                std::future::pending().await
            };
            let forget_old_kills = async {
                let mut newer = before;
                loop {
                    tokio::time::sleep(BLAME_PERIOD).await;
                    (before, newer) = (newer, session.meter.counters().unwrap_or(newer));
                }
            };
            let exit = tokio::select! {
                biased;
                exit = this.take_output(outputs, exit) => exit,
                never = enforce_limit => never,
                never = forget_old_kills => never,
            };
            *lock(&this.input) = None;
            this.advise(&session);
            this.settle(this.judge(&session, exit, before, overdue));
        });
        Ok(process)
    }

    /// Until the process ends. `None` means that the jail ended first.
    async fn take_output(
        &self,
        mut outputs: Vec<(Stream, Capture)>,
        mut exit: oneshot::Receiver<Exit>,
    ) -> Option<Exit> {
        let exit = loop {
            let more = async {
                self.wait_for_room().await;
                std::future::poll_fn(|context| {
                    let read = outputs.iter_mut().map(|(_, capture)| capture.poll_read(context));
                    if read.filter(Poll::is_ready).count() > 0 { Poll::Ready(()) } else { Poll::Pending }
                })
                .await
            };
            tokio::select! { biased; exit = &mut exit => break exit.ok(), () = more => {} }
            self.record(&mut outputs);
        };
        outputs.iter_mut().for_each(|(_, capture)| capture.drain());
        self.record(&mut outputs);
        // Its children may go on writing to a pipe. A terminal is closed, which hangs up on them.
        if !self.state.borrow().terminal {
            outputs.into_iter().for_each(|(_, capture)| drop(capture.finish()));
        }
        exit
    }

    async fn wait_for_room(&self) {
        loop {
            let room = lock(&self.transcript).make_room(Instant::now());
            match room {
                Capacity::Free => return,
                Capacity::Made => return tokio::time::sleep(FLOOD_PAUSE).await,
                Capacity::NotBefore(time) => {
                    _ = tokio::time::timeout_at(time.into(), self.was_read.notified()).await
                }
            }
        }
    }

    fn record(&self, outputs: &mut [(Stream, Capture)]) {
        outputs.iter_mut().for_each(|(stream, capture)| lock(&self.transcript).push(*stream, capture.take()));
        self.state.send_modify(|state| state.offset = self.output_end());
    }

    /// Adds a last line to the output of an installer that lacked a grant.
    fn advise(&self, session: &Surroundings) {
        let mut transcript = lock(&self.transcript);
        let tail = transcript.tail(ADVISED_BYTES);
        let network = &session.engine.config.network;
        let grants = session.grants.as_ref();
        for advice in installers::advice(network, grants, &[&String::from_utf8_lossy(&tail)]) {
            let stream = if self.state.borrow().terminal { Stream::Stdout } else { Stream::Stderr };
            transcript.push(stream, format!("nscell: {advice}\n").into());
        }
    }

    /// `overdue` is the time limit that it was killed for.
    fn judge(
        &self,
        session: &Surroundings,
        exit: Option<Exit>,
        before: Counters,
        overdue: Option<u64>,
    ) -> Result<RunResult, ErrorReply> {
        let shortage = session.meter.shortage(before);
        let Exit { status, exec_errno, refused } = exit.ok_or_else(|| {
            let cause = shortage.filter(|why| *why == Shortage::Shared).map(|why| format!(": {why}"));
            ErrorReply::internal(format_args!(
                "the session ended before the program did{}",
                cause.unwrap_or_default()
            ))
        })?;
        let status = ExitStatus::from_raw(status);
        let killed = status.signal() == Some(libc::SIGKILL) && !self.killed_by_client.load(Ordering::Relaxed);
        let out_of_time = (killed && overdue.is_some()).then_some(TimeLimit::Wall);
        let facts = Facts {
            status: Some(status),
            // The count is the whole session's, so it is held only against a process that nobody else has killed.
            shortage: shortage.filter(|_| killed && overdue.is_none()),
            ended: Ended { exec_errno, refused, out_of_time, ..Ended::default() },
            ..Facts::default()
        };
        let program = self.state.borrow().argv[0].clone();
        let role = Role::Program(Some(&program));
        let isolation = &session.engine.isolation;
        let bounds = &Bounds { wall_ms: overdue.unwrap_or_default(), ..session.bounds };
        judge::judge(facts, Policy { role, bounds, runtime: None, isolation })
    }

    fn settle(&self, verdict: Result<RunResult, ErrorReply>) {
        self.ended_at.get_or_init(Instant::now);
        if let Ok(result) = &verdict {
            lock(&self.transcript).push(Stream::Stderr, result.stderr.clone().into());
        }
        self.state.send_modify(|state| {
            (state.running, state.offset) = (false, self.output_end());
            match verdict {
                Ok(RunResult { status, exit_code, signal, message, .. }) => {
                    (state.status, state.exit_code) = (Some(status), exit_code);
                    (state.signal, state.message) = (signal, message);
                }
                Err(error) => state.message = Some(error.message),
            }
        });
    }

    pub fn output_end(&self) -> u64 {
        lock(&self.transcript).end()
    }

    /// Returns once there is output after `offset`, or no more can come.
    pub async fn until_output(&self, offset: u64) {
        lock(&self.transcript).acknowledge(offset);
        self.was_read.notify_one();
        let _ = self.state.subscribe().wait_for(|state| !state.running || self.output_end() > offset).await;
    }

    pub fn discard_output(&self) {
        lock(&self.transcript).discard(Instant::now());
    }

    pub fn doubt_a_reader(&self) {
        lock(&self.transcript).doubt_a_reader();
        self.was_read.notify_one();
    }

    pub async fn until_ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| !state.running).await;
    }

    pub fn read(&self, offset: u64) -> ProcessOutput {
        // In this order, no output can come between the two.
        let ended = Some(self.state.borrow().clone()).filter(|state| !state.running);
        ProcessOutput { ended, ..lock(&self.transcript).read(offset) }
    }

    pub async fn write(&self, data: &[u8], eof: bool) -> io::Result<()> {
        let _turn = self.writing.lock().await;
        let terminal = self.state.borrow().terminal;
        let Some(input) = lock(&self.input).clone() else {
            return if data.is_empty() { Ok(()) } else { Err(Errno::EPIPE.into()) };
        };
        let writing = async {
            for mut rest in [data, if eof && terminal { END_OF_INPUT } else { b"" }] {
                while !rest.is_empty() {
                    let write = |fd: &OwnedFd| Ok(nix::unistd::write(fd, rest)?);
                    rest = &rest[input.async_io(Interest::WRITABLE, write).await?..];
                }
            }
            Ok(())
        };
        let written = tokio::select! {
            biased;
            written = writing => written,
            () = self.until_ended() => Err(Errno::EPIPE.into()),
        };
        lock(&self.input).take_if(|_| eof && !terminal);
        written
    }

    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(lock(&self.input).iter().try_for_each(|terminal| tcsetwinsize(terminal.get_ref(), size))?)
    }
}
