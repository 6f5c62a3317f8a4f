//! HTTP requests that are tried again, and downloads that go on where they broke off.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use ureq::http::{StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

pub type Response = ureq::http::Response<Body>;

const ATTEMPTS: u32 = 6;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

static REMOTE: LazyLock<Agent> = LazyLock::new(|| agent(false));
static LOOPBACK: LazyLock<Agent> = LazyLock::new(|| agent(true));

/// On loopback there is no proxy, and any certificate will do.
fn agent(is_local: bool) -> Agent {
    let authorities = if is_local { Vec::new() } else { rustls_native_certs::load_native_certs().certs };
    let authorities: Vec<_> = authorities.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    // The other provider is a large C library, and takes minutes to build.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::new_with_certs(&authorities))
        .disable_verification(is_local);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .user_agent(concat!("nscell/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(PATIENCE)
        .timeout_per_read(PATIENCE);
    if is_local { config.proxy(None) } else { config }.build().into()
}

pub fn is_on_loopback(url: &str) -> bool {
    let Ok(uri) = url.parse::<Uri>() else { return false };
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A redirect gets no `Authorization` header, and none leads from HTTPS to HTTP but from loopback.
pub fn get_once(url: &str, headers: &[(&str, String)]) -> Result<Response, ureq::Error> {
    let is_local = is_on_loopback(url);
    let request = if is_local { &LOOPBACK } else { &REMOTE }.get(url);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
    request.config().https_only(!is_local && url.starts_with("https:")).build().call()
}

/// Waits and tries again while the server is busy or the connection breaks.
pub fn get(url: &str, headers: &[(&str, String)]) -> Result<Response> {
    let host = url.parse::<Uri>().ok().and_then(|uri| uri.host().map(String::from)).unwrap_or_default();
    let mut attempt = 0;
    loop {
        attempt += 1;
        let outcome = get_once(url, headers);
        let (cause, asked) = match &outcome {
            Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504) => {
                (response.status().to_string(), header(response, "retry-after").parse().ok())
            }
            Err(ureq::Error::Io(error))
                if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof) =>
            {
                (error.to_string(), None)
            }
            _ => return outcome.with_context(|| format!("cannot reach {host}")),
        };
        let pause = Duration::from_secs(asked.unwrap_or(1 << (attempt - 1)));
        if attempt == ATTEMPTS || pause > LONGEST_PAUSE {
            return outcome.with_context(|| format!("cannot reach {host}"));
        }
        eprintln!("nscell: {host}: {cause}; trying again in {} s", pause.as_secs());
        std::thread::sleep(pause);
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The response, or else an error with what a registry says about it.
pub fn success(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let said: serde_json::Value =
        serde_json::from_reader(response.into_body().into_reader().take(1 << 16)).unwrap_or_default();
    match said["errors"][0]["message"].as_str() {
        Some(message) => {
            bail!("the server answered {status}: {:.300}", message.replace(char::is_control, " "))
        }
        None => bail!("the server answered {status}"),
    }
}

/// Fills `file` with at most `most` bytes, and rewinds it. `request` adds the headers that it is given.
pub fn download(
    file: &mut File,
    most: u64,
    bar: &ProgressBar,
    request: impl Fn(&[(&str, String)]) -> Result<Response>,
) -> Result<()> {
    let mut size = 0;
    let mut attempt = 0;
    let mut buffer = vec![0; 1 << 16];
    loop {
        attempt += 1;
        let range = Vec::from_iter((size > 0).then(|| ("range", format!("bytes={size}-"))));
        let response = success(request(&range)?)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            bar.dec(std::mem::take(&mut size));
            file.set_len(0).and_then(|()| file.rewind())?;
        }
        let mut body = response.into_body().into_reader();
        let error = loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(file.rewind()?),
                Ok(count) => {
                    size += count as u64;
                    ensure!(size <= most, "the server sends more than {most} bytes");
                    file.write_all(&buffer[..count]).context("cannot store the download")?;
                    bar.inc(count as u64);
                }
                Err(error) => break error,
            }
        };
        ensure!(attempt < ATTEMPTS, "the download broke off {ATTEMPTS} times: {error}");
    }
}
