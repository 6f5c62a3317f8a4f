//! Which code answers each request. An image's name has slashes, so paths are matched by their parts.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::account::Account;
use super::error::{DockerError, Reply};
use super::exec::Exec;
use super::query::{self, Query, created};
use super::{attach, build, containers, copy, create, image, images, inspect, networks, system};
use crate::sys::lock::lock;

pub async fn route(account: Arc<Account>, request: Request) -> Reply {
    let method = request.method().clone();
    let query = Query::of(request.uri())?;
    let path = percent_decode_str(request.uri().path()).decode_utf8_lossy().into_owned();
    let mut parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    if parts.first().is_some_and(|first| first.starts_with("v1.")) {
        parts.remove(0);
    }
    let daemon = &account.daemon;
    match (method.as_str(), &parts[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok("OK".into_response()),
        ("GET", ["version"]) => system::version(),
        ("GET", ["info"]) => system::info(&account).await,

        ("GET", ["containers", "json"]) => containers::list(&account, &query).await,
        ("POST", ["containers", "create"]) => create::create(account, query, request.into_body()).await,
        ("POST", ["containers", "prune"]) => containers::prune(&account, &query).await,
        (method, ["containers", name, action @ ..]) => {
            let container = account.container(name)?;
            match (method, action) {
                ("GET", ["json"]) => query::json(inspect::in_full(&container)),
                ("GET", ["logs"]) => attach::logs(container, query).await,
                ("GET" | "HEAD", ["archive"]) => copy::get(container, &query, method == "HEAD").await,
                ("PUT", ["archive"]) => copy::put(container, &query, request.into_body()).await,
                ("POST", ["attach"]) => attach::attach(container, query, request).await,
                ("POST", ["resize"]) => attach::resize(&container, &query).await,
                ("POST", ["wait"]) => containers::wait(container, &query),
                ("POST", ["exec"]) => {
                    let exec = Exec::new(&container, request).await?;
                    lock(&account.execs).put(exec.id.clone(), exec.clone());
                    created(json!({ "Id": exec.id }))
                }
                ("POST", [action]) => containers::change(account, container, action, query).await,
                ("DELETE", []) => containers::change(account, container, "remove", query).await,
                _ => Err(DockerError::not_served(format_args!("{method} {path:.300}"))),
            }
        }
        (method, ["exec", id, action]) => {
            let exec = lock(&account.execs)
                .get(*id)
                .cloned()
                .ok_or_else(|| DockerError::missing("exec instance", id))?;
            match (method, *action) {
                ("POST", "start") => exec.start(request).await,
                ("POST", "resize") => exec.resize(&query).await,
                ("GET", "json") => exec.inspect(),
                _ => Err(DockerError::not_served(format_args!("{method} {path:.300}"))),
            }
        }

        ("GET", ["images", "json"]) => images::list(daemon, &query).await,
        ("GET", ["images", "get"]) => images::save(daemon, query.all("names").collect()).await,
        ("POST", ["images", "create"]) => images::pull(daemon, &query, request.into_parts().0.headers).await,
        ("POST", ["images", "load"]) => images::load(daemon, request.into_body()).await,
        ("POST", ["images", "prune"]) => images::prune(&account, &query).await,
        ("GET", ["images", name @ .., "json"]) => {
            query::json(image::find(daemon, &name.join("/")).await?.in_full())
        }
        ("GET", ["images", name @ .., "get"]) => images::save(daemon, vec![&name.join("/")]).await,
        ("GET", ["images", name @ .., "history"]) => {
            let image = image::find(daemon, &name.join("/")).await?;
            query::json(
                json!([{ "Id": image.id(), "Created": image.created_ms / 1000, "CreatedBy": "", "Tags": image.repo_tags(), "Size": image.bytes, "Comment": "" }]),
            )
        }
        ("POST", ["images", name @ .., "tag"]) => images::tag(daemon, &name.join("/"), &query).await,
        ("DELETE", ["images", name @ ..]) => images::remove(&account, &name.join("/"), &query).await,
        ("POST", ["build"]) => build::build(account, query, request).await,
        ("POST", ["build", "prune"]) => query::json(
            json!({ "CachesDeleted": images::remove_unused_steps(&account, None).await?, "SpaceReclaimed": 0 }),
        ),
        ("POST", ["commit"]) => build::commit(account, query, request.into_body()).await,
        ("POST", ["grpc" | "session"]) => Err(DockerError::not_served(build::NO_BUILDKIT)),

        ("GET", ["networks"]) => networks::list(&account, &query),
        ("GET", ["networks", name]) => {
            query::json(networks::describe(&account, &networks::find(&account, name)?))
        }
        ("POST", ["networks", "create"]) => networks::create(&account, request.into_body()).await,
        ("DELETE", ["networks", name]) => networks::remove(&account, name),
        (_, ["swarm" | "nodes" | "services", ..]) => {
            Err(DockerError::new(StatusCode::SERVICE_UNAVAILABLE, "This node is not part of a swarm"))
        }
        ("GET", ["volumes"]) => query::json(json!({ "Volumes": [], "Warnings": [] })),
        // `docker inspect` tries each kind of object in turn, until one gives another answer than this.
        ("GET", [kind @ ("volumes" | "plugins"), name, ..]) => {
            Err(DockerError::missing(kind.trim_end_matches('s'), name))
        }
        _ => Err(DockerError::not_served(format_args!("{method} {path:.300}"))),
    }
}
