//! One job in one jail, from handing it to init to its facts. Init keeps the time; the server serves the streams, the
//! CPU slot and cancellation.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{FusedFuture, OptionFuture};
use nix::errno::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::facts::{Facts, ReturnedFile, StopReason};
use super::job::{Job, Stream};
use super::streams::{self, Ends, Feed, Opened, Outputs};
use super::switchboard::Switchboard;
use crate::ipc::cpu_time;
use crate::ipc::init::{self, FromInit, Stop, TimeLimit, TimeLimits, ToInit};
use crate::ipc::memory_file::{read_file, sealed_file};
use crate::ipc::operation::NO_SUCH_USER;
use crate::ipc::spawner::FromSpawner;
use crate::protocol::{ErrorCode, ErrorReply};
use crate::server::clients::peer::Caller;
use crate::server::egress::Proxy;
use crate::server::supply::jail::Jail;
use crate::server::supply::meter::Counters;
use crate::server::supply::scheduler::Turn;
use crate::server::util::{cannot, heavy};

/// For the few jobs that need the server to look in on them.
const TICK: Duration = Duration::from_millis(40);
/// Watching a job's output costs about as much as a short case does. So after a job that was over within this time,
/// the next one's is watched only once it has taken longer.
const BRIEF: Duration = Duration::from_millis(1);
/// A tick that is this late means that the server has stood still.
const STOOD_STILL: Duration = Duration::from_secs(1);
/// How long init may be silent. It can be slow under a small CPU quota.
const INIT_PATIENCE: Duration = Duration::from_secs(30);

/// A jail that is in use, and what its jobs share.
pub struct ActiveJail {
    pub jail: Jail,
    used: bool,
    last_was_brief: bool,
    pub proxy: Option<Arc<Proxy>>,
    /// As they were after the last job.
    counters: Counters,
}

impl From<Jail> for ActiveJail {
    fn from(jail: Jail) -> Self {
        Self { jail, used: false, last_was_brief: false, proxy: None, counters: Counters::default() }
    }
}

impl ActiveJail {
    /// For a jail that is in use already. What has happened there so far is not about this one's jobs.
    pub fn joining(jail: Jail, proxy: Option<Arc<Proxy>>) -> Self {
        Self { counters: jail.meter.counters().unwrap_or_default(), proxy, ..jail.into() }
    }
}

#[derive(Clone)]
pub enum JobError {
    /// Nothing of the program has run, so another jail may be tried.
    NotStarted(ErrorReply),
    Final(ErrorReply),
}

impl From<ErrorReply> for JobError {
    fn from(error: ErrorReply) -> Self {
        Self::Final(error)
    }
}

fn not_started<E: std::fmt::Display>(what: &'static str) -> impl Fn(E) -> JobError {
    move |error| JobError::NotStarted(cannot(what)(error))
}

/// How a job is steered while it runs.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub caller: &'a Caller,
    pub turn: &'a Turn,
    /// Its number among the jobs that share the turn.
    pub number: usize,
    /// The caller's own token, or a child of it.
    pub cancel: &'a CancellationToken,
}

pub async fn run(
    place: &mut ActiveJail,
    job: &Job<'_>,
    control: Control<'_>,
    mut ends: Option<Ends>,
) -> Result<Facts, JobError> {
    let jail = &place.jail;
    let is_first = !place.used || jail.spec.session;
    let warm = job.warm_orders.is_some() && jail.spec.zygote.is_some();
    let orders = job
        .warm_orders
        .filter(|_| warm && is_first)
        .map(sealed_file)
        .transpose()
        .map_err(not_started("pass the arguments"))?;
    let Opened { for_program, mut outputs, input, switchboard } =
        streams::open(&job.streams, ends.as_mut()).map_err(not_started("make a stream"))?;
    let may_be_brief = place.last_was_brief && !outputs.is_streamed();
    if !may_be_brief {
        outputs.watch().map_err(not_started("make a stream"))?;
    }
    let cpu_meter = jail.meter.open_cpu_time().map_err(not_started("read the cgroup"))?;
    let mut earlier_shortage = None;
    if jail.spec.session {
        earlier_shortage = jail.meter.shortage(place.counters);
        // What happened between two runs is not about this one.
        let _ = jail.oom_event.as_ref().map(|event| nix::unistd::read(event, &mut [0; 8]));
        place.counters = jail.meter.counters().map_err(not_started("read the cgroup"))?;
    }
    let bounds = job.bounds;
    let wall = Duration::from_millis(job.bounds.wall_ms);
    let time_left = job.total.map_or(wall, |total| total.left().min(wall));
    let bundles = job.bundles.iter().copied().filter(|_| is_first).chain(job.own_files);
    let order = ToInit::Run(Box::new(init::Job {
        bundles: bundles.clone().map(|bundle| bundle.files.clone()).collect(),
        launch: job.launch.clone(),
        warm: orders.is_some(),
        paired: ends.is_some(),
        tool_pause: switchboard.as_ref().map(|switchboard| switchboard.tools.pause),
        keep: job.keep,
        collect: job.collect.clone(),
        temporary: job.temporary.clone(),
        policy: job.policy.clone(),
        proxy: job.grants.is_some(),
        time: TimeLimits {
            wall: time_left,
            summed: job.total.is_some(),
            lap: job.streams.iter().enumerate().find_map(|(number, stream)| match stream {
                Stream::Laps(_, each) => Some(((*each)?, number)),
                _ => None,
            }),
            cpu: bounds.cpu_ms.map(Duration::from_millis),
            cpus: bounds.cpus,
        },
        captured: outputs.descriptors(),
    }));
    let for_init = orders.iter().map(AsFd::as_fd).chain(ends.iter().map(|ends| ends.to_other_init.as_fd()));
    let for_init =
        [cpu_meter.as_fd()].into_iter().chain(bundles.map(|bundle| bundle.content.as_fd())).chain(for_init);
    let for_init = for_init.chain(switchboard.iter().map(Switchboard::flag));
    let fds: Vec<BorrowedFd> = for_init.chain(for_program.iter().map(AsFd::as_fd)).collect();
    jail.init.send(&order, &fds).await.map_err(not_started("reach the jail"))?;
    drop((for_program, orders, ends));
    place.used = true;

    let now = Instant::now();
    let facts = Facts { warm, earlier_shortage, jail_died: true, ..Facts::default() };
    let file_room = job.collect.max_bytes;
    let mut watch = Watch {
        place,
        job,
        control,
        charged: Duration::ZERO,
        outputs,
        facts,
        file_room,
        started: None,
        last_heard: now,
        watch_output_from: may_be_brief.then_some(now + BRIEF),
        left_out: Vec::new(),
    };
    watch.until_ended(input, switchboard).await?;
    let mut facts = watch.finish(&cpu_meter).await?;
    let reached_own_limit =
        facts.ended.out_of_time.is_some_and(|limit| limit == TimeLimit::Cpu || time_left == wall);
    facts.over_total = !reached_own_limit && job.total.is_some_and(|total| total.spent.is_cancelled());
    Ok(facts)
}

/// A job under way.
struct Watch<'a> {
    place: &'a mut ActiveJail,
    job: &'a Job<'a>,
    control: Control<'a>,
    /// What the request's `total_ms` has been charged for this job so far.
    charged: Duration,
    outputs: Outputs,
    facts: Facts,
    file_room: u64,
    /// With the jail's CPU time then.
    started: Option<(Instant, Duration)>,
    last_heard: Instant,
    watch_output_from: Option<Instant>,
    /// Warnings about files that could not be read.
    left_out: Vec<String>,
}

impl Watch<'_> {
    async fn until_ended(
        &mut self,
        input: Option<Feed<'_>>,
        tools: Option<Switchboard<'_>>,
    ) -> Result<(), JobError> {
        let mut calling = pin!(OptionFuture::from(tools.map(|tools| tools.run(self.control.caller).fuse())));
        let mut feeding = pin!(OptionFuture::from(input.map(|input| input.run(self.control.caller).fuse())));
        let has_grants =
            self.job.grants.as_ref().is_some_and(|grants| !grants.listed.is_empty() || grants.open.is_some());
        // On v2, other jails are killed whole by the kernel; on v1 there is an alarm.
        let polls_memory = self.place.jail.spec.session && self.place.jail.oom_event.is_none();
        let cancel = self.control.cancel;
        let total = self.job.total;
        let mut cancelled = pin!(async {
            tokio::select! { () = cancel.cancelled() => {}, Some(()) = OptionFuture::from(total.map(|total| total.spent.cancelled())) => {} }
        });
        let mut next_tick = Instant::now() + TICK;
        let counted = self.control.turn.count_output();
        while self.facts.jail_died {
            counted.grow_to(self.outputs.kept_bytes());
            let depends_on_us = has_grants || !feeding.is_terminated() || !calling.is_terminated();
            let ticks = depends_on_us || polls_memory || self.outputs.is_streamed();
            let jail = &self.place.jail;
            let may_cancel = self.started.is_some() && self.facts.stop.is_none();
            let wake = if ticks { next_tick } else { self.end_of_patience() };
            let heard = tokio::select! {
                heard = jail.init.receive() => Some(heard),
                () = self.outputs.read(self.control.caller) => None,
                _ = &mut feeding, if !feeding.is_terminated() => None,
                _ = &mut calling, if !calling.is_terminated() => None,
                () = oom_alarm(jail.oom_event.as_ref()) => {
                    if jail.meter.reached_memory_limit(self.place.counters) {
                        self.stop(StopReason::Memory).await;
                    }
                    None
                }
                Some(()) = OptionFuture::from(self.watch_output_from.map(tokio::time::sleep_until)) => {
                    self.watch_output_from = None;
                    self.outputs.watch().map_err(cannot("read the output"))?;
                    None
                }
                () = &mut cancelled, if may_cancel => {
                    self.stop(StopReason::Cancelled).await;
                    None
                }
                () = tokio::time::sleep_until(wake) => {
                    if polls_memory && self.has_run_out_of_memory() {
                        self.stop(StopReason::Memory).await;
                    }
                    // After a pause of ours, timers fire before the news that has come meanwhile is noticed.
                    let waiting = self.place.jail.init.try_receive();
                    if self.place.jail.freezer.iter().any(|it| it.was_frozen_since(self.last_heard.into())) {
                        self.last_heard = Instant::now();
                    }
                    if waiting.is_none() && Instant::now() >= self.end_of_patience() {
                        return self.give_up();
                    }
                    waiting
                }
            };
            if let Some(late) = Instant::now().checked_duration_since(next_tick).filter(|_| ticks) {
                self.facts.kept_waiting |= depends_on_us && late > STOOD_STILL;
                self.outputs.stream(self.control.caller, false);
                next_tick += late + TICK;
            }
            match heard {
                // A Python that was to stay may have had too little memory to start in.
                Some(Ok((FromInit::NotStarted(_), _))) if self.has_run_out_of_memory() => break,
                Some(Ok((message, fds))) => self.hear(message, fds)?,
                Some(Err(_)) => break,
                None => {}
            }
        }
        Ok(())
    }

    fn give_up(&mut self) -> Result<(), JobError> {
        self.facts.stop = self.facts.stop.or(self.started.map(|_| StopReason::Silence));
        if self.facts.stop.is_none() && !self.has_run_out_of_memory() {
            let cause = format!("it hung for {} seconds before it was ready", INIT_PATIENCE.as_secs());
            return Err(not_started("start the program")(cause));
        }
        Ok(())
    }

    fn has_run_out_of_memory(&self) -> bool {
        self.place.jail.meter.oom_kills().is_ok_and(|kills| kills > self.place.counters.oom_kills)
    }

    /// A silent init is given up only once the job's own time is over, or the job has been stopped.
    fn end_of_patience(&self) -> Instant {
        let running = self.started.filter(|_| self.facts.stop.is_none());
        let deadline = running.map(|(started, _)| started + Duration::from_millis(self.job.bounds.wall_ms));
        deadline.unwrap_or(self.last_heard).max(self.last_heard) + INIT_PATIENCE
    }

    fn hear(&mut self, message: FromInit, fds: Vec<OwnedFd>) -> Result<(), JobError> {
        self.last_heard = Instant::now();
        match message {
            FromInit::Started(cpu) if self.started.is_none() => self.started = Some((self.last_heard, cpu)),
            FromInit::Pulse { computing, charged } => {
                self.control.turn.set_computing(self.control.number, computing);
                self.charge(charged);
            }
            FromInit::Files(paths)
                if paths.len() == fds.len()
                    && self.facts.files.len() + paths.len() <= self.job.collect.max_files =>
            {
                paths.into_iter().zip(fds).for_each(|(path, fd)| self.take_file(path, &fd.into()));
            }
            FromInit::Proxy if self.place.proxy.is_none() => {
                let grants = self.job.grants.clone();
                let proxy = Proxy::start(
                    fds,
                    grants.ok_or_else(|| ErrorReply::internal("the jail asked for a proxy"))?,
                );
                self.place.proxy = Some(proxy.map_err(cannot("start the proxy"))?.into());
            }
            FromInit::Ended(ended) => {
                self.charge(ended.charged);
                (self.facts.ended, self.facts.jail_died) = (ended, false);
            }
            FromInit::Failed(failure) if self.started.is_some() => {
                return Err(ErrorReply::internal(failure).into());
            }
            FromInit::Failed(failure) | FromInit::NotStarted(failure) => {
                return Err(JobError::NotStarted(ErrorReply::internal(failure)));
            }
            FromInit::Rejected { what, errno } => return Err(rejection(&what, Errno::from_raw(errno)).into()),
            _ => return Err(ErrorReply::internal("the jail's files could not be received").into()),
        }
        Ok(())
    }

    fn charge(&mut self, so_far: Duration) {
        self.job.total.inspect(|total| total.spend(so_far.saturating_sub(self.charged)));
        self.charged = self.charged.max(so_far);
    }

    /// Read at once, so that many runs with many files do not use up the server's descriptors.
    fn take_file(&mut self, path: String, file: &File) {
        let read = file.metadata().and_then(|metadata| {
            Ok((
                heavy(metadata.len() as usize, || read_file(file, self.file_room))?,
                metadata.mode() & 0o100 != 0,
            ))
        });
        match read {
            Ok((data, executable)) => {
                self.file_room -= data.len() as u64;
                self.facts.files.push(ReturnedFile { path, data, executable });
            }
            Err(error) => self.left_out.push(format!("{path:?} was left out: {error}")),
        }
    }

    async fn stop(&mut self, reason: StopReason) {
        if self.facts.stop == Some(StopReason::Memory) {
            return;
        }
        (self.facts.stop, self.last_heard) = (Some(reason), Instant::now());
        // Dying takes CPU time too.
        self.control.turn.set_computing(self.control.number, true);
        let how = match reason {
            // A system session's servers go on, unless the kernel has chosen one of them.
            StopReason::Memory if self.place.jail.disk.is_some() => Stop::Group,
            StopReason::Memory => Stop::All,
            _ => Stop::Job,
        };
        // An init that is gone shows as a closed channel.
        let _ = self.place.jail.init.send(&ToInit::Stop(how), &[]).await;
    }

    async fn finish(self, cpu_meter: &File) -> Result<Facts, JobError> {
        let Self {
            place: ActiveJail { jail, proxy, counters, last_was_brief, .. }, mut facts, started, ..
        } = self;
        *last_was_brief = facts.ended.elapsed < BRIEF;
        let now = jail.meter.counters().map_err(cannot("read the cgroup"))?;
        let before = std::mem::replace(counters, now);
        facts.counters = now.since(before);
        facts.shortage = (facts.counters.oom_kills > 0).then(|| jail.meter.shortage(before)).flatten();
        // A session's peak is that of its whole life, which says nothing of this run.
        facts.peak_memory = if jail.spec.session { None } else { jail.meter.peak_memory() };
        facts.memory = if jail.spec.session { jail.meter.memory() } else { None };
        facts.warm &= !jail.spec.session || facts.ended.warm;
        facts.network = proxy.as_deref().map(Proxy::take_usage).unwrap_or_default();
        facts.ended.warnings.extend(self.left_out);
        if facts.jail_died {
            if let Some((started, cpu_before)) = started {
                facts.ended.elapsed = started.elapsed();
                facts.ended.cpu = cpu_time::read(cpu_meter).unwrap_or_default().saturating_sub(cpu_before);
            } else if facts.stop.is_none() && facts.counters.oom_kills == 0 {
                return Err(not_started("reach the jail")(Errno::ESRCH));
            }
            jail.kill();
        } else if facts.ended.worker_ended {
            if let Ok(Some((FromSpawner::WorkerEnded(_, status), _))) =
                tokio::time::timeout(INIT_PATIENCE, jail.news.recv()).await
            {
                facts.status = Some(ExitStatus::from_raw(status));
            }
        } else {
            facts.status = facts.ended.status.map(ExitStatus::from_raw);
        }
        self.outputs.finish(self.control.caller, &mut facts);
        Ok(facts)
    }
}

async fn oom_alarm(event: Option<&AsyncFd<OwnedFd>>) {
    let Some(event) = event else { return std::future::pending().await };
    if event.async_io(Interest::READABLE, |fd| Ok(nix::unistd::read(fd, &mut [0; 8])?)).await.is_err() {
        std::future::pending().await
    }
}

fn rejection(what: &str, errno: Errno) -> ErrorReply {
    match errno {
        NO_SUCH_USER => {
            ErrorReply::invalid(format_args!("cannot {what}: the session has no such user or group"))
        }
        Errno::ENOSPC => ErrorReply::new(
            ErrorCode::TooLarge,
            format_args!("cannot {what}: the files do not fit in disk_mb"),
        ),
        Errno::EAGAIN => ErrorReply::new(
            ErrorCode::TooLarge,
            format_args!(
                "cannot {what}: the session has reached its limit of processes (pids); end some of them"
            ),
        ),
        Errno::ENOMEM | Errno::EIO | Errno::EMFILE | Errno::ENFILE => {
            ErrorReply::internal(format_args!("cannot {what}: {errno}"))
        }
        _ => ErrorReply::invalid(format_args!("cannot {what}: {}", errno.desc())),
    }
}
