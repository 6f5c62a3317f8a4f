//! Unpacks an untrusted tar stream. It runs with the tree that it changes as its root: in a jail, or in a thread that has
//! entered an image. So a path or a link means what it means in a session, and overlayfs records each deletion itself.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::Mode;
use nix::sys::time::TimeSpec;
use tar::{Entry, EntryType};

use super::bounded::TOO_LARGE;
use super::decompress::decompress;
use super::files::{Attributes, fill, is_files_own, remove, set_modified, shown, tidy, walk};
use super::users;
use crate::protocol::Unpack;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Of an entry's name, link and attributes together, which are read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// A system session has 65,536 ids. What belongs to a higher one becomes nobody's.
const NOBODY: u32 = 65_534;
const MAX_ID: u64 = 65_535;
pub const XATTR_KEY: &str = "SCHILY.xattr.";

/// What an image may still take.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub bytes: u64,
    pub entries: u64,
}

impl Allowance {
    /// For a tree that something else bounds, such as a session's disk.
    pub const ANY: Self = Self { bytes: u64::MAX, entries: u64::MAX };

    /// Counts one entry.
    pub fn take(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.checked_sub(bytes).context(TOO_LARGE)?;
        self.entries = self.entries.checked_sub(1).context("it has more files than --max-files allows")?;
        Ok(())
    }
}

/// Where the entries go.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// They are a layer, which may also delete.
    Layer,
    Folder(&'a Path),
    /// There is one, and it takes this name.
    File(&'a Path),
}

pub struct Extraction<'a> {
    pub allowance: &'a mut Allowance,
    /// The id that the tree's root has here. Absent: this process cannot give files away.
    pub root_id: Option<u32>,
    /// In place of the entries' own.
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
}

/// What one stream has made so far.
#[derive(Default)]
struct Made {
    /// With the folders above each. A whiteout removes only what lower layers have.
    paths: HashSet<PathBuf>,
    /// A folder's time is set last, since each new entry changes it.
    times: BTreeMap<PathBuf, TimeSpec>,
}

/// Fails when more is read than the cell allows.
pub struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's header has more than 1 MiB"))?);
        Ok(count)
    }
}

/// Visits the entries of an untrusted stream, each with its size and its header's together.
pub fn each_entry<R: Read>(
    stream: R,
    mut visit: impl FnMut(&mut Entry<Metered<R>>, u64) -> Result<()>,
) -> Result<()> {
    let meter = Cell::new(MAX_HEADER_BYTES);
    for entry in tar::Archive::new(Metered(stream, &meter)).entries()? {
        // `umoci insert` ends its archives with the last file's last byte, without padding, and Docker takes those.
        let lacks_padding = |error: &io::Error| error.to_string() == "unexpected EOF during skip";
        if meter.get() == MAX_HEADER_BYTES && entry.as_ref().is_err_and(lacks_padding) {
            break;
        }
        let mut entry = entry
            .map_err(|error| anyhow::anyhow!("{:.200}", error.to_string().escape_debug().to_string()))
            .context("it is not a sound tar archive")?;
        let bytes = entry.size().saturating_add(MAX_HEADER_BYTES - meter.replace(u64::MAX));
        visit(&mut entry, bytes)?;
        io::copy(&mut entry, &mut io::sink())?;
        meter.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

impl Extraction<'_> {
    /// Puts the entries of `stream`, which may be compressed, where `options` say. An empty stream only makes the folder.
    pub fn copy_in(&mut self, stream: impl Read, options: &Unpack) -> Result<()> {
        let mut stream = BufReader::new(decompress(stream)?);
        let place = Path::new(&options.path);
        if stream.fill_buf()?.is_empty() && place.is_dir() {
            return Ok(());
        }
        self.owner = options.owner.as_deref().map(users::resolve).transpose()?;
        self.mode = options.mode;
        if options.as_file && !place.is_dir() {
            // A file is written through a link, as `cp` does it.
            return self.unpack(stream, Target::File(&place.canonicalize().unwrap_or(place.into())));
        } else if options.make_folders {
            self.make_folders(place)?;
        }
        fs::read_dir(place).with_context(|| format!("cannot enter {}", shown(place)))?;
        self.unpack(stream, Target::Folder(place))
    }

    fn owner_for(&self, own: (u32, u32)) -> Option<(u32, u32)> {
        let (uid, gid) = self.owner.unwrap_or(own);
        self.root_id.map(|root| (root + uid, root + gid))
    }

    pub fn unpack(&mut self, stream: impl Read, target: Target) -> Result<()> {
        let mut made = Made::default();
        each_entry(stream, |entry, bytes| {
            let name = entry.path()?.into_owned();
            self.allowance.take(bytes)?;
            self.add(entry, &name, target, &mut made).with_context(|| format!("at {}", shown(&name)))
        })?;
        // One that a later entry has removed has no time.
        made.times.iter().for_each(|(folder, time)| _ = set_modified(folder, *time));
        Ok(())
    }

    /// Makes the folders that are missing on the way to `folder`, also behind a link.
    fn make_folders(&mut self, folder: &Path) -> Result<()> {
        let mut missing = vec![folder.to_owned()];
        let mut links = 0;
        while let Some(path) = missing.last().cloned() {
            let parent = path.parent().unwrap_or(&path);
            if path.is_dir() {
                missing.pop();
            } else if !parent.is_dir() {
                missing.push(parent.into());
            } else if let Ok(link) = fs::read_link(&path) {
                links += 1;
                ensure!(links < 40, "{} is a loop of links", shown(&path));
                missing.push(parent.join(link));
            } else {
                self.allowance.take(0)?;
                fs::create_dir(&path).with_context(|| format!("cannot make the folder {}", shown(&path)))?;
                if let Some((uid, gid)) = self.owner_for((0, 0)) {
                    lchown(&path, Some(uid), Some(gid))?;
                }
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        entry: &mut Entry<impl Read>,
        name: &Path,
        target: Target,
        made: &mut Made,
    ) -> Result<()> {
        let place = |name: &Path| match target {
            Target::Layer => Path::new("/").join(tidy(name)),
            Target::Folder(folder) => folder.join(tidy(name)),
            Target::File(file) => file.to_owned(),
        };
        let kind = entry.header().entry_type();
        let path = place(name);
        let is_layer = matches!(target, Target::Layer);
        let (Some(parent), Some(last)) = (path.parent(), path.file_name()) else { return Ok(()) };
        if kind.is_pax_global_extensions() || tidy(name).as_os_str().is_empty() {
            return Ok(());
        }
        if is_layer && let Some(hidden) = last.as_bytes().strip_prefix(WHITEOUT) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "it is a whiteout without a name");
            let top = if last.as_bytes() == OPAQUE {
                parent.join(".")
            } else {
                parent.join(OsStr::from_bytes(hidden))
            };
            made.paths.extend(parent.ancestors().map(Into::into));
            return remove_lower(&top, made);
        }
        let is_second = matches!(target, Target::File(_)) && !made.paths.is_empty();
        ensure!(!is_second, "with several sources, the destination must end with a /");
        self.make_folders(parent)?;
        made.paths.extend(path.ancestors().map(Into::into));
        let attributes = self.attributes(entry)?;
        // The oldest format marks a folder only by its slash.
        if kind.is_dir() || kind.is_file() && name.as_os_str().as_bytes().ends_with(b"/") {
            let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
            if !is_folder && !is_layer && path.is_dir() {
                // A copy goes through a link such as /lib, and leaves it a link.
                return Ok(());
            } else if !is_folder {
                remove(&path).and_then(|()| fs::create_dir(&path))?;
            }
            made.times.insert(path.clone(), attributes.modified);
            return Ok(attributes.apply(&path)?);
        }
        let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        ensure!(is_layer || !is_folder, "a file cannot replace the folder {}", shown(&path));
        remove(&path)?;
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = entry.size();
                ensure!(fill(&File::create_new(&path)?, entry)? == size, "the archive ends inside this file");
            }
            EntryType::Symlink => symlink(link, &path)?,
            EntryType::Link => {
                let linked = fs::hard_link(place(&link), &path);
                return linked.with_context(|| format!("cannot link to {}", shown(&link)));
            }
            EntryType::Fifo => nix::unistd::mkfifo(&path, Mode::S_IRWXU)?,
            EntryType::Char | EntryType::Block => return Ok(()),
            other => bail!("entries of the type {:?} are not supported", other.as_byte() as char),
        }
        Ok(attributes.apply(&path)?)
    }

    fn attributes(&self, entry: &mut Entry<impl Read>) -> Result<Attributes> {
        let header = entry.header();
        let uid = header.uid().unwrap_or(0);
        let gid = header.gid().unwrap_or(0);
        let id = |id: u64| if id > MAX_ID { NOBODY } else { id as u32 };
        let mode = (!header.entry_type().is_symlink())
            .then(|| self.mode.or(header.mode().ok()).unwrap_or(0) & 0o7777);
        let mut modified = TimeSpec::new(header.mtime().unwrap_or(0) as i64, 0);
        let mut extended = Vec::new();
        for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let key = extension.key().unwrap_or_default();
            ensure!(!key.starts_with("GNU.sparse."), "sparse files in the PAX format are not supported");
            if let Some(name) = key.strip_prefix(XATTR_KEY).filter(|name| is_files_own(name)) {
                extended.push((name.into(), extension.value_bytes().into()));
            } else if key == "mtime" {
                let text = extension.value().unwrap_or_default();
                let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
                if let (Ok(seconds), Ok(nanos)) =
                    (seconds.parse(), format!("{fraction:0<9.9}").parse::<u32>())
                {
                    modified = TimeSpec::new(seconds, nanos.into());
                }
            }
        }
        let owner = self.owner_for((id(uid), id(gid)));
        Ok(Attributes { owner, mode, modified, extended })
    }
}

/// Removes what the stream has not made itself, from `top` down.
fn remove_lower(top: &Path, made: &Made) -> Result<()> {
    if top.symlink_metadata().is_err() {
        return Ok(());
    }
    walk(top, |path, _| {
        let stays = made.paths.contains(path);
        if !stays {
            remove(path)?;
        }
        Ok(stays)
    })
}
