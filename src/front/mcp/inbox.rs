//! `--in-dir`: the folders whose files the model may ask for. Nothing outside them is reached, by any path or link.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::fstatat;

use crate::protocol::ErrorReply;

/// The most files and folders that one call looks at.
pub const MAX_ENTRIES: usize = 10_000;

pub struct Folder {
    /// As it was named, made absolute; and without links.
    names: [PathBuf; 2],
    top: File,
}

/// The files at or under a path.
pub struct Found<'a> {
    pub folder: &'a Folder,
    /// Within the folder, as are those of `files`.
    pub path: PathBuf,
    /// With their sizes.
    pub files: Vec<(PathBuf, u64)>,
    pub is_whole: bool,
}

pub fn is_hidden(path: &Path) -> bool {
    path.components().any(|part| part != Component::CurDir && part.as_os_str().as_encoded_bytes()[0] == b'.')
}

/// `path` is absolute, or relative to any of the folders. Each that has it gives one answer.
pub fn find<'a>(folders: &'a [Folder], path: &str) -> Result<Vec<Found<'a>>, ErrorReply> {
    let found: Vec<_> = folders.iter().filter_map(|folder| folder.find(Path::new(path))).collect();
    if found.is_empty() {
        let message = format!("the shared folders have no {path:?}; list_files shows what they hold");
        return Err(ErrorReply::invalid(message));
    }
    Ok(found)
}

impl Folder {
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        let open = || -> io::Result<_> {
            let names = [std::path::absolute(path)?, path.canonicalize()?];
            Ok(Self { names, top: File::open(path.join("."))? })
        };
        open().with_context(|| format!("cannot open the folder {}", path.display()))
    }

    pub fn name(&self) -> &Path {
        &self.names[0]
    }

    /// A pipe or a device opens at once too, so the caller looks at what it got.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let how = OpenHow::new()
            .flags(OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
            .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
        Ok(openat2(&self.top, &Path::new(".").join(path), how)?.into())
    }

    fn find(&self, path: &Path) -> Option<Found<'_>> {
        let path = self.names.iter().find_map(|name| path.strip_prefix(name).ok()).unwrap_or(path);
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        let file = self.open(&path).ok().filter(|_| !is_hidden(&path))?.metadata().ok()?;
        let mut found = Found { folder: self, path: path.clone(), files: Vec::new(), is_whole: true };
        if file.is_dir() {
            found.is_whole = self.walk(path, &mut found.files).is_ok();
            found.files.sort();
        } else {
            found.files.push(file.is_file().then_some((path, file.len()))?);
        }
        Some(found)
    }

    /// Breadth first, so that a walk which is cut short has the files nearest the top.
    fn walk(&self, top: PathBuf, files: &mut Vec<(PathBuf, u64)>) -> io::Result<()> {
        let mut folders = std::collections::VecDeque::from([top]);
        let mut seen = 0;
        let mut outcome = Ok(());
        while let Some(path) = folders.pop_front() {
            let Ok(folder) = self.open(&path) else {
                outcome = Err(Errno::EACCES.into());
                continue;
            };
            for entry in Dir::from_fd(folder.try_clone()?.into())? {
                let entry = entry?;
                let name = entry.file_name().to_str().ok().filter(|name| !name.starts_with('.'));
                let Some(name) = name else { continue };
                seen += 1;
                if seen > MAX_ENTRIES {
                    return Err(Errno::E2BIG.into());
                }
                let Ok(file) = fstatat(&folder, name, AtFlags::AT_SYMLINK_NOFOLLOW) else { continue };
                match file.st_mode & libc::S_IFMT {
                    libc::S_IFDIR => folders.push_back(path.join(name)),
                    libc::S_IFREG => files.push((path.join(name), file.st_size as u64)),
                    _ => {}
                }
            }
        }
        outcome
    }
}
