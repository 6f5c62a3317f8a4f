//! `/execute`: code in a context, with its output as it comes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;

use super::contexts::{self, PYTHON};
use super::error::E2bError;
use super::events::{CellResult, Events};
use super::sandbox::{Sandbox, read_json};
use super::stream::Out;
use crate::client::RunEvent;
use crate::front::http::cell_error::{self, exception};
use crate::protocol::{InterpreterInfo, RunRequest, RunResult, Status, Stream};

const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Deserialize)]
struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

pub async fn execute(
    Extension(sandbox): Extension<Arc<Sandbox>>,
    request: Request,
) -> Result<Response, E2bError> {
    let (Execution { code, context_id, language, env_vars }, share) =
        read_json(&sandbox.gateway, request, MAX_BODY_BYTES).await?;
    let context = match (context_id, language) {
        (Some(_), Some(_)) => return Err(E2bError::invalid("give either context_id or language")),
        (Some(id), None) => contexts::find(&sandbox, &id).await?,
        (None, language) => contexts::of_language(&sandbox, language.as_deref()).await?,
    };
    let env = env_vars.unwrap_or_default();
    let has_nul =
        env.iter().flat_map(|(name, value)| [name, value]).chain([&code]).any(|text| text.contains('\0'));
    if has_nul || env.keys().any(|name| name.is_empty() || name.contains('=')) {
        return Err(E2bError::invalid(
            "code and variables cannot hold a NUL character, and a name needs to have no = in it",
        ));
    }
    let (out, response) = Out::new(&sandbox, "application/x-ndjson");
    tokio::spawn(async move {
        let mut events = Events::new(&out);
        // Dropping the run interrupts the cell.
        let outcome = out.while_wanted(run(&sandbox, &context, (code, env), &mut events)).await;
        drop(share);
        match outcome {
            None => {}
            // The SDKs then ask whether the sandbox is running, and tell their user that it has ended.
            Some(Err(fault)) if fault.is_gone() => out.break_off().await,
            Some(outcome) => {
                events.finish(outcome.unwrap_or_else(|fault| failure("SandboxError", &fault.message))).await
            }
        }
    });
    Ok(response)
}

fn failure(name: &str, message: &str) -> CellResult {
    CellResult { error: Some(exception(name, message)), ..CellResult::default() }
}

async fn run(
    sandbox: &Sandbox,
    context: &InterpreterInfo,
    (code, env): (String, BTreeMap<String, String>),
    events: &mut Events<'_>,
) -> Result<CellResult, E2bError> {
    let mut cell = RunRequest::cell(&context.interpreter, code);
    // The others were opened with the sandbox's variables.
    cell.env = if context.interpreter == PYTHON { sandbox.env(env) } else { env };
    (cell.session, cell.outputs) = (Some(sandbox.id.clone()), Some(Vec::new()));
    (cell.stream, cell.allow_empty) = (true, true);
    let mut run = sandbox.gateway.for_cells().await?.start(&cell)?;
    events.send(json!({ "type": "number_of_executions", "execution_count": context.cells + 1 })).await;
    let result = loop {
        match events.waiting_for(run.next_event()).await? {
            RunEvent::Output(stream, data) => events.output(stream, &data).await,
            RunEvent::Finished(result) => break *result,
            RunEvent::Call(_) => {}
        }
    };
    // Nobody here waits for a cell that they cancelled.
    if result.status == Status::Cancelled {
        sandbox.client.find_session(&sandbox.id).await?.ok_or_else(E2bError::gone)?;
        return Ok(failure("ContextRestarting", "The context was restarted or removed."));
    }
    Ok(conclude(result, context, events).await)
}

async fn conclude(result: RunResult, context: &InterpreterInfo, events: &mut Events<'_>) -> CellResult {
    let is_lost = result.state_lost == Some(true);
    let error = match (result.status, result.exit_code) {
        (Status::Error, Some(code)) if context.language == "bash" && !is_lost => {
            Some(exception("ExitStatus", &code.to_string()))
        }
        _ => cell_error::of(&result),
    };
    let cut = (result.stdout_truncated || result.stderr_truncated)
        .then_some("some output was left out, beyond the host's output_bytes");
    // The message tells of the loss, and the code's own exception has taken its place.
    let loss = result.message.as_deref().filter(|_| is_lost && error == result.exception);
    for warning in result.warnings.iter().map(String::as_str).chain(cut).chain(loss) {
        events.output(Stream::Stderr, format!("nscell: {warning}\n").as_bytes()).await;
    }
    CellResult { shown: result.display, has_value: result.value.is_some(), error }
}
