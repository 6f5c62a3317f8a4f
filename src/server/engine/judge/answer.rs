//! Whether a program that ran well gave the right answer: its output, or a function's value.

use crate::languages::python::task::CallReport;
use crate::protocol::{Data, RunResult, Status};
use crate::server::engine::compare::{DEFAULT_TOLERANCE, difference};
use crate::server::engine::output::Output;
use crate::server::engine::value::{Rule, Value};

pub fn wrong_answer(result: &mut RunResult, why: impl Into<String>) {
    fail(result, Status::WrongAnswer, why);
}

/// An earlier failure stands.
pub(super) fn fail(result: &mut RunResult, status: Status, why: impl Into<String>) {
    if result.status == Status::Ok {
        (result.status, result.message) = (status, Some(why.into()));
    }
}

/// What is wrong with `output`, if anything. The answer itself is not quoted.
pub fn output_mistake(output: &Output, expected: &[u8], rule: Rule) -> Option<String> {
    let how = rule.compare.unwrap_or_default();
    let tolerance = rule.tolerance.unwrap_or(DEFAULT_TOLERANCE);
    difference(&output.kept, expected, how, tolerance)
        .map(|place| format!("The output differs from the expected answer at {place}."))
        .or_else(|| output.is_cut().then(|| "The output is far longer than the expected answer.".into()))
}

/// Completes a function's result from its `report`. Without `expected`, a value of up to `room` bytes comes back.
pub fn judge_call(result: &mut RunResult, report: &Output, expected: Option<&Value>, rule: Rule, room: u64) {
    if report.is_cut() {
        return wrong_answer(
            result,
            "The function returned far more than the expected value, or than output_bytes.",
        );
    }
    let CallReport { value, returned, unfit, exception } =
        serde_json::from_slice(&report.kept).unwrap_or_default();
    if let (Some(exception), Status::Error) = (&exception, result.status) {
        result.message = Some(format!("The code raised {:.100}.", exception.name));
    }
    (result.value, result.exception) = (value, exception);
    match (returned.map(|text| (text.get(), Value::parse(text.get()))), expected) {
        (Some((_, Ok(value))), Some(expected)) => {
            if !value.matches(expected, rule) {
                wrong_answer(result, "The function's value differs from the expected one.");
            }
        }
        (Some((text, Ok(_))), None) if text.len() as u64 <= room => {
            result.returned = Data::from_json(text).ok()
        }
        (Some((_, Ok(_))), None) => {
            result.limits_hit.push("output_bytes".into());
            result.warnings.push("the function's value was left out: it is longer than output_bytes".into());
        }
        (Some((_, Err(problem))), _) => {
            wrong_answer(result, format!("The function's value is not plain data: {problem}."))
        }
        (None, _) => match unfit {
            Some(what) => {
                wrong_answer(result, format!("The function returned {what:.200}, which is not plain data."))
            }
            None => fail(result, Status::Error, "The program ended before the function returned."),
        },
    }
}
