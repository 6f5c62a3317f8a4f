//! Text files as editors save them. All decoding of users' files is here.
//!
//! The manual promises UTF-32, and UTF-16 without a byte-order mark. encoding_rs_io reads neither, and hides damage
//! behind U+FFFD.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, UTF_16BE, UTF_16LE};

/// Stands for what is not a character. It is not UTF-8, so whoever reads on can blame its line.
const INVALID: u8 = 0xff;

/// A stream of UTF-8.
pub type Text<'a> = BufReader<Box<dyn Read + Send + 'a>>;

/// The number of the line that holds byte `offset`.
pub fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// A whole file, without its byte-order mark. An error is the line at fault.
pub fn decode(bytes: &[u8]) -> Result<String, usize> {
    let mut utf8 = Vec::new();
    let read = to_utf8(bytes).and_then(|mut text| text.read_to_end(&mut utf8));
    read.expect("reading memory cannot fail");
    let utf8 = utf8.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&utf8);
    str::from_utf8(utf8).map(str::to_owned).map_err(|error| line_of(utf8, error.valid_up_to()))
}

/// From UTF-8, UTF-16 or UTF-32, not yet checked. A byte-order mark comes out as U+FEFF.
pub fn to_utf8<'a>(reader: impl Read + Send + 'a) -> io::Result<Text<'a>> {
    let (start, reader) = peek(reader)?;
    // Without a mark, the zero bytes of a first ASCII character tell the encoding, as in RFC 4627.
    let encoding = match start[..] {
        [0xff, 0xfe, 0, 0] | [1..=0x7f, 0, 0, 0] => Wide::Utf32(u32::from_le_bytes),
        [0, 0, 0xfe, 0xff] | [0, 0, 0, 1..=0x7f] => Wide::Utf32(u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, _, 0] => Wide::Utf16(UTF_16LE.new_decoder_without_bom_handling()),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, _] => Wide::Utf16(UTF_16BE.new_decoder_without_bom_handling()),
        _ => return Ok(BufReader::new(Box::new(reader))),
    };
    let reader = BufReader::new(reader);
    Ok(BufReader::new(Box::new(Decoding { reader, encoding, ended: false, ready: VecDeque::new() })))
}

/// The first four bytes, and a reader that still has them.
pub fn peek<R: Read>(mut reader: R) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(reader)))
}

enum Wide {
    Utf16(Decoder),
    /// encoding_rs has no UTF-32.
    Utf32(fn([u8; 4]) -> u32),
}

struct Decoding<R> {
    reader: R,
    encoding: Wide,
    ended: bool,
    /// UTF-8 that nobody has read yet.
    ready: VecDeque<u8>,
}

impl<R: BufRead> Read for Decoding<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.ready.is_empty() {
            let mut piece = [0; 512];
            let length = self.step(&mut piece)?;
            self.ready.extend(&piece[..length]);
        }
        self.ready.read(out)
    }
}

impl<R: BufRead> Decoding<R> {
    /// Decodes a piece into `out`, which has room for many characters. Zero means the end.
    fn step(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !self.ended {
            let input = self.reader.fill_buf()?;
            self.ended = input.is_empty();
            let (written, damaged) = match &mut self.encoding {
                Wide::Utf16(decoder) => {
                    let room = out.len() - 1;
                    let (result, read, written) =
                        decoder.decode_to_utf8_without_replacement(input, &mut out[..room], self.ended);
                    self.reader.consume(read);
                    (written, matches!(result, DecoderResult::Malformed(..)))
                }
                Wide::Utf32(_) if self.ended => break,
                Wide::Utf32(number) => {
                    let mut unit = [0; 4];
                    let character = match self.reader.read_exact(&mut unit) {
                        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
                        read => read.map(|()| char::from_u32(number(unit)))?,
                    };
                    character.map_or((0, true), |character| (character.encode_utf8(out).len(), false))
                }
            };
            if damaged {
                out[written] = INVALID;
                return Ok(written + 1);
            }
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text_and_damage_names_its_line() {
        let text = "a\u{fffd}\n\u{1f600}\n".repeat(5000);
        let marked = format!("\u{feff}{text}");
        let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let utf32: Vec<_> = marked.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect();
        for (bytes, damage) in
            [(marked.as_bytes(), &b"\xe9"[..]), (&utf16, b"\x00\xd8a\0"), (&utf16, b"a"), (&utf32, b"\0")]
        {
            assert_eq!(decode(bytes).as_ref(), Ok(&text));
            assert_eq!(decode(&[bytes, damage].concat()), Err(10_001));
        }
    }
}
