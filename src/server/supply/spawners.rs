//! The server's side of the spawners: asking for jails and zygotes, and passing on what comes back.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::scheduler::Reservation;
use crate::config::roots::ZygoteProfile;
use crate::ipc::channel::Channel;
use crate::ipc::handover::JailsFolders;
use crate::ipc::spawner::{FromSpawner, JailId, ToSpawner};
use crate::server::async_channel::AsyncChannel;
use crate::server::util::lock;

/// How long runs wait for a zygote's first start before they go cold.
const ZYGOTE_PATIENCE: Duration = Duration::from_secs(60);
/// The pause before another try with a zygote that did not come up: at first, and after many failures in a row.
const FIRST_ZYGOTE_BACKOFF: Duration = Duration::from_millis(250);
const ZYGOTE_BACKOFF: Duration = Duration::from_secs(30);
/// For one spawner. Each takes up to a few hundred MiB, outside the memory budget.
const MAX_OPTIONAL_ZYGOTES: usize = 4;
/// How long one of them stays unused: at most, and at least before it makes room for another.
const OPTIONAL_LIFE: Duration = Duration::from_secs(600);
const OPTIONAL_LEAST_LIFE: Duration = Duration::from_secs(10);

pub struct Spawners {
    all: Vec<Arc<Spawner>>,
    /// Builds system sessions, and nothing else.
    pub system: Option<Arc<Spawner>>,
    pub cgroups: &'static JailsFolders,
}

type Order = (ToSpawner, Option<Channel>);
pub type News = (FromSpawner, Vec<OwnedFd>);

/// The way to one spawner.
pub struct Spawner {
    /// Until [`Spawners::listen`] takes them.
    ends: Mutex<Option<(AsyncChannel, mpsc::UnboundedReceiver<Order>)>>,
    orders: mpsc::UnboundedSender<Order>,
    jails: Mutex<HashMap<JailId, Known>>,
    pub building: AtomicUsize,
    zygotes: Vec<Zygote>,
    /// A zygote is replaced after this many workers, since they share its hash seed and address layout.
    zygote_runs: u64,
    /// No zygote is started any more.
    retired: AtomicBool,
}

/// A jail that is not yet gone.
struct Known {
    news: mpsc::UnboundedSender<News>,
    reservation: Option<Arc<Reservation>>,
}

struct Zygote {
    name: String,
    state: watch::Sender<ZygoteState>,
    workers: AtomicU64,
    /// Since it was last up.
    deaths: AtomicU64,
    is_optional: bool,
    last_used: Mutex<Instant>,
}

#[derive(Clone)]
enum ZygoteState {
    Unneeded,
    FirstStart(Instant),
    /// With the modules that it has loaded.
    Up(Arc<str>),
    /// With the time for another try, and the reason.
    Down(Instant, Arc<str>),
}

impl Spawners {
    pub fn new(
        channels: Vec<Channel>,
        system: Option<Channel>,
        cgroups: &'static JailsFolders,
        profiles: &[ZygoteProfile],
        zygote_runs: u64,
    ) -> std::io::Result<Self> {
        let spawner = |channel| {
            let (orders, unsent) = mpsc::unbounded_channel();
            let zygote = |profile: &ZygoteProfile| Zygote {
                name: profile.name.clone(),
                is_optional: profile.is_optional,
                last_used: Instant::now().into(),
                state: watch::Sender::new(ZygoteState::Unneeded),
                workers: 0.into(),
                deaths: 0.into(),
            };
            let zygotes = profiles.iter().map(zygote).collect();
            Ok(Arc::new(Spawner {
                ends: Some((AsyncChannel::new(channel)?, unsent)).into(),
                orders,
                jails: Mutex::default(),
                building: 0.into(),
                zygotes,
                zygote_runs,
                retired: false.into(),
            }))
        };
        let system = system.map(spawner).transpose()?;
        Ok(Self { system, all: channels.into_iter().map(spawner).collect::<std::io::Result<_>>()?, cgroups })
    }

    /// Carries messages both ways, and returns when a spawner has died. Dropping the future ends the spawners.
    pub async fn listen(&self) {
        let mut tasks = JoinSet::new();
        for spawner in self.all.iter().chain(&self.system) {
            let Some((channel, unsent)) = lock(&spawner.ends).take() else { continue };
            let channel = Arc::new(channel);
            tasks.spawn(Spawner::send_orders(channel.clone(), unsent));
            tasks.spawn(spawner.clone().hear_news(channel));
        }
        tasks.join_next().await;
    }

    /// The first of those with the least to do, so that the others start zygotes only under load.
    pub fn idlest(&self) -> &Arc<Spawner> {
        self.all
            .iter()
            .min_by_key(|spawner| spawner.building.load(Ordering::Relaxed))
            .expect("there is a spawner")
    }

    pub fn new_id(&self) -> JailId {
        // The spawners of all generations make their jails' cgroups in one folder.
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// From now on every run starts cold.
    pub fn retire_zygotes(&self) {
        for spawner in &self.all {
            spawner.retired.store(true, Ordering::Relaxed);
            spawner.order(ToSpawner::RetireZygotes(None), None);
        }
    }

    pub fn retire_unused_zygotes(&self) {
        self.all.iter().for_each(|spawner| while spawner.retire_oldest(OPTIONAL_LIFE) {});
    }

    pub fn have_jails(&self) -> bool {
        self.all.iter().chain(&self.system).any(|spawner| !lock(&spawner.jails).is_empty())
    }

    /// Why the zygote did not come up, or died, if it is down.
    pub fn why_down(&self, profile: usize) -> Option<Arc<str>> {
        self.all.iter().find_map(|spawner| match &*spawner.zygotes[profile].state.borrow() {
            ZygoteState::Down(_, reason) => Some(reason.clone()),
            _ => None,
        })
    }
}

impl Spawner {
    pub fn order(&self, order: ToSpawner, channel: Option<Channel>) {
        let _ = self.orders.send((order, channel));
    }

    async fn send_orders(to: Arc<AsyncChannel>, mut unsent: mpsc::UnboundedReceiver<Order>) {
        while let Some((order, channel)) = unsent.recv().await {
            // A lost `Build` shows as a closed channel, and a dead spawner in `hear_news`.
            let _ = to.send(&order, channel.as_ref().map(AsFd::as_fd).as_slice()).await;
        }
    }

    async fn hear_news(self: Arc<Self>, from: Arc<AsyncChannel>) {
        loop {
            let (news, fds) = match from.receive().await {
                Ok(received) => received,
                // A long message is lost when there is no descriptor free for it.
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => continue,
                Err(_) => return,
            };
            match news {
                FromSpawner::Built(id)
                | FromSpawner::BuiltSystem(id, _)
                | FromSpawner::Failed(id, _)
                | FromSpawner::WorkerEnded(id, _) => {
                    if let Some(known) = lock(&self.jails).get(&id) {
                        let _ = known.news.send((news, fds));
                    }
                }
                FromSpawner::Gone(id) => {
                    let known = lock(&self.jails).remove(&id);
                    drop(known);
                }
                FromSpawner::ZygoteUp(profile, modules) => {
                    self.zygotes[profile].deaths.store(0, Ordering::Relaxed);
                    self.zygotes[profile].state.send_replace(ZygoteState::Up(modules.into()));
                }
                FromSpawner::ZygoteDown(..) if self.retired.load(Ordering::Relaxed) => {}
                FromSpawner::ZygoteDown(profile, reason) => {
                    let zygote = &self.zygotes[profile];
                    tracing::warn!(
                        zygote = zygote.name,
                        reason,
                        "a zygote is down; its runs go cold until it is back"
                    );
                    let deaths = zygote.deaths.fetch_add(1, Ordering::Relaxed);
                    let pause = ZYGOTE_BACKOFF.min(FIRST_ZYGOTE_BACKOFF * (1 << deaths.min(16)));
                    if let ZygoteState::Up(_) =
                        zygote.state.send_replace(ZygoteState::Down(Instant::now() + pause, reason.into()))
                    {
                        self.order(ToSpawner::StartZygote(profile), None);
                    }
                }
            }
        }
    }

    /// What the spawner says about jail `id`. The stream ends when the jail is gone.
    pub fn subscribe(&self, id: JailId) -> mpsc::UnboundedReceiver<News> {
        let (news, receiver) = mpsc::unbounded_channel();
        lock(&self.jails).insert(id, Known { news, reservation: None });
        receiver
    }

    pub fn hold_until_gone(&self, id: JailId, reservation: Arc<Reservation>) {
        if let Some(known) = lock(&self.jails).get_mut(&id) {
            known.reservation = Some(reservation);
        }
    }

    pub fn is_up(&self, profile: usize) -> bool {
        matches!(*self.zygotes[profile].state.borrow(), ZygoteState::Up(_))
    }

    fn optional_zygotes(&self) -> impl Iterator<Item = (usize, &Zygote)> {
        let is_live = |zygote: &Zygote| {
            matches!(*zygote.state.borrow(), ZygoteState::FirstStart(_) | ZygoteState::Up(_))
        };
        self.zygotes.iter().enumerate().filter(move |(_, zygote)| zygote.is_optional && is_live(zygote))
    }

    /// Retires the optional zygote that has been unused for longest, if that is so long.
    fn retire_oldest(&self, unused: Duration) -> bool {
        let ages =
            self.optional_zygotes().map(|(profile, zygote)| (lock(&zygote.last_used).elapsed(), profile));
        let Some((_, profile)) = ages.filter(|(age, profile)| *age > unused && self.is_up(*profile)).max()
        else {
            return false;
        };
        self.zygotes[profile].state.send_replace(ZygoteState::Unneeded);
        self.order(ToSpawner::RetireZygotes(Some(profile)), None);
        true
    }

    /// Starts the zygote, if it is not up, its time has come and there is room for it.
    pub fn wake(&self, profile: usize) {
        if self.retired.load(Ordering::Relaxed) {
            return;
        }
        let zygote = &self.zygotes[profile];
        let now = Instant::now();
        *lock(&zygote.last_used) = now;
        let is_crowded =
            || self.optional_zygotes().filter(|(other, _)| *other != profile).count() >= MAX_OPTIONAL_ZYGOTES;
        if zygote.is_optional
            && !self.is_up(profile)
            && is_crowded()
            && !self.retire_oldest(OPTIONAL_LEAST_LIFE)
        {
            return;
        }
        let start = zygote.state.send_if_modified(|state| {
            *state = match state {
                ZygoteState::Unneeded => ZygoteState::FirstStart(now),
                ZygoteState::Down(retry, reason) if *retry <= now => {
                    ZygoteState::Down(now + ZYGOTE_BACKOFF, reason.clone())
                }
                _ => return false,
            };
            true
        });
        if start {
            self.order(ToSpawner::StartZygote(profile), None);
        }
    }

    /// The modules that the zygote has loaded, if it is up. The first call starts it and waits.
    pub async fn zygote(&self, profile: usize) -> Option<Arc<str>> {
        if self.retired.load(Ordering::Relaxed) {
            return None;
        }
        self.wake(profile);
        let mut state = self.zygotes[profile].state.subscribe();
        let current = state.borrow_and_update().clone();
        if let ZygoteState::FirstStart(since) = current {
            let _ = tokio::time::timeout_at((since + ZYGOTE_PATIENCE).into(), state.changed()).await;
        }
        if let ZygoteState::Up(modules) = &*state.borrow() { Some(modules.clone()) } else { None }
    }

    pub fn count_worker(&self, profile: usize) {
        if (self.zygotes[profile].workers.fetch_add(1, Ordering::Relaxed) + 1)
            .is_multiple_of(self.zygote_runs)
        {
            self.order(ToSpawner::StartZygote(profile), None);
        }
    }
}
