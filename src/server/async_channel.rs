//! A [`Channel`] that tokio waits on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::ipc::channel::Channel;
use crate::sys::reactor::watch;

pub struct AsyncChannel(AsyncFd<Channel>);

impl AsyncChannel {
    pub fn new(channel: Channel) -> io::Result<Self> {
        channel.set_nonblocking()?;
        // With an interest in writing, each message that the other end takes would wake the server.
        watch(channel, Interest::READABLE).map(Self)
    }

    pub async fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        match self.0.get_ref().send(message, fds) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let room = watch(self.0.get_ref().as_fd().try_clone_to_owned()?, Interest::WRITABLE)?;
                room.async_io(Interest::WRITABLE, |_| self.0.get_ref().send(message, fds)).await
            }
            sent => sent,
        }
    }

    /// A message that is there now, whatever tokio has noticed.
    pub fn try_receive<T: DeserializeOwned>(&self) -> Option<io::Result<(T, Vec<OwnedFd>)>> {
        Some(self.0.get_ref().receive())
            .filter(|heard| !heard.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
    }

    /// Nothing is lost if the future is dropped.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, Channel::receive).await
    }
}
