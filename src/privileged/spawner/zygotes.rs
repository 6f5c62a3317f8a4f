//! A spawner's zygotes: starting them, replacing them, and passing on what they report.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::{Pid, execve, pipe, write};
use serde::Deserialize;
use serde_json::json;

use super::context::Context;
use crate::config::roots::{ZYGOTE_STACK_BYTES, ZygoteProfile};
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::layout::{USER_ID, WORKSPACE};
use crate::ipc::machine::Size;
use crate::ipc::spawner::FromSpawner;
use crate::privileged::lockdown::scratch::Scratch;
use crate::privileged::lockdown::setup::{FIRST_NAMESPACES, LATER_NAMESPACES, set_resource_limits};
use crate::sys;

/// What `../zygote/zygote.py` says.
#[derive(Deserialize)]
enum FromZygote {
    Ready(String),
    /// A worker's pid and wait status.
    Exited(i32, i32),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Current,
    /// Replaced. It ends once its workers have.
    Retired,
}

struct Zygote {
    profile: usize,
    stage: Stage,
    /// Absent once it has hung up.
    channel: Option<Channel>,
    /// Its standard output and error, read only to learn why it died.
    output: File,
}

impl Zygote {
    fn retire(&mut self) {
        if let Some(channel) = &self.channel {
            self.stage = Stage::Retired;
            let _ = shutdown(channel.as_raw_fd(), Shutdown::Write);
        }
    }
}

pub struct Zygotes<'a> {
    context: &'a Context<'a>,
    all: HashMap<Pid, Zygote>,
    /// A list of modules is too long for `Channel::receive`.
    buffer: Vec<u8>,
}

impl<'a> Zygotes<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, all: HashMap::new(), buffer: vec![0; 1 << 17] }
    }

    fn find(&self, profile: usize, stage: Stage) -> Option<&Zygote> {
        self.all.values().find(|zygote| zygote.profile == profile && zygote.stage == stage)
    }

    /// The channel on which to ask for a worker of `profile` in a jail with `root`.
    pub fn current(&self, profile: usize, root: usize) -> Result<&Channel, Failure> {
        let zygote = self
            .find(profile, Stage::Current)
            .filter(|_| self.context.setting.recipe.zygotes[profile].root == root);
        zygote.and_then(|zygote| zygote.channel.as_ref()).ok_or(Errno::ESRCH).step("reach the zygote")
    }

    pub fn channels(&self) -> impl Iterator<Item = (Pid, BorrowedFd<'_>)> {
        self.all.iter().filter_map(|(pid, zygote)| Some((*pid, zygote.channel.as_ref()?.as_fd())))
    }

    pub fn start(&mut self, profile: usize) {
        let Some(wanted) = self.context.setting.recipe.zygotes.get(profile) else { return };
        if self.find(profile, Stage::Starting).is_some() {
            return;
        }
        match launch(self.context, wanted) {
            Ok((pid, channel, output)) => {
                _ = self
                    .all
                    .insert(pid, Zygote { profile, stage: Stage::Starting, channel: Some(channel), output })
            }
            Err(failure) => {
                _ = self.context.tell(&FromSpawner::ZygoteDown(profile, failure.to_string()), &[])
            }
        }
    }

    pub fn retire(&mut self, only: Option<usize>) {
        self.all
            .values_mut()
            .filter(|zygote| only.is_none_or(|only| only == zygote.profile))
            .for_each(Zygote::retire);
    }

    /// Takes every message that the zygote has sent.
    pub fn hear(&mut self, pid: Pid, mut worker_ended: impl FnMut(Pid, i32)) {
        while let Some(channel) = self.all.get(&pid).and_then(|zygote| zygote.channel.as_ref()) {
            match channel
                .receive_bytes(&mut self.buffer)
                .and_then(|(length, _)| Ok(serde_json::from_slice(&self.buffer[..length])?))
            {
                Ok(FromZygote::Exited(worker, status)) => worker_ended(Pid::from_raw(worker), status),
                Ok(FromZygote::Ready(modules)) => self.promote(pid, modules),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {
                    self.all.entry(pid).and_modify(|zygote| zygote.channel = None);
                    let _ = kill(pid, Signal::SIGKILL);
                }
            }
        }
    }

    fn promote(&mut self, pid: Pid, modules: String) {
        let profile = self.all[&pid].profile;
        for (other, zygote) in self.all.iter_mut().filter(|(_, zygote)| zygote.profile == profile) {
            if *other == pid {
                zygote.stage = Stage::Current;
            } else if zygote.stage == Stage::Current {
                zygote.retire();
            }
        }
        self.context.tell(&FromSpawner::ZygoteUp(profile, modules), &[]);
    }

    /// Takes note of a reaped process, if it was a zygote. Its workers are ours now, and go on.
    pub fn ended(&mut self, pid: Pid, mut worker_ended: impl FnMut(Pid, i32)) {
        let Some(mut zygote) = self.all.remove(&pid) else { return };
        while let Some(Ok((FromZygote::Exited(worker, status), _))) =
            zygote.channel.as_ref().map(Channel::receive)
        {
            worker_ended(Pid::from_raw(worker), status);
        }
        if zygote.stage != Stage::Retired {
            let mut output = Vec::new();
            let _ = zygote.output.read_to_end(&mut output);
            let reason = String::from_utf8_lossy(&output)
                .lines()
                .last()
                .unwrap_or("it was killed")
                .chars()
                .take(500)
                .collect();
            self.context.tell(&FromSpawner::ZygoteDown(zygote.profile, reason), &[]);
        }
    }
}

/// Executes a Python in the profile's root, with no network, scratch space of its own, and CAP_SYS_ADMIN alone.
fn launch(context: &Context, profile: &ZygoteProfile) -> Result<(Pid, Channel, File), Failure> {
    let late_mounts = context.enter_root(profile.root)?;
    let (ours, theirs) = Channel::pair().step("make a channel")?;
    let (output, output_writer) = pipe().step("make a pipe")?;
    let seal = sys::seccomp::to_bytes(&context.setting.filters.seal);
    let all = (FIRST_NAMESPACES | LATER_NAMESPACES).bits();
    let settings = json!({ "uid": USER_ID, "namespaces": all, "seal": seal, "preload": profile.preload });
    ours.send_bytes(settings.to_string().as_bytes(), &[]).step("configure the zygote")?;
    // A zygote that stands still must not stop us.
    ours.set_nonblocking().step("make a channel")?;
    fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).step("make a pipe")?;

    let become_zygote = || -> Result<Infallible, Failure> {
        let strings = |texts: &[String]| {
            texts
                .iter()
                .map(|text| CString::new(text.as_str()))
                .collect::<Result<Vec<_>, _>>()
                .step("read the profile")
        };
        let (argv, env) = (strings(&profile.argv)?, strings(&profile.env)?);
        Scratch { disk_mb: 64, size: Size::USUAL, read_only: false, late_mounts }.mount()?;
        nix::unistd::chdir(WORKSPACE).step("enter the workspace")?;
        let null = File::open("/dev/null").step("open /dev/null")?;
        let pid_namespace = File::open("/proc/self/ns/pid").step("open the pid namespace")?;
        let fds = [
            null.as_fd(),
            output_writer.as_fd(),
            output_writer.as_fd(),
            theirs.as_fd(),
            pid_namespace.as_fd(),
        ];
        sys::fd::arrange_for_exec(&fds).step("pass descriptors")?;
        set_resource_limits()?;
        sys::misc::set_stack_limit(ZYGOTE_STACK_BYTES).step("set the stack's limit")?;
        SigSet::empty().thread_set_mask().step("unblock signals")?;
        sys::misc::drop_bounding_set(&[caps::Capability::CAP_SYS_ADMIN.index()]).step("drop capabilities")?;
        execve(&argv[0], &argv, &env).step("execute Python")
    };
    let namespaces = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC;
    let pid = sys::process::fork(namespaces, None, || {
        let Err(failure) = become_zygote();
        let _ = write(&output_writer, failure.to_string().as_bytes());
        1
    });
    Ok((pid.step("start a zygote")?, ours, output.into()))
}
