//! A system session's files as tar archives.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use super::registry::Sessions;
use super::session::{Session, with_errno};
use super::system::check_user;
use super::transfer::{pass_in, pass_out, wide_pipe};
use crate::ipc::operation::{ArchiveFailure, ArchiveOperation, Operation};
use crate::protocol::{ErrorCode, ErrorReply, Pack, Unpack};
use crate::server::clients::peer::Caller;
use crate::server::engine::output;
use crate::server::ops::request::{ArchiveReadOp, ArchiveWriteOp};
use crate::server::ops::validate::{check_path, require};
use crate::server::util::cannot;

impl Sessions {
    pub async fn read_archive(&self, op: ArchiveReadOp, caller: &Caller) -> Result<(), ErrorReply> {
        check_path("path", &op.path)?;
        let session = self.visit(&op.session, caller)?;
        let (ours, theirs) = wide_pipe()?;
        let ours = pipe::Receiver::from_owned_fd(ours).map_err(cannot("make a stream"))?;
        let operation =
            ArchiveOperation::Pack(Pack { path: session.locate(&op.path), name: op.name, follow: op.follow });
        carry_out(&session, op.user, operation, theirs, pass_out(ours, caller), caller).await
    }

    pub async fn write_archive(&self, op: ArchiveWriteOp, caller: &Caller) -> Result<(), ErrorReply> {
        let ArchiveWriteOp { session, path, make_folders, as_file, owner, mode, user } = op;
        check_path("path", &path)?;
        check_user(owner.as_deref(), true)?;
        require(mode.is_none_or(|mode| mode <= 0o7777), "mode must be at most 4095 (0o7777)")?;
        let session = self.visit(&session, caller)?;
        let (theirs, ours) = wide_pipe()?;
        let ours = pipe::Sender::from_owned_fd(ours).map_err(cannot("make a stream"))?;
        let operation = ArchiveOperation::Unpack(Unpack {
            path: session.locate(&path),
            make_folders,
            as_file,
            owner,
            mode,
        });
        carry_out(&session, user, operation, theirs, pass_in(ours, caller), caller).await
    }
}

/// Has a child of init work on `stream`, while `passing` serves its other end.
async fn carry_out(
    session: &Session,
    user: Option<String>,
    operation: ArchiveOperation,
    stream: OwnedFd,
    passing: impl Future,
    caller: &Caller,
) -> Result<(), ErrorReply> {
    require(session.system.is_some(), "only a system session has archives")?;
    let (report, theirs) = output::pipe().map_err(cannot("make a stream"))?;
    let (ended, exit) = oneshot::channel();
    let operation = Operation::Archive { user: session.user(user)?, operation };
    let started = session.ask(operation, &[stream.as_fd(), theirs.as_fd()], Some(ended)).await?;
    let started = started.map_err(|errno| match errno {
        Errno::EAGAIN => {
            with_errno(ErrorCode::Busy, errno, "the session has reached its limit of processes (pids)")
        }
        _ => cannot("start the copy")(errno),
    })?;
    drop((stream, theirs));
    let exit = match session.wait(caller, async { tokio::join!(passing, exit).1 }).await {
        Ok(exit) => exit.map_err(|_| session.gone())?,
        Err(error) => {
            let _ = session.ask(Operation::kill(started.number), &[], None).await;
            return Err(error);
        }
    };
    if exit.status == 0 {
        return Ok(());
    }
    let killed = |_| {
        ErrorReply::internal("the copy was killed, by one of the session's programs or for lack of memory")
    };
    let ArchiveFailure { errno, message } = serde_json::from_reader(File::from(report)).map_err(killed)?;
    Err(match errno.map(Errno::from_raw) {
        Some(errno @ Errno::ENOENT) => with_errno(ErrorCode::NotFound, errno, message),
        Some(errno @ Errno::ENOSPC) => {
            with_errno(ErrorCode::TooLarge, errno, "the session's disk_mb is used up")
        }
        Some(errno) => with_errno(ErrorCode::InvalidRequest, errno, message),
        None => ErrorReply::invalid(message),
    })
}
