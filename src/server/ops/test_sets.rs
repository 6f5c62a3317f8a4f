//! Test sets that clients have stored. Each lies in a file without a name, and is read a case at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use lru::LruCache;

use super::case_shape::Shape;
use super::request::{MAX_CASES, TestSetWriteOp};
use crate::config;
use crate::ipc::memory_file::read_part;
use crate::protocol::{Case, ErrorCode, ErrorReply};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Owner;
use crate::server::util::{cannot, heavy, lock, random_id};

/// Each holds a descriptor.
const MAX_SETS: usize = 2048;
const MAX_SETS_PER_USER: usize = 1024;
/// A case is in memory while it runs.
const MAX_CASE_BYTES: u64 = 256 << 20;

pub struct TestSets(Mutex<LruCache<String, Entry>>);

struct Entry {
    owner: Owner,
    /// Whose room it takes.
    tenant: Arc<str>,
    size: u64,
    state: State,
}

enum State {
    Open(Arc<File>),
    Finishing,
    Ready(Arc<TestSet>),
}

/// A request that has begun with one can finish with it, though it be evicted.
pub struct TestSet {
    file: Arc<File>,
    /// The offset and length of each case.
    lines: Vec<(u64, u64)>,
    pub shape: Shape,
}

impl Default for TestSets {
    fn default() -> Self {
        Self(LruCache::unbounded().into())
    }
}

/// Another user's set is as good as none.
fn find<'a>(
    sets: &'a mut LruCache<String, Entry>,
    id: &str,
    caller: &Caller,
) -> Result<&'a mut Entry, ErrorReply> {
    let missing = || {
        ErrorReply::new(ErrorCode::NotFound, "no such test set; it may have been evicted, so store it again")
    };
    sets.get_mut(id).filter(|entry| entry.owner == caller.peer.owner()).ok_or_else(missing)
}

/// Evicts the least recently used sets, first of `tenant` and then of anybody, until the bounds hold.
fn make_room(sets: &mut LruCache<String, Entry>, settings: &config::TestSets, tenant: &str) {
    for (whose, most_sets, most_mb) in
        [(Some(tenant), MAX_SETS_PER_USER, settings.per_user_mb), (None, MAX_SETS, settings.total_mb)]
    {
        let newest_first =
            sets.iter().filter(|(_, entry)| whose.is_none_or(|tenant| *entry.tenant == *tenant));
        let mut bytes = 0;
        let beyond = newest_first.enumerate().filter(|(index, (_, entry))| {
            bytes += entry.size;
            *index >= most_sets || bytes.div_ceil(1 << 20) > most_mb
        });
        let evicted: Vec<String> = beyond.map(|(_, (id, _))| id.clone()).collect();
        for entry in evicted.iter().filter_map(|id| sets.pop(id)) {
            discard(entry);
        }
    }
}

/// Freeing a large file takes a while.
fn discard(entry: Entry) {
    tokio::task::spawn_blocking(|| drop(entry));
}

impl TestSets {
    pub fn open(&self, settings: &config::TestSets, caller: &Caller) -> Result<String, ErrorReply> {
        let file = tempfile::tempfile_in(&settings.dir)
            .map_err(|error| cannot("make a file in test_sets.dir")(error.kind()))?;
        let id = random_id()?;
        let owner = caller.peer.owner();
        let mut sets = lock(&self.0);
        sets.put(
            id.clone(),
            Entry { owner, tenant: caller.tenant.name.clone(), size: 0, state: State::Open(file.into()) },
        );
        make_room(&mut sets, settings, &caller.tenant.name);
        Ok(id)
    }

    pub fn write(
        &self,
        settings: &config::TestSets,
        op: &TestSetWriteOp,
        caller: &Caller,
    ) -> Result<(), ErrorReply> {
        let file = {
            let mut sets = lock(&self.0);
            let entry = find(&mut sets, &op.test_set, caller)?;
            let State::Open(file) = &entry.state else {
                return Err(ErrorReply::invalid("the test set is finished"));
            };
            if op.offset != entry.size {
                return Err(ErrorReply::invalid(format_args!(
                    "offset must be {}, the size so far",
                    entry.size
                )));
            }
            let file = file.clone();
            let most_mb = settings.per_user_mb.min(settings.total_mb);
            entry.size += op.data.len() as u64;
            if entry.size.div_ceil(1 << 20) > most_mb {
                sets.pop(&op.test_set).into_iter().for_each(discard);
                return Err(ErrorReply::new(
                    ErrorCode::TooLarge,
                    format_args!("a test set may have {most_mb} MiB on this host"),
                ));
            }
            make_room(&mut sets, settings, &caller.tenant.name);
            file
        };
        let written = heavy(op.data.len(), || file.write_all_at(&op.data, op.offset));
        written.map_err(cannot("store the test set")).inspect_err(|_| _ = self.remove(&op.test_set, caller))
    }

    /// Checks every case, and returns their number. A set that is wrong is removed.
    pub async fn finish(&self, id: &str, caller: &Caller) -> Result<usize, ErrorReply> {
        let file = {
            let mut sets = lock(&self.0);
            let entry = find(&mut sets, id, caller)?;
            let State::Open(file) = &entry.state else {
                return Err(ErrorReply::invalid("the test set is finished"));
            };
            let file = file.clone();
            entry.state = State::Finishing;
            file
        };
        let read =
            tokio::task::spawn_blocking(|| TestSet::read(file)).await.map_err(cannot("read the test set"))?;
        let set = read.inspect_err(|_| _ = self.remove(id, caller))?;
        let count = set.len();
        find(&mut lock(&self.0), id, caller)?.state = State::Ready(set.into());
        Ok(count)
    }

    pub fn remove(&self, id: &str, caller: &Caller) -> Result<(), ErrorReply> {
        let mut sets = lock(&self.0);
        find(&mut sets, id, caller)?;
        sets.pop(id).into_iter().for_each(discard);
        Ok(())
    }

    /// Takes a set that is not finished out of the store, for a request that reads it as something else.
    pub fn take_unfinished(&self, id: &str, caller: &Caller) -> Result<(Arc<File>, u64), ErrorReply> {
        let mut sets = lock(&self.0);
        let Entry { state: State::Open(file), size, .. } = find(&mut sets, id, caller)? else {
            return Err(ErrorReply::invalid("the test set is finished"));
        };
        let taken = (file.clone(), *size);
        sets.pop(id);
        Ok(taken)
    }

    pub fn get(&self, id: &str, caller: &Caller) -> Result<Arc<TestSet>, ErrorReply> {
        match &find(&mut lock(&self.0), id, caller)?.state {
            State::Ready(set) => Ok(set.clone()),
            _ => Err(ErrorReply::invalid("the test set is not finished; send test_set_finish first")),
        }
    }
}

impl TestSet {
    fn read(file: Arc<File>) -> Result<Self, ErrorReply> {
        let mut reader = BufReader::with_capacity(1 << 20, &*file);
        let mut line = Vec::new();
        let mut offset = 0;
        let mut lines = Vec::new();
        let mut shape = Shape::default();
        let too_large = |message: String| Err(ErrorReply::new(ErrorCode::TooLarge, message));
        loop {
            line.clear();
            let length = reader
                .by_ref()
                .take(MAX_CASE_BYTES + 1)
                .read_until(b'\n', &mut line)
                .map_err(cannot("read the test set"))? as u64;
            let index = lines.len();
            match length {
                0 if index == 0 => return Err(ErrorReply::invalid("the test set is empty")),
                0 => return Ok(Self { file, lines, shape }),
                _ if length > MAX_CASE_BYTES => {
                    return too_large(format!("cases[{index}] is over {MAX_CASE_BYTES} bytes"));
                }
                _ if line.trim_ascii().is_empty() => {}
                _ if index == MAX_CASES => {
                    return too_large(format!("a test set may have at most {MAX_CASES} cases"));
                }
                _ => {
                    let invalid = |error: serde_json::Error| {
                        ErrorReply::invalid(format_args!("cases[{index}]: {:.300}", error.to_string()))
                    };
                    shape.add(index, &serde_json::from_slice(&line).map_err(invalid)?)?;
                    lines.push((offset, length));
                }
            }
            offset += length;
        }
    }

    pub fn len(&self) -> usize {
        self.lines.len()
    }

    pub fn case(&self, index: usize) -> Result<Case, ErrorReply> {
        let (offset, length) = self.lines[index];
        let read = || io::Result::Ok(serde_json::from_slice(&read_part(&self.file, offset, length)?)?);
        heavy(4 * length as usize, read).map_err(cannot("read the test set"))
    }
}
