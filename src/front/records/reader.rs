//! The records of a file, one at a time: JSON Lines, indented objects in a row, or one JSON array.

use std::fmt;
use std::io::{self, BufRead, Read};

use super::{formats, unpack};
use crate::object::{Flaw, Object};
use crate::protocol::{ErrorCode, ErrorReply, MAX_REQUEST_BYTES};
use crate::text::Text;

const BOM: &[u8] = "\u{feff}".as_bytes();

/// Where a record starts.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub line: u64,
    /// Its position in a JSON array, which may be all on one line.
    item: Option<u64>,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "line {}", self.line)?;
        self.item.map_or(Ok(()), |item| write!(f, ", item {item}"))
    }
}

pub struct Record {
    pub place: Position,
    pub object: Result<Object, ErrorReply>,
}

enum Layout {
    Unknown,
    Lines,
    Array { items: u64 },
    AfterArray,
}

pub struct Records {
    reader: Text<'static>,
    layout: Layout,
    line: u64,
    after_cr: bool,
    /// The record so far. It stops growing one byte past the limit.
    text: Vec<u8>,
    most_bytes: usize,
}

impl Records {
    pub fn new(reader: impl Read + Send + 'static) -> io::Result<Self> {
        let reader = unpack::to_text(reader)?;
        Ok(Self {
            reader,
            layout: Layout::Unknown,
            line: 1,
            after_cr: false,
            text: Vec::new(),
            most_bytes: MAX_REQUEST_BYTES,
        })
    }

    /// For records that may be longer than a request.
    pub fn up_to(self, most_bytes: usize) -> Self {
        Self { most_bytes, ..self }
    }

    /// The next byte, with every kind of line end as one `\n`.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            let byte = self.reader.fill_buf()?.first().copied();
            if std::mem::take(&mut self.after_cr) && byte == Some(b'\n') {
                self.reader.consume(1);
                continue;
            }
            return Ok(byte.map(|byte| if byte == b'\r' { b'\n' } else { byte }));
        }
    }

    /// Steps over the byte that `peek` gave.
    fn skip(&mut self) {
        let byte = self.reader.buffer()[0];
        self.after_cr = byte == b'\r';
        self.line += u64::from(matches!(byte, b'\r' | b'\n'));
        self.reader.consume(1);
    }

    fn keep(&mut self, byte: u8) {
        if self.text.len() <= self.most_bytes {
            self.text.push(byte);
        }
        self.skip();
    }

    /// Skips white space, byte-order marks (joined files have several) and the end-of-file mark of DOS.
    fn skip_blanks(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.peek()? {
                Some(byte) if byte.is_ascii_whitespace() || byte == 0x1a || BOM.contains(&byte) => {
                    self.skip()
                }
                other => return Ok(other),
            }
        }
    }

    fn keep_line(&mut self) -> io::Result<()> {
        while self.peek()?.is_some() {
            let buffer = self.reader.buffer();
            let end = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
            let length = end.unwrap_or(buffer.len());
            let room = (self.most_bytes + 1).saturating_sub(self.text.len());
            self.text.extend(&buffer[..length.min(room)]);
            self.reader.consume(length);
            if end.is_some() {
                self.skip();
                break;
            }
        }
        Ok(())
    }

    /// One line; or, after a lone `{`, the indented lines up to a `}`. A broken line never swallows the next record.
    fn keep_lines(&mut self) -> io::Result<()> {
        self.keep_line()?;
        if self.text.trim_ascii() == b"{" {
            while let Some(first @ (b' ' | b'\t' | b'\n' | b'"' | b'}')) = self.peek()? {
                self.text.push(b'\n');
                self.keep_line()?;
                if first == b'}' || self.text.len() > self.most_bytes {
                    break;
                }
            }
        }
        Ok(())
    }

    /// An array's item, up to the comma or bracket that follows it. A JSON parser could not go on after a broken one.
    fn keep_item(&mut self) -> io::Result<()> {
        let mut depth = 0_usize;
        let mut in_string = false;
        let mut escaped = false;
        while let Some(byte) = self.peek()? {
            match byte {
                b'\n' => (in_string, escaped) = (false, false),
                _ if escaped => escaped = false,
                b'\\' => escaped = in_string,
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b',' | b']' if depth == 0 => break,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth = depth.saturating_sub(1),
                _ => {}
            }
            self.keep(byte);
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<Option<Record>> {
        loop {
            let first = self.skip_blanks()?;
            let mut place = Position { line: self.line, item: None };
            let broken = |cause| Ok(Some(Record { place, object: Err(ErrorReply::invalid(cause)) }));
            match (&mut self.layout, first) {
                (Layout::Array { .. }, None) => {
                    self.layout = Layout::Lines;
                    return broken("the file ends before the array's closing bracket; was it cut short?");
                }
                (_, None) => return Ok(None),
                (Layout::Unknown, Some(b'[')) => {
                    self.skip();
                    if matches!(self.skip_blanks()?, Some(b'{' | b']')) {
                        self.layout = Layout::Array { items: 0 };
                        continue;
                    }
                    if self.line == place.line {
                        self.keep_line()?;
                    }
                    self.layout = Layout::Lines;
                    return broken("expected a JSON object, or an array of objects");
                }
                (Layout::Unknown | Layout::Lines, _) => {
                    self.layout = Layout::Lines;
                    self.keep_lines()?;
                }
                (Layout::Array { .. }, Some(byte @ (b',' | b']'))) => {
                    if byte == b']' {
                        self.layout = Layout::AfterArray;
                    }
                    self.skip();
                    continue;
                }
                (Layout::Array { items }, _) => {
                    *items += 1;
                    place.item = Some(*items);
                    self.keep_item()?;
                }
                (Layout::AfterArray, _) => {
                    self.layout = Layout::Unknown;
                    return broken(
                        "more follows the end of a JSON array; give one array, or one object a line",
                    );
                }
            }
            return Ok(Some(parse(place, std::mem::take(&mut self.text), self.most_bytes)));
        }
    }
}

fn parse(mut place: Position, text: Vec<u8>, most_bytes: usize) -> Record {
    if text.len() > most_bytes {
        let message = format!("it is longer than {} MiB", most_bytes >> 20);
        return Record { place, object: Err(ErrorReply::new(ErrorCode::TooLarge, message)) };
    }
    let object = Object::parse(&text).map_err(|Flaw { lines_in, cause }| {
        let other_format = formats::of_first_line(&text).filter(|_| place.line == 1);
        place.line += lines_in;
        ErrorReply::invalid(other_format.unwrap_or(cause))
    });
    Record { place, object }
}

impl Iterator for Records {
    type Item = io::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        let at_line = |error: io::Error, line| io::Error::new(error.kind(), format!("line {line}: {error}"));
        self.read().map_err(|error| at_line(error, self.line)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn texts(bytes: Vec<u8>) -> Vec<Option<String>> {
        let records = Records::new(io::Cursor::new(bytes)).into_iter().flatten();
        records.map_while(Result::ok).map(|record| record.object.ok().map(|it| it.text().into())).collect()
    }

    proptest! {
        #[test]
        fn every_layout_and_encoding_gives_the_same_records(words: Vec<String>) {
            let objects: Vec<_> = words.iter().map(|word| serde_json::json!({ "a": [word, {}] })).collect();
            let lines: Vec<_> = objects.iter().map(ToString::to_string).collect();
            let indented: Vec<_> = objects.iter().map(|object| format!("{object:#}")).collect();
            let expected: Vec<_> = lines.iter().cloned().map(Some).collect();
            let array = serde_json::Value::from(objects);
            let layouts =
                [lines.join("\r"), lines.join("\r\n\n"), indented.join("\n"), array.to_string(), format!("{array:#}")];
            for text in layouts {
                let marked = format!("\u{feff}{text}");
                prop_assert_eq!(&texts(marked.encode_utf16().flat_map(u16::to_le_bytes).collect()), &expected);
                prop_assert_eq!(&texts(text.encode_utf16().flat_map(u16::to_be_bytes).collect()), &expected);
                prop_assert_eq!(&texts(marked.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect()), &expected);
                prop_assert_eq!(&texts(marked.into_bytes()), &expected);
            }
        }

        #[test]
        fn a_broken_line_costs_only_itself(junk in r#"[\[\]{}",:\\aN ]{1,20}"#) {
            let found = texts(format!("{{}}\n{junk}\n{{\"a\":1}}").into_bytes());
            prop_assert!(found.len() <= 3);
            prop_assert_eq!(found.last().unwrap().as_deref(), Some("{\"a\":1}"));
        }
    }
}
