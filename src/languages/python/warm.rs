//! When a program can be forked from a zygote, which zygote suits it, and what the worker is told.

use std::collections::{BTreeMap, HashSet};

use super::{imports, needs, sets};
use crate::config::roots::ZYGOTE_STACK_BYTES;
use crate::config::runtime::{Definition, Kind};
use crate::ipc::layout::SUPPORT;
use crate::languages::rules::Source;
use crate::protocol::RunRequest;

/// Tells our `sitecustomize` that this Python is pytest's.
pub const PYTEST: &str = "NSCELL_PYTEST";

/// Whether the runtime starts in the way that a zygote can stand in for, whatever the run's limits.
pub fn can_have_zygotes(definition: &Definition) -> bool {
    let Definition { kind, run, source, env, compile, large_stack, unbuffered, .. } = definition;
    let sized = |value: &String| {
        ["{threads}", "{memory_mb}", "{heap_mb}", "{heap_hex}", "{stack_kb}"]
            .iter()
            .any(|name| value.contains(name))
    };
    let usual: &[&str] = match kind {
        Kind::Python => &["{python}", "{source}"],
        Kind::Pytest => &["{pytest}", "-p", "no:cacheprovider", "{source}"],
        _ => return false,
    };
    run == usual
        && source == "main.py"
        && compile.is_empty()
        && *large_stack
        && unbuffered.is_empty()
        && !env.values().any(sized)
}

/// Our `sitecustomize` must be found first. It takes its folder off the path again.
pub fn put_ours_first(env: &mut BTreeMap<&str, String>) {
    let ours = format!("{SUPPORT}/python");
    let theirs = env.remove("PYTHONPATH").filter(|path| !path.is_empty());
    env.insert("PYTHONPATH", theirs.map_or(ours.clone(), |theirs| format!("{ours}:{theirs}")));
}

/// What a zygote's variables have beyond those of a cold run.
pub fn zygote_variables(definition: &Definition) -> BTreeMap<String, String> {
    (definition.kind == Kind::Pytest).then(|| (PYTEST.into(), "zygote".into())).into_iter().collect()
}

/// What makes a zygote one for sessions.
pub fn notebook_variables() -> BTreeMap<String, String> {
    BTreeMap::from([("NSCELL_NOTEBOOK".into(), "1".into())])
}

/// What the request asks for that only a fresh interpreter heeds.
pub fn needs_cold_start(request: &RunRequest) -> Option<String> {
    if request.warm == Some(false) {
        Some("the request sets warm to false".into())
    } else if request.cwd.is_some() {
        Some("the request sets cwd".into())
    } else {
        needs::read_at_start_up(&request.env)
    }
}

/// How many of the runtime's `preload` modules the code should find loaded, and which of our sets.
pub fn wanted(source: &Source) -> (usize, Option<usize>) {
    let code = source.code;
    let imported: HashSet<&str> = imports::scan(code).iter().map(imports::Import::package).collect();
    let count = preload_count(&source.definition.preload, &imported, code);
    (count, sets::choose(&imported, count > 0))
}

/// Up to the last that the code imports.
fn preload_count(modules: &[String], imported: &HashSet<&str>, code: &str) -> usize {
    let package = |module: &'_ str| module.split('.').next().unwrap_or_default().to_owned();
    let Some(last) = modules.iter().rposition(|module| imported.contains(&*package(module))) else {
        return 0;
    };
    // pandas and seaborn import matplotlib themselves, and pandas only when it is asked to draw.
    let draws = ["plot", "hist"].iter().any(|word| code.contains(word));
    let matplotlib = modules.iter().rposition(|module| draws && module.starts_with("matplotlib"));
    1 + last.max(matplotlib.unwrap_or(0))
}

/// What `take_job` in `zygote.py` reads. `task` is one more variable.
pub fn orders(
    request: &RunRequest,
    buffered: bool,
    stack_bytes: Option<u64>,
    task: Option<String>,
) -> Vec<u8> {
    let head = [if buffered { "buffered" } else { "" }.to_owned(), request.args.len().to_string()];
    let variables = request.env.iter().map(|(name, value)| format!("{name}={value}"));
    let stack = stack_bytes.filter(|bytes| *bytes != ZYGOTE_STACK_BYTES).map(|bytes| format!("={bytes}"));
    let words: Vec<String> = head
        .into_iter()
        .chain(request.args.iter().cloned())
        .chain(variables)
        .chain(task)
        .chain(stack)
        .collect();
    words.join("\0").into()
}
