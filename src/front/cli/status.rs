//! `nscell status`: what a running daemon is doing.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use super::connect::Connect;
use crate::client::Client;
use crate::protocol::Info;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connect: Connect,
    /// Print the daemon's `info` reply as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    // A private daemon would have nothing to tell.
    let place = args.connect.socket().map_or("a gateway".into(), |socket| socket.display().to_string());
    let info = Client::connect_to(&args.connect.running()).await?.quick_info().await?;
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&info)?)?;
    } else {
        writeln!(out, "nscell {} at {place}, up {}", info.version, duration(info.uptime_ms))?;
        for (name, value) in rows(&info) {
            writeln!(out, "{name:<12}{value}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn rows(info: &Info) -> Vec<(&'static str, String)> {
    let load = &info.load;
    let isolation = &info.isolation;
    let counts = |counts: &BTreeMap<String, u64>| list(counts.iter().map(|(name, n)| format!("{name} {n}")));
    let uids = if isolation.own_uid { "a host uid for each jail" } else { "one host uid" };
    let mut rows = vec![
        ("running", format!("{} ({} of {} slots computing)", load.running, load.computing, load.slots)),
        ("queued", load.queued.to_string()),
        ("sessions", load.sessions.to_string()),
        ("clients", load.connections.to_string()),
        ("memory", format!("{} of {} MiB reserved", load.memory_reserved_mb, load.memory_budget_mb)),
        ("pools", list(info.pools.iter().map(|pool| format!("{} {} ready", pool.name, pool.ready)))),
        ("verdicts", counts(&info.verdicts)),
        ("errors", counts(&info.errors)),
        ("runtimes", list(info.runtimes.iter().map(|runtime| runtime.name.clone()))),
        ("isolation", format!("cgroup v{}, seccomp {}, {uids}", isolation.cgroup, isolation.seccomp)),
    ];
    rows.extend(
        info.environments.iter().map(|each| ("environment", format!("{} ({})", each.name, each.kind))),
    );
    rows.extend(isolation.weaker.iter().map(|what| ("weaker", what.clone())));
    rows
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|all, item| format!("{all}, {item}")).unwrap_or_else(|| "none".into())
}

pub fn duration(ms: u64) -> String {
    match ms / 1000 {
        s @ ..60 => format!("{s} s"),
        s @ ..3600 => format!("{} min {} s", s / 60, s % 60),
        s @ ..86400 => format!("{} h {} min", s / 3600, s % 3600 / 60),
        s => format!("{} d {} h", s / 86400, s % 86400 / 3600),
    }
}

/// A line for each row, with each column as wide as its longest text.
pub fn columns<const N: usize>(rows: Vec<[String; N]>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
