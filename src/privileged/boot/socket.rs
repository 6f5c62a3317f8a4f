//! The daemon's socket.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use nix::sys::stat::{Mode, umask};

use crate::config;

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

/// The first client of a private daemon.
pub fn standard_input() -> Result<UnixStream> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Listens on `path`, which is never open to more users than `settings` say.
pub fn bind(path: &Path, settings: &config::Server) -> Result<UnixListener> {
    let group = settings.find_socket_group()?;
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
    listen().with_context(|| format!("cannot listen on {}; --socket names another place", path.display()))
}
