//! Asking for a template's build, and following it. The gateway carries it out, so a build ends with the gateway.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::builder::{Builder, Log, Recipe};
use super::control::MAX_BODY_BYTES;
use super::creation::Creates;
use super::error::E2bError;
use super::sandbox::{Setup, date, query, read_json};
use super::templates::{Build, new_build_id, read_names};
use super::uploads::Uploads;
use crate::front::http::gateway::Shared;
use crate::sys::lock::lock;

/// For each tenant. The oldest that is not under way makes room.
const MAX_KNOWN: usize = 256;
const MAX_UNDER_WAY: usize = 64;
const LOG_PAGE: usize = 100;
/// A session's disk is its own, whatever its image holds. One that needs less than this gets the usual.
const USUAL_DISK_MB: u64 = 10_240;

#[derive(Default)]
pub struct Builds(Mutex<VecDeque<Arc<Job>>>);

struct Job {
    build: Build,
    tags: Vec<String>,
    log: Log,
    progress: Mutex<Progress>,
}

#[derive(Clone, PartialEq)]
enum Progress {
    Waiting,
    Building,
    Ready,
    /// With the step and the cause.
    Failed(String, String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wanted {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    min_free_disk_mb: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    logs_offset: Option<usize>,
}

type Known = Extension<Arc<Builds>>;

impl Builds {
    fn find(&self, id: &str) -> Result<Arc<Job>, E2bError> {
        let found = lock(&self.0).iter().find(|job| job.build.id == id).cloned();
        found.ok_or_else(|| {
            E2bError::not_found("no such build; none outlives the gateway, though its template does")
        })
    }
}

pub async fn register(
    State(gateway): Shared,
    Extension(builds): Known,
    request: Request,
) -> Result<(StatusCode, Json<Value>), E2bError> {
    let (wanted, _share): (Wanted, _) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let (template, tags) =
        read_names(&wanted.name.or(wanted.alias).unwrap_or_default(), wanted.tags.unwrap_or_default())?;
    let disk_mb =
        wanted.min_free_disk_mb.map(|mb| mb.saturating_add(mb / 16)).filter(|mb| *mb > USUAL_DISK_MB);
    let setup =
        Setup { memory_mb: wanted.memory_mb, cpu_count: wanted.cpu_count, disk_mb, ..Setup::default() };
    let build = Build { template, id: new_build_id()?, setup, ..Build::default() };
    let names = [&build.template];
    let answer = json!({ "templateID": names[0], "buildID": build.id, "public": false, "names": names, "aliases": names, "tags": tags });
    let mut known = lock(&builds.0);
    if known.len() >= MAX_KNOWN {
        known
            .iter()
            .position(|job| *lock(&job.progress) != Progress::Building)
            .map(|oldest| known.remove(oldest));
    }
    known.push_back(Job { build, tags, log: Log::default(), progress: Progress::Waiting.into() }.into());
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

pub async fn start(
    State(gateway): Shared,
    (Extension(builds), Extension(uploads), Extension(creates)): (
        Known,
        Extension<Arc<Uploads>>,
        Extension<Arc<Creates>>,
    ),
    Path((_, id)): Path<(String, String)>,
    request: Request,
) -> Result<StatusCode, E2bError> {
    let ((mut recipe, share), job): ((Recipe, _), _) =
        (read_json(&gateway, request, MAX_BODY_BYTES).await?, builds.find(&id)?);
    recipe.take_archives(&uploads)?;
    let known = lock(&builds.0);
    if known.iter().filter(|job| *lock(&job.progress) == Progress::Building).count() >= MAX_UNDER_WAY {
        return Err(E2bError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format_args!("a tenant may have {MAX_UNDER_WAY} builds under way"),
        ));
    } else if *lock(&job.progress) != Progress::Waiting {
        return Err(E2bError::new(StatusCode::CONFLICT, "that build has been started"));
    }
    *lock(&job.progress) = Progress::Building;
    tokio::spawn(async move {
        let mut builder =
            Builder { gateway: &gateway, creates: &creates, log: &job.log, step: String::new() };
        let built = builder.build(job.build.clone(), &job.tags, recipe).await;
        *lock(&job.progress) =
            built.map_or_else(|fault| Progress::Failed(builder.step, fault.message), |()| Progress::Ready);
        drop(share);
    });
    Ok(StatusCode::ACCEPTED)
}

pub async fn status(
    Extension(builds): Known,
    Path((_, id)): Path<(String, String)>,
    uri: Uri,
) -> Result<Json<Value>, E2bError> {
    let (job, Page { logs_offset }) = (builds.find(&id)?, query(&uri)?);
    // In this order, a build that has ended has all of its lines.
    let progress = lock(&job.progress).clone();
    let lines = job.log.page(logs_offset.unwrap_or(0), LOG_PAGE);
    let entries: Vec<_> = lines
        .iter()
        .map(|(ms, line)| json!({ "timestamp": date(*ms as i64), "level": "info", "message": line }))
        .collect();
    let mut answer =
        json!({ "templateID": job.build.template, "buildID": id, "logs": [], "logEntries": entries });
    answer["status"] = json!(match progress {
        Progress::Waiting => "waiting",
        Progress::Building => "building",
        Progress::Ready => "ready",
        Progress::Failed(step, message) => {
            answer["reason"] = json!({ "step": step, "message": message });
            "error"
        }
    });
    Ok(Json(answer))
}
