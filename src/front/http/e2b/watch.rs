//! Watching a folder. `kernels/watch.py` does that in the sandbox, and answers each request with a line of events.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::entries::{is_folder, stat};
use super::error::E2bError;
use super::rpc::Call;
use super::sandbox::Sandbox;
use crate::client::Process;
use crate::protocol::{ProcessOptions, ProcessState, Stream};

const SCRIPT: &str = include_str!("kernels/watch.py");
const MAX_ANSWER_BYTES: usize = 4 << 20;
/// The script stops collecting at half of this.
const MAX_EVENTS: usize = 20_000;
const ANSWER_TIME: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Watched {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

struct Watcher {
    process: Process,
    watched: Watched,
    offset: u64,
}

/// Ends a watcher whose stream has been dropped.
struct Ending(Process);

impl Drop for Ending {
    fn drop(&mut self) {
        let process = self.0.clone();
        tokio::spawn(async move { process.signal(libc::SIGKILL).await });
    }
}

impl Watcher {
    async fn start(sandbox: &Sandbox, watched: Watched) -> Result<(u64, Self), E2bError> {
        let watched = Watched { path: sandbox.absolute(&watched.path), ..watched };
        if !is_folder(&stat(sandbox, &watched.path).await?) {
            return Err(E2bError::invalid(format_args!("{:?} is not a folder", watched.path)));
        }
        let script = sandbox.install("watch.py", SCRIPT).await?;
        let mut options = ProcessOptions::argv([script, watched.path.clone(), watched.recursive.to_string()]);
        (options.language, options.note) = (Some("python".into()), Some(json!(watched).to_string()));
        options.user.clone_from(&sandbox.user);
        let number = sandbox.client.start_process(&sandbox.id, &options).await?.process;
        let mut watcher = Self { process: sandbox.client.process(&sandbox.id, number), watched, offset: 0 };
        // It says that it is ready.
        watcher.hear(sandbox, Some(ANSWER_TIME)).await?;
        Ok((number, watcher))
    }

    async fn find(sandbox: &Sandbox, named: &Named) -> Result<Self, E2bError> {
        let as_watcher = |state: ProcessState| {
            let watched = serde_json::from_str(state.note.as_ref()?).ok()?;
            Some(Self {
                process: sandbox.client.process(&sandbox.id, state.process),
                watched,
                offset: state.offset,
            })
        };
        let mut all = sandbox.client.list_processes(&sandbox.id).await?.into_iter();
        let found = all.find(|state| state.running && state.process.to_string() == named.watcher_id);
        found.and_then(as_watcher).ok_or_else(|| E2bError::not_found("no such watcher"))
    }

    /// The events in its next answer.
    async fn hear(&mut self, sandbox: &Sandbox, wait: Option<Duration>) -> Result<Vec<Value>, E2bError> {
        let mut line = Vec::new();
        let mut complaint = String::new();
        let failed = |why: &str| {
            E2bError::new(StatusCode::INTERNAL_SERVER_ERROR, format_args!("the watcher has failed: {why}"))
        };
        while !line.ends_with(b"\n") {
            let read = self.process.read(self.offset, wait).await?;
            for piece in &read.output {
                match piece.stream {
                    Stream::Stdout => line.extend_from_slice(&piece.data),
                    Stream::Stderr => complaint = String::from_utf8_lossy(&piece.data).into(),
                }
            }
            if read.ended.is_some() || read.output.is_empty() || line.len() > MAX_ANSWER_BYTES {
                return Err(failed(complaint.lines().last().unwrap_or("it does not answer")));
            }
            self.offset = read.offset;
        }
        // The sandbox can write here too, and an event takes far more memory than its text.
        if line.iter().filter(|byte| **byte == b'[').count() > MAX_EVENTS {
            return Err(failed("it has too many events"));
        }
        let mut events = Vec::new();
        for batch in serde_json::Deserializer::from_slice(&line).into_iter::<Vec<(String, String)>>() {
            for (kind, name) in batch.map_err(|_| failed("its answer is unreadable"))? {
                let entry = match self.watched.include_entry {
                    true => {
                        stat(sandbox, &sandbox.absolute(&format!("{}/{name}", self.watched.path))).await.ok()
                    }
                    false => None,
                };
                events.push(json!({ "name": name, "type": format!("EVENT_TYPE_{kind}"), "entry": entry }));
            }
        }
        Ok(events)
    }
}

pub async fn stream(sandbox: Arc<Sandbox>, call: Arc<Call>) -> Result<(), E2bError> {
    let (_, mut watcher) = Watcher::start(&sandbox, call.only().await?).await?;
    let _ending = Ending(watcher.process.clone());
    call.send(json!({ "start": {} })).await;
    loop {
        watcher.process.write(b"w", false).await?;
        for event in call.keeping_alive(&json!({ "keepalive": {} }), watcher.hear(&sandbox, None)).await? {
            call.send(json!({ "filesystem": event })).await;
        }
    }
}

pub async fn create(sandbox: &Sandbox, watched: Watched) -> Result<Value, E2bError> {
    Ok(json!({ "watcherId": Watcher::start(sandbox, watched).await?.0.to_string() }))
}

pub async fn poll(sandbox: &Sandbox, named: Named) -> Result<Value, E2bError> {
    let mut watcher = Watcher::find(sandbox, &named).await?;
    watcher.process.write(b"n", false).await?;
    Ok(json!({ "events": watcher.hear(sandbox, Some(ANSWER_TIME)).await? }))
}

pub async fn remove(sandbox: &Sandbox, named: Named) -> Result<Value, E2bError> {
    Watcher::find(sandbox, &named).await?.process.signal(libc::SIGKILL).await?;
    Ok(json!({}))
}
