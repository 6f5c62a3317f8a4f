//! A JSON object whose values keep their spelling, so that a user's fields pass through unchanged.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserializer as _, Serialize};
use serde_json::value::RawValue;

/// Python's `json` writes these for floats. Each has a valid stand-in of the same length.
const NOT_FINITE: [(&str, &str); 2] = [("NaN", "0.0"), ("Infinity", "0.000000")];

#[derive(Clone)]
pub struct Object {
    /// Without white space outside strings.
    text: String,
    members: Vec<(String, Range<usize>)>,
}

/// Why a text is not an object.
pub struct Flaw {
    /// How many lines into the text.
    pub lines_in: u64,
    pub cause: String,
}

impl Object {
    pub fn parse(bytes: &[u8]) -> Result<Self, Flaw> {
        let source = std::str::from_utf8(bytes).map_err(|error| Flaw {
            lines_in: bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count() as u64,
            cause: "it has bytes that are not valid Unicode; save it as UTF-8".into(),
        })?;
        let source = source.trim_end_matches(|c: char| c.is_ascii_whitespace() || c == '\x1a');
        let mut members = members(source).map_err(|error| Flaw {
            lines_in: error.line().saturating_sub(1) as u64,
            cause: match error.is_data() {
                true => cause(&error),
                false => format!("not valid JSON: {} at column {}", cause(&error), error.column()),
            },
        })?;
        let mut text = String::with_capacity(source.len());
        text.push('{');
        for (name, range) in &mut members {
            push_name(&mut text, name);
            let start = text.len();
            for (piece, is_string) in pieces(&source[range.clone()]) {
                match is_string {
                    true => text.push_str(piece),
                    false => text.extend(piece.split_ascii_whitespace()),
                }
            }
            *range = start..text.len();
        }
        text.push('}');
        Ok(Self { text, members })
    }

    pub fn new() -> Self {
        Self { text: "{}".into(), members: Vec::new() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Roughly the bytes that it occupies.
    pub fn memory(&self) -> usize {
        self.text.capacity() + 96 * self.members.len()
    }

    /// Names, with their values as JSON.
    pub fn members(&self) -> impl Iterator<Item = (&str, &str)> {
        self.members.iter().map(|(name, range)| (name.as_str(), &self.text[range.clone()]))
    }

    /// A value as JSON. Null counts as absent.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.members().find(|member| member.0 == name).map(|member| member.1).filter(|json| *json != "null")
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let parse = |json| serde_json::from_str(json).map_err(|error| format!("{name:?}: {}", cause(&error)));
        self.raw(name).map(parse).transpose()
    }

    /// A string in which half a surrogate pair, as a model may end its output with, is replaced.
    pub fn string(&self, name: &str) -> Result<Option<String>, String> {
        let parse = |json: &str| match json.starts_with('"') {
            true => lossy_string(json),
            false => Err(format!("{name:?} must be a string")),
        };
        self.raw(name).map(parse).transpose()
    }

    /// A copy without the members of these names.
    pub fn without(&self, names: &[&str]) -> Self {
        let kept = self.members().filter(|(name, _)| !names.contains(name));
        kept.fold(Self::new(), |object, (name, json)| object.with_raw(name, json))
    }

    /// Adds a member that is not there yet.
    pub fn with(self, name: &str, value: impl Serialize) -> Self {
        self.with_raw(name, &serde_json::to_string(&value).expect("only plain data is added"))
    }

    pub fn with_raw(mut self, name: &str, json: &str) -> Self {
        self.text.pop();
        push_name(&mut self.text, name);
        self.members.push((name.into(), self.text.len()..self.text.len() + json.len()));
        self.text.extend([json, "}"]);
        self
    }
}

/// A JSON string in which half a surrogate pair is replaced.
pub fn lossy_string(json: &str) -> Result<String, String> {
    serde_json::Deserializer::from_str(json).deserialize_bytes(Lossy).map_err(|error| cause(&error))
}

fn push_name(text: &mut String, name: &str) {
    if text.len() > 1 {
        text.push(',');
    }
    text.push_str(&serde_json::Value::from(name).to_string());
    text.push(':');
}

/// An error's words without its position, which is not the position in the user's file.
pub fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let words = text.rsplit_once(" at line ").map_or(text.as_str(), |(words, _)| words);
    match words.char_indices().nth(600) {
        Some((cut, _)) => format!("{}...", &words[..cut]),
        None => words.into(),
    }
}

/// Cuts JSON into its strings (true) and what lies between them (false).
fn pieces(mut rest: &str) -> impl Iterator<Item = (&str, bool)> {
    std::iter::from_fn(move || {
        let is_string = *rest.as_bytes().first()? == b'"';
        let mut escaped = false;
        let closes = |byte: u8| {
            let closes = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            closes
        };
        let end = match is_string {
            true => rest.bytes().skip(1).position(closes).map(|inner| inner + 2),
            false => rest.find('"'),
        };
        let piece;
        (piece, rest) = rest.split_at(end.unwrap_or(rest.len()));
        Some((piece, is_string))
    })
}

fn members(source: &str) -> serde_json::Result<Vec<(String, Range<usize>)>> {
    let mut strict = Cow::Borrowed(source);
    for (word, stand_in) in NOT_FINITE.into_iter().filter(|(word, _)| source.contains(word)) {
        let mend = |(piece, is_string): (&str, bool)| match is_string {
            true => piece.to_owned(),
            false => piece.replace(word, stand_in),
        };
        strict = Cow::Owned(pieces(&strict).map(mend).collect());
    }
    let mut deserializer = serde_json::Deserializer::from_str(&strict);
    let members = deserializer.deserialize_map(Members { base: strict.as_ptr().addr() })?;
    deserializer.end()?;
    Ok(members)
}

struct Members {
    base: usize,
}

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, Range<usize>)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        let mut seen = HashSet::new();
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format_args!("the field {name:?} appears twice")));
            }
            let start = value.get().as_ptr().addr() - self.base;
            members.push((name, start..start + value.get().len()));
        }
        Ok(members)
    }
}

struct Lossy;

impl Visitor<'_> for Lossy {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
