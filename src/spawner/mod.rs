//! The privileged half of the daemon. Nothing here ever sees a client's code, arguments, variables or paths.
//!
//! [`start`] makes the daemon's cgroups and forks the keeper. The keeper stays root: it assembles the read-only
//! roots, starts the spawners, and cleans up after them. Each spawner is PID 1 of a user, pid and mount namespace of
//! its own, with no privilege on the host. It builds jails when the server asks, and its death kills them all.

pub mod cgroup;
mod check;
mod jails;
mod keeper;
pub mod message;
mod rootfs;
mod service;
mod uids;
mod zygotes;

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use nix::sched::CloneFlags;
use nix::unistd::{Gid, Uid, User};

use crate::channel::Channel;
use crate::config::Config;
use crate::jail::filter::Filters;
use crate::limits::Bounds;
use crate::runtime::Catalog;
use crate::runtime::command::CORES;
use crate::sys;
use cgroup::{JailsFolders, Tree};
use uids::UidBlock;

/// One spawner builds about 650 jails a second, which keeps this many cores busy with the shortest runs.
const CORES_PER_SPAWNER: usize = 3;

/// All that the keeper and the spawners know.
struct Setting<'a> {
    catalog: &'a Catalog,
    filters: Filters,
    cgroups: &'a Tree,
    /// Absent without root: every jail then has the daemon's uid.
    uids: Option<UidBlock>,
    /// The most that the server can ask for.
    ceilings: Bounds,
    spawners: usize,
    server: Option<(Uid, Gid)>,
    /// To remove at the end.
    socket: Option<PathBuf>,
}

/// The server's hold on the privileged half.
pub struct Started {
    pub spawners: Vec<Channel>,
    /// Closes when the keeper has cleaned up.
    pub keeper: Channel,
    /// The writable side of [`PREPARED`](crate::jail::PREPARED).
    pub prepared: OwnedFd,
    pub cgroups: JailsFolders,
    pub memory_budget_mb: u64,
    /// Who the server is to be. Absent without root.
    pub server: Option<(Uid, Gid)>,
}

/// Starts the keeper and waits until every spawner is ready. The process must still have one thread.
pub fn start(config: &Config, catalog: &Catalog, cgroups: Tree, socket: Option<PathBuf>) -> Result<Started> {
    let started = start_in(config, catalog, &cgroups, socket);
    if started.is_err() {
        cgroups.remove();
    }
    started
}

fn start_in(config: &Config, catalog: &Catalog, cgroups: &Tree, socket: Option<PathBuf>) -> Result<Started> {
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
    cgroups.configure(memory_budget_mb, uids.as_ref().map(UidBlock::spawner))?;
    let jails = cgroups.open_jails().context("cannot open the cgroup for jails")?;

    let (limits, compile) = (config.ceilings(), &config.compile);
    let setting = Setting {
        catalog,
        filters: Filters::compile()?,
        cgroups,
        ceilings: Bounds {
            memory_mb: limits.memory_mb.max(compile.memory_mb.get()),
            pids: limits.pids.max(compile.pids.get()),
            disk_mb: limits.disk_mb.max(compile.disk_mb.get()),
            ..limits
        },
        spawners: config.pool.spawners.map_or(CORES.div_ceil(CORES_PER_SPAWNER), usize::from),
        uids,
        server,
        socket,
    };
    let (spawners, far_ends): (Vec<_>, Vec<_>) =
        (0..setting.spawners).map(|_| Channel::pair()).collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
    let (keeper, far_end) = Channel::pair()?;
    sys::process::fork(CloneFlags::empty(), None, || keeper::main(&setting, far_end, far_ends))
        .context("cannot fork")?;

    let hear = |channel: &Channel| -> Result<Vec<OwnedFd>> {
        let (outcome, fds): (Result<(), String>, _) =
            channel.receive().context("a process of the daemon died while starting")?;
        outcome.map(|()| fds).map_err(|message| anyhow!(message))
    };
    let ready = hear(&keeper).and_then(|mut fds| {
        spawners.iter().try_for_each(|spawner| hear(spawner).map(drop))?;
        fds.pop().context("the keeper sent no descriptor")
    });
    match ready {
        Ok(prepared) => Ok(Started { spawners, keeper, prepared, cgroups: jails, memory_budget_mb, server }),
        Err(error) => {
            drop((spawners, keeper));
            sys::process::reap(true);
            Err(error)
        }
    }
}
