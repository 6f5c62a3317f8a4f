//! The requests that list, pull, load, save, tag and remove images.

use std::collections::HashSet;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::stream;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::account::Account;
use super::daemon::Daemon;
use super::error::{DockerError, Reply};
use super::image::{self, Image, canonical, check_platform, familiar, tag_in};
use super::query::{self, Filters, Query, line, status, streamed};
use super::transfer;
use crate::front::images::credentials::Login;
use crate::front::images::dockerfile::STEPS_NOTE;
use crate::protocol::{ErrorCode, SnapshotOptions};

fn is_wanted(image: &Image, filters: &Filters) -> bool {
    let fits = |pattern: &str| {
        let glob = globset::GlobBuilder::new(pattern)
            .literal_separator(true)
            .build()
            .map(|glob| glob.compile_matcher());
        let names = image
            .repo_tags()
            .into_iter()
            .flat_map(|tag| [tag.rsplit_once(':').unwrap_or_default().0.to_owned(), tag]);
        glob.is_ok_and(|glob| { names }.any(|name| glob.is_match(name)))
    };
    !image.is_build_step()
        && filters.have_labels(&image.config().settings.labels)
        && filters.any("reference", fits)
}

fn is_true(word: &str) -> bool {
    ["1", "true"].contains(&word.to_lowercase().as_str())
}

pub async fn list(daemon: &Daemon, query: &Query) -> Reply {
    let filters = query.filters(&["dangling", "label", "reference"])?;
    let mut merged = Vec::<Image>::new();
    for image in image::all(daemon).await?.into_iter().filter(|image| !image.is_build_step()) {
        // A user's copy of an image of the operator's has the same id.
        match image.shared.then(|| merged.iter_mut().find(|other| other.id() == image.id())).flatten() {
            Some(other) => other.0.tags.extend(image.0.tags),
            None => merged.push(image),
        }
    }
    merged.retain(|image| {
        is_wanted(image, &filters) && filters.any("dangling", |word| is_true(word) == image.tags.is_empty())
    });
    query::json(Value::from_iter(merged.iter().map(Image::in_short)))
}

/// JSON in base64, as Docker's clients send their logins.
pub fn in_header<T: DeserializeOwned>(headers: &HeaderMap, name: &str) -> Option<T> {
    let text = headers.get(name)?.to_str().ok()?.trim_end_matches('=').replace('+', "-").replace('/', "_");
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
}

fn progress(messages: impl IntoIterator<Item = Value>) -> Reply {
    streamed(
        "application/json",
        stream::iter(messages.into_iter().map(|message| Ok(line(message))).collect::<Vec<_>>()),
    )
}

pub async fn pull(daemon: &Daemon, query: &Query, headers: HeaderMap) -> Reply {
    check_platform(query)?;
    let tag = tag_in(query, "fromImage")?
        .ok_or_else(|| DockerError::not_served("docker import; build FROM scratch with ADD"))?;
    let login = in_header::<Login>(&headers, "x-registry-auth").and_then(Login::complete);
    let client = daemon.client().await?;
    let before = client.list_images(Some(&tag)).await?.pop();
    let login = login.as_ref().map(|login| (login.username.as_str(), login.password.as_str()));
    let pulled = match (client.pull_snapshot(&tag, None, login).await, before.clone()) {
        (Ok(pulled), _) => pulled,
        // The operator has added it for users who may not pull.
        (Err(error), Some(before)) if error.code() == Some(ErrorCode::NotPermitted) && before.shared => {
            before
        }
        (Err(error), _) if error.code() == Some(ErrorCode::NotFound) => {
            // The Python SDK knows a missing image by the words "repository does not exist".
            let message = format!(
                "cannot pull {}, repository does not exist or lacks that tag: {error}",
                familiar(&tag)
            );
            return Err(DockerError::new(StatusCode::NOT_FOUND, message));
        }
        (Err(error), _) => return Err(error.into()),
    };
    let what = if before.is_some_and(|before| before.snapshot == pulled.snapshot) {
        "Image is up to date"
    } else {
        "Downloaded newer image"
    };
    let lines = [
        format!("Digest: {}", pulled.digest.unwrap_or_default()),
        format!("Status: {what} for {}", familiar(&tag)),
    ];
    progress(lines.map(|text| json!({ "status": text })))
}

pub async fn load(daemon: &Daemon, body: Body) -> Reply {
    let loaded = transfer::send(body, daemon.own_client().await?.load_snapshots()?).await?;
    let lines = loaded.snapshots.into_iter().map(Image).flat_map(|image| match image.repo_tags() {
        tags if tags.is_empty() => vec![format!("Loaded image ID: {}\n", image.id())],
        tags => tags.iter().map(|tag| format!("Loaded image: {tag}\n")).collect(),
    });
    progress(lines.map(|text| json!({ "stream": text })))
}

pub async fn save(daemon: &Daemon, wanted: Vec<&str>) -> Reply {
    let mut names = Vec::new();
    for wanted in wanted {
        let image = image::find(daemon, wanted).await?;
        names.push(canonical(wanted).ok().filter(|tag| image.tags.contains(tag)).unwrap_or(image.0.snapshot));
    }
    let (first, more) =
        names.split_first().ok_or_else(|| DockerError::invalid("the parameter names is missing"))?;
    transfer::receive(daemon.own_client().await?.export_snapshot(first, more)?, ()).await
}

/// An image of the operator's gets a copy of the user's first, which shares all of its files.
pub async fn tag(daemon: &Daemon, name: &str, query: &Query) -> Reply {
    let image = image::find(daemon, name).await?;
    let client = daemon.client().await?;
    let tag = tag_in(query, "repo")?.ok_or_else(|| DockerError::invalid("the parameter repo is missing"))?;
    let own = if image.shared { image.id().replace("sha256:", "") } else { image.snapshot.clone() };
    if client.list_snapshots(Some(&own)).await?.is_empty() {
        client
            .copy_snapshot(
                &image.snapshot,
                &SnapshotOptions { name: Some(own.clone()), ..SnapshotOptions::default() },
            )
            .await?;
    }
    client.tag_snapshot(&own, &[tag], &[]).await?;
    status(StatusCode::CREATED)
}

pub async fn remove(account: &Account, name: &str, query: &Query) -> Reply {
    let image = image::find(&account.daemon, name).await?;
    let client = account.daemon.client().await?;
    let conflict =
        |why: &str| Err(DockerError::conflict(format_args!("conflict: unable to remove {name}: {why}")));
    let named = canonical(name).ok().filter(|tag| image.tags.contains(tag));
    let user = account.containers().into_iter().find(|container| container.record.image_id == image.id());
    let untagged = |tag: &String| json!({ "Untagged": familiar(tag) });
    if image.shared {
        return conflict("it is the operator's, who removes it with `nscell env remove`");
    } else if let Some(tag) = named.filter(|_| image.tags.len() > 1) {
        client.tag_snapshot(&image.snapshot, &[], std::slice::from_ref(&tag)).await?;
        return query::json(json!([untagged(&tag)]));
    } else if image.tags.len() > 1 && !query.flag("force") {
        return conflict("image is referenced in multiple repositories (must be forced)");
    } else if let Some(container) = user.filter(|_| !query.flag("force")) {
        return conflict(&format!("container {:.12} is using it (must be forced)", container.record.id));
    }
    client.remove_snapshot(&image.snapshot).await?;
    if !query.flag("noprune") {
        remove_unused_steps(account, Some(&image)).await?;
    }
    query::json(Value::from_iter(image.tags.iter().map(untagged).chain([json!({ "Deleted": image.id() })])))
}

/// Removes the build steps that no image has: those `of` one that is gone, or else all. While a build runs, they stay.
pub async fn remove_unused_steps(account: &Account, of: Option<&Image>) -> Result<Vec<String>, DockerError> {
    let steps = |image: &Image| {
        Vec::from_iter(
            image.notes.get(STEPS_NOTE).into_iter().flat_map(|names| names.split(' ')).map(String::from),
        )
    };
    let wanted = of.map(steps);
    let alone =
        account.building.try_write().ok().filter(|_| wanted.as_ref().is_none_or(|steps| !steps.is_empty()));
    let Some(_alone) = alone else { return Ok(Vec::new()) };
    let all = image::all(&account.daemon).await?;
    let client = account.daemon.client().await?;
    let used: HashSet<_> = all.iter().flat_map(steps).collect();
    let mut names =
        Vec::from_iter(all.iter().filter(|image| image.is_build_step()).map(|image| image.snapshot.clone()));
    names.retain(|name| !used.contains(name) && wanted.as_ref().is_none_or(|steps| steps.contains(name)));
    for name in &names {
        let _ = client.remove_snapshot(name).await;
    }
    Ok(names)
}

pub async fn prune(account: &Account, query: &Query) -> Reply {
    let filters = query.filters(&["dangling", "label"])?;
    let only_dangling = filters.any("dangling", is_true);
    let used: HashSet<_> =
        account.containers().iter().map(|container| container.record.image_id.clone()).collect();
    let client = account.daemon.client().await?;
    let mut deleted = Vec::new();
    for image in image::all(&account.daemon).await? {
        let is_unused =
            !image.shared && !used.contains(&image.id()) && (image.tags.is_empty() || !only_dangling);
        if is_unused && is_wanted(&image, &filters) && client.remove_snapshot(&image.snapshot).await.is_ok() {
            deleted.extend(
                image
                    .repo_tags()
                    .iter()
                    .map(|tag| json!({ "Untagged": tag }))
                    .chain([json!({ "Deleted": image.id() })]),
            );
        }
    }
    remove_unused_steps(account, None).await?;
    query::json(json!({ "ImagesDeleted": deleted, "SpaceReclaimed": 0 }))
}
