//! The verdict on all of a request's cases.

use super::early_end::EarlyEnd;
use crate::protocol::{RunResult, Status};

/// For an interpreted program that cannot be parsed, from the case that showed it.
pub fn unparsable(case: &RunResult) -> EarlyEnd {
    EarlyEnd::Verdict(Box::new(RunResult {
        status: Status::CompileError,
        message: Some("The program could not be parsed; the messages are on stderr.".into()),
        exit_code: case.exit_code,
        stderr: case.stderr.clone(),
        stderr_size: case.stderr_size,
        stderr_truncated: case.stderr_truncated,
        isolation: case.isolation.clone(),
        ..RunResult::default()
    }))
}

/// For any result of a request that asked for `total` cases, whether they ran or not.
pub fn count_cases(result: &mut RunResult, total: usize) {
    let passed = result.cases.iter().flatten().filter(|case| case.status == Status::Ok).count();
    (result.cases_passed, result.cases_total) = (Some(passed as u64), Some(total as u64));
}

/// The verdict and streams of the first case that failed, or else of the last; times are sums, memory is the highest.
pub fn sum_up(cases: Vec<RunResult>) -> RunResult {
    let has_failed = |case: &RunResult| case.status != Status::Ok;
    // A case that `total_ms` cut short was not the first to fail if a later one had failed by then.
    let by_itself =
        |case: &RunResult| has_failed(case) && !case.limits_hit.iter().any(|limit| limit == "total_ms");
    let failed = cases.iter().position(by_itself).or_else(|| cases.iter().position(has_failed));
    let mut whole = failed.map(|index| &cases[index]).or(cases.last()).cloned().unwrap_or_default();
    if let Some(index) = failed {
        whole.message = whole.message.map(|message| format!("Case {}: {message}", index + 1));
    }
    whole.execution_time_ms =
        cases.iter().filter_map(|case| case.execution_time_ms).reduce(u64::saturating_add);
    whole.charged_time_ms = cases.iter().filter_map(|case| case.charged_time_ms).reduce(u64::saturating_add);
    whole.cpu_time_ms = cases.iter().filter_map(|case| case.cpu_time_ms).reduce(u64::saturating_add);
    whole.queue_time_ms = cases.first().and_then(|case| case.queue_time_ms);
    whole.peak_memory_bytes = cases.iter().filter_map(|case| case.peak_memory_bytes).max();
    whole.limits_hit = cases
        .iter()
        .flat_map(|case| case.limits_hit.clone())
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect();
    RunResult { returned: None, artifacts: Vec::new(), warnings: Vec::new(), cases: Some(cases), ..whole }
}
