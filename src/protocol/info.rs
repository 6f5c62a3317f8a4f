//! What a daemon says about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::limits::Limits;
use super::result::Isolation;
use super::tenant::TenantLoad;

/// The result of `info`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Info {
    /// The protocol version.
    pub protocol: u32,
    /// The daemon's version.
    pub version: String,
    /// Time since it started.
    pub uptime_ms: u64,
    /// The runtimes that this host has, or those of the environment that was named.
    pub runtimes: Vec<RuntimeInfo>,
    /// Runtimes that nscell knows and this host lacks.
    pub missing_runtimes: Vec<MissingRuntime>,
    /// The environments that a request can name.
    pub environments: Vec<EnvironmentInfo>,
    /// The folder that they are kept in.
    pub environments_dir: Option<String>,
    /// Where the daemon keeps images.
    pub storage_dir: Option<String>,
    /// Who started the daemon. That user and root may reload it.
    pub owner_uid: u32,
    /// The tenant that the caller counts as.
    pub tenant: String,
    /// The limits of a request that names none.
    pub defaults: Limits,
    /// The most that a request may ask for.
    pub ceilings: Limits,
    /// The largest request frame.
    pub max_request_bytes: u64,
    /// The largest reply frame.
    pub max_reply_bytes: u64,
    /// The layers that every run gets.
    pub isolation: Isolation,
    /// What it is doing now.
    pub load: Load,
    /// Jails built ahead of demand.
    pub pools: Vec<PoolInfo>,
    /// Finished runs by status.
    pub verdicts: BTreeMap<String, u64>,
    /// Error replies by code.
    pub errors: BTreeMap<String, u64>,
    /// All tenants for the operator and the gateway, and for anybody else their own.
    pub tenants: Vec<TenantLoad>,
}

/// A runtime that this host has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RuntimeInfo {
    /// Its name.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// The file endings that mean it, without the dot.
    pub extensions: Vec<String>,
    /// What it says its version is, asked inside a jail. Absent if it did not answer or was not asked.
    pub version: Option<String>,
    /// Whether a compiler runs first.
    pub compiled: bool,
    /// The modules that its warm interpreters import ahead, where they are installed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preload: Vec<String>,
}

impl RuntimeInfo {
    /// The one among `runtimes` that has this name or alias.
    pub(crate) fn find<'a>(runtimes: &'a [Self], name: &str) -> Option<&'a Self> {
        let named = |known: &String| known.eq_ignore_ascii_case(name);
        runtimes.iter().find(|runtime| named(&runtime.name) || runtime.aliases.iter().any(named))
    }
}

/// A file system and variables for programs of any language, made by `nscell env create`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EnvironmentInfo {
    /// Its name.
    pub name: String,
    /// What it was made from: `pypi`, `conda` or `image`.
    pub kind: String,
    /// The version of its Python, if it has one.
    pub python: Option<String>,
    /// Its main packages, with their versions.
    pub packages: BTreeMap<String, String>,
}

impl EnvironmentInfo {
    /// Such as `Python 3.14.0, numpy 2.3.4`.
    pub(crate) fn contents(&self) -> String {
        let python = self.python.iter().map(|version| format!("Python {version}"));
        let packages = self.packages.iter().map(|(name, version)| format!("{name} {version}"));
        python.chain(packages).collect::<Vec<_>>().join(", ")
    }
}

/// A runtime that this host lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MissingRuntime {
    /// Its name.
    pub name: String,
    /// The file endings that mean it, without the dot.
    pub extensions: Vec<String>,
    /// How to get it.
    pub install: String,
}

/// The daemon's load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// How many runs may compute at once.
    pub slots: u64,
    /// Runs in a jail.
    pub running: u64,
    /// Those of them that compute and so hold a slot.
    pub computing: u64,
    /// Runs that wait for their turn.
    pub queued: u64,
    /// Open sessions.
    pub sessions: u64,
    /// Open connections.
    pub connections: u64,
    /// MiB promised to runs and sessions.
    pub memory_reserved_mb: u64,
    /// MiB that can be promised.
    pub memory_budget_mb: u64,
    /// The output of runs and processes that the server holds. It counts against the budget too.
    pub output_bytes: u64,
}

/// Waiting jails of one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolInfo {
    /// `cold`, or the zygote that the jails' interpreters come from.
    pub name: String,
    /// How many are ready.
    pub ready: u64,
}

/// The result of `reload`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reloaded {
    /// Keys of the configuration that have changed, and keep their old values until a restart.
    pub needs_restart: Vec<String>,
}
