//! The messages of a Connect stream: a byte of flags, a length of four bytes, and that much JSON.

use serde_json::Value;

const HEADER_BYTES: usize = 5;
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The flag of a stream's last message, which holds its error if it has one.
const END: u8 = 2;

pub fn wrap(message: &Value, is_end: bool) -> Vec<u8> {
    let json = message.to_string();
    [&[if is_end { END } else { 0 }][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

/// Takes a stream in pieces of any size.
#[derive(Default)]
pub struct Reader {
    bytes: Vec<u8>,
    /// How many of them have been handed out.
    taken: usize,
}

impl Reader {
    pub fn push(&mut self, piece: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend_from_slice(piece);
    }

    pub fn is_between_messages(&self) -> bool {
        self.taken == self.bytes.len()
    }

    /// The next message, once it is whole.
    pub fn next_message(&mut self) -> Result<Option<&[u8]>, String> {
        let Some(([flags, length @ ..], rest)) = self.bytes[self.taken..].split_first_chunk::<HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if *flags != 0 || length > MAX_MESSAGE_BYTES {
            return Err(format!(
                "a message must be uncompressed and at most {} MiB",
                MAX_MESSAGE_BYTES >> 20
            ));
        }
        let message = rest.get(..length);
        self.taken += message.map_or(0, |_| HEADER_BYTES + length);
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn read(stream: &[u8], step: usize) -> Result<(Vec<Vec<u8>>, bool), String> {
        let mut reader = Reader::default();
        let mut messages = Vec::new();
        for piece in stream.chunks(step) {
            reader.push(piece);
            while let Some(message) = reader.next_message()? {
                messages.push(message.to_vec());
            }
        }
        Ok((messages, reader.is_between_messages()))
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting(texts in vec(".{0,20}", 0..5), step in 1..30_usize) {
            let values: Vec<Value> = texts.into_iter().map(Value::from).collect();
            let stream: Vec<u8> = values.iter().flat_map(|value| wrap(value, false)).collect();
            let expected = values.iter().map(|value| value.to_string().into_bytes()).collect();
            prop_assert_eq!(read(&stream, step), Ok((expected, true)));
        }

        #[test]
        fn noise_is_read_alike_however_it_is_cut(stream in vec(prop_oneof![9 => Just(0), 1 => 0..9_u8], 0..60), step in 1..30_usize) {
            prop_assert_eq!(read(&stream, step), read(&stream, 64));
        }
    }
}
