//! Executing a program, from init.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::unistd::{AccessFlags, Pid, faccessat, pipe2, read, setpgid, setsid, write};

use super::supervisor::{self, Supervisor};
use super::users::{self, Account};
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::init::{Exec, Policy};
use crate::sys;

pub struct Child {
    pub pid: Pid,
    /// If the child never became the program: one byte for the stage, and one for the errno.
    report: OwnedFd,
}

const STAGE_SETUP: u8 = 0;
const STAGE_EXEC: u8 = 1;
/// The highest `oom_score_adj`.
const FIRST_TO_GO: &str = "1000";

impl Child {
    /// Whether it has said by now that it will not become the program.
    pub fn has_failed(&self) -> bool {
        rustix::io::ioctl_fionread(&self.report).is_ok_and(|bytes| bytes > 0)
    }

    /// After the child has ended: why `execve` failed, if it did.
    pub fn exec_error(&self) -> Result<Option<Errno>, Failure> {
        let mut report = [0; 2];
        if read(&self.report, &mut report) != Ok(2) {
            return Ok(None);
        }
        let errno = Errno::from_raw(report[1].into());
        if report[0] == STAGE_EXEC {
            Ok(Some(errno))
        } else {
            Err(errno).step("prepare the program's process")
        }
    }
}

/// Init's own `oom_score_adj`. A session's init raises it for each program to inherit, so that it outlives them
/// when memory runs out.
pub struct OomScore {
    file: File,
    usual: String,
}

impl OomScore {
    /// Works only while init is dumpable.
    pub fn open() -> Result<Self, Failure> {
        let mut file = File::options()
            .read(true)
            .write(true)
            .open("/proc/self/oom_score_adj")
            .step("open the OOM score")?;
        let mut usual = String::new();
        file.read_to_string(&mut usual).step("read the OOM score")?;
        Ok(Self { file, usual })
    }

    /// For a process that init has not started.
    pub fn raise_for(pid: Pid) -> Result<(), Failure> {
        std::fs::write(format!("/proc/{pid}/oom_score_adj"), FIRST_TO_GO).step("set the OOM score")
    }

    fn set(&self, score: &str) -> Result<(), Failure> {
        (&self.file).write_all(score.as_bytes()).step("set the OOM score")
    }
}

pub enum LaunchError {
    /// Nothing of the program has run.
    NotStarted(Failure),
    Unsure(Failure),
}

impl From<Failure> for LaunchError {
    fn from(failure: Failure) -> Self {
        Self::NotStarted(failure)
    }
}

/// Starts `exec` in a session of its own, in init's working directory, with `fds` as its only descriptors.
/// With `on_terminal`, the first of them becomes its controlling terminal.
pub fn start(
    exec: &Exec,
    fds: &[BorrowedFd],
    on_terminal: bool,
    oom_score: Option<&OomScore>,
    budget: Option<(&Policy, &mut Supervisor)>,
) -> Result<Child, LaunchError> {
    let strings = |texts: &[String]| {
        texts.iter().map(|text| CString::new(text.as_str())).collect::<Result<Vec<_>, _>>()
    };
    let account = users::act_as(exec.user.as_deref()).step("find the user")?;
    let completed = account.as_ref().map(|account| account.complete(&exec.env));
    let argv = strings(&exec.argv).step("read the arguments")?;
    let env = strings(completed.as_ref().unwrap_or(&exec.env)).step("read the variables")?;
    let program = find(exec);
    let (report, report_writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).step("make a pipe")?;
    // Init has no standard streams, so the pipe may have a number that the program's are about to take.
    let report_writer = above(report_writer, fds.len()).step("make a pipe")?;
    let hand_over = budget.as_ref().map(|_| Channel::pair()).transpose().step("make a channel")?;

    let become_program = || -> Result<Infallible, (u8, Errno)> {
        let setup = |errno| (STAGE_SETUP, errno);
        setsid().map_err(setup)?;
        if on_terminal {
            rustix::process::ioctl_tiocsctty(fds[0])
                .map_err(|error| setup(Errno::from_raw(error.raw_os_error())))?;
        }
        SigSet::empty().thread_set_mask().map_err(setup)?;
        if let Some(bytes) = exec.stack_bytes {
            sys::misc::set_stack_limit(bytes).map_err(setup)?;
        }
        if let (Some((policy, _)), Some((_, init))) = (&budget, &hand_over) {
            supervisor::submit(policy, init).map_err(setup)?;
        }
        account.iter().try_for_each(Account::take_for_good).map_err(setup)?;
        sys::fd::arrange_for_exec(fds).map_err(setup)?;
        program
            .as_ref()
            .map_err(|errno| *errno)
            .and_then(|path| nix::unistd::execve(path, &argv, &env))
            .map_err(|errno| (STAGE_EXEC, errno))
    };
    if let Some(score) = oom_score {
        score.set(FIRST_TO_GO)?;
    }
    let child = || {
        let Err((stage, errno)) = become_program();
        let _ = write(&report_writer, &[stage, errno as u8]);
        127
    };
    // A supervised `execve` waits for init, which `vfork` would hold still.
    let pid = if budget.is_some() {
        sys::process::fork(CloneFlags::empty(), None, child)
    } else {
        sys::process::vfork(child)
    };
    if let Some(score) = oom_score {
        score.set(&score.usual).map_err(LaunchError::Unsure)?;
    }
    let child = Child { pid: pid.step("start the program")?, report };
    if let (Some((policy, supervisor)), Some((ours, theirs))) = (budget, hand_over) {
        drop(theirs);
        supervisor.adopt(&ours, policy.rules, false).map_err(LaunchError::Unsure)?;
    }
    Ok(child)
}

/// Starts a copy of init that does `work`, in a process group of its own.
pub fn fork(oom_score: &OomScore, work: impl FnOnce() -> i32) -> std::io::Result<Child> {
    let (report, _) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    (&oom_score.file).write_all(FIRST_TO_GO.as_bytes())?;
    let pid = sys::process::fork(CloneFlags::empty(), None, work);
    (&oom_score.file).write_all(oom_score.usual.as_bytes())?;
    // It may have ended already.
    let _ = setpgid(pid?, pid?);
    Ok(Child { pid: pid?, report })
}

/// `fd` under a number of at least `lowest`.
fn above(fd: OwnedFd, lowest: usize) -> std::io::Result<OwnedFd> {
    if fd.as_raw_fd() as usize >= lowest {
        return Ok(fd);
    }
    above(fd.try_clone()?, lowest)
}

/// Looks the program up as a shell would, on the `PATH` that it will get.
pub fn find(exec: &Exec) -> nix::Result<CString> {
    let name = exec.argv.first().ok_or(Errno::ENOENT)?;
    let path = if name.contains('/') {
        Some(name.clone())
    } else {
        let folders = exec.env.iter().find_map(|variable| variable.strip_prefix("PATH=")).unwrap_or_default();
        folders
            .split(':')
            .map(|folder| format!("{}/{name}", if folder.is_empty() { "." } else { folder }))
            .find(|path| {
                faccessat(AT_FDCWD, path.as_str(), AccessFlags::X_OK, AtFlags::AT_EACCESS).is_ok()
                    && Path::new(path).is_file()
            })
    };
    CString::new(path.ok_or(Errno::ENOENT)?).map_err(|_| Errno::EINVAL)
}
