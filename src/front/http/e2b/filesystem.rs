//! The `Filesystem` service.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::entries::{describe, is_folder, stat};
use super::error::E2bError;
use super::sandbox::Sandbox;
use super::{rpc, watch};
use crate::protocol::{FileEntry, FileKind};

const MAX_LISTED: usize = 50_000;

/// The fields of all requests about files.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    path: String,
    source: String,
    destination: String,
    depth: usize,
}

pub async fn call(
    Extension(sandbox): Extension<Arc<Sandbox>>,
    Path(method): Path<String>,
    request: Request,
) -> Response {
    match method.as_str() {
        "WatchDir" => rpc::streaming(sandbox, request, watch::stream).await,
        "CreateWatcher" => rpc::unary(&sandbox, request, |about| watch::create(&sandbox, about)).await,
        "GetWatcherEvents" => rpc::unary(&sandbox, request, |about| watch::poll(&sandbox, about)).await,
        "RemoveWatcher" => rpc::unary(&sandbox, request, |about| watch::remove(&sandbox, about)).await,
        _ => rpc::unary(&sandbox, request, |about| carry_out(&sandbox, &method, about)).await,
    }
}

async fn carry_out(sandbox: &Sandbox, method: &str, about: About) -> Result<Value, E2bError> {
    let (Sandbox { client, id, .. }, mut path) = (sandbox, sandbox.absolute(&about.path));
    match method {
        "Stat" => {}
        "ListDir" => return Ok(json!({ "entries": list(sandbox, &path, about.depth).await? })),
        "MakeDir" if stat(sandbox, &path).await.is_ok_and(|entry| is_folder(&entry)) => {
            return Err(E2bError::new(StatusCode::CONFLICT, format_args!("{path:?} exists already")));
        }
        "MakeDir" => client.make_folder(id, &path).await?,
        "Move" => {
            path = sandbox.absolute(&about.destination);
            client.move_file(id, &sandbox.absolute(&about.source), &path).await?;
        }
        "Remove" if about.path.is_empty() => return Err(E2bError::invalid("give the path to remove")),
        "Remove" => {
            return match client.remove_file(id, &path, true).await.map_err(E2bError::from) {
                Err(fault) if fault.status != StatusCode::NOT_FOUND => Err(fault),
                _ => Ok(json!({})),
            };
        }
        _ => return Err(E2bError::not_served("this call")),
    }
    Ok(json!({ "entry": stat(sandbox, &path).await? }))
}

/// Each folder comes before what it holds. Links are not entered.
async fn list(sandbox: &Sandbox, top: &str, depth: usize) -> Result<Vec<Value>, E2bError> {
    let inside = |folder: &str, entries: Vec<FileEntry>, level: usize| -> Vec<_> {
        let folder = folder.trim_end_matches('/');
        entries.into_iter().rev().map(|entry| (format!("{folder}/{}", entry.name), entry, level)).collect()
    };
    let mut listed = Vec::new();
    let mut left = inside(top, sandbox.client.list_folder(&sandbox.id, top).await?, 1);
    while let Some((path, entry, level)) = left.pop() {
        listed.push(describe(sandbox, &path, &entry).await);
        if entry.kind == FileKind::Folder && level < depth {
            match sandbox.client.list_folder(&sandbox.id, &path).await.map_err(E2bError::from) {
                Ok(entries) => left.extend(inside(&path, entries, level + 1)),
                Err(fault) if [StatusCode::FORBIDDEN, StatusCode::NOT_FOUND].contains(&fault.status) => {}
                Err(fault) => return Err(fault),
            }
        }
        if listed.len() + left.len() > MAX_LISTED {
            return Err(E2bError::invalid(format_args!(
                "{top:?} has over {MAX_LISTED} entries to that depth"
            )));
        }
    }
    Ok(listed)
}
