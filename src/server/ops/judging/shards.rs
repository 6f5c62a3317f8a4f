//! Running all of a request's cases. A shard takes one case after another, and several shards run side by side.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::case_judge::{CaseJudge, Places};
use super::cases::Cases;
use super::referee::{Appointment, Duty};
use super::request::style;
use super::scoreboard::Scoreboard;
use crate::ipc::init::Keep;
use crate::protocol::{Case, CaseIsolation, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::{self, EarlyEnd};
use crate::server::engine::program::Program;
use crate::server::engine::total::Total;
use crate::server::ops::validate;
use crate::server::supply::scheduler::{Need, Turn};
use crate::server::util::lock;

/// How often a request whose cases share jails considers another shard.
const WIDEN_PERIOD: Duration = Duration::from_millis(15);
/// Another shard costs a jail, so the cases that are left must be likely to take this long.
const WORTH_A_SHARD: Duration = Duration::from_millis(40);
/// A shard keeps its slot for this long before it lets another client have a turn.
const TIME_SLICE: Duration = Duration::from_millis(50);

pub async fn run_cases(
    engine: &Arc<Engine>,
    request: RunRequest,
    cases: &Cases,
    caller: &Caller,
) -> Result<RunResult, EarlyEnd> {
    let mut plan = validate::plan(engine, request, None)?;
    plan.style = style(&plan, plan.request.case_isolation.unwrap_or_default(), Keep::IfUnchanged)?;
    let checker = plan.request.checker.take();
    let interactor = plan.request.interactor.take();
    let appoint =
        |duty, given: Option<_>| given.map(|given| Appointment::new(engine, duty, given, &plan)).transpose();
    let appointed = [appoint(Duty::Checker, checker)?, appoint(Duty::Interactor, interactor)?];
    let judged = async {
        let [mut checker, mut interactor] = [None, None];
        for (appointment, referee) in appointed.iter().zip([&mut checker, &mut interactor]) {
            if let Some(appointment) = appointment {
                *referee = Some(appointment.compile(engine, caller).await?);
            }
        }
        let program = Program::new(engine, &plan, caller).await?;
        let scoreboard = Scoreboard::new(&program, cases.len()).into();
        let case_judge =
            CaseJudge { program, checker, interactor, total: plan.bounds.total_ms.map(Total::new), caller };
        let shards = Shards {
            case_judge,
            cases,
            scoreboard,
            spare_is_waiting: false.into(),
            own_crashes: Mutex::default(),
        };
        shards.run().await?;
        let results =
            shards.scoreboard.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()).into_results();
        Ok(shards.case_judge.program.with_compile_time(judge::sum_up(results)))
    };
    let mut result = judged.await.or_else(EarlyEnd::into_reply)?;
    judge::count_cases(&mut result, cases.len());
    Ok(result)
}

struct Shards<'a> {
    case_judge: CaseJudge<'a>,
    cases: &'a Cases,
    scoreboard: Mutex<Scoreboard>,
    spare_is_waiting: AtomicBool,
    /// The exit codes and last words with which the program has failed in a fresh interpreter.
    own_crashes: Mutex<HashSet<(Option<i32>, String)>>,
}

impl Shards<'_> {
    async fn run(&self) -> Result<(), EarlyEnd> {
        // Cases that sleep hold no slot, so there is use for more shards than slots.
        let most = 2 * self.case_judge.program.engine.scheduler.slots() + 6;
        let started = Instant::now();
        // What cases leave in an interpreter can change a verdict, so all share one, in their order.
        let most = if self.case_judge.program.plan.style.keep == Keep::AsItIs { 1 } else { most };
        let shares_jails = self.case_judge.program.plan.style.keep != Keep::No;
        let first = if shares_jails { 1 } else { most.min(self.cases.len()) };
        let mut shards: FuturesUnordered<_> = (0..first).map(|_| self.shard(false)).collect();
        let mut widen = std::pin::pin!(tokio::time::sleep(WIDEN_PERIOD));
        while !lock(&self.scoreboard).is_complete() {
            tokio::select! {
                ended = shards.next() => ended.ok_or_else(EarlyEnd::cancelled)??,
                () = &mut widen, if shares_jails && shards.len() < most => {
                    widen.as_mut().reset((Instant::now() + WIDEN_PERIOD).into());
                    let (untaken, finished) = { let scoreboard = lock(&self.scoreboard); (scoreboard.untaken(), scoreboard.finished()) };
                    let worth_it = started.elapsed() * untaken as u32 > WORTH_A_SHARD * finished as u32;
                    if worth_it && (finished > 0 || started.elapsed() > WORTH_A_SHARD) && !self.spare_is_waiting.swap(true, Ordering::Relaxed) {
                        shards.push(self.shard(true));
                    }
                }
            }
        }
        Ok(())
    }

    /// A `spare` shard runs only while nobody else waits.
    async fn shard(&self, spare: bool) -> Result<(), EarlyEnd> {
        let mut current = None;
        match self.take_cases(spare, &mut current).await {
            Err(EarlyEnd::Verdict(result)) if result.status == Status::Cancelled => {
                let mut scoreboard = lock(&self.scoreboard);
                current
                    .or_else(|| scoreboard.take())
                    .into_iter()
                    .for_each(|index| scoreboard.record(index, (*result).clone()));
                Ok(())
            }
            other => other,
        }
    }

    /// In a shared interpreter, a script can crash on what earlier cases have left. Then it runs again in a fresh one.
    /// A wrong answer does not, since a program that guesses would have two tries.
    async fn run_case(&self, case: &Case, places: &mut Places, turn: &Turn) -> Result<RunResult, EarlyEnd> {
        let plan = self.case_judge.program.plan;
        // A function's module is meant to last, and a program that talks to others would be heard twice.
        let may_repeat = plan.style.keep == Keep::AsItIs
            && plan.request.function.is_none()
            && plan.grants.is_none()
            && self.case_judge.interactor.is_none();
        let is_used = places.program.jail().is_some();
        let mut result = self.case_judge.run(case, places, turn).await?;
        let crash_of = |result: &RunResult| {
            let last_line = format!("{:.200}", result.stderr.lines().next_back().unwrap_or_default());
            // Java and JavaScript keep no modules, so only their memory is in doubt.
            let is_crash = result.status == Status::Error && !plan.style.has_case_runner;
            (may_repeat && is_crash).then_some((result.exit_code, last_line))
        };
        let is_doubtful = match crash_of(&result) {
            Some(crash) => !lock(&self.own_crashes).contains(&crash),
            None => may_repeat && result.status == Status::OutOfMemory,
        };
        if is_used && is_doubtful {
            places.program.leave();
            result = self.case_judge.run(case, places, turn).await?;
        }
        lock(&self.own_crashes).extend(crash_of(&result));
        Ok(result)
    }

    /// `current` is the case that has been taken and not yet recorded.
    async fn take_cases(&self, spare: bool, current: &mut Option<usize>) -> Result<(), EarlyEnd> {
        let CaseJudge { program, caller, .. } = &self.case_judge;
        let engine = program.engine;
        let plan = program.plan;
        let need = Need { spare, ..Need::of(&self.case_judge.specs(), &plan.bounds) };
        // With a jail for each, every case has its result, also where the program cannot be parsed.
        let checks_syntax = plan.request.function.is_some()
            || plan.request.case_isolation.is_some_and(|kind| kind != CaseIsolation::Jail);
        let mut held = None;
        while lock(&self.scoreboard).untaken() > 0 {
            if caller.cancel.is_cancelled() {
                return Err(EarlyEnd::cancelled());
            }
            let (turn, mut places, since) = match held.take() {
                Some(held) => held,
                None => {
                    let (turn, allocation) = engine.reserve(need, caller).await?;
                    self.spare_is_waiting.fetch_and(!spare, Ordering::Relaxed);
                    (turn, self.case_judge.places(&allocation), Instant::now())
                }
            };
            // Only now, or a case could wait for memory that shards with later cases hold.
            *current = lock(&self.scoreboard).take();
            let Some(index) = *current else { break };
            let result = self.run_case(&*self.cases.get(index)?, &mut places, &turn).await?;
            if index == 0 && checks_syntax {
                program.check_syntax(&result, &mut places.program, &turn, caller).await?;
            }
            lock(&self.scoreboard).record(index, result);
            *current = None;
            if plan.style.keep == Keep::No {
                continue;
            }
            held = Some(match since.elapsed() > TIME_SLICE && engine.scheduler.is_contended() {
                false => (turn, places, since),
                true if spare => break,
                true => {
                    drop(turn);
                    (
                        places.program.next_turn(&plan.bounds, Instant::now(), caller).await?,
                        places,
                        Instant::now(),
                    )
                }
            });
        }
        Ok(())
    }
}
