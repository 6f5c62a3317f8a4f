//! Wildcards, as `COPY`, `.dockerignore` and `${NAME#pattern}` have them.

use anyhow::{Context, Result};
use regex::Regex;

/// Matches a whole text. In a path, only `**` crosses a slash.
pub fn compile(pattern: &str, is_path: bool) -> Result<Regex> {
    let any = if is_path { "[^/]" } else { "." };
    let mut rest = pattern.chars().peekable();
    let mut regex = String::new();
    let literal = |c: char| regex::escape(&c.to_string());
    while let Some(c) = rest.next() {
        match c {
            '*' if rest.next_if_eq(&'*').is_some() => {
                regex += if rest.next_if_eq(&'/').is_some() { "(.*/)?" } else { ".*" }
            }
            '*' => regex.extend([any, "*"]),
            '?' => regex += any,
            '\\' => regex += &literal(rest.next().unwrap_or(c)),
            '[' => {
                regex += if rest.next_if(|c| "^!".contains(*c)).is_some() { "[^" } else { "[" };
                while let Some(c) = rest.next_if(|c| *c != ']') {
                    regex += &if c == '-' {
                        "-".into()
                    } else {
                        literal(if c == '\\' { rest.next().unwrap_or(c) } else { c })
                    };
                }
                regex.extend(rest.next());
            }
            _ => regex += &literal(c),
        }
    }
    Regex::new(&format!("(?s)^{regex}$"))
        .ok()
        .with_context(|| format!("the pattern {pattern:?} is malformed"))
}
