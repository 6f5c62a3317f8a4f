//! A solution against EvalPlus's inputs, whose answers the canonical solution gives in the tests' jail.

use super::grader::{Attempt, Grader};
use super::{outcome, python};
use crate::grading::problem::InputTests;
use crate::grading::python::literal;
use crate::languages::python::testing::{Manner, Orders, Plan};
use crate::protocol::{ErrorCode, ErrorReply, Grade, Limits, RunRequest, Verdict};
use crate::server::ops::judging::Bench;

/// Runs in both jails.
const HARNESS: &str = include_str!("evalplus.py");
/// For all the base inputs, and again for the plus inputs.
const LEAST_TOTAL_MS: u64 = 60_000;

pub async fn judge(
    grader: &Grader<'_>,
    tests: &InputTests,
    attempt: Attempt<'_>,
    request: RunRequest,
    bench: &mut Bench,
) -> Result<Grade, ErrorReply> {
    let entry_point = grader.problem.entry_point.as_deref().unwrap_or_default();
    let task = format!("Task({}, {}, {:?})", literal(entry_point), tests.mbpp_number, tests.atol);
    let seconds = grader.wall_ms() as f64 / 1000.0;
    let total_ms = LEAST_TOTAL_MS.max(grader.wall_ms());
    let loader = grader.sample(&grader.prelude(""), attempt.solution).loader(&[entry_point]);
    let total = total_ms / 1000;
    let code = format!(
        "{HARNESS}\n{loader}sample = Sample({task}, {total}, nscell_load)\nrun, values = sample.run, sample.values\n"
    );
    let source =
        format!("{HARNESS}\njudge({task}, {}, {seconds:?}, run, values)\n", literal(&tests.canonical));
    let orders = Orders { sources: vec![source], ..Orders::default() };
    let plan = Plan::of_entry_points(&["run".into(), "values".into()]);
    // The harness keeps the sample's time. The rest is for the canonical solution and for comparing.
    let limits = Limits { wall_ms: Some(grader.within_ceiling(3 * total_ms)), ..request.limits };
    let request = RunRequest { code: Some(code), limits, ..request };

    let mut judge_on = async |inputs: &str| {
        let request = RunRequest { files: [("inputs.json".into(), inputs.into())].into(), ..request.clone() };
        let manner = Manner { plan: Some(&plan), ..Manner::default() };
        let run = python::test(grader, request, &orders, manner, bench).await?.result?;
        match &run.exception {
            Some(exception) if exception.name == "CanonicalFailed" => {
                let cause = format!("the problem's own solution fails here ({})", exception.message);
                Err(ErrorReply::new(ErrorCode::JudgeFailed, cause))
            }
            _ if run.signal == Some(libc::SIGALRM) => {
                Ok(outcome::but(outcome::of(&run), Verdict::Timeout, ""))
            }
            _ => Ok(outcome::of(&run)),
        }
    };
    let base = judge_on(&tests.base).await?;
    let base_passed = Some(base.verdict == Verdict::Passed);
    // One of MBPP+'s tasks has an empty object for its inputs.
    if base_passed == Some(false) || ["", "[]", "{}"].contains(&&*tests.plus) {
        return Ok(Grade { base_passed, ..base });
    }
    Ok(Grade { base_passed, ..outcome::with_figures_of(judge_on(&tests.plus).await?, &base) })
}
