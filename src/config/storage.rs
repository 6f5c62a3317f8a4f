//! The store under `storage.dir`: layers of files, and the images that are made of them.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::environment::{Record, is_name};
use super::image::{ImageConfig, ImageSettings};
use super::reference::Reference;
use crate::ipc::spawner::HolderId;
pub use crate::ipc::spawner::LayerId;

/// The folder of this layout, beneath `storage.dir`.
const LAYOUT: &str = "v1";
pub const IMAGE_VERSION: u32 = 1;
/// Overlayfs stacks 500, and a session adds two of its own.
pub const MAX_LAYERS: usize = 490;

/// An image's record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Image {
    pub version: u32,
    /// The lowest first.
    pub layers: Vec<LayerId>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    pub settings: ImageSettings,
    /// Its other names, as [`Reference::canonical`] spells them.
    pub tags: Vec<String>,
    /// What plain runs and sessions get.
    pub plain: Record,
    /// Lies on top for them. It makes every file readable, and holds Python's bytecode.
    pub plain_layer: Option<LayerId>,
}

impl From<ImageConfig> for Image {
    fn from(config: ImageConfig) -> Self {
        Self {
            env: config.variables(),
            user: Some(config.user).filter(|user| !user.is_empty()),
            cwd: Some(config.working_dir).filter(|cwd| !cwd.is_empty()),
            settings: config.settings,
            ..Self::default()
        }
    }
}

impl Image {
    pub fn config(&self) -> ImageConfig {
        ImageConfig {
            user: self.user.clone().unwrap_or_default(),
            working_dir: self.cwd.clone().unwrap_or_default(),
            env: self.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            settings: self.settings.clone(),
        }
    }

    pub fn all_layers(&self) -> impl Iterator<Item = &LayerId> {
        self.layers.iter().chain(&self.plain_layer)
    }
}

pub fn this_boot() -> PathBuf {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or("unknown".into()).trim().into()
}

/// Differs when a record has been replaced or edited.
pub type Stamp = (u64, i64, i64);

#[derive(Clone, Debug)]
pub struct Storage {
    top: PathBuf,
}

impl Storage {
    pub fn new(dir: &Path) -> Self {
        Self { top: dir.join(LAYOUT) }
    }

    /// Holds a folder for each layer. Only root may enter, since layers have set-id programs.
    pub fn layers(&self) -> PathBuf {
        self.top.join("layers")
    }

    pub fn layer(&self, id: &LayerId) -> PathBuf {
        self.layers().join(id.as_str())
    }

    /// Holds the content of the layers' larger files, by its hash. Where it exists, it is overlayfs's data-only layer.
    pub fn files(&self) -> PathBuf {
        self.top.join("files")
    }

    /// An empty folder to mount on, in a mount namespace of one's own.
    pub fn mount_point(&self) -> PathBuf {
        self.top.join("mount")
    }

    pub fn top(&self) -> &Path {
        &self.top
    }

    pub fn dir(&self) -> &Path {
        self.top.parent().unwrap_or(&self.top)
    }

    /// Holds sessions' disks: a file for each, or a folder if the daemon lacks root.
    pub fn disks(&self) -> PathBuf {
        self.top.join("disks")
    }

    /// One that outlasts its jail.
    pub fn disk(&self, holder: &HolderId) -> PathBuf {
        self.disks().join(format!("{}.disk", holder.as_str()))
    }

    /// Holds the records of sessions and snapshots. Only root may enter.
    pub fn daemons(&self) -> PathBuf {
        self.top.join("daemon")
    }

    /// Holds a list of layers for each snapshot, and for each session whose disk outlasts its jail.
    pub fn pins(&self) -> PathBuf {
        self.top.join("pins")
    }

    /// Keeps layers from being deleted, even if their holder's record is damaged. Also makes the folder for its disk.
    pub fn pin<'a>(
        &self,
        holder: &HolderId,
        layers: impl IntoIterator<Item = &'a LayerId>,
    ) -> io::Result<()> {
        fs::create_dir_all(&self.top)?;
        for private in [self.disks(), self.pins()] {
            DirBuilder::new().recursive(true).mode(0o700).create(private)?;
        }
        fs::write(self.pins().join(holder.as_str()), serde_json::to_vec(&Vec::from_iter(layers))?)
    }

    /// Holds a link for each layer that may not be on disk yet. Its text tells which boot of the host made the layer.
    pub fn unsynced(&self) -> PathBuf {
        self.top.join("unsynced")
    }

    /// Keeps a layer from being deleted for as long as the file is open. One that a power cut has damaged is `EUCLEAN`.
    pub fn hold_layer(&self, id: &LayerId) -> io::Result<File> {
        if fs::read_link(self.unsynced().join(id.as_str())).is_ok_and(|boot| boot != this_boot()) {
            return Err(nix::Error::EUCLEAN.into());
        }
        let folder = File::open(self.layer(id))?;
        Ok(folder.try_lock_shared().map(|()| folder)?)
    }

    /// Holds a record for each name of an image. Everybody may read them.
    pub fn images(&self) -> PathBuf {
        self.top.join("images")
    }

    /// The record of the image called `name`, which may be any text.
    pub fn image_file(&self, name: &str) -> PathBuf {
        self.images().join(format!("{}.json", name.replace('%', "%25").replace('/', "%2F")))
    }

    /// The record that a name or a tag leads to. A tag is a link to one.
    fn locate_image(&self, name: &str) -> Option<PathBuf> {
        let spellings = [Some(name.to_owned()), Reference::parse(name).ok().map(|tag| tag.canonical())];
        spellings.into_iter().flatten().map(|name| self.image_file(&name)).find(|file| file.is_file())
    }

    /// The name of the image that a name or a tag leads to.
    pub fn image_name(&self, name: &str) -> Option<String> {
        let file = self.locate_image(name)?;
        Some(fs::read_link(&file).unwrap_or(file).file_stem()?.to_str()?.into())
    }

    pub fn stamp(&self, name: &str) -> Option<Stamp> {
        let found = self.locate_image(name)?.metadata().ok()?;
        Some((found.ino(), found.ctime(), found.ctime_nsec()))
    }

    /// The images' names, in order, without their tags.
    pub fn image_names(&self) -> Vec<String> {
        let files =
            fs::read_dir(self.images()).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let names = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".json")?.to_owned()));
        let mut names: Vec<_> = names.filter(|name| is_name(name)).collect();
        names.sort();
        names
    }

    pub fn find_image(&self, name: &str) -> Result<Option<Image>> {
        let text = match self.locate_image(name).map(fs::read) {
            None => return Ok(None),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Some(read) => read.with_context(|| format!("cannot read the image {name:?}"))?,
        };
        let image: Image =
            serde_json::from_slice(&text).with_context(|| format!("the image {name:?} is damaged"))?;
        let version = image.version;
        ensure!(
            version == IMAGE_VERSION,
            "the image {name:?} has version {version}, and this nscell reads {IMAGE_VERSION}"
        );
        Ok(Some(image))
    }
}
