//! Errors with Docker's status codes, on which clients branch.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::client::Error;
use crate::front::http::refusal::Refusal;

#[derive(Clone, Debug)]
pub struct DockerError {
    pub status: StatusCode,
    pub message: String,
}

pub type Reply = Result<Response, DockerError>;

impl DockerError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}") }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Clients know a missing image from a missing container by these words.
    pub fn missing(kind: &str, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("No such {kind}: {name:.300}"))
    }

    pub fn not_served(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("nscell does not serve {what}"))
    }
}

impl From<Error> for DockerError {
    fn from(error: Error) -> Self {
        let Refusal { status, error } = error.into();
        Self { status, message: error.message }
    }
}

impl From<tokio::task::JoinError> for DockerError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for DockerError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "message": self.message }))).into_response()
    }
}
