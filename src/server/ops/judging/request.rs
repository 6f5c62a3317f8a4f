//! Which of a request's fields for judging go together, and how they make its program start.

use crate::ipc::init::Keep;
use crate::languages::python::task;
use crate::protocol::{CaseIsolation, Compare, ErrorReply, RunRequest};
use crate::server::engine::plan::{Plan, Style};
use crate::server::ops::validate::require;

const MAX_ENTRY_POINTS: usize = 256;

/// The fields that say something about cases, and whether each is given.
fn about_cases(request: &RunRequest) -> [(&'static str, bool); 7] {
    [
        ("compare", request.compare.is_some()),
        ("tolerance", request.tolerance.is_some()),
        ("case_isolation", request.case_isolation.is_some()),
        ("function", request.function.is_some()),
        ("checker", request.checker.is_some()),
        ("interactor", request.interactor.is_some()),
        ("limits.total_ms", request.limits.total_ms.is_some()),
    ]
}

fn forbid<'a>(fields: impl IntoIterator<Item = (&'a str, bool)>, why: &str) -> Result<(), ErrorReply> {
    match fields.into_iter().find(|(_, given)| *given) {
        Some((name, _)) => Err(ErrorReply::invalid(format_args!("{name} {why}"))),
        None => Ok(()),
    }
}

/// For a kind of request in which nothing is judged.
pub fn check_absent(request: &RunRequest, kind: &str) -> Result<(), ErrorReply> {
    let given = [
        ("cases", request.cases.is_some()),
        ("test_set", request.test_set.is_some()),
        ("tests", request.tests.is_some()),
    ];
    forbid(given, &format!("cannot be used with {kind}"))?;
    check(request)
}

pub fn check(request: &RunRequest) -> Result<(), ErrorReply> {
    let entry_points = &request.entry_points;
    require(request.tests.is_some() || entry_points.is_empty(), "entry_points go with tests")?;
    require(
        entry_points.len() <= MAX_ENTRY_POINTS && entry_points.iter().all(|name| task::is_name(name)),
        format_args!("entry_points must be up to {MAX_ENTRY_POINTS} names of Python functions"),
    )?;
    let judged = request.cases.is_some() || request.test_set.is_some() || request.tests.is_some();
    require(request.tools.is_empty() || !judged, "tools do not go with cases or tests")?;
    if request.cases.is_none() && request.test_set.is_none() {
        return forbid(about_cases(request), "goes with cases");
    }
    require(request.cases.is_none() || request.test_set.is_none(), "give either cases or test_set")?;
    require(request.tests.is_none(), "give either cases or tests")?;
    require(
        request.stdin.as_ref().is_none_or(|stdin| stdin.is_empty()) && !request.stdin_open,
        "each case has its own stdin",
    )?;
    require(!request.stream, "the output of cases cannot be streamed")?;
    check_cases(request)
}

/// For the fields that say how cases are judged.
pub fn check_cases(request: &RunRequest) -> Result<(), ErrorReply> {
    let RunRequest { function, checker, interactor, compare, tolerance, .. } = request;
    require(tolerance.is_none_or(|tolerance| tolerance >= 0.0), "tolerance must not be negative")?;
    if checker.is_some() || interactor.is_some() {
        let given = [
            ("function", function.is_some()),
            ("compare", compare.is_some()),
            ("tolerance", tolerance.is_some()),
        ];
        forbid(given, "cannot be used with a checker or an interactor")?;
    }
    if let (Some(_), Some(interactor)) = (checker, interactor) {
        let writes_output = interactor.protocol == crate::protocol::JudgeProtocol::Testlib;
        require(writes_output, "only a testlib interactor leaves output for a checker")?;
    }
    let Some(function) = function else {
        let is_numeric = matches!(compare, Some(Compare::Float | Compare::Numbers | Compare::NumbersAnyCase));
        return require(
            tolerance.is_none() || is_numeric,
            "tolerance goes with compare \"float\" or \"numbers\", or with function",
        );
    };
    require(function.splitn(2, '.').all(task::is_name), "function must be a name such as f or Solution.f")?;
    require(
        matches!(compare, None | Some(Compare::Exact | Compare::Livecodebench)),
        "with function, compare may be \"exact\" or \"livecodebench\"; tolerance needs neither",
    )
}

pub fn is_python(plan: &Plan) -> bool {
    plan.runtime.is_some_and(|runtime| task::can_take_tasks(&runtime.definition))
}

/// How a program starts when it has one job after another. `keep` is what `process` means for it.
pub fn style(plan: &Plan, isolation: CaseIsolation, keep: Keep) -> Result<Style, ErrorReply> {
    let function = plan.request.function.as_deref();
    let python = is_python(plan);
    require(python || function.is_none(), "function is for Python")?;
    if isolation == CaseIsolation::Interpreter && !python {
        require(
            plan.runtime.is_some_and(|runtime| !runtime.definition.cases.run.is_empty()),
            "case_isolation \"interpreter\" is for Python, Java and JavaScript; \"process\" is for any language",
        )?;
        // A runner has no input but files, and a budget would be charged with what it does.
        let has_case_runner =
            plan.reading.suits_case_runner && plan.budget.is_none() && plan.request.interactor.is_none();
        let keep = if has_case_runner { Keep::AsItIs } else { keep };
        return Ok(Style { buffered: true, keep, has_case_runner, ..Style::default() });
    }
    let (keep, task) = match isolation {
        CaseIsolation::Interpreter => (Keep::AsItIs, Some(task::cases(false, function))),
        CaseIsolation::Process if !python => (keep, None),
        // A budget would be charged with our forks. There, a warm jail for each case is the next fastest.
        CaseIsolation::Process if plan.budget.is_none() => (keep, Some(task::cases(true, function))),
        _ => (Keep::No, function.map(|_| task::cases(false, function))),
    };
    Ok(Style { buffered: true, keep, resident: task.is_some(), task, has_case_runner: false })
}
