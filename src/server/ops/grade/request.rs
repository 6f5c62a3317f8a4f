//! One request: its row is read and tried, and then its samples are judged side by side.

use std::sync::Arc;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::findings::Validation;
use super::grader::{Attempt, Grader};
use super::memory::Memory;
use super::outcome;
use super::{judge, validation};
use crate::grading::answer;
use crate::grading::problem::Tests;
use crate::protocol::{
    ErrorCode, ErrorReply, Grade, GradeOptions, GradeRequest, Grades, Limits, Sample, Verdict,
};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::ops::judging::Bench;
use crate::server::ops::tenants;
use crate::server::ops::test_sets::TestSets;
use crate::server::ops::validate::{self, at_most, require};
use crate::server::util::lock;

const MAX_SAMPLES: usize = 256;
/// How often a request whose samples share the tests' jail considers opening more such jails.
const WIDEN_PERIOD: Duration = Duration::from_millis(15);
/// How often a sample is tried when the daemon fails at it.
const ATTEMPTS: u32 = 3;

pub async fn grade(
    engine: &Arc<Engine>,
    memory: &Memory,
    test_sets: &TestSets,
    mut request: GradeRequest,
    caller: &Caller,
) -> Result<Grades, ErrorReply> {
    let source = memory.take_row(&mut request, test_sets, caller)?;
    let GradeRequest { samples, options, environment, .. } = &request;
    check(engine, &request, caller)?;
    let loaded = memory.load(source, options, caller).await?;
    let problem = &loaded.problem;
    let environment = environment.as_deref();
    let grader = Grader { engine, caller, memory, problem, options, environment, row_hash: loaded.hash };
    let mut bench = Bench::default();
    let validation = Box::pin(validation::of_problem(&grader, &mut bench)).await?;
    if samples.is_empty() {
        Box::pin(validation::refuse_vacuous_cases(&grader, &mut bench)).await?;
    }
    let queue = Queue { grader, validation: &validation, samples, next: 0.into() };
    let grades = queue.judge_all(bench).await?;
    let passed = grades.iter().filter(|grade| grade.verdict == Verdict::Passed).count();
    let uid = caller.peer.uid;
    let pid = caller.peer.pid;
    let tenant = &caller.tenant.name;
    tracing::info!(uid, pid, suite = loaded.layout, samples = grades.len(), passed, %tenant, "grade");
    Ok(Grades { grades, is_too_tight: validation.is_too_tight })
}

fn check(engine: &Arc<Engine>, request: &GradeRequest, caller: &Caller) -> Result<(), ErrorReply> {
    let GradeOptions { timeout_ms, total_ms, memory_mb, same_process, strict, .. } = request.options;
    at_most(request.samples.len(), MAX_SAMPLES, "samples")?;
    require(!(same_process && strict), "give either same_process or strict")?;
    validate::environment(engine, request.environment.as_deref())?;
    tenants::check_environment(&caller.tenant, request.environment.as_deref())?;
    let asked = Limits { wall_ms: timeout_ms, total_ms, memory_mb, ..Limits::default() };
    validate::bounds(&engine.config, &engine.config.defaults(), &asked).map(drop)
}

struct Queue<'a> {
    grader: Grader<'a>,
    validation: &'a Validation,
    samples: &'a [Sample],
    next: Mutex<usize>,
}

impl Queue<'_> {
    async fn judge_all(&self, first: Bench) -> Result<Vec<Grade>, ErrorReply> {
        // A worker that keeps a jail saves that for each further sample, so more come only while cores are idle.
        let keeps_jails =
            matches!(self.grader.problem.tests, Tests::Python(_)) && !self.validation.same_process;
        let more = |count| (0..count).map(|_| Bench::default());
        let at_first = if keeps_jails { 0 } else { self.samples.len().saturating_sub(1) };
        let mut workers: FuturesUnordered<_> =
            more(at_first).chain([first]).map(|it| self.work(it)).collect();
        let mut grades = Vec::new();
        let mut widen = tokio::time::interval(WIDEN_PERIOD);
        widen.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        widen.reset();
        loop {
            let untaken = || self.samples.len().saturating_sub(*lock(&self.next));
            tokio::select! {
                done = workers.next() => match done {
                    Some(done) => grades.extend(done?),
                    None => break,
                },
                _ = widen.tick(), if untaken() > 0 => if !self.grader.engine.scheduler.is_contended() {
                    let count = workers.len().min(untaken());
                    workers.extend(more(count).map(|it| self.work(it)));
                },
            }
        }
        grades.sort_by_key(|(index, _)| *index);
        Ok(grades.into_iter().map(|(_, grade)| grade).collect())
    }

    async fn work(&self, mut bench: Bench) -> Result<Vec<(usize, Grade)>, ErrorReply> {
        let mut grades = Vec::new();
        loop {
            let index = {
                let mut next = lock(&self.next);
                *next += 1;
                *next - 1
            };
            let Some(sample) = self.samples.get(index) else { return Ok(grades) };
            grades.push((index, self.judge(sample, &mut bench).await?));
        }
    }

    /// An error is about the whole request. What is about one sample costs only that.
    async fn judge(&self, sample: &Sample, bench: &mut Bench) -> Result<Grade, ErrorReply> {
        let Self { grader, validation, .. } = self;
        let wanted = validation.wanted(grader.problem);
        let found = crate::server::util::heavy(sample.text.len() * 16, || {
            answer::solution(sample, grader.problem, &wanted, grader.options)
        });
        let solution = match found {
            Ok(solution) => solution,
            Err(why) => return Ok(Grade { same_process: validation.same_process, ..outcome::failed(why) }),
        };
        let language =
            grader.problem.language_for(sample.language.as_deref(), grader.options.language.as_deref());
        let attempt =
            Attempt { language: &language, solution: &solution, partial: grader.options.partial, validation };
        let mut failures = 0;
        let grade = loop {
            match judge::judge(grader, attempt, bench).await {
                Ok(grade) => break grade,
                Err(error) if error.code == ErrorCode::Busy => return Err(error),
                Err(error) if error.code == ErrorCode::Internal && failures + 1 < ATTEMPTS => failures += 1,
                Err(error) => break Box::pin(validation::blame(grader, error, bench)).await?,
            }
        };
        // A failure is one whatever the tests are worth, so only a score has them tried.
        if grade.score > 0.0 {
            Box::pin(validation::refuse_vacuous_cases(grader, bench)).await?;
        }
        Ok(grade)
    }
}
