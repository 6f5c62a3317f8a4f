//! A spawner's jails, from uid and cgroup to reaping.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, pipe};

use super::check::check_worker;
use super::context::Context;
use super::zygotes::Zygotes;
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::layout::USER_ID;
use crate::ipc::machine::Size;
use crate::ipc::spawner::{FromSpawner, JailId, Spec};
use crate::privileged::lockdown::scratch::Scratch;
use crate::privileged::lockdown::setup::{self, Blueprint, FIRST_NAMESPACES};
use crate::privileged::uids::{UidPool, write_maps};
use crate::sys;

struct Jail {
    uid: u32,
    /// Until it is reaped.
    init: Option<Pid>,
    /// Its cgroups outlive its processes until the server has read them and let go.
    released: bool,
}

/// A warm jail whose worker is still locking itself down.
struct Joining {
    report: File,
    for_server: Vec<OwnedFd>,
}

pub struct Jails<'a> {
    context: &'a Context<'a>,
    uids: UidPool<'a>,
    all: HashMap<JailId, Jail>,
    inits: HashMap<Pid, JailId>,
    workers: HashMap<Pid, JailId>,
    joining: HashMap<JailId, Joining>,
    /// Dead jails whose cgroups have yet to be removed.
    leftovers: Vec<JailId>,
}

impl<'a> Jails<'a> {
    pub fn new(context: &'a Context, uids: UidPool<'a>) -> Self {
        let (all, inits, workers, joining, leftovers) = Default::default();
        Self { context, uids, all, inits, workers, joining, leftovers }
    }

    pub fn build(&mut self, id: JailId, spec: &Spec, server: Option<OwnedFd>, zygotes: &Zygotes) {
        if self.all.contains_key(&id) {
            return;
        }
        let Some(uid) = self.uids.take() else {
            self.context.tell(&FromSpawner::Failed(id, Failure::new("find a free uid", Errno::EAGAIN)), &[]);
            self.context.tell(&FromSpawner::Gone(id), &[]);
            return;
        };
        self.all.insert(id, Jail { uid, init: None, released: false });
        let server = server.ok_or(Errno::EMFILE).step("receive init's channel");
        if let Err(failure) = server.and_then(|server| {
            self.start(id, uid, &self.context.setting.recipe.clamp(spec), server.into(), zygotes)
        }) {
            self.fail(id, failure);
        }
    }

    fn start(
        &mut self,
        id: JailId,
        uid: u32,
        spec: &Spec,
        server: Channel,
        zygotes: &Zygotes,
    ) -> Result<(), Failure> {
        let zygote = spec.zygote.map(|profile| zygotes.current(profile, spec.root)).transpose()?;
        let late_mounts = self.context.enter_root(spec.root)?;
        let cgroup = self.context.setting.cgroups.create_jail(id, spec)?;
        let (ours, peer) = Channel::pair().step("make a channel")?;
        let size = Size { memory_mb: spec.memory_mb, milli_cpus: spec.milli_cpus };
        let blueprint = Blueprint {
            server: &server,
            peer: &peer,
            cgroups: if cgroup.birthplace.is_some() { &[] } else { &cgroup.entrances },
            scratch: Scratch { disk_mb: spec.disk_mb, size, read_only: spec.read_only, late_mounts },
            seal: &self.context.setting.filters.seal,
            warm: zygote.is_some(),
            session: spec.session,
            writable_root: spec.writable_root && !spec.read_only,
            user_account: spec.user_account,
            init: self.context.setting.init,
        };
        let birthplace = cgroup.birthplace.as_ref().map(AsFd::as_fd);
        let init = sys::process::fork(FIRST_NAMESPACES, birthplace, || setup::main(&blueprint))
            .step("create the namespaces")?;
        self.all.insert(id, Jail { uid, init: Some(init), released: false });
        self.inits.insert(init, id);

        let map = format!("{USER_ID} {uid} 1");
        write_maps(init, &map, &map).step("map the jail's uid")?;
        // Opened before init changes its uid, which hides it for a moment.
        let pid_namespace = zygote
            .map(|_| File::open(format!("/proc/{init}/ns/pid")))
            .transpose()
            .step("open the pid namespace")?;
        ours.send_bytes(b"!", &[]).step("release init")?;

        let (Some(zygote), Some(pid_namespace)) = (zygote, pid_namespace) else {
            self.announce(id, cgroup.for_server);
            return Ok(());
        };
        let init_process = sys::process::pidfd_open(init).step("open init's pidfd")?;
        let (report, report_writer) = pipe().step("make a pipe")?;
        let fds = [pid_namespace.as_fd(), report_writer.as_fd(), init_process.as_fd(), ours.as_fd()];
        let fds: Vec<BorrowedFd> = fds.into_iter().chain(cgroup.entrances.iter().map(AsFd::as_fd)).collect();
        zygote.send_bytes(b"!", &fds).step("reach the zygote")?;
        self.joining.insert(id, Joining { report: report.into(), for_server: cgroup.for_server });
        Ok(())
    }

    fn announce(&mut self, id: JailId, for_server: Vec<OwnedFd>) {
        if !self.context.tell(&FromSpawner::Built(id), &Vec::from_iter(for_server.iter().map(AsFd::as_fd))) {
            self.fail(id, Failure::new("hand over the jail", Errno::last()));
        }
    }

    fn fail(&mut self, id: JailId, failure: Failure) {
        self.context.tell(&FromSpawner::Failed(id, failure), &[]);
        self.destroy(id);
    }

    pub fn reports(&self) -> impl Iterator<Item = (JailId, BorrowedFd<'_>)> {
        self.joining.iter().map(|(id, joining)| (*id, joining.report.as_fd()))
    }

    /// The zygote has written `pid N`, and either may have written `fail ERRNO STEP`.
    pub fn hear_report(&mut self, id: JailId) {
        let Some(Joining { report, for_server }) = self.joining.remove(&id) else { return };
        let mut text = String::new();
        let _ = report.take(512).read_to_string(&mut text);
        let line = |word| text.lines().find_map(|line| line.strip_prefix(word));
        let failure = line("fail ").and_then(|rest| rest.split_once(' '));
        let worker = line("pid ").and_then(|pid| pid.parse().ok()).map(Pid::from_raw);
        let checked = match (failure, worker, self.all.get(&id)) {
            (Some((errno, step)), ..) => {
                Err(Failure::new(step.to_owned(), Errno::from_raw(errno.parse().unwrap_or(0))))
            }
            (None, Some(worker), Some(Jail { uid, init: Some(init), .. })) => {
                check_worker(worker, *init, *uid).map(|()| worker)
            }
            _ => Err(Failure::new("start a warm worker", Errno::ESRCH)),
        };
        match checked {
            Ok(worker) => {
                self.workers.insert(worker, id);
                self.announce(id, for_server);
            }
            Err(failure) => self.fail(id, failure),
        }
    }

    /// Killing init kills its pid namespace.
    pub fn destroy(&mut self, id: JailId) {
        let Some(jail) = self.all.get_mut(&id) else {
            self.context.tell(&FromSpawner::Gone(id), &[]);
            return;
        };
        match (jail.init, std::mem::replace(&mut jail.released, true)) {
            (Some(init), _) => _ = kill(init, Signal::SIGKILL),
            (None, false) => self.leftovers.push(id),
            (None, true) => {}
        }
    }

    /// Takes note of any process that has ended: an init, or a worker, whether we or its zygote reaped it.
    pub fn ended(&mut self, pid: Pid, status: i32) {
        if let Some(id) = self.workers.remove(&pid) {
            self.context.tell(&FromSpawner::WorkerEnded(id, status), &[]);
        }
        if let Some(id) = self.inits.remove(&pid)
            && let Some(jail) = self.all.get_mut(&id)
        {
            jail.init = None;
            self.leftovers.extend(jail.released.then_some(id));
        }
    }

    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    /// The uid goes last, when nothing that it owned is left.
    pub fn remove_leftovers(&mut self) {
        self.leftovers.retain(|id| {
            if !self.context.setting.cgroups.remove_jail(*id) {
                return true;
            }
            if let Some(jail) = self.all.remove(id) {
                self.uids.give_back(jail.uid);
            }
            self.context.tell(&FromSpawner::Gone(*id), &[]);
            false
        });
    }
}
