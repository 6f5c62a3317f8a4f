//! The seccomp filters, compiled from the data in `seccomp/`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, TargetArch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::message::Rules;

pub const PROFILE_NAME: &str = "default";

const DEFAULT: &str = include_str!("../../seccomp/default.toml");
const SETUP: &str = include_str!("../../seccomp/setup.toml");
const EFFECTS: &str = include_str!("../../seccomp/effects.toml");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    #[serde(default)]
    group: Vec<Group>,
    #[serde(default)]
    rule: Vec<Value>,
    #[serde(default)]
    x86_64_rule: Vec<Value>,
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
        Self::compile_for(host_arch()?)
    }

    fn compile_for(arch: TargetArch) -> Result<Self> {
        let (allow, refuse) = (json!("allow"), json!({ "errno": libc::ENOSYS }));
        Ok(Self {
            inherited: compile(
                vec![toml::from_str(DEFAULT)?, toml::from_str(SETUP)?],
                &allow,
                &refuse,
                arch,
            )?,
            seal: compile(vec![toml::from_str(SETUP)?], &refuse, &allow, arch)?,
        })
    }
}

fn host_arch() -> Result<TargetArch> {
    std::env::consts::ARCH.try_into().context("no seccomp profile for this processor")
}

/// The filter that makes the calls which `rules` are about wait for init.
pub fn for_budget(rules: Rules) -> Result<Vec<u8>> {
    static COMPILED: LazyLock<Mutex<HashMap<Rules, Vec<u8>>>> = LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(filter) = compiled.get(&rules) {
        return Ok(filter.clone());
    }
    let filter = to_bytes(&compile_budget(rules, host_arch()?)?);
    compiled.insert(rules, filter.clone());
    Ok(filter)
}

fn compile_budget(rules: Rules, arch: TargetArch) -> Result<BpfProgram> {
    let mut tables: BTreeMap<String, Profile> = toml::from_str(EFFECTS)?;
    let needed = [
        // A lenient runtime's signals are calls of this table.
        ("fs", rules.watch_fs || rules.lenient),
        ("exec", rules.watch_proc),
        (if rules.audit { "thread" } else { "fork" }, rules.watch_proc),
        ("net", true),
    ];
    let profiles =
        needed.iter().filter(|(_, needed)| *needed).map(|(name, _)| tables.remove(*name).context(*name));
    // seccompiler has no action for notifying, so another stands in for it.
    let mut program =
        compile(profiles.collect::<Result<_>>()?, &json!({ "trace": 0 }), &json!("allow"), arch)?;
    for op in &mut program {
        if (u32::from(op.code), op.k) == (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE) {
            op.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(program)
}

fn compile(profiles: Vec<Profile>, listed: &Value, unlisted: &Value, arch: TargetArch) -> Result<BpfProgram> {
    let mut rules = Vec::new();
    for profile in profiles {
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
        rules.extend(profile.x86_64_rule.into_iter().filter(|_| arch == TargetArch::x86_64));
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
            for audit in [false, true] {
                let rules = Rules { watch_fs: true, watch_proc: true, lenient: false, audit };
                assert!(
                    compile_budget(rules, arch)
                        .unwrap()
                        .iter()
                        .any(|op| op.k == libc::SECCOMP_RET_USER_NOTIF)
                );
            }
        }
    }
}
