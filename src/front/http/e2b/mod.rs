//! E2B's API. A sandbox is a session, and all that is known of it is kept in the daemon, so it outlives the gateway.
//!
//! Requests about sandboxes carry the tenant's key. Requests to one carry that sandbox's token.

mod builder;
mod builds;
mod commands;
mod contexts;
mod control;
mod copy;
mod create;
mod creation;
mod entries;
mod envelopes;
mod error;
mod events;
mod filesystem;
mod form_names;
mod interpreter;
mod listing;
mod network;
mod ports;
mod programs;
mod rpc;
mod sandbox;
mod stream;
mod target;
mod templates;
mod transfer;
mod uploads;
mod watch;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router};

use super::gateway::Gateway;
pub use error::E2bError;
pub use target::{Target, named_app};
pub use uploads::{UPLOADS, receive as receive_upload};

/// Its name in the metrics.
pub const CONTROL: &str = "e2b_control";
const CONTROL_PARTS: [&str; 8] =
    ["sandboxes", "v2", "v3", "templates", "snapshots", "volumes", "secrets", "teams"];

pub fn is_control(path: &str) -> bool {
    path.split('/').nth(1).is_some_and(|first| CONTROL_PARTS.contains(&first))
}

pub fn routes() -> Router<Arc<Gateway>> {
    let mut router = Router::new();
    for base in ["/sandboxes", "/v2/sandboxes"] {
        router = router
            .route(base, post(create::create).get(listing::list))
            .route(&format!("{base}/{{id}}"), get(control::describe).delete(control::kill))
            .route(&format!("{base}/{{id}}/connect"), post(control::connect))
            .route(&format!("{base}/{{id}}/timeout"), post(control::set_timeout))
            .route(&format!("{base}/{{id}}/metrics"), get(control::metrics))
            .route(&format!("{base}/{{id}}/pause"), post(control::pause))
            .route(&format!("{base}/{{id}}/resume"), post(control::connect))
            .route(&format!("{base}/{{id}}/fork"), post(control::fork))
            .route(&format!("{base}/{{id}}/network"), put(control::set_network))
            .route(&format!("{base}/{{id}}/snapshots"), post(templates::create_snapshot));
    }
    router
        .route("/snapshots", get(templates::list_snapshots))
        .route("/v3/templates", post(builds::register))
        .route("/v2/templates/{name}", get(templates::describe))
        .route("/v2/templates/{name}/builds/{id}", post(builds::start))
        .route("/templates/tags", post(templates::assign_tags).delete(templates::remove_tags))
        .route("/templates/aliases/{name}", get(templates::exists))
        .route("/templates/{name}", delete(templates::remove))
        .route("/templates/{name}/tags", get(templates::list_tags))
        .route("/templates/{name}/files/{hash}", get(uploads::invite))
        .route("/templates/{name}/builds/{id}/status", get(builds::status))
        .method_not_allowed_fallback(not_served)
        .layer(Extension(Arc::new(creation::Creates::default())))
        .layer(Extension(Arc::new(builds::Builds::default())))
        .layer(Extension(Arc::new(uploads::Uploads::new())))
}

/// Their requests have the sandbox as an extension.
pub fn sandbox_routes() -> Router {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/{method}", post(commands::call))
        .route("/filesystem.Filesystem/{method}", post(filesystem::call))
        .route("/execute", post(interpreter::execute))
        .route("/contexts", get(contexts::list).post(contexts::create))
        .route("/contexts/{id}", delete(contexts::remove))
        .route("/contexts/{id}/restart", post(contexts::restart))
        .fallback(not_served)
}

pub async fn not_served() -> E2bError {
    E2bError::not_served("this call: there are no volumes, secrets, teams or logs of sandboxes")
}
