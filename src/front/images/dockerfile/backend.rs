//! What a build needs of the place where its files are kept.

use std::fs::File;

use anyhow::Result;

use super::sessions::Job;
use super::sources::{Parcel, Tree};
use crate::archive::extract::Allowance;
use crate::config::storage::Image;
use crate::protocol::Unpack;

/// What makes one layer.
pub enum Change<'a> {
    Run(&'a Job),
    /// Tar streams, each with its destination.
    Unpack(Vec<(File, Unpack)>),
}

pub trait Backend {
    /// An image's files. The default has none.
    type Files: Clone + Default;

    /// The image that `FROM` names, which is pulled if it is not there.
    fn find(&mut self, name: &str) -> Result<(Self::Files, Image)>;

    /// What `recipe` has made of `below` before.
    fn cached(&mut self, below: &Self::Files, recipe: &str) -> Option<Self::Files>;

    fn make(&mut self, below: &Self::Files, recipe: &str, change: Change) -> Result<Self::Files>;

    /// Adds what `COPY --from` takes.
    fn pack_stage(&mut self, stage: &Self::Files, sources: &[&String], parcel: &mut Parcel) -> Result<()>;

    /// Does `work` on the build's context.
    fn in_context<T: Send>(&self, context: Tree, work: impl FnOnce(Tree) -> Result<T> + Send) -> Result<T>;

    /// A file without a name.
    fn spare_file(&self) -> Result<File>;

    fn allowance(&self) -> Allowance;
}
