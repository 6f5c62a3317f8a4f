//! Tells a model's answer from the reasoning before it, and from the marks around it.

use crate::languages::scan::pattern;

/// What follows the reasoning. There is nothing if the reply was cut off while the model was thinking.
///
/// The opening tag is often in the prompt. `starts_inside` says that this is known to be so.
pub fn answer(reply: &str, starts_inside: bool) -> Option<&str> {
    let tags = pattern!(concat!(
        r"(?<end></(?:think|thinking|thought|reasoning|seed:think)>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>",
        r"|<\|channel\|>final<\|message\|>)",
        r"|<(?:think|thinking|thought|reasoning|seed:think)>|\[THINK\]|◁think▷|<\|begin_of_thought\|>",
        r"|<\|channel\|>analysis<\|message\|>"
    ));
    let mut start = 0;
    let mut is_inside = starts_inside;
    let mut place = Cursor::default();
    for found in tags.captures_iter(reply) {
        let tag = found.get_match();
        place.advance(reply, tag.start());
        if place.is_quoted(reply, tag.end(), is_inside) {
            continue;
        }
        if found.name("end").is_some() {
            (start, is_inside, place) =
                (tag.end(), false, Cursor { at: tag.end(), line_start: tag.end(), ..Cursor::default() });
        } else {
            // A tag in the middle of a sentence is only being talked about.
            is_inside |= place.line(reply).trim().is_empty() || place.line(reply).trim_end().ends_with('>');
        }
    }
    (!is_inside).then(|| without_marks(&reply[start..]))
}

/// What lies before a place in a reply.
#[derive(Default)]
struct Cursor {
    at: usize,
    line_start: usize,
    /// Whether the last fence opened a block, as far as a tag after it tells.
    is_in_block: bool,
    /// Whether a Python string of many lines is open.
    is_in_text: bool,
}

impl Cursor {
    fn advance(&mut self, reply: &str, to: usize) {
        let passed = &reply[self.at..to];
        self.line_start = passed.rfind('\n').map_or(self.line_start, |end| self.at + end + 1);
        for mark in pattern!(r#"(?m)^ *```+\w+|```+|"""|'''"#).find_iter(passed).map(|found| found.as_str()) {
            match mark.contains('`') {
                true => (self.is_in_block, self.is_in_text) = (!mark.ends_with('`'), false),
                false => self.is_in_text ^= true,
            }
        }
        self.at = to;
    }

    /// The end of the line so far. Its bound keeps a reply of nothing but tags from taking long.
    fn line<'a>(&self, reply: &'a str) -> &'a str {
        let start = (self.line_start.max(self.at.saturating_sub(200))..=self.at)
            .find(|at| reply.is_char_boundary(*at));
        &reply[start.unwrap_or(self.at)..self.at]
    }

    /// Whether the tag that starts here is part of some code: a solution may well be about such tags.
    fn is_quoted(&self, reply: &str, end: usize, is_thinking: bool) -> bool {
        let before = self.line(reply);
        let after: String = reply[end..].chars().take(200).take_while(|c| *c != '\n').collect();
        let before_fences = before.replace("```", "");
        let after_fences = after.split("```").next().unwrap_or_default();
        let encloses = |quote| before_fences.matches(quote).count() % 2 == 1 && after_fences.contains(quote);
        let opens_string =
            pattern!(r"(?:^|[\s(\[{=,+:])[rbf]?'[^']*$").is_match(before) && after.contains('\'');
        let is_comment =
            self.is_in_block && pattern!(r"(?:^|\s)(?:#|//)").is_match(before) && !after.contains("```");
        encloses('"')
            || encloses('`')
            || opens_string
            || !is_thinking && (is_comment || self.is_in_block && self.is_in_text)
    }
}

/// Without the tags that some models put around an answer, and the tokens that end their turn.
fn without_marks(answer: &str) -> &str {
    let opening = pattern!(r"(?m)(?:^[ \t]*|\s)(?:<answer>|<\|begin_of_solution\|>)");
    let closing = pattern!(concat!(
        r"(?:\s*(?:</answer>|<\|end_of_solution\|>|<\|(?:im_end|endoftext|eot_id|end|return|end_of_text)\|>|</s>",
        r"|<end_of_turn>|<eos>|<｜end▁of▁sentence｜>|<pad>))+\s*\z"
    ));
    let answer = closing.find(answer).map_or(answer, |end| &answer[..end.start()]);
    match opening.find(answer).filter(|tag| !pattern!(r#"["']|```"#).is_match(&answer[..tag.start()])) {
        Some(tag) => &answer[tag.end()..],
        None => answer,
    }
}
