//! The streams of an interpreter that cannot be handed descriptors, as bash, R and Java cannot.
//!
//! It keeps one set of pipes for its whole life, and init copies between those and the streams of the current job.
//! What it prints between jobs is dropped. [`Launch::Relayed`](crate::ipc::init::Launch::Relayed) has its side.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::pipe2;

use crate::ipc::memory_file::memory_file;

const CHUNK_BYTES: usize = 64 << 10;
/// The most that a program can make a pipe hold.
const MAX_PIPE_BYTES: u64 = 1 << 20;

pub struct Relay {
    /// For standard output, standard error and the report.
    outputs: [Pump; 3],
    cell: Pump,
    /// The interpreter's standard input, if it runs test cases.
    input: Option<File>,
}

/// Copies without ever waiting. An end is absent between jobs, and once it has closed.
#[derive(Default)]
struct Pump {
    from: Option<File>,
    to: Option<File>,
    unwritten: Vec<u8>,
}

fn set_flags(fd: impl AsFd, flags: OFlag) -> io::Result<()> {
    Ok(fcntl(fd, FcntlArg::F_SETFL(flags)).map(drop)?)
}

impl Relay {
    /// Also returns the pipe on which the interpreter says that a job is done, and all of its descriptors.
    pub fn new(runs_cases: bool) -> io::Result<(Self, File, Vec<OwnedFd>)> {
        let input = runs_cases.then(memory_file).transpose()?;
        let mut theirs =
            vec![input.as_ref().map_or_else(|| File::open("/dev/null"), File::try_clone)?.into()];
        let mut pipe = |we_read: bool| -> io::Result<File> {
            let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
            let (ours, other) = if we_read { (reader, writer) } else { (writer, reader) };
            theirs.push(other);
            set_flags(&ours, OFlag::O_NONBLOCK).map(|()| ours.into())
        };
        let [stdout, stderr, cell, report, done] = [true, true, false, true, true].map(&mut pipe);
        let outputs = [stdout?, stderr?, report?].map(|from| Pump { from: Some(from), ..Pump::default() });
        Ok((Self { outputs, cell: Pump { to: Some(cell?), ..Pump::default() }, input }, done?, theirs))
    }

    /// `streams` are a job's: the three standard ones, and unless it is a test case the cell and one for the report.
    pub fn attach(&mut self, streams: &[BorrowedFd]) -> io::Result<()> {
        let outputs = [1, 2, 4].into_iter().filter_map(|number| streams.get(number));
        for (pump, to) in self.outputs.iter_mut().zip(outputs) {
            set_flags(to, OFlag::O_NONBLOCK)?;
            pump.to = Some(to.try_clone_to_owned()?.into());
        }
        let own = |number: usize| streams.get(number).ok_or(ErrorKind::InvalidInput)?.try_clone_to_owned();
        let Some(input) = &mut self.input else {
            self.cell.from = Some(own(3)?.into());
            return Ok(());
        };
        input.set_len(0)?;
        input.rewind()?;
        io::copy(&mut File::from(own(0)?), input)?;
        input.rewind()?;
        self.cell.unwritten = b"!".into();
        self.cell.step();
        Ok(())
    }

    /// After a job. All that the interpreter wrote before its end is in the pipes, and the server is reading.
    pub fn detach(&mut self) {
        for pump in &mut self.outputs {
            let (Some(mut to), mut rest) = (pump.to.take(), std::mem::take(&mut pump.unwritten)) else {
                continue;
            };
            let _ = pump.from.as_ref().map(|from| from.take(MAX_PIPE_BYTES).read_to_end(&mut rest));
            let _ = set_flags(&to, OFlag::empty()).and_then(|()| to.write_all(&rest));
        }
        (self.cell.from, self.cell.unwritten) = (None, Vec::new());
    }

    /// When one of these is ready, there is something to copy.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.outputs.iter().chain([&self.cell]).filter_map(|pump| match pump.unwritten.is_empty() {
            true => Some(PollFd::new(pump.from.as_ref()?.as_fd(), PollFlags::POLLIN)),
            false => Some(PollFd::new(pump.to.as_ref()?.as_fd(), PollFlags::POLLOUT)),
        })
    }

    pub fn copy(&mut self) {
        self.outputs.iter_mut().chain([&mut self.cell]).for_each(Pump::step);
    }
}

impl Pump {
    fn step(&mut self) {
        if let Some(from) = self.from.as_mut().filter(|_| self.unwritten.is_empty()) {
            self.unwritten.resize(CHUNK_BYTES, 0);
            let read = from.read(&mut self.unwritten);
            self.unwritten.truncate(*read.as_ref().unwrap_or(&0));
            if read.map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |length| length == 0) {
                self.from = None;
            }
        }
        match self.to.as_mut().filter(|_| !self.unwritten.is_empty()).map(|to| to.write(&self.unwritten)) {
            Some(Ok(length)) => _ = self.unwritten.drain(..length),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Some(Err(_)) => (self.to, self.unwritten) = (None, Vec::new()),
            None => self.unwritten.clear(),
        }
    }
}
