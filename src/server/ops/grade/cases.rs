//! A solution against inputs and answers.

use super::grader::{Attempt, Graded, Grader, finished};
use super::outcome;
use crate::grading::problem::{CaseTests, Comparison};
use crate::protocol::{
    Case, CaseIsolation, Compare, ErrorReply, Grade, RunRequest, RunResult, Status, Verdict,
};
use crate::server::engine::judge::judge_failed;
use crate::server::ops::judging::{self, Cases};

pub async fn judge(
    grader: &Grader<'_>,
    tests: &CaseTests,
    attempt: Attempt<'_>,
    mut request: RunRequest,
) -> Result<Graded, ErrorReply> {
    let Comparison { compare, tolerance, checker, interactor } = comparison(grader, tests);
    let prelude = grader.prelude("");
    let is_python = attempt.language == "python";
    let sample = grader.sample(&prelude, attempt.solution);
    let usual =
        if is_python && interactor.is_none() { CaseIsolation::Interpreter } else { CaseIsolation::Process };
    request.limits.total_ms = grader.options.total_ms;
    let request = RunRequest {
        code: Some(match &tests.function {
            Some(function) => sample.as_function(function),
            None if is_python => sample.as_script(tests.ignores_exit),
            None => attempt.solution.into(),
        }),
        function: tests.function.as_ref().map(|_| "nscell_call".into()),
        case_isolation: grader.options.case_isolation.or(Some(usual)),
        stop_on_failure: !attempt.partial,
        compare,
        tolerance,
        checker,
        interactor,
        ..request
    };
    judging::check_cases(&request)?;
    let mut best: Option<Graded> = None;
    for cases in &tests.readings {
        let given = Cases::Given(cases.clone());
        let run = finished(
            Box::pin(judging::run_cases(grader.engine, request.clone(), &given, grader.caller)).await,
        )?;
        let graded = grade(&run, cases.len(), attempt.partial)?;
        // Only a wrong answer can be due to the reading.
        let is_final = !run
            .cases
            .iter()
            .flatten()
            .any(|case| [Status::WrongAnswer, Status::Error].contains(&case.status));
        best = best
            .filter(|best| best.grade.score >= graded.grade.score && (attempt.partial || !is_final))
            .or(Some(graded));
        if is_final {
            break;
        }
    }
    best.ok_or_else(|| ErrorReply::invalid("it has no tests"))
}

/// The row's own rule comes first, then the user's, then the layout's.
pub fn comparison(grader: &Grader, tests: &CaseTests) -> Comparison {
    let (CaseTests { own, usual, .. }, options) = (tests, grader.options);
    if tests.function.is_some() {
        // The other options are about printed output.
        let tolerance = own.tolerance.or(options.tolerance);
        return Comparison { compare: own.compare.or(usual.compare), tolerance, ..own.clone() };
    }
    let has_own = own.compare.is_some() || own.checker.is_some() || own.interactor.is_some();
    let checker = own.checker.clone().or_else(|| options.checker.clone().filter(|_| !has_own));
    if checker.is_some() || own.interactor.is_some() {
        return Comparison { checker, interactor: own.interactor.clone(), ..Comparison::default() };
    }
    let tolerance = own.tolerance.or(options.tolerance.filter(|_| !has_own));
    let is_numeric = |rule: &Compare| matches!(rule, Compare::Numbers | Compare::NumbersAnyCase);
    match own.compare.or(options.compare) {
        None if tolerance.is_none() => usual.clone(),
        None => Comparison {
            compare: usual.compare.filter(is_numeric).or(Some(Compare::Numbers)),
            tolerance,
            ..Comparison::default()
        },
        compare => Comparison { compare, tolerance, ..Comparison::default() },
    }
}

fn grade(run: &RunResult, total: usize, partial: bool) -> Result<Graded, ErrorReply> {
    let cases = || run.cases.iter().flatten();
    if cases().any(|case| case.points.is_some() && case.credit.is_none()) {
        return Err(judge_failed(
            "checker",
            "it gives points, and nothing says what full marks are; set its max_points",
        ));
    }
    let credit = |case: &RunResult| case.credit.unwrap_or((case.status == Status::Ok).into());
    let mut grade = Grade { passed: run.cases_passed.unwrap_or(0), total: total as u64, ..outcome::of(run) };
    if partial {
        grade.score = cases().map(credit).sum::<f64>() / total as f64 + 0.0;
    }
    let is_unparsable = |name: &str| ["SyntaxError", "IndentationError", "TabError"].contains(&name);
    if grade.verdict == Verdict::Failed && run.exception.as_ref().is_some_and(|it| is_unparsable(&it.name)) {
        grade.verdict = Verdict::CompileError;
    }
    Ok(Graded { grade, lacked_memory: run.limits_hit.iter().any(|limit| limit == "memory_mb") })
}

/// Whether it is enough to print nothing, or to return None.
pub fn accept_nothing(tests: &CaseTests) -> bool {
    let is_blank = |case: &Case| match &case.returns {
        Some(value) => value.json() == "null",
        None => case.expected.as_ref().is_none_or(|text| text.trim_ascii().is_empty()),
    };
    tests.readings.iter().any(|cases| cases.iter().all(is_blank))
}
