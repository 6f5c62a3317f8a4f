//! A container's health check.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::container::{Container, exit_code};
use super::record::Phase;
use crate::client::Error;
use crate::config::image::or_default;
use crate::front::clock::{now_ms, timestamp};
use crate::protocol::ProcessOptions;

const KEPT_CHARACTERS: usize = 4096;

/// Times are in nanoseconds, and 0 is Docker's default.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Check {
    #[serde(deserialize_with = "or_default")]
    test: Vec<String>,
    interval: Option<u64>,
    timeout: Option<u64>,
    start_period: Option<u64>,
    start_interval: Option<u64>,
    retries: Option<u64>,
}

fn span(nanos: Option<u64>, usual_s: u64) -> Duration {
    nanos.filter(|nanos| *nanos > 0).map_or(Duration::from_secs(usual_s), Duration::from_nanos)
}

/// Keeps the container's health up to date, for as long as it is polled.
pub async fn check<T>(container: &Container) -> T {
    let given = container.record.config.program.settings.healthcheck.clone();
    let check: Check = given.and_then(|check| serde_json::from_value(check).ok()).unwrap_or_default();
    let argv = match check.test.split_first() {
        Some((kind, argv)) if kind == "CMD" => argv.to_vec(),
        Some((kind, words)) if kind == "CMD-SHELL" => vec!["/bin/sh".into(), "-c".into(), words.join(" ")],
        _ => return std::future::pending().await,
    };
    let options = ProcessOptions {
        wall_ms: Some(span(check.timeout, 30).as_millis().max(1) as u64),
        ..ProcessOptions::argv(argv)
    };
    let started = Instant::now();
    let mut status = "starting";
    let mut failures = 0;
    let mut log = Vec::new();
    loop {
        container.state.send_modify(|state| {
            state.health = Some(json!({ "Status": status, "FailingStreak": failures, "Log": log }))
        });
        let is_starting = || status == "starting" && started.elapsed() < span(check.start_period, 0);
        let interval = span(check.interval, 30);
        tokio::time::sleep(if is_starting() {
            span(check.start_interval, 5).min(interval)
        } else {
            interval
        })
        .await;
        container.until(|state| state.phase == Phase::Running).await;
        let start = timestamp(now_ms() * 1_000_000);
        let (code, output) = probe(container, &options).await.unwrap_or_else(|error| (-1, error.to_string()));
        log = vec![
            json!({ "Start": start, "End": timestamp(now_ms() * 1_000_000), "ExitCode": code, "Output": output }),
        ];
        if code == 0 {
            (status, failures) = ("healthy", 0);
        } else if !is_starting() {
            failures += 1;
            status = if failures >= check.retries.filter(|count| *count > 0).unwrap_or(3) {
                "unhealthy"
            } else {
                status
            };
        }
    }
}

async fn probe(container: &Container, options: &ProcessOptions) -> Result<(i32, String), Error> {
    let client = container.daemon.client().await?;
    let process =
        client.process(&container.session, client.start_process(&container.session, options).await?.process);
    let _ = process.write(b"", true).await;
    let code = exit_code(&process.wait(None).await?).unwrap_or(-1);
    let output: Vec<u8> =
        process.read(0, None).await?.output.into_iter().flat_map(|piece| piece.data.0).collect();
    Ok((code, format!("{:.KEPT_CHARACTERS$}", String::from_utf8_lossy(&output))))
}
