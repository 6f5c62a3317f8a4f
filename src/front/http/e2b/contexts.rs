//! The code interpreter's contexts, which are the session's interpreters. A language's own has its name as id.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Request};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::E2bError;
use super::sandbox::{HOME, Sandbox, read_json};
use crate::protocol::{ErrorReply, InterpreterInfo, InterpreterOptions};

/// The session's own interpreter.
pub const PYTHON: &str = "python";
/// E2B lists this one too before it is used.
const JAVASCRIPT: &str = "javascript";
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct New {
    language: Option<String>,
    cwd: Option<String>,
}

fn options(sandbox: &Sandbox, language: Option<&str>) -> InterpreterOptions {
    let language = language.map_or(PYTHON.into(), |name| name.trim().to_ascii_lowercase());
    let language = if matches!(language.as_str(), "sh" | "shell") { "bash" } else { &language };
    InterpreterOptions { env: sandbox.env(BTreeMap::new()), ..InterpreterOptions::new(language) }
}

/// The context that a language has without anybody making it.
pub async fn of_language(sandbox: &Sandbox, language: Option<&str>) -> Result<InterpreterInfo, E2bError> {
    Ok(sandbox.client.open_interpreter(&sandbox.id, &options(sandbox, language)).await?)
}

pub async fn find(sandbox: &Sandbox, id: &str) -> Result<InterpreterInfo, E2bError> {
    let all = sandbox.client.list_interpreters(&sandbox.id).await?;
    match all.into_iter().find(|each| each.interpreter == id) {
        Some(found) => Ok(found),
        None => (of_language(sandbox, Some(id)).await.ok().filter(|own| own.interpreter == id))
            .ok_or_else(|| E2bError::not_found(format_args!("no context \"{id:.64}\""))),
    }
}

fn describe(context: &InterpreterInfo) -> Value {
    json!({ "id": context.interpreter, "language": context.language, "cwd": context.cwd })
}

type InSandbox = Extension<Arc<Sandbox>>;

pub async fn list(Extension(sandbox): InSandbox) -> Result<Json<Vec<Value>>, E2bError> {
    let all = sandbox.client.list_interpreters(&sandbox.id).await?;
    let mut listed: Vec<_> = all.iter().filter(|each| each.interpreter != JAVASCRIPT).map(describe).collect();
    listed.insert(listed.len().min(1), json!({ "id": JAVASCRIPT, "language": JAVASCRIPT, "cwd": HOME }));
    Ok(Json(listed))
}

pub async fn create(Extension(sandbox): InSandbox, request: Request) -> Result<Json<Value>, E2bError> {
    let (New { language, cwd }, _share) = read_json(&sandbox.gateway, request, MAX_BODY_BYTES).await?;
    let options = InterpreterOptions {
        interpreter: Some(format!("{:016x}", getrandom::u64().map_err(ErrorReply::internal)?)),
        cwd: Some(sandbox.absolute(&cwd.unwrap_or_default())),
        ..options(&sandbox, language.as_deref())
    };
    Ok(Json(describe(&sandbox.client.open_interpreter(&sandbox.id, &options).await?)))
}

pub async fn restart(Extension(sandbox): InSandbox, Path(id): Path<String>) -> Result<Json<()>, E2bError> {
    find(&sandbox, &id).await?;
    Ok(Json(sandbox.client.restart_interpreter(&sandbox.id, &id).await?))
}

pub async fn remove(Extension(sandbox): InSandbox, Path(id): Path<String>) -> Result<Json<()>, E2bError> {
    find(&sandbox, &id).await?;
    match id.as_str() {
        PYTHON => sandbox.client.restart_interpreter(&sandbox.id, &id).await?,
        _ => sandbox.client.close_interpreter(&sandbox.id, &id).await?,
    }
    Ok(Json(()))
}
