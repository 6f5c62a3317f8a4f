//! Waiting on a descriptor with tokio.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Types that own one descriptor, and keep it open and the same until they are dropped.
pub trait Owner: AsRawFd {}

impl Owner for OwnedFd {}

/// The caller must not replace the value through `get_mut`.
pub fn watch<T: Owner>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: an `Owner` keeps its descriptor for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}
