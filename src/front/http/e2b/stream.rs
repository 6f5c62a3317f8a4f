//! Bodies that are written or read piece by piece.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::error::E2bError;
use super::sandbox::Sandbox;

/// For a request's body that may be as large as the sandbox's disk.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_BODY: Duration = Duration::from_secs(3600);

/// The writing end of a reply's body.
pub struct Out {
    pieces: mpsc::Sender<io::Result<Bytes>>,
    giving_up: CancellationToken,
}

impl Out {
    /// Also returns the reply.
    pub fn new(sandbox: &Sandbox, content_type: &'static str) -> (Self, Response) {
        let (pieces, mut queue) = mpsc::channel(2);
        let body = Body::from_stream(stream::poll_fn(move |context| queue.poll_recv(context)));
        let out = Self { pieces, giving_up: sandbox.gateway.common.giving_up.clone() };
        // The second keeps nginx from holding the pieces back.
        (
            out,
            ([(header::CONTENT_TYPE.as_str(), content_type), ("x-accel-buffering", "no")], body)
                .into_response(),
        )
    }

    pub async fn send(&self, piece: impl Into<Bytes>) {
        let _ = self.pieces.send(Ok(piece.into())).await;
    }

    /// Ends the connection so that the client sees that the body is not whole.
    pub async fn break_off(&self) {
        let _ = self.pieces.send(Err(io::ErrorKind::ConnectionAborted.into())).await;
    }

    /// `None` if the client leaves, or the gateway stops, before `work` is done.
    pub async fn while_wanted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => return Some(outcome),
            () = self.pieces.closed() => {}
            () = self.giving_up.cancelled() => self.break_off().await,
        }
        None
    }
}

fn unreadable(error: axum::Error) -> E2bError {
    E2bError::invalid(format_args!("unreadable body: {error}"))
}

/// A request's body that may pause for any time, as a program's input may.
pub fn unhurried_pieces(body: Body) -> impl Stream<Item = Result<Bytes, E2bError>> + Send + Unpin {
    body.into_data_stream().map(|piece| piece.map_err(unreadable)).fuse()
}

/// A request's body, within bounds on its time.
pub fn pieces(body: Body) -> impl Stream<Item = Result<Bytes, E2bError>> + Send + Unpin {
    let deadline = Instant::now() + LONGEST_BODY;
    let next = move |mut body: axum::body::BodyDataStream| async move {
        let late = |_| E2bError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly");
        let piece =
            timeout_at(deadline.min(Instant::now() + LONGEST_PAUSE), body.next()).await.map_err(late)?;
        Ok(piece.transpose().map_err(unreadable)?.map(|piece| (piece, body)))
    };
    stream::try_unfold(body.into_data_stream(), next).fuse().boxed()
}
