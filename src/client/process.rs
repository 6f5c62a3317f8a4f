//! A program that runs beside a session's cells.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::calls::Client;
use super::error::Error;
use crate::protocol::{Bytes, ProcessOptions, ProcessOutput, ProcessState, TerminalSize};

/// The way to a process of a session. The process lives on when this is dropped.
#[derive(Clone, Debug)]
pub struct Process {
    client: Client,
    session: String,
    number: u64,
}

impl Client {
    /// Starts a process in a session. [`Self::process`] takes the number in its state.
    pub async fn start_process(
        &self,
        session: &str,
        options: &ProcessOptions,
    ) -> Result<ProcessState, Error> {
        let mut fields = json!(options);
        fields["session"] = session.into();
        self.call("process_start", &fields).await
    }

    /// A session's processes, and the last that have ended.
    pub async fn list_processes(&self, session: &str) -> Result<Vec<ProcessState>, Error> {
        #[derive(Deserialize)]
        struct Listing {
            processes: Vec<ProcessState>,
        }
        Ok(self.call::<Listing>("process_list", &json!({ "session": session })).await?.processes)
    }

    /// The process of that number, whichever connection started it.
    pub fn process(&self, session: &str, number: u64) -> Process {
        Process { client: self.clone(), session: session.into(), number }
    }
}

impl Process {
    fn with(&self, mut fields: Value) -> Value {
        (fields["session"], fields["process"]) = (self.session.as_str().into(), self.number.into());
        fields
    }

    /// Its output from `offset` on. Waits until there is some or it has ended, and no longer than `wait`.
    pub async fn read(&self, offset: u64, wait: Option<Duration>) -> Result<ProcessOutput, Error> {
        self.client
            .call("process_read", &self.with(json!({ "offset": offset, "wait_ms": millis(wait) })))
            .await
    }

    /// Sends input; `eof` ends it. Returns once the process's input has taken it.
    pub async fn write(&self, data: &[u8], eof: bool) -> Result<(), Error> {
        self.client.order("process_write", self.with(json!({ "data": Bytes::from(data), "eof": eof }))).await
    }

    /// Sends a signal to its process group.
    pub async fn signal(&self, signal: i32) -> Result<(), Error> {
        self.client.order("process_signal", self.with(json!({ "signal": signal }))).await
    }

    /// Sends a signal to the process itself, and not to its process group.
    pub async fn signal_alone(&self, signal: i32) -> Result<(), Error> {
        self.client.order("process_signal", self.with(json!({ "signal": signal, "alone": true }))).await
    }

    /// Changes the size of its terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<(), Error> {
        self.client.order("process_resize", self.with(json!({ "terminal": size }))).await
    }

    /// Its state, once it has ended or `wait` has passed.
    pub async fn wait(&self, wait: Option<Duration>) -> Result<ProcessState, Error> {
        self.client.call("process_wait", &self.with(json!({ "wait_ms": millis(wait) }))).await
    }
}

fn millis(wait: Option<Duration>) -> Option<u64> {
    wait.map(|wait| wait.as_millis().try_into().unwrap_or(u64::MAX))
}
