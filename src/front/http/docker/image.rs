//! A snapshot or an image of the operator's, as Docker names and describes it.

use std::ops::Deref;

use serde_json::{Value, json};

use super::daemon::Daemon;
use super::error::DockerError;
use super::query::Query;
use crate::config::image::ImageConfig;
use crate::config::reference::{DEFAULT_REGISTRY, Reference, digest_hex};
use crate::front::clock::timestamp;
use crate::front::images::dockerfile::CACHE_NOTE;
use crate::front::images::oci::architecture;
use crate::hash::hash;
use crate::protocol::SnapshotInfo;

#[derive(Clone)]
pub struct Image(pub SnapshotInfo);

impl Deref for Image {
    type Target = SnapshotInfo;

    fn deref(&self) -> &SnapshotInfo {
        &self.0
    }
}

/// Without what goes without saying, as Docker shows a tag.
pub fn familiar(tag: &str) -> String {
    let own = tag.strip_prefix(DEFAULT_REGISTRY).and_then(|rest| rest.strip_prefix('/'));
    own.map_or(tag, |rest| rest.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(rest))
        .into()
}

/// From the two parameters in which Docker's API has a name and a tag or digest.
pub fn tag_in(query: &Query, name: &str) -> Result<Option<String>, DockerError> {
    let Some(name) = query.get(name) else { return Ok(None) };
    let whole = query
        .get("tag")
        .map_or(name.into(), |tag| format!("{name}{}{tag}", if tag.contains(':') { '@' } else { ':' }));
    canonical(&whole).map(Some)
}

pub fn canonical(tag: &str) -> Result<String, DockerError> {
    Ok(Reference::parse(tag)
        .map_err(|error| DockerError::invalid(format_args!("invalid reference format: {error}")))?
        .canonical())
}

fn begins(id: &str, start: &str) -> bool {
    let start = start.trim_start_matches("sha256:");
    !start.is_empty() && id.trim_start_matches("sha256:").starts_with(start)
}

/// Whether `wanted` is that name in any spelling, or the start of that id.
pub fn is_called(name: &str, id: &str, wanted: &str) -> bool {
    begins(id, wanted)
        || canonical(name).is_ok_and(|name| canonical(wanted).is_ok_and(|wanted| name == wanted))
}

pub fn check_platform(query: &Query) -> Result<(), DockerError> {
    let own = format!("linux/{}", architecture());
    match query.get("platform").map(|text| text.replace("x86_64", "amd64").replace("aarch64", "arm64")) {
        Some(other) if other != "linux" && !format!("{other}/").starts_with(&format!("{own}/")) => {
            Err(DockerError::invalid(format_args!(
                "the platform {other:.64} is not this machine's, which is {own}"
            )))
        }
        _ => Ok(()),
    }
}

/// All that Docker's clients can name, newest first. A tag that the user has taken over is no longer the operator's.
pub async fn all(daemon: &Daemon) -> Result<Vec<Image>, DockerError> {
    let listed = daemon.client().await?.list_images(None).await?.into_iter().rev().map(Image);
    let (mut shared, mut own): (Vec<_>, Vec<_>) = listed.partition(|image| image.shared);
    own.retain(|image| image.is_named_by_id() || !image.tags.is_empty());
    for image in &mut shared {
        image.0.tags.extend(canonical(&image.snapshot).ok().filter(|tag| !image.tags.contains(tag)));
        image.0.tags.retain(|tag| !own.iter().any(|other| other.tags.contains(tag)));
    }
    own.append(&mut shared);
    Ok(own)
}

/// By a tag, a name, a digest, or the start of its id.
pub async fn find(daemon: &Daemon, wanted: &str) -> Result<Image, DockerError> {
    let missing =
        || DockerError::missing("image", &canonical(wanted).map_or(wanted.into(), |tag| familiar(&tag)));
    if let Some(found) =
        daemon.client().await?.list_images(Some(wanted)).await?.pop().filter(|found| found.created_ms > 0)
    {
        return Ok(Image(found));
    }
    let tag = canonical(wanted).unwrap_or_default();
    let digest = wanted.split_once('@').map(|(_, digest)| digest);
    let fits = |image: &Image| {
        image.tags.contains(&tag)
            || begins(&image.id(), wanted)
            || digest.is_some() && image.digest.as_deref() == digest
    };
    let mut fitting = all(daemon).await?.into_iter().filter(fits);
    let first = fitting.next().ok_or_else(missing)?;
    if fitting.any(|other| other.id() != first.id()) { Err(missing()) } else { Ok(first) }
}

impl Image {
    fn is_named_by_id(&self) -> bool {
        digest_hex(&format!("sha256:{}", self.snapshot)).is_some()
    }

    pub fn id(&self) -> String {
        match &self.digest {
            _ if self.is_named_by_id() => format!("sha256:{}", self.snapshot),
            Some(digest) if self.shared => digest.clone(),
            _ => format!("sha256:{}", hash(format!("{} {}", self.snapshot, self.created_ms))),
        }
    }

    pub fn config(&self) -> ImageConfig {
        serde_json::from_value(self.config.clone()).unwrap_or_default()
    }

    pub fn is_build_step(&self) -> bool {
        self.notes.get(CACHE_NOTE).is_some_and(|kind| kind == "step")
    }

    pub fn repo_tags(&self) -> Vec<String> {
        self.tags.iter().filter(|tag| !tag.contains('@')).map(|tag| familiar(tag)).collect()
    }

    fn repo_digests(&self) -> Vec<String> {
        let names = self.tags.iter().filter_map(|tag| Reference::parse(tag).ok());
        let with_digest = |name: Reference| {
            Some(familiar(
                &Reference { digest: Some(name.digest.or(self.digest.clone())?), ..name }.canonical(),
            ))
        };
        names.filter_map(with_digest).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    pub fn in_short(&self) -> Value {
        json!({
            "Id": self.id(),
            "ParentId": "",
            "RepoTags": self.repo_tags(),
            "RepoDigests": self.repo_digests(),
            "Created": self.created_ms / 1000,
            "Size": self.bytes,
            "SharedSize": -1,
            "Labels": self.config().settings.labels,
            "Containers": -1,
        })
    }

    pub fn in_full(&self) -> Value {
        json!({
            "Id": self.id(),
            "RepoTags": self.repo_tags(),
            "RepoDigests": self.repo_digests(),
            "Parent": "",
            "Comment": self.notes.get("comment").map_or("", String::as_str),
            "Author": self.notes.get("author").map_or("", String::as_str),
            "Created": timestamp(self.created_ms * 1_000_000),
            "Config": self.config,
            "Architecture": architecture(),
            "Os": "linux",
            "Size": self.bytes,
            "RootFS": { "Type": "layers", "Layers": [self.id()] },
            "Metadata": {},
        })
    }
}
