//! The languages that nscell knows. To add one, give it a folder and a line in [`LANGUAGES`].

use std::sync::LazyLock;

use toml::{Table, Value};

use super::rules::{Plain, Rules};
use super::{c, go, java, javascript, python, sabline};
use crate::config::runtime::Kind;

/// A language's folder.
struct Language {
    /// Its `runtimes.toml`. An operator's `[runtimes.NAME]` tables have the same keys; `docs/runtimes.md` explains them.
    runtimes: &'static str,
    /// The name and text of each script that runs beside its programs.
    support: &'static [(&'static str, &'static str)],
}

/// A folder's name, then where its scripts go beneath the jail's support folder, and their names.
macro_rules! language {
    ($folder:literal $(, $($place:literal: $($script:literal),+);+)?) => {
        Language {
            runtimes: include_str!(concat!($folder, "/runtimes.toml")),
            support: &[$($($((concat!($place, $script), include_str!(concat!($folder, "/", $script))),)+)+)?],
        }
    };
}

const LANGUAGES: &[Language] = &[
    language!("python", "python/":
        "budget.py", "cases.py", "endings.py", "plain_data.py",
        "testing/equality.py", "testing/frameworks.py", "testing/handles.py", "testing/link.py",
        "testing/names.py", "testing/pytest_evidence.py",
        "testing/report.py", "testing/script.py", "testing/solution.py", "testing/suite.py", "testing/survey.py",
        "figures.py", "fonts.py", "pictures.py", "notebook.py", "quick_exit.py",
        "adapt.py", "display.py", "e2b_forms.py", "escapes.py", "ipython_stand_in.py", "magics.py", "tools.py",
        "commands.py", "event_loop.py", "ipython_shell.py", "plain_shell.py", "start_up.py"),
    language!("shell", "bin/": "python"; "": "interpreter.sh"),
    language!("javascript", "": "blocking.js", "transpile.js", "interpreter.js", "cases.js"),
    language!("c", "": "precompile.sh", "static.sh"),
    language!("go", "": "go.sh"),
    language!("java", "": "jvm.sh", "javac.sh", "Sample.java", "Interpreter.java", "Cases.java"),
    language!("rust"),
    language!("ruby", "": "sync.rb", "interpreter.rb"),
    language!("r", "": "profile.R", "interpreter.R"),
    language!("sabline"),
    language!("csharp", "": "dotnet.sh", "mono.sh"),
    language!("d"),
    language!("kotlin"),
    language!("lua", "": "parse.lua"),
    language!("perl", "perl/": "NscellFlush.pm"),
    language!("php"),
    language!("pypy"),
    language!("racket", "": "parse.rkt"),
    language!("scala"),
];

pub fn rules(kind: Kind) -> &'static dyn Rules {
    match kind {
        Kind::Python => &python::Python,
        Kind::Pytest => &python::Pytest,
        Kind::Javascript => &javascript::Javascript,
        Kind::C => &c::C,
        Kind::Go => &go::Go,
        Kind::Java => &java::Java,
        Kind::Sabline => &sabline::Sabline,
        Kind::Plain | Kind::Rust => &Plain,
    }
}

/// The files that every root holds under [`SUPPORT`](crate::ipc::layout::SUPPORT).
pub fn support_files() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.iter().flat_map(|language| language.support).copied()
}

/// Each built-in runtime's table, by name. One with a `base` has that one's other keys, but for its names.
pub static BUILTIN: LazyLock<Table> = LazyLock::new(|| {
    let tables = LANGUAGES.iter().map(|language| language.runtimes.parse::<Table>());
    let mut all: Table = tables.flat_map(|table| table.expect("a runtimes.toml is TOML")).collect();
    let written = all.clone();
    for table in all.iter_mut().filter_map(|(_, table)| table.as_table_mut()) {
        let base = table.remove("base").and_then(|base| written[base.as_str()?].as_table());
        for (key, value) in
            base.into_iter().flatten().filter(|(key, _)| !matches!(key.as_str(), "aliases" | "extensions"))
        {
            table.entry(key).or_insert_with(|| value.clone());
        }
    }
    all
});

/// The built-in runtime that has `language` as its name or alias.
pub fn builtin_name(language: &str) -> Option<&'static str> {
    let is = |name: &str| name.eq_ignore_ascii_case(language);
    let aliased = |table: &Value| {
        table
            .get("aliases")
            .and_then(Value::as_array)
            .is_some_and(|all| all.iter().filter_map(Value::as_str).any(is))
    };
    BUILTIN.iter().find(|(name, table)| is(name) || aliased(table)).map(|(name, _)| name.as_str())
}
