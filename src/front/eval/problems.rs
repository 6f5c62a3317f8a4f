//! The problems files: an index in memory, and the problems that have samples on disk.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use lru::LruCache;

use super::spool::Spool;
use crate::front::records::input::Input;
use crate::front::records::{formats, results};
use crate::grading::layouts;
use crate::grading::literal::plain_data;
use crate::grading::problem::{Layout, Problem, Reference, Rule, Tests};
use crate::grading::row::{self, text};
use crate::languages::scan::pattern;
use crate::object::Object;
use crate::sys::lock::lock;

/// One problem with its tests. LiveCodeBench has some of over 100 MB.
pub const MOST_RECORD_BYTES: usize = 1 << 30;
const CACHE_BYTES: usize = 32 << 20;

/// Which problems count, and as what.
pub struct Selection {
    pub suite: Option<&'static Layout>,
    /// As `2024-08-01`.
    pub start_date: Option<String>,
    pub end_date: Option<String>,
}

impl Selection {
    /// As in LiveCodeBench, each date stands for the midnight at which it starts.
    pub fn admits(&self, record: &Object) -> Result<bool, String> {
        if self.start_date.is_none() && self.end_date.is_none() {
            return Ok(true);
        }
        let date = row::needed(record, "contest_date")?;
        let day = date.get(..10).ok_or("its \"contest_date\" is not a date")?;
        let is_midnight = !date[10..].contains(|c| ('1'..='9').contains(&c));
        Ok(self.start_date.as_deref().is_none_or(|start| start <= day)
            && self.end_date.as_deref().is_none_or(|end| day < end || (day == end && is_midnight)))
    }
}

/// A record, as the daemon will read it.
pub struct Row<'a> {
    pub id: String,
    layout: &'static Layout,
    fields: Cow<'a, Object>,
}

impl<'a> Row<'a> {
    /// A record is JSON as Python writes it, which is mostly plain data already.
    pub fn plain(record: &Object) -> Result<Cow<'_, Object>, String> {
        match pattern!(r#"[:\[,](?:NaN|-?Infinity)[,\]}]|\{"\$"#).is_match(record.text()) {
            true => row::parse(&plain_data(record.text())?).map(Cow::Owned),
            false => Ok(Cow::Borrowed(record)),
        }
    }

    pub fn recognise(record: &'a Object, position: u64, selection: &Selection) -> Result<Self, String> {
        if let Some(cause) = formats::of_table(record) {
            return Err(cause);
        }
        let fields = row::without_wrappers(Self::plain(record)?)?;
        let layout = selection.suite.map_or_else(|| layouts::recognise(&fields), Ok)?;
        Ok(Self { id: row::id(&fields, layout.ids)?.unwrap_or_else(|| position.to_string()), layout, fields })
    }
}

/// The kinds of tests, as far as results differ by them.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Cases,
    Python,
    /// Python's, which always run in the sample's process.
    PythonInside,
    Program,
    Inputs,
}

impl Kind {
    fn of(tests: &Tests) -> Self {
        match tests {
            Tests::Cases(_) | Tests::Unusable(_) => Self::Cases,
            Tests::Python(_) if tests.are_inseparable() => Self::PythonInside,
            Tests::Python(_) => Self::Python,
            Tests::Program(_) => Self::Program,
            Tests::Inputs(_) => Self::Inputs,
        }
    }

    pub fn is_inseparable(self) -> bool {
        matches!(self, Self::PythonInside | Self::Program)
    }
}

/// What stays in memory of a problem that has samples.
pub struct Task {
    pub id: String,
    pub suite: &'static str,
    pub language: String,
    pub rule: Rule,
    pub kind: Kind,
    pub has_doubtful_solution: bool,
    pub difficulty: Option<String>,
    /// A hash of its record.
    pub fingerprint: String,
    /// The length of its record.
    pub bytes: usize,
    unpacked_bytes: usize,
    place: Range<u64>,
}

#[derive(Clone, Copy)]
enum Standing {
    /// With its index in `tasks`.
    Attempted(usize),
    Unattempted,
    OutsideDates,
}

pub struct Problems {
    pub tasks: Vec<Task>,
    /// The ids of those within the dates that have no samples.
    pub unattempted: Vec<String>,
    /// With each problem's fingerprint.
    by_id: HashMap<String, (Standing, String)>,
    first_id: String,
    spool: Spool,
    loaded: Mutex<(LruCache<usize, Arc<Problem>>, usize)>,
}

/// EvalPlus calls MBPP's task 2 "Mbpp/2".
pub fn short_id(id: &str) -> &str {
    id.strip_prefix("Mbpp/").unwrap_or(id)
}

impl Problems {
    /// `wanted` has the [`short_id`] of every sample.
    pub fn read(inputs: &[Input], selection: &Selection, wanted: &HashSet<String>) -> Result<Self> {
        let spool =
            Spool::new().map_err(|error| anyhow!("cannot make a temporary file: {error}; set TMPDIR"))?;
        let (tasks, unattempted, by_id, first_id) = Default::default();
        let loaded = Mutex::new((LruCache::unbounded(), 0));
        let mut problems = Self { tasks, unattempted, by_id, first_id, spool, loaded };
        for input in inputs {
            let mut position = 0;
            for record in input.records_up_to(MOST_RECORD_BYTES)? {
                let record = record?;
                let object = record.object.map_err(|error| error.message);
                let added = object.and_then(|object| problems.add(&object, position, selection, wanted));
                added.map_err(|cause| anyhow!("{}, {}: {cause}", input.name, record.place))?;
                position += 1;
            }
            ensure!(position > 0, "{} has no problems in it", input.name);
        }
        Ok(problems)
    }

    fn add(
        &mut self,
        record: &Object,
        position: u64,
        selection: &Selection,
        wanted: &HashSet<String>,
    ) -> Result<(), String> {
        let Row { id, layout, fields } = Row::recognise(record, position, selection)?;
        let fingerprint = results::key(&[record.text()]);
        match self.by_id.get(short_id(&id)) {
            Some((_, earlier)) if *earlier == fingerprint => return Ok(()),
            Some(_) => return Err(format!("an earlier, different problem has the task id {id:?} too")),
            None if self.by_id.is_empty() => self.first_id.clone_from(&id),
            None => {}
        }
        let standing = if !selection.admits(record)? {
            Standing::OutsideDates
        } else if wanted.contains(short_id(&id)) {
            let problem = layouts::read(layout, &fields)?;
            let unwritable =
                |error| format!("cannot write a temporary file: {error}; TMPDIR names its folder");
            self.tasks.push(Task {
                id: id.clone(),
                suite: layout.name,
                language: problem.language_for(None, None),
                rule: problem.rule,
                kind: Kind::of(&problem.tests),
                has_doubtful_solution: matches!(problem.reference, Reference::Doubtful(_)),
                difficulty: Some(text(record, "difficulty")).filter(|it| !it.is_empty()),
                fingerprint: fingerprint.clone(),
                bytes: record.text().len(),
                unpacked_bytes: record.text().len().max(problem.unpacked_bytes()),
                place: self.spool.put(record).map_err(unwritable)?,
            });
            Standing::Attempted(self.tasks.len() - 1)
        } else {
            self.unattempted.push(id.clone());
            Standing::Unattempted
        };
        self.by_id.insert(short_id(&id).into(), (standing, fingerprint));
        Ok(())
    }

    /// The index in `tasks` of a sample's problem, or none if it is outside the dates.
    pub fn find(&self, id: &str) -> Result<Option<usize>, String> {
        match self.by_id.get(short_id(id)) {
            Some((Standing::Attempted(index), _)) => Ok(Some(*index)),
            Some((Standing::OutsideDates, _)) => Ok(None),
            Some((Standing::Unattempted, _)) => Err("the file changed while it was being read".into()),
            None => Err(format!("unknown task id {id:?}; the problems have ids such as {:?}", self.first_id)),
        }
    }

    /// A task as it was published.
    pub fn record(&self, index: usize) -> Result<Object, String> {
        self.spool.get(&self.tasks[index].place)
    }

    /// A task as plain data.
    pub fn row(&self, index: usize) -> Result<String, String> {
        Ok(Row::plain(&self.record(index)?)?.text().into())
    }

    pub fn load(&self, index: usize) -> Result<Arc<Problem>, String> {
        let (cache, bytes) = &mut *lock(&self.loaded);
        if let Some(problem) = cache.get(&index) {
            return Ok(problem.clone());
        }
        *bytes += self.tasks[index].unpacked_bytes;
        while *bytes > CACHE_BYTES
            && let Some((oldest, _)) = cache.pop_lru()
        {
            *bytes -= self.tasks[oldest].unpacked_bytes;
        }
        let layout = layouts::named(self.tasks[index].suite)?;
        let problem = Arc::new(layouts::read(layout, &row::unwrap(&self.row(index)?)?)?);
        cache.put(index, problem.clone());
        Ok(problem)
    }
}
