//! What all of the gateway's APIs share. Each tenant has one of these, with connections and bounds of its own.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::common::Common;
use super::keys::UNNAMED;
use crate::client::{Client, Endpoint, Error, ReconnectingClient};
use crate::protocol::{ErrorCode, ErrorReply, Info};

/// Fewer than the daemon reads ahead, so that a cancellation never waits behind runs.
const MOST_RUNS: usize = 768;
/// Each is a connection to the daemon.
const MOST_TUNNELS: usize = 256;
const ALL_BODIES_BYTES: usize = 512 << 20;
const INFO_TIME: Duration = Duration::from_secs(5);

pub struct Gateway {
    pub common: Arc<Common>,
    /// The name under which it has sessions.
    pub tenant: Arc<str>,
    /// For runs that need no session, or one of their own.
    pub client: ReconnectingClient,
    /// A connection's file operations wait for its cells, so sandboxes have a connection for each of the two.
    cells: OnceCell<ReconnectingClient>,
    operations: OnceCell<ReconnectingClient>,
    turns: Semaphore,
    sandbox_requests: Arc<Semaphore>,
    tunnels: Arc<Semaphore>,
    /// A permit for each byte of request bodies in memory.
    pub body_bytes: Arc<Semaphore>,
    /// Held to change what is noted on the tenant's sessions and snapshots.
    pub noting: tokio::sync::Mutex<()>,
}

pub type Shared = State<Arc<Gateway>>;

impl Gateway {
    pub async fn connect(common: Arc<Common>, tenant: Option<Arc<str>>) -> Result<Self, Error> {
        let endpoint = match &tenant {
            Some(name) => Endpoint::ActingFor(common.socket.clone(), name.to_string()),
            None => Endpoint::Socket(common.socket.clone()),
        };
        Ok(Self {
            client: ReconnectingClient::connect_in(endpoint, common.environment.as_deref()).await?,
            common,
            tenant: tenant.unwrap_or(UNNAMED.into()),
            cells: OnceCell::new(),
            operations: OnceCell::new(),
            turns: Semaphore::new(MOST_RUNS),
            sandbox_requests: Arc::new(Semaphore::new(MOST_RUNS)),
            tunnels: Arc::new(Semaphore::new(MOST_TUNNELS)),
            body_bytes: Arc::new(Semaphore::new(ALL_BODIES_BYTES)),
            noting: Default::default(),
        })
    }

    /// Absent unless the daemon answers now.
    pub async fn info(&self) -> Option<Info> {
        let ask = async { self.client.try_connected().await?.client.quick_info().await };
        tokio::time::timeout(INFO_TIME, ask).await.ok()?.ok()
    }

    /// Does `work` in its turn, first come, first served.
    pub async fn in_turn<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let queued = async {
            let _turn: SemaphorePermit = self.turns.acquire().await.expect("it is never closed");
            work.await
        };
        let stopping = || Err(ErrorReply::new(ErrorCode::Busy, "the gateway is stopping").into());
        self.common.giving_up.run_until_cancelled(queued).await.unwrap_or_else(stopping)
    }

    /// The daemon, as this tenant's sessions know it.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::ActingFor(self.common.socket.clone(), self.tenant.to_string())
    }

    pub async fn for_cells(&self) -> Result<Client, Error> {
        self.connected(&self.cells).await
    }

    pub async fn for_operations(&self) -> Result<Client, Error> {
        self.connected(&self.operations).await
    }

    async fn connected(&self, client: &OnceCell<ReconnectingClient>) -> Result<Client, Error> {
        let connect = || ReconnectingClient::connect_in(self.endpoint(), self.common.environment.as_deref());
        Ok(client.get_or_try_init(connect).await?.connected().await?.client)
    }

    /// These may last as long as a sandbox does, so one more is refused, and does not wait.
    pub fn sandbox_request(&self) -> Result<OwnedSemaphorePermit, ErrorReply> {
        take(&self.sandbox_requests, format_args!("{MOST_RUNS} requests to its sandboxes"))
    }

    pub fn tunnel(&self) -> Result<OwnedSemaphorePermit, ErrorReply> {
        take(&self.tunnels, format_args!("{MOST_TUNNELS} connections to ports and to /v1/wire"))
    }
}

fn take(places: &Arc<Semaphore>, what: std::fmt::Arguments) -> Result<OwnedSemaphorePermit, ErrorReply> {
    let full = |_| ErrorReply::new(ErrorCode::Busy, format_args!("a tenant may have {what} open at once"));
    places.clone().try_acquire_owned().map_err(full)
}
