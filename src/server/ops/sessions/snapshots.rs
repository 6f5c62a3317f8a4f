//! The operations on a tenant's snapshots.

use std::borrow::Borrow;
use std::sync::Arc;

use serde_json::Value;

use super::open::{change_notes, check_notes};
use super::registry::Sessions;
use crate::archive::files::tidy;
use crate::config::environment::is_name;
use crate::config::image::ImageConfig;
use crate::config::reference::Reference;
use crate::config::storage::Storage;
use crate::ipc::store::{Request, SaveOptions};
use crate::protocol::{ErrorCode, ErrorReply, SessionOptions, SnapshotInfo};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Tenant;
use crate::server::engine::context::Engine;
use crate::server::ops::request::{SaveOp, SnapshotUpdateOp};
use crate::server::ops::store::{Origin, Snapshot, Snapshots, Worker};
use crate::server::ops::validate::{at_most, require};
use crate::server::util::{lock, now_ms, random_id};

const MAX_TAGS: usize = 256;
const MAX_LEFT_OUT: usize = 64;
const MAX_CONFIG_BYTES: usize = 1 << 20;

/// In the one spelling by which they are looked up.
fn read_tags(tags: &[String]) -> Result<Vec<String>, ErrorReply> {
    at_most(tags.len(), MAX_TAGS, "tags")?;
    let read = |tag: &String| Reference::parse(tag).map(|tag| tag.canonical());
    let tags: Result<std::collections::BTreeSet<_>, _> = tags.iter().map(read).collect();
    Ok(tags.map_err(ErrorReply::invalid)?.into_iter().collect())
}

pub fn read_config(config: Option<Value>) -> Result<Option<ImageConfig>, ErrorReply> {
    let Some(config) = config else { return Ok(None) };
    at_most(config.to_string().len(), MAX_CONFIG_BYTES, "bytes in config")?;
    serde_json::from_value(config).map_err(|error| ErrorReply::invalid(format_args!("config: {error}")))
}

pub fn no_such_snapshot(name: &str) -> ErrorReply {
    ErrorReply::new(ErrorCode::NotFound, format_args!("there is no snapshot \"{name:.64}\""))
}

impl Sessions {
    pub async fn find_snapshot(&self, name: &str, tenant: &Tenant) -> Result<Option<Snapshot>, ErrorReply> {
        self.store.records().await?.map_or(Ok(None), |records| Snapshots::find(records, tenant, name))
    }

    /// Oldest first.
    pub(super) async fn own_snapshots(&self, tenant: &Tenant) -> Result<Vec<Arc<Snapshot>>, ErrorReply> {
        self.store.records().await?.map_or(Ok(Vec::new()), |records| self.snapshots.all(records, tenant))
    }

    pub async fn snapshot(
        &self,
        engine: &Arc<Engine>,
        op: SaveOp,
        caller: &Caller,
    ) -> Result<SnapshotInfo, ErrorReply> {
        let entry = self.find_own(&op.session, caller)?;
        let config = read_config(op.config)?;
        at_most(op.leave_out.len(), MAX_LEFT_OUT, "paths in leave_out")?;
        let options = SaveOptions {
            is_compact: op.compact,
            leave_out: op.leave_out.iter().map(|path| tidy(path)).collect(),
        };
        let make = async {
            let (worker, files) = self.save(engine, &entry, options, caller).await?;
            let SessionOptions { user, cwd, env, .. } = lock(&entry.record).options.clone();
            Ok((worker, config.into_iter().fold(Origin { files, user, cwd, env }, Origin::with_config)))
        };
        let about =
            Snapshot { tags: op.tags, notes: op.notes, session: Some(op.session), ..Snapshot::default() };
        self.add_snapshot(engine, op.name, about, make, &caller.tenant).await
    }

    /// `about` has all that does not follow from `make`. That is awaited only if there is room for one more.
    pub(super) async fn add_snapshot<W: Borrow<Worker>>(
        &self,
        engine: &Engine,
        name: Option<String>,
        about: Snapshot,
        make: impl Future<Output = Result<(W, Origin), ErrorReply>>,
        tenant: &Tenant,
    ) -> Result<SnapshotInfo, ErrorReply> {
        let tags = read_tags(&about.tags)?;
        let name = name.map_or_else(|| random_id().map(|id| format!("snapshot-{id:.16}")), Ok)?;
        require(
            is_name(&name),
            "a snapshot's name has up to 64 letters, digits and signs of ._+-, and no sign first",
        )?;
        check_notes(&about.notes)?;
        let _claim = self.snapshots.claim(tenant, &name)?;
        let records = self.store.make_records().await?;
        let is_operators = Storage::new(&engine.storage_dir()).stamp(&name).is_some()
            || engine.catalog.environment(&name).is_ok();
        require(
            !is_operators || !tenant.rules.may_use(&name),
            format_args!("an environment is called {name}"),
        )?;
        require(
            Snapshots::find(records, tenant, &name)?.is_none(),
            format_args!("the snapshot {name} exists; remove it first"),
        )?;
        let most = tenant.rules.snapshots.unwrap_or(engine.config.system.snapshots);
        let check_count = || match self.snapshots.count(records, tenant)? < most {
            true => Ok(()),
            false => Err(ErrorReply::new(
                ErrorCode::TooLarge,
                format_args!(
                    "a tenant may have {most} snapshots; remove some. The operator can raise snapshots under [system] or [tenants]"
                ),
            )),
        };
        check_count()?;
        let (worker, origin) = make.await?;
        let worker = worker.borrow();
        let holder = Snapshot::holder(tenant, &name);
        let layers = origin.files.layers();
        let snapshot =
            Snapshot { tenant: tenant.name.to_string(), name, tags, created_ms: now_ms(), origin, ..about };
        worker.ask::<()>(&Request::Pin(holder.clone(), layers)).await?;
        if let Err(error) = check_count().and_then(|()| self.snapshots.write(records, tenant, &snapshot)) {
            self.store.has_garbage.notify_one();
            return worker.ask::<()>(&Request::Forget(holder)).await.and(Err(error));
        }
        Ok(snapshot.describe())
    }

    pub async fn update_snapshot(
        &self,
        op: SnapshotUpdateOp,
        caller: &Caller,
    ) -> Result<SnapshotInfo, ErrorReply> {
        let name = &op.snapshot;
        let tenant = &caller.tenant;
        let records = self.store.records().await?.ok_or_else(|| no_such_snapshot(name))?;
        let _claim = self.snapshots.claim_in_turn(tenant, name).await;
        let mut snapshot = Snapshots::find(records, tenant, name)?.ok_or_else(|| no_such_snapshot(name))?;
        change_notes(&mut snapshot.notes, op.notes)?;
        let untag = read_tags(&op.untag)?;
        snapshot.tags.retain(|tag| !untag.contains(tag));
        snapshot.tags = read_tags(&[snapshot.tags, op.tags].concat())?;
        self.snapshots.write(records, tenant, &snapshot).map(|()| snapshot.describe())
    }

    /// Sessions and snapshots that were made from it keep their files.
    pub async fn remove_snapshot(&self, name: &str, caller: &Caller) -> Result<(), ErrorReply> {
        let tenant = &caller.tenant;
        let _claim = self.snapshots.claim(tenant, name)?;
        let records = self.store.records().await?;
        let records = records.filter(|records| !matches!(Snapshots::find(records, tenant, name), Ok(None)));
        let records = records.ok_or_else(|| no_such_snapshot(name))?;
        self.store.worker()?.ask::<()>(&Request::Forget(Snapshot::holder(tenant, name))).await?;
        self.store.has_garbage.notify_one();
        self.snapshots.remove(records, tenant, name)
    }
}
