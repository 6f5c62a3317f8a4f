//! Published ports. They listen on loopback, and only the container's user and root get through.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::container::Container;
use super::error::DockerError;
use crate::front::http::local_users::peer;
use crate::front::http::server::listen;

const CHUNK_BYTES: usize = 64 << 10;
/// For each port. A session takes no more, and further ones wait.
const MOST_CONNECTIONS: usize = 256;
const FIRST_USERS_PORT: u16 = 1024;

/// Each with the container's port.
#[derive(Default)]
pub struct Listeners(Vec<(u16, TcpListener)>);

impl Listeners {
    pub fn bind(ports: &[(u16, u16)], uid: u32) -> Result<Self, DockerError> {
        let bind = |&(inner, outer): &(u16, u16)| {
            if (1..FIRST_USERS_PORT).contains(&outer) && uid != 0 {
                return Err(DockerError::invalid(format_args!("only root may publish the port {outer}")));
            }
            let failed = |error: std::io::Error| match error.kind() {
                // Clients know these words, and try another port.
                std::io::ErrorKind::AddrInUse => DockerError::internal(format_args!(
                    "Bind for 127.0.0.1:{outer} failed: port is already allocated"
                )),
                _ => DockerError::internal(format_args!("cannot listen on 127.0.0.1:{outer}: {error}")),
            };
            Ok((inner, listen((Ipv4Addr::LOCALHOST, outer).into()).map_err(failed)?))
        };
        ports.iter().map(bind).collect::<Result<_, _>>().map(Self)
    }

    pub fn ports(&self) -> Vec<(u16, u16)> {
        self.0
            .iter()
            .filter_map(|(inner, listener)| Some((*inner, listener.local_addr().ok()?.port())))
            .collect()
    }

    pub async fn serve<T>(&self, container: &Arc<Container>) -> T {
        join_all(self.0.iter().map(|(port, listener)| accept(container, *port, listener))).await;
        std::future::pending().await
    }
}

async fn accept(container: &Arc<Container>, port: u16, listener: &TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    // Its last bytes are passed on even if the container ends first.
                    connections.spawn(tokio::spawn(carry(container.clone(), port, stream)));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
}

async fn carry(container: Arc<Container>, port: u16, mut stream: TcpStream) -> Option<()> {
    peer::owner(&stream).await.filter(|uid| uid.is_root() || uid.as_raw() == container.daemon.uid)?;
    let (_visit, _) = (container.visit(), stream.set_nodelay(true));
    let mut port =
        container.daemon.own_client().await.ok()?.connect_port(&container.session, port).await.ok()?;
    let ((mut from_client, mut to_client), input) = (stream.split(), port.input());
    let inward = async {
        let mut buffer = vec![0; CHUNK_BYTES];
        // A program that has stopped reading may still answer.
        while let Ok(length) = from_client.read(&mut buffer).await {
            if input.write(&buffer[..length], length == 0).await.is_err() || length == 0 {
                return std::future::pending().await;
            }
        }
        None
    };
    let outward = async {
        while let Some(data) = port.read().await.ok()? {
            to_client.write_all(&data).await.ok()?;
        }
        to_client.shutdown().await.ok()
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}
