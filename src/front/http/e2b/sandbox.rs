//! A session as a sandbox.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::extract::{Query, Request};
use axum::http::Uri;
use chrono::{DateTime, SecondsFormat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::error::E2bError;
use crate::client::Client;
use crate::front::http::body;
use crate::front::http::gateway::Gateway;
use crate::hash::{hash, random};
use crate::protocol::{ErrorReply, SessionInfo};

pub const HOME: &str = "/home/user";
pub const USER: &str = "user";
pub const ROOT: &str = "root";
/// The name of the session's note that makes it a sandbox. A later form of the record gets another.
pub const RECORD: &str = "e2b 1";
/// Where the gateway's own scripts go.
const SCRIPTS: &str = "/tmp/.nscell-e2b";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub template: String,
    pub token: String,
    pub metadata: BTreeMap<String, String>,
    /// Whether its ports need no token.
    pub public: bool,
    pub internet: bool,
    /// For each of its programs. In the session's own variables, they would cost it its warm start.
    pub env: BTreeMap<String, String>,
    pub idempotency: Option<Idempotency>,
    /// What its template has set.
    pub setup: Setup,
    /// The session's `restarts` when its start command was last run.
    pub started: Option<u32>,
    pub pauses_at_end: bool,
    pub resumes_when_used: bool,
    /// The `Host` header that its ports see, with `${PORT}` for the number.
    pub host_mask: Option<String>,
    /// As its client gave them.
    pub network: serde_json::Value,
}

/// What a template says about its sandboxes, beside their files.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// Absent: [`USER`].
    pub user: Option<String>,
    /// Absent: the home of each program's user.
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub memory_mb: Option<u64>,
    pub cpu_count: Option<f64>,
    pub disk_mb: Option<u64>,
}

impl Setup {
    pub fn user(&self) -> &str {
        self.user.as_deref().unwrap_or(USER)
    }

    pub fn folder_of(&self, user: &str) -> String {
        self.workdir.clone().unwrap_or_else(|| home_of(user))
    }

    /// Without `.` and `..`.
    pub fn absolute(&self, user: &str, path: &str) -> String {
        let (start, path) =
            match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
                Some(rest) => (home_of(user), rest.trim_start_matches('/')),
                None => (self.folder_of(user), path),
            };
        let mut clean = PathBuf::new();
        for part in Path::new(&start).join(path).components() {
            match part {
                Component::ParentDir => _ = clean.pop(),
                other => clean.push(other),
            }
        }
        clean.to_string_lossy().into()
    }
}

fn home_of(user: &str) -> String {
    if user == ROOT { "/root".into() } else { format!("/home/{user}") }
}

/// What a sandbox keeps of a create with an `Idempotency-Key`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub request_digest: String,
}

impl Record {
    pub fn of(session: &SessionInfo) -> Option<Self> {
        serde_json::from_str(session.notes.get(RECORD)?).ok()
    }

    pub fn note(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Opens its ports, and says nothing of the other token.
    pub fn traffic_token(&self) -> String {
        hash(format!("traffic {}", self.token))
    }
}

/// So many hexadecimal digits that nobody can guess, up to 64.
pub fn secret(digits: usize) -> Result<String, E2bError> {
    Ok(random().map_err(ErrorReply::internal)?[..digits].into())
}

/// For as long as one request uses it.
pub struct Sandbox {
    pub id: String,
    pub record: Record,
    /// In a system session: who the request acts as.
    pub user: Option<String>,
    pub gateway: Arc<Gateway>,
    /// For all but cells. It handles files as that user.
    pub client: Client,
    pub _place: OwnedSemaphorePermit,
}

impl Sandbox {
    pub fn absolute(&self, path: &str) -> String {
        self.record.setup.absolute(self.user.as_deref().unwrap_or(USER), path)
    }

    pub fn env(&self, own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let id = ("E2B_SANDBOX_ID".into(), self.id.clone());
        self.record.env.clone().into_iter().chain([id]).chain(own).collect()
    }

    /// Puts a script of ours into the sandbox, and returns its path.
    pub async fn install(&self, name: &str, text: &str) -> Result<String, E2bError> {
        let path = format!(
            "{SCRIPTS}{}/{name}",
            self.user.as_ref().map(|user| format!("-{user}")).unwrap_or_default()
        );
        // Another program may be reading it.
        if !self
            .client
            .read_file(&self.id, &path, 0, u64::MAX)
            .await
            .is_ok_and(|old| *old.data == *text.as_bytes())
        {
            self.client.write_file(&self.id, &path, 0, text.as_bytes()).await?;
        }
        Ok(path)
    }
}

/// For what only a system session can do.
pub fn needs_image(what: &str) -> E2bError {
    E2bError::not_served(&format!(
        "{what} in this sandbox, which has no root and no disk. That takes a template that is an image, and a tenant that may have system sessions"
    ))
}

pub fn date(ms_since_1970: i64) -> String {
    // The SDKs take the years 1 to 9999.
    let ms = ms_since_1970.clamp(0, 253_402_300_799_000);
    DateTime::from_timestamp_millis(ms).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, E2bError> {
    Query::try_from_uri(uri).map(|query| query.0).map_err(|error| E2bError::invalid(error.body_text()))
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, E2bError> {
    let json = if json.is_empty() { b"{}" } else { json };
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
        .map_err(E2bError::invalid)
}

/// A request's body. None counts as an empty object.
pub async fn read_json<T: DeserializeOwned>(
    gateway: &Gateway,
    request: Request,
    most: usize,
) -> Result<(T, body::Share), E2bError> {
    if axum::body::HttpBody::size_hint(request.body()).exact() != Some(0) {
        body::check_type(&request, "application/json")?;
    }
    let (bytes, share) = body::read_bytes(gateway, request, most).await?;
    Ok((parse(&bytes)?, share))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_path_becomes_absolute_and_stays_so(path in "[~./a]{0,12}") {
            let absolute = |path| Setup::default().absolute(USER, path);
            let clean = absolute(&path);
            prop_assert!(clean.starts_with('/') && !clean.split('/').any(|part| part == "." || part == ".."));
            prop_assert_eq!(&absolute(&clean), &clean);
        }
    }
}
