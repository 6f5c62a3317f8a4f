//! From a client's settings and an image to a container.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::account::Account;
use super::container::Container;
use super::error::{DockerError, Reply};
use super::host_config::{HostConfig, refuse};
use super::image::{self, check_platform};
use super::query::{Query, created, read_json, streamed};
use super::record::{Config, Network, RECORD_NOTE, Record, STATE_NOTE, State, VERSION, words};
use crate::client::{Client, Session};
use crate::config::image::{ImageConfig, or_default};
use crate::config::network::Host;
use crate::front::clock::now_ms;
use crate::hash::random;
use crate::protocol::{PutAway, SessionOptions, Unpack};
use crate::sys::lock::lock;

/// The name that every jail has for itself.
pub const HOSTNAME: &str = "sandbox";
/// Clients give up after a minute of silence. So while a container waits for room, its reply comes a space at a time.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    #[serde(default, deserialize_with = "or_default")]
    host_config: Map<String, Value>,
    #[serde(default)]
    networking_config: Value,
    #[serde(flatten)]
    config: Map<String, Value>,
}

/// What the client has left out comes from the image, by Docker's rules.
pub fn merge(own: ImageConfig, image: ImageConfig) -> ImageConfig {
    let or = |own: String, other| if own.is_empty() { other } else { own };
    let is_own =
        |pair: &String| own.env.iter().any(|given| given.split('=').next() == pair.split('=').next());
    let mut env: Vec<_> = own.env.iter().filter(|pair| pair.contains('=')).cloned().collect();
    env.extend(image.env.into_iter().filter(|pair| !is_own(pair)));
    let given = own.settings;
    let mut settings = image.settings;
    if given.entrypoint.as_ref().is_some_and(|words| !words.is_empty()) {
        settings.cmd = None;
    }
    settings.cmd = given.cmd.filter(|words| !words.is_empty()).or(settings.cmd);
    settings.entrypoint = given.entrypoint.or(settings.entrypoint).filter(|words| words != &[""]);
    settings.labels.extend(given.labels);
    settings.exposed_ports.extend(given.exposed_ports);
    settings.volumes.extend(given.volumes);
    settings.stop_signal = given.stop_signal.filter(|name| !name.is_empty()).or(settings.stop_signal);
    if let Some(Value::Object(check)) = given.healthcheck {
        let merged = settings
            .healthcheck
            .insert(settings.healthcheck.clone().filter(Value::is_object).unwrap_or(json!({})));
        check
            .into_iter()
            .filter(|(_, value)| !value.is_null() && value != 0 && *value != json!([]))
            .for_each(|(key, value)| merged[key] = value);
    }
    ImageConfig {
        user: or(own.user, image.user),
        working_dir: or(own.working_dir, image.working_dir),
        env,
        settings,
    }
}

pub fn read_config(mut given: Map<String, Value>) -> Result<Config, DockerError> {
    for name in ["Cmd", "Entrypoint"] {
        if let Some(value) = given.get_mut(name).filter(|value| value.is_string()) {
            *value = json!(words(value.take()).map_err(DockerError::invalid)?);
        }
    }
    serde_json::from_value(given.into())
        .map_err(|error| DockerError::invalid(format_args!("the body is malformed: {error:.300}")))
}

/// The networks that a container joins, each with its names there.
type Joined = Vec<(Network, Vec<String>)>;

/// Also says whether it may reach anything outside.
fn networks(
    account: &Account,
    mode: &str,
    endpoints: &Value,
    names: [&str; 2],
) -> Result<(Joined, bool), DockerError> {
    let endpoints = endpoints["EndpointsConfig"].as_object().cloned().unwrap_or_default();
    let mode = Some(mode).filter(|mode| endpoints.is_empty() || !["", "default"].contains(mode));
    let mut joined = Joined::new();
    let mut is_open = false;
    for wanted in endpoints.keys().map(String::as_str).chain(mode) {
        match wanted {
            "" | "default" | "bridge" => is_open = true,
            "none" => return Ok((Vec::new(), false)),
            _ if wanted == "host" || wanted.starts_with("container:") => {
                return Err(refuse(format_args!("--network {wanted:.100} (NetworkMode)")));
            }
            _ => {
                let network = super::networks::find(account, wanted)?;
                let endpoint = endpoints.get(wanted).unwrap_or(&Value::Null);
                if ["IPv4Address", "IPv6Address"]
                    .iter()
                    .any(|key| endpoint["IPAMConfig"][key].as_str().is_some_and(|text| !text.is_empty()))
                {
                    return Err(DockerError::invalid(
                        "nscell gives a container no fixed address; containers reach each other by name",
                    ));
                }
                if endpoint["Links"].as_array().is_some_and(|links| !links.is_empty()) {
                    return Err(DockerError::invalid(
                        "nscell does not support the setting Links; use an alias",
                    ));
                }
                let aliases = endpoint["Aliases"].as_array().into_iter().flatten().filter_map(Value::as_str);
                let is_name =
                    |name: &&str| matches!(name.parse(), Ok(host @ Host::Name(_)) if !host.is_loopback());
                is_open |= !network.internal;
                if !joined.iter().any(|(other, _)| other.name == network.name) {
                    joined.push((network, aliases.chain(names).filter(is_name).map(Into::into).collect()));
                }
            }
        }
    }
    Ok((joined, is_open))
}

pub async fn create(account: Arc<Account>, query: Query, body: Body) -> Reply {
    let mut creating = Box::pin(carry_out(account, query, read_json(body).await?));
    if let Ok(reply) = timeout(LONGEST_SILENCE, &mut creating).await {
        return created(reply?);
    }
    let drip = stream::unfold(Some(creating), async |creating| {
        let mut creating = creating?;
        Some(match timeout(LONGEST_SILENCE / 2, &mut creating).await {
            Ok(reply) => (reply.map(|reply| reply.to_string().into()), None),
            Err(_) => (Ok(b" ".into()), Some(creating)),
        })
    });
    let mut response = streamed("application/json", drip)?;
    *response.status_mut() = StatusCode::CREATED;
    Ok(response)
}

async fn carry_out(account: Arc<Account>, query: Query, request: Request) -> Result<Value, DockerError> {
    let daemon = &account.daemon;
    let mut config = read_config(request.config)?;
    let mut host = HostConfig::read(&request.host_config)?;
    check_platform(&query)?;
    let id = random().map_err(DockerError::internal)?;
    let name = query
        .get("name")
        .map_or_else(|| format!("nscell_{id:.12}"), |name| name.trim_start_matches('/').into());
    account.claim_name(&name, |_| {})?;
    let image = image::find(daemon, &config.image).await?;
    config.program = merge(config.program, image.config());
    if config.argv().is_empty() {
        return Err(DockerError::invalid("no command specified"));
    } else if !config.hostname.is_empty() && config.hostname != HOSTNAME {
        host.warnings.push(format!("Hostname is left out: every container is called {HOSTNAME}"));
    }
    let (networks, is_open) =
        networks(&account, &host.network_mode, &request.networking_config, [&name, &id[..12]])?;
    let (mounts, _) = host.mounts()?;
    let is_cut_off = config.network_disabled || host.network_mode == "none";
    let ports = if is_cut_off { Vec::new() } else { host.ports(&config.program.settings.exposed_ports)? };
    let host_config = request.host_config;
    let record = Record {
        version: VERSION,
        id,
        created_ms: now_ms(),
        image_id: image.id(),
        config,
        host_config,
        ports,
        mounts,
        networks,
    };
    let state = State { name: name.clone(), ..State::default() };

    let program = &record.config.program;
    let mut env = program.variables();
    env.entry("HOSTNAME".into()).or_insert(HOSTNAME.into());
    let groups =
        record.networks.iter().map(|(network, names)| (format!("docker {}", network.name), names.clone()));
    let options = SessionOptions {
        system: true,
        environment: Some(image.snapshot.clone()),
        user: Some(program.user.clone()).filter(|user| !user.is_empty()),
        cwd: Some(program.working_dir.clone()).filter(|folder| !folder.is_empty()),
        env,
        limits: host.limits(daemon.settings.memory_mb, &daemon.connected().await?.info.ceilings)?,
        label: Some(name.clone()),
        open_network: is_open && !is_cut_off,
        groups: groups.filter(|_| !is_cut_off).collect(),
        mounts: record.mounts.clone(),
        lifetime_ms: Some(daemon.settings.idle.as_millis() as u64),
        pause_at_end: (!record.removes_itself()).then_some(PutAway::Now),
        notes: BTreeMap::from([
            (RECORD_NOTE.into(), json!(record).to_string()),
            (STATE_NOTE.into(), json!(state).to_string()),
        ]),
        ..SessionOptions::default()
    };
    let options = &options;
    let session = daemon.with_room(async |client: Client| Session::open(&client, options).await).await?;
    for path in record.volumes()? {
        let client = session.client().clone().with_file_user(Some("0"));
        let owner = options.user.clone();
        client
            .write_archive(session.id(), &Unpack { path, make_folders: true, owner, ..Unpack::default() })?
            .finish()
            .await?;
    }
    let reply = json!({ "Id": record.id, "Warnings": host.warnings });
    lock(&account.networks)
        .extend(record.networks.iter().map(|(network, _)| (network.name.clone(), network.clone())));
    let container = Container::new(daemon.clone(), session.id().into(), record, state);
    account.claim_name(&name, |all| all.push(container))?;
    session.detach();
    Ok(reply)
}
