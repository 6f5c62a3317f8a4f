//! A connection that outlives a restart of the daemon, and retries what failed through no fault of the program.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::calls::Client;
use super::endpoint::Endpoint;
use super::error::Error;
use crate::protocol::{ErrorCode, ErrorReply, Info, RunRequest, RunResult, Status};

/// How long a daemon may be away.
const RESTART_TIME: Duration = Duration::from_secs(10);
/// How long a daemon may say that it is busy.
const BUSY_TIME: Duration = Duration::from_secs(120);
/// How often one request may meet a failure of the daemon.
const ATTEMPTS: u32 = 4;

/// A client that outlives a restart of its daemon. Clones share the connection.
///
/// It tries again what failed through no fault of the program, so a program may run more than once.
#[derive(Clone, Debug)]
pub struct ReconnectingClient {
    endpoint: Arc<Endpoint>,
    environment: Option<Arc<str>>,
    /// `None` once it is closed.
    current: Arc<Mutex<Option<Connected>>>,
}

/// A connection, and what the daemon said about itself when it was made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Connected {
    /// The connection.
    pub client: Client,
    /// The answer to [`Client::quick_info`].
    pub info: Arc<Info>,
}

impl Connected {
    async fn to(endpoint: &Endpoint, environment: Option<&str>) -> Result<Self, Error> {
        let client = Client::connect_to(endpoint).await?.with_environment(environment);
        match client.quick_info().await {
            Ok(info) => Ok(Self { info: Arc::new(info), client }),
            Err(error) => {
                client.close().await;
                Err(error)
            }
        }
    }
}

impl ReconnectingClient {
    /// Makes the first connection, and does not wait for a daemon that is not there.
    pub async fn connect(endpoint: Endpoint) -> Result<Self, Error> {
        Self::connect_in(endpoint, None).await
    }

    /// As [`Self::connect`], with [`Client::with_environment`]. Fails if the daemon has no such environment.
    pub async fn connect_in(endpoint: Endpoint, environment: Option<&str>) -> Result<Self, Error> {
        let first = Connected::to(&endpoint, environment).await?;
        Ok(Self {
            endpoint: Arc::new(endpoint),
            environment: environment.map(Into::into),
            current: Arc::new(Mutex::new(Some(first))),
        })
    }

    /// The connection. If it has ended, one attempt is made at a new one.
    pub async fn try_connected(&self) -> Result<Connected, Error> {
        let mut current = self.current.lock().await;
        let current = current.as_mut().ok_or_else(|| Error::Disconnected("the client was closed".into()))?;
        if current.client.is_closed() {
            // Waits until a private daemon is gone.
            current.client.close().await;
            *current = Connected::to(&self.endpoint, self.environment.as_deref()).await?;
        }
        Ok(current.clone())
    }

    /// The connection. If it has ended, waits up to 10 s for the daemon to come back.
    pub async fn connected(&self) -> Result<Connected, Error> {
        let deadline = Instant::now() + RESTART_TIME;
        loop {
            match self.try_connected().await {
                Err(_) if Instant::now() < deadline && self.current.lock().await.is_some() => {
                    sleep(Duration::from_millis(200)).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Calls `attempt` until it succeeds: for two minutes while the daemon is busy, and four times in all when the
    /// daemon or the connection fails. Any other error is final.
    pub async fn retry<T, F>(&self, mut attempt: impl FnMut(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut failures = 0;
        let mut busy_since = None;
        let mut pause = Duration::from_millis(50);
        loop {
            let error = match attempt(self.connected().await?.client).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match &error {
                Error::Reply(reply) if reply.code == ErrorCode::Busy => {
                    if busy_since.get_or_insert_with(Instant::now).elapsed() > BUSY_TIME {
                        return Err(error);
                    }
                }
                Error::Reply(reply) if reply.code != ErrorCode::Internal => return Err(error),
                _ => failures += 1,
            }
            if failures == ATTEMPTS {
                return Err(error);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// As [`Client::run`], under [`Self::retry`]. A run that a stopping daemon cancelled is tried again too.
    pub async fn run(&self, request: &RunRequest) -> Result<RunResult, Error> {
        self.retry(|client| async move {
            let result = client.run(request).await?;
            judged(result.status).map(|()| result)
        })
        .await
    }

    /// As [`Self::run`], with the result of [`Client::run_raw`].
    pub async fn run_raw(&self, request: &RunRequest) -> Result<Box<RawValue>, Error> {
        self.retry(|client| async move {
            let result = client.run_raw(request).await?;
            judged(Status::of_json(result.get())).map(|()| result)
        })
        .await
    }

    /// As [`Client::close`]. No clone connects again.
    pub async fn close(&self) {
        if let Some(last) = self.current.lock().await.take() {
            last.client.close().await;
        }
    }
}

/// Nobody here waits for a run that they cancelled, so `cancelled` means that the daemon is stopping.
fn judged(status: Status) -> Result<(), Error> {
    match status {
        Status::Cancelled => {
            Err(ErrorReply::new(ErrorCode::Busy, "the daemon stopped during the run").into())
        }
        _ => Ok(()),
    }
}
