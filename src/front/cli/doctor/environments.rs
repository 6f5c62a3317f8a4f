//! Runs a program and two sessions in each environment, and says why a Python that should be warm is not.

use super::outcome::outcome;
use crate::client::{Client, Error, Session};
use crate::host::{Check, Health};
use crate::protocol::{
    EnvironmentInfo, ErrorCode, Info, Limits, RunRequest, RunResult, SessionOptions, Status,
};

const IMPORT_MS: u64 = 60_000;
const FIX: &str = "remove the environment and create it again";
const SESSION_FIX: &str = "try that import outside nscell; if it fails there too, install the package again";
const WARM_FIX: &str = "take that module out of `preload`, or set the variable that keeps it from starting a thread; \
                        runs work meanwhile, and start slowly";

pub async fn check(client: &Client, info: &Info) -> Vec<Check> {
    let mut checks = Vec::new();
    for runtime in &info.runtimes {
        checks.extend(check_warmth(client, &runtime.name, &runtime.preload).await);
        if runtime.name == "python" {
            checks.extend(check_sessions(client, &runtime.name, &runtime.preload).await);
        }
    }
    for environment in &info.environments {
        let client = client.clone().with_environment(Some(&environment.name));
        checks.push(check_one(&client, environment).await);
        let runtimes = client.quick_info().await.map(|info| info.runtimes).unwrap_or_default();
        if let Some(python) = runtimes.iter().find(|runtime| runtime.name == "python") {
            let cold = check_warmth(&client, &python.name, &python.preload).await;
            checks.extend(cold.map(|check| Check { name: environment.name.clone(), ..check }));
            checks.extend(check_sessions(&client, &environment.name, &python.preload).await);
        }
    }
    checks
}

async fn check_one(client: &Client, environment: &EnvironmentInfo) -> Check {
    let name = &environment.name;
    let kind = &environment.kind;
    let request = match environment.python {
        Some(_) => RunRequest::code("python", "pass"),
        None => RunRequest::argv(["true"]),
    };
    match client.run(&request).await {
        Ok(result) if result.status == Status::Ok => {
            let warm = if result.isolation.is_some_and(|layers| layers.warm) { ", warm" } else { "" };
            Check::ok(name, format!("{kind} environment{warm}: {}", environment.contents()))
        }
        Ok(result) => Check::failed(name, format!("a program failed there; {}", outcome(&result)), FIX),
        Err(error) => Check::failed(name, error.to_string(), FIX),
    }
}

/// Asks for the interpreter that has all of `preload`, with a program that imports nothing.
async fn check_warmth(client: &Client, language: &str, preload: &[String]) -> Option<Check> {
    let code = format!("if False: import {}", preload.last()?);
    let reason = client.run(&RunRequest::code(language, code)).await.ok()?.isolation?.cold_because?;
    Some(Check::failed(language, format!("cold, because {reason}"), WARM_FIX).with_status(Health::Warning))
}

/// Imports the preloaded packages in one session and then in another, since a fault may show only on a later use.
async fn check_sessions(client: &Client, name: &str, preload: &[String]) -> Option<Check> {
    // A list of names is written alike in JSON and in Python.
    let code = format!(
        "import importlib.util\nfor name in {}:\n    if importlib.util.find_spec(name.split('.')[0]): __import__(name)",
        serde_json::json!(preload)
    );
    for which in ["first", "second"] {
        let problem = match run_in_a_session(client, &code).await {
            Ok(result) if result.status == Status::Ok => continue,
            // Other sessions hold all the room, which says nothing about this Python.
            Err(error) if error.code() == Some(ErrorCode::Busy) => return None,
            Ok(RunResult { exception: Some(raised), .. }) => {
                format!("{}: {:.200}", raised.name, raised.message)
            }
            Ok(result) => outcome(&result),
            Err(error) => error.to_string(),
        };
        return Some(Check::failed(
            name,
            format!("importing its packages failed in a {which} session; {problem}"),
            SESSION_FIX,
        ));
    }
    None
}

async fn run_in_a_session(client: &Client, code: &str) -> Result<RunResult, Error> {
    let ceiling = client.quick_info().await?.ceilings.wall_ms;
    let session = Session::open(client, &SessionOptions::default()).await?;
    let limits = Limits { wall_ms: Some(ceiling.unwrap_or(IMPORT_MS).min(IMPORT_MS)), ..Limits::default() };
    let result = session.run(&RunRequest { limits, ..RunRequest::code("python", code) }).await;
    session.close().await?;
    result
}
