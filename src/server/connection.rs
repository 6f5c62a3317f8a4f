//! One client connection: reads requests, starts each, and writes the replies.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::decode::{Op, StdinOp, decode, sniff_id};
use super::intake::{Room, Ticket, busy};
use super::peer::{Asker, Input, Outgoing, Peer};
use super::{Daemon, audit, crunch, lock, run};
use crate::protocol::{ErrorCode, ErrorReply, MAX_REQUEST_BYTES, RunResult, frame};

/// How long a stopping daemon waits for the first request of a client that it has already accepted.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(500);

struct Connection {
    daemon: &'static Daemon,
    peer: Arc<Peer>,
    room: Room,
    requests: TaskTracker,
    /// Cancels every request.
    cancel: CancellationToken,
    in_flight: Arc<Mutex<HashMap<u64, InFlight>>>,
    /// Cancelled once a request has been started.
    used: CancellationToken,
}

struct InFlight {
    id: Value,
    cancel: CancellationToken,
    inputs: Option<mpsc::UnboundedSender<Input>>,
}

pub async fn serve(daemon: &'static Daemon, mut stream: UnixStream) {
    let Ok(credentials) = stream.peer_cred() else { return };
    // With no interest but this one, it wakes when the client has closed both halves, and not for one.
    let watch =
        stream.as_fd().try_clone_to_owned().and_then(|fd| crate::sys::reactor::watch(fd, Interest::PRIORITY));
    let Ok(watch) = watch else { return };
    let (peer, frames) = Peer::new(credentials.uid(), credentials.pid().unwrap_or_default());
    let connection = Connection {
        daemon,
        peer,
        room: Room::for_connection(),
        requests: TaskTracker::new(),
        cancel: daemon.aborting.child_token(),
        in_flight: Arc::default(),
        used: CancellationToken::new(),
    };
    daemon.connections.fetch_add(1, Ordering::Relaxed);
    let (reader, writer) = stream.split();
    let finished = CancellationToken::new();
    let working = async {
        connection.work(reader).await;
        finished.cancel();
        std::future::pending().await
    };
    tokio::select! {
        () = working => {}
        _ = connection.write(writer, frames, &finished) => {}
        _ = watch.ready(Interest::PRIORITY) => {}
    }
    connection.cancel.cancel();
    daemon.connections.fetch_sub(1, Ordering::Relaxed);
}

impl Connection {
    /// Returns when no more requests will come and all have been answered.
    async fn work(&self, reader: impl AsyncRead + Unpin) {
        self.requests.close();
        let drained = async {
            self.daemon.stopping.cancelled().await;
            let _ = tokio::time::timeout(FIRST_REQUEST_GRACE, self.used.cancelled()).await;
            self.requests.wait().await;
        };
        tokio::select! {
            _ = self.read(BufReader::new(reader)) => {}
            () = drained => {}
        }
        // No more input can come either.
        lock(&self.in_flight).values_mut().for_each(|request| request.inputs = None);
        self.requests.wait().await;
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut frames: mpsc::UnboundedReceiver<Outgoing>,
        finished: &CancellationToken,
    ) -> io::Result<()> {
        loop {
            let outgoing = tokio::select! {
                biased;
                Some(outgoing) = frames.recv() => outgoing,
                () = finished.cancelled() => return Ok(()),
            };
            let mut rest = &outgoing.frame[..];
            while !rest.is_empty() {
                tokio::select! {
                    biased;
                    written = writer.write(rest) => rest = &rest[written?..],
                    () = self.daemon.intake.evict(&self.peer) => {
                        let Peer { uid, pid, .. } = *self.peer;
                        tracing::warn!(uid, pid, "dropped a client that does not read its replies");
                        return Ok(());
                    }
                }
            }
            if self.peer.discount(outgoing.frame.len()) {
                self.daemon.scheduler.dispatch();
            }
        }
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let intake = &self.daemon.intake;
        while let Some(length) = frame::read_length(&mut reader).await? {
            if length > MAX_REQUEST_BYTES {
                let message = format!("the frame is {length} bytes; the most is {MAX_REQUEST_BYTES}");
                self.refuse(
                    &Value::Null,
                    ErrorReply::new(ErrorCode::TooLarge, message),
                    self.room.enter(0).await,
                );
                intake.read_body(&mut reader, length).await?;
                continue;
            }
            let body = intake.read_body(&mut reader, length).await?;
            let (id, op) = if body.whole {
                crunch(length, || decode(&body.bytes))
            } else {
                (sniff_id(&body.bytes), Err(busy()))
            };
            // A cancellation frees room, so it must not wait for any, unless the client does not read its replies.
            if let (Ok(Op::Cancel(cancel)), false) = (&op, self.peer.is_behind()) {
                self.peer.reply(&id, &Ok(self.cancel(&cancel.target)), None);
                continue;
            }
            let mut ticket = self.room.enter(length).await;
            let admitted = match op {
                Ok(
                    op @ (Op::Run(_)
                    | Op::Audit(_)
                    | Op::Card(_)
                    | Op::SessionOpen(_)
                    | Op::FileWrite(_)
                    | Op::FileRead(_)),
                ) => self.admit(&mut ticket, length).await.map(|()| op),
                other => other,
            };
            drop(body);
            match admitted {
                Ok(op) => self.start(id, op, ticket),
                Err(error) => self.refuse(&id, error, ticket),
            }
            self.used.cancel();
        }
        Ok(())
    }

    async fn admit(&self, ticket: &mut Ticket, length: usize) -> Result<(), ErrorReply> {
        // A client that was accepted just before the stop is served, so that a restart turns nobody away.
        if self.daemon.stopping.is_cancelled() && self.used.is_cancelled() {
            return Err(stopping());
        }
        self.daemon.intake.admit(ticket, length).await
    }

    fn refuse(&self, id: &Value, error: ErrorReply, ticket: Ticket) {
        self.daemon.tally.error(error.code);
        self.peer.reply::<()>(id, &Err(error), Some(ticket));
    }

    fn start(&self, id: Value, op: Op, ticket: Ticket) {
        let daemon = self.daemon;
        let asker = Arc::new(Asker::new(self.peer.clone(), id, self.cancel.child_token()));
        let mut inputs = None;
        if matches!(&op, Op::Run(request) | Op::Audit(request) if request.stdin_open) {
            let (sender, receiver) = mpsc::unbounded_channel();
            (inputs, *lock(&asker.inputs)) = (Some(sender), Some(receiver));
        }
        let entry = InFlight { id: asker.id.clone(), cancel: asker.cancel.clone(), inputs };
        let (me, sessions) = (asker.clone(), &daemon.sessions);
        let work = match op {
            Op::Run(request) => {
                async move { run::run(daemon, *request, &me).await.map(|result| Answer::Run(result.into())) }
                    .boxed()
            }
            Op::Audit(request) => {
                async move { audit::audit(daemon, *request, &me).await.map(answer) }.boxed()
            }
            Op::Card(op) => async move {
                audit::card(daemon, &op.language, &me).await.map(|card| answer(json!({ "card": card })))
            }
            .boxed(),
            Op::Info(op) => async move { Ok(answer(daemon.info(op.versions != Some(false)).await)) }.boxed(),
            Op::Cancel(op) => std::future::ready(Ok(answer(self.cancel(&op.target)))).boxed(),
            Op::Stdin(op) => self.feed(op).boxed(),
            Op::SessionOpen(options) => async move {
                sessions.open(daemon, *options, &me).await.map(|id| answer(json!({ "session": id })))
            }
            .boxed(),
            Op::SessionClose(op) => {
                async move { sessions.close(&op.session, &me).await.map(|()| answer(json!({}))) }.boxed()
            }
            Op::FileWrite(op) => {
                async move { sessions.write(op, &me).await.map(|()| answer(json!({}))) }.boxed()
            }
            Op::FileRead(op) => async move {
                sessions.read(op, &me).await.map(|chunk| crunch(chunk.data.len(), || answer(chunk)))
            }
            .boxed(),
        };
        lock(&self.in_flight).insert(asker.serial, entry);
        let in_flight = self.in_flight.clone();
        let mut request = Box::pin(async move {
            let outcome = work.await;
            lock(&in_flight).remove(&asker.serial);
            if let Err(error) = &outcome {
                daemon.tally.error(error.code);
            }
            // It counts as unread while it is encoded, or the client's next runs could outpace that.
            let (peer, size) = (&asker.peer, outcome.as_ref().map_or(0, Answer::size));
            peer.unsent.fetch_add(size, Ordering::Relaxed);
            crunch(size, || peer.reply(&asker.id, &outcome, Some(ticket)));
            if peer.discount(size) {
                daemon.scheduler.dispatch();
            }
        });
        // Its first step happens here and now, so that requests take their places in the order that they came.
        if tokio::task::unconstrained(&mut request).now_or_never().is_none() {
            self.requests.spawn(request);
        }
    }

    fn cancel(&self, target: &Value) -> Value {
        let in_flight = lock(&self.in_flight);
        let found = in_flight
            .values()
            .filter(|request| request.id == *target)
            .inspect(|request| request.cancel.cancel())
            .count();
        json!({ "cancelled": found > 0 })
    }

    fn feed(
        &self,
        StdinOp { target, data, eof }: StdinOp,
    ) -> impl Future<Output = Result<Answer, ErrorReply>> + use<> {
        let (taken, wait) = oneshot::channel();
        let in_flight = lock(&self.in_flight);
        if let Some(inputs) = in_flight
            .values()
            .filter(|request| request.id == target)
            .find_map(|request| request.inputs.as_ref())
        {
            let _ = inputs.send(Input { data, eof, taken });
        }
        let closed = |_| ErrorReply::new(ErrorCode::NotFound, "no run with that id has its input open");
        wait.map(move |taken| taken.map(|()| answer(json!({}))).map_err(closed))
    }
}

pub fn stopping() -> ErrorReply {
    ErrorReply::new(ErrorCode::Busy, "the daemon is stopping; connect again and retry")
}

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Run(Box<RunResult>),
    Other(Value),
}

fn answer(result: impl Serialize) -> Answer {
    Answer::Other(json!(result))
}

impl Answer {
    fn size(&self) -> usize {
        fn data_bytes(result: &RunResult) -> usize {
            let (files, cases) = (
                result.artifacts.iter().map(|file| file.data.len()),
                result.cases.iter().flatten().map(data_bytes),
            );
            500 + result.stdout.len() + result.stderr.len() + files.chain(cases).sum::<usize>()
        }
        if let Self::Run(result) = self { data_bytes(result) } else { 0 }
    }
}
