//! Connect RPC with JSON, as far as E2B's SDKs use it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::envelopes::{Reader, wrap};
use super::error::E2bError;
use super::sandbox::{Sandbox, parse, read_json};
use super::stream::{Out, pieces, unhurried_pieces};
use crate::front::http::body;
use crate::protocol::MAX_REQUEST_BYTES;

const STREAM_TYPE: &str = "application/connect+json";
/// Proxies drop a connection that is silent for a minute.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(30);

/// A call with one message each way.
pub async fn unary<T: DeserializeOwned, F: Future<Output = Result<Value, E2bError>>>(
    sandbox: &Sandbox,
    request: Request,
    work: impl FnOnce(T) -> F,
) -> Response {
    let outcome = async {
        let (message, _share) = read_json(&sandbox.gateway, request, MAX_REQUEST_BYTES).await?;
        work(message).await
    };
    outcome.await.map_or_else(refuse, |reply| Json(reply).into_response())
}

pub fn refuse(fault: E2bError) -> Response {
    (fault.status, Json(fault.for_rpc())).into_response()
}

/// How a call expects its error.
pub enum Form {
    Unary,
    Stream,
}

impl Form {
    pub fn of(request: &Request) -> Option<Self> {
        let is_call =
            ["/process.", "/filesystem."].iter().any(|service| request.uri().path().starts_with(service));
        is_call
            .then(|| if body::check_type(request, STREAM_TYPE).is_ok() { Self::Stream } else { Self::Unary })
    }

    pub fn refuse(self, fault: E2bError) -> Response {
        match self {
            Self::Unary => refuse(fault),
            Self::Stream => ([(CONTENT_TYPE, STREAM_TYPE)], wrap(&json!({ "error": fault.for_rpc() }), true))
                .into_response(),
        }
    }
}

pub fn timeout_ms(headers: &HeaderMap) -> Option<u64> {
    headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok().filter(|ms| *ms > 0)
}

/// Both directions of a call that streams.
pub struct Call {
    out: Out,
    input: tokio::sync::Mutex<(BoxStream<'static, Result<Bytes, E2bError>>, Reader)>,
}

impl Call {
    /// `None` after the last.
    pub async fn next<T: DeserializeOwned>(&self) -> Result<Option<T>, E2bError> {
        let (body, reader) = &mut *self.input.lock().await;
        loop {
            if let Some(message) = reader.next_message().map_err(E2bError::invalid)? {
                return parse(message).map(Some);
            }
            match body.next().await {
                Some(piece) => reader.push(&piece?),
                None if reader.is_between_messages() => return Ok(None),
                None => return Err(E2bError::invalid("the body ends inside a message")),
            }
        }
    }

    /// For a call that takes one message.
    pub async fn only<T: DeserializeOwned>(&self) -> Result<T, E2bError> {
        match (self.next().await?, self.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(E2bError::invalid("send one message")),
        }
    }

    pub async fn send(&self, message: Value) {
        self.out.send(wrap(&message, false)).await;
    }

    /// Waits for `work`, and sends `keepalive` now and then.
    pub async fn keeping_alive<T>(&self, keepalive: &Value, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            match tokio::time::timeout(KEEPALIVE_PERIOD, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.send(keepalive.clone()).await,
            }
        }
    }
}

/// Has `work` write the reply. It is dropped if the client leaves.
pub async fn streaming<F: Future<Output = Result<(), E2bError>> + Send + 'static>(
    sandbox: Arc<Sandbox>,
    request: Request,
    work: impl FnOnce(Arc<Sandbox>, Arc<Call>) -> F,
) -> Response {
    if let Err(refusal) = body::check_type(&request, STREAM_TYPE) {
        return refuse(refusal.into());
    }
    let (out, response) = Out::new(&sandbox, STREAM_TYPE);
    let is_input = request.uri().path().ends_with("/StreamInput");
    let body: Body = request.into_body();
    let body = if is_input { unhurried_pieces(body).boxed() } else { pieces(body).boxed() };
    let call = Arc::new(Call { out, input: (body, Reader::default()).into() });
    let work = work(sandbox, call.clone());
    tokio::spawn(async move {
        let end = match call.out.while_wanted(work).await {
            None => return,
            Some(Ok(())) => json!({}),
            Some(Err(mut fault)) => {
                if fault.is_gone() {
                    fault.message = "The sandbox was killed or reached its end of life".into();
                }
                json!({ "error": fault.for_rpc() })
            }
        };
        call.out.send(wrap(&end, true)).await;
    });
    // The Python SDK stops sending its request once a reply begins, so the head waits for the first message.
    let (head, body) = response.into_parts();
    let (first, rest) = body.into_data_stream().into_future().await;
    Response::from_parts(head, Body::from_stream(futures_util::stream::iter(first).chain(rest)))
}
