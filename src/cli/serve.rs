//! `nscell serve`: splits into the privileged half and the server.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use caps::CapSet;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use tracing::Level;

use crate::config::Config;
use crate::host::{self, Journal};
use crate::protocol::DEFAULT_SOCKET;
use crate::runtime::Catalog;
use crate::server::listener::{Entrance, clear_path};
use crate::spawner::Started;
use crate::spawner::cgroup::Tree;
use crate::{server, spawner, sys};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen [default: the configuration's, then $NSCELL_SOCKET, then /run/nscell/nscell.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The configuration [default: /etc/nscell/config.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "NSCELL_CONFIG")]
    config: Option<PathBuf>,
    /// The user that the server becomes [default: a uid that no account has]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Check the configuration and exit
    #[arg(long)]
    check: bool,
    /// Serve the one connection that is standard input
    #[arg(long, hide = true, conflicts_with_all = ["socket", "check"])]
    private: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    start_logging(args.private);
    if args.check {
        let catalog = Catalog::discover(&Config::load(args.config.as_deref())?)?;
        let names: Vec<&str> = catalog.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
        println!("The configuration is valid. Runtimes: {}", names.join(", "));
        return Ok(ExitCode::SUCCESS);
    }
    // Asked before privilege is dropped, since the answer depends on who starts the daemon.
    let advice = host::advice();
    let served = start(&args)
        .and_then(|(config, catalog, started, entrance)| server::serve(config, catalog, started, entrance))
        .map_err(|error| anyhow!("{error:#}{advice}"));
    match served {
        // Its client tells the user.
        Err(error) if args.private => {
            Entrance::private()?.report(&error);
            Ok(super::FAILED.into())
        }
        Err(error) if Journal::is_stderr() => {
            tracing::error!("{error}");
            Ok(super::FAILED.into())
        }
        other => other.map(|()| ExitCode::SUCCESS),
    }
}

fn start(args: &Args) -> Result<(Config, Catalog, Started, Entrance)> {
    let mut config = Config::load(args.config.as_deref())?;
    config.server.user = args.user.clone().or(config.server.user);
    let catalog = Catalog::discover(&config)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // Whoever started us may have ignored SIGCHLD, and then no child could be waited for.
    sys::process::reset_signal_action(libc::SIGCHLD);
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));

    let given = if args.private {
        Some(Entrance::private()?)
    } else {
        sys::fd::activation_socket()?.map(|fd| Entrance::Listener(UnixListener::from(fd)))
    };
    let from_env = || std::env::var_os("NSCELL_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = args
        .socket
        .clone()
        .or(config.server.socket.clone())
        .or_else(from_env)
        .unwrap_or(DEFAULT_SOCKET.into());
    let path = std::path::absolute(path)?;
    if given.is_none() {
        clear_path(&path)?;
    }

    host::secure_cgroup()?;
    let cgroups = Tree::create()?;
    let started = spawner::start(&config, &catalog, cgroups, given.is_none().then(|| path.clone()))?;
    let entrance = given.map_or_else(|| Entrance::bind(&path, &config.server), Ok)?;
    drop_privilege(started.server).context("cannot drop the server's privilege")?;
    Ok((config, catalog, started, entrance))
}

/// Before the first byte of a client's is read.
fn drop_privilege(user: Option<(Uid, Gid)>) -> Result<()> {
    if let Some((uid, gid)) = user {
        setgroups(&[])?;
        sys::misc::drop_bounding_set(None)?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    for set in [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted] {
        caps::clear(None, set)?;
    }
    prctl::set_no_new_privs()?;
    Ok(std::env::set_current_dir("/")?)
}

/// `NSCELL_LOG` names a level.
fn start_logging(private: bool) {
    let named = std::env::var("NSCELL_LOG").ok().and_then(|level| level.parse().ok());
    let level = named.unwrap_or(if private { Level::WARN } else { Level::INFO });
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    if Journal::is_stderr() {
        log.event_format(Journal).init()
    } else if private {
        log.without_time().init()
    } else {
        log.init()
    }
}
