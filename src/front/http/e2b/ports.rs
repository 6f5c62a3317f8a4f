//! Passing a request on to a port in a sandbox.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::error::E2bError;
use crate::client::{Client, Error, Port};
use crate::front::http::gateway::Gateway;

const CHUNK_BYTES: usize = 64 << 10;
/// With nothing passed in either direction.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);
/// For the client of an upgraded connection, once the program's side has ended.
const LAST_BYTES_TIME: Duration = Duration::from_secs(5);

pub async fn forward(
    gateway: &Gateway,
    session: &str,
    port: u16,
    mut request: Request,
) -> Result<Response, E2bError> {
    let place = gateway.tunnel()?;
    let client = Client::connect_to(&gateway.endpoint()).await?;
    let connected = client.connect_port(session, port).await.map_err(|error| match error {
        // The SDKs know these words.
        Error::Reply(reply) if reply.errno.is_some() => E2bError::new(
            StatusCode::BAD_GATEWAY,
            format_args!("The sandbox is running but port is not open: {reply}"),
        ),
        other => other.into(),
    })?;
    let (ours, theirs) = tokio::io::duplex(CHUNK_BYTES);
    let over = CancellationToken::new();
    let ending = over.clone().drop_guard();
    tokio::spawn(async move {
        carry(connected, theirs).await;
        drop((place, ending));
    });
    let failed = |error| {
        E2bError::new(StatusCode::BAD_GATEWAY, format_args!("port {port} gave no HTTP answer: {error}"))
    };
    let handshake = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .max_buf_size(CHUNK_BYTES)
        .handshake(TokioIo::new(ours));
    let (mut sender, connection) = handshake.await.map_err(failed)?;
    tokio::spawn(connection.with_upgrades());
    let upgrade = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    if upgrade.is_none() {
        request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let mut response = sender.send_request(request).await.map_err(failed)?;
    if let Some(outer) = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let inner = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (outer, inner) = tokio::try_join!(outer, inner).ok()?;
            let mut outer = TokioIo::new(outer);
            let mut inner = TokioIo::new(inner);
            let too_late = async {
                over.cancelled().await;
                tokio::time::sleep(LAST_BYTES_TIME).await;
            };
            tokio::select! { copied = tokio::io::copy_bidirectional(&mut outer, &mut inner) => copied.ok(), () = too_late => None }
        });
    }
    Ok(response.map(Body::new))
}

/// Until either side closes.
async fn carry(mut port: Port, stream: DuplexStream) {
    let ((mut from_client, mut to_client), input, passed) =
        (tokio::io::split(stream), port.input(), Notify::new());
    let inward = async {
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut is_taken = true;
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            // A program that has stopped reading may still have answered.
            is_taken = is_taken && input.write(&buffer[..length], false).await.is_ok();
            passed.notify_one();
        }
    };
    let outward = async {
        while let Ok(Some(data)) = port.read().await
            && to_client.write_all(&data).await.is_ok()
        {
            passed.notify_one();
        }
    };
    let silence = async { while timeout(LONGEST_SILENCE, passed.notified()).await.is_ok() {} };
    tokio::select! { () = inward => {}, () = outward => {}, () = silence => {} }
}
