//! The imports that Python source declares, and lists of blocked and allowed ones. This is guidance for whoever
//! wrote the code, and no security decision: `__import__` gets past it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::protocol::ImportLists;

/// Text and comments, so that they can be passed over; a continued line; then words and single signs.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let skipped = r#"#[^\r\n]*|"""(?:\\.|[^\\])*?"""|'''(?:\\.|[^\\])*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\\\r?\n"#;
    Regex::new(&format!(r"(?s){skipped}|\w+|[\r\n]|\S")).expect("the pattern is valid")
});

/// A module, and the names taken from it with `from`.
struct Import<'a> {
    module: String,
    names: Vec<&'a str>,
}

fn scan(code: &str) -> Vec<Import<'_>> {
    let tokens = TOKEN.find_iter(code).map(|token| token.as_str());
    let mut tokens = tokens.filter(|token| !token.starts_with(['#', '\\'])).peekable();
    let is_word = |token: &str| token.starts_with(|c: char| c.is_alphabetic() || c == '_');
    let (mut imports, mut from) = (Vec::new(), None::<String>);
    while let Some(token) = tokens.next() {
        match (token, &mut from) {
            ("from", _) => from = Some(String::new()),
            ("import", _) => {
                let bracketed = tokens.next_if_eq(&"(").is_some();
                let in_list = |token: &&str| {
                    is_word(token)
                        || [".", ","].contains(token)
                        || (bracketed && ["\n", "\r"].contains(token))
                };
                let list: Vec<&str> = std::iter::from_fn(|| tokens.next_if(in_list))
                    .filter(|token| !token.trim().is_empty())
                    .collect();
                let items = list
                    .split(|token| *token == ",")
                    .filter_map(|item| item.split(|token| *token == "as").next());
                match from.take() {
                    Some(module) => {
                        imports.push(Import { module, names: items.flatten().copied().collect() })
                    }
                    None => {
                        imports.extend(items.map(|item| Import { module: item.concat(), names: Vec::new() }))
                    }
                }
            }
            (_, Some(module)) if is_word(token) || token == "." => module.push_str(token),
            // It was `yield from` or `raise ... from`.
            _ => from = None,
        }
    }
    imports.retain(|import| is_word(&import.module));
    imports
}

/// The modules that `code` imports by absolute name, wherever the statement stands.
pub fn declared(code: &str) -> BTreeSet<String> {
    scan(code).into_iter().map(|import| import.module).collect()
}

fn is_within(module: &str, package: &str) -> bool {
    module.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl ImportLists {
    pub(crate) fn is_empty(&self) -> bool {
        self.blocked.is_empty() && self.allowed.is_none()
    }

    /// An entry that cannot be a module's name, and so would never match.
    pub(crate) fn misspelt(&self) -> Option<&String> {
        let is_name = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
        self.blocked.iter().chain(self.allowed.iter().flatten()).find(|entry| !entry.split('.').all(is_name))
    }

    /// The first import that the lists rule out. `is_given` says whether a top-level module is one of the request's files.
    pub(crate) fn first_offence(&self, code: &str, is_given: impl Fn(&str) -> bool) -> Option<String> {
        let among = |list: &[String], module: &str| list.iter().any(|entry| is_within(module, entry));
        scan(code).into_iter().find_map(|Import { module, names }| {
            let top = module.split('.').next().unwrap_or_default();
            // A name that is taken from a package may be a module itself.
            let mut inner = names.iter().map(|name| format!("{module}.{name}"));
            let unlisted = self.allowed.as_ref().is_some_and(|allowed| {
                let each_listed = !names.is_empty() && inner.clone().all(|name| among(allowed, &name));
                !(among(allowed, &module) || each_listed || top == "__future__" || is_given(top))
            });
            if unlisted || among(&self.blocked, &module) {
                return Some(module.clone());
            }
            inner.find(|name| among(&self.blocked, name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements_are_found_and_text_is_not() {
        let code = "import a, b.c as d  # import no\r\nif x: import e; from f.g import (h,\n i as j)\n\
                    '''\nimport no\n'''\nprint(\"import no\", 'it\\'s import no')\nfrom . import no\nfrom .no import no\n\
                    def k():\n    yield from no\n    import l, \\\n m\nfrom n import *\nimportant = 1";
        assert_eq!(Vec::from_iter(declared(code)), ["a", "b.c", "e", "f.g", "l", "m", "n"]);
    }
}
