//! The `run` operation.

use std::sync::Arc;

use super::judging::{self, Cases};
use super::sessions::Sessions;
use super::test_sets::TestSets;
use super::{budget, installers, tenants, validate};
use crate::protocol::{ErrorCode, ErrorReply, RunRequest, RunResult};
use crate::server::clients::group;
use crate::server::clients::peer::Caller;
use crate::server::egress::Grants;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::program::Program;

pub async fn run(
    engine: &Arc<Engine>,
    sessions: &Sessions,
    test_sets: &TestSets,
    request: RunRequest,
    caller: &Caller,
) -> Result<RunResult, ErrorReply> {
    if let Some(name) = &request.group {
        validate::at_most(name.len(), group::MAX_NAME_BYTES, "bytes in group")?;
        caller.group.get_or_init(|| caller.peer.groups.find(name));
    }
    let environment = validate::environment(engine, request.environment.as_deref()).unwrap_or_default();
    let known =
        |language| engine.catalog.find_in(environment, language).map_or("unknown", |runtime| &runtime.name);
    let language = request.language.as_deref().map_or("argv", known);
    let in_session = request.session.is_some();
    let label = request.session.as_deref().and_then(|id| sessions.label_of(id, caller));
    let outcome = if in_session {
        sessions.run(request, caller).await
    } else {
        run_alone(engine, test_sets, request, caller).await
    };
    let outcome = outcome.or_else(EarlyEnd::into_reply);
    log(&outcome, language, (in_session, label), caller);
    outcome
}

async fn run_alone(
    engine: &Arc<Engine>,
    test_sets: &TestSets,
    mut request: RunRequest,
    caller: &Caller,
) -> Result<RunResult, EarlyEnd> {
    validate::require(request.interpreter.is_none(), "interpreter needs a session")?;
    if request.open_network {
        validate::require(request.allow.is_none(), "give either allow or open_network")?;
        judging::check_absent(&request, "open_network")?;
    }
    judging::check(&request)?;
    if let Some(cases) = Cases::take(&mut request, test_sets, caller)? {
        return judging::run_cases(engine, request, &cases, caller).await;
    }
    if request.tests.is_some() {
        return judging::run_tests(engine, request, caller).await;
    }
    run_once(engine, request, caller).await
}

/// A program that is judged only by how it ends.
pub async fn run_once(
    engine: &Arc<Engine>,
    request: RunRequest,
    caller: &Caller,
) -> Result<RunResult, EarlyEnd> {
    let mut plan = validate::plan(engine, request, None)?;
    if plan.request.open_network {
        plan.grants = Grants::open(&engine.config.network, &caller.tenant.rules);
        budget::add_variables(&mut plan)?;
    }
    let program = Program::new(engine, &plan, caller).await?;
    let (turn, [mut place]) = engine.admit([program.spec], &plan.bounds, caller).await?;
    let facts = place.run(&program.job()?, &turn, caller).await?;
    let files = facts.files.iter().map(|file| file.data.len()).sum::<usize>();
    caller.expect_reply(size_of::<RunResult>() + facts.stdout.kept.len() + facts.stderr.kept.len() + files);
    drop((turn, place));
    let mut result = program.with_compile_time(program.judge(facts)?);
    installers::advise(&engine.config.network, plan.grants.as_ref(), &plan.request, &mut result);
    Ok(result)
}

fn log(
    outcome: &Result<RunResult, ErrorReply>,
    language: &str,
    (in_session, label): (bool, Option<String>),
    caller: &Caller,
) {
    let uid = caller.peer.uid;
    let pid = caller.peer.pid;
    let tenant = &caller.tenant.name;
    match outcome {
        Ok(result) => tracing::info!(
            uid,
            pid,
            %language,
            status = %result.status,
            exit_code = result.exit_code,
            signal = result.signal,
            wall_ms = result.execution_time_ms,
            cpu_ms = result.cpu_time_ms,
            queue_ms = result.queue_time_ms,
            peak_kib = result.peak_memory_bytes.map(|bytes| bytes >> 10),
            warm = result.isolation.as_ref().map(|layers| layers.warm),
            session = in_session.then_some(true),
            %tenant,
            label,
            destinations = tenants::destinations(&result.network),
            "run"
        ),
        // Other errors may quote the request.
        Err(error) if error.code == ErrorCode::Internal => {
            tracing::error!(uid, pid, %language, error = %error.code, cause = error.message, %tenant, label, "run")
        }
        Err(error) => tracing::info!(uid, pid, %language, error = %error.code, %tenant, label, "run"),
    }
}
