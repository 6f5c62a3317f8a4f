//! `/run_jupyter`: the cells of one request share a session, which ends with it.

use std::collections::BTreeMap;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};

use super::fields::{Fetch, files, lower, milliseconds};
use super::reply::{CommandResult, FINISHED, TIMED_OUT, remarks, respond, seconds, unprocessable};
use crate::client::{Error, Session};
use crate::front::http::gateway::{Gateway, Shared};
use crate::front::http::{body, cell_error};
use crate::object::Object;
use crate::protocol::{
    Bytes, ErrorCode, ErrorReply, Limits, RunRequest, RunResult, SessionOptions, Shown, Status,
};

/// Ends the session of a gateway that was killed. A live one is never idle for long.
const IDLE_MS: u64 = 60_000;
/// No cell starts once the reply holds this much.
const REPLY_BYTES: usize = 64 << 20;

struct Notebook {
    cells: Vec<String>,
    /// 0 is no limit.
    cell_ms: u64,
    total_ms: u64,
    files: BTreeMap<String, Bytes>,
    fetch: Fetch,
}

pub async fn run_jupyter(State(gateway): Shared, request: Request) -> Response {
    let answer = async {
        let (fields, _share) = body::read(&gateway, request).await?;
        let notebook = Notebook::parse(&fields).map_err(unprocessable)?;
        drop(fields);
        Ok(gateway.in_turn(notebook.run(&gateway)).await)
    };
    respond(answer.await)
}

impl Notebook {
    fn parse(fields: &Object) -> Result<Self, String> {
        if let Some(kernel) = fields.string("kernel")?.filter(|kernel| kernel != "python3") {
            return Err(format!("no kernel {kernel:?}; there is only \"python3\""));
        }
        Ok(Self {
            cells: fields.get("cells")?.ok_or("\"cells\" is missing")?,
            cell_ms: milliseconds(fields, "cell_timeout", 0.0)?,
            total_ms: milliseconds(fields, "total_timeout", 45.0)?,
            files: files(fields)?,
            fetch: Fetch::parse(fields)?,
        })
    }

    async fn run(self, gateway: &Gateway) -> Result<Value, Error> {
        let mut total_ms = Some(self.total_ms);
        let mut notes = Vec::new();
        let ceilings = gateway.client.connected().await?.info.ceilings;
        lower(&mut total_ms, ceilings.wall_ms, "total_timeout", "ms", &mut notes);
        let options = &SessionOptions { idle_ms: Some(IDLE_MS), ..SessionOptions::default() };
        let session =
            gateway.client.retry(|client| async move { Session::open(&client, options).await }).await?;
        if !self.files.is_empty() {
            run_in(&session, RunRequest { files: self.files, outputs: Some(Vec::new()), ..nothing() })
                .await?;
        }
        // Only the time that the daemon charges is used up, so a busy host changes no outcome.
        let mut cells = Vec::new();
        let mut used_ms = 0;
        let mut real_ms = 0;
        let mut reply_bytes = 0;
        let mut status = FINISHED;
        let mut return_code = Some(0);
        for (number, code) in (1..).zip(self.cells) {
            let left_ms = total_ms.unwrap_or(0).saturating_sub(used_ms);
            if left_ms == 0 {
                (status, return_code) = (TIMED_OUT, None);
                notes.push(format!("total_timeout was over before cell {number}"));
                break;
            }
            if reply_bytes > REPLY_BYTES {
                (status, return_code) = (FINISHED, Some(1));
                notes.push(format!("the output was too long to go on with cell {number}"));
                break;
            }
            let wall_ms = if self.cell_ms == 0 { left_ms } else { self.cell_ms.min(left_ms) };
            let result = run_cell(&session, code, wall_ms).await?;
            used_ms += result.charged_time_ms.unwrap_or(0).max(1);
            real_ms += result.execution_time_ms.unwrap_or(0).max(1);
            notes.extend(remarks(&result).map(|remark| format!("cell {number}: {remark}")));
            let shown = cell(&result);
            reply_bytes += shown.to_string().len();
            cells.push(shown);
            let state_lost = result.state_lost == Some(true);
            if result.status == Status::Timeout || state_lost {
                let ended = CommandResult::of(&result);
                (status, return_code) = (ended.status, ended.return_code.map(|code| code.max(1)));
            }
            if state_lost {
                notes.push(format!("the interpreter ended in cell {number}"));
                break;
            }
        }
        let outputs = self.fetch.outputs();
        let fetched = match outputs.is_empty() {
            true => Vec::new(),
            false => run_in(&session, RunRequest { outputs: Some(outputs), ..nothing() }).await?.artifacts,
        };
        let execution_time = Some(seconds(real_ms));
        Ok(json!({
            "status": if return_code == Some(0) { "Success" } else { "Failed" },
            "message": notes.join("; "),
            "driver": CommandResult { status, execution_time, cpu_time: None, return_code, stdout: "", stderr: "" },
            "cells": cells,
            "executor_pod_name": null,
            "files": self.fetch.found(&fetched),
        }))
    }
}

/// A run that is only there to move files.
fn nothing() -> RunRequest {
    RunRequest::argv(["true"])
}

/// In the shape of Jupyter's messages, where a traceback is not part of stderr.
fn cell(result: &RunResult) -> Value {
    let is_shown = |data: &String| {
        result.display.iter().any(|shown| shown.get("image/png").is_some_and(|png| png == data))
    };
    let pictures = result.artifacts.iter().filter(|artifact| artifact.mime == "image/png");
    let display: Vec<_> = (pictures.map(|picture| picture.data.to_base64()).filter(|data| !is_shown(data)))
        .map(|data| json!({ "image/png": data, "text/plain": "<Figure>" }))
        .chain(result.display.iter().map(as_strings))
        .collect();
    let traceback = result.exception.as_ref().map_or("", |exception| &exception.traceback);
    let lines: Vec<_> = traceback.lines().collect();
    let error = cell_error::of(result)
        .map(|error| json!({ "ename": error.name, "evalue": error.message, "traceback": lines }));
    json!({
        "stdout": result.stdout,
        "stderr": result.stderr.strip_suffix(traceback).unwrap_or(&result.stderr),
        "display": display,
        "error": error.as_slice(),
    })
}

/// SandboxFusion's client takes only strings as data.
fn as_strings(shown: &Shown) -> Value {
    let text = |data: &Value| data.as_str().map_or_else(|| data.to_string(), Into::into);
    shown.iter().map(|(mime, data)| (mime.clone(), text(data))).collect()
}

async fn run_in(session: &Session, request: RunRequest) -> Result<RunResult, Error> {
    match session.run(&request).await {
        Ok(result) if result.status == Status::Cancelled => {
            Err(ErrorReply::new(ErrorCode::Busy, "the daemon stopped during the run").into())
        }
        Err(error) if error.code() == Some(ErrorCode::NotFound) => {
            Err(ErrorReply::internal("the notebook's session ended early").into())
        }
        outcome => outcome,
    }
}

async fn run_cell(session: &Session, code: String, wall_ms: u64) -> Result<RunResult, Error> {
    if code.trim().is_empty() {
        return Ok(RunResult { status: Status::Ok, ..RunResult::default() });
    }
    let limits = Limits { wall_ms: Some(wall_ms), ..Limits::default() };
    // Figures come back among the files that the cell made.
    run_in(session, RunRequest { limits, ..RunRequest::cell("python", code) }).await
}
