//! Which user holds the other end of a TCP connection on the loopback.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use nix::unistd::Uid;
use procfs_core::net::{TcpNetEntries, TcpState};
use procfs_core::{ExplicitSystemInfo, FromReadSI};
use tokio::net::TcpStream;

/// From `linux/sock_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;
/// Where the reply, an `nlmsghdr` and an `inet_diag_msg`, has these fields.
const TYPE_AT: usize = 4;
const STATE_AT: usize = 17;
const UID_AT: usize = 80;
const INODE_AT: usize = 84;
/// The kernel may skip a row when its table changes during a reading.
const READINGS: usize = 3;

/// In a user namespace, all users that it does not map appear as this one.
static STRANGERS: LazyLock<Option<u32>> = LazyLock::new(|| {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let maps_all = read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    (!maps_all).then(|| read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534))
});

/// The client's socket, as the kernel describes it.
struct Socket {
    state: TcpState,
    uid: u32,
    inode: u64,
}

pub async fn owner(stream: &TcpStream) -> Option<Uid> {
    let client = canonical(stream.peer_addr().ok()?);
    let gateway = canonical(stream.local_addr().ok()?);
    let found = match ask_kernel(client, gateway) {
        Some(found) => found,
        None => tokio::task::spawn_blocking(move || search_tables(client, gateway)).await.ok()??,
    };
    // A client may have finished writing. A socket that is closed has no inode, and may be listed as root's.
    let is_open = matches!(found.state, TcpState::Established | TcpState::FinWait1 | TcpState::FinWait2);
    // If the connection has been reset meanwhile, the answer may be about a newer one.
    let is_the_same = stream.peer_addr().is_ok();
    (is_open && found.inode != 0 && is_the_same && Some(found.uid) != *STRANGERS).then(|| found.uid.into())
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// One lookup through `sock_diag(7)`, which costs the same however many connections the host has.
fn ask_kernel(client: SocketAddr, gateway: SocketAddr) -> Option<Socket> {
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family = if client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let sequence_and_sender = [0; 8];
    let all_states = [0xff; 4];
    let any_interface = [0; 4];
    let no_cookie = [0xff; 8];
    let request = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &all_states,
        &client.port().to_be_bytes(),
        &gateway.port().to_be_bytes(),
        &padded(client),
        &padded(gateway),
        &any_interface,
        &no_cookie,
    ];
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let netlink =
        socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkSockDiag).ok()?;
    // The kernel has answered by the time that this returns.
    send(netlink.as_raw_fd(), &request.concat(), MsgFlags::empty()).ok()?;
    let mut reply = [0; 1024];
    let length = recv(netlink.as_raw_fd(), &mut reply, MsgFlags::empty()).ok()?;
    let reply =
        reply.get(..length).filter(|_| reply[TYPE_AT..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes()))?;
    let number = |at: usize| Some(u32::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    let state = TcpState::from_u8(*reply.get(STATE_AT)?)?;
    Some(Socket { state, uid: number(UID_AT)?, inode: number(INODE_AT)?.into() })
}

/// For a kernel without `tcp_diag`.
fn search_tables(client: SocketAddr, gateway: SocketAddr) -> Option<Socket> {
    let is_little_endian = cfg!(target_endian = "little");
    let system =
        ExplicitSystemInfo { boot_time_secs: 0, ticks_per_second: 0, page_size: 0, is_little_endian };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(READINGS);
    let tables = tables.into_iter().filter_map(|path| TcpNetEntries::from_file(path, &system).ok());
    let row = tables
        .flat_map(|table| table.0)
        .find(|row| canonical(row.local_address) == client && canonical(row.remote_address) == gateway)?;
    Some(Socket { state: row.state, uid: row.uid, inode: row.inode })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_tables_name_the_owner_of_an_open_socket_only() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let client = stream.local_addr().unwrap();
        let gateway = stream.peer_addr().unwrap();
        let found = search_tables(client, gateway).unwrap();
        assert_eq!((found.state, found.uid), (TcpState::Established, nix::unistd::geteuid().as_raw()));
        assert!(
            ask_kernel(client, gateway)
                .is_none_or(|asked| (asked.uid, asked.inode) == (found.uid, found.inode))
        );
        drop(stream);
        assert_eq!(search_tables(client, gateway).unwrap().inode, 0);
    }
}
