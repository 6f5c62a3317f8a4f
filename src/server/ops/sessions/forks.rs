//! Saving a system session's files at one moment, within its tenant's quota, and opening sessions from those.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;

use super::disk::room_bytes;
use super::entry::Entry;
use super::listing::describe;
use super::open::check_span;
use super::registry::Sessions;
use crate::ipc::store::{Added, Request, Save, SaveOptions};
use crate::protocol::{ErrorCode, ErrorReply, SessionInfo, SessionOptions};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Tenant;
use crate::server::engine::context::Engine;
use crate::server::ops::request::ForkOp;
use crate::server::ops::store::{Files, Worker};
use crate::server::ops::validate::require;
use crate::server::util::lock;

const MAX_FORKS: usize = 256;

/// The most that one save or pull may add.
#[derive(Clone, Copy)]
pub struct Allowed {
    quota_mb: u64,
    room_bytes: u64,
}

impl Allowed {
    pub fn new(engine: &Engine, tenant: &Tenant) -> Self {
        let quota_mb = tenant.rules.snapshots_mb.unwrap_or(engine.config.system.snapshots_mb);
        Self { quota_mb, room_bytes: room_bytes(&engine.storage_dir(), engine.config.storage.keep_free_mb) }
    }

    fn quota_bytes(self) -> u64 {
        self.quota_mb.saturating_mul(1 << 20)
    }

    pub fn bytes(self) -> u64 {
        self.quota_bytes().min(self.room_bytes)
    }

    fn over_quota(self) -> ErrorReply {
        let message = format!(
            "a tenant's snapshots and forks may take {} MiB together, and this does not fit. The operator can raise snapshots_mb under [system] or [tenants]",
            self.quota_mb
        );
        ErrorReply::new(ErrorCode::TooLarge, message)
    }

    /// Says which bound a worker has reached.
    pub fn explain(self, error: ErrorReply) -> ErrorReply {
        match error.code {
            ErrorCode::TooLarge if self.room_bytes < self.quota_bytes() => no_room(),
            ErrorCode::TooLarge => self.over_quota(),
            _ => error,
        }
    }
}

pub fn no_room() -> ErrorReply {
    ErrorReply::internal("the host's storage.dir would have less room than storage.keep_free_mb")
}

impl Sessions {
    /// The new layers are safe from deletion for as long as the worker lives.
    pub(super) async fn save(
        &self,
        engine: &Arc<Engine>,
        entry: &Arc<Entry>,
        options: SaveOptions,
        caller: &Caller,
    ) -> Result<(Worker, Files), ErrorReply> {
        let files = lock(&entry.record).files.clone();
        let files =
            files.ok_or_else(|| ErrorReply::invalid("only a system session has snapshots and forks"))?;
        let mut turn = entry.turn.lock().await;
        // Its disk is mounted only while it has a jail.
        let is_put_away = entry.is_paused() && entry.session().is_none();
        self.wake(engine, entry, &mut turn, caller).await?;
        let saved = self.copy_files(engine, entry, (files, options), turn.is_some(), caller).await;
        if is_put_away {
            self.take_jail(entry, &mut turn).await;
        }
        saved
    }

    async fn copy_files(
        &self,
        engine: &Engine,
        entry: &Entry,
        (files, options): (Files, SaveOptions),
        is_stopped: bool,
        caller: &Caller,
    ) -> Result<(Worker, Files), ErrorReply> {
        let session = self.visit(entry.id.as_str(), caller)?;
        let allowed = Allowed::new(engine, &caller.tenant);
        let system =
            session.system.as_ref().ok_or_else(|| ErrorReply::internal("the session has no disk"))?;
        let last = lock(&system.last_saved).clone();
        let save = Save {
            stacks: files.stacks.clone(),
            is_image: files.host.is_none(),
            last,
            options,
            most_bytes: allowed.bytes(),
        };
        let worker = Worker::for_disk(&session.jail.handle)?;
        // Another command may hold the store for a while, and the session is not to stand still for that.
        worker.ask::<()>(&Request::Open).await?;
        let stopped = if is_stopped { None } else { Some(session.stop().await?) };
        let copied = worker.ask::<()>(&Request::Save(save)).await;
        drop(stopped);
        session.check_disk()?;
        copied.map_err(|error| allowed.explain(error))?;
        let added = worker.next_answer::<Added>().await;
        self.store.has_unsynced.notify_one();
        let (added, _) = added
            .inspect_err(|_| self.store.has_garbage.notify_one())
            .map_err(|error| allowed.explain(error))?;
        *lock(&system.last_saved) = added.stacks.first().and_then(|stack| stack.last().cloned());
        let files = files.with(added);
        self.check_quota(&worker, &files, allowed, &caller.tenant).await.map(|()| (worker, files))
    }

    /// Layers that share files are measured only if their sizes together are too much.
    pub(super) async fn check_quota(
        &self,
        worker: &Worker,
        new: &Files,
        allowed: Allowed,
        tenant: &Tenant,
    ) -> Result<(), ErrorReply> {
        let snapshots = self.snapshots.all(self.store.make_records().await?, tenant)?;
        let mut sessions = BTreeMap::new();
        for entry in self.entries().iter().filter(|entry| entry.tenant.name == tenant.name) {
            sessions.extend(lock(&entry.record).files.iter().flat_map(|files| files.sizes.clone()));
        }
        let saved = snapshots.iter().flat_map(|snapshot| &snapshot.origin.files.sizes);
        let sizes: std::collections::HashMap<_, _> = saved.chain(&sessions).chain(&new.sizes).collect();
        if sizes.values().copied().sum::<u64>() > allowed.quota_bytes() {
            let layers = sizes.into_keys().cloned().collect();
            if worker.ask::<u64>(&Request::Measure(layers)).await? > allowed.quota_bytes() {
                self.store.has_garbage.notify_one();
                return Err(allowed.over_quota());
            }
        }
        Ok(())
    }

    /// All of them open, or none does.
    pub async fn fork(
        &'static self,
        engine: &Arc<Engine>,
        op: ForkOp,
        caller: &Caller,
    ) -> Result<Vec<SessionInfo>, ErrorReply> {
        let entry = self.find_own(&op.session, caller)?;
        let count = op.count.unwrap_or(1);
        require((1..=MAX_FORKS).contains(&count), format_args!("count must be from 1 to {MAX_FORKS}"))?;
        op.lifetime_ms.map_or(Ok(()), |ms| check_span(engine, "lifetime_ms", ms))?;
        let (_worker, files) = self.save(engine, &entry, SaveOptions::default(), caller).await?;
        let options = lock(&entry.record).options.clone();
        let options = SessionOptions { lifetime_ms: op.lifetime_ms.or(options.lifetime_ms), ..options };
        let open = |_| self.open(engine, options.clone(), Some(files.clone().into()), caller);
        let opened = join_all((0..count).map(open)).await;
        if let Some(Err(error)) = opened.iter().find(|fork| fork.is_err()) {
            join_all(opened.iter().flatten().map(|fork| self.close(fork.id.as_str(), caller))).await;
            self.store.has_garbage.notify_one();
            return Err(error.clone());
        }
        Ok(opened.iter().flatten().map(|fork| describe(fork)).collect())
    }
}
