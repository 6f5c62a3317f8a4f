//! `nscell serve`: splits into the privileged half and the server.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use tracing::Level;

use super::exit::FAILED;
use crate::config::Config;
use crate::front::images::worker;
use crate::host::{self, JournalFormat};
use crate::privileged::boot::{self, Booted, Options};
use crate::protocol::{ErrorReply, frame};
use crate::server;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen [default: the configuration's, then $NSCELL_SOCKET, then /run/nscell/nscell.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The configuration [default: /etc/nscell/config.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "NSCELL_CONFIG")]
    config: Option<PathBuf>,
    /// The user that the server becomes [default: a uid that no account has]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Check the configuration and exit
    #[arg(long)]
    check: bool,
    /// Serve the connection that is standard input, and any to --socket, and end with the last
    #[arg(long, hide = true, conflicts_with = "check")]
    private: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    start_logging(args.private);
    if args.check {
        let config = Config::load(args.config.as_deref())?;
        config.server.find_socket_group()?;
        let catalog = boot::discover(&config)?;
        let names: Vec<&str> = catalog.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
        println!("The configuration is valid. Runtimes: {}", names.join(", "));
        return Ok(ExitCode::SUCCESS);
    }
    // Asked before privilege is dropped, since the answer depends on who starts the daemon.
    let advice = host::advice();
    let Args { socket, config, user, private, .. } = args;
    let served = boot::start(&Options { socket, config, user, private, store: worker::main })
        .and_then(|Booted { started, entrance }| server::serve(started, entrance))
        .map_err(|error| anyhow!("{error:#}{advice}"));
    match served {
        // Its client tells the user.
        Err(error) if private => {
            let reply = serde_json::json!({ "id": null, "error": ErrorReply::internal(error) });
            let _ = File::from(io::stdin().as_fd().try_clone_to_owned()?).write_all(&frame::encode(&reply)?);
            Ok(FAILED.into())
        }
        Err(error) if JournalFormat::is_stderr() => {
            tracing::error!("{error}");
            Ok(FAILED.into())
        }
        other => other.map(|()| ExitCode::SUCCESS),
    }
}

/// `NSCELL_LOG` names a level.
fn start_logging(private: bool) {
    let named = std::env::var("NSCELL_LOG").ok().and_then(|level| level.parse().ok());
    let level = named.unwrap_or(if private { Level::WARN } else { Level::INFO });
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    if JournalFormat::is_stderr() {
        log.event_format(JournalFormat).init()
    } else if private {
        log.without_time().init()
    } else {
        log.init()
    }
}
