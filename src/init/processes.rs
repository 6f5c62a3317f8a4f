//! The jail's processes: starting them, waiting for what they and the server do, and reaping them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::beside::Beside;
use super::job_channel::{Event, JobChannel};
use super::launch::{self, Child, LaunchError, OomScore};
use super::relay::Relay;
use super::resident::{Link, Resident};
use super::running::{EVERYONE, Running, WORKER};
use super::supervisor::{self, Supervisor};
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::init::{Attempt, Job, Launch};
use crate::ipc::operation::{OperationResult, Start};
use crate::sys;

pub struct Processes<'a> {
    pub supervisor: Supervisor,
    /// The first is the one that the jail was built with.
    pub channels: Vec<JobChannel>,
    /// In a session.
    pub beside: Option<Beside>,
    /// What they were all killed for between two jobs.
    pub refused_earlier: Option<Attempt>,
    /// Until it gets a job.
    worker: Option<&'a Channel>,
    child_ended: SignalFd,
    oom_score: Option<OomScore>,
}

/// What has happened during one wait.
pub struct Happened {
    pub child_ended: bool,
    pub operation: bool,
    /// Each with its channel's index.
    pub events: Vec<(usize, Event)>,
}

impl<'a> Processes<'a> {
    /// Init must be dumpable.
    pub fn new(server: Channel, worker: Option<&'a Channel>, session: bool) -> Result<Self, Failure> {
        // SIGCHLD is blocked already: the spawner waits for it in the same way.
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            supervisor: Supervisor::default(),
            channels: vec![JobChannel::new(server)],
            beside: None,
            refused_earlier: None,
            worker,
            child_ended: SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)
                .step("watch for children")?,
            oom_score: session.then(OomScore::open).transpose()?,
        })
    }

    pub fn is_session(&self) -> bool {
        self.oom_score.is_some()
    }

    pub fn has_a_job(&self) -> bool {
        self.channels.iter().any(|channel| channel.running.is_some())
    }

    /// Starts the job's program with `fds` as its descriptors.
    pub fn execute(&mut self, job: &Job, fds: &[BorrowedFd]) -> Result<Child, LaunchError> {
        let budget = job.policy.as_ref().zip(Some(&mut self.supervisor));
        launch::start(job.launch.exec(), fds, false, self.oom_score.as_ref(), budget)
    }

    /// A Python is ready on return, so its start is not the job's time.
    pub fn start_resident(
        &mut self,
        job: &Job,
        orders: Option<BorrowedFd>,
        fds: &[BorrowedFd],
    ) -> Result<Resident, LaunchError> {
        if let Launch::Relayed(_) = job.launch {
            let (relay, done, theirs) = Relay::new(!self.is_session()).step("make a pipe")?;
            let child = self.execute(job, &theirs.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            return Ok(Resident {
                pid: child.pid,
                pidfd: None,
                link: Link::Pipes { relay: relay.into(), done },
            });
        }
        match self.start_python(job, orders, fds) {
            // A session's worker may have been used, or killed at any moment before it was ready.
            Err(LaunchError::NotStarted(_)) if orders.is_some() && self.is_session() => {
                self.start_python(job, None, fds)
            }
            started => started,
        }
    }

    /// Wakes the worker if there are `orders` for it, and otherwise executes Python.
    fn start_python(
        &mut self,
        job: &Job,
        orders: Option<BorrowedFd>,
        fds: &[BorrowedFd],
    ) -> Result<Resident, LaunchError> {
        let is_system = job.launch.exec().user.is_some();
        let (channel, theirs) = Channel::pair().step("make a channel")?;
        let fds = [&fds[..3], &[theirs.as_fd()]].concat();
        let (pidfd, child) = match orders {
            Some(orders) => (Some(self.wake_worker(job, orders, &fds)?), None),
            None => (None, Some(self.execute(job, &fds)?)),
        };
        drop(theirs);
        self.supervisor.wait(&[PollFd::new(channel.as_fd(), PollFlags::POLLIN)], None)?;
        if !self.supervisor.has_refused()
            && let Err(error) = channel.receive_bytes(&mut [0])
        {
            match &child {
                // A session's own files and processes can end its Python, and then that is the cell's result.
                Some(child) if self.is_session() && (is_system || child.exec_error()?.is_none()) => {}
                _ => Err(error).step("start Python")?,
            }
        }
        channel.set_nonblocking().step("make a channel")?;
        Ok(Resident { pid: child.map_or(WORKER, |child| child.pid), pidfd, link: Link::Channel(channel) })
    }

    /// Starts a process that is no job's, for operation number `operation`.
    pub fn start_beside(
        &mut self,
        operation: u64,
        order: &Start,
        fds: &[BorrowedFd],
    ) -> Result<OperationResult, LaunchError> {
        let beside = self.beside.as_mut().ok_or(Errno::ESRCH).step("find the session")?;
        let budget = order.policy.as_ref().zip(Some(&mut self.supervisor));
        let child =
            launch::start(&order.exec, fds, order.terminal.is_some(), self.oom_score.as_ref(), budget)?;
        let outcome = OperationResult {
            pid: child.pid.as_raw(),
            not_executed: child.has_failed(),
            ..OperationResult::default()
        };
        beside.add(operation, child);
        Ok(outcome)
    }

    /// Does `work` in a copy of init, for operation number `operation`.
    pub fn fork_beside(&mut self, operation: u64, work: impl FnOnce() -> i32) -> std::io::Result<()> {
        let (beside, score) = self.beside.as_mut().zip(self.oom_score.as_ref()).ok_or(Errno::ESRCH)?;
        beside.add(operation, launch::fork(score, work)?);
        Ok(())
    }

    /// Returns its pidfd.
    pub fn wake_worker(
        &mut self,
        job: &Job,
        orders: BorrowedFd,
        fds: &[BorrowedFd],
    ) -> Result<OwnedFd, LaunchError> {
        let channel = self.worker.take().ok_or(Errno::ESRCH).step("find the warm worker")?;
        let worker = sys::process::pidfd_open(WORKER).step("find the warm worker")?;
        if self.is_session() {
            OomScore::raise_for(WORKER)?;
        }
        let message = job.policy.as_ref().map_or(b"!".into(), supervisor::orders_for_worker);
        channel
            .send_bytes(&message, &[&fds[..3], &[orders], &fds[3..]].concat())
            .step("reach the warm worker")?;
        if let Some(policy) = &job.policy {
            self.supervisor.adopt(channel, policy.rules, true).map_err(LaunchError::Unsure)?;
        }
        Ok(worker)
    }

    /// Supervises until something happens, or until a job's clock is due.
    pub fn wait(&mut self) -> Result<Happened, Failure> {
        // Where there are no operations, a descriptor is listed again.
        let operations =
            self.beside.as_ref().map_or(self.child_ended.as_fd(), |beside| beside.operations.as_fd());
        let mut fds =
            Vec::from([self.child_ended.as_fd(), operations].map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let mut meanings = Vec::new();
        for (index, channel) in self.channels.iter().enumerate() {
            for (event, fd) in channel.interests() {
                meanings.push((index, event));
                fds.push(fd);
            }
        }
        let jobs = self.channels.iter().filter_map(|channel| channel.running.as_ref());
        let ready = self.supervisor.wait(&fds, jobs.filter_map(Running::next_look).min())?;
        let events =
            meanings.into_iter().zip(&ready[2..]).filter_map(|(event, ready)| ready.then_some(event));
        Ok(Happened {
            child_ended: ready[0],
            operation: ready[1] && self.beside.is_some(),
            events: events.collect(),
        })
    }

    /// Reaps what has ended.
    pub fn reap(&mut self) {
        let _ = self.child_ended.read_signal();
        while self.reap_one(false).is_some() {}
    }

    fn reap_one(&mut self, block: bool) -> Option<ExitStatus> {
        let (pid, status) = sys::process::reap(block)?;
        self.channels.iter_mut().for_each(|channel| channel.reaped(pid, status));
        self.beside.iter_mut().for_each(|beside| beside.reaped(pid, status, self.supervisor.refusal()));
        Some(status)
    }

    /// Waiting for their ends keeps files and figures from changing afterwards.
    pub fn kill_all(&mut self) {
        let _ = kill(EVERYONE, Signal::SIGKILL);
        self.worker = None;
        while self.reap_one(true).is_some() {}
        for channel in &mut self.channels {
            // Whatever has not been reaped is the warm worker.
            channel.running.iter_mut().for_each(Running::end_with_worker);
            channel.lose_resident();
        }
    }

    /// A refusal has killed everything: a session's interpreters too, and the jobs of its other channels.
    pub fn settle_refusal(&mut self) {
        if self.supervisor.has_refused() {
            self.kill_all();
            for running in self.channels.iter_mut().filter_map(|channel| channel.running.as_mut()) {
                running.ended.refused = self.supervisor.refusal().cloned();
            }
        }
    }

    /// Between jobs: keeps a refusal for the next job to tell, so that it is not held against what starts now.
    pub fn set_refusal_aside(&mut self) {
        self.settle_refusal();
        self.refused_earlier = self.supervisor.take_refusal().or(self.refused_earlier.take());
    }
}
