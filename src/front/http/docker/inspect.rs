//! A container as Docker describes it.

use serde_json::{Map, Value, json};

use super::container::Container;
use super::create::HOSTNAME;
use super::networks;
use super::record::{Phase, Record, State};
use crate::front::clock::{now_ms, timestamp};

/// Go's zero time stands for never.
fn time(ms: u64) -> String {
    if ms == 0 { "0001-01-01T00:00:00Z".into() } else { timestamp(ms * 1_000_000) }
}

fn mounts(record: &Record) -> Value {
    let mount = |mount: &crate::protocol::Mount| {
        let mode = if mount.read_only { "ro" } else { "rw" };
        json!({ "Type": "bind", "Source": mount.source, "Destination": mount.target, "Mode": mode, "RW": !mount.read_only })
    };
    record.mounts.iter().map(mount).collect()
}

fn network_mode(record: &Record) -> Value {
    record
        .host_config
        .get("NetworkMode")
        .filter(|mode| mode.as_str().is_some_and(|mode| !mode.is_empty()))
        .cloned()
        .unwrap_or("default".into())
}

/// No address leads from the host to a container, so none is given.
fn joined(record: &Record) -> Map<String, Value> {
    let usual = if network_mode(record) == "none" { "none" } else { "bridge" };
    let own = record.networks.iter().map(|(network, names)| (network.name.as_str(), json!(names)));
    let all = own.chain(record.networks.is_empty().then_some((usual, Value::Null)));
    all.map(|(name, aliases)| {
        (
            name.into(),
            json!({ "NetworkID": networks::id_of(name), "Aliases": aliases, "IPAddress": "", "Gateway": "" }),
        )
    })
    .collect()
}

pub fn in_full(container: &Container) -> Value {
    let record = &container.record;
    let state = container.now();
    let argv = record.config.argv();
    let mut ports: Map<_, _> = record
        .config
        .program
        .settings
        .exposed_ports
        .keys()
        .filter(|_| state.is_up())
        .map(|port| (port.clone(), Value::Null))
        .collect();
    for (inner, _) in &state.ports {
        let outer = state.ports.iter().filter(|(port, _)| port == inner);
        ports.insert(
            format!("{inner}/tcp"),
            outer.map(|(_, outer)| json!({ "HostIp": "127.0.0.1", "HostPort": outer.to_string() })).collect(),
        );
    }
    let mut config = json!(record.config);
    let mut host_config = record.host_config.clone();
    config["Hostname"] = HOSTNAME.into();
    host_config.insert("NetworkMode".into(), network_mode(record));
    // The Python SDK reads a container's output only if its log driver is one that it knows.
    host_config.insert("LogConfig".into(), json!({ "Type": "json-file", "Config": {} }));
    let mut status = json!({
        "Status": state.phase,
        "Running": state.is_up(),
        "Paused": state.phase == Phase::Paused,
        "Restarting": false,
        "OOMKilled": state.out_of_memory,
        "Dead": false,
        "Pid": state.pid,
        "ExitCode": state.exit_code,
        "Error": state.error,
        "StartedAt": time(state.started_ms),
        "FinishedAt": time(state.finished_ms),
    });
    state.health.into_iter().for_each(|health| status["Health"] = health);
    json!({
        "Id": record.id,
        "Created": time(record.created_ms),
        "Path": argv.first(),
        "Args": argv.get(1..),
        "State": status,
        "Image": record.image_id,
        "Name": format!("/{}", state.name),
        "RestartCount": 0,
        "Driver": "overlay",
        "Platform": "linux",
        "HostConfig": host_config,
        "Mounts": mounts(record),
        "Config": config,
        "NetworkSettings": { "IPAddress": "", "Ports": ports, "Networks": joined(record) },
    })
}

fn in_words(state: &State) -> String {
    let since =
        |ms: u64| indicatif::HumanDuration(std::time::Duration::from_millis(now_ms().saturating_sub(ms)));
    let health = state
        .health
        .as_ref()
        .and_then(|health| health["Status"].as_str())
        .map(|status| format!(" ({}{status})", if status == "starting" { "health: " } else { "" }));
    match state.phase {
        Phase::Created => "Created".into(),
        Phase::Running => format!("Up {}{}", since(state.started_ms), health.unwrap_or_default()),
        Phase::Paused => format!("Up {} (Paused)", since(state.started_ms)),
        Phase::Exited | Phase::Removed => {
            format!("Exited ({}) {} ago", state.exit_code, since(state.finished_ms))
        }
    }
}

pub fn in_short(container: &Container) -> Value {
    let record = &container.record;
    let state = container.now();
    let port = |(inner, outer): &(u16, u16)| json!({ "IP": "127.0.0.1", "PrivatePort": inner, "PublicPort": outer, "Type": "tcp" });
    json!({
        "Id": record.id,
        "Names": [format!("/{}", state.name)],
        "Image": record.config.image,
        "ImageID": record.image_id,
        "Command": record.config.argv().join(" "),
        "Created": record.created_ms / 1000,
        "Ports": Value::from_iter(state.ports.iter().map(port)),
        "Labels": record.config.program.settings.labels,
        "State": state.phase,
        "Status": in_words(&state),
        "HostConfig": { "NetworkMode": network_mode(record) },
        "NetworkSettings": { "Networks": joined(record) },
        "Mounts": mounts(record),
    })
}
