//! Writes finished results as the suite's own harness does, for the tools that read its files.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use super::line::verdict_of;
use super::problems::Problems;
use super::samples;
use crate::front::records::input::Input;
use crate::front::records::results;
use crate::grading::answer;
use crate::grading::row::text;
use crate::object::Object;
use crate::protocol::{GradeOptions, Verdict};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    EvalPlus,
    LiveCodeBench,
}

/// A result, as far as either format tells of it.
struct Graded {
    /// The sample as it was given.
    reply: String,
    solution: String,
    verdict: Verdict,
    base_passed: Option<bool>,
}

impl Format {
    pub fn of(problems: &Problems) -> Result<Self> {
        let mut formats = problems.tasks.iter().map(|task| match task.suite {
            "humaneval+" | "mbpp+" => Some(Self::EvalPlus),
            "livecodebench" => Some(Self::LiveCodeBench),
            _ => None,
        });
        match formats.next().flatten() {
            Some(first) if formats.all(|format| format == Some(first)) => Ok(first),
            _ => bail!("--export needs problems that are all EvalPlus's or all LiveCodeBench's"),
        }
    }

    /// Every line of `results` must have been judged.
    pub fn write(
        self,
        results: &Input,
        problems: &Problems,
        options: &GradeOptions,
        path: &Path,
    ) -> Result<()> {
        let mut tasks: Vec<Vec<Graded>> = problems.tasks.iter().map(|_| Vec::new()).collect();
        for record in results.records()? {
            let record = record?;
            let line = record.object.map_err(|error| error.message);
            let added = line.and_then(|line| add(&line, problems, options, &mut tasks));
            added.map_err(|cause| anyhow!("{}, {}: {cause}", results.name, record.place))?;
        }
        let whole = match self {
            Self::EvalPlus => eval_plus(problems, &tasks),
            Self::LiveCodeBench => live_code_bench(problems, &tasks).map_err(|cause| anyhow!(cause))?,
        };
        let write = || {
            let mut file = BufWriter::new(File::create(path)?);
            serde_json::to_writer(&mut file, &whole)?;
            file.flush()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn add(
    line: &Object,
    problems: &Problems,
    options: &GradeOptions,
    tasks: &mut [Vec<Graded>],
) -> Result<(), String> {
    if let Some(index) = problems.find(&samples::task_id(line)?)? {
        let reply = line.string("solution")?.unwrap_or_else(|| text(line, "completion"));
        let problem = problems.load(index)?;
        let sample = samples::sample(line, || Ok(problem.prompt.clone()))?;
        let wanted = problem.entry_point.as_deref();
        let solution = answer::solution(&sample, &problem, wanted.as_slice(), options).unwrap_or_default();
        tasks[index].push(Graded {
            reply,
            solution,
            verdict: verdict_of(line),
            base_passed: line.get("base_passed")?,
        });
    }
    Ok(())
}

fn eval_plus(problems: &Problems, tasks: &[Vec<Graded>]) -> Value {
    let mut eval = serde_json::Map::new();
    for (task, graded) in problems.tasks.iter().zip(tasks) {
        let id = if task.id.parse::<u64>().is_ok() { format!("Mbpp/{}", task.id) } else { task.id.clone() };
        let entry = |it: &Graded| {
            let status = match it.verdict {
                Verdict::Passed => "pass",
                Verdict::Timeout => "timeout",
                _ => "fail",
            };
            let base = if it.base_passed == Some(true) { "pass" } else { status };
            json!({
                "task_id": id, "solution": it.solution, "base_status": base, "plus_status": status,
                "base_fail_tests": [], "plus_fail_tests": [],
            })
        };
        eval.insert(id.clone(), graded.iter().map(entry).collect());
    }
    let fingerprints: Vec<_> = problems.tasks.iter().map(|task| task.fingerprint.as_str()).collect();
    let date = chrono::Utc::now().naive_utc().to_string();
    json!({ "date": date[.."2026-01-31 12:00".len()], "hash": results::key(&fingerprints), "eval": eval })
}

fn live_code_bench(problems: &Problems, tasks: &[Vec<Graded>]) -> Result<Value, String> {
    const KEPT: &str = "question_title question_content platform question_id contest_id contest_date starter_code difficulty";
    let mut order: Vec<_> = (0..tasks.len()).collect();
    order.sort_by_key(|index| &problems.tasks[*index].id);
    let entry = |index: usize| {
        let record = problems.record(index)?;
        let graded = &tasks[index];
        let mut entry = json!({});
        for name in KEPT.split(' ') {
            entry[name] = record.get(name)?.unwrap_or_default();
        }
        let passes = graded.iter().map(|it| it.verdict == Verdict::Passed);
        entry["output_list"] = graded.iter().map(|it| it.reply.as_str()).collect();
        entry["code_list"] = graded.iter().map(|it| it.solution.as_str()).collect();
        entry["graded_list"] = passes.clone().collect();
        entry["pass@1"] = (passes.filter(|passed| *passed).count() as f64 / graded.len() as f64).into();
        entry["metadata"] = graded.iter().map(|_| "{}").collect();
        Ok(entry)
    };
    order.into_iter().map(entry).collect()
}
