//! Starting [store workers](crate::ipc::store), and asking them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::records::Records;
use crate::config::storage::Storage;
use crate::ipc::channel::Channel;
use crate::ipc::spawner::ToSpawner;
use crate::ipc::store::{Request, Trouble};
use crate::protocol::{ErrorCode, ErrorReply};
use crate::server::async_channel::AsyncChannel;
use crate::server::engine::generations::Generations;
use crate::server::supply::jail::JailHandle;
use crate::server::util::cannot;

/// The least time from one round of a chore to the next, so that a burst of snapshots shares one.
const CHORE_PAUSE: Duration = Duration::from_millis(500);

pub struct Store {
    pub engines: &'static Generations,
    records: OnceLock<Records>,
    has_looked: AtomicBool,
    /// Some layers may be needed no more.
    pub has_garbage: Notify,
    /// Some layers are not on disk yet.
    pub has_unsynced: Notify,
}

/// Dropping it ends the worker once that has answered.
pub struct Worker {
    channel: AsyncChannel,
    /// Keeps its spawner through a reload.
    _in_use: Option<TaskTrackerToken>,
}

impl Worker {
    fn start(_in_use: Option<TaskTrackerToken>, order: impl FnOnce(Channel)) -> Result<Self, ErrorReply> {
        let (ours, theirs) = Channel::pair().map_err(cannot("make a channel"))?;
        order(theirs);
        Ok(Self { channel: AsyncChannel::new(ours).map_err(cannot("make a channel"))?, _in_use })
    }

    pub fn for_disk(jail: &JailHandle) -> Result<Self, ErrorReply> {
        Self::start(None, |channel| jail.start_store_worker(channel))
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, ErrorReply> {
        self.exchange(request).await.map(|(answer, _)| answer)
    }

    pub async fn exchange<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(T, Option<OwnedFd>), ErrorReply> {
        self.channel.send(request, &[]).await.map_err(cannot("reach the store"))?;
        self.next_answer().await
    }

    /// Its answer is for [`Self::next_answer`].
    pub async fn hand_over(&self, request: &Request, fd: OwnedFd) -> Result<(), ErrorReply> {
        self.channel.send(request, &[fd.as_fd()]).await.map_err(cannot("reach the store"))
    }

    pub async fn next_answer<T: DeserializeOwned>(&self) -> Result<(T, Option<OwnedFd>), ErrorReply> {
        match self.channel.receive().await.map_err(cannot("reach the store"))? {
            (Ok(answer), mut fds) => Ok((answer, fds.pop())),
            (Err(Trouble::TooLarge), _) => {
                Err(ErrorReply::new(ErrorCode::TooLarge, "it is too large for the store"))
            }
            (Err(Trouble::BadImage(cause)), _) => Err(ErrorReply::invalid(format_args!("{cause:.2000}"))),
            (Err(Trouble::NoImage(cause)), _) => {
                Err(ErrorReply::new(ErrorCode::NotFound, format_args!("{cause:.2000}")))
            }
            (Err(Trouble::Other(cause)), _) => {
                Err(ErrorReply::internal(format_args!("the store has failed: {cause:.2000}")))
            }
        }
    }
}

impl Store {
    pub fn new(engines: &'static Generations) -> Self {
        Self {
            engines,
            records: OnceLock::new(),
            has_looked: false.into(),
            has_garbage: Notify::new(),
            has_unsynced: Notify::new(),
        }
    }

    pub fn worker(&self) -> Result<Worker, ErrorReply> {
        let (engine, in_use) = self.engines.enter();
        let spawner = engine.pool.spawners.system.as_ref();
        let spawner = spawner
            .ok_or_else(|| ErrorReply::new(ErrorCode::NotPermitted, "this daemon has no system sessions"))?;
        Worker::start(Some(in_use), |channel| spawner.order(ToSpawner::Store(None), Some(channel)))
    }

    /// Absent until something has been stored.
    pub async fn records(&self) -> Result<Option<&Records>, ErrorReply> {
        self.open_records(false).await
    }

    pub async fn make_records(&self) -> Result<&Records, ErrorReply> {
        self.open_records(true)
            .await?
            .ok_or_else(|| ErrorReply::internal("cannot open a folder in storage.dir"))
    }

    async fn open_records(&self, create: bool) -> Result<Option<&Records>, ErrorReply> {
        let engine = self.engines.current();
        // Every run that names an environment comes here, and a worker costs a fork.
        let may_exist = || {
            create
                || !self.has_looked.swap(true, Ordering::Relaxed)
                || Storage::new(&engine.storage_dir()).daemons().exists()
        };
        if self.records.get().is_none()
            && engine.pool.spawners.system.is_some()
            && may_exist()
            && let ((), Some(folder)) =
                self.worker()?.exchange(&Request::Records { create }).await.map_err(|error| {
                    ErrorReply::internal(format_args!("cannot use storage.dir: {}", error.message))
                })?
        {
            self.records.get_or_init(|| folder.into());
        }
        Ok(self.records.get())
    }

    pub async fn do_chores(&self) {
        let repeat = async |due: &Notify, request| {
            loop {
                due.notified().await;
                tokio::time::sleep(CHORE_PAUSE).await;
                self.do_chore(&request).await;
            }
        };
        tokio::join!(repeat(&self.has_garbage, Request::Collect), repeat(&self.has_unsynced, Request::Sync));
    }

    /// Before the daemon ends.
    pub async fn sync(&self) {
        if self.records.get().is_some() {
            self.do_chore(&Request::Sync).await;
        }
    }

    async fn do_chore(&self, request: &Request) {
        if let Err(error) = async { self.worker()?.ask::<()>(request).await }.await {
            tracing::warn!(?request, "{}", error.message);
        }
    }
}
