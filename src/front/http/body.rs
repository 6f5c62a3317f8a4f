//! Reads a request's body within bounds on its size, its time, and all bodies together.

use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::gateway::Gateway;
use super::refusal::Refusal;
use crate::object::Object;
use crate::protocol::{ErrorCode, ErrorReply, MAX_REQUEST_BYTES};

/// A body gets this long, and a second more for every `SLOWEST_RATE` bytes that arrive.
const GRACE: Duration = Duration::from_secs(10);
const SLOWEST_RATE: f64 = 256.0 * 1024.0;

/// A request's share of the memory for bodies. Keep it until the request is answered.
pub type Share = Option<OwnedSemaphorePermit>;

/// A page needs the server's consent to send a JSON type to another site, and never gets it.
pub fn check_type(request: &Request, wanted: &str) -> Result<(), Refusal> {
    let media_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = media_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case(wanted) {
        let message = format!("send the header `Content-Type: {wanted}`");
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, ErrorCode::InvalidRequest, message));
    }
    Ok(())
}

pub async fn read_bytes(
    gateway: &Gateway,
    request: Request,
    most: usize,
) -> Result<(Vec<u8>, Share), Refusal> {
    let too_large = || ErrorReply::new(ErrorCode::TooLarge, format!("a body may be {} MiB", most >> 20));
    if request.body().size_hint().lower() > most as u64 {
        return Err(too_large().into());
    }
    let started = Instant::now();
    let mut chunks = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    let mut share = Share::None;
    loop {
        let earned = started + Duration::from_secs_f64(bytes.len() as f64 / SLOWEST_RATE);
        let chunk = match timeout_at(earned.min(Instant::now()) + GRACE, chunks.next()).await {
            Ok(Some(chunk)) => {
                chunk.map_err(|error| ErrorReply::invalid(format!("unreadable body: {error}")))?
            }
            Ok(None) => break,
            Err(_) => {
                let message = "the body came too slowly";
                return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, ErrorCode::InvalidRequest, message));
            }
        };
        if bytes.len() + chunk.len() > most {
            return Err(too_large().into());
        }
        // Bytes count as they arrive, so claiming a length costs others nothing. Waiting for room could deadlock.
        let more = gateway.body_bytes.clone().try_acquire_many_owned(chunk.len() as u32).ok();
        match (&mut share, more) {
            (Some(share), Some(more)) => share.merge(more),
            (None, Some(more)) => share = Some(more),
            (_, None) => {
                drop((bytes, share));
                // A client that is still sending would see a reset in place of the answer.
                let drain = chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
                let _ = timeout_at(Instant::now() + GRACE / 2, drain).await;
                return Err(
                    ErrorReply::new(ErrorCode::Busy, "the gateway holds too many large requests").into()
                );
            }
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, share))
}

pub async fn read(gateway: &Gateway, request: Request) -> Result<(Object, Share), Refusal> {
    check_type(&request, "application/json")?;
    let (bytes, share) = read_bytes(gateway, request, MAX_REQUEST_BYTES).await?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let object = Object::parse(json).map_err(|flaw| {
        ErrorReply::invalid(format!("line {} of the body: {}", flaw.lines_in + 1, flaw.cause))
    })?;
    Ok((object, share))
}
