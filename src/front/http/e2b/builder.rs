//! Carries out a template's steps in one system session of its tenant's, and saves that as a snapshot.
//!
//! There is no cache of steps, so no build can learn of another's or change what it gets.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use serde::Deserialize;
use tokio::time::Instant;

use super::copy::Copy;
use super::create::{limits, variables};
use super::creation::Creates;
use super::error::E2bError;
use super::programs::{Shell, as_root, command};
use super::sandbox::{ROOT, Setup, USER};
use super::templates::{Base, Build, USUAL_TEMPLATES};
use super::uploads::{Archive, Uploads};
use crate::client::{Client, Session};
use crate::front::clock::now_ms;
use crate::front::http::gateway::Gateway;
use crate::front::images::dockerfile::expand_text;
use crate::hash::random;
use crate::protocol::{ErrorReply, SessionOptions};
use crate::sys::lock::lock;

/// What the SDKs build on unless they are told otherwise.
const USUAL_IMAGE: &str = "e2bdev/base";
/// For room, and then for the steps.
const PATIENCE: Duration = Duration::from_secs(3600);
const READY_PATIENCE: Duration = Duration::from_secs(600);
/// The session of a gateway that has been killed ends after this long.
const IDLE_MS: u64 = 120_000;
const MAX_LOG_BYTES: usize = 1 << 20;
const MAX_LINE_BYTES: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
struct Login {
    username: Option<String>,
    password: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    #[serde(skip)]
    archive: Option<Arc<Archive>>,
}

impl Recipe {
    pub fn take_archives(&mut self, uploads: &Uploads) -> Result<(), E2bError> {
        for Step { files_hash, archive, .. } in &mut self.steps {
            let lacking = || E2bError::invalid("the files of a step have not been uploaded");
            *archive = files_hash.as_deref().map(|hash| uploads.get(hash).ok_or_else(lacking)).transpose()?;
        }
        Ok(())
    }
}

/// A build's lines, each with its time, and the bytes that they take.
#[derive(Default)]
pub struct Log(Mutex<(Vec<(u64, String)>, usize)>);

impl Log {
    fn add(&self, line: impl std::fmt::Display) {
        let ((lines, bytes), line) = (&mut *lock(&self.0), format!("{:.MAX_LINE_BYTES$}", line.to_string()));
        if *bytes < MAX_LOG_BYTES {
            *bytes += line.len() + size_of::<(u64, String)>();
            lines.push((
                now_ms(),
                if *bytes < MAX_LOG_BYTES { line } else { "The rest of the log is left out".into() },
            ));
        }
    }

    pub fn page(&self, offset: usize, length: usize) -> Vec<(u64, String)> {
        lock(&self.0).0.iter().skip(offset).take(length).cloned().collect()
    }
}

pub struct Builder<'a> {
    pub gateway: &'a Gateway,
    pub creates: &'a Creates,
    pub log: &'a Log,
    /// As the SDKs name the one that failed: `base`, a number from 1 on, or `finalize`.
    pub step: String,
}

impl Builder<'_> {
    pub async fn build(&mut self, mut build: Build, tags: &[String], recipe: Recipe) -> Result<(), E2bError> {
        self.step = "base".into();
        let client = self.gateway.for_operations().await?;
        let session = self.open(&client, &mut build.setup, &recipe).await?;
        let shell = Shell { client: &client, id: session.id() };
        let too_long = || E2bError::new(StatusCode::GATEWAY_TIMEOUT, "the steps took more than an hour");
        tokio::time::timeout(PATIENCE, self.take_steps(shell, &mut build.setup, &recipe.steps))
            .await
            .map_err(|_| too_long())??;

        self.step = "finalize".into();
        if recipe.start_cmd.is_some() || recipe.ready_cmd.is_some() {
            (build.setup.start, build.setup.ready) = (recipe.start_cmd, recipe.ready_cmd);
        }
        // Each sandbox runs the start command itself, and must not find its leftovers.
        build.save(&client, shell.id).await?;
        let finishing = async {
            let started = shell.launch(&build.setup).await?;
            shell.wait_until_ready(&build.setup, started, READY_PATIENCE).await?;
            build.tag(self.gateway, &client, tags).await
        };
        if let Err(fault) = finishing.await {
            let _ = client.remove_snapshot(&build.snapshot()).await;
            return Err(fault);
        }
        self.log.add(format_args!("Built {}", build.template));
        let _ = session.close().await;
        Ok(())
    }

    async fn open(&self, client: &Client, setup: &mut Setup, recipe: &Recipe) -> Result<Session, E2bError> {
        let info = client.quick_info().await?;
        let mut options = SessionOptions {
            system: true,
            ephemeral: true,
            user: Some(ROOT.into()),
            label: Some("build".into()),
            limits: limits(setup, &info),
            env: variables().into(),
            open_network: true,
            idle_ms: Some(IDLE_MS),
            ..SessionOptions::default()
        };
        let open = async |options: &SessionOptions| {
            self.creates.open(self.gateway, options, Instant::now() + PATIENCE).await
        };
        let template = match &recipe.from_image {
            None => recipe.from_template.as_deref().unwrap_or(USUAL_TEMPLATES[0]),
            Some(image) => {
                self.log.add(format_args!("FROM {image}"));
                options.environment = Some(image.clone());
                match open(&options).await {
                    Err(fault)
                        if fault.status == StatusCode::BAD_REQUEST
                            && fault.message.contains("environment") => {}
                    opened => return opened,
                }
                match self.pull(client, image, recipe.from_image_registry.as_ref()).await {
                    Ok(pulled) => {
                        options.environment = Some(pulled.clone());
                        let opened = open(&options).await;
                        return client.remove_snapshot(&pulled).await.map_err(E2bError::from).and(opened);
                    }
                    Err(fault) if fault.status == StatusCode::FORBIDDEN && image == USUAL_IMAGE => {
                        USUAL_TEMPLATES[0]
                    }
                    Err(fault) => return Err(fault),
                }
            }
        };
        self.log.add(format_args!("FROM the template {template}"));
        let base = Base::find(self.gateway, client, &info, template).await?;
        *setup = Setup {
            memory_mb: setup.memory_mb,
            cpu_count: setup.cpu_count,
            disk_mb: setup.disk_mb,
            ..base.setup
        };
        open(&SessionOptions { environment: base.environment, ..options }).await
    }

    /// Returns the name of a snapshot.
    async fn pull(&self, client: &Client, image: &str, login: Option<&Login>) -> Result<String, E2bError> {
        let login = login.map(|login| {
            login
                .username
                .as_deref()
                .zip(login.password.as_deref())
                .ok_or_else(|| E2bError::not_served("this kind of login; give a user and a password"))
        });
        let login = login.transpose()?;
        let name = format!("base-{:.16}", random().map_err(ErrorReply::internal)?);
        Ok(client.pull_snapshot(image, Some(&name), login).await?.snapshot)
    }

    async fn take_steps(
        &mut self,
        shell: Shell<'_>,
        setup: &mut Setup,
        steps: &[Step],
    ) -> Result<(), E2bError> {
        shell.add_user(USER).await?;
        for (step, number) in steps.iter().zip(1..) {
            self.step = format!("{number}");
            let shown = format!("{} {}", step.kind, step.args.join(" "));
            self.log.add(format_args!("[{number}/{}] {shown}", steps.len()));
            let taken = self.take_step(shell, setup, step).await;
            taken.map_err(|fault| E2bError {
                message: format!("{:.400} failed: {}", shown.trim_end(), fault.message),
                ..fault
            })?;
        }
        Ok(())
    }

    async fn take_step(&self, shell: Shell<'_>, setup: &mut Setup, step: &Step) -> Result<(), E2bError> {
        let given = |index: usize| step.args.get(index).map(String::as_str).filter(|word| !word.is_empty());
        let needed = |index| given(index).ok_or_else(|| E2bError::invalid("it lacks an argument"));
        match step.kind.to_ascii_uppercase().as_str() {
            "RUN" => {
                let mut line = Vec::new();
                let show = |data: &[u8]| {
                    for part in data.split_inclusive(|byte| *byte == b'\n') {
                        line.extend_from_slice(part);
                        if part.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                            self.log.add(String::from_utf8_lossy(&std::mem::take(&mut line)).trim_end());
                        }
                    }
                };
                let ran = shell.run(&command(setup, needed(0)?, given(1)), show).await;
                (!line.is_empty()).then(|| self.log.add(String::from_utf8_lossy(&line)));
                ran?
            }
            "COPY" | "ADD" => {
                let mode = given(3)
                    .map(|text| u32::from_str_radix(text, 8).map_err(E2bError::invalid))
                    .transpose()?;
                let copy = Copy {
                    archive: step.archive.clone().ok_or_else(|| E2bError::invalid("it has no files"))?,
                    source: needed(0)?.into(),
                    destination: setup.absolute(setup.user(), needed(1)?),
                    is_into_folder: matches!(needed(1)?.rsplit('/').next(), Some("" | "." | "..")),
                    owner: given(2).unwrap_or(setup.user()).into(),
                    mode,
                };
                copy.carry_out(shell).await?
            }
            "ENV" | "ARG" => {
                let mut printed = Vec::new();
                shell
                    .run(&as_root(["cat", "/proc/self/environ"]), |data| printed.extend_from_slice(data))
                    .await?;
                let printed = String::from_utf8_lossy(&printed);
                let own = printed
                    .split('\0')
                    .filter_map(|pair| pair.split_once('='))
                    .map(|(name, value)| (name.into(), value.into()));
                let known: BTreeMap<String, String> = own.chain(setup.env.clone()).collect();
                for pair in step.args.chunks_exact(2) {
                    let value = expand_text(&pair[1], &known)
                        .map_err(|error| E2bError::invalid(format_args!("{error:#}")))?;
                    setup.env.insert(pair[0].clone(), value);
                }
            }
            "WORKDIR" => {
                let folder = setup.absolute(setup.user(), needed(0)?);
                let make = r#"[ -d "$1" ] || { mkdir -p "$1" && chown "$2:" "$1"; }"#;
                shell.run(&as_root(["/bin/sh", "-c", make, "sh", &folder, setup.user()]), |_| {}).await?;
                setup.workdir = Some(folder);
            }
            "USER" => {
                shell.add_user(needed(0)?).await?;
                setup.user = Some(needed(0)?.into());
            }
            _ => return Err(E2bError::not_served("this kind of step")),
        }
        Ok(())
    }
}
