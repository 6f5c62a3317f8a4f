//! One connection's client, and one of its requests, as the rest of the server sees them.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::intake::Ticket;
use crate::protocol::{Bytes, ErrorReply, Stream, frame};

/// With this much unread, a client's queued runs wait until it reads.
const MAX_UNSENT_BYTES: usize = 32 << 20;

pub struct Peer {
    pub uid: u32,
    pub pid: i32,
    /// Tells connections apart.
    pub serial: u64,
    pub unsent: AtomicUsize,
    outgoing: mpsc::UnboundedSender<Outgoing>,
}

pub struct Outgoing {
    pub frame: Vec<u8>,
    /// Once a client is behind, a request keeps its place in the queue until its reply is written.
    pub _ticket: Option<Ticket>,
}

impl Peer {
    pub fn new(uid: u32, pid: i32) -> (Arc<Self>, mpsc::UnboundedReceiver<Outgoing>) {
        let (outgoing, frames) = mpsc::unbounded_channel();
        (Arc::new(Self { uid, pid, serial: next_serial(), unsent: 0.into(), outgoing }), frames)
    }

    pub fn is_behind(&self) -> bool {
        self.unsent.load(Ordering::Relaxed) > MAX_UNSENT_BYTES
    }

    /// Takes `bytes` off what is unsent, and says whether the client was behind before.
    pub fn discount(&self, bytes: usize) -> bool {
        self.unsent.fetch_sub(bytes, Ordering::Relaxed) > MAX_UNSENT_BYTES
    }

    pub fn reply<T: Serialize>(&self, id: &Value, outcome: &Result<T, ErrorReply>, ticket: Option<Ticket>) {
        #[derive(Serialize)]
        struct Reply<'a, T> {
            id: &'a Value,
            #[serde(skip_serializing_if = "Option::is_none")]
            result: Option<&'a T>,
            #[serde(skip_serializing_if = "Option::is_none")]
            error: Option<&'a ErrorReply>,
        }
        let frame =
            frame::encode(&Reply { id, result: outcome.as_ref().ok(), error: outcome.as_ref().err() })
                .or_else(|error| {
                    let error = ErrorReply::internal(format_args!("cannot encode the reply: {error}"));
                    frame::encode(&Reply::<()> { id, result: None, error: Some(&error) })
                });
        self.send(frame.unwrap_or_default(), ticket);
    }

    fn send(&self, frame: Vec<u8>, ticket: Option<Ticket>) {
        self.unsent.fetch_add(frame.len(), Ordering::Relaxed);
        let _ = self.outgoing.send(Outgoing { frame, _ticket: ticket.filter(|_| self.is_behind()) });
    }
}

fn next_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// More input for a run, and whom to tell once the program has taken it.
pub struct Input {
    pub data: Bytes,
    pub eof: bool,
    pub taken: oneshot::Sender<()>,
}

/// One request in flight.
pub struct Asker {
    pub peer: Arc<Peer>,
    pub id: Value,
    /// Earlier requests go first, at each of their stages.
    pub serial: u64,
    pub cancel: CancellationToken,
    pub inputs: Mutex<Option<mpsc::UnboundedReceiver<Input>>>,
}

impl Asker {
    pub fn new(peer: Arc<Peer>, id: Value, cancel: CancellationToken) -> Self {
        Self { peer, id, serial: next_serial(), cancel, inputs: Mutex::default() }
    }

    /// For work that the daemon does by itself.
    pub fn internal() -> Self {
        Self::new(Peer::new(0, 0).0, Value::Null, CancellationToken::new())
    }

    pub fn stream(&self, stream: Stream, data: &[u8]) {
        let event = serde_json::json!({ "id": self.id, "event": stream, "data": Bytes::from(data) });
        self.peer.send(frame::encode(&event).unwrap_or_default(), None);
    }
}
