//! Requests to a sandbox: which one they mean, and whether they may.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::error::E2bError;
use super::sandbox::{Record, Sandbox, USER, needs_image, query};
use super::transfer::FileQuery;
use super::{ports, programs, rpc};
use crate::front::http::access::Pass;
use crate::front::http::common::Common;
use crate::front::http::keys::{UNNAMED, digest};
use crate::front::http::port_names::PortName;
use crate::front::http::tenants::{Tenants, route};
use crate::protocol::{ErrorReply, SessionInfo};

/// The ports at which E2B has its own servers, for commands and files and for the interpreter.
const OWN_PORTS: [u16; 2] = [49983, 49999];
const ID: &str = "e2b-sandbox-id";
const PORT: &str = "e2b-sandbox-port";
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

/// Anybody can send a signed URL, and each has all sandboxes listed.
static SEARCHES: Semaphore = Semaphore::const_new(1);

pub struct Target {
    /// A signed URL may name none.
    id: Option<String>,
    /// Absent if it is no number.
    port: Option<u16>,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn unauthorized(message: &str) -> E2bError {
    E2bError::new(StatusCode::UNAUTHORIZED, message)
}

/// The port that the request's `Host` names, unless it is one of E2B's own.
pub fn named_app(headers: &HeaderMap) -> Option<PortName> {
    PortName::of(headers).filter(|name| !OWN_PORTS.contains(&name.port))
}

impl Target {
    pub fn of(request: &Request) -> Option<Self> {
        let headers = request.headers();
        // A page can set any other header, so none may lead away from the host that it has addressed.
        if let Some(PortName { port, sandbox, .. }) = named_app(headers) {
            return Some(Self { id: Some(sandbox), port: Some(port) });
        }
        if let Some(id) = text(headers, ID) {
            let port = text(headers, PORT).map_or(Some(OWN_PORTS[0]), |port| port.parse().ok());
            return Some(Self { id: Some(id.into()), port });
        }
        match PortName::of(headers) {
            Some(PortName { port, sandbox, .. }) => Some(Self { id: Some(sandbox), port: Some(port) }),
            None => (request.uri().path() == "/files").then_some(Self { id: None, port: Some(OWN_PORTS[0]) }),
        }
    }

    /// Its name in the metrics.
    pub fn kind(&self) -> &'static str {
        if self.port.is_none_or(|port| OWN_PORTS.contains(&port)) { "e2b_sandbox" } else { "e2b_port" }
    }

    pub async fn serve(self, tenants: &Tenants, pass: Option<Pass>, request: Request) -> Response {
        let form = rpc::Form::of(&request).filter(|_| self.port == Some(OWN_PORTS[0]));
        self.try_serve(tenants, pass, request).await.unwrap_or_else(|fault| match form {
            // The SDKs know a sandbox's end only as a plain answer.
            Some(form) if !fault.is_gone() => form.refuse(fault),
            _ => fault.into_response(),
        })
    }

    async fn try_serve(
        self,
        tenants: &Tenants,
        pass: Option<Pass>,
        request: Request,
    ) -> Result<Response, E2bError> {
        let (common, (mut request, body)) = (&tenants.common, request.into_parts());
        let port = self.port.ok_or_else(|| E2bError::invalid("E2b-Sandbox-Port must be a port's number"))?;
        let (session, record) = find(common, self.id.as_deref(), &request).await?;
        let name = session
            .acts_for
            .as_deref()
            .filter(|name| common.access.may_visit(name, pass.as_ref()))
            .ok_or_else(E2bError::gone)?;
        let is_own = OWN_PORTS.contains(&port);
        let path = request.uri.path();
        let holds = |header, token: &str| text(&request.headers, header).map(digest) == Some(digest(token));
        if !is_own && pass.as_ref().is_some_and(|pass| pass.in_path) {
            let message = "a page from the sandbox could read a key in its address; send the key as a header";
            return Err(E2bError::new(StatusCode::FORBIDDEN, message));
        }
        let has_key = common.access.needs_a_key() && pass.is_some_and(|pass| pass.name() == name);
        // The Python SDK sends only the token for ports with its calls about contexts.
        let is_traffic = !is_own || path.starts_with("/contexts");
        let admitted = has_key
            || holds(ACCESS_TOKEN, &record.token)
            || (is_traffic && holds(TRAFFIC_TOKEN, &record.traffic_token()))
            || (!is_own && record.public)
            || (is_own && path == "/files" && is_signed(&request, &record)?);
        match (admitted, is_own) {
            (true, _) => {}
            (false, true) => return Err(unauthorized("send the sandbox's token as X-Access-Token")),
            (false, false) => {
                let message = "send the sandbox's traffic_access_token as E2B-Traffic-Access-Token";
                return Err(E2bError::new(StatusCode::FORBIDDEN, message));
            }
        }
        let tenant = tenants.get((name != UNNAMED).then(|| name.into())).await?;
        let gateway = tenant.gateway.clone();
        let is_health_check = is_own && path == "/health";
        if session.paused && (is_health_check || !record.resumes_when_used) {
            return Err(E2bError::gone_because("The sandbox is paused, and connecting to it resumes it"));
        }
        // Any user of the daemon can make a session that looks like this tenant's. Only its own connection can tell.
        let client = gateway.for_operations().await?;
        client.find_session(&session.session).await?.ok_or_else(E2bError::gone)?;
        let session =
            if session.paused { client.resume_session(&session.session, None).await? } else { session };
        programs::see_to_start(&gateway, &client, &session, &record).await?;
        if !is_own {
            if let Some(mask) = &record.host_mask {
                let host =
                    mask.replace("${PORT}", &port.to_string()).try_into().map_err(E2bError::invalid)?;
                request.headers.insert(header::HOST, host);
            }
            [ID, PORT, ACCESS_TOKEN, TRAFFIC_TOKEN]
                .into_iter()
                .for_each(|name| _ = request.headers.remove(name));
            return ports::forward(&gateway, &session.session, port, Request::from_parts(request, body))
                .await;
        }
        let in_query = (path == "/files")
            .then(|| query::<FileQuery>(&request.uri))
            .transpose()?
            .and_then(|it| it.username);
        let user = in_query.into_iter().chain(basic_user(&request.headers)).find(|user| !user.is_empty());
        let user = user.unwrap_or_else(|| record.setup.user().into());
        if !session.system && user != USER {
            return Err(needs_image(&format!("the user \"{user:.64}\"")));
        }
        let user = session.system.then_some(user);
        let client = client.with_file_user(user.as_deref());
        let _place = gateway.sandbox_request()?;
        let sandbox = Sandbox { id: session.session, record, user, gateway, client, _place };
        request.extensions.insert(Arc::new(sandbox));
        Ok(route(&tenant.routes.in_sandbox, Request::from_parts(request, body)).await)
    }
}

async fn find(common: &Common, id: Option<&str>, request: &Parts) -> Result<(SessionInfo, Record), E2bError> {
    let with_record = |session: SessionInfo| Record::of(&session).map(|record| (session, record));
    let directory = common.directory().await?;
    if let Some(id) = id {
        return with_record(directory.look_up_session(id).await?.map_err(E2bError::gone_because)?)
            .ok_or_else(E2bError::gone);
    }
    let unsigned = || unauthorized("the URL has no signature of any sandbox");
    query::<FileQuery>(&request.uri)?.signature.ok_or_else(unsigned)?;
    let turn = SEARCHES.acquire().await;
    // Apart from the caller, who would otherwise give up the turn by hanging up, and leave the daemon the work.
    let listing = tokio::spawn(async move { (directory.list_sessions().await, turn).0 });
    for (session, record) in listing.await.map_err(ErrorReply::internal)??.into_iter().filter_map(with_record)
    {
        if is_signed(request, &record)? {
            return Ok((session, record));
        }
    }
    Err(unsigned())
}

/// A signature that is right but too old is an error.
fn is_signed(request: &Parts, record: &Record) -> Result<bool, E2bError> {
    let FileQuery { path, username, signature, signature_expiration } = query(&request.uri)?;
    let path = path.unwrap_or_default();
    let user = username.unwrap_or_default();
    let operation = if request.method.is_safe() { "read" } else { "write" };
    let until = signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let signed = Sha256::digest(format!("{path}:{operation}:{user}:{}{until}", record.token));
    if signature.as_deref().map(digest) != Some(digest(&format!("v1_{}", STANDARD_NO_PAD.encode(signed)))) {
        return Ok(false);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    match signature_expiration {
        Some(time) if time < now => Err(unauthorized("signature is already expired")),
        _ => Ok(true),
    }
}

fn basic_user(headers: &HeaderMap) -> Option<String> {
    let encoded = text(headers, header::AUTHORIZATION.as_str())?.strip_prefix("Basic ")?;
    Some(String::from_utf8_lossy(&STANDARD.decode(encoded).ok()?).split(':').next()?.into())
}
