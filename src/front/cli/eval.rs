//! `nscell eval`: grades model samples and prints pass@k.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};

use super::connect::Target;
use crate::client::ReconnectingClient;
use crate::front::eval::export::Format;
use crate::front::eval::grader::Grader;
use crate::front::eval::problems::{Problems, Selection};
use crate::front::eval::score::Score;
use crate::front::eval::summary::{Setting, Summary, some_of};
use crate::front::eval::{check, samples};
use crate::front::records::input::Input;
use crate::front::records::pipeline::{Ended, Pipeline, Tally};
use crate::front::records::results::{Existing, Results, has_key_3};
use crate::grading::layouts;
use crate::grading::problem::Layout;
use crate::protocol::{GradeOptions, Info};

/// Samples go to the daemon several at a time, so more of them are under way than of single runs.
const SAMPLES_PER_REQUEST: u64 = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Samples, each with task_id and completion (or a whole solution); - is standard input
    #[arg(required_unless_present = "check")]
    samples: Option<PathBuf>,
    /// A benchmark's problems, as published; may be repeated
    #[arg(long, value_name = "FILE", required = true)]
    problems: Vec<PathBuf>,
    /// The benchmark, where the problems' fields do not tell
    #[arg(long, value_name = "NAME", value_parser = layouts::named)]
    suite: Option<&'static Layout>,
    /// The k of each pass@k [default: 1,10,100]
    #[arg(short, long, value_delimiter = ',', value_parser = parse_k)]
    k: Vec<u64>,
    /// Grade nothing: try every problem, and list those that cannot be used
    #[arg(long, conflicts_with_all = ["samples", "output", "resume", "overwrite", "export", "score_only"])]
    check: bool,
    /// Refuse a problem whose tests cannot run apart from the sample
    #[arg(long)]
    strict: bool,
    /// Run Python's tests in the sample's own process, as the original harnesses do; a sample can cheat there
    #[arg(long, conflicts_with = "strict")]
    same_process: bool,
    /// Grade the code in a chat model's reply
    #[arg(long)]
    extract_code: bool,
    /// The prompts opened the reasoning, so a reply that does not close it has no answer
    #[arg(long, requires = "extract_code")]
    reasoning: bool,
    /// Time for each sample, or for each test where the suite times those [default: the suite's]
    #[arg(long = "timeout", value_name = "SECONDS", value_parser = parse_seconds)]
    wall_ms: Option<u64>,
    /// Time for all of a sample's tests together
    #[arg(long = "total-timeout", value_name = "SECONDS", value_parser = parse_seconds)]
    total_ms: Option<u64>,
    /// MiB of memory for each sample [default: the suite's, else the daemon's]
    #[arg(long, value_name = "MB", value_parser = clap::value_parser!(u64).range(1..))]
    memory: Option<u64>,
    /// Let HumanEval samples import all of the host's Python packages, not only numpy
    #[arg(long)]
    all_packages: bool,
    /// Leave out problems whose contest_date is earlier
    #[arg(long, value_name = "YYYY-MM-DD")]
    start_date: Option<chrono::NaiveDate>,
    /// Leave out problems whose contest_date is later
    #[arg(long, value_name = "YYYY-MM-DD")]
    end_date: Option<chrono::NaiveDate>,
    /// Where the results go [default: SAMPLES_results.jsonl]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    existing: Existing,
    /// Also write EvalPlus's or LiveCodeBench's own results file
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Grade nothing: SAMPLES holds finished results, such as those of several shards
    #[arg(long, conflicts_with_all = ["output", "resume", "overwrite"])]
    score_only: bool,
    /// Print the score as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Target,
}

fn parse_k(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().ok().filter(|k| *k > 0).ok_or("expected a whole number from 1 up")
}

fn parse_seconds(text: &str) -> Result<u64, &'static str> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| seconds.is_finite() && *seconds > 0.0);
    seconds
        .map(|seconds| ((seconds * 1000.0).round() as u64).max(1))
        .ok_or("expected a number of seconds above 0")
}

impl Args {
    fn options(&self) -> GradeOptions {
        let Self {
            wall_ms,
            total_ms,
            memory,
            all_packages,
            strict,
            same_process,
            extract_code,
            reasoning,
            ..
        } = *self;
        GradeOptions {
            suite: self.suite.map(|suite| suite.name.into()),
            timeout_ms: wall_ms,
            total_ms,
            memory_mb: memory,
            all_packages,
            strict,
            same_process,
            extract_code,
            reasoning,
            ..GradeOptions::default()
        }
    }

    /// Fails for a limit that the daemon would refuse for every sample.
    async fn connect(&self) -> Result<(ReconnectingClient, Arc<Info>)> {
        let client = self.connect.reconnecting().await?;
        let info = client.connected().await?.info;
        for (flag, asked, ceiling, unit) in [
            ("--timeout", self.wall_ms, info.ceilings.wall_ms, "ms"),
            ("--total-timeout", self.total_ms, info.ceilings.total_ms, "ms"),
            ("--memory", self.memory, info.ceilings.memory_mb, "MiB"),
        ] {
            if let Some(ceiling) = ceiling.filter(|ceiling| asked > Some(*ceiling)) {
                client.close().await;
                bail!("{flag} is above this daemon's ceiling of {ceiling} {unit}");
            }
        }
        Ok((client, info))
    }

    fn selection(&self) -> Selection {
        let [start_date, end_date] = [self.start_date, self.end_date].map(|date| Some(date?.to_string()));
        Selection { suite: self.suite, start_date, end_date }
    }

    /// The results file.
    fn results(&self, samples: &Path, input: &Input) -> Result<PathBuf> {
        if self.score_only {
            return Ok(samples.into());
        }
        let output = self.output.clone().unwrap_or_else(|| {
            let mut name = samples.as_os_str().to_owned();
            name.push("_results.jsonl");
            name.into()
        });
        let has_name = input.can_rewind() && samples != Path::new("-");
        ensure!(has_name || self.output.is_some(), "name the results file for {} with -o", input.name);
        ensure!(output != Path::new("-"), "standard output is for the score; name a file with -o");
        Ok(output)
    }
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let problem_files = args.problems.iter().map(|path| Input::open(path)).collect::<Result<Vec<_>>>()?;
    let Some(samples) = &args.samples else { return check_problems(&args, &problem_files).await };
    let input = Input::open(samples)?;
    let options = args.options();
    let output = args.results(samples, &input)?;
    let input = input.rewindable()?;
    let inputs: Vec<_> = problem_files.iter().chain([&input]).collect();
    let problems = Arc::new(Problems::read(&problem_files, &args.selection(), &samples::wanted(&input)?)?);
    let export =
        args.export.as_ref().map(|path| check_export(path, &output, &inputs, &problems)).transpose()?;
    check_tasks(&args, &problems)?;

    let mut score = Score::new(problems.clone());
    let (defaults, ceilings, too_tight) = Default::default();
    let results = output.to_string_lossy().into();
    let mut setting = Setting { ks: &args.k, options: &options, defaults, ceilings, results, too_tight };
    if args.score_only {
        count(&input, &mut score)?;
    } else {
        let total = samples::check(&input, &problems)?;
        let (client, info) = args.connect().await?;
        (setting.defaults, setting.ceilings) = (info.defaults, info.ceilings);
        let grading = async {
            // A result of an earlier format may have to be done again, which only its sample's turn will tell.
            let results =
                Results::open(&output, args.existing, &inputs, |it| Score::is_final(it) && has_key_3(it))?;
            let environment = args.connect.environment.clone();
            let grader = Grader::new(client.clone(), problems.clone(), options.clone(), environment).await?;
            let shared = grader.clone();
            let mut run = (usize::MAX, 0);
            let to_do = samples::read(&input, problems.clone())?.map(move |entry| {
                let entry = entry?;
                run = (entry.task, if run.0 == entry.task { run.1 + 1 } else { 0 });
                Ok(shared.clone().pending_result(entry, run.1))
            });
            let slots = info.load.slots * SAMPLES_PER_REQUEST;
            let ended = Pipeline { environment: None, results, total: Some(total), slots }
                .run(to_do, &mut score)
                .await;
            setting.too_tight = grader.too_tight();
            ended
        };
        let ended = grading.await;
        client.close().await;
        if let Ended::Stopped(code) = ended? {
            return Ok(code);
        }
    }
    report(&Summary::new(&score, setting), &args)?;
    if let (Some(format), Some(path)) = (export, &args.export) {
        let results = if args.score_only { input } else { Input::open(&output)? };
        format.write(&results, &problems, &options, path)?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn check_problems(args: &Args, files: &[Input]) -> Result<ExitCode> {
    let (client, _) = args.connect().await?;
    let findings = check::check(&client, files, &args.selection(), args.options()).await;
    client.close().await;
    let findings = findings?;
    let text = if args.json { serde_json::to_string(&findings)? } else { findings.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    ensure!(findings.unusable.is_empty(), "{} of the problems cannot be used", findings.unusable.len());
    Ok(ExitCode::SUCCESS)
}

fn check_export(path: &Path, output: &Path, inputs: &[&Input], problems: &Problems) -> Result<Format> {
    let identity = |metadata: &std::fs::Metadata| (metadata.dev(), metadata.ino());
    let is_input =
        path.metadata().is_ok_and(|it| inputs.iter().any(|input| identity(&input.metadata) == identity(&it)));
    let is_output = std::path::absolute(path)? == std::path::absolute(output)?;
    ensure!(!is_input && !is_output, "--export needs a file of its own, and {} is in use", path.display());
    Format::of(problems)
}

fn check_tasks(args: &Args, problems: &Problems) -> Result<()> {
    if let Some(task) = problems.tasks.iter().find(|task| args.strict && task.kind.is_inseparable()) {
        let id = &task.id;
        let suite = task.suite;
        let language = &task.language;
        bail!(
            "--strict cannot grade {id} ({suite}, in {language}), whose tests must run in the sample's process"
        );
    }
    let missing = problems.unattempted.len();
    if missing > 0 && !problems.tasks.is_empty() {
        let all = missing + problems.tasks.len();
        let ids = some_of(&problems.unattempted);
        eprintln!(
            "nscell: warning: {missing} of {all} tasks have no samples and are not in the score: {ids}"
        );
    }
    Ok(())
}

/// Counts results that are there already.
fn count(results: &Input, score: &mut Score) -> Result<()> {
    for result in samples::read(results, score.problems.clone())? {
        let result = result?;
        let unfinished =
            || anyhow!("{}, {}: it has no \"verdict\", so it is not a result", results.name, result.place);
        result.fields.raw("verdict").ok_or_else(unfinished)?;
        score.count(&result.fields);
    }
    ensure!(!score.verdicts.is_empty(), "{} has no results in it, or none within the dates", results.name);
    Ok(())
}

fn report(summary: &Summary, args: &Args) -> Result<()> {
    let text = if args.json { serde_json::to_string(summary)? } else { summary.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    for warning in &summary.warnings {
        eprintln!("nscell: warning: {warning}");
    }
    let Summary { not_judged, samples, .. } = *summary;
    let export = if args.export.is_some() { ", and nothing is exported" } else { "" };
    ensure!(
        not_judged == 0,
        "{not_judged} of {samples} samples were not judged and are not in the score{export}; --resume tries them again"
    );
    Ok(())
}
