//! A connection to a port inside a session, carried in frames.

use std::time::Duration;

use nix::errno::Errno;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use super::registry::Sessions;
use super::session::{MAX_TUNNELS, Session, with_errno};
use super::transfer::pass_in;
use crate::ipc::layout::PROXY;
use crate::ipc::operation::Operation;
use crate::protocol::{ErrorCode, ErrorReply, Stream};
use crate::server::clients::peer::Caller;
use crate::server::loopback;
use crate::server::ops::request::PortOp;
use crate::server::util::cannot;

const CHUNK_BYTES: usize = 64 << 10;
/// With this much unread by the client, the program is held back.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// A listener whose queue is full does not answer.
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

impl Sessions {
    /// Returns once the program has closed the connection.
    pub async fn connect_port(&self, op: PortOp, caller: &Caller) -> Result<(), ErrorReply> {
        let session = self.visit(&op.session, caller)?;
        let _place = session.tunnels.try_acquire().map_err(|_| {
            let message = format!("a session may have {MAX_TUNNELS} connections to its ports");
            ErrorReply::new(ErrorCode::Busy, message)
        })?;
        let tunnel = async {
            let mut stream = connect(&session, op.port).await?;
            caller.stream(Stream::Stdout, b"");
            let (from_program, to_program) = stream.split();
            let sending = async {
                pass_in(to_program, caller).await;
                std::future::pending().await
            };
            tokio::select! { () = pass_out(from_program, caller) => Ok(()), never = sending => never }
        };
        session.wait(caller, tunnel).await?
    }
}

async fn connect(session: &Session, port: u16) -> Result<TcpStream, ErrorReply> {
    let is_ours = port == PROXY.port() && session.grants.is_some();
    for address in loopback::LOCALHOST.into_iter().filter(|_| !is_ours) {
        let made = session.ask(Operation::Socket { ipv6: address.is_ipv6() }, &[], None).await?;
        let socket = match made.and_then(|done| done.fd.ok_or(Errno::EMFILE)) {
            Err(_) if address.is_ipv6() => break,
            socket => socket.map_err(cannot("make a socket"))?,
        };
        let silent =
            |_| with_errno(ErrorCode::Busy, Errno::ETIMEDOUT, format_args!("port {port} does not answer"));
        let connecting = tokio::time::timeout(CONNECT_PATIENCE, loopback::connect(socket, address, port));
        if let Some(stream) = connecting.await.map_err(silent)?.map_err(cannot("connect"))? {
            return Ok(stream);
        }
    }
    let message = format!("nothing listens on port {port} in the session");
    Err(with_errno(ErrorCode::NotFound, Errno::ECONNREFUSED, message))
}

async fn pass_out(mut from_program: ReadHalf<'_>, caller: &Caller) {
    let mut buffer = vec![0; CHUNK_BYTES];
    while let Ok(length @ 1..) = from_program.read(&mut buffer).await {
        caller.stream(Stream::Stdout, &buffer[..length]);
        caller.until_within(MAX_UNSENT_BYTES).await;
    }
}
