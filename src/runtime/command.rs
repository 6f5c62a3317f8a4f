//! Turning a runtime's templates into arguments and variables. No shell is involved.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::Runtime;
use super::definition::Kind;
use crate::jail::{BUILD, HOME, PREPARED, SUPPORT};
use crate::limits::Bounds;

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What every program gets. Numerical libraries would otherwise start a thread for each core of the host.
const BASE_ENV: [(&str, &str); 6] = [
    ("HOME", HOME),
    ("USER", "sandbox"),
    ("LANG", "C.UTF-8"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("PATH", PATH),
];

/// The cores that the daemon may use.
pub static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub fn is_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}

/// The values of placeholders. One that is a whole argument may stand for any number of arguments.
#[derive(Clone, Default)]
pub struct Variables<'a> {
    runtime: Option<&'a Runtime>,
    values: BTreeMap<&'a str, Vec<String>>,
}

impl<'a> Variables<'a> {
    pub fn new(runtime: &'a Runtime, bounds: &Bounds) -> Self {
        let quota = bounds.cpus.map_or(u64::MAX, |cpus| cpus.ceil() as u64);
        let threads = (*CORES as u64).min(quota).min(bounds.pids / 32).clamp(1, 4);
        let programs = runtime.programs.iter().map(|(name, path)| (name.as_str(), vec![path.clone()]));
        Self { runtime: Some(runtime), values: programs.collect() }
            .with("build", BUILD)
            .with("support", SUPPORT)
            .with("prepared", format!("{PREPARED}/{}", runtime.name))
            .with("threads", threads)
            .with("memory_mb", bounds.memory_mb)
            .with("heap_mb", bounds.memory_mb * 3 / 4)
    }

    pub fn with(self, name: &'a str, value: impl ToString) -> Self {
        self.with_list(name, vec![value.to_string()])
    }

    pub fn with_list(mut self, name: &'a str, values: Vec<String>) -> Self {
        self.values.insert(name, values);
        self
    }

    pub fn expand(&self, template: &[String]) -> Vec<String> {
        let whole = |word: &str| self.values.get(word.strip_prefix('{')?.strip_suffix('}')?).cloned();
        template.iter().flat_map(|word| whole(word).unwrap_or_else(|| vec![self.fill(word)])).collect()
    }

    /// One pass, so that braces in a value stay text. Unknown names stay as they are.
    fn fill(&self, template: &str) -> String {
        let mut pieces = template.split('{');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once('}').and_then(|(name, rest)| Some((self.values.get(name)?, rest))) {
                Some((value, rest)) => text.extend([value.join(" ").as_str(), rest]),
                None => text.extend(["{", piece]),
            }
        }
        text
    }

    /// The whole environment, as `NAME=value`: ours, the runtime's, then the request's `extra`.
    pub fn environment(&self, extra: &BTreeMap<String, String>) -> Vec<String> {
        let mut env: BTreeMap<&str, String> =
            BASE_ENV.iter().map(|(name, value)| (*name, value.to_string())).collect();
        if let Some(runtime) = self.runtime {
            env.extend(runtime.bin.as_ref().map(|bin| ("PATH", format!("{bin}:{PATH}"))));
            env.extend(runtime.definition.env.iter().map(|(name, value)| (name.as_str(), self.fill(value))));
        }
        env.extend(extra.iter().map(|(name, value)| (name.as_str(), value.clone())));
        if self.runtime.is_some_and(|runtime| runtime.definition.kind == Kind::Python) {
            // Our `sitecustomize` must be found first. It takes its folder off the path again.
            let ours = format!("{SUPPORT}/python");
            let theirs = env.remove("PYTHONPATH").filter(|path| !path.is_empty());
            env.insert("PYTHONPATH", theirs.map_or(ours.clone(), |theirs| format!("{ours}:{theirs}")));
        }
        env.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
    }
}
