//! `nscell audit`: what one run of a program tries, and the smallest budget that covers it.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::connect::Connect;
use super::files;
use super::run::Program;
use crate::protocol::Status;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    program: Program,
    /// Print the report on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let mut request = args.program.read()?;
    if !args.program.is_on_stdin() {
        request.stdin = files::read_redirected_stdin()?;
    }
    let client = args.connect.or_private().await?;
    let outcome = async {
        args.program.complete(&mut request, &client).await?;
        client.audit(&request).await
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
