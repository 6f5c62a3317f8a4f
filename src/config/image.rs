//! What an image says about its programs. The names are OCI's.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// An OCI image's `config`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    /// Each as `NAME=VALUE`.
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    #[serde(flatten)]
    pub settings: ImageSettings,
}

impl ImageConfig {
    /// What no program could be given is left out.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs =
            self.env.iter().filter(|pair| !pair.contains('\0')).filter_map(|pair| pair.split_once('='));
        pairs.filter(|(name, _)| !name.is_empty()).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// The part of that beyond the user, the folder and the variables.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageSettings {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub exposed_ports: Map<String, Value>,
    #[serde(deserialize_with = "or_default")]
    pub volumes: Map<String, Value>,
    pub stop_signal: Option<String>,
    pub healthcheck: Option<Value>,
    #[serde(deserialize_with = "or_default")]
    pub on_build: Vec<String>,
}

/// Programs in Go write `null` for an empty list or map.
pub fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
