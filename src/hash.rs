//! SHA-256, by which layers, files and build steps are known, and names that nobody can guess.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

fn hex(state: Sha256) -> String {
    state.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn hash(bytes: impl AsRef<[u8]>) -> String {
    hex(Sha256::new_with_prefix(bytes))
}

/// Looks like a hash, and is that of nothing that anybody knows.
pub fn random() -> io::Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string())).map(|()| hash(secret))
}

/// Hashes what is read through it.
pub struct Hashing<R> {
    source: R,
    state: Sha256,
}

impl<R: Read> Hashing<R> {
    pub fn new(source: R) -> Self {
        Self { source, state: Sha256::new() }
    }

    /// Reads the rest.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut io::BufReader::with_capacity(1 << 16, &mut self), &mut io::sink())?;
        Ok(hex(self.state))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.state.update(&buffer[..count]);
        Ok(count)
    }
}
