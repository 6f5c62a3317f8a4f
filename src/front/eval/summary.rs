//! The score as the user sees it, with the rules and limits that it was reached by.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Serialize;
use serde_json::{Map, Value};

use super::problems::{Kind, Task};
use super::score::{Score, pass_at};
use crate::front::records::pipeline::table;
use crate::protocol::{GradeOptions, Limits, Verdict};

const USUAL_KS: [u64; 3] = [1, 10, 100];

/// `pass@1` and the like.
type Scores = Map<String, Value>;

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    scores: Scores,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    by_difficulty: BTreeMap<String, Scores>,
    tasks: usize,
    tasks_without_samples: usize,
    pub samples: u64,
    pub not_judged: u64,
    verdicts: BTreeMap<String, u64>,
    suite: String,
    rules: Vec<Terms>,
    pub warnings: Vec<String>,
    results: String,
    #[serde(skip)]
    attempted: usize,
}

/// How the samples of one suite in one language were judged.
#[derive(PartialEq, Serialize)]
struct Terms {
    suite: &'static str,
    language: String,
    rule: &'static str,
    timeout_seconds: f64,
    timeout_for: &'static str,
    /// Absent where it is the default of a daemon that was not asked.
    memory_mb: Option<u64>,
    answers_outside_jail: bool,
    packages_hidden: bool,
}

/// What a summary is made with, beside the score.
pub struct Setting<'a> {
    /// Empty for the usual ones.
    pub ks: &'a [u64],
    pub options: &'a GradeOptions,
    pub defaults: Limits,
    pub ceilings: Limits,
    pub results: String,
    /// The tasks whose reference solutions ran into a limit.
    pub too_tight: Vec<String>,
}

impl Terms {
    fn new(task: &Task, Setting { options, defaults, ceilings, .. }: &Setting) -> Self {
        let within = |wanted: u64, ceiling: Option<u64>| wanted.min(ceiling.unwrap_or(u64::MAX));
        let is_inside = task.kind.is_inseparable() || task.kind == Kind::Python && options.same_process;
        Self {
            suite: task.suite,
            language: task.language.clone(),
            rule: task.rule.words,
            timeout_seconds: within(options.timeout_ms.unwrap_or(task.rule.wall_ms), ceilings.wall_ms) as f64
                / 1000.0,
            timeout_for: if task.rule.is_per_test { "test" } else { "sample" },
            memory_mb: options
                .memory_mb
                .or(task.rule.memory_mb.map(|mb| within(mb, ceilings.memory_mb)))
                .or(defaults.memory_mb),
            answers_outside_jail: !is_inside,
            packages_hidden: task.rule.hides_packages && !options.all_packages,
        }
    }
}

impl std::fmt::Display for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { suite, language, rule, timeout_seconds, timeout_for, .. } = self;
        write!(f, "Suite {suite}, in {language}: {rule}\n  {timeout_seconds} s for each {timeout_for}")?;
        self.memory_mb.map_or(Ok(()), |mb| write!(f, ", {mb} MiB"))?;
        f.write_str(if self.packages_hidden { ", no package but numpy" } else { "" })?;
        f.write_str(if self.answers_outside_jail { ", answers outside the sample's jail" } else { "" })
    }
}

/// The first few.
pub fn some_of(names: &[String]) -> String {
    let more = if names.len() > 5 { ", ..." } else { "" };
    format!("{}{more}", names[..names.len().min(5)].join(", "))
}

fn scores(score: &Score, ks: &[u64], counts: impl Fn(&Task) -> bool) -> Scores {
    let tasks = || score.judged_tasks().filter(|(task, _)| counts(task)).map(|(_, it)| it);
    let all: Vec<_> = tasks().map(|it| (it.judged, it.passed)).collect();
    let base: Vec<_> = tasks().filter_map(|it| Some((it.judged, it.base_passed?))).collect();
    let named = |(prefix, tasks): (&'static str, Vec<_>)| {
        ks.iter().filter_map(move |k| Some((format!("{prefix}pass@{k}"), pass_at(*k, &tasks)?.into())))
    };
    [("", all), ("base_", base)].into_iter().flat_map(named).collect()
}

fn warnings(score: &Score, setting: &Setting) -> Vec<String> {
    let fewest = score.judged_tasks().map(|(_, it)| it.judged).min().unwrap_or(0);
    let mut warnings: Vec<_> = (setting.ks.iter().filter(|k| **k > fewest))
        .map(|k| format!("pass@{k} needs {k} judged samples of every task, and one has {fewest}"))
        .collect();
    if !setting.too_tight.is_empty() {
        let ids = some_of(&setting.too_tight);
        warnings.push(format!(
            "the problem's own solution ran out of time or memory, so right samples may too: {ids}"
        ));
    }
    let is_exception = |task: &Task| task.kind == Kind::Python && !setting.options.same_process;
    let inside = score.judged_tasks().filter(|(task, it)| it.same_process && is_exception(task));
    let inside: Vec<_> = inside.map(|(task, _)| task.id.clone()).collect();
    if !inside.is_empty() {
        let count = inside.len();
        let ids = some_of(&inside);
        warnings.push(format!(
            "the tests of {count} tasks had to run in the sample's process, and --strict refuses those: {ids}"
        ));
    }
    if !score.missing_modules.is_empty() {
        let count: u64 = score.missing_modules.values().sum();
        let names = some_of(&score.missing_modules.keys().cloned().collect::<Vec<_>>());
        warnings.push(format!("{count} samples failed on importing a module that is not installed: {names}"));
    }
    if score.fenced_failures > 0 && !setting.options.extract_code {
        let count = score.fenced_failures;
        warnings.push(format!(
            "{count} samples that failed have a Markdown fence; --extract-code takes the code out"
        ));
    }
    let mut causes: Vec<_> = score.causes.iter().collect();
    causes.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
    warnings
        .extend(causes.iter().map(|(cause, (count, id))| format!("{count} not judged, as in {id}: {cause}")));
    warnings
}

impl Summary {
    pub fn new(score: &Score, setting: Setting) -> Self {
        let ks = if setting.ks.is_empty() { &USUAL_KS[..] } else { setting.ks };
        let mut rules = Vec::new();
        let mut suites = Vec::new();
        let mut by_difficulty = BTreeMap::new();
        for task in &score.problems.tasks {
            let terms = Terms::new(task, &setting);
            suites.extend((!suites.contains(&terms.suite)).then_some(terms.suite));
            rules.extend((!rules.contains(&terms)).then_some(terms));
            if let Some(name) = task.difficulty.as_ref().filter(|name| !by_difficulty.contains_key(*name)) {
                let is_alike = |other: &Task| other.difficulty == task.difficulty;
                let mut scores = scores(score, ks, is_alike);
                scores.insert(
                    "tasks".into(),
                    score.judged_tasks().filter(|(it, _)| is_alike(it)).count().into(),
                );
                by_difficulty.insert(name.clone(), scores);
            }
        }
        Self {
            scores: scores(score, ks, |_| true),
            by_difficulty,
            tasks: score.judged_tasks().count(),
            tasks_without_samples: score.problems.unattempted.len(),
            samples: score.verdicts.values().sum(),
            not_judged: score.with_verdict(Verdict::NotJudged),
            verdicts: score.verdicts.clone(),
            suite: suites.join(", "),
            rules,
            warnings: warnings(score, &setting),
            attempted: score.problems.tasks.len(),
            results: setting.results,
        }
    }
}

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let remark = if self.not_judged > 0 { "  (incomplete)" } else { "" };
        let width = self.scores.keys().map(|name| name.len() + 2).max().unwrap_or(0).max(10);
        for (name, value) in &self.scores {
            writeln!(f, "{name:<width$}{:.4}{remark}", value.as_f64().unwrap_or_default())?;
        }
        for (difficulty, scores) in &self.by_difficulty {
            let mut line =
                format!("  {difficulty:<14}{:>5} tasks", scores["tasks"].as_u64().unwrap_or_default());
            for (name, value) in scores.iter().filter(|(name, _)| *name != "tasks") {
                write!(line, "  {name} {:.4}", value.as_f64().unwrap_or_default())?;
            }
            writeln!(f, "{line}")?;
        }
        writeln!(f, "\n{} samples of {} tasks\n{}", self.samples, self.attempted, table(&self.verdicts))?;
        self.rules.iter().try_for_each(|terms| writeln!(f, "{terms}"))?;
        write!(f, "\nResults are in {}", self.results)
    }
}
