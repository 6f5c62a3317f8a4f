//! Snapshots as images: finding them by tag, beside the operator's, and pulling, loading, copying and exporting them.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;
use tokio::net::unix::pipe;

use super::disk::room_bytes;
use super::forks::{Allowed, no_room};
use super::registry::Sessions;
use super::snapshots::{no_such_snapshot, read_config};
use super::system;
use super::transfer::{pass_in, pass_out, wide_pipe};
use crate::config::reference::{Reference, digest_hex};
use crate::config::storage::{Image, Storage};
use crate::ipc::store::{Added, Exported, Request};
use crate::protocol::{ErrorCode, ErrorReply, SnapshotInfo};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Tenant;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::EarlyEnd;
use crate::server::ops::request::{CopyOp, ExportOp, PullOp, SnapshotListOp, SnapshotUpdateOp};
use crate::server::ops::store::{Origin, Snapshot, Worker};
use crate::server::ops::validate::{at_most, require};
use crate::server::util::cannot;

/// As in a Dockerfile: the image that has no files.
const SCRATCH: &str = "scratch";
const MAX_EXPORTED: usize = 1000;

/// An image of the operator's that the tenant may use under that name.
fn shared_image(engine: &Engine, name: &str, tenant: &Tenant) -> Option<Snapshot> {
    let storage = Storage::new(&engine.storage_dir());
    let image = tenant.rules.may_use(name).then(|| storage.find_image(name).ok())???;
    let (own_name, (_, seconds, nanos)) = storage.image_name(name).zip(storage.stamp(name))?;
    let mut tags = image.tags.clone();
    tags.retain(|tag| storage.image_name(tag).as_ref() == Some(&own_name));
    Some(Snapshot {
        // A tenant may be allowed only the spelling that it has used.
        name: if tenant.rules.may_use(&own_name) { own_name } else { name.into() },
        tags,
        digest: image.plain.digest.clone(),
        created_ms: (seconds * 1000 + nanos / 1_000_000) as u64,
        origin: image.into(),
        ..Snapshot::default()
    })
}

async fn until_cancelled<T>(
    caller: &Caller,
    work: impl Future<Output = Result<T, ErrorReply>>,
) -> Result<T, ErrorReply> {
    caller.cancel.run_until_cancelled(work).await.unwrap_or_else(|| Err(EarlyEnd::cancelled().into_error()))
}

impl Sessions {
    /// The tenant's snapshot with that name or tag, or else the operator's image.
    pub async fn find_image(
        &self,
        engine: &Engine,
        name: &str,
        tenant: &Tenant,
    ) -> Result<Option<Snapshot>, ErrorReply> {
        if let Some(snapshot) = self.find_snapshot(digest_hex(name).unwrap_or(name), tenant).await? {
            return Ok(Some(snapshot));
        }
        if let Ok(tag) = Reference::parse(name).map(|tag| tag.canonical())
            && let Some(tagged) =
                self.own_snapshots(tenant).await?.iter().find(|each| each.tags.contains(&tag))
        {
            return Ok(Some(Snapshot::clone(tagged)));
        }
        let empty = || (name == SCRATCH).then(|| Snapshot { name: name.into(), ..Snapshot::default() });
        Ok(shared_image(engine, name, tenant).or_else(empty))
    }

    async fn need_image(&self, engine: &Engine, name: &str, tenant: &Tenant) -> Result<Snapshot, ErrorReply> {
        self.find_image(engine, name, tenant).await?.ok_or_else(|| no_such_snapshot(name))
    }

    pub async fn list_snapshots(
        &self,
        engine: &Engine,
        op: SnapshotListOp,
        tenant: &Tenant,
    ) -> Result<Vec<SnapshotInfo>, ErrorReply> {
        if let Some(name) = &op.snapshot {
            let found = if op.images {
                self.find_image(engine, name, tenant).await
            } else {
                self.find_snapshot(name, tenant).await
            };
            return Ok(found?.iter().map(Snapshot::describe).collect());
        }
        let mut all: Vec<_> = self.own_snapshots(tenant).await?.iter().map(|each| each.describe()).collect();
        let shared = if op.images { Storage::new(&engine.storage_dir()).image_names() } else { Vec::new() };
        for name in shared {
            // There may be thousands, and other requests go on meanwhile.
            tokio::task::consume_budget().await;
            all.extend(shared_image(engine, &name, tenant).map(|image| image.describe()));
        }
        all.sort_by_key(|each| each.created_ms);
        Ok(all)
    }

    pub async fn copy_snapshot(
        &self,
        engine: &Engine,
        op: CopyOp,
        caller: &Caller,
    ) -> Result<SnapshotInfo, ErrorReply> {
        system::check_permission(engine, caller)?;
        let config = read_config(op.config)?;
        let make = async {
            let worker = self.store.worker()?;
            // From here on, the source's layers stay even if it is removed.
            worker.ask::<()>(&Request::Open).await?;
            let source = self.need_image(engine, &op.snapshot, &caller.tenant).await?;
            Ok((worker, config.into_iter().fold(source.origin, Origin::with_config)))
        };
        let about = Snapshot { tags: op.tags, notes: op.notes, ..Snapshot::default() };
        self.add_snapshot(engine, op.name, about, make, &caller.tenant).await
    }

    pub async fn pull_snapshot(
        &self,
        engine: &Arc<Engine>,
        op: PullOp,
        caller: &Caller,
    ) -> Result<SnapshotInfo, ErrorReply> {
        system::check_permission(engine, caller)?;
        let reference = Reference::parse(&op.image).map_err(ErrorReply::invalid)?;
        if !caller.peer.owner().is_operator()
            && !engine.config.system.registries.contains(&reference.registry)
        {
            let message = format!(
                "the daemon does not pull from {}. The operator can add the image with `nscell env create --image`, or \
                 list that registry in system.registries",
                reference.registry
            );
            return Err(ErrorReply::new(ErrorCode::NotPermitted, message));
        }
        let tenant = &caller.tenant;
        // An image takes room before it is counted, so a tenant adds one at a time.
        let _alone =
            until_cancelled(caller, async { Ok(self.snapshots.claim_in_turn(tenant, " pull").await) })
                .await?;
        let worker = self.store.worker()?;
        let allowed = Allowed::new(engine, tenant);
        let login = op.password.map(|password| format!("{}:{password}", op.username.unwrap_or_default()));
        let login = login.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)));
        let pull = Request::Pull {
            reference: op.image,
            login,
            tenant: tenant.name.to_string(),
            most_bytes: allowed.bytes(),
        };
        let about = Snapshot { notes: op.notes, ..Snapshot::default() };
        let kept = self.keep_images(engine, &worker, worker.ask(&pull).await, (op.name, about), caller).await;
        kept?.pop().ok_or_else(|| ErrorReply::internal("the store has sent no image"))
    }

    pub async fn load_snapshots(
        &self,
        engine: &Arc<Engine>,
        caller: &Caller,
    ) -> Result<Vec<SnapshotInfo>, ErrorReply> {
        system::check_permission(engine, caller)?;
        let tenant = &caller.tenant;
        let _alone =
            until_cancelled(caller, async { Ok(self.snapshots.claim_in_turn(tenant, " pull").await) })
                .await?;
        let (worker, (theirs, ours)) = (self.store.worker()?, wide_pipe()?);
        let ours = pipe::Sender::from_owned_fd(ours).map_err(cannot("make a stream"))?;
        let load = Request::Load {
            tenant: tenant.name.to_string(),
            most_bytes: Allowed::new(engine, tenant).bytes(),
        };
        worker.hand_over(&load, theirs).await?;
        let loading =
            async { tokio::join!(pass_in(ours, caller), worker.next_answer()).1.map(|(images, _)| images) };
        let loaded = until_cancelled(caller, loading).await;
        self.keep_images(engine, &worker, loaded, Default::default(), caller).await
    }

    /// Without a name, each is named after its digest and gets the tags that it came with, also if it was there already.
    async fn keep_images(
        &self,
        engine: &Engine,
        worker: &Worker,
        images: Result<Vec<(Added, Image)>, ErrorReply>,
        (name, about): (Option<String>, Snapshot),
        caller: &Caller,
    ) -> Result<Vec<SnapshotInfo>, ErrorReply> {
        let tenant = &caller.tenant;
        let allowed = Allowed::new(engine, &caller.tenant);
        let keeping = async {
            let mut kept = Vec::new();
            for (added, image) in images.map_err(|error| allowed.explain(error))? {
                let digest = image.plain.digest.clone();
                let tags = if name.is_some() { Vec::new() } else { image.tags.clone() };
                let own_name = name.clone().or(digest.as_deref().and_then(digest_hex).map(Into::into));
                if let Some(snapshot) = own_name.clone().filter(|_| name.is_none())
                    && self.find_snapshot(&snapshot, tenant).await?.is_some()
                {
                    let update =
                        SnapshotUpdateOp { snapshot, tags, untag: Vec::new(), notes: about.notes.clone() };
                    kept.push(self.update_snapshot(update, caller).await?);
                    continue;
                }
                let mut origin = Origin::from(image);
                origin.files = origin.files.with(added);
                let make = async {
                    self.check_quota(worker, &origin.files, allowed, tenant).await.map(|()| (worker, origin))
                };
                kept.push(
                    self.add_snapshot(
                        engine,
                        own_name,
                        Snapshot { tags, digest, ..about.clone() },
                        make,
                        tenant,
                    )
                    .await?,
                );
            }
            Ok(kept)
        };
        keeping.await.inspect_err(|_| self.store.has_garbage.notify_one())
    }

    /// Sends an OCI archive as attached events.
    pub async fn export_snapshot(
        &self,
        engine: &Engine,
        op: ExportOp,
        caller: &Caller,
    ) -> Result<(), ErrorReply> {
        system::check_permission(engine, caller)?;
        at_most(op.more.len(), MAX_EXPORTED, "images in one archive")?;
        let mut images = Vec::new();
        for wanted in [op.snapshot].iter().chain(&op.more) {
            let Snapshot { name, mut tags, origin, .. } =
                self.need_image(engine, wanted, &caller.tenant).await?;
            let why = "only a snapshot that began with an image can be exported; this one needs the host's software";
            require(origin.files.host.is_none(), why)?;
            match Reference::parse(wanted).map(|tag| tag.canonical()) {
                Ok(tag) if tags.contains(&tag) => tags = vec![tag],
                _ if tags.is_empty() && name.len() < 64 => {
                    tags = vec![format!("snapshot:{}", name.replace('+', "_"))]
                }
                _ => {}
            }
            images.push(Exported { layers: origin.files.layers(), config: json!(origin.config()), tags });
        }
        let exporting = async {
            // The archive takes room in the store until it is sent.
            let _alone = self.snapshots.claim_in_turn(&caller.tenant, " export").await;
            let most_bytes = room_bytes(&engine.storage_dir(), engine.config.storage.keep_free_mb);
            let made = self.store.worker()?.exchange::<()>(&Request::Export { images, most_bytes }).await;
            let ((), archive) =
                made.map_err(|error| if error.code == ErrorCode::TooLarge { no_room() } else { error })?;
            let archive = archive.ok_or_else(|| ErrorReply::internal("cannot receive the archive"))?;
            pass_out(tokio::fs::File::from_std(archive.into()), caller)
                .await
                .map_err(cannot("read the archive"))
        };
        until_cancelled(caller, exporting).await
    }
}
