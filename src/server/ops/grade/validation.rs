//! Tries a problem before its samples, and finds out how its tests must run. No sample has a say in that.
//!
//! A wrong score is worse than none: tests that an empty solution passes, an own solution that fails, and a missing
//! library would each give one.

use std::sync::Arc;

use super::findings::Validation;
use super::grader::{Attempt, Grader, finished};
use super::judge::judge;
use super::memory::{self, Hash};
use super::outcome::{self, fault, gist};
use super::{cases, program, python};
use crate::grading::libraries::Library;
use crate::grading::problem::{ProgramTests, PythonTests, Reference, Tests};
use crate::grading::python::stub;
use crate::languages::python::testing::{End, Manner};
use crate::protocol::{ErrorCode, ErrorReply, Grade, RunRequest, Status, Verdict};
use crate::server::ops::judging::{Bench, Tested};
use crate::server::ops::{run, tenants};

const PROBE_MS: u64 = 120_000;
const EMPTY_PASSES: &str = "an empty solution passes the problem's tests";

/// Nobody else's validation stands for the caller's, and none from before a reload.
fn key(grader: &Grader, subject: &[&[u8]]) -> Hash {
    let place = format!("{:?} {:?} {}", grader.caller.peer.owner(), grader.environment, grader.engine.serial);
    memory::hash(&[&[place.as_bytes()], subject].concat())
}

fn key_of_problem(grader: &Grader, what: &str) -> Hash {
    key(grader, &[what.as_bytes(), &grader.row_hash, &serde_json::to_vec(grader.options).unwrap_or_default()])
}

pub async fn of_problem(grader: &Grader<'_>, bench: &mut Bench) -> Result<Arc<Validation>, ErrorReply> {
    let (problem, key) = (grader.problem, key_of_problem(grader, "problem"));
    if grader.options.strict && problem.tests.are_inseparable() {
        return Err(fault("its tests must run in the sample's process, which strict refuses"));
    }
    let language = problem.language_for(None, grader.options.language.as_deref());
    let mut libraries = match &problem.tests {
        Tests::Program(tests) => {
            Library::used_by(&language, &[&(tests.prepare)(&problem.prompt), &tests.text])
        }
        _ => Vec::new(),
    };
    // Without its compiler, even an empty TypeScript program fails.
    libraries.insert(if language == "typescript" { libraries.len() } else { 0 }, Library::language_itself());
    for library in libraries {
        probe(grader, &language, &library).await?;
    }
    match &problem.tests {
        Tests::Python(tests) => grader.memory.remember(key, Box::pin(of_python(grader, tests, bench))).await,
        Tests::Program(_) => {
            grader.memory.remember(key, Box::pin(of_program(grader, &language, bench))).await
        }
        _ => Ok(Arc::default()),
    }
}

/// Fails unless the host has the library.
async fn probe(grader: &Grader<'_>, language: &str, library: &Library) -> Result<(), ErrorReply> {
    let run = async {
        let mut request = grader.request(language, grader.options.memory_mb);
        tenants::check_run(grader.engine, &grader.caller.tenant, &request)?;
        request.limits.wall_ms = Some(grader.within_ceiling(PROBE_MS));
        let (solution, tests) = library.probe(language);
        let grade = if language == "python" {
            let request = RunRequest { code: Some(solution), ..request };
            outcome::of(&finished(Box::pin(run::run_once(grader.engine, request, grader.caller)).await)?)
        } else {
            match program::judge(grader, &ProgramTests::new(tests.into()), &solution, request).await {
                // There is no empty program in this language. The samples find out whether there is a runtime.
                Err(error) if error.code == ErrorCode::JudgeFailed => return Ok(Validation::default()),
                other => other?,
            }
        };
        match grade.verdict {
            Verdict::Passed => Ok(Validation::default()),
            _ if !library.name.is_empty() => Err(fault(format_args!("the problem needs {}", library.name))),
            _ => Err(fault(format_args!(
                "even an empty {language} program does not pass on this host ({})",
                gist(&grade)
            ))),
        }
    };
    grader.memory.remember(key(grader, &[language.as_bytes(), library.name.as_bytes()]), run).await.map(drop)
}

async fn of_program(
    grader: &Grader<'_>,
    language: &str,
    bench: &mut Bench,
) -> Result<Validation, ErrorReply> {
    let mut validation = Validation { same_process: true, ..Validation::default() };
    let prompt = &grader.problem.prompt;
    let empty = match language {
        "ruby" => Some(format!("{prompt}\nend\n")),
        "javascript" | "typescript" | "r" | "perl" => Some(format!("{prompt}\n}}\n")),
        // A function without a body does not compile, or in C++ returns whatever a register holds.
        _ => None,
    };
    if let Some(solution) = &empty {
        let attempt = Attempt { language, solution, partial: false, validation: &validation };
        if judge(grader, attempt, bench).await?.verdict == Verdict::Passed {
            return Err(fault(EMPTY_PASSES));
        }
    }
    let own = own_solution(grader, language, &validation, bench).await?;
    validation.is_too_tight = accept_own(own)?;
    Ok(validation)
}

async fn of_python(
    grader: &Grader<'_>,
    tests: &PythonTests,
    bench: &mut Bench,
) -> Result<Validation, ErrorReply> {
    let must_share = grader.options.same_process || tests.are_inseparable;
    let mut validation = match with_stub(grader, tests, must_share, bench).await? {
        Ok(validation) => validation,
        Err(why) if grader.options.strict => {
            return Err(fault(format_args!(
                "its tests must run in the sample's process, which strict refuses: {why}"
            )));
        }
        Err(_) => with_stub(grader, tests, true, bench).await?.map_err(fault)?,
    };
    let mut own = own_solution(grader, "python", &validation, bench).await;
    let passes = |own: &Result<Option<Grade>, _>| matches!(own, Ok(grade) if grade.as_ref().is_none_or(|it| it.verdict == Verdict::Passed));
    let is_ours = own.as_ref().is_err_and(|error| error.code != ErrorCode::JudgeFailed);
    // What the tests share with a solution may show only when a right one runs.
    if !passes(&own) && !is_ours && !validation.same_process && !grader.options.strict {
        let shared = Validation { same_process: true, plan: validation.plan.clone(), ..validation };
        let own_there = own_solution(grader, "python", &shared, bench).await;
        if passes(&own_there) {
            (validation, own) = (with_stub(grader, tests, true, bench).await?.map_err(fault)?, own_there);
        }
    }
    validation.is_too_tight = accept_own(own?)?;
    Ok(validation)
}

/// Runs the tests on a solution that does nothing. The inner error says why they cannot run apart from a solution.
async fn with_stub(
    grader: &Grader<'_>,
    tests: &PythonTests,
    same_process: bool,
    bench: &mut Bench,
) -> Result<Result<Validation, String>, ErrorReply> {
    let mut request = grader.request("python", grader.options.memory_mb);
    let wall_ms = grader.within_ceiling(grader.wall_ms().max(grader.problem.rule.wall_ms) * 2);
    let head = if same_process { grader.prelude("") } else { String::new() };
    (request.code, request.limits.wall_ms) = (Some(stub(&head)), Some(wall_ms));
    let manner = Manner { survey: true, same_process, keep_going: true, ..Manner::default() };
    let Tested { result, report } = python::test(grader, request, &tests.orders, manner, bench).await?;
    if report.end == Some(End::Inseparable) {
        return Ok(Err(report.why));
    }
    let run = result?;
    let Some(plan) = report.plan else {
        return Err(fault(format_args!("its tests could not be read ({})", gist(&outcome::of(&run)))));
    };
    let total = report
        .total
        .filter(|_| report.end == Some(End::Done))
        .map(|total| total.saturating_sub(report.skipped));
    match run.status {
        Status::Ok => Err(fault(EMPTY_PASSES)),
        _ if report.end == Some(End::Unused) || total == Some(0) => {
            Err(fault("it has no test that runs and uses the solution"))
        }
        _ => Ok(Ok(Validation { plan, same_process, tests: total.unwrap_or(0), is_too_tight: false })),
    }
}

/// The grade of the problem's own solution, if it has one that is known to be right.
async fn own_solution(
    grader: &Grader<'_>,
    language: &str,
    validation: &Validation,
    bench: &mut Bench,
) -> Result<Option<Grade>, ErrorReply> {
    let Reference::Trusted(solution) = &grader.problem.reference else { return Ok(None) };
    let attempt = Attempt { language, solution, partial: false, validation };
    match judge(grader, attempt, bench).await? {
        // Some tests are random.
        grade if grade.verdict == Verdict::Failed => judge(grader, attempt, bench).await.map(Some),
        grade => Ok(Some(grade)),
    }
}

/// Says whether it ran into a limit. A faster sample may still pass then, and the limit may be the user's choice.
fn accept_own(grade: Option<Grade>) -> Result<bool, ErrorReply> {
    match grade.filter(|grade| grade.verdict != Verdict::Passed) {
        None => Ok(false),
        Some(Grade { verdict: Verdict::Timeout | Verdict::OutOfMemory, .. }) => Ok(true),
        Some(grade) => Err(fault(format_args!("the problem's own solution fails here ({})", gist(&grade)))),
    }
}

/// Fails if a problem's inputs and answers, or its checker, accept a program that does nothing.
pub async fn refuse_vacuous_cases(grader: &Grader<'_>, bench: &mut Bench) -> Result<(), ErrorReply> {
    let Tests::Cases(tests) = &grader.problem.tests else { return Ok(()) };
    let judging = cases::comparison(grader, tests);
    if judging.checker.is_none() && judging.interactor.is_none() {
        return if cases::accept_nothing(tests) { Err(fault(EMPTY_PASSES)) } else { Ok(()) };
    }
    let run = async {
        match with_empty_program(grader, bench).await {
            Ok(Verdict::Passed) => Err(fault(EMPTY_PASSES)),
            Err(error) if error.code != ErrorCode::JudgeFailed || judging.interactor.is_none() => Err(error),
            _ => Ok(Validation::default()),
        }
    };
    grader.memory.remember(key_of_problem(grader, "empty"), run).await.map(drop)
}

async fn with_empty_program(grader: &Grader<'_>, bench: &mut Bench) -> Result<Verdict, ErrorReply> {
    let attempt =
        Attempt { language: "python", solution: "", partial: false, validation: &Validation::default() };
    Ok(judge(grader, attempt, bench).await?.verdict)
}

/// The grade of a sample whose judging ended in `error`. An interactor that has no trouble with a silent program, and
/// fails on this one, has rejected it.
pub async fn blame(grader: &Grader<'_>, error: ErrorReply, bench: &mut Bench) -> Result<Grade, ErrorReply> {
    let has_crashed =
        error.code == ErrorCode::JudgeFailed && error.message.starts_with("interactor: it gave no verdict");
    if has_crashed
        && !error.message.contains("nextpass.in")
        && with_empty_program(grader, bench).await.is_ok()
    {
        return Ok(outcome::failed("The interactor could not read what the program said."));
    }
    Ok(Grade::not_judged(&error))
}
