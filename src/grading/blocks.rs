//! The blocks of code in an answer, whose Markdown is seldom tidy.

use super::row::language_name;
use crate::languages::scan::pattern;

#[derive(Default)]
pub struct Block<'a> {
    /// Its language, as the daemon names it.
    pub tag: String,
    pub code: String,
    /// The last line of prose before it.
    pub introduction: &'a str,
}

/// A line that is nothing but a fence and its tag, or that ends in those.
struct Fence<'a> {
    before: &'a str,
    marks: &'a str,
    tag: &'a str,
    after: &'a str,
}

impl<'a> Fence<'a> {
    fn find(line: &'a str) -> Option<Self> {
        if !line.contains("```") && !line.trim_start().starts_with("~~~") {
            return None;
        }
        let (_, [before, marks, tag, after]) =
            pattern!(r"^(.*?)(`{3,}|~{3,})([\w+#-]*)((?:[^`~][^`]*)?)$").captures(line)?.extract();
        // Some models leave a space before the tag.
        let is_tag =
            tag.is_empty() && crate::languages::builtin::builtin_name(&after.trim().to_lowercase()).is_some();
        let (tag, after) = if is_tag { (after.trim(), "") } else { (tag, after) };
        Some(Self { before, marks, tag, after })
    }

    fn starts_line(&self) -> bool {
        self.before.trim().is_empty()
    }

    /// After other text, a fence opens a block only if nothing but its tag follows.
    fn opens(&self) -> bool {
        self.before.matches("```").count().is_multiple_of(2)
            && (self.starts_line() || self.after.trim().is_empty())
    }

    fn closes(&self, opening: &str) -> bool {
        let is_last = self.after.trim().is_empty() || self.after.trim_start().starts_with('<');
        let is_remark = pattern!(r"^\s*(?:#|//|\*)").is_match(self.before) || self.before.contains("```");
        self.marks.starts_with(opening)
            && (self.starts_line() || is_last && self.tag.is_empty() && !is_remark)
    }
}

/// Whether a line is more likely code than prose.
pub fn is_code(line: &str) -> bool {
    pattern!(concat!(
        r"^(?:(?:async )?def \w+|class \w+.*[:{]|import [\w.({*]|from [\w.]+ import |#include|#!/|@\w|package \w|using \w",
        r#"|(?:func|fn|function|public|static|const|let|var|use|int|void) .*[=({;]|"""|'''"#,
        r"|(?:for|while|if|with|try)\b.*:|[\w.\[\], *()]+ ?[-+]?= ?\S|[\w.]+[(\[].*[(),;\]]\s*(?:#.*)?$|\s+return\b",
        r"|(?:    |\t)\s*[\w#\[(])"
    ))
    .is_match(line)
}

/// The first line that is neither blank nor a remark.
pub fn first_line(text: &str) -> &str {
    let is_remark = |line: &str| pattern!(r"^\s*(?:#(?:[\s#]|$)|//)").is_match(line);
    text.lines().find(|line| !line.trim().is_empty() && !is_remark(line)).unwrap_or_default()
}

/// Which of `lines` begin inside a string of many lines, as Python has them. One that is never closed is none.
fn lines_in_strings(lines: &[&str], mut visit: impl FnMut(usize, bool) -> bool) {
    let mut open: Option<(&str, usize)> = None;
    let tokens = pattern!(r#""""|'''|\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*"#);
    for (number, line) in lines.iter().enumerate() {
        if !visit(number, open.is_some()) {
            return;
        }
        let mut at = 0;
        loop {
            let next = match open {
                Some((quotes, _)) => line[at..].find(quotes).map(|start| (at + start + 3, quotes)),
                None => tokens.find_at(line, at).map(|token| (token.end(), token.as_str())),
            };
            let Some((end, token)) = next else { break };
            if token == "\"\"\"" || token == "'''" {
                open = open.is_none().then_some((token, number));
            }
            at = end;
        }
    }
}

/// The number of the line that ends a block which starts with `lines`.
fn end_of_block(lines: &[&str], opening: &str, heeds_strings: &mut bool) -> usize {
    let mut first = None;
    let mut end = None;
    let mut is_open = false;
    lines_in_strings(lines, |number, is_in_string| {
        is_open = is_in_string && *heeds_strings;
        if Fence::find(lines[number]).is_some_and(|fence| fence.closes(opening)) {
            first = first.or(Some(number));
            let closes_string = ["\"\"\"", "'''"].iter().any(|quotes| lines[number].contains(quotes));
            let opens_string =
                closes_string && !is_open && lines[number].matches(['"', '\'']).count() % 2 == 1;
            end = (!opens_string && (!is_open || closes_string && lines[number].ends_with('`')))
                .then_some(number);
        }
        end.is_none()
    });
    // The rest has a string that never ends, which need not be found again for every block.
    *heeds_strings &= end.is_some() || !is_open;
    end.or(first.filter(|_| is_open)).unwrap_or(lines.len())
}

/// A block that is cut off runs to the end. An answer that begins with code is in a block that its prompt opened.
pub fn find(answer: &str) -> Vec<Block<'_>> {
    let lines: Vec<&str> = answer.lines().collect();
    let mut blocks = Vec::new();
    let mut at = 0;
    let mut introduction = "";
    let mut heeds_strings = true;
    let first = first_line(answer);
    let mut begins_with_code = is_code(first)
        && Fence::find(first)
            .filter(Fence::opens)
            .is_none_or(|fence| fence.closes("```") && !fence.starts_line());
    while at < lines.len() {
        let fence = match Fence::find(lines[at]).filter(Fence::opens) {
            _ if std::mem::take(&mut begins_with_code) => {
                Fence { before: "", marks: "```", tag: "", after: "" }
            }
            Some(fence) => {
                at += 1;
                fence
            }
            None => {
                introduction = Some(lines[at].trim()).filter(|line| !line.is_empty()).unwrap_or(introduction);
                blocks.extend(inline_block(lines[at]));
                at += 1;
                continue;
            }
        };
        let end = at + end_of_block(&lines[at..], fence.marks, &mut heeds_strings);
        let closing = lines.get(end).and_then(|line| Fence::find(line));
        let margin = if fence.starts_line() { fence.before } else { "" };
        let last = closing.as_ref().filter(|fence| !fence.starts_line()).map(|fence| fence.before);
        let body = lines[at..end].iter().copied().chain(last);
        let code: String = body.flat_map(|line| [line.strip_prefix(margin).unwrap_or(line), "\n"]).collect();
        let told = if fence.starts_line() { introduction } else { fence.before };
        blocks.push(Block { tag: language_name(fence.tag), code, introduction: told });
        // A fence that names a language opens the next block, though this one was never closed.
        let opens_next = closing.is_some_and(|fence| {
            crate::languages::builtin::builtin_name(&fence.tag.to_lowercase()).is_some()
        });
        (at, introduction) = (end + usize::from(!opens_next), "");
    }
    blocks.retain(|block| !block.code.trim().is_empty());
    blocks
}

/// A line that is a whole block, tag and all.
fn inline_block(line: &str) -> Option<Block<'_>> {
    let (_, [tag, code]) = pattern!(r"^\s*```(python3?) (.+)```\s*$").captures(line)?.extract();
    Some(Block { tag: language_name(tag), code: format!("{code}\n"), introduction: "" })
}
