//! `nscell shell`: a terminal in a new or a running session.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::connect::Target;
use crate::client::{Client, Process};
use crate::protocol::{ProcessOptions, ProcessState, SessionOptions, Stream, TerminalSize};

const USUAL_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

#[derive(clap::Args)]
pub struct Args {
    /// A running session [default: a new one, which ends with the shell]
    session: Option<String>,
    /// The program to run [default: bash]
    #[arg(last = true, value_name = "COMMAND")]
    argv: Vec<String>,
    /// The memory of a new session, in MiB
    #[arg(long, value_name = "MB", conflicts_with = "session")]
    memory_mb: Option<u64>,
    /// The effect budget of a new session, such as fs,proc,net:example.com:443
    #[arg(long, value_name = "EFFECTS", value_delimiter = ',', conflicts_with = "session")]
    allow: Option<Vec<String>>,
    /// Let a new session reach all that the daemon's network.allow permits
    #[arg(long, conflicts_with_all = ["session", "allow"])]
    open_network: bool,
    /// Open a system session: a whole writable Linux on disk, with root
    #[arg(long, conflicts_with_all = ["session", "allow"])]
    system: bool,
    /// In a system session: the user, as a name, a uid or UID:GID [default: the image's, or root]
    #[arg(short, long)]
    user: Option<String>,
    /// What a new session may write, in MiB
    #[arg(long, value_name = "MB", conflicts_with = "session")]
    disk_mb: Option<u64>,
    #[command(flatten)]
    connect: Target,
}

/// Our own terminal, passing on every key as it is until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let usual = termios::tcgetattr(stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

pub async fn main(args: Args) -> Result<ExitCode> {
    if let Some(session) = &args.session {
        ensure!(args.connect.environment.is_none(), "a running session has its environment already");
        return attend(
            &Client::connect_to(&args.connect.daemon.running()).await?,
            session,
            args.argv,
            args.user,
        )
        .await;
    }
    let client = args.connect.or_private().await?;
    let mut options = SessionOptions { label: Some("shell".into()), allow: args.allow, ..Default::default() };
    (options.limits.memory_mb, options.warm) = (args.memory_mb, Some(false));
    options.limits.disk_mb = args.disk_mb;
    options.open_network = args.open_network;
    // Nobody comes back to it, so its disk need not outlive the daemon.
    (options.system, options.ephemeral) = (args.system, args.system);
    let outcome = async {
        let session = client.open_session(&options).await?;
        let outcome = attend(&client, &session, args.argv, args.user).await;
        let _ = client.close_session(&session).await;
        outcome
    };
    let outcome = outcome.await;
    client.close().await;
    outcome
}

/// Runs the program on a terminal if we are on one, and else on pipes.
async fn attend(client: &Client, session: &str, argv: Vec<String>, user: Option<String>) -> Result<ExitCode> {
    let mut options = ProcessOptions::argv(if argv.is_empty() { vec!["bash".into()] } else { argv });
    options.user = user;
    options.terminal = stdin().is_terminal().then(size);
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut resized = signal(SignalKind::window_change())?;
    let process = client.process(session, client.start_process(session, &options).await?.process);
    let raw_mode = options.terminal.map(|_| RawMode::enter()).transpose()?;
    let typing = tokio::spawn(pass_input(process.clone()));
    let mut showing = std::pin::pin!(show_output(&process));
    let ended = loop {
        tokio::select! {
            ended = &mut showing => break ended,
            _ = resized.recv(), if raw_mode.is_some() => process.resize(size()).await?,
            _ = interrupt.recv() => process.signal(libc::SIGINT).await?,
            _ = hang_up.recv() => process.signal(libc::SIGHUP).await?,
            _ = terminate.recv() => process.signal(libc::SIGKILL).await?,
        }
    };
    typing.abort();
    drop(raw_mode);
    // Nobody would see what it went on to do.
    if ended.is_err() {
        let _ = process.signal(libc::SIGHUP).await;
    }
    let ProcessState { exit_code, signal, message, .. } = ended?;
    if let (None, Some(_), Some(message)) = (exit_code, signal, &message) {
        eprintln!("nscell: {message}");
    }
    let code = exit_code.or(signal.map(|signal| 128 + signal)).context(message.unwrap_or_default())?;
    Ok(ExitCode::from(code as u8))
}

fn size() -> TerminalSize {
    let known = termios::tcgetwinsize(stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    known.map_or(USUAL_SIZE, |size| TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

async fn pass_input(process: Process) {
    let mut input = tokio::io::stdin();
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = input.read(&mut buffer).await.unwrap_or(0);
        if process.write(&buffer[..length], length == 0).await.is_err() || length == 0 {
            return;
        }
    }
}

async fn show_output(process: &Process) -> Result<ProcessState> {
    let mut offset = 0;
    loop {
        let read = process.read(offset, None).await?;
        if read.skipped > 0 {
            eprintln!("nscell: {} bytes of output were not read in time, and are lost", read.skipped);
        }
        for piece in read.output {
            match piece.stream {
                Stream::Stdout => stdout().write_all(&piece.data).and_then(|()| stdout().flush())?,
                Stream::Stderr => std::io::stderr().write_all(&piece.data)?,
            }
        }
        match read.ended {
            Some(state) => return Ok(state),
            None => offset = read.offset,
        }
    }
}
