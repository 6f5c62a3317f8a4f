//! A session's changes as one more layer on what it started from.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::changes::{Copier, Earlier};
use super::layers::{About, Draft, Layers, REDIRECT, SNAPSHOT_CONTENTS, SNAPSHOT_LAYERS, id_after};
use crate::archive::files::walk;
use crate::config::storage::{LayerId, MAX_LAYERS};
use crate::hash::random;
use crate::host::system::HOST_FOLDERS;
use crate::ipc::store::{Added, Save};
use crate::sys::overlay::opaque_mark;

/// More layers of snapshots than these are merged into one. Each makes a look-up that finds nothing a little slower.
const MAX_UNMERGED: usize = 64;

/// The changes on `disk`, each with the number of its stack.
pub fn copy(store: &mut Layers, disk: &Path, save: &Save) -> Result<Vec<(usize, Draft, About)>> {
    let mut copies = Vec::new();
    for number in 0..=HOST_FOLDERS.len() {
        let upper = disk.join(format!("{number}/upper"));
        if fs::read_dir(&upper).map_or(number == 0, |mut entries| entries.next().is_some()) {
            let earlier = (save.is_image && !save.options.is_compact && store.storage.files().exists())
                .then(|| contents_in(store, save.last.as_slice()));
            let mut copier = Copier::new(store, earlier)?;
            copier.add_changes(&upper, if number == 0 { &save.options.leave_out } else { &[] })?;
            copies.push(copier.finish().map(|(draft, about)| (number, draft, about))?);
        }
    }
    Ok(copies)
}

pub fn keep(store: &mut Layers, copies: Vec<(usize, Draft, About)>, save: Save) -> Result<Added> {
    let mut stacks = save.stacks;
    let mut sizes = BTreeMap::new();
    for (number, draft, about) in copies {
        stacks.resize(stacks.len().max(number + 1), Vec::new());
        let stack = &mut stacks[number];
        let mut bytes = about.all_bytes();
        stack.push(if save.options.is_compact && save.is_image {
            let id = id_after(stack, &random()?);
            store.keep(draft, &id, None).map(|()| id)?
        } else {
            store.keep_at_once(draft, &about)?
        });
        let images = stack.iter().take_while(|id| !id.as_str().starts_with(SNAPSHOT_LAYERS)).count();
        if save.is_image && (stack.len() - images > MAX_UNMERGED || stack.len() > MAX_LAYERS) {
            let (draft, about) =
                merge(store, stack, images).context("cannot merge it with the snapshots before it")?;
            stack.truncate(images);
            stack.push(store.keep_at_once(draft, &about)?);
            bytes = about.all_bytes();
        }
        ensure!(
            stack.len() <= MAX_LAYERS,
            "a line of snapshots can be longer than {MAX_LAYERS} only if it starts from an image"
        );
        sizes.extend(stack.last().map(|id| (id.clone(), bytes)));
    }
    Ok(Added { stacks, sizes })
}

/// Those of the highest layer that has each path. A layer may have been deleted.
fn contents_in(store: &Layers, layers: &[LayerId]) -> Earlier {
    let mut earlier = Earlier::new();
    for top in
        layers.iter().filter(|id| store.storage.hold_layer(id).is_ok()).map(|id| store.storage.layer(id))
    {
        let _ = walk(&top, |path, _| {
            let target = xattr::get(path, REDIRECT)?
                .and_then(|target| String::from_utf8(target).ok())
                .unwrap_or_default();
            let content = target.strip_prefix(&format!("/{SNAPSHOT_CONTENTS}/"));
            if let Some(content) =
                content.filter(|name| name.starts_with(SNAPSHOT_CONTENTS) && !name.contains('/'))
            {
                earlier.insert(path.strip_prefix(&top)?.into(), content.into());
            }
            Ok(true)
        });
    }
    earlier
}

/// One layer in place of all but the first `kept`. The kernel says what each path that they touch has become.
fn merge(store: &mut Layers, layers: &[LayerId], kept: usize) -> Result<(Draft, About)> {
    let mut touched = HashSet::<PathBuf>::new();
    let mut replaced = HashSet::<PathBuf>::new();
    for top in layers[kept..].iter().map(|id| store.storage.layer(id)) {
        walk(&top, |path, found| {
            let is_marked =
                [REDIRECT, opaque_mark()].iter().any(|mark| matches!(xattr::get(path, mark), Ok(Some(_))));
            let name = path.strip_prefix(&top)?;
            replaced.extend((is_marked || !found.is_dir()).then(|| name.into()));
            touched.insert(name.into());
            Ok(true)
        })?;
    }
    let ((before, _first), (after, _second)) = (store.view(&layers[..kept])?, store.view(layers)?);
    let earlier = store.storage.files().exists().then(|| contents_in(store, &layers[kept..]));
    let mut copier = Copier::new(store, earlier)?;
    // These folders still show what the image has in them. All others are copied whole.
    let mut shared = HashSet::<PathBuf>::new();
    let is_in =
        |shared: &HashSet<PathBuf>, name: &Path| name.parent().is_none_or(|folder| shared.contains(folder));
    walk(&after, |path, found| {
        let name = path.strip_prefix(&after)?;
        if !is_in(&shared, name) {
            return copier.add(path, name, found, false);
        } else if !touched.contains(name) {
            return Ok(false);
        }
        let was_folder = before.join(name).symlink_metadata().is_ok_and(|found| found.is_dir());
        let is_shared = found.is_dir() && was_folder && !replaced.contains(name);
        shared.extend(is_shared.then(|| name.into()));
        copier.add(path, name, found, !is_shared)
    })?;
    let has = |view: &Path, name| view.join(name).symlink_metadata().is_ok();
    for name in
        touched.iter().filter(|name| is_in(&shared, name) && has(&before, *name) && !has(&after, *name))
    {
        copier.delete(name)?;
    }
    copier.finish()
}
