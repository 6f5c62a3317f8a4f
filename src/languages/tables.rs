//! From a runtime's built-in table and the operator's to one definition that makes sense.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use toml::{Table, Value};

use super::builtin::{BUILTIN, builtin_name};
use super::command::{PLACEHOLDERS, is_variable};
use crate::config::limits::Bounds;
use crate::config::runtime::{Definition, Mount};
use crate::host::OWNER;
use crate::ipc::layout::{PLACES, SUPPORT};

/// A key of a runtime's table, and what is wrong with it.
pub type Problem = (&'static str, String);

/// An operator's file may be older than any other built-in runtime, and use that one's names for its own.
const FIRST_BUILTINS: [&str; 14] = [
    "bash",
    "c",
    "cpp",
    "go",
    "java",
    "javascript",
    "pytest",
    "python",
    "r",
    "ruby",
    "rust",
    "sabline",
    "sh",
    "typescript",
];

fn is_whole(own: Option<&Table>) -> bool {
    own.is_some_and(|own| own.contains_key("run") && own.contains_key("source"))
}

/// Takes from a built-in runtime the names and endings that one of the operator's `own` tables claims.
pub fn give_way(name: &str, definition: &mut Definition, own: &Table) {
    if own.contains_key(name) || FIRST_BUILTINS.contains(&name) {
        return;
    }
    let is_claimed = |key: &str, word: &str| {
        let lists = own.values().filter_map(|table| table.get(key)?.as_array());
        lists.flatten().filter_map(Value::as_str).any(|claimed| claimed.eq_ignore_ascii_case(word))
    };
    definition.disabled |= is_claimed("aliases", name);
    definition.aliases.retain(|alias| !is_claimed("aliases", alias));
    definition.extensions.retain(|ending| !is_claimed("extensions", ending));
}

/// The built-in table that applies, with the operator's laid over it.
pub fn merge(name: &str, own: Option<&Table>) -> Result<Definition, Problem> {
    let mut table = match own.and_then(|own| own.get("base")).and_then(Value::as_str) {
        None if is_whole(own) && !FIRST_BUILTINS.contains(&name) => Table::new(),
        None => BUILTIN.get(name).and_then(Value::as_table).cloned().unwrap_or_default(),
        Some(base) => {
            let known = || {
                (
                    "base",
                    format!("it must be one of: {}", BUILTIN.keys().cloned().collect::<Vec<_>>().join(", ")),
                )
            };
            let base = builtin_name(base).ok_or_else(known)?;
            let mut table = BUILTIN[base].as_table().cloned().unwrap_or_default();
            table.retain(|key, _| base == name || !matches!(key, "aliases" | "extensions"));
            table
        }
    };
    // Another compiler may want another program.
    if own.is_some_and(|own| own.contains_key("compile") || own.contains_key("source")) {
        table.remove("sample");
    }
    if own.is_some_and(|own| ["compile", "run", "source"].iter().any(|key| own.contains_key(*key))) {
        table.remove("cases");
    }
    for (key, value) in own.into_iter().flatten() {
        match (table.get_mut(key), value) {
            (Some(Value::Table(inherited)), Value::Table(own)) => inherited.extend(own.clone()),
            _ => drop(table.insert(key.clone(), value.clone())),
        }
    }
    table.try_into().map_err(|error: toml::de::Error| ("", error.message().into()))
}

pub fn check(name: &str, definition: &Definition, ceilings: &Bounds) -> Result<(), Problem> {
    let plain = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
    };
    if !plain(name) {
        return Err(("", "a runtime's name is made of letters, digits and ._+-".into()));
    }
    if definition.run.is_empty() || !plain(&definition.source) {
        return Err((
            "",
            "give it a `base`, such as \"python\", or else `run` and a file name as `source`".into(),
        ));
    }
    let Definition { compile, run, interpreter, version, prepare, programs, .. } = definition;
    for (key, command) in [
        ("compile", compile),
        ("run", run),
        ("interpreter", interpreter),
        ("cases", &definition.cases.run),
        ("version", version),
        ("prepare", prepare),
    ] {
        let mut names = command.iter().filter_map(|word| word.strip_prefix('{')?.strip_suffix('}'));
        let unknown =
            |name: &&str| plain(name) && !PLACEHOLDERS.contains(name) && !programs.contains_key(*name);
        if let Some(name) = names.find(unknown) {
            return Err((key, format!("{{{name}}} is neither a placeholder nor one of its `programs`")));
        }
    }
    for (key, variables) in [("env", &definition.env), ("unbuffered", &definition.unbuffered)] {
        if let Some((name, _)) = variables.iter().find(|(name, value)| !is_variable(name, value)) {
            return Err((key, format!("{name:?} cannot be a variable")));
        }
    }
    if let Some(prefix) = definition.prefix.as_ref().filter(|prefix| !is_below_top(prefix)) {
        return Err(("prefix", format!("{} is not an absolute path such as /opt/env", prefix.display())));
    }
    definition.limits.check().map_err(|(key, problem)| ("limits", format!("{key}: {problem}")))?;
    if let Some((key, ceiling)) = ceilings.exceeded_by(&definition.limits.to_limits()) {
        return Err(("limits", format!("{key} is above the ceiling of {ceiling}; raise ceilings.{key} too")));
    }
    let on_host = [
        ("root", definition.root.as_ref()),
        ("prefix", definition.prefix.as_ref().filter(|_| definition.root.is_none())),
    ];
    let sources = definition.mounts.iter().map(|mount| ("mounts", Some(&mount.source)));
    for (key, path) in on_host.into_iter().chain(sources) {
        let Some(path) = path else { continue };
        if !path.is_absolute() {
            return Err((key, format!("{} is not an absolute path", path.display())));
        }
        let found = fs::metadata(path).map_err(|error| (key, format!("{}: {error}", path.display())))?;
        if key != "mounts" && !found.is_dir() {
            return Err((key, format!("{} is not a folder", path.display())));
        }
        // Under root, each jail has a uid of its own.
        let needed = if found.is_dir() { 0o001 } else { 0o004 };
        if key != "root" && OWNER.is_root() && found.permissions().mode() & needed == 0 {
            return Err((
                key,
                format!("jails could not read {0}; chmod -R o+rX {0} lets them", path.display()),
            ));
        }
    }
    for target in definition.mounts.iter().map(Mount::target) {
        let reserved = ["/proc", SUPPORT].iter().any(|top| target.starts_with(top))
            || ["/dev", "/dev/pts", "/home"].iter().any(|path| target == Path::new(path))
            || PLACES.iter().any(|(_, place)| target == Path::new(place));
        if reserved || !is_below_top(target) {
            return Err((
                "mounts",
                format!("{} cannot be a target; use an absolute path such as /data", target.display()),
            ));
        }
    }
    Ok(())
}

fn is_below_top(path: &Path) -> bool {
    path.is_absolute()
        && path.parent().is_some()
        && path.components().all(|part| part != Component::ParentDir)
}
