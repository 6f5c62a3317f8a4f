//! What the daemon must know of a language, beyond its commands. Nothing here is a security decision.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use crate::config::budget::Budget;
use crate::config::runtime::Definition;
use crate::protocol::Bytes;

/// Each method has a default that suits a language with no rules of its own.
pub trait Rules: Sync {
    /// Fills in what depends on the program's text. It must take time in proportion to that text's length.
    fn read(&self, _source: &Source, _reading: &mut Reading) {}

    /// Has the last word on a program's variables.
    fn finish_environment(&self, _env: &mut BTreeMap<&str, String>) {}

    /// For a runtime that enforces a budget of its own: what `{allow}` stands for.
    fn allow(&self, _budget: &Budget, _audit: bool) -> Option<String> {
        None
    }

    /// For such a runtime: the refusal that a program which exited with `code` reports on stderr.
    fn reported_refusal(&self, _code: i32, _stderr: &str) -> Option<Refusal> {
        None
    }

    /// For a runtime with an `audit` command: the effects in its report that no jail can see being used.
    fn declared_effects(&self, _audit: &Value) -> Vec<String> {
        Vec::new()
    }
}

/// The rules of a language that has none.
pub struct Plain;

impl Rules for Plain {}

/// A request's code and the files beside it.
pub struct Source<'a> {
    pub definition: &'a Definition,
    pub code: &'a str,
    pub files: &'a BTreeMap<String, Bytes>,
}

/// All that is learnt from a program's text. It is read once for each request.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The name of the file that holds the code.
    pub file_name: String,
    /// The request's other source files, for `{sources}`.
    pub sources: Vec<String>,
    /// The linker's options for the libraries whose headers the code includes, for `{libraries}`.
    pub libraries: Vec<String>,
    /// The values of the language's own placeholders.
    pub placeholders: Vec<(&'static str, String)>,
    /// If the runtime's precompiled header means the same as the real one: the options for `{precompiled}`.
    pub precompiled: &'static [&'static str],
    /// Whether what the runtime's `prepare` makes could be of use.
    pub needs_prepare: bool,
    /// Whether the runtime's `quick_start` leaves the program's meaning as it is.
    pub can_start_quickly: bool,
    /// Whether the runtime's runner of cases would run it as a process of its own does.
    pub suits_case_runner: bool,
    /// How many of the runtime's `preload` modules the code should find loaded.
    pub preload: usize,
    /// And which of [our own sets](super::python::sets).
    pub set: Option<usize>,
}

impl Reading {
    /// Gives the code another name if one of `files` has its own, and says whether it did.
    pub fn make_way_for(&mut self, files: &BTreeMap<String, Bytes>) -> bool {
        let taken: HashSet<&str> = files.keys().filter_map(|path| path.split('/').next()).collect();
        if !taken.contains(self.file_name.as_str()) {
            return false;
        }
        // That file is a program of its own, and no part to compile with the code.
        self.sources.retain(|path| *path != self.file_name);
        let mut names = (1..).map(|number| format!("code{number}_{}", self.file_name));
        self.file_name = names.find(|name| !taken.contains(name.as_str())).unwrap_or_default();
        true
    }
}

/// A run that was stopped for an effect outside its budget.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub effect: String,
    pub message: String,
}

impl Source<'_> {
    pub fn read(&self, rules: &dyn Rules) -> Reading {
        let Definition { source, extensions, prepare, prepare_for, quick_start_unless, .. } = self.definition;
        let own_ending = source.rsplit('.').next();
        let is_source =
            |ending: &str| Some(ending) == own_ending || extensions.iter().any(|known| known == ending);
        let wanted = prepare_for.is_empty() || prepare_for.iter().any(|word| self.code.contains(word));
        let sources: Vec<_> = self.paths(is_source).cloned().collect();
        let could_disturb = self.definition.cases.unless.iter().any(|word| self.code.contains(word));
        let mut reading = Reading {
            file_name: source.clone(),
            suits_case_runner: sources.is_empty() && !could_disturb,
            sources,
            needs_prepare: !prepare.is_empty() && wanted,
            can_start_quickly: !quick_start_unless.iter().any(|word| self.code.contains(word)),
            ..Reading::default()
        };
        rules.read(self, &mut reading);
        reading
    }

    /// The files whose ending, without its dot, is `wanted`.
    pub fn paths(&self, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = &String> {
        self.files.keys().filter(move |path| path.rsplit_once('.').is_some_and(|(_, ending)| wanted(ending)))
    }

    pub fn text(&self, path: &str) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.files[path])
    }
}
