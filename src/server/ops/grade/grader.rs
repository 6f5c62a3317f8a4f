//! The terms on which a problem's solutions are judged: its rule, as far as the user has not changed that.

use super::findings::Validation;
use super::memory::{Hash, Memory};
use crate::grading::problem::Problem;
use crate::grading::python::Sample;
use crate::protocol::{ErrorReply, Grade, GradeOptions, Limits, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::EarlyEnd;
use std::sync::Arc;

/// mxeval's time for a compiler.
const COMPILE_MS: u64 = 100_000;
/// Enough to explain a failure.
const OUTPUT_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy)]
pub struct Grader<'a> {
    pub engine: &'a Arc<Engine>,
    pub caller: &'a Caller,
    pub memory: &'a Memory,
    pub problem: &'a Problem,
    pub options: &'a GradeOptions,
    pub environment: Option<&'a str>,
    pub row_hash: Hash,
}

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub language: &'a str,
    /// Prompt included.
    pub solution: &'a str,
    pub partial: bool,
    pub validation: &'a Validation,
}

/// A grade, and whether any test ran out of memory.
pub struct Graded {
    pub grade: Grade,
    pub lacked_memory: bool,
}

impl From<Grade> for Graded {
    fn from(grade: Grade) -> Self {
        Self { lacked_memory: grade.verdict == crate::protocol::Verdict::OutOfMemory, grade }
    }
}

impl Grader<'_> {
    /// A request that lacks only its code and its time.
    pub fn request(&self, language: &str, memory_mb: Option<u64>) -> RunRequest {
        let ceilings = self.engine.config.ceilings();
        let compile_ms = COMPILE_MS.min(ceilings.compile_ms);
        let output_bytes = OUTPUT_BYTES.min(ceilings.output_bytes);
        RunRequest {
            language: Some(language.into()),
            environment: self.environment.map(Into::into),
            allow_empty: true,
            // What a zygote has loaded cannot be hidden.
            preload: self.hides_packages().then_some(false),
            outputs: Some(Vec::new()),
            limits: Limits {
                memory_mb,
                compile_ms: Some(compile_ms),
                output_bytes: Some(output_bytes),
                ..Limits::default()
            },
            ..RunRequest::default()
        }
    }

    /// For each test or for each sample, as the rule has it.
    pub fn wall_ms(&self) -> u64 {
        let wall_ms = self.options.timeout_ms.unwrap_or(self.problem.rule.wall_ms);
        let total_ms = self.options.total_ms.filter(|_| !self.problem.rule.is_per_test);
        self.within_ceiling(wall_ms.min(total_ms.unwrap_or(u64::MAX)))
    }

    pub fn within_ceiling(&self, wall_ms: u64) -> u64 {
        wall_ms.min(self.engine.config.ceilings().wall_ms)
    }

    pub fn hides_packages(&self) -> bool {
        self.problem.rule.hides_packages && !self.options.all_packages
    }

    /// All the Python that goes before a solution.
    pub fn prelude(&self, shared_code: &str) -> String {
        format!(
            "{}\n{}\n{shared_code}",
            self.options.prelude.as_deref().unwrap_or(self.problem.prelude),
            self.problem.head
        )
    }

    pub fn sample<'s>(&self, prelude: &'s str, code: &'s str) -> Sample<'s> {
        Sample { prelude, code, hides_packages: self.hides_packages() }
    }
}

/// Nobody waits for a run that they have cancelled, so that ends the request.
pub fn finished(outcome: Result<RunResult, EarlyEnd>) -> Result<RunResult, ErrorReply> {
    match outcome.or_else(EarlyEnd::into_reply)? {
        result if result.status == Status::Cancelled => Err(EarlyEnd::cancelled().into_error()),
        result => Ok(result),
    }
}
