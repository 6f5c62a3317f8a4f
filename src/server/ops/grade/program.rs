//! A solution in one program with its tests, as other languages than Python have them.

use super::grader::{Grader, finished};
use super::outcome;
use crate::grading::problem::ProgramTests;
use crate::grading::program::{self, Code};
use crate::ipc::layout::WORKSPACE;
use crate::protocol::{ErrorCode, ErrorReply, Grade, RunRequest, Verdict};
use crate::server::ops::run;
use crate::server::util::random_id;

pub async fn judge(
    grader: &Grader<'_>,
    tests: &ProgramTests,
    solution: &str,
    request: RunRequest,
) -> Result<Grade, ErrorReply> {
    let language = request.language.as_deref().unwrap_or_default();
    let proof = format!("{WORKSPACE}/{}", random_id()?);
    let code =
        Code { language, solution: &(tests.prepare)(solution), tests: &tests.text, dialect: tests.dialect };
    let code =
        program::build(&code, &proof).map_err(|cause| ErrorReply::new(ErrorCode::JudgeFailed, cause))?;
    let request = RunRequest {
        language: Some(program::runtime(language).into()),
        code: Some(code),
        outputs: Some(vec![proof]),
        optimize: Some(false),
        ..request
    };
    let run = finished(Box::pin(run::run_once(grader.engine, request, grader.caller)).await)?;
    Ok(match outcome::of(&run) {
        grade if grade.verdict == Verdict::Passed && run.artifacts.is_empty() => outcome::left_early(grade),
        grade => grade,
    })
}
