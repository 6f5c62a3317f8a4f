//! The HTTP front end: an ordinary client of the daemon, without any privilege.
//!
//! Each API is a folder with a `routes` function.

mod access;
mod body;
mod cell_error;
mod common;
pub mod docker;
mod e2b;
mod gateway;
mod keys;
mod local_users;
mod metrics;
mod monitoring;
mod native;
mod pages;
mod port_names;
mod refusal;
mod sandbox_fusion;
mod server;
mod tenants;
mod wire;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};

use crate::client::Error;
use crate::protocol::ErrorCode;
pub use access::Access;
pub use common::Common;
use gateway::Gateway;
pub use keys::KeysFile;
pub use local_users::LocalUsers;
use refusal::Refusal;
pub use server::listen;
use tenants::{Routes, Tenants};

pub async fn connect(common: Common) -> Result<Tenants, Error> {
    Tenants::connect(common, routes).await
}

fn routes(gateway: Arc<Gateway>) -> Routes {
    let by_key = Router::new()
        .merge(sandbox_fusion::routes())
        .merge(native::routes())
        .merge(monitoring::routes())
        .merge(wire::routes())
        .merge(e2b::routes())
        .fallback(unknown_route);
    Routes { by_key: by_key.with_state(gateway), in_sandbox: e2b::sandbox_routes() }
}

/// Serves until `stop` completes.
pub async fn serve(listener: tokio::net::TcpListener, tenants: Tenants, stop: impl Future) {
    let common = tenants.common.clone();
    server::serve(listener, Router::new().fallback(admit).with_state(Arc::new(tenants)), stop, common).await;
}

async fn admit(State(tenants): State<Arc<Tenants>>, mut request: Request) -> Response {
    let Common { access, metrics, .. } = &*tenants.common;
    let guarded = access.guard(&request, e2b::named_app(request.headers()).as_ref());
    let pass = access.identify(&mut request);
    let target = e2b::Target::of(&request);
    let is_e2b = e2b::is_control(request.uri().path());
    let watch = metrics.watch(match &target {
        Some(target) => target.kind(),
        None if is_e2b => e2b::CONTROL,
        None => request.uri().path(),
    });
    let is_e2b = is_e2b || target.is_some();
    let answer = async {
        guarded?;
        if let Some(target) = target {
            // A sandbox's token can stand in for a key, but not for a local user's rights.
            let pass = if access.needs_a_key() { pass.ok() } else { Some(pass?) };
            return Ok(target.serve(&tenants, pass, request).await);
        }
        if request.uri().path().starts_with(e2b::UPLOADS) && (access.needs_a_key() || pass.is_ok()) {
            return Ok(e2b::receive_upload(request).await.into_response());
        }
        let pass = pass?;
        // The gateway's own view covers all tenants.
        let sees_all = request.uri().path() == "/metrics" && pass.user.is_some_and(|uid| uid.is_root());
        let tenant = tenants.get(pass.tenant.clone().filter(|_| !sees_all)).await?;
        request.extensions_mut().insert(pass);
        Ok::<_, Refusal>(tenants::route(&tenant.routes.by_key, request).await)
    };
    let response = match answer.await {
        Ok(response) => response,
        Err(refusal) if is_e2b => e2b::E2bError::from(refusal).into_response(),
        Err(refusal) => refusal.into_response(),
    };
    watch.finish(response.status());
    response
}

async fn unknown_route(uri: Uri) -> Response {
    if e2b::is_control(uri.path()) {
        return e2b::not_served().await.into_response();
    }
    let message = "no such route; there are /run_code, /run_jupyter, /v1/run, /v1/ping, /v1/wire, /sandboxes, /health and /metrics";
    Refusal::new(StatusCode::NOT_FOUND, ErrorCode::NotFound, message).into_response()
}
