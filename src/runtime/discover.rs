//! Finding the runtimes on the host. Nothing is executed here: this runs as root.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use toml::{Table, Value};

use super::command::Variables;
use super::definition::{Definition, Kind, Mount};
use super::{Catalog, Root, Runtime, SHARED_ROOT, ZygoteProfile};
use crate::config::Config;
use crate::jail::{SUPPORT, WORKSPACE};
use crate::limits::Bounds;
use crate::protocol::MissingRuntime;

static BUILTIN: LazyLock<Table> =
    LazyLock::new(|| include_str!("builtin.toml").parse().expect("builtin.toml is TOML"));

/// The system's own folders. The daemon's `PATH` is not searched: it may lead to a version manager's shims.
const FOLDERS: [&str; 3] = ["/usr/bin", "/usr/local/bin", "/bin"];
/// Where compilers see a rustup toolchain, whoever's home it is in.
const RUSTUP_TARGET: &str = "/opt/rust";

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
        Ok(catalog)
    }

    fn add(&mut self, name: &str, definition: Definition, config: &Config) -> Result<(), Problem> {
        let mut root = Root { image: definition.root.clone(), mounts: definition.mounts.clone() };
        if let (Some(prefix), None) = (&definition.prefix, &root.image) {
            root.mounts
                .extend([prefix.clone()].into_iter().chain(virtualenv_base(prefix)).map(Mount::in_place));
        }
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
            host_programs.push(outside);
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
            root: self.root_index(root),
            compile_root: self.root_index(compile_root),
            definition,
            programs,
            host_programs,
            lean_zygote: None,
            loaded_zygote: None,
        };
        if runtime.definition.kind == Kind::Python && config.pool.warm && runtime.is_plain_python() {
            let preload = runtime.definition.preload.clone();
            runtime.lean_zygote = Some(self.add_zygote(&runtime, name.into(), vec![]));
            runtime.loaded_zygote =
                (!preload.is_empty()).then(|| self.add_zygote(&runtime, format!("{name}+preload"), preload));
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

    fn add_zygote(&mut self, runtime: &Runtime, name: String, preload: Vec<String>) -> usize {
        let variables =
            Variables::new(runtime, &Bounds::DEFAULTS).with("source", format!("{WORKSPACE}/main.py"));
        let (argv, env) =
            (variables.expand(&runtime.definition.run), variables.environment(&BTreeMap::new()));
        self.zygotes.push(ZygoteProfile { name, root: runtime.root, argv, env, preload });
        self.zygotes.len() - 1
    }
}

impl Runtime {
    /// Whether it starts in the way that a zygote can stand in for, whatever the run's limits.
    fn is_plain_python(&self) -> bool {
        let Definition { run, source, env, compile, .. } = &self.definition;
        let sized = |value: &String| {
            ["{threads}", "{memory_mb}", "{heap_mb}"].iter().any(|name| value.contains(name))
        };
        *run == ["{python}", "{source}"]
            && source == "main.py"
            && compile.is_empty()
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
    if let Some(variable) =
        definition.env.iter().find(|(name, value)| !super::command::is_variable(name, value))
    {
        return Err(("env", format!("{:?} cannot be a variable", variable.0)));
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
        fs::metadata(path).map_err(|error| (key, format!("{}: {error}", path.display())))?;
    }
    for target in definition.mounts.iter().map(Mount::target) {
        let reserved = ["/proc", SUPPORT].iter().any(|top| target.starts_with(top))
            || ["/", "/dev", "/dev/pts", "/home"].iter().any(|path| target == Path::new(path))
            || crate::jail::scratch::PLACES.iter().any(|(_, place)| target == Path::new(place));
        if reserved || !target.is_absolute() || target.components().any(|part| part == Component::ParentDir) {
            return Err((
                "mounts",
                format!("{} cannot be a target; use an absolute path such as /data", target.display()),
            ));
        }
    }
    Ok(())
}

/// A program's path inside the jail and on the host.
fn find_program(names: &[String], definition: &Definition, root: &Root) -> Option<(PathBuf, PathBuf)> {
    let folders = definition.prefix.iter().map(|prefix| prefix.join("bin")).chain(FOLDERS.map(PathBuf::from));
    let mut candidates = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    candidates.find_map(|inside| {
        let mounted = root
            .mounts
            .iter()
            .find_map(|mount| Some(mount.source.join(inside.strip_prefix(mount.target()).ok()?)));
        let in_image = || Some(root.image.as_ref()?.join(inside.strip_prefix("/").ok()?));
        match mounted.or_else(in_image) {
            // A link there may be absolute, and then only makes sense inside.
            Some(outside) => outside.symlink_metadata().is_ok().then_some((inside, outside)),
            None => {
                let real = inside.canonicalize().ok()?;
                let visible = ["/usr", "/bin"].iter().any(|top| real.starts_with(top));
                (visible && !real.ends_with("rustup")).then_some((inside.clone(), inside))
            }
        }
    })
}

/// What a virtualenv needs beside itself, if its Python is not the system's: that installation, under each name used.
fn virtualenv_base(prefix: &Path) -> Vec<PathBuf> {
    let python = prefix.join("bin/python");
    let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).unwrap_or_default();
    let home = settings.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == "home");
    let bins = [
        home.map(|(_, value)| PathBuf::from(value.trim())),
        python.canonicalize().ok().and_then(|real| Some(real.parent()?.into())),
    ];
    let holds_python = |base: &PathBuf| {
        let is_library = |entry: fs::DirEntry| entry.path().join("os.py").is_file();
        fs::read_dir(base.join("lib")).is_ok_and(|entries| entries.flatten().any(is_library))
    };
    let mut bases: Vec<PathBuf> =
        bins.into_iter().flatten().filter_map(|bin| Some(bin.parent()?.into())).collect();
    bases.retain(|base| {
        base.parent().is_some()
            && !base.starts_with("/usr")
            && !base.starts_with(prefix)
            && holds_python(base)
    });
    bases.dedup();
    bases
}

/// The default toolchain of the first rustup found: the daemon's own, that of whoever ran sudo, or a shared one.
fn rustup_toolchain() -> Option<PathBuf> {
    let user_home = |name: String| Some(nix::unistd::User::from_name(&name).ok()??.dir);
    let homes = [std::env::home_dir(), std::env::var("SUDO_USER").ok().and_then(user_home)];
    let named = std::env::var_os("RUSTUP_HOME").map(PathBuf::from);
    let mut rustups = named
        .into_iter()
        .chain(homes.into_iter().flatten().map(|home| home.join(".rustup")))
        .chain(["/usr/local/rustup".into()]);
    rustups.find_map(|rustup| {
        let settings: Table = fs::read_to_string(rustup.join("settings.toml")).ok()?.parse().ok()?;
        let toolchain = rustup.join("toolchains").join(settings.get("default_toolchain")?.as_str()?);
        toolchain.join("bin/rustc").is_file().then_some(toolchain)
    })
}

const _: () = assert!(SHARED_ROOT == 0, "`discover` makes the shared root first");
