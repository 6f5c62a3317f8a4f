//! A build's way to the daemon. Each step that runs a program has a system session of its own, so it reaches what the operator has granted and
//! nothing else.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::instruction::Cache;
use super::words::Variables;
use crate::archive::bounded::TOO_LARGE;
use crate::client::{Client, Endpoint, Session};
use crate::protocol::{ErrorCode, ProcessOptions, SessionOptions, Status, Stream};

/// The session of a command that was killed ends after this long.
const IDLE: Duration = Duration::from_secs(15);
/// Of a second each.
const MOST_WAITS: u32 = 3600;
const USUAL_MEMORY_MB: u64 = 4096;
/// For a step that only copies files.
const COPYING_MEMORY_MB: u64 = 256;
const NO_NETWORK: &str = ". A build reaches only what the daemon's network.allow lists";
/// What apt, pip, curl, npm and busybox say, and the cause that it may have.
const HINTS: [(&str, &str); 10] = [
    ("Temporary failure", NO_NETWORK),
    ("Could not resolve", NO_NETWORK),
    ("service not known", NO_NETWORK),
    ("getaddrinfo", NO_NETWORK),
    ("bad address", NO_NETWORK),
    ("is unreachable", NO_NETWORK),
    ("Forbidden", NO_NETWORK),
    (" 403", NO_NETWORK),
    ("Empty reply from server", NO_NETWORK),
    ("No space left on device", ". Its disk may be full, which --disk-mb sets"),
];
/// Outside the image's files.
const SCRIPT: &str = "/dev/shm/.script";

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
type Output = Box<dyn Fn(&[u8])>;

/// A `RUN`, with all that decides its result.
#[derive(Serialize)]
pub struct Job {
    pub argv: Vec<String>,
    /// A file with this text is one more argument.
    pub script: Option<String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: Variables,
    pub has_network: bool,
    /// Folders whose changes are not kept, without the first slash.
    pub caches: Vec<(PathBuf, Cache)>,
}

pub struct Sessions {
    endpoint: Option<Endpoint>,
    /// Of all of this build's sessions.
    label: String,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
    pub has_network: bool,
    /// Stops the build.
    pub cancel: CancellationToken,
    /// Takes the steps' output, and the lines that announce them.
    output: Output,
    connection: OnceCell<(Client, Runtime)>,
}

impl Sessions {
    pub fn new(endpoint: Option<Endpoint>, output: impl Fn(&[u8]) + 'static) -> Self {
        Self {
            endpoint,
            label: format!("build-{:016x}", getrandom::u64().unwrap_or_default()),
            memory_mb: None,
            disk_mb: None,
            has_network: true,
            cancel: CancellationToken::new(),
            output: Box::new(output),
            connection: OnceCell::new(),
        }
    }

    pub fn say(&self, line: std::fmt::Arguments) {
        (self.output)(format!("{line}\n").as_bytes());
    }

    pub fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let (client, runtime) = self.connect()?;
        runtime.block_on(self.cancel.run_until_cancelled(work(client))).context("the build was stopped")?
    }

    fn connect(&self) -> Result<&(Client, Runtime)> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let endpoint = self
            .endpoint
            .as_ref()
            .context("this step needs a running daemon; start one with `nscell serve`")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(Client::connect_to(endpoint))?;
        Ok(self.connection.get_or_init(|| (client, runtime)))
    }

    fn with_session<T>(
        &self,
        mut options: SessionOptions,
        work: impl AsyncFnOnce(&Session) -> Result<T>,
    ) -> Result<T> {
        self.with_client(async |client| {
            let info = client.quick_info().await?;
            let usual = info
                .ceilings
                .memory_mb
                .unwrap_or(u64::MAX)
                .min(USUAL_MEMORY_MB)
                .min(info.load.memory_budget_mb / 2);
            options.limits.memory_mb =
                options.limits.memory_mb.map(|mb| mb.min(usual)).or(self.memory_mb).or(Some(usual));
            options.limits.disk_mb = self.disk_mb.filter(|_| options.system);
            options.limits.pids = info.ceilings.pids;
            options.ephemeral = true;
            options.label = Some(self.label.clone());
            options.idle_ms = Some(IDLE.as_millis() as u64);
            let session = self.open(client, &options).await?;
            let outcome = work(&session).await;
            let _ = session.close().await;
            outcome
        })
    }

    /// After a build that was stopped.
    pub fn close_all(&self) {
        let Ok((client, runtime)) = self.connect() else { return };
        runtime.block_on(async {
            let open = client.list_sessions().await.unwrap_or_default();
            for session in open.iter().filter(|each| each.label.as_ref() == Some(&self.label)) {
                let _ = client.close_session(&session.session).await;
            }
        });
    }

    /// Does `work` as root, in a session with the files of that environment.
    pub fn with_files<T>(
        &self,
        environment: &str,
        work: impl AsyncFnOnce(&Session) -> Result<T>,
    ) -> Result<T> {
        let mut options = SessionOptions {
            system: true,
            environment: Some(environment.into()),
            user: Some("0".into()),
            ..SessionOptions::default()
        };
        options.limits.memory_mb = Some(COPYING_MEMORY_MB);
        self.with_session(options, work)
    }

    /// Carries out the job, and then has `keep` take what it has changed.
    pub fn run<T>(
        &self,
        environment: &str,
        job: &Job,
        keep: impl AsyncFnOnce(&Session) -> Result<T>,
    ) -> Result<T> {
        let options = SessionOptions {
            system: true,
            environment: Some(environment.into()),
            user: job.user.clone(),
            cwd: job.cwd.clone(),
            env: job.env.clone(),
            open_network: job.has_network && self.has_network,
            ..SessionOptions::default()
        };
        self.with_session(options, async |session| {
            let mut argv = job.argv.clone();
            if let Some(script) = &job.script {
                session.write_file(SCRIPT, script.as_bytes()).await?;
                argv.push(SCRIPT.into());
            }
            self.make_caches(session, &job.caches).await?;
            self.execute(session, ProcessOptions::argv(argv), None).await?;
            keep(session).await
        })
    }

    /// With the host's curl, in a session: a Dockerfile is not trusted with this command's own network.
    pub fn download(&self, url: &str, file: &mut File, mut most: u64) -> Result<()> {
        // Without root, only a plain session has the host's programs.
        let system = nix::unistd::geteuid().is_root();
        let options = SessionOptions { system, open_network: true, ..SessionOptions::default() };
        let argv = ["curl", "--fail", "--silent", "--show-error", "--location", "--globoff", "--url", url];
        let mut write = |data: &[u8]| {
            most = most.checked_sub(data.len() as u64).context(TOO_LARGE)?;
            Ok(file.write_all(data)?)
        };
        self.with_session(options, async |session| {
            self.execute(session, ProcessOptions::argv(argv), Some(&mut write)).await
        })
        .context("cannot download it with the host's curl")
    }

    /// Waits while other sessions hold the room for it, as those of other builds may.
    async fn open(&self, client: &Client, options: &SessionOptions) -> Result<Session> {
        let mut has_reloaded = false;
        let mut waits = 0;
        loop {
            let error = match Session::open(client, options).await {
                Ok(session) if waits == 0 => return Ok(session),
                Ok(session) => {
                    self.say(format_args!("  there is room now"));
                    return Ok(session);
                }
                Err(error) => error,
            };
            let is_unknown =
                options.environment.as_ref().is_some_and(|name| error.to_string().contains(name));
            if is_unknown && !std::mem::replace(&mut has_reloaded, true) {
                // A daemon that is older than the store itself may find that only at a reload.
                client.reload().await.map_err(|_| error)?;
            } else if error.code() == Some(ErrorCode::Busy) && waits < MOST_WAITS {
                if waits == 0 {
                    self.say(format_args!("  waiting: {error}"));
                }
                waits += 1;
                tokio::time::sleep(Duration::from_secs(1)).await;
            } else {
                return Err(error.into());
            }
        }
    }

    /// As the step's user if it may, and else as root.
    async fn make_caches(&self, session: &Session, caches: &[(PathBuf, Cache)]) -> Result<()> {
        let client = session.client();
        let as_root = session.client().clone().with_file_user(Some("0"));
        for (folder, cache) in caches {
            let path = format!("/{}", folder.display());
            if client.make_folder(session.id(), &path).await.is_err() {
                as_root.make_folder(session.id(), &path).await?;
            }
            for (program, word) in [("chown", &cache.owner), ("chmod", &cache.mode)] {
                let Some(word) = word else { continue };
                let change = ProcessOptions {
                    user: Some("0".into()),
                    ..ProcessOptions::argv([program, "--", word, &path])
                };
                self.execute(session, change, None).await.context("cannot prepare its cache mount")?;
            }
        }
        Ok(())
    }

    /// Runs a program without input, to its end. Fails unless it succeeds.
    async fn execute(
        &self,
        session: &Session,
        program: ProcessOptions,
        mut stdout: Option<Sink<'_>>,
    ) -> Result<()> {
        let client = session.client();
        let program = ProcessOptions { lossless: true, ..program };
        let process =
            client.process(session.id(), client.start_process(session.id(), &program).await?.process);
        // It may have ended already.
        let _ = process.write(b"", true).await;
        let mut offset = 0;
        let mut hint = "";
        // A phrase may come in several pieces.
        let mut recent = Vec::new();
        let ended = loop {
            let read = process.read(offset, None).await?;
            for piece in &read.output {
                recent.drain(..recent.len().saturating_sub(64));
                recent.extend_from_slice(&piece.data);
                let text = String::from_utf8_lossy(&recent);
                hint = HINTS.iter().find(|(phrase, _)| text.contains(phrase)).map_or(hint, |(_, hint)| hint);
                match (piece.stream, &mut stdout) {
                    (Stream::Stdout, Some(stdout)) => stdout(&piece.data)?,
                    _ => (self.output)(&piece.data),
                }
            }
            offset = read.offset;
            if let Some(ended) = read.ended {
                break ended;
            }
        };
        match (ended.status, ended.exit_code) {
            (Some(Status::Ok), _) => Ok(()),
            (Some(Status::Error), Some(137)) => {
                bail!(
                    "it exited with code 137. A program was killed, as for a lack of the memory that --memory-mb sets"
                )
            }
            (Some(Status::Error), Some(code)) => bail!("it exited with code {code}{hint}"),
            _ => bail!("{}", ended.message.unwrap_or("it failed".into())),
        }
    }
}
