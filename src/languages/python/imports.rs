//! The imports that Python source declares, and lists of blocked and allowed ones. This is guidance for whoever
//! wrote the code, and no security decision: `__import__` gets past it.

use std::collections::{BTreeSet, HashMap, HashSet};

use regex::Captures;

use crate::languages::scan::pattern;
use crate::protocol::ImportLists;

/// No file could hold a module with a longer name.
const MAX_PATH_BYTES: usize = 1024;
/// These bound the memory that choosing a zygote takes. A program with more names gets no package imported ahead.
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

/// The imports that the choice of a zygote goes by.
pub fn scan(code: &str) -> Vec<Import<'_>> {
    let is_short =
        |import: &Import| import.module.len() + import.taken.map_or(0, str::len) <= MAX_MODULE_BYTES;
    each(code).filter(is_short).take(MAX_NAMES).collect()
}

fn each(code: &str) -> impl Iterator<Item = Import<'_>> {
    let statement = pattern!(concat!(
        r#"(?m)(^|[;:]|""")([ \t]*)"#,
        r"(?:import[ \t]+([^\n;#]+)|from[ \t]+([^\s.][^\s]*)[ \t]+import[ \t]*(\([^()]*|[^\n;#]*))"
    ));
    let mut line_is_at_top = (0, true);
    let imports = statement.captures_iter(code).flat_map(move |found| {
        let text = |group| found.get(group).map_or("", |part| part.as_str());
        let mut next = found.get(0).map_or(0, |all| all.start());
        let is_at_top = match text(1) {
            ";" => line_is_at_top.1 && line_is_at_top.0 == next,
            ":" => false,
            _ => text(2).is_empty(),
        };
        line_is_at_top = (found.get(0).map_or(0, |all| all.end()), is_at_top);
        let from = found.get(4).map(|module| module.as_str());
        text(if from.is_some() { 5 } else { 3 }).split([',', '(']).filter_map(move |item| {
            let position = next;
            next += item.len();
            let mut words = item.split_whitespace();
            let name = words.next()?.split(['"', '\'']).next().filter(|name| !name.is_empty())?;
            let (module, taken) = from.map_or((name, None), |module| (module, Some(name)));
            Some(Import { module, taken, alias: words.nth(1), position, is_at_top })
        })
    });
    imports.filter(|import| import.module.len() <= MAX_PATH_BYTES)
}

/// `code` without its comments and text, with continued lines and dotted names joined and each line ended by LF.
///
/// Text may lack its closing mark, or every opening mark without one would start a search to the end.
fn statements(code: &str) -> String {
    let noise = pattern!(concat!(
        r#"(?s)#[^\r\n]*|"""(?:\\.|[^\\])*?(?:"""|\\?\z)|'''(?:\\.|[^\\])*?(?:'''|\\?\z)"#,
        r#"|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|\\\r?\n|\r\n?|[\u{feff}\f]"#
    ));
    let code =
        noise.replace_all(code, |found: &Captures| if found[0].starts_with('\r') { "\n" } else { " " });
    pattern!(r"[ \t]+\.[ \t]*|\.[ \t]+").replace_all(&code, ".").into()
}

/// The modules that `code` imports by absolute name, wherever the statement stands: the first `most` in the alphabet.
pub fn declared(code: &str, most: usize) -> BTreeSet<String> {
    let mut declared = BTreeSet::new();
    let mut last = "";
    for Import { module, .. } in each(&statements(code)) {
        // One statement can take many names from a module with a long name.
        if !std::ptr::eq(last, module) {
            declared.insert(module.into());
        }
        if declared.len() > most {
            declared.pop_last();
        }
        last = module;
    }
    declared
}

/// A list of modules: for each package, those in it. The top has an empty name.
struct List<'a>(HashMap<&'a str, HashSet<&'a str>>);

/// What a list says of one module.
#[derive(Clone, Copy)]
struct Listing<'a> {
    /// It is listed, or a package that it is in.
    is_listed: bool,
    /// A name that is taken from a package may be a module itself.
    members: Option<&'a HashSet<&'a str>>,
}

impl<'a> List<'a> {
    fn new(modules: &'a [String]) -> Self {
        let mut packages = HashMap::<_, HashSet<_>>::new();
        for (package, name) in modules.iter().map(|module| split_last(module)) {
            packages.entry(package).or_default().insert(name);
        }
        Self(packages)
    }

    fn look_up(&self, module: &str) -> Listing<'_> {
        let ends = module.match_indices('.').map(|(end, _)| end).chain([module.len()]);
        let mut parts = ends.map(|end| split_last(&module[..end]));
        let is_listed = parts.any(|(package, name)| self.0.get(package).is_some_and(|it| it.contains(name)));
        Listing { is_listed, members: self.0.get(module) }
    }
}

impl Listing<'_> {
    fn has(self, import: &Import) -> bool {
        self.members.zip(import.taken).is_some_and(|(members, name)| members.contains(name))
    }
}

fn split_last(module: &str) -> (&str, &str) {
    module.rsplit_once('.').unwrap_or(("", module))
}

/// The first import that `lists` rule out. `given` holds the top-level names of the request's files.
pub fn first_offence(lists: &ImportLists, code: &str, given: &HashSet<&str>) -> Option<String> {
    let blocked = List::new(&lists.blocked);
    let allowed = lists.allowed.as_deref().map(List::new);
    let code = statements(code);
    // One statement can take many names from a module with a long name.
    let mut last = None::<(&str, Listing, Option<Listing>)>;
    each(&code).find_map(|import| {
        let (_, blocked, allowed) = match last {
            Some(known @ (module, ..)) if std::ptr::eq(module, import.module) => known,
            _ => {
                let is_own = import.package() == "__future__" || given.contains(import.package());
                let allowed = allowed.as_ref().filter(|_| !is_own).map(|list| list.look_up(import.module));
                *last.insert((import.module, blocked.look_up(import.module), allowed))
            }
        };
        if blocked.is_listed || allowed.is_some_and(|allowed| !(allowed.is_listed || allowed.has(&import))) {
            return Some(import.module.into());
        }
        blocked.has(&import).then(|| import.target())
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
        assert_eq!(Vec::from_iter(declared(code, 9)), ["a", "b.c", "e", "f.g", "l", "m", "n"]);
    }

    #[test]
    fn the_lists_see_every_import_however_it_is_written() {
        let long = "a".repeat(500);
        let lists = ImportLists { blocked: vec!["os.path".into(), long.clone()], allowed: None };
        let offence = |code: &str| first_offence(&lists, code, &HashSet::new());
        let late = format!("from math import {}\nimport os.path", "e,".repeat(2 * MAX_NAMES));
        for code in
            [&late, "import os . path", "from os .\\\n path import join", "from os import (sep, path)"]
        {
            assert_eq!(offence(code).as_deref(), Some("os.path"));
        }
        assert_eq!(offence(&format!("import {long}")), Some(long));
        assert_eq!(offence("import os, path\nfrom . import os\nfrom .os import path"), None);
        assert_eq!(Vec::from_iter(declared(&late, 2)), ["math", "os.path"]);
        assert_eq!(Vec::from_iter(declared("import c, a, b", 2)), ["a", "b"]);
    }
}
