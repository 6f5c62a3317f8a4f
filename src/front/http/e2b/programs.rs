//! The programs that the gateway itself runs in a sandbox: to make its users, and a template's start command.

use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::{Instant, sleep, timeout_at};

use super::error::E2bError;
use super::sandbox::{RECORD, ROOT, Record, Setup};
use crate::client::{Client, Process};
use crate::front::http::gateway::Gateway;
use crate::protocol::{ProcessOptions, SessionInfo};

/// As in E2B, a command gets a login shell.
const SHELL: &str = r#"exec "$(command -v bash || echo sh)" -l -c "$1""#;
const MAX_SHOWN_BYTES: usize = 1000;
const READY_PAUSE: Duration = Duration::from_millis(100);
/// Less than the SDKs' usual timeout.
const READY_PATIENCE: Duration = Duration::from_secs(55);

/// A session to run programs in.
#[derive(Clone, Copy)]
pub struct Shell<'a> {
    pub client: &'a Client,
    pub id: &'a str,
}

pub fn as_root<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> ProcessOptions {
    ProcessOptions { user: Some(ROOT.into()), cwd: Some("/".into()), ..ProcessOptions::argv(argv) }
}

/// Without `user`, it runs as the template's.
pub fn command(setup: &Setup, text: &str, user: Option<&str>) -> ProcessOptions {
    let user = user.unwrap_or(setup.user());
    let argv = ProcessOptions::argv(["/bin/sh", "-c", SHELL, "sh", text]);
    ProcessOptions {
        user: Some(user.into()),
        cwd: Some(setup.folder_of(user)),
        env: setup.env.clone(),
        ..argv
    }
}

fn failed(message: impl std::fmt::Display) -> E2bError {
    E2bError::new(StatusCode::UNPROCESSABLE_ENTITY, message)
}

impl Shell<'_> {
    async fn start(self, program: &ProcessOptions) -> Result<Process, E2bError> {
        let process =
            self.client.process(self.id, self.client.start_process(self.id, program).await?.process);
        // It may have ended already.
        let _ = process.write(b"", true).await;
        Ok(process)
    }

    /// Runs a program to its end, and hands on what it prints. A failure has the last of that.
    pub async fn run(self, program: &ProcessOptions, show: impl FnMut(&[u8])) -> Result<(), E2bError> {
        follow(&self.start(program).await?, show).await
    }

    pub async fn add_user(self, name: &str) -> Result<(), E2bError> {
        if name.len() > 32
            || !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        {
            return Err(E2bError::invalid(format_args!("\"{name:.64}\" cannot be a user's name")));
        }
        let added =
            self.run(&as_root(["/bin/sh", "-c", include_str!("account.sh"), "sh", name]), |_| {}).await;
        added.map_err(|fault| E2bError {
            message: format!("cannot add the user {name}: {}", fault.message),
            ..fault
        })
    }

    pub async fn launch(self, setup: &Setup) -> Result<Option<Process>, E2bError> {
        match &setup.start {
            Some(start) => self.start(&command(setup, start, None)).await.map(Some),
            None => Ok(None),
        }
    }

    /// Repeats the template's ready command until it succeeds, unless its start command fails first.
    pub async fn wait_until_ready(
        self,
        setup: &Setup,
        started: Option<Process>,
        patience: Duration,
    ) -> Result<(), E2bError> {
        let Some(ready) = &setup.ready else { return Ok(()) };
        let deadline = Instant::now() + patience;
        let mut last = "it has not ended".to_owned();
        let watching = async {
            if let Some(started) = &started {
                follow(started, |_| {}).await.map_err(|fault| {
                    failed(format_args!("the start command has failed: {}", fault.message))
                })?;
            }
            std::future::pending().await
        };
        let trying = async {
            loop {
                match self.run(&command(setup, ready, None), |_| {}).await {
                    Err(fault) if fault.status == StatusCode::UNPROCESSABLE_ENTITY => last = fault.message,
                    other => return other,
                }
                sleep(READY_PAUSE).await;
            }
        };
        let waited = timeout_at(deadline, async {
            tokio::select! { failure = watching => failure, ready = trying => ready }
        })
        .await;
        waited.unwrap_or_else(|_| {
            Err(failed(format_args!("the ready command did not succeed in {} s: {last}", patience.as_secs())))
        })
    }
}

async fn follow(process: &Process, mut show: impl FnMut(&[u8])) -> Result<(), E2bError> {
    let mut offset = 0;
    let mut tail = Vec::new();
    loop {
        let read = process.read(offset, None).await?;
        for piece in &read.output {
            show(&piece.data);
            tail.extend_from_slice(&piece.data);
            tail.drain(..tail.len().saturating_sub(MAX_SHOWN_BYTES));
        }
        offset = read.offset;
        match read.ended {
            Some(ended) if ended.exit_code == Some(0) => return Ok(()),
            Some(ended) => {
                let how = ended.message.unwrap_or_default();
                let tail = String::from_utf8_lossy(&tail);
                return Err(failed(format!("{how}\n{tail}").trim_end()));
            }
            None => {}
        }
    }
}

/// No process is copied or stored. So a template's start command runs in each new sandbox, and in one that has lost its own.
pub async fn see_to_start(
    gateway: &Gateway,
    client: &Client,
    session: &SessionInfo,
    record: &Record,
) -> Result<(), E2bError> {
    let is_due =
        |session: &SessionInfo, record: &Record| session.put_away || record.started != Some(session.restarts);
    if (record.setup.start.is_none() && record.setup.ready.is_none()) || !is_due(session, record) {
        return Ok(());
    }
    let shell = Shell { client, id: &session.session };
    // This gives it a jail, if it has none.
    client.list_processes(shell.id).await?;
    let started = {
        let _alone = gateway.noting.lock().await;
        let session = client.look_up_session(shell.id).await?.map_err(E2bError::gone_because)?;
        match Record::of(&session).filter(|record| is_due(&session, record)) {
            Some(record) => {
                let started = shell.launch(&record.setup).await?;
                client
                    .set_note(shell.id, RECORD, &Record { started: Some(session.restarts), ..record }.note())
                    .await?;
                started
            }
            None => None,
        }
    };
    shell.wait_until_ready(&record.setup, started, READY_PATIENCE).await
}
