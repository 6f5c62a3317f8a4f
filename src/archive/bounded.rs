//! A stream that fails when it is longer than it may be.

use std::io::{self, Read};

pub struct Bounded<R> {
    source: R,
    left: u64,
}

impl<R> Bounded<R> {
    pub fn new(source: R, most: u64) -> Self {
        Self { source, left: most }
    }
}

pub const TOO_LARGE: &str = "it is larger than --max-mb allows";

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.left = self.left.checked_sub(count as u64).ok_or_else(|| io::Error::other(TOO_LARGE))?;
        Ok(count)
    }
}
