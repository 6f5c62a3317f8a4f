//! Carrying out what the server asks of a session beside its jobs. Each operation is short, since a job's clock waits.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::io::Errno as Refusal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use super::job_channel::JobChannel;
use super::launch::LaunchError;
use super::processes::Processes;
use super::supervisor::new_socket;
use super::workspace::Workspace;
use super::{archives, folders, metadata, users};
use crate::ipc::failure::{Failure, Step, errno_of};
use crate::ipc::operation::{FileOperation, Operation, OperationResult, Report, Start};
use crate::protocol::TerminalSize;

/// An outcome, and a descriptor to go with it.
type Done = io::Result<(OperationResult, Option<OwnedFd>)>;

/// Takes the next operation, which must be there.
pub fn serve(workspace: &Workspace, processes: &mut Processes) -> Result<(), Failure> {
    let Some(Ok(((number, operation), mut fds))) =
        processes.beside.as_ref().map(|beside| beside.operations.receive())
    else {
        processes.beside = None;
        return Ok(());
    };
    let done = match operation {
        Operation::StopClocks => return stand_still(processes, number),
        Operation::StartClocks => Ok(Default::default()),
        Operation::File { path, user, operation } => users::act_as(user.as_deref())
            .map_err(Into::into)
            .and_then(|_| with_file(workspace, &path, operation, fds)),
        Operation::KillAll => {
            processes.kill_all();
            Ok(Default::default())
        }
        Operation::Start(order) => {
            // Or the next job would take the new process down with those that were refused.
            if !processes.has_a_job() {
                processes.set_refusal_aside();
            }
            start(processes, number, &order, fds)?
        }
        Operation::Archive { user, operation } => {
            archives::start(processes, number, user.as_deref(), &operation, fds).map(|()| Default::default())
        }
        Operation::Signal { started, signal, alone } => {
            let sent = processes.beside.iter().try_for_each(|beside| beside.signal(started, signal, alone));
            sent.map(|()| Default::default()).map_err(Into::into)
        }
        Operation::JobChannel => fds.pop().ok_or(Errno::EMFILE.into()).map(|fd| {
            processes.channels.push(JobChannel::new(fd.into()));
            Default::default()
        }),
        Operation::Socket { ipv6 } => {
            new_socket(ipv6).map(|fd| (OperationResult::default(), Some(fd))).map_err(Into::into)
        }
    };
    let Some(beside) = &processes.beside else { return Ok(()) };
    let fail = |error| beside.operations.send(&(number, Report::Done(Err(errno_of(&error) as i32))), &[]);
    let sent = done.and_then(|(outcome, fd)| {
        beside.operations.send(&(number, Report::Done(Ok(outcome))), fd.as_ref().map(AsFd::as_fd).as_slice())
    });
    sent.or_else(fail).step("reach the server")
}

/// Returns when the next operation is there. The server freezes and thaws the jail meanwhile.
fn stand_still(processes: &mut Processes, number: u64) -> Result<(), Failure> {
    let Processes { beside: Some(beside), channels, .. } = processes else { return Ok(()) };
    let since = Instant::now();
    for JobChannel { running, server, .. } in channels.iter_mut() {
        running.iter_mut().for_each(|running| running.give_up_slot(server));
    }
    beside
        .operations
        .send(&(number, Report::Done(Ok(OperationResult::default()))), &[])
        .step("reach the server")?;
    while poll(&mut [PollFd::new(beside.operations.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
        == Err(Errno::EINTR)
    {}
    channels
        .iter_mut()
        .flat_map(|channel| &mut channel.running)
        .for_each(|running| running.clock.skip(since.elapsed()));
    Ok(())
}

fn with_file(workspace: &Workspace, path: &str, operation: FileOperation, mut fds: Vec<OwnedFd>) -> Done {
    let listing = |entries| (OperationResult { entries, ..OperationResult::default() }, None);
    match operation {
        FileOperation::Open => {
            return Ok((OperationResult::default(), Some(workspace.open_for_reading(path)?.into())));
        }
        FileOperation::Stat => return Ok(listing(vec![folders::stat(path)?])),
        FileOperation::List => return Ok(listing(folders::list(path)?)),
        FileOperation::Write { offset, mode, metadata } => {
            let file =
                workspace.write_chunk(path, offset, mode, &File::from(fds.pop().ok_or(Errno::EMFILE)?))?;
            metadata.map_or(Ok(()), |new| metadata::replace(&file, &new))?
        }
        FileOperation::MoveTo(to) => folders::rename(workspace, path, &to)?,
        FileOperation::LinkTo(to) => folders::link(workspace, path, &to)?,
        FileOperation::Remove { recursive } => folders::remove(workspace, path, recursive)?,
        FileOperation::MakeFolder => folders::make(workspace, path)?,
    }
    Ok(Default::default())
}

/// The outer error means that the program may run without its budget's supervisor, so the jail must end.
fn start(
    processes: &mut Processes,
    number: u64,
    order: &Start,
    pipes: Vec<OwnedFd>,
) -> Result<Done, Failure> {
    let acting = users::act_as(order.exec.user.as_deref()).map_err(io::Error::from);
    let entered = acting.and_then(|_| std::env::set_current_dir(&order.exec.cwd));
    let terminal = match entered.and_then(|()| order.terminal.map(open_terminal).transpose()) {
        Ok(None) if pipes.len() != 3 => return Ok(Err(Errno::EMFILE.into())),
        Ok(terminal) => terminal,
        Err(error) => return Ok(Err(error)),
    };
    let streams = match &terminal {
        Some((_, inner)) => vec![inner.as_fd(); 3],
        None => pipes.iter().map(AsFd::as_fd).collect(),
    };
    match processes.start_beside(number, order, &streams) {
        Ok(outcome) => Ok(Ok((outcome, terminal.map(|(outer, _)| outer)))),
        Err(LaunchError::NotStarted(failure)) => Ok(Err(io::Error::from_raw_os_error(failure.errno))),
        Err(LaunchError::Unsure(failure)) => Err(failure),
    }
}

/// The server's end of a new terminal, and the program's.
fn open_terminal(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    // The library reports a lack of terminals as a fork reports a lack of processes.
    let outer =
        pty::openpt(flags).map_err(|error| if error == Refusal::AGAIN { Refusal::NOSPC } else { error })?;
    pty::unlockpt(&outer)?;
    tcsetwinsize(&outer, Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 })?;
    let inner = pty::ioctl_tiocgptpeer(&outer, flags)?;
    Ok((outer, inner))
}
