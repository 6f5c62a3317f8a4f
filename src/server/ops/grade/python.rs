//! A solution against Python tests.

use super::grader::{Attempt, Graded, Grader, finished};
use super::outcome;
use crate::grading::problem::PythonTests;
use crate::languages::python::testing::{End, Manner, Orders, Report};
use crate::protocol::{ErrorReply, Grade, Limits, RunRequest, RunResult, Status, Verdict};
use crate::server::engine::judge::EarlyEnd;
use crate::server::ops::judging::{Bench, Tested};

pub async fn judge(
    grader: &Grader<'_>,
    tests: &PythonTests,
    attempt: Attempt<'_>,
    request: RunRequest,
    bench: &mut Bench,
) -> Result<Graded, ErrorReply> {
    let plan = &attempt.validation.plan;
    let prelude = grader.prelude(&plan.shared_code);
    let names = attempt.validation.wanted(grader.problem);
    let request =
        RunRequest { code: Some(grader.sample(&prelude, attempt.solution).as_module(&names)), ..request };
    let mut graded = judge_on(grader, &tests.orders, attempt, &request, bench).await?;
    let grade = &mut graded.grade;
    let expected = attempt.validation.tests;
    // It has kept some of the tests from being found or run.
    if grade.total < expected {
        if grade.verdict == Verdict::Passed {
            (grade.verdict, grade.reason) =
                (Verdict::Failed, format!("only {} of {expected} tests ran", grade.total));
        }
        grade.total = expected;
    }
    let is_passed = grade.verdict == Verdict::Passed;
    grade.score = match attempt.partial && !is_passed {
        // What fails around the tests, as a tear-down does, counts as one more.
        true => grade.passed as f64 / grade.total.max(grade.passed + 1) as f64,
        false => is_passed.into(),
    };
    if !tests.base.is_empty() {
        let base = Orders { sources: tests.base.clone(), ..tests.orders.clone() };
        let attempt = Attempt { partial: false, ..attempt };
        let passes = is_passed
            || judge_on(grader, &base, attempt, &request, bench).await?.grade.verdict == Verdict::Passed;
        grade.base_passed = Some(passes);
    }
    Ok(graded)
}

/// For partial credit, the tests after one that ended the solution's process go on with a new one.
async fn judge_on(
    grader: &Grader<'_>,
    orders: &Orders,
    attempt: Attempt<'_>,
    request: &RunRequest,
    bench: &mut Bench,
) -> Result<Graded, ErrorReply> {
    let Attempt { validation, partial, .. } = attempt;
    let test_ms = Some(grader.wall_ms()).filter(|_| grader.problem.rule.is_per_test);
    // Loading has the time of one more test.
    let for_all = test_ms.map(|each| {
        each.saturating_mul(validation.tests.max(100) + 1).min(grader.options.total_ms.unwrap_or(u64::MAX))
    });
    let mut left_ms = for_all.map_or(grader.wall_ms(), |all| grader.within_ceiling(all));
    let same_process = validation.same_process;
    let guard = !grader.options.same_process;
    let mut manner = Manner {
        plan: Some(&validation.plan),
        same_process,
        guard,
        keep_going: partial,
        test_ms,
        ..Manner::default()
    };
    let mut whole = None::<Grade>;
    let mut passed = 0;
    let mut skipped = 0;
    let mut lacked_memory = false;
    loop {
        let request =
            RunRequest { limits: Limits { wall_ms: Some(left_ms), ..request.limits }, ..request.clone() };
        let Tested { result, report } = test(grader, request, orders, manner, bench).await?;
        let run = result?;
        let grade = grade_of(&run, &report, test_ms.filter(|each| *each < left_ms));
        (passed, skipped) = (passed + report.passed, skipped + report.skipped);
        lacked_memory |= run.status == Status::OutOfMemory;
        let first =
            whole.take().map_or_else(|| grade.clone(), |first| outcome::with_figures_of(first, &grade));
        manner.skip += report.ended() + 1;
        left_ms = left_ms.saturating_sub(run.charged_time_ms.unwrap_or(0).max(1));
        if !partial || report.end == Some(End::Done) || left_ms == 0 || Some(manner.skip) >= report.total {
            let total = report.total.map_or(first.total, |total| total.saturating_sub(skipped));
            return Ok(Graded { grade: Grade { passed: passed.min(total), total, ..first }, lacked_memory });
        }
        whole = Some(Grade { total: report.total.unwrap_or(0), ..first });
    }
}

/// A solution that is refused for its imports has a result too.
pub async fn test(
    grader: &Grader<'_>,
    request: RunRequest,
    orders: &Orders,
    manner: Manner<'_>,
    bench: &mut Bench,
) -> Result<Tested, ErrorReply> {
    match Box::pin(bench.test(grader.engine, request, orders, manner, grader.caller)).await {
        Ok(Tested { result: Ok(run), report }) => Ok(Tested { result: Ok(finished(Ok(run))?), report }),
        Ok(faulty) => Ok(faulty),
        Err(early_end @ EarlyEnd::Verdict(_)) => {
            Ok(Tested { result: Ok(finished(Err(early_end))?), report: Report::default() })
        }
        Err(EarlyEnd::Error(error)) => Err(error),
    }
}

fn grade_of(run: &RunResult, report: &Report, test_ms: Option<u64>) -> Grade {
    let grade = Grade { total: 0, ..outcome::of(run) };
    let is_cut_short = matches!(report.end, None | Some(End::Lost)) && report.first_failure.is_none();
    match (run.status, test_ms) {
        (Status::Error, _) if is_cut_short && run.exit_code == Some(0) => outcome::left_early(grade),
        (Status::Timeout, Some(each)) => {
            Grade { reason: format!("A test ran out of time; each has {each} ms."), ..grade }
        }
        _ => grade,
    }
}
