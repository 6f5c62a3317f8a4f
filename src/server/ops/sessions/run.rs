//! A run inside a session: a cell of one of its interpreters, or else a program in the same workspace.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio_util::sync::CancellationToken;

use super::interpreter::{Interpreter, OWN};
use super::registry::Sessions;
use super::session::{Lease, Session};
use super::system;
use crate::config::roots::SHARED_ROOT;
use crate::ipc::init::{Exec, Launch};
use crate::ipc::layout::WORKSPACE;
use crate::languages::command::Variables;
use crate::languages::python::cell;
use crate::languages::{Runtime, cells};
use crate::protocol::{ErrorReply, Limits, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::job::Stream;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::plan::Plan;
use crate::server::engine::program::Program;
use crate::server::ops::validate::{self, require};
use crate::server::ops::{installers, judging};
use crate::server::supply::meter::Shortage;

impl Sessions {
    pub async fn run(&self, request: RunRequest, caller: &Caller) -> Result<RunResult, EarlyEnd> {
        let since = Instant::now();
        let visit = self.visit(request.session.as_deref().unwrap_or_default(), caller)?;
        let session = visit.share();
        let interpreter = visit.interpreter(request.interpreter.as_deref().unwrap_or(OWN))?;
        interpreter.cells.fetch_add(request.interpreter.is_some().into(), Ordering::Relaxed);
        let restarted = interpreter.restarted();
        let run = async {
            let mut lease = visit.lease(interpreter, caller).await?;
            let plan = plan(&session, &lease.interpreter, request)?;
            // A run that was still waiting finds the session gone.
            lease.place()?;
            // It is large, and a debug build would copy it on the stack at each level above.
            let running = Box::pin(run_leased(&plan, &mut lease, caller, since));
            let outcome = stopped_by(&session.closed, caller, running).await;
            conclude(outcome, &mut lease)
        };
        let mut outcome = stopped_by(&restarted, caller, run).await;
        session.check_disk()?;
        if let Err(EarlyEnd::Verdict(result)) = &mut outcome {
            result.state_lost.get_or_insert(false);
        }
        outcome
    }
}

/// Does `work` to its end, and cancels its request if `token` is cancelled.
async fn stopped_by<T>(token: &CancellationToken, caller: &Caller, work: impl Future<Output = T>) -> T {
    let stop = async {
        token.cancelled().await;
        caller.cancel.cancel();
        std::future::pending().await
    };
    tokio::select! { biased; never = stop => never, outcome = work => outcome }
}

fn plan<'a>(
    session: &'a Session,
    interpreter: &Interpreter,
    mut request: RunRequest,
) -> Result<Plan<'a>, ErrorReply> {
    check_nothing_fixed_is_set(&request)?;
    judging::check_absent(&request, "a session")?;
    let is_named = request.interpreter.is_some();
    if is_named {
        require(request.argv.is_none(), "an interpreter takes code, and not argv")?;
        request.language.get_or_insert_with(|| interpreter.language().into());
        request.env = interpreter.env.clone().into_iter().chain(request.env).collect();
    }
    session.adopt(&mut request)?;
    let mut plan = validate::plan_in(&session.engine, session.runtimes()?, request, Some(&session.bounds))?;
    let Some(runtime) = plan.runtime.filter(|_| plan.is_cell()) else {
        // A cell stays where the last one went.
        plan.request.cwd = plan.request.cwd.or(session.cwd.clone());
        return Ok(plan);
    };
    require(
        plan.request.user == session.user(None)?,
        "a cell runs as the session's user; name another for a program, or when the session is opened",
    )?;
    let may_choose = interpreter.is_own() && runtime.is_python();
    let language = if may_choose {
        interpreter.language.get_or_init(|| runtime.name.clone())
    } else {
        interpreter.language()
    };
    require(
        language == runtime.name,
        format_args!(
            "this session's interpreter {:?} is {language}; interpreter_open makes one for {}",
            interpreter.name, runtime.name
        ),
    )?;
    if !runtime.is_python() {
        let RunRequest { code, cwd, args, stdin, stdin_open, .. } = &plan.request;
        let is_plain = cwd.is_none() && args.is_empty() && stdin.is_none() && !stdin_open;
        require(is_plain, "only Python's cells take cwd, args and stdin")?;
        require(!code.iter().any(|code| code.contains('\0')), "code contains a NUL character")?;
    }
    interpreter.cells.fetch_add((!is_named).into(), Ordering::Relaxed);
    Ok(plan)
}

/// Closes a session whose jail has ended, and tells of lost variables.
fn conclude(outcome: Result<RunResult, EarlyEnd>, lease: &mut Lease) -> Result<RunResult, EarlyEnd> {
    let has_ended = lease.place().is_ok_and(|place| place.jail().is_none());
    if has_ended {
        lease.session.closed.cancel();
    }
    let mut result = match outcome {
        Err(EarlyEnd::Error(error)) if has_ended => {
            let shared =
                lease.session.meter.shortage(Default::default()).filter(|why| *why == Shortage::Shared);
            let error = shared.map_or(error.message, |why| why.to_string());
            return Err(ErrorReply::internal(format_args!("{error}; {}", lease.session.fate())).into());
        }
        Err(EarlyEnd::Verdict(result)) => *result,
        other => other?,
    };
    let loss = match (has_ended, lease.state.untold_loss, lease.interpreter.is_own()) {
        (true, ..) if !lease.session.outlives_jail() => Some("The session has ended."),
        _ if has_ended || lease.state.untold_restart => {
            Some("The session's processes and variables are lost; its files remain.")
        }
        (_, true, true) => Some("The session's Python variables are lost; its files remain."),
        (_, true, false) => Some("The interpreter's variables are lost; the session's files remain."),
        (_, false, _) => None,
    };
    // Whoever cancels a run seldom reads its result, so the next one tells again.
    lease.state.untold_loss &= result.status == Status::Cancelled;
    lease.state.untold_restart &= result.status == Status::Cancelled;
    result.state_lost = Some(loss.is_some());
    match (loss, &mut result.message) {
        (Some(loss), Some(message)) => *message = format!("{message} {loss}"),
        (loss, _) => result.warnings.extend(loss.map(Into::into)),
    }
    Ok(result)
}

fn check_nothing_fixed_is_set(request: &RunRequest) -> Result<(), ErrorReply> {
    let Limits { memory_mb, pids, disk_mb, cpus, .. } = request.limits;
    let fixed = [
        ("limits.memory_mb", memory_mb.is_some()),
        ("limits.pids", pids.is_some()),
        ("limits.disk_mb", disk_mb.is_some()),
        ("limits.cpus", cpus.is_some()),
        ("allow", request.allow.is_some()),
        ("open_network", request.open_network),
    ];
    if let Some((name, _)) = fixed.iter().find(|(_, given)| *given) {
        return Err(ErrorReply::invalid(format_args!(
            "{name} is set by session_open, for the session's whole life"
        )));
    }
    Ok(())
}

async fn run_leased(
    plan: &Plan<'_>,
    lease: &mut Lease,
    caller: &Caller,
    since: Instant,
) -> Result<RunResult, EarlyEnd> {
    let session = lease.session.share();
    let interpreter = lease.interpreter.clone();
    let root = lease.place()?.spec().root;
    if let Some(runtime) =
        plan.runtime.filter(|runtime| ![root, SHARED_ROOT, plan.shared_root()].contains(&runtime.root))
    {
        let message = format!("{0} has files of its own; open the session with language {0:?}", runtime.name);
        return Err(ErrorReply::invalid(message).into());
    }
    let program = Program::new(&session.engine, plan, caller).await?;
    let turn = lease.place()?.next_turn(&plan.bounds, since, caller).await?;
    let (cell, orders, mut job);
    job = program.job()?;
    if let Some(runtime) = plan.runtime.filter(|_| plan.is_cell()) {
        (job.launch, cell) = launch(runtime, &session, &interpreter, &plan.request);
        orders = cell::warm_orders(&session.env, job.launch.exec().stack_bytes);
        let has_worker =
            interpreter.is_own() && session.warm.as_ref().is_ok_and(|warm| *warm == runtime.name);
        job.warm_orders = has_worker.then_some(&orders[..]);
        job.streams.splice(3..3, [Stream::Bytes(&cell), Stream::Kept(cell::MAX_REPORT_BYTES, None)]);
    }
    if session.system.is_some() {
        system::adapt(job.launch.exec_mut(), &plan.request);
    }
    let facts = lease.place()?.run(&job, &turn, caller).await?;
    lease.state.untold_loss |= facts.ended.state_lost;
    let session_memory_bytes = facts.memory;
    let mut result = RunResult { session_memory_bytes, ..program.with_compile_time(program.judge(facts)?) };
    let is_python = matches!(job.launch, Launch::Resident(_));
    if let Some(isolation) = result.isolation.as_mut().filter(|isolation| is_python && !isolation.warm) {
        isolation.cold_because = Some(match (&session.warm, interpreter.is_own()) {
            (_, false) => "only a session's own Python starts warm".into(),
            (Err(why), _) => why.clone(),
            (Ok(_), _) => "the session's warm interpreter has ended, or is of another Python".into(),
        });
    }
    installers::advise(&session.engine.config.network, session.grants.as_ref(), &plan.request, &mut result);
    Ok(result)
}

/// How to start the interpreter if it is not running, and the cell as it reads it.
fn launch(
    runtime: &Runtime,
    session: &Session,
    interpreter: &Interpreter,
    request: &RunRequest,
) -> (Launch, Vec<u8>) {
    let variables = Variables::new(runtime, &session.bounds).with("source", cell::notebook());
    let exec = |command, cwd: &str| Exec {
        stack_bytes: runtime.stack_bytes(session.bounds.memory_mb),
        argv: variables.expand(command),
        env: variables.environment(&interpreter.env),
        cwd: cwd.into(),
        user: None,
    };
    let start_in = interpreter.cwd.as_deref();
    if runtime.is_python() {
        return (Launch::Resident(exec(&runtime.definition.run, WORKSPACE)), cell::encode(request, start_in));
    }
    // What it started with stays as its cells have left it.
    let is_new = |(name, value): &(String, String)| interpreter.env.get(name) != Some(value);
    let env: BTreeMap<_, _> = request.env.clone().into_iter().filter(is_new).collect();
    let cell = cells::encode(request.code.as_deref().unwrap_or_default(), &env);
    (Launch::Relayed(exec(&runtime.definition.interpreter, start_in.unwrap_or(WORKSPACE))), cell)
}
