//! Counting verdicts, and pass@k.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::line::verdict_of;
use super::problems::{Problems, Task};
use super::samples;
use crate::front::records::pipeline::Tally;
use crate::grading::row::text;
use crate::languages::scan::pattern;
use crate::object::Object;
use crate::protocol::Verdict;

/// How many different causes and modules are remembered.
const MOST_REMARKS: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct TaskScore {
    pub judged: u64,
    pub passed: u64,
    /// For EvalPlus: how many passed the original benchmark's tests.
    pub base_passed: Option<u64>,
    /// Whether its tests ran in the samples' own processes.
    pub same_process: bool,
}

pub struct Score {
    pub problems: Arc<Problems>,
    tasks: Vec<TaskScore>,
    pub verdicts: BTreeMap<String, u64>,
    /// Why samples were not judged: how many, and the task of one.
    pub causes: BTreeMap<String, (u64, String)>,
    /// How many samples failed to import each module that their rule does not hide.
    pub missing_modules: BTreeMap<String, u64>,
    /// How many of those that did not pass look like a chat model's reply.
    pub fenced_failures: u64,
}

impl Score {
    pub fn new(problems: Arc<Problems>) -> Self {
        let tasks = vec![TaskScore::default(); problems.tasks.len()];
        let (verdicts, causes, missing_modules) = Default::default();
        Self { problems, tasks, verdicts, causes, missing_modules, fenced_failures: 0 }
    }

    pub fn with_verdict(&self, verdict: Verdict) -> u64 {
        self.verdicts.get(&verdict.to_string()).copied().unwrap_or(0)
    }

    /// The tasks that the score is over.
    pub fn judged_tasks(&self) -> impl Iterator<Item = (&Task, TaskScore)> {
        self.problems.tasks.iter().zip(self.tasks.iter().copied()).filter(|(_, score)| score.judged > 0)
    }
}

/// From each task's counts of judged and of passed samples. Absent if a task has fewer than `k`.
pub fn pass_at(k: u64, tasks: &[(u64, u64)]) -> Option<f64> {
    let sum = || tasks.iter().map(|(judged, passed)| estimate(*judged, *passed, k)).sum::<f64>();
    (k <= tasks.iter().map(|(judged, _)| *judged).min()?).then(|| sum() / tasks.len() as f64)
}

/// The chance that `k` samples drawn from `n`, without replacement, include one of the `passed`.
fn estimate(n: u64, passed: u64, k: u64) -> f64 {
    let all_fail: f64 =
        (0..k).map(|drawn| (n - passed).saturating_sub(drawn) as f64 / (n - drawn) as f64).product();
    1.0 - all_fail
}

impl Tally for Score {
    fn is_final(result: &Object) -> bool {
        verdict_of(result) != Verdict::NotJudged
    }

    fn count(&mut self, result: &Object) {
        let Ok(Some(index)) = samples::task_id(result).and_then(|id| self.problems.find(&id)) else { return };
        let verdict = verdict_of(result);
        let words = text(result, "result");
        let task = &self.problems.tasks[index];
        *self.verdicts.entry(verdict.to_string()).or_default() += 1;
        if verdict == Verdict::NotJudged {
            let cause = words.trim_start_matches("not judged: ");
            if self.causes.len() < MOST_REMARKS || self.causes.contains_key(cause) {
                self.causes.entry(cause.into()).or_insert((0, task.id.clone())).0 += 1;
            }
            return;
        }
        let score = &mut self.tasks[index];
        score.judged += 1;
        score.same_process |= result.raw("same_process") == Some("true");
        score.passed += u64::from(verdict == Verdict::Passed);
        if let Ok(Some(passed)) = result.get::<bool>("base_passed") {
            *score.base_passed.get_or_insert(0) += u64::from(passed);
        }
        self.fenced_failures += u64::from(verdict != Verdict::Passed && samples::is_fenced(result));
        if let Some(found) = pattern!(r"No module named '(\w{1,50})'").captures(&words)
            && (!task.rule.hides_packages || &found[1] == "numpy")
            && (self.missing_modules.len() < MOST_REMARKS || self.missing_modules.contains_key(&found[1]))
        {
            *self.missing_modules.entry(found[1].into()).or_default() += 1;
        }
    }

    fn brief(&self) -> String {
        format!("{} passed", self.with_verdict(Verdict::Passed))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_estimate_is_the_share_of_draws_with_a_pass() {
        for (n, passed, k) in (1..=8).flat_map(|n| (0..=n).flat_map(move |c| (1..=n).map(move |k| (n, c, k))))
        {
            let draws: Vec<u32> =
                (0..1 << n).filter(|draw: &u32| u64::from(draw.count_ones()) == k).collect();
            let lucky = draws.iter().filter(|draw| *draw & ((1 << passed) - 1) != 0).count();
            assert!((super::estimate(n, passed, k) - lucky as f64 / draws.len() as f64).abs() < 1e-12);
        }
    }
}
