//! Walking a tree, and copying a file's content and attributes. No link is followed.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

/// Visits `top` and all beneath it, in order of their names and each folder first. `visit` says whether to go into one.
pub fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> Result<bool>) -> Result<()> {
    let mut left = vec![top.to_owned()];
    while let Some(path) = left.pop() {
        let mut step = || -> Result<()> {
            let found = path.symlink_metadata()?;
            if visit(&path, &found)? && found.is_dir() {
                let mut entries: Vec<_> =
                    fs::read_dir(&path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
                entries.sort_by(|a, b| b.as_os_str().cmp(a.as_os_str()));
                left.extend(entries);
            }
            Ok(())
        };
        step().with_context(|| format!("at {}", shown(&path)))?;
    }
    Ok(())
}

/// `path` without its dots, and relative.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => tidy.push(name),
            Component::ParentDir => _ = tidy.pop(),
            _ => {}
        }
    }
    tidy
}

/// An image's path, fit for a terminal.
pub fn shown(path: &Path) -> String {
    format!("{:.200}", path.to_string_lossy().escape_debug().to_string())
}

/// Removes whatever is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Fills an empty file. Long runs of zeros become holes. Returns the size.
pub fn fill(file: &File, mut content: impl Read) -> io::Result<u64> {
    const CHUNK: usize = 1 << 16;
    static ZEROS: [u8; CHUNK] = [0; CHUNK];
    let mut size = 0;
    let mut buffer = Vec::with_capacity(CHUNK);
    while content.by_ref().take(CHUNK as u64).read_to_end(&mut buffer)? > 0 {
        match buffer[..] == ZEROS {
            true => file.set_len(size + CHUNK as u64)?,
            false => file.write_all_at(&buffer, size)?,
        }
        size += buffer.len() as u64;
        buffer.clear();
    }
    Ok(size)
}

pub struct Attributes {
    /// Absent: it stays ours.
    pub owner: Option<(u32, u32)>,
    /// Absent for a link.
    pub mode: Option<u32>,
    pub modified: TimeSpec,
    pub extended: Vec<(OsString, Vec<u8>)>,
}

/// Whether an extended attribute belongs to the file, and is no order to overlayfs or to the host's security module.
pub fn is_files_own(name: &str) -> bool {
    name == "security.capability"
        || name.starts_with("system.posix_acl_")
        || name.starts_with("user.") && !name.starts_with("user.overlay.")
}

impl Attributes {
    /// With the extended attributes that are `wanted`.
    pub fn read(path: &Path, found: &Metadata, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
        let mut extended = Vec::new();
        for name in xattr::list(path).into_iter().flatten().filter(|name| name.to_str().is_some_and(&wanted))
        {
            extended.extend(xattr::get(path, &name)?.map(|value| (name, value)));
        }
        Ok(Self {
            owner: Some((found.uid(), found.gid())),
            mode: (!found.is_symlink()).then_some(found.mode() & 0o7777),
            modified: TimeSpec::new(found.mtime(), found.mtime_nsec()),
            extended,
        })
    }

    /// A change of owner clears set-id bits and capabilities, so it comes first.
    pub fn apply(&self, path: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))?;
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        for (name, value) in &self.extended {
            match xattr::set(path, name, value) {
                // Some file systems have no ACLs, links have no attributes, and a user cannot name another's ids.
                Err(error)
                    if name.to_str().is_some_and(is_files_own)
                        && matches!(
                            error.raw_os_error(),
                            Some(libc::ENOTSUP | libc::EPERM | libc::EINVAL)
                        ) => {}
                other => other?,
            }
        }
        set_modified(path, self.modified)
    }
}

pub fn set_modified(path: &Path, time: TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}
