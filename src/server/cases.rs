//! One program against many test cases, each in a fresh jail. The answers stay in the server.

use futures_util::{StreamExt, stream};

use super::compare::{DEFAULT_TOLERANCE, difference};
use super::crunch;
use super::execute::Outcome;
use super::peer::Asker;
use super::run::Program;
use crate::protocol::{Case, ErrorReply, RunResult, Status};

/// Output is compared whole up to this many times the answer's length (more digits and more blanks can be right),
/// plus `output_bytes`. Anything longer is wrong.
const ANSWER_FACTOR: u64 = 8;

pub async fn run_all(program: &Program<'_>, cases: &[Case], asker: &Asker) -> Result<RunResult, ErrorReply> {
    let (daemon, plan) = (program.daemon, program.plan);
    // All cases together may return what one run at the ceiling could.
    let mut output_room = 2 * daemon.ceilings.output_bytes;
    let caps = plan.collect(daemon);
    let (mut artifact_room, mut file_room) = (caps.max_bytes, caps.max_files);
    let runs: Vec<_> = cases.iter().map(|case| run_case(program, case, asker)).collect();
    let mut runs = stream::iter(runs).buffered(2 * daemon.scheduler.slots() + 6);
    let mut results = Vec::new();
    while let Some(mut result) = runs.next().await.transpose()? {
        share_output(&mut result, &mut output_room);
        let before = result.artifacts.len();
        result.artifacts.retain(|file| {
            let left = artifact_room.checked_sub(file.size).zip(file_room.checked_sub(1));
            left.map(|left| (artifact_room, file_room) = left).is_some()
        });
        if result.artifacts.len() < before {
            result.warnings =
                vec!["files were left out: earlier cases have used up the result's room".into()];
        }
        result.warnings.truncate(2);
        let stop = result.status == Status::Cancelled
            || (result.status != Status::Ok && plan.request.stop_on_failure);
        results.push(result);
        if stop {
            break;
        }
    }
    Ok(sum_up(results))
}

async fn run_case(program: &Program<'_>, case: &Case, asker: &Asker) -> Result<RunResult, ErrorReply> {
    let request = &program.plan.request;
    let keep = case.expected.as_ref().map_or(0, |answer| {
        answer.len() as u64 * ANSWER_FACTOR + program.plan.bounds.output_bytes.max(1 << 16)
    });
    let mut wrong = None;
    let compare = |outcome: &mut Outcome| {
        let (Some(expected), output) = (&case.expected, &outcome.stdout) else { return };
        let (how, tolerance) =
            (request.compare.unwrap_or_default(), request.tolerance.unwrap_or(DEFAULT_TOLERANCE));
        let place = crunch(output.kept.len(), || difference(&output.kept, expected, how, tolerance));
        wrong = place
            .map(|place| format!("The output differs from the expected answer at {place}."))
            .or_else(|| output.is_cut().then(|| "The output is far longer than the expected answer.".into()));
    };
    let mut result = program.run(&case.stdin, keep, asker, compare).await?;
    if result.status == Status::Ok && wrong.is_some() {
        (result.status, result.message) = (Status::WrongAnswer, wrong);
    }
    Ok(result)
}

/// Empties the streams that no longer fit in `room`.
fn share_output(result: &mut RunResult, room: &mut u64) {
    let streams = [
        (&mut result.stdout, &mut result.stdout_base64, &mut result.stdout_truncated),
        (&mut result.stderr, &mut result.stderr_base64, &mut result.stderr_truncated),
    ];
    for (text, exact, truncated) in streams {
        match room.checked_sub(text.len() as u64) {
            Some(left) => *room = left,
            None => (*text, *exact, *truncated) = (String::new(), None, true),
        }
    }
}

/// The verdict and streams of the first case that failed, or else of the last; times are sums, memory is the highest.
fn sum_up(cases: Vec<RunResult>) -> RunResult {
    let failed = cases.iter().position(|case| case.status != Status::Ok);
    let mut whole = failed.map(|index| &cases[index]).or(cases.last()).cloned().unwrap_or_default();
    if let Some(index) = failed {
        whole.message = whole.message.map(|message| format!("Case {}: {message}", index + 1));
    }
    whole.execution_time_ms =
        cases.iter().filter_map(|case| case.execution_time_ms).reduce(u64::saturating_add);
    whole.cpu_time_ms = cases.iter().filter_map(|case| case.cpu_time_ms).reduce(u64::saturating_add);
    whole.queue_time_ms = cases.first().and_then(|case| case.queue_time_ms);
    whole.peak_memory_bytes = cases.iter().filter_map(|case| case.peak_memory_bytes).max();
    whole.limits_hit = cases
        .iter()
        .flat_map(|case| case.limits_hit.clone())
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect();
    RunResult { artifacts: Vec::new(), warnings: Vec::new(), cases: Some(cases), ..whole }
}
