//! New images: from a Dockerfile, as Docker's classic builder makes them, and from a container.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::Request;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::account::Account;
use super::create::{merge, read_config};
use super::error::{DockerError, Reply};
use super::image::{Image, canonical, check_platform, familiar, tag_in};
use super::images::in_header;
use super::query::{Query, created, line, read_json, streamed};
use crate::archive::decompress::decompress;
use crate::archive::extract::{Allowance, each_entry};
use crate::archive::files::{tidy, walk};
use crate::client::Client;
use crate::config::reference::Reference;
use crate::front::images::credentials::{Login, Logins};
use crate::front::images::dockerfile::{self, InSnapshots, Project, Sessions};
use crate::hash::random;
use crate::protocol::SnapshotOptions;

const MOST_IN_CONTEXT: Allowance = Allowance { bytes: 16 << 30, entries: 2_000_000 };
const UNREAD_LINES: usize = 64;
pub const NO_BUILDKIT: &str = "BuildKit; set DOCKER_BUILDKIT=0 for the classic builder";

/// A build's context, in a temporary folder that nobody else can enter.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        Ok(fs::create_dir(folder.path().join("context")).map(|()| Self(folder))?)
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("context")
    }

    fn unpack(&self, archive: File) -> Result<()> {
        let top = self.path().canonicalize()?;
        let mut allowance = MOST_IN_CONTEXT;
        let mut folders = Vec::new();
        each_entry(decompress(archive)?, |entry, bytes| {
            allowance.take(bytes).context("a context may have 16 GiB, and two million files")?;
            let path = top.join(tidy(&entry.path()?));
            entry.set_preserve_permissions(true);
            if entry.unpack_in(&top)?
                && entry.header().entry_type().is_dir()
                && path.canonicalize()?.starts_with(&top)
            {
                // Until its entries are in it.
                fs::set_permissions(&path, Permissions::from_mode(0o700))?;
                folders.push((path.canonicalize()?, entry.header().mode()?));
            }
            Ok(())
        })?;
        Ok(folders
            .iter()
            .rev()
            .try_for_each(|(path, mode)| fs::set_permissions(path, Permissions::from_mode(*mode)))?)
    }
}

impl Drop for Folder {
    /// A folder that is read-only could not be emptied.
    fn drop(&mut self) {
        let _ = walk(self.0.path(), |path, found| {
            Ok(found.is_dir() && fs::set_permissions(path, Permissions::from_mode(0o700)).is_ok())
        });
    }
}

#[derive(Default)]
struct Job {
    tags: Vec<String>,
    labels: BTreeMap<String, String>,
    logins: Logins,
    no_cache: bool,
    pulls: bool,
    no_network: bool,
    memory_mb: Option<u64>,
    cancel: CancellationToken,
}

impl Job {
    /// On a thread of its own.
    fn carry_out(
        self,
        account: &Account,
        project: &Project,
        output: impl Fn(&[u8]) + 'static,
    ) -> Result<Image> {
        let _building = account.building.blocking_read();
        let mut sessions = Sessions::new(Some(account.daemon.endpoint.clone()), output);
        (sessions.memory_mb, sessions.has_network, sessions.cancel) =
            (self.memory_mb, !self.no_network, self.cancel);
        let login = |reference: &Reference| Ok(self.logins.find(reference));
        let mut backend = InSnapshots {
            sessions: &sessions,
            uses_cache: !self.no_cache,
            pulls: self.pulls,
            login: &login,
            steps: Vec::new(),
        };
        let (files, mut image) =
            dockerfile::build(project, &mut backend, &sessions).inspect_err(|_| sessions.close_all())?;
        image.settings.labels.extend(self.labels);
        backend.finish(files, image.config(), &self.tags).map(Image)
    }
}

async fn spool(body: Body) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    let mut chunks = body.into_data_stream();
    let mut allowance = MOST_IN_CONTEXT.bytes;
    while let Some(chunk) = chunks.next().await.transpose()? {
        allowance = allowance.checked_sub(chunk.len() as u64).context("a context may have 16 GiB")?;
        file.write_all(&chunk)?;
    }
    Ok(file.rewind().map(|()| file)?)
}

fn read_project(archive: File, query: &Query) -> Result<(Folder, Project), DockerError> {
    let arguments: BTreeMap<String, Option<String>> = query.parsed("buildargs")?.unwrap_or_default();
    let arguments = arguments.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let folder = Folder::new().map_err(DockerError::internal)?;
    let top = folder.path().canonicalize().map_err(DockerError::internal)?;
    let wrong = |error: anyhow::Error| {
        DockerError::invalid(format!("{error:#}").replace(&format!("{}/", top.display()), ""))
    };
    folder.unpack(archive).context("cannot unpack the build's context").map_err(wrong)?;
    let name = query.get("dockerfile").unwrap_or("Dockerfile");
    let file = top.join(tidy(Path::new(name))).canonicalize().ok().filter(|file| file.starts_with(&top));
    let file = file.ok_or_else(|| {
        DockerError::invalid(format_args!("Cannot locate specified Dockerfile: {name:.300}"))
    })?;
    Ok((folder, Project::sent(&file, &top, arguments, query.get("target")).map_err(wrong)?))
}

pub async fn build(account: Arc<Account>, query: Query, request: Request) -> Reply {
    let logins: BTreeMap<String, Login> =
        in_header(request.headers(), "x-registry-config").unwrap_or_default();
    let archive = spool(request.into_body()).await.map_err(DockerError::invalid)?;
    check_platform(&query)?;
    let network = query.get("networkmode").unwrap_or("default");
    if query.get("version") == Some("2") {
        return Err(DockerError::not_served(NO_BUILDKIT));
    } else if let Some(name) =
        ["remote", "extrahosts"].iter().find(|name| query.get(name).is_some_and(|value| value != "null"))
    {
        return Err(DockerError::not_served(format_args!("a build's parameter {name}")));
    } else if !["default", "bridge", "none"].contains(&network) {
        return Err(DockerError::invalid(format_args!(
            "a build cannot use the network {network:.64}, only the default one or none"
        )));
    }
    let job = Job {
        tags: query.all("t").map(canonical).collect::<Result<_, _>>()?,
        labels: query.parsed("labels")?.unwrap_or_default(),
        logins: logins.into(),
        no_cache: query.flag("nocache"),
        pulls: query.flag("pull"),
        no_network: network == "none",
        memory_mb: query
            .parsed::<u64>("memory")?
            .filter(|bytes| *bytes > 0)
            .map(|bytes| bytes.div_ceil(1 << 20)),
        cancel: CancellationToken::new(),
    };
    let is_quiet = query.flag("q");
    let stop = job.cancel.clone().drop_guard();
    let (folder, project) = tokio::task::spawn_blocking(move || read_project(archive, &query)).await??;
    let (sender, lines) = mpsc::channel(UNREAD_LINES);
    // The builder has a runtime of its own, inside which tokio refuses to block. So its lines pass through another channel.
    let (queue, queued) = std::sync::mpsc::sync_channel(UNREAD_LINES);
    std::thread::spawn(move || {
        queued.into_iter().try_for_each(|message| sender.blocking_send(line(message)))
    });
    std::thread::spawn(move || {
        let tags = job.tags.clone();
        let output = queue.clone();
        let show = move |text: &[u8]| {
            _ = is_quiet || output.send(json!({ "stream": String::from_utf8_lossy(text) })).is_ok()
        };
        let built = job.carry_out(&account, &project, show);
        let top = format!("{}/", folder.path().display());
        drop(folder);
        let last = match built.map(|image| image.id()).map_err(|error| format!("{error:#}").replace(&top, ""))
        {
            Ok(id) if is_quiet => vec![json!({ "stream": format!("{id}\n") })],
            Ok(id) => [
                json!({ "aux": { "ID": id } }),
                json!({ "stream": format!("Successfully built {}\n", &id[7..19]) }),
            ]
            .into_iter()
            .chain(
                tags.iter()
                    .map(|tag| json!({ "stream": format!("Successfully tagged {}\n", familiar(tag)) })),
            )
            .collect(),
            Err(message) => vec![json!({ "errorDetail": { "message": message }, "error": message })],
        };
        last.into_iter().try_for_each(|message| queue.send(message))
    });
    // When the client hangs up, this is dropped, and that stops the build.
    streamed(
        "application/json",
        stream::unfold((lines, stop), async |(mut lines, stop)| {
            Some((Ok(lines.recv().await?), (lines, stop)))
        }),
    )
}

pub async fn commit(account: Arc<Account>, query: Query, body: Body) -> Reply {
    let container = account.container(query.get("container").unwrap_or_default())?;
    let given = read_config(read_json(body).await?)?.program;
    let changes = Vec::from_iter(query.all("changes")).join("\n");
    let tags = Vec::from_iter(tag_in(&query, "repo")?);
    let options = SnapshotOptions {
        name: Some(random().map_err(DockerError::internal)?),
        tags: if changes.is_empty() { tags.clone() } else { Vec::new() },
        config: Some(json!(merge(given, container.record.config.program.clone()))),
        leave_out: container.record.volumes()?.into_iter().map(Into::into).collect(),
        notes: ["author", "comment"]
            .into_iter()
            .filter_map(|name| Some((name.into(), query.get(name)?.into())))
            .collect(),
        ..SnapshotOptions::default()
    };
    let session = &container.session;
    let options = &options;
    let save = async |client: Client| client.snapshot_session(session, options).await;
    // Only a stopped container needs room, so a running one does not wait behind others.
    let saved = if container.now().is_up() {
        save(account.daemon.client().await?).await
    } else {
        account.daemon.with_room(save).await
    };
    let mut image = Image(saved?);
    if !changes.is_empty() {
        let base = image.snapshot.clone();
        let builder = account.clone();
        let text = format!("FROM {base}\n{changes}\n");
        let changed = tokio::task::spawn_blocking(move || {
            let folder = Folder::new()?;
            let file = folder.0.path().join("changes");
            fs::write(&file, text)?;
            Job { tags, ..Job::default() }.carry_out(
                &builder,
                &Project::sent(&file, &folder.path(), BTreeMap::new(), None)?,
                |_| {},
            )
        });
        let changed = changed.await?;
        account.daemon.client().await?.remove_snapshot(&base).await?;
        image = changed.map_err(DockerError::invalid)?;
    }
    created(json!({ "Id": image.id() }))
}
