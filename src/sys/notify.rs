//! Seccomp's user notifications: a filter whose calls wait for another process's answer.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

use super::check;

/// The flags to try, in order. With the first (Linux 5.19), a call that is being looked at is not interrupted.
pub const FILTER_FLAGS: [libc::c_ulong; 2] = [
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
];

/// A call that waits for its answer.
pub struct Notification {
    pub id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub args: [u64; 6],
}

pub enum Answer {
    Continue,
    /// The call is not made, and returns 0.
    Pretend,
    Fail(Errno),
}

/// Installs `filter`, given as the kernel reads it, and returns its listener.
pub fn install(filter: &[u8]) -> nix::Result<OwnedFd> {
    let len = u16::try_from(filter.len() / size_of::<libc::sock_filter>()).map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    let with = |flags: libc::c_ulong| {
        // SAFETY: `program` points at `len` whole instructions, which the kernel only copies.
        check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
    };
    let fd = with(FILTER_FLAGS[0]).or_else(|_| with(FILTER_FLAGS[1]))?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// The next call. `ENOENT` means that it has been interrupted, or its thread killed.
pub fn receive(listener: BorrowedFd) -> nix::Result<Notification> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request writes one `seccomp_notif`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
    Ok(Notification { id: call.id, thread: call.pid, number: call.data.nr.into(), args: call.data.args })
}

pub fn is_waiting(listener: BorrowedFd, id: u64) -> bool {
    // SAFETY: the request reads one `u64`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
}

pub fn answer(listener: BorrowedFd, id: u64, answer: Answer) -> nix::Result<()> {
    let (error, flags) = match answer {
        Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Answer::Pretend => (0, 0),
        Answer::Fail(errno) => (-(errno as i32), 0),
    };
    let response = libc::seccomp_notif_resp { id, val: 0, error, flags };
    // SAFETY: the request reads one `seccomp_notif_resp`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) })
        .map(drop)
}
