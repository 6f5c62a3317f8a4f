//! A request that has been checked, with its runtime and limits settled. It can only fail as a program.

use std::sync::LazyLock;

use super::budget_filter;
use super::bundle::Bundle;
use super::context::spec_for;
use crate::config::Config;
use crate::config::budget::Budget;
use crate::config::limits::Bounds;
use crate::config::roots::SHARED_ROOT;
use crate::ipc::init::{Collect, Keep, Policy, Rules};
use crate::ipc::spawner::Spec;
use crate::languages::rules::Reading;
use crate::languages::{Environment, Runtime};
use crate::protocol::{ErrorReply, RunRequest};
use crate::server::egress::Grants;
use crate::server::util::cannot;

/// Yama lets init read only its descendants, and a process that asks for it. A warm worker's children are neither.
static YAMA: LazyLock<bool> = LazyLock::new(|| {
    std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0")
});

pub struct Plan<'a> {
    pub request: RunRequest,
    pub environment: Option<&'a Environment>,
    /// Absent for `argv`.
    pub runtime: Option<&'a Runtime>,
    pub reading: Reading,
    pub bounds: Bounds,
    /// Absent unless it is explicit.
    pub budget: Option<Budget>,
    /// Where its proxy may connect to, under a budget or with an open network.
    pub grants: Option<Grants>,
    /// What the budget withholds is noted, and not refused.
    pub audit: bool,
    pub style: Style,
}

/// How a program is started, and what follows it in its jail.
#[derive(Clone, Default)]
pub struct Style {
    /// Whether its output is buffered in the usual way. Otherwise a run that is stopped keeps what it has printed.
    pub buffered: bool,
    pub keep: Keep,
    /// For Python: what takes over as it starts, as [`task`](crate::languages::python::task) names it.
    pub task: Option<String>,
    /// Whether that stays for one job after another.
    pub resident: bool,
    /// For other languages: whether the runtime's runner of cases takes its place, and stays.
    pub has_case_runner: bool,
}

impl Plan<'_> {
    /// The jail that it needs, if it starts cold.
    pub fn spec(&self) -> Spec {
        let read_only = !self.audit && self.budget.as_ref().is_some_and(|budget| !budget.fs);
        Spec {
            read_only,
            ..spec_for(self.runtime.map_or(self.shared_root(), |runtime| runtime.root), &self.bounds)
        }
    }

    /// The root of the runtimes that have no files of their own.
    pub fn shared_root(&self) -> usize {
        self.environment.map_or(SHARED_ROOT, |environment| environment.root)
    }

    pub fn collect(&self, config: &Config) -> Collect {
        let caps = &config.artifacts;
        Collect {
            patterns: self.request.outputs.clone(),
            max_files: caps.files,
            max_bytes: caps.total_mb.min(1024) << 20,
        }
    }

    /// The request's files, and its code at `source_path`. A file that starts with `#!` or is an ELF program is executable.
    pub fn inputs(&self, source_path: Option<&str>) -> Result<Bundle, ErrorReply> {
        let is_program = |data: &[u8]| data.starts_with(b"#!") || data.starts_with(b"\x7fELF");
        let files = self.request.files.iter().map(|(path, data)| (path.clone(), &data[..], is_program(data)));
        let source = source_path.zip(self.source()).map(|(path, code)| (path.into(), code, false));
        Bundle::new(files.chain(source)).map_err(cannot("hold the files"))
    }

    /// What the source file holds.
    pub fn source(&self) -> Option<&[u8]> {
        self.request.code_bytes.as_deref().or(self.request.code.as_deref().map(str::as_bytes))
    }

    pub fn python_code(&self) -> Option<&str> {
        self.request.code.as_deref().filter(|_| self.reading.file_name.ends_with(".py"))
    }

    /// A variable of the request's could ask for what a quick start leaves out.
    pub fn starts_quickly(&self) -> bool {
        self.style.keep != Keep::No && self.reading.can_start_quickly && self.request.env.is_empty()
    }

    /// Whether the runtime's start-up needs something that the budget withholds.
    pub fn is_lenient(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| !(budget.fs && budget.proc))
            && self.runtime.is_some_and(|runtime| runtime.definition.budget.lenient)
    }

    pub fn budget_needs_cold_start(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| (budget.proc || self.audit) && *YAMA)
    }

    pub fn policy(&self) -> Result<Option<Policy>, ErrorReply> {
        let Some(budget) = &self.budget else { return Ok(None) };
        let rules = Rules {
            watch_fs: !budget.fs,
            watch_proc: !budget.proc,
            lenient: self.is_lenient(),
            audit: self.audit,
        };
        let filter = budget_filter::for_budget(rules).map_err(cannot("compile the budget's filter"))?;
        Ok(Some(Policy { rules, filter }))
    }

    /// Whether its code goes to an interpreter of a session, and not into a file.
    pub fn is_cell(&self) -> bool {
        let RunRequest { session, interpreter, .. } = &self.request;
        session.is_some() && self.runtime.is_some_and(|runtime| runtime.is_python() || interpreter.is_some())
    }
}
