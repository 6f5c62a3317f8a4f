//! What sets a system session apart: its image, its users, and its variables.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use super::disk::{Disk, has_less_room};
use super::rootless;
use crate::config::Config;
use crate::config::folders::Folder;
use crate::config::limits::Bounds;
use crate::config::storage::Storage;
use crate::host::OWNER;
use crate::ipc::init::Exec;
use crate::ipc::spawner::LayerId;
use crate::languages::command::{PATH, Variables};
use crate::languages::{Environment, IMAGE_RUNTIMES};
use crate::protocol::{ErrorCode, ErrorReply, Limits, Mount, RunRequest, SessionOptions};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::ops::store::{Files, Host, Origin};
use crate::server::ops::validate::{self, require};
use crate::sys::subordinate::Subordinate;

pub const ROOT: &str = "root";
/// For an image that names none, as in Docker.
const IMAGE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A smaller disk has no room for the folders that every session has.
const MIN_DISK_MB: u64 = 16;
const MAX_USER_BYTES: usize = 256;
const MAX_GROUPS_BYTES: usize = 16 << 10;
const MAX_MOUNTS: usize = 32;

pub struct System {
    /// For whatever names no other.
    pub user: Mutex<String>,
    /// What it started from.
    pub files: Files,
    pub disk: Disk,
    /// The layer of its last snapshot or fork.
    pub last_saved: Mutex<Option<LayerId>>,
}

/// Checks that the caller may have system sessions at all. Returns their ids, if the daemon lacks root.
pub fn check_permission(engine: &Engine, caller: &Caller) -> Result<Option<Subordinate>, ErrorReply> {
    let not_permitted = |why: String| Err(ErrorReply::new(ErrorCode::NotPermitted, why));
    if !caller.tenant.rules.system.unwrap_or(false) && !caller.peer.owner().is_operator() {
        let name = &caller.tenant.name;
        return not_permitted(format!(
            "the tenant {name} may not open system sessions; the operator allows that with `system = true` in its table of [tenants]"
        ));
    }
    (!OWNER.is_root()).then(|| rootless::check_daemon(engine)).transpose()
}

/// Checks that the caller may open a system session with these options, and finds its files unless they are `known`.
pub fn check(
    engine: &Engine,
    caller: &Caller,
    options: &SessionOptions,
    known: Option<Origin>,
) -> Result<Origin, ErrorReply> {
    let config = &engine.config;
    let subordinate = check_permission(engine, caller)?;
    if has_less_room(&engine.storage_dir(), config.storage.keep_free_mb) {
        return Err(ErrorReply::internal("the host's storage.dir has less room than storage.keep_free_mb"));
    }
    require(options.allow.is_none(), "a system session takes no allow; open_network gives it a network")?;
    require(
        !options.writable_root && !options.user_account,
        "a system session takes no writable_root or user_account",
    )?;
    let names = options.groups.iter().flat_map(|(group, names)| names.iter().chain([group]));
    validate::at_most(names.map(|name| name.len() + 1).sum(), MAX_GROUPS_BYTES, "bytes in groups")?;
    validate::at_most(options.mounts.len(), MAX_MOUNTS, "mounts")?;
    options.mounts.iter().try_for_each(|mount| check_mount(engine, caller, mount))?;
    let storage = Storage::new(&engine.storage_dir());
    let find = |name: &String| {
        validate::check_path("environment", name)?;
        storage.find_image(name).map_err(|error| ErrorReply::invalid(format_args!("{error:#}")))
    };
    let origin = match known {
        Some(origin) => origin,
        None => options.environment.as_ref().map_or(Ok(None), find)?.map(Origin::from).unwrap_or_else(|| {
            Files { host: Some(Host { environment: options.environment.clone() }), ..Files::default() }.into()
        }),
    };
    subordinate.map_or(Ok(()), |ids| rootless::check_files(&storage, &origin.files, ids))?;
    Ok(origin)
}

fn check_mount(engine: &Engine, caller: &Caller, mount: &Mount) -> Result<(), ErrorReply> {
    let Mount { source, target, read_only } = mount;
    [source, target]
        .iter()
        .try_for_each(|path| validate::check_path("a mount's path", &path.to_string_lossy()))?;
    let is_plain =
        target.is_absolute() && target.parent().is_some() && !target.iter().any(|part| part == "..");
    require(is_plain, "a mount's target must be an absolute path beneath /")?;
    let is_for_tenant = |folder: &Folder| {
        folder.tenants.as_ref().is_none_or(|names| names.iter().any(|name| **name == *caller.tenant.name))
    };
    let why =
        match Folder::of(&engine.config.system.folders, mount).filter(|(folder, _)| is_for_tenant(folder)) {
            _ if !OWNER.is_root() => "the daemon was started without root",
            None => "the operator has not listed it for this tenant in [[system.folders]]",
            Some((folder, _)) if !folder.writable && !read_only => {
                "the operator has listed it as read-only in [[system.folders]]"
            }
            Some(_) => return Ok(()),
        };
    Err(ErrorReply::new(ErrorCode::NotPermitted, format_args!("cannot mount {}: {why}", source.display())))
}

/// Where the runtimes of a session with these files are. Absent: on the host.
pub fn runtimes<'a>(engine: &'a Engine, files: &Files) -> Result<Option<&'a Environment>, ErrorReply> {
    match &files.host {
        Some(Host { environment }) => validate::environment(engine, environment.as_deref()),
        None => Ok(Some(&IMAGE_RUNTIMES)),
    }
}

/// As [`validate::bounds`], with a system session's own default for `pids`, and its default and ceiling for `disk_mb`.
pub fn bounds(config: &Config, defaults: &Bounds, asked: &Limits) -> Result<Bounds, ErrorReply> {
    let defaults = &Bounds { pids: config.system.pids.get().min(config.ceilings().pids), ..*defaults };
    if !OWNER.is_root() {
        return rootless::bounds(config, defaults, asked);
    }
    let most = config.system.max_disk_mb.get();
    let disk_mb = asked.disk_mb.unwrap_or(config.system.disk_mb.get().min(most));
    require(
        disk_mb >= MIN_DISK_MB,
        format_args!("limits.disk_mb: it must be at least {MIN_DISK_MB} in a system session"),
    )?;
    if disk_mb > most {
        let message = format!("limits.disk_mb may be at most {most} for a system session on this host");
        return Err(ErrorReply::new(ErrorCode::NotPermitted, message));
    }
    Ok(Bounds { disk_mb, ..validate::bounds(config, defaults, &Limits { disk_mb: None, ..*asked })? })
}

/// Fills in the user, the working folder and the variables that the client has left to the image. Returns its files.
pub fn take_defaults(
    options: &mut SessionOptions,
    origin: Origin,
    environment: Option<&Environment>,
) -> Files {
    let Origin { files, user, cwd, env: own } = origin;
    let mut env = BTreeMap::from([("PATH".into(), IMAGE_PATH.into())]);
    if files.host.is_some() {
        let first =
            environment.and_then(|each| each.bin.as_ref()).map(|bin| format!("{bin}:")).unwrap_or_default();
        env.insert("PATH".into(), format!("{first}/usr/local/sbin:{PATH}:/usr/sbin:/sbin"));
        env.insert("LANG".into(), "C.UTF-8".into());
        env.extend(environment.into_iter().flat_map(|each| each.env.clone()));
    }
    env.extend(own);
    env.append(&mut options.env);
    options.env = env;
    options.user = options.user.take().or(user.filter(|user| !user.is_empty()));
    let start = Path::new("/").join(cwd.unwrap_or_default());
    let cwd = options.cwd.iter().fold(start, |start, asked| start.join(asked));
    options.cwd = Some(cwd.to_string_lossy().into());
    files
}

pub fn check_user(user: Option<&str>, is_system: bool) -> Result<(), ErrorReply> {
    let Some(user) = user else { return Ok(()) };
    require(is_system, "user needs a system session")?;
    let is_plain =
        user.len() <= MAX_USER_BYTES && user.split(':').count() <= 2 && !user.split(':').any(str::is_empty);
    require(is_plain, "user must be a name or a uid, with or without a colon and a group")
}

/// Makes `exec` run as the request's user, with its variables and its runtime's, and none of a plain jail's.
pub fn adapt(exec: &mut Exec, request: &RunRequest) {
    let plain = Variables::default().environment(&BTreeMap::new());
    let is_given =
        |variable: &str| variable.split_once('=').is_some_and(|(name, _)| request.env.contains_key(name));
    exec.env.retain(|variable| is_given(variable) || !plain.contains(variable));
    exec.user.clone_from(&request.user);
}
