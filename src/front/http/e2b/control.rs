//! Describing, extending, pausing, forking and ending sandboxes.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::creation::Creates;
use super::error::E2bError;
use super::network::Network;
use super::programs::see_to_start;
use super::sandbox::{RECORD, Record, date, needs_image, query, read_json, secret};
use crate::client::{Client, Error, Session};
use crate::front::http::gateway::{Gateway, Shared};
use crate::front::http::port_names::domain;
use crate::protocol::{ErrorCode, PutAway, SessionInfo};

/// It tells the SDKs which calls they may make.
const ENVD_VERSION: &str = "0.6.4";
pub const USUAL_TIMEOUT_S: u64 = 300;
pub const MAX_BODY_BYTES: usize = 4 << 20;

/// The fields of the requests about one sandbox.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    timeout: Option<u64>,
    /// Whether its processes are kept.
    memory: Option<bool>,
    count: Option<usize>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    cpu_count: Option<f64>,
}

#[derive(Deserialize)]
struct Period {
    start: Option<u64>,
    end: Option<u64>,
}

/// A session lasts at least a moment.
pub fn millis(seconds: u64) -> u64 {
    seconds.saturating_mul(1000).max(1)
}

/// A sandbox loses its processes only if its owner says that it may.
pub fn put_away(record: &Record, keeps_memory: Option<bool>) -> PutAway {
    match record.metadata.get("put_away").map(String::as_str) {
        _ if keeps_memory == Some(false) => PutAway::Now,
        Some("when_needed") => PutAway::WhenNeeded,
        _ => PutAway::Never,
    }
}

fn no_such_sandbox() -> E2bError {
    E2bError::not_found("no such sandbox; it may have been killed, or have reached its timeout")
}

pub async fn find(client: &Client, id: &str) -> Result<(SessionInfo, Record), E2bError> {
    let session = client.look_up_session(id).await?;
    let session = session.map_err(|reason| E2bError::not_found(format_args!("no such sandbox; {reason}")))?;
    Record::of(&session).map(|record| (session, record)).ok_or_else(no_such_sandbox)
}

pub async fn look_up(gateway: &Gateway, id: &str) -> Result<(Client, SessionInfo, Record), E2bError> {
    let client = gateway.for_operations().await?;
    find(&client, id).await.map(|(session, record)| (client, session, record))
}

pub fn state(session: &SessionInfo) -> &'static str {
    if session.paused { "paused" } else { "running" }
}

/// For a sandbox that ends between two requests to the daemon.
pub fn ended(error: Error) -> E2bError {
    if error.code() == Some(ErrorCode::NotFound) { no_such_sandbox() } else { error.into() }
}

fn cores(session: &SessionInfo) -> u64 {
    let usable = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    session.limits.cpus.map_or_else(usable, |cpus| cpus.ceil() as u64)
}

pub fn summary(session: &SessionInfo, record: &Record) -> Value {
    let ends = date(session.ends_ms.unwrap_or_default() as i64);
    json!({
        "sandboxID": session.session,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "nscell",
        "envdVersion": ENVD_VERSION,
        "state": state(session),
        "startedAt": date(session.opened_ms as i64),
        "endAt": ends,
        "expiresAt": null,
        "pausedRetentionSeconds": null,
        "cpuCount": cores(session),
        "memoryMB": session.limits.memory_mb,
        "diskSizeMB": session.limits.disk_mb,
        "metadata": record.metadata,
        "allowInternetAccess": record.internet,
    })
}

pub fn with_tokens(session: &SessionInfo, record: &Record, domain: &str) -> Value {
    let mut fields = summary(session, record);
    (fields["envdAccessToken"], fields["trafficAccessToken"]) =
        (json!(record.token), json!(record.traffic_token()));
    fields["domain"] = domain.into();
    let on_timeout = if record.pauses_at_end { "pause" } else { "kill" };
    fields["lifecycle"] = json!({ "onTimeout": on_timeout, "autoResume": record.resumes_when_used });
    if record.network.is_object() {
        fields["network"] = record.network.clone();
    }
    fields
}

pub async fn describe(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<Json<Value>, E2bError> {
    let (_, session, record) = look_up(&gateway, &id).await?;
    Ok(Json(with_tokens(&session, &record, &domain(request.headers()))))
}

pub async fn kill(
    State(gateway): Shared,
    Extension(creates): Extension<Arc<Creates>>,
    Path(id): Path<String>,
) -> Result<StatusCode, E2bError> {
    let (client, ..) = look_up(&gateway, &id).await?;
    client.close_session(&id).await.map_err(ended)?;
    creates.room_made.notify_one();
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_timeout(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<StatusCode, E2bError> {
    let (Asked { timeout, .. }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let lifetime_ms = millis(timeout.ok_or_else(|| E2bError::invalid("give timeout, in seconds"))?);
    let (client, ..) = look_up(&gateway, &id).await?;
    client.set_lifetime(&id, lifetime_ms).await.map(|_| StatusCode::NO_CONTENT).map_err(ended)
}

/// It resumes a paused sandbox. Otherwise its `timeout` can only lengthen the sandbox's life.
pub async fn connect(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<Json<Value>, E2bError> {
    let domain = domain(request.headers());
    let (Asked { timeout, memory, memory_mb, cpu_count, .. }, _share) =
        read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let (client, mut session, record) = look_up(&gateway, &id).await?;
    if memory_mb.is_some_and(|mb| Some(mb) != session.limits.memory_mb)
        || cpu_count.is_some_and(|count| count != cores(&session) as f64)
    {
        return Err(E2bError::not_served("resuming with other limits"));
    }
    if session.paused {
        if memory == Some(false) {
            client.pause_session(&id, PutAway::Now).await.map_err(ended)?;
        }
        session = client.resume_session(&id, timeout.map(millis)).await.map_err(ended)?;
    }
    see_to_start(&gateway, &client, &session, &record).await?;
    let left_ms = session.ends_ms.unwrap_or_default().saturating_sub(session.opened_ms + session.age_ms);
    let lifetime_ms = millis(timeout.unwrap_or(USUAL_TIMEOUT_S));
    if lifetime_ms > left_ms {
        match client.set_lifetime(&id, lifetime_ms).await {
            // The operator allows less than the usual time, which the caller has not asked for.
            Err(error) if timeout.is_none() && error.code() == Some(ErrorCode::NotPermitted) => {}
            extended => session = extended.map_err(ended)?,
        }
    }
    Ok(Json(with_tokens(&session, &record, &domain)))
}

pub async fn pause(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<StatusCode, E2bError> {
    let (Asked { memory, .. }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let (client, session, record) = look_up(&gateway, &id).await?;
    if session.paused {
        return Err(E2bError::new(StatusCode::CONFLICT, "the sandbox is paused already"));
    }
    match put_away(&record, memory) {
        PutAway::Now | PutAway::WhenNeeded if !session.system => {
            Err(needs_image("a pause that keeps only the files"))
        }
        put_away => client.pause_session(&id, put_away).await.map(|_| StatusCode::NO_CONTENT).map_err(ended),
    }
}

pub async fn fork(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<(StatusCode, Json<Vec<Value>>), E2bError> {
    let domain = domain(request.headers());
    let (Asked { timeout, count, .. }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let (client, session, record) = look_up(&gateway, &id).await?;
    if !session.system {
        return Err(needs_image("forks"));
    }
    let lifetime_ms = millis(timeout.unwrap_or(USUAL_TIMEOUT_S));
    let forks = client.fork_session(&id, count.unwrap_or(1), Some(lifetime_ms)).await.map_err(ended)?;
    // If one fails, or the caller hangs up, these close them all.
    let held: Vec<_> = forks.iter().map(|fork| Session::attach(&client, &fork.session)).collect();
    let finish = async |fork: &SessionInfo| {
        let record = Record { token: secret(64)?, idempotency: None, started: None, ..record.clone() };
        let fork = client.set_note(&fork.session, RECORD, &record.note()).await?;
        see_to_start(&gateway, &client, &fork, &record).await?;
        Ok::<_, E2bError>(json!({ "sandbox": with_tokens(&fork, &record, &domain) }))
    };
    let results = try_join_all(forks.iter().map(finish)).await?;
    held.into_iter().for_each(Session::detach);
    Ok((StatusCode::CREATED, Json(results)))
}

/// Replaces all of a sandbox's rules for the way out.
pub async fn set_network(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<StatusCode, E2bError> {
    let (network, _share): (Network, _) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let _alone = gateway.noting.lock().await;
    let (client, _, record) = look_up(&gateway, &id).await?;
    client.set_network(&id, &network.list()?).await.map_err(ended)?;
    let record = Record { internet: network.has_internet(), network: network.describe(), ..record };
    client.set_note(&id, RECORD, &record.note()).await.map(|_| StatusCode::NO_CONTENT).map_err(ended)
}

/// No history is kept, so there is one sample, of now. Its CPU figure is the average of the sandbox's life.
pub async fn metrics(
    State(gateway): Shared,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Json<Vec<Value>>, E2bError> {
    let (Period { start, end }, (_, session, _)) = (query(&uri)?, look_up(&gateway, &id).await?);
    let now_ms = session.opened_ms + session.age_ms;
    let now = now_ms / 1000;
    let bytes = |mb: Option<u64>| mb.unwrap_or_default() << 20;
    let sample = json!({
        "timestamp": date(now_ms as i64),
        "timestampUnix": now,
        "cpuCount": cores(&session),
        "cpuUsedPct": 100.0 * session.cpu_ms as f64 / (cores(&session) * session.age_ms.max(1)) as f64,
        "memUsed": session.memory_bytes,
        "memTotal": bytes(session.limits.memory_mb),
        "memCache": session.files_bytes,
        "diskUsed": session.files_bytes,
        "diskTotal": bytes(session.limits.disk_mb),
    });
    // A caller's "until now" is a moment old when it arrives.
    let is_wanted =
        start.is_none_or(|start| start <= now) && end.is_none_or(|end| end.saturating_add(5) >= now);
    Ok(Json(Vec::from_iter(is_wanted.then_some(sample))))
}
