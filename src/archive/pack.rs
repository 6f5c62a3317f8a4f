//! Packs a tree as a tar stream, with owners, modes, links and extended attributes. Programs may change the tree meanwhile.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tar::{Builder, EntryType, Header};

use super::extract::XATTR_KEY;
use super::files::{Attributes, is_files_own, walk};

const BUFFER_BYTES: usize = 256 << 10;
pub const BLOCK_BYTES: u64 = 512;

pub fn header(kind: EntryType, mode: u32, (uid, gid): (u32, u32), modified: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode & 0o7777);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(modified.try_into().unwrap_or_default());
    header.set_size(0);
    header
}

/// `top` gets the name `top_name`, or with an empty one no entry. `root_id` is the id that the tree's root has here.
/// `is_wanted` is asked about each entry, by its name.
pub fn pack(
    (top, top_name): (&Path, &Path),
    root_id: u32,
    out: &File,
    mut is_wanted: impl FnMut(&Path, &Metadata) -> Result<bool>,
) -> Result<()> {
    let mut archive = Builder::new(BufWriter::with_capacity(BUFFER_BYTES, out));
    let mut linked = HashMap::<_, PathBuf>::new();
    walk(top, |path, found| {
        let name: PathBuf = top_name.iter().chain(path.strip_prefix(top)?).collect();
        let kind = found.file_type();
        if !(kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_fifo())
            || !is_wanted(&name, found)?
        {
            return Ok(false);
        } else if name.as_os_str().is_empty() {
            return Ok(true);
        }
        let owner = (found.uid().saturating_sub(root_id), found.gid().saturating_sub(root_id));
        let header = |kind| header(kind, found.mode(), owner, found.mtime());
        let extended = Attributes::read(path, found, is_files_own)?.extended;
        let keys: Vec<_> =
            extended.iter().map(|(name, _)| format!("{XATTR_KEY}{}", name.display())).collect();
        ensure!(
            !keys.iter().any(|key| key.contains('=')),
            "a tar archive cannot hold = in an attribute's name"
        );
        // The `tar` crate drops a dot at the start, and `docker cp` counts on that.
        let whole_name = name.starts_with(".").then(|| ("path", name.as_os_str().as_encoded_bytes()));
        let attributes = keys.iter().zip(&extended).map(|(key, (_, value))| (key.as_str(), &value[..]));
        archive.append_pax_extensions(attributes.chain(whole_name))?;
        if let Some(first) = linked.get(&(found.dev(), found.ino())) {
            archive.append_link(&mut header(EntryType::Link), name, first)?;
        } else if kind.is_symlink() {
            archive.append_link(&mut header(EntryType::Symlink), name, fs::read_link(path)?)?;
        } else if kind.is_file() {
            let mut header = header(EntryType::Regular);
            header.set_size(found.len());
            let file = open(path, found)?;
            archive.append_data(&mut header, &name, io::empty())?;
            append_content(archive.get_mut(), file, found.len())?;
            linked.extend((found.nlink() > 1).then(|| ((found.dev(), found.ino()), name)));
        } else {
            let kind = if kind.is_dir() { EntryType::Directory } else { EntryType::Fifo };
            archive.append_data(&mut header(kind), name, io::empty())?;
        }
        Ok(true)
    })?;
    Ok(archive.into_inner()?.flush()?)
}

/// Only the very file that was looked at is read.
fn open(path: &Path, found: &Metadata) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    let opened = file.metadata()?;
    ensure!((opened.dev(), opened.ino()) == (found.dev(), found.ino()), "it was replaced while it was read");
    Ok(file)
}

/// The `tar` crate would copy in small pieces, and would damage the stream if the file's size changed.
fn append_content(out: &mut BufWriter<&File>, file: File, size: u64) -> Result<()> {
    ensure!(io::copy(&mut file.take(size), out)? == size, "it shrank while it was read");
    Ok(out.write_all(&[0; BLOCK_BYTES as usize][..(size.next_multiple_of(BLOCK_BYTES) - size) as usize])?)
}
