//! One user's way to the daemon, and the queue in which that user's containers wait for room.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::error::DockerError;
use crate::client::{Client, Connected, Endpoint, Error, ReconnectingClient};
use crate::protocol::ErrorCode;

/// Room can also come free without the gateway's knowledge.
const POLL_PERIOD: Duration = Duration::from_millis(200);

/// What the operator has chosen for Docker's API.
#[derive(Clone)]
pub struct Settings {
    /// The daemon's.
    pub socket: PathBuf,
    /// For a container that asks for no limit.
    pub memory_mb: u64,
    /// A container that nobody uses, and that computes nothing, is stopped after this long.
    pub idle: Duration,
}

pub struct Daemon {
    pub settings: Settings,
    pub uid: u32,
    pub endpoint: Endpoint,
    shared: ReconnectingClient,
    queue: Mutex<()>,
    /// One of the user's containers has stopped.
    pub room_made: Notify,
}

impl Daemon {
    pub async fn connect(settings: Settings, uid: u32, endpoint: Endpoint) -> Result<Self, DockerError> {
        let shared = ReconnectingClient::connect(endpoint.clone()).await?;
        Ok(Self { settings, uid, endpoint, shared, queue: Mutex::default(), room_made: Notify::new() })
    }

    pub async fn connected(&self) -> Result<Connected, Error> {
        self.shared.connected().await
    }

    pub async fn client(&self) -> Result<Client, Error> {
        Ok(self.connected().await?.client)
    }

    /// A connection for a stream, which holds up no other request when it is not read.
    pub async fn own_client(&self) -> Result<Client, Error> {
        Ok(Client::connect_to(&self.endpoint).await?.with_file_user(Some("0")))
    }

    /// Tries `attempt` until the daemon has room for it. Those that wait get room in the order that they came.
    pub async fn with_room<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn(Client) -> F,
    ) -> Result<T, Error> {
        let mut place = None;
        let mut must_queue = self.queue.try_lock().is_err();
        let mut has_told = false;
        loop {
            if must_queue && place.is_none() {
                place = Some(self.queue.lock().await);
            }
            match attempt(self.client().await?).await {
                Err(error) if error.code() == Some(ErrorCode::Busy) => {
                    if !std::mem::replace(&mut has_told, true) {
                        eprintln!("nscell: a container of uid {} waits for room: {error}", self.uid);
                    }
                    if place.is_some() {
                        let _ = tokio::time::timeout(POLL_PERIOD, self.room_made.notified()).await;
                    }
                    must_queue = true;
                }
                outcome => return outcome,
            }
        }
    }
}
