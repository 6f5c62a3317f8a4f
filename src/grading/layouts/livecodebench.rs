//! LiveCodeBench's code generation.

use std::io::Read;

use flate2::read::ZlibDecoder;

use super::cases::{self, Listed};
use crate::grading::problem::{Layout, Problem};
use crate::grading::row::{has, string};
use crate::object::Object;
use crate::protocol::Bytes;

pub const LAYOUT: Layout = Layout {
    name: "livecodebench",
    aliases: &["lcb"],
    fields: r#""question_id", "public_test_cases", "private_test_cases", "metadata""#,
    ids: &["question_id"],
    heeds: &[],
    recognises: |row| has(row, &["public_test_cases", "private_test_cases"]),
    read,
};

const MOST_UNPACKED_BYTES: u64 = 1 << 30;

fn read(row: &Object) -> Result<Problem, String> {
    let list = |name| unpacked(row.raw(name).unwrap_or("[]")).map_err(|cause| format!("{name:?}: {cause}"));
    let public = list("public_test_cases")?;
    let private = list("private_test_cases")?;
    let mut tests = cases::listed(&public)?;
    tests.extend(cases::listed(&private)?);
    let function = row.raw("metadata").and_then(cases::function_in_metadata);
    if function.is_none() && tests.iter().any(Listed::is_call) {
        return Err("its \"metadata\" has no \"func_name\"".into());
    }
    Problem::or_unusable(cases::as_livecodebench(&tests, function), cases::LIVECODEBENCH_RULE)
}

/// The JSON of a list of tests, which may be in a string, or there in base64 of zlib of a pickle.
fn unpacked(json: &str) -> Result<String, String> {
    let text = string(json).unwrap_or_else(|| json.into());
    if text.trim().is_empty() || text.trim_start().starts_with(['[', '{']) {
        return Ok(if text.trim().is_empty() { "[]".into() } else { text });
    }
    let packed = Bytes::from_base64(&text).map_err(|_| "it is neither JSON nor base64")?;
    drop(text);
    let mut pickle = Vec::new();
    let read = ZlibDecoder::new(&packed.0[..]).take(MOST_UNPACKED_BYTES).read_to_end(&mut pickle);
    read.map_err(|error| error.to_string())?;
    let json = pickled_string(&pickle).ok_or("it is not a pickle of one string of up to 1 GiB")?;
    Ok(String::from_utf8_lossy(json).into())
}

/// A pickle is a program. This reads only the one that builds a single string, and runs nothing.
fn pickled_string(pickle: &[u8]) -> Option<&[u8]> {
    const PROTOCOL: u8 = 0x80;
    const FRAME: u8 = 0x95;
    const MEMOIZE: u8 = 0x94;
    fn unframed(bytes: &[u8]) -> Option<&[u8]> {
        if bytes.first() == Some(&FRAME) { bytes.get(9..) } else { Some(bytes) }
    }
    let [PROTOCOL, _, rest @ ..] = pickle else { return None };
    let (opcode, rest) = unframed(rest)?.split_first()?;
    let length_bytes = match opcode {
        0x8c => 1,
        b'X' => 4,
        0x8d => 8,
        _ => return None,
    };
    let (length, rest) = rest.split_at_checked(length_bytes)?;
    let length = length.iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let (string, rest) = rest.split_at_checked(length)?;
    matches!(unframed(rest)?, [b'.'] | [MEMOIZE, b'.'] | [b'q', _, b'.']).then_some(string)
}
