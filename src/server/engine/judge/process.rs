//! The verdict on one job.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::Signal;

use super::answer::fail;
use super::early_end::CANCELLED;
use super::effects::{refusal, refuse};
use crate::config::limits::Bounds;
use crate::config::runtime::Kind;
use crate::ipc::init::TimeLimit;
use crate::languages::Runtime;
use crate::languages::python::cell::Report;
use crate::languages::python::testing::pytest_left_early;
use crate::protocol::{Artifact, ErrorCode, ErrorReply, Isolation, RunResult, Status};
use crate::server::engine::facts::{Facts, ReturnedFile, StopReason};
use crate::server::supply::meter::Shortage;

/// What a job's facts are held against.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub role: Role<'a>,
    pub bounds: &'a Bounds,
    /// Whose reports of a full heap or of a refusal count.
    pub runtime: Option<&'a Runtime>,
    pub isolation: &'a Isolation,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// With its name, if the request chose it or had it compiled: then it may be no program at all.
    Program(Option<&'a str>),
    /// A cell of a session's interpreter.
    Cell,
    /// A compiler, or another of a runtime's tools.
    Tool { too_many_files: bool },
}

/// What ended a job, other than the program itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Wall,
    Cpu,
    Total,
    Memory,
    Cancelled,
}

/// An error means that the facts allow no verdict.
pub fn judge(mut facts: Facts, policy: Policy) -> Result<RunResult, ErrorReply> {
    let cause = cause(&facts, policy)?;
    let exec_errno = facts.ended.exec_errno.filter(|_| cause != Some(Cause::Memory));
    let never_began = facts.ended.never_began;
    let refused = facts.ended.refused.take();
    let cell_ended_alive = facts.status.is_none() && !facts.jail_died;
    let report = facts.reports.pop();
    if let Role::Tool { .. } = policy.role {
        // Some compilers report on standard output.
        let stdout = std::mem::take(&mut facts.stdout);
        facts.stderr.kept.extend(stdout.kept);
        facts.stderr.size += stdout.size;
    }
    let mut result = figures(facts, cause, policy);
    (result.status, result.message) = explain(cause, &result, policy.bounds);
    let reported = || policy.runtime?.rules().reported_refusal(result.exit_code?, &result.stderr);
    if let Some(refusal) = refused.as_ref().map(refusal).or_else(reported) {
        refuse(&mut result, refusal);
    }
    if never_began && result.status == Status::Ok {
        return Err(ErrorReply::internal(
            "the runtime never signalled the start of the code, so the budget was not armed",
        ));
    }
    if let Some(errno) = exec_errno {
        let named = if let Role::Program(named) = policy.role { named } else { None };
        explain_exec_failure(&mut result, Errno::from_raw(errno), named)?;
    }
    let is_pytest = policy.runtime.is_some_and(|runtime| runtime.definition.kind == Kind::Pytest);
    match policy.role {
        Role::Cell if cell_ended_alive => {
            add_report(&mut result, Report::read(&report.unwrap_or_default().kept))
        }
        Role::Program(_) if is_pytest && report.is_some_and(|it| pytest_left_early(&it.kept)) => {
            fail(&mut result, Status::Error, "The program exited before its tests ended.")
        }
        Role::Tool { too_many_files } => explain_for_compiler(&mut result, policy.bounds, too_many_files),
        _ => {}
    }
    Ok(result)
}

fn cause(facts: &Facts, policy: Policy) -> Result<Option<Cause>, ErrorReply> {
    let ended = &facts.ended;
    let unjudged = |why: &str| Err(ErrorReply::internal(why));
    match facts.shortage {
        Some(Shortage::Host) => {
            return unjudged("the host ran out of memory and killed the run, which was within its own limit");
        }
        Some(shared @ Shortage::Shared) => {
            return unjudged(&format!(
                "{shared}, and a program was killed though the session was within its limit"
            ));
        }
        _ => {}
    }
    let failed = facts.status.is_some_and(|status| !status.success());
    let cause = match (facts.stop, ended.out_of_time) {
        _ if facts.shortage.is_some() => Cause::Memory,
        (Some(StopReason::Memory), _) => Cause::Memory,
        _ if facts.over_total => Cause::Total,
        (_, Some(TimeLimit::Wall)) if facts.kept_waiting => {
            return unjudged(
                "the daemon stood still while the program may have been waiting for it; try again",
            );
        }
        (_, Some(TimeLimit::Wall)) | (Some(StopReason::Silence), _) => Cause::Wall,
        (_, Some(TimeLimit::Cpu)) => Cause::Cpu,
        // A program that ended by itself while the order was on its way was not cancelled.
        (Some(StopReason::Cancelled), _) if ended.stopped || facts.jail_died => Cause::Cancelled,
        _ if facts.jail_died => return unjudged("the jail died before the program ended"),
        _ if policy.bounds.cpu_ms.is_some_and(|limit| ended.cpu > Duration::from_millis(limit)) => Cause::Cpu,
        _ if ended.missed_deadline => {
            return unjudged("the jail's clock stood still past the time limit; try again");
        }
        _ if failed
            && policy.runtime.is_some_and(|runtime| runtime.reports_full_heap(&facts.stderr.kept)) =>
        {
            Cause::Memory
        }
        _ if facts.status.is_none() && !matches!(policy.role, Role::Cell) => {
            return unjudged("nobody reported how the program ended");
        }
        _ => return Ok(None),
    };
    Ok(Some(cause))
}

/// All of the result but its verdict.
fn figures(facts: Facts, cause: Option<Cause>, policy: Policy) -> RunResult {
    let Facts { ended, status, counters, mut stdout, mut stderr, network, .. } = facts;
    stdout.cut(policy.bounds.output_bytes as usize);
    stderr.cut(policy.bounds.output_bytes as usize);
    let hits = [
        ("wall_ms", cause == Some(Cause::Wall)),
        ("cpu_ms", cause == Some(Cause::Cpu)),
        ("total_ms", cause == Some(Cause::Total)),
        ("memory_mb", cause == Some(Cause::Memory)),
        ("pids", counters.refused_forks > 0),
        ("disk_mb", ended.disk_full),
        ("output_bytes", stdout.is_cut() || stderr.is_cut()),
        ("cpus", counters.throttles > 0),
    ];
    let hits = hits.into_iter().filter_map(|(name, hit)| hit.then_some(name));
    let earlier = ended.refused_earlier.map(|attempt| {
        let action = attempt.describe();
        let effect = attempt.effect();
        format!("Before this run, the session's processes were stopped when one tried to {action}, which needs {effect}.")
    });
    let killed = facts.earlier_shortage.map(|why| format!("Before this run, a process was killed: {why}."));
    let denied = network.denied.iter().cloned().reduce(|all, next| format!("{all}, {next}"));
    let denied = denied.map(|all| {
        format!("The session is not granted {all}. The operator lists what can be in network.allow.")
    });
    let artifact = |ReturnedFile { path, data, .. }| Artifact {
        mime: media_type(&path, &data).into(),
        path,
        size: data.len() as u64,
        data: data.into(),
    };
    let mut result = RunResult {
        exit_code: status.and_then(|status| status.code()).filter(|_| cause.is_none()),
        signal: status.and_then(|status| status.signal()),
        stdout_truncated: stdout.is_cut(),
        stderr_truncated: stderr.is_cut(),
        stdout_size: stdout.size,
        stderr_size: stderr.size,
        execution_time_ms: Some(ended.elapsed.as_millis() as u64),
        charged_time_ms: Some(ended.charged.as_millis() as u64),
        cpu_time_ms: Some(ended.cpu.as_millis() as u64),
        queue_time_ms: Some(facts.queued.as_millis() as u64),
        peak_memory_bytes: facts.peak_memory,
        limits_hit: hits.chain(network.caps_hit.iter().copied()).map(Into::into).collect(),
        artifacts: facts.files.into_iter().map(artifact).collect(),
        warnings: ended.warnings.into_iter().chain(earlier).chain(killed).chain(denied).collect(),
        network: network.into_list(),
        isolation: Some(Isolation {
            warm: facts.warm,
            cold_because: facts.warm_failure,
            limits: policy.bounds.to_limits(),
            ..policy.isolation.clone()
        }),
        ..RunResult::default()
    };
    (result.stdout, result.stdout_base64) = stdout.into_text();
    (result.stderr, result.stderr_base64) = stderr.into_text();
    result
}

fn explain(cause: Option<Cause>, result: &RunResult, bounds: &Bounds) -> (Status, Option<String>) {
    let (status, text) = match (cause, result.signal, result.exit_code) {
        (Some(Cause::Cancelled), ..) => return (Status::Cancelled, Some(CANCELLED.into())),
        (Some(Cause::Wall), ..) => {
            (Status::Timeout, format!("ran past its time limit of {} ms (wall_ms)", bounds.wall_ms))
        }
        (Some(Cause::Cpu), ..) => (
            Status::Timeout,
            format!("used up its {} ms of CPU time (cpu_ms)", bounds.cpu_ms.unwrap_or_default()),
        ),
        (Some(Cause::Total), ..) => (
            Status::Timeout,
            format!("used up the {} ms for all its cases (total_ms)", bounds.total_ms.unwrap_or_default()),
        ),
        (Some(Cause::Memory), ..) => (
            Status::OutOfMemory,
            format!("needed more than its {} MiB of memory (memory_mb)", bounds.memory_mb),
        ),
        (None, Some(number), _) => {
            let name = Signal::try_from(number).map_or(String::new(), |signal| format!(" ({signal})"));
            (Status::Signaled, format!("was killed by signal {number}{name}"))
        }
        (None, None, Some(code @ 1..)) => (Status::Error, format!("exited with code {code}")),
        (None, None, _) => return (Status::Ok, None),
    };
    let hit = |name: &str| result.limits_hit.iter().any(|limit| limit == name);
    let after = if hit("pids") {
        format!(", after reaching its limit of {} processes and threads (pids)", bounds.pids)
    } else if hit("disk_mb") {
        format!(", after filling its {} MiB of scratch space (disk_mb)", bounds.disk_mb)
    } else {
        String::new()
    };
    (status, Some(format!("The program {text}{after}.")))
}

/// Rewrites the result of a job whose program could not be executed. That is the request's fault only if it
/// named the program.
fn explain_exec_failure(result: &mut RunResult, errno: Errno, named: Option<&str>) -> Result<(), ErrorReply> {
    match (errno, named) {
        (Errno::E2BIG, _) => {
            Err(ErrorReply::new(ErrorCode::TooLarge, "the arguments and variables are too long"))
        }
        (Errno::EAGAIN | Errno::ENOMEM | Errno::ENFILE | Errno::EIO, _) | (_, None) => {
            Err(ErrorReply::internal(format_args!("cannot start the program: {errno}")))
        }
        (_, Some(program)) => {
            let reason = format!("{program:?} could not be executed: {}", errno.desc().to_lowercase());
            result.exit_code = Some(if errno == Errno::ENOENT { 127 } else { 126 });
            (result.stderr, result.message) =
                (format!("nscell: {reason}\n"), Some(format!("The program {reason}.")));
            Ok(())
        }
    }
}

/// The report comes from the cell's own process, so it is the program's word, like an exit code.
fn add_report(result: &mut RunResult, report: Report) {
    let Report { exit_code, value, exception, display, warning } = report;
    if result.status == Status::Ok {
        result.exit_code = Some(exit_code.into());
        if exit_code != 0 {
            let how = exception.as_ref().map_or(format!("exited with code {exit_code}"), |error| {
                format!("raised {:.100}", error.name)
            });
            (result.status, result.message) = (Status::Error, Some(format!("The code {how}.")));
        }
    }
    (result.value, result.exception, result.display) = (value, exception, display);
    result.warnings.extend(warning);
}

/// Makes a compiler's failure the result of the program that it was given.
fn explain_for_compiler(result: &mut RunResult, bounds: &Bounds, too_many_files: bool) {
    let (status, message) = match result.status {
        Status::Cancelled => return,
        Status::Ok if !too_many_files => return,
        Status::Ok => (Status::CompileError, "The compiler made too many files.".into()),
        Status::Timeout => (
            Status::Timeout,
            format!("The compiler ran past its time limit of {} ms (compile_ms).", bounds.wall_ms),
        ),
        Status::OutOfMemory => (
            Status::CompileError,
            format!("The compiler needed more than its {} MiB of memory.", bounds.memory_mb),
        ),
        _ => (
            Status::CompileError,
            "The program did not compile; the compiler's messages are on stderr.".into(),
        ),
    };
    *result = RunResult {
        status,
        message: Some(message),
        limits_hit: Vec::from_iter((status == Status::Timeout).then(|| "compile_ms".into())),
        compile_time_ms: result.execution_time_ms,
        execution_time_ms: None,
        cpu_time_ms: None,
        queue_time_ms: None,
        peak_memory_bytes: None,
        warnings: Vec::new(),
        ..std::mem::take(result)
    };
}

fn media_type(path: &str, data: &[u8]) -> &'static str {
    mime_guess::from_path(path).first_raw().unwrap_or_else(|| match data {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        _ if !data.contains(&0) && std::str::from_utf8(data).is_ok() => "text/plain",
        _ => "application/octet-stream",
    })
}
