//! What a run has used of the network, and the caps on it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::config::network::{Destination, Network};
use crate::protocol::NetworkUse;
use crate::server::util::lock;

const MAX_DENIED: usize = 8;

#[derive(Debug, Default)]
pub struct Usage {
    destinations: BTreeMap<Destination, NetworkUse>,
    connections: u64,
    bytes: u64,
    /// The configuration keys of the caps that were reached.
    pub caps_hit: BTreeSet<&'static str>,
    /// Some of the names and destinations that the router has turned away. It cannot tell the program why.
    pub denied: BTreeSet<String>,
}

impl Usage {
    pub fn into_list(self) -> Vec<NetworkUse> {
        let named = |(to, used): (Destination, _)| NetworkUse { destination: to.to_string(), ..used };
        self.destinations.into_iter().map(named).collect()
    }
}

#[derive(Clone)]
pub struct Ledger {
    caps: Arc<Network>,
    usage: Arc<Mutex<Usage>>,
}

impl Ledger {
    pub fn new(caps: Arc<Network>) -> Self {
        Self { caps, usage: Arc::default() }
    }

    /// Starts the count again, for a session's next run.
    pub fn take(&self) -> Usage {
        std::mem::take(&mut lock(&self.usage))
    }

    pub fn denied(&self) -> Vec<String> {
        lock(&self.usage).denied.iter().cloned().collect()
    }

    pub fn deny(&self, what: impl ToString) {
        let denied = &mut lock(&self.usage).denied;
        if denied.len() < MAX_DENIED {
            denied.insert(what.to_string());
        }
    }

    /// Counts a connection that is about to be tried.
    pub fn admit(&self) -> io::Result<()> {
        self.room(1)?;
        let mut usage = lock(&self.usage);
        if usage.connections >= self.caps.connections.get() {
            usage.caps_hit.insert("network.connections");
            return Err(io::Error::other(format!(
                "the run has made its {} connections",
                self.caps.connections
            )));
        }
        usage.connections += 1;
        Ok(())
    }

    /// How many of `wanted` bytes may still pass.
    fn room(&self, wanted: usize) -> io::Result<usize> {
        let mut usage = lock(&self.usage);
        match self.caps.transfer_mb.get().saturating_mul(1 << 20).saturating_sub(usage.bytes) {
            0 => {
                usage.caps_hit.insert("network.transfer_mb");
                Err(io::Error::other(format!("the run has moved its {} MiB", self.caps.transfer_mb)))
            }
            left => Ok(left.min(wanted as u64) as usize),
        }
    }

    pub fn meter(&self, stream: TcpStream, destination: Destination) -> Metered {
        lock(&self.usage).destinations.entry(destination.clone()).or_default().connections += 1;
        Metered { stream, destination, ledger: self.clone() }
    }
}

/// A connection to a destination. It fails once the run's bytes are used up.
pub struct Metered {
    stream: TcpStream,
    destination: Destination,
    ledger: Ledger,
}

impl Metered {
    pub fn address(&self) -> Option<IpAddr> {
        self.stream.peer_addr().ok().map(|address| address.ip())
    }

    fn count(&self, sent: usize, received: usize) {
        let mut usage = lock(&self.ledger.usage);
        usage.bytes += (sent + received) as u64;
        let used = usage.destinations.entry(self.destination.clone()).or_default();
        used.sent_bytes += sent as u64;
        used.received_bytes += received as u64;
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let room = self.ledger.room(buffer.remaining().min(64 << 10))?;
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(room));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let length = part.filled().len();
        buffer.advance(length);
        self.count(0, length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let room = self.ledger.room(data.len())?;
        let length = ready!(Pin::new(&mut self.stream).poll_write(context, &data[..room]))?;
        self.count(length, 0);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
