//! What `--resume` makes of results from earlier releases. Those whose verdict could now differ are graded again.
//!
//! Keys of format 1 knew only HumanEval, MBPP and MBXP, and took other suites for those. With keys of format 2, Python's
//! tests ran in the sample's process unless `--strict` was given.

use super::line::verdict_of;
use super::problems::{Kind, Problems, Task};
use super::samples::Entry;
use crate::front::records::pipeline::Fate;
use crate::front::records::results::{self, Earlier};
use crate::grading::row::text;
use crate::object::Object;
use crate::protocol::{GradeOptions, Verdict};

/// The suites that format 2 knew, each with the times that it gave. A row may have another layout today.
const SUITES_2: &[(&str, &[u64])] = &[
    ("humaneval", &[3]),
    ("mbpp", &[10]),
    ("humaneval+", &[4, 60]),
    ("mbpp+", &[4, 60]),
    ("livecodebench", &[6]),
    ("apps", &[4]),
    ("bigcodebench", &[240]),
    ("humanevalpack", &[10, 20, 60]),
    ("multipl-e", &[5, 15, 30]),
    ("mbxp", &[15]),
];

pub fn fate(
    old: &Earlier,
    entry: &Entry,
    problems: &Problems,
    options: &GradeOptions,
    environment: Option<&str>,
) -> Fate {
    let task = &problems.tasks[entry.task];
    let is_format_1 = || {
        let key = problems.record(entry.task).map(|problem| key_1(&entry.fields, &problem, options));
        !options.extract_code && key.as_ref() == Ok(&old.key)
    };
    let holds = match made_with_2(&old.key, &entry.fields, task, options, environment) {
        Some((suite, strict)) => suite == task.suite && stands(&old.object, task, options, strict),
        None if is_format_1() => stands_as_2(&old.object, task) && stands(&old.object, task, options, false),
        None => return Fate::Foreign,
    };
    if holds { Fate::Stands } else { Fate::Outdated }
}

/// Whether today's grader gives the same verdict as that of format 2.
fn stands(result: &Object, task: &Task, options: &GradeOptions, was_strict: bool) -> bool {
    let has_new_options = options.extract_code || options.total_ms.is_some();
    !has_new_options
        && match task.kind {
            Kind::Program | Kind::Inputs => true,
            // Each of MBPP's assertions now has the time that all had.
            Kind::Python => options.same_process && !was_strict && verdict_of(result) != Verdict::Timeout,
            Kind::PythonInside | Kind::Cases => false,
        }
}

/// The suite and the `--strict` with which this sample had `key` in format 2. That must never change.
fn made_with_2(
    key: &str,
    sample: &Object,
    task: &Task,
    options: &GradeOptions,
    environment: Option<&str>,
) -> Option<(&'static str, bool)> {
    let times =
        SUITES_2.iter().flat_map(|(suite, times)| times.iter().map(move |seconds| (*suite, seconds * 1000)));
    let found = times.flat_map(|(suite, ms)| [(suite, ms, false), (suite, ms, true)]).find(
        |(suite, wall_ms, strict)| {
            let settings = format!(
                "{} ms, {} MiB, all packages {}, strict {strict}, extract code {}",
                options.timeout_ms.unwrap_or(*wall_ms),
                options.memory_mb.unwrap_or(0),
                options.all_packages,
                options.extract_code,
            );
            let made = results::key_2(&["eval", sample.text(), suite, &task.fingerprint, &settings]);
            key == environment.map_or_else(|| made.clone(), |name| results::key(&[&made, name]))
        },
    );
    found.map(|(suite, _, strict)| (suite, strict))
}

/// The key that a sample of this problem had in format 1. It must never change.
fn key_1(sample: &Object, problem: &Object, options: &GradeOptions) -> String {
    let named = problem.string("language").ok().flatten().map(|name| name.to_lowercase());
    let language = named.as_deref().unwrap_or("python");
    let lines = |name| problem.get::<Vec<String>>(name).ok().flatten().map(|lines| lines.join("\n"));
    let is_human_eval = language == "python"
        && (text(problem, "task_id").starts_with("HumanEval/")
            || (named.is_none() && lines("test_list").is_none()));
    let prompt = text(problem, "prompt");
    let test = text(problem, "test");
    let (prompt, tests) = match lines("test_list") {
        Some(tests) => {
            let imports = lines("test_imports").unwrap_or_default();
            let setup = text(problem, "test_setup_code");
            (String::new(), format!("\n{imports}\n{setup}\n{tests}\n"))
        }
        None if language == "python" => {
            (prompt, format!("\n{test}\ncheck({})", text(problem, "entry_point")))
        }
        None => (prompt, test),
    };
    let wall_ms = options.timeout_ms.unwrap_or(if is_human_eval { 3_000 } else { 10_000 });
    let packages = if options.all_packages { ", all packages" } else { "" };
    let settings = format!("{wall_ms} ms, {} MiB{packages}", options.memory_mb.unwrap_or(0));
    results::key(&["eval", sample.text(), language, &prompt, &tests, &settings])
}

/// Whether the rule of format 2 gave the same verdict as that of format 1.
fn stands_as_2(result: &Object, task: &Task) -> bool {
    match task.suite {
        "humaneval" | "mbpp" => true,
        // The limit was 10 s, Java's assertions were on, and TypeScript was compiled otherwise.
        "mbxp" => {
            verdict_of(result) != Verdict::Timeout
                && task.language != "typescript"
                && !text(result, "result").contains("java.lang.AssertionError")
        }
        _ => false,
    }
}
