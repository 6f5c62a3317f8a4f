//! Copying files into a container and out of it.

use std::path::Path;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::container::Container;
use super::error::{DockerError, Reply};
use super::query::{Query, status};
use super::transfer;
use crate::client::{Client, Error};
use crate::front::clock::timestamp;
use crate::protocol::{ErrorCode, FileEntry, FileKind, Pack, Unpack};

/// A relative path begins at the container's root.
fn path_in(query: &Query) -> Result<String, DockerError> {
    let path = query.get("path").ok_or_else(|| DockerError::invalid("the parameter path is missing"))?;
    Ok(format!("/{}", path.trim_start_matches('/')))
}

async fn stat(client: &Client, container: &Container, path: &str) -> Result<FileEntry, DockerError> {
    client.stat(&container.session, path).await.map_err(|error| match error {
        Error::Reply(reply)
            if reply.code == ErrorCode::NotFound || reply.errno.as_deref() == Some("ENOTDIR") =>
        {
            let name = container.now().name;
            DockerError::new(
                StatusCode::NOT_FOUND,
                format_args!("Could not find the file {path} in container {name}"),
            )
        }
        other => other.into(),
    })
}

/// Its mode is Go's.
fn describe(entry: &FileEntry, name: &str) -> HeaderValue {
    let kind = match entry.kind {
        FileKind::Folder => 1 << 31,
        FileKind::Link => 1 << 27,
        _ => 0,
    };
    let special: u32 = [(0o4000, 23), (0o2000, 22), (0o1000, 20)]
        .iter()
        .map(|(bit, place)| u32::from(entry.mode & bit != 0) << place)
        .sum();
    let about = json!({
        "name": name,
        "size": entry.size,
        "mode": kind | special | entry.mode & 0o777,
        "mtime": timestamp((entry.modified_ms.max(0) as u64).saturating_mul(1_000_000)),
        "linkTarget": entry.target.clone().unwrap_or_default(),
    });
    BASE64_STANDARD.encode(about.to_string()).try_into().expect("base64 fits in a header")
}

pub async fn get(container: Arc<Container>, query: &Query, only_looks: bool) -> Reply {
    let path = path_in(query)?;
    let awake = container.reach_files().await?;
    let client = container.daemon.own_client().await?;
    let mut entry = stat(&client, &container, &path).await?;
    let follow = path.ends_with('/') || path.ends_with("/.");
    if follow && entry.kind == FileKind::Link {
        (entry.kind, entry.target) = (FileKind::Folder, None);
    }
    let own_name = Path::new(&path).file_name().filter(|_| !path.ends_with("/."));
    let name = own_name.map_or(".".into(), |name| name.to_string_lossy().into_owned());
    let header = describe(&entry, &name);
    let mut response = if only_looks {
        status(StatusCode::OK)?
    } else {
        let download = client.read_archive(&container.session, &Pack { path, name: Some(name), follow })?;
        transfer::receive(download, (awake, container.visit())).await?
    };
    response.headers_mut().insert("x-docker-container-path-stat", header);
    Ok(response)
}

pub async fn put(container: Arc<Container>, query: &Query, body: Body) -> Reply {
    let path = path_in(query)?;
    let _visit = container.visit();
    let _awake = container.reach_files().await?;
    let client = container.daemon.own_client().await?;
    let owner = Some(container.record.config.program.user.clone())
        .filter(|user| query.flag("copyUIDGID") && !user.is_empty());
    let upload = client
        .write_archive(&container.session, &Unpack { path: path.clone(), owner, ..Unpack::default() })?;
    if let Err(fault) = transfer::send(body, upload).await {
        stat(&client, &container, &path).await?;
        return Err(fault);
    }
    status(StatusCode::OK)
}
