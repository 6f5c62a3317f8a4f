//! What a system session starts from, as its record and a snapshot's keep it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::image::{ImageConfig, ImageSettings};
use crate::config::storage::Image;
use crate::ipc::spawner::LayerId;
use crate::ipc::store::{Added, Stacks};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Files {
    /// Absent: the layers are a whole image.
    pub host: Option<Host>,
    pub stacks: Stacks,
    /// The layers that count against the tenant's quota, with the most disk that each takes.
    pub sizes: BTreeMap<LayerId, u64>,
    pub settings: ImageSettings,
}

/// The host's software, or an environment that is not in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    pub environment: Option<String>,
}

impl Files {
    pub fn layers(&self) -> Vec<LayerId> {
        self.stacks.concat()
    }

    pub fn with(&self, Added { stacks, mut sizes }: Added) -> Self {
        let is_left = |id: &LayerId| stacks.iter().any(|stack| stack.contains(id));
        sizes.extend(self.sizes.iter().filter(|(id, _)| is_left(id)).map(|(id, bytes)| (id.clone(), *bytes)));
        Self { host: self.host.clone(), stacks, sizes, settings: self.settings.clone() }
    }
}

/// Files, with what a session takes from them unless its client says otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub files: Files,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl Origin {
    pub fn config(&self) -> ImageConfig {
        let Self { files, user, cwd, env } = self.clone();
        Image { user, cwd, env, settings: files.settings, ..Image::default() }.config()
    }

    pub fn with_config(self, config: ImageConfig) -> Self {
        let Image { user, cwd, env, settings, .. } = config.into();
        Self { files: Files { settings, ..self.files }, user, cwd, env }
    }
}

impl From<Image> for Origin {
    fn from(Image { layers, user, cwd, env, settings, .. }: Image) -> Self {
        Self { files: Files { stacks: vec![layers], settings, ..Files::default() }, user, cwd, env }
    }
}

impl From<Files> for Origin {
    fn from(files: Files) -> Self {
        Self { files, ..Self::default() }
    }
}
