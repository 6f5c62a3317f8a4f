//! Errors, in the forms that E2B's SDKs show.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::client::Error;
use crate::front::http::refusal::Refusal;
use crate::protocol::{ErrorCode, ErrorReply};

#[derive(Debug)]
pub struct E2bError {
    pub status: StatusCode,
    pub message: String,
    pub retry_after_s: Option<u64>,
}

impl E2bError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{:.2000}", message.to_string()), retry_after_s: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn not_served(what: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("nscell does not serve {what}"))
    }

    /// The SDKs know a sandbox's end by this status and by the last three words.
    pub fn gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    pub fn gone_because(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format_args!("{reason:.1000}. {}", Self::gone().message))
    }

    pub fn is_gone(&self) -> bool {
        self.status == StatusCode::BAD_GATEWAY
    }

    /// As Connect RPC has it.
    pub fn for_rpc(&self) -> Value {
        let code = match self.status.as_u16() {
            400 | 413 | 415 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 | 504 => "deadline_exceeded",
            409 => "already_exists",
            422 | 507 => "failed_precondition",
            // The SDKs report this as a rate limit, so it is only for what passes by itself.
            429 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        json!({ "code": code, "message": self.message })
    }
}

impl From<Refusal> for E2bError {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.status, refusal.error.message)
    }
}

impl From<ErrorReply> for E2bError {
    fn from(error: ErrorReply) -> Self {
        let status = match (error.code, error.errno.as_deref()) {
            (ErrorCode::NotFound, None) => return Self::gone_because(error.message),
            (ErrorCode::Busy, Some("ESHUTDOWN")) => StatusCode::SERVICE_UNAVAILABLE,
            // The sandbox has all the processes or terminals that it may, for as long as its owner keeps them.
            (ErrorCode::Busy, Some("EAGAIN" | "ENOSPC")) => StatusCode::UNPROCESSABLE_ENTITY,
            (ErrorCode::Busy, _) => StatusCode::TOO_MANY_REQUESTS,
            (_, Some("ENOSPC")) => StatusCode::INSUFFICIENT_STORAGE,
            (_, Some("EACCES" | "EPERM" | "EROFS")) => StatusCode::FORBIDDEN,
            _ => return Refusal::from(error).into(),
        };
        Self::new(status, error.message)
    }
}

impl From<Error> for E2bError {
    fn from(error: Error) -> Self {
        match error {
            Error::Reply(error) => error.into(),
            other => Refusal::from(other).into(),
        }
    }
}

impl IntoResponse for E2bError {
    fn into_response(self) -> Response {
        let retry_after = self.retry_after_s.map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (self.status, retry_after, Json(json!({ "code": self.status.as_u16(), "message": self.message })))
            .into_response()
    }
}
