//! Output as a terminal would leave it, so that a progress bar reaches a model as its last state.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

static CONTROL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]|[\r\n\x08]|\z").expect("the pattern is valid"));

/// Text after a carriage return replaces its line. The cursor may move up; colours and the like are dropped.
pub fn settle(text: &str) -> Cow<'_, str> {
    if !text.contains(['\r', '\x1b', '\x08']) {
        return text.into();
    }
    let mut lines = vec![String::new()];
    let mut row = 0;
    let mut at_start = false;
    let mut done = 0;
    for control in CONTROL.find_iter(text) {
        if control.start() > done {
            if std::mem::take(&mut at_start) {
                lines[row].clear();
            }
            lines[row].push_str(&text[done..control.start()]);
        }
        done = control.end();
        match control.as_str() {
            "\r" => at_start = true,
            "\x08" => drop(lines[row].pop()),
            "\n" => {
                (row, at_start) = (row + 1, true);
                lines.resize(lines.len().max(row + 1), String::new());
            }
            up if up.ends_with('A') => {
                (row, at_start) = (row.saturating_sub(up[2..up.len() - 1].parse().unwrap_or(1)), true);
            }
            _ => {}
        }
    }
    lines.join("\n").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_overwritten_is_lost() {
        assert_eq!(settle("a\r\n\r 10%\r100%\r\nb\x08c\r"), "a\n100%\nc");
        assert_eq!(settle("\x1b[31mred\x1b[0m\n"), "red\n");
        assert_eq!(settle("\router 0\n\rinner 0\x1b[A\router 1\n\rinner 1\x1b[9A"), "outer 1\ninner 1");
    }
}
