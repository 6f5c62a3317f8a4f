//! A system session's mounts.
//!
//! An image is untrusted, and root follows no path in it. Each of our mount points lies in a layer of ours, the frame, which is
//! above the image's and so hides whatever link the image has in its place.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, pivot_root};

use super::host_layer;
use super::ids::IdRange;
use super::overlay::Mounter;
use crate::config::folders::Folder;
use crate::config::roots::Root;
use crate::config::storage::Storage;
use crate::host::system::host_folders;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::layout::under;
use crate::ipc::layout::{LIMITS, NAME_SERVER, SUPPORT, WORKSPACE};
use crate::ipc::machine::Size;
use crate::ipc::spawner::{HOST_MOUNT_STEP, SystemSpec};
use crate::privileged::lockdown::scratch::{make_mount_point, parked};
use crate::privileged::stage::{STAGE, late_mounts, staged};
use crate::protocol::Mount;
use crate::sys::disks::map_owners;
use crate::sys::misc::restrict_mounts;
use crate::sys::mounts::{NONE, attach, attach_making, copy_beneath, copy_mount};

const SAFE: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
/// What a system session shares with plain jails, read-only: a few devices, made-up files, and the runtimes' support.
const SHARED_FOLDERS: [&str; 3] = ["/dev", "/sys", SUPPORT];
/// What it starts with copies of.
const SHARED_FILES: [&str; 2] = ["/etc/hosts", "/etc/hostname"];
const TERMINAL_GROUP: u32 = 5;

/// What lies beneath a session's layers.
pub enum Base<'a> {
    Nothing,
    /// An image that was unpacked into one folder.
    Folder(&'a Path),
    /// The host's software, and the read-only mounts of a root.
    Host(&'a Root),
}

pub struct Tree<'a> {
    pub base: Base<'a>,
    pub storage: &'a Storage,
    pub system: &'a SystemSpec,
    /// The index of a staged root.
    pub root: usize,
    pub disk: BorrowedFd<'a>,
    pub ids: IdRange,
    pub size: Size,
    pub folders: &'a [Folder],
}

impl Tree<'_> {
    /// Makes the session's files our root, and leaves the host's.
    pub fn enter(&self, users: BorrowedFd) -> Result<(), Failure> {
        let mounter = Mounter { ids: self.ids, users };
        self.prepare(&mounter).step("prepare the disk")?;
        self.mount_base(&mounter).step("mount the session's layers")?;
        let shared = self.copy_shared_mounts().step("copy the read-only mounts")?;
        let listed: io::Result<Vec<_>> =
            self.system.mounts.iter().map(|mount| self.copy_listed(mount)).collect();
        let listed = listed.step(HOST_MOUNT_STEP)?;
        // Without root, the kernel allows this only while another is in view.
        mount_proc("root/proc").step("mount /proc")?;
        chdir("root")
            .and_then(|()| pivot_root(".", "."))
            .and_then(|()| umount2(".", MntFlags::MNT_DETACH))
            .and_then(|()| chdir("/"))
            .step("leave the host's root")?;
        for (mount, is_folder, target) in shared {
            mounter
                .as_root(|| make_mount_point(&target, is_folder))
                .and_then(|()| attach(mount, &target))
                .step("add a read-only mount")?;
        }
        for (copy, mount) in listed.into_iter().zip(&self.system.mounts) {
            mounter.as_root(|| attach_making(copy, &mount.target)).step(HOST_MOUNT_STEP)?;
        }
        self.mount_memory_file_systems().step("mount /dev/shm and /dev/pts")
    }

    /// Moves to a new folder that has the disk at `disk`, and the same with the session's owners at `own`.
    fn prepare(&self, mounter: &Mounter) -> io::Result<()> {
        let bench = Path::new(STAGE).join("system");
        fs::create_dir_all(&bench)?;
        mount(Some("nscell"), &bench, Some("tmpfs"), SAFE, Some("mode=755"))?;
        chdir(&bench)?;
        ["disk", "root"].into_iter().try_for_each(fs::create_dir)?;
        attach(self.disk, "disk".as_ref())?;
        mounter.map("disk".as_ref(), "own")?;
        mounter.as_root(|| self.make_own_layers())
    }

    fn make_own_layers(&self) -> io::Result<()> {
        let (frame, floor) = (Path::new("own/0/frame"), Path::new("own/0/floor"));
        for folder in ["/etc", "/proc"].iter().chain(&SHARED_FOLDERS) {
            fs::create_dir_all(under(frame, folder))?;
        }
        for file in SHARED_FILES {
            fs::write(under(frame, file), fs::read(under(&staged(self.root), file))?)?;
        }
        fs::write(under(frame, "/etc/resolv.conf"), format!("nameserver {NAME_SERVER}\n"))?;
        for everybodys in [under(frame, WORKSPACE), floor.join("tmp")] {
            fs::create_dir_all(&everybodys)?;
            fs::set_permissions(everybodys, Permissions::from_mode(0o1777))?;
        }
        Ok(())
    }

    fn mount_base(&self, mounter: &Mounter) -> io::Result<()> {
        if self.system.stacks.iter().any(|stack| !stack.is_empty()) {
            mounter.map(&self.storage.layers(), "store")?;
        }
        let mount = |number, lower: String, target: &Path| {
            let stubs = if lower.contains("::") { "metacopy=on" } else { "metacopy=off" };
            let syncs = if self.system.disk.is_some() { "" } else { ",volatile" };
            mounter.mount_writable(&lower, number, &format!("{stubs}{syncs}"), target)
        };
        let top = format!("own/0/frame:{}", self.name_layers(0)?);
        let mount_root = |beneath: &str| mount(0, format!("{top}{beneath}"), "root".as_ref());
        match self.base {
            Base::Nothing if self.storage.files().exists() => {
                symlink(self.storage.files(), "files").and_then(|()| mount_root("own/0/floor::files"))
            }
            Base::Nothing => mount_root("own/0/floor"),
            Base::Folder(folder) => {
                mounter.map_public(folder, "image").and_then(|()| mount_root("image:own/0/floor"))
            }
            Base::Host(_) => {
                mounter.map(&host_layer::path(), "host").and_then(|()| mount_root("host:own/0/floor"))?;
                host_folders().try_for_each(|(folder, number)| {
                    mounter.map_public(folder, &format!("host{number}"))?;
                    let lower = format!("{}host{}:host{number}", self.name_layers(number)?, folder.display());
                    mount(number, lower, &under("root".as_ref(), folder))
                })
            }
        }
    }

    /// Options must fit in a page, so layers get short names. One that comes twice counts where it is highest.
    fn name_layers(&self, stack: usize) -> io::Result<String> {
        let (layers, mut names) =
            (self.system.stacks.get(stack).map_or(&[][..], Vec::as_slice), String::new());
        for (index, layer) in layers.iter().enumerate().rev() {
            if !layers[index + 1..].contains(layer) {
                symlink(Path::new("store").join(layer.as_str()), format!("{stack}-{index}"))?;
                names += &format!("{stack}-{index}:");
            }
        }
        Ok(names)
    }

    /// Each with whether it is a folder, and its target. They are read-only as the keeper staged them.
    fn copy_shared_mounts(&self) -> io::Result<Vec<(OwnedFd, bool, PathBuf)>> {
        let mut mounts = SHARED_FOLDERS.map(|folder| (PathBuf::from(folder), PathBuf::from(folder))).to_vec();
        if let Base::Host(root) = self.base {
            let late = late_mounts(root);
            let mut targets: Vec<_> = root.mounts.iter().map(|mount| mount.target()).collect();
            targets.sort();
            let source =
                |target| late.iter().position(|late| late == target).map_or(PathBuf::clone(target), parked);
            mounts.extend(targets.into_iter().map(|target| (source(target), target.clone())));
        }
        let copy = |(source, target): (PathBuf, PathBuf)| {
            let source = under(&staged(self.root), source);
            Ok((copy_mount(&source, true)?, source.is_dir(), target))
        };
        mounts.into_iter().map(copy).collect()
    }

    /// The session's root stands for the owner of the listed folder, and its other users for nobody. It could leave a
    /// set-id program of that owner's there, so nobody else may be able to enter a folder that it writes to.
    fn copy_listed(&self, mount: &Mount) -> io::Result<OwnedFd> {
        let (listed, within) = Folder::of(self.folders, mount).ok_or(Errno::EPERM)?;
        let folder = fs::File::open(&listed.path)?;
        let found = folder.metadata()?;
        if !mount.read_only && (!listed.writable || found.mode() & 0o011 != 0) {
            return Err(Errno::EPERM.into());
        }
        let maps = [found.uid(), found.gid()].map(|id| format!("{id} {} 1", self.ids.root));
        let (copy, [users, _]) = (copy_beneath(folder, &within)?, self.ids.make_namespaces(Some(maps))?);
        let read_only = if mount.read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
        map_owners(
            copy.as_fd(),
            users.as_fd(),
            libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | read_only,
        )?;
        Ok(copy)
    }

    fn mount_memory_file_systems(&self) -> io::Result<()> {
        let (root, terminals) = (self.ids.root, self.ids.root + TERMINAL_GROUP);
        let options = format!("size={}m,mode=1777,uid={root},gid={root}", self.size.memory_mb);
        mount(Some("shm"), "/dev/shm", Some("tmpfs"), SAFE, Some(options.as_str()))?;
        let options = format!("newinstance,ptmxmode=0666,mode=620,gid={terminals},max=16");
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
        mount(Some("devpts"), "/dev/pts", Some("devpts"), flags, Some(options.as_str()))?;
        mount(Some("limits"), LIMITS, Some("tmpfs"), SAFE, Some("mode=755"))?;
        self.size
            .files()
            .iter()
            .try_for_each(|(name, text)| fs::write(Path::new(LIMITS).join(name), text))?;
        Ok(restrict_mounts(LIMITS.as_ref(), libc::MOUNT_ATTR_RDONLY)?)
    }
}

pub fn mount_proc(target: &str) -> nix::Result<()> {
    mount(Some("proc"), target, Some("proc"), SAFE | MsFlags::MS_NOEXEC, NONE)
}

/// Root's `ps` must show every user's processes, so init cannot be hidden whole. Its command line is the daemon's.
pub fn restrict_proc() -> nix::Result<()> {
    let covers = [
        ("/dev/null", "/proc/1/cmdline"),
        ("/dev/null", "/proc/1/task/1/cmdline"),
        ("/proc/sys", "/proc/sys"),
    ];
    for (source, target) in covers {
        mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)?;
    }
    restrict_mounts("/proc/sys".as_ref(), libc::MOUNT_ATTR_RDONLY)
}
