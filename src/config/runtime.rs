//! A runtime as it is written, in a folder of `src/languages` or in the operator's configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::limits::LimitTable;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Definition {
    /// The built-in runtime whose keys fill the gaps in this one.
    pub base: Option<String>,
    pub disabled: bool,
    pub aliases: Vec<String>,
    pub extensions: Vec<String>,
    /// What to tell a client when it is missing.
    pub install: String,
    pub kind: Kind,

    /// An unpacked root file system, in place of the host's.
    pub root: Option<PathBuf>,
    /// A virtualenv, conda prefix or toolchain: mounted where it is, with its `bin` first on the path.
    pub prefix: Option<PathBuf>,
    pub mounts: Vec<Mount>,
    /// For each placeholder, the names that the program may have.
    pub programs: BTreeMap<String, Vec<String>>,

    /// The name of the file that holds the request's code.
    pub source: String,
    pub compile: Vec<String>,
    /// A right program. If it does not compile either, a compile error is the toolchain's own.
    pub sample: String,
    /// What `{flags}` stands for.
    pub flags: Vec<String>,
    /// What `{optimize}` stands for, unless the request turns optimisation off.
    pub optimize: Vec<String>,
    /// What `{quick_start}` stands for where cases share a jail, unless the code holds one of `quick_start_unless`.
    pub quick_start: Vec<String>,
    pub quick_start_unless: Vec<String>,
    pub run: Vec<String>,
    /// Starts an interpreter for a session's cells, as `docs/interpreters.md` describes it. A Python needs none.
    pub interpreter: Vec<String>,
    pub cases: CaseRunner,
    /// Whether the program's stack may grow to half of its memory.
    pub large_stack: bool,
    /// A program that fails with one of these on stderr has run out of memory.
    pub heap_errors: Vec<String>,
    /// Parses `{source}` without running it. It is asked only about a program that failed with one of `syntax_errors`
    /// on stderr.
    pub syntax: Vec<String>,
    pub syntax_errors: Vec<String>,
    pub version: Vec<String>,
    /// Runs once, in a jail, when the runtime is first used. Later jails find its `{build}` at `{prepared}`.
    pub prepare: Vec<String>,
    /// If there are any, only code that holds one of these words needs `prepare`.
    pub prepare_for: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables that make the program write its output at once. Cases go without them, for speed.
    pub unbuffered: BTreeMap<String, String>,
    /// Defaults for this runtime's runs.
    pub limits: LimitTable,
    /// Python modules for a second zygote, which serves code that imports one of them.
    pub preload: Vec<String>,
    pub budget: UnderBudget,
    /// Prints a description of the language, for a model to read.
    pub card: Vec<String>,
    /// For Sabline: prints its static audit of `{source}`, as JSON.
    pub audit: Vec<String>,
}

/// A program that stays, and runs one case after another under `case_isolation: "interpreter"`. A Python needs none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CaseRunner {
    /// In place of the runtime's `run`. [`Launch::Relayed`](crate::ipc::init::Launch::Relayed) says what it must do.
    pub run: Vec<String>,
    /// More arguments for the compiler.
    pub compile: Vec<String>,
    /// Code with one of these words could disturb later cases, so it gets a process for each.
    pub unless: Vec<String>,
}

/// What differs in a run with an explicit budget.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UnderBudget {
    pub env: BTreeMap<String, String>,
    /// Its start-up and clean-up need files or processes, so it tells init when the user's code begins and ends.
    pub lenient: bool,
}

/// What the daemon must know of a language beyond its commands. Each has its rules in `src/languages`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Plain,
    Python,
    Pytest,
    Javascript,
    C,
    Go,
    Java,
    Rust,
    Sabline,
}

/// A host file or folder that jails can read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub source: PathBuf,
    /// Absent: the same path.
    pub target: Option<PathBuf>,
}

impl Mount {
    pub fn in_place(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: None }
    }

    pub fn target(&self) -> &PathBuf {
        self.target.as_ref().unwrap_or(&self.source)
    }
}
