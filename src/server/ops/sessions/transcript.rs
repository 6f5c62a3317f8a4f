//! The latest output of one process, which any reader can take up at any offset.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::protocol::{OutputPiece, ProcessOutput, Stream};
use crate::server::supply::kept_output::KeptOutput;

const KEPT_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;
/// What a piece costs beside its data.
const PIECE_OVERHEAD: usize = 64;
/// For how long after a read the reader is waited for.
const READER_PATIENCE: Duration = Duration::from_secs(5);

pub struct Transcript {
    pieces: VecDeque<OutputPiece>,
    /// The offset of the first of them, and the one after the last.
    start: u64,
    end: u64,
    cost: usize,
    /// Once it is full, each transcript keeps only one piece.
    session_cost: Arc<KeptOutput>,
    /// How far a reader has come, if there has been one, and until when it is waited for.
    read_to: Option<u64>,
    patient_until: Instant,
    /// Whether a reader is waited for without end.
    is_lossless: bool,
    /// Whether nothing has come since the last read.
    was_all_sent: bool,
}

/// Whether more output may be taken in.
#[derive(Debug, PartialEq)]
pub enum Capacity {
    Free,
    /// At the cost of output that nobody has read.
    Made,
    /// Only after another read, or else at this time.
    NotBefore(Instant),
}

impl Transcript {
    pub fn new(session_cost: Arc<KeptOutput>, is_lossless: bool) -> Self {
        let pieces = VecDeque::new();
        Self {
            pieces,
            start: 0,
            end: 0,
            cost: 0,
            session_cost,
            read_to: None,
            is_lossless,
            was_all_sent: true,
            patient_until: Instant::now() + READER_PATIENCE,
        }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, stream: Stream, data: Vec<u8>) {
        let mut cost = data.len();
        self.end += data.len() as u64;
        self.was_all_sent &= data.is_empty();
        match self.pieces.back_mut() {
            _ if data.is_empty() => {}
            Some(last) if last.stream == stream && last.data.len() + data.len() <= PIECE_BYTES => {
                last.data.0.extend(data)
            }
            _ => {
                cost += PIECE_OVERHEAD;
                self.pieces.push_back(OutputPiece { stream, data: data.into() });
            }
        }
        self.cost += cost;
        self.session_cost.add(cost);
    }

    /// Its last bytes, of both streams.
    pub fn tail(&self, most: usize) -> Vec<u8> {
        let bytes = self.pieces.iter().flat_map(|piece| piece.data.iter().copied());
        let mut tail: Vec<u8> = bytes.rev().take(most).collect();
        tail.reverse();
        tail
    }

    /// Drops what is too old to keep.
    pub fn make_room(&mut self, now: Instant) -> Capacity {
        let mut room = Capacity::Free;
        while let Some(first) = self.pieces.front() {
            let crowded = self.session_cost.is_full();
            let length = first.data.len() as u64;
            let cost = first.data.len() + PIECE_OVERHEAD;
            if self.cost - cost < if crowded { PIECE_BYTES } else { KEPT_BYTES } {
                break;
            }
            if self.start + length > self.read_to.unwrap_or(0) {
                if self.is_lossless {
                    return Capacity::NotBefore(now + READER_PATIENCE);
                } else if now < self.patient_until {
                    return Capacity::NotBefore(self.patient_until);
                }
                room = Capacity::Made;
            }
            self.pieces.pop_front();
            self.start += length;
            self.cost -= cost;
            self.session_cost.remove(cost);
        }
        room
    }

    /// Drops everything, unless a reader is still waited for.
    pub fn discard(&mut self, now: Instant) {
        if now >= self.patient_until && (!self.is_lossless || self.was_all_sent) {
            self.pieces = VecDeque::new();
            self.start = self.end;
            self.session_cost.remove(std::mem::take(&mut self.cost));
        }
    }

    /// A reader has all before `offset`.
    pub fn acknowledge(&mut self, offset: u64) {
        (self.read_to, self.patient_until) =
            (self.read_to.max(Some(offset)), Instant::now() + READER_PATIENCE);
    }

    /// A client that waits for the end, and has read nothing, probably wants no more than that.
    pub fn doubt_a_reader(&mut self) {
        if self.read_to.is_none() {
            self.patient_until = self.patient_until.min(Instant::now() + READER_PATIENCE / 10);
        }
    }

    pub fn read(&mut self, offset: u64) -> ProcessOutput {
        self.acknowledge(offset);
        self.was_all_sent = true;
        let mut unwanted = offset.saturating_sub(self.start) as usize;
        let wanted = |piece: &OutputPiece| {
            let data = &piece.data[unwanted.min(piece.data.len())..];
            unwanted -= piece.data.len() - data.len();
            (!data.is_empty()).then(|| OutputPiece { stream: piece.stream, data: data.into() })
        };
        let output = self.pieces.iter().filter_map(wanted).collect();
        ProcessOutput { output, offset: self.end, skipped: self.start.saturating_sub(offset), ended: None }
    }
}

impl Drop for Transcript {
    fn drop(&mut self) {
        self.session_cost.remove(self.cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full() -> Transcript {
        let mut transcript = Transcript::new(KeptOutput::total(), false);
        (0..20).for_each(|_| transcript.push(Stream::Stdout, vec![b'x'; PIECE_BYTES]));
        transcript
    }

    #[test]
    fn a_read_starts_inside_a_piece() {
        let mut transcript = Transcript::new(KeptOutput::total(), false);
        transcript.push(Stream::Stdout, b"abc".into());
        transcript.push(Stream::Stderr, b"de".into());
        let read = transcript.read(2);
        let pieces: Vec<_> = read.output.iter().map(|piece| (piece.stream, &piece.data[..])).collect();
        assert_eq!(pieces, [(Stream::Stdout, &b"c"[..]), (Stream::Stderr, &b"de"[..])]);
        assert_eq!((read.offset, read.skipped), (5, 0));
    }

    #[test]
    fn a_reader_is_waited_for_and_then_left_behind() {
        let mut transcript = full();
        let Capacity::NotBefore(time) = transcript.make_room(transcript.patient_until - READER_PATIENCE)
        else {
            panic!("no wait")
        };
        assert_eq!(transcript.make_room(time), Capacity::Made);
        assert_eq!(transcript.read(0).skipped, 4 * PIECE_BYTES as u64);
    }

    #[test]
    fn what_was_read_makes_room() {
        let mut transcript = full();
        transcript.acknowledge(transcript.end());
        assert_eq!(transcript.make_room(Instant::now()), Capacity::Free);
        let session_cost = transcript.session_cost.clone();
        drop(transcript);
        assert_eq!(session_cost.bytes(), 0);
    }
}
