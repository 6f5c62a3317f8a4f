//! Networks, in which a user's containers reach each other by name. Each is a group of sessions.

use axum::body::Body;
use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::account::Account;
use super::error::{DockerError, Reply};
use super::query::{self, Query, created, read_json, status};
use super::record::Network;
use crate::hash::hash;
use crate::sys::lock::lock;

const BUILT_IN: [&str; 2] = ["bridge", "none"];
const MAX_NETWORKS: usize = 1024;
const MAX_BYTES: usize = 16 << 10;

pub fn id_of(name: &str) -> String {
    hash(format!("network {name}"))
}

fn all(account: &Account) -> Vec<Network> {
    let built_in = BUILT_IN.map(|name| Network { name: name.into(), ..Network::default() });
    built_in.into_iter().chain(lock(&account.networks).values().cloned()).collect()
}

/// By its name, or the start of its id.
pub fn find(account: &Account, wanted: &str) -> Result<Network, DockerError> {
    let all = all(account);
    let found = all
        .iter()
        .find(|each| each.name == wanted)
        .or_else(|| all.iter().find(|each| id_of(&each.name).starts_with(wanted)));
    found.cloned().ok_or_else(|| {
        DockerError::new(StatusCode::NOT_FOUND, format_args!("network {wanted:.300} not found"))
    })
}

/// Its running containers, by id.
fn members(account: &Account, network: &Network) -> Map<String, Value> {
    let mut containers = account.containers();
    containers.retain(|each| {
        each.now().is_up() && each.record.networks.iter().any(|(joined, _)| joined.name == network.name)
    });
    containers.iter().map(|each| (each.record.id.clone(), json!({ "Name": each.now().name }))).collect()
}

pub fn describe(account: &Account, network: &Network) -> Value {
    let mut about = json!(network);
    (about["Id"], about["Containers"]) = (id_of(&network.name).into(), members(account, network).into());
    (about["Scope"], about["Driver"]) =
        ("local".into(), if network.name == "none" { "null" } else { "bridge" }.into());
    (about["IPAM"], about["Options"]) = (json!({ "Driver": "default", "Config": [] }), json!({}));
    about
}

pub fn list(account: &Account, query: &Query) -> Reply {
    let filters = query.filters(&["id", "label", "name"])?;
    let is_wanted = |each: &&Network| {
        filters.matches("name", &each.name)
            && filters.have_labels(&each.labels)
            && filters.any("id", |id| id_of(&each.name).starts_with(id))
    };
    query::json(Value::from_iter(all(account).iter().filter(is_wanted).map(|each| describe(account, each))))
}

pub async fn create(account: &Account, body: Body) -> Reply {
    let given: Value = read_json(body).await?;
    let network: Network = serde_json::from_value(given.clone()).map_err(DockerError::invalid)?;
    let name = network.name.clone();
    let mut networks = lock(&account.networks);
    if given["Driver"].as_str().is_some_and(|driver| !["", "bridge", "default"].contains(&driver)) {
        return Err(DockerError::invalid("nscell has only the network driver bridge"));
    } else if name.is_empty()
        || json!(network).to_string().len() > MAX_BYTES
        || networks.len() >= MAX_NETWORKS
    {
        return Err(DockerError::invalid(format_args!(
            "a user may have {MAX_NETWORKS} networks, each with a name and up to 16 KiB of labels"
        )));
    } else if networks.contains_key(&name) || ["bridge", "default", "host", "none"].contains(&name.as_str()) {
        return Err(DockerError::conflict(format_args!("network with name {name} already exists")));
    }
    networks.insert(name.clone(), network);
    let has_addresses = given["IPAM"]["Config"].as_array().is_some_and(|blocks| !blocks.is_empty());
    let warning =
        if has_addresses { "its addresses are left out: containers reach each other by name" } else { "" };
    created(json!({ "Id": id_of(&name), "Warning": warning }))
}

pub fn remove(account: &Account, wanted: &str) -> Reply {
    let network = find(account, wanted)?;
    if !members(account, &network).is_empty() || lock(&account.networks).remove(&network.name).is_none() {
        return Err(DockerError::new(
            StatusCode::FORBIDDEN,
            format_args!("network {} has active endpoints, or is built in", network.name),
        ));
    }
    status(StatusCode::NO_CONTENT)
}
