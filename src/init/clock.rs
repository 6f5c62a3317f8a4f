//! A job's clock. It runs in init, beside the program, so a late or busy server changes no verdict.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_gettime};
use rustix::io::{ReadWriteFlags, preadv2};

use super::account::{Account, Interval};
use super::threads::{Threads, Totals};
use crate::host::CORES;
use crate::ipc::channel::Channel;
use crate::ipc::cpu_time;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::init::{Ended, TimeLimit, TimeLimits};

/// A job is looked at soon after its start, so that a sleeper frees its slot early, and then less often.
const FIRST_TICK: Duration = Duration::from_millis(4);
const LONGEST_TICK: Duration = Duration::from_millis(40);
/// The threads of a job that plainly computes are surveyed no more often than this.
const SURVEY_PERIOD: Duration = Duration::from_millis(30);
/// Less CPU time than this is the error of taking init's own from the jail's.
const NO_CPU: Duration = Duration::from_micros(10);
/// Init that wakes this much too late has been stopped from outside.
const STOOD_STILL: Duration = Duration::from_secs(1);

pub struct Clock {
    pub limits: TimeLimits,
    /// To the init of a job that this one talks to. Each tells the other how long its program has waited.
    partner: Option<Channel>,
    meter: File,
    /// The program's descriptors, and the numbers of those that are pipes which the server reads.
    streams: Vec<File>,
    captured: Vec<usize>,
    /// What can be read while the client has a tool's call, and how much longer that may pause the clock.
    tools: Option<(File, Duration)>,
    start: Reading,
    /// The end of the last interval in the account.
    settled: Reading,
    account: Account,
    threads: Threads,
    /// Of the threads that have been seen, after the first survey, which may include a session's past.
    seen: Option<Totals>,
    was_held_up: bool,
    /// What had been charged when the present lap began.
    before_lap: Duration,
    tick: Duration,
    pub next_look: Instant,
    /// Whether the job needs a CPU slot.
    pub computing: bool,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    /// The CPU time of the whole jail, and of init. Init's starts before it has joined a cgroup.
    all: Duration,
    own: Duration,
}

impl Reading {
    fn take(meter: &File) -> Result<Self, Failure> {
        // Reading init's own time first also brings the cgroup's count of it up to date.
        let own = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).step("read init's CPU time")?;
        let all = cpu_time::read(meter).step("read the jail's CPU time")?;
        Ok(Self { at: Instant::now(), all, own: own.into() })
    }

    /// The real time, and the CPU time of all processes but init.
    fn since(self, then: Self) -> (Duration, Duration) {
        (self.at - then.at, self.all.saturating_sub(then.all).saturating_sub(self.own - then.own))
    }
}

impl Clock {
    pub fn start(
        limits: TimeLimits,
        meter: File,
        (streams, captured): (Vec<File>, Vec<usize>),
        partner: Option<Channel>,
        tools: Option<(File, Duration)>,
    ) -> Result<Self, Failure> {
        if let Some(partner) = &partner {
            let met = partner.send(&Duration::ZERO, &[]).and_then(|()| partner.receive::<Duration>());
            met.and_then(|_| partner.set_nonblocking()).step("start together with the other jail")?;
        }
        let start = Reading::take(&meter)?;
        Ok(Self {
            limits,
            partner,
            meter,
            streams,
            captured,
            tools,
            start,
            settled: start,
            account: Account::default(),
            threads: Threads::default(),
            seen: None,
            was_held_up: false,
            before_lap: Duration::ZERO,
            tick: FIRST_TICK,
            next_look: start.at + FIRST_TICK.min(limits.wall),
            computing: true,
        })
    }

    pub fn streams(&self) -> Vec<BorrowedFd<'_>> {
        self.streams.iter().map(AsFd::as_fd).collect()
    }

    /// The jail's CPU time before the job.
    pub fn cpu_before(&self) -> Duration {
        self.start.all
    }

    /// The time that counts against `wall_ms`, up to the last interval in the account.
    pub fn charged(&self) -> Duration {
        self.account.charged(self.limits.cpus)
    }

    /// Brings the account up to date, and returns the limit that has been reached, if one has.
    pub fn look(&mut self) -> Result<Option<TimeLimit>, Failure> {
        let now = Reading::take(&self.meter)?;
        let (real, cpu) = now.since(self.settled);
        let mut charged = self.charged() + real;
        if cpu > real / 2 && real < SURVEY_PERIOD && charged < self.deadline() {
            self.computing = true;
        } else {
            self.settle(now);
            charged = self.charged();
        }
        if self.has_begun_lap() {
            self.before_lap = charged;
        }
        let wall_left = self.deadline().saturating_sub(charged);
        let cpu_left =
            self.limits.cpu.map_or(Duration::MAX, |limit| limit.saturating_sub(now.since(self.start).1));
        self.tick = (self.tick * 5 / 4).min(LONGEST_TICK);
        self.next_look = now.at + self.tick.min(wall_left).min(cpu_left / *CORES as u32);
        Ok([(cpu_left, TimeLimit::Cpu), (wall_left, TimeLimit::Wall)]
            .into_iter()
            .find_map(|(left, limit)| left.is_zero().then_some(limit)))
    }

    /// The charge at which the job's time is up.
    fn deadline(&self) -> Duration {
        self.limits.lap.map_or(self.limits.wall, |(each, _)| self.limits.wall.min(self.before_lap + each))
    }

    /// Since the last look. Reading the counter resets it. The program could have made that wait, so it is asked not to.
    fn has_begun_lap(&self) -> bool {
        let counter = self.limits.lap.and_then(|(_, number)| self.streams.get(number));
        let read =
            |counter| preadv2(counter, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
        counter.is_some_and(|counter| read(counter).is_ok())
    }

    fn settle(&mut self, now: Reading) {
        let (real, cpu) = now.since(std::mem::replace(&mut self.settled, now));
        let is_held_up = self.has_full_output();
        let waits = self.waits_for_tool(real.saturating_sub(cpu)) || is_held_up;
        let held_up = std::mem::replace(&mut self.was_held_up, waits) || waits;
        let mut interval = Interval { real, cpu, held_up, ..Interval::default() };
        let mut wants_disk = false;
        // A job that was asleep and has spent nothing since needs no closer look.
        if self.computing || cpu > NO_CPU {
            let survey = self.threads.survey();
            interval.waited = survey.since.waited + self.waits_of_the_unseen(cpu, survey.since);
            (interval.runnable, wants_disk) = (survey.runnable, survey.waits_for_disk);
        }
        self.computing = cpu > real / 2 || interval.runnable || wants_disk || is_held_up;
        self.account.add(interval);
        if let Some(partner) = &self.partner {
            let _ = partner.offer(&self.account.waits());
            while let Ok((waits, _)) = partner.receive() {
                self.account.partners_waits = waits;
            }
        }
    }

    /// Threads that ended between two surveys are taken to have waited as the others did, for their CPU time.
    fn waits_of_the_unseen(&mut self, cpu: Duration, surveyed: Totals) -> Duration {
        let Some(seen) = &mut self.seen else {
            self.seen = Some(Totals::default());
            return Duration::ZERO;
        };
        (seen.computed, seen.waited) = (seen.computed + surveyed.computed, seen.waited + surveyed.waited);
        let ratio = seen.waited.div_duration_f64(seen.computed.max(Duration::from_millis(1)));
        cpu.saturating_sub(surveyed.computed).mul_f64(ratio)
    }

    /// Whether the last `idle` time is put down to a tool.
    fn waits_for_tool(&mut self, idle: Duration) -> bool {
        let Some((called, left)) = self.tools.as_mut().filter(|(_, left)| !left.is_zero()) else {
            return false;
        };
        let waits = poll(&mut [PollFd::new(called.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        if waits {
            *left = left.saturating_sub(idle);
        }
        waits
    }

    fn has_full_output(&self) -> bool {
        let outputs = self.captured.iter().filter_map(|number| self.streams.get(*number));
        let mut pipes: Vec<PollFd> =
            outputs.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)).collect();
        poll(&mut pipes, PollTimeout::ZERO).is_ok_and(|ready| (ready as usize) < pipes.len())
    }

    /// Counts the last `pause` as no time at all.
    pub fn skip(&mut self, pause: Duration) {
        self.start.at += pause;
        self.settled.at += pause;
    }

    /// Leaves the job `grace` from now, whatever its limits were.
    pub fn allow_only(&mut self, grace: Duration) {
        let charged = self.charged() + self.settled.at.elapsed();
        self.tools = None;
        self.limits = TimeLimits { wall: charged + grace, cpu: None, ..self.limits };
        self.next_look = Instant::now() + self.tick;
    }

    /// At the program's end.
    pub fn stop(&self, ended: &mut Ended) -> Result<(), Failure> {
        let now = Reading::take(&self.meter)?;
        (ended.elapsed, ended.cpu) = now.since(self.start);
        let (real, cpu) = now.since(self.settled);
        // The threads are gone, so whether they waited or slept in this last interval is a guess.
        ended.charged = self.charged() + if self.computing { real.min(cpu) } else { real };
        ended.at = clock_gettime(ClockId::CLOCK_MONOTONIC).step("read the clock")?.into();
        let late = real.saturating_sub(cpu) > STOOD_STILL;
        ended.missed_deadline = late && self.charged() + real > self.limits.wall;
        Ok(())
    }
}
