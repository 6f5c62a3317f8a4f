//! Many calls on one socket: ids go out, and replies find their callers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::AbortHandle;

use super::error::Error;
use crate::protocol::{
    Bytes, Data, ErrorCode, ErrorReply, MAX_REQUEST_BYTES, MAX_TOOL_BYTES, Stream, ToolCall, ToolError, frame,
};

pub struct Connection {
    calls: Arc<Mutex<Calls>>,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    task: AbortHandle,
    daemon: Option<tokio::sync::Mutex<Child>>,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: HashMap<u64, mpsc::UnboundedSender<Incoming>>,
    /// For some of those: how many more events may lie unread.
    room: HashMap<u64, Arc<Semaphore>>,
    ended: Option<Error>,
}

pub enum Incoming {
    Output(Stream, Bytes),
    Call(ToolCall),
    Reply(Result<Box<RawValue>, Error>),
}

fn lock(calls: &Mutex<Calls>) -> MutexGuard<'_, Calls> {
    calls.lock().unwrap_or_else(PoisonError::into_inner)
}

fn end(calls: &Mutex<Calls>, error: Error) {
    let mut calls = lock(calls);
    let error = calls.ended.get_or_insert(error).clone();
    for (_, caller) in calls.waiting.drain() {
        let _ = caller.send(Incoming::Reply(Err(error.clone())));
    }
}

impl Connection {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static, daemon: Option<Child>) -> Arc<Self> {
        let calls = Arc::<Mutex<Calls>>::default();
        let (outgoing, frames) = mpsc::unbounded_channel();
        let task = tokio::spawn(drive(stream, frames, calls.clone())).abort_handle();
        Arc::new(Self { calls, outgoing, task, daemon: daemon.map(Into::into) })
    }

    pub fn is_private(&self) -> bool {
        self.daemon.is_some()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.calls).ended.is_some()
    }

    pub async fn close(&self) {
        self.task.abort();
        end(&self.calls, Error::Disconnected("the client was closed".into()));
        if let Some(daemon) = &self.daemon {
            let _ = daemon.lock().await.wait().await;
        }
    }

    pub fn send(self: &Arc<Self>, op: &str, fields: &impl Serialize) -> Result<Call, Error> {
        self.send_attached(op, fields, None)
    }

    /// `data` follows in a frame of its own.
    pub fn send_attached(
        self: &Arc<Self>,
        op: &str,
        fields: &impl Serialize,
        data: Option<&[u8]>,
    ) -> Result<Call, Error> {
        let (caller, incoming) = mpsc::unbounded_channel();
        let id = self.post(op, fields, data, Some(caller))?;
        Ok(Call { connection: self.clone(), id, incoming, room: None })
    }

    /// Queues one request. Without a `caller`, its reply is dropped.
    fn post(
        &self,
        op: &str,
        fields: &impl Serialize,
        data: Option<&[u8]>,
        caller: Option<mpsc::UnboundedSender<Incoming>>,
    ) -> Result<u64, Error> {
        #[derive(Serialize)]
        struct Request<'a, T> {
            id: u64,
            op: &'a str,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            attached: bool,
            #[serde(flatten)]
            fields: T,
        }
        let id = {
            let mut calls = lock(&self.calls);
            calls.last_id += 1;
            calls.last_id
        };
        let mut frame = frame::encode(&Request { id, op, attached: data.is_some(), fields })
            .map_err(ErrorReply::invalid)?;
        data.map_or(Ok(()), |data| frame::attach(&mut frame, data)).map_err(ErrorReply::invalid)?;
        let size = frame.len() - frame::HEADER_BYTES;
        if size > MAX_REQUEST_BYTES {
            let message = format!("the request is {size} bytes; the most is {MAX_REQUEST_BYTES}");
            return Err(ErrorReply::new(ErrorCode::TooLarge, message).into());
        }
        let mut calls = lock(&self.calls);
        if let Some(error) = &calls.ended {
            return Err(error.clone());
        }
        calls.waiting.extend(caller.map(|caller| (id, caller)));
        let _ = self.outgoing.send(frame);
        Ok(id)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A request in flight. Dropping it before its reply cancels it.
pub struct Call {
    pub connection: Arc<Connection>,
    pub id: u64,
    incoming: mpsc::UnboundedReceiver<Incoming>,
    room: Option<Arc<Semaphore>>,
}

impl Call {
    pub async fn next(&mut self) -> Incoming {
        let over = || Incoming::Reply(Err(Error::Disconnected("the call is over".into())));
        let incoming = self.incoming.recv().await.unwrap_or_else(over);
        self.room.iter().for_each(|room| room.add_permits(1));
        incoming
    }

    /// With so many events unread, the connection is not read any further.
    pub fn limit_unread(&mut self, events: usize) {
        let room = self.room.insert(Arc::new(Semaphore::new(events)));
        lock(&self.connection.calls).room.insert(self.id, room.clone());
    }

    pub async fn result<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        loop {
            match self.next().await {
                Incoming::Reply(reply) => return decode(&reply?),
                Incoming::Call(call) => {
                    let unserved = ToolError::new("RuntimeError", "the client does not serve this tool");
                    self.answer(&call, Err(unserved))?
                }
                Incoming::Output(..) => {}
            }
        }
    }

    pub fn answer(&self, call: &ToolCall, outcome: Result<Data, ToolError>) -> Result<(), Error> {
        #[derive(Serialize)]
        struct Fields {
            target: u64,
            call: u32,
            value: Option<Data>,
            exception: Option<ToolError>,
        }
        let (value, exception) = match outcome {
            Ok(value) if value.json().len() <= MAX_TOOL_BYTES => (Some(value), None),
            Ok(_) => (None, Some(ToolError::new("ValueError", "the tool's result is over 16 MiB"))),
            Err(ToolError { name, message }) => {
                (None, Some(ToolError::new(format!("{name:.255}"), format_args!("{message:.65535}"))))
            }
        };
        let fields = Fields { target: self.id, call: call.call, value, exception };
        self.connection.post("tool_result", &fields, None, None).map(drop)
    }

    pub fn cancel(&self) {
        let _ = self.connection.post("cancel", &serde_json::json!({ "target": self.id }), None, None);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        lock(&self.connection.calls).room.remove(&self.id).inspect(|room| room.close());
        let unanswered = lock(&self.connection.calls).waiting.remove(&self.id).is_some();
        if unanswered {
            self.cancel();
        }
    }
}

pub fn decode<T: DeserializeOwned>(result: &RawValue) -> Result<T, Error> {
    serde_json::from_str(result.get()).map_err(|error| Error::Protocol(error.to_string()))
}

async fn drive(
    stream: impl AsyncRead + AsyncWrite,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
    calls: Arc<Mutex<Calls>>,
) {
    let (reader, mut writer) = tokio::io::split(stream);
    let writing = async {
        while let Some(frame) = frames.recv().await {
            if writer.write_all(&frame).await.is_err() || writer.flush().await.is_err() {
                break;
            }
        }
        // Replies may still be on their way, and the reader learns the real cause.
        std::future::pending().await
    };
    let reading = async {
        let mut reader = BufReader::new(reader);
        loop {
            if let Err(error) = deliver(&mut reader, &calls).await {
                break error;
            }
        }
    };
    let error = tokio::select! { error = writing => error, error = reading => error };
    end(&calls, error);
}

async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Error> {
    let body = frame::read(reader).await.map_err(|error| Error::Disconnected(error.to_string()))?;
    body.ok_or_else(|| Error::Disconnected("it closed the connection".into()))
}

/// Reads the next message, and hands it to its caller.
async fn deliver(reader: &mut (impl AsyncRead + Unpin), calls: &Mutex<Calls>) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Frame {
        id: Option<u64>,
        event: Option<String>,
        data: Option<Box<RawValue>>,
        #[serde(default)]
        attached: bool,
        result: Option<Box<RawValue>>,
        error: Option<ErrorReply>,
    }
    let frame: Frame = serde_json::from_slice(&read_frame(reader).await?)
        .map_err(|error| Error::Protocol(error.to_string()))?;
    let Some(id) = frame.id else {
        // An error that belongs to no call is about the connection itself.
        return frame.error.map_or(Ok(()), |error| Err(error.into()));
    };
    let incoming = match (frame.event.as_deref(), frame.data, frame.result, frame.error) {
        _ if frame.attached => Incoming::Output(Stream::Stdout, read_frame(reader).await?.into()),
        (Some("stdout"), Some(data), ..) => Incoming::Output(Stream::Stdout, decode(&data)?),
        (Some("stderr"), Some(data), ..) => Incoming::Output(Stream::Stderr, decode(&data)?),
        (Some("call"), Some(data), ..) => Incoming::Call(decode(&data)?),
        (Some(_), ..) => return Ok(()),
        (None, _, Some(result), _) => Incoming::Reply(Ok(result)),
        (None, _, None, Some(error)) => Incoming::Reply(Err(error.into())),
        (None, _, None, None) => return Err(Error::Protocol("it has neither a result nor an error".into())),
    };
    let room = lock(calls).room.get(&id).cloned();
    if let Some(room) = room {
        room.acquire().await.into_iter().for_each(|permit| permit.forget());
    }
    let mut calls = lock(calls);
    let caller = match incoming {
        Incoming::Output(..) | Incoming::Call(_) => calls.waiting.get(&id).cloned(),
        Incoming::Reply(_) => calls.waiting.remove(&id),
    };
    if let Some(caller) = caller {
        let _ = caller.send(incoming);
    }
    Ok(())
}
