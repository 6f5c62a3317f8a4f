//! Finding the runtimes on the host. Nothing is executed here: this runs as root.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};
use std::sync::LazyLock;

use anyhow::Result;
use toml::{Table, Value};

use super::command::{PLACEHOLDERS, Variables, is_variable};
use super::definition::{Definition, Kind, Mount};
use super::locate::{
    HostProgram, RUSTUP_TARGET, find_libstdbuf, find_program, prefix_mounts, rustup_toolchain,
};
use super::{Catalog, Root, Runtime, SHARED_ROOT, ZygoteProfile};
use crate::config::Config;
use crate::jail::{SUPPORT, WORKSPACE};
use crate::limits::Bounds;
use crate::protocol::MissingRuntime;

static BUILTIN: LazyLock<Table> =
    LazyLock::new(|| include_str!("builtin.toml").parse().expect("builtin.toml is TOML"));

/// A key of a runtime's table, and what is wrong with it.
type Problem = (&'static str, String);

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

impl Catalog {
    pub fn discover(config: &Config) -> Result<Self> {
        let mut catalog = Self { roots: vec![Root::default()], ..Self::default() };
        let own = config.runtime_tables()?;
        for name in BUILTIN.keys().chain(own.keys().filter(|name| !BUILTIN.contains_key(*name))) {
            let wrong = |(key, problem): Problem| {
                config.error(&["runtimes", name, key][..2 + usize::from(!key.is_empty())], problem)
            };
            let definition = merge(name, own.get(name).and_then(Value::as_table)).map_err(wrong)?;
            if definition.disabled {
                continue;
            }
            check(name, &definition, &config.ceilings()).map_err(wrong)?;
            let missing = MissingRuntime {
                name: name.clone(),
                extensions: definition.extensions.clone(),
                install: definition.install.clone(),
            };
            let optional =
                BUILTIN.contains_key(name) && definition.prefix.is_none() && definition.root.is_none();
            match catalog.add(name, definition, config) {
                Ok(()) => {}
                Err(("programs", _)) if optional => catalog.missing.push(missing),
                Err(problem) => return Err(wrong(problem)),
            }
        }
        for runtime in &catalog.runtimes {
            let is_own = own.get(&runtime.name).is_some_and(|table| table.get("aliases").is_some());
            for alias in runtime.definition.aliases.iter().filter(|_| is_own) {
                if let Some(other) = catalog.find(alias).filter(|found| found.name != runtime.name) {
                    let problem = format!("{alias:?} already means {}", other.name);
                    return Err(config.error(&["runtimes", &runtime.name, "aliases"], problem));
                }
            }
        }
        Ok(catalog)
    }

    fn add(&mut self, name: &str, definition: Definition, config: &Config) -> Result<(), Problem> {
        let mut root = Root { image: definition.root.clone(), mounts: definition.mounts.clone() };
        root.mounts.extend(prefix_mounts(&definition));
        let mut compile_root = root.clone();
        let (mut programs, mut host_programs) = (BTreeMap::new(), Vec::new());
        for (placeholder, names) in &definition.programs {
            let from_rustup = || {
                let toolchain =
                    (placeholder == "rustc" && definition.root.is_none()).then(rustup_toolchain)??;
                compile_root
                    .mounts
                    .push(Mount { source: toolchain.clone(), target: Some(RUSTUP_TARGET.into()) });
                Some((Path::new(RUSTUP_TARGET).join("bin/rustc"), toolchain.join("bin/rustc")))
            };
            let found = find_program(names, &definition, &root).or_else(from_rustup);
            let (inside, outside) =
                found.ok_or_else(|| ("programs", format!("found no {} there", names.join(" or "))))?;
            programs.insert(placeholder.clone(), inside.to_string_lossy().into_owned());
            host_programs.extend(HostProgram::open(&outside).filter(|_| !definition.compile.is_empty()));
        }
        let bin = definition.prefix.as_ref().map(|prefix| prefix.join("bin"));
        if let Some(bin) = &bin
            && !programs.is_empty()
            && !programs.values().any(|program| Path::new(program).starts_with(bin))
        {
            return Err(("prefix", format!("{} holds none of this runtime's programs", bin.display())));
        }
        let mut runtime = Runtime {
            name: name.into(),
            bin: bin.map(|bin| bin.to_string_lossy().into_owned()),
            libstdbuf: find_libstdbuf(&root),
            root: self.root_index(root),
            compile_root: self.root_index(compile_root),
            definition,
            programs,
            host_programs,
            zygotes: Vec::new(),
        };
        if runtime.definition.kind == Kind::Python && config.pool.warm && runtime.is_plain_python() {
            let preload = &runtime.definition.preload;
            runtime.zygotes =
                (0..=preload.len()).map(|count| self.add_zygote(&runtime, &preload[..count])).collect();
        }
        self.runtimes.push(runtime);
        Ok(())
    }

    fn root_index(&mut self, root: Root) -> usize {
        self.roots.iter().position(|known| *known == root).unwrap_or_else(|| {
            self.roots.push(root);
            self.roots.len() - 1
        })
    }

    fn add_zygote(&mut self, runtime: &Runtime, preload: &[String]) -> usize {
        let name = preload.last().map_or(runtime.name.clone(), |last| format!("{}+{last}", runtime.name));
        let variables =
            Variables::new(runtime, &Bounds::DEFAULTS).with("source", format!("{WORKSPACE}/main.py"));
        let (argv, env) =
            (variables.expand(&runtime.definition.run), variables.environment(&BTreeMap::new()));
        self.zygotes.push(ZygoteProfile { name, root: runtime.root, argv, env, preload: preload.to_vec() });
        self.zygotes.len() - 1
    }
}

impl Runtime {
    /// Whether it starts in the way that a zygote can stand in for, whatever the run's limits.
    fn is_plain_python(&self) -> bool {
        let Definition { run, source, env, compile, .. } = &self.definition;
        let sized = |value: &String| {
            ["{threads}", "{memory_mb}", "{heap_mb}", "{stack_kb}"].iter().any(|name| value.contains(name))
        };
        *run == ["{python}", "{source}"]
            && source == "main.py"
            && compile.is_empty()
            && !self.definition.large_stack
            && self.definition.unbuffered.is_empty()
            && !env.values().any(sized)
    }
}

/// The built-in table that applies, with the operator's laid over it.
fn merge(name: &str, own: Option<&Table>) -> Result<Definition, Problem> {
    let mut table = match own.and_then(|own| own.get("base")).and_then(Value::as_str) {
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
    for (key, value) in own.into_iter().flatten() {
        match (table.get_mut(key), value) {
            (Some(Value::Table(inherited)), Value::Table(own)) => inherited.extend(own.clone()),
            _ => drop(table.insert(key.clone(), value.clone())),
        }
    }
    table.try_into().map_err(|error: toml::de::Error| ("", error.message().into()))
}

fn check(name: &str, definition: &Definition, ceilings: &Bounds) -> Result<(), Problem> {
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
    let Definition { compile, run, version, prepare, programs, .. } = definition;
    for (key, command) in [("compile", compile), ("run", run), ("version", version), ("prepare", prepare)] {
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
        if key != "root" && nix::unistd::geteuid().is_root() && found.permissions().mode() & needed == 0 {
            return Err((
                key,
                format!("jails could not read {0}; chmod -R o+rX {0} lets them", path.display()),
            ));
        }
    }
    for target in definition.mounts.iter().map(Mount::target) {
        let reserved = ["/proc", SUPPORT].iter().any(|top| target.starts_with(top))
            || ["/dev", "/dev/pts", "/home"].iter().any(|path| target == Path::new(path))
            || crate::jail::scratch::PLACES.iter().any(|(_, place)| target == Path::new(place));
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

const _: () = assert!(SHARED_ROOT == 0, "`discover` makes the shared root first");
