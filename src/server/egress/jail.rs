//! What the proxy needs of the jail's init: to stop the run, and to reach the jail's own servers.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::config::network::{Destination, Host};
use crate::ipc::channel::Channel;
use crate::ipc::init::{Attempt, FromProxy};
use crate::ipc::layout::PROXY;
use crate::server::async_channel::AsyncChannel;
use crate::server::loopback;

pub struct Jail(Arc<Mutex<AsyncChannel>>);

impl Jail {
    pub fn new(init: OwnedFd) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(AsyncChannel::new(Channel::from(init).limited(0))?))))
    }

    async fn ask(&self, question: FromProxy) -> io::Result<Vec<OwnedFd>> {
        let init = self.0.clone().lock_owned().await;
        // Apart from the caller, which may be dropped: the next question must not get this answer.
        let exchange = tokio::spawn(async move {
            init.send(&question, &[]).await?;
            Ok(init.receive::<()>().await?.1)
        });
        exchange.await?
    }

    /// Returns once init has stopped the run, so that the program never sees an answer. An audit goes on.
    pub async fn report(&self, attempt: Attempt) {
        let _ = self.ask(FromProxy::Attempt(attempt)).await;
    }

    /// Connects to a port of the jail's own loopback, or of its own address. `None` means that nothing there serves it.
    pub async fn connect(&self, to: &Destination) -> io::Result<Option<TcpStream>> {
        let addresses: Vec<IpAddr> = match to.host {
            _ if to.port == PROXY.port() => vec![],
            Host::Address(address) => vec![address],
            Host::Name(_) => loopback::LOCALHOST.into(),
        };
        for address in addresses {
            let socket = match self.ask(FromProxy::Socket { ipv6: address.is_ipv6() }).await?.pop() {
                Some(socket) => socket,
                None if address.is_ipv6() => continue,
                None => return Err(io::Error::other("the jail cannot make a socket")),
            };
            if let Some(stream) = loopback::connect(socket, address, to.port).await? {
                return Ok(Some(stream));
            }
        }
        Ok(None)
    }
}
