//! Forks the keeper, and waits until it and the spawners are ready.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::CloneFlags;
use nix::unistd::{Gid, Uid, User};

use super::discover::discover_with;
use super::images;
use crate::config::limits::Bounds;
use crate::config::storage::Storage;
use crate::config::{Config, Source};
use crate::host::CORES;
use crate::ipc::channel::Channel;
use crate::ipc::handover::{Started, StoreMain};
use crate::ipc::keeper::{Generation, Wish};
use crate::languages;
use crate::privileged::cgroups::Tree;
use crate::privileged::keeper;
use crate::privileged::lockdown::filter::Filters;
use crate::privileged::setting::{Loaded, Recipe, Setting};
use crate::privileged::uids::UidBlock;
use crate::sys;

/// One spawner can keep this many cores busy with the shortest runs.
const CORES_PER_SPAWNER: usize = 3;

const ZYGOTE_FILES: [(&str, &str); 2] = [
    ("python/sitecustomize.py", include_str!("../zygote/sitecustomize.py")),
    ("python/zygote.py", include_str!("../zygote/zygote.py")),
];

/// A reload reads `file`. Also returns who the server is to be, if root started the daemon. The process must still have one thread.
pub fn start(
    config: &Config,
    file: Option<&Path>,
    cgroups: Tree,
    socket: Option<PathBuf>,
    store: StoreMain,
) -> Result<(Started, Option<(Uid, Gid)>)> {
    let started = start_in(config, file, &cgroups, socket, store);
    if started.is_err() {
        cgroups.remove();
    }
    started
}

fn start_in(
    config: &Config,
    file: Option<&Path>,
    cgroups: &Tree,
    socket: Option<PathBuf>,
    store: StoreMain,
) -> Result<(Started, Option<(Uid, Gid)>)> {
    let uids = Uid::effective().is_root().then(|| UidBlock::claim(&config.uids)).transpose()?;
    let server = match (&uids, &config.server.user) {
        (None, _) => None,
        (Some(block), None) => Some((block.server().into(), block.server().into())),
        (Some(_), Some(name)) => {
            let user = User::from_name(name)?
                .with_context(|| format!("there is no user {name:?} for the server"))?;
            anyhow::ensure!(!user.uid.is_root(), "the server's user must not be root");
            Some((user.uid, user.gid))
        }
    };
    let memory_budget_mb =
        config.scheduler.memory_mb.map_or_else(|| cgroups.default_memory_budget_mb(), |set| Ok(set.get()))?;
    let spawner = uids.as_ref().map(UidBlock::spawner);
    cgroups.configure(memory_budget_mb, spawner)?;
    let shared_mb = config.sessions.overcommit_mb.map_or(0, u64::from);
    if shared_mb > memory_budget_mb / 8 * 7 {
        let problem =
            format!("it may be seven eighths of the memory budget, which is {memory_budget_mb} MiB");
        return Err(config.error(&["sessions", "overcommit_mb"], problem));
    } else if shared_mb > 0 {
        cgroups.add_overcommitted(shared_mb, spawner)?;
    }
    let memory_budget_mb = memory_budget_mb - shared_mb;
    let jails = cgroups.open_jails().context("cannot open the cgroup for jails")?;

    let setting = Setting {
        recipe: Recipe {
            roots: Vec::new(),
            zygotes: Vec::new(),
            ceilings: config.ceilings(),
            system: config.system.clone(),
            storage: Storage::new(&config.storage_dir().unwrap_or_default()),
        },
        support: ZYGOTE_FILES.into_iter().chain(languages::support_files()).collect(),
        init: crate::init::main,
        store,
        filters: Filters::compile(config.server.ptrace)?,
        cgroups,
        spawners: config.pool.spawners.map_or(CORES.div_ceil(CORES_PER_SPAWNER), usize::from),
        uids,
        has_subordinate_ids: false,
        server,
        socket,
    };
    let mut sources = Vec::new();
    let next = |wish| {
        let (mut read, image) = match wish {
            Wish::Reload if sources.is_empty() => return load(config, None, &mut sources),
            Wish::Reload => (Config::load(file)?, None),
            // The file may have changed since, and only a reload applies that.
            Wish::Image { configuration, name } => {
                (Source::parse(sources.get(configuration).context("no such configuration")?)?, Some(name))
            }
        };
        read.keep_fixed(config);
        load(&read, image.as_deref(), &mut sources)
    };
    let (keeper, far_end) = Channel::pair()?;
    sys::process::fork(CloneFlags::empty(), None, || keeper::main(setting, next, far_end))
        .context("cannot fork")?;
    match Generation::receive(&keeper) {
        Ok(first) => Ok((
            Started { keeper, first, cgroups: jails, memory_budget_mb, own_uids: server.is_some() },
            server,
        )),
        Err(error) => {
            drop(keeper);
            sys::process::reap(true);
            Err(error)
        }
    }
}

/// In the keeper: all that follows from one reading of the configuration. `sources` has each text that it has had.
fn load(config: &Config, image: Option<&str>, sources: &mut Vec<Source>) -> Result<Loaded> {
    let (image, mounted) = image.map(|name| images::mount(config, name)).transpose()?.unzip();
    let mut catalog = discover_with(config, image)?;
    catalog.configuration = sources.iter().position(|known| *known == config.source).unwrap_or_else(|| {
        sources.push(config.source.clone());
        sources.len() - 1
    });
    let description = serde_json::to_string(&(&config.source, &catalog))?;
    let held = catalog.held().filter_map(|held| held.replace(None)).collect();
    let (limits, compile) = (config.ceilings(), &config.compile);
    let ceilings = Bounds {
        memory_mb: limits.memory_mb.max(compile.memory_mb.get()),
        pids: limits.pids.max(compile.pids.get()),
        disk_mb: limits.disk_mb.max(compile.disk_mb.get()),
        ..limits
    };
    Ok(Loaded {
        recipe: Recipe {
            roots: catalog.roots,
            zygotes: catalog.zygotes,
            ceilings,
            system: config.system.clone(),
            storage: Storage::new(&config.storage_dir().unwrap_or_default()),
        },
        description,
        held,
        mounted,
    })
}
