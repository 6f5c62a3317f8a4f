//! `/health` and `/metrics`. Both answer when the daemon does not.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::gateway::{Gateway, Shared};
use super::refusal::Refusal;
use crate::client::Error;
use crate::protocol::ErrorReply;

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new().route("/health", get(health)).route("/metrics", get(metrics))
}

async fn health(State(gateway): Shared) -> Result<Json<Value>, Refusal> {
    let info = gateway.info().await.ok_or_else(|| Error::Connect(String::new()))?;
    Ok(Json(json!({ "status": "ok", "version": info.version, "load": info.load })))
}

async fn metrics(State(gateway): Shared) -> Result<impl IntoResponse, Refusal> {
    let info = gateway.info().await;
    let mut sessions = Vec::new();
    if let (Some(_), Ok(connected)) = (&info, gateway.client.try_connected().await) {
        sessions = connected.client.list_sessions().await.unwrap_or_default();
    }
    let page = gateway.common.metrics.page(info.as_ref(), &sessions).map_err(ErrorReply::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page))
}
