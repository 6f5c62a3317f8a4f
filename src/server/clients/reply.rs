//! Replies, and how they become frames. JSON can be six times the size of the text in it, so a large reply is encoded
//! piece by piece, as its client reads.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::protocol::{Audit, ErrorReply, FileChunk, RunResult, frame};

const PIECE_BYTES: usize = 128 << 10;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    Run(Box<RunResult>),
    Audit(Box<Audit>),
    File(FileChunk),
    Small(Value),
}

#[derive(Serialize)]
pub struct Reply {
    id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Answer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorReply>,
}

pub enum Frame {
    Encoded(Vec<u8>),
    /// A frame with the length of the next, and the raw bytes of that.
    WithData(Vec<u8>, Vec<u8>),
    Large(Box<Reply>),
}

impl Reply {
    pub fn new(id: Value, outcome: Result<Answer, ErrorReply>) -> Self {
        match outcome {
            Ok(answer) => Self { id, result: Some(answer), error: None },
            Err(error) => Self { id, result: None, error: Some(error) },
        }
    }

    /// Also returns the memory that the frame holds.
    pub fn into_frame(self) -> (Frame, usize) {
        let size = match &self.result {
            Some(Answer::Run(result)) => size_of_result(result),
            Some(Answer::Audit(audit)) => size_of_result(&audit.run),
            Some(Answer::File(chunk)) => chunk.data.len(),
            _ => 0,
        };
        if size > 2 * PIECE_BYTES {
            return (Frame::Large(self.into()), size);
        }
        let encoded = frame::encode(&self).unwrap_or_default();
        let size = encoded.len();
        (Frame::Encoded(encoded), size)
    }

    /// The frame's pieces, from a thread of its own, which may wait for a slow client as long as it must.
    pub fn pieces(self) -> io::Result<mpsc::Receiver<Vec<u8>>> {
        let (sender, pieces) = mpsc::channel(2);
        std::thread::Builder::new().spawn(move || {
            self.write_frame(BufWriter::with_capacity(
                PIECE_BYTES,
                Sink(|data: &[u8]| {
                    let piece = &data[..data.len().min(PIECE_BYTES)];
                    sender.blocking_send(piece.to_vec()).map(|()| piece.len()).map_err(io::Error::other)
                }),
            ))
        })?;
        Ok(pieces)
    }

    fn write_frame(self, mut out: impl Write) -> io::Result<()> {
        let mut length = 0;
        let count = Sink(|data: &[u8]| {
            length += data.len();
            Ok(data.len())
        });
        serde_json::to_writer(count, &self)?;
        let Ok(length) = u32::try_from(length) else {
            let error =
                ErrorReply::internal(format_args!("the reply is {length} bytes, which no frame can hold"));
            return Self::new(self.id, Err(error)).write_frame(out);
        };
        out.write_all(&length.to_be_bytes())?;
        serde_json::to_writer(&mut out, &self)?;
        out.flush()
    }
}

/// Writes through a function.
struct Sink<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<usize>> Write for Sink<F> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn size_of_result(result: &RunResult) -> usize {
    let texts = [&result.stdout_base64, &result.stderr_base64, &result.value].into_iter().flatten();
    let texts = texts.chain([&result.stdout, &result.stderr]).map(String::len);
    let texts = texts.chain(result.returned.iter().map(|data| data.json().len()));
    let files = result.artifacts.iter().map(|file| file.data.len());
    size_of::<RunResult>()
        + texts.chain(files).chain(result.cases.iter().flatten().map(size_of_result)).sum::<usize>()
}
