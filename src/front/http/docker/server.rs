//! Docker's socket, and who is at the other end of each connection.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio::sync::{Mutex, Semaphore};

use super::account::Account;
use super::daemon::{Daemon, Settings};
use super::error::DockerError;
use super::hijack::Socket;
use super::routes::route;
use super::system::API_VERSION;
use crate::client::{Client, Endpoint};
use crate::protocol::tenant::name_for_user;

const MOST_CONNECTIONS: u32 = 4096;

/// Dropping it removes the socket. Containers go on without it.
pub struct Server {
    path: PathBuf,
    listener: UnixListener,
    users: Arc<Users>,
}

struct Users {
    settings: Settings,
    accounts: Mutex<HashMap<u32, Arc<Account>>>,
}

impl Server {
    /// Only this user, root and the members of `group` can connect.
    pub fn bind(path: &Path, group: Option<&str>, settings: Settings) -> Result<Self> {
        let group = group.map(crate::config::find_socket_group).transpose()?;
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            ensure!(
                std::os::unix::net::UnixStream::connect(path).is_err(),
                "something listens there already"
            );
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        // The file takes this mode as it is made.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket.bind(path)?;
        let users = Arc::new(Users { settings, accounts: Mutex::default() });
        let server = Self { path: path.into(), listener: socket.listen(MOST_CONNECTIONS)?, users };
        if let Some(group) = group {
            std::os::unix::fs::chown(path, None, Some(group.gid.as_raw()))
                .context("cannot give it to that group")?;
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
        }
        Ok(server)
    }

    pub async fn serve(&self) {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS as usize));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let users = self.users.clone();
            tokio::spawn(async move {
                let _ = converse(users, stream).await;
                drop(place);
            });
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Users {
    /// The gateway's own user is itself to the daemon, and for any other it acts.
    async fn account(&self, uid: u32) -> Result<Arc<Account>, DockerError> {
        let mut accounts = self.accounts.lock().await;
        if let Some(known) = accounts.get(&uid) {
            return Ok(known.clone());
        }
        let socket = self.settings.socket.clone();
        let is_own = uid == geteuid().as_raw();
        let endpoint = if is_own {
            Endpoint::Socket(socket.clone())
        } else {
            Endpoint::ActingFor(socket.clone(), name_for_user(uid))
        };
        let daemon = Daemon::connect(self.settings.clone(), uid, endpoint).await?;
        if !is_own
            && daemon.connected().await?.info.tenant
                == Client::connect(socket).await?.quick_info().await?.tenant
        {
            let message = "this gateway serves only its own user, since the daemon does not let it act for others; see server.gateway_user";
            return Err(DockerError::new(StatusCode::FORBIDDEN, message));
        }
        let account = Arc::new(Account::load(daemon).await?);
        Ok(accounts.entry(uid).or_insert(account).clone())
    }
}

async fn converse(users: Arc<Users>, stream: UnixStream) -> Result<()> {
    let uid = stream.peer_cred()?.uid();
    let socket = Socket(stream.as_fd().try_clone_to_owned()?.into());
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(socket.clone());
        let users = users.clone();
        async move {
            // An account that is half loaded would follow its containers twice.
            let account = tokio::spawn(async move { users.account(uid).await });
            let reply = async { route(account.await??, request.map(Body::new)).await };
            let mut response = reply.await.unwrap_or_else(IntoResponse::into_response);
            for (name, value) in [
                ("api-version", API_VERSION),
                ("ostype", "linux"),
                ("builder-version", "1"),
                ("server", "nscell"),
            ] {
                response.headers_mut().insert(name, HeaderValue::from_static(value));
            }
            Ok::<_, std::convert::Infallible>(response)
        }
    });
    Ok(http1::Builder::new()
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await?)
}
