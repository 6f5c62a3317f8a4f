//! The seccomp filter of a run with an explicit budget.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, TargetArch};
use serde_json::json;

use crate::ipc::init::Rules;
use crate::sys::lock::lock;
use crate::sys::seccomp::{Profile, compile, host_arch, to_bytes};

const EFFECTS: &str = include_str!("../../../seccomp/effects.toml");

/// The filter that makes the calls which `rules` are about wait for init.
pub fn for_budget(rules: Rules) -> Result<Vec<u8>> {
    static COMPILED: LazyLock<Mutex<HashMap<Rules, Vec<u8>>>> = LazyLock::new(Mutex::default);
    let mut compiled = lock(&COMPILED);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_compiles_for_both_architectures() {
        for arch in [TargetArch::x86_64, TargetArch::aarch64] {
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
