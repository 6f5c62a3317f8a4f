//! One client connection: reads requests, starts each, and writes the replies.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::decode::{decode, sniff_id};
use super::service::Service;
use crate::protocol::tenant::{TENANT_NAME_RULE, is_tenant_name, user_in};
use crate::protocol::{ErrorCode, ErrorReply, MAX_REQUEST_BYTES, frame};
use crate::server::clients::intake::{BufferShare, Ticket, busy};
use crate::server::clients::peer::{Caller, Inbox, Input, Outgoing, Peer, ToolAnswer};
use crate::server::clients::reply::{Answer, Frame, Reply};
use crate::server::clients::tenant::is_gateway;
use crate::server::ops::request::{Op, StdinOp, ToolResultOp, Work};
use crate::server::ops::validate::require;
use crate::server::util::{heavy, lock, stopping};

/// How long a stopping daemon waits for the first request of a client that it has already accepted.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(500);

struct Connection {
    service: &'static Service,
    peer: Arc<Peer>,
    room: BufferShare,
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
    answers: Option<mpsc::UnboundedSender<ToolAnswer>>,
}

pub async fn serve(service: &'static Service, mut stream: UnixStream) {
    let Ok(credentials) = stream.peer_cred() else { return };
    // With no interest but this one, it wakes when the client has closed both halves, and not for one.
    let watch =
        stream.as_fd().try_clone_to_owned().and_then(|fd| crate::sys::reactor::watch(fd, Interest::PRIORITY));
    let Ok(watch) = watch else { return };
    let (peer, frames) =
        Peer::new(credentials.uid(), credentials.pid().unwrap_or_default(), service.replies.clone());
    let connection = Connection {
        service,
        peer,
        room: BufferShare::for_connection(),
        requests: TaskTracker::new(),
        cancel: service.aborting.child_token(),
        in_flight: Arc::default(),
        used: CancellationToken::new(),
    };
    service.tally.connections.fetch_add(1, Ordering::Relaxed);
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
    service.tally.connections.fetch_sub(1, Ordering::Relaxed);
}

impl Connection {
    /// Returns when no more requests will come and all have been answered.
    async fn work(&self, reader: impl AsyncRead + Unpin) {
        self.requests.close();
        let drained = async {
            self.service.stopping.cancelled().await;
            let _ = tokio::time::timeout(FIRST_REQUEST_GRACE, self.used.cancelled()).await;
            self.requests.wait().await;
        };
        tokio::select! {
            _ = self.read(BufReader::new(reader)) => {}
            () = drained => {}
        }
        // No more input can come either.
        lock(&self.in_flight)
            .values_mut()
            .for_each(|request| (request.inputs, request.answers) = (None, None));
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
            match outgoing.frame {
                Frame::Encoded(frame) => self.write_all(&mut writer, &frame).await?,
                Frame::WithData(head, data) => {
                    self.write_all(&mut writer, &head).await?;
                    self.write_all(&mut writer, &data).await?;
                }
                Frame::Large(reply) => {
                    let mut pieces = reply.pieces()?;
                    while let Some(piece) = pieces.recv().await {
                        self.write_all(&mut writer, &piece).await?;
                    }
                }
            }
        }
    }

    async fn write_all(&self, writer: &mut (impl AsyncWrite + Unpin), mut rest: &[u8]) -> io::Result<()> {
        while !rest.is_empty() {
            tokio::select! {
                biased;
                written = writer.write(rest) => rest = &rest[written?..],
                () = self.service.intake.evict(&self.peer.unsent) => {
                    let Peer { uid, pid, .. } = *self.peer;
                    tracing::warn!(uid, pid, "dropped a client that does not read its replies");
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
        }
        Ok(())
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let intake = &self.service.intake;
        while let Some(mut length) = frame::read_length(&mut reader).await? {
            if length > MAX_REQUEST_BYTES {
                self.refuse(&Value::Null, too_large(length), self.room.enter(0).await);
                intake.read_body(&mut reader, length).await?;
                continue;
            }
            let body = intake.read_body(&mut reader, length).await?;
            let (id, mut op) = if body.whole {
                heavy(length, || decode(&body.bytes))
            } else {
                (sniff_id(&body.bytes), Err(busy()))
            };
            if let Some(data) = op.as_mut().ok().and_then(Op::attachment) {
                let attached = frame::read_length(&mut reader).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
                let mut body = intake.read_body(&mut reader, attached).await?;
                data.0 = std::mem::take(&mut body.bytes);
                length += data.len();
                if attached > MAX_REQUEST_BYTES {
                    op = Err(too_large(attached));
                } else if !body.whole {
                    op = Err(busy());
                }
            }
            // A cancellation frees room, so it must not wait for any, unless the client does not read its replies.
            if let (Ok(Op::Cancel(cancel)), false) = (&op, self.peer.is_behind()) {
                self.peer.reply(Reply::new(id, Ok(self.cancel(&cancel.target))), None);
                continue;
            }
            let mut ticket = self.room.enter(length).await;
            let admitted = match op {
                Ok(
                    op @ Op::Work(
                        Work::Info(_) | Work::Reload(_) | Work::SessionClose(_) | Work::SessionList(_),
                    ),
                ) => Ok(op),
                Ok(op @ Op::Work(_)) => self.admit(&mut ticket, length).await.map(|()| op),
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
        if self.service.stopping.is_cancelled() && self.used.is_cancelled() {
            return Err(stopping());
        }
        let tenant = self.peer.tenant(&self.service.engines.current().config);
        self.service.intake.admit(ticket, &tenant.name, length).await
    }

    fn refuse(&self, id: &Value, error: ErrorReply, ticket: Ticket) {
        self.service.tally.error(error.code);
        self.peer.reply(Reply::new(id.clone(), Err(error)), Some(ticket));
    }

    fn start(&self, id: Value, op: Op, ticket: Ticket) {
        let service = self.service;
        let tenant = self.peer.tenant(&service.engines.current().config);
        let caller = Arc::new(Caller::new(self.peer.clone(), tenant, id, self.cancel.child_token()));
        let has_tools =
            matches!(&op, Op::Work(Work::Run(request) | Work::Audit(request)) if !request.tools.is_empty());
        let entry = InFlight {
            id: caller.id.clone(),
            cancel: caller.cancel.clone(),
            inputs: op.has_input().then(|| open_inbox(&caller.inputs)),
            answers: has_tools.then(|| open_inbox(&caller.answers)),
        };
        let id = format!("{:.64}", caller.id.to_string());
        // At this level, every line that is logged has it.
        let span = tracing::error_span!("request", %id);
        let work = match op {
            Op::Work(work) => {
                let caller = caller.clone();
                async move { service.carry_out(work, &caller).await }.boxed()
            }
            Op::Cancel(op) => std::future::ready(Ok(self.cancel(&op.target))).boxed(),
            Op::ActFor(op) => std::future::ready(self.act_for(op.name)).boxed(),
            Op::Stdin(StdinOp { target, data, eof, .. }) => {
                let missing = "no run with that id has its input open";
                self.pass_on(&target, |request| &request.inputs, |taken| Input { data, eof, taken }, missing)
            }
            Op::ToolResult(ToolResultOp { target, call, value, exception }) => {
                let answer = |taken| ToolAnswer { call, value, exception, taken };
                self.pass_on(
                    &target,
                    |request| &request.answers,
                    answer,
                    "no run with that id waits for that call",
                )
            }
        };
        lock(&self.in_flight).insert(caller.serial, entry);
        let in_flight = self.in_flight.clone();
        let mut request = Box::pin(async move {
            let outcome = work.instrument(span).await;
            lock(&in_flight).remove(&caller.serial);
            // What the client has cancelled is no trouble of the daemon's.
            if let Some(error) = outcome.as_ref().err().filter(|_| !caller.cancel.is_cancelled()) {
                service.tally.error(error.code);
            }
            caller.peer.reply(Reply::new(caller.id.clone(), outcome), Some(ticket));
        });
        // Its first step happens here and now, so that requests take their places in the order that they came.
        if tokio::task::unconstrained(&mut request).now_or_never().is_none() {
            self.requests.spawn(request);
        }
    }

    /// It cannot be undone, so a gateway can hand the rest of the connection to its client.
    fn act_for(&self, name: String) -> Result<Answer, ErrorReply> {
        require(is_tenant_name(&name) || user_in(&name).is_some(), TENANT_NAME_RULE)?;
        let trusted = is_gateway(&self.service.engines.current().config, self.peer.uid);
        if self.used.is_cancelled() || self.peer.acts_for.set((name.into(), trusted)).is_err() {
            return Err(ErrorReply::new(
                ErrorCode::NotPermitted,
                "act_for must be a connection's first request",
            ));
        }
        Ok(Answer::Small(json!({})))
    }

    fn cancel(&self, target: &Value) -> Answer {
        let in_flight = lock(&self.in_flight);
        let found = in_flight
            .values()
            .filter(|request| request.id == *target)
            .inspect(|request| request.cancel.cancel())
            .count();
        Answer::Small(json!({ "cancelled": found > 0 }))
    }

    /// Puts something into an inbox of the request `target`, and answers once that has taken it.
    fn pass_on<T>(
        &self,
        target: &Value,
        inbox: fn(&InFlight) -> &Option<mpsc::UnboundedSender<T>>,
        item: impl FnOnce(oneshot::Sender<()>) -> T,
        missing: &'static str,
    ) -> BoxFuture<'static, Result<Answer, ErrorReply>> {
        let (taken, wait) = oneshot::channel();
        let in_flight = lock(&self.in_flight);
        let mut named = in_flight.values().filter(|request| request.id == *target);
        if let Some(inbox) = named.find_map(|request| inbox(request).as_ref()) {
            let _ = inbox.send(item(taken));
        }
        let dropped = move |_| ErrorReply::new(ErrorCode::NotFound, missing);
        wait.map(move |taken| taken.map(|()| Answer::Small(json!({}))).map_err(dropped)).boxed()
    }
}

fn too_large(length: usize) -> ErrorReply {
    ErrorReply::new(
        ErrorCode::TooLarge,
        format_args!("the frame is {length} bytes; the most is {MAX_REQUEST_BYTES}"),
    )
}

fn open_inbox<T>(inbox: &Inbox<T>) -> mpsc::UnboundedSender<T> {
    let (sender, receiver) = mpsc::unbounded_channel();
    *lock(inbox) = Some(receiver);
    sender
}
