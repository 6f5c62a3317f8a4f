//! The host's folders that the operator lets system sessions mount.

use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::protocol::Mount;

/// One of `[[system.folders]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Folder {
    pub path: PathBuf,
    #[serde(default)]
    pub writable: bool,
    /// Absent: all that may open system sessions.
    pub tenants: Option<Vec<String>>,
}

impl Folder {
    /// The innermost of `listed` that holds the mount's source, and the way from that to the source.
    pub fn of<'a>(listed: &'a [Self], mount: &Mount) -> Option<(&'a Self, PathBuf)> {
        let is_plain =
            |path: &Path| path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        let within = |folder: &'a Self| {
            Some((folder, Path::new(".").join(mount.source.strip_prefix(&folder.path).ok()?)))
        };
        let holders = listed
            .iter()
            .filter(|folder| is_plain(&folder.path) && is_plain(&mount.source))
            .filter_map(within);
        holders.max_by_key(|(folder, _)| folder.path.iter().count())
    }
}
