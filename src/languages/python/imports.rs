//! The imports that Python source declares, and lists of blocked and allowed ones. This is guidance for whoever
//! wrote the code, and no security decision: `__import__` gets past it.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use regex::Captures;

use crate::languages::scan::pattern;
use crate::protocol::ImportLists;

/// These bound the memory that reading a program takes. One with more names gets no package imported ahead.
pub const MAX_NAMES: usize = 10_000;
pub const MAX_MODULE_BYTES: usize = 128;

/// One name of an import statement. Statements in text count too, since programs execute text.
pub struct Import<'a> {
    pub module: &'a str,
    /// What `from` takes from the module.
    pub taken: Option<&'a str>,
    pub alias: Option<&'a str>,
    pub position: usize,
    /// Otherwise it may run later than what follows it.
    pub is_at_top: bool,
}

impl<'a> Import<'a> {
    pub fn package(&self) -> &'a str {
        self.module.split('.').next().unwrap_or_default()
    }

    /// The module that it may load, beside that module's packages.
    pub fn target(&self) -> String {
        self.taken.map_or(self.module.into(), |name| format!("{}.{name}", self.module))
    }

    /// The name that it binds, and what that stands for.
    pub fn binding(&self) -> (&'a str, String) {
        match self.alias.or(self.taken) {
            Some(name) => (name, self.target()),
            None => (self.package(), self.package().into()),
        }
    }
}

pub fn scan(code: &str) -> Vec<Import<'_>> {
    let statement = pattern!(concat!(
        r#"(?m)(^|[;:]|""")([ \t]*)"#,
        r"(?:import[ \t]+([^\n;#]+)|from[ \t]+([^\s.][^\s]*)[ \t]+import[ \t]*(\([^()]*|[^\n;#]*))"
    ));
    let mut imports = Vec::new();
    let mut line_is_at_top = (0, true);
    for found in statement.captures_iter(code) {
        let text = |group| found.get(group).map_or("", |part| part.as_str());
        let mut position = found.get(0).map_or(0, |all| all.start());
        let is_at_top = match text(1) {
            ";" => line_is_at_top.1 && line_is_at_top.0 == position,
            ":" => false,
            _ => text(2).is_empty(),
        };
        line_is_at_top = (found.get(0).map_or(0, |all| all.end()), is_at_top);
        let from = found.get(4).map(|module| module.as_str());
        for item in text(if from.is_some() { 5 } else { 3 }).split([',', '(']) {
            if imports.len() == MAX_NAMES {
                return imports;
            }
            let mut words = item.split_whitespace();
            let name = words.next().and_then(|word| word.split(['"', '\'']).next()).unwrap_or_default();
            let (module, taken) = from.map_or((name, None), |module| (module, Some(name)));
            if !name.is_empty() && module.len() + name.len() <= MAX_MODULE_BYTES {
                imports.push(Import { module, taken, alias: words.nth(1), position, is_at_top });
            }
            position += item.len();
        }
    }
    imports
}

/// `code` without its comments and text, with continued lines joined and each line ended by LF.
///
/// Text may lack its closing mark, or every opening mark without one would start a search to the end.
fn statements(code: &str) -> Cow<'_, str> {
    let noise = pattern!(concat!(
        r#"(?s)#[^\r\n]*|"""(?:\\.|[^\\])*?(?:"""|\\?\z)|'''(?:\\.|[^\\])*?(?:'''|\\?\z)"#,
        r#"|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|\\\r?\n|\r\n?|[\u{feff}\f]"#
    ));
    noise.replace_all(code, |found: &Captures| if found[0].starts_with('\r') { "\n" } else { " " })
}

/// The modules that `code` imports by absolute name, wherever the statement stands.
pub fn declared(code: &str) -> BTreeSet<String> {
    scan(&statements(code)).iter().map(|import| import.module.into()).collect()
}

/// Whether `module`, or a package that it is in, is listed.
fn among(list: &HashSet<&str>, module: &str) -> bool {
    list.contains(module) || module.match_indices('.').any(|(end, _)| list.contains(&module[..end]))
}

/// The first import that `lists` rule out. `given` holds the top-level names of the request's files.
pub fn first_offence(lists: &ImportLists, code: &str, given: &HashSet<&str>) -> Option<String> {
    fn set(list: &[String]) -> HashSet<&str> {
        list.iter().map(String::as_str).collect()
    }
    let blocked = set(&lists.blocked);
    let allowed = lists.allowed.as_deref().map(set);
    scan(&statements(code)).iter().find_map(|import| {
        // A name that is taken from a package may be a module itself.
        let target = import.target();
        let package = import.package();
        let is_unlisted = allowed.as_ref().is_some_and(|allowed| {
            !(among(allowed, &target) || package == "__future__" || given.contains(package))
        });
        if is_unlisted || among(&blocked, import.module) {
            return Some(import.module.into());
        }
        blocked.contains(target.as_str()).then_some(target)
    })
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
