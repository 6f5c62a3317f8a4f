//! A jail's only way out: an HTTP proxy in the unprivileged server, which accepts on the jail's own loopback.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::DropGuard;

use super::forward::{self, Kept, Sender};
use super::gate::{Gate, Listener, MAX_OPEN, Unconnected};
use super::grants::Grants;
use super::jail::Jail;
use super::ledger::{Ledger, Metered, Usage};
use super::router;
use crate::config::network::{Destination, Host};
use crate::ipc::init::{Attempt, Attempted};

const BUFFER_BYTES: usize = 64 << 10;

/// Dropping it closes every connection.
pub struct Proxy {
    ledger: Ledger,
    _stop: DropGuard,
}

struct Server {
    gate: Arc<Gate>,
    jail: Arc<Jail>,
}

/// Why a client does not get the destination's answer.
enum Denial {
    Told(StatusCode, String),
    /// The client's connection is closed, as it would be without a proxy.
    Hangup,
}

/// Where a request goes.
enum Route {
    Granted(Destination),
    /// A port of the jail's own loopback.
    Own(Destination),
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// Where it leads, if that is outside the jail.
    fn address(&self) -> Option<IpAddr>;
}

impl Stream for TcpStream {
    fn address(&self) -> Option<IpAddr> {
        None
    }
}

impl Stream for Metered {
    fn address(&self) -> Option<IpAddr> {
        Metered::address(self)
    }
}

/// One of [`MAX_OPEN`], held by everything that works for a connection.
type Permit = Arc<OwnedSemaphorePermit>;

impl Proxy {
    /// `fds` are init's: the listening socket, the channel on which it hears of what was not granted, and for a jail with
    /// a network device, that and the router's socket.
    pub fn start(fds: Vec<OwnedFd>, grants: Grants) -> io::Result<Self> {
        let mut fds = fds.into_iter();
        let (socket, init) = fds.next().zip(fds.next()).ok_or(nix::Error::EMFILE)?;
        let gate = Arc::new(Gate::new(grants));
        let proxy = Self { ledger: gate.ledger.clone(), _stop: gate.stop.clone().drop_guard() };
        if let Some(device) = fds.next() {
            router::start(&gate, device, Listener::new(fds.next().ok_or(nix::Error::EMFILE)?)?)?;
        }
        let server = Arc::new(Server { gate: gate.clone(), jail: Jail::new(init)?.into() });
        gate.grants.member().inspect(|member| member.join(&server.jail));
        gate.spawn(server.accept(Listener::new(socket)?));
        Ok(proxy)
    }

    pub fn denied(&self) -> Vec<String> {
        self.ledger.denied()
    }

    /// What has been used since the last call.
    pub fn take_usage(&self) -> Usage {
        self.ledger.take()
    }
}

impl Server {
    /// Does `work` for as long as the jail may use `route`.
    fn spawn_for(
        &self,
        route: &Route,
        address: Option<IpAddr>,
        work: impl Future<Output: Send> + Send + 'static,
    ) {
        let Route::Granted(to) = route else { return self.gate.spawn(work) };
        let gate = self.gate.clone();
        let to = to.clone();
        self.gate.spawn(async move {
            tokio::select! { _ = work => {}, () = gate.grants.revoked(&to, address) => {} }
        });
    }

    async fn accept(self: Arc<Self>, socket: Listener) {
        while let Ok(place) = self.gate.places.clone().acquire_owned().await {
            let (client, _) = socket.accept().await;
            let server = self.clone();
            let place = Arc::new(place);
            let kept = Arc::new(Kept::default());
            let service = service_fn(move |request| {
                let server = server.clone();
                let place = place.clone();
                let kept = kept.clone();
                async move { server.serve(request, place, &kept).await.or_else(deny) }
            });
            let mut http = hyper::server::conn::http1::Builder::new();
            http.half_close(true)
                .preserve_header_case(true)
                .auto_date_header(false)
                .max_buf_size(BUFFER_BYTES);
            self.gate.spawn(http.serve_connection(TokioIo::new(client), service).with_upgrades());
        }
    }

    async fn serve(
        &self,
        request: Request<Incoming>,
        place: Permit,
        kept: &Kept,
    ) -> Result<Response<Body>, Denial> {
        let uri = request.uri();
        let tunnel = request.method() == Method::CONNECT;
        let malformed = |problem: &str| Denial::Told(StatusCode::BAD_REQUEST, problem.to_owned());
        let host =
            uri.host().ok_or_else(|| malformed("this is a proxy: send CONNECT, or a whole http:// URL"))?;
        let asked = format!("{host}:{}", port_of(uri));
        let parsed = asked.parse::<Destination>();
        let Some(route) = parsed.as_ref().ok().and_then(|to| self.route(to)) else {
            return Err(self.refuse(Attempted::Ungranted, parsed.map_or(asked, |to| to.to_string())).await);
        };
        if !tunnel && uri.scheme_str() != Some("http") {
            return Err(malformed("only http:// is forwarded; use CONNECT for anything else"));
        }
        if !tunnel {
            let authority = match &route {
                Route::Granted(to) if Ok(to) != parsed.as_ref() => to.to_string(),
                _ => {
                    uri.authority().and_then(|all| all.as_str().rsplit('@').next()).unwrap_or_default().into()
                }
            };
            return self.forward(request, &authority, route, place, kept).await;
        }
        let mut upstream = self.open(&route).await?;
        self.spawn_for(&route, upstream.address(), async move {
            let mut client = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            let copied = tokio::io::copy_bidirectional(&mut client, &mut upstream).await;
            drop(place);
            copied.ok()
        });
        Ok(Response::default())
    }

    /// Loopback is the host's at a port that is granted there, however the program spells it, and else the jail's.
    fn route(&self, asked: &Destination) -> Option<Route> {
        let is_same = |granted: &&Destination| is_localhost(&granted.host) && granted.port == asked.port;
        let grants = &self.gate.grants;
        match grants.cover(asked) {
            true => Some(Route::Granted(asked.clone())),
            false if is_localhost(&asked.host) => {
                let granted = grants.listed.iter().filter(is_same).find(|to| grants.cover(to)).cloned();
                Some(granted.map_or(Route::Own(asked.clone()), Route::Granted))
            }
            false => asked.host.is_loopback().then(|| Route::Own(asked.clone())),
        }
    }

    async fn refuse(&self, kind: Attempted, destination: String) -> Denial {
        if self.gate.grants.open.is_none() {
            self.jail.report(Attempt::new(kind, &destination)).await;
        }
        Denial::Told(StatusCode::FORBIDDEN, format!("net:{destination} is not granted"))
    }

    async fn open(&self, route: &Route) -> Result<Box<dyn Stream>, Denial> {
        match route {
            Route::Granted(to) => match self.gate.connect(to).await {
                Ok(stream) => Ok(Box::new(stream)),
                Err(Unconnected::Cap(error)) => {
                    Err(Denial::Told(StatusCode::TOO_MANY_REQUESTS, error.to_string()))
                }
                Err(Unconnected::Inner) => Err(self.refuse(Attempted::Inner, to.to_string()).await),
                Err(Unconnected::Failed(error)) => Err(unreachable(to, error)),
            },
            Route::Own(to) => match self.jail.connect(to).await.map_err(|error| unreachable(to, error))? {
                Some(stream) => Ok(Box::new(stream)),
                // Any answer would tell a script that waits for its own server that this is up.
                None if self.gate.grants.open.is_some() && !self.gate.grants.network.may_grant(to) => {
                    Err(Denial::Hangup)
                }
                None => Err(self.refuse(Attempted::Ungranted, to.to_string()).await),
            },
        }
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        authority: &str,
        route: Route,
        place: Permit,
        kept: &Kept,
    ) -> Result<Response<Body>, Denial> {
        let (Route::Granted(to) | Route::Own(to)) = &route;
        forward::for_server(&mut request, authority).map_err(|error| unreachable(to, error))?;
        let (mut sender, reused) = match kept.take(to).await {
            Some(sender) => (sender, true),
            None => (
                self.handshake(&route, self.open(&route).await?, place)
                    .await
                    .map_err(|error| unreachable(to, error))?,
                false,
            ),
        };
        // If the server has closed a kept connection under the request, the client is to try again.
        let failed = |error| if reused { Denial::Hangup } else { unreachable(to, error) };
        let response = sender.send_request(request).await.map_err(failed)?;
        // A connection that is kept holds its place, so idle ones may have only half of them.
        let keep = forward::stays_open(&response) && self.gate.places.available_permits() >= MAX_OPEN / 2;
        if keep {
            kept.keep(to.clone(), sender);
        }
        Ok(forward::for_client(response, keep))
    }

    async fn handshake(
        &self,
        route: &Route,
        upstream: Box<dyn Stream>,
        place: Permit,
    ) -> hyper::Result<Sender> {
        let mut http = hyper::client::conn::http1::Builder::new();
        http.preserve_header_case(true).max_buf_size(BUFFER_BYTES);
        let address = upstream.address();
        let (sender, connection) = http.handshake(TokioIo::new(upstream)).await?;
        self.spawn_for(route, address, async move { (connection.await, place) });
        Ok(sender)
    }
}

/// Whether it is one of the usual spellings of "this machine".
fn is_localhost(host: &Host) -> bool {
    matches!(host.to_string().as_str(), "localhost" | "127.0.0.1" | "[::1]")
}

/// As it was written, so that a port that is no number is not taken for the usual one.
fn port_of(uri: &Uri) -> &str {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let after_host = authority.rsplit(['@', ']']).next().and_then(|rest| rest.rsplit_once(':'));
    match (after_host, uri.scheme_str()) {
        (Some((_, port)), _) if !port.is_empty() => port,
        (_, Some("http")) => "80",
        (_, Some("ftp")) => "21",
        _ => "443",
    }
}

fn unreachable(destination: impl std::fmt::Display, error: impl std::fmt::Display) -> Denial {
    Denial::Told(StatusCode::BAD_GATEWAY, format!("cannot reach {destination}: {error}"))
}

fn deny(denial: Denial) -> std::io::Result<Response<Body>> {
    let (status, text) = match denial {
        Denial::Told(status, text) => (status, text),
        Denial::Hangup => return Err(std::io::ErrorKind::ConnectionAborted.into()),
    };
    let mut response = Response::new(Body::from(format!("nscell: {text}\n")));
    *response.status_mut() = status;
    // Of a tunnel that is denied, pip and most other clients show only this.
    if let (StatusCode::FORBIDDEN, Ok(reason)) =
        (status, ReasonPhrase::try_from(format!("Forbidden: {text:.400}")))
    {
        response.extensions_mut().insert(reason);
    }
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    Ok(response)
}
