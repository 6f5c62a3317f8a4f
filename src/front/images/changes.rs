//! From what a session has changed to a layer.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::stat::{Mode, SFlag, mknod};

use super::layers::{
    About, Draft, Layers, MAX_UNSHARED_BYTES, METACOPY, REDIRECT, SNAPSHOT_CONTENTS, content_path, stub_marks,
};
use crate::archive::files::{Attributes, is_files_own, walk};
use crate::hash::random;
use crate::sys::disks::copy_sparse;
use crate::sys::overlay::opaque_mark;

/// Each session has its own, as a container does.
const SESSIONS_OWN: [&str; 3] = ["etc/hosts", "etc/hostname", "etc/resolv.conf"];
const BLOCK_BYTES: u64 = 4096;

/// For each path, the name of the content that it had in an earlier snapshot.
pub type Earlier = HashMap<PathBuf, String>;

pub struct Copier<'a> {
    store: &'a mut Layers,
    draft: Draft,
    /// With this, a large file becomes a stub at once. Its content gets a random name, since hashing takes longer than
    /// copying.
    earlier: Option<Earlier>,
    about: About,
    linked: HashMap<(u64, u64), PathBuf>,
    folders: Vec<(PathBuf, Attributes)>,
}

impl<'a> Copier<'a> {
    pub fn new(store: &'a mut Layers, earlier: Option<Earlier>) -> Result<Self> {
        let (draft, (about, linked, folders)) = (store.draft()?, Default::default());
        Ok(Self { store, draft, earlier, about, linked, folders })
    }

    /// Copies the upper folder of a session whose processes are frozen or gone, but for the paths to `leave_out`.
    pub fn add_changes(&mut self, upper: &Path, leave_out: &[PathBuf]) -> Result<()> {
        // The dot leads through the link in /proc.
        walk(&upper.join("."), |path, found| {
            let name = path.strip_prefix(upper)?;
            let mut left_out = leave_out.iter().map(PathBuf::as_path).chain(SESSIONS_OWN.map(Path::new));
            Ok(!left_out.any(|left| left == name) && self.add(path, name, found, false)?)
        })
    }

    /// Copies one entry to `name`, and says whether it is a folder. An opaque one hides what lower layers have there.
    pub fn add(&mut self, path: &Path, name: &Path, found: &Metadata, is_opaque: bool) -> Result<bool> {
        let copy = self.draft.files().join(name);
        let kind = found.file_type();
        if name.as_os_str().is_empty() {
            std::os::unix::fs::lchown(copy, Some(self.store.root_id()), Some(self.store.root_id()))?;
            return Ok(true);
        } else if let Some(first) = self.linked.get(&(found.dev(), found.ino())) {
            self.store.allowance.take(0)?;
            return Ok(fs::hard_link(first, &copy).map(|()| false)?);
        }
        let is_stub = kind.is_file() && xattr::get(path, METACOPY)?.is_some();
        let bytes =
            if is_stub { 0 } else { (found.blocks() * 512).min(found.len().next_multiple_of(BLOCK_BYTES)) };
        self.store.allowance.take(bytes)?;
        let opaque = opaque_mark();
        let wanted = |name: &str| is_files_own(name) || [METACOPY, REDIRECT, opaque].contains(&name);
        let mut attributes = Attributes::read(path, found, wanted)?;
        self.about.bytes += bytes.clamp(256, BLOCK_BYTES);
        if kind.is_dir() {
            fs::create_dir(&copy)?;
            attributes.extended.extend(is_opaque.then(|| (opaque.into(), b"y".into())));
            // Last, so that its entries neither change its time nor inherit its ACL.
            self.folders.push((copy, attributes));
            return Ok(true);
        } else if kind.is_char_device() && found.rdev() == 0 {
            return self.delete(name).map(|()| false);
        } else if is_stub {
            File::create_new(&copy)?.set_len(found.len())?;
        } else if kind.is_file() && self.earlier.is_some() && found.len() > MAX_UNSHARED_BYTES {
            let content = self.store_content(&File::open(path)?, name)?;
            File::create_new(&copy)?.set_len(found.len())?;
            attributes.extended.extend(stub_marks(&content));
            self.about.contents.insert(content, bytes);
        } else if kind.is_file() {
            copy_sparse(&File::open(path)?, &File::create_new(&copy)?)?;
            self.about.bytes += bytes.saturating_sub(BLOCK_BYTES);
        } else if kind.is_symlink() {
            symlink(fs::read_link(path)?, &copy)?;
        } else if kind.is_fifo() {
            nix::unistd::mkfifo(&copy, Mode::S_IRWXU)?;
        } else if kind.is_socket() {
            // Nothing listens on it any more, but it may hide a file of a lower layer.
            mknod(&copy, SFlag::S_IFSOCK, Mode::S_IRWXU, 0)?;
        } else {
            return Ok(false);
        }
        attributes.apply(&copy)?;
        self.linked.extend((found.nlink() > 1).then(|| ((found.dev(), found.ino()), copy)));
        Ok(false)
    }

    /// Hides what lower layers have at `name`.
    pub fn delete(&mut self, name: &Path) -> Result<()> {
        Ok(mknod(&self.draft.files().join(name), SFlag::S_IFCHR, Mode::empty(), 0)?)
    }

    /// The times of a file that is mapped into memory miss some writes, so only its bytes tell whether it has changed.
    fn store_content(&self, file: &File, name: &Path) -> Result<String> {
        if let Some(known) = self.earlier.iter().find_map(|earlier| earlier.get(name))
            && let Ok(stored) = File::open(self.store.storage.files().join(content_path(known)))
            && is_same(file, &stored)?
        {
            return Ok(known.clone());
        }
        let content = format!("{SNAPSHOT_CONTENTS}{}", random()?);
        copy_sparse(file, &File::create_new(self.draft.contents().join(&content))?)?;
        Ok(content)
    }

    pub fn finish(self) -> Result<(Draft, About)> {
        self.folders.iter().try_for_each(|(folder, attributes)| attributes.apply(folder))?;
        Ok((self.draft, self.about))
    }
}

/// A file that is mostly holes counts as changed, since copying it is quicker than reading it.
fn is_same(one: &File, other: &File) -> Result<bool> {
    let found = one.metadata()?;
    if found.len() != other.metadata()?.len() || found.len() / 2 > found.blocks() * 512 {
        return Ok(false);
    }
    let [mut one, mut other] = [one, other].map(|file| BufReader::with_capacity(1 << 17, file));
    loop {
        let ours = one.fill_buf()?;
        let theirs = other.fill_buf()?;
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}
