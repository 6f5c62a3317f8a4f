//! Connections: how many, how slow, and how they end.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::Access;
use super::common::Common;

const MOST_CONNECTIONS: u32 = 8192;
/// For a request's headers, and for an idle connection's next request.
const HEADER_TIME: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 64 << 10;
const REPLY_TIME: Duration = Duration::from_secs(60);
const REPLY_BYTES: usize = 1 << 20;
const KEEPALIVE_S: u32 = 60;
/// How long runs may go on once the gateway is told to stop.
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(MOST_CONNECTIONS)
}

/// As many as leave a few descriptors to reach the daemon with.
fn most_connections() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    let limit = if setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok() { hard } else { soft };
    limit.saturating_sub(32).clamp(1, MOST_CONNECTIONS.into()) as usize
}

pub async fn serve(listener: TcpListener, app: Router, stop: impl Future, common: Arc<Common>) {
    let connections = TaskTracker::new();
    let stopping = CancellationToken::new();
    let places = Arc::new(Semaphore::new(most_connections()));
    let accepting = async {
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let conversation = converse(stream, app.clone(), common.clone(), stopping.clone());
            connections.spawn(async move {
                conversation.await;
                drop(place);
            });
        }
    };
    tokio::select! {
        () = accepting => {}
        _ = stop => {}
    }
    drop(listener);
    stopping.cancel();
    connections.close();
    let _ = timeout(DRAIN_TIME, connections.wait()).await;
    common.giving_up.cancel();
    let _ = timeout(DRAIN_TIME, connections.wait()).await;
}

/// When the client hangs up, hyper drops the handler, and that cancels its run.
async fn converse(stream: TcpStream, mut app: Router, common: Arc<Common>, stopping: CancellationToken) {
    if let Access::Local(users) = &common.access {
        app = app.layer(Extension(users.identify(&stream).await));
    }
    let _ = stream.set_nodelay(true);
    // A stream may be silent for hours, and its client's machine gone.
    let _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    let _ = setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_S);
    let _ = setsockopt(&stream, sockopt::TcpKeepInterval, &(KEEPALIVE_S / 6));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIME)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(
                TokioIo::new(Impatient { stream, deadline: None, written: 0 }),
                TowerToHyperService::new(app)
            )
            .with_upgrades()
    );
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// Gives up on a client that takes neither a whole reply nor `REPLY_BYTES` of it within `REPLY_TIME`.
struct Impatient {
    stream: TcpStream,
    deadline: Option<Pin<Box<Sleep>>>,
    /// Since the deadline was last put off.
    written: usize,
}

impl AsyncRead for Impatient {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, data);
        if written.is_pending() {
            ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(REPLY_TIME))).as_mut().poll(cx));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        if let Poll::Ready(Ok(length)) = written {
            self.written += length;
        }
        if self.written >= REPLY_BYTES {
            (self.deadline, self.written) = (None, 0);
        }
        written
    }

    /// hyper flushes once it has written all that it holds.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.deadline = None;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
