//! The requests that list containers, and that start, stop and wait for one.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::stream;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::account::Account;
use super::container::Container;
use super::error::{DockerError, Reply};
use super::query::{self, Query, line, status, streamed};
use super::record::Phase;
use super::{image, inspect};

const USUAL_STOP_S: i64 = 10;

pub async fn list(account: &Account, query: &Query) -> Reply {
    let filters =
        query.filters(&["ancestor", "exited", "health", "id", "label", "name", "network", "status"])?;
    let limit = query
        .parsed::<i64>("limit")?
        .and_then(|limit| usize::try_from(limit).ok())
        .filter(|limit| *limit > 0);
    let with_stopped = query.flag("all") || limit.is_some() || !filters.any("status", |_| false);
    let is_wanted = |container: &&Arc<Container>| {
        let record = &container.record;
        let state = container.now();
        let health = state.health.as_ref().and_then(|health| health["Status"].as_str()).unwrap_or("none");
        (with_stopped || state.is_up())
            && filters.have_labels(&record.config.program.settings.labels)
            && filters.any("id", |id| record.id.starts_with(id))
            && (filters.matches("name", &state.name) || filters.matches("name", &format!("/{}", state.name)))
            && filters.any("status", |status| json!(state.phase) == status)
            && filters
                .any("exited", |code| state.phase == Phase::Exited && code == state.exit_code.to_string())
            && filters.any("health", |wanted| wanted == health)
            && filters.any("network", |name| record.networks.iter().any(|(network, _)| network.name == name))
            && filters.any("ancestor", |name| image::is_called(&record.config.image, &record.image_id, name))
    };
    let all = account.checked_containers().await?;
    query::json(Value::from_iter(
        all.iter()
            .rev()
            .filter(is_wanted)
            .take(limit.unwrap_or(usize::MAX))
            .map(|each| inspect::in_short(each)),
    ))
}

pub async fn prune(account: &Account, query: &Query) -> Reply {
    let filters = query.filters(&["label"])?;
    let mut removed = Vec::new();
    for container in account.containers() {
        if filters.have_labels(&container.record.config.program.settings.labels)
            && container.remove(false).await.is_ok()
        {
            removed.push(container.record.id.clone());
        }
    }
    query::json(json!({ "ContainersDeleted": removed, "SpaceReclaimed": 0 }))
}

/// By its number, or by its name with or without `SIG`.
fn signal(text: &str) -> Result<i32, DockerError> {
    let named = || {
        format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"))
            .parse::<Signal>()
            .ok()
            .map(|signal| signal as i32)
    };
    text.parse()
        .ok()
        .or_else(named)
        .ok_or_else(|| DockerError::invalid(format_args!("invalid signal: {text:.64}")))
}

async fn stop(container: &Container, query: &Query) -> Result<bool, DockerError> {
    let config = &container.record.config;
    let first = query
        .get("signal")
        .or(config.program.settings.stop_signal.as_deref())
        .map_or(Ok(libc::SIGTERM), signal)?;
    let seconds = query.parsed("t")?.or(config.stop_timeout).unwrap_or(USUAL_STOP_S);
    container.stop(first, seconds.try_into().map_or(Duration::MAX, Duration::from_secs)).await
}

/// The change is carried through even if the client hangs up.
pub async fn change(account: Arc<Account>, container: Arc<Container>, action: &str, query: Query) -> Reply {
    let action = action.to_owned();
    let changing = tokio::spawn(async move {
        match action.as_str() {
            "start" => return container.start().await,
            "stop" => return stop(&container, &query).await,
            "restart" => {
                *container.turn.lock().await = true;
                stop(&container, &query).await?;
                container.start().await?;
            }
            "kill" => match query.get("signal").map_or(Ok(libc::SIGKILL), signal)? {
                libc::SIGKILL if container.now().is_up() => {
                    _ = container.stop(libc::SIGKILL, Duration::from_secs(1)).await?
                }
                other => container.signal(other).await?,
            },
            "pause" | "unpause" => container.set_paused(action == "pause").await?,
            "rename" => {
                let name = query.get("name").unwrap_or_default().trim_start_matches('/');
                account
                    .claim_name(name, |_| container.state.send_modify(|state| state.name = name.into()))?;
                container.save().await?;
            }
            "remove" => container.remove(query.flag("force")).await?,
            _ => return Err(DockerError::not_served(format_args!("a container's {action:.64}"))),
        }
        Ok(true)
    });
    status(if changing.await?? { StatusCode::NO_CONTENT } else { StatusCode::NOT_MODIFIED })
}

/// Docker's command starts the container once it has the headers.
pub fn wait(container: Arc<Container>, query: &Query) -> Reply {
    let condition = query.get("condition").unwrap_or("not-running").to_owned();
    if !["not-running", "next-exit", "removed"].contains(&condition.as_str()) {
        return Err(DockerError::invalid(format_args!("invalid condition: {condition:.64?}")));
    }
    let before = container.now();
    let visit = container.visit();
    let waiting = async move {
        let ended = container.until(|state| match condition.as_str() {
            _ if state.phase == Phase::Removed => true,
            "not-running" => !before.is_up() || state.ends > before.ends,
            "next-exit" => state.ends > before.ends,
            _ => false,
        });
        let state = ended.await;
        let _visit = visit;
        let error = (state.phase == Phase::Exited && !state.error.is_empty())
            .then(|| json!({ "Message": state.error }));
        Ok(line(json!({ "StatusCode": state.exit_code, "Error": error })))
    };
    streamed("application/json", stream::once(waiting))
}
