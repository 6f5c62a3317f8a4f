//! Building an image from a Dockerfile. The operator builds straight into the store, and anybody else as snapshots.

mod backend;
mod build;
mod copy;
mod ignore;
mod in_snapshots;
mod in_store;
mod instruction;
mod lines;
mod pattern;
mod plan;
mod sessions;
mod sources;
mod words;

pub use build::{Project, build};
pub use in_snapshots::{CACHE_NOTE, InSnapshots, STEPS_NOTE};
pub use in_store::InStore;
pub use sessions::Sessions;
pub use words::expand_text;
