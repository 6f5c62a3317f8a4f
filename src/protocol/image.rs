//! Snapshots, images, and a session's files as tar archives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::omit::is_default;

/// Files that a tenant has saved, or an image, from which system sessions can start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name, which is an environment.
    pub snapshot: String,
    /// Its other names, such as `localhost/team/base:1`.
    pub tags: Vec<String>,
    /// The session that it was taken of. Absent: it was pulled, loaded or copied.
    pub session: Option<String>,
    /// When it was made, since 1970.
    pub created_ms: u64,
    /// The disk that it takes beyond the operator's image. Other snapshots may share that.
    pub bytes: u64,
    /// As an OCI image's `config`, with `User`, `WorkingDir`, `Env`, `Cmd` and the like.
    pub config: Value,
    /// That of the image which was pulled or loaded.
    #[serde(skip_serializing_if = "is_default")]
    pub digest: Option<String>,
    /// Whether it is an image of the operator's, which a tenant can use and not change.
    #[serde(skip_serializing_if = "is_default")]
    pub shared: bool,
    /// What its client has noted on it.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: BTreeMap<String, String>,
}

/// The result of listing snapshots, and of loading them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshots {
    /// Oldest first.
    pub snapshots: Vec<SnapshotInfo>,
}

/// What a new snapshot has beside its files.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SnapshotOptions {
    /// Absent: it gets a new one.
    pub name: Option<String>,
    /// Other snapshots lose these.
    pub tags: Vec<String>,
    /// As an OCI image's `config`. Absent: that of its source.
    pub config: Option<Value>,
    /// Text that the daemon keeps for the client.
    pub notes: BTreeMap<String, String>,
    /// Stores no file that an image or another compact snapshot has. That takes longer.
    #[serde(skip_serializing_if = "is_default")]
    pub compact: bool,
    /// Paths at which the snapshot has what the session started with, and not its changes.
    #[serde(skip_serializing_if = "is_default")]
    pub leave_out: Vec<std::path::PathBuf>,
}

/// What to pack as a tar archive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pack {
    /// A file, a link or a folder.
    pub path: String,
    /// Its name in the archive. Empty: only a folder's contents. Absent: its own.
    pub name: Option<String>,
    /// Whether a link at `path` itself is followed.
    pub follow: bool,
}

/// Where the entries of a tar archive go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unpack {
    /// A folder.
    pub path: String,
    /// Makes it if it is missing.
    pub make_folders: bool,
    /// Unless `path` is a folder, the archive's one entry takes that name.
    pub as_file: bool,
    /// `USER` or `USER:GROUP`, in place of the entries' own.
    pub owner: Option<String>,
    /// Permission bits, in place of the entries' own.
    pub mode: Option<u32>,
}
