//! `nscell snapshots`: those of the caller's tenant.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::HumanBytes;

use super::connect::Connect;
use super::env_build::Build;
use super::status::{columns, duration};
use crate::client::{Client, Endpoint};
use crate::config::reference::Reference;
use crate::front::clock::now_ms;
use crate::front::images::credentials;
use crate::front::images::dockerfile::{self, InSnapshots};
use crate::protocol::{SnapshotInfo, SnapshotOptions};

#[derive(clap::Args)]
#[command(mut_arg("socket", |socket| socket.global(true)))]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
    /// For the operator: act for a gateway's key of this name, or for a user as uid:NUMBER
    #[arg(long, value_name = "NAME", global = true)]
    tenant: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Save a system session's files, and print the snapshot's name
    Create { session: String, name: Option<String> },
    /// Pull an image unless it is there, and print its snapshot's name
    Pull {
        image: String,
        /// Ask the registry even if the image is there
        #[arg(long)]
        always: bool,
    },
    /// Load the images of an archive, such as `docker save` writes, and print their snapshots' names
    Load { file: PathBuf },
    /// Build a Dockerfile without any privilege, and print its snapshot's name
    #[command(mut_arg("dockerfile", |it| it.required(true)))]
    Build {
        /// A tag for the image; may be repeated. Without one, it may be removed when the build cache needs room
        #[arg(long)]
        tag: Vec<String>,
        #[command(flatten)]
        build: Build,
    },
    /// Write one as an OCI archive, for `nscell env create --image` or `docker load` on another host
    Export { name: String, file: PathBuf },
    /// Remove snapshots; sessions and snapshots that were made from them keep their files
    Remove {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let endpoint = match args.tenant {
        Some(name) => Endpoint::ActingFor(args.connect.socket()?, name),
        None => args.connect.endpoint(),
    };
    if let Some(Action::Build { tag, build }) = args.action {
        return tokio::task::spawn_blocking(move || build_image(endpoint, &build, &tag))
            .await?
            .map(|()| ExitCode::SUCCESS);
    }
    let client = Client::connect_to(&endpoint).await?;
    let done = carry_out(&client, args.action, args.json).await;
    client.close().await;
    done.map(|()| ExitCode::SUCCESS)
}

fn build_image(endpoint: Endpoint, build: &Build, tags: &[String]) -> Result<()> {
    let Some(project) = build.project()?.filter(|_| !build.check) else { return build.show_plan() };
    let sessions = build.sessions(Some(endpoint));
    let mut backend = InSnapshots {
        sessions: &sessions,
        uses_cache: !build.no_cache,
        pulls: false,
        login: &credentials::find,
        steps: Vec::new(),
    };
    let (files, image) = dockerfile::build(&project, &mut backend, &sessions)?;
    Ok(writeln!(std::io::stdout(), "{}", backend.finish(files, image.config(), tags)?.snapshot)?)
}

async fn pull(client: &Client, image: &str, always: bool) -> Result<SnapshotInfo> {
    if let Some(found) = client.list_images(Some(image)).await?.pop().filter(|_| !always) {
        return Ok(found);
    }
    let login = credentials::find(&Reference::parse(image)?)?;
    let login = login.as_ref().map(|login| (login.username.as_str(), login.password.as_str()));
    client.pull_snapshot(image, None, login).await.with_context(|| format!("cannot pull {image}"))
}

async fn carry_out(client: &Client, action: Option<Action>, json: bool) -> Result<()> {
    match action {
        Some(Action::Create { session, name }) => {
            println!(
                "{}",
                client
                    .snapshot_session(&session, &SnapshotOptions { name, ..SnapshotOptions::default() })
                    .await?
                    .snapshot
            )
        }
        Some(Action::Pull { image, always }) => println!("{}", pull(client, &image, always).await?.snapshot),
        Some(Action::Load { file }) => {
            let cannot_read = || format!("cannot read {}", file.display());
            let archive = File::open(&file).with_context(cannot_read)?;
            let loaded = client.load_snapshots()?.send(archive).await?.with_context(cannot_read)?;
            loaded.snapshots.iter().for_each(|each| println!("{}", each.snapshot));
        }
        Some(Action::Export { name, file }) => {
            let cannot_write = || format!("cannot write {}", file.display());
            if file.metadata().is_ok_and(|found| !found.is_file()) {
                let stream = File::options().write(true).open(&file).with_context(cannot_write)?;
                return client.export_snapshot(&name, &[])?.save(stream).await?.with_context(cannot_write);
            }
            // A failure leaves an earlier file as it was, and a link stays a link.
            let target = file.canonicalize().or_else(|_| std::path::absolute(&file))?;
            let mut draft =
                tempfile::NamedTempFile::new_in(target.with_file_name("")).with_context(cannot_write)?;
            client.export_snapshot(&name, &[])?.save(&mut draft).await?.with_context(cannot_write)?;
            draft.persist(&target).with_context(cannot_write)?;
        }
        Some(Action::Remove { names }) => {
            for name in names {
                client.remove_snapshot(&name).await?;
            }
        }
        Some(Action::Build { .. }) | None => {
            let snapshots = client.list_snapshots(None).await?;
            let text = if json { serde_json::to_string(&snapshots)? } else { table(&snapshots) };
            writeln!(std::io::stdout(), "{text}")?;
        }
    }
    Ok(())
}

fn table(snapshots: &[SnapshotInfo]) -> String {
    let row = |each: &SnapshotInfo| {
        [
            each.snapshot.clone(),
            duration(now_ms().saturating_sub(each.created_ms)),
            HumanBytes(each.bytes).to_string(),
            each.tags.join(" "),
        ]
    };
    columns(
        [["NAME", "AGE", "SIZE", "TAGS"].map(String::from)]
            .into_iter()
            .chain(snapshots.iter().map(row))
            .collect(),
    )
}
