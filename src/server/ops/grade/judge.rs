//! Judges one solution by its problem's kind of tests, with more memory if it needs that and may have it.

use super::grader::{Attempt, Graded, Grader};
use super::{cases, inputs, outcome, program, python};
use crate::grading::problem::Tests;
use crate::protocol::{ErrorCode, ErrorReply, Grade};
use crate::server::ops::judging::Bench;
use crate::server::ops::tenants;

/// Python needs this much to start, whatever a contest allowed.
const LEAST_MEMORY_MB: u64 = 32;

pub async fn judge(
    grader: &Grader<'_>,
    attempt: Attempt<'_>,
    bench: &mut Bench,
) -> Result<Grade, ErrorReply> {
    let config = &grader.engine.config;
    let usual = config.defaults().memory_mb;
    let ceiling = config.ceilings().memory_mb;
    let allowed = grader.problem.rule.memory_mb.map(|mb| mb.max(LEAST_MEMORY_MB).min(ceiling));
    // A jail's memory is set aside, so asking for all that is allowed at once would leave cores idle.
    let first = grader.options.memory_mb.or(allowed.filter(|mb| *mb < usual));
    let mut graded = Box::pin(judge_within(grader, attempt, first, bench)).await?;
    if graded.lacked_memory && first.is_none() && allowed > Some(usual) {
        graded = match Box::pin(judge_within(grader, attempt, allowed, bench)).await {
            // The tenant may have no more.
            Err(error) if error.code == ErrorCode::NotPermitted => graded,
            other => other?,
        };
    }
    let missing_module =
        outcome::missing_module(&graded.grade).filter(|name| !grader.hides_packages() || name == "numpy");
    Ok(Grade { missing_module, same_process: attempt.validation.same_process, ..graded.grade })
}

async fn judge_within(
    grader: &Grader<'_>,
    attempt: Attempt<'_>,
    memory_mb: Option<u64>,
    bench: &mut Bench,
) -> Result<Graded, ErrorReply> {
    let mut request = grader.request(attempt.language, memory_mb);
    tenants::check_run(grader.engine, &grader.caller.tenant, &request)?;
    if !matches!(grader.problem.tests, Tests::Python(_) | Tests::Inputs(_)) {
        bench.clear();
    }
    request.limits.wall_ms = Some(grader.wall_ms());
    match &grader.problem.tests {
        Tests::Cases(tests) => Box::pin(cases::judge(grader, tests, attempt, request)).await,
        Tests::Python(tests) => Box::pin(python::judge(grader, tests, attempt, request, bench)).await,
        Tests::Program(tests) => {
            Box::pin(program::judge(grader, tests, attempt.solution, request)).await.map(Into::into)
        }
        Tests::Inputs(tests) => {
            Box::pin(inputs::judge(grader, tests, attempt, request, bench)).await.map(Into::into)
        }
        Tests::Unusable(cause) => Err(ErrorReply::invalid(cause)),
    }
}
