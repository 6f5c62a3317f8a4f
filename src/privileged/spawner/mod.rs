//! A spawner's life: set itself up, then answer the server, reap, and hear from zygotes and workers.

mod check;
mod context;
mod jails;
mod zygotes;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::sync::LazyLock;

use anyhow::{Context as _, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Gid, Uid, setresgid, setresuid, setsid};

use super::setting::Setting;
use super::stage;
use super::uids::UidPool;
use crate::host::INOTIFY_LIMITS;
use crate::ipc::channel::Channel;
use crate::ipc::spawner::ToSpawner;
use crate::sys;
use context::Context;
use jails::Jails;
use zygotes::Zygotes;

pub fn main(setting: &Setting, server: &Channel, keeper: &Channel, uids: UidPool) -> i32 {
    let context = set_up(setting, server, keeper);
    let _ = server.send(&context.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[]);
    i32::from(context.and_then(|context| serve(&context, uids)).is_err())
}

fn set_up<'a>(setting: &'a Setting, server: &'a Channel, keeper: &Channel) -> Result<Context<'a>> {
    let keep: Vec<BorrowedFd> = [server.as_fd(), keeper.as_fd()]
        .into_iter()
        .chain(setting.cgroups.descriptors())
        .chain(setting.uids.as_ref().map(|block| block.in_use.as_fd()))
        .collect();
    sys::fd::close_all_but(&keep)?;
    keeper.receive_bytes(&mut [0])?;
    let (uid, gid) = (Uid::from_raw(0), Gid::from_raw(0));
    setresgid(gid, gid, gid)
        .and_then(|()| setresuid(uid, uid, uid))
        .context("cannot take the spawner's uid")?;
    // A change of uid clears both. Without the second, a child's id maps could not be written.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_dumpable(true)?;
    prctl::set_name(c"nscell-spawner")?;
    setsid()?;
    sys::process::reset_signal_actions();
    SigSet::from(Signal::SIGCHLD).thread_set_mask()?;
    sys::misc::leave_session_keyring().context("cannot leave the session keyring")?;

    // Read once, for every jail to inherit.
    LazyLock::force(&INOTIFY_LIMITS);

    let roots = &setting.recipe.roots;
    let roots =
        stage::enter_each(roots.len())?.into_iter().zip(roots.iter().map(stage::late_mounts)).collect();
    seccompiler::apply_filter(&setting.filters.inherited).context("cannot install the seccomp filter")?;
    Ok(Context { setting, server, roots })
}

/// Returns when the server hangs up. As PID 1 ends, the kernel kills every jail and zygote.
fn serve(context: &Context, uids: UidPool) -> Result<()> {
    let child_ended =
        SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let (mut jails, mut zygotes) = (Jails::new(context, uids), Zygotes::new(context));
    sys::memory::fill_holes();
    loop {
        jails.remove_leftovers();
        let (speaking, reporting): (Vec<_>, Vec<_>) =
            (zygotes.channels().collect(), jails.reports().collect());
        let readable = [context.server.as_fd(), child_ended.as_fd()]
            .into_iter()
            .chain(speaking.iter().map(|(_, fd)| *fd));
        let mut polled: Vec<PollFd> = readable.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // A report is read in one piece, when its pipe has hung up.
        polled.extend(reporting.iter().map(|(_, fd)| PollFd::new(*fd, PollFlags::empty())));
        match poll(
            &mut polled,
            if jails.has_leftovers() { PollTimeout::from(20u8) } else { PollTimeout::NONE },
        ) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut ready = polled.iter().map(|fd| fd.any().unwrap_or(true));
        let (requested, reapable) = (ready.next() == Some(true), ready.next() == Some(true));
        let speaking: Vec<_> =
            speaking.iter().map(|(pid, _)| *pid).filter(|_| ready.next() == Some(true)).collect();
        let reporting: Vec<_> =
            reporting.iter().map(|(id, _)| *id).filter(|_| ready.next() == Some(true)).collect();

        for pid in speaking {
            zygotes.hear(pid, |worker, status| jails.ended(worker, status));
        }
        for id in reporting {
            jails.hear_report(id);
        }
        if reapable {
            child_ended.read_signal()?;
            while let Some((pid, status)) = sys::process::reap(false) {
                zygotes.ended(pid, |worker, status| jails.ended(worker, status));
                jails.ended(pid, status.into_raw());
            }
        }
        if requested {
            match context.server.receive() {
                Ok((ToSpawner::Build(id, spec), mut fds)) => jails.build(id, &spec, fds.pop(), &zygotes),
                Ok((ToSpawner::Destroy(id), _)) => jails.destroy(id),
                Ok((ToSpawner::StartZygote(profile), _)) => zygotes.start(profile),
                Ok((ToSpawner::RetireZygotes(only), _)) => zygotes.retire(only),
                Ok(_) | Err(_) => return Ok(()),
            }
        }
    }
}
