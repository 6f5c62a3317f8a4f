//! Packs what `COPY` and `ADD` take. No path or link leads out of the context or the stage.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use tar::{Builder, EntryType, Header};

use super::ignore::Ignore;
use super::pattern;
use crate::archive::decompress::{decompress, is_tar};
use crate::archive::extract::{Allowance, XATTR_KEY};
use crate::archive::files::{Attributes, is_files_own, tidy, walk};
use crate::archive::pack::{BLOCK_BYTES, header};
use crate::hash::{Hashing, hash};

/// A tar stream whose paths begin at the destination.
pub struct Parcel {
    builder: Builder<BufWriter<File>>,
    /// Names all that is in it, but for the times.
    fingerprint: String,
    /// For each source, whether it is a single file.
    sources: Vec<bool>,
    /// Files of the context become root's. Those of a stage keep their owners and attributes.
    keeps_owners: bool,
    allowance: Allowance,
}

pub struct Packed {
    pub stream: File,
    pub fingerprint: String,
    pub sources: Vec<bool>,
}

/// A context or a stage, in a folder.
#[derive(Clone, Copy)]
pub struct Tree<'a> {
    pub root: &'a Path,
    pub ignore: &'a Ignore,
}

/// The absolute paths that a source stands for, and whether it was taken without wildcards.
pub async fn expand_wildcards(
    source: &str,
    exists: impl AsyncFn(&Path) -> bool,
    list: impl AsyncFn(&Path) -> Vec<OsString>,
) -> Result<(Vec<PathBuf>, bool)> {
    let whole = Path::new("/").join(tidy(source.as_ref()));
    if !source.contains(['*', '?', '[']) || exists(&whole).await {
        return Ok((vec![whole], true));
    }
    let mut found = vec![PathBuf::from("/")];
    for part in whole.iter().skip(1) {
        let pattern = pattern::compile(&part.to_string_lossy(), true)?;
        for folder in std::mem::take(&mut found) {
            let names =
                list(&folder).await.into_iter().filter(|name| pattern.is_match(&name.to_string_lossy()));
            found.extend(names.map(|name| folder.join(name)));
        }
    }
    found.sort();
    Ok((found, false))
}

impl Tree<'_> {
    /// Where a path of the tree really is, with every link followed as if the tree were the root.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        if self.root == Path::new("/") {
            return path.canonicalize();
        }
        let how =
            OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let found = openat2(File::open(self.root)?, path, how)?;
        fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
    }

    fn ignores(&self, real: &Path) -> bool {
        real.strip_prefix(self.root).is_ok_and(|path| self.ignore.has(path))
    }

    /// Each path that a source means, with where it really is.
    fn find(&self, source: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let list = async |folder: &Path| {
            self.resolve(folder)
                .and_then(fs::read_dir)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.file_name())
                .collect()
        };
        let expanding = expand_wildcards(source, async |path| self.resolve(path).is_ok(), list);
        let (paths, is_literal) = expanding.now_or_never().expect("nothing here waits")?;
        let mut found: Vec<_> =
            paths.into_iter().filter_map(|path| Some((self.resolve(&path).ok()?, path))).collect();
        let exists = !found.is_empty();
        // An ignored folder counts if something in it is wanted after all.
        found.retain(|(real, path)| {
            !(self.ignore.has(path) || self.ignores(real)) || real.is_dir() && self.ignore.has_exceptions()
        });
        ensure!(
            !found.is_empty() || !is_literal,
            "{source} is not there{}",
            if exists { ", because .dockerignore names it" } else { "" }
        );
        Ok(found.into_iter().map(|(real, path)| (path, real)).collect())
    }
}

/// Whether `ADD` unpacks it.
fn is_archive(path: &Path) -> Result<bool> {
    let mut start = [0; 512];
    match decompress(File::open(path)?) {
        Ok(mut stream) => Ok(stream.read_exact(&mut start).is_ok() && is_tar(&start)),
        Err(error) if [".tar", ".txz", ".tbz"].iter().any(|part| path.to_string_lossy().contains(part)) => {
            Err(error).context("ADD cannot unpack it; use COPY and RUN tar")
        }
        Err(_) => Ok(false),
    }
}

impl Parcel {
    pub fn new(file: File, keeps_owners: bool, allowance: Allowance) -> Self {
        let builder = Builder::new(BufWriter::with_capacity(1 << 16, file));
        Self { builder, fingerprint: String::new(), sources: Vec::new(), keeps_owners, allowance }
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        self.fingerprint = hash(format!("{} {what}", self.fingerprint));
    }

    /// With `unpacks`, archives are not added, but returned.
    pub fn add_sources(&mut self, tree: Tree, sources: &[&String], unpacks: bool) -> Result<Vec<File>> {
        let mut archives = Vec::new();
        for source in sources {
            for (path, real) in tree.find(source)? {
                archives.extend(self.add_path(tree, &path, real, unpacks)?);
            }
        }
        Ok(archives)
    }

    /// Adds a source that `write` packs as a whole tar archive. `recipe` stands for what is in it.
    pub async fn add_packed(
        &mut self,
        recipe: &str,
        is_folder: bool,
        write: impl AsyncFnOnce(&mut BufWriter<File>) -> Result<()>,
    ) -> Result<()> {
        self.note(format_args!("{recipe}"));
        self.sources.push(!is_folder);
        write(self.builder.get_mut()).await?;
        // The next entry takes the place of the two blocks that end an archive.
        Ok(self.builder.get_mut().seek_relative(-2 * BLOCK_BYTES as i64)?)
    }

    /// Adds a file, or the contents of a folder.
    fn add_path(&mut self, tree: Tree, path: &Path, real: PathBuf, unpacks: bool) -> Result<Option<File>> {
        if unpacks && real.is_file() && is_archive(&real)? {
            let content = Hashing::new(File::open(&real)?).finish()?;
            self.note(format_args!("archive {content}"));
            self.sources.push(false);
            return Ok(Some(File::open(real)?));
        }
        self.sources.push(!real.is_dir());
        walk(&real, |each, found| {
            let name = if real.is_dir() {
                each.strip_prefix(&real)?
            } else {
                path.file_name().unwrap_or_default().as_ref()
            };
            if !name.as_os_str().is_empty() && !tree.ignores(each) {
                self.add_entry(name, each, found)?;
            }
            Ok(!tree.ignores(each) || tree.ignore.has_exceptions())
        })?;
        Ok(None)
    }

    fn add_entry(&mut self, name: &Path, path: &Path, found: &Metadata) -> Result<()> {
        let mut header = header(EntryType::Regular, found.mode(), (0, 0), found.mtime());
        if self.keeps_owners {
            header.set_uid(found.uid().into());
            header.set_gid(found.gid().into());
            let extended = Attributes::read(path, found, is_files_own)?.extended;
            self.note(format_args!("{} {} {extended:?}", found.uid(), found.gid()));
            let keys: Vec<_> =
                extended.iter().map(|(name, _)| format!("{XATTR_KEY}{}", name.display())).collect();
            if !keys.is_empty() && !found.file_type().is_socket() {
                let pairs = keys.iter().zip(&extended).map(|(key, (_, value))| (key.as_str(), &value[..]));
                self.builder.append_pax_extensions(pairs)?;
            }
        }
        if found.is_file() {
            return self.append(header, name, found.len(), File::open(path)?);
        } else if found.is_symlink() {
            let target = fs::read_link(path)?;
            self.allowance.take(0)?;
            self.note(format_args!("{name:?} link {target:?}"));
            header.set_entry_type(EntryType::Symlink);
            return Ok(self.builder.append_link(&mut header, name, target)?);
        } else if found.is_dir() || found.file_type().is_fifo() {
            header.set_entry_type(if found.is_dir() { EntryType::Directory } else { EntryType::Fifo });
            return self.append(header, name, 0, std::io::empty());
        }
        Ok(())
    }

    /// A heredoc or a download.
    pub fn add_file(&mut self, name: &str, mode: u32, size: u64, content: impl Read) -> Result<()> {
        self.sources.push(true);
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.append(header(EntryType::Regular, mode, (0, 0), now as i64), name.as_ref(), size, content)
    }

    fn append(&mut self, mut header: Header, name: &Path, size: u64, content: impl Read) -> Result<()> {
        self.allowance.take(size)?;
        header.set_size(size);
        let mut content = content.take(size);
        let mut hashing = Hashing::new(&mut content);
        self.builder.append_data(&mut header, name, &mut hashing)?;
        let hash = hashing.finish()?;
        ensure!(content.limit() == 0, "it changed while it was read");
        self.note(format_args!("{name:?} {:?} {} {hash}", header.entry_type(), header.mode()?));
        Ok(())
    }

    pub fn finish(self) -> Result<Packed> {
        let mut stream = self.builder.into_inner()?.into_inner()?;
        stream.rewind()?;
        Ok(Packed { stream, fingerprint: self.fingerprint, sources: self.sources })
    }
}
