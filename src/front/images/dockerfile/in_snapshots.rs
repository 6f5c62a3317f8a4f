//! A build that needs no privilege, also through a gateway. Each step is a session, and its result a snapshot of the
//! caller's tenant, whose name follows from all that decides it. So those snapshots are the build cache too.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::backend::{Backend, Change};
use super::sessions::Sessions;
use super::sources::{Parcel, Tree, expand_wildcards};
use crate::archive::extract::Allowance;
use crate::client::{Client, Error, Session};
use crate::config::image::ImageConfig;
use crate::config::reference::Reference;
use crate::config::storage::Image;
use crate::front::images::credentials::Login;
use crate::hash::hash;
use crate::protocol::{ErrorCode, FileKind, Pack, SnapshotInfo, SnapshotOptions, Unpack};

/// A snapshot with this note and no tag may be removed to make room.
pub const CACHE_NOTE: &str = "build_cache";
/// On an image: the names of its steps' snapshots, with spaces between them.
pub const STEPS_NOTE: &str = "build_steps";
/// Of one `COPY` or `ADD`, which is packed in the temporary folder first.
const MOST_COPIED: Allowance = Allowance { bytes: 64 << 30, entries: 2_000_000 };

#[derive(Clone)]
pub struct Saved {
    name: String,
    /// Differs if another has taken the name since.
    created_ms: u64,
}

impl Default for Saved {
    fn default() -> Self {
        Self { name: "scratch".into(), created_ms: 0 }
    }
}

impl From<SnapshotInfo> for Saved {
    fn from(SnapshotInfo { snapshot, created_ms, .. }: SnapshotInfo) -> Self {
        Self { name: snapshot, created_ms }
    }
}

impl Saved {
    fn name_after(&self, recipe: &str) -> String {
        hash(format!("{} {} {recipe}", self.name, self.created_ms))
    }
}

pub struct InSnapshots<'a> {
    pub sessions: &'a Sessions,
    pub uses_cache: bool,
    /// Whether base images are pulled even if they are there.
    pub pulls: bool,
    pub login: &'a dyn Fn(&Reference) -> Result<Option<Login>>,
    /// The snapshots of the steps so far.
    pub steps: Vec<String>,
}

impl InSnapshots<'_> {
    /// Saves the built image. Without a tag, it is a part of the cache.
    pub fn finish(self, files: Saved, config: ImageConfig, tags: &[String]) -> Result<SnapshotInfo> {
        let config = json!(config);
        let name = files.name_after(&format!("image {config}"));
        let notes =
            BTreeMap::from([(CACHE_NOTE.into(), "image".into()), (STEPS_NOTE.into(), self.steps.join(" "))]);
        let options = SnapshotOptions {
            name: Some(name.clone()),
            config: Some(config),
            notes,
            ..SnapshotOptions::default()
        };
        self.sessions.with_client(async |client| {
            self.save(client, &name, async || client.copy_snapshot(&files.name, &options).await).await?;
            Ok(client.tag_snapshot(&name, tags, &[]).await?)
        })
    }

    /// Another build may be saving the same step, and then its result is as good.
    async fn save(
        &self,
        client: &Client,
        name: &str,
        save: impl AsyncFn() -> Result<SnapshotInfo, Error>,
    ) -> Result<SnapshotInfo> {
        let mut has_made_room = false;
        loop {
            let error = match save().await {
                Ok(saved) => return Ok(saved),
                Err(error) => error,
            };
            match (client.list_snapshots(Some(name)).await?.pop(), error.code()) {
                (Some(saved), _) => return Ok(saved),
                (None, Some(ErrorCode::Busy)) => tokio::time::sleep(Duration::from_millis(100)).await,
                (None, Some(ErrorCode::TooLarge)) if !std::mem::replace(&mut has_made_room, true) => {
                    self.make_room(client).await?
                }
                _ => return Err(error.into()),
            }
        }
    }

    /// Removes the older half of the cache.
    async fn make_room(&self, client: &Client) -> Result<()> {
        let mut cache = client.list_snapshots(None).await?;
        cache.retain(|each| {
            each.notes.contains_key(CACHE_NOTE)
                && each.tags.is_empty()
                && !self.steps.contains(&each.snapshot)
        });
        for old in &cache[..cache.len().div_ceil(2)] {
            let _ = client.remove_snapshot(&old.snapshot).await;
        }
        Ok(())
    }
}

/// The paths in a session that a source means.
async fn find(session: &Session, source: &str) -> Result<Vec<String>> {
    let client = session.client();
    let id = session.id();
    let list = async |folder: &Path| {
        let entries = client.list_folder(id, &folder.to_string_lossy()).await.unwrap_or_default();
        entries.into_iter().map(|entry| entry.name.into()).collect()
    };
    let exists = async |path: &Path| client.stat(id, &path.to_string_lossy()).await.is_ok();
    let (found, _) = expand_wildcards(source, exists, list).await?;
    Ok(found.iter().map(|path| path.to_string_lossy().into()).collect())
}

impl Backend for InSnapshots<'_> {
    type Files = Saved;

    fn find(&mut self, name: &str) -> Result<(Saved, Image)> {
        let found = self.sessions.with_client(async |client| {
            match client.list_images(Some(name)).await?.pop() {
                Some(found) if !self.pulls || found.digest.is_none() || found.shared => return Ok(found),
                _ => self.sessions.say(format_args!("  pulling {name}")),
            }
            let login = (self.login)(&Reference::parse(name)?)?;
            let login = login.as_ref().map(|login| (login.username.as_str(), login.password.as_str()));
            client
                .pull_snapshot(name, None, login)
                .await
                .with_context(|| format!("no image is called {name}, and pulling it failed"))
        })?;
        let config: ImageConfig = serde_json::from_value(found.config.clone())?;
        Ok((found.into(), config.into()))
    }

    fn cached(&mut self, below: &Saved, recipe: &str) -> Option<Saved> {
        let name = below.name_after(recipe);
        let found = self.sessions.with_client(async |client| {
            let found = client.list_snapshots(Some(&name)).await?.pop();
            if found.is_some() && !self.uses_cache {
                return Ok(client.remove_snapshot(&name).await.map(|()| None)?);
            }
            Ok(found)
        });
        self.steps.push(name);
        Some(found.ok()??.into())
    }

    fn make(&mut self, below: &Saved, recipe: &str, change: Change) -> Result<Saved> {
        let name = below.name_after(recipe);
        let caches = if let Change::Run(job) = &change { &job.caches[..] } else { &[] };
        let options = SnapshotOptions {
            leave_out: caches.iter().map(|(folder, _)| folder.clone()).collect(),
            name: Some(name.clone()),
            // Or the next step would inherit this one's arguments.
            config: Some(json!({})),
            notes: BTreeMap::from([(CACHE_NOTE.into(), "step".into())]),
            compact: true,
            ..SnapshotOptions::default()
        };
        let save = async |session: &Session| {
            let client = session.client();
            self.save(client, &name, async || client.snapshot_session(session.id(), &options).await)
                .await
                .map(Saved::from)
        };
        match change {
            Change::Run(job) => self.sessions.run(&below.name, job, save),
            Change::Unpack(parts) => self.sessions.with_files(&below.name, async |session| {
                for (stream, options) in &parts {
                    unpack(session, stream, options).await?;
                }
                save(session).await
            }),
        }
    }

    fn pack_stage(&mut self, stage: &Saved, sources: &[&String], parcel: &mut Parcel) -> Result<()> {
        self.sessions.with_files(&stage.name, async |session| {
            let client = session.client();
            let id = session.id();
            for source in sources {
                for path in find(session, source).await? {
                    let is_folder = match client
                        .stat(id, &path)
                        .await
                        .with_context(|| format!("{source} is not there"))?
                        .kind
                    {
                        FileKind::Link => client.list_folder(id, &path).await.is_ok(),
                        kind => kind == FileKind::Folder,
                    };
                    let recipe = stage.name_after(&path);
                    let download = client
                        .read_archive(id, &Pack { path, name: is_folder.then(String::new), follow: true })?;
                    parcel.add_packed(&recipe, is_folder, async |out| Ok(download.save(out).await??)).await?;
                }
            }
            Ok(())
        })
    }

    fn in_context<T: Send>(&self, context: Tree, work: impl FnOnce(Tree) -> Result<T> + Send) -> Result<T> {
        work(Tree { root: &context.root.canonicalize()?, ..context })
    }

    fn spare_file(&self) -> Result<File> {
        tempfile::tempfile().context("cannot make a temporary file")
    }

    fn allowance(&self) -> Allowance {
        MOST_COPIED
    }
}

async fn unpack(session: &Session, stream: &File, options: &Unpack) -> Result<()> {
    session.client().write_archive(session.id(), options)?.send(stream).await??;
    Ok(())
}
