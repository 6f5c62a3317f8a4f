//! A gateway without keys serves the users of its own machine who could also connect to the daemon's socket.

pub mod peer;
mod permissions;

use std::path::PathBuf;
use std::sync::Arc;

use nix::unistd::{Uid, User, geteuid};
use tokio::net::TcpStream;

use permissions::SocketPermissions;

pub struct LocalUsers {
    socket: Arc<SocketPermissions>,
}

/// The user who holds the other end of a connection, or why that connection is refused.
pub type Visitor = Result<Uid, String>;

impl LocalUsers {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket: SocketPermissions::new(socket).into() }
    }

    pub async fn identify(&self, stream: &TcpStream) -> Visitor {
        let unknown = "the gateway cannot tell which user has connected; start it with a token";
        let uid = peer::owner(stream).await.ok_or(unknown)?;
        if uid == geteuid() || uid.is_root() {
            return Ok(uid);
        }
        // The user database may be on the network.
        let socket = self.socket.clone();
        let check = move || {
            let user = User::from_uid(uid).ok().flatten();
            if socket.admit(uid, user.as_ref()) {
                return Ok(uid);
            }
            let name = user.map_or(uid.to_string(), |user| user.name);
            Err(format!(
                "the user {name} may not use the daemon's socket, and so not this gateway; join the socket's \
                 group (`sudo usermod -aG nscell {name}`), or start the gateway with a token"
            ))
        };
        tokio::task::spawn_blocking(check).await.map_err(|_| unknown)?
    }
}
