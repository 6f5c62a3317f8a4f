//! From a Dockerfile's text to its instructions, by BuildKit's rules for comments, continued lines and heredocs.

use anyhow::{Result, bail, ensure};

use super::words::split;

const DIRECTIVES: [&str; 3] = ["syntax", "escape", "check"];

#[derive(Clone, Debug, Default)]
pub struct Line {
    /// Of the first line of the text.
    pub number: usize,
    /// In capitals.
    pub keyword: String,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
    pub escape: char,
}

#[derive(Clone, Debug, Default)]
pub struct Heredoc {
    /// As it stands in the instruction, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    /// Variables are replaced unless the name is quoted.
    pub expands: bool,
    pub body: String,
}

impl Line {
    /// The instruction, short enough for a line of progress.
    pub fn summary(&self) -> String {
        let words: Vec<_> = [self.keyword.as_str()].into_iter().chain(self.rest.split_whitespace()).collect();
        let text = words.join(" ").replace(char::is_control, " ");
        if text.chars().count() > 160 { format!("{text:.157}...") } else { text }
    }
}

pub fn read(text: &str) -> Result<Vec<Line>> {
    let text = text.trim_start_matches('\u{feff}');
    let escape = directives(text)?;
    let is_skipped = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let mut lines = (1..).zip(text.lines());
    let mut read = Vec::new();
    while let Some((number, mut part)) = lines.find(|(_, line)| !is_skipped(line)) {
        let mut whole = String::new();
        loop {
            let continued = part
                .trim_end_matches([' ', '\t'])
                .strip_suffix(escape)
                .filter(|rest| !rest.ends_with(escape));
            whole += continued.unwrap_or(part);
            match continued.and_then(|_| lines.find(|(_, line)| !is_skipped(line))) {
                Some((_, next)) => part = next,
                None => break,
            }
        }
        let (keyword, rest) = first_word(&whole);
        let keyword = keyword.to_ascii_uppercase();
        let rest = rest.to_owned();
        let acting =
            if keyword == "ONBUILD" { first_word(&rest).0.to_ascii_uppercase() } else { keyword.clone() };
        let mut heredocs =
            if ["RUN", "COPY", "ADD"].contains(&acting.as_str()) { markers(&rest) } else { Vec::new() };
        for heredoc in &mut heredocs {
            loop {
                let Some((_, line)) = lines.next() else {
                    bail!("line {number}: no line ends the heredoc {}", heredoc.name);
                };
                let line = if heredoc.marker.contains("<<-") { line.trim_start_matches('\t') } else { line };
                if line == heredoc.name {
                    break;
                }
                heredoc.body.extend([line, "\n"]);
            }
        }
        read.push(Line { number, keyword, rest, heredocs, escape });
    }
    Ok(read)
}

/// That word, and the rest without the spaces around it.
pub fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Reads the comments at the very top. Returns the escape character.
fn directives(text: &str) -> Result<char> {
    let mut escape = '\\';
    for (number, line) in (1..).zip(text.lines()) {
        let pair = line.trim().strip_prefix('#').and_then(|comment| comment.split_once('='));
        let pair = pair.map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim()));
        let Some((key, value)) = pair.filter(|(key, _)| DIRECTIVES.contains(&key.as_str())) else { break };
        if key == "escape" {
            ensure!(["\\", "`"].contains(&value), "line {number}: the escape character must be \\ or `");
            escape = value.chars().next().unwrap_or(escape);
        }
        ensure!(
            key != "syntax" || value.contains("docker/dockerfile"),
            "line {number}: the syntax {value} is not supported"
        );
    }
    Ok(escape)
}

/// The heredocs that an instruction opens, still without their bodies.
fn markers(rest: &str) -> Vec<Heredoc> {
    let mut words = split(rest, '\\').into_iter();
    let mut found = Vec::new();
    // Within `$(( ))` it is a shift.
    let mut is_arithmetic = false;
    while let Some(word) = words.next() {
        is_arithmetic = (is_arithmetic || word.contains("((")) && !word.contains("))");
        let after = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        let Some(name) = after.filter(|_| !is_arithmetic).map(|name| name.strip_prefix('-').unwrap_or(name))
        else {
            continue;
        };
        let (marker, name) = match name {
            "" => words.next().map_or((String::new(), ""), |name| (format!("{word} {name}"), name)),
            _ => (word.into(), name),
        };
        let name = name.split([';', '>', '|', '&', ')']).next().unwrap_or_default();
        let bare = name.replace(['"', '\'', '\\'], "");
        if !bare.is_empty() && !bare.contains('<') {
            found.push(Heredoc { marker, expands: bare == name, name: bare, body: String::new() });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_empty_lines_do_not_end_an_instruction() {
        let lines = read("# escape=`\r\n\r\nrun a `  \r\n # no\r\n\r\n b\\\r\nUSER c").unwrap();
        let seen: Vec<_> =
            lines.iter().map(|line| (line.number, line.keyword.as_str(), line.rest.as_str())).collect();
        assert_eq!(seen, [(3, "RUN", "a  b\\"), (7, "USER", "c")]);
    }

    #[test]
    fn heredocs_are_told_from_what_looks_like_them() {
        let names =
            |rest| markers(rest).into_iter().map(|each| (each.name, each.expands)).collect::<Vec<_>>();
        assert_eq!(
            names("cat <<A >a; cat 3<<-'B' && cat << \"C\""),
            [("A".into(), true), ("B".into(), false), ("C".into(), false)]
        );
        assert_eq!(names("echo '<<A' \"a <<B\" $(( 1 << 2 )) <<<word"), []);
    }
}
