//! What Docker's clients ask about the engine itself.

use serde_json::json;

use super::account::Account;
use super::error::Reply;
use super::image;
use super::query;
use super::record::Phase;
use crate::front::images::oci::architecture;

/// Of Docker's Engine API, and the release of Docker that brought it. Clients decide by these what they may ask.
pub const API_VERSION: &str = "1.44";
const DOCKER_VERSION: &str = "25.0.0";

fn kernel() -> String {
    std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into()
}

pub fn version() -> Reply {
    let details = json!({ "ApiVersion": API_VERSION, "MinAPIVersion": "1.24", "Os": "linux", "Arch": architecture(), "KernelVersion": kernel() });
    let mut about = details.clone();
    (about["Platform"], about["Version"]) = (json!({ "Name": "nscell" }), DOCKER_VERSION.into());
    about["Components"] = json!([
        { "Name": "Engine", "Version": DOCKER_VERSION, "Details": details },
        { "Name": "nscell", "Version": env!("CARGO_PKG_VERSION") },
    ]);
    query::json(about)
}

pub async fn info(account: &Account) -> Reply {
    let daemon = account.daemon.connected().await?.info;
    let containers = account.containers();
    let count = |phase| containers.iter().filter(|container| container.phase() == phase).count();
    query::json(json!({
        "Name": "nscell",
        "ServerVersion": DOCKER_VERSION,
        "OperatingSystem": format!("nscell {}", daemon.version),
        "OSType": "linux",
        "Architecture": std::env::consts::ARCH,
        "KernelVersion": kernel(),
        "NCPU": daemon.load.slots,
        "MemTotal": daemon.load.memory_budget_mb << 20,
        "Containers": containers.len(),
        "ContainersRunning": count(Phase::Running),
        "ContainersPaused": count(Phase::Paused),
        "ContainersStopped": count(Phase::Created) + count(Phase::Exited),
        "Images": image::all(&account.daemon).await?.iter().filter(|image| !image.is_build_step()).count(),
        "Driver": "overlay",
        "LoggingDriver": "json-file",
        "MemoryLimit": true,
        "PidsLimit": true,
        "CpuCfsQuota": true,
        "CpuCfsPeriod": true,
        "Debug": false,
        "ExperimentalBuild": false,
        "SecurityOptions": ["name=seccomp,profile=builtin"],
        "IndexServerAddress": crate::front::images::credentials::DEFAULT_LOGIN,
        "Swarm": { "LocalNodeState": "inactive" },
    }))
}
