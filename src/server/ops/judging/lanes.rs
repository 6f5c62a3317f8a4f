//! Running all of a request's cases. A lane takes one case after another, and several lanes run side by side.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::cases::Cases;
use super::referee::{Appointment, Duty};
use super::request::style;
use super::sheet::Sheet;
use super::trial::Trial;
use crate::ipc::init::Keep;
use crate::protocol::{CaseIsolation, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::engine::judge::{self, Halt};
use crate::server::engine::program::Program;
use crate::server::engine::total::Total;
use crate::server::ops::validate;
use crate::server::supply::scheduler::Need;
use crate::server::util::lock;

/// How often a request whose cases share jails considers another lane.
const WIDEN_PERIOD: Duration = Duration::from_millis(15);
/// Another lane costs a jail, so the cases that are left must be likely to take this long.
const WORTH_A_LANE: Duration = Duration::from_millis(40);
/// A lane keeps its slot for this long before it lets another client have a turn.
const TIME_SLICE: Duration = Duration::from_millis(50);

pub async fn run_cases(
    engine: &Arc<Engine>,
    request: RunRequest,
    cases: &Cases,
    caller: &Caller,
) -> Result<RunResult, Halt> {
    let mut plan = validate::plan(engine, request, None)?;
    plan.style = style(&plan, plan.request.case_isolation.unwrap_or_default(), Keep::IfUnchanged)?;
    let (checker, interactor) = (plan.request.checker.take(), plan.request.interactor.take());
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
        let sheet = Sheet::new(&program, cases.len()).into();
        let trial =
            Trial { program, checker, interactor, total: plan.bounds.total_ms.map(Total::new), caller };
        let lanes = Lanes { trial, cases, sheet, spare_is_waiting: false.into() };
        lanes.run().await?;
        let results =
            lanes.sheet.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()).into_results();
        Ok(lanes.trial.program.with_compile_time(judge::sum_up(results)))
    };
    let mut result = judged.await.or_else(Halt::into_reply)?;
    judge::count_cases(&mut result, cases.len());
    Ok(result)
}

struct Lanes<'a> {
    trial: Trial<'a>,
    cases: &'a Cases,
    sheet: Mutex<Sheet>,
    spare_is_waiting: AtomicBool,
}

impl Lanes<'_> {
    async fn run(&self) -> Result<(), Halt> {
        // Cases that sleep hold no slot, so there is use for more lanes than slots.
        let (most, started) = (2 * self.trial.program.engine.scheduler.slots() + 6, Instant::now());
        // What cases leave in an interpreter can change a verdict, so all share one, in their order.
        let most = if self.trial.program.plan.style.keep == Keep::AsItIs { 1 } else { most };
        let shares_jails = self.trial.program.plan.style.keep != Keep::No;
        let first = if shares_jails { 1 } else { most.min(self.cases.len()) };
        let mut lanes: FuturesUnordered<_> = (0..first).map(|_| self.lane(false)).collect();
        let mut widen = std::pin::pin!(tokio::time::sleep(WIDEN_PERIOD));
        while !lock(&self.sheet).is_complete() {
            tokio::select! {
                ended = lanes.next() => ended.ok_or_else(Halt::cancelled)??,
                () = &mut widen, if shares_jails && lanes.len() < most => {
                    widen.as_mut().reset((Instant::now() + WIDEN_PERIOD).into());
                    let (untaken, finished) = { let sheet = lock(&self.sheet); (sheet.untaken(), sheet.finished()) };
                    let worth_it = started.elapsed() * untaken as u32 > WORTH_A_LANE * finished as u32;
                    if worth_it && (finished > 0 || started.elapsed() > WORTH_A_LANE) && !self.spare_is_waiting.swap(true, Ordering::Relaxed) {
                        lanes.push(self.lane(true));
                    }
                }
            }
        }
        Ok(())
    }

    /// A `spare` lane runs only while nobody else waits.
    async fn lane(&self, spare: bool) -> Result<(), Halt> {
        let mut current = None;
        match self.take_cases(spare, &mut current).await {
            Err(Halt::Verdict(result)) if result.status == Status::Cancelled => {
                let mut sheet = lock(&self.sheet);
                current
                    .or_else(|| sheet.take())
                    .into_iter()
                    .for_each(|index| sheet.record(index, (*result).clone()));
                Ok(())
            }
            other => other,
        }
    }

    /// `current` is the case that has been taken and not yet recorded.
    async fn take_cases(&self, spare: bool, current: &mut Option<usize>) -> Result<(), Halt> {
        let Trial { program, caller, .. } = &self.trial;
        let (engine, plan) = (program.engine, program.plan);
        let need = Need { spare, ..Need::of(&self.trial.specs(), &plan.bounds) };
        // With a jail for each, every case has its result, also where the program cannot be parsed.
        let checks_syntax = plan.request.function.is_some()
            || plan.request.case_isolation.is_some_and(|kind| kind != CaseIsolation::Jail);
        let mut held = None;
        while lock(&self.sheet).untaken() > 0 {
            if caller.cancel.is_cancelled() {
                return Err(Halt::cancelled());
            }
            let (turn, mut places, since) = match held.take() {
                Some(held) => held,
                None => {
                    let (turn, room) = engine.reserve(need, caller).await?;
                    self.spare_is_waiting.fetch_and(!spare, Ordering::Relaxed);
                    (turn, self.trial.places(&room), Instant::now())
                }
            };
            // Only now, or a case could wait for memory that lanes with later cases hold.
            *current = lock(&self.sheet).take();
            let Some(index) = *current else { break };
            let result = self.trial.run(&*self.cases.get(index)?, &mut places, &turn).await?;
            if index == 0 && checks_syntax {
                program.check_syntax(&result, &mut places.program, &turn, caller).await?;
            }
            lock(&self.sheet).record(index, result);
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
