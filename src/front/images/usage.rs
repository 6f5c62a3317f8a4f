//! Which layers and contents are in use, the disk that they take, and deleting the others.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::layers::{ABOUT, About, CACHE, SNAPSHOT_CONTENTS, SNAPSHOT_LAYERS, WORK};
use crate::archive::files::{remove, walk};
use crate::config::storage::{Image, LayerId, Storage};
use crate::sys::locked_folder::LockedFolder;

/// In bytes of disk.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// What no other image has.
    pub own: u64,
    pub shared: u64,
}

fn entries(folder: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn disk_usage(top: &Path) -> u64 {
    let mut bytes = 0;
    let _ = walk(top, |_, found| {
        bytes += found.blocks() * 512 / if found.is_dir() { 1 } else { found.nlink().max(1) };
        Ok(true)
    });
    bytes
}

/// One for each image. Absent if this user may not look into the store.
pub fn sizes(storage: &Storage, images: &[&Image]) -> Option<Vec<Size>> {
    // Images of the same layers are counted together.
    let mut stacks = BTreeMap::<Vec<&LayerId>, usize>::new();
    images.iter().for_each(|image| *stacks.entry(image.all_layers().collect()).or_default() += 1);
    let ids: HashSet<&LayerId> = stacks.keys().flatten().copied().collect();
    let abouts: HashMap<&str, About> = ids
        .into_iter()
        .map(|id| Some((id.as_str(), About::read(storage, id).ok()?)))
        .collect::<Option<_>>()?;
    let parts = |stack: &[&LayerId]| {
        let mut parts = HashMap::<&str, u64>::new();
        for (id, about) in stack.iter().filter_map(|id| abouts.get_key_value(id.as_str())) {
            parts.insert(id, about.bytes);
            parts.extend(about.contents.iter().map(|(name, bytes)| (name.as_str(), *bytes)));
        }
        parts
    };
    let mut users = HashMap::<&str, usize>::new();
    for (stack, count) in &stacks {
        parts(stack).into_keys().for_each(|part| *users.entry(part).or_default() += count);
    }
    let size = |stack: &[&LayerId]| {
        let mut size = Size::default();
        for (part, bytes) in parts(stack) {
            *if users[part] == 1 { &mut size.own } else { &mut size.shared } += bytes;
        }
        size
    };
    let sizes: HashMap<_, _> = stacks.keys().map(|stack| (stack, size(stack))).collect();
    Some(images.iter().map(|image| sizes[&image.all_layers().collect::<Vec<_>>()]).collect())
}

/// The name of the record through which a command's build steps open their sessions.
pub fn step_record(work: &Path) -> String {
    format!(".build-{}", name_of(work))
}

/// Deletes the folders of commands and of sessions that have ended.
pub fn sweep(storage: &Storage) {
    for work in LockedFolder::abandoned(&storage.top().join(WORK)) {
        let _ = fs::remove_file(storage.image_file(&step_record(&work.path)));
        let _ = remove(&work.path);
    }
    LockedFolder::sweep(&storage.disks());
}

#[derive(Clone, Copy, PartialEq)]
pub enum Prune {
    /// Keeps the build cache, and does nothing while another command adds to the store.
    Lightly,
    /// As `Lightly`, but it waits for those commands.
    Patiently,
    /// Waits for them, and keeps only the build steps that an image has.
    Thoroughly,
}

#[derive(Default)]
pub struct Pruned {
    pub bytes: u64,
    /// Something was left because a session, a run or another command may need it.
    pub is_held_up: bool,
}

pub fn prune(storage: &Storage, how: Prune) -> Result<Pruned> {
    let work = storage.top().join(WORK);
    let mut pruned = Pruned::default();
    if !work.exists() {
        return Ok(pruned);
    }
    sweep(storage);
    let store = File::open(&work).with_context(|| format!("cannot open {}", work.display()))?;
    if store.try_lock().is_err() {
        if how == Prune::Lightly {
            return Ok(Pruned { bytes: 0, is_held_up: true });
        }
        eprintln!("nscell: waiting for another `nscell env` command");
        store.lock()?;
    }
    let mut used = BTreeSet::new();
    for name in storage.image_names() {
        let image = storage
            .find_image(&name)
            .context("nothing is deleted until that image is repaired or removed")?;
        used.extend(image.unwrap_or_default().all_layers().cloned());
    }
    for entry in entries(storage.top().join(CACHE)) {
        let step = fs::read(&entry).ok().and_then(|text| serde_json::from_slice::<Image>(&text).ok());
        match step.filter(|step| how != Prune::Thoroughly || step.layers.iter().all(|id| used.contains(id))) {
            Some(step) => used.extend(step.layers),
            None => fs::remove_file(entry)?,
        }
    }
    let mut kept = Vec::new();
    let pinned = pinned(storage)?;
    for folder in entries(storage.layers()) {
        let Ok(id) = LayerId::try_from(name_of(&folder)) else { continue };
        if pinned.contains(&id) {
            pruned.is_held_up |= !used.contains(&id) && !id.as_str().starts_with(SNAPSHOT_LAYERS);
            kept.push(id);
            continue;
        }
        let lock = File::open(&folder)?;
        if used.contains(&id) || lock.try_lock().is_err() {
            pruned.is_held_up |= !used.contains(&id);
            kept.push(id);
            continue;
        }
        // Half a layer must never have a layer's name.
        let aside = work.join(id.as_str());
        fs::rename(&folder, &aside)?;
        let _ = fs::remove_file(storage.unsynced().join(id.as_str()));
        pruned.bytes += About::read(storage, &id).unwrap_or_default().bytes;
        remove(&aside).with_context(|| format!("cannot delete {}", aside.display()))?;
    }
    let described: HashSet<_> = kept.iter().map(|id| About::file(storage, id.as_str())).collect();
    let mut stale = entries(storage.top().join(ABOUT));
    stale.retain(|file| !described.contains(file));
    if how == Prune::Thoroughly || !stale.is_empty() {
        let is_snapshots = |file: &PathBuf| name_of(file).starts_with(SNAPSHOT_LAYERS);
        pruned.bytes +=
            delete_contents(storage, &kept, how != Prune::Thoroughly && stale.iter().all(is_snapshots))?;
    }
    stale.iter().try_for_each(fs::remove_file)?;
    Ok(pruned)
}

/// The layers that snapshots and sessions need.
fn pinned(storage: &Storage) -> Result<HashSet<LayerId>> {
    let mut pinned = HashSet::new();
    for pin in entries(storage.pins()) {
        match fs::read(&pin) {
            // A power cut leaves one empty only if nothing of its holder's was synced either.
            Ok(text) if !text.is_empty() => {
                pinned.extend(serde_json::from_slice::<Vec<LayerId>>(&text).with_context(|| {
                    format!("nothing is deleted until {} is repaired or removed", pin.display())
                })?)
            }
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
    }
    Ok(pinned)
}

/// The disk that these layers take together.
pub fn measure(storage: &Storage, layers: &[LayerId]) -> u64 {
    let mut bytes = 0;
    let mut contents = HashMap::new();
    for about in layers.iter().filter_map(|id| About::read(storage, id).ok()) {
        bytes += about.bytes;
        contents.extend(about.contents);
    }
    bytes + contents.values().sum::<u64>()
}

/// Deletes those that none of the `kept` layers names.
fn delete_contents(storage: &Storage, kept: &[LayerId], only_snapshots: bool) -> Result<u64> {
    let (layers, contents) = if only_snapshots { (SNAPSHOT_LAYERS, SNAPSHOT_CONTENTS) } else { ("", "") };
    let mut used = HashSet::new();
    let is_damaged =
        |id| storage.hold_layer(id).is_err_and(|error| error.raw_os_error() == Some(libc::EUCLEAN));
    for id in kept
        .iter()
        .filter(|id| id.as_str().starts_with(layers) && storage.files().exists() && !is_damaged(id))
    {
        used.extend(About::read(storage, id)?.contents.into_keys());
    }
    let mut bytes = 0;
    for folder in entries(storage.files()).into_iter().filter(|folder| name_of(folder).starts_with(contents))
    {
        for file in entries(folder.clone()).into_iter().filter(|file| !used.contains(&name_of(file))) {
            bytes += file.metadata()?.blocks() * 512;
            fs::remove_file(file)?;
        }
        let _ = fs::remove_dir(folder);
    }
    Ok(bytes)
}
