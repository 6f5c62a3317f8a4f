//! Quotes, escapes and variables in an instruction's words.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use super::pattern;

pub type Variables = BTreeMap<String, String>;

/// `ENV A=$A$A` doubles it on every line.
const MAX_WORD_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 32;

/// Splits at spaces that are neither quoted nor escaped. The words keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    let mut start = 0;
    let mut quote = None;
    let mut is_escaped = false;
    for (at, c) in text.char_indices() {
        if std::mem::take(&mut is_escaped) {
            continue;
        }
        match (quote, c) {
            (None | Some('"'), c) if c == escape => is_escaped = true,
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), c) if open == c => quote = None,
            (None, c) if c.is_whitespace() => {
                words.push(&text[start..at]);
                start = at + c.len_utf8();
            }
            _ => {}
        }
    }
    words.push(&text[start..]);
    words.retain(|word| !word.is_empty());
    words
}

/// Replaces variables, and takes away quotes and escapes.
pub fn expand(word: &str, variables: &Variables, escape: char) -> Result<String> {
    Expansion { rest: word.chars().peekable(), variables, escape, has_quotes: true, depth: 0 }.until("", None)
}

/// For a heredoc, in which quotes are text.
pub fn expand_text(text: &str, variables: &Variables) -> Result<String> {
    Expansion { rest: text.chars().peekable(), variables, escape: '\\', has_quotes: false, depth: 0 }
        .until("", None)
}

struct Expansion<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
    has_quotes: bool,
    depth: usize,
}

impl Expansion<'_> {
    /// Stops before one of `ends`, or at the end. `quote` is the one that is open.
    fn until(&mut self, ends: &str, quote: Option<char>) -> Result<String> {
        let mut text = String::new();
        while let Some(c) = self.rest.next_if(|c| !ends.contains(*c)) {
            match c {
                _ if quote == Some('\'') => text.push(c),
                '$' => text += &self.variable()?,
                '"' | '\'' if self.has_quotes && quote.is_none() => {
                    text += &self.until(&c.to_string(), Some(c))?;
                    self.rest.next().with_context(|| format!("a {c} is not closed"))?;
                }
                c if c == self.escape => {
                    let is_bare = self.has_quotes && quote.is_none();
                    let escaped =
                        self.rest.next_if(|next| is_bare || [c, '$'].contains(next) || Some(*next) == quote);
                    text.extend(escaped.or((!is_bare).then_some(c)));
                }
                _ => text.push(c),
            }
            ensure!(text.len() <= MAX_WORD_BYTES, "a word has more than 1 MiB");
        }
        Ok(text)
    }

    /// After a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.rest.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        let value = self.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        self.depth += 1;
        ensure!(!name.is_empty() && self.depth <= MAX_NESTING, "a ${{ is malformed");
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let given = value.clone().filter(|value| !has_colon || !value.is_empty());
        let result = match self.rest.next_if(|c| *c != '}') {
            None => value.unwrap_or_default(),
            Some('-') => given.unwrap_or(self.until("}", None)?),
            Some('+') => given.and(Some(self.until("}", None)?)).unwrap_or_default(),
            Some('?') => {
                let message = self.until("}", None)?;
                given.with_context(|| format!("{name} is not set. {message}"))?
            }
            Some(side @ ('#' | '%')) if !has_colon => self.trim(&value.unwrap_or_default(), side)?,
            Some('/') if !has_colon => self.replace(&value.unwrap_or_default())?,
            Some(other) => {
                bail!("${{{name}{}{other}...}} is not supported", if has_colon { ":" } else { "" })
            }
        };
        self.depth -= 1;
        self.rest.next().context("a ${ is not closed")?;
        Ok(result)
    }

    fn trim(&mut self, value: &str, side: char) -> Result<String> {
        let is_greedy = self.rest.next_if_eq(&side).is_some();
        let pattern = pattern::compile(&self.until("}", None)?, false)?;
        let parts = cuts(value).map(|at| value.split_at(at));
        let matching = parts.map(|(start, end)| if side == '#' { (start, end) } else { (end, start) });
        let left = matching.filter(|(removed, _)| pattern.is_match(removed)).map(|(_, left)| left);
        let left =
            if is_greedy { left.min_by_key(|left| left.len()) } else { left.max_by_key(|left| left.len()) };
        Ok(left.unwrap_or(value).into())
    }

    fn replace(&mut self, value: &str) -> Result<String> {
        let count = if self.rest.next_if_eq(&'/').is_some() { 0 } else { 1 };
        let whole = pattern::compile(&self.until("/}", None)?, false)?;
        self.rest.next_if_eq(&'/');
        let anywhere =
            regex::Regex::new(whole.as_str().replacen('^', "", 1).strip_suffix('$').unwrap_or_default())?;
        Ok(anywhere.replacen(value, count, regex::NoExpand(&self.until("}", None)?)).into())
    }
}

fn cuts(text: &str) -> impl Iterator<Item = usize> {
    text.char_indices().map(|(at, _)| at).chain([text.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_in_dockers_reference() {
        let variables = Variables::from([("s".into(), "foobarbaz".into()), ("empty".into(), String::new())]);
        for (word, wanted) in [
            (r#"$s/${s}_'$s'"$s"\$s"#, "foobarbaz/foobarbaz_$sfoobarbaz$s"),
            (r#""a\"b\n" a\ b $ $none"#, r#"a"b\n a b $ "#),
            ("${empty:-a}${empty-b}${none-${s:+c}}${empty:+d}${empty+e}", "ace"),
            ("${s#f*b} ${s##f*b} ${s%b*} ${s%%b*}", "arbaz az foobar foo"),
            ("${s/ba/fo} ${s//ba/fo}", "fooforbaz fooforfoz"),
        ] {
            assert_eq!(expand(word, &variables, '\\').unwrap(), wanted);
        }
        for word in ["${none:?}", "${s", "'a", "${s:1}", "${}"] {
            assert!(expand(word, &variables, '\\').is_err(), "{word}");
        }
        assert_eq!(expand_text(r#"'$s' "\$s" \n"#, &variables).unwrap(), r#"'foobarbaz' "$s" \n"#);
    }
}
