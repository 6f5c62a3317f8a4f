//! Reloading: a new engine takes the new requests, and each older one ends when its last jail has.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::cache::Cache;
use super::context::{Engine, Prepared, spec_for};
use super::image_engines::{ImageEngines, identify};
use crate::config::roots::SHARED_ROOT;
use crate::config::{Config, Source};
use crate::ipc::channel::Channel;
use crate::ipc::handover::JailsFolders;
use crate::ipc::keeper::{Generation, Wish};
use crate::ipc::spawner::Spec;
use crate::languages::{Catalog, Held};
use crate::protocol::{Isolation, Reloaded};
use crate::server::clients::peer::next_serial;
use crate::server::supply::pool::Pool;
use crate::server::supply::scheduler::Scheduler;
use crate::server::supply::spawners::Spawners;
use crate::server::util::lock;

/// How often a replaced engine looks whether its jails are gone.
const DRAIN_PERIOD: Duration = Duration::from_millis(200);

/// What outlasts every reload.
pub struct Common {
    pub keeper: &'static Channel,
    pub cgroups: JailsFolders,
    pub scheduler: Scheduler,
    pub isolation: Isolation,
    pub private: bool,
    /// A spawner has died.
    pub broken: CancellationToken,
}

pub struct Generations {
    common: &'static Common,
    current: Mutex<Arc<Engine>>,
    images: Mutex<ImageEngines>,
    /// The keeper answers one wish at a time.
    reloading: tokio::sync::Mutex<()>,
}

/// What the keeper has read.
pub fn describe(generation: &Generation) -> Result<(Config, Catalog)> {
    let (source, catalog): (Source, Catalog) = serde_json::from_str(&generation.description)?;
    Ok((source.parse()?, catalog))
}

impl Generations {
    pub async fn start(
        common: &'static Common,
        config: Config,
        catalog: Catalog,
        first: Generation,
    ) -> Result<Self> {
        let current = start_engine(common, config, catalog, first, true).await?.into();
        Ok(Self { common, current, images: Default::default(), reloading: Default::default() })
    }

    pub fn current(&self) -> Arc<Engine> {
        lock(&self.current).clone()
    }

    /// The engine for a new request, which keeps its spawners for as long as the token lives.
    pub fn enter(&self) -> (Arc<Engine>, TaskTrackerToken) {
        let current = lock(&self.current);
        (current.clone(), current.requests.token())
    }

    /// As [`Self::enter`], for a plain run in `environment`. An image of the store has an engine of its own.
    pub async fn enter_for(&'static self, environment: &str) -> Result<(Arc<Engine>, TaskTrackerToken)> {
        let Some(stamp) = identify(&self.current(), environment) else { return Ok(self.enter()) };
        if let Some(entered) = lock(&self.images).enter(environment, stamp) {
            return Ok(entered);
        }
        // In a task of its own, since a request that is dropped must not leave the keeper's answer to the next one.
        let name = environment.to_owned();
        tokio::spawn(async move { self.start_image(name).await }).await?
    }

    async fn start_image(&'static self, name: String) -> Result<(Arc<Engine>, TaskTrackerToken)> {
        let _alone = self.reloading.lock().await;
        let current = self.current();
        let Some(stamp) = identify(&current, &name) else { return Ok(self.enter()) };
        if let Some(entered) = lock(&self.images).enter(&name, stamp) {
            return Ok(entered);
        }
        let generation = self
            .ask(Wish::Image { configuration: current.catalog.configuration, name: name.clone() })
            .await?;
        let (mut config, catalog) = describe(&generation)?;
        config.keep_fixed(&current.config);
        let engine = start_engine(self.common, config, catalog, generation, false).await?;
        let requests = engine.requests.clone();
        let token = engine.requests.token();
        lock(&self.images).add(&name, stamp, engine.clone());
        tokio::spawn(async move {
            while !requests.is_closed() {
                tokio::time::sleep(DRAIN_PERIOD).await;
                lock(&self.images).retire_if_unwanted(&self.current(), &name);
            }
        });
        Ok((engine, token))
    }

    async fn ask(&self, wish: Wish) -> Result<Generation> {
        let keeper = self.common.keeper;
        tokio::task::spawn_blocking(move || Generation::ask(keeper, &wish)).await?
    }

    /// Nothing changes unless the new engine has built a jail.
    pub async fn reload(&self) -> Result<Reloaded> {
        let _alone = self.reloading.lock().await;
        let outcome = self.replace().await;
        match &outcome {
            Ok(reloaded) => {
                for key in &reloaded.needs_restart {
                    tracing::warn!(key, "this key keeps its value until a restart");
                }
                tracing::info!("reloaded");
            }
            Err(error) => tracing::error!("cannot reload, so nothing has changed: {error:#}"),
        }
        outcome
    }

    async fn replace(&self) -> Result<Reloaded> {
        let generation = self.ask(Wish::Reload).await?;
        let (mut config, catalog) = describe(&generation)?;
        let needs_restart = config.keep_fixed(&self.current().config);
        let engine = start_engine(self.common, config, catalog, generation, true).await?;
        let old = std::mem::replace(&mut *lock(&self.current), engine);
        old.requests.close();
        *lock(&self.images) = ImageEngines::default();
        Ok(Reloaded { needs_restart })
    }
}

async fn start_engine(
    common: &'static Common,
    config: Config,
    catalog: Catalog,
    generation: Generation,
    is_hosts: bool,
) -> Result<Arc<Engine>> {
    let Generation { prepared, spawners, system, held, .. } = generation;
    let spawners =
        Spawners::new(spawners, system, &common.cgroups, &catalog.zygotes, config.pool.zygote_runs.get())?;
    for (place, fd) in catalog.held().zip(held) {
        place.replace(Some(fd));
    }
    for (name, cause) in &catalog.broken_environments {
        tracing::warn!(name, cause, "an environment is left out");
    }
    let engine = Arc::new(Engine {
        serial: next_serial(),
        isolation: Isolation { limits: config.defaults().to_limits(), ..common.isolation.clone() },
        private: common.private,
        scheduler: &common.scheduler,
        pool: Pool::new(config.pool.jails.unwrap_or(2 * common.scheduler.slots()), spawners),
        builds: Cache::new(config.compile.cache_mb),
        prepared: Prepared { folder: Held::new(prepared), uses: Default::default() },
        requests: TaskTracker::new(),
        config,
        catalog,
    });
    tokio::spawn(tend(engine.clone(), common));
    start_pool(&engine, is_hosts)
        .await
        .inspect_err(|_| _ = engine.requests.close())
        .context("cannot build a jail")?;
    Ok(engine)
}

/// Keeps the engine's spawners and pool going until it is no longer needed.
async fn tend(engine: Arc<Engine>, common: &Common) {
    tokio::select! {
        () = engine.pool.spawners.listen() => common.broken.cancel(),
        () = engine.pool.sweep() => {}
        () = drain(&engine) => {}
    }
}

/// A daemon that serves many clients keeps jails with the default limits ready, cold and with a warm Python.
async fn start_pool(engine: &Engine, is_hosts: bool) -> Result<()> {
    let cold = spec_for(SHARED_ROOT, &engine.config.defaults());
    let python = engine.catalog.find("python");
    let warm = python
        .and_then(|python| Some(Spec { root: python.root, zygote: Some(*python.zygotes.first()?), ..cold }));
    let standing: Vec<Spec> =
        [cold].into_iter().chain(warm).filter(|_| is_hosts && !engine.private).collect();
    Ok(engine.pool.start(cold, &standing).await?)
}

/// Returns when the engine has been replaced and nothing needs it. A session has a jail for its whole life.
async fn drain(engine: &Engine) {
    engine.requests.wait().await;
    engine.pool.retire();
    while engine.pool.spawners.have_jails() {
        tokio::time::sleep(DRAIN_PERIOD).await;
    }
}
