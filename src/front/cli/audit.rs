//! `nscell audit`: what one run of a program tries, and the smallest budget that covers it.

use std::convert::Infallible;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use tokio::io::AsyncReadExt;

use super::connect::Target;
use super::files;
use super::run::Program;
use crate::client::Stdin;
use crate::protocol::Status;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    program: Program,
    /// Print the report on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Target,
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let mut request = args.program.read()?;
    if !args.program.is_on_stdin() {
        request.stdin = files::read_redirected_stdin()?;
        request.stdin_open = request.stdin.is_none() && !crate::sys::misc::stdin_is_anothers_terminal();
    }
    let client = args.connect.or_private().await?;
    let outcome = async {
        args.program.complete(&mut request, &client).await?;
        let run = client.start_audit(&request)?;
        let feeding = feed(request.stdin_open.then(|| run.stdin()));
        tokio::select! { audit = run.report() => audit, never = feeding => match never {} }
    };
    let outcome = outcome.await;
    client.close().await;
    let audit = outcome?;

    let report = if args.json { serde_json::to_string(&audit) } else { serde_json::to_string_pretty(&audit) };
    writeln!(std::io::stdout(), "{}", report?)?;
    if audit.run.status != Status::Ok {
        eprintln!(
            "nscell: {} The report covers what it did until then.",
            audit.run.message.unwrap_or_default()
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// Passes our standard input on to the program.
async fn feed(program: Option<Stdin>) -> Infallible {
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; 256 << 10];
    while let Some(program) = &program {
        let length = stdin.read(&mut buffer).await.unwrap_or(0);
        if program.write(&buffer[..length], length == 0).await.is_err() || length == 0 {
            break;
        }
    }
    std::future::pending().await
}
