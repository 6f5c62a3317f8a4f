//! The unprivileged half of the daemon: it parses every request, decides when each runs, and judges the result.

mod async_channel;
mod clients;
mod egress;
mod engine;
mod loopback;
mod ops;
#[cfg(test)]
mod properties;
mod supply;
mod transport;
mod util;

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{Shutdown, shutdown};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use crate::host::CORES;
use crate::ipc::handover::{Entrance, Started};
use crate::sys;
use clients::backlog::Backlog;
use clients::intake::Intake;
use engine::generations::{self, Common, Generations};
use ops::info::{self, Tally};
use ops::sessions::Sessions;
use ops::store::Store;
use supply::scheduler::Scheduler;
use transport::listener;
use transport::service::Service;
use util::forever;

/// How often freed memory goes back to the system.
const TRIM_PERIOD: Duration = Duration::from_secs(2);
const SYNC_PATIENCE: Duration = Duration::from_secs(30);

/// Serves until a signal says stop, and returns once the keeper has cleaned up.
pub fn serve(started: Started, entrance: Entrance) -> Result<()> {
    let Started { keeper, first, cgroups, memory_budget_mb, own_uids } = started;
    let keeper = forever(keeper);
    sys::memory::map_large_blocks();
    // The server's share of a run is small, and on one thread its steps need not wake each other.
    let threads = (*CORES / 4).clamp(1, 32);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (config, catalog) = generations::describe(&first)?;
        let slots = config.scheduler.slots.map_or(*CORES, usize::from);
        let relieved = Arc::new(Notify::new());
        let replies = Backlog::new(config.scheduler.queue_bytes(), relieved.clone());
        let private = !matches!(entrance, Entrance::Listener(_));
        let common = forever(Common {
            keeper,
            isolation: info::isolation(cgroups.version, own_uids, &config.defaults()),
            cgroups,
            scheduler: Scheduler::new(slots, memory_budget_mb, private, replies.clone()),
            private,
            broken: Default::default(),
        });
        tokio::spawn(async move {
            loop {
                relieved.notified().await;
                common.scheduler.dispatch();
            }
        });
        tokio::spawn(common.scheduler.review_queue());
        let intake = Intake::new(&config.scheduler);
        let tally = Tally::start();
        let serving = async move {
            let signals = Signals::listen()?;
            let engines = forever(Generations::start(common, config, catalog, first).await?);
            let address =
                if let Entrance::Listener(socket) = &entrance { Some(socket.local_addr()?) } else { None };
            let socket = address.as_ref().and_then(|address| Some(address.as_pathname()?.to_string_lossy()));
            let sessions = Sessions::new(tally.tenants, Store::new(engines), socket.as_deref())?;
            let (test_sets, stopping, aborting) = Default::default();
            let service = forever(Service {
                engines,
                intake,
                replies,
                sessions,
                test_sets,
                grading: Default::default(),
                tally,
                stopping,
                aborting,
            });
            live(service, entrance, signals).await
        };
        tokio::spawn(async {
            tokio::select! {
                outcome = serving => outcome,
                () = common.broken.cancelled() => bail!("a spawner has died, and its jails with it"),
            }
        })
        .await?
    });
    runtime.shutdown_background();
    // The keeper kills the spawners, removes the cgroups and the socket, and exits.
    let _ = shutdown(keeper.as_raw_fd(), Shutdown::Both);
    sys::process::reap(true);
    outcome
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    fn listen() -> Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self { terminate, interrupt, hang_up: signal(SignalKind::hangup())? })
    }
}

async fn live(service: &'static Service, entrance: Entrance, signals: Signals) -> Result<()> {
    let Signals { mut terminate, mut interrupt, mut hang_up } = signals;
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    tokio::spawn(async move {
        while hang_up.recv().await.is_some() {
            // The outcome is logged.
            let _ = service.engines.reload().await;
        }
    });
    if let Err(error) = service.sessions.restore().await {
        tracing::error!("the sessions on disk are out of use: {}", error.message);
    }
    tokio::spawn(service.sessions.store.do_chores());
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    tokio::spawn(feed_watchdog());
    tokio::spawn(give_memory_back());
    tokio::spawn(service.sessions.watch_store());

    let connections = TaskTracker::new();
    tokio::select! {
        outcome = listener::serve(entrance, service, &connections) => outcome.context("cannot accept connections")?,
        () = signalled() => {}
    }
    tracing::info!("stopping");
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    service.stopping.cancel();
    connections.close();
    tokio::select! {
        _ = tokio::time::timeout(Duration::from_millis(service.engines.current().config.server.shutdown_ms), connections.wait()) => {}
        () = signalled() => {}
    }
    service.aborting.cancel();
    let _ = tokio::time::timeout(Duration::from_secs(2), connections.wait()).await;
    let _ = tokio::time::timeout(SYNC_PATIENCE, service.sessions.store.sync()).await;
    Ok(())
}

async fn feed_watchdog() {
    let Some(period) = sd_notify::watchdog_enabled() else { return };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(period / 3).await;
    }
}

async fn give_memory_back() {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        sys::memory::trim();
    }
}
