//! The judge's table: facts, and what they must come to.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::process::{Policy, Role, judge};
use crate::config::limits::Bounds;
use crate::ipc::init::{Attempt, Attempted, TimeLimit};
use crate::server::engine::facts::{Facts, StopReason};
use crate::server::engine::output::Output;
use crate::server::supply::meter::Shortage;

type Change = fn(&mut Facts);

const KILLED: Change = |facts| facts.status = Some(ExitStatus::from_raw(9));
const EXIT_3: Change = |facts| facts.status = Some(ExitStatus::from_raw(3 << 8));
const NO_STATUS: Change = |facts| facts.status = None;
const WALL: Change = |facts| facts.ended.out_of_time = Some(TimeLimit::Wall);
const CPU: Change = |facts| facts.ended.out_of_time = Some(TimeLimit::Cpu);
const CPU_SPENT: Change = |facts| facts.ended.cpu = Duration::from_millis(101);
const SLOW: Change = |facts| facts.ended.elapsed = Duration::from_secs(1000);
const OOM_KILL: Change = |facts| _ = facts.shortage.get_or_insert(Shortage::Host);
const AT_LIMIT: Change = |facts| facts.shortage = Some(Shortage::Own);
const CANCEL: Change = |facts| facts.stop = Some(StopReason::Cancelled);
const HEEDED: Change = |facts| facts.ended.stopped = true;
const SILENCE: Change = |facts| facts.stop = Some(StopReason::Silence);
const JAIL_DIED: Change = |facts| (facts.jail_died, facts.status) = (true, None);
const TOTAL: Change = |facts| facts.over_total = true;
const KEPT_WAITING: Change = |facts| facts.kept_waiting = true;
const MISSED: Change = |facts| facts.ended.missed_deadline = true;
const FORKS: Change = |facts| facts.counters.refused_forks = 2;
const REFUSED: Change = |facts| facts.ended.refused = Some(Attempt::new(Attempted::Fork, ""));
const NEVER_BEGAN: Change = |facts| facts.ended.never_began = true;
const NO_PROGRAM: Change = |facts| {
    (facts.ended.exec_errno, facts.status) = (Some(libc::ENOENT), Some(ExitStatus::from_raw(127 << 8)))
};
const CELL_OK: Change =
    |facts| facts.reports = vec![Output { kept: br#"{"exit_code": 0}"#.into(), size: 16 }];

/// The status and the limits hit, or the error's code.
fn verdict(role: Role, changes: &[Change]) -> String {
    let mut facts = Facts { status: Some(ExitStatus::from_raw(0)), ..Facts::default() };
    changes.iter().for_each(|change| change(&mut facts));
    let bounds = Bounds { cpu_ms: Some(100), ..Bounds::DEFAULTS };
    match judge(facts, Policy { role, bounds: &bounds, runtime: None, isolation: &Default::default() }) {
        Ok(result) => [vec![result.status.to_string()], result.limits_hit].concat().join(" "),
        Err(error) => error.code.to_string(),
    }
}

#[test]
fn facts_come_to_their_verdicts() {
    let program = Role::Program(None);
    let named = Role::Program(Some("x"));
    let compiler = Role::Tool { too_many_files: false };
    let table: &[(Role, &[Change], &str)] = &[
        (program, &[], "ok"),
        (program, &[EXIT_3], "error"),
        (program, &[KILLED], "signaled"),
        (program, &[FORKS], "ok pids"),
        // Real time is no verdict: the program may have waited for a core.
        (program, &[SLOW], "ok"),
        (program, &[WALL, KILLED], "timeout wall_ms"),
        (program, &[WALL], "timeout wall_ms"),
        (program, &[CPU, KILLED], "timeout cpu_ms"),
        (program, &[CPU_SPENT], "timeout cpu_ms"),
        (program, &[SILENCE, JAIL_DIED], "timeout wall_ms"),
        (program, &[OOM_KILL, AT_LIMIT], "out_of_memory memory_mb"),
        (program, &[OOM_KILL, AT_LIMIT, WALL, KILLED], "out_of_memory memory_mb"),
        (program, &[OOM_KILL, AT_LIMIT, JAIL_DIED], "out_of_memory memory_mb"),
        (program, &[CANCEL, HEEDED, KILLED], "cancelled"),
        (program, &[CANCEL], "ok"),
        (program, &[TOTAL], "timeout total_ms"),
        (program, &[TOTAL, CANCEL, HEEDED, KILLED], "timeout total_ms"),
        (program, &[CANCEL, WALL, KILLED], "timeout wall_ms"),
        (program, &[REFUSED, KILLED], "refused"),
        (program, &[KEPT_WAITING], "ok"),
        (named, &[NO_PROGRAM], "error"),
        // Our own failures are never the program's.
        (program, &[OOM_KILL, KILLED], "internal"),
        (program, &[JAIL_DIED], "internal"),
        (program, &[NO_STATUS], "internal"),
        (program, &[KEPT_WAITING, WALL, KILLED], "internal"),
        (program, &[MISSED], "internal"),
        (program, &[NEVER_BEGAN], "internal"),
        (program, &[NO_PROGRAM], "internal"),
        (Role::Cell, &[NO_STATUS, CELL_OK], "ok"),
        (Role::Cell, &[NO_STATUS], "error"),
        (Role::Cell, &[NO_STATUS, CELL_OK, WALL], "timeout wall_ms"),
        (Role::Cell, &[KILLED, CELL_OK], "signaled"),
        (compiler, &[], "ok"),
        (compiler, &[EXIT_3], "compile_error"),
        (compiler, &[OOM_KILL, AT_LIMIT, KILLED], "compile_error"),
        (compiler, &[WALL, KILLED], "timeout compile_ms"),
        (compiler, &[CANCEL, HEEDED, KILLED], "cancelled"),
        (compiler, &[NO_PROGRAM], "internal"),
        (Role::Tool { too_many_files: true }, &[], "compile_error"),
    ];
    for (row, (role, changes, expected)) in table.iter().enumerate() {
        assert_eq!(verdict(*role, changes), *expected, "row {row}");
    }
}
