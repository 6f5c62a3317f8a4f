//! Streams of raw bytes between a client and a pipe, a socket or a file.

use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, fcntl};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::protocol::ErrorReply;
use crate::server::clients::peer::{Caller, next_of};
use crate::server::engine::output;
use crate::server::util::cannot;

const PIECE_BYTES: usize = 512 << 10;
/// With this much unread by the client, a stream waits.
const MAX_UNSENT_BYTES: usize = 8 << 20;

/// The reading end, and then the writing end.
pub fn wide_pipe() -> Result<(OwnedFd, OwnedFd), ErrorReply> {
    let (reader, writer) = output::pipe().map_err(cannot("make a stream"))?;
    // A narrow one is only slower.
    let _ = fcntl(&reader, FcntlArg::F_SETPIPE_SZ(2 * PIECE_BYTES as i32));
    Ok((reader, writer))
}

/// Copies what the operation `stdin` brings. Says whether the client has ended it.
pub async fn pass_in(mut target: impl AsyncWrite + Unpin, caller: &Caller) -> bool {
    let mut is_whole = false;
    while !is_whole
        && let Some(input) = next_of(&caller.inputs).await
        && target.write_all(&input.data).await.is_ok()
    {
        let _ = input.taken.send(());
        is_whole = input.eof;
    }
    caller.close_inputs();
    let _ = target.shutdown().await;
    is_whole
}

/// Sends all of `source` as attached events.
pub async fn pass_out(mut source: impl AsyncRead + Unpin, caller: &Caller) -> io::Result<()> {
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        if source.read_buf(&mut piece).await? == 0 {
            return Ok(());
        } else if piece.len() < PIECE_BYTES / 4 {
            piece.shrink_to_fit();
        }
        caller.attach(piece);
        caller.until_within(MAX_UNSENT_BYTES).await;
    }
}
