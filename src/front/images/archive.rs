//! Images on disk: what `docker save` writes, OCI archives and folders, and skopeo's `dir:` folders.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::oci::{self, Described, Descriptor, Document, read_document};
use crate::archive::bounded::Bounded;
use crate::archive::decompress::{Compression, decompress};
use crate::archive::files::tidy;
use crate::config::image::or_default;
use crate::config::reference::Reference;
use crate::hash::hash;

const TRANSPORTS: [&str; 4] = ["oci-archive", "docker-archive", "oci", "dir"];
const ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
const MAX_MEMBERS: usize = 100_000;
const MAX_IMAGES: usize = 1000;

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Without a name, the only one.
    Named(Option<&'a str>),
    /// By its place in what `docker save` has listed.
    At(usize),
}

impl<'a> Wanted<'a> {
    fn name(self) -> Option<&'a str> {
        if let Self::Named(name) = self { name } else { None }
    }
}

pub enum Archive {
    Folder(PathBuf),
    /// With the offset and size of each member.
    Tar(File, HashMap<PathBuf, (u64, u64)>),
}

/// The path, and the name of one of its images, if `text` means a file or a folder.
pub fn locate(text: &str) -> Option<(&Path, Option<&str>)> {
    if let Some((_, rest)) = text.split_once(':').filter(|(start, _)| TRANSPORTS.contains(start)) {
        let (path, name) = rest.split_once(':').map_or((rest, None), |(path, name)| (path, Some(name)));
        return Some((path.as_ref(), name));
    }
    let path = Path::new(text);
    let is_local = path.is_file()
        || path.join("oci-layout").exists()
        || ENDINGS.iter().any(|ending| text.ends_with(ending))
        || text.starts_with(['/', '.']);
    is_local.then_some((path, None))
}

impl Archive {
    pub fn open(path: &Path, spare: File, most: u64) -> Result<Self> {
        if path.is_dir() { Ok(Self::Folder(path.into())) } else { Self::read(File::open(path)?, spare, most) }
    }

    /// One that is compressed, or comes through a pipe, is first copied to `spare`, up to `most` bytes.
    pub fn read(mut file: File, mut spare: File, most: u64) -> Result<Self> {
        let mut start = [0; 4];
        if file.read_at(&mut start, 0).is_err() || !matches!(Compression::of(&start), Compression::None) {
            io::copy(&mut Bounded::new(decompress(file)?, most), &mut spare)?;
            spare.rewind()?;
            file = spare;
        }
        let members = index(&file).context("it is not a tar archive")?;
        Ok(Self::Tar(file, members))
    }

    fn member(&self, name: &str) -> Option<Member> {
        let name = tidy(name.as_ref());
        match self {
            Self::Folder(folder) => {
                let path = Some(folder.join(name)).filter(|path| path.is_file())?;
                Some(Member { left: path.metadata().ok()?.len(), file: File::open(path).ok()?, offset: 0 })
            }
            Self::Tar(file, members) => {
                let (offset, left) = *members.get(&name)?;
                Some(Member { file: file.try_clone().ok()?, offset, left })
            }
        }
    }

    /// In the layout of `docker save`, a descriptor's digest is the member's name.
    pub fn blob(&self, descriptor: &Descriptor) -> Result<Member> {
        let names = match descriptor.hex() {
            Ok(hex) => vec![format!("blobs/sha256/{hex}"), hex.into(), format!("{hex}.manifest.json")],
            Err(_) => vec![descriptor.digest.clone()],
        };
        let found = names.iter().find_map(|name| self.member(name));
        found.with_context(|| format!("it lacks {:.200?}", descriptor.digest))
    }

    /// How many images it lists.
    pub fn count(&self) -> Result<usize> {
        let manifest = self.member("manifest.json").map(read_document).transpose()?.unwrap_or_default();
        let count =
            serde_json::from_slice::<Vec<IgnoredAny>>(&manifest).map_or(1, |listed| listed.len().max(1));
        ensure!(count <= MAX_IMAGES, "it has more than {MAX_IMAGES} images");
        Ok(count)
    }

    /// One of its images, with its tags.
    pub fn describe(&self, wanted: Wanted) -> Result<(Described, Vec<String>)> {
        let fetch = |_, descriptor: &Descriptor| read_document(self.blob(descriptor)?);
        if let Some(manifest) = self.member("manifest.json").map(read_document).transpose()? {
            return match manifest.trim_ascii_start().starts_with(b"[") {
                true => self.describe_saved(&manifest, wanted),
                false => Ok((oci::describe(manifest, fetch)?, Vec::new())),
            };
        }
        let index = self.member("index.json").context("it has neither manifest.json nor index.json")?;
        let index: Document =
            serde_json::from_slice(&read_document(index)?).context("index.json is malformed")?;
        let mut listed = index.manifests.unwrap_or_default();
        listed.retain(Descriptor::is_image);
        let names = |each: &Descriptor| -> Vec<String> {
            NAME_ANNOTATIONS.iter().filter_map(|key| each.annotations.get(*key).cloned()).collect()
        };
        // Entries with the same names are one image for several processors, and those with the same digest one with several tags.
        let is_one = |a: &Descriptor, b: &Descriptor| a.digest == b.digest || names(a) == names(b);
        let first = pick(&listed, wanted.name(), names, is_one)?.clone();
        listed.retain(|each| is_one(each, &first));
        // A name without these is a bare tag, such as `latest`.
        let tags = listed.iter().flat_map(names).filter(|name| name.contains([':', '/'])).collect();
        let chosen = oci::choose(&listed)?;
        chosen.hex()?;
        let manifest = oci::verified(read_document(self.blob(chosen)?)?, &chosen.digest)?;
        Ok((oci::describe(manifest, fetch)?, tags))
    }

    fn describe_saved(&self, manifest: &[u8], wanted: Wanted) -> Result<(Described, Vec<String>)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            #[serde(default, deserialize_with = "or_default")]
            repo_tags: Vec<String>,
            #[serde(default, deserialize_with = "or_default")]
            layers: Vec<String>,
        }
        let listed: Vec<Saved> = serde_json::from_slice(manifest).context("manifest.json is malformed")?;
        let saved = match wanted {
            Wanted::At(index) => listed.get(index).context("it holds no image")?,
            Wanted::Named(name) => {
                pick(&listed, name, |each| each.repo_tags.clone(), |a, b| a.config == b.config)?
            }
        };
        let member = |name: &String| {
            let mut descriptor = Descriptor::default();
            descriptor.digest.clone_from(name);
            descriptor
        };
        let config = read_document(self.blob(&member(&saved.config))?)?;
        let layers = saved.layers.iter().map(member).collect();
        Ok((Described::new(format!("sha256:{}", hash(&config)), &config, layers)?, saved.repo_tags.clone()))
    }
}

fn pick<'a, T>(
    listed: &'a [T],
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    is_one: impl Fn(&T, &T) -> bool,
) -> Result<&'a T> {
    let first = listed.first().context("it holds no image")?;
    let all = || format!("{:.500}", format!("{:?}", listed.iter().flat_map(&names).collect::<Vec<_>>()));
    let Some(wanted) = wanted else {
        ensure!(
            listed.iter().all(|each| is_one(each, first)),
            "it holds several images; name one, as in oci-archive:PATH:NAME. It has {}",
            all()
        );
        return Ok(first);
    };
    let canonical = |name: &str| Reference::parse(name).map_or(name.into(), |parsed| parsed.canonical());
    let found =
        listed.iter().find(|each| names(each).iter().any(|name| canonical(name) == canonical(wanted)));
    found.with_context(|| format!("it has no image {wanted}, only {}", all()))
}

fn index(file: &File) -> Result<HashMap<PathBuf, (u64, u64)>> {
    let mut members = HashMap::new();
    let mut links = Vec::new();
    for (count, entry) in tar::Archive::new(file).entries_with_seek()?.enumerate() {
        if count == MAX_MEMBERS {
            bail!("it has more than {MAX_MEMBERS} members");
        }
        let entry = entry?;
        let name = tidy(&entry.path()?);
        let kind = entry.header().entry_type();
        match entry.link_name()? {
            // Older versions of `docker save` link a layer that an image has twice.
            Some(target) if kind.is_symlink() => {
                links.push((tidy(&name.with_file_name("").join(target)), name))
            }
            Some(target) if kind.is_hard_link() => links.push((tidy(&target), name)),
            _ => _ = members.insert(name, (entry.raw_file_position(), entry.size())),
        }
    }
    for (target, name) in links {
        members.extend(members.get(&target).copied().map(|place| (name, place)));
    }
    Ok(members)
}

/// A part of a file.
pub struct Member {
    file: File,
    offset: u64,
    pub left: u64,
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min(self.left.try_into().unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..most], self.offset)?;
        self.offset += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}
