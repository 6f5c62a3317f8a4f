//! A session's files and folders. Data moves a chunk at a time.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;

use super::registry::Sessions;
use super::session::{Session, Visit, with_errno};
use crate::ipc::memory_file::{read_part, sealed_file};
use crate::ipc::operation::{FileOperation, MAX_LISTED, Operation};
use crate::protocol::{ErrorCode, ErrorReply, FileChunk, FileEntry, metadata};
use crate::server::clients::peer::Caller;
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::operations::Done;
use crate::server::ops::request::{PathOp, ReadOp, WriteOp};
use crate::server::ops::validate::{check_path, require};
use crate::server::util::{cannot, heavy};

const MAX_CHUNK_BYTES: u64 = 8 << 20;

impl Sessions {
    pub async fn write(&self, op: WriteOp, caller: &Caller) -> Result<(), ErrorReply> {
        require(
            op.mode.is_none_or(|mode| mode <= 0o777),
            "mode must be permission bits: at most 511 (0o777)",
        )?;
        let data = op.data.ok_or_else(|| ErrorReply::invalid("missing field `data`"))?;
        op.metadata.iter().try_for_each(metadata::check).map_err(ErrorReply::invalid)?;
        let session = self.reach(&op.session, &op.path, caller).await?;
        let data = heavy(data.len(), || sealed_file(&data)).map_err(cannot("hold the chunk"))?;
        let operation = FileOperation::Write { offset: op.offset, mode: op.mode, metadata: op.metadata };
        ask(&session, &op.path, op.user, operation, &[data.as_fd()]).await.map(drop)
    }

    pub async fn read(&self, op: ReadOp, caller: &Caller) -> Result<FileChunk, ErrorReply> {
        let session = self.reach(&op.session, &op.path, caller).await?;
        let opened = ask(&session, &op.path, op.user.clone(), FileOperation::Open, &[]).await?;
        let read = || -> std::io::Result<_> {
            let file = File::from(opened.fd.ok_or(Errno::EMFILE)?);
            let size = file.metadata()?.len();
            let length = op.length.unwrap_or(u64::MAX).min(MAX_CHUNK_BYTES);
            let data = heavy(size.min(length) as usize, || read_part(&file, op.offset, length))?;
            Ok(FileChunk {
                eof: op.offset.saturating_add(data.len() as u64) >= size,
                size,
                data: data.into(),
            })
        };
        let mut chunk = read().map_err(cannot("read the file"))?;
        if op.attach {
            caller.attach(std::mem::take(&mut chunk.data.0));
        }
        Ok(chunk)
    }

    /// Any operation that moves no data. Returns the entries that it has found.
    pub async fn with_path(
        &self,
        op: PathOp,
        operation: FileOperation,
        caller: &Caller,
    ) -> Result<Vec<FileEntry>, ErrorReply> {
        if let FileOperation::MoveTo(to) | FileOperation::LinkTo(to) = &operation {
            check_path("to", to)?;
        }
        let session = self.reach(&op.session, &op.path, caller).await?;
        let operation = if let FileOperation::MoveTo(to) = operation {
            FileOperation::MoveTo(session.locate(&to))
        } else {
            operation
        };
        Ok(ask(&session, &op.path, op.user, operation, &[]).await?.outcome.entries)
    }

    async fn reach(&self, id: &str, path: &str, caller: &Caller) -> Result<Visit, ErrorReply> {
        check_path("path", path)?;
        let session = self.visit(id, caller)?.in_line(caller).await.map_err(EarlyEnd::into_error)?;
        caller.until_caught_up().await?;
        Ok(session)
    }
}

async fn ask(
    session: &Session,
    path: &str,
    user: Option<String>,
    operation: FileOperation,
    fds: &[BorrowedFd<'_>],
) -> Result<Done, ErrorReply> {
    let (verb, moves_data) = match operation {
        FileOperation::Write { .. } => ("write", true),
        FileOperation::Open => ("read", true),
        FileOperation::Stat => ("look at", false),
        FileOperation::List => ("list", false),
        FileOperation::MoveTo(_) => ("move", false),
        FileOperation::LinkTo(_) => ("make the link", false),
        FileOperation::Remove { .. } => ("remove", false),
        FileOperation::MakeFolder => ("make the folder", false),
    };
    let operation = Operation::File { path: session.locate(path), user: session.user(user)?, operation };
    session.ask(operation, fds, None).await?.map_err(|errno| {
        let (code, reason) = match errno {
            Errno::ENOENT => (ErrorCode::NotFound, errno.desc().into()),
            Errno::ENOSPC => (ErrorCode::TooLarge, "the session's disk_mb is used up".into()),
            Errno::EMFILE | Errno::EIO | Errno::ENOMEM => (ErrorCode::Internal, errno.desc().into()),
            Errno::E2BIG => (
                ErrorCode::TooLarge,
                format!("it has over {MAX_LISTED} entries, or 8 MiB of names and metadata"),
            ),
            Errno::EOPNOTSUPP if moves_data => (ErrorCode::InvalidRequest, "metadata needs Linux 6.6".into()),
            Errno::EINVAL | Errno::ENXIO if moves_data => {
                (ErrorCode::InvalidRequest, "it is not a regular file".into())
            }
            _ => (ErrorCode::InvalidRequest, errno.desc().to_owned()),
        };
        with_errno(code, errno, format_args!("cannot {verb} {path:?}: {reason}"))
    })
}
