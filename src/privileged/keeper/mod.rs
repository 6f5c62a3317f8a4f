//! The one process that stays root. It starts spawners, again at each reload, and cleans up at the end.
//!
//! A reload reads the files that the start did. The server can ask for one, or for an image of the store, and can say
//! nothing else.

pub(super) mod roots;

use std::fs;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use caps::CapSet;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Gid, Pid, Uid, seteuid, setgroups};

use super::setting::{Loaded, Setting};
use super::stage::STAGE;
use super::uids::{UidPool, write_maps};
use super::{spawner, system};
use crate::host::is_proc_covered;
use crate::ipc::channel::Channel;
use crate::ipc::keeper::{Generation, Wish};
use crate::sys;
use crate::sys::locked_folder::LockedFolder;
use crate::sys::subordinate::{Subordinate, enter_alone};

pub fn main(mut setting: Setting, mut load: impl FnMut(Wish) -> Result<Loaded>, server: Channel) -> i32 {
    let mut spawners = Vec::new();
    match set_up(&mut setting, &server) {
        Err(error) => _ = Generation::send(Err(error), &server),
        Ok(child_ended) => {
            let mut next = Some(Wish::Reload);
            while let Some(wish) = next {
                let made =
                    load(wish).and_then(|loaded| start_generation(&mut setting, loaded, &mut spawners));
                let _ = Generation::send(made, &server);
                next = wait_for_wish(&server, &child_ended, &mut spawners);
            }
        }
    }
    for spawner in spawners {
        let _ = kill(spawner, Signal::SIGKILL);
    }
    setting.cgroups.thaw();
    while sys::process::reap(true).is_some() {}
    sweep_disks(&setting);
    setting.cgroups.remove();
    if let Some(socket) = &setting.socket {
        // A dying server may not have closed its socket yet. When it does, this read ends.
        if let Ok(mut probe) = UnixStream::connect(socket) {
            let _ = probe.set_read_timeout(Some(Duration::from_secs(1))).and_then(|()| probe.read(&mut [0]));
        }
        // Another daemon may have taken the path since ours stopped listening.
        if UnixStream::connect(socket)
            .is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        {
            let _ = fs::remove_file(socket);
        }
    }
    0
}

/// Reaps the spawners of earlier generations meanwhile. Returns nothing once the server has finished or died.
fn wait_for_wish(server: &Channel, child_ended: &SignalFd, spawners: &mut Vec<Pid>) -> Option<Wish> {
    loop {
        let mut polled = [server.as_fd(), child_ended.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut polled, PollTimeout::NONE);
        let _ = child_ended.read_signal();
        while let Some((ended, _)) = sys::process::reap(false) {
            spawners.retain(|pid| *pid != ended);
        }
        if polled[0].any().unwrap_or(true) {
            return Wish::receive(server).ok();
        }
    }
}

/// Returns a descriptor that tells when a child has ended.
fn set_up(setting: &mut Setting, server: &Channel) -> Result<SignalFd> {
    // A signal to the whole process group is for the server to act on.
    SigSet::all().thread_set_mask()?;
    let stderr = std::io::stderr();
    let keep: Vec<BorrowedFd> = [stderr.as_fd(), server.as_fd()]
        .into_iter()
        .chain(setting.cgroups.descriptors())
        .chain(setting.uids.iter().flat_map(|block| [block.lock.as_fd(), block.in_use.as_fd()]))
        .collect();
    sys::fd::close_all_but(&keep)?;
    prctl::set_name(c"nscell-keeper")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    forbid_core_dumps().context("cannot forbid core dumps")?;

    if setting.uids.is_some() {
        setgroups(&[]).context("cannot drop the supplementary groups")?;
    } else {
        setting.has_subordinate_ids =
            become_root_of_own_namespace().context("cannot create a user namespace")?;
    }
    unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
    // What the host mounts later must be there at a reload.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)
        .context("cannot part from the host's mounts")?;
    // As under NVIDIA's container runtime. Without the privilege, the spawner fails, and says what to do.
    if is_proc_covered() {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        let _ = mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>);
    }
    Ok(SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Each spawner is born with a copy of the stage, so the keeper's own can go afterwards.
fn start_generation(setting: &mut Setting, loaded: Loaded, pids: &mut Vec<Pid>) -> Result<Generation> {
    let Loaded { recipe, description, held, mounted } = loaded;
    setting.recipe = recipe;
    sweep_disks(setting);
    roots::mount_tmpfs(STAGE.as_ref())?;
    let made = roots::assemble(setting).and_then(|prepared| {
        let spawners = (0..setting.spawners).map(|index| start_spawner(setting, index, pids));
        let spawners = spawners.collect::<Result<_>>()?;
        let takes_folders = setting.has_subordinate_ids && setting.recipe.system.unbounded_disk_without_root;
        // System sessions mount their images themselves, so they need no generation of an image.
        let has_system = (setting.uids.is_some() || takes_folders) && mounted.is_none();
        let system = has_system.then(|| start_system_spawner(setting, pids)).transpose()?;
        Ok(Generation { description, prepared, spawners, system, held })
    });
    umount2(STAGE, MntFlags::MNT_DETACH).context("cannot clear the stage")?;
    made
}

/// For every jail to inherit. Where cores are piped to a helper on the host, the kernel heeds no limit but 1.
fn forbid_core_dumps() -> nix::Result<()> {
    let piped = fs::read("/proc/sys/kernel/core_pattern").is_ok_and(|pattern| pattern.starts_with(b"|"));
    let limit = u64::from(piped).min(getrlimit(Resource::RLIMIT_CORE)?.1);
    setrlimit(Resource::RLIMIT_CORE, limit, limit)
}

/// Jails must not inherit a daemon's protection from the OOM killer, which also enforces their memory limits.
/// Written by root, the score is also the lowest that they can set.
fn expose_to_oom_killer(spawner: Pid) -> std::io::Result<()> {
    let file = format!("/proc/{spawner}/oom_score_adj");
    if fs::read_to_string(&file)?.starts_with('-') { fs::write(file, "0") } else { Ok(()) }
}

/// Says whether the user's subordinate ids are mapped there too. Images and system sessions have those.
fn become_root_of_own_namespace() -> Result<bool> {
    if Subordinate::find().and_then(|ids| ids.enter(0, system::SUBORDINATE.root)).is_ok() {
        return Ok(true);
    }
    enter_alone(Uid::from_raw(0), Gid::from_raw(0)).map(|()| false)
}

/// Deletes the folders of system sessions whose spawner has ended. Under root there are none.
fn sweep_disks(setting: &Setting) {
    if setting.has_subordinate_ids {
        LockedFolder::sweep(&setting.recipe.storage.disks());
    }
}

/// Returns the server's end of its channel.
fn start_spawner(setting: &Setting, index: usize, spawners: &mut Vec<Pid>) -> Result<Channel> {
    let shared = setting.uids.as_ref().map(|block| block.share(index, setting.spawners)).transpose()?;
    let (map, uids) = shared.unwrap_or_else(|| ("0 0 1".into(), UidPool::default()));
    let (far_end, server) = Channel::pair()?;
    let (go, wait) = Channel::pair()?;
    // The kernel counts a namespace's processes, watches and signals against its creator, who should not be root.
    if let Some(block) = &setting.uids {
        seteuid(block.spawner().into())
            .context("cannot take a uid from the range; in a container, set [uids] to one that it maps")?;
        caps::set(None, CapSet::Effective, &caps::read(None, CapSet::Permitted)?)?;
    }
    let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
    let forked = sys::process::fork(namespaces, None, || spawner::main(setting, &server, &wait, uids));
    seteuid(Uid::from_raw(0))?;
    let pid = forked.context("cannot create a user namespace")?;
    spawners.push(pid);
    write_maps(pid, &map, &map).context("cannot map the spawner's uids")?;
    expose_to_oom_killer(pid).context("cannot set the spawner's OOM score")?;
    go.send_bytes(b"!", &[])?;
    Ok(far_end)
}

/// Returns the server's end of its channel.
fn start_system_spawner(setting: &Setting, spawners: &mut Vec<Pid>) -> Result<Channel> {
    let (far_end, server) = Channel::pair()?;
    let namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
    let pid = sys::process::fork(namespaces, None, || system::main(setting, server))
        .context("cannot start the spawner of system sessions")?;
    spawners.push(pid);
    expose_to_oom_killer(pid).context("cannot set the spawner's OOM score")?;
    Ok(far_end)
}
