//! `nscell env`: creates, lists, removes and prunes environments, and has the daemon follow.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, User, setgroups, setresgid, setresuid};

use super::connect::Connect;
use super::env_build::Build;
use super::env_list::list;
use crate::archive::extract::Allowance;
use crate::client::{Client, Endpoint, Error};
use crate::config::Config;
use crate::config::environment::{self, Record, is_name};
use crate::config::storage::{Image, Storage};
use crate::front::environments::{Store, Wanted, Workshop, from_conda, from_pypi};
use crate::front::images::dockerfile::{self, InStore};
use crate::front::images::usage::{Prune, prune};
use crate::front::images::{self, records};
use crate::host::OWNER;
use crate::languages::command::is_variable;

/// How often and how long `remove` waits for the daemon to let go of the files.
const RELEASE_CHECKS: u32 = 20;
const RELEASE_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The daemon to tell [default: $NSCELL_SOCKET, then the configuration's, then /run/nscell/nscell.sock]
    #[arg(long, value_name = "PATH", global = true)]
    socket: Option<PathBuf>,
    /// The configuration that names environments.dir and storage.dir [default: the daemon's]
    #[arg(long, value_name = "FILE", env = "NSCELL_CONFIG", global = true)]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make an environment from PyPI, conda-forge, an image or a Dockerfile
    Create(Box<Create>),
    /// Show the environments, with the disk that each has to itself and that it shares
    List {
        /// Print an array, with every package of each
        #[arg(long)]
        json: bool,
    },
    /// Remove an environment; open sessions keep it until they end
    Remove { name: String },
    /// Delete the layers and build steps that no environment and no session uses
    Prune,
}

#[derive(clap::Args)]
#[command(mut_arg("dockerfile", |it| it.conflicts_with_all(["packages", "python", "requirements", "conda", "image"])))]
struct Create {
    name: String,
    /// Packages, as pip or conda names them
    #[arg(value_name = "PACKAGE")]
    packages: Vec<String>,
    /// A version such as 3.14, or an interpreter's path [default: the system's]
    #[arg(long, value_name = "VERSION")]
    python: Option<String>,
    /// A file that lists packages; may be repeated
    #[arg(short, long = "requirement", value_name = "FILE")]
    requirements: Vec<PathBuf>,
    /// Take the packages from conda-forge
    #[arg(long)]
    conda: bool,
    /// Take an OCI image, from a registry or an archive
    #[arg(long, value_name = "REFERENCE", conflicts_with_all = ["packages", "python", "requirements", "conda"])]
    image: Option<String>,
    /// The most that the new layers of an image may hold, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 65_536)]
    max_mb: u64,
    /// The most files and folders that they may have
    #[arg(long, value_name = "COUNT", default_value_t = 2_000_000)]
    max_files: u64,
    /// Keep an image's Python warm. Its start-up code then runs outside a jail, so trust it as the configuration
    #[arg(long)]
    warm: bool,
    /// The modules that a warm Python imports ahead, lightest first [default: numpy, pandas and the like]
    #[arg(long, value_name = "MODULES", value_delimiter = ',')]
    preload: Option<Vec<String>>,
    /// A variable for every program; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    build: Build,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, value)| is_variable(name, value)).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// A running daemon that keeps its environments in the store.
struct Daemon {
    socket: PathBuf,
    owner: Uid,
}

pub fn main(args: Args) -> Result<ExitCode> {
    std::sync::LazyLock::force(&OWNER);
    umask(Mode::from_bits_truncate(0o022));
    if let Action::Create(options) = &args.action
        && options.build.check
    {
        return options.build.show_plan().map(|()| ExitCode::SUCCESS);
    }
    let (store, storage, daemon) = find(&args)?;
    let daemon = daemon.as_ref();
    if !matches!(args.action, Action::List { .. }) {
        become_owner(daemon)?;
    }
    match args.action {
        Action::Create(options) if options.image.is_some() || options.build.dockerfile.is_some() => {
            create_image(&store, &storage, daemon, *options)?
        }
        Action::Create(options) => create(&store, &storage, daemon, *options)?,
        Action::List { json } => list(&store.dir, &storage, json)?,
        Action::Remove { name } if is_name(&name) && storage.image_file(&name).exists() => {
            remove_image(&storage, &name)?
        }
        Action::Remove { name } => remove(&store, daemon, &name)?,
        Action::Prune => {
            store.sweep();
            images::enter_user_namespace()?;
            let pruned = prune(&storage, Prune::Thoroughly)?;
            println!("Freed {}", HumanBytes(pruned.bytes));
            if pruned.is_held_up {
                eprintln!("nscell: runs or sessions still use the layers of a removed image");
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Talks to a daemon on this thread, since the installers are forked from this process.
fn ask<T>(socket: &Path, question: impl AsyncFnOnce(&Client) -> Result<T, Error>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(async { question(&Client::connect(socket).await?).await })?)
}

fn find(args: &Args) -> Result<(Store, Storage, Option<Daemon>)> {
    let config = Config::load(args.config.as_deref())?;
    let from_env = std::env::var_os("NSCELL_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
    let configured =
        config.environments.dir.clone().or_else(environment::default_dir).zip(config.storage_dir());
    let named = args.socket.clone().or(from_env).or(config.server.socket);
    let mut found = None;
    if let Some(socket) = (Connect { socket: named.clone() }).found_socket()? {
        match ask(&socket, async |client| client.quick_info().await) {
            Ok(info) => {
                let dirs = info
                    .environments_dir
                    .map(PathBuf::from)
                    .zip(info.storage_dir.map(PathBuf::from))
                    .context(
                        "the daemon has no folder for environments, or is older than this command; \
                     set environments.dir, and restart it",
                    )?;
                found = Some((dirs, Daemon { socket, owner: info.owner_uid.into() }));
            }
            // Without the daemon's word, only a configuration says where its environments are.
            Err(error) if args.config.is_none() && named.is_some() => return Err(error),
            Err(error) => eprintln!("nscell: warning: {error}"),
        }
    }
    let (dirs, daemon) = match found {
        Some((dirs, daemon)) if args.config.is_none() => (Some(dirs), Some(daemon)),
        Some((dirs, daemon)) if named.is_some() || configured.as_ref() == Some(&dirs) => {
            (configured, Some(daemon))
        }
        _ => (configured, None),
    };
    let (dir, storage) = dirs.context("there is no home to keep environments in; set environments.dir")?;
    Ok((Store { dir }, Storage::new(&storage), daemon))
}

/// Root takes the place of a daemon's owner, whose folder it is.
fn become_owner(daemon: Option<&Daemon>) -> Result<()> {
    let Some(owner) = daemon.map(|daemon| daemon.owner).filter(|owner| *owner != *OWNER) else {
        return Ok(());
    };
    ensure!(
        OWNER.is_root(),
        "only root or the user who started the daemon may change its environments; try sudo"
    );
    let gid = User::from_uid(owner)?.map_or(Gid::from_raw(owner.as_raw()), |user| user.gid);
    setgroups(&[]).and_then(|()| setresgid(gid, gid, gid)).and_then(|()| setresuid(owner, owner, owner))?;
    // The change of user cleared it, and a child could not write its id maps.
    Ok(nix::sys::prctl::set_dumpable(true)?)
}

fn reload(daemon: Option<&Daemon>) -> Result<()> {
    daemon.map_or(Ok(()), |daemon| ask(&daemon.socket, async |client| client.reload().await.map(drop)))
}

impl Create {
    /// What the options change about an environment of any kind.
    fn apply(&self, record: &mut Record) {
        record.warm |= self.warm;
        record.preload = self.preload.clone().unwrap_or(std::mem::take(&mut record.preload));
        record.env.extend(self.env.clone());
    }
}

fn create(store: &Store, storage: &Storage, daemon: Option<&Daemon>, options: Create) -> Result<()> {
    let Create { name, packages, python, requirements, .. } = &options;
    ensure!(!storage.image_file(name).exists(), records::exists(name));
    let wanted =
        Wanted { python: python.clone(), requirements: requirements.clone(), packages: packages.clone() };
    let record = store.create(name, |files| {
        let mut workshop = Workshop::new(files)?;
        let mut record = if options.conda { from_conda } else { from_pypi }(&mut workshop, &wanted)?;
        workshop.clear()?;
        options.apply(&mut record);
        Ok(record)
    })?;
    if let Err(error) = reload(daemon) {
        store.remove(name)?;
        store.sweep();
        return Err(error.context("the daemon did not take the environment, so it is not kept"));
    }
    announce(name, &record, daemon);
    Ok(())
}

fn create_image(store: &Store, storage: &Storage, daemon: Option<&Daemon>, options: Create) -> Result<()> {
    let Create { name, build, .. } = &options;
    let source = options.image.clone().or(build.dockerfile.as_ref().map(|file| file.display().to_string()));
    let source = source.unwrap_or_default();
    let project = build.project()?;
    ensure!(!store.folder(name)?.exists(), records::exists(name));
    images::enter_user_namespace()?;
    let allowance = Allowance { bytes: options.max_mb.saturating_mul(1 << 20), entries: options.max_files };
    let sessions = build.sessions(daemon.map(|daemon| Endpoint::Socket(daemon.socket.clone())));
    let make = |layers: &mut _| match &project {
        Some(project) => {
            let uses_cache = !build.no_cache;
            let environments = &store.dir;
            let mut backend = InStore { store: layers, sessions: &sessions, uses_cache, environments };
            let (layers, image) =
                dockerfile::build(project, &mut backend, &sessions).context(source.clone())?;
            Ok(Image { layers, ..image })
        }
        None => images::import(layers, &source),
    };
    let created = images::create(storage, name, allowance, make, |image| {
        image.plain.asked = vec![source.clone()];
        image.env.extend(options.env.clone());
        options.apply(&mut image.plain);
    });
    let image = created.inspect_err(|_| sessions.close_all())?;
    // A daemon reads an image's record when it is used. Only one that is older than the store itself must be told.
    let sees = async |client: &Client| {
        Ok(client.quick_info().await?.environments.iter().any(|each| each.name == *name))
    };
    if let Some(told) = daemon
        && let Err(error) =
            ask(&told.socket, sees).and_then(|sees| if sees { Ok(()) } else { reload(daemon) })
    {
        records::remove(storage, name)?;
        prune(storage, Prune::Lightly)?;
        return Err(error.context("the daemon did not take the environment, so it is not kept"));
    }
    announce(name, &image.plain, daemon);
    Ok(())
}

fn announce(name: &str, record: &Record, daemon: Option<&Daemon>) {
    let contents = record.describe(name).contents();
    println!("Created {name}{}{contents}", if contents.is_empty() { "" } else { ": " });
    if daemon.is_none() {
        eprintln!("nscell: no daemon was told; one that is running finds it after `nscell reload`");
    }
}

fn remove(store: &Store, daemon: Option<&Daemon>, name: &str) -> Result<()> {
    let aside = store.remove(name)?;
    if let Err(error) = reload(daemon) {
        std::fs::rename(&aside, store.dir.join(name))?;
        return Err(error.context("the daemon did not let go of the environment, so it is kept"));
    }
    let is_gone = (0..RELEASE_CHECKS).any(|attempt| {
        std::thread::sleep(RELEASE_PAUSE * attempt.min(1));
        store.sweep();
        !aside.exists()
    });
    println!("Removed {name}");
    if !is_gone {
        eprintln!(
            "nscell: older runs or sessions may need its files; `nscell env prune` deletes them afterwards"
        );
    }
    Ok(())
}

fn remove_image(storage: &Storage, name: &str) -> Result<()> {
    images::enter_user_namespace()?;
    records::remove(storage, name)?;
    println!("Removed {name}");
    for attempt in 0..RELEASE_CHECKS {
        std::thread::sleep(RELEASE_PAUSE * attempt.min(1));
        match prune(storage, Prune::Lightly) {
            Ok(pruned) if pruned.is_held_up => {}
            Ok(_) => return Ok(()),
            Err(error) => {
                eprintln!("nscell: warning: {error:#}");
                return Ok(());
            }
        }
    }
    eprintln!(
        "nscell: runs, sessions or other commands may need its files; `nscell env prune` deletes them afterwards"
    );
    Ok(())
}
