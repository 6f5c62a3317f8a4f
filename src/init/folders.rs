//! Looking into a session's folders, and changing what they hold. Nothing of `/proc` is reached.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2, renameat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{fchdir, symlinkat};

use super::metadata::Reader;
use super::users::Names;
use super::workspace::{Workspace, absolute, make_folders, without_alias};
use crate::ipc::operation::{MAX_LISTED, MAX_LISTED_BYTES};
use crate::protocol::metadata::size;
use crate::protocol::{FileEntry, FileKind};

fn open_folder(base: BorrowedFd, path: &Path) -> io::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let folder = openat2(base, &Path::new(".").join(path), how)?;
    if fstatfs(&folder)?.filesystem_type() == PROC_SUPER_MAGIC {
        return Err(Errno::EACCES.into());
    }
    Ok(folder)
}

/// `name` is in the working directory.
fn describe(name: &OsStr, found: &Metadata, reader: &mut Reader, names: &Names) -> FileEntry {
    let [owner, group] = names.of(found.uid(), found.gid());
    let kinds = [
        (found.is_file(), FileKind::File),
        (found.is_dir(), FileKind::Folder),
        (found.is_symlink(), FileKind::Link),
    ];
    FileEntry {
        name: name.to_string_lossy().into(),
        kind: kinds.into_iter().find_map(|(is, kind)| is.then_some(kind)).unwrap_or(FileKind::Other),
        size: found.size(),
        mode: found.mode() & 0o7777,
        owner,
        group,
        modified_ms: found.mtime().saturating_mul(1000).saturating_add(found.mtime_nsec() / 1_000_000),
        target: found
            .is_symlink()
            .then(|| fs::read_link(name).ok())
            .flatten()
            .map(|to| to.to_string_lossy().into()),
        metadata: reader.read(name, found),
    }
}

pub fn stat(path: &str) -> io::Result<FileEntry> {
    let path = without_alias(&absolute(path));
    let (folder, name) = path.parent().zip(path.file_name()).unwrap_or((&path, ".".as_ref()));
    fchdir(open_folder(AT_FDCWD, folder)?)?;
    Ok(describe(name, &fs::symlink_metadata(name)?, &mut Reader::default(), &Names::read()))
}

pub fn list(path: &str) -> io::Result<Vec<FileEntry>> {
    fchdir(open_folder(AT_FDCWD, &absolute(path))?)?;
    let mut entries = Vec::new();
    let mut text_bytes = 0;
    let mut reader = Reader::default();
    let names = Names::read();
    for entry in fs::read_dir(".")? {
        let entry = entry?;
        let entry = match entry.metadata() {
            Ok(found) => describe(&entry.file_name(), &found, &mut reader, &names),
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        text_bytes += entry.name.len()
            + entry.owner.len()
            + entry.group.len()
            + entry.target.as_ref().map_or(0, String::len);
        text_bytes += entry.metadata.iter().map(size).sum::<usize>();
        if entries.len() == MAX_LISTED || text_bytes > MAX_LISTED_BYTES {
            return Err(Errno::E2BIG.into());
        }
        entries.push(entry);
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

/// The folder that holds `path`, open for changes, and the name in it. With `make`, missing folders are made.
fn locate(workspace: &Workspace, path: &str, make: bool) -> io::Result<(OwnedFd, PathBuf)> {
    let (base, path) = workspace.writable(path);
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EBUSY)?;
    if make {
        make_folders(base, parent)?;
    }
    let folder = open_folder(base, parent)?;
    // Its entries are the workspace itself and the like.
    if workspace.is_top(&folder)? {
        return Err(Errno::EBUSY.into());
    }
    Ok((folder, name.into()))
}

pub fn make(workspace: &Workspace, path: &str) -> io::Result<()> {
    let (base, path) = workspace.writable(path);
    make_folders(base, &path)?;
    match open_folder(base, &path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Err(Errno::EEXIST.into()),
        opened => opened.map(drop),
    }
}

pub fn rename(workspace: &Workspace, from: &str, to: &str) -> io::Result<()> {
    // A move that cannot happen makes no folders.
    stat(from)?;
    let ((old_folder, old), (new_folder, new)) =
        (locate(workspace, from, false)?, locate(workspace, to, true)?);
    Ok(renameat(old_folder, &old, new_folder, &new)?)
}

pub fn link(workspace: &Workspace, path: &str, to: &str) -> io::Result<()> {
    let (folder, name) = locate(workspace, path, true)?;
    Ok(symlinkat(to, folder, &name)?)
}

pub fn remove(workspace: &Workspace, path: &str, recursive: bool) -> io::Result<()> {
    let (folder, name) = locate(workspace, path, false)?;
    fchdir(folder)?;
    match (fs::symlink_metadata(&name)?.is_dir(), recursive) {
        (false, _) => fs::remove_file(name),
        (true, false) => fs::remove_dir(name),
        (true, true) => fs::remove_dir_all(name),
    }
}
