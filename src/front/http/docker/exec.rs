//! More programs in a running container.

use std::sync::{Arc, Mutex, Weak};

use axum::extract::Request;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::container::{Container, exit_code, terminal_size};
use super::error::{DockerError, Reply};
use super::hijack::{Hijack, Output};
use super::host_config::refuse;
use super::query::{self, Query, read_json, status};
use super::record::words;
use crate::client::{Error, Process};
use crate::config::image::{ImageConfig, or_default};
use crate::hash::random;
use crate::protocol::{ErrorCode, ProcessOptions, Stream, TerminalSize};
use crate::sys::lock::lock;

/// Docker's, for a program that could not be started.
const NOT_STARTED_CODE: i32 = 126;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Settings {
    #[serde(deserialize_with = "words")]
    cmd: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    env: Vec<String>,
    user: Option<String>,
    working_dir: Option<String>,
    console_size: Option<[u16; 2]>,
    tty: Option<bool>,
    attach_stdin: Option<bool>,
    attach_stdout: Option<bool>,
    attach_stderr: Option<bool>,
    privileged: Option<bool>,
    detach: Option<bool>,
}

pub struct Exec {
    pub id: String,
    container: Weak<Container>,
    /// Until it is started.
    options: Mutex<Option<ProcessOptions>>,
    /// Its input, its output and its errors.
    attached: [bool; 3],
    /// The part of its description that never changes.
    about: Value,
    state: watch::Sender<State>,
}

#[derive(Clone, Default)]
struct State {
    /// While it runs.
    process: Option<Process>,
    pid: i32,
    /// The error is a failure of ours.
    end: Option<Result<i32, String>>,
}

pub fn is_wanted([stdout, stderr]: [bool; 2], stream: Stream) -> bool {
    if stream == Stream::Stdout { stdout } else { stderr }
}

pub fn size_in(query: &Query) -> Result<TerminalSize, DockerError> {
    Ok(terminal_size(query.parsed("h")?.zip(query.parsed("w")?).map(Into::into)))
}

impl Exec {
    pub async fn new(container: &Arc<Container>, request: Request) -> Result<Arc<Self>, DockerError> {
        let given: Settings = read_json(request.into_body()).await?;
        container.require_running()?;
        if given.privileged == Some(true) {
            return Err(refuse("--privileged (Privileged)"));
        } else if given.cmd.is_empty() {
            return Err(DockerError::invalid("No exec command specified"));
        }
        let attached =
            [given.attach_stdin, given.attach_stdout, given.attach_stderr].map(Option::unwrap_or_default);
        let id = random().map_err(DockerError::internal)?;
        let is_terminal = given.tty == Some(true);
        let about = json!({
            "ID": id,
            "ContainerID": container.record.id,
            "OpenStdin": attached[0],
            "OpenStdout": attached[1],
            "OpenStderr": attached[2],
            "ProcessConfig": { "entrypoint": format!("{:.256}", given.cmd[0]), "tty": is_terminal, "privileged": false },
        });
        let options = ProcessOptions {
            env: ImageConfig { env: given.env, ..ImageConfig::default() }.variables(),
            user: given.user.filter(|user| !user.is_empty()),
            cwd: given.working_dir.filter(|folder| !folder.is_empty()),
            terminal: is_terminal.then(|| terminal_size(given.console_size)),
            lossless: true,
            ..ProcessOptions::argv(given.cmd)
        };
        let container = Arc::downgrade(container);
        Ok(Arc::new(Self {
            id,
            container,
            options: Some(options).into(),
            attached,
            about,
            state: watch::Sender::default(),
        }))
    }

    pub async fn start(self: Arc<Self>, mut request: Request) -> Reply {
        let hijack = Hijack::of(&mut request);
        let given: Settings = read_json(request.into_body()).await?;
        let container =
            self.container.upgrade().ok_or_else(|| DockerError::missing("exec instance", &self.id))?;
        container.require_running()?;
        let mut options = lock(&self.options).take().ok_or_else(|| {
            DockerError::conflict(format_args!("exec {} has been started already", self.id))
        })?;
        options.terminal =
            options.terminal.map(|size| given.console_size.map_or(size, |size| terminal_size(Some(size))));
        let client = container.daemon.client().await?;
        let is_detached = given.detach == Some(true);
        // The client's word on a terminal says how it reads the stream.
        let is_terminal = given.tty.unwrap_or(options.terminal.is_some());
        let started = match client.start_process(&container.session, &options).await {
            Ok(started) => started,
            Err(Error::Reply(reply))
                if (reply.errno.is_some() || reply.code == ErrorCode::InvalidRequest) && !is_detached =>
            {
                container.require_running()?;
                self.state.send_modify(|state| state.end = Some(Ok(NOT_STARTED_CODE)));
                return hijack.answer(is_terminal, async move |input, mut output| {
                    let _ = output.send([(Stream::Stderr, format!("nscell: {reply}\n").as_bytes())]).await;
                    (input, output)
                });
            }
            Err(error) => return Err(error.into()),
        };
        let process = client.process(&container.session, started.process);
        self.state.send_modify(|state| (state.process, state.pid) = (Some(process.clone()), started.pid));
        let has_input = self.attached[0] && !is_detached;
        let closes = options.terminal.is_none();
        if !has_input && closes {
            let process = process.clone();
            tokio::spawn(async move { process.write(b"", true).await });
        }
        if is_detached {
            tokio::spawn(async move { self.follow(&container, &process, None).await });
            return status(StatusCode::OK);
        }
        hijack.answer(is_terminal, async move |mut input, mut output| {
            let visit = container.visit();
            let hang_up = output.hang_up();
            let feeding = async {
                if has_input {
                    input.feed(&process, closes).await;
                }
                // The program goes on without its client, but no longer keeps the container from being idle.
                hang_up.await;
                drop(visit);
                std::future::pending().await
            };
            tokio::select! { () = self.follow(&container, &process, Some(&mut output)) => {}, () = feeding => {} }
            (input, output)
        })
    }

    async fn follow(&self, container: &Container, process: &Process, mut output: Option<&mut Output>) {
        let (mut offset, [_, wanted @ ..]) = (0, self.attached);
        let end = loop {
            let read = match process.read(offset, None).await {
                Ok(read) => read,
                Err(error) => break Err(DockerError::from(error).message),
            };
            let pieces = read.output.iter().filter(|piece| is_wanted(wanted, piece.stream));
            let pieces: Vec<_> = pieces.map(|piece| (piece.stream, &*piece.data)).collect();
            if let Some(open) = &mut output
                && open.send(pieces).await.is_err()
            {
                output = None;
            }
            offset = read.offset;
            if let Some(ended) = read.ended {
                break exit_code(&ended);
            }
        };
        let end = match end {
            Err(_) if container.was_stopped().await => Ok(128 + libc::SIGKILL),
            end => end,
        };
        if let Some((output, Err(cause))) = output.zip(Some(&end)) {
            let _ = output.send([(Stream::Stderr, format!("nscell: {cause}\n").as_bytes())]).await;
        }
        self.state.send_modify(|state| (state.process, state.end) = (None, Some(end)));
    }

    pub fn inspect(&self) -> Reply {
        let state = self.state.borrow().clone();
        let mut about = self.about.clone();
        // A failure of ours must not pass for the program's exit code.
        about["ExitCode"] = state.end.transpose().map_err(DockerError::internal)?.into();
        (about["Running"], about["Pid"]) = (state.process.is_some().into(), state.pid.into());
        query::json(about)
    }

    pub async fn resize(&self, query: &Query) -> Reply {
        let process = self.state.borrow().process.clone();
        process
            .ok_or_else(|| DockerError::conflict(format_args!("exec {} is not running", self.id)))?
            .resize(size_in(query)?)
            .await?;
        status(StatusCode::OK)
    }
}
