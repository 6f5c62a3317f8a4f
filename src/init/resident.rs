//! An interpreter that stays, and takes one job after another: one of a session's, or a Python that runs cases.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::relay::Relay;
use crate::ipc::channel::Channel;

pub struct Resident {
    pub pid: Pid,
    /// If it is the warm worker, which is not init's child.
    pub pidfd: Option<OwnedFd>,
    pub link: Link,
}

/// How it gets a job's streams.
pub enum Link {
    Channel(Channel),
    Pipes { relay: Box<Relay>, done: File },
}

/// What it says at the end of a job.
pub struct Reply {
    pub goes_on: bool,
    /// Of a process that it had do the job.
    pub status: Option<ExitStatus>,
}

impl Resident {
    /// If it cannot take the job, it is made to end, and that is the job's result.
    pub fn give(&mut self, streams: &[BorrowedFd]) {
        let given = match &mut self.link {
            Link::Channel(channel) => channel.send_bytes(b"!", streams),
            Link::Pipes { relay, .. } => relay.attach(streams),
        };
        if given.is_err() {
            let _ = kill(self.pid, Signal::SIGKILL);
        }
    }

    /// What can be read once it has replied or hung up.
    pub fn replies(&self) -> BorrowedFd<'_> {
        match &self.link {
            Link::Channel(channel) => channel.as_fd(),
            Link::Pipes { done, .. } => done.as_fd(),
        }
    }

    /// `None` if it has hung up.
    pub fn hear(&mut self) -> Option<Reply> {
        let mut reply = [0; 5];
        let length = match &mut self.link {
            Link::Channel(channel) => channel.receive_bytes(&mut reply).ok()?.0,
            Link::Pipes { done, .. } => match done.read(&mut reply).ok()? {
                0 => return None,
                5 => 5,
                _ => return Some(Reply { goes_on: true, status: None }),
            },
        };
        let [goes_on, status @ ..] = reply;
        let status = (length == 5).then(|| ExitStatus::from_raw(i32::from_ne_bytes(status)));
        Some(Reply { goes_on: goes_on == b'!', status })
    }

    pub fn relay(&self) -> Option<&Relay> {
        if let Link::Pipes { relay, .. } = &self.link { Some(relay) } else { None }
    }

    pub fn relay_mut(&mut self) -> Option<&mut Relay> {
        if let Link::Pipes { relay, .. } = &mut self.link { Some(relay) } else { None }
    }

    /// Init is not told of a worker's end, as it is of its children's.
    pub fn is_a_dead_worker(&self) -> bool {
        let has_ended =
            |fd: &OwnedFd| poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        self.pidfd.as_ref().is_some_and(|pidfd| has_ended(pidfd) == Ok(1))
    }

    /// Kills its process group.
    pub fn kill(self) {
        let _ = killpg(self.pid, Signal::SIGKILL);
    }
}
