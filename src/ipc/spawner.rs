//! What the server and a spawner say to each other. Requests hold numbers only, but for the paths of mounts.

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use crate::protocol::Mount;

/// Numbers a daemon's jails, and names their cgroups.
pub type JailId = u64;

/// This bit of an id marks an overcommitted session. Those lie in a cgroup of their own, which limits them together.
pub const OVERCOMMITTED: JailId = 1 << 62;
pub const OVERCOMMITTED_FOLDER: &str = "overcommitted";

/// A jail's cgroup, beneath that of all jails.
pub fn cgroup_of(id: JailId) -> String {
    if id & OVERCOMMITTED == 0 {
        id.to_string()
    } else {
        format!("{OVERCOMMITTED_FOLDER}/{}", id ^ OVERCOMMITTED)
    }
}

/// So many lower-case hexadecimal digits, which are safe in a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Hex<const DIGITS: usize>(String);

pub type LayerId = Hex<64>;
/// Names a session or a snapshot, for what the store keeps for it.
pub type HolderId = Hex<32>;

impl<const DIGITS: usize> TryFrom<String> for Hex<DIGITS> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_id =
            text.len() == DIGITS && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        is_id.then_some(Self(text)).ok_or_else(|| format!("it is not {DIGITS} hexadecimal digits"))
    }
}

impl<const DIGITS: usize> Hex<DIGITS> {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// If this step fails, the request is at fault.
pub const HOST_MOUNT_STEP: &str = "mount a folder of the host";

/// Overlayfs's upper folder, on a system session's disk.
pub const CHANGES: &str = "0/upper";

/// Where a system session's disk is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskInfo {
    /// The number of its loop device. Without root it has none, and is a folder of the store.
    pub device: Option<u32>,
    /// The path at which the daemon's owner can read the session's changes, for as long as that is open.
    pub changes: String,
}

/// All that is fixed when a jail is built. Jails with equal specs are interchangeable until they are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    /// An index into the catalog's roots.
    pub root: usize,
    /// An index into the catalog's zygotes, for a jail with a Python worker waiting in it.
    pub zygote: Option<usize>,
    pub memory_mb: u64,
    pub pids: u64,
    pub disk_mb: u64,
    /// Thousandths of a core.
    pub milli_cpus: Option<u64>,
    pub read_only: bool,
    pub session: bool,
    pub overcommitted: bool,
    pub writable_root: bool,
    /// Whether its one account is called `user`.
    pub user_account: bool,
}

/// What a system session has beside its [`Spec`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SystemSpec {
    /// As [`Stacks`](super::store::Stacks).
    pub stacks: Vec<Vec<LayerId>>,
    /// Whether those are all of its files. If not, they lie on the spec's root.
    pub is_image: bool,
    /// Its disk's name, if that outlasts the jail.
    pub disk: Option<HolderId>,
    /// Whether an earlier jail has made that disk.
    pub has_run: bool,
    /// Whether it has a network device beside loopback.
    pub has_device: bool,
    /// The spawner holds these against the operator's list.
    pub mounts: Vec<Mount>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToSpawner {
    /// With one descriptor: init's end of its channel to the server.
    Build(JailId, Spec),
    /// The same, for the system spawner.
    BuildSystem(JailId, Spec, SystemSpec),
    Destroy(JailId),
    /// The jail's disk will never be read again, so nothing more is written to it.
    Discard(JailId),
    /// With one descriptor, starts a [store worker](super::store), which can read that jail's disk.
    Store(Option<JailId>),
    /// Starts a zygote, which takes over from the current one when it is ready.
    StartZygote(usize),
    /// Lets that zygote, or else every one, end once its workers have.
    RetireZygotes(Option<usize>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromSpawner {
    /// On cgroup v1, with an eventfd that fires when the jail runs out of memory. For a session, the file that
    /// freezes it follows, if the host has a freezer.
    Built(JailId),
    /// The same, from the system spawner.
    BuiltSystem(JailId, DiskInfo),
    Failed(JailId, Failure),
    /// A warm worker's wait status.
    WorkerEnded(JailId, i32),
    /// The jail's processes, cgroups and uid are gone. Always the last word on a jail.
    Gone(JailId),
    /// With the top-level modules that it has loaded, separated by spaces.
    ZygoteUp(usize, String),
    /// With the reason.
    ZygoteDown(usize, String),
}
