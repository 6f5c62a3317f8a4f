//! Init's life: it carries out the jobs of each of its channels, and a session's operations meanwhile.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::prctl;

use super::beside::Beside;
use super::clock::Clock;
use super::collect::{self, Snapshot};
use super::interrupt::Earlier;
use super::job_channel::Event;
use super::launch::LaunchError;
use super::processes::{Happened, Processes};
use super::relay::Relay;
use super::resident::Resident;
use super::running::{Main, Running};
use super::traces::Traces;
use super::workspace::Workspace;
use super::{folders, launch, operations, users};
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::handover::LockedJail;
use crate::ipc::init::{Ended, FromInit, Job, Keep, Launch, ToInit};
use crate::ipc::layout::INSTALLS;

/// The index of the channel that the jail was built with.
const FIRST: usize = 0;

/// Returns when the server hangs up. The kernel then kills everything else in the jail.
pub fn main(jail: LockedJail) -> Result<(), Failure> {
    let LockedJail { server, worker, scratch, session, system, device } = jail;
    // A worker needs this to join our namespaces. It ends before anything of a client's arrives.
    prctl::set_dumpable(true).step("become dumpable")?;
    let server = server.as_fd().try_clone_to_owned().step("make a channel")?.into();
    let mut init = Init {
        session,
        workspace: Workspace::new(scratch, system),
        processes: Processes::new(server, worker, session)?,
        traces: None,
        device,
    };
    if let Some(worker) = worker {
        worker.send_bytes(b"!", &[]).step("admit the worker")?;
    }
    init.tell(FIRST, &FromInit::Ready, &[])?;
    if !session {
        super::rehearsal::rehearse();
    }
    init.serve()
}

struct Init<'a> {
    session: bool,
    workspace: Workspace,
    processes: Processes<'a>,
    /// As they were before the jail's first job, if it is kept only while they stay so.
    traces: Option<Traces>,
    /// Until the server's proxy takes it.
    device: Option<OwnedFd>,
}

impl Init<'_> {
    fn serve(&mut self) -> Result<(), Failure> {
        loop {
            let Happened { child_ended, operation, events } = self.processes.wait()?;
            let with =
                |wanted| events.iter().filter(move |(_, event)| *event == wanted).map(|(index, _)| *index);
            // A job's end comes first: an order to stop it, or its deadline, is then too late.
            for index in with(Event::Relayable) {
                self.processes.channels[index].relay().into_iter().for_each(Relay::copy);
            }
            with(Event::Replied).for_each(|index| self.processes.channels[index].hear_resident());
            if child_ended {
                self.processes.reap();
            }
            for index in with(Event::WorkerEnded) {
                let channel = &mut self.processes.channels[index];
                channel.running.iter_mut().for_each(Running::end_with_worker);
                channel.lose_resident();
            }
            for index in 0..self.processes.channels.len() {
                self.attend(index)?;
            }
            // From the last, since a channel that has closed is removed.
            for index in with(Event::Requested).rev() {
                if !self.hear(index)? {
                    if index == FIRST {
                        return Ok(());
                    }
                    self.processes.channels.remove(index).end_resident();
                }
            }
            if operation {
                operations::serve(&self.workspace, &mut self.processes)?;
            }
        }
    }

    fn tell(&self, index: usize, message: &FromInit, fds: &[BorrowedFd]) -> Result<(), Failure> {
        self.processes.channels[index].tell(message, fds)
    }

    /// Finishes the channel's job if that is over, and else keeps its time.
    fn attend(&mut self, index: usize) -> Result<(), Failure> {
        let channel = &mut self.processes.channels[index];
        if let Some(running) = channel.running.take_if(|running| running.is_over()) {
            let ended = self.finish(index, running)?;
            return self.tell(index, &FromInit::Ended(ended), &[]);
        }
        channel.running.iter_mut().try_for_each(|running| running.keep_time(&channel.server, self.session))
    }

    /// Takes the server's next request. Returns whether the channel is still open.
    fn hear(&mut self, index: usize) -> Result<bool, Failure> {
        prctl::set_dumpable(false).step("hide init's memory")?;
        let channel = &mut self.processes.channels[index];
        let Ok((request, mut fds)) = channel.server.receive() else { return Ok(false) };
        match (request, &mut channel.running) {
            (ToInit::Stop(how), Some(running)) if !running.is_over() => running.obey(how, self.session),
            (ToInit::Stop(_), _) | (_, Some(_)) => {}
            (ToInit::Run(job), None) => self.take(index, job, fds)?,
            (ToInit::EndInterpreter, None) => channel.end_resident(),
            (ToInit::Operations { proxy }, None) => {
                let operations = fds.pop().ok_or(Errno::EMFILE).step("receive a channel")?;
                self.processes.beside = Some(Beside::new(operations.into()));
                self.open_proxy(proxy)?;
            }
        }
        Ok(true)
    }

    fn open_proxy(&mut self, wanted: bool) -> Result<(), Failure> {
        if wanted && let Some(fds) = self.processes.supervisor.open_proxy(self.device.take())? {
            // Before it downloads anything, an older npx looks here, and fails if the folder is missing.
            if !self.workspace.is_system {
                let _ = folders::make(&self.workspace, &format!("{INSTALLS}/lib"));
            }
            self.tell(FIRST, &FromInit::Proxy, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Starts a job, or tells the server why not, by which time init holds none of its descriptors.
    fn take(&mut self, index: usize, job: Box<Job>, fds: Vec<OwnedFd>) -> Result<(), Failure> {
        let temporary = job.temporary.clone();
        let (what, errno) = match self.start(index, job, fds) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(rejection)) => rejection,
            // A session at its limit of processes keeps its files and its interpreters.
            Err(LaunchError::NotStarted(failure))
                if self.session && failure.errno == Errno::EAGAIN as i32 =>
            {
                (failure.step.into(), Errno::EAGAIN)
            }
            Err(LaunchError::NotStarted(failure)) => {
                return self.tell(index, &FromInit::NotStarted(failure), &[]);
            }
            Err(LaunchError::Unsure(failure)) => return Err(failure),
        };
        temporary.iter().for_each(|path| self.workspace.remove(path));
        self.tell(index, &FromInit::Rejected { what, errno: errno as i32 }, &[])
    }

    /// The inner error says what of the job's files or working directory cannot be had.
    fn start(
        &mut self,
        index: usize,
        job: Box<Job>,
        fds: Vec<OwnedFd>,
    ) -> Result<Result<(), (String, Errno)>, LaunchError> {
        let mut fds = fds.into_iter().map(File::from);
        let (meter, bundles): (_, Vec<_>) = (fds.next(), fds.by_ref().take(job.bundles.len()).collect());
        let orders = job.warm.then(|| fds.next()).flatten();
        let partner = job.paired.then(|| fds.next()).flatten();
        let orders = orders.as_ref().map(AsFd::as_fd);
        let partner = partner.map(|fd| Channel::from(OwnedFd::from(fd)));
        let tools = job.tool_pause.and_then(|pause| Some((fds.next()?, pause)));
        let streams: Vec<File> = fds.collect();
        let meter = meter.filter(|_| streams.len() >= 3).ok_or(Errno::EMFILE).step("receive the job")?;
        self.processes.set_refusal_aside();
        if let Err(rejection) = self.prepare(index, &job, bundles) {
            return Ok(Err(rejection));
        }
        self.open_proxy(job.proxy)?;
        let mut ended = Ended { refused_earlier: self.processes.refused_earlier.take(), ..Ended::default() };
        let before = job.collect.patterns.is_none().then(Snapshot::take);
        if job.keep == Keep::IfUnchanged && self.traces.is_none() {
            self.traces = Traces::find(usize::MAX);
        }

        let stays = !matches!(job.launch, Launch::Exec(_));
        if stays && self.processes.channels[index].resident.is_none() {
            let borrowed: Vec<BorrowedFd> = streams.iter().map(AsFd::as_fd).collect();
            self.processes.channels[index].resident =
                Some(self.processes.start_resident(&job, orders, &borrowed)?);
        }
        let clock = Clock::start(job.time, meter, (streams, job.captured.clone()), partner, tools)?;
        self.tell(index, &FromInit::Started(clock.cpu_before()), &[])?;
        let earlier = (self.session && stays).then(Earlier::list);
        let main = match (self.processes.channels[index].resident.as_mut().filter(|_| stays), orders) {
            (Some(resident), _) => {
                resident.give(&clock.streams());
                ended.warm = resident.pidfd.is_some();
                Main::Resident { pid: resident.pid, doomed: false }
            }
            (None, Some(orders)) => {
                ended.warm = true;
                Main::Worker(self.processes.wake_worker(&job, orders, &clock.streams())?)
            }
            (None, None) => Main::Child(self.processes.execute(&job, &clock.streams())?),
        };
        self.processes.channels[index].running =
            Some(Running { job, main, clock, before, earlier, ended, progress: Default::default() });
        Ok(Ok(()))
    }

    fn prepare(&mut self, index: usize, job: &Job, bundles: Vec<File>) -> Result<(), (String, Errno)> {
        let exec = job.launch.exec();
        let user = exec.user.as_deref();
        users::act_as(user).map_err(|errno| (format!("run as {:?}", user.unwrap_or_default()), errno))?;
        for (files, bundle) in job.bundles.iter().zip(bundles) {
            self.workspace.unpack(files, &bundle)?;
        }
        let channel = &mut self.processes.channels[index];
        if channel.resident.as_ref().is_some_and(Resident::is_a_dead_worker) {
            channel.lose_resident();
        }
        // An interpreter that is running may have left the folder that it started in.
        if channel.relay().is_some() {
            return Ok(());
        }
        nix::unistd::chdir(exec.cwd.as_str()).map_err(|errno| (format!("enter {:?}", exec.cwd), errno))?;
        // What a system session has installed is its own affair.
        if self.workspace.is_system && channel.resident.is_none() && !matches!(job.launch, Launch::Exec(_)) {
            launch::find(exec).map_err(|errno| (format!("find {:?}", exec.argv[0]), errno))?;
        }
        Ok(())
    }

    /// On return, init holds none of the job's descriptors.
    fn finish(&mut self, index: usize, running: Running) -> Result<Ended, Failure> {
        let Running { job, main, clock, before, mut ended, .. } = running;
        if let Main::Child(child) = &main {
            ended.exec_errno = child.exec_error()?.map(|errno| errno as i32);
        }
        clock.stop(&mut ended)?;
        let channel = &mut self.processes.channels[index];
        channel.relay().into_iter().for_each(Relay::detach);
        let undisturbed =
            !ended.stopped && ended.out_of_time.is_none() && !self.processes.supervisor.has_refused();
        let is_resident = matches!(main, Main::Resident { .. });
        let stays = job.keep != Keep::No && undisturbed && (!is_resident || channel.resident.is_some());
        // A run ends with its main process. A resident Python sees to that for its cases.
        if !(self.session || (stays && is_resident)) {
            self.processes.kill_all();
        }
        self.processes.settle_refusal();
        self.processes.supervisor.report(&mut ended);
        ended.disk_full = self.workspace.is_full();
        ended.state_lost = std::mem::take(&mut self.processes.channels[index].state_lost);
        // Others may have been served meanwhile. If the job has removed its user, nothing is returned.
        let is_its_user = users::act_as(job.launch.exec().user.as_deref()).is_ok();
        if let Some(path) = &job.temporary {
            self.workspace.remove(path);
        }
        let is_fit = || job.keep == Keep::AsItIs || self.traces.as_ref().is_some_and(Traces::are_unchanged);
        ended.reusable = self.session || (stays && !ended.disk_full && is_fit());
        if !is_its_user {
            ended.warnings.push("no files are returned, since the run's user is gone".into());
            return Ok(ended);
        }
        ended.warnings = collect::collect(&job.collect, before.as_ref(), &mut |batch| {
            let (paths, fds): (Vec<_>, Vec<_>) =
                batch.iter().map(|(path, file)| (path.clone(), file.as_fd())).unzip();
            self.tell(index, &FromInit::Files(paths), &fds)
        })?;
        Ok(ended)
    }
}
