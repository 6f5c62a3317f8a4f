//! A container's output: what it has printed so far, and the readers that follow it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use crate::protocol::{OutputPiece, Stream};
use crate::sys::lock::lock;

/// The output is kept in two files of this size, and the older is dropped when the newer is full.
const FILE_BYTES: u64 = 32 << 20;
/// The stream, the time and the length, before each piece in a file.
const HEAD_BYTES: usize = 1 + 8 + 4;
const UNREAD_PIECES: usize = 16;
const DROPPED: &[u8] = b"nscell: the container's earlier output is no longer kept\n";

#[derive(Clone)]
pub struct Piece {
    pub stream: Stream,
    /// Since 1970.
    pub nanos: u64,
    pub data: Arc<[u8]>,
}

#[derive(Default)]
pub struct Log(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    kept: History,
    followers: Vec<mpsc::Sender<Piece>>,
}

/// The output up to one moment.
#[derive(Clone, Default)]
pub struct History {
    /// The older first, each with its length.
    files: Vec<(Arc<File>, u64)>,
    has_lost_some: bool,
}

impl Log {
    /// Waits until each follower has room for it.
    pub async fn add(&self, OutputPiece { stream, data }: OutputPiece) {
        let nanos = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let piece = Piece { stream, nanos, data: data.0.into() };
        let followers = {
            let Inner { kept, followers } = &mut *lock(&self.0);
            if kept.append(&piece).is_err() {
                *kept = History { files: Vec::new(), has_lost_some: true };
            }
            followers.retain(|follower| !follower.is_closed());
            followers.clone()
        };
        for follower in followers {
            let _ = follower.send(piece.clone()).await;
        }
    }

    /// All output so far, and all that comes from now until the container next ends.
    pub fn follow(&self) -> (History, mpsc::Receiver<Piece>) {
        let ((follower, coming), mut inner) = (mpsc::channel(UNREAD_PIECES), lock(&self.0));
        inner.followers.retain(|follower| !follower.is_closed());
        inner.followers.push(follower);
        (inner.kept.clone(), coming)
    }

    pub fn end_following(&self) {
        lock(&self.0).followers.clear();
    }

    /// For a container that ran under an earlier gateway.
    pub fn note_loss(&self) {
        lock(&self.0).kept.has_lost_some = true;
    }
}

impl History {
    fn append(&mut self, Piece { stream, nanos, data }: &Piece) -> io::Result<()> {
        if self.files.last().is_none_or(|(_, length)| *length >= FILE_BYTES) {
            self.files.push((tempfile::tempfile()?.into(), 0));
        }
        if self.files.len() > 2 {
            self.files.remove(0);
            self.has_lost_some = true;
        }
        let kind = [u8::from(*stream == Stream::Stderr)];
        let entry = [&kind[..], &nanos.to_le_bytes(), &(data.len() as u32).to_le_bytes(), data].concat();
        self.files
            .last_mut()
            .map_or(Ok(()), |(file, length)| file.write_all(&entry).map(|()| *length += entry.len() as u64))
    }

    pub fn read(&self) -> io::Result<Vec<Piece>> {
        let notice = Piece { stream: Stream::Stderr, nanos: 0, data: DROPPED.into() };
        let mut pieces = Vec::from_iter(self.has_lost_some.then_some(notice));
        for (file, length) in &self.files {
            let mut bytes = vec![0; *length as usize];
            file.read_exact_at(&mut bytes, 0)?;
            let mut rest = &bytes[..];
            while let Some((&[kind, ref nanos @ .., a, b, c, d], after)) =
                rest.split_first_chunk::<HEAD_BYTES>()
            {
                let data;
                (data, rest) = after.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
                let stream = if kind == 0 { Stream::Stdout } else { Stream::Stderr };
                pieces.push(Piece { stream, nanos: u64::from_le_bytes(*nanos), data: data.into() });
            }
        }
        Ok(pieces)
    }
}
