//! Messages with descriptors between the daemon's own processes, over `SOCK_SEQPACKET` pairs.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sendmsg, socketpair};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys;

/// A longer message travels in a memory file, and the packet holds only `SPILLED`.
const INLINE_BYTES: usize = 4096;
const SPILLED: &[u8] = b"+";

#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    /// The longest message that this end accepts.
    limit: u64,
}

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((a.into(), b.into()))
    }

    /// Makes this end refuse messages longer than `limit`.
    pub fn limited(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        if body.len() <= INLINE_BYTES {
            return self.send_bytes(&body, fds);
        }
        let spill = sealed_file(&body)?;
        self.send_bytes(SPILLED, &[fds, &[spill.as_fd()]].concat())
    }

    pub fn send_bytes(&self, body: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
        let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&fds)];
        let control = if fds.is_empty() { &[][..] } else { &rights };
        sendmsg::<()>(self.as_raw_fd(), &[IoSlice::new(body)], control, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    /// The next message. When the other end has closed, the error is `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut buffer = [0; INLINE_BYTES];
        let (length, mut fds) = self.receive_bytes(&mut buffer)?;
        let message = if &buffer[..length] == SPILLED {
            let spill = File::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?);
            serde_json::from_slice(&read_file(&spill, self.limit)?)?
        } else {
            serde_json::from_slice(&buffer[..length])?
        };
        Ok((message, fds))
    }

    pub fn receive_bytes(&self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        loop {
            return match sys::fd::receive(self.as_fd(), buffer, MsgFlags::empty()) {
                // A reset is reported once, ahead of the messages that the other end sent before it closed.
                Err(nix::Error::EINTR | nix::Error::ECONNRESET) => continue,
                Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
                other => Ok(other?),
            };
        }
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        fcntl(self, FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
        Ok(())
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self { socket, limit: 32 << 20 }
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.socket
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create(c"nscell", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// Makes a memory file unchangeable, for whoever gets it.
pub fn seal(file: &File) -> io::Result<()> {
    let seals =
        SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
    fcntl(file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(())
}

/// An unchangeable memory file that holds `data`, positioned at its start.
pub fn sealed_file(data: &[u8]) -> io::Result<File> {
    let mut file = memory_file()?;
    file.write_all(data)?;
    io::Seek::rewind(&mut file)?;
    seal(&file)?;
    Ok(file)
}

/// The whole of a regular file of at most `limit` bytes that another process handed over.
pub fn read_file(file: &File, limit: u64) -> io::Result<Vec<u8>> {
    if file.metadata()?.len() > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    read_part(file, 0, limit)
}

/// Up to `length` bytes from `offset`. Anything but a regular file is refused, since reading it could block.
pub fn read_part(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut data = vec![0; metadata.len().saturating_sub(offset).min(length) as usize];
    let mut filled = 0;
    while filled < data.len() {
        match file.read_at(&mut data[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    data.truncate(filled);
    Ok(data)
}
