//! Checks a run request, and settles its runtime and limits. What passes here can only fail as a program.

use std::collections::BTreeMap;
use std::path::Path;

use super::budget;
use crate::config::Config;
use crate::config::limits::{self, Bounds};
use crate::ipc::layout::WORKSPACE;
use crate::languages::command::is_variable;
use crate::languages::line_ends;
use crate::languages::python::task;
use crate::languages::rules::Source;
use crate::languages::{Environment, Runtime};
use crate::protocol::{Bytes, ErrorCode, ErrorReply, Limits, RunRequest};
use crate::server::egress::Grants;
use crate::server::engine::context::Engine;
use crate::server::engine::plan::Plan;
use crate::server::util::{SCAN_COST, heavy};

const MAX_FILES: usize = 10_000;
const MAX_LABEL_BYTES: usize = 256;
const MAX_TOOLS: usize = 256;
const MAX_OUTPUTS: usize = 1000;
const MAX_PATH_BYTES: usize = 1024;
/// Linux's limits on one argument, and, with some room, on all of them under an 8 MiB stack.
const MAX_WORD_BYTES: usize = (128 << 10) - 1;
const MAX_WORDS_BYTES: usize = 1900 << 10;

pub fn require(holds: bool, problem: impl std::fmt::Display) -> Result<(), ErrorReply> {
    if holds { Ok(()) } else { Err(ErrorReply::invalid(problem)) }
}

pub fn at_most(count: usize, most: usize, what: &str) -> Result<(), ErrorReply> {
    if count <= most {
        Ok(())
    } else {
        Err(ErrorReply::new(ErrorCode::TooLarge, format_args!("{what}: {count}, and the most is {most}")))
    }
}

pub fn environment<'a>(
    engine: &'a Engine,
    name: Option<&str>,
) -> Result<Option<&'a Environment>, ErrorReply> {
    name.map(|name| engine.catalog.environment(name).map_err(ErrorReply::invalid)).transpose()
}

pub fn runtime<'a>(
    engine: &'a Engine,
    environment: Option<&'a Environment>,
    language: &str,
) -> Result<&'a Runtime, ErrorReply> {
    engine
        .catalog
        .find_in(environment, language)
        .map_err(|cause| ErrorReply::new(ErrorCode::UnsupportedLanguage, cause))
}

pub fn defaults_for(config: &Config, runtime: Option<&Runtime>) -> Bounds {
    config.defaults().with(&runtime.map(|runtime| runtime.definition.limits.to_limits()).unwrap_or_default())
}

/// `defaults`, with what the client asked for.
pub fn bounds(config: &Config, defaults: &Bounds, asked: &Limits) -> Result<Bounds, ErrorReply> {
    limits::check(asked)
        .map_err(|(name, problem)| ErrorReply::invalid(format_args!("limits.{name}: {problem}")))?;
    match config.ceilings().exceeded_by(asked) {
        Some((name, ceiling)) => Err(ErrorReply::new(
            ErrorCode::NotPermitted,
            format_args!("limits.{name} may be at most {ceiling} on this host"),
        )),
        None => Ok(defaults.with(asked)),
    }
}

pub fn plan<'a>(
    engine: &'a Engine,
    request: RunRequest,
    defaults: Option<&Bounds>,
) -> Result<Plan<'a>, ErrorReply> {
    require(request.user.is_none(), "user needs a system session")?;
    plan_in(engine, environment(engine, request.environment.as_deref())?, request, defaults)
}

/// As [`plan`], for a session, which knows its environment and has checked the user.
pub fn plan_in<'a>(
    engine: &'a Engine,
    environment: Option<&'a Environment>,
    mut request: RunRequest,
    defaults: Option<&Bounds>,
) -> Result<Plan<'a>, ErrorReply> {
    let config = &engine.config;
    if let Some(bytes) = &request.code_bytes {
        let alone = request.code.is_none() && request.session.is_none();
        require(alone, "code_bytes takes the place of code, and not in a session")?;
        request.code = Some(String::from_utf8_lossy(bytes).into());
    }
    request.code.iter_mut().for_each(line_ends::tidy);
    let runtime = match (&request.argv, &request.language, &request.code) {
        (Some(argv), None, None) => {
            require(argv.first().is_some_and(|name| !name.is_empty()), "argv must name a program")
                .map(|()| None)?
        }
        (Some(_), ..) => return Err(ErrorReply::invalid("give either argv, or language and code")),
        (None, None, _) => return Err(ErrorReply::invalid("give language and code, or else argv")),
        (None, Some(language), code) => {
            let runtime = runtime(engine, environment, language)?;
            // Notebooks have blank cells.
            let may_be_blank = request.allow_empty || request.session.is_some();
            let given = code.as_ref().is_some_and(|code| may_be_blank || !code.trim().is_empty());
            require(given, "code is blank")?;
            Some(runtime)
        }
    };
    let bounds = bounds(config, defaults.unwrap_or(&defaults_for(config, runtime)), &request.limits)?;
    check_words(request.argv.iter().flatten().chain(&request.args), &request.env)?;
    let budget = budget::read(config, request.allow.as_deref())?;
    if let Some(entry) = request.imports.as_ref().and_then(|lists| lists.misspelt()) {
        return Err(ErrorReply::invalid(format_args!("imports: \"{entry:.64}\" is not a module's name")));
    }
    at_most(request.outputs.as_ref().map_or(0, Vec::len), MAX_OUTPUTS, "outputs")?;
    for pattern in request.outputs.iter().flatten() {
        check_path("outputs", pattern)?;
        require(
            !pattern.split('/').any(|part| part == ".."),
            format_args!("outputs: {pattern:?} must not contain .."),
        )?;
    }
    request.cwd.iter().try_for_each(|cwd| check_path("cwd", cwd))?;
    request.files = normalise_files(std::mem::take(&mut request.files))?;

    for mount in runtime.iter().flat_map(|runtime| &runtime.definition.mounts) {
        let covered = |path: &&String| Path::new(WORKSPACE).join(path).starts_with(mount.target());
        if let Some(path) = request.files.keys().find(covered) {
            return Err(ErrorReply::invalid(format_args!("files: {path:?} is in a read-only mount")));
        }
    }

    let read = |(runtime, code): (&Runtime, &str)| {
        let size = code.len() + request.files.values().map(|data| data.len()).sum::<usize>();
        let source = Source { definition: &runtime.definition, code, files: &request.files };
        heavy(size * SCAN_COST, || source.read(runtime.rules()))
    };
    let mut reading = runtime.zip(request.code.as_deref()).map(read).unwrap_or_default();
    if request.preload == Some(false) {
        reading.preload = 0;
        reading.set = None;
    }
    if request.rename_code && reading.make_way_for(&request.files) {
        // A zygote has its script's name from its start.
        request.warm = Some(false);
    }
    require(request.stack_mb != Some(0), "stack_mb must be at least 1")?;
    require(request.stack_mb.is_none() || request.session.is_none(), "stack_mb cannot be set in a session")?;
    request.stack_mb = request.stack_mb.map(|mb| mb.min(bounds.memory_mb));
    let mut plan = Plan {
        request,
        environment,
        runtime,
        reading,
        bounds,
        grants: budget.as_ref().map(|budget| Grants::of(budget, &config.network)),
        budget,
        audit: false,
        style: Default::default(),
    };
    budget::add_variables(&mut plan)?;
    add_tools(&mut plan)?;
    if let Some(name) = runtime.map(|_| &plan.reading.file_name).filter(|_| plan.request.session.is_none()) {
        let clash = plan.request.files.keys().any(|path| path.split('/').next() == Some(name));
        require(!clash, format_args!("files: {name:?} is where the code goes"))?;
    }
    Ok(plan)
}

fn add_tools(plan: &mut Plan) -> Result<(), ErrorReply> {
    let RunRequest { tools, session, .. } = &plan.request;
    if tools.is_empty() {
        return Ok(());
    }
    at_most(tools.len(), MAX_TOOLS, "tools")?;
    if let Some(name) = tools.iter().find(|name| !task::is_name(name)) {
        return Err(ErrorReply::invalid(format_args!(
            "tools: \"{name:.64}\" is not the name of a Python function"
        )));
    }
    let can_call = |runtime: &Runtime| {
        if session.is_some() { runtime.is_python() } else { task::can_take_tasks(&runtime.definition) }
    };
    require(plan.runtime.is_some_and(can_call), "tools are for Python")?;
    plan.style.task = session.is_none().then(|| task::tools(tools));
    Ok(())
}

pub fn check_words<'a>(
    arguments: impl Iterator<Item = &'a String>,
    env: &BTreeMap<String, String>,
) -> Result<(), ErrorReply> {
    let mut lengths = Vec::new();
    for argument in arguments {
        require(!argument.contains('\0'), "an argument contains a NUL character")?;
        lengths.push(argument.len());
    }
    for (name, value) in env {
        require(
            is_variable(name, value),
            format_args!(
                "env: {:?} is empty or has a = in its name, or contains a NUL character",
                format!("{name:.64}")
            ),
        )?;
        lengths.push(name.len() + 1 + value.len());
    }
    at_most(lengths.iter().copied().max().unwrap_or(0), MAX_WORD_BYTES, "bytes in one argument or variable")?;
    at_most(
        lengths.iter().map(|length| length + 1 + size_of::<usize>()).sum(),
        MAX_WORDS_BYTES,
        "bytes in all arguments and variables",
    )
}

pub fn check_label(label: Option<&str>) -> Result<(), ErrorReply> {
    at_most(label.map_or(0, str::len), MAX_LABEL_BYTES, "bytes in label")
}

/// For any path that init will resolve inside the jail.
pub fn check_path(field: &str, path: &str) -> Result<(), ErrorReply> {
    require(path.len() <= MAX_PATH_BYTES, format_args!("{field}: a path is over {MAX_PATH_BYTES} bytes"))?;
    require(!path.is_empty() && !path.contains('\0'), format_args!("{field}: {path:?} is not a path"))
}

/// `path` without `.` and doubled slashes, if it names a file under the workspace.
pub fn normalise(path: &str) -> Result<String, ErrorReply> {
    check_path("files", path)?;
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    require(
        !path.starts_with('/') && !parts.contains(&".."),
        format_args!("files: {path:?} must be relative and stay in the workspace"),
    )?;
    require(!parts.is_empty() && !path.ends_with('/'), format_args!("files: {path:?} names no file"))?;
    require(
        parts.iter().all(|part| part.len() <= 255),
        format_args!("files: a part of {path:?} is over 255 bytes"),
    )?;
    Ok(parts.join("/"))
}

fn normalise_files(files: BTreeMap<String, Bytes>) -> Result<BTreeMap<String, Bytes>, ErrorReply> {
    at_most(files.len(), MAX_FILES, "files")?;
    let mut normal = BTreeMap::new();
    for (path, data) in files {
        require(
            normal.insert(normalise(&path)?, data).is_none(),
            format_args!("files: {path:?} is given twice"),
        )?;
    }
    for path in normal.keys() {
        let folder =
            path.match_indices('/').map(|(end, _)| &path[..end]).find(|folder| normal.contains_key(*folder));
        require(
            folder.is_none(),
            format_args!("files: {:?} is both a file and a folder", folder.unwrap_or_default()),
        )?;
    }
    Ok(normal)
}
