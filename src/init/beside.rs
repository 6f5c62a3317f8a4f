//! The processes that run beside a session's jobs, and the channel on which their ends are told.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::launch::Child;
use crate::ipc::channel::Channel;
use crate::ipc::init::Attempt;
use crate::ipc::operation::{Exit, Report};

pub struct Beside {
    pub operations: Channel,
    /// Until they are reaped, each with the number of the operation that started it.
    children: HashMap<Pid, (u64, Child)>,
}

impl Beside {
    pub fn new(operations: Channel) -> Self {
        Self { operations, children: HashMap::new() }
    }

    pub fn add(&mut self, operation: u64, child: Child) {
        self.children.insert(child.pid, (operation, child));
    }

    pub fn signal(&self, operation: u64, signal: i32, alone: bool) -> nix::Result<()> {
        let signal = Signal::try_from(signal)?;
        let found = self.children.values().find(|(started, _)| *started == operation);
        match found.map(|(_, child)| if alone { kill(child.pid, signal) } else { killpg(child.pid, signal) })
        {
            None | Some(Err(Errno::ESRCH)) => Ok(()),
            Some(sent) => sent,
        }
    }

    /// Takes note of any process that has been reaped.
    pub fn reaped(&mut self, pid: Pid, status: ExitStatus, refused: Option<&Attempt>) {
        let Some((operation, child)) = self.children.remove(&pid) else { return };
        let exit = Exit {
            status: status.into_raw(),
            // A failure of ours must not pass for the program's exit code.
            exec_errno: child.exec_error().unwrap_or(Some(Errno::EIO)).map(|errno| errno as i32),
            refused: refused.filter(|_| status.signal() == Some(libc::SIGKILL)).cloned(),
        };
        // If the server has gone, so has the session.
        let _ = self.operations.send(&(operation, Report::Ended(exit)), &[]);
    }
}
