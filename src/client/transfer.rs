//! Archives on their way to and from the daemon.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use super::calls::Client;
use super::connection::{Call, Incoming};
use super::error::Error;
use crate::protocol::{Bytes, Pack, Unpack};

const PIECE_BYTES: usize = 512 << 10;
/// How many pieces may be on their way, in either direction.
const PIECES_AHEAD: usize = 4;

/// An archive that the daemon is sending. While it is not read, its client's other replies wait too.
pub struct Download(Call);

/// An archive that the daemon is taking. Dropping it cancels the request.
pub struct Upload<T = IgnoredAny> {
    call: Call,
    unanswered: VecDeque<Call>,
    result: PhantomData<fn() -> T>,
}

impl Client {
    /// Packs a part of a system session's files as a tar archive.
    pub fn read_archive(&self, session: &str, options: &Pack) -> Result<Download, Error> {
        self.download("archive_read", &self.on_files(session, options))
    }

    /// Unpacks a tar archive in a system session. It may be compressed with gzip or zstd.
    pub fn write_archive(&self, session: &str, options: &Unpack) -> Result<Upload, Error> {
        self.upload("archive_write", &self.on_files(session, options))
    }

    pub(super) fn download(&self, op: &str, fields: &impl Serialize) -> Result<Download, Error> {
        let mut call = self.connection.send(op, fields)?;
        call.limit_unread(PIECES_AHEAD);
        Ok(Download(call))
    }

    pub(super) fn upload<T>(&self, op: &str, fields: &impl Serialize) -> Result<Upload<T>, Error> {
        Ok(Upload {
            call: self.connection.send(op, fields)?,
            unanswered: VecDeque::new(),
            result: PhantomData,
        })
    }
}

impl Download {
    /// The next piece, or `None` after the last.
    pub async fn read(&mut self) -> Result<Option<Bytes>, Error> {
        match self.0.next().await {
            Incoming::Output(_, data) => Ok(Some(data)),
            Incoming::Reply(reply) => reply.map(|_| None),
            Incoming::Call(_) => Err(Error::Protocol("a download has called a tool".into())),
        }
    }

    /// Writes all of it. The inner error is `out`'s.
    pub async fn save(mut self, mut out: impl Write) -> Result<io::Result<()>, Error> {
        while let Some(data) = self.read().await? {
            if let Err(error) = out.write_all(&data) {
                return Ok(Err(error));
            }
        }
        Ok(out.flush())
    }
}

impl<T: DeserializeOwned> Upload<T> {
    /// Sends more. It is `false` if the daemon takes no more, and [`Self::finish`] then tells why.
    pub async fn write(&mut self, data: &[u8]) -> Result<bool, Error> {
        for piece in data.chunks(PIECE_BYTES) {
            if self.unanswered.len() == PIECES_AHEAD
                && let Some(oldest) = self.unanswered.pop_front()
                && oldest.result::<IgnoredAny>().await.is_err()
            {
                return Ok(false);
            }
            let fields = json!({ "target": self.call.id });
            self.unanswered.push_back(self.call.connection.send_attached("stdin", &fields, Some(piece))?);
        }
        Ok(true)
    }

    /// Ends the archive, and waits until the daemon has taken it in.
    pub async fn finish(self) -> Result<T, Error> {
        let _end = self.call.connection.send("stdin", &json!({ "target": self.call.id, "eof": true }))?;
        self.call.result().await
    }

    /// Sends all of `archive`, and finishes. The inner error is `archive`'s.
    pub async fn send(mut self, mut archive: impl Read) -> Result<io::Result<T>, Error> {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        loop {
            piece.clear();
            if let Err(error) = archive.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut piece) {
                return Ok(Err(error));
            } else if piece.is_empty() || !self.write(&piece).await? {
                return self.finish().await.map(Ok);
            }
        }
    }
}
