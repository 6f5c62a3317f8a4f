//! From a sample to its line of the results file.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::batches::{BATCH_SAMPLES, Batches};
use super::problems::Problems;
use super::samples::{self, Entry};
use super::{earlier, line};
use crate::client::{Error, ReconnectingClient};
use crate::front::records::pipeline::{PendingResult, RUNNING_BYTES};
use crate::front::records::results::{self, Earlier};
use crate::grading::problem::Reference;
use crate::protocol::{ErrorCode, ErrorReply, Grade, GradeOptions, Sample, Verdict};

/// How many of a suite's own solutions are tried, where many are known to be wrong.
const TRIED: usize = 3;

/// A suite in one language.
type Group = (&'static str, String);

pub struct Grader {
    batches: Arc<Batches>,
    problems: Arc<Problems>,
    options: GradeOptions,
    environment: Option<String>,
    slots: usize,
    /// Why the samples of a group cannot be judged on this host.
    faults: HashMap<Group, ErrorReply>,
}

impl Grader {
    pub async fn new(
        client: ReconnectingClient,
        problems: Arc<Problems>,
        options: GradeOptions,
        environment: Option<String>,
    ) -> Result<Arc<Self>, Error> {
        let slots = client.connected().await?.info.load.slots.max(1) as usize;
        let mut groups = BTreeMap::<Group, Vec<usize>>::new();
        for (index, task) in problems.tasks.iter().enumerate().filter(|(_, task)| task.has_doubtful_solution)
        {
            groups.entry((task.suite, task.language.clone())).or_default().push(index);
        }
        let as_written = Batches::new(
            client.clone(),
            problems.clone(),
            GradeOptions { extract_code: false, ..options.clone() },
        );
        let mut faults = HashMap::new();
        for (group, tasks) in groups {
            faults
                .extend(try_own_solutions(&as_written, &problems, &tasks).await?.map(|fault| (group, fault)));
        }
        let batches = Batches::new(client, problems.clone(), options.clone());
        Ok(Arc::new(Self { batches, problems, options, environment, slots, faults }))
    }

    /// The tasks whose own solutions ran into a limit.
    pub fn too_tight(&self) -> Vec<String> {
        self.batches.too_tight()
    }

    /// `position` counts the samples of its task that came right before it.
    pub fn pending_result(self: Arc<Self>, entry: Entry, position: usize) -> PendingResult {
        let task = &self.problems.tasks[entry.task];
        let options = &self.options;
        let settings = format!(
            "{} ms, {} ms in all, {} MiB, all packages {}, strict {}, same process {}, extract code {}, reasoning {}",
            options.timeout_ms.unwrap_or(task.rule.wall_ms),
            options.total_ms.unwrap_or(0),
            options.memory_mb.unwrap_or(0),
            options.all_packages,
            options.strict,
            options.same_process,
            options.extract_code,
            options.reasoning,
        );
        let environment = self.environment.as_deref().unwrap_or_default();
        let key = results::key_3(&[
            "eval",
            entry.fields.text(),
            task.suite,
            &task.fingerprint,
            &settings,
            environment,
        ]);
        let joins_last = !position.is_multiple_of(BATCH_SAMPLES);
        // A row is sent once for a batch. However large they are, there is one for each of the daemon's slots.
        let request_bytes = task.bytes.min(RUNNING_BYTES / self.slots);
        let place = entry.place;
        let bytes = entry.fields.text().len();
        let shared = Arc::new((self, entry));
        let for_work = shared.clone();
        let work = async move {
            let (grader, entry) = &*for_work;
            Ok(line::of_grade(&grader.judge(entry).await?, &entry.fields))
        };
        let other_key = move |old: &Earlier| {
            let (grader, entry) = &*shared;
            earlier::fate(old, entry, &grader.problems, &grader.options, grader.environment.as_deref())
        };
        PendingResult {
            place,
            key,
            other_key: Some(Box::new(other_key)),
            bytes,
            joins_last,
            request_bytes,
            work: Box::pin(work),
        }
    }

    async fn judge(&self, entry: &Entry) -> Result<Grade, Error> {
        let task = &self.problems.tasks[entry.task];
        let sample = samples::sample(&entry.fields, || Ok(self.problems.load(entry.task)?.prompt.clone()));
        match (self.faults.get(&(task.suite, task.language.clone())), sample) {
            (Some(fault), _) => Ok(Grade::not_judged(fault)),
            (_, Err(cause)) => Ok(Grade::not_judged(&ErrorReply::invalid(cause))),
            (_, Ok(sample)) => self.batches.grade(entry.task, sample).await,
        }
    }
}

/// If all that are tried fail, the host is more likely at fault than they are.
async fn try_own_solutions(
    batches: &Arc<Batches>,
    problems: &Problems,
    tasks: &[usize],
) -> Result<Option<ErrorReply>, Error> {
    let mut failures = Vec::new();
    for index in tasks.iter().step_by(tasks.len().div_ceil(TRIED)) {
        let Ok(problem) = problems.load(*index) else { continue };
        let Reference::Doubtful(text) = &problem.reference else { continue };
        match batches.grade(*index, Sample { is_whole: true, ..Sample::new(text) }).await? {
            Grade { verdict: Verdict::Passed, .. } => return Ok(None),
            Grade {
                verdict: Verdict::Failed | Verdict::CompileError | Verdict::EarlyExit, reason, ..
            } => failures.push(reason),
            _ => {}
        }
    }
    let cause = |reason| format!("the {TRIED} reference solutions that were tried all fail ({reason:.200})");
    Ok(failures
        .first()
        .filter(|_| failures.len() == TRIED)
        .map(|it| ErrorReply::new(ErrorCode::JudgeFailed, cause(it))))
}
