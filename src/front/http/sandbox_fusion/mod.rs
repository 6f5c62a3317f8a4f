//! SandboxFusion's API, which verl and others speak.

mod fields;
mod reply;
mod run_code;
mod run_jupyter;

use std::sync::Arc;

use axum::routing::{get, post};
use axum::{Json, Router};

use super::gateway::Gateway;

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/v1/ping", get(Json("pong")))
        .route("/run_code", post(run_code::run_code))
        .route("/run_jupyter", post(run_jupyter::run_jupyter))
}
