//! Where the installers run. Under root they get another user, who can write only to the environment's files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, User, chroot, setgroups, setresgid, setresuid, setsid};

use super::store::delete;
use crate::host::OWNER;
use crate::ipc::memory_file::{memory_file, read_file};
use crate::languages::command::PATH;
use crate::sys::{self, mounts::NONE};

/// The first that exists runs the installers for root. The package adds the first.
const INSTALLERS: [&str; 2] = ["nscell-install", "nobody"];
/// Of root's variables, installers get those that start or end like this, in any letter case.
const PASSED_ON: [&str; 6] = ["UV_", "PIP_", "CONDA_", "MAMBA_", "SSL_", "LANG"];
const PASSED_ON_ENDINGS: [&str; 4] = ["_PROXY", "_CA_BUNDLE", "TERM", "NO_COLOR"];
/// What would send an installer's work to another place.
const NEVER_PASSED_ON: [&str; 4] = ["CONDA_PREFIX", "VIRTUAL_ENV", "UV_SYSTEM_PYTHON", "UV_PYTHON"];
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

pub struct Workshop {
    pub files: PathBuf,
    /// Downloads and caches. It lies among the files, so that installers can link instead of copying.
    pub work: PathBuf,
    /// Who runs the installers, if not this process's user.
    installer: Option<(Uid, Gid)>,
    /// What that user must reach, whatever the permissions of the folders above.
    reachable: BTreeSet<PathBuf>,
    env: BTreeMap<OsString, OsString>,
}

/// The user has stopped the command.
#[derive(Debug, thiserror::Error)]
#[error("stopped by {0}")]
pub struct Stopped(Signal);

impl Workshop {
    /// The process must have one thread. From here on a signal to stop ends the current step, with an error.
    pub fn new(files: &Path) -> Result<Self> {
        crate::front::child::hold_signals()?;
        let find = || {
            INSTALLERS.iter().find_map(|name| User::from_name(name).ok()?).filter(|user| !user.uid.is_root())
        };
        let installer = Uid::effective()
            .is_root()
            .then(|| find().context("there is no user nobody to run the installers"));
        let installer = installer.transpose()?.map(|user| (user.uid, user.gid));
        let passes = |name: &str| {
            let name = name.to_uppercase();
            let is_known = PASSED_ON.iter().any(|start| name.starts_with(start))
                || PASSED_ON_ENDINGS.iter().any(|end| name.ends_with(end));
            (is_known || !OWNER.is_root()) && !NEVER_PASSED_ON.contains(&name.as_str())
        };
        let mut env: BTreeMap<_, _> =
            std::env::vars_os().filter(|(name, _)| passes(&name.to_string_lossy())).collect();
        let work = files.join(".work");
        fs::create_dir(&work)?;
        env.entry("HOME".into()).or_insert(work.clone().into());
        env.entry("PATH".into()).or_insert(PATH.into());
        for (name, folder) in [
            ("TMPDIR", ""),
            ("UV_CACHE_DIR", "uv"),
            ("MAMBA_ROOT_PREFIX", "mamba"),
            ("CONDA_PKGS_DIRS", "mamba/pkgs"),
        ] {
            env.insert(name.into(), work.join(folder).into());
        }
        for folder in [files, &work] {
            chown(folder, installer.map(|(uid, _)| uid.as_raw()), installer.map(|(_, gid)| gid.as_raw()))?;
        }
        Ok(Self { files: files.into(), work, installer, reachable: [files.into()].into(), env })
    }

    /// Finds a program on `PATH`. `fix` says how to get it.
    pub fn tool(&mut self, name: &str, fix: &str) -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        // sudo leaves the second out, and it is where installers put their programs.
        let home = std::env::home_dir().map(|home| home.join(".local/bin"));
        let mut candidates = std::env::split_paths(&path).chain(home).map(|folder| folder.join(name));
        let found = candidates
            .find(|path| path.is_file())
            .with_context(|| format!("{name} is not installed.\nFix: {fix}"))?;
        self.expose(&found)
    }

    /// Lets the installers reach a file or folder that everybody may read. Returns its real path.
    pub fn expose(&mut self, path: &Path) -> Result<PathBuf> {
        let real = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        self.reachable.insert(real.clone());
        Ok(real)
    }

    /// As [`Self::expose`], with a copy in place of a private file. Call it before the first step.
    pub fn input(&mut self, path: &Path) -> Result<PathBuf> {
        let cannot = || format!("cannot read {}", path.display());
        let found = path.metadata().with_context(cannot)?;
        let is_public = self.installer.is_none() || found.permissions().mode() & 0o004 != 0;
        if found.is_dir() || found.is_file() && is_public {
            return self.expose(path);
        }
        let folder = self.work.join(format!("input-{}", fs::read_dir(&self.work)?.count()));
        fs::create_dir(&folder)?;
        let copy = folder.join(path.file_name().unwrap_or_default());
        std::io::copy(&mut File::open(path).with_context(cannot)?, &mut File::create(&copy)?)?;
        Ok(copy)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .envs(&self.env)
            .current_dir(&self.work)
            .stdin(Stdio::null())
            .stdout(std::io::stderr());
        command
    }

    /// Says what it is `doing`, and lets the command show its own progress.
    pub fn step(&self, doing: &str, command: &mut Command) -> Result<()> {
        eprintln!("nscell: {doing}");
        self.run(command, None).with_context(|| format!("failed while {doing}"))
    }

    /// What the command prints. With a `root`, it runs inside that and has no network.
    pub fn output(&self, command: &mut Command, root: Option<&Path>) -> Result<Vec<u8>> {
        let output = memory_file()?;
        self.run(command.stdout(output.try_clone()?), root)?;
        Ok(read_file(&output, MAX_OUTPUT_BYTES)?)
    }

    fn run(&self, command: &mut Command, root: Option<&Path>) -> Result<()> {
        let mut namespaces = CloneFlags::empty();
        // The command is the first process of its namespace, so nothing that it starts outlives it.
        namespaces.set(
            CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS,
            self.installer.is_some() || root.is_some(),
        );
        namespaces.set(CloneFlags::CLONE_NEWNET, root.is_some());
        namespaces.set(CloneFlags::CLONE_NEWUSER, self.installer.is_none() && root.is_some());
        let name = Path::new(command.get_program()).display().to_string();
        let own = (Uid::effective(), Gid::effective());
        let child = sys::process::fork(namespaces, None, || {
            let error = self.confine(root, own).map_or_else(|error| error, |()| command.exec().into());
            eprintln!("nscell: cannot run {name}: {error:#}");
            127
        });
        let child = child.context("cannot start a process in namespaces of its own")?;
        let (status, stopped) = crate::front::child::wait(child)?;
        let _ = killpg(child, Signal::SIGKILL);
        if let Some(signal) = stopped {
            bail!(Stopped(signal));
        }
        ensure!(status.success(), "{name} ended with {status}");
        Ok(())
    }

    /// In the child.
    fn confine(&self, root: Option<&Path>, (own_uid, own_gid): (Uid, Gid)) -> Result<()> {
        if self.installer.is_none() && root.is_some() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{own_uid} {own_uid} 1"))?;
            fs::write("/proc/self/gid_map", format!("{own_gid} {own_gid} 1"))?;
        }
        if self.installer.is_some() || root.is_some() {
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
            // Some containers refuse this, and the one that is there will do.
            let _ = mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), NONE);
        }
        if let Some(root) = root {
            for folder in ["dev", "proc"]
                .into_iter()
                .filter(|name| root.join(name).symlink_metadata().is_ok_and(|found| found.is_dir()))
            {
                bind(&Path::new("/").join(folder), &root.join(folder))?;
            }
            chroot(root)?;
        } else if self.installer.is_some() {
            self.open_the_way()?;
        }
        std::env::set_current_dir("/")?;
        if let Some((uid, gid)) = self.installer {
            setgroups(&[]).and_then(|()| setresgid(gid, gid, gid)).and_then(|()| setresuid(uid, uid, uid))?;
        }
        prctl::set_no_new_privs()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // It may write to the terminal, but not type into it.
        setsid()?;
        Ok(SigSet::empty().thread_set_mask()?)
    }

    /// Covers each private folder above a reachable path with an empty one, and puts only that path back.
    fn open_the_way(&self) -> Result<()> {
        let handles =
            self.reachable.iter().map(|path| open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()));
        for (path, handle) in self.reachable.iter().zip(handles.collect::<Result<Vec<_>, _>>()?) {
            let is_private =
                |folder: &&Path| folder.metadata().is_ok_and(|found| found.permissions().mode() & 0o001 == 0);
            if let Some(private) = path.ancestors().skip(1).filter(is_private).last() {
                mount(Some("nscell"), private, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
            }
            if !path.exists() {
                let source = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
                fs::create_dir_all(path.parent().unwrap_or(path))?;
                if source.is_dir() {
                    fs::create_dir(path)?
                } else {
                    drop(File::create(path)?)
                }
                bind(&source, path)?;
            }
        }
        Ok(())
    }

    pub fn clear(self) -> Result<()> {
        delete(&self.work).context("cannot delete the downloads")
    }
}

/// For a step that the environment can go without: returns its error, unless the user has stopped the command.
pub fn optional<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.is::<Stopped>() => Err(error),
        other => Ok(other),
    }
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
}
