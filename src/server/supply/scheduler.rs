//! Decides when jobs may start.
//!
//! They need a CPU slot and their whole memory limits. They give the slot back while they sleep, and take one again,
//! free or not, when they wake. Jobs that talk to each other are admitted together: apart, they could deadlock.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};

use super::account::{Account, Ticket};
use super::kept_output::KeptOutput;
use super::queue::{Choice, Key};
use super::rivals::Rivals;
use crate::protocol::{Load, TenantLoad};
use crate::server::clients::backlog::Backlog;
use crate::server::clients::group::{Group, Timer};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Tenant;
use crate::server::util::lock;

/// How far ahead of those who wait a tenant is when it joins them. With less, one that sends a job at a time would
/// get less than its share.
const HEAD_START: Duration = Duration::from_millis(50);
/// While jobs wait, the queue is looked at this often, since time alone can give a tenant its turn.
const REVIEW_PERIOD: Duration = Duration::from_millis(50);
/// The bounds on the memory that is kept for tenants that have no run. Less would hold no run of the usual size.
const LEAST_HEADROOM_MB: u64 = 512;
const MOST_HEADROOM_MB: u64 = 2048;
/// A tenant's processes may keep this much output however little memory it has.
const LEAST_OUTPUT_MB: u64 = 16;

pub struct Scheduler {
    slots: usize,
    budget_mb: u64,
    /// The last part of the budget, which only a tenant without a run may take.
    headroom_mb: u64,
    replies: Arc<Backlog>,
    state: Mutex<State>,
    has_waiters: Notify,
}

/// What there is to give out.
#[derive(Clone, Copy)]
struct Free {
    has_slot: bool,
    /// All slots, free or not.
    slots: usize,
    memory_mb: u64,
    headroom_mb: u64,
    replies_are_full: bool,
}

struct State {
    output: Arc<KeptOutput>,
    /// What the processes of one tenant may keep of that.
    tenant_output_mb: u64,
    computing: usize,
    reserved_mb: u64,
    /// The part of `reserved_mb` that sessions hold, which waiting will not free.
    sessions_mb: u64,
    /// By name, for as long as a tenant holds or wants anything.
    accounts: HashMap<Arc<str>, Account>,
    waiters: HashMap<Ticket, Waiter>,
    last_ticket: Ticket,
}

struct Waiter {
    tenant: Tenant,
    group: Option<Arc<Group>>,
    need: Need,
    /// In `all`, or else in `spare`.
    key: Key,
    in_housed: Option<Key>,
    wake: oneshot::Sender<Admission>,
}

/// What a job, or a group of jobs, needs beside a slot.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// For new jails.
    pub memory_mb: u64,
    /// That memory counts against the tenant's cap, and is not reserved.
    pub overcommitted: bool,
    /// Whether it may keep so much output that it must wait while unread replies fill their room.
    pub large_output: bool,
    /// It only speeds up a request that is under way, and so starts only when nobody else waits.
    pub spare: bool,
}

impl Need {
    fn reserved_mb(&self) -> u64 {
        if self.overcommitted { 0 } else { self.memory_mb }
    }
}

pub struct Admission {
    pub turn: Turn,
    pub memory: Reservation,
}

/// The right to run, for up to eight jobs.
pub struct Turn {
    scheduler: &'static Scheduler,
    tenant: Tenant,
    /// A bit for each job that computes. They share one slot.
    computing: AtomicU8,
    timer: Option<Timer>,
}

/// Memory promised to jails, until they are gone.
pub struct Reservation {
    scheduler: &'static Scheduler,
    tenant: Tenant,
    need: Need,
    session: bool,
}

/// Leaves the queue when its request is cancelled or dropped: it may be the one that all others wait behind.
struct Waiting(&'static Scheduler, Ticket);

impl Drop for Waiting {
    fn drop(&mut self) {
        let withdrawn = lock(&self.0.state).withdraw(self.1, true);
        if withdrawn.is_some() {
            self.0.dispatch();
        }
    }
}

impl Scheduler {
    /// A `private` daemon has only one tenant.
    pub fn new(slots: usize, budget_mb: u64, private: bool, replies: Arc<Backlog>) -> Self {
        let eighth = budget_mb / 8;
        let headroom_mb =
            if private || eighth < LEAST_HEADROOM_MB { 0 } else { eighth.min(MOST_HEADROOM_MB) };
        let state = State {
            output: KeptOutput::total(),
            tenant_output_mb: budget_mb / 16,
            computing: 0,
            reserved_mb: 0,
            sessions_mb: 0,
            accounts: HashMap::new(),
            waiters: HashMap::new(),
            last_ticket: 0,
        };
        Self { slots, budget_mb, headroom_mb, replies, state: state.into(), has_waiters: Notify::new() }
    }

    /// Never returns.
    pub async fn review_queue(&'static self) {
        loop {
            self.has_waiters.notified().await;
            tokio::time::sleep(REVIEW_PERIOD).await;
            self.dispatch();
        }
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    /// Waits for a turn. `None` if the request is cancelled first.
    pub async fn admit(&'static self, caller: &Caller, need: Need) -> Option<Admission> {
        let (wake, admitted) = oneshot::channel();
        let _waiting = Waiting(self, lock(&self.state).enqueue(caller, need, wake));
        self.dispatch();
        caller.cancel.run_until_cancelled(admitted).await?.ok()
    }

    /// Whether any job waits that is more than spare.
    pub fn is_contended(&self) -> bool {
        lock(&self.state).accounts.values().any(|account| !account.all.is_empty())
    }

    /// A turn at once, for the daemon's own short operations.
    pub fn jump_queue(&'static self) -> Admission {
        self.grant(&mut lock(&self.state), Tenant::internal(), None, Need::default())
    }

    fn grant(
        &'static self,
        state: &mut State,
        tenant: Tenant,
        group: Option<Arc<Group>>,
        need: Need,
    ) -> Admission {
        state.computing += 1;
        state.reserved_mb += need.reserved_mb();
        state.account(&tenant).start(need.memory_mb);
        Admission {
            turn: Turn {
                scheduler: self,
                tenant: tenant.clone(),
                computing: 1.into(),
                timer: group.map(Group::start),
            },
            memory: Reservation { scheduler: self, tenant, need, session: false },
        }
    }

    /// Starts as many waiting jobs as fit.
    pub fn dispatch(&'static self) {
        let mut state = lock(&self.state);
        let mut granted = Vec::new();
        while !state.waiters.is_empty() && (state.computing < self.slots || state.accounts.len() > 1) {
            // A job that could never fit beside the sessions gets the rest to itself.
            let alone = state.reserved_mb == state.sessions_mb;
            let taken_mb = state.reserved_mb + state.output.mb();
            let free = Free {
                has_slot: state.computing < self.slots,
                slots: self.slots,
                memory_mb: if alone { u64::MAX } else { self.budget_mb.saturating_sub(taken_mb) },
                headroom_mb: self.headroom_mb,
                replies_are_full: self.replies.is_full(),
            };
            let Some(ticket) = state.next(free) else { break };
            let Some(waiter) = state.withdraw(ticket, false) else { break };
            granted.push((waiter.wake, self.grant(&mut state, waiter.tenant, waiter.group, waiter.need)));
        }
        state.accounts.retain(|_, account| !account.is_unused());
        if !state.waiters.is_empty() {
            self.has_waiters.notify_one();
        }
        // An admission that nobody takes is dropped, and that needs the lock.
        drop(state);
        for (wake, admission) in granted {
            let _ = wake.send(admission);
        }
    }

    fn change(&'static self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.dispatch();
    }

    /// The `memory_mb` of the tenant's sessions together.
    pub fn sessions_mb(&self, tenant: &Tenant) -> u64 {
        lock(&self.state).accounts.get(&tenant.name).map_or(0, |account| account.sessions_mb)
    }

    /// Whether a session could be opened now, once the runs in its way have ended.
    pub fn has_room_for_session(&self, tenant: &Tenant, need: Need) -> bool {
        self.fits_a_session(&lock(&self.state), tenant, need.reserved_mb())
    }

    /// Sessions leave runs a quarter of the budget. A tenant's first may take half of that, so that no tenant can
    /// keep out all others.
    fn fits_a_session(&self, state: &State, tenant: &Tenant, reserved_mb: u64) -> bool {
        let is_first = state.accounts.get(&tenant.name).is_none_or(|account| account.sessions_mb == 0);
        let most_mb = self.budget_mb / 4 * 3 + if is_first { self.budget_mb / 8 } else { 0 };
        state.sessions_mb + reserved_mb <= most_mb || state.sessions_mb == 0 || reserved_mb == 0
    }

    /// Where the tenant's output is counted, for as long as it holds a jail.
    pub fn output_of(&self, tenant: &Tenant) -> Arc<KeptOutput> {
        lock(&self.state).account(tenant).output.clone()
    }

    pub fn load(&self) -> Load {
        let state = lock(&self.state);
        Load {
            slots: self.slots as u64,
            running: state.accounts.values().map(|account| account.running as u64).sum(),
            computing: state.computing as u64,
            queued: state.waiters.len() as u64,
            memory_reserved_mb: state.reserved_mb,
            memory_budget_mb: self.budget_mb,
            output_bytes: state.output.bytes() as u64,
            ..Load::default()
        }
    }

    /// Adds what the tenant holds now.
    pub fn describe(&self, load: &mut TenantLoad) {
        if let Some(account) = lock(&self.state).accounts.get(load.tenant.as_str()) {
            (load.running, load.queued) = (account.running as u64, account.waiting as u64);
            load.memory_mb = account.memory_mb;
            load.output_bytes = account.output.bytes() as u64;
        }
    }
}

impl State {
    fn account(&mut self, tenant: &Tenant) -> &mut Account {
        self.accounts.entry(tenant.name.clone()).or_insert_with(|| {
            let under_cap_mb = tenant.rules.memory_mb.map_or(u64::MAX, |cap| cap.get() / 4);
            let most_mb = under_cap_mb.min(self.tenant_output_mb).max(LEAST_OUTPUT_MB);
            Account::new(tenant.rules.clone(), self.output.part((most_mb << 20) as usize))
        })
    }

    fn enqueue(&mut self, caller: &Caller, need: Need, wake: oneshot::Sender<Admission>) -> Ticket {
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        let tenant = caller.tenant.clone();
        let now = Instant::now();
        let used = |account: &Account| account.used(now);
        let rivals = self.accounts.values().filter(|account| !account.all.is_empty()).map(used).min();
        let computing = || self.accounts.values().filter(|account| account.computing > 0).map(used).max();
        let level =
            rivals.or_else(computing).or_else(|| self.accounts.values().map(used).max()).unwrap_or_default();
        let account = self.account(&tenant);
        if account.all.is_empty() {
            account.catch_up(level.saturating_sub(HEAD_START), now);
            account.last_served = now;
        }
        (account.rules, account.waiting) = (tenant.rules.clone(), account.waiting + 1);
        let in_housed = (need.reserved_mb() == 0 && !need.spare).then(|| account.housed.push(caller, ticket));
        let key = if need.spare { &mut account.spare } else { &mut account.all }.push(caller, ticket);
        self.waiters.insert(
            ticket,
            Waiter { tenant, group: caller.group.get().cloned(), need, key, in_housed, wake },
        );
        ticket
    }

    /// Unless it is `queued`, it has left one of its queues already.
    fn withdraw(&mut self, ticket: Ticket, queued: bool) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        let account = self.account(&waiter.tenant);
        account.waiting -= 1;
        if queued || waiter.in_housed.is_some() {
            if waiter.need.spare { &mut account.spare } else { &mut account.all }.remove(waiter.key);
            waiter.in_housed.map(|key| account.housed.remove(key));
        }
        Some(waiter)
    }

    /// Takes the job whose turn it is out of its queue.
    ///
    /// A job that waits for memory is not overtaken, so a large one cannot starve. The exception is the only run of
    /// another tenant, which must not wait for what others hold. One that waits under its tenant's cap holds up only
    /// that tenant.
    fn next(&mut self, free: Free) -> Option<Ticket> {
        let now = Instant::now();
        let waiters = &self.waiters;
        let is_held_up = Cell::new(false);
        let rivals = Rivals::among(self.accounts.values(), now);
        let mut accounts: Vec<_> = self.accounts.values_mut().filter(|account| account.waiting > 0).collect();
        let is_contended = accounts.iter().any(|account| !account.all.is_empty());
        accounts.retain(|account| free.has_slot || rivals.owe_a_slot_to(account, free.slots));
        accounts.sort_by_key(|account| account.used(now));
        accounts.into_iter().find_map(|account| {
            let own_room_mb = account.room_mb();
            let room_mb = match (account.has_runs(), is_held_up.get()) {
                (false, _) => free.memory_mb,
                (true, false) => free.memory_mb.saturating_sub(free.headroom_mb),
                (true, true) => 0,
            };
            let choose = |ticket: &Ticket| match waiters[ticket].need {
                Need { large_output: true, .. } if free.replies_are_full => Choice::Pass,
                need if need.reserved_mb() > own_room_mb => Choice::Hold,
                need if need.reserved_mb() > room_mb => {
                    is_held_up.set(true);
                    Choice::Hold
                }
                _ => Choice::Take,
            };
            match is_contended {
                true => account.all.pop(choose).or_else(|| account.housed.pop(choose)),
                false => account.spare.pop(choose),
            }
        })
    }

    fn set_computing(&mut self, tenant: &Tenant, computing: bool) {
        let step = |count: usize| if computing { count + 1 } else { count - 1 };
        self.computing = step(self.computing);
        let account = self.account(tenant);
        account.set_computing(step(account.computing));
    }
}

impl Turn {
    /// A count for the output of one of its jobs.
    pub fn count_output(&self) -> Arc<KeptOutput> {
        self.scheduler.output_of(&self.tenant).part(usize::MAX)
    }

    /// Says whether job number `job` of the group computes.
    ///
    /// All jobs of a group are watched by one task, so no two calls overlap.
    pub fn set_computing(&self, job: usize, computing: bool) {
        let before = self.computing.load(Ordering::Relaxed);
        let after = before & !(1 << job) | u8::from(computing) << job;
        self.computing.store(after, Ordering::Relaxed);
        if (before == 0) != (after == 0) {
            self.scheduler.change(|state| state.set_computing(&self.tenant, computing));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Its time must count before the next run is chosen.
        self.timer = None;
        self.scheduler.change(|state| {
            state.account(&self.tenant).running -= 1;
            if *self.computing.get_mut() != 0 {
                state.set_computing(&self.tenant, false);
            }
        });
    }
}

impl Reservation {
    /// Makes it a session's, unless sessions would then hold too much of the budget.
    pub fn keep_for_session(&mut self) -> bool {
        let scheduler = self.scheduler;
        let reserved_mb = self.need.reserved_mb();
        scheduler.change(|state| {
            self.session = scheduler.fits_a_session(state, &self.tenant, reserved_mb);
            if self.session {
                state.sessions_mb += reserved_mb;
                state.account(&self.tenant).sessions_mb += self.need.memory_mb;
            }
        });
        self.session
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let reserved_mb = self.need.reserved_mb();
        let memory_mb = self.need.memory_mb;
        let session = self.session;
        self.scheduler.change(|state| {
            state.reserved_mb -= reserved_mb;
            state.sessions_mb -= if session { reserved_mb } else { 0 };
            let account = state.account(&self.tenant);
            account.memory_mb -= memory_mb;
            account.sessions_mb -= if session { memory_mb } else { 0 };
        });
    }
}
