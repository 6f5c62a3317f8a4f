//! `/files`: uploads and downloads of any size, a chunk at a time.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, Uri, header};
use axum::response::Response;
use axum::{Extension, Json};
use flate2::write::MultiGzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::E2bError;
use super::form_names::quoted_file_name;
use super::sandbox::{Sandbox, query};
use super::stream::{Out, pieces};
use crate::protocol::metadata;

const CHUNK_BYTES: usize = 1 << 20;
/// So much of gzip can become a chunk.
const PACKED_BYTES: usize = 1 << 10;
const MAX_FILES: usize = 10_000;
/// What a form may hold beside the files' contents, which is kept in memory.
const MAX_FORM_BYTES: u64 = 4 << 20;

#[derive(Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

fn path_in(uri: &Uri) -> Result<Option<String>, E2bError> {
    Ok(query::<FileQuery>(uri)?.path.filter(|path| !path.is_empty()))
}

fn no_path() -> E2bError {
    E2bError::invalid("give the file's path")
}

/// Of a header that is repeated, the first value counts.
fn metadata_in(headers: &HeaderMap) -> Result<BTreeMap<String, String>, E2bError> {
    let mut found = BTreeMap::new();
    for name in headers.keys() {
        let Some(key) = name.as_str().strip_prefix("x-metadata-") else { continue };
        let value =
            headers[name].to_str().map_err(|_| E2bError::invalid(format_args!("{name} must be ASCII")))?;
        found.insert(key.into(), value.into());
    }
    metadata::check(&found).map(|()| found).map_err(E2bError::invalid)
}

pub async fn download(Extension(sandbox): Extension<Arc<Sandbox>>, uri: Uri) -> Result<Response, E2bError> {
    let path = sandbox.absolute(&path_in(&uri)?.ok_or_else(no_path)?);
    let first = sandbox.client.read_file(&sandbox.id, &path, 0, CHUNK_BYTES as u64).await?;
    // Under its own type, a page that the sandbox wrote would run in a browser as the gateway's.
    let (out, mut response) = Out::new(&sandbox, "application/octet-stream");
    let size = first.size.max(first.data.len() as u64);
    response.headers_mut().insert(header::CONTENT_LENGTH, size.into());
    tokio::spawn(async move {
        let send_all = async {
            let mut data = first.data;
            let mut offset = 0;
            while !data.is_empty() {
                offset += data.len() as u64;
                out.send(data.0).await;
                let length = (size - offset).min(CHUNK_BYTES as u64);
                if length == 0 {
                    break;
                }
                let next = sandbox.client.read_file(&sandbox.id, &path, offset, length).await;
                data = next.map(|chunk| chunk.data).unwrap_or_default();
            }
            offset == size
        };
        if out.while_wanted(send_all).await == Some(false) {
            out.break_off().await;
        }
    });
    Ok(response)
}

pub async fn upload(
    Extension(sandbox): Extension<Arc<Sandbox>>,
    request: Request,
) -> Result<Json<Vec<Value>>, E2bError> {
    let (parts, body) = request.into_parts();
    let mut body = pieces(body);
    let stored = store_all(&sandbox, &parts, &mut body).await;
    if stored.is_err() {
        // A client that is still sending would see a reset in place of the answer.
        let rest = body.take_while(|piece| std::future::ready(piece.is_ok())).count();
        let _ = tokio::time::timeout(std::time::Duration::from_secs(5), rest).await;
    }
    stored.map(Json)
}

async fn store_all(
    sandbox: &Sandbox,
    request: &axum::http::request::Parts,
    body: &mut (impl Stream<Item = Result<Bytes, E2bError>> + Send + Unpin),
) -> Result<Vec<Value>, E2bError> {
    let text = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let path = path_in(&request.uri)?;
    let metadata = metadata_in(&request.headers)?;
    let boundary = text(header::CONTENT_TYPE).and_then(|kind| multer::parse_boundary(kind).ok());
    let is_gzip = match text(header::CONTENT_ENCODING) {
        None | Some("identity") => false,
        Some("gzip") if boundary.is_none() => true,
        Some(_) => return Err(E2bError::invalid("only a single file can be compressed, and only with gzip")),
    };
    let Some(boundary) = boundary else {
        return Ok(vec![store(sandbox, &path.ok_or_else(no_path)?, body, is_gzip, &metadata).await?]);
    };
    // These boundaries are those of `FormData`, in Node.js and in Bun.
    let doubles_backslashes = !["formdata-undici", "FormBoundary"].iter().any(|mark| boundary.contains(mark));
    let stored_bytes = AtomicU64::new(0);
    // The parser fails if the body ends just as it is waiting for the first boundary.
    let mut start = Vec::new();
    while start.len() < PACKED_BYTES
        && let Some(piece) = body.try_next().await?
    {
        start.extend(piece);
    }
    let all = stream::iter([Ok(start.into())]).chain(held_back(body, &stored_bytes));
    let mut form = multer::Multipart::new(all, boundary);
    let mut stored = Vec::new();
    let malformed = |error| E2bError::invalid(format_args!("the form is unreadable: {error}"));
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        if field.name() != Some("file") || stored.len() == MAX_FILES {
            return Err(E2bError::invalid(format_args!(
                "a form may have {MAX_FILES} fields, each named file"
            )));
        }
        let disposition = field.headers().get(header::CONTENT_DISPOSITION);
        let quoted = disposition
            .and_then(|value| quoted_file_name(str::from_utf8(value.as_bytes()).ok()?, doubles_backslashes));
        let path =
            path.as_deref().or(quoted.as_deref()).or(field.file_name()).ok_or_else(no_path)?.to_owned();
        let count = |piece: &Bytes| _ = stored_bytes.fetch_add(piece.len() as u64, Ordering::Relaxed);
        stored.push(
            store(sandbox, &path, &mut field.map_err(malformed).inspect_ok(count), false, &metadata).await?,
        );
    }
    Ok(stored)
}

/// The form's parser reads all that is ready, and keeps all until it finds a boundary. So it gets a piece at a time,
/// and no more once it holds too much.
fn held_back<'a>(
    body: &'a mut (impl Stream<Item = Result<Bytes, E2bError>> + Send + Unpin),
    stored_bytes: &'a AtomicU64,
) -> impl Stream<Item = Result<Bytes, String>> + Send + 'a {
    let mut given = 0;
    body.then(move |piece| {
        given += piece.as_ref().map_or(0, |piece| piece.len() as u64);
        let fits = given <= stored_bytes.load(Ordering::Relaxed) + MAX_FORM_BYTES;
        async move {
            tokio::task::yield_now().await;
            piece
                .map_err(|fault| fault.message)
                .and_then(|piece| fits.then_some(piece).ok_or("it holds too much beside its files".into()))
        }
    })
}

async fn store(
    sandbox: &Sandbox,
    path: &str,
    pieces: &mut (impl Stream<Item = Result<Bytes, E2bError>> + Unpin),
    is_gzip: bool,
    metadata: &BTreeMap<String, String>,
) -> Result<Value, E2bError> {
    let path = sandbox.absolute(path);
    let mut offset = 0;
    let broken = |error| E2bError::invalid(format_args!("the body is not gzip: {error}"));
    // Without gzip, only its buffer is used.
    let mut unpacker = MultiGzDecoder::new(Vec::new());
    while let Some(piece) = pieces.try_next().await? {
        for part in piece.chunks(if is_gzip { PACKED_BYTES } else { CHUNK_BYTES }) {
            if is_gzip {
                unpacker.write_all(part).map_err(broken)?
            } else {
                unpacker.get_mut().extend(part)
            }
            if unpacker.get_ref().len() >= CHUNK_BYTES {
                let chunk = std::mem::take(unpacker.get_mut());
                sandbox.client.write_file(&sandbox.id, &path, offset, &chunk).await?;
                offset += chunk.len() as u64;
            }
        }
    }
    if is_gzip {
        unpacker.try_finish().map_err(broken)?;
    }
    // Even empty metadata is sent, since the file may have had some.
    sandbox.client.write_file_with_metadata(&sandbox.id, &path, offset, unpacker.get_ref(), metadata).await?;
    let mut entry = json!({ "name": path.rsplit('/').next(), "type": "file", "path": path });
    if !metadata.is_empty() {
        entry["metadata"] = json!(metadata);
    }
    Ok(entry)
}
