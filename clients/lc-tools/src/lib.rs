//! An nscell back end for the `SandboxTool` of `lc-tools`: each run gets a fresh Linux jail.
//!
//! ```no_run
//! use lc_tools::{Language, SandboxTool};
//! use nscell_lc_tools::NscellSandbox;
//!
//! let tool = SandboxTool::new(NscellSandbox::new(), Language::Python).with_dangerously_allow(true);
//! ```
#![warn(missing_docs)]

use std::path::PathBuf;

use async_trait::async_trait;
use lc_tools::{CodeSandbox, Language, RunResult, SandboxError};
pub use nscell::protocol::Limits;
use nscell::protocol::{self, ErrorCode, RunRequest, Status};
use nscell::{Client, Error};
use tokio::sync::Mutex;

/// Runs Python, JavaScript and Rust through an nscell daemon.
///
/// It connects when it is first used, and again after the daemon's restart.
#[derive(Debug, Default)]
pub struct NscellSandbox {
    socket: Option<PathBuf>,
    limits: Limits,
    allow: Option<Vec<String>>,
    client: Mutex<Option<Client>>,
}

impl NscellSandbox {
    /// A sandbox that finds its daemon as [`Client::connect_default`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the daemon at `socket`.
    pub fn with_socket(mut self, socket: impl Into<PathBuf>) -> Self {
        self.socket = Some(socket.into());
        self
    }

    /// Sets limits other than the daemon's defaults. The tool's timeout takes the place of `wall_ms`.
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Sets the effect budget, such as `["io"]`.
    pub fn with_allow(mut self, effects: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allow = Some(effects.into_iter().map(Into::into).collect());
        self
    }

    async fn client(&self) -> Result<Client, Error> {
        let mut current = self.client.lock().await;
        if let Some(client) = current.as_ref().filter(|client| !client.is_closed()) {
            return Ok(client.clone());
        }
        let client = match &self.socket {
            Some(socket) => Client::connect(socket).await?,
            None => Client::connect_default().await?,
        };
        Ok(current.insert(client).clone())
    }
}

#[async_trait]
impl CodeSandbox for NscellSandbox {
    async fn run(&self, code: &str, language: Language, timeout_ms: u64) -> Result<RunResult, SandboxError> {
        if !matches!(language, Language::Python | Language::JavaScript | Language::Rust) {
            return Err(SandboxError::UnsupportedLanguage(language.to_string()));
        }
        let mut request = RunRequest::code(language.to_string(), code);
        request.limits = self.limits;
        request.limits.wall_ms = Some(timeout_ms);
        request.allow.clone_from(&self.allow);
        request.outputs = Some(Vec::new());
        match async { self.client().await?.run(&request).await }.await {
            Ok(result) if result.status == Status::Timeout => Err(SandboxError::Timeout(timeout_ms)),
            Ok(result) => Ok(convert(result)),
            Err(error) => Err(explain(&error, language)),
        }
    }
}

/// The tool's result has no place for a reason, so that goes at the end of `stderr`.
fn convert(result: protocol::RunResult) -> RunResult {
    let exit_code = match result.status {
        Status::OutOfMemory => 137,
        Status::Refused => 126,
        Status::Cancelled => 130,
        Status::CompileError => 1,
        _ => result.signal.map(|signal| 128 + signal).or(result.exit_code).unwrap_or(1),
    };
    let mut stderr = result.stderr;
    let mut note = |line: &str| {
        let gap = if stderr.is_empty() || stderr.ends_with('\n') { "" } else { "\n" };
        stderr.extend([gap, line, "\n"]);
    };
    if result.stdout_truncated || result.stderr_truncated {
        note("[warning] The output limit was reached, and the rest was dropped.");
    }
    if !matches!(result.status, Status::Ok | Status::Error) {
        note(&format!("[{}] {}", result.status, result.message.unwrap_or_default()));
    }
    RunResult {
        stdout: result.stdout,
        stderr,
        exit_code,
        execution_time_ms: result.execution_time_ms.unwrap_or(0),
    }
}

/// A model reads these errors, so whatever concerns the host goes to the log instead.
fn explain(error: &Error, language: Language) -> SandboxError {
    let code = if let Error::Reply(reply) = error { Some(reply.code) } else { None };
    match code {
        Some(ErrorCode::UnsupportedLanguage) => SandboxError::UnsupportedLanguage(language.to_string()),
        Some(ErrorCode::InvalidRequest | ErrorCode::TooLarge) => SandboxError::Runtime(error.to_string()),
        Some(ErrorCode::Busy) => SandboxError::Runtime("the sandbox is busy; try again shortly".into()),
        _ => {
            log::error!("the sandbox failed: {error}");
            SandboxError::Runtime("the sandbox is unavailable; the code is not at fault".into())
        }
    }
}
