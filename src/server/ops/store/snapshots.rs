//! The records of snapshots. Each tenant has names of its own, and learns nothing of another's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::files::Origin;
use super::records::Records;
use crate::config::environment::is_name;
use crate::ipc::spawner::HolderId;
use crate::protocol::{ErrorCode, ErrorReply, SnapshotInfo};
use crate::server::clients::tenant::Tenant;
use crate::server::util::{cannot, digest, lock};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Empty for an image of the operator's, which has no record here.
    pub tenant: String,
    pub name: String,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub digest: Option<String>,
    pub session: Option<String>,
    pub created_ms: u64,
    pub notes: BTreeMap<String, String>,
    pub origin: Origin,
}

impl Snapshot {
    pub fn describe(&self) -> SnapshotInfo {
        SnapshotInfo {
            snapshot: self.name.clone(),
            tags: self.tags.clone(),
            config: serde_json::json!(self.origin.config()),
            digest: self.digest.clone(),
            shared: self.tenant.is_empty(),
            session: self.session.clone(),
            created_ms: self.created_ms,
            bytes: self.origin.files.sizes.values().sum(),
            notes: self.notes.clone(),
        }
    }

    /// It follows from the name, so a snapshot whose record is damaged can be removed.
    pub fn holder(tenant: &Tenant, name: &str) -> HolderId {
        digest(&record_name(tenant, name), 32).try_into().expect("it has 32 digits")
    }
}

fn record_name(tenant: &Tenant, name: &str) -> String {
    format!("snapshot-{}-{name}", digest(&tenant.name, 32))
}

#[derive(Default)]
pub struct Snapshots {
    /// What has been read, with the number that its file had. Other daemons may share the store.
    known: Mutex<HashMap<String, (u64, Arc<Snapshot>)>>,
    claimed: Mutex<HashSet<String>>,
    /// Held to change records, since moving a tag changes two.
    writing: Mutex<()>,
}

/// The sole right to make, export or remove one.
pub struct Claim<'a>(&'a Snapshots, String);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.claimed).remove(&self.1);
    }
}

impl Snapshots {
    pub fn claim(&self, tenant: &Tenant, name: &str) -> Result<Claim<'_>, ErrorReply> {
        let key = record_name(tenant, name);
        let is_free = lock(&self.claimed).insert(key.clone());
        let busy = || {
            ErrorReply::new(ErrorCode::Busy, "another request is at work on that snapshot; try again later")
        };
        is_free.then(|| Claim(self, key)).ok_or_else(busy)
    }

    /// Waits for it.
    pub async fn claim_in_turn(&self, tenant: &Tenant, name: &str) -> Claim<'_> {
        loop {
            match self.claim(tenant, name) {
                Ok(claim) => return claim,
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    pub fn find(records: &Records, tenant: &Tenant, name: &str) -> Result<Option<Snapshot>, ErrorReply> {
        let damaged = |error| {
            ErrorReply::internal(format_args!("the record of the snapshot {name} is damaged: {error}"))
        };
        if is_name(name) { records.read(&record_name(tenant, name)).map_err(damaged) } else { Ok(None) }
    }

    pub fn count(&self, records: &Records, tenant: &Tenant) -> Result<usize, ErrorReply> {
        Ok(records.names(&record_name(tenant, "")).map_err(cannot("list the snapshots"))?.len())
    }

    /// Oldest first. Damaged ones are left out.
    pub fn all(&self, records: &Records, tenant: &Tenant) -> Result<Vec<Arc<Snapshot>>, ErrorReply> {
        let names = records.names(&record_name(tenant, "")).map_err(cannot("list the snapshots"))?;
        let mut known = lock(&self.known);
        let mut all = Vec::new();
        for (name, number) in names {
            let found =
                known.remove(&name).filter(|(known, _)| *known == number).map(|(_, snapshot)| snapshot);
            let tell = |error: &_| tracing::warn!(record = name, tenant = %tenant.name, "a snapshot's record is damaged: {error}");
            if let Some(snapshot) =
                found.or_else(|| records.read::<Snapshot>(&name).inspect_err(tell).ok()?.map(Arc::new))
            {
                all.push(snapshot.clone());
                known.insert(name, (number, snapshot));
            }
        }
        all.sort_by(|a, b| (a.created_ms, &a.name).cmp(&(b.created_ms, &b.name)));
        Ok(all)
    }

    /// The tenant's other snapshots lose its tags.
    pub fn write(&self, records: &Records, tenant: &Tenant, snapshot: &Snapshot) -> Result<(), ErrorReply> {
        let _alone = lock(&self.writing);
        self.write_one(records, tenant, snapshot)?;
        let others = if snapshot.tags.is_empty() { Vec::new() } else { self.all(records, tenant)? };
        for other in others.iter().filter(|other| other.name != snapshot.name) {
            let tags: Vec<_> =
                other.tags.iter().filter(|tag| !snapshot.tags.contains(tag)).cloned().collect();
            if tags.len() < other.tags.len() {
                self.write_one(records, tenant, &Snapshot { tags, ..Snapshot::clone(other) })?;
            }
        }
        Ok(())
    }

    fn write_one(&self, records: &Records, tenant: &Tenant, snapshot: &Snapshot) -> Result<(), ErrorReply> {
        let name = record_name(tenant, &snapshot.name);
        lock(&self.known).remove(&name);
        records.write(&name, snapshot).map_err(cannot("write the snapshot's record"))
    }

    pub fn remove(&self, records: &Records, tenant: &Tenant, name: &str) -> Result<(), ErrorReply> {
        let name = record_name(tenant, name);
        let _alone = lock(&self.writing);
        lock(&self.known).remove(&name);
        records.remove(&name).map_err(cannot("remove the snapshot's record"))
    }
}
