//! Opening a sandbox's session: waiting for room, and doing it only once for each `Idempotency-Key`.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use serde::Serialize;
use tokio::sync::{Mutex, Notify, OwnedMutexGuard};
use tokio::time::{Instant, timeout, timeout_at};

use super::error::E2bError;
use super::sandbox::{Idempotency, Record};
use crate::client::{Client, Error, Session};
use crate::front::http::gateway::Gateway;
use crate::protocol::{ErrorCode, SessionInfo, SessionOptions};
use crate::sys::lock::lock;

/// The SDKs give up after a minute unless they are told otherwise, and so do most proxies. They must hear the cause first.
const USUAL_WAIT: Duration = Duration::from_secs(55);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// It takes the usual wait past the minute. So only an SDK with a longer timeout tries again, and the others show the cause.
const RETRY_AFTER_S: u64 = 5;
/// Room can also come free without the gateway's knowledge.
const POLL_PERIOD: Duration = Duration::from_millis(200);
const LOG_PERIOD: Duration = Duration::from_secs(60);
const MAX_KEY_BYTES: usize = 255;

/// One tenant's creates that are under way.
#[derive(Default)]
pub struct Creates {
    /// Those that wait for room queue on this. It holds when a wait was last logged.
    queue: Mutex<Option<Instant>>,
    /// One of the tenant's sandboxes has been killed.
    pub room_made: Notify,
    by_key: std::sync::Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl Idempotency {
    pub fn of(headers: &HeaderMap, request: &impl Serialize) -> Result<Option<Self>, E2bError> {
        let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
        let key = key.to_str().ok().filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()));
        let wrong = || {
            E2bError::invalid(format_args!("Idempotency-Key must be 1 to {MAX_KEY_BYTES} ASCII characters"))
        };
        let request_digest = crate::hash::hash(serde_json::json!(request).to_string());
        Ok(Some(Self { key: key.ok_or_else(wrong)?.into(), request_digest }))
    }

    /// The running sandbox that this key has made.
    pub async fn find(&self, client: &Client) -> Result<Option<(SessionInfo, Record)>, E2bError> {
        for session in client.list_sessions().await? {
            let Some(record) = Record::of(&session) else { continue };
            let Some(earlier) = record.idempotency.as_ref().filter(|earlier| earlier.key == self.key) else {
                continue;
            };
            if earlier.request_digest != self.request_digest {
                let message = "this Idempotency-Key has been used for a different request";
                return Err(E2bError::new(StatusCode::CONFLICT, message));
            }
            return Ok(Some((session, record)));
        }
        Ok(None)
    }
}

/// When a create that has found no room is refused. A caller can say so with RFC 7240's `Prefer: wait=SECONDS`.
pub fn deadline(headers: &HeaderMap) -> Instant {
    let preferences = headers.get_all("prefer").into_iter().filter_map(|value| value.to_str().ok());
    let seconds = preferences
        .flat_map(|list| list.split(','))
        .find_map(|preference| preference.trim().strip_prefix("wait=")?.parse().ok());
    Instant::now() + seconds.map_or(USUAL_WAIT, Duration::from_secs).min(LONGEST_WAIT)
}

impl Creates {
    /// Waits for the earlier creates with this key.
    pub async fn lock(&self, Idempotency { key, .. }: &Idempotency) -> OwnedMutexGuard<()> {
        let lock = {
            let mut by_key = lock(&self.by_key);
            by_key.retain(|_, lock| lock.strong_count() > 0);
            let lock = by_key.get(key).and_then(Weak::upgrade).unwrap_or_default();
            by_key.insert(key.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Creates that find no room get it in the order that they came.
    pub async fn open(
        &self,
        gateway: &Gateway,
        options: &SessionOptions,
        deadline: Instant,
    ) -> Result<Session, E2bError> {
        let nobody_waits = self.queue.try_lock().is_ok();
        if nobody_waits && let Ok(session) = attempt(gateway, options).await? {
            return Ok(session);
        }
        let in_queue = async {
            let mut logged = timeout_at(deadline, self.queue.lock()).await.ok();
            loop {
                let cause = match attempt(gateway, options).await? {
                    Ok(session) => return Ok(session),
                    Err(cause) => cause,
                };
                let Some(logged) = logged.as_mut().filter(|_| Instant::now() < deadline) else {
                    let fault = E2bError::new(
                        StatusCode::TOO_MANY_REQUESTS,
                        format_args!("no room came free: {cause}"),
                    );
                    return Err(E2bError { retry_after_s: Some(RETRY_AFTER_S), ..fault });
                };
                // A caller that gives up first never hears the cause.
                if logged.is_none_or(|time| time.elapsed() > LOG_PERIOD) {
                    eprintln!("nscell: warning: a sandbox of {} waits for room: {cause}", gateway.tenant);
                    **logged = Some(Instant::now());
                }
                let _ = timeout(POLL_PERIOD, self.room_made.notified()).await;
            }
        };
        let stopping = || Err(E2bError::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway is stopping"));
        gateway.common.giving_up.run_until_cancelled(in_queue).await.unwrap_or_else(stopping)
    }
}

/// The inner error says why there is no room now.
async fn attempt(gateway: &Gateway, options: &SessionOptions) -> Result<Result<Session, String>, E2bError> {
    let opening = async {
        let _place = gateway.sandbox_request()?;
        Session::open(&gateway.for_operations().await?, options).await
    };
    match opening.await {
        Err(Error::Reply(error)) if error.code == ErrorCode::Busy => Ok(Err(error.message)),
        other => Ok(Ok(other?)),
    }
}
