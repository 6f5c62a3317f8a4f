//! Languages as data: how each is found on the host, compiled and started.

pub mod command;
pub mod definition;
mod discover;
mod locate;
pub mod source;

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::protocol::MissingRuntime;
use definition::{Definition, Mount};

/// Files that every root holds under [`SUPPORT`](crate::jail::SUPPORT).
pub const SUPPORT_FILES: &[(&str, &str)] = &[
    ("python/sitecustomize.py", include_str!("support/sitecustomize.py")),
    ("python/budget.py", include_str!("support/budget.py")),
    ("python/zygote.py", include_str!("support/zygote.py")),
    ("python/quick_exit.py", include_str!("support/quick_exit.py")),
    ("python/figures.py", include_str!("support/figures.py")),
    ("python/notebook.py", include_str!("support/notebook.py")),
    ("python/fonts.py", include_str!("support/fonts.py")),
    ("go.sh", include_str!("support/go.sh")),
    ("precompile.sh", include_str!("support/precompile.sh")),
    ("transpile.js", include_str!("support/transpile.js")),
    ("sync.rb", include_str!("support/sync.rb")),
    ("profile.R", include_str!("support/profile.R")),
];

/// Top-level folders of an operator's image that a jail makes for itself or goes without.
pub const NOT_FROM_IMAGE: [&str; 9] = ["dev", "etc", "home", "proc", "root", "run", "sandbox", "sys", "tmp"];

/// The root that the built-in runtimes and `argv` share.
pub const SHARED_ROOT: usize = 0;

/// Everything that this host can run. Fixed at start-up; the spawners and the server refer to its parts by index.
#[derive(Debug, Default)]
pub struct Catalog {
    pub runtimes: Vec<Runtime>,
    pub missing: Vec<MissingRuntime>,
    pub roots: Vec<Root>,
    pub zygotes: Vec<ZygoteProfile>,
}

#[derive(Debug)]
pub struct Runtime {
    pub name: String,
    pub definition: Definition,
    /// Each of the definition's programs, by its path inside the jail.
    pub programs: BTreeMap<String, String>,
    /// The same programs on the host, to notice an upgrade.
    pub host_programs: Vec<locate::HostProgram>,
    /// A folder to put first on `PATH`.
    pub bin: Option<String>,
    /// The library of coreutils that sets a C program's buffering, if its root has one.
    pub libstdbuf: Option<&'static str>,
    pub root: usize,
    pub compile_root: usize,
    /// Empty unless it can start warm. Number N has the first N modules of `preload`.
    pub zygotes: Vec<usize>,
}

/// What a jail's read-only root is made from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Root {
    /// An unpacked root file system. Absent: the host's `/usr`.
    pub image: Option<PathBuf>,
    pub mounts: Vec<Mount>,
}

/// A Python to keep warm.
#[derive(Debug)]
pub struct ZygoteProfile {
    pub name: String,
    pub root: usize,
    pub argv: Vec<String>,
    pub env: Vec<String>,
    pub preload: Vec<String>,
}

impl Catalog {
    pub fn find(&self, language: &str) -> Option<&Runtime> {
        let is = |name: &String| name.eq_ignore_ascii_case(language);
        let by_name = self.runtimes.iter().find(|runtime| is(&runtime.name));
        by_name.or_else(|| self.runtimes.iter().find(|runtime| runtime.definition.aliases.iter().any(is)))
    }

    /// Why [`Self::find`] found nothing, and what to do about it.
    pub fn explain_absence(&self, language: &str) -> String {
        let language: String = language.chars().take(64).collect();
        let advice = match self
            .missing
            .iter()
            .find(|runtime| discover::builtin_name(&language).is_some_and(|name| name == runtime.name))
        {
            Some(runtime) => format!(" (to get it: {}, then restart the daemon)", runtime.install),
            None => String::new(),
        };
        let names: Vec<&str> = self.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
        format!("no runtime {language:?}{advice}; this host has: {}", names.join(", "))
    }
}

impl Runtime {
    pub fn is_compiled(&self) -> bool {
        !self.definition.compile.is_empty()
    }

    /// The folder for what `prepare` makes. One that uses `{optimize}` runs once with it and once without.
    pub fn prepared_name(&self, optimize: bool) -> String {
        let apart = !optimize && self.definition.prepare.iter().any(|word| word.contains("{optimize}"));
        format!("{}{}", self.name, if apart { "@plain" } else { "" })
    }

    /// The most that the program's stack may grow to, if not the usual.
    pub fn stack_bytes(&self, memory_mb: u64) -> Option<u64> {
        self.definition.large_stack.then(|| (memory_mb / 2).clamp(8, 2048) << 20)
    }

    /// Whether a failed program says that its heap, which was sized from `memory_mb`, is full.
    pub fn reports_full_heap(&self, stderr: &[u8]) -> bool {
        self.definition.heap_errors.iter().any(|words| String::from_utf8_lossy(stderr).contains(words))
    }
}
