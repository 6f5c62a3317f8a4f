//! Docker's `HostConfig`. Each setting is carried out, makes no difference here, gets a warning, or is refused by name.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::DockerError;
use crate::config::image::or_default;
use crate::ipc::layout::ROOT_CAPABILITIES;
use crate::protocol::{Limits, Mount};

const CARRIED_OUT: &[&str] = &[
    "AutoRemove",
    "Binds",
    "ConsoleSize",
    "CpuPeriod",
    "CpuQuota",
    "Memory",
    "Mounts",
    "NanoCpus",
    "NetworkMode",
    "PidsLimit",
    "PortBindings",
    "PublishAllPorts",
    "StorageOpt",
];
/// These tune what nscell decides by itself: logs, swap, an init, and shares of the host.
const NO_DIFFERENCE: &[&str] = &[
    "Annotations",
    "BlkioWeight",
    "ContainerIDFile",
    "CpuShares",
    "Init",
    "LogConfig",
    "MemoryReservation",
    "MemorySwap",
    "MemorySwappiness",
    "OomScoreAdj",
    "ShmSize",
];
const WITH_A_WARNING: &[(&str, &str)] = &[
    ("CapDrop", "root keeps its few capabilities, which hold only inside the container"),
    ("CpusetCpus", "the container may use any core; --cpus bounds how much"),
    ("SecurityOpt", "nscell's own seccomp filter always applies, and set-id programs work"),
    ("Tmpfs", "that folder is on the container's disk, and keeps its files"),
    ("Ulimits", "a process may have 4,096 files open, and can lower its own limits"),
];
/// With the value that asks for nothing.
const MODES: &[(&str, &[&str])] = &[
    ("CgroupnsMode", &["private"]),
    ("IpcMode", &["private", "shareable"]),
    ("Isolation", &["default"]),
    ("Runtime", &["runc"]),
];
const UNSAFE: &[(&str, &str)] = &[
    ("Privileged", "--privileged"),
    ("Devices", "--device"),
    ("DeviceRequests", "--gpus"),
    ("DeviceCgroupRules", "--device-cgroup-rule"),
    ("CgroupnsMode", "--cgroupns"),
    ("IpcMode", "--ipc"),
    ("PidMode", "--pid"),
    ("UTSMode", "--uts"),
    ("UsernsMode", "--userns"),
];
const MAX_PORTS: usize = 1024;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct HostConfig {
    memory: i64,
    nano_cpus: i64,
    cpu_quota: i64,
    cpu_period: i64,
    pids_limit: i64,
    storage_opt: std::collections::BTreeMap<String, String>,
    pub network_mode: String,
    port_bindings: Map<String, Value>,
    publish_all_ports: bool,
    binds: Vec<String>,
    mounts: Vec<Volume>,
    cap_add: Vec<String>,
    tmpfs: Map<String, Value>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Volume {
    #[serde(rename = "Type")]
    kind: String,
    #[serde(deserialize_with = "or_default")]
    source: String,
    target: String,
    #[serde(deserialize_with = "or_default")]
    read_only: bool,
}

/// Go's clients send every setting, most of them like this.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Array(list) => list.iter().all(|item| item == 0),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null() || other == false || other == 0 || other == "",
    }
}

pub fn refuse(what: impl std::fmt::Display) -> DockerError {
    DockerError::new(
        StatusCode::FORBIDDEN,
        format_args!("nscell refuses {what}: a container gets no privilege, device or namespace of the host"),
    )
}

impl HostConfig {
    pub fn read(given: &Map<String, Value>) -> Result<Self, DockerError> {
        let set: Map<_, _> = given.clone().into_iter().filter(|(_, value)| !is_unset(value)).collect();
        let mut warnings = Vec::new();
        for (name, value) in &set {
            let is_usual =
                MODES.iter().any(|(mode, usual)| mode == name && usual.iter().any(|usual| value == usual))
                    || name == "RestartPolicy" && (is_unset(&value["Name"]) || value["Name"] == "no");
            let find = |table: &[(&str, &'static str)]| {
                table.iter().find(|(known, _)| known == name).map(|(_, text)| *text)
            };
            if is_usual
                || name == "CapAdd"
                || CARRIED_OUT.iter().chain(NO_DIFFERENCE).any(|known| known == name)
            {
            } else if let Some(why) = find(WITH_A_WARNING) {
                warnings.push(format!("{name} is left out: {why}"));
            } else if let Some(flag) = find(UNSAFE) {
                return Err(refuse(format_args!("{flag} ({name})")));
            } else {
                return Err(DockerError::invalid(format_args!(
                    "nscell does not support the setting {name:.64}, and will not ignore it"
                )));
            }
        }
        let config: Self = serde_path_to_error::deserialize(Value::Object(set))
            .map_err(|error| DockerError::invalid(format_args!("HostConfig.{error:.300}")))?;
        let is_given =
            |name: &&String| caps::to_canonical(name).parse().is_ok_and(|it| ROOT_CAPABILITIES.contains(&it));
        let lacking = config.cap_add.iter().filter(|name| !is_given(name));
        warnings.extend(
            lacking.map(|name| format!("the capability {name:.64} is left out: nscell does not give it")),
        );
        Ok(Self { warnings, ..config })
    }

    /// `ceilings` stand in for no limit at all.
    pub fn limits(&self, usual_memory_mb: u64, ceilings: &Limits) -> Result<Limits, DockerError> {
        let positive = |number: i64| u64::try_from(number).ok().filter(|number| *number > 0);
        let quota = positive(self.cpu_quota)
            .map(|quota| quota as f64 / positive(self.cpu_period).unwrap_or(100_000) as f64);
        let mut limits = Limits {
            memory_mb: positive(self.memory).map(|bytes| bytes.div_ceil(1 << 20)),
            cpus: positive(self.nano_cpus).map(|nanos| nanos as f64 / 1e9).or(quota),
            pids: if self.pids_limit < 0 { ceilings.pids } else { positive(self.pids_limit) },
            ..Limits::default()
        };
        limits.memory_mb.get_or_insert(usual_memory_mb.min(ceilings.memory_mb.unwrap_or(u64::MAX)));
        for (name, text) in &self.storage_opt {
            let wrong = || DockerError::invalid("the only storage option is size, such as size=20G");
            limits.disk_mb = Some(mebibytes(text).filter(|_| name == "size").ok_or_else(wrong)?);
        }
        Ok(limits)
    }

    /// Each of the container's, with the host's or 0.
    pub fn ports(&mut self, exposed: &Map<String, Value>) -> Result<Vec<(u16, u16)>, DockerError> {
        let number = |text: &str| {
            text.parse().map_err(|_| {
                DockerError::invalid(format_args!(
                    "{text:.64?} is not a TCP port, and nscell publishes only those"
                ))
            })
        };
        let inner = |text: &str| number(text.trim_end_matches("/tcp"));
        let mut ports = Vec::new();
        for (port, bindings) in &self.port_bindings {
            for binding in bindings.as_array().into_iter().flatten() {
                let [address, outer] =
                    ["HostIp", "HostPort"].map(|key| binding[key].as_str().filter(|text| !text.is_empty()));
                if let Some(address) = address.filter(|address| *address != "127.0.0.1") {
                    self.warnings.push(format!(
                        "the port {port:.64} is published on 127.0.0.1, and not on {address:.64}"
                    ));
                }
                ports.push((inner(port)?, outer.map_or(Ok(0), number)?));
            }
        }
        let others =
            exposed.keys().filter(|port| self.publish_all_ports && !self.port_bindings.contains_key(*port));
        ports.extend(others.filter_map(|port| Some((inner(port).ok()?, 0))));
        ports.dedup();
        if ports.len() > MAX_PORTS {
            Err(DockerError::invalid(format_args!("a container may publish {MAX_PORTS} ports")))
        } else {
            Ok(ports)
        }
    }

    /// Also returns the folders that only have to exist: those of volumes without a name, and of `--tmpfs`.
    pub fn mounts(&mut self) -> Result<(Vec<Mount>, Vec<String>), DockerError> {
        let mut volumes = std::mem::take(&mut self.mounts);
        for bind in &self.binds {
            let mut parts = bind.splitn(3, ':');
            let first = parts.next().unwrap_or_default();
            let second = parts.next();
            let options = parts.next().unwrap_or_default();
            let (source, target) = second.map_or(("", first), |target| (first, target));
            let kind = if source.starts_with('/') { "bind" } else { "volume" };
            let read_only = options.split(',').any(|option| option == "ro");
            volumes.push(Volume {
                kind: kind.into(),
                source: source.into(),
                target: target.into(),
                read_only,
            });
        }
        let mut mounts = Vec::new();
        let mut folders = Vec::from_iter(self.tmpfs.keys().cloned());
        for Volume { kind, source, target, read_only } in volumes {
            match kind.as_str() {
                "bind" => mounts.push(Mount { source: source.into(), target: target.into(), read_only }),
                "volume" | "tmpfs" if source.is_empty() && !read_only => folders.push(target),
                _ => {
                    return Err(DockerError::invalid(format_args!(
                        "nscell has no named volumes, so it cannot mount {source:.64?} at {target:.200}"
                    )));
                }
            }
        }
        Ok((mounts, folders))
    }
}

/// From a size such as `20G` or `512mb`.
fn mebibytes(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == unit.trim_end_matches('b').trim_end_matches('i'))?;
    Some((number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32 - 2)).ceil() as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let text = r"([/:,.-]|ro|tcp|udp|bind|volume|tmpfs|[0-9]{1,20}|[kmgG]|é){0,6}";
        let keys = ["Type", "Source", "Target", "ReadOnly", "HostPort", "HostIp", "size"];
        let key = prop_oneof![select(keys.to_vec()).prop_map(String::from), text];
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            text.prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 12, 3, move |inner| {
            let fields = proptest::collection::vec((key.clone(), inner.clone()), 0..4);
            prop_oneof![
                proptest::collection::vec(inner, 0..3).prop_map(Value::from),
                fields.prop_map(Value::from_iter)
            ]
        })
    }

    proptest! {
        #[test]
        fn any_setting_is_taken_or_is_the_clients_fault(name in select(CARRIED_OUT), value in values()) {
            let outcome = HostConfig::read(&Map::from_iter([(name.to_owned(), value)])).and_then(|mut host| {
                host.limits(512, &Limits::default())?;
                host.mounts()?;
                host.ports(&Map::new())
            });
            prop_assert!(outcome.err().is_none_or(|error| error.status.is_client_error()));
        }
    }
}
