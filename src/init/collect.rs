//! Choosing and opening the files that go back to the client. Only regular files, and never through a link.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use globset::GlobBuilder;
use nix::fcntl::{AT_FDCWD, OFlag, ResolveFlag};

use super::workspace::{absolute, open_regular, without_alias};
use crate::ipc::failure::{Failure, errno_of};
use crate::ipc::init::Collect;
use crate::ipc::layout::WORKSPACE;
use crate::sys::fd::MAX_FDS;

const MAX_ENTRIES: usize = 50_000;
const MAX_WARNINGS: usize = 20;
/// Folders that hold no output unless it is asked for by name.
const CACHES: [&str; 7] =
    ["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".cache", ".git"];

type Stamp = (u64, u64, i64, i64);

fn stamp(file: &Metadata) -> Stamp {
    (file.ino(), file.size(), file.mtime(), file.mtime_nsec())
}

/// The workspace as it was before a job.
pub struct Snapshot(BTreeMap<PathBuf, Stamp>);

impl Snapshot {
    pub fn take() -> Self {
        // The longest tick of the clock that dates files.
        const TICK: Duration = Duration::from_millis(10);
        let (files, _) = walk_workspace();
        // A file that a session's last job has only just written could change again and keep its date.
        let age = |file: &Metadata| SystemTime::now().duration_since(file.modified().ok()?).ok();
        if let Some(youngest) = files.values().filter_map(age).min() {
            std::thread::sleep(TICK.saturating_sub(youngest));
        }
        Self(files.into_iter().map(|(path, file)| (path, stamp(&file))).collect())
    }
}

/// The workspace without its caches, and without the operator's mounts, which a run cannot change and may be vast.
fn walk_workspace() -> (BTreeMap<PathBuf, Metadata>, bool) {
    let device = fs::metadata(WORKSPACE).map(|top| top.dev()).ok();
    let is_cache = |path: &Path| CACHES.iter().any(|name| path.ends_with(name));
    walk(WORKSPACE.as_ref(), |path, folder| Some(folder.dev()) == device && !is_cache(path))
}

/// Everything under `top` but its folders, and whether that is all.
fn walk(top: &Path, enter: impl Fn(&Path, &Metadata) -> bool) -> (BTreeMap<PathBuf, Metadata>, bool) {
    let mut found = BTreeMap::new();
    let mut folders = vec![top.to_owned()];
    let mut seen = 0;
    let mut whole = true;
    while let Some(folder) = folders.pop() {
        let Ok(entries) = fs::read_dir(&folder) else {
            whole &= !folder.is_dir();
            continue;
        };
        for entry in entries.flatten() {
            seen += 1;
            if seen > MAX_ENTRIES {
                return (found, false);
            }
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
            if path.as_os_str().len() > 1024 {
                whole = false;
            } else if !metadata.is_dir() {
                found.insert(path, metadata);
            } else if enter(&path, &metadata) {
                folders.push(path);
            }
        }
    }
    (found, whole)
}

/// The paths that `pattern` names: one file, a folder's files, or a glob's matches.
fn expand(pattern: &str) -> (Vec<PathBuf>, bool) {
    let literal: PathBuf = absolute(pattern).components().collect();
    match fs::symlink_metadata(without_alias(&literal)) {
        Ok(metadata) if metadata.is_dir() => {
            let (files, whole) = walk(&literal, |_, _| true);
            return (files.into_keys().collect(), whole);
        }
        Ok(_) => return (vec![literal], true),
        Err(_) => {}
    }
    let top: PathBuf = literal
        .iter()
        .take_while(|part| !part.to_string_lossy().contains(['*', '?', '[', '{', '\\']))
        .collect();
    match GlobBuilder::new(&literal.to_string_lossy()).literal_separator(true).build() {
        Ok(glob) if top != literal => {
            let (matcher, (files, whole)) = (glob.compile_matcher(), walk(&top, |_, _| true));
            (files.into_keys().filter(|path| matcher.is_match(path)).collect(), whole)
        }
        _ => (vec![], true),
    }
}

/// The files to return, each with the name that the client gets.
fn choose(
    wanted: &Collect,
    before: Option<&Snapshot>,
    warnings: &mut Vec<String>,
) -> Vec<(PathBuf, PathBuf)> {
    let relative = |path: &Path| path.strip_prefix(WORKSPACE).unwrap_or(path).to_owned();
    let mut chosen = Vec::new();
    let mut whole = true;
    if let Some(before) = before {
        let files;
        (files, whole) = walk_workspace();
        let changed = files.into_iter().filter(|(path, file)| before.0.get(path) != Some(&stamp(file)));
        chosen.extend(changed.map(|(path, _)| (relative(&path), path)));
    }
    let mut named = BTreeSet::new();
    for pattern in wanted.patterns.iter().flatten() {
        let (paths, complete) = expand(pattern);
        whole &= complete;
        if paths.is_empty() {
            warnings.push(format!("no file matches the output {pattern:?}"));
        }
        let pairs = paths
            .into_iter()
            .map(|path| (if pattern.starts_with('/') { path.clone() } else { relative(&path) }, path));
        chosen.extend(pairs.filter(|(name, _)| named.insert(name.clone())));
    }
    if !whole {
        warnings.push("some folders were too large, too deep or unreadable, and were not searched".into());
    }
    chosen
}

/// Takes one batch of open files.
pub type Sender<'a> = dyn FnMut(&[(String, File)]) -> Result<(), Failure> + 'a;

/// Hands the wanted files to `send`, and returns warnings about those left out.
pub fn collect(
    wanted: &Collect,
    before: Option<&Snapshot>,
    send: &mut Sender,
) -> Result<Vec<String>, Failure> {
    let mut warnings = Vec::new();
    let mut batch = Vec::new();
    let mut count = 0;
    let mut room = wanted.max_bytes;
    let chosen = choose(wanted, before, &mut warnings);
    let mut overflow = None;
    for (index, (name, path)) in chosen.iter().enumerate() {
        if count == wanted.max_files {
            let rest = chosen.len() - index;
            overflow =
                Some(format!("{rest} files from {name:?} on were left out: at most {count} are returned"));
            break;
        }
        match open(name, &without_alias(path), room) {
            Ok((name, file, size)) => {
                (count, room) = (count + 1, room - size);
                batch.push((name, file));
            }
            Err(reason) => warnings.push(format!("{name:?} was left out: {reason}")),
        }
        // One place stays free for a message that spills.
        if batch.len() == MAX_FDS - 1 {
            send(&std::mem::take(&mut batch))?;
        }
    }
    if !batch.is_empty() {
        send(&batch)?;
    }
    if warnings.len() > MAX_WARNINGS {
        let more = warnings.split_off(MAX_WARNINGS).len();
        warnings.push(format!("{more} more outputs were left out"));
    }
    warnings.extend(overflow);
    Ok(warnings)
}

fn open(name: &Path, path: &Path, room: u64) -> Result<(String, File, u64), String> {
    let name = name.to_str().ok_or("its name is not UTF-8")?;
    let describe = |error| errno_of(&error).desc().to_lowercase();
    if !fs::symlink_metadata(path).map_err(describe)?.is_file() {
        return Err("it is not a regular file".into());
    }
    let file = open_regular(AT_FDCWD, path, OFlag::O_RDONLY, 0, ResolveFlag::RESOLVE_NO_SYMLINKS)
        .map_err(describe)?;
    let size = file.metadata().map_err(describe)?.len();
    if size > room {
        return Err(format!("it has {size} bytes, and the result has room for {room}"));
    }
    Ok((name.into(), file, size))
}
