//! The command line. Each command has a module with its `Args` and its `main`.

pub mod connect;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// The exit code when nscell itself failed or was asked for something wrong.
pub const FAILED: u8 = 125;

/// Runs untrusted code in a fresh Linux jail for every run.
#[derive(Parser)]
#[command(name = "nscell", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { FAILED.into() } else { ExitCode::SUCCESS };
        }
    };
    let outcome: anyhow::Result<ExitCode> = match cli.command {};
    outcome.unwrap_or_else(|error| {
        eprintln!("nscell: {error:#}");
        FAILED.into()
    })
}

/// Runs a client command. `serve` must fork before any thread exists, so `main` itself has no runtime.
fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A read of standard input may block for ever.
    runtime.shutdown_background();
    outcome
}
