//! The operator's configuration file. `systemd/config.toml` and `docs/configuration.md` describe its keys.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::unistd::Group;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

use super::folders::Folder;
use super::limits::{Bounds, LimitTable};
use super::network::Network;
use super::runtime::Definition;
use super::tenants::{Tenants, User};
use crate::ipc::layout::SYSTEM_IDS;
use crate::protocol::ImportLists;
use crate::text::{decode, line_of};

pub const DEFAULT_PATH: &str = "/etc/nscell/config.toml";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub defaults: LimitTable,
    pub ceilings: LimitTable,
    pub scheduler: Scheduler,
    pub pool: Pool,
    pub artifacts: Artifacts,
    pub compile: Compile,
    pub sessions: Sessions,
    pub tenants: Tenants,
    pub test_sets: TestSets,
    pub network: Network,
    pub imports: ImportLists,
    pub uids: Uids,
    pub environments: Environments,
    pub storage: StorageTable,
    pub system: System,
    pub runtimes: BTreeMap<String, Definition>,
    #[serde(skip)]
    pub source: Source,
}

/// The file as it was read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    path: String,
    text: String,
}

/// A table of the file, with the default of each key.
macro_rules! table {
    ($name:ident { $($key:ident: $kind:ty = $default:expr),* $(,)? }) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(pub $key: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

const fn positive(number: u64) -> NonZeroU64 {
    NonZeroU64::new(number).unwrap()
}

table!(Server {
    socket: Option<PathBuf> = None,
    socket_group: Option<String> = None,
    socket_mode: Option<u32> = None,
    user: Option<String> = None,
    shutdown_ms: u64 = 10_000,
    connections: NonZeroU64 = positive(4096),
    ptrace: bool = false,
    gateway_user: Option<User> = None,
});

table!(Scheduler {
    slots: Option<NonZeroUsize> = None,
    memory_mb: Option<NonZeroU64> = None,
    queue_requests: NonZeroU64 = positive(16_384),
    queue_mb: NonZeroU64 = positive(1024),
    busy_after_ms: u64 = 10_000,
});

impl Scheduler {
    pub fn queue_bytes(&self) -> usize {
        (self.queue_mb.get().min(1 << 30) as usize) << 20
    }
}

table!(Pool {
    jails: Option<usize> = None,
    warm: bool = true,
    spawners: Option<NonZeroUsize> = None,
    zygote_runs: NonZeroU64 = positive(10_000),
});

table!(Artifacts { files: usize = 100, total_mb: u64 = 32 });

table!(Compile {
    memory_mb: NonZeroU64 = positive(1024),
    pids: NonZeroU64 = positive(256),
    disk_mb: NonZeroU64 = positive(512),
    cache_mb: u64 = 256,
});

table!(Sessions {
    per_user: usize = 32,
    idle_ms: NonZeroU64 = positive(900_000),
    max_idle_ms: NonZeroU64 = positive(86_400_000),
    overcommit_mb: Option<NonZeroU64> = None,
});

table!(TestSets { dir: PathBuf = "/var/tmp".into(), per_user_mb: u64 = 4096, total_mb: u64 = 8192 });

table!(Environments { dir: Option<PathBuf> = None });

table!(StorageTable { dir: Option<PathBuf> = None, keep_free_mb: u64 = 1024 });

table!(System {
    disk_mb: NonZeroU64 = positive(10_240),
    max_disk_mb: NonZeroU64 = positive(102_400),
    pids: NonZeroU64 = positive(1024),
    // After the last block that `uids` can give a daemon.
    uid_base: NonZeroU32 = NonZeroU32::new(0x7400_0000).unwrap(),
    uid_ranges: NonZeroU32 = NonZeroU32::new(2048).unwrap(),
    put_away_ms: NonZeroU64 = positive(600_000),
    keep_ms: NonZeroU64 = positive(30 * 86_400_000),
    snapshots: usize = 4096,
    snapshots_mb: u64 = 102_400,
    put_away_sessions: usize = 1024,
    registries: Vec<String> = Vec::new(),
    folders: Vec<Folder> = Vec::new(),
    unbounded_disk_without_root: bool = false,
});

table!(Uids {
    // The start of a range that systemd's allocation leaves unused.
    base: NonZeroU32 = NonZeroU32::new(0x7000_0000).unwrap(),
    count: u32 = 65_536,
});

impl Server {
    pub fn find_socket_group(&self) -> Result<Option<Group>> {
        self.socket_group.as_deref().map(find_socket_group).transpose()
    }
}

pub fn find_socket_group(name: &str) -> Result<Group> {
    Group::from_name(name)?.with_context(|| format!("there is no group {name:?} for the socket"))
}

impl Config {
    /// Reads the named file, or else the default one if it exists.
    pub fn load(named: Option<&Path>) -> Result<Self> {
        let path = named.unwrap_or(DEFAULT_PATH.as_ref());
        match std::fs::read(path) {
            Err(error) if named.is_none() && error.kind() == std::io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            read => Self::parse(path, &read.with_context(|| format!("cannot read {}", path.display()))?),
        }
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let source = Source {
            path: path.display().to_string(),
            text: decode(bytes)
                .map_err(|line| anyhow!("{}:{line}: this is not UTF-8 text", path.display()))?,
        };
        let located = |key: &str, error: &toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            source.error(offset, key, error.message())
        };
        let document = toml::Deserializer::parse(&source.text).map_err(|error| {
            let line = source.text.lines().nth(source.line(error.span().map_or(0, |span| span.start)) - 1);
            located(line.unwrap_or_default().split(['=', '\r']).next().unwrap_or_default().trim(), &error)
        })?;
        let config: Self = serde_path_to_error::deserialize(document)
            .map_err(|error| located(&error.path().to_string(), error.inner()))?;
        let config = Self { source, ..config };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        for (name, table) in [("defaults", &self.defaults), ("ceilings", &self.ceilings)] {
            if let Err((key, problem)) = table.check() {
                return Err(self.error(&[name, key], problem));
            }
        }
        if let Some((key, ceiling)) = self.ceilings().exceeded_by(&self.defaults.to_limits()) {
            return Err(self.error(
                &["defaults", key],
                format!("it is above the ceiling of {ceiling}; raise ceilings.{key} too"),
            ));
        }
        if self.server.socket_mode.is_some_and(|mode| mode > 0o777 || mode & 0o600 != 0o600) {
            return Err(self.error(
                &["server", "socket_mode"],
                "write it in octal, between 0o600 and 0o777, such as 0o660",
            ));
        }
        if self.system.folders.iter().any(|folder| !folder.path.is_absolute()) {
            return Err(self.error(&["system", "folders"], "each path must be absolute"));
        }
        for (table, dir) in [("environments", &self.environments.dir), ("storage", &self.storage.dir)] {
            if dir.as_ref().is_some_and(|dir| !dir.is_absolute()) {
                return Err(self.error(&[table, "dir"], "it must be an absolute path"));
            }
        }
        if self.system.max_disk_mb.get() > 1 << 23 {
            return Err(self.error(&["system", "max_disk_mb"], "it must be at most 8388608"));
        }
        let system_ids = self.system.uid_ranges.get().checked_mul(SYSTEM_IDS + 1);
        if self.system.uid_base.get() < SYSTEM_IDS {
            return Err(
                self.error(&["system", "uid_base"], "it must be at least 65536, above the host's own users")
            );
        } else if system_ids.and_then(|count| self.system.uid_base.checked_add(count)).is_none() {
            return Err(
                self.error(&["system", "uid_ranges"], "each has 65537 ids, and the last must end below 2^32")
            );
        }
        if let Some(entry) = self.imports.misspelt() {
            return Err(self.error(&["imports"], format!("{entry:?} is not a module's name")));
        }
        self.tenants.check().map_err(|(name, problem)| self.error(&["tenants", name], problem))?;
        if self.uids.count < 4 || self.uids.base.checked_add(self.uids.count).is_none() {
            return Err(
                self.error(&["uids", "count"], "it must be at least 4, and the range must end below 2^32")
            );
        }
        Ok(())
    }

    /// Takes from the `running` configuration the keys that only a restart changes, and names those that differed.
    pub fn keep_fixed(&mut self, running: &Self) -> Vec<String> {
        let mut differing = Vec::new();
        macro_rules! keep {
            ($($table:ident: $($key:ident),+;)+) => {$($(
                if self.$table.$key != running.$table.$key {
                    self.$table.$key.clone_from(&running.$table.$key);
                    differing.push(concat!(stringify!($table), ".", stringify!($key)).to_owned());
                }
            )+)+};
        }
        keep! {
            server: socket, socket_group, socket_mode, user, connections, ptrace;
            scheduler: slots, memory_mb, queue_requests, queue_mb, busy_after_ms;
            pool: spawners;
            sessions: overcommit_mb;
            uids: base, count;
        }
        if self.storage_dir() != running.storage_dir() {
            differing.push("storage.dir".into());
            self.storage.dir = running.storage_dir();
        }
        differing
    }

    /// A daemon with its own folder of environments has its own images too. A user without a home has none.
    pub fn storage_dir(&self) -> Option<PathBuf> {
        let beside_environments = || Some(self.environments.dir.as_ref()?.join(".storage"));
        let usual = || Some(super::environment::default_dir()?.with_file_name("storage"));
        self.storage.dir.clone().or_else(beside_environments).or_else(usual)
    }

    pub fn ceilings(&self) -> Bounds {
        Bounds::CEILINGS.with(&self.ceilings.to_limits())
    }

    pub fn defaults(&self) -> Bounds {
        Bounds::DEFAULTS.with(&self.defaults.to_limits()).within(&self.ceilings())
    }

    /// The `runtimes` tables as written, to be laid over the built-in ones key by key.
    pub fn runtime_tables(&self) -> Result<toml::Table> {
        let tables = self.source.text.parse::<toml::Table>()?.remove("runtimes");
        Ok(tables.map(toml::Value::try_into).transpose()?.unwrap_or_default())
    }

    /// An error about `key`, with the file and the line.
    pub fn error(&self, key: &[&str], problem: impl std::fmt::Display) -> anyhow::Error {
        let document = DeTable::parse(&self.source.text).ok();
        let mut table = document.as_ref().map(|document| document.get_ref());
        let mut offset = 0;
        for part in key {
            let Some((name, value)) =
                table.and_then(|table| table.iter().find(|(name, _)| name.get_ref() == part))
            else {
                break;
            };
            offset = name.span().start;
            table = if let DeValue::Table(inner) = value.get_ref() { Some(inner) } else { None };
        }
        self.source.error(offset, &key.join("."), problem)
    }
}

impl Source {
    pub fn parse(&self) -> Result<Config> {
        Config::parse(self.path.as_ref(), self.text.as_bytes())
    }

    fn line(&self, offset: usize) -> usize {
        line_of(self.text.as_bytes(), offset)
    }

    fn error(&self, offset: usize, key: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{}: {key}: {problem}", self.path, self.line(offset))
    }
}
