//! All that one user has at Docker's socket.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use tokio::sync::RwLock;

use super::container::Container;
use super::daemon::Daemon;
use super::error::DockerError;
use super::exec::Exec;
use super::record::{Network, Phase, Record};
use crate::client::Endpoint;
use crate::protocol::SessionInfo;
use crate::sys::lock::lock;

const REMEMBERED_EXECS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

pub struct Account {
    pub daemon: Arc<Daemon>,
    /// Oldest first.
    containers: Mutex<Vec<Arc<Container>>>,
    pub execs: Mutex<LruCache<String, Arc<Exec>>>,
    /// By name.
    pub networks: Mutex<BTreeMap<String, Network>>,
    /// Builds share it. The build cache is only cleaned with it.
    pub building: RwLock<()>,
}

impl Account {
    /// With the containers that earlier gateways have made.
    pub async fn load(daemon: Daemon) -> Result<Self, DockerError> {
        let (containers, networks, building) = Default::default();
        let mut execs = LruCache::unbounded();
        execs.resize(REMEMBERED_EXECS);
        let account = Self { daemon: daemon.into(), containers, execs: execs.into(), networks, building };
        for session in account.sessions().await? {
            let Some((record, state)) = Record::of(&session) else { continue };
            lock(&account.networks)
                .extend(record.networks.iter().map(|(network, _)| (network.name.clone(), network.clone())));
            let container = Container::new(account.daemon.clone(), session.session.clone(), record, state);
            lock(&account.containers).push(container.clone());
            container.take_over(session).await;
        }
        Ok(account)
    }

    /// The daemon's owner is shown everybody's, so these are picked out.
    async fn sessions(&self) -> Result<Vec<SessionInfo>, DockerError> {
        let name = if let Endpoint::ActingFor(_, name) = &self.daemon.endpoint { Some(name) } else { None };
        let mut sessions = self.daemon.client().await?.list_sessions().await?;
        sessions.retain(|session| {
            session.uid == nix::unistd::geteuid().as_raw() && session.acts_for.as_ref() == name
        });
        Ok(sessions)
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        let mut all = lock(&self.containers);
        all.retain(|container| container.phase() != Phase::Removed);
        all.clone()
    }

    /// As [`Self::containers`], without those whose sessions have been closed in some other way.
    pub async fn checked_containers(&self) -> Result<Vec<Arc<Container>>, DockerError> {
        let before = self.containers();
        let open: std::collections::HashSet<_> =
            self.sessions().await?.into_iter().map(|each| each.session).collect();
        before
            .iter()
            .filter(|each| !open.contains(&each.session) && !each.now().is_up())
            .for_each(|each| each.forget());
        Ok(self.containers())
    }

    /// By its id, its name, or the start of its id.
    pub fn container(&self, wanted: &str) -> Result<Arc<Container>, DockerError> {
        let all = self.containers();
        let name = wanted.trim_start_matches('/');
        let exact = all.iter().find(|each| each.record.id == name || each.state.borrow().name == name);
        let mut similar = all.iter().filter(|each| !name.is_empty() && each.record.id.starts_with(name));
        let found = match (exact, similar.next(), similar.next()) {
            (Some(found), ..) | (_, Some(found), None) => found.clone(),
            (_, Some(_), _) => {
                return Err(DockerError::invalid(format_args!(
                    "multiple IDs found with provided prefix: {name}"
                )));
            }
            _ => return Err(DockerError::missing("container", wanted)),
        };
        found.visit();
        Ok(found)
    }

    /// Does `take` unless a container has that name, and before another can get it.
    pub fn claim_name(
        &self,
        name: &str,
        take: impl FnOnce(&mut Vec<Arc<Container>>),
    ) -> Result<(), DockerError> {
        let is_plain = name.len() <= 255
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if !is_plain {
            return Err(DockerError::invalid(format_args!(
                "Invalid container name ({name:.300}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            )));
        }
        let mut all = lock(&self.containers);
        if let Some(other) =
            all.iter().find(|each| each.phase() != Phase::Removed && each.state.borrow().name == name)
        {
            return Err(DockerError::conflict(format_args!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{}\". Remove or rename that one first.",
                other.record.id
            )));
        }
        take(&mut all);
        Ok(())
    }
}
