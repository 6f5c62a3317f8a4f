//! `nscell gateway`: the HTTP front end.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};

use super::connect::Target;
use super::files;
use crate::front::http::{self, Access, Common, KeysFile, LocalUsers, docker};

#[derive(clap::Args)]
pub struct Args {
    /// HOST:PORT, or a port on loopback, where it serves the users who may use the daemon's socket. Any other host needs a token or --no-auth
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = parse_address)]
    listen: SocketAddr,
    /// Callers must send this as a bearer token or as the start of the path. On the command line, other users can see it
    #[arg(long, env = "NSCELL_GATEWAY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Read the token from a file
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// A file of named keys, one tenant for each name. It is read again when it changes
    #[arg(long, value_name = "FILE", env = "NSCELL_GATEWAY_KEYS")]
    keys: Option<PathBuf>,
    /// Let anyone who can reach the address run code
    #[arg(long, conflicts_with_all = ["token", "token_file", "keys"])]
    no_auth: bool,
    /// Also serve Docker's Engine API on this Unix socket, for DOCKER_HOST=unix://PATH
    #[arg(long, value_name = "PATH", env = "NSCELL_GATEWAY_DOCKER")]
    docker: Option<PathBuf>,
    /// A group that may use that socket, each member with containers and images of their own [default: only this user]
    #[arg(long, value_name = "GROUP", env = "NSCELL_GATEWAY_DOCKER_GROUP")]
    docker_group: Option<String>,
    /// The memory of a container that asks for no limit, in MiB, and at most the daemon's ceiling
    #[arg(long, value_name = "MIB", env = "NSCELL_GATEWAY_DOCKER_MEMORY_MB", default_value_t = 2048)]
    docker_memory_mb: u64,
    /// Stop a container that no client has used, and that has computed nothing, for this long
    #[arg(long, value_name = "SECONDS", env = "NSCELL_GATEWAY_DOCKER_IDLE", default_value_t = 3600, value_parser = clap::value_parser!(u32).range(1..))]
    docker_idle: u32,
    #[command(flatten)]
    connect: Target,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "that name has no address".into())
}

impl Args {
    fn access(&self) -> Result<Access> {
        let token = self.token_file.as_deref().map(files::read_text).transpose()?.or(self.token.clone());
        let token = token.as_deref().map(Access::token).transpose()?;
        match self.keys.as_deref().map(KeysFile::open).transpose()? {
            named if named.is_some() || token.is_some() => Ok(Access::Keys { token, named }),
            _ if self.no_auth => Ok(Access::Anyone),
            _ if self.listen.ip().to_canonical().is_loopback() => {
                Ok(Access::Local(LocalUsers::new(self.connect.daemon.socket()?)))
            }
            _ => bail!(
                "{} is not a loopback address, so others could run code here; \
                 set a token with --token-file or NSCELL_GATEWAY_TOKEN, or pass --no-auth",
                self.listen
            ),
        }
    }
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let access = args.access()?;
    let socket = args.connect.daemon.socket()?;
    let tenants = http::connect(Common::new(socket.clone(), args.connect.environment, access)).await?;
    let listener = http::listen(args.listen).with_context(|| format!("cannot listen on {}", args.listen))?;
    let settings = docker::Settings {
        socket,
        memory_mb: args.docker_memory_mb,
        idle: Duration::from_secs(args.docker_idle.into()),
    };
    let bind = |path: PathBuf| {
        let server = docker::Server::bind(&path, args.docker_group.as_deref(), settings);
        let server = server.with_context(|| format!("cannot listen on {}", path.display()))?;
        anyhow::Ok((std::path::absolute(path)?, server))
    };
    let docker = args.docker.map(bind).transpose()?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Root has containers without any setting only at a gateway of its own.
    if nix::unistd::geteuid().is_root() && docker.is_none() {
        eprintln!(
            "nscell: warning: the gateway needs no privilege; run it as a user who may use the daemon's socket"
        );
    }
    eprintln!("nscell: gateway listening on http://{}", listener.local_addr()?);
    docker.iter().for_each(|(path, _)| {
        eprintln!("nscell: Docker's clients can use DOCKER_HOST=unix://{}", path.display())
    });
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(()) = OptionFuture::from(docker.as_ref().map(|(_, server)| server.serve())) => {}
        }
    };
    http::serve(listener, tenants, stop).await;
    Ok(ExitCode::SUCCESS)
}
