//! The seccomp filters, compiled from the data in `seccomp/`.

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, TargetArch};
use serde::Deserialize;
use serde_json::{Value, json};

pub const PROFILE_NAME: &str = "default";

const DEFAULT: &str = include_str!("../../seccomp/default.toml");
const SETUP: &str = include_str!("../../seccomp/setup.toml");
const SEAL: &str = include_str!("../../seccomp/seal.toml");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    #[serde(default)]
    group: Vec<Group>,
    #[serde(default)]
    rule: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    reason: String,
    calls: Vec<String>,
    #[serde(default)]
    x86_64: Vec<String>,
}

pub struct Filters {
    /// The allowlist, which a spawner installs and every jail inherits.
    pub inherited: BpfProgram,
    /// Takes the calls of set-up away again.
    pub seal: BpfProgram,
}

impl Filters {
    pub fn compile() -> Result<Self> {
        Self::compile_for(std::env::consts::ARCH.try_into().context("no seccomp profile for this processor")?)
    }

    fn compile_for(arch: TargetArch) -> Result<Self> {
        let (allow, refuse) = (json!("allow"), json!({ "errno": libc::ENOSYS }));
        Ok(Self {
            inherited: compile(&[DEFAULT, SETUP], &allow, &refuse, arch)?,
            seal: compile(&[SETUP, SEAL], &refuse, &allow, arch)?,
        })
    }
}

fn compile(profiles: &[&str], listed: &Value, unlisted: &Value, arch: TargetArch) -> Result<BpfProgram> {
    let mut rules = Vec::new();
    for text in profiles {
        let profile: Profile = toml::from_str(text)?;
        for group in profile.group {
            let extra = if arch == TargetArch::x86_64 { group.x86_64 } else { vec![] };
            rules.extend(
                group
                    .calls
                    .iter()
                    .chain(&extra)
                    .map(|call| json!({ "syscall": call, "comment": group.reason })),
            );
        }
        rules.extend(profile.rule);
    }
    let source =
        json!({ "filter": { "match_action": listed, "mismatch_action": unlisted, "filter": rules } });
    let mut programs = seccompiler::compile_from_json(serde_json::to_vec(&source)?.as_slice(), arch)?;
    programs.remove("filter").context("seccompiler returned no filter")
}

/// A filter as the kernel reads it, for a process that is not written in Rust.
pub fn to_bytes(program: &BpfProgram) -> Vec<u8> {
    program
        .iter()
        .flat_map(|op| [&op.code.to_ne_bytes()[..], &[op.jt, op.jf], &op.k.to_ne_bytes()].concat())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_compiles_for_both_architectures() {
        for arch in [TargetArch::x86_64, TargetArch::aarch64] {
            let filters = Filters::compile_for(arch).unwrap();
            assert!(filters.seal.len() < filters.inherited.len());
        }
    }
}
