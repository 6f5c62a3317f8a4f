//! The machine that a daemon starts on: what it lacks, how to fix that, and what its systemd offers.

mod cgroup;
mod journal;
mod kernel;
mod scope;

use serde::Serialize;

pub use cgroup::secure_cgroup;
pub use journal::Journal;
pub use kernel::{NAMESPACES, apparmor_profile};

/// One thing that was looked at.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub status: Health,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// Programs run all the same.
    Warning,
    /// A runtime that is not installed.
    Missing,
    Failed,
}

impl Check {
    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status: Health::Ok, detail: detail.into(), fix: None }
    }

    pub fn failed(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Health::Failed, fix: Some(fix.into()), ..Self::ok(name, detail) }
    }

    pub fn with_status(self, status: Health) -> Self {
        Self { status, ..self }
    }
}

/// Reads, without changing anything, whether a daemon that this process started would have what it needs.
/// Only building a jail proves that; these checks explain a failure.
pub fn diagnose() -> Vec<Check> {
    let mut checks = kernel::checks();
    checks.push(cgroup::check());
    checks
}

/// What this host's kernel lacks and how to fix it, for the end of a message about a jail that could not be built.
pub fn advice() -> String {
    let failed = kernel::checks().into_iter().filter(|check| check.status == Health::Failed);
    failed.map(|check| format!("\n{}.\nFix: {}", check.detail, check.fix.unwrap_or_default())).collect()
}

/// The text of a small kernel file, if it can be read.
fn read(path: impl AsRef<std::path::Path>) -> Option<String> {
    std::fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}
