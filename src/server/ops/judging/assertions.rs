//! Python tests against a solution: in a jail of their own, from which they call it, or in its process.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::request::is_python;
use crate::ipc::init::Keep;
use crate::languages::python::testing::{self, End, Manner, Orders, Plan, Report};
use crate::protocol::{ErrorReply, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::engine::facts::Facts;
use crate::server::engine::job::{Job, Stream};
use crate::server::engine::judge::{EarlyEnd, judge_failed, judge_tests};
use crate::server::engine::place::{Allocation, Place};
use crate::server::engine::plan::Style;
use crate::server::engine::program::Program;
use crate::server::ops::validate::{self, require};
use crate::server::supply::scheduler::Need;
use crate::server::util::{cannot, random_id};

/// A `run` with `tests`.
pub async fn run_tests(
    engine: &Arc<Engine>,
    mut request: RunRequest,
    caller: &Caller,
) -> Result<RunResult, EarlyEnd> {
    let source = request.tests.take().filter(|tests| !tests.trim().is_empty());
    require(source.is_some(), "tests is blank")?;
    let entry_points = std::mem::take(&mut request.entry_points);
    let plan = Some(Plan::of_entry_points(&entry_points)).filter(|_| !entry_points.is_empty());
    let orders = Orders { sources: source.into_iter().collect(), entry_points, ..Orders::default() };
    let manner = Manner { plan: plan.as_ref(), tracebacks: true, ..Manner::default() };
    Ok(Bench::default().test(engine, request, &orders, manner, caller).await?.result?)
}

pub struct Tested {
    /// An error if the tests are at fault.
    pub result: Result<RunResult, ErrorReply>,
    pub report: Report,
}

/// Where one solution after another meets the same tests. Each has a fresh jail. The tests keep theirs, and run in a
/// new process for each solution: they receive only plain data, and a change to their files costs them the jail.
#[derive(Default)]
pub struct Bench(Option<Kept>);

struct Kept {
    /// What the tests' jail was made for.
    request: RunRequest,
    place: Place,
    /// The memory of both jails.
    allocation: Allocation,
}

impl Bench {
    /// Gives its memory back. Whoever waits for more must do this first, or two could wait for each other.
    pub fn clear(&mut self) {
        self.0 = None;
    }

    pub async fn test(
        &mut self,
        engine: &Arc<Engine>,
        solution: RunRequest,
        orders: &Orders,
        manner: Manner<'_>,
        caller: &Caller,
    ) -> Result<Tested, EarlyEnd> {
        let mark = &random_id()?[..12];
        let told = orders.to_json(manner, mark);
        let laps = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(cannot("make a counter"))?;
        let streams = [
            Stream::Bytes(&told),
            Stream::Kept(testing::REPORT_BYTES, None),
            Stream::Laps(&laps, manner.test_ms.map(Duration::from_millis)),
        ];
        let (solution, tests, report) = if manner.same_process {
            self.clear();
            let (result, report) = Box::pin(together(engine, solution, streams, caller)).await?;
            (result, None, report)
        } else {
            let (result, tests, report) =
                Box::pin(self.apart(engine, solution, orders, (streams, mark), caller)).await?;
            (result, Some(tests), report)
        };
        if caller.cancel.is_cancelled() && solution.status == Status::Cancelled {
            return Err(EarlyEnd::Verdict(solution.into()));
        }
        let report = Report::read(&report, mark);
        Ok(Tested { result: judge_tests(solution, tests, &report, manner.skip), report })
    }

    async fn apart(
        &mut self,
        engine: &Arc<Engine>,
        request: RunRequest,
        orders: &Orders,
        (streams, mark): ([Stream<'_>; 3], &str),
        caller: &Caller,
    ) -> Result<(RunResult, RunResult, Vec<u8>), EarlyEnd> {
        let for_tests = request_for_tests(&request, orders);
        let mut plan = validate::plan(engine, request, None)?;
        require(is_python(&plan), "tests are for Python")?;
        let mut tests_plan = validate::plan(engine, for_tests.clone(), None)?;
        plan.style = Style { task: Some(testing::SOLUTION_TASK.into()), ..Style::default() };
        let task = Some(testing::APART_TASK.into());
        tests_plan.style =
            Style { task, keep: Keep::IfUnchanged, resident: true, buffered: true, ..Style::default() };

        let solution = Program::new(engine, &plan, caller).await?;
        let tests = Program::new(engine, &tests_plan, caller).await.map_err(|early_end| match early_end {
            EarlyEnd::Verdict(result) if result.status == Status::Refused => {
                judge_failed("tests", result.message.unwrap_or_default()).into()
            }
            other => other,
        })?;
        // Time is a job's own, and no part of its jail.
        let request =
            RunRequest { limits: crate::protocol::Limits { wall_ms: None, ..for_tests.limits }, ..for_tests };
        let (turn, mut kept) = match self.0.take().filter(|kept| kept.request == request) {
            Some(kept) => (engine.admit([], &plan.bounds, caller).await?.0, kept),
            None => {
                let (turn, allocation) =
                    engine.reserve(Need::of(&[solution.spec, tests.spec], &plan.bounds), caller).await?;
                (turn, Kept { request, place: allocation.place(tests.spec), allocation })
            }
        };
        let mut job = solution.job()?;
        let mut tests_job = tests.job()?;
        job.streams.extend([Stream::FromPartner, Stream::ToPartner]);
        tests_job.streams.extend(streams.into_iter().chain([Stream::FromPartner, Stream::ToPartner]));
        // Otherwise the solution ends by itself, when the tests hang up.
        let ended_badly = |facts: &Facts| {
            let last =
                facts.reports.last().and_then(|report| report.kept.rsplit(|byte| *byte == b'\n').next());
            Report::read(last.unwrap_or_default(), mark).end != Some(End::Done)
        };
        let mut place = kept.allocation.place(solution.spec);
        let [facts, mut tests_facts] =
            place.run_with(&mut kept.place, [&job, &tests_job], ended_badly, &turn, caller).await?;
        self.0 = Some(kept);
        let report = tests_facts.reports.pop().unwrap_or_default().kept;
        Ok((solution.with_compile_time(solution.judge(facts)?), tests.judge(tests_facts)?, report))
    }
}

/// The tests get no input and no grant, and give no file back.
fn request_for_tests(solution: &RunRequest, orders: &Orders) -> RunRequest {
    // Their source comes with each job. These lines are what the choice of a warm Python and the import lists go by.
    let texts = [&orders.helpers, &orders.setup].into_iter().chain(&orders.sources);
    let matters = |line: &&str| ["import", "environ", "sys."].iter().any(|word| line.contains(word));
    let lines: Vec<_> = texts.flat_map(|text| text.lines().filter(matters)).collect();
    RunRequest {
        code: Some(lines.join("\n")),
        allow_empty: true,
        outputs: Some(Vec::new()),
        language: solution.language.clone(),
        environment: solution.environment.clone(),
        files: solution.files.clone(),
        env: solution.env.clone(),
        limits: solution.limits,
        warm: solution.warm,
        ..RunRequest::default()
    }
}

async fn together(
    engine: &Arc<Engine>,
    request: RunRequest,
    streams: [Stream<'_>; 3],
    caller: &Caller,
) -> Result<(RunResult, Vec<u8>), EarlyEnd> {
    let mut plan = validate::plan(engine, request, None)?;
    require(is_python(&plan), "tests are for Python")?;
    plan.style = Style { task: Some(testing::TOGETHER_TASK.into()), ..Style::default() };
    let program = Program::new(engine, &plan, caller).await?;
    let (turn, [mut place]) = engine.admit([program.spec], &plan.bounds, caller).await?;
    let usual = program.job()?;
    let job = Job { streams: [&usual.streams[..], &streams].concat(), ..usual };
    let mut facts = place.run(&job, &turn, caller).await?;
    let report = facts.reports.pop().unwrap_or_default().kept;
    Ok((program.judge(facts)?, report))
}
