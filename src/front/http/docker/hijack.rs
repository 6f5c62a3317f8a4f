//! Streams in both directions on an HTTP connection, as `attach` and `exec` have them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::stream;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::time::{Instant, timeout};

use super::error::{DockerError, Reply};
use super::query::streamed;
use crate::client::Process;
use crate::protocol::Stream;
use crate::sys;

const CHUNK_BYTES: usize = 64 << 10;
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

/// A copy of the connection's descriptor.
#[derive(Clone)]
pub struct Socket(pub Arc<OwnedFd>);

/// A connection that can be taken over once its request has been answered.
pub struct Hijack(Option<(OnUpgrade, Socket)>);

pub struct Input(Pin<Box<dyn AsyncRead + Send>>);

pub struct Output {
    writer: Pin<Box<dyn AsyncWrite + Send>>,
    is_terminal: bool,
    socket: Option<Socket>,
    has_written: bool,
}

pub fn content_type(is_terminal: bool) -> &'static str {
    if is_terminal {
        "application/vnd.docker.raw-stream"
    } else {
        "application/vnd.docker.multiplexed-stream"
    }
}

/// Without a terminal, each piece says which stream it is of.
pub fn frame(out: &mut Vec<u8>, is_terminal: bool, stream: Stream, data: &[u8]) {
    if !is_terminal {
        out.extend([if stream == Stream::Stdout { 1 } else { 2 }, 0, 0, 0]);
        out.extend((data.len() as u32).to_be_bytes());
    }
    out.extend_from_slice(data);
}

impl Hijack {
    pub fn of(request: &mut Request) -> Self {
        let socket = request
            .extensions()
            .get::<Socket>()
            .cloned()
            .filter(|_| request.headers().contains_key(header::UPGRADE));
        Self(socket.map(|socket| (hyper::upgrade::on(request), socket)))
    }

    /// A client that has asked for no upgrade gets the output as the body, and has no input. `work` is done even if the
    /// client has gone.
    pub fn answer<F>(self, is_terminal: bool, work: impl FnOnce(Input, Output) -> F + Send + 'static) -> Reply
    where
        F: Future<Output = (Input, Output)> + Send,
    {
        let output = move |writer, socket| Output { writer, is_terminal, socket, has_written: false };
        let Some((upgrade, socket)) = self.0 else {
            let (ours, theirs) = tokio::io::duplex(CHUNK_BYTES);
            tokio::spawn(async move {
                close(work(Input(Box::pin(tokio::io::empty())), output(Box::pin(theirs), None)).await).await
            });
            let pieces = stream::try_unfold(ours, async |mut ours| {
                let mut piece = Vec::with_capacity(CHUNK_BYTES);
                Ok((ours.read_buf(&mut piece).await.map_err(DockerError::internal)? > 0)
                    .then_some((piece, ours)))
            });
            return streamed(content_type(is_terminal), pieces);
        };
        tokio::spawn(async move {
            let (input, output) = match upgrade.await.map(|upgraded| tokio::io::split(TokioIo::new(upgraded)))
            {
                Ok((reader, writer)) => (Input(Box::pin(reader)), output(Box::pin(writer), Some(socket))),
                Err(_) => {
                    (Input(Box::pin(tokio::io::empty())), output(Box::pin(tokio::io::sink()), Some(socket)))
                }
            };
            close(work(input, output).await).await;
        });
        let headers = [
            (header::CONTENT_TYPE, content_type(is_terminal)),
            (header::CONNECTION, "Upgrade"),
            (header::UPGRADE, "tcp"),
        ];
        Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
    }
}

/// With input left unread, the client would get a reset in place of the output's end.
async fn close((mut input, mut output): (Input, Output)) {
    let _ = output.writer.shutdown().await;
    let _ = timeout(CLIENT_PATIENCE, tokio::io::copy(&mut input.0, &mut tokio::io::sink())).await;
}

impl Input {
    /// Copies the client's input to the process. With `closes`, its end is the end of the process's input too.
    pub async fn feed(&mut self, process: &Process, closes: bool) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = self.0.read(&mut buffer).await {
            // The program may have closed its input, and then the rest is dropped.
            let _ = process.write(&buffer[..length], false).await;
        }
        if closes {
            let _ = process.write(b"", true).await;
        }
    }
}

impl Output {
    pub async fn send<'a>(&mut self, pieces: impl IntoIterator<Item = (Stream, &'a [u8])>) -> io::Result<()> {
        let mut bytes = Vec::new();
        pieces.into_iter().for_each(|(stream, data)| frame(&mut bytes, self.is_terminal, stream, data));
        if !bytes.is_empty() && !std::mem::replace(&mut self.has_written, true) {
            self.until_headers_are_read().await;
        }
        self.writer.write_all(&bytes).await
    }

    /// The Python SDK reads the headers through a buffer and the stream without it, so it loses what comes with them.
    async fn until_headers_are_read(&mut self) {
        let Some(Socket(socket)) = &self.socket else { return };
        let deadline = Instant::now() + 12 * CLIENT_PATIENCE;
        while sys::fd::has_unread(socket.as_fd()) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Completes when the client has closed both halves of the connection.
    pub fn hang_up(&self) -> impl Future<Output = ()> + use<> {
        let watch = self
            .socket
            .as_ref()
            .and_then(|socket| sys::reactor::watch(socket.0.try_clone().ok()?, Interest::PRIORITY).ok());
        async move {
            match watch {
                Some(watch) => _ = watch.ready(Interest::PRIORITY).await,
                None => std::future::pending().await,
            }
        }
    }
}
