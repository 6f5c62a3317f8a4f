//! Whether a zygote can stand in for a fresh interpreter. In doubt it cannot: the run is then slower, and still right.
//!
//! What a zygote has imported cannot be imported again, since numpy and others refuse to load twice in a process.
//! So this is decided beforehand, from the text of the program.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::imports::{self, Import, MAX_MODULE_BYTES, MAX_NAMES};
use crate::languages::scan::pattern;
use crate::protocol::RunRequest;

/// The variables that CPython, the C library and OpenSSL read in C as they start, where a zygote cannot see it.
const READ_IN_C: &[&str] = &[
    "PYTHON",
    "__PYVENV",
    "HOME",
    "LD_",
    "LC_",
    "LANG",
    "LOCPATH",
    "GCONV_",
    "NLSPATH",
    "TZ",
    "GLIBC_",
    "MALLOC_",
    "MIMALLOC_",
    "OPENSSL_",
    "SSL_",
];
/// Our own variables, which no package reads.
const OURS: &str = "NSCELL_";

/// What a zygote has told of itself, as `start_up.py` writes it.
#[derive(Clone, Copy)]
pub struct Loaded<'a>(pub &'a str);

impl<'a> Loaded<'a> {
    fn marked(self, mark: char) -> impl Iterator<Item = &'a str> {
        self.0.split(' ').filter_map(move |word| word.strip_prefix(mark))
    }

    fn modules(self) -> impl Iterator<Item = &'a str> {
        self.0.split(' ').filter(|word| !word.starts_with(['.', '+', '$']))
    }

    /// Why it would not heed one of these variables.
    pub fn ignores(self, env: &BTreeMap<String, String>) -> Option<String> {
        let mut names = env.keys().filter(|name| !name.starts_with(OURS));
        names
            .find(|name| self.marked('$').any(|read| read == *name || read == "*"))
            .map(|name| too_late(name))
    }
}

/// Why no zygote would heed one of these variables.
pub fn read_at_start_up(env: &BTreeMap<String, String>) -> Option<String> {
    env.keys().find(|name| READ_IN_C.iter().any(|prefix| name.starts_with(prefix))).map(|name| too_late(name))
}

fn too_late(name: &str) -> String {
    format!("the request sets {name:.64}, which is read only at start-up")
}

/// What a program asks of the interpreter that it is forked from.
pub struct Needs<'a> {
    env: &'a BTreeMap<String, String>,
    imports: Vec<Import<'a>>,
    /// The imports of its other Python files.
    imported_by_files: HashSet<String>,
    /// The modules that it brings, or may write.
    own: HashSet<&'a str>,
    /// Where its text first does something that can change what an import finds or does.
    steers_imports: Option<usize>,
    /// The dotted names that it uses without importing them, such as `matplotlib.pyplot` after `import matplotlib`.
    assumed: HashSet<String>,
    /// Whether a package could read a variable or a file of settings that the zygote did not have. Which ones a
    /// package reads in C cannot be known, so any counts.
    pub changes_settings: bool,
}

impl<'a> Needs<'a> {
    pub fn of(request: &'a RunRequest) -> Self {
        let code = request.code.as_deref().unwrap_or_default();
        let imports = imports::scan(code);
        let mut needs = Self {
            env: &request.env,
            imported_by_files: HashSet::new(),
            own: HashSet::new(),
            steers_imports: steers_imports(code),
            assumed: assumed(code, &imports),
            changes_settings: changes_settings(code)
                || imports.len() == MAX_NAMES
                || request.env.keys().any(|name| !name.starts_with(OURS))
                || request.files.keys().any(|path| path.ends_with("matplotlibrc")),
            imports,
        };
        for (_, data) in request.files.iter().filter(|(path, _)| path.ends_with(".py")) {
            if needs.assumed.len() + needs.imported_by_files.len() >= MAX_NAMES {
                break;
            }
            let text = String::from_utf8_lossy(data);
            let imports = imports::scan(&text);
            needs.changes_settings |= changes_settings(&text);
            needs.steers_imports = steers_imports(&text).map(|_| 0).or(needs.steers_imports);
            needs.assumed.extend(assumed(&text, &imports));
            needs.imported_by_files.extend(imports.iter().map(|import| import.package().into()));
        }
        needs.changes_settings |= needs.assumed.len() + needs.imported_by_files.len() >= MAX_NAMES;
        let is_module = |path: &&String| [".py", ".pyc", ".so"].iter().any(|ending| path.ends_with(ending));
        // With a folder put on the path, a module in it counts too.
        let depth = if needs.steers_imports.is_some() { usize::MAX } else { 1 };
        let parts = request.files.keys().filter(is_module).flat_map(|path| path.split('/').take(depth));
        needs.own.extend(parts.filter_map(|part| part.split('.').next()));
        let named = pattern!(r#"(?-u)["'/ ]([A-Za-z]\w*)(?:/__init__)?\.py["' ]"#).captures_iter(code);
        needs.own.extend(named.take(MAX_NAMES).map(|found| found.extract::<1>().1[0]));
        needs
    }

    /// Why the program could tell this zygote from a fresh interpreter.
    pub fn obstacle(&self, loaded: Loaded) -> Option<String> {
        if let Some(module) = loaded.modules().find(|module| self.own.contains(module)) {
            return Some(format!("the request has a module {module}, and so has the warm interpreter"));
        }
        if let Some(module) = loaded.marked('.').find(|module| self.assumed.contains(*module)) {
            return Some(format!("the code uses {module}, which only the warm interpreter has imported"));
        }
        loaded.ignores(self.env)
    }

    /// Whether it imports one of the zygote's packages after something that could change that import: code that
    /// steers imports, or another installed package, which may set a variable or patch the library as it loads.
    pub fn imports_late(&self, loaded: Loaded) -> bool {
        let (modules, standard): (HashSet<_>, HashSet<_>) =
            (loaded.modules().collect(), loaded.marked('+').collect());
        let is_other = |name: &str| ![&modules, &standard, &self.own].iter().any(|set| set.contains(name));
        let others = self.imports.iter().filter(|import| is_other(import.package()));
        let in_files = self.imported_by_files.iter().any(|name| is_other(name)).then_some(0);
        let Some(first) =
            others.map(|import| import.position).chain(in_files).chain(self.steers_imports).min()
        else {
            return false;
        };
        let is_package = |name: &str| modules.contains(name) && !standard.contains(name);
        let (early, late): (Vec<_>, Vec<_>) = (self.imports.iter())
            .filter(|import| is_package(import.package()))
            .partition(|import| import.is_at_top && import.position < first);
        let done: HashSet<String> = early.iter().map(|import| import.target()).collect();
        late.iter().any(|import| !done.contains(&import.target()))
            || self.imported_by_files.iter().any(|name| is_package(name) && !done.contains(name))
    }
}

/// Whether the code may set a variable, or write matplotlib's settings.
fn changes_settings(code: &str) -> bool {
    // The first three only read, or give it a name by which any use is found.
    let mention = pattern!(
        r"(?-u)environ\.(?:get|items|keys|copy)\(|\bin os\.environ\b|environ=os\.environ|(environb?\b|(?:put|set|dot)env|matplotlibrc)"
    );
    mention.captures_iter(code).any(|found| found.get(1).is_some())
}

fn steers_imports(code: &str) -> Option<usize> {
    // The first only names a module of the program's own.
    let mention = pattern!(concat!(
        r#"(?-u)sys\.modules\[["']__|(sys\.(?:path|modules)\b|from sys import[\w, ]* (?:path|modules)\b|meta_path|addsitedir"#,
        r#"|__import__ *=|(?:matplotlib|mpl)\.use\(["'][B-Zb-z]|(?:filterwarnings|simplefilter)\(["'](?:error|always|default))"#
    ));
    mention.captures_iter(code).find_map(|found| found.get(1)).map(|found| found.start())
}

fn assumed(code: &str, imports: &[Import]) -> HashSet<String> {
    let names: HashMap<&str, String> = imports.iter().map(Import::binding).collect();
    let with_packages = |name: String| {
        let ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]).take(8);
        ends.map(|end| name[..end].to_owned()).collect::<Vec<_>>()
    };
    let imported: HashSet<String> = imports.iter().map(Import::target).flat_map(with_packages).collect();
    let chains = pattern!(r"(?-u)\w+(?:\.\w+)+").find_iter(code).map(|chain| chain.as_str());
    let mut seen = HashSet::new();
    let mut assumed = HashSet::new();
    for (first, rest) in chains.filter_map(|chain| chain.split_once('.')) {
        if let Some(module) =
            names.get(first).filter(|_| assumed.len() < MAX_NAMES && seen.insert((first, rest)))
        {
            let used = with_packages(format!("{module}.{rest:.MAX_MODULE_BYTES$}"));
            assumed.extend(used.into_iter().filter(|name| !imported.contains(name)));
        }
    }
    assumed
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOADED: Loaded = Loaded("os numpy pandas matplotlib .matplotlib.pyplot +os +sys +json +warnings");

    fn fits(code: &str) -> bool {
        let request = RunRequest::code("python", code);
        let needs = Needs::of(&request);
        !needs.changes_settings && !needs.imports_late(LOADED) && needs.obstacle(LOADED).is_none()
    }

    #[test]
    fn everyday_programs_get_their_packages() {
        for code in [
            "import json, os; import numpy as np\nfrom pandas import (DataFrame,\n Series)\nos.environ.get('A')",
            "def f():\n    import pandas",
            "import pandas\nimport other, sys\nsys.path.append('.')\ndef f():\n    import pandas",
            "import matplotlib\nmatplotlib.use('Agg')\nimport matplotlib.pyplot\nmatplotlib.pyplot.plot()",
            "import warnings; warnings.filterwarnings('ignore')\nimport pandas  # in this environment",
        ] {
            assert!(fits(code), "{code}");
        }
    }

    #[test]
    fn what_could_tell_does_not() {
        for code in [
            "import os; os.environ['A'] = '1'\nimport numpy",
            "import numpy\nfrom os import environ as e",
            "import other\nimport numpy",
            "import other, numpy",
            "def f():\n    import numpy\nimport sys; sys.path.insert(0, 'lib')\nf()",
            "import matplotlib as m\nm.pyplot.plot()",
            "open('numpy.py', 'w')\nimport numpy",
            &format!("from numpy import {}", "a,".repeat(MAX_NAMES)),
        ] {
            assert!(!fits(code), "{code}");
        }
    }
}
