//! Creating a sandbox: which session a request means.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::control::{MAX_BODY_BYTES, USUAL_TIMEOUT_S, find, millis, put_away, with_tokens};
use super::creation::{self, Creates};
use super::error::E2bError;
use super::network::{Network, is_given};
use super::programs::{Shell, see_to_start};
use super::sandbox::{HOME, Idempotency, RECORD, ROOT, Record, Setup, USER, read_json, secret};
use super::templates::{Base, USUAL_TEMPLATES};
use crate::front::http::gateway::Shared;
use crate::front::http::port_names::domain;
use crate::protocol::{Info, Limits, SessionOptions};

/// Files in a plain session count as memory, so this leaves room for a file of 1 GB.
const LEAST_MEMORY_MB: u64 = 1536;
const LEAST_PIDS: u64 = 512;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct New {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    cpu_count: Option<f64>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Value,
    paused_retention_seconds: Value,
    mcp: Value,
    iam: Value,
    volume_mounts: Value,
}

impl New {
    /// What would be dropped in silence must be refused.
    fn check_served(&self) -> Result<(), E2bError> {
        let asked = [
            (&self.mcp, "the MCP gateway"),
            (&self.iam, "identity tokens"),
            (&self.volume_mounts, "volumes"),
            (&self.paused_retention_seconds, "a sandbox's own retention; the operator sets system.keep_ms"),
        ];
        asked
            .into_iter()
            .find(|(asked, _)| is_given(asked))
            .map_or(Ok(()), |(_, what)| Err(E2bError::not_served(what)))
    }
}

/// For a system session.
pub fn limits(setup: &Setup, Info { defaults, ceilings, .. }: &Info) -> Limits {
    let usual = |default: Option<u64>, least, ceiling: Option<u64>| default.max(Some(least)).min(ceiling);
    Limits {
        memory_mb: setup.memory_mb.or(usual(defaults.memory_mb, LEAST_MEMORY_MB, ceilings.memory_mb)),
        disk_mb: setup.disk_mb,
        pids: usual(defaults.pids, LEAST_PIDS, ceilings.pids),
        cpus: setup.cpu_count,
        wall_ms: ceilings.wall_ms,
        output_bytes: ceilings.output_bytes,
        ..Limits::default()
    }
}

pub fn variables() -> [(String, String); 2] {
    [("E2B_SANDBOX", "true"), ("NSCELL_DIALECT", "e2b")].map(|(name, value)| (name.into(), value.into()))
}

/// It starts as root, since its user may have yet to be made.
fn as_system(options: &SessionOptions, record: &Record) -> SessionOptions {
    let cwd = record.setup.folder_of(record.setup.user());
    let notes = [(RECORD.into(), record.note())].into();
    SessionOptions { system: true, user: Some(ROOT.into()), cwd: Some(cwd), notes, ..options.clone() }
}

fn as_plain(mut options: SessionOptions, mut record: Record, info: &Info) -> SessionOptions {
    if !options.env.contains_key("HOME") {
        // What pip installs must go where the session's Python looks, which started in the usual home.
        record.env =
            [("HOME".into(), HOME.into()), ("PYTHONUSERBASE".into(), "/home/sandbox/.local".into())].into();
    }
    // A full disk is a kinder end than a lack of memory.
    options.limits.disk_mb =
        options.limits.memory_mb.map(|mb| (mb / 4 * 3).max(1)).min(info.ceilings.disk_mb);
    let notes = [(RECORD.into(), record.note())].into();
    SessionOptions { cwd: Some(HOME.into()), writable_root: true, user_account: true, notes, ..options }
}

pub async fn create(
    State(gateway): Shared,
    Extension(creates): Extension<Arc<Creates>>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), E2bError> {
    let headers = request.headers().clone();
    let domain = domain(&headers);
    let deadline = creation::deadline(&headers);
    let (mut new, _share): (New, _) = read_json(&gateway, request, MAX_BODY_BYTES).await?;
    let idempotency = Idempotency::of(&headers, &new)?;
    new.check_served()?;
    let mut network = new.network.take().unwrap_or_default();
    network.internet = new.internet;
    let destinations = network.list()?;
    let client = gateway.for_operations().await?;
    let _alone;
    if let Some(idempotency) = &idempotency {
        _alone = creates.lock(idempotency).await;
        if let Some((session, record)) = idempotency.find(&client).await? {
            return Ok((StatusCode::CREATED, Json(with_tokens(&session, &record, &domain))));
        }
    }
    let info = client.quick_info().await?;
    let template = new.template.unwrap_or(USUAL_TEMPLATES[0].into());
    let Base { environment, mut setup, is_image, is_snapshot } =
        Base::find(&gateway, &client, &info, &template).await?;
    (setup.memory_mb, setup.cpu_count) =
        (new.memory_mb.or(setup.memory_mb), new.cpu_count.or(setup.cpu_count));
    setup.env.extend(new.env_vars.into_iter().flatten());
    let env = std::mem::take(&mut setup.env).into_iter().chain(variables()).collect();
    let record = Record {
        token: secret(64)?,
        metadata: new.metadata.unwrap_or_default(),
        public: network.allow_public_traffic.unwrap_or(!gateway.common.access.needs_a_key()),
        internet: network.has_internet(),
        network: network.describe(),
        host_mask: network.mask_request_host,
        pauses_at_end: new.auto_pause == Some(true),
        resumes_when_used: new.auto_resume["enabled"] == true,
        template,
        idempotency,
        setup,
        ..Record::default()
    };
    let label = record.metadata.get("label").or(record.metadata.get("name")).unwrap_or(&record.template);
    let options = SessionOptions {
        label: Some(format!("{label:.64}")),
        environment,
        limits: limits(&record.setup, &info),
        env,
        network: Some(destinations),
        lifetime_ms: Some(millis(new.timeout.unwrap_or(USUAL_TIMEOUT_S))),
        pause_at_end: record.pauses_at_end.then(|| put_away(&record, new.auto_pause_memory)),
        ..SessionOptions::default()
    };
    let system = match is_image {
        true => Some(creates.open(&gateway, &as_system(&options, &record), deadline).await),
        false => None,
    };
    // If the caller hangs up before it has the id, this closes the session.
    let opened = match system {
        Some(Ok(opened)) => {
            Shell { client: &client, id: opened.id() }.add_user(USER).await?;
            client.set_user(opened.id(), record.setup.user()).await.map(|_| opened)?
        }
        // Where the tenant or the host can have no system session, an image still makes a sandbox without root.
        Some(Err(fault))
            if is_snapshot
                || ![StatusCode::FORBIDDEN, StatusCode::INTERNAL_SERVER_ERROR].contains(&fault.status) =>
        {
            return Err(fault);
        }
        refused => {
            if let Some(Err(fault)) =
                refused.filter(|it| it.as_ref().is_err_and(|fault| fault.status.is_server_error()))
            {
                eprintln!("nscell: warning: a sandbox of {} has no root: {}", gateway.tenant, fault.message);
            }
            creates.open(&gateway, &as_plain(options, record, &info), deadline).await?
        }
    };
    let (session, record) = find(&client, opened.id()).await?;
    see_to_start(&gateway, &client, &session, &record).await?;
    opened.detach();
    Ok((StatusCode::CREATED, Json(with_tokens(&session, &record, &domain))))
}
