//! Init's access to the jail's files.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::sendfile::sendfile64;
use nix::sys::stat::{Mode, fchmod, fstat, mkdirat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::ipc::failure::errno_of;
use crate::ipc::init::BundledFile;
use crate::ipc::layout::{ALIASES, PLACES, WORKSPACE};

pub struct Workspace {
    /// The top of scratch space. Writes go through it, since the program's view may be read-only.
    scratch: OwnedFd,
    /// A system session has no scratch space. `scratch` is then its root, which is on its disk.
    pub is_system: bool,
}

/// `path` as the program would name it from the workspace.
pub fn absolute(path: &str) -> PathBuf {
    Path::new(WORKSPACE).join(path)
}

/// `path` without the link of the root, such as `/mnt/data`, that it may start with.
pub fn without_alias(path: &Path) -> PathBuf {
    let follow = |(alias, target): &(&str, &str)| {
        let rest = path.strip_prefix(alias).ok()?;
        (std::fs::read_link(alias).ok()? == Path::new(target)).then(|| Path::new(target).join(rest))
    };
    ALIASES.iter().find_map(follow).unwrap_or_else(|| path.to_owned())
}

/// Opens a regular file, and nothing of `/proc`, where init could read its own memory and the daemon's variables.
pub fn open_regular(
    base: BorrowedFd,
    path: &Path,
    flags: OFlag,
    mode: u32,
    resolve: ResolveFlag,
) -> io::Result<File> {
    let how = OpenHow::new()
        .flags(flags | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
        .mode(Mode::from_bits_truncate(mode))
        .resolve(resolve | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let file = File::from(openat2(base, path, how)?);
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        Err(Errno::EISDIR.into())
    } else if !kind.is_file() || fstatfs(&file)?.filesystem_type() == PROC_SUPER_MAGIC {
        Err(Errno::EINVAL.into())
    } else {
        Ok(file)
    }
}

/// Makes `path` and the folders above it. What is there already is left as it is.
pub fn make_folders(base: BorrowedFd, path: &Path) -> io::Result<()> {
    let mut folder = PathBuf::new();
    for part in path {
        folder.push(part);
        match mkdirat(base, &folder, Mode::from_bits_truncate(0o755)) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

impl Workspace {
    pub fn new(scratch: OwnedFd, is_system: bool) -> Self {
        Self { scratch, is_system }
    }

    /// A base and a path under it that lead to `path` through a writable mount, if there is one.
    pub fn writable(&self, path: &str) -> (BorrowedFd<'_>, PathBuf) {
        let path = without_alias(&absolute(path));
        let in_scratch = PLACES
            .iter()
            .find_map(|(folder, target)| Some(Path::new(folder).join(path.strip_prefix(target).ok()?)));
        match in_scratch {
            Some(inner) if !self.is_system && !inner.iter().any(|part| part == "..") => {
                (self.scratch.as_fd(), inner)
            }
            _ => (AT_FDCWD, path),
        }
    }

    /// Opens a file for writing, making it and its folders if need be.
    fn create(&self, path: &str, flags: OFlag, mode: u32) -> io::Result<File> {
        let (base, path) = self.writable(path);
        let open = || {
            open_regular(base, &path, flags | OFlag::O_WRONLY | OFlag::O_CREAT, mode, ResolveFlag::empty())
        };
        match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                make_folders(base, path.parent().unwrap_or(&path))?;
                open()
            }
            // A process is running the old file, and keeps it.
            Err(error) if errno_of(&error) == Errno::ETXTBSY && flags.contains(OFlag::O_TRUNC) => {
                unlinkat(base, &path, UnlinkatFlags::NoRemoveDir)?;
                open()
            }
            other => other,
        }
    }

    /// Writes out a bundle. An error says what could not be done.
    pub fn unpack(&self, files: &[BundledFile], bundle: &File) -> Result<(), (String, Errno)> {
        // Clocks of files tick coarsely. Dated back, an input shows any change to it however soon that comes.
        let earlier = SystemTime::now() - Duration::from_secs(1);
        let mut offset = 0;
        for entry in files {
            let mut write = || {
                // Every user of a system session can write to the workspace, and may have left a file or a link there.
                let mut flags = OFlag::O_TRUNC;
                if self.is_system {
                    self.remove(&entry.path);
                    flags |= OFlag::O_EXCL;
                }
                let file = self.create(&entry.path, flags, if entry.executable { 0o755 } else { 0o644 })?;
                copy(bundle, &mut offset, entry.size, &file)?;
                file.set_modified(earlier)
            };
            write().map_err(|error| (format!("write {:?}", entry.path), errno_of(&error)))?;
        }
        Ok(())
    }

    pub fn write_chunk(&self, path: &str, offset: u64, mode: Option<u32>, data: &File) -> io::Result<File> {
        let mut file = self.create(path, if offset == 0 { OFlag::O_TRUNC } else { OFlag::empty() }, 0o644)?;
        if let Some(mode) = mode {
            fchmod(&file, Mode::from_bits_truncate(mode & 0o777))?;
        }
        file.seek(SeekFrom::Start(offset))?;
        copy(data, &mut 0, data.metadata()?.len(), &file).map(|()| file)
    }

    pub fn open_for_reading(&self, path: &str) -> io::Result<File> {
        open_regular(AT_FDCWD, &absolute(path), OFlag::O_RDONLY, 0, ResolveFlag::empty())
    }

    pub fn remove(&self, path: &str) {
        let (base, path) = self.writable(path);
        let _ = unlinkat(base, &path, UnlinkatFlags::NoRemoveDir);
    }

    /// Whether `folder` is the top of scratch space.
    pub fn is_top(&self, folder: &OwnedFd) -> io::Result<bool> {
        let top = fstat(&self.scratch)?;
        let other = fstat(folder)?;
        Ok(!self.is_system && (top.st_dev, top.st_ino) == (other.st_dev, other.st_ino))
    }

    pub fn is_full(&self) -> bool {
        // On a disk, a write is refused while a few blocks are left.
        let least = if self.is_system { 256 } else { 1 };
        fstatfs(&self.scratch).is_ok_and(|space| space.blocks_available() < least || space.files_free() == 0)
    }
}

fn copy(source: &File, offset: &mut i64, size: u64, target: &File) -> io::Result<()> {
    let mut left = size as usize;
    while left > 0 {
        match sendfile64(target, source, Some(offset), left)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => left -= count,
        }
    }
    Ok(())
}
