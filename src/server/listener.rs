//! Where connections come from: a socket of our own, systemd's, or the one client of a private daemon.

use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Group;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::{Daemon, connection};
use crate::config;
use crate::protocol::{ErrorReply, frame};

pub enum Entrance {
    Listener(UnixListener),
    Private(UnixStream),
}

/// Fails if `path` is in use, and removes a socket that a dead daemon left there.
pub fn clear_path(path: &Path) -> Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    if !metadata.file_type().is_socket() {
        bail!("{} exists and is not a socket", path.display());
    }
    match UnixStream::connect(path) {
        Ok(_) => bail!("another daemon is listening on {}", path.display()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", path.display()))
            }
            _ => Ok(()),
        },
        Err(error) => Err(error).with_context(|| format!("{} is in use", path.display())),
    }
}

impl Entrance {
    pub fn private() -> Result<Self> {
        Ok(Self::Private(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// Listens on `path`, which is never open to more users than `settings` say.
    pub fn bind(path: &Path, settings: &config::Server) -> Result<Self> {
        let group = settings.socket_group.as_ref().map(|name| {
            Group::from_name(name)?.with_context(|| format!("there is no group {name:?} for the socket"))
        });
        let group = group.transpose()?;
        let listen = || -> Result<UnixListener> {
            if let Some(folder) = path.parent() {
                fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
            }
            let usual = umask(Mode::from_bits_truncate(0o177));
            let listener = UnixListener::bind(path);
            umask(usual);
            let listener = listener?;
            std::os::unix::fs::lchown(path, None, group.as_ref().map(|group| group.gid.as_raw()))?;
            if let Some(mode) = settings.socket_mode.or(group.as_ref().map(|_| 0o660)) {
                fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
            }
            Ok(listener)
        };
        let listener = listen()
            .with_context(|| format!("cannot listen on {}; --socket names another place", path.display()))?;
        Ok(Self::Listener(listener))
    }

    /// Tells a private daemon's client why it cannot be served.
    pub fn report(&self, error: &anyhow::Error) {
        let reply =
            serde_json::json!({ "id": null, "error": ErrorReply::internal(format_args!("{error:#}")) });
        if let (Self::Private(stream), Ok(frame)) = (self, frame::encode(&reply)) {
            let _ = (&*stream).write_all(&frame);
        }
    }

    /// Returns only when a private daemon's client has gone.
    pub(super) async fn serve(self, daemon: &'static Daemon, connections: &TaskTracker) -> Result<()> {
        let listener = match self {
            Self::Listener(listener) => listener,
            Self::Private(stream) => {
                stream.set_nonblocking(true)?;
                return Ok(connections.spawn(connection::serve(daemon, stream.try_into()?)).await?);
            }
        };
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let runtimes: Vec<&str> =
            daemon.catalog.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
        tracing::info!(socket = ?listener.local_addr()?.as_pathname().unwrap_or("".as_ref()), cgroup = daemon.isolation.cgroup, runtimes = %runtimes.join(","), "listening");
        // Half of the descriptors stay free for jails. Further clients wait in the socket's backlog.
        let descriptors = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?.0;
        let room = Arc::new(Semaphore::new(
            daemon.config.server.connections.get().min(descriptors / 4).max(1) as usize,
        ));
        loop {
            let place = room.clone().acquire_owned().await?;
            match listener.accept().await {
                Ok((stream, _)) => drop(connections.spawn(async move {
                    connection::serve(daemon, stream).await;
                    drop(place);
                })),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}
