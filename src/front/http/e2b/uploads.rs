//! The archives that a template's `COPY` steps take, from their upload until they are old.
//!
//! The SDKs send no key with an upload, so each gets an address that nobody can guess.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{Path, Request};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::{Extension, Json};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::E2bError;
use super::sandbox::secret;
use super::stream::pieces;
use crate::protocol::ErrorReply;
use crate::sys::lock::lock;

pub const UPLOADS: &str = "/templates/uploads/";
const LIFE: Duration = Duration::from_secs(3600);
/// For each tenant.
const MAX_KIB: usize = 4 << 20;
const MAX_ARCHIVES: usize = 512;
const MAX_HASH_BYTES: usize = 128;

/// What each address is for.
static INVITED: LazyLock<Mutex<HashMap<String, Arc<Upload>>>> = LazyLock::new(Mutex::default);

/// One tenant's, by the hash that its client gave.
pub struct Uploads {
    all: Mutex<HashMap<String, Arc<Upload>>>,
    /// A permit for each KiB.
    room: Arc<Semaphore>,
}

struct Upload {
    token: String,
    room: Arc<Semaphore>,
    archive: Mutex<Option<Arc<Archive>>>,
    invited: Mutex<Instant>,
}

pub struct Archive {
    pub file: File,
    _room: Option<OwnedSemaphorePermit>,
}

impl Uploads {
    pub fn new() -> Self {
        Self { all: Mutex::default(), room: Semaphore::new(MAX_KIB).into() }
    }

    /// It is kept for an hour from its last invitation, and for as long as a build holds it.
    pub fn get(&self, hash: &str) -> Option<Arc<Archive>> {
        lock(&lock(&self.all).get(hash)?.archive).clone()
    }
}

pub async fn invite(
    Extension(uploads): Extension<Arc<Uploads>>,
    Path((_, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), E2bError> {
    let mut all = lock(&uploads.all);
    if hash.len() > MAX_HASH_BYTES {
        return Err(E2bError::invalid(format_args!("a hash may have {MAX_HASH_BYTES} bytes")));
    } else if !all.contains_key(&hash) {
        if all.len() >= MAX_ARCHIVES {
            let message = format!("a tenant may upload {MAX_ARCHIVES} archives in an hour");
            return Err(E2bError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let token = secret(64)?;
        let room = uploads.room.clone();
        let upload = Arc::new(Upload { token, room, archive: None.into(), invited: Instant::now().into() });
        lock(&INVITED).insert(upload.token.clone(), upload.clone());
        all.insert(hash.clone(), upload.clone());
        tokio::spawn(expire(uploads.clone(), hash.clone(), upload));
    }
    let upload = &all[&hash];
    *lock(&upload.invited) = Instant::now();
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let scheme = text("x-forwarded-proto").unwrap_or("http");
    let host = text(header::HOST.as_str()).unwrap_or_default();
    let url = format!("{scheme}://{host}{UPLOADS}{}", upload.token);
    Ok((StatusCode::CREATED, Json(json!({ "present": lock(&upload.archive).is_some(), "url": url }))))
}

async fn expire(uploads: Arc<Uploads>, hash: String, upload: Arc<Upload>) {
    let left = || LIFE.checked_sub(lock(&upload.invited).elapsed());
    while let Some(left) = left() {
        tokio::time::sleep(left).await;
    }
    lock(&INVITED).remove(&upload.token);
    lock(&uploads.all).remove(&hash);
}

pub async fn receive(request: Request) -> Result<StatusCode, E2bError> {
    let token = request.uri().path().strip_prefix(UPLOADS).filter(|_| request.method() == Method::PUT);
    let upload = token
        .and_then(|token| lock(&INVITED).get(token).cloned())
        .ok_or_else(|| E2bError::not_found("no upload has this address"))?;
    let broken = |error| ErrorReply::internal(format_args!("cannot keep the upload: {error}"));
    let mut file = tokio::fs::File::from(
        tempfile::tempfile_in(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into())).map_err(broken)?,
    );
    let mut body = pieces(request.into_body());
    let mut room = None::<OwnedSemaphorePermit>;
    while let Some(piece) = body.try_next().await? {
        let more =
            upload.room.clone().try_acquire_many_owned(piece.len().div_ceil(1024) as u32).map_err(|_| {
                E2bError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format_args!("a tenant's uploads of the last hour may take {} MiB", MAX_KIB >> 10),
                )
            })?;
        match &mut room {
            Some(room) => room.merge(more),
            None => room = Some(more),
        }
        file.write_all(&piece).await.map_err(broken)?;
    }
    file.flush().await.map_err(broken)?;
    let archive = Archive { file: file.into_std().await, _room: room };
    *lock(&upload.archive) = Some(archive.into());
    Ok(StatusCode::OK)
}
