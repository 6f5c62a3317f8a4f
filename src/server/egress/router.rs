//! Lets a system session's programs reach what is granted without knowing of a proxy.
//!
//! No packet leaves the jail. The router reads each from the jail's network device, and writes it back addressed to a
//! socket that the server holds inside. So the kernel does all of TCP, and the server copies a stream as its proxy does.
//! Each destination has a made-up sender's address for that, by which the socket's replies find their way back.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etherparse::icmpv4::DestUnreachableHeader;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::either::Either;

use super::gate::{Gate, Listener, Unconnected};
use super::jail::Jail;
use super::names::{Names, Numbered};
use super::packets::{Device, Packet};
use crate::config::network::{Destination, Host};
use crate::ipc::layout::{MTU, NAME_SERVER, OWN_ADDRESS, ROUTED};
use crate::server::util::lock;

const FIRST_SENDER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const DNS: SocketAddrV4 = SocketAddrV4::new(NAME_SERVER, 53);
/// The kernel asks again for further ones.
const MAX_OPENING: usize = 1024;
/// Further ones wait.
const MAX_TO_PEERS: usize = 256;
const ACCEPT_PATIENCE: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 64 << 10;

struct Router {
    gate: Arc<Gate>,
    device: Device,
    /// Room for connections to the sessions of its groups.
    between_peers: Semaphore,
    /// The connections that are asked for and not accepted yet, by the address that they will come from.
    opening: Mutex<HashMap<SocketAddr, oneshot::Sender<TcpStream>>>,
}

pub fn start(gate: &Arc<Gate>, device: OwnedFd, socket: Listener) -> io::Result<()> {
    let router = Arc::new(Router {
        gate: gate.clone(),
        device: Device::new(device)?,
        between_peers: Semaphore::new(MAX_TO_PEERS),
        opening: Mutex::default(),
    });
    gate.spawn(router.clone().route());
    gate.spawn(async move {
        loop {
            let (client, address) = socket.accept().await;
            lock(&router.opening).remove(&address).map(|waiting| waiting.send(client));
        }
    });
    Ok(())
}

/// Not at its loopback, so a server that listens only there stays its own.
async fn connect_to_peer(peer: &Jail, port: u16) -> Result<TcpStream, Unconnected> {
    let connected = peer.connect(&Destination { host: Host::Address(OWN_ADDRESS.into()), port }).await;
    connected
        .and_then(|stream| stream.ok_or(io::ErrorKind::ConnectionRefused.into()))
        .map_err(Unconnected::Failed)
}

impl Router {
    async fn route(self: Arc<Self>) {
        let mut names = Names::new();
        let mut senders = Numbered::new(FIRST_SENDER);
        let mut buffer = vec![0; MTU.into()];
        while let Some(whole) = self.device.receive(&mut buffer).await {
            if let Some(packet) = Packet::parse(whole).filter(|packet| *packet.from.ip() == OWN_ADDRESS) {
                self.device.send(self.answer(&packet, &mut names, &mut senders));
            }
            // A flood of packets must not hold up other jails.
            tokio::task::consume_budget().await;
        }
    }

    /// The packet that goes back into the jail for this one.
    fn answer(
        self: &Arc<Self>,
        packet: &Packet,
        names: &mut Names,
        senders: &mut Numbered<SocketAddrV4>,
    ) -> Option<Vec<u8>> {
        let Packet { from, to, .. } = *packet;
        let as_sender = |address| SocketAddrV4::new(address, from.port());
        if packet.tcp.is_none() {
            return match to {
                DNS => packet.reply(&names.answer(&self.gate, packet.payload)?),
                _ => packet.refusal(DestUnreachableHeader::Port),
            };
        } else if from == ROUTED {
            return packet.readdressed(*senders.at(*to.ip())?, SocketAddrV4::new(OWN_ADDRESS, to.port()));
        } else if !packet.is_opening() {
            return packet.readdressed(as_sender(senders.address_of(&to)?), ROUTED);
        }
        let destination = Destination { host: names.host_at(*to.ip()), port: to.port() };
        let grants = &self.gate.grants;
        let Some(sender) = (grants.peer(&destination.host).is_some() || grants.cover(&destination))
            .then(|| senders.add(to))
            .flatten()
            .map(as_sender)
        else {
            self.gate.ledger.deny(destination);
            return packet.refusal(DestUnreachableHeader::Network);
        };
        let mut opening = lock(&self.opening);
        if opening.len() < MAX_OPENING && !opening.contains_key(&sender.into()) {
            let (waiting, accepted) = oneshot::channel();
            opening.insert(sender.into(), waiting);
            self.gate.spawn(self.clone().carry(packet.whole.into(), sender, destination, accepted));
        }
        None
    }

    /// Holds a connection's `first` packet until the destination has answered, so that a closed port looks closed.
    async fn carry(
        self: Arc<Self>,
        first: Vec<u8>,
        sender: SocketAddrV4,
        to: Destination,
        accepted: oneshot::Receiver<TcpStream>,
    ) -> Option<()> {
        let first = Packet::parse(&first)?;
        let peer = self.gate.grants.peer(&to.host);
        let _place =
            if peer.is_some() { &self.between_peers } else { &self.gate.places }.acquire().await.ok()?;
        let is_outside = peer.is_none();
        let revoked = async |address| {
            if is_outside {
                self.gate.grants.revoked(&to, address).await
            } else {
                std::future::pending().await
            }
        };
        let dialled = match peer {
            Some(peer) => connect_to_peer(&peer, to.port).await.map(Either::Right),
            None => tokio::select! {
                biased;
                () = revoked(None) => Err(Unconnected::Inner),
                dialled = self.gate.connect(&to) => dialled.map(Either::Left),
            },
        };
        let both = match dialled {
            Ok(upstream) => {
                self.device.send(first.readdressed(sender, ROUTED));
                let client = tokio::time::timeout(ACCEPT_PATIENCE, accepted).await;
                client.ok().and_then(Result::ok).zip(Some(upstream))
            }
            Err(why) => {
                self.device.send(first.refusal(self.explain(why, &to)));
                None
            }
        };
        let Some((mut client, mut upstream)) = both else {
            lock(&self.opening).remove(&sender.into());
            return None;
        };
        let address = if let Either::Left(outside) = &upstream { outside.address() } else { None };
        let copying =
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER_BYTES, BUFFER_BYTES);
        let is_whole = tokio::select! { copied = copying => copied.is_ok(), () = revoked(address) => false };
        // A reset keeps the program from taking a part for the whole.
        (!is_whole).then(|| _ = client.set_zero_linger())
    }

    fn explain(&self, why: Unconnected, to: &Destination) -> DestUnreachableHeader {
        match why {
            Unconnected::Failed(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                DestUnreachableHeader::Port
            }
            Unconnected::Failed(_) | Unconnected::Cap(_) => DestUnreachableHeader::Host,
            Unconnected::Inner => {
                self.gate.ledger.deny(format_args!("the address of {to}"));
                DestUnreachableHeader::Network
            }
        }
    }
}
