//! A program's output: read as it comes, kept up to a cap, and never cut inside a character.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, fchmod};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::protocol::Bytes;

const CHUNK_BYTES: usize = 64 << 10;
/// The most that a program can make a pipe hold.
const MAX_PIPE_BYTES: u64 = 1 << 20;

/// A pipe that a program of any uid can reopen as /dev/stdout or /dev/stdin: the reading end, then the writing end.
pub fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    fchmod(&reader, Mode::from_bits_truncate(0o666))?;
    Ok((reader, writer))
}

/// What was kept of one stream.
#[derive(Debug, Default)]
pub struct Output {
    pub kept: Vec<u8>,
    /// All that was written.
    pub size: u64,
}

impl Output {
    fn push(&mut self, data: &[u8], cap: usize) {
        self.kept.extend(&data[..data.len().min(cap.saturating_sub(self.kept.len()))]);
        self.size += data.len() as u64;
    }

    pub fn is_cut(&self) -> bool {
        self.size > self.kept.len() as u64
    }

    /// Keeps at most `cap` bytes.
    pub fn cut(&mut self, cap: usize) {
        self.kept.truncate(cap);
        self.kept.shrink_to_fit();
        if self.is_cut() {
            self.kept.truncate(whole_characters(&self.kept));
        }
    }

    /// The text, and the exact bytes as base64 if they are not UTF-8.
    pub fn into_text(self) -> (String, Option<String>) {
        match String::from_utf8(self.kept) {
            Ok(text) => (text, None),
            Err(error) => (
                String::from_utf8_lossy(error.as_bytes()).into(),
                Some(Bytes(error.into_bytes()).to_base64()),
            ),
        }
    }
}

/// The length of `data` without a character that has only begun at its end.
pub fn whole_characters(data: &[u8]) -> usize {
    let tail = data.len().saturating_sub(3)..data.len();
    let begun = |start: &usize| {
        std::str::from_utf8(&data[*start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    tail.into_iter().find(begun).unwrap_or(data.len())
}

enum Reader {
    Unwatched(OwnedFd),
    Watched(AsyncFd<OwnedFd>),
}

/// The reading end of one stream.
pub struct Capture {
    /// Absent after the end of the stream.
    pipe: Option<Reader>,
    cap: usize,
    output: Output,
    /// How much has been handed out by `fresh`.
    streamed: usize,
}

impl Capture {
    /// Also returns the end for the program.
    pub fn new(cap: usize) -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = pipe()?;
        Ok((Self::of(reader, cap)?, writer))
    }

    /// It is read only by [`Self::drain`] until [`Self::watch`] has been called.
    pub fn of(reader: OwnedFd, cap: usize) -> io::Result<Self> {
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { pipe: Some(Reader::Unwatched(reader)), cap, output: Output::default(), streamed: 0 })
    }

    pub fn watch(&mut self) -> io::Result<()> {
        if let Some(Reader::Unwatched(reader)) =
            self.pipe.take_if(|pipe| matches!(pipe, Reader::Unwatched(_)))
        {
            self.pipe = Some(Reader::Watched(crate::sys::reactor::watch(reader, Interest::READABLE)?));
        }
        Ok(())
    }

    pub fn kept_bytes(&self) -> usize {
        self.output.kept.len()
    }

    /// Hands over what has been kept, and keeps it no longer.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output.kept)
    }

    /// Takes in more, once there is any. After the end of the stream it is never ready.
    pub fn poll_read(&mut self, context: &mut Context) -> Poll<()> {
        let Some(Reader::Watched(pipe)) = &self.pipe else { return Poll::Pending };
        let more = loop {
            let Ok(mut readable) = ready!(pipe.poll_read_ready(context)) else { break false };
            if let Ok(more) =
                readable.try_io(|pipe| Ok(read_chunk(pipe.get_ref(), &mut self.output, self.cap)?))
            {
                break more.unwrap_or(false);
            }
        };
        if !more {
            self.pipe = None;
        }
        Poll::Ready(())
    }

    /// Takes in what the pipe holds now.
    pub fn drain(&mut self) {
        let end = self.output.size + MAX_PIPE_BYTES;
        while let Some(pipe) = self.pipe.as_ref().filter(|_| self.output.size < end) {
            let pipe = match pipe {
                Reader::Unwatched(pipe) => pipe,
                Reader::Watched(pipe) => pipe.get_ref(),
            };
            match read_chunk(pipe, &mut self.output, self.cap) {
                Ok(true) => {}
                Err(Errno::EAGAIN) => break,
                _ => self.pipe = None,
            }
        }
    }

    /// What has been kept since the last call. Until the `end`, a character that has only begun is held back.
    pub fn fresh(&mut self, end: bool) -> &[u8] {
        let kept = &self.output.kept;
        let upto =
            if end && !self.output.is_cut() { kept.len() } else { whole_characters(kept).max(self.streamed) };
        &kept[std::mem::replace(&mut self.streamed, upto)..upto]
    }

    /// A session's background processes may still hold the pipe. What they write is dropped, slowly, so that they
    /// get no SIGPIPE and cannot keep the server busy.
    pub fn finish(mut self) -> Output {
        let output = std::mem::take(&mut self.output);
        if self.watch().is_ok() && self.pipe.is_some() {
            self.cap = 0;
            tokio::spawn(async move {
                while self.pipe.is_some() {
                    std::future::poll_fn(|context| self.poll_read(context)).await;
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        output
    }
}

/// Says whether the stream goes on.
fn read_chunk(pipe: &OwnedFd, output: &mut Output, cap: usize) -> nix::Result<bool> {
    thread_local!(static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; CHUNK_BYTES].into());
    BUFFER.with_borrow_mut(|buffer| {
        let length = nix::unistd::read(pipe, buffer)?;
        output.push(&buffer[..length], cap);
        Ok(length > 0)
    })
}
