//! A jail that lasts for many runs.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Deserialize;
use serde_json::json;

use super::calls::Client;
use super::error::Error;
use crate::protocol::{
    ErrorCode, ErrorReply, PutAway, RunRequest, RunResult, SessionOptions, SnapshotOptions,
};

/// How much of a file one request carries.
const CHUNK_BYTES: usize = 4 << 20;

/// A jail whose files and Python variables last from one run to the next.
///
/// Dropping it closes it in the background. A session outlives its connection, so call [`Self::close`] before the
/// program exits. Once it has ended, calls fail with [`ErrorCode::NotFound`].
#[derive(Debug)]
pub struct Session {
    client: Client,
    id: String,
    closed: AtomicBool,
}

impl Session {
    /// Opens a session.
    pub async fn open(client: &Client, options: &SessionOptions) -> Result<Self, Error> {
        let client = client.clone();
        let options = options.clone();
        // A task of its own gets the id, and so closes the session, even if this future is dropped first.
        let opening = async move { client.open_session(&options).await.map(|id| Self::attach(&client, id)) };
        tokio::spawn(opening).await.map_err(ErrorReply::internal)?
    }

    /// Takes over a session by its id, as after its connection was lost.
    pub fn attach(client: &Client, id: impl Into<String>) -> Self {
        Self { client: client.clone(), id: id.into(), closed: AtomicBool::new(false) }
    }

    /// Lets go of it, and leaves it open.
    pub fn detach(mut self) {
        *self.closed.get_mut() = true;
    }

    /// The daemon's name for it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The connection that it is used through.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Runs a program in the session.
    pub async fn run(&self, request: &RunRequest) -> Result<RunResult, Error> {
        self.client.run(&RunRequest { session: Some(self.id.clone()), ..request.clone() }).await
    }

    /// Creates or replaces a file of any size, and makes its folders.
    pub async fn write_file(&self, path: &str, data: &[u8]) -> Result<(), Error> {
        for start in (0..data.len().max(1)).step_by(CHUNK_BYTES) {
            let chunk = &data[start..data.len().min(start + CHUNK_BYTES)];
            self.client.write_file(&self.id, path, start as u64, chunk).await?;
        }
        Ok(())
    }

    /// Reads a whole file. One of more than `max_bytes` fails with [`ErrorCode::TooLarge`]: the program in the jail
    /// chooses the size.
    pub async fn read_file(&self, path: &str, max_bytes: u64) -> Result<Vec<u8>, Error> {
        let mut data = Vec::new();
        loop {
            let chunk = self.client.read_file(&self.id, path, data.len() as u64, CHUNK_BYTES as u64).await?;
            data.extend_from_slice(&chunk.data);
            if chunk.size.max(data.len() as u64) > max_bytes {
                let message = format!("{path:?} has more than {max_bytes} bytes");
                return Err(ErrorReply::new(ErrorCode::TooLarge, message).into());
            }
            if chunk.eof || chunk.data.is_empty() {
                return Ok(data);
            }
        }
    }

    /// Saves its files, and returns the name of an environment that starts from them.
    pub async fn snapshot(&self, name: Option<&str>) -> Result<String, Error> {
        let options = SnapshotOptions { name: name.map(Into::into), ..SnapshotOptions::default() };
        Ok(self.client.snapshot_session(&self.id, &options).await?.snapshot)
    }

    /// New sessions with its present files and its settings. Processes and variables are not copied.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>, Error> {
        let forks = self.client.fork_session(&self.id, count, None).await?;
        Ok(forks.into_iter().map(|fork| Self::attach(&self.client, fork.session)).collect())
    }

    /// Stops all of its processes, and its clocks.
    pub async fn pause(&self, put_away: PutAway) -> Result<(), Error> {
        self.client.pause_session(&self.id, put_away).await.map(drop)
    }

    /// Lets it go on.
    pub async fn resume(&self) -> Result<(), Error> {
        self.client.resume_session(&self.id, None).await.map(drop)
    }

    /// For root, and a system session from an image of the store: kills its processes, and returns the folder that holds
    /// what it has changed, as overlayfs keeps that. The path is the daemon's host's, and lasts until the session ends.
    pub async fn changes(&self) -> Result<PathBuf, Error> {
        #[derive(Deserialize)]
        struct Changes {
            path: PathBuf,
        }
        Ok(self.client.call::<Changes>("session_changes", &json!({ "session": self.id })).await?.path)
    }

    /// Ends the session, with its processes and files. It is no error if it had ended already.
    pub async fn close(&self) -> Result<(), Error> {
        match self.client.close_session(&self.id).await {
            Err(error) if error.code() != Some(ErrorCode::NotFound) => return Err(error),
            _ => self.closed.store(true, Ordering::Relaxed),
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (*self.closed.get_mut(), tokio::runtime::Handle::try_current()) {
            let client = self.client.clone();
            let id = std::mem::take(&mut self.id);
            runtime.spawn(async move { client.close_session(&id).await });
        }
    }
}
