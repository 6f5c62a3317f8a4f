//! Framing: a 4-byte big-endian length, then that many bytes of JSON.

use std::io;

use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};

pub const HEADER_BYTES: usize = 4;

/// One whole frame, header included.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(1024);
    frame.extend([0; HEADER_BYTES]);
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - HEADER_BYTES).map_err(io::Error::other)?;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

/// Adds a frame of raw bytes to one that says `"attached": true`.
pub fn attach(frame: &mut Vec<u8>, data: &[u8]) -> io::Result<()> {
    frame.reserve_exact(HEADER_BYTES + data.len());
    frame.extend(u32::try_from(data.len()).map_err(io::Error::other)?.to_be_bytes());
    frame.extend_from_slice(data);
    Ok(())
}

/// The next frame's length, or `None` if the stream ends between frames.
pub async fn read_length(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<usize>> {
    let mut header = [0; HEADER_BYTES];
    if reader.read(&mut header[..1]).await? == 0 {
        return Ok(None);
    }
    reader.read_exact(&mut header[1..]).await?;
    Ok(Some(u32::from_be_bytes(header) as usize))
}

/// The next frame's body. The buffer grows as bytes arrive, whatever the header claims.
pub async fn read(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let Some(length) = read_length(reader).await? else { return Ok(None) };
    let mut body = Vec::with_capacity(length.min(1 << 20));
    if reader.take(length as u64).read_to_end(&mut body).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(Some(body))
}
