//! Waiting for a command's child process, which a signal to the command kills.

use std::process::ExitStatus;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use crate::sys;

fn awaited() -> SigSet {
    [Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect()
}

/// Before the fork. From now on, only [`wait`] takes the signals that would end the command.
pub fn hold_signals() -> nix::Result<()> {
    awaited().thread_block()?;
    sys::process::reset_signal_action(libc::SIGCHLD);
    Ok(())
}

/// Returns how it ended, and the signal for which it was killed.
pub fn wait(child: Pid) -> nix::Result<(ExitStatus, Option<Signal>)> {
    let mut stopped = None;
    loop {
        match awaited().wait()? {
            Signal::SIGCHLD => {}
            signal => stopped = kill(child, Signal::SIGKILL).ok().map(|()| signal),
        }
        if let Some((_, status)) = sys::process::reap(false).filter(|(pid, _)| *pid == child) {
            return Ok((status, stopped));
        }
    }
}
