//! The samples file. Anything wrong with a sample is an error: a score over the others would be a different score.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde_json::value::RawValue;

use super::problems::{Problems, short_id};
use crate::front::records::formats;
use crate::front::records::input::Input;
use crate::front::records::reader::Position;
use crate::grading::row::{self, IDS, first_text};
use crate::object::Object;
use crate::protocol::Sample;

/// LiveCodeBench and MultiPL-E give all the samples of a problem in one list.
const LISTS: [(&str, &str); 2] = [("code_list", "solution"), ("completions", "completion")];
/// What comes with such a list and is not about one sample.
const BESIDE_LISTS: &[&str] =
    &["output_list", "graded_list", "pass@1", "metadata", "question_content", "prompt", "tests"];

pub struct Entry {
    pub place: Position,
    /// With a `task_id`, and with one item in place of a list.
    pub fields: Object,
    /// Its index in [`Problems::tasks`].
    pub task: usize,
}

pub fn task_id(sample: &Object) -> Result<String, String> {
    row::id(sample, IDS)?.ok_or_else(|| "it has no \"task_id\"".into())
}

/// The tasks that a file names. Its errors are left for [`read`].
pub fn wanted(input: &Input) -> Result<HashSet<String>> {
    let mut ids = HashSet::new();
    for record in input.records()? {
        ids.extend(record?.object.ok().and_then(|it| task_id(&it).ok()).map(|id| short_id(&id).to_owned()));
    }
    Ok(ids)
}

/// The samples whose problems are within the dates.
pub fn read(input: &Input, problems: Arc<Problems>) -> Result<impl Iterator<Item = Result<Entry>> + use<>> {
    let name = input.name.clone();
    Ok(input.records()?.flat_map(move |record| {
        let samples = record.and_then(|record| {
            let object = record.object.map_err(|error| error.message);
            let samples = object.and_then(|object| of_record(object, record.place, &problems));
            samples.map_err(|cause| anyhow!("{name}, {}: {cause}", record.place))
        });
        samples.map_or_else(|error| vec![Err(error)], |samples| samples.into_iter().map(Ok).collect())
    }))
}

fn of_record(mut fields: Object, place: Position, problems: &Problems) -> Result<Vec<Entry>, String> {
    if let Some(cause) = formats::of_table(&fields) {
        return Err(cause);
    }
    let id = task_id(&fields)?;
    let Some(task) = problems.find(&id)? else { return Ok(Vec::new()) };
    if fields.raw("task_id").is_none() {
        let spelt = IDS.iter().find_map(|name| fields.raw(name)).unwrap_or_default();
        fields = fields.without(&["task_id"]).with_raw("task_id", spelt);
    }
    let has_code = LISTS.iter().any(|(_, single)| fields.raw(single).is_some());
    let Some((list, single)) = LISTS.into_iter().find(|(list, _)| !has_code && fields.raw(list).is_some())
    else {
        return Ok(vec![Entry { place, fields, task }]);
    };
    let items: Vec<Box<RawValue>> = fields.get(list)?.unwrap_or_default();
    if items.is_empty() {
        return Err(format!("its {list:?} is empty"));
    }
    let shared = fields.without(BESIDE_LISTS);
    let sample = |item: &RawValue| shared.without(&[list, single]).with_raw(single, item.get());
    Ok(items.iter().map(|item| Entry { place, fields: sample(item), task }).collect())
}

/// How many samples there are. It finds every error before anything runs.
pub fn check(input: &Input, problems: &Arc<Problems>) -> Result<u64> {
    let mut count = 0;
    for sample in read(input, problems.clone())? {
        let Entry { place, fields, task } = sample?;
        let prompt = || Ok(problems.load(task)?.prompt.clone());
        self::sample(&fields, prompt).map_err(|cause| anyhow!("{}, {place}: {cause}", input.name))?;
        count += 1;
    }
    ensure!(count > 0, "{} has no samples in it, or none within the dates", input.name);
    Ok(count)
}

/// What is sent to the daemon.
pub fn sample(fields: &Object, prompt: impl FnOnce() -> Result<String, String>) -> Result<Sample, String> {
    let (text, is_whole) = match (fields.string("completion")?, fields.string("solution")?) {
        (Some(completion), None) => (completion, false),
        (None, Some(solution)) => (solution, true),
        (Some(completion), Some(solution))
            if solution == completion || solution == prompt()? + &completion =>
        {
            (solution, true)
        }
        (Some(_), Some(_)) => {
            return Err("its \"completion\" and \"solution\" differ; keep the one to grade".into());
        }
        (None, None) => {
            return Err("it has no \"completion\", \"solution\", \"code_list\" or \"completions\"".into());
        }
    };
    Ok(Sample { is_whole, language: first_text(fields, &["language"]), ..Sample::new(text) })
}

/// Whether a sample looks like a chat model's reply.
pub fn is_fenced(sample: &Object) -> bool {
    let mut texts = LISTS.iter().filter_map(|(_, single)| sample.raw(single));
    texts.any(|json| json.starts_with("\"```") || json.contains("\\n```"))
}
