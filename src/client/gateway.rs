//! A gateway's URL in place of a socket: an HTTP request turns a TCP or TLS connection into one to the daemon.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::{Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::connection::Connection;
use super::error::Error;

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const MAX_REFUSAL_BYTES: usize = 64 << 10;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// No error quotes the URL, whose path may hold a key.
pub async fn connect(url: &str, key: Option<&str>) -> Result<Arc<Connection>, Error> {
    let is_plain =
        |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?', '#']);
    let uri = url.trim().parse().ok().filter(is_plain).ok_or_else(|| {
        Error::Connect(
            "a gateway's URL looks like http://HOST:8080 or https://HOST; its key goes in NSCELL_KEY".into(),
        )
    })?;
    let dialled =
        tokio::time::timeout(HANDSHAKE_TIME, dial(&uri, key)).await.unwrap_or_else(|late| Err(late.into()));
    let authority = uri.authority().map(ToString::to_string).unwrap_or_default();
    dialled.map_err(|cause| Error::Connect(format!("cannot use the gateway at {authority}: {cause}")))
}

async fn dial(uri: &Uri, key: Option<&str>) -> Result<Arc<Connection>, Failure> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_tls = uri.scheme_str() == Some("https");
    let stream = TcpStream::connect((host, uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
    stream.set_nodelay(true)?;
    if !is_tls {
        return upgrade(stream, uri, key).await;
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, and the other provider takes minutes to build"
    )]
    let provider = ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    upgrade(
        TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, stream).await?,
        uri,
        key,
    )
    .await
}

async fn upgrade(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    uri: &Uri,
    key: Option<&str>,
) -> Result<Arc<Connection>, Failure> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let request = Request::get(format!("{}/v1/wire", uri.path().trim_end_matches('/')))
        .header(header::HOST, uri.authority().map_or("", |it| it.as_str()))
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "nscell");
    let request = key
        .iter()
        .fold(request, |it, key| it.header(header::AUTHORIZATION, format!("Bearer {}", key.trim())));
    let response = sender.send_request(request.body(Body::empty())?).await?;
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS => {
            Ok(Connection::new(TokioIo::new(hyper::upgrade::on(response).await?), None))
        }
        StatusCode::UNAUTHORIZED => Err("it wants another key; give the right one in NSCELL_KEY".into()),
        status => {
            let body = axum::body::to_bytes(Body::new(response.into_body()), MAX_REFUSAL_BYTES)
                .await
                .unwrap_or_default();
            let said: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            let message =
                said["message"].as_str().or(said["error"]["message"].as_str()).filter(|_| uri.path() == "/");
            Err(format!("it answered with HTTP {status}. {:.1000}", message.unwrap_or_default()).into())
        }
    }
}
