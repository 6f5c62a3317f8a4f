//! Where a job runs: a fresh jail, or a session's. This is the only way to a jail, and it owns admission, the memory
//! reservation and trying again.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::context::Engine;
use super::facts::Facts;
use super::job::Job;
use super::judge::EarlyEnd;
use super::operations::Operations;
use super::watch::{self, ActiveJail, Control, JobError};
use super::{pair, zygote_choice};
use crate::config::limits::Bounds;
use crate::ipc::channel::Channel;
use crate::ipc::init::{FromInit, ToInit};
use crate::ipc::spawner::{HOST_MOUNT_STEP, Spec, SystemSpec};
use crate::protocol::{ErrorCode, ErrorReply, NetworkUse};
use crate::server::clients::peer::Caller;
use crate::server::egress::{Grants, Proxy};
use crate::server::supply::jail::{Jail, JailHandle};
use crate::server::supply::meter::Meter;
use crate::server::supply::scheduler::{Admission, Need, Reservation, Turn};
use crate::server::util::cannot;

/// How many jails a job may try before its program has started.
const ATTEMPTS: u32 = 4;
const DISK_PATIENCE: Duration = Duration::from_secs(120);

/// Dropping it destroys its jail. Its memory stays reserved until that is gone.
pub struct Place {
    engine: Arc<Engine>,
    spec: Spec,
    memory: Arc<Reservation>,
    active: Option<ActiveJail>,
    /// Since when the next job has waited.
    since: Option<Instant>,
    queued: Duration,
    /// The jail before this one, which is dying.
    last: Option<Jail>,
    /// Why it gave up its zygote.
    warm_failure: Option<String>,
}

/// Memory that has been reserved for a group of places.
pub struct Allocation {
    engine: Arc<Engine>,
    memory: Arc<Reservation>,
    since: Instant,
}

impl Allocation {
    pub fn place(&self, spec: Spec) -> Place {
        let Self { engine, memory, since } = self;
        Place {
            engine: engine.clone(),
            spec,
            memory: memory.clone(),
            active: None,
            since: Some(*since),
            queued: Duration::ZERO,
            last: None,
            warm_failure: None,
        }
    }
}

/// A session's jail, in which its further interpreters get places of their own. It keeps nothing of the jail alive.
pub struct SharedJail {
    engine: Arc<Engine>,
    pub handle: JailHandle,
    memory: Weak<Reservation>,
    proxy: Weak<Proxy>,
}

impl SharedJail {
    pub fn denied(&self) -> Vec<String> {
        self.proxy.upgrade().map(|proxy| proxy.denied()).unwrap_or_default()
    }

    /// Also returns the end of its channel that init must be given.
    pub fn further_place(&self) -> Result<(Place, Channel), ErrorReply> {
        let memory = self.memory.upgrade().ok_or_else(|| no_jail("it is gone"))?;
        let (jail, for_init) = self.handle.further().map_err(cannot("make a channel"))?;
        let place =
            Allocation { engine: self.engine.clone(), memory, since: Instant::now() }.place(jail.spec);
        Ok((Place { active: Some(ActiveJail::joining(jail, self.proxy.upgrade())), ..place }, for_init))
    }
}

impl Need {
    pub fn of(specs: &[Spec], bounds: &Bounds) -> Self {
        let memory_mb = specs.iter().map(|spec| spec.memory_mb).sum();
        Self {
            memory_mb,
            large_output: bounds.output_bytes > Bounds::DEFAULTS.output_bytes,
            ..Self::default()
        }
    }
}

impl Engine {
    /// Waits for a turn, and for the memory of all the jails at once.
    pub async fn admit<const N: usize>(
        self: &Arc<Self>,
        specs: [Spec; N],
        bounds: &Bounds,
        caller: &Caller,
    ) -> Result<(Turn, [Place; N]), EarlyEnd> {
        let (turn, allocation) = self.reserve(Need::of(&specs, bounds), caller).await?;
        Ok((turn, specs.map(|spec| allocation.place(spec))))
    }

    /// As [`Self::admit`], for a caller that makes the places itself.
    pub async fn reserve(
        self: &Arc<Self>,
        need: Need,
        caller: &Caller,
    ) -> Result<(Turn, Allocation), EarlyEnd> {
        let since = Instant::now();
        let Admission { turn, memory } =
            self.scheduler.admit(caller, need).await.ok_or_else(EarlyEnd::cancelled)?;
        Ok((turn, Allocation { engine: self.clone(), memory: memory.into(), since }))
    }

    /// For the daemon's own short operations, which wait for nobody.
    pub fn admit_at_once(self: &Arc<Self>, spec: Spec) -> (Turn, [Place; 1]) {
        let Admission { turn, memory } = self.scheduler.jump_queue();
        (
            turn,
            [Allocation { engine: self.clone(), memory: memory.into(), since: Instant::now() }.place(spec)],
        )
    }

    /// A system session's place, with its jail built.
    pub async fn open_system_session(
        self: &Arc<Self>,
        spec: Spec,
        system: SystemSpec,
        caller: &Caller,
    ) -> Result<Place, EarlyEnd> {
        let mut place = self.admit_session(spec, caller).await?;
        let start = Instant::now();
        let built = loop {
            match Jail::build_system(&self.pool.spawners, spec, system.clone()).await {
                // The jail that had the disk is still writing it out.
                Err(failure)
                    if system.has_run && failure.errno == libc::EAGAIN && start.elapsed() < DISK_PATIENCE =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                built => break built,
            }
        };
        place.occupy(built.map_err(|failure| match failure.errno {
            libc::EPERM if failure.step == HOST_MOUNT_STEP => ErrorReply::new(
                ErrorCode::NotPermitted,
                "a writable folder of system.folders must be closed to all but its owner (chmod 700), since a session can leave set-id programs there",
            ),
            _ if failure.step == HOST_MOUNT_STEP => ErrorReply::invalid(format_args!(
                "{failure}. The source must exist, with no link and no other mount on the way, and the target cannot lie in another mount"
            )),
            libc::EUCLEAN => no_jail("a power cut or a crash of the host has damaged its files"),
            _ => no_jail(format_args!("{failure}; `nscell doctor` names the fix")),
        })?);
        Ok(place)
    }

    /// A session's place, with its jail built.
    pub async fn open_session(self: &Arc<Self>, spec: Spec, caller: &Caller) -> Result<Place, EarlyEnd> {
        let mut place = self.admit_session(spec, caller).await?;
        let mut built = Jail::build(&self.pool.spawners, spec).await;
        if built.as_ref().is_err_and(|failure| place.go_cold(failure)) {
            built = Jail::build(&self.pool.spawners, place.spec).await;
        }
        place.occupy(built.map_err(no_jail)?);
        Ok(place)
    }

    async fn admit_session(self: &Arc<Self>, spec: Spec, caller: &Caller) -> Result<Place, EarlyEnd> {
        let need = Need { memory_mb: spec.memory_mb, overcommitted: spec.overcommitted, ..Need::default() };
        // Refused before it queues, where it would hold up others for nothing.
        if !self.scheduler.has_room_for_session(&caller.tenant, need) {
            return Err(no_room_for_session());
        }
        let mut admission = self.scheduler.admit(caller, need).await.ok_or_else(EarlyEnd::cancelled)?;
        if !admission.memory.keep_for_session() {
            return Err(no_room_for_session());
        }
        Ok(Allocation { engine: self.clone(), memory: admission.memory.into(), since: Instant::now() }
            .place(spec))
    }
}

impl Place {
    pub fn spec(&self) -> Spec {
        self.spec
    }

    /// For a new session, which keeps it for its cells.
    pub fn take_warm_failure(&mut self) -> Option<String> {
        self.warm_failure.take()
    }

    /// Absent before the first job, and once the jail has failed.
    pub fn jail(&self) -> Option<&Jail> {
        self.active.as_ref().map(|active| &active.jail)
    }

    /// For a new session: the way to what goes on beside its jobs. With grants, it also starts the proxy.
    pub async fn open_operations(
        &mut self,
        grants: Option<Grants>,
    ) -> Result<(Arc<Operations>, Meter, SharedJail), ErrorReply> {
        let ActiveJail { jail, proxy, .. } = self.active.as_mut().ok_or_else(|| no_jail("it is gone"))?;
        let (operations, theirs) = Operations::new().map_err(cannot("make a channel"))?;
        let order = ToInit::Operations { proxy: grants.is_some() };
        jail.init.send(&order, &[theirs.as_fd()]).await.map_err(cannot("reach the jail"))?;
        if let Some(grants) = grants {
            let Ok((FromInit::Proxy, fds)) = jail.init.receive().await else {
                return Err(no_jail("it has no port for the proxy"));
            };
            let started = Proxy::start(fds, grants);
            *proxy = Some(started.map_err(cannot("start the proxy"))?.into());
        }
        let shared = SharedJail {
            engine: self.engine.clone(),
            handle: jail.handle(),
            memory: Arc::downgrade(&self.memory),
            proxy: proxy.as_ref().map(Arc::downgrade).unwrap_or_default(),
        };
        Ok((operations, jail.meter.clone(), shared))
    }

    /// Between a session's jobs: has the interpreter that takes this place's cells killed.
    pub async fn end_interpreter(&self) -> Result<(), ErrorReply> {
        let jail = self.jail().ok_or_else(|| no_jail("it is gone"))?;
        jail.init.send(&ToInit::EndInterpreter, &[]).await.map_err(cannot("reach the jail"))
    }

    /// What has gone through its proxy since its last job, or since the last call.
    pub fn take_network_use(&self) -> Vec<NetworkUse> {
        let proxy = self.active.as_ref().and_then(|active| active.proxy.as_ref());
        proxy.map(|proxy| proxy.take_usage().into_list()).unwrap_or_default()
    }

    /// Kills the jail, and waits until it is gone.
    pub async fn vacate(&mut self) {
        if let Some(active) = self.active.take() {
            active.jail.destroy().await;
        }
    }

    /// Waits for a turn for another job here, which has waited `since` then. The memory is reserved already.
    pub async fn next_turn(
        &mut self,
        bounds: &Bounds,
        since: Instant,
        caller: &Caller,
    ) -> Result<Turn, EarlyEnd> {
        self.since = Some(since);
        self.engine.admit([], bounds, caller).await.map(|(turn, [])| turn)
    }

    pub async fn run(&mut self, job: &Job<'_>, turn: &Turn, caller: &Caller) -> Result<Facts, EarlyEnd> {
        let control = Control { caller, turn, number: 0, cancel: &caller.cancel };
        let mut attempt = 0;
        loop {
            turn.set_computing(0, true);
            let outcome = async { watch::run(self.get_ready(caller).await?, job, control, None).await }.await;
            match outcome {
                Ok(facts) => return Ok(self.settle(facts)),
                Err(fault) => self.recover(fault, &mut attempt, caller).await?,
            }
        }
    }

    /// Runs a program here and its judge in `other`, as [`pair::run`] does.
    pub async fn run_with(
        &mut self,
        other: &mut Self,
        jobs: [&Job<'_>; 2],
        is_decisive: impl Fn(&Facts) -> bool + Sync,
        turn: &Turn,
        caller: &Caller,
    ) -> Result<[Facts; 2], EarlyEnd> {
        let control = Control { caller, turn, number: 0, cancel: &caller.cancel };
        let mut attempts = [0; 2];
        loop {
            turn.set_computing(0, true);
            let outcome = async {
                let (ours, theirs) = tokio::try_join!(self.get_ready(caller), other.get_ready(caller))?;
                pair::run([ours, theirs], jobs, control, &is_decisive).await
            };
            match outcome.await {
                Ok([ours, theirs]) => return Ok([self.settle(ours), other.settle(theirs)]),
                Err(fault) => {
                    self.recover(fault.clone(), &mut attempts[0], caller).await?;
                    other.recover(fault, &mut attempts[1], caller).await?;
                }
            }
        }
    }

    /// Sees to it that there is a jail, and that the last one is gone, since they share one reservation.
    async fn get_ready(&mut self, caller: &Caller) -> Result<&mut ActiveJail, JobError> {
        if self.active.is_none() && !self.spec.session {
            if let Some(last) = self.last.take() {
                last.destroy().await;
            }
            let taken = caller.cancel.run_until_cancelled(self.engine.pool.take(self.spec)).await;
            let taken = taken.ok_or_else(|| JobError::NotStarted(EarlyEnd::cancelled().into_error()))?;
            self.occupy(taken.map_err(|failure| JobError::NotStarted(no_jail(failure)))?);
        }
        self.queued = self.since.map_or(Duration::ZERO, |since| since.elapsed());
        Ok(self.active.as_mut().ok_or_else(|| ErrorReply::internal("the session's jail is gone"))?)
    }

    /// Lets the jail go, unless it is fit for another job.
    fn settle(&mut self, facts: Facts) -> Facts {
        self.since = None;
        if !facts.ended.reusable || (!self.spec.session && facts.counters.oom_kills > 0) {
            self.leave();
        }
        Facts { queued: self.queued, warm_failure: self.warm_failure.clone(), ..facts }
    }

    /// Gives up the jail, so that the next job has a fresh one.
    pub fn leave(&mut self) {
        if let Some(ActiveJail { mut jail, .. }) = self.active.take() {
            jail.kill();
            self.last = Some(jail);
        }
    }

    /// Returns if the job may be tried again.
    async fn recover(&mut self, fault: JobError, attempt: &mut u32, caller: &Caller) -> Result<(), EarlyEnd> {
        let error = match fault {
            JobError::NotStarted(error) => error,
            JobError::Final(error) => {
                self.active.take_if(|_| error.code == ErrorCode::Internal);
                return Err(error.into());
            }
        };
        (self.active, *attempt) = (None, *attempt + 1);
        if self.spec.session || *attempt == ATTEMPTS {
            return Err(error.into());
        }
        if caller.cancel.is_cancelled() {
            return Err(EarlyEnd::cancelled());
        }
        tracing::debug!(cause = error.message, "trying another jail");
        // First without the zygote. Then the waiting jails go: they may be dead too, or hold what the host lacks.
        if !self.go_cold(&error.message) {
            self.engine.pool.clear().await;
            tokio::time::sleep(Duration::from_millis(10 << *attempt)).await;
        }
        Ok(())
    }

    /// Gives up the zygote, and says whether there was one.
    fn go_cold(&mut self, cause: impl std::fmt::Display) -> bool {
        let Some(zygote) = self.spec.zygote.take() else { return false };
        self.warm_failure = Some(zygote_choice::why_not(&self.engine, zygote, Some(cause.to_string())));
        true
    }

    fn occupy(&mut self, jail: Jail) {
        jail.hold_until_gone(self.memory.clone());
        self.active = Some(jail.into());
    }
}

fn no_room_for_session() -> EarlyEnd {
    let message = "open sessions hold all the memory that sessions may; close one, or ask for less memory_mb. \
        To hold more, the operator can set sessions.overcommit_mb or raise scheduler.memory_mb";
    ErrorReply::new(ErrorCode::Busy, message).into()
}

fn no_jail(failure: impl std::fmt::Display) -> ErrorReply {
    ErrorReply::internal(format_args!("no jail could be built: {failure}"))
}
