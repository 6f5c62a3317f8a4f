//! The packets of a system session's network device. Only unfragmented IPv4 is read, with TCP or UDP in it.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Type, IpHeaders, NetHeaders, PacketBuilder, PacketBuilderStep, PacketHeaders, TcpHeader,
    TransportHeader,
};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{read, write};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const HOPS: u8 = 64;
/// An error quotes this much of the packet that caused it, which is enough for the longest headers.
const QUOTED_BYTES: usize = 120;

pub struct Packet<'a> {
    pub whole: &'a [u8],
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// Absent: it is UDP.
    pub tcp: Option<TcpHeader>,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(whole: &'a [u8]) -> Option<Self> {
        let PacketHeaders { net, transport, payload, .. } = PacketHeaders::from_ip_slice(whole).ok()?;
        let NetHeaders::Ipv4(ip, _) = net? else { return None };
        let (from, to, tcp) = match transport? {
            TransportHeader::Tcp(tcp) => (tcp.source_port, tcp.destination_port, Some(tcp)),
            TransportHeader::Udp(udp) => (udp.source_port, udp.destination_port, None),
            _ => return None,
        };
        let from = SocketAddrV4::new(ip.source.into(), from);
        let to = SocketAddrV4::new(ip.destination.into(), to);
        Some(Self { whole, from, to, tcp, payload: payload.slice() })
    }

    /// Whether it asks for a new TCP connection.
    pub fn is_opening(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.syn && !tcp.ack)
    }

    /// The same TCP segment between other addresses.
    pub fn readdressed(&self, from: SocketAddrV4, to: SocketAddrV4) -> Option<Vec<u8>> {
        let tcp = TcpHeader { source_port: from.port(), destination_port: to.port(), ..self.tcp.clone()? };
        let mut packet = Vec::with_capacity(self.whole.len());
        between(from, to).tcp_header(tcp).write(&mut packet, self.payload).ok().map(|()| packet)
    }

    /// A datagram back to its sender.
    pub fn reply(&self, payload: &[u8]) -> Option<Vec<u8>> {
        let header = between(self.to, self.from).udp(self.to.port(), self.from.port());
        let mut packet = Vec::new();
        header.write(&mut packet, payload).ok().map(|()| packet)
    }

    /// Tells its sender that it cannot be delivered.
    pub fn refusal(&self, why: DestUnreachableHeader) -> Option<Vec<u8>> {
        let header = between(self.to, self.from).icmpv4(Icmpv4Type::DestinationUnreachable(why));
        let mut packet = Vec::new();
        header.write(&mut packet, &self.whole[..self.whole.len().min(QUOTED_BYTES)]).ok().map(|()| packet)
    }
}

fn between(from: SocketAddrV4, to: SocketAddrV4) -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), HOPS)
}

/// The other end of the device.
pub struct Device(Option<AsyncFd<OwnedFd>>);

impl Device {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self(Some(crate::sys::reactor::watch(fd, Interest::READABLE)?)))
    }

    pub async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = self.0.as_ref()?.async_io(Interest::READABLE, |fd| Ok(read(fd, buffer)?)).await.ok()?;
        Some(&buffer[..length])
    }

    /// The kernel takes a packet at once, or drops it, and TCP then sends it again.
    pub fn send(&self, packet: Option<Vec<u8>>) {
        if let Some((device, packet)) = self.0.as_ref().zip(packet) {
            let _ = write(device, &packet);
        }
    }
}

impl Drop for Device {
    /// The kernel takes tens of milliseconds to remove a device.
    fn drop(&mut self) {
        let file = self.0.take().map(AsyncFd::into_inner);
        std::thread::spawn(|| drop(file));
    }
}
