//! From a fresh copy of the spawner to a locked-down PID 1. This folder runs with capabilities in the jail's user
//! namespace, and sees nothing of a client's.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use caps::CapSet;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, sethostname, setresgid, setresuid, setsid};
use seccompiler::BpfProgram;

use super::scratch::{self, Scratch};
use super::writable_root;
use crate::host::INOTIFY_LIMITS;
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::handover::{InitMain, LockedJail};
use crate::ipc::init::FromInit;
use crate::ipc::layout::USER_ID;
use crate::sys;

/// The namespaces that a jail is born with.
pub const FIRST_NAMESPACES: CloneFlags =
    CloneFlags::CLONE_NEWUSER.union(CloneFlags::CLONE_NEWPID).union(CloneFlags::CLONE_NEWNS);
/// Init makes these itself. A network takes long to make, and a spawner builds one jail at a time.
pub const LATER_NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWNET
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP);

pub struct Blueprint<'a> {
    pub server: &'a Channel,
    /// Says when the ids are mapped. In a warm jail, the worker then takes over the other end.
    pub peer: &'a Channel,
    /// The `tasks` files of the jail's v1 cgroups. On v2 it is born in its cgroup.
    pub cgroups: &'a [File],
    pub scratch: Scratch<'a>,
    pub seal: &'a BpfProgram,
    pub warm: bool,
    pub session: bool,
    pub writable_root: bool,
    pub user_account: bool,
    pub init: InitMain,
}

/// The life of a jail's first process. Returns its exit code.
pub fn main(jail: &Blueprint) -> i32 {
    let (server, worker, session) = (jail.server, jail.warm.then_some(jail.peer), jail.session);
    let served = build(jail).and_then(|scratch| {
        (jail.init)(LockedJail { server, worker, scratch, session, system: false, device: None })
    });
    match served {
        Ok(()) => 0,
        Err(failure) => {
            let _ = jail.server.send(&FromInit::Failed(failure), &[]);
            1
        }
    }
}

/// The order of set-up. `../zygote/zygote.py` takes a warm worker through the same steps.
fn build(jail: &Blueprint) -> Result<OwnedFd, Failure> {
    let channels = [jail.server.as_fd(), jail.peer.as_fd()];
    let keep: Vec<BorrowedFd> = channels.into_iter().chain(jail.cgroups.iter().map(AsFd::as_fd)).collect();
    sys::fd::close_all_but(&keep).step("close inherited descriptors")?;
    for mut tasks in jail.cgroups {
        tasks.write_all(b"0").step("join the cgroup")?;
    }
    sys::fd::close_all_but(&channels).step("close inherited descriptors")?;
    unshare(LATER_NAMESPACES).step("create the namespaces")?;
    sethostname("sandbox").step("set the host name")?;
    sys::network::loopback_up().step("bring up loopback")?;

    jail.peer.receive_bytes(&mut [0]).step("wait for the id maps")?;
    // Capabilities survive this, because uid 0 is not mapped here.
    let (uid, gid) = (Uid::from_raw(USER_ID), Gid::from_raw(USER_ID));
    setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid)).step("take the jail's uid")?;

    let scratch = jail.scratch.mount()?;
    scratch::mount_kernel_file_systems()?;
    // The setting is the jail's own network's, which has only its loopback.
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").step("open the ports below 1024")?;
    if jail.user_account {
        writable_root::rename_account().step("rename the account")?;
    }
    if jail.writable_root {
        writable_root::enter(&scratch).step("make the root writable")?;
    }
    setsid().step("start a session")?;
    set_resource_limits()?;
    for (file, most) in &*INOTIFY_LIMITS {
        std::fs::write(file, most).step("limit inotify")?;
    }

    sys::misc::drop_bounding_set(&[]).step("empty the bounding set")?;
    // Clearing the permitted set clears the effective one; a new user namespace starts without the other two.
    caps::clear(None, CapSet::Permitted).map_err(|_| Errno::last()).step("drop capabilities")?;
    prctl::set_no_new_privs().step("set no_new_privs")?;
    seccompiler::apply_filter(jail.seal).map_err(|_| Errno::last()).step("install the seccomp filter")?;
    Ok(scratch)
}

/// Limits that no cgroup covers. Address space is left alone, since V8, the JVM and OpenBLAS reserve a lot of it.
pub fn set_resource_limits() -> Result<(), Failure> {
    let limits = [
        (Resource::RLIMIT_NOFILE, 1024, 4096),
        (Resource::RLIMIT_STACK, 8 << 20, libc::RLIM_INFINITY),
        (Resource::RLIMIT_RTPRIO, 0, 0),
        (Resource::RLIMIT_NICE, 0, 0),
        // These three count against one allowance for all jails, so each jail gets a slice.
        (Resource::RLIMIT_SIGPENDING, 1024, 1024),
        (Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10),
        (Resource::RLIMIT_MSGQUEUE, 200 << 10, 200 << 10),
    ];
    for (resource, soft, hard) in limits {
        let within_ours = |(_, most): (_, u64)| setrlimit(resource, soft.min(most), hard.min(most));
        let set = setrlimit(resource, soft, hard).or_else(|_| getrlimit(resource).and_then(within_ours));
        set.step("set resource limits")?;
    }
    Ok(())
}
