//! A run in flight.

use serde::de::IgnoredAny;
use serde_json::json;

use super::connection::{Call, Incoming, decode};
use super::{Client, Error};
use crate::protocol::{Audit, Bytes, RunResult, Stream};

/// A run in flight. Dropping it cancels the run.
pub struct Run {
    client: Client,
    call: Call,
}

/// What a [`Run`] yields.
#[derive(Debug)]
#[non_exhaustive]
pub enum RunEvent {
    /// A piece of output, if the request set `stream`.
    Output(Stream, Bytes),
    /// The result: the last event.
    Finished(Box<RunResult>),
}

impl Run {
    pub(super) fn new(client: Client, call: Call) -> Self {
        Self { client, call }
    }

    /// The next event. Nothing is lost if the future is dropped.
    pub async fn next_event(&mut self) -> Result<RunEvent, Error> {
        match self.call.next().await {
            Incoming::Output(stream, data) => Ok(RunEvent::Output(stream, data)),
            Incoming::Reply(reply) => decode(&reply?).map(RunEvent::Finished),
        }
    }

    /// Skips to the result.
    pub async fn result(self) -> Result<RunResult, Error> {
        self.call.result().await
    }

    pub(crate) async fn audit(self) -> Result<Audit, Error> {
        self.call.result().await
    }

    /// Asks the daemon to stop the run. Its result still comes, as `cancelled` unless it had ended.
    pub fn cancel(&self) {
        self.call.cancel();
    }

    /// As [`Self::write_stdin`], for any number of pieces and after the run has been given away.
    pub(crate) fn stdin(&self) -> impl AsyncFn(&[u8], bool) -> Result<(), Error> + use<> {
        let (client, target) = (self.client.clone(), self.call.id);
        async move |data, eof| {
            let fields = json!({ "target": target, "data": Bytes::from(data), "eof": eof });
            client.call::<IgnoredAny>("stdin", &fields).await.map(drop)
        }
    }

    /// Sends more input to a run that set `stdin_open`; `eof` ends the input. The future completes when the
    /// program has room for more, and does not borrow the run, so events can be read meanwhile.
    pub fn write_stdin(&self, data: &[u8], eof: bool) -> impl Future<Output = Result<(), Error>> + use<> {
        let fields = json!({ "target": self.call.id, "data": Bytes::from(data), "eof": eof });
        let client = self.client.clone();
        async move { client.call::<IgnoredAny>("stdin", &fields).await.map(drop) }
    }
}
