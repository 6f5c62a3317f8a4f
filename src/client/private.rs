//! A daemon for one client. It has no socket file: it serves its standard input and ends when that closes.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;

use super::connection::Connection;
use super::{Client, Error};

impl Client {
    pub(crate) async fn start_private(binary: &Path, serve_args: &[&OsStr]) -> Result<Self, Error> {
        let spawn = || -> io::Result<Self> {
            let (ours, theirs) = UnixStream::pair()?;
            let daemon = tokio::process::Command::new(binary)
                .args(["serve", "--private"])
                .args(serve_args)
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                // Ctrl-C is the client's to handle.
                .process_group(0)
                .spawn()?;
            ours.set_nonblocking(true)?;
            Ok(Self { connection: Connection::new(tokio::net::UnixStream::from_std(ours)?, Some(daemon)) })
        };
        let failed = |cause: String| Error::Connect(format!("cannot start a private daemon: {cause}"));
        let client = spawn().map_err(|error| failed(format!("{}: {error}", binary.display())))?;
        if let Err(error) = client.quick_info().await {
            client.close().await;
            return Err(failed(error.to_string()));
        }
        Ok(client)
    }
}
