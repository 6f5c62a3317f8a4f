//! A job's streams, opened: the ends that go into the jail, and the ends that the server serves.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;

use tokio::io::AsyncWriteExt;

use super::facts::Facts;
use super::job::Stream;
use super::output::{self, Capture};
use super::switchboard::Switchboard;
use crate::ipc::memory_file::sealed_file;
use crate::protocol;
use crate::server::clients::peer::{Caller, next_of};
use crate::server::util::heavy;

/// After this many events, output is streamed once a tick.
const EAGER_EVENTS: u32 = 1000;

pub struct Opened<'a> {
    pub for_program: Vec<OwnedFd>,
    pub outputs: Outputs,
    pub input: Option<Feed<'a>>,
    pub switchboard: Option<Switchboard<'a>>,
}

pub struct Outputs {
    kept: Vec<Kept>,
    eager_events_left: u32,
}

struct Kept {
    descriptor: usize,
    capture: Capture,
    streamed_as: Option<protocol::Stream>,
}

pub struct Feed<'a> {
    pipe: OwnedFd,
    first: &'a [u8],
}

/// One job's ends of what joins it to another.
pub struct Ends {
    pub from_partner: Option<OwnedFd>,
    pub to_partner: Option<OwnedFd>,
    /// For its init.
    pub to_other_init: OwnedFd,
}

pub fn open<'a>(streams: &[Stream<'a>], mut ends: Option<&mut Ends>) -> io::Result<Opened<'a>> {
    let mut for_program = Vec::new();
    let mut kept = Vec::new();
    let mut input = None;
    let mut switchboard = None;
    for (descriptor, stream) in streams.iter().copied().enumerate() {
        for_program.push(match stream {
            Stream::Bytes(data) => heavy(data.len(), || sealed_file(data))?.into(),
            Stream::FromClient(first) => {
                let (reader, pipe) = output::pipe()?;
                input = Some(Feed { pipe, first });
                reader
            }
            Stream::FromPartner => {
                ends.as_mut().and_then(|ends| ends.from_partner.take()).ok_or(io::ErrorKind::NotConnected)?
            }
            Stream::ToPartner => {
                ends.as_mut().and_then(|ends| ends.to_partner.take()).ok_or(io::ErrorKind::NotConnected)?
            }
            Stream::Laps(counter, _) => counter.as_fd().try_clone_to_owned()?,
            Stream::Tools(tools) => {
                let (ours, theirs) = Switchboard::new(tools)?;
                switchboard = Some(ours);
                theirs
            }
            Stream::Kept(bytes, streamed_as) => {
                let (capture, writer) = Capture::new(bytes as usize)?;
                kept.push(Kept { descriptor, capture, streamed_as });
                writer
            }
        });
    }
    Ok(Opened { for_program, outputs: Outputs { kept, eager_events_left: EAGER_EVENTS }, input, switchboard })
}

impl Outputs {
    pub fn descriptors(&self) -> Vec<usize> {
        self.kept.iter().map(|kept| kept.descriptor).collect()
    }

    pub fn kept_bytes(&self) -> usize {
        self.kept.iter().map(|kept| kept.capture.kept_bytes()).sum()
    }

    pub fn is_streamed(&self) -> bool {
        self.kept.iter().any(|kept| kept.streamed_as.is_some())
    }

    /// Until then, nothing is read before the end.
    pub fn watch(&mut self) -> io::Result<()> {
        self.kept.iter_mut().try_for_each(|kept| kept.capture.watch())
    }

    /// Waits for more on any of them, and takes it in.
    pub async fn read(&mut self, caller: &Caller) {
        std::future::poll_fn(|context| {
            let read = self
                .kept
                .iter_mut()
                .filter_map(|kept| kept.capture.poll_read(context).is_ready().then_some(()));
            if read.count() > 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        if let Some(left) = self.eager_events_left.checked_sub(1) {
            self.eager_events_left = left;
            self.stream(caller, false);
        }
    }

    /// Sends the client what is new.
    pub fn stream(&mut self, caller: &Caller, end: bool) {
        for Kept { capture, streamed_as, .. } in &mut self.kept {
            if let Some(name) = *streamed_as {
                capture.fresh(end).chunks(1 << 20).for_each(|data| caller.stream(name, data));
            }
        }
    }

    pub fn finish(mut self, caller: &Caller, facts: &mut Facts) {
        self.kept.iter_mut().for_each(|kept| kept.capture.drain());
        self.stream(caller, true);
        for Kept { descriptor, capture, .. } in self.kept {
            match descriptor {
                1 => facts.stdout = capture.finish(),
                2 => facts.stderr = capture.finish(),
                _ => facts.reports.push(capture.finish()),
            }
        }
    }
}

impl Feed<'_> {
    /// Returns at the end of the input, or when nobody reads it any more.
    pub async fn run(self, caller: &Caller) -> Option<()> {
        let mut pipe = tokio::net::unix::pipe::Sender::from_owned_fd(self.pipe).ok()?;
        pipe.write_all(self.first).await.ok()?;
        loop {
            let input = next_of(&caller.inputs).await?;
            pipe.write_all(&input.data).await.ok()?;
            let _ = input.taken.send(());
            if input.eof {
                return Some(());
            }
        }
    }
}
