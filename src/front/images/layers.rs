//! Adding layers to the store. A layer appears whole or not at all, and never changes afterwards.
//!
//! A file that several layers have is kept once, as in composefs: the layer has a stub with the file's own owner, mode
//! and time, and overlayfs reads its content from a folder of contents. Hard links would show in a session, where gzip
//! and cron refuse a file that has two names.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::isolation::{inside, subordinate_ids};
use crate::archive::extract::{Allowance, Extraction};
use crate::archive::files::{Attributes, fill, is_files_own, walk};
use crate::config::environment::Record;
use crate::config::storage::{LayerId, MAX_LAYERS, Storage, this_boot};
use crate::hash::{Hashing, hash, random};
use crate::sys::locked_folder::LockedFolder;
use crate::sys::overlay::{Overlay, is_host_root};

/// Folders of the store that only this command uses: what is known about each layer, the results of build steps, and a
/// folder for each command at work.
pub const ABOUT: &str = "about";
pub const CACHE: &str = "cache";
pub const WORK: &str = "tmp";
/// A stub takes a block too.
pub const MAX_UNSHARED_BYTES: u64 = 4096;
pub const METACOPY: &str = "trusted.overlay.metacopy";
pub const REDIRECT: &str = "trusted.overlay.redirect";
/// How the names of a snapshot's layers and contents begin. No image has those, so deleting them reads no image's list.
pub const SNAPSHOT_LAYERS: &str = "0000000000000000";
pub const SNAPSHOT_CONTENTS: &str = "s-";
/// The first Linux with data-only layers.
const SHARING_KERNEL: [u32; 2] = [6, 5];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// The disk that the layer's folder takes.
    pub bytes: u64,
    /// The contents that its stubs name, with the disk that each takes.
    pub contents: BTreeMap<String, u64>,
    /// For an image's plain layer: what its Python said.
    pub survey: Option<Record>,
}

impl About {
    pub fn file(storage: &Storage, id: &str) -> PathBuf {
        storage.top().join(ABOUT).join(format!("{id}.json"))
    }

    /// With its contents.
    pub fn all_bytes(&self) -> u64 {
        self.bytes + self.contents.values().sum::<u64>()
    }

    pub fn read(storage: &Storage, id: &LayerId) -> Result<Self> {
        let file = Self::file(storage, id.as_str());
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(&file)?)?) };
        read().with_context(|| format!("cannot read {}", file.display()))
    }
}

/// The name of what `recipe` makes on top of `below`. A layer with other owners on the host is another layer.
pub fn id_after(below: &[LayerId], recipe: &str) -> LayerId {
    let owners = subordinate_ids().map(|ids| format!("{}:{}", ids.uid, ids.gid)).unwrap_or_default();
    let top = below.last().map_or(owners.as_str(), LayerId::as_str);
    hash(format!("{top} {recipe}")).try_into().expect("a hash is a layer's name")
}

/// The store, while a command adds to it. Nothing is pruned meanwhile.
pub struct Layers {
    pub storage: Storage,
    /// This command's own folder. Whoever finds it unlocked deletes it.
    pub work: PathBuf,
    pub allowance: Allowance,
    _locks: (File, LockedFolder),
}

/// A layer in the making.
pub struct Draft {
    folder: PathBuf,
}

impl Draft {
    pub fn files(&self) -> PathBuf {
        self.folder.join("files")
    }

    /// Holds the contents that the store lacks.
    pub fn contents(&self) -> PathBuf {
        self.folder.join("contents")
    }
}

impl Layers {
    pub fn open(storage: Storage, allowance: Allowance) -> Result<Self> {
        let top = storage.top();
        let open = || -> Result<(File, LockedFolder)> {
            fs::create_dir_all(storage.images()).and_then(|()| fs::create_dir_all(storage.mount_point()))?;
            let shared = can_share().then(|| storage.files());
            for private in [ABOUT, CACHE, WORK]
                .map(|name| top.join(name))
                .into_iter()
                .chain([storage.layers()])
                .chain(shared)
            {
                DirBuilder::new().recursive(true).mode(0o700).create(private)?;
            }
            let store = File::open(top.join(WORK))?;
            store.lock_shared()?;
            Ok((store, LockedFolder::make(&top.join(WORK))?))
        };
        let locks = open().with_context(|| format!("cannot write to the store {}", top.display()))?;
        Ok(Self { storage, work: locks.1.path.clone(), allowance, _locks: locks })
    }

    /// The id that the root of an image has here. In a daemon without root, the owner's own id comes before it.
    pub fn root_id(&self) -> u32 {
        (!is_host_root() && nix::unistd::geteuid().is_root()).into()
    }

    /// Without subordinate ids, a user cannot.
    fn gives_files_away(&self) -> bool {
        nix::unistd::geteuid().is_root() || subordinate_ids().is_some()
    }

    pub fn has(&self, id: &LayerId) -> bool {
        self.storage.layer(id).exists()
    }

    /// A file without a name, on the store's disk.
    pub fn spare_file(&self) -> Result<File> {
        tempfile::tempfile_in(&self.work).context("cannot write to the store")
    }

    pub fn draft(&self) -> Result<Draft> {
        let folder = tempfile::tempdir_in(&self.work).context("cannot write to the store")?.keep();
        ["files", "overlay", "contents"].iter().try_for_each(|name| fs::create_dir(folder.join(name)))?;
        let draft = Draft { folder };
        if self.gives_files_away() {
            chown(draft.files(), Some(self.root_id()), Some(self.root_id()))?;
        }
        Ok(draft)
    }

    /// Mounts the layers at the store's mount point. Changes go to `draft`.
    pub fn mount(&self, below: &[LayerId], draft: &Draft) -> Result<Overlay> {
        ensure!(below.len() < MAX_LAYERS, "it has more than {} layers", MAX_LAYERS - 1);
        let storage = &self.storage;
        let layers: Vec<_> = below.iter().map(|id| storage.layer(id)).collect();
        let work = tempfile::tempdir_in(draft.folder.join("overlay"))?.keep();
        Overlay::mount(&storage.mount_point(), &layers, &storage.files(), Some([&draft.files(), &work])).with_context(|| {
            format!(
                "cannot mount an overlay in {}; set storage.dir to a folder on a local file system such as ext4 or XFS \
                 (in a container, on a volume)",
                storage.top().display()
            )
        })
    }

    /// Mounts the layers for reading, at a new folder.
    pub fn view(&self, layers: &[LayerId]) -> Result<(PathBuf, Overlay)> {
        let [target, empty] = [(); 2].map(|()| tempfile::tempdir_in(&self.work).map(tempfile::TempDir::keep));
        let layers: Vec<_> =
            [empty?].into_iter().chain(layers.iter().map(|id| self.storage.layer(id))).collect();
        let target = target?;
        let mounted = Overlay::mount(&target, &layers, &self.storage.files(), None)
            .context("cannot mount the layers")?;
        Ok((target, mounted))
    }

    /// Does `change` inside the tree of those layers, and returns what it has changed.
    pub fn change<T: Send>(
        &mut self,
        below: &[LayerId],
        change: impl FnOnce(&mut Extraction) -> Result<T> + Send,
    ) -> Result<(Draft, T)> {
        let draft = self.draft()?;
        let _mounted = self.mount(below, &draft)?;
        let root_id = self.gives_files_away().then(|| self.root_id());
        let mut extraction = Extraction { allowance: &mut self.allowance, root_id, owner: None, mode: None };
        Ok((draft, inside(&self.storage.mount_point(), || change(&mut extraction))?))
    }

    /// Makes the draft a layer. All of it is on disk before any of it has a name, so a power cut damages no later image.
    pub fn keep(&self, draft: Draft, id: &LayerId, survey: Option<Record>) -> Result<()> {
        let keep = || -> Result<()> {
            let mut about = About { survey, ..About::default() };
            let shares = self.storage.files().exists();
            let new = draft.contents();
            walk(&draft.files(), |path, found| {
                if shares
                    && found.is_file()
                    && found.len() > MAX_UNSHARED_BYTES
                    && xattr::get(path, METACOPY)?.is_none()
                {
                    let content = self.hollow_out(path, found, &new)?;
                    about.contents.insert(content, found.blocks() * 512);
                }
                about.bytes +=
                    path.symlink_metadata()?.blocks() * 512 / if found.is_dir() { 1 } else { found.nlink() };
                Ok(true)
            })?;
            fs::write(draft.folder.join(ABOUT), serde_json::to_vec(&about)?)?;
            nix::unistd::syncfs(File::open(&draft.folder)?)?;
            self.publish(&draft, id)
        };
        keep().with_context(|| format!("cannot add a layer to {}", self.storage.top().display()))
    }

    /// As [`Self::keep`] for a snapshot, which waits for no disk. Until [`sync`], a mark tells of a power cut.
    pub fn keep_at_once(&self, draft: Draft, about: &About) -> Result<LayerId> {
        let id = format!("{SNAPSHOT_LAYERS}{}", &random()?[SNAPSHOT_LAYERS.len()..]);
        fs::write(draft.folder.join(ABOUT), serde_json::to_vec(about)?)?;
        fs::create_dir_all(self.storage.unsynced())?;
        symlink(this_boot(), self.storage.unsynced().join(&id))?;
        let id = LayerId::try_from(id).map_err(anyhow::Error::msg)?;
        self.publish(&draft, &id).map(|()| id)
    }

    fn publish(&self, draft: &Draft, id: &LayerId) -> Result<()> {
        for entry in fs::read_dir(draft.contents())? {
            let entry = entry?;
            let target = self.storage.files().join(content_path(&entry.file_name().to_string_lossy()));
            fs::create_dir_all(target.parent().unwrap_or(&target))?;
            link(&entry.path(), &target)?;
        }
        // Two commands may make one layer at once, and then its list of contents must be the winner's.
        let turn = File::open(self.storage.top().join(ABOUT))?;
        turn.lock()?;
        if !self.has(id) {
            fs::rename(draft.folder.join(ABOUT), About::file(&self.storage, id.as_str()))?;
            fs::rename(draft.files(), self.storage.layer(id))?;
        }
        Ok(fs::remove_dir_all(&draft.folder)?)
    }

    /// Turns a file into a stub. Its content goes to the folder `new`, unless the store has it. Returns the content's name.
    fn hollow_out(&self, path: &Path, found: &fs::Metadata, new: &Path) -> Result<String> {
        let content = Hashing::new(File::open(path)?).finish()?;
        let stored = content_path(&content);
        let mut attributes = Attributes::read(path, found, is_files_own)?;
        if !self.storage.files().join(&stored).exists() && !new.join(&content).exists() {
            fill(&File::create_new(new.join(&content))?, File::open(path)?)?;
        }
        let stub = File::options().write(true).open(path)?;
        stub.set_len(0).and_then(|()| stub.set_len(found.len()))?;
        attributes.extended.extend(stub_marks(&content));
        attributes.apply(path)?;
        Ok(content)
    }
}

/// The attributes that lead overlayfs from a stub to its content.
pub fn stub_marks(content: &str) -> [(OsString, Vec<u8>); 2] {
    [(METACOPY.into(), Vec::new()), (REDIRECT.into(), format!("/{}", content_path(content)).into())]
}

/// Puts the layers that were kept at once on disk, and takes their marks away.
pub fn sync(storage: &Storage) -> Result<()> {
    let Ok(turn) = File::open(storage.unsynced()) else { return Ok(()) };
    turn.lock()?;
    let is_due = |mark: &fs::DirEntry| {
        fs::read_link(mark.path()).is_ok_and(|boot| boot == this_boot())
            && storage.layers().join(mark.file_name()).exists()
    };
    let due: Vec<_> = fs::read_dir(storage.unsynced())?.flatten().filter(is_due).collect();
    if !due.is_empty() {
        nix::unistd::syncfs(&turn)?;
        due.iter().for_each(|mark| _ = fs::remove_file(mark.path()));
        turn.sync_all()?;
    }
    Ok(())
}

/// Gives a file one more name, unless another command has just done that.
fn link(file: &Path, name: &Path) -> std::io::Result<()> {
    fs::hard_link(file, name)
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

pub fn content_path(content: &str) -> String {
    format!("{}/{content}", &content[..2])
}

fn can_share() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version = release.split(|c: char| !c.is_ascii_digit()).take(2).map(|part| part.parse().unwrap_or(0));
    is_host_root() && version.ge(SHARING_KERNEL)
}
