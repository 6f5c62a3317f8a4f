//! Templates and snapshots. Each build is a snapshot of the tenant's, and its name and tags are noted on that.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::control::{MAX_BODY_BYTES, ended, look_up};
use super::error::E2bError;
use super::sandbox::{Setup, date, needs_image, query, read_json, secret};
use crate::client::{Client, Error};
use crate::front::clock::now_ms;
use crate::front::http::gateway::{Gateway, Shared};
use crate::protocol::{ErrorCode, Info, SnapshotInfo, SnapshotOptions};

/// The SDKs' own names. Unless something else has that name, they mean the gateway's usual environment.
pub const USUAL_TEMPLATES: [&str; 3] = ["base", "code-interpreter-v1", "code-interpreter"];
/// The name of the snapshot's note that makes it a build. A later form of the record gets another.
const RECORD: &str = "e2b template 1";
const USUAL_TAG: &str = "default";
const MAX_NAME_BYTES: usize = 256;
const PAGE: usize = 100;

/// One build of a template, or one snapshot of a sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    pub template: String,
    /// A UUID.
    pub id: String,
    /// Each with when it was given, since 1970. Should two builds have one, the later counts.
    pub tags: BTreeMap<String, u64>,
    pub is_of_sandbox: bool,
    pub setup: Setup,
}

/// What a sandbox or a build starts from.
pub struct Base {
    pub environment: Option<String>,
    pub setup: Setup,
    pub is_image: bool,
    pub is_snapshot: bool,
}

pub fn new_build_id() -> Result<String, E2bError> {
    let hex = secret(32)?;
    Ok(format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..]))
}

fn check_word(word: &str) -> Result<(), E2bError> {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c));
    let wrong = || {
        E2bError::invalid(format_args!(
            "\"{word:.64}\" cannot be a name or a tag: those have letters, digits and ._-/"
        ))
    };
    (is_plain && (1..=MAX_NAME_BYTES).contains(&word.len())).then_some(()).ok_or_else(wrong)
}

/// A template's name, and the tag after its colon.
fn split(reference: &str) -> (&str, &str) {
    reference.split_once(':').unwrap_or((reference, USUAL_TAG))
}

/// The template and the tags for a new build that is to be called `reference`.
pub fn read_names(reference: &str, mut tags: Vec<String>) -> Result<(String, Vec<String>), E2bError> {
    let (template, tag) = split(reference);
    if tags.is_empty() || reference.contains(':') {
        tags.insert(0, tag.into());
    }
    tags.iter().map(String::as_str).chain([template]).try_for_each(check_word)?;
    Ok((template.into(), tags))
}

fn no_such_template(reference: &str) -> E2bError {
    E2bError::not_found(format_args!("there is no template \"{reference:.256}\""))
}

impl Build {
    pub fn snapshot(&self) -> String {
        format!("e2b-{}", self.id)
    }

    /// It has no tag yet, so nothing leads to it.
    pub async fn save(&self, client: &Client, session: &str) -> Result<(), Error> {
        let notes = [(RECORD.into(), json!(self).to_string())].into();
        client
            .snapshot_session(
                session,
                &SnapshotOptions { name: Some(self.snapshot()), notes, ..SnapshotOptions::default() },
            )
            .await
            .map(drop)
    }

    async fn note(&self, client: &Client) -> Result<(), Error> {
        client.set_snapshot_note(&self.snapshot(), RECORD, &json!(self).to_string()).await.map(drop)
    }

    /// Takes the tags from the template's other builds. One that loses its last is removed.
    pub async fn tag(&self, gateway: &Gateway, client: &Client, tags: &[String]) -> Result<(), E2bError> {
        let _alone = gateway.noting.lock().await;
        let (own, others): (Vec<_>, Vec<_>) =
            builds_of(client, &self.template).await?.into_iter().partition(|(build, _)| build.id == self.id);
        let (mut own, _) = own.into_iter().next().ok_or_else(|| no_such_template(&self.template))?;
        own.tags.extend(tags.iter().map(|tag| (tag.clone(), now_ms())));
        own.note(client).await?;
        untag(client, others, tags).await
    }
}

async fn untag(client: &Client, builds: Vec<(Build, SnapshotInfo)>, tags: &[String]) -> Result<(), E2bError> {
    for (mut build, _) in
        builds.into_iter().filter(|(build, _)| tags.iter().any(|tag| build.tags.contains_key(tag)))
    {
        build.tags.retain(|tag, _| !tags.contains(tag));
        if build.tags.is_empty() {
            client.remove_snapshot(&build.snapshot()).await?
        } else {
            build.note(client).await?
        }
    }
    Ok(())
}

/// Oldest first.
async fn builds(client: &Client) -> Result<Vec<(Build, SnapshotInfo)>, E2bError> {
    let read =
        |snapshot: SnapshotInfo| Some((serde_json::from_str(snapshot.notes.get(RECORD)?).ok()?, snapshot));
    Ok(client.list_snapshots(None).await?.into_iter().filter_map(read).collect())
}

async fn builds_of(client: &Client, template: &str) -> Result<Vec<(Build, SnapshotInfo)>, E2bError> {
    Ok(builds(client).await?.into_iter().filter(|(build, _)| build.template == template).collect())
}

/// A build's id can stand for a tag.
async fn find_build(client: &Client, reference: &str) -> Result<Option<Build>, E2bError> {
    let (template, tag) = split(reference);
    let builds = builds_of(client, template).await?.into_iter().map(|(build, _)| build);
    Ok(builds
        .filter(|build| build.id == tag || build.tags.contains_key(tag))
        .max_by_key(|build| build.tags.get(tag).copied()))
}

impl Base {
    /// The tenant's own template or snapshot, or else the operator's environment.
    pub async fn find(gateway: &Gateway, client: &Client, info: &Info, name: &str) -> Result<Self, E2bError> {
        let saved = |name, setup| Self { environment: Some(name), setup, is_image: true, is_snapshot: true };
        if let Some(build) = find_build(client, name).await? {
            return Ok(saved(build.snapshot(), build.setup));
        } else if !client.list_snapshots(Some(name)).await?.is_empty() {
            return Ok(saved(name.into(), Setup::default()));
        }
        let listed = |name: &str| info.environments.iter().find(|environment| environment.name == name);
        let template = split(name).0;
        if listed(name).is_none()
            && !USUAL_TEMPLATES.contains(&name)
            && !builds_of(client, template).await?.is_empty()
        {
            return Err(E2bError::not_found(format_args!(
                "the template {template} has no tag \"{:.256}\"",
                split(name).1
            )));
        }
        let is_usual = listed(name).is_none() && USUAL_TEMPLATES.contains(&name);
        let environment = if is_usual { gateway.common.environment.clone() } else { Some(name.to_owned()) };
        // Only an image has a tag, and those are not listed.
        let is_image =
            environment.as_deref().is_some_and(|name| listed(name).is_none_or(|found| found.kind == "image"));
        Ok(Self { environment, setup: Setup::default(), is_image, is_snapshot: false })
    }
}

pub async fn exists(State(gateway): Shared, Path(name): Path<String>) -> Result<Json<Value>, E2bError> {
    let client = gateway.for_operations().await?;
    let is_own = match name.contains(':') {
        true => find_build(&client, &name).await?.is_some(),
        false => builds_of(&client, &name).await?.iter().any(|(build, _)| !build.tags.is_empty()),
    };
    let is_operators =
        client.quick_info().await?.environments.iter().any(|environment| environment.name == name);
    match is_own || is_operators || USUAL_TEMPLATES.contains(&name.as_str()) {
        true => Ok(Json(json!({ "templateID": split(&name).0, "public": !is_own }))),
        false => Err(no_such_template(&name)),
    }
}

pub async fn describe(State(gateway): Shared, Path(name): Path<String>) -> Result<Json<Value>, E2bError> {
    let client = gateway.for_operations().await?;
    let template = split(&name).0;
    let builds = builds_of(&client, template).await?;
    let ((_, first), (_, last)) = builds.first().zip(builds.last()).ok_or_else(|| no_such_template(&name))?;
    Ok(Json(json!({
        "templateID": template,
        "names": [template],
        "public": false,
        "createdAt": date(first.created_ms as i64),
        "updatedAt": date(last.created_ms as i64),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": builds.len(),
        "isDefault": false,
        "buildStatus": "ready",
    })))
}

/// A name with a tag means only that tag, or the build with that id. Without one it means every build.
pub async fn remove(State(gateway): Shared, Path(name): Path<String>) -> Result<StatusCode, E2bError> {
    let client = gateway.for_operations().await?;
    let _alone = gateway.noting.lock().await;
    let (template, tag) = split(&name);
    let mut builds = builds_of(&client, template).await?;
    if name.contains(':') {
        if builds.iter().any(|(build, _)| build.tags.contains_key(tag)) {
            return untag(&client, builds, &[tag.into()]).await.map(|()| StatusCode::NO_CONTENT);
        }
        builds.retain(|(build, _)| build.id == tag);
    }
    for (build, _) in &builds {
        client
            .remove_snapshot(&build.snapshot())
            .await
            .or_else(|error| if error.code() == Some(ErrorCode::NotFound) { Ok(()) } else { Err(error) })?;
    }
    if builds.is_empty() { Err(no_such_template(&name)) } else { Ok(StatusCode::NO_CONTENT) }
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub async fn assign_tags(
    State(gateway): Shared,
    request: Request,
) -> Result<(StatusCode, Json<Value>), E2bError> {
    let (Tagging { name, tags }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    tags.iter().try_for_each(|tag| check_word(tag))?;
    let client = gateway.for_operations().await?;
    let build = find_build(&client, &name).await?.ok_or_else(|| no_such_template(&name))?;
    build.tag(&gateway, &client, &tags).await?;
    Ok((StatusCode::CREATED, Json(json!({ "tags": tags, "buildID": build.id }))))
}

pub async fn remove_tags(State(gateway): Shared, request: Request) -> Result<StatusCode, E2bError> {
    let (Tagging { name, tags }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let client = gateway.for_operations().await?;
    let _alone = gateway.noting.lock().await;
    let builds = Some(builds_of(&client, split(&name).0).await?).filter(|builds| !builds.is_empty());
    untag(&client, builds.ok_or_else(|| no_such_template(&name))?, &tags)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub async fn list_tags(
    State(gateway): Shared,
    Path(name): Path<String>,
) -> Result<Json<Vec<Value>>, E2bError> {
    let builds = Some(builds_of(&gateway.for_operations().await?, split(&name).0).await?)
        .filter(|builds| !builds.is_empty());
    let mut listed = Vec::new();
    for (build, _) in builds.ok_or_else(|| no_such_template(&name))? {
        listed.extend(
            build
                .tags
                .iter()
                .map(|(tag, ms)| json!({ "tag": tag, "buildID": build.id, "createdAt": date(*ms as i64) })),
        );
    }
    Ok(Json(listed))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

fn describe_snapshot(template: &str, tags: &[String]) -> Value {
    let names: Vec<_> = tags.iter().map(|tag| format!("{template}:{tag}")).collect();
    json!({ "snapshotID": names.first(), "names": names })
}

pub async fn create_snapshot(
    State(gateway): Shared,
    Path(id): Path<String>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), E2bError> {
    let (Filter { name, .. }, _share) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let (client, session, record) = look_up(&gateway, &id).await?;
    if !session.system {
        return Err(needs_image("snapshots"));
    }
    let (template, tags) = read_names(&name.map_or_else(|| secret(20), Ok)?, Vec::new())?;
    let build =
        Build { template, id: new_build_id()?, is_of_sandbox: true, setup: record.setup, ..Build::default() };
    build.save(&client, &id).await.map_err(ended)?;
    build.tag(&gateway, &client, &tags).await?;
    Ok((StatusCode::CREATED, Json(describe_snapshot(&build.template, &tags))))
}

/// Newest first.
pub async fn list_snapshots(State(gateway): Shared, uri: Uri) -> Result<Response, E2bError> {
    let Filter { sandbox, name, limit, next_token } = query(&uri)?;
    let place = |snapshot: &SnapshotInfo| format!("{:016}{}", snapshot.created_ms, snapshot.snapshot);
    let mut found = builds(&gateway.for_operations().await?).await?;
    found.reverse();
    found.retain(|(build, snapshot)| {
        let has_name = |name: &String| {
            split(name).0 == build.template && (!name.contains(':') || build.tags.contains_key(split(name).1))
        };
        build.is_of_sandbox
            && !build.tags.is_empty()
            && (sandbox.is_none() || sandbox == snapshot.session)
            && name.as_ref().is_none_or(has_name)
            && next_token.as_ref().is_none_or(|last| place(snapshot) < *last)
    });
    let limit = limit.unwrap_or(PAGE).max(1);
    let next = (found.len() > limit).then(|| [("x-next-token", place(&found[limit - 1].1))]);
    let describe = |(build, _): &(Build, _)| {
        describe_snapshot(&build.template, &Vec::from_iter(build.tags.keys().cloned()))
    };
    Ok((next, Json(found.iter().take(limit).map(describe).collect::<Vec<_>>())).into_response())
}
