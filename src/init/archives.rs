//! Packing and unpacking a system session's files. A child of init does it, within the session's limits, so the image
//! needs no `tar` and init goes on keeping time.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::errno::Errno;

use super::processes::Processes;
use super::users;
use crate::archive::extract::{Allowance, Extraction};
use crate::archive::pack::pack;
use crate::ipc::operation::{ArchiveFailure, ArchiveOperation};
use crate::protocol::Pack;
use crate::sys;

pub fn start(
    processes: &mut Processes,
    number: u64,
    user: Option<&str>,
    operation: &ArchiveOperation,
    fds: Vec<OwnedFd>,
) -> io::Result<()> {
    let [stream, mut report] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| Errno::EMFILE)?.map(File::from);
    let is_root = users::act_as(user)?.ok_or(Errno::EPERM)?.is_root();
    processes.fork_beside(number, || {
        let done =
            sys::fd::close_all_but(&[stream.as_fd(), report.as_fd()]).map_err(Into::into).and_then(|()| {
                match operation {
                    ArchiveOperation::Pack(options) => pack_path(options, &stream),
                    ArchiveOperation::Unpack(options) => {
                        let allowance = &mut { Allowance::ANY };
                        let root_id = is_root.then_some(0);
                        Extraction { allowance, root_id, owner: None, mode: None }.copy_in(&stream, options)
                    }
                }
            });
        let Err(error) = done else { return 0 };
        let errno = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
        // It must fit in the pipe, which is read only after this process has ended.
        let failure = ArchiveFailure { errno, message: format!("{:.600}", format!("{error:#}")) };
        let _ = report.write_all(&serde_json::to_vec(&failure).unwrap_or_default());
        1
    })
}

/// Nothing of `/proc` is packed, since this process would find a copy of init there. The root also goes without the
/// other folders that the jail makes for itself.
fn pack_path(Pack { path, name, follow }: &Pack, out: &File) -> Result<()> {
    let path = Path::new(path);
    let proc = Path::new("/proc").metadata()?.dev();
    let name = name.as_ref().map_or(path.file_name().unwrap_or_default().as_ref(), Path::new);
    let top = match path.parent().zip(path.file_name()).filter(|_| !follow) {
        Some((folder, last)) => folder.canonicalize()?.join(last),
        None => path.canonicalize()?,
    };
    let found = top.symlink_metadata()?;
    ensure!(found.dev() != proc, "nothing of /proc can be read");
    ensure!(found.is_dir() || !name.as_os_str().is_empty(), io::Error::from(Errno::ENOTDIR));
    let own = ["proc", "sys", "dev", ".nscell"].map(|folder| name.join(folder));
    pack((&top, name), 0, out, |entry, found| {
        Ok(found.dev() != proc && !(top == Path::new("/") && own.iter().any(|folder| folder == entry)))
    })
}
