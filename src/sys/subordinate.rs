//! The ids that `/etc/subuid` and `/etc/subgid` grant to a user without root, and user namespaces that have them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Gid, Pid, Uid, User};

use super::process::fork;

/// How many ids an image has, and how many `useradd` grants.
pub const COUNT: u32 = 65_536;
const PROGRAM_FOLDERS: [&str; 4] = ["/run/wrappers/bin", "/usr/local/bin", "/usr/bin", "/bin"];

/// The first of a user's subordinate uids and gids. On the host, these are an image's root.
#[derive(Clone, Copy, Debug)]
pub struct Subordinate {
    pub uid: u32,
    pub gid: u32,
}

impl Subordinate {
    /// Those of this process's user. The error says what the host lacks.
    pub fn find() -> Result<Self> {
        let number = Uid::effective().to_string();
        let name = User::from_uid(Uid::effective()).ok().flatten().map_or(number.clone(), |user| user.name);
        let first = |file: &str| {
            first_id(&fs::read_to_string(file).unwrap_or_default(), [&name, &number])
                .with_context(|| format!("{file} grants the user {name} no range of {COUNT} ids"))
        };
        let found = Self { uid: first("/etc/subuid")?, gid: first("/etc/subgid")? };
        program("newuidmap").and_then(|_| program("newgidmap")).map(|_| found)
    }

    /// Enters a new user namespace in which our user and group have the id `own`, and the range begins at `first`.
    /// After a failure we are where we were. The process must have one thread.
    pub fn enter(self, own: u32, first: u32) -> Result<()> {
        let (mut ours, mut theirs) = UnixStream::pair()?;
        // Only a process outside a namespace can map a range into it, so a child holds it meanwhile.
        let child = fork(CloneFlags::CLONE_NEWUSER, None, || {
            let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
            i32::from(theirs.write_all(b"!").and_then(|()| theirs.read(&mut [0])).is_err())
        })?;
        drop(theirs);
        let mut enter = || -> Result<()> {
            ours.read_exact(&mut [0])?;
            map("newuidmap", child, [[own, Uid::effective().as_raw(), 1], [first, self.uid, COUNT]])?;
            map("newgidmap", child, [[own, Gid::effective().as_raw(), 1], [first, self.gid, COUNT]])?;
            Ok(setns(File::open(format!("/proc/{child}/ns/user"))?, CloneFlags::CLONE_NEWUSER)?)
        };
        let entered = enter();
        let _ = kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None));
        entered
    }
}

/// Enters a new user namespace that has only our own user and group, as `uid` and `gid`.
pub fn enter_alone(uid: Uid, gid: Gid) -> Result<()> {
    let own_uid = Uid::effective();
    let own_gid = Gid::effective();
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {own_uid} 1"))?;
    Ok(fs::write("/proc/self/gid_map", format!("{gid} {own_gid} 1"))?)
}

/// The start of the first range that is large enough, among the lines for a user who is spelt in either way.
fn first_id(table: &str, user: [&str; 2]) -> Option<u32> {
    table.lines().find_map(|line| {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
        first
            .parse()
            .ok()
            .filter(|_| user.contains(&owner) && count.parse().is_ok_and(|count: u64| count >= COUNT.into()))
    })
}

fn program(name: &str) -> Result<PathBuf> {
    let mut candidates = PROGRAM_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    candidates.find(|path| path.is_file()).with_context(|| format!("{name} is not installed"))
}

/// Each of the `ranges` has its first id inside, its first id outside, and its length.
fn map(name: &str, process: Pid, ranges: [[u32; 3]; 2]) -> Result<()> {
    let mut command = Command::new(program(name)?);
    command.arg(process.to_string()).args(ranges.as_flattened().iter().map(u32::to_string));
    let done =
        command.env_clear().stdin(Stdio::null()).output().with_context(|| format!("cannot run {name}"))?;
    ensure!(done.status.success(), "{name} failed: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_range_that_is_large_enough_counts() {
        let table = "# ada:1:65536\nadam:100000:65536\nada:200000:65535\nada:x:65536\n1000:300000:65536\nada:400000:99999";
        assert_eq!(first_id(table, ["ada", "1000"]), Some(300_000));
        assert_eq!(first_id(table, ["ada", "1001"]), Some(400_000));
        assert_eq!(first_id(table, ["bob", "1002"]), None);
    }
}
