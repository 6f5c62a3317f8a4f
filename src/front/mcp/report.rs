//! A result as a model reads it: short, with the reason for any stop, and nothing about the host.

use std::borrow::Cow;

use rmcp::model::{CallToolResult, ContentBlock};

use super::{display, pictures, terminal};
use crate::client::Error;
use crate::protocol::{ErrorCode, RunResult, Status};

pub const MAX_FILES_NAMED: usize = 20;
pub const SESSION_REPLACED: &str =
    "[state lost] The session had ended, so this ran in a new one, without earlier files and variables.";

pub fn text(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

/// Why nothing ran. Whatever concerns the host goes to standard error, which is the client's log.
pub fn failure(error: &Error) -> CallToolResult {
    use ErrorCode::{Busy, InvalidRequest, TooLarge, UnsupportedLanguage};
    let text = match error {
        Error::Reply(reply) if matches!(reply.code, InvalidRequest | UnsupportedLanguage | TooLarge) => {
            format!("[not run] {}", trim(&reply.message, 1000))
        }
        Error::Reply(reply) if reply.code == Busy => {
            "[not run] The sandbox is busy; try again shortly.".into()
        }
        _ => {
            eprintln!("nscell: {error}");
            "[sandbox failure] The sandbox is unavailable. The code is not at fault.".into()
        }
    };
    CallToolResult::error(vec![ContentBlock::text(text)])
}

/// What became of a call's files.
#[derive(Default)]
pub struct Delivery {
    /// As image content, and then links to the other files.
    pub blocks: Vec<ContentBlock>,
    pub names: Vec<String>,
    pub pictures_left_out: usize,
    /// Their names in the output folder.
    pub saved: Vec<String>,
    /// Each with its reason.
    pub unsaved: Vec<String>,
}

pub fn result(
    result: &RunResult,
    files: Delivery,
    session_replaced: bool,
    max_chars: usize,
) -> CallToolResult {
    let mut lines = Vec::from_iter(session_replaced.then(|| SESSION_REPLACED.to_owned()));
    lines.extend(output(result, max_chars));
    lines.extend(name_list("[files]", &files.names));
    lines.extend(name_list("[saved for the user]", &files.saved));
    lines.extend(name_list("[warning] These were not saved for the user:", &files.unsaved));
    if files.pictures_left_out > 0 {
        let rule = format!("at most {} valid ones are", pictures::MAX_SHOWN);
        lines.push(format!("[warning] {} pictures are not shown: {rule}.", files.pictures_left_out));
    }
    lines.extend(result.warnings.iter().take(5).map(|warning| format!("[warning] {}", trim(warning, 400))));
    let limits: Vec<_> =
        result.limits_hit.iter().map(String::as_str).filter(|name| *name != "output_bytes").collect();
    if result.status != Status::Ok {
        lines.push(format!("[{}] {}", result.status, trim(result.message.as_deref().unwrap_or(""), 1000)));
    } else if !limits.is_empty() {
        lines.push(format!("[warning] The program ran into these limits: {}.", limits.join(", ")));
    }
    if result.state_lost == Some(true) {
        lines
            .push("[state lost] The interpreter's variables and imports are gone; define them again.".into());
    }
    if lines.is_empty() {
        lines.push("[ok] The program printed nothing.".into());
    }
    let content = [ContentBlock::text(lines.join("\n"))].into_iter().chain(files.blocks).collect();
    if result.status == Status::Ok {
        CallToolResult::success(content)
    } else {
        CallToolResult::error(content)
    }
}

fn output(result: &RunResult, max_chars: usize) -> Vec<String> {
    let stdout = terminal::settle(&result.stdout);
    let stderr = terminal::settle(&result.stderr);
    let shown = display::text(result);
    let sections = [
        ("", &*stdout, result.stdout_truncated),
        ("[stderr]\n", &*stderr, result.stderr_truncated),
        ("[display]\n", &*shown, false),
        ("[value]\n", result.value.as_deref().unwrap_or(""), false),
    ];
    let room = shares(sections.map(|(_, text, _)| text.chars().count()), max_chars);
    let mut lines = Vec::new();
    for ((label, text, truncated), most) in sections.into_iter().zip(room) {
        if !text.is_empty() {
            let text = trim(text, most);
            lines.push(format!("{label}{}", text.strip_suffix('\n').unwrap_or(&text)));
        }
        if truncated {
            lines.push("[... the output limit was reached here, and the rest was dropped ...]".into());
        }
    }
    lines
}

pub fn name_list(label: &str, all: &[String]) -> Option<String> {
    let names: Vec<_> = all.iter().take(MAX_FILES_NAMED).map(|name| trim(name, 200)).collect();
    match all.len() - names.len() {
        _ if names.is_empty() => None,
        0 => Some(format!("{label} {}", names.join(", "))),
        more => Some(format!("{label} {} and {more} more", names.join(", "))),
    }
}

/// Divides `total` so that short texts stay whole and long ones split the rest evenly.
fn shares<const N: usize>(mut lengths: [usize; N], mut total: usize) -> [usize; N] {
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    order.sort_by_key(|index| lengths[*index]);
    for (done, index) in order.into_iter().enumerate() {
        lengths[index] = lengths[index].min(total / (N - done));
        total -= lengths[index];
    }
    lengths
}

/// At most `most` characters of `text`, from its two ends, with the cut marked.
fn trim(text: &str, most: usize) -> Cow<'_, str> {
    let length = text.chars().count();
    if length <= most {
        return text.into();
    }
    let head: usize = text.chars().take(most - most / 2).map(char::len_utf8).sum();
    let tail: usize = text.chars().rev().take(most / 2).map(char::len_utf8).sum();
    let head = &text[..head];
    let tail = &text[text.len() - tail..];
    format!("{head}\n[... {} characters cut ...]\n{tail}", length - most).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_keeps_both_ends_and_whole_characters() {
        assert_eq!(trim("αβγδε", 5), "αβγδε");
        assert_eq!(trim("αβγδεζ", 3), "αβ\n[... 3 characters cut ...]\nζ");
        assert_eq!(trim("ab", 0), "\n[... 2 characters cut ...]\n");
    }

    #[test]
    fn a_short_text_is_not_cut_for_a_long_one() {
        assert_eq!(shares([5000, 10, 0], 100), [90, 10, 0]);
        assert_eq!(shares([5000, 700, 10], 100), [45, 45, 10]);
    }
}
