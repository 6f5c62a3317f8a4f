//! The server's hold on one jail. Dropping it destroys the jail.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::errno::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::freezer::Freezer;
use super::meter::Meter;
use super::scheduler::Reservation;
use super::spawners::{News, Spawner, Spawners};
use crate::host::Version;
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::init::FromInit;
use crate::ipc::spawner::{DiskInfo, FromSpawner, JailId, OVERCOMMITTED, Spec, SystemSpec, ToSpawner};
use crate::server::async_channel::AsyncChannel;

/// Building takes milliseconds. This is for a spawner or zygote that stands still.
const BUILD_PATIENCE: Duration = Duration::from_secs(20);
const MAX_INIT_MESSAGE_BYTES: u64 = 1 << 20;

pub struct Jail {
    id: JailId,
    spawner: Arc<Spawner>,
    pub spec: Spec,
    pub init: AsyncChannel,
    pub news: mpsc::UnboundedReceiver<News>,
    pub oom_event: Option<AsyncFd<OwnedFd>>,
    pub meter: Meter,
    /// Of a session, if the host has one.
    pub freezer: Option<Arc<Freezer>>,
    /// Of a system session.
    pub disk: Option<DiskInfo>,
    /// Not once it has been killed, and not if this is a further way into a jail that another holds.
    is_killed_on_drop: bool,
}

/// What further ways into a jail are made from.
pub struct JailHandle {
    id: JailId,
    spawner: Arc<Spawner>,
    spec: Spec,
    meter: Meter,
    pub freezer: Option<Arc<Freezer>>,
}

impl JailHandle {
    /// Starts a store worker that can read the jail's disk.
    pub fn start_store_worker(&self, channel: Channel) {
        self.spawner.order(ToSpawner::Store(Some(self.id)), Some(channel));
    }

    /// Spares the jail's end the wait for writing a disk that nobody will read.
    pub fn discard_disk(&self) {
        self.spawner.order(ToSpawner::Discard(self.id), None);
    }

    /// Also returns the end of its channel that init must be given.
    pub fn further(&self) -> std::io::Result<(Jail, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        let jail = Jail {
            id: self.id,
            spawner: self.spawner.clone(),
            spec: Spec { zygote: None, ..self.spec },
            init: AsyncChannel::new(ours.limited(MAX_INIT_MESSAGE_BYTES))?,
            news: mpsc::unbounded_channel().1,
            oom_event: None,
            meter: self.meter.clone(),
            freezer: self.freezer.clone(),
            disk: None,
            is_killed_on_drop: false,
        };
        Ok((jail, theirs))
    }
}

impl Jail {
    pub async fn build(spawners: &Spawners, spec: Spec) -> Result<Self, Failure> {
        let spawner = spawners.idlest();
        spawner.building.fetch_add(1, Ordering::Relaxed);
        let built = Self::build_on(spawner, spawners, spec, ToSpawner::Build).await;
        spawner.building.fetch_sub(1, Ordering::Relaxed);
        built
    }

    pub async fn build_system(spawners: &Spawners, spec: Spec, system: SystemSpec) -> Result<Self, Failure> {
        let spawner = spawners.system.as_ref().ok_or(Errno::EPERM).step("find the system spawner")?;
        Self::build_on(spawner, spawners, spec, |id, spec| ToSpawner::BuildSystem(id, spec, system)).await
    }

    async fn build_on(
        spawner: &Arc<Spawner>,
        spawners: &Spawners,
        spec: Spec,
        order: impl FnOnce(JailId, Spec) -> ToSpawner,
    ) -> Result<Self, Failure> {
        if let Some(profile) = spec.zygote {
            spawner.zygote(profile).await.ok_or(Errno::ESRCH).step("reach the zygote")?;
            spawner.count_worker(profile);
        }
        let (ours, theirs) = Channel::pair().step("make a channel")?;
        let init = AsyncChannel::new(ours.limited(MAX_INIT_MESSAGE_BYTES)).step("make a channel")?;
        let id = spawners.new_id() | if spec.overcommitted { OVERCOMMITTED } else { 0 };
        let meter = Meter::new(spawners.cgroups, id, &spec);
        let news = spawner.subscribe(id);
        let mut jail = Self {
            id,
            spawner: spawner.clone(),
            spec,
            init,
            news,
            oom_event: None,
            meter,
            freezer: None,
            disk: None,
            is_killed_on_drop: true,
        };
        spawner.order(order(id, spec), Some(theirs));
        let ready = tokio::time::timeout(BUILD_PATIENCE, jail.become_ready(spawners.cgroups.version)).await;
        ready.map_err(|_| Errno::ETIMEDOUT).step("build a jail")??;
        Ok(jail)
    }

    /// Both init and the spawner must say that their part is done.
    async fn become_ready(&mut self, cgroups: Version) -> Result<(), Failure> {
        let from_init = self.init.receive().await;
        match from_init {
            Ok((FromInit::Ready, _)) => {}
            Ok((FromInit::Failed(failure), _)) => return Err(failure),
            // Init never started, or died. Whatever became of the order, this brings news.
            _ => self.spawner.order(ToSpawner::Destroy(self.id), None),
        }
        match self.news.recv().await {
            Some((FromSpawner::Failed(_, failure), _)) => Err(failure),
            Some((built @ (FromSpawner::Built(_) | FromSpawner::BuiltSystem(..)), fds))
                if from_init.is_ok() =>
            {
                if let FromSpawner::BuiltSystem(_, disk) = built {
                    self.disk = Some(disk);
                }
                let mut fds = fds.into_iter();
                if cgroups == Version::V1 {
                    let event = fds.next().ok_or(Errno::EMFILE).step("watch for lack of memory")?;
                    self.oom_event = Some(
                        crate::sys::reactor::watch(event, Interest::READABLE)
                            .step("watch for lack of memory")?,
                    );
                }
                self.freezer =
                    fds.next().map(|control| Freezer::new(control, cgroups, self.meter.clone()).into());
                Ok(())
            }
            _ => Err(Errno::ESRCH).step("start the jail's init"),
        }
    }

    pub fn handle(&self) -> JailHandle {
        JailHandle {
            id: self.id,
            spawner: self.spawner.clone(),
            spec: self.spec,
            meter: self.meter.clone(),
            freezer: self.freezer.clone(),
        }
    }

    pub fn hold_until_gone(&self, reservation: Arc<Reservation>) {
        self.spawner.hold_until_gone(self.id, reservation);
    }

    pub fn kill(&mut self) {
        self.is_killed_on_drop = false;
        self.spawner.order(ToSpawner::Destroy(self.id), None);
    }

    /// Kills the jail, and waits until its processes and cgroups are gone.
    pub async fn destroy(mut self) {
        self.kill();
        let _ =
            tokio::time::timeout(BUILD_PATIENCE, async { while self.news.recv().await.is_some() {} }).await;
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        if self.is_killed_on_drop {
            self.kill();
        }
    }
}
