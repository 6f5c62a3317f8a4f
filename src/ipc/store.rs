//! What the server asks of a store worker: a short-lived child of the system spawner, which alone may write to the store.
//!
//! Each request is answered with a `Result` of what it names, or of a [`Trouble`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::spawner::{HolderId, LayerId};

/// Layers, the lowest first. The first stack is for `/`. Over the host's software, each of its folders has one more.
pub type Stacks = Vec<Vec<LayerId>>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with a descriptor of the server's folder of records. Without `create`, there may be none.
    Records { create: bool },
    /// Answered once nothing is being deleted, and until the server hangs up nothing will be.
    Open,
    /// Copies the changes of the frozen session that the worker was started for. Answered with `()` once the session may go
    /// on, and then with [`Added`].
    Save(Save),
    /// Answered with a list of images, each as [`Added`] and its record.
    Pull { reference: String, login: Option<String>, tenant: String, most_bytes: u64 },
    /// The same, for the archive that comes through the one descriptor.
    Load { tenant: String, most_bytes: u64 },
    /// Keeps these layers from being deleted.
    Pin(HolderId, Vec<LayerId>),
    /// Deletes the holder's pin and its disk.
    Forget(HolderId),
    /// Deletes the layers that nothing needs.
    Collect,
    /// Answered with the bytes of disk that these take together.
    Measure(Vec<LayerId>),
    /// Answered with a descriptor of an OCI archive.
    Export { images: Vec<Exported>, most_bytes: u64 },
    /// Answered once every layer is safe from a power cut.
    Sync,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    /// What the session started from.
    pub stacks: Stacks,
    /// Whether there is nothing beneath those.
    pub is_image: bool,
    /// The top layer of its last snapshot. A large file that is the same there is not stored again.
    pub last: Option<LayerId>,
    pub options: SaveOptions,
    pub most_bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SaveOptions {
    /// Whether its files are hashed, so that each content is stored once.
    pub is_compact: bool,
    /// Paths whose changes are not copied. They are compared, and never opened.
    pub leave_out: Vec<std::path::PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exported {
    pub layers: Vec<LayerId>,
    /// That of an OCI image.
    pub config: Value,
    pub tags: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Added {
    pub stacks: Stacks,
    /// The disk that each new layer takes, or would take if it shared nothing.
    pub sizes: BTreeMap<LayerId, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Trouble {
    /// It needs more than `most_bytes`.
    TooLarge,
    /// The registry has no such image, or does not show it to this user.
    NoImage(String),
    /// What was sent to be loaded is no image.
    BadImage(String),
    Other(String),
}
