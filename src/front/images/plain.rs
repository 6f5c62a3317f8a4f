//! Makes an image fit for plain runs, whose user owns nothing in it and cannot write to it. One more layer opens its
//! files to everybody and holds Python's bytecode. System sessions go without that layer.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::isolation::inside;
use super::layers::{About, Draft, Layers, id_after};
use crate::archive::files::walk;
use crate::config::environment::{Origin, RECORD_VERSION, Record};
use crate::config::storage::Image;
use crate::front::environments::{Workshop, survey};
use crate::languages::command::PATH;

/// A jail has its own.
const NOT_FROM_IMAGE: [&str; 4] = ["HOME", "HOSTNAME", "PATH", "USER"];
/// Files of `/etc` that a jail replaces.
const REPLACED: [&str; 6] = ["passwd", "group", "hosts", "hostname", "nsswitch.conf", "resolv.conf"];

pub fn prepare(store: &Layers, image: &mut Image) -> Result<()> {
    let id = id_after(&image.layers, &format!("plain {} {:?}", env!("CARGO_PKG_VERSION"), image.env));
    if !store.has(&id) {
        let draft = store.draft()?;
        let record = fill(store, image, &draft)?;
        store.keep(draft, &id, Some(record))?;
    }
    let surveyed = About::read(&store.storage, &id)?.survey.unwrap_or_default();
    image.plain = Record { digest: image.plain.digest.take(), ..surveyed };
    image.plain_layer = Some(id);
    Ok(())
}

fn fill(store: &Layers, image: &Image, draft: &Draft) -> Result<Record> {
    let path = image.env.get("PATH").map_or(PATH, String::as_str);
    let is_plain = |folder: &PathBuf| folder.is_absolute() && folder.iter().all(|part| part != "..");
    let mut record = Record {
        version: RECORD_VERSION,
        kind: Origin::Image,
        path: std::env::split_paths(path).filter(is_plain).collect(),
        env: image.env.clone(),
        ..Record::default()
    };
    record.env.retain(|name, _| !NOT_FROM_IMAGE.contains(&name.as_str()));
    let root = store.storage.mount_point();
    let mut opened = HashSet::new();
    let mounted = store.mount(&image.layers, draft)?;
    let mut candidates =
        record.path.iter().flat_map(|folder| ["python3", "python"].map(|name| folder.join(name)));
    if let Some(python) = inside(&root, || Ok(candidates.find(|path| path.is_file())))? {
        let workshop = Workshop::new(&tempfile::tempdir_in(&store.work)?.keep())?;
        let installer = workshop.files.metadata()?.uid();
        inside(&root, || open_up(Some(installer), &mut opened))?;
        wait_for_threads();
        let mut python = workshop.command(python);
        python.env_clear().envs(&record.env).env("PATH", path).current_dir("/");
        if let Err(error) = survey(&workshop, &mut python, Some(&root), &mut record) {
            eprintln!("nscell: warning: {error:#}");
        }
    }
    inside(&root, || {
        let is_folder = |path: PathBuf| path.symlink_metadata().map(|found| found.is_dir());
        let is_usual = is_folder("/etc".into()).unwrap_or(true)
            && !REPLACED.iter().any(|name| is_folder(Path::new("/etc").join(name)).unwrap_or(false));
        ensure!(is_usual, "the image's /etc is not a folder of the usual kind");
        open_up(None, &mut opened)
    })?;
    drop(mounted);
    tidy_up(&draft.files(), &opened)?;
    Ok(record)
}

/// Makes everything readable, and gives the folders to `writer`. Notes each folder whose mode it changes.
fn open_up(writer: Option<u32>, opened: &mut HashSet<PathBuf>) -> Result<()> {
    walk("/".as_ref(), |path, found| {
        let mode = found.mode() & 0o7777;
        let needed = if found.is_dir() {
            0o705
        } else if mode & 0o111 != 0 {
            0o505
        } else {
            0o404
        };
        if found.is_symlink() {
            return Ok(false);
        } else if !found.is_dir() && !found.is_file() {
            // Jails could talk to each other through a pipe or a socket, even on a read-only mount.
            fs::remove_file(path)?;
        } else if mode & needed != needed {
            fs::set_permissions(path, Permissions::from_mode(mode | needed))?;
            opened.extend(found.is_dir().then(|| path.to_owned()));
        }
        if found.is_dir() && writer.is_some_and(|uid| uid != found.uid()) {
            lchown(path, writer, None)?;
        }
        Ok(true)
    })
}

/// Takes the layer's folders back from the installer, and drops those that have nothing new.
fn tidy_up(top: &Path, opened: &HashSet<PathBuf>) -> Result<()> {
    let mut folders = Vec::new();
    walk(top, |path, found| {
        folders.extend(found.is_dir().then(|| path.to_owned()));
        Ok(true)
    })?;
    for folder in folders.iter().rev() {
        let is_needed = folder == top || opened.contains(&Path::new("/").join(folder.strip_prefix(top)?));
        // Such a folder hides or moves one of the image's.
        let is_marked = |name: std::ffi::OsString| {
            ["overlay.opaque", "overlay.redirect"].iter().any(|end| name.to_string_lossy().ends_with(end))
        };
        if is_needed || xattr::list(folder)?.any(is_marked) || fs::remove_dir(folder).is_err() {
            lchown(folder, Some(nix::unistd::geteuid().as_raw()), None)?;
        }
    }
    Ok(())
}

/// A thread that has been joined stays for a moment, and a process with threads may not fork.
fn wait_for_threads() {
    let has_threads = || fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() > 1);
    (0..10_000).take_while(|_| has_threads()).for_each(|_| std::thread::sleep(Duration::from_millis(1)));
}
