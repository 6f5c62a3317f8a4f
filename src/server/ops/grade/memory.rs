//! What grading holds in the server, and the bounds on it: the rows in use, and what their validations have shown.

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use sha2::{Digest, Sha256};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use super::findings::Validation;
use super::outcome::fault;
use crate::grading::problem::{Problem, Tests};
use crate::grading::{layouts, row};
use crate::ipc::memory_file::read_part;
use crate::protocol::{Data, ErrorReply, GradeOptions, GradeRequest};
use crate::server::clients::peer::Caller;
use crate::server::engine::judge::EarlyEnd;
use crate::server::ops::case_shape::Shape;
use crate::server::ops::test_sets::TestSets;
use crate::server::util::{cannot, heavy, lock};

const MAX_ROW_BYTES: u64 = 1 << 30;
/// For all problems in use together. Those under 1 MiB are bounded with their requests.
const PROBLEMS_MB: usize = 1024;
/// How many rows are being read at once, which takes a few times their size.
const READERS: usize = 2;
const TRIALS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A validation with a larger plan is not remembered.
const TRIAL_BYTES: usize = 8 << 10;

pub type Hash = [u8; 32];

pub struct Memory {
    readers: Semaphore,
    megabytes: Semaphore,
    validations: Mutex<LruCache<Hash, Arc<OnceCell<Arc<Validation>>>>>,
}

impl Default for Memory {
    fn default() -> Self {
        let readers = Semaphore::new(READERS);
        let megabytes = Semaphore::new(PROBLEMS_MB);
        Self { readers, megabytes, validations: LruCache::new(TRIALS).into() }
    }
}

pub enum Source {
    Given(Data),
    Stored(Arc<File>, u64),
}

pub struct Loaded<'a> {
    pub problem: Problem,
    pub layout: &'static str,
    pub hash: Hash,
    _room: Option<SemaphorePermit<'a>>,
}

pub fn hash(parts: &[&[u8]]) -> Hash {
    let add = |hash: Sha256, part: &&[u8]| hash.chain_update(part.len().to_be_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), add).finalize().into()
}

impl Source {
    fn size(&self) -> usize {
        match self {
            Self::Given(row) => row.json().len(),
            Self::Stored(_, size) => *size as usize,
        }
    }

    fn read(&self, options: &GradeOptions) -> Result<Loaded<'static>, ErrorReply> {
        let stored;
        let json = match self {
            Self::Given(row) => row.json(),
            Self::Stored(file, size) => {
                stored = read_part(file, 0, *size).map_err(cannot("read the row"))?;
                std::str::from_utf8(&stored).map_err(|_| ErrorReply::invalid("the row is not UTF-8"))?
            }
        };
        let named = options.suite.as_deref().map(layouts::named).transpose().map_err(ErrorReply::invalid)?;
        let read = || {
            let row = row::unwrap(json)?;
            let layout = named.map_or_else(|| layouts::recognise(&row), Ok)?;
            Ok((layout.name, layouts::read(layout, &row)?))
        };
        let (layout, problem) = read().map_err(|cause: String| fault(cause))?;
        let mut needs_validation = true;
        match &problem.tests {
            Tests::Unusable(cause) => return Err(fault(cause)),
            Tests::Cases(tests) => {
                let cases = tests.readings.iter().flat_map(|cases| cases.iter().enumerate());
                cases
                    .into_iter()
                    .try_for_each(|(index, case)| Shape::default().add(index, case))
                    .map_err(fault)?;
                needs_validation = tests
                    .own
                    .checker
                    .as_ref()
                    .or(tests.own.interactor.as_ref())
                    .or(options.checker.as_ref())
                    .is_some();
            }
            _ => {}
        }
        let hash = if needs_validation { hash(&[json.as_bytes()]) } else { Hash::default() };
        Ok(Loaded { problem, layout, hash, _room: None })
    }
}

impl Memory {
    pub fn take_row(
        &self,
        request: &mut GradeRequest,
        sets: &TestSets,
        caller: &Caller,
    ) -> Result<Source, ErrorReply> {
        match (request.row.take(), &request.test_set) {
            (Some(row), None) => Ok(Source::Given(row)),
            (None, Some(id)) => match sets.take_unfinished(id, caller)? {
                (_, size) if size > MAX_ROW_BYTES => Err(fault("it is over 1 GiB")),
                (file, size) => Ok(Source::Stored(file, size)),
            },
            (None, None) => Err(fault("it is None (a NoneType), and not tests")),
            _ => Err(ErrorReply::invalid("give either row or test_set")),
        }
    }

    /// A row may unpack to far more than its size. One that finds no room is dropped, and read again once there is.
    pub async fn load(
        &self,
        source: Source,
        options: &GradeOptions,
        caller: &Caller,
    ) -> Result<Loaded<'_>, ErrorReply> {
        let wait = async |semaphore, count| {
            let permit = caller.cancel.run_until_cancelled(Semaphore::acquire_many(semaphore, count)).await;
            permit.and_then(Result::ok).ok_or_else(|| EarlyEnd::cancelled().into_error())
        };
        let mut room = None;
        loop {
            let reader = wait(&self.readers, 1).await?;
            let loaded = heavy(source.size() * 16, || source.read(options))?;
            let megabytes =
                (loaded.problem.unpacked_bytes().max(source.size()) >> 20).min(PROBLEMS_MB) as u32;
            room = room.or_else(|| self.megabytes.try_acquire_many(megabytes).ok());
            if room.is_some() || megabytes == 0 {
                return Ok(Loaded { _room: room, ..loaded });
            }
            drop((loaded, reader));
            room = Some(wait(&self.megabytes, megabytes).await?);
        }
    }

    /// Requests that come at once share one validation. One that fails is forgotten, since the host may be mended.
    pub async fn remember(
        &self,
        key: Hash,
        validation: impl Future<Output = Result<Validation, ErrorReply>>,
    ) -> Result<Arc<Validation>, ErrorReply> {
        let cell = lock(&self.validations).get_or_insert(key, Arc::default).clone();
        let outcome = cell.get_or_try_init(|| async { validation.await.map(Arc::new) }).await.cloned();
        if outcome.as_ref().is_ok_and(|validation| validation.plan.bytes() > TRIAL_BYTES) {
            lock(&self.validations).pop(&key);
        }
        outcome
    }
}
