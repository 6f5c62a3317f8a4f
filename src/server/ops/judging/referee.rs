//! A checker or an interactor: a program of the client's that sees the answers, in a jail of its own.

use std::sync::Arc;

use super::request::style;
use crate::config::limits::Bounds;
use crate::ipc::init::{Collect, Keep};
use crate::protocol::{Case, CaseIsolation, ErrorReply, JudgeProgram, JudgeProtocol, RunRequest, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::bundle::Bundle;
use crate::server::engine::context::Engine;
use crate::server::engine::facts::Facts;
use crate::server::engine::job::Job;
use crate::server::engine::judge::{EarlyEnd, Feedback, Opinion, judge_failed};
use crate::server::engine::place::Place;
use crate::server::engine::plan::Plan;
use crate::server::engine::program::Program;
use crate::server::ops::validate::{self, require};
use crate::server::supply::scheduler::Turn;
use crate::server::util::cannot;

/// A case's files, apart from the referee's own.
const INPUT: &str = "/tmp/case/input";
const OUTPUT: &str = "/tmp/case/output";
const ANSWER: &str = "/tmp/case/answer";
const FEEDBACK: &str = "/tmp/case/feedback/";
const MESSAGE: &str = "/tmp/case/feedback/judgemessage.txt";
const SCORE: &str = "/tmp/case/feedback/score.txt";
const SCORE_MULTIPLIER: &str = "/tmp/case/feedback/score_multiplier.txt";
const NEXT_PASS: &str = "/tmp/case/feedback/nextpass.in";
/// An interactor outlasts its program by this much, so that two sides which both wait are the program's timeout.
const EXTRA_MS: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    Checker,
    Interactor,
}

impl Duty {
    pub fn name(self) -> &'static str {
        if self == Self::Checker { "checker" } else { "interactor" }
    }
}

/// A referee that has been checked, and not yet compiled.
pub struct Appointment<'a> {
    duty: Duty,
    protocol: JudgeProtocol,
    max_points: Option<f64>,
    plan: Plan<'a>,
}

impl<'a> Appointment<'a> {
    /// `subject` is the program that it judges.
    pub fn new(
        engine: &'a Engine,
        duty: Duty,
        given: JudgeProgram,
        subject: &Plan,
    ) -> Result<Self, ErrorReply> {
        let JudgeProgram { language, code, files, protocol, args, limits, max_points } = given;
        let is_positive = max_points.is_none_or(|points| points > 0.0);
        require(is_positive, format_args!("{}: max_points must be above 0", duty.name()))?;
        let paths = match protocol {
            JudgeProtocol::Testlib => [INPUT, OUTPUT, ANSWER],
            JudgeProtocol::Kattis => [INPUT, ANSWER, FEEDBACK],
            JudgeProtocol::OpenR1 => [INPUT, ANSWER, OUTPUT],
        };
        require(
            duty == Duty::Checker || protocol != JudgeProtocol::OpenR1,
            "open_r1 is a protocol for checkers",
        )?;
        let args = paths.map(String::from).into_iter().chain(args).collect();
        let usual = engine.config.defaults();
        let ceilings = engine.config.ceilings();
        // A case's files count against both its memory and its disk.
        let memory_mb = usual.memory_mb.max(subject.bounds.memory_mb);
        let wall_ms = usual.wall_ms.max(subject.bounds.wall_ms + EXTRA_MS);
        let defaults = Bounds {
            wall_ms,
            ..Bounds { memory_mb, disk_mb: memory_mb.max(usual.disk_mb), ..usual }.within(&ceilings)
        };
        // An environment need not have the language of its problems' checkers.
        let has_it = subject.environment.is_some_and(|environment| environment.find(&language).is_some());
        let environment = subject.request.environment.clone().filter(|_| has_it);
        let request = RunRequest { environment, files, args, limits, ..RunRequest::code(language, code) };
        let named = |error: ErrorReply| ErrorReply::new(error.code, format_args!("{}: {error}", duty.name()));
        let mut plan = validate::plan(engine, request, Some(&defaults)).map_err(named)?;
        let shared = subject.request.case_isolation.is_some_and(|isolation| isolation != CaseIsolation::Jail);
        plan.style =
            style(&plan, if shared { CaseIsolation::Process } else { CaseIsolation::Jail }, Keep::AsItIs)?;
        Ok(Self { duty, protocol, max_points, plan })
    }

    pub async fn compile(&self, engine: &'a Arc<Engine>, caller: &Caller) -> Result<Referee<'_>, EarlyEnd> {
        let program = Program::new(engine, &self.plan, caller)
            .await
            .map_err(|early_end| blame(self.duty, early_end))?;
        Ok(Referee { duty: self.duty, protocol: self.protocol, max_points: self.max_points, program })
    }
}

/// A verdict on a referee is none on the program that it was to judge.
fn blame(duty: Duty, early_end: EarlyEnd) -> EarlyEnd {
    match early_end {
        EarlyEnd::Verdict(result) if result.status != Status::Cancelled => judge_failed(
            duty.name(),
            format_args!("{}\n{}", result.message.unwrap_or_default(), result.stderr),
        )
        .into(),
        other => other,
    }
}

pub struct Referee<'a> {
    pub duty: Duty,
    pub protocol: JudgeProtocol,
    max_points: Option<f64>,
    pub program: Program<'a>,
}

impl Referee<'_> {
    /// What it finds of a case. Each file is written anew, so nothing of the last case is taken for this one's.
    pub fn files(&self, case: &Case, output: &[u8]) -> Result<Bundle, ErrorReply> {
        let answer = case.expected.as_deref().unwrap_or_default();
        let output = if self.protocol == JudgeProtocol::Kattis { &[] } else { output };
        let given = [(INPUT, &case.stdin[..]), (ANSWER, answer), (OUTPUT, output)];
        let files = given.into_iter().chain(self.feedback_files().iter().map(|path| (*path, &[][..])));
        Bundle::new(files.map(|(path, data)| (path.into(), data, false))).map_err(cannot("hold the case"))
    }

    fn feedback_files(&self) -> &'static [&'static str] {
        if self.protocol == JudgeProtocol::Kattis {
            &[MESSAGE, SCORE, SCORE_MULTIPLIER, NEXT_PASS]
        } else {
            &[MESSAGE]
        }
    }

    /// With `wants_output`, the file that a testlib interactor writes comes back too.
    pub fn job<'a>(&'a self, files: &'a Bundle, wants_output: bool) -> Result<Job<'a>, ErrorReply> {
        let job = self.program.job()?;
        let patterns = self
            .feedback_files()
            .iter()
            .copied()
            .chain(wants_output.then_some(OUTPUT))
            .map(Into::into)
            .collect();
        let collect = Collect { patterns: Some(patterns), max_files: 5, max_bytes: job.bounds.disk_mb << 20 };
        Ok(Job { own_files: Some(files), collect, ..job })
    }

    /// Its opinion, and the output file if that was wanted.
    pub async fn hear(
        &self,
        mut facts: Facts,
        place: &mut Place,
        turn: &Turn,
        caller: &Caller,
    ) -> Result<(Opinion, Vec<u8>), EarlyEnd> {
        let mut take = |path| {
            facts.files.iter_mut().find(|file| file.path == path).map(|file| std::mem::take(&mut file.data))
        };
        let [message, score, score_multiplier, next_pass, output] =
            [MESSAGE, SCORE, SCORE_MULTIPLIER, NEXT_PASS, OUTPUT].map(|path| take(path).unwrap_or_default());
        let feedback = Feedback { message, score, score_multiplier, next_pass };
        let result = self.program.judge(facts)?;
        // An interpreter that cannot parse it may exit with the code that means a wrong answer.
        self.program
            .check_syntax(&result, place, turn, caller)
            .await
            .map_err(|early_end| blame(self.duty, early_end))?;
        Ok((Opinion::read(self.protocol, self.max_points, &result, &feedback), output))
    }
}
