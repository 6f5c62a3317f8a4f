//! One case: the jobs that it takes, and its result.

use super::referee::Referee;
use crate::ipc::spawner::Spec;
use crate::languages::python::task::REPORT_BYTES;
use crate::protocol::{Case, Data, ErrorReply, JudgeProtocol, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::engine::facts::Facts;
use crate::server::engine::job::{Job, Stream};
use crate::server::engine::judge::{self, EarlyEnd, Opinion};
use crate::server::engine::place::{Allocation, Place};
use crate::server::engine::program::Program;
use crate::server::engine::total::Total;
use crate::server::engine::value::{Rule, Value};
use crate::server::supply::scheduler::Turn;
use crate::server::util::{SCAN_COST, heavy};

/// An answer is compared whole up to this many times the expected one's length (more digits and more blanks can be
/// right), plus `output_bytes`. Anything longer is wrong.
const ANSWER_FACTOR: u64 = 8;

/// What all of a request's cases have in common.
pub struct CaseJudge<'a> {
    pub program: Program<'a>,
    pub checker: Option<Referee<'a>>,
    pub interactor: Option<Referee<'a>>,
    pub total: Option<Total>,
    pub caller: &'a Caller,
}

/// Where one case after another runs.
pub struct Places {
    pub program: Place,
    checker: Option<Place>,
    interactor: Option<Place>,
}

impl CaseJudge<'_> {
    pub fn specs(&self) -> Vec<Spec> {
        let referees = self.checker.iter().chain(&self.interactor).map(|referee| referee.program.spec);
        referees.chain([self.program.spec]).collect()
    }

    pub fn places(&self, allocation: &Allocation) -> Places {
        let place = |referee: &Option<Referee>| {
            referee.as_ref().map(|referee| allocation.place(referee.program.spec))
        };
        Places {
            program: allocation.place(self.program.spec),
            checker: place(&self.checker),
            interactor: place(&self.interactor),
        }
    }

    pub async fn run(&self, case: &Case, places: &mut Places, turn: &Turn) -> Result<RunResult, EarlyEnd> {
        let mut job = Job { total: self.total.as_ref(), ..self.program.job()? };
        job.streams[0] = Stream::Bytes(&case.stdin);
        let place = &mut places.program;
        let (mut result, output) = match self.interactor.as_ref().zip(places.interactor.as_mut()) {
            Some(interactor) => self.interact(case, job, place, interactor, turn).await?,
            None if self.program.plan.request.function.is_some() => {
                return self.call(case, job, place, turn).await;
            }
            None => self.answer(case, job, place, turn).await?,
        };
        if let Some((checker, place)) =
            self.checker.as_ref().zip(places.checker.as_mut()).filter(|_| result.status == Status::Ok)
        {
            let mut opinion = self.ask(checker, case, &output, place, turn).await?;
            if let Some(answer) = case.expected.as_ref().filter(|_| opinion.is_broken()) {
                opinion = opinion.beside(&self.ask(checker, case, answer, place, turn).await?);
            }
            opinion.apply(checker.duty.name(), &mut result)?;
        }
        Ok(result)
    }

    async fn ask(
        &self,
        checker: &Referee<'_>,
        case: &Case,
        output: &[u8],
        place: &mut Place,
        turn: &Turn,
    ) -> Result<Opinion, EarlyEnd> {
        let files = checker.files(case, output)?;
        let mut job = checker.job(&files, false)?;
        if checker.protocol == JudgeProtocol::Kattis {
            job.streams[0] = Stream::Bytes(output);
        }
        let facts = place.run(&job, turn, self.caller).await?;
        Ok(checker.hear(facts, place, turn, self.caller).await?.0)
    }

    fn rule(&self) -> Rule {
        Rule { compare: self.program.plan.request.compare, tolerance: self.program.plan.request.tolerance }
    }

    fn room_for(&self, expected_bytes: usize) -> u64 {
        expected_bytes as u64 * ANSWER_FACTOR + self.program.plan.bounds.output_bytes.max(1 << 16)
    }

    /// Runs a program that reads its input and prints its answer. The output comes back if a checker wants it.
    async fn answer(
        &self,
        case: &Case,
        mut job: Job<'_>,
        place: &mut Place,
        turn: &Turn,
    ) -> Result<(RunResult, Vec<u8>), EarlyEnd> {
        if self.checker.is_some() {
            // A right answer need not be of the expected one's length.
            let most = self.program.engine.config.ceilings().output_bytes;
            job.streams[1] = Stream::Kept(
                self.room_for(case.expected.as_ref().map_or(0, |answer| answer.len())).max(most),
                None,
            );
        } else if let Some(expected) = &case.expected {
            job.streams[1] = Stream::Kept(self.room_for(expected.len()), None);
        }
        let facts = place.run(&job, turn, self.caller).await?;
        let stdout = &facts.stdout;
        let (mistake, output) = heavy(4 * stdout.kept.len(), || match (&self.checker, &case.expected) {
            (Some(_), _) => {
                (stdout.is_cut().then(|| "The output is too long to be checked.".into()), stdout.kept.clone())
            }
            (None, expected) => (
                expected.as_ref().and_then(|expected| judge::output_mistake(stdout, expected, self.rule())),
                Vec::new(),
            ),
        });
        let mut result = self.program.judge(facts)?;
        mistake.into_iter().for_each(|why| judge::wrong_answer(&mut result, why));
        Ok((result, output))
    }

    async fn call(
        &self,
        case: &Case,
        job: Job<'_>,
        place: &mut Place,
        turn: &Turn,
    ) -> Result<RunResult, EarlyEnd> {
        let arguments =
            format!("[{}]", case.args.iter().flatten().map(Data::json).collect::<Vec<_>>().join(","));
        let expected = case.returns.as_ref().map(Data::json);
        let room = self.room_for(expected.map_or(0, str::len));
        let streams = [
            &job.streams[..],
            &[Stream::Bytes(arguments.as_bytes()), Stream::Kept(room + REPORT_BYTES, None)],
        ]
        .concat();
        let mut facts = place.run(&Job { streams, ..job }, turn, self.caller).await?;
        let report = facts.reports.pop().unwrap_or_default();
        let mut result = self.program.judge(facts)?;
        heavy((report.kept.len() + expected.map_or(0, str::len)) * SCAN_COST, || {
            let expected = expected.map(Value::parse).transpose().map_err(ErrorReply::invalid)?;
            judge::judge_call(&mut result, &report, expected.as_ref(), self.rule(), room);
            Ok(result)
        })
    }

    /// Also returns the output that the interactor leaves for a checker.
    async fn interact(
        &self,
        case: &Case,
        mut job: Job<'_>,
        place: &mut Place,
        (interactor, its_place): (&Referee<'_>, &mut Place),
        turn: &Turn,
    ) -> Result<(RunResult, Vec<u8>), EarlyEnd> {
        let files = interactor.files(case, &[])?;
        let mut its_job = interactor.job(&files, self.checker.is_some())?;
        for streams in [&mut job.streams, &mut its_job.streams] {
            (streams[0], streams[1]) = (Stream::FromPartner, Stream::ToPartner);
        }
        let rejects = |facts: &Facts| {
            !judge::accepts(interactor.protocol, facts.status.and_then(|status| status.code()))
        };
        let [facts, its_facts] =
            place.run_with(its_place, [&job, &its_job], rejects, turn, self.caller).await?;
        // A jail that has died gives no time, and its partner may have noticed first.
        let ended_first = facts.jail_died || (facts.ended.at < its_facts.ended.at && !its_facts.jail_died);
        let mut result = self.program.judge(facts)?;
        let (opinion, output) = interactor.hear(its_facts, its_place, turn, self.caller).await?;
        judge::judge_interaction(&mut result, ended_first, opinion)?;
        Ok((result, output))
    }
}
