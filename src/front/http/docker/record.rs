//! What is known of a container. It is noted on its session, so it outlives the gateway.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::error::DockerError;
use super::host_config::HostConfig;
use crate::config::image::{ImageConfig, or_default};
use crate::protocol::{Mount, SessionInfo};

pub const RECORD_NOTE: &str = "docker";
pub const STATE_NOTE: &str = "docker_state";
pub const VERSION: u32 = 1;

/// Docker's `Config`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub image: String,
    #[serde(deserialize_with = "or_default")]
    pub hostname: String,
    #[serde(deserialize_with = "or_default")]
    pub attach_stdin: bool,
    #[serde(deserialize_with = "or_default")]
    pub attach_stdout: bool,
    #[serde(deserialize_with = "or_default")]
    pub attach_stderr: bool,
    #[serde(deserialize_with = "or_default")]
    pub tty: bool,
    #[serde(deserialize_with = "or_default")]
    pub open_stdin: bool,
    #[serde(deserialize_with = "or_default")]
    pub stdin_once: bool,
    #[serde(deserialize_with = "or_default")]
    pub network_disabled: bool,
    pub stop_timeout: Option<i64>,
    #[serde(flatten)]
    pub program: ImageConfig,
}

impl Config {
    pub fn argv(&self) -> Vec<String> {
        let settings = &self.program.settings;
        settings.entrypoint.iter().chain(&settings.cmd).flatten().cloned().collect()
    }
}

/// What never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    pub created_ms: u64,
    pub image_id: String,
    pub config: Config,
    /// As the client sent it.
    pub host_config: Map<String, Value>,
    /// Each port of the container that is published, with the host's. For 0, any free one is taken.
    pub ports: Vec<(u16, u16)>,
    pub mounts: Vec<Mount>,
    /// Each of its networks, with its names there.
    pub networks: Vec<(Network, Vec<String>)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Network {
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub internal: bool,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Created,
    Running,
    Paused,
    Exited,
    Removed,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub name: String,
    pub phase: Phase,
    pub exit_code: i32,
    pub out_of_memory: bool,
    /// Why it ended, if its program did not end by itself.
    pub error: String,
    pub started_ms: u64,
    pub finished_ms: u64,
    /// How often it has ended.
    pub ends: u64,
    /// The number and the pid of its main process.
    pub process: u64,
    pub pid: i32,
    /// As [`Record::ports`], while it runs.
    pub ports: Vec<(u16, u16)>,
    #[serde(skip)]
    pub health: Option<Value>,
}

impl State {
    pub fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Paused)
    }
}

impl Record {
    /// The folders that stand in for volumes without a name, and for `--tmpfs`.
    pub fn volumes(&self) -> Result<Vec<String>, DockerError> {
        let (_, mut folders) = HostConfig::read(&self.host_config)?.mounts()?;
        folders.extend(self.config.program.settings.volumes.keys().cloned());
        Ok(folders)
    }

    /// Absent unless the session is a container.
    pub fn of(session: &SessionInfo) -> Option<(Self, State)> {
        let record: Self = serde_json::from_str(session.notes.get(RECORD_NOTE)?).ok()?;
        (record.version == VERSION)
            .then_some((record, serde_json::from_str(session.notes.get(STATE_NOTE)?).ok()?))
    }

    pub fn removes_itself(&self) -> bool {
        self.host_config.get("AutoRemove") == Some(&Value::Bool(true))
    }
}

/// A command may also be one word.
pub fn words<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::String(word) => Ok(vec![word]),
        other => or_default(other).map_err(serde::de::Error::custom),
    }
}
