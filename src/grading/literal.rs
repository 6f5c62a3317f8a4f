//! Data as Python writes it, by `json.dumps` or by `repr`, turned into the wire's plain data.

use std::borrow::Cow;
use std::fmt::Write;

use serde::de::IgnoredAny;

use crate::languages::scan::pattern;

const MAX_DEPTH: usize = 128;

/// Plain data is valid JSON. It has forms of its own for tuples, sets, floats that are not finite, keys that are not
/// strings, and an object whose only key starts with `$`.
pub fn plain_data(text: &str) -> Result<Cow<'_, str>, String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if serde_json::from_str::<IgnoredAny>(text).is_ok() && !pattern!(r#"\{\s*"\$"#).is_match(text) {
        return Ok(text.into());
    }
    let mut parser = Parser { rest: text };
    match parser.value(0) {
        Ok(data) if parser.rest.trim().is_empty() => Ok(data.into()),
        outcome => {
            let cause = outcome.err().unwrap_or("more follows its end");
            let place = text.len() - parser.rest.len();
            Err(format!("it is neither JSON nor a Python literal: {cause}, at byte {place}"))
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
}

type Parsed<T = String> = Result<T, &'static str>;

impl Parser<'_> {
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Parsed {
        if depth > MAX_DEPTH {
            return Err("it is nested too deep");
        }
        if self.take("[") {
            return Ok(format!("[{}]", self.items("]", depth)?.0.join(",")));
        }
        if self.take("(") {
            let (mut items, has_comma) = self.items(")", depth)?;
            return Ok(if items.len() == 1 && !has_comma { items.remove(0) } else { form("tuple", &items) });
        }
        if self.take("{") {
            return self.braces(depth);
        }
        if self.take("set()") {
            return Ok(form("set", &[]));
        }
        match self.rest.chars().next() {
            Some(quote @ ('"' | '\'')) => self.string(quote),
            Some(_) => self.word(),
            None => Err("it ends too early"),
        }
    }

    /// Up to `end`. Also says whether there was a comma.
    fn items(&mut self, end: &str, depth: usize) -> Parsed<(Vec<String>, bool)> {
        let mut items = Vec::new();
        let mut has_comma = false;
        while !self.take(end) {
            items.push(self.value(depth + 1)?);
            has_comma |= self.separator(end)?;
        }
        Ok((items, has_comma))
    }

    fn separator(&mut self, end: &str) -> Parsed<bool> {
        match self.take(",") {
            false if !self.rest.starts_with(end) => Err("a comma or a closing bracket is missing"),
            found => Ok(found),
        }
    }

    fn braces(&mut self, depth: usize) -> Parsed {
        let mut keys = Vec::new();
        let mut values = Vec::new();
        while !self.take("}") {
            keys.push(self.value(depth + 1)?);
            if self.take(":") {
                values.push(self.value(depth + 1)?);
            }
            self.separator("}")?;
        }
        if values.is_empty() && !keys.is_empty() {
            return Ok(form("set", &keys));
        }
        if values.len() != keys.len() {
            return Err("a key has no value");
        }
        let is_object = keys.iter().all(|key| key.starts_with('"'))
            && !matches!(&keys[..], [key] if key.starts_with("\"$"));
        let pair =
            |(key, value)| if is_object { format!("{key}:{value}") } else { format!("[{key},{value}]") };
        let pairs: Vec<_> = keys.into_iter().zip(values).map(pair).collect();
        Ok(if is_object { format!("{{{}}}", pairs.join(",")) } else { form("dict", &pairs) })
    }

    fn word(&mut self) -> Parsed {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        let data = match word {
            "null" | "None" => "null",
            "true" | "True" => "true",
            "false" | "False" => "false",
            "NaN" | "nan" => r#"{"$float":"nan"}"#,
            "Infinity" | "inf" => r#"{"$float":"inf"}"#,
            "-Infinity" | "-inf" => r#"{"$float":"-inf"}"#,
            _ if serde_json::from_str::<IgnoredAny>(word).is_ok() => word,
            _ => return Err("a value is expected"),
        };
        self.rest = rest;
        Ok(data.into())
    }

    fn string(&mut self, quote: char) -> Parsed {
        const UNCLOSED: &str = "a string is not closed";
        let mut json = String::from('"');
        let mut rest = &self.rest[1..];
        loop {
            let plain = rest.find(|c| c == quote || matches!(c, '"' | '\\' | ..' ')).ok_or(UNCLOSED)?;
            json.push_str(&rest[..plain]);
            let mut signs = rest[plain..].chars();
            let mut digits = 0;
            match (signs.next().ok_or(UNCLOSED)?, signs.clone().next()) {
                (end, _) if end == quote => {
                    self.rest = signs.as_str();
                    return Ok(json + "\"");
                }
                ('\\', Some(escaped)) => {
                    signs.next();
                    match escaped {
                        '\'' => json.push('\''),
                        'x' => digits = 2,
                        'u' => digits = 4,
                        'U' => digits = 8,
                        '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' => json.extend(['\\', escaped]),
                        _ => return Err("a string has an unknown escape"),
                    }
                }
                (sign, _) => push_escape(&mut json, sign.into()),
            }
            rest = signs.as_str();
            if digits > 0 {
                let code = rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
                push_escape(&mut json, code.ok_or("a string has a broken escape")?);
                rest = &rest[digits..];
            }
        }
    }
}

/// `code` may be half of a surrogate pair.
fn push_escape(json: &mut String, code: u32) {
    match char::from_u32(code).filter(|_| code > 0xffff) {
        Some(sign) => json.push(sign),
        None => _ = write!(json, "\\u{:04x}", code.min(0xffff)),
    }
}

fn form(name: &str, items: &[String]) -> String {
    format!(r#"{{"${name}":[{}]}}"#, items.join(","))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::plain_data;

    fn read(text: &str) -> Result<Value, String> {
        plain_data(text).map(|data| serde_json::from_str(&data).expect("plain data is JSON"))
    }

    #[test]
    fn literals_and_pythons_json_become_plain_data() {
        let text = r#"{'a': [(1,), (2), {3}, None, -inf], "b": 'it\'s "\x41\U0001f600\n', 'c': {1: True}, 'd': {"$set": NaN}}"#;
        let expected = json!({
            "a": [{"$tuple": [1]}, 2, {"$set": [3]}, null, {"$float": "-inf"}], "b": "it's \"A😀\n",
            "c": {"$dict": [[1, true]]}, "d": {"$dict": [["$set", {"$float": "nan"}]]},
        });
        assert_eq!(read(text), Ok(expected));
        assert!(read(&"(".repeat(100_000)).unwrap_err().contains("too deep"));
    }

    proptest! {
        #[test]
        fn json_keeps_its_meaning_beside_a_literal(words: Vec<(String, i64)>) {
            let value = json!(words);
            prop_assert_eq!(read(&format!("[None, {value}]")), Ok(json!([null, value])));
        }

        #[test]
        fn any_text_gives_json_or_an_error(text in r#"[\[\](){}'":,\\xuU0-9aN$é. -]{0,24}"#) {
            if let Ok(data) = plain_data(&text) {
                prop_assert!(serde_json::from_str::<serde::de::IgnoredAny>(&data).is_ok());
            }
        }
    }
}
