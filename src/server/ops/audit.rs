//! The `audit` and `card` operations.

use std::sync::Arc;

use serde_json::Value;

use super::{judging, validate};
use crate::config::budget::Budget;
use crate::ipc::init::Attempt;
use crate::languages::Runtime;
use crate::languages::python::imports;
use crate::protocol::{Audit, AuditAttempt, ErrorCode, ErrorReply, RunRequest, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::plan::Plan;
use crate::server::engine::program::Program;
use crate::server::engine::tool::Tool;
use crate::server::util::{SCAN_COST, heavy};

const VERSION: u32 = 1;
const NOTE: &str = "This is what one run did, with no network. It is not a proof: with other input, or with a network \
                    that answers, the program may do more.";
const MAX_IMPORTS: usize = 1000;

/// Runs the program with files and processes, but no way out, and notes what a budget of `io` would have stopped.
pub async fn audit(
    engine: &Arc<Engine>,
    mut request: RunRequest,
    caller: &Caller,
) -> Result<Audit, ErrorReply> {
    let foreign = [
        ("allow", request.allow.is_some()),
        ("session", request.session.is_some()),
        ("interpreter", request.interpreter.is_some()),
        ("open_network", request.open_network),
        ("stream", request.stream),
    ];
    if let Some((name, _)) = foreign.iter().find(|(_, given)| *given) {
        return Err(ErrorReply::invalid(format_args!("audit does not take {name}")));
    }
    judging::check_absent(&request, "audit")?;
    request.allow = Some(Vec::new());
    request.outputs.get_or_insert_default();
    let plan = Plan { audit: true, ..validate::plan(engine, request, None)? };

    let mut attempts = Vec::new();
    let run = async {
        let program = Program::new(engine, &plan, caller).await?;
        let (turn, [mut place]) = engine.admit([program.spec], &plan.bounds, caller).await?;
        let mut facts = place.run(&program.job()?, &turn, caller).await?;
        attempts = std::mem::take(&mut facts.ended.attempts);
        Ok(program.with_compile_time(program.judge(facts)?))
    };
    let run = run.await.or_else(EarlyEnd::into_reply)?;
    let sabline =
        if run.status == Status::Cancelled { None } else { static_audit(engine, &plan, caller).await? };

    let mut effects: Vec<String> = attempts.iter().map(Attempt::effect).collect();
    effects.extend(
        plan.runtime
            .zip(sabline.as_ref())
            .into_iter()
            .flat_map(|(runtime, report)| runtime.rules().declared_effects(report))
            .chain(["io".into()]),
    );
    effects.sort_by_key(|effect| (effect != "io", effect.starts_with("net"), effect.clone()));
    effects.dedup();
    let grantable = |effect: &&String| Budget::parse(std::slice::from_ref(effect)).is_ok();
    let declared = |code: &str| heavy(code.len() * SCAN_COST, || imports::declared(code, MAX_IMPORTS));
    let describe = |attempt: &Attempt| AuditAttempt { effect: attempt.effect(), action: attempt.describe() };
    tracing::info!(uid = caller.peer.uid, pid = caller.peer.pid, status = %run.status, tenant = %caller.tenant.name, "audit");
    Ok(Audit {
        version: VERSION,
        note: NOTE.into(),
        language: plan.runtime.map(|runtime| runtime.name.clone()),
        allow: effects.iter().filter(grantable).cloned().collect(),
        effects,
        attempts: attempts.iter().map(describe).collect(),
        imports: plan.python_code().map(|code| declared(code).into_iter().collect()),
        sabline,
        run,
    })
}

async fn static_audit(
    engine: &Arc<Engine>,
    plan: &Plan<'_>,
    caller: &Caller,
) -> Result<Option<Value>, ErrorReply> {
    let Some(runtime) = plan.runtime.filter(|runtime| !runtime.definition.audit.is_empty()) else {
        return Ok(None);
    };
    let text = ask(engine, runtime, &runtime.definition.audit, Some(plan), caller).await?;
    serde_json::from_str(&text)
        .map(Some)
        .map_err(|error| ErrorReply::internal(format_args!("{} gave no audit: {error}", runtime.name)))
}

/// A runtime's description of its language, for a model to read.
pub async fn card(engine: &Arc<Engine>, language: &str, caller: &Caller) -> Result<String, ErrorReply> {
    let runtime = validate::runtime(engine, None, language)?;
    if runtime.definition.card.is_empty() {
        return Err(ErrorReply::new(
            ErrorCode::NotFound,
            format_args!("{} has no language card", runtime.name),
        ));
    }
    let text = ask(engine, runtime, &runtime.definition.card, None, caller).await?;
    Some(text)
        .filter(|text| !text.is_empty())
        .ok_or_else(|| ErrorReply::internal(format_args!("{} printed no card", runtime.name)))
}

/// What one of the runtime's tools prints, beside the code of `subject`.
async fn ask(
    engine: &Arc<Engine>,
    runtime: &Runtime,
    command: &[String],
    subject: Option<&Plan<'_>>,
    caller: &Caller,
) -> Result<String, ErrorReply> {
    let time_ms = subject.map_or(engine.config.defaults(), |plan| plan.bounds).compile_ms;
    let tool = Tool::new(engine, runtime, time_ms, subject);
    let finished =
        tool.run(tool.variables(true).expand(command), caller).await.map_err(EarlyEnd::into_error)?;
    finished.stdout.map(|text| String::from_utf8_lossy(&text).into()).ok_or_else(|| {
        let message =
            format!("{} did not answer within compile_ms and a compiler's memory and output", runtime.name);
        ErrorReply::new(ErrorCode::TooLarge, message)
    })
}
