//! Archives between an HTTP body and the daemon.

use axum::body::Body;
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;

use super::error::{DockerError, Reply};
use super::query::streamed;
use crate::client::{Download, Upload};

pub async fn send<T: DeserializeOwned>(body: Body, mut upload: Upload<T>) -> Result<T, DockerError> {
    let mut chunks = body.into_data_stream();
    let mut is_taken = true;
    // A client that is still sending would see a reset in place of the answer, so all of it is read.
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| DockerError::invalid(format_args!("unreadable body: {error}")))?;
        is_taken = is_taken && upload.write(&chunk).await?;
    }
    Ok(upload.finish().await?)
}

/// A failure before the first byte gets its status. `held` is dropped after the last.
pub async fn receive(mut download: Download, held: impl Send + 'static) -> Reply {
    let first = download.read().await?;
    let rest = first.is_some().then_some((download, held));
    let rest = stream::try_unfold(rest, async |rest| {
        let Some((mut download, held)) = rest else { return Ok(None) };
        Ok(download.read().await?.map(|data| (data.0, Some((download, held)))))
    });
    streamed("application/x-tar", stream::iter(first.map(|data| Ok(data.0))).chain(rest))
}
