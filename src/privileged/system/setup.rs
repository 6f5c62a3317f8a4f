//! From a fresh copy of the system spawner, which is root, to a locked-down PID 1.
//!
//! The mounts are made before the session's user namespace is entered, so that namespace has no power over them.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, setgroups, sethostname, setresgid, setresuid, setsid, write};

use super::tree::{self, Tree};
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::handover::{InitMain, LockedJail};
use crate::ipc::init::FromInit;
use crate::ipc::layout::{MTU, OWN_ADDRESS, ROOT_CAPABILITIES};
use crate::privileged::lockdown::filter::Filters;
use crate::privileged::lockdown::setup::{LATER_NAMESPACES, set_resource_limits};
use crate::sys;

/// Init keeps one more, which it never uses. No process may look into one that has more than itself, and that protects
/// init's children, which share its memory, between taking a user's uid and executing their program.
const INITS_OWN: Capability = Capability::CAP_LEASE;
const LAST_NAMESPACES: CloneFlags = LATER_NAMESPACES.difference(CloneFlags::CLONE_NEWNET);

pub struct Blueprint<'a> {
    pub server: &'a Channel,
    /// The `tasks` files of the jail's v1 cgroups. On v2 it is born in its cgroup.
    pub cgroups: &'a [File],
    pub tree: Tree<'a>,
    pub filters: &'a Filters,
    pub init: InitMain,
}

/// The life of a system session's first process. Returns its exit code.
pub fn main(jail: &Blueprint) -> i32 {
    let server = jail.server;
    let locked =
        |(scratch, device)| LockedJail { server, worker: None, scratch, session: true, system: true, device };
    let Err(failure) = build(jail).and_then(|built| (jail.init)(locked(built))) else { return 0 };
    let _ = jail.server.send(&FromInit::Failed(failure), &[]);
    1
}

/// The order of set-up. Returns the session's root folder, and the other end of its network device.
fn build(jail: &Blueprint) -> Result<(OwnedFd, Option<OwnedFd>), Failure> {
    let keep: Vec<BorrowedFd> =
        jail.cgroups.iter().map(AsFd::as_fd).chain([jail.server.as_fd(), jail.tree.disk]).collect();
    sys::fd::close_all_but(&keep).step("close inherited descriptors")?;
    for mut tasks in jail.cgroups {
        tasks.write_all(b"0").step("join the cgroup")?;
    }
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    mount(None::<&str>, "/", None::<&str>, private, None::<&str>).step("part from the host's mounts")?;
    tree::mount_proc("/proc").step("mount /proc")?;
    let [users, network] = jail.tree.ids.make_namespaces(None).step("create the user namespace")?;
    setns(network, CloneFlags::CLONE_NEWNET).step("enter the network namespace")?;
    // It belongs to the network in which it is opened, and on some hosts only root may open it.
    let device = jail
        .tree
        .system
        .has_device
        .then(|| open("/dev/net/tun", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty()));
    let device = device.transpose().step("open /dev/net/tun")?;
    jail.tree.enter(users.as_fd())?;
    let settings = File::open("/proc/sys").step("open the kernel's settings")?;
    tree::restrict_proc().step("restrict /proc")?;

    // This is the end of all privilege on the host. The namespace lets in the uid that made it.
    let (uid, gid) = (Uid::from_raw(jail.tree.ids.init), Gid::from_raw(jail.tree.ids.init));
    setgroups(&[]).step("drop the supplementary groups")?;
    setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid)).step("take init's uid")?;
    setns(users, CloneFlags::CLONE_NEWUSER).step("enter the user namespace")?;
    unshare(LAST_NAMESPACES).step("create the namespaces")?;
    sethostname("sandbox").step("set the host name")?;
    sys::network::loopback_up().step("bring up loopback")?;
    if let Some(device) = &device {
        sys::network::make_device(device.as_fd(), OWN_ADDRESS, MTU).step("make the network device")?;
    }
    openat(settings, "net/ipv4/ip_unprivileged_port_start", OFlag::O_WRONLY, Mode::empty())
        .and_then(|setting| write(setting, b"0"))
        .step("open the ports below 1024")?;
    setsid().step("start a session")?;
    set_resource_limits()?;
    let keep: Vec<BorrowedFd> = device.iter().map(AsFd::as_fd).chain([jail.server.as_fd()]).collect();
    sys::fd::close_all_but(&keep).step("close inherited descriptors")?;

    // Set-id programs must work, so there is no no_new_privs, and installing a filter takes a capability.
    let [_inherited, sealing @ ..] = &jail.filters.system;
    sealing.iter().try_for_each(sys::seccomp::install_privileged).step("install the seccomp filter")?;
    sys::misc::drop_bounding_set(&ROOT_CAPABILITIES.map(|each| each.index()))
        .step("limit the bounding set")?;
    for set in [CapSet::Effective, CapSet::Permitted] {
        let kept = ROOT_CAPABILITIES.into_iter().chain([INITS_OWN]).collect();
        caps::set(None, set, &kept).map_err(|_| Errno::last()).step("drop capabilities")?;
    }
    Ok((File::open("/").step("open the root")?.into(), device))
}
