//! Descriptors: receiving, placing and closing them.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::check;

/// The most descriptors in one message.
pub const MAX_FDS: usize = 64;

/// Receives one message and the descriptors that came with it: all, or none if there was no room for all.
pub fn receive(socket: BorrowedFd, buffer: &mut [u8], flags: MsgFlags) -> nix::Result<(usize, Vec<OwnedFd>)> {
    let mut control = nix::cmsg_space!([RawFd; MAX_FDS]);
    let mut slices = [IoSliceMut::new(buffer)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut slices,
        Some(&mut control),
        flags | MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let length = message.bytes;
    let flags = message.flags;
    let rights: Vec<RawFd> = match message.cmsgs() {
        Ok(parts) => parts
            .flat_map(|part| if let ControlMessageOwned::ScmRights(fds) = part { fds } else { vec![] })
            .collect(),
        Err(_) => partial_rights(&control),
    };
    // SAFETY: the kernel has just installed these descriptors, so nothing else owns them.
    let fds = rights.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    if flags.contains(MsgFlags::MSG_CTRUNC) {
        Ok((length, Vec::new()))
    } else if flags.contains(MsgFlags::MSG_TRUNC) {
        Err(Errno::EMSGSIZE)
    } else {
        Ok((length, fds))
    }
}

/// The descriptors that were installed before the table filled up. `nix` will not read a cut message, so they would leak.
fn partial_rights(control: &[u8]) -> Vec<RawFd> {
    let length = control.first_chunk().map_or(0, |word| usize::from_ne_bytes(*word));
    let data = control.get(size_of::<libc::cmsghdr>()..length).unwrap_or_default();
    data.as_chunks().0.iter().map(|fd| RawFd::from_ne_bytes(*fd)).collect()
}

/// Closes every descriptor but `keep`, the standard three included.
///
/// Only for a forked child that leaves through `exit` and never again uses or drops the values that owned them.
pub fn close_all_but(keep: &[BorrowedFd]) -> nix::Result<()> {
    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    keep.sort_unstable();
    let mut first = 0;
    for next in keep.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: the call takes numbers only, and the caller gives up the descriptors in the range.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = next.saturating_add(1);
    }
    Ok(())
}

/// Makes `fds` descriptors 0, 1, 2 and so on, and the only ones that `execve` will keep.
///
/// Only for a child that is about to execute a program: what had those numbers is replaced.
pub fn arrange_for_exec(fds: &[BorrowedFd]) -> nix::Result<()> {
    let count = fds.len() as RawFd;
    let mut copies = [0; 8];
    for (copy, fd) in copies.iter_mut().zip(fds) {
        *copy = nix::fcntl::fcntl(fd, nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(count))?;
    }
    for (target, copy) in (0..count).zip(copies) {
        // SAFETY: the call takes numbers only, and the caller gives up what had the number `target`.
        Errno::result(unsafe { libc::dup2(copy, target) })?;
    }
    // SAFETY: the call takes numbers only, and marks descriptors without closing them.
    check(unsafe { libc::syscall(libc::SYS_close_range, count, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
        .map(drop)
}

/// The listening socket that systemd passed, if it did. Call it once.
pub fn activation_socket() -> std::io::Result<Option<OwnedFd>> {
    // SAFETY: by systemd's protocol this descriptor was inherited for us, and no other code here claims it.
    Ok(sd_notify::listen_fds()?.next().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// Whether the other end of a Unix socket has yet to read something that was written to it.
pub fn has_unread(socket: BorrowedFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    result == 0 && bytes > 0
}
