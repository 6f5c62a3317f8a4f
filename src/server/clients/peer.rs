//! One connection's client, and one of its requests, as the rest of the server sees them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::backlog::{Backlog, Unsent};
use super::group::{Group, Groups};
use super::intake::Ticket;
use super::reply::{Frame, Reply};
use super::tenant::{Owner, Tenant};
use crate::config::Config;
use crate::protocol::{Bytes, Data, ErrorCode, ErrorReply, Stream, ToolError, frame};
use crate::server::util::lock;

/// With this much unread, a client's queued runs wait until it reads.
const MAX_UNSENT_BYTES: usize = 32 << 20;

pub struct Peer {
    pub uid: u32,
    pub pid: i32,
    /// The name that it acts for, and whether that is a tenant of its own.
    pub acts_for: OnceLock<(Arc<str>, bool)>,
    /// Tells connections apart.
    pub serial: u64,
    pub groups: Groups,
    /// What this client has yet to read.
    pub unsent: Arc<Backlog>,
    /// What all clients have.
    everyones: Arc<Backlog>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
}

pub struct Outgoing {
    pub frame: Frame,
    pub _counted: [Unsent; 2],
    /// Once a client is behind, a request keeps its place in the queue until its reply is written.
    pub _ticket: Option<Ticket>,
}

impl Peer {
    pub fn new(
        uid: u32,
        pid: i32,
        everyones: Arc<Backlog>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Outgoing>) {
        let (outgoing, frames) = mpsc::unbounded_channel();
        let unsent = everyones.sibling(MAX_UNSENT_BYTES);
        (
            Arc::new(Self {
                uid,
                pid,
                acts_for: OnceLock::new(),
                serial: next_serial(),
                groups: Groups::default(),
                unsent,
                everyones,
                outgoing,
            }),
            frames,
        )
    }

    pub fn owner(&self) -> Owner {
        Owner { uid: self.uid, name: self.acts_for.get().map(|(name, _)| name.clone()) }
    }

    pub fn tenant(&self, config: &Config) -> Tenant {
        let trusted = self.acts_for.get().filter(|(_, trusted)| *trusted);
        Tenant::find(config, self.uid, trusted.map(|(name, _)| name.clone()))
    }

    pub fn is_behind(&self) -> bool {
        self.unsent.is_full()
    }

    pub fn reply(&self, reply: Reply, ticket: Option<Ticket>) {
        let (frame, size) = reply.into_frame();
        self.send(frame, size, ticket);
    }

    fn count(&self, size: usize) -> [Unsent; 2] {
        [self.unsent.add(size), self.everyones.add(size)]
    }

    fn send(&self, frame: Frame, size: usize, ticket: Option<Ticket>) {
        let _counted = self.count(size);
        let _ =
            self.outgoing.send(Outgoing { frame, _counted, _ticket: ticket.filter(|_| self.is_behind()) });
    }
}

pub fn next_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// More input for a run, and whom to tell once the program has taken it.
pub struct Input {
    pub data: Bytes,
    pub eof: bool,
    pub taken: oneshot::Sender<()>,
}

/// The client's answer to a call of a tool, and whom to tell if that call is open.
pub struct ToolAnswer {
    pub call: u32,
    pub value: Option<Data>,
    pub exception: Option<ToolError>,
    pub taken: oneshot::Sender<()>,
}

/// What a client sends for a request in flight. It stays with the request, in case one jail fails and another is tried.
pub type Inbox<T> = Mutex<Option<mpsc::UnboundedReceiver<T>>>;

/// `None` once no more can come.
pub async fn next_of<T>(inbox: &Inbox<T>) -> Option<T> {
    std::future::poll_fn(|context| lock(inbox).as_mut().map_or(None.into(), |queue| queue.poll_recv(context)))
        .await
}

/// One request in flight.
pub struct Caller {
    pub peer: Arc<Peer>,
    pub tenant: Tenant,
    pub id: Value,
    /// Earlier requests go first, at each of their stages.
    pub serial: u64,
    pub group: OnceLock<Arc<Group>>,
    pub cancel: CancellationToken,
    /// Counts a reply that is still being made.
    coming: Mutex<Option<[Unsent; 2]>>,
    pub inputs: Inbox<Input>,
    pub answers: Inbox<ToolAnswer>,
}

impl Caller {
    pub fn new(peer: Arc<Peer>, tenant: Tenant, id: Value, cancel: CancellationToken) -> Self {
        let (group, coming, inputs, answers) = Default::default();
        Self { peer, tenant, id, serial: next_serial(), group, cancel, coming, inputs, answers }
    }

    /// For work that the daemon does by itself.
    pub fn internal() -> Self {
        Self::new(
            Peer::new(0, 0, Backlog::new(usize::MAX, Arc::default())).0,
            Tenant::internal(),
            Value::Null,
            CancellationToken::new(),
        )
    }

    /// Counts the reply as unread from now on, or the client's next runs could outpace its making.
    pub fn expect_reply(&self, size: usize) {
        *lock(&self.coming) = Some(self.peer.count(size));
    }

    /// Before a large reply is made, or a client that does not read could have us hold a thousand of them.
    pub async fn until_caught_up(&self) -> Result<(), ErrorReply> {
        while self.peer.is_behind() {
            let pause = self.cancel.run_until_cancelled(tokio::time::sleep(Duration::from_millis(5)));
            pause.await.ok_or_else(|| ErrorReply::new(ErrorCode::Busy, "the request was cancelled"))?;
        }
        Ok(())
    }

    /// More input is refused from now on.
    pub fn close_inputs(&self) {
        *lock(&self.inputs) = None;
    }

    pub fn stream(&self, stream: Stream, data: &[u8]) {
        self.event(stream, &Bytes::from(data));
    }

    /// As [`Self::stream`] for standard output, with the bytes in a frame of their own.
    pub fn attach(&self, data: Vec<u8>) {
        let mut head =
            frame::encode(&json!({ "id": self.id, "event": "stdout", "attached": true })).unwrap_or_default();
        head.extend((data.len() as u32).to_be_bytes());
        let size = head.len() + data.len();
        self.peer.send(Frame::WithData(head, data), size, None);
    }

    /// Returns once the client has no more than that unread, so that a stream goes at its pace.
    pub async fn until_within(&self, unread_bytes: usize) {
        tokio::task::consume_budget().await;
        while self.peer.unsent.bytes() > unread_bytes {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn event(&self, event: impl Serialize, data: &impl Serialize) {
        #[derive(Serialize)]
        struct Event<'a, E, D> {
            id: &'a Value,
            event: E,
            data: D,
        }
        let encoded = frame::encode(&Event { id: &self.id, event, data }).unwrap_or_default();
        let size = encoded.len();
        self.peer.send(Frame::Encoded(encoded), size, None);
    }
}
