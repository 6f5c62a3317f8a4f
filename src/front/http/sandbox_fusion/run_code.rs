//! `/run_code`: one program.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::fields::{Fetch, files, lower, milliseconds};
use super::reply::{CommandResult, FINISHED, TIMED_OUT, remarks, respond, seconds, unprocessable};
use crate::client::Error;
use crate::front::http::body;
use crate::front::http::gateway::{Gateway, Shared};
use crate::object::Object;
use crate::protocol::{Bytes, ErrorCode, ErrorReply, Info, Limits, RunRequest, RuntimeInfo, Status};

/// verl waits for both timeouts and 10 s more, and gives up for good unless it has a 504 by then.
const QUEUE_TIME: Duration = Duration::from_secs(8);
/// Callers compare the whole output, so it is cut late.
const OUTPUT_BYTES: u64 = 16 << 20;

pub async fn run_code(State(gateway): Shared, request: Request) -> Response {
    let arrived = Instant::now();
    let answer = async {
        let (fields, _share) = body::read(&gateway, request).await?;
        let (request, fetch) = parse(&fields).map_err(unprocessable)?;
        drop(fields);
        let asked_ms = request.limits.wall_ms.unwrap_or(0) + request.limits.compile_ms.unwrap_or(0);
        let deadline = arrived + Duration::from_millis(asked_ms) + QUEUE_TIME;
        let late = |_| ErrorReply::new(ErrorCode::Busy, "too many runs are waiting; try again");
        Ok(timeout_at(deadline, run(&gateway, request, &fetch)).await.map_err(late)?)
    };
    respond(answer.await)
}

fn parse(fields: &Object) -> Result<(RunRequest, Fetch), String> {
    let needed = |name: &str| fields.string(name)?.ok_or_else(|| format!("{name:?} is missing"));
    let fetch = Fetch::parse(fields)?;
    let memory_mb = fields.get::<f64>("memory_limit_MB")?.filter(|mb| *mb > 0.0).map(|mb| mb.ceil() as u64);
    let mut request = RunRequest {
        args: fields.get("args")?.unwrap_or_default(),
        stdin: fields.string("stdin")?.map(Bytes::from),
        files: files(fields)?,
        rename_code: true,
        outputs: Some(fetch.outputs()),
        limits: Limits {
            wall_ms: Some(milliseconds(fields, "run_timeout", 10.0)?.max(1)),
            compile_ms: Some(milliseconds(fields, "compile_timeout", 10.0)?.max(1)),
            memory_mb,
            ..Limits::default()
        },
        ..RunRequest::code(needed("language")?, needed("code")?)
    };
    // Java's file is named for its class, so there SandboxFusion writes the code over the caller's file.
    if request.language.as_deref() == Some("java") {
        request.files.remove("Main.java");
    }
    Ok((request, fetch))
}

async fn run(gateway: &Gateway, mut request: RunRequest, fetch: &Fetch) -> Result<Value, Error> {
    let info = gateway.in_turn(gateway.client.connected()).await?.info;
    let limits = &mut request.limits;
    let ceilings = info.ceilings;
    let mut notes = Vec::new();
    lower(&mut limits.wall_ms, ceilings.wall_ms, "run_timeout", "ms", &mut notes);
    lower(&mut limits.compile_ms, ceilings.compile_ms, "compile_timeout", "ms", &mut notes);
    lower(&mut limits.memory_mb, ceilings.memory_mb, "memory_limit_MB", "MiB", &mut notes);
    request.stack_mb = limits.memory_mb;
    limits.output_bytes = Some(OUTPUT_BYTES.min(ceilings.output_bytes.unwrap_or(u64::MAX)));
    if let (Some("php"), Some(code)) = (request.language.as_deref(), &mut request.code)
        && !code.contains("<?")
    {
        code.insert_str(0, "<?php ");
    }
    // The daemon takes blank code for a mistake. Here it is a model's answer, and is run as an empty program.
    if request.code.as_deref().is_some_and(|code| code.trim().is_empty()) {
        request.code = Some(comment(&info, request.language.as_deref().unwrap_or_default()).into());
    }
    request.group = Some(program_of(&request));
    let mut result = gateway.in_turn(gateway.client.run(&request)).await?;
    // `go test` adds this line to what the tests print, and callers look for it.
    if request.language.as_deref() == Some("go_test") && result.status == Status::Ok {
        result.stdout.push_str("ok  \tcommand-line-arguments\n");
    }
    notes.extend(remarks(&result));
    let compile_seconds = result.compile_time_ms.map(seconds);
    let compiler = |status, return_code, stderr| CommandResult {
        status,
        execution_time: compile_seconds,
        cpu_time: None,
        return_code,
        stdout: "",
        stderr,
    };
    let (compile_result, run_result) = match result.status {
        Status::CompileError => (Some(compiler(FINISHED, Some(1), &result.stderr)), None),
        Status::Timeout if result.limits_hit.iter().any(|limit| limit == "compile_ms") => {
            (Some(compiler(TIMED_OUT, None, &result.stderr)), None)
        }
        _ => (compile_seconds.map(|_| compiler(FINISHED, Some(0), "")), Some(CommandResult::of(&result))),
    };
    Ok(json!({
        "status": if result.status == Status::Ok { "Success" } else { "Failed" },
        "message": notes.join("; "),
        "compile_result": compile_result,
        "run_result": run_result,
        "executor_pod_name": null,
        "files": fetch.found(&result.artifacts),
    }))
}

/// Callers send each test of a program as a request of its own, and verl adds each assertion to the code.
fn program_of(request: &RunRequest) -> String {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let mut code = request.code.as_deref().unwrap_or_default().trim_end();
    while let Some((before, _)) = code.rsplit_once('\n').filter(|(_, last)| last.starts_with("assert")) {
        code = before.trim_end();
    }
    HASHER.hash_one((&request.language, code)).to_string()
}

fn comment(info: &Info, language: &str) -> &'static str {
    match RuntimeInfo::find(&info.runtimes, language).map(|runtime| runtime.name.as_str()) {
        Some("javascript" | "typescript" | "jest" | "c" | "cpp" | "c++20" | "c++23" | "csharp" | "mono") => {
            "//\n"
        }
        Some(
            "go" | "go_test" | "java" | "junit" | "kotlin" | "kotlin_script" | "scala" | "rust" | "d"
            | "d_ut",
        ) => "//\n",
        Some("racket") => "#lang racket/base\n",
        _ => "#\n",
    }
}
