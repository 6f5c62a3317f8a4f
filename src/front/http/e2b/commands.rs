//! The `Process` service: commands and terminals.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::response::Response;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::E2bError;
use super::rpc::{self, Call};
use super::sandbox::Sandbox;
use crate::client::Process;
use crate::protocol::{Bytes, ProcessOptions, ProcessState, Status, Stream, TerminalSize};

/// Within what the daemon keeps of a process's note.
const MAX_NOTE_BYTES: usize = 8000;
/// Small, so that all of a tenant's writes can be blocked and the daemon still reads its connection.
const INPUT_CHUNK_BYTES: usize = 64 << 10;
/// A killed process is normally gone long before.
const DEATH_TIME: Duration = Duration::from_secs(2);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

/// What a listing tells of a command beside its arguments. The gateway's own processes have other notes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Note {
    tag: Option<String>,
    cwd: Option<String>,
    envs: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

/// The fields of all requests about one process.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Terminal>,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<i64>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

#[derive(Deserialize)]
struct Streamed {
    start: Option<About>,
    data: Option<About>,
}

impl From<Terminal> for TerminalSize {
    fn from(terminal: Terminal) -> Self {
        Self { rows: terminal.size.rows, columns: terminal.size.cols }
    }
}

pub async fn call(
    Extension(sandbox): Extension<Arc<Sandbox>>,
    Path(method): Path<String>,
    request: Request,
) -> Response {
    let wall_ms = rpc::timeout_ms(request.headers());
    match method.as_str() {
        "Start" => rpc::streaming(sandbox, request, |sandbox, call| start(sandbox, call, wall_ms)).await,
        "Connect" => rpc::streaming(sandbox, request, connect).await,
        "StreamInput" => rpc::streaming(sandbox, request, stream_input).await,
        "List" => rpc::unary(&sandbox, request, |IgnoredAny| list(&sandbox)).await,
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            rpc::unary(&sandbox, request, |about| steer(&sandbox, &method, about)).await
        }
        _ => rpc::refuse(E2bError::not_served("this call")),
    }
}

async fn start(sandbox: Arc<Sandbox>, call: Arc<Call>, wall_ms: Option<u64>) -> Result<(), E2bError> {
    let Start { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } = call.only().await?;
    let mut options = ProcessOptions::argv([cmd].into_iter().chain(args));
    (options.env, options.cwd) =
        (sandbox.env(envs.clone()), Some(sandbox.absolute(cwd.as_deref().unwrap_or_default())));
    (options.terminal, options.wall_ms) = (pty.map(Into::into), wall_ms);
    options.user.clone_from(&sandbox.user);
    let mut note = Note { tag, cwd, envs };
    if json!(note).to_string().len() > MAX_NOTE_BYTES {
        note.envs.clear();
    }
    options.note = Some(json!(note).to_string());
    let state = sandbox.client.start_process(&sandbox.id, &options).await?;
    let process = sandbox.client.process(&sandbox.id, state.process);
    if stdin == Some(false) && !state.terminal {
        process.write(b"", true).await?;
    }
    follow(&process, &ProcessState { offset: 0, ..state }, &call).await
}

async fn connect(sandbox: Arc<Sandbox>, call: Arc<Call>) -> Result<(), E2bError> {
    let (process, state) = select(&sandbox, &call.only::<About>().await?.process).await?;
    follow(&process, &state, &call).await
}

/// Sends all that comes after `state`.
async fn follow(process: &Process, state: &ProcessState, call: &Call) -> Result<(), E2bError> {
    call.send(json!({ "event": { "start": { "pid": state.pid } } })).await;
    let keepalive = json!({ "event": { "keepalive": {} } });
    let mut offset = state.offset;
    let data = |name: &str, data: &Bytes| json!({ "event": { "data": { name: data.to_base64() } } });
    loop {
        let read = call.keeping_alive(&keepalive, process.read(offset, None)).await?;
        if read.skipped > 0 {
            let told =
                format!("nscell: {} bytes of output were not read in time, and are lost\n", read.skipped);
            call.send(data("stderr", &told.into())).await;
        }
        for piece in &read.output {
            let name = if piece.stream == Stream::Stderr { "stderr" } else { "stdout" };
            call.send(data(if state.terminal { "pty" } else { name }, &piece.data)).await;
        }
        let Some(ProcessState { status, exit_code, signal, message, .. }) = read.ended else {
            offset = read.offset;
            continue;
        };
        let message = message.unwrap_or_default();
        match status {
            None => return Err(E2bError::new(StatusCode::INTERNAL_SERVER_ERROR, message)),
            Some(Status::Timeout) => return Err(E2bError::new(StatusCode::GATEWAY_TIMEOUT, message)),
            Some(_) => {}
        }
        let how = exit_code
            .map_or(format!("signal {}", signal.unwrap_or_default()), |code| format!("exit status {code}"));
        let error = (exit_code != Some(0)).then_some(message);
        let end = json!({ "exitCode": exit_code.unwrap_or(-1), "exited": exit_code.is_some(), "status": how, "error": error });
        call.send(json!({ "event": { "end": end } })).await;
        return Ok(());
    }
}

async fn running(sandbox: &Sandbox) -> Result<impl Iterator<Item = (ProcessState, Note)>, E2bError> {
    let all = sandbox.client.list_processes(&sandbox.id).await?.into_iter().filter(|state| state.running);
    Ok(all.filter_map(|state| serde_json::from_str(state.note.as_ref()?).ok().map(|note| (state, note))))
}

async fn select(
    sandbox: &Sandbox,
    Selector { pid, tag }: &Selector,
) -> Result<(Process, ProcessState), E2bError> {
    let is_meant = |(state, note): &(ProcessState, Note)| {
        *pid == Some(state.pid.into()) || (tag.is_some() && *tag == note.tag)
    };
    let (state, _) = running(sandbox)
        .await?
        .find(is_meant)
        .ok_or_else(|| E2bError::not_found("no such process is running"))?;
    Ok((sandbox.client.process(&sandbox.id, state.process), state))
}

async fn list(sandbox: &Sandbox) -> Result<Value, E2bError> {
    let describe = |(state, note): (ProcessState, Note)| {
        let config = json!({ "cmd": state.argv.first(), "args": state.argv.get(1..), "envs": note.envs, "cwd": note.cwd });
        json!({ "pid": state.pid, "tag": note.tag, "config": config })
    };
    Ok(json!({ "processes": running(sandbox).await?.map(describe).collect::<Vec<_>>() }))
}

async fn steer(sandbox: &Sandbox, method: &str, about: About) -> Result<Value, E2bError> {
    let (process, _) = select(sandbox, &about.process).await?;
    match (method, about.pty) {
        ("SendInput", _) => write(&process, about.input).await?,
        ("CloseStdin", _) => process.write(b"", true).await?,
        ("SendSignal", _) if about.signal == "SIGNAL_SIGTERM" || about.signal == libc::SIGTERM => {
            process.signal(libc::SIGTERM).await?
        }
        ("SendSignal", _) if about.signal == "SIGNAL_SIGKILL" || about.signal == libc::SIGKILL => {
            process.signal(libc::SIGKILL).await?;
            process.wait(Some(DEATH_TIME)).await?;
        }
        ("SendSignal", _) => {
            return Err(E2bError::invalid("signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL"));
        }
        (_, Some(terminal)) => process.resize(terminal.into()).await?,
        (_, None) => {}
    }
    Ok(json!({}))
}

async fn write(process: &Process, input: Input) -> Result<(), E2bError> {
    let data = Bytes::from_base64(&input.stdin.or(input.pty).unwrap_or_default());
    for chunk in
        data.map_err(|error| E2bError::invalid(format_args!("input: {error}")))?.chunks(INPUT_CHUNK_BYTES)
    {
        process.write(chunk, false).await?;
    }
    Ok(())
}

async fn stream_input(sandbox: Arc<Sandbox>, call: Arc<Call>) -> Result<(), E2bError> {
    let first = call.next::<Streamed>().await?.and_then(|message| message.start);
    let (process, _) =
        select(&sandbox, &first.ok_or_else(|| E2bError::invalid("the first message must be start"))?.process)
            .await?;
    while let Some(Streamed { data, .. }) = call.next().await? {
        write(&process, data.unwrap_or_default().input).await?;
    }
    call.send(json!({})).await;
    Ok(())
}
