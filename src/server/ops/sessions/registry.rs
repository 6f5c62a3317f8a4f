//! The open sessions: admitting, finding and ending them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::OptionFuture;

use super::endings::Endings;
use super::entry::Entry;
use super::open::{self, Checked};
use super::record::{Due, Pause, Record};
use super::session::{Session, Stopped, Visit};
use crate::ipc::spawner::HolderId;
use crate::ipc::store::Request;
use crate::protocol::{ErrorCode, ErrorReply, PutAway, SessionOptions};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Tenant;
use crate::server::engine::context::Engine;
use crate::server::engine::place::Place;
use crate::server::ops::store::{Origin, Snapshots, Store};
use crate::server::ops::tenants::{self, Uses};
use crate::server::util::{digest, lock, now_ms};

/// Before a pause that has failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct Sessions {
    open: Mutex<HashMap<String, Arc<Entry>>>,
    /// Those that are getting a jail, each with its `memory_mb`.
    opening: Mutex<Vec<(Arc<Entry>, u64)>>,
    uses: &'static Uses,
    pub store: Store,
    pub(super) snapshots: Snapshots,
    pub(super) endings: Endings,
    /// How the names of this daemon's records of sessions begin. A private daemon stores none.
    pub(super) record_start: Option<String>,
    pub(super) system_opened: tokio::sync::Notify,
}

/// Counts a session against its tenant's caps while it is getting a jail.
struct Opening<'a>(&'a Sessions, &'a Arc<Entry>);

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        lock(&self.0.opening).retain(|(other, _)| !Arc::ptr_eq(other, self.1));
    }
}

impl Sessions {
    /// Daemons may share a store, and each finds its own sessions again by the `socket` that it listens on.
    pub fn new(uses: &'static Uses, store: Store, socket: Option<&str>) -> Result<Self, ErrorReply> {
        let (open, opening, snapshots, system_opened) = Default::default();
        let record_start = socket.map(|socket| format!("session-{}-", digest(socket, 16)));
        Ok(Self {
            open,
            opening,
            uses,
            store,
            snapshots,
            endings: Endings::new()?,
            record_start,
            system_opened,
        })
    }

    pub(super) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.open).values().filter(|entry| is_open(entry)).cloned().collect()
    }

    /// Anybody's.
    pub(super) fn find(&self, id: &str) -> Option<Arc<Entry>> {
        self.find_any(id).filter(|entry| is_open(entry))
    }

    /// Also one that is about to end.
    pub(super) fn find_any(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.open).get(id).cloned()
    }

    /// How many each tenant has.
    pub fn count(&self) -> BTreeMap<Arc<str>, u64> {
        let mut counts = BTreeMap::new();
        self.entries().iter().for_each(|entry| *counts.entry(entry.tenant.name.clone()).or_default() += 1);
        counts
    }

    /// With an `origin`, the session starts from that, whatever its environment is called.
    pub async fn open(
        &'static self,
        engine: &Arc<Engine>,
        options: SessionOptions,
        origin: Option<Origin>,
        caller: &Caller,
    ) -> Result<Arc<Entry>, ErrorReply> {
        let checked = open::check(engine, caller, options, origin)?;
        let id = self.endings.new_id()?;
        let record = checked.record(caller);
        let stored =
            match self.record_start.as_ref().filter(|_| record.options.system && !record.options.ephemeral) {
                Some(start) => {
                    Some((self.store.make_records().await?.clone(), format!("{start}{}", id.as_str())))
                }
                None => None,
            };
        let label = record.options.label.clone();
        let entry = Arc::new(Entry::new(id, record, caller.tenant.clone(), stored));
        check_put_away(&entry, lock(&entry.record).options.pause_at_end.unwrap_or_default())?;
        // The record comes before the disk and goes after it, so no disk is ever without one.
        entry.change(|_| Ok(()))?;
        let _opening = match self.give_jail(&entry, &checked, caller).await {
            Ok(opening) => opening,
            Err(error) => {
                self.delete_files(&entry).await;
                return Err(error);
            }
        };
        self.add(entry.clone());
        self.uses.add(&caller.tenant, 0, &[]);
        tracing::info!(uid = entry.owner.uid, pid = caller.peer.pid, label, tenant = %caller.tenant.name, "session opened");
        Ok(entry.clone())
    }

    pub(super) fn add(&'static self, entry: Arc<Entry>) {
        lock(&self.open).insert(entry.id.as_str().into(), entry.clone());
        tokio::spawn(self.tend(entry));
    }

    /// Where there is no room, paused sessions that allow it are put away.
    pub(super) async fn give_jail<'a>(
        &'a self,
        entry: &'a Arc<Entry>,
        checked: &Checked<'_>,
        caller: &Caller,
    ) -> Result<impl Sized + use<'a>, ErrorReply> {
        let tenant = &caller.tenant;
        let memory_mb = checked.bounds.memory_mb;
        let most = tenant.rules.sessions.unwrap_or(checked.engine.config.sessions.per_user);
        let opening = loop {
            match self.admit(entry, most, memory_mb)? {
                Err(error) if error.code == ErrorCode::Busy && self.make_room(Some(tenant)).await => {}
                admitted => break admitted?,
            }
        };
        let session = loop {
            match checked.open(entry, caller).await {
                Err(error)
                    if error.code == ErrorCode::Busy
                        && !caller.cancel.is_cancelled()
                        && self.make_room(None).await => {}
                opened => break opened?,
            }
        };
        if session.system.is_some() {
            self.system_opened.notify_one();
        }
        entry.set_session(Some(session.into()));
        Ok(opening)
    }

    /// Putting another session away may cure the inner error.
    fn admit<'a>(
        &'a self,
        entry: &'a Arc<Entry>,
        most: usize,
        memory_mb: u64,
    ) -> Result<Result<Opening<'a>, ErrorReply>, ErrorReply> {
        let mut opening = lock(&self.opening);
        let mut own = self.entries();
        own.retain(|other| other.tenant.name == entry.tenant.name && other.id != entry.id);
        let (put_away, open): (Vec<_>, Vec<_>) =
            own.into_iter().partition(|other| other.is_paused() && other.session().is_none());
        let most_put_away = self.store.engines.current().config.system.put_away_sessions;
        if put_away.len() >= most_put_away.max(1) && self.find_any(entry.id.as_str()).is_none() {
            let message = format!(
                "a tenant may have {most_put_away} sessions put away, as stopped containers are; remove some. The operator can raise system.put_away_sessions"
            );
            return Err(ErrorReply::new(ErrorCode::TooLarge, message));
        }
        let held = open
            .iter()
            .map(|other| (other.id.clone(), other.session().map_or(0, |session| session.bounds.memory_mb)));
        let coming = opening.iter().filter(|(other, _)| other.tenant.name == entry.tenant.name);
        let sizes: HashMap<HolderId, u64> =
            held.chain(coming.map(|(other, mb)| (other.id.clone(), *mb))).collect();
        if sizes.len() >= most && (entry.is_paused() || self.find_any(entry.id.as_str()).is_none()) {
            return Ok(Err(tenants::too_many_sessions(&entry.tenant, most)));
        }
        let fits = tenants::check_memory(&entry.tenant, memory_mb, sizes.values().sum());
        Ok(fits.and_then(|()| self.check_cpus(entry, &opening)).map(|()| {
            opening.push((entry.clone(), memory_mb));
            Opening(self, entry)
        }))
    }

    /// A tenant's first reservation always fits, so that no tenant can keep out another.
    fn check_cpus(&self, entry: &Entry, opening: &[(Arc<Entry>, u64)]) -> Result<(), ErrorReply> {
        let reserved = |entry: &Entry| lock(&entry.record).options.reserve_cpus;
        let Some(wanted) = reserved(entry) else { return Ok(()) };
        let mut others = self.entries();
        others.retain(|other| {
            other.session().is_some() && !opening.iter().any(|(coming, _)| coming.id == other.id)
        });
        others.extend(opening.iter().map(|(coming, _)| coming.clone()));
        let held: Vec<_> = others
            .iter()
            .filter_map(|other| Some((other.tenant.name == entry.tenant.name, reserved(other)?)))
            .collect();
        let cpus = held.iter().map(|(_, cpus)| cpus).sum::<f64>();
        let slots = self.store.engines.current().scheduler.load().slots;
        if cpus + wanted > slots as f64 + 1e-6 && held.iter().any(|(is_own, _)| *is_own) {
            return Err(ErrorReply::new(
                ErrorCode::Busy,
                format_args!("open sessions have reserved {cpus} of the daemon's {slots} CPUs"),
            ));
        }
        Ok(())
    }

    /// Puts away the session that has been paused for longest among those that allow it, and says whether there was one.
    async fn make_room(&self, of: Option<&Tenant>) -> bool {
        let since = |entry: &Entry| {
            let pause = lock(&entry.record).paused.filter(|pause| pause.put_away != PutAway::Never)?;
            entry.session().map(|_| pause.since_ms)
        };
        let mut entries = self.entries();
        entries.retain(|entry| of.is_none_or(|tenant| tenant.name == entry.tenant.name));
        entries.sort_by_cached_key(|entry| since(entry));
        for entry in entries {
            if let Some(mut turn) = entry.turn.try_lock().ok().filter(|_| since(&entry).is_some()) {
                self.take_jail(&entry, &mut turn).await;
                return true;
            }
        }
        false
    }

    /// Does what is due to the session, until it has ended.
    async fn tend(&self, entry: Arc<Entry>) {
        let mut activity = entry.activity.subscribe();
        while !entry.ended.is_cancelled() {
            activity.mark_unchanged();
            let live = lock(&entry.live).clone();
            let wait = self
                .next(&entry)
                .map(|(at, _)| tokio::time::sleep(Duration::from_millis(at.saturating_sub(now_ms()))));
            tokio::select! {
                biased;
                () = entry.ended.cancelled() => return,
                Some(()) = OptionFuture::from(live.as_ref().map(|session| session.closed.cancelled())) => {}
                _ = activity.changed() => continue,
                Some(()) = OptionFuture::from(wait) => {}
            }
            let mut turn = entry.turn.lock().await;
            self.clear_failed_jail(&entry, &mut turn).await;
            match self.next(&entry).filter(|(at, _)| *at <= now_ms() && !entry.ended.is_cancelled()) {
                Some((_, Due::Close(reason))) => self.end(&entry, &mut turn, reason).await,
                Some((_, Due::PutAway)) => self.take_jail(&entry, &mut turn).await,
                Some((_, Due::Pause(put_away))) => {
                    if let Err(error) = self.pause_entry(&entry, &mut turn, put_away).await {
                        tracing::warn!(tenant = %entry.tenant.name, "cannot pause a session: {}", error.message);
                        drop(turn);
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                }
                None => {}
            }
        }
    }

    fn next(&self, entry: &Entry) -> Option<(u64, Due)> {
        let idle_since =
            Some(*entry.activity.borrow()).filter(|it| it.visits == 0).map(|it| it.last_visit_ms);
        let has_jail = entry.session().is_some();
        lock(&entry.record).next(&self.store.engines.current().config, idle_since, has_jail, entry.lasts())
    }

    pub(super) async fn pause_entry(
        &self,
        entry: &Entry,
        turn: &mut Option<Stopped>,
        put_away: PutAway,
    ) -> Result<(), ErrorReply> {
        let stopped = match entry.session().filter(|_| turn.is_none() && put_away != PutAway::Now) {
            Some(session) => Some(session.stop().await?),
            None => None,
        };
        entry.change(|record| {
            record.paused =
                Some(Pause { since_ms: record.paused.map_or(now_ms(), |pause| pause.since_ms), put_away });
            Ok(())
        })?;
        *turn = stopped.or(turn.take());
        if put_away == PutAway::Now {
            self.take_jail(entry, turn).await;
        }
        Ok(())
    }

    /// A session that lasts keeps its files, unless the store could not.
    pub(super) async fn clear_failed_jail(&self, entry: &Entry, turn: &mut Option<Stopped>) {
        let Some(session) = lock(&entry.live).clone().filter(|session| session.closed.is_cancelled()) else {
            return;
        };
        match &session.system {
            Some(system) if system.disk.is_given_up() => {
                self.end(entry, turn, "the host's storage.dir was full").await
            }
            _ if entry.lasts() => self.take_jail(entry, turn).await,
            _ => self.end(entry, turn, "its jail has died").await,
        }
    }

    /// Kills its processes, and frees its memory.
    pub(super) async fn take_jail(&self, entry: &Entry, turn: &mut Option<Stopped>) {
        let Some(session) = lock(&entry.live).clone() else { return };
        session.closed.cancel();
        *turn = None;
        let further = lock(&session.interpreters)[1..].to_vec();
        for interpreter in further {
            interpreter.state.lock().await.place = None;
        }
        let own = session.own();
        if let Some(mut place) = own.state.lock().await.place.take() {
            self.note_network_use(&session, &place);
            if entry.ended.is_cancelled()
                && session.system.as_ref().is_some_and(|system| !system.disk.is_lent())
            {
                session.jail.handle.discard_disk();
            }
            place.vacate().await;
        }
        entry.set_session(None);
    }

    async fn end(&self, entry: &Entry, turn: &mut Option<Stopped>, reason: &'static str) {
        if lock(&self.open).remove(entry.id.as_str()).is_none() {
            return;
        }
        self.endings.note(entry.id.as_str(), reason);
        entry.ended.cancel();
        let uid = entry.owner.uid;
        let label = lock(&entry.record).options.label.clone();
        tracing::info!(uid, reason, label, tenant = %entry.tenant.name, "session closed");
        self.take_jail(entry, turn).await;
        self.delete_files(entry).await;
    }

    async fn delete_files(&self, entry: &Entry) {
        if let Some((_, name)) = &entry.stored
            && let Err(error) = self.forget(entry.id.clone(), name).await
        {
            tracing::warn!(tenant = %entry.tenant.name, "cannot delete a session's files: {}", error.message);
        }
        if lock(&entry.record).files.as_ref().is_some_and(|files| !files.sizes.is_empty()) {
            self.store.has_garbage.notify_one();
        }
    }

    async fn forget(&self, id: HolderId, record: &str) -> Result<(), ErrorReply> {
        self.store.worker()?.ask::<()>(&Request::Forget(id)).await?;
        self.store.make_records().await?.remove(record).map_err(ErrorReply::internal)
    }

    /// Logs and counts what a session's processes have used outside any run. Their caps then start again.
    pub(super) fn note_network_use(&self, session: &Session, place: &Place) {
        let (Session { owner, label, tenant, .. }, used) = (session, place.take_network_use());
        if let Some(destinations) = tenants::destinations(&used) {
            tracing::info!(uid = owner.uid, label, tenant = %tenant.name, destinations, "session's processes");
            self.uses.add(tenant, 0, &used);
        }
    }

    /// Another owner's session is as good as none.
    pub(super) fn find_own(&self, id: &str, caller: &Caller) -> Result<Arc<Entry>, ErrorReply> {
        self.find(id)
            .filter(|entry| entry.owner == caller.peer.owner())
            .ok_or_else(|| self.endings.no_such_session(id))
    }

    pub(super) fn visit(&self, id: &str, caller: &Caller) -> Result<Visit, ErrorReply> {
        let put_away = || ErrorReply::invalid("the session has been put away; resume it first");
        self.find_own(id, caller)?.session().map(Visit::new).ok_or_else(put_away)
    }

    pub fn label_of(&self, id: &str, caller: &Caller) -> Option<String> {
        lock(&self.find_own(id, caller).ok()?.record).options.label.clone()
    }

    pub async fn close(&self, id: &str, caller: &Caller) -> Result<(), ErrorReply> {
        let owner = caller.peer.owner();
        if let Some(entry) = self.find(id).filter(|entry| owner.may_manage(&entry.owner)) {
            self.end(&entry, &mut *entry.turn.lock().await, "it has been closed").await;
            return Ok(());
        }
        // Nobody knows whose a session with a damaged record is, so only the operator may delete its files.
        if let (true, Some(start), Ok(holder)) =
            (owner.is_operator(), &self.record_start, id.to_owned().try_into())
            && let (name, Some(records)) = (format!("{start}{id}"), self.store.records().await?)
            && records.read::<Record>(&name).is_err()
        {
            self.endings.note(id, "it has been closed");
            return self.forget(holder, &name).await;
        }
        Err(self.endings.no_such_session(id))
    }
}

/// A session whose jail has just failed is as good as closed, unless it lasts.
fn is_open(entry: &Entry) -> bool {
    let has_lost_disk =
        |session: &Arc<Session>| session.system.as_ref().is_some_and(|system| system.disk.is_given_up());
    if entry.lasts() {
        !lock(&entry.live).as_ref().is_some_and(has_lost_disk)
    } else {
        entry.session().is_some()
    }
}

pub(super) fn check_put_away(entry: &Entry, put_away: PutAway) -> Result<(), ErrorReply> {
    let why = "only a system session that outlives the daemon can be put away";
    if put_away == PutAway::Never || entry.lasts() { Ok(()) } else { Err(ErrorReply::invalid(why)) }
}
