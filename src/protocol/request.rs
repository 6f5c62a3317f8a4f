//! What a client asks for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bytes::Bytes;
use super::judging::{Case, CaseIsolation, Compare, JudgeProgram};
use super::limits::Limits;
use super::omit::is_default;
use super::session::PutAway;

/// One program to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RunRequest {
    /// A runtime's name or alias, in any letter case.
    #[serde(skip_serializing_if = "is_default")]
    pub language: Option<String>,
    /// The environment whose files and variables it gets. Absent: the host's, or its session's.
    #[serde(skip_serializing_if = "is_default")]
    pub environment: Option<String>,
    /// The source.
    #[serde(skip_serializing_if = "is_default")]
    pub code: Option<String>,
    /// Instead of `code`: a source file that reaches its toolchain as it is, such as one that declares its encoding.
    #[serde(skip_serializing_if = "is_default")]
    pub code_bytes: Option<Bytes>,
    /// Runs blank `code` as an empty program. Otherwise that is taken for a mistake.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_empty: bool,
    /// Instead of `language` and `code`: a program to execute, looked up inside the jail.
    #[serde(skip_serializing_if = "is_default")]
    pub argv: Option<Vec<String>>,
    /// The program's arguments.
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// Extra environment variables.
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// The program's input. Absent means end of file at once.
    #[serde(skip_serializing_if = "is_default")]
    pub stdin: Option<Bytes>,
    /// Keeps the input open after `stdin`, for [`Run::write_stdin`](crate::Run::write_stdin).
    #[serde(skip_serializing_if = "is_default")]
    pub stdin_open: bool,
    /// Files to write under `/sandbox`, by relative path.
    #[serde(skip_serializing_if = "is_default")]
    pub files: BTreeMap<String, Bytes>,
    /// Paths or globs to return, relative to `/sandbox` or absolute inside the jail.
    /// Absent: every file that the run created or changed in `/sandbox`.
    #[serde(skip_serializing_if = "is_default")]
    pub outputs: Option<Vec<String>>,
    /// The working directory inside the jail. Absent: `/sandbox`.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<String>,
    /// Limits other than the daemon's defaults.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
    /// The effect budget, such as `["io", "net:example.com:443"]`. Absent: `io`, `fs` and `proc`.
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Option<Vec<String>>,
    /// In place of `allow`: every destination that the operator permits. Others are denied, and stop nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub open_network: bool,
    /// For Python: imports that are refused before the run, beside those that the operator lists.
    #[serde(skip_serializing_if = "is_default")]
    pub imports: Option<ImportLists>,
    /// Test cases: the program is compiled once and run for each.
    #[serde(skip_serializing_if = "is_default")]
    pub cases: Option<Vec<Case>>,
    /// Instead of `cases`: the id of a set that [`Client::store_test_set`](crate::Client::store_test_set) has stored.
    #[serde(skip_serializing_if = "is_default")]
    pub test_set: Option<String>,
    /// What the cases share. Absent: [`CaseIsolation::Jail`].
    #[serde(skip_serializing_if = "is_default")]
    pub case_isolation: Option<CaseIsolation>,
    /// For Python: what each case calls, as `f`, or `Solution.f` for a method of a new instance.
    #[serde(skip_serializing_if = "is_default")]
    pub function: Option<String>,
    /// For Python: assertions, which run in a second jail.
    #[serde(skip_serializing_if = "is_default")]
    pub tests: Option<String>,
    /// The functions of `code` that `tests` may call.
    #[serde(skip_serializing_if = "is_default")]
    pub entry_points: Vec<String>,
    /// A program that judges each case's output.
    #[serde(skip_serializing_if = "is_default")]
    pub checker: Option<JudgeProgram>,
    /// A program that talks to this one through its standard streams, and judges it.
    #[serde(skip_serializing_if = "is_default")]
    pub interactor: Option<JudgeProgram>,
    /// How a case's output is held against its answer. Absent: [`Compare::Lines`].
    #[serde(skip_serializing_if = "is_default")]
    pub compare: Option<Compare>,
    /// The absolute or relative error allowed in numbers. Absent: 1e-6 in output, and none in what a function returns.
    #[serde(skip_serializing_if = "is_default")]
    pub tolerance: Option<f64>,
    /// Ends with the first case that is not `ok`.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_on_failure: bool,
    /// `false` compiles without optimisation.
    #[serde(skip_serializing_if = "is_default")]
    pub optimize: Option<bool>,
    /// `false` forces a freshly executed interpreter.
    #[serde(skip_serializing_if = "is_default")]
    pub warm: Option<bool>,
    /// `false` gives a warm Python no package that was imported ahead.
    #[serde(skip_serializing_if = "is_default")]
    pub preload: Option<bool>,
    /// Among one connection's waiting runs, those of the group that has used the least time go first.
    #[serde(skip_serializing_if = "is_default")]
    pub group: Option<String>,
    /// MiB that the program's stack may grow to, within `memory_mb`. Absent: the runtime's usual limit.
    #[serde(skip_serializing_if = "is_default")]
    pub stack_mb: Option<u64>,
    /// If `files` holds the name of the code's file, such as `main.py`, the code gets another name.
    #[serde(skip_serializing_if = "is_default")]
    pub rename_code: bool,
    /// Sends output as it appears, ahead of the result.
    #[serde(skip_serializing_if = "is_default")]
    pub stream: bool,
    /// For Python: names of functions that the program can call, and that [the client](crate::Run::serve) carries out.
    #[serde(skip_serializing_if = "is_default")]
    pub tools: Vec<String>,
    /// How often it may call them, all together. Absent: any number of times.
    #[serde(skip_serializing_if = "is_default")]
    pub max_tool_calls: Option<u64>,
    /// Runs inside this session.
    #[serde(skip_serializing_if = "is_default")]
    pub session: Option<String>,
    /// Runs `code` as a cell of this [interpreter](crate::Client::open_interpreter) of the session, whose language it has.
    #[serde(skip_serializing_if = "is_default")]
    pub interpreter: Option<String>,
    /// In a system session: a name, a uid or `UID:GID`. Absent: the session's user.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
}

impl RunRequest {
    /// A request to run `code` in `language`.
    pub fn code(language: impl Into<String>, code: impl Into<String>) -> Self {
        Self { language: Some(language.into()), code: Some(code.into()), ..Self::default() }
    }

    /// A request to run `code` in one of a session's interpreters.
    pub fn cell(interpreter: impl Into<String>, code: impl Into<String>) -> Self {
        Self { interpreter: Some(interpreter.into()), code: Some(code.into()), ..Self::default() }
    }

    /// A request to execute a program of the jail's file system.
    pub fn argv<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self { argv: Some(argv.into_iter().map(Into::into).collect()), ..Self::default() }
    }
}

/// Python modules, each with its submodules. Only `import` statements are checked: this is guidance, not a boundary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ImportLists {
    /// Modules that may not be imported.
    #[serde(skip_serializing_if = "is_default")]
    pub blocked: Vec<String>,
    /// The only modules that may be imported, beside the request's own files. Absent: any.
    #[serde(skip_serializing_if = "is_default")]
    pub allowed: Option<Vec<String>>,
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
}

/// What holds for the whole life of a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SessionOptions {
    /// The runtime whose file system the session has. Absent: the one that built-in runtimes share.
    #[serde(skip_serializing_if = "is_default")]
    pub language: Option<String>,
    /// The environment whose files and variables every run in it gets.
    #[serde(skip_serializing_if = "is_default")]
    pub environment: Option<String>,
    /// The effect budget.
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Option<Vec<String>>,
    /// The session's limits. Those on time and output are defaults for each run.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
    /// Extra environment variables for every run.
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Closes the session after this long without a request.
    #[serde(skip_serializing_if = "is_default")]
    pub idle_ms: Option<u64>,
    /// A name for logs and lists, of at most 256 bytes.
    #[serde(skip_serializing_if = "is_default")]
    pub label: Option<String>,
    /// Makes it a system session: a whole writable Linux on disk, with root and other users.
    #[serde(skip_serializing_if = "is_default")]
    pub system: bool,
    /// With `system`: the user of whatever names no other. Absent: the image's, or else root.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// With `system`: its files end with the daemon, so syncing them costs nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub ephemeral: bool,
    /// Lets programs make folders at the top, and under `/home`, `/mnt` and `/var`.
    #[serde(skip_serializing_if = "is_default")]
    pub writable_root: bool,
    /// With `writable_root`: calls its one account `user`, in place of `sandbox`, as E2B does.
    #[serde(skip_serializing_if = "is_default")]
    pub user_account: bool,
    /// `false` forces a freshly executed interpreter.
    #[serde(skip_serializing_if = "is_default")]
    pub warm: Option<bool>,
    /// The folder that its programs start in and that relative paths begin at. It is made. Absent: `/sandbox`.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<String>,
    /// Closes the session after this long, in use or not. It is then closed when idle only if `idle_ms` is set.
    #[serde(skip_serializing_if = "is_default")]
    pub lifetime_ms: Option<u64>,
    /// At the end of its lifetime it is paused in this way, and not closed.
    #[serde(skip_serializing_if = "is_default")]
    pub pause_at_end: Option<PutAway>,
    /// In place of `allow`: every destination that the operator permits. Others are denied, and stop nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub open_network: bool,
    /// As `open_network`, but only for the destinations among those that match one of these, such as `*.example.org:443`.
    #[serde(skip_serializing_if = "is_default")]
    pub network: Option<Vec<String>>,
    /// Sets so many of the daemon's slots aside. It is `busy` while other sessions that do the same have too many of them.
    #[serde(skip_serializing_if = "is_default")]
    pub reserve_cpus: Option<f64>,
    /// With `system`: groups, each with this session's names in it. An owner's sessions in a group reach each other by those.
    #[serde(skip_serializing_if = "is_default")]
    pub groups: BTreeMap<String, Vec<String>>,
    /// With `system`: files and folders of the host, from those that the operator has listed.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    /// Text that the daemon keeps for the client, up to 64 KiB. The jail never sees it.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: BTreeMap<String, String>,
}

/// A file or a folder of the host, in a system session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// Its path on the host.
    pub source: std::path::PathBuf,
    /// Its path in the session.
    pub target: std::path::PathBuf,
    /// Whether the session may only read it.
    #[serde(default)]
    pub read_only: bool,
}
