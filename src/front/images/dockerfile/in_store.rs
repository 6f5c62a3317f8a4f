//! The operator's builds, whose layers go straight into the store. Only `RUN` needs a daemon.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::backend::{Backend, Change};
use super::ignore::Ignore;
use super::sessions::{Job, Sessions};
use super::sources::{Parcel, Tree};
use crate::archive::extract::Allowance;
use crate::config::environment::{RECORD, is_name};
use crate::config::reference::Reference;
use crate::config::storage::{IMAGE_VERSION, Image, LayerId};
use crate::front::images::changes::Copier;
use crate::front::images::import::pull;
use crate::front::images::isolation::inside;
use crate::front::images::layers::{CACHE, Draft, Layers, id_after};
use crate::front::images::records;
use crate::front::images::usage::step_record;
use crate::hash::random;
use crate::ipc::spawner::CHANGES;
use crate::sys::locked_folder::LockedFolder;

pub struct InStore<'a> {
    pub store: &'a mut Layers,
    pub sessions: &'a Sessions,
    pub uses_cache: bool,
    /// Where the environments that are not in the store are.
    pub environments: &'a Path,
}

impl InStore<'_> {
    /// The file of the build cache that says what `recipe` makes on top of `below`.
    fn cache_file(&self, below: &[LayerId], recipe: &str) -> PathBuf {
        self.store.storage.top().join(CACHE).join(id_after(below, recipe).as_str())
    }

    fn read_cache(&self, below: &[LayerId], recipe: &str) -> Option<Image> {
        let image: Image = serde_json::from_slice(&fs::read(self.cache_file(below, recipe)).ok()?).ok()?;
        let is_whole = image.version == IMAGE_VERSION && image.layers.iter().all(|id| self.store.has(id));
        (self.uses_cache && is_whole).then_some(image)
    }

    fn write_cache(&self, below: &[LayerId], recipe: &str, image: &Image) -> Result<()> {
        Ok(records::write(self.store, image)?.persist(self.cache_file(below, recipe)).map(drop)?)
    }

    /// An environment, the image that has that tag, or else what a registry has.
    fn find_image(&mut self, name: &str) -> Result<Image> {
        if let Some(image) = self.store.storage.find_image(name)? {
            return Ok(image);
        }
        ensure!(
            !is_name(name) || !self.environments.join(name).join(RECORD).exists(),
            "the environment {name} is not in the store of images; create it again with --image to build on it"
        );
        let reference = Reference::parse(name)?;
        let recipe = format!("from {}", reference.canonical());
        if let Some(image) = self.read_cache(&[], &recipe) {
            return Ok(image);
        }
        let image = pull(self.store, reference, None)
            .with_context(|| format!("no environment is called {name}, and pulling it failed"))?;
        self.write_cache(&[], &recipe, &image).map(|()| image)
    }

    /// Returns what the job has changed.
    fn run(&mut self, layers: &[LayerId], job: &Job) -> Result<Draft> {
        let name = step_record(&self.store.work);
        let record = self.store.storage.image_file(&name);
        records::write(self.store, &Image { layers: layers.into(), ..Image::default() })?.persist(&record)?;
        let draft = self.sessions.run(&name, job, async |session| {
            // Holding its disk keeps the files even if the session is closed as idle meanwhile.
            let upper = session.changes().await?;
            let top = upper.ancestors().nth(Path::new(CHANGES).iter().count());
            let disk = LockedFolder::hold(top.context("the daemon named no disk")?)?;
            let mut copier = Copier::new(self.store, None)?;
            let caches = Vec::from_iter(job.caches.iter().map(|(folder, _)| folder.clone()));
            copier
                .add_changes(&disk.through_descriptor().join(CHANGES), &caches)
                .and_then(|()| Ok(copier.finish()?.0))
                .context("cannot keep what it has changed")
        });
        fs::remove_file(record)?;
        draft
    }
}

impl Backend for InStore<'_> {
    type Files = Vec<LayerId>;

    fn find(&mut self, name: &str) -> Result<(Vec<LayerId>, Image)> {
        self.find_image(name).map(|image| (image.layers.clone(), image))
    }

    fn cached(&mut self, below: &Vec<LayerId>, recipe: &str) -> Option<Vec<LayerId>> {
        Some(self.read_cache(below, recipe)?.layers)
    }

    fn make(&mut self, below: &Vec<LayerId>, recipe: &str, change: Change) -> Result<Vec<LayerId>> {
        let draft = match change {
            Change::Run(job) => self.run(below, job)?,
            Change::Unpack(parts) => {
                let (draft, ()) = self.store.change(below, |extraction| {
                    parts.iter().try_for_each(|(stream, options)| extraction.copy_in(stream, options))
                })?;
                draft
            }
        };
        let mut layers = below.clone();
        if fs::read_dir(draft.files())?.next().is_some() {
            // The same step may give other files the next time.
            let id = id_after(below, &random()?);
            self.store.keep(draft, &id, None)?;
            layers.push(id);
        }
        self.write_cache(below, recipe, &Image { layers: layers.clone(), ..Image::default() })
            .map(|()| layers)
    }

    fn pack_stage(&mut self, stage: &Vec<LayerId>, sources: &[&String], parcel: &mut Parcel) -> Result<()> {
        let _mounted = self.store.mount(stage, &self.store.draft()?)?;
        let tree = Tree { root: &self.store.storage.mount_point(), ignore: &Ignore::default() };
        self.in_context(tree, |tree| parcel.add_sources(tree, sources, false).map(drop))
    }

    /// This command may be root, and somebody else may change the context meanwhile. So the kernel keeps it inside.
    fn in_context<T: Send>(&self, context: Tree, work: impl FnOnce(Tree) -> Result<T> + Send) -> Result<T> {
        inside(context.root, || work(Tree { root: "/".as_ref(), ..context }))
    }

    fn spare_file(&self) -> Result<File> {
        self.store.spare_file()
    }

    fn allowance(&self) -> Allowance {
        self.store.allowance
    }
}
