//! A tenant's sandboxes, filtered and a page at a time.

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use chrono::DateTime;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::control::{state, summary};
use super::error::E2bError;
use super::sandbox::{Record, query};
use crate::front::http::gateway::Shared;
use crate::protocol::SessionInfo;

const PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    /// A query of its own, whose names and values are encoded once more.
    metadata: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// Sorts as the sandboxes do, and so marks a place even after its sandbox has gone.
fn place(session: &SessionInfo) -> String {
    format!("{:016}{}", session.opened_ms, session.session)
}

fn decode(text: &str) -> String {
    let once = percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    percent_decode_str(&once).decode_utf8_lossy().into()
}

pub async fn list(State(gateway): Shared, uri: Uri) -> Result<Response, E2bError> {
    let (filter, pairs): (Filter, Vec<(String, String)>) = (query(&uri)?, query(&uri)?);
    let states: Vec<&str> =
        pairs.iter().filter(|(name, _)| name == "state").flat_map(|(_, list)| list.split(',')).collect();
    // The older route lists only those that run.
    let is_paged = uri.path().starts_with("/v2");
    let wants = |state| states.contains(&state) || (states.is_empty() && (is_paged || state == "running"));
    let metadata =
        filter.metadata.iter().flat_map(|text| text.split('&')).filter_map(|pair| pair.split_once('='));
    let metadata: Vec<_> = metadata.map(|(name, value)| (decode(name), decode(value))).collect();
    let after = filter.started_after.as_deref().map(DateTime::parse_from_rfc3339).transpose();
    let after = after.map_err(|error| E2bError::invalid(format_args!("startedAfter: {error}")))?;
    let ascending = filter.order.as_deref() == Some("asc");

    let sessions = gateway.for_operations().await?.list_sessions().await?;
    let mut found: Vec<_> =
        sessions.iter().filter_map(|session| Some((place(session), session, Record::of(session)?))).collect();
    found.retain(|(place, session, record)| {
        wants(state(session))
            && metadata.iter().all(|(name, value)| record.metadata.get(name) == Some(value))
            && filter.template.as_ref().is_none_or(|template| *template == record.template)
            && after.is_none_or(|time| session.opened_ms as i64 >= time.timestamp_millis())
            && filter
                .next_token
                .as_ref()
                .is_none_or(|last| if ascending { place > last } else { place < last })
    });
    found.sort_by(|a, b| if ascending { a.0.cmp(&b.0) } else { b.0.cmp(&a.0) });
    let limit = if is_paged { filter.limit.unwrap_or(PAGE).max(1) } else { usize::MAX };
    let next = (found.len() > limit).then(|| [("x-next-token", found[limit - 1].0.clone())]);
    let page: Vec<_> =
        found.iter().take(limit).map(|(_, session, record)| summary(session, record)).collect();
    Ok((next, Json(page)).into_response())
}
