//! The mounts that each jail adds to its read-only root.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, mkdirat};

use crate::ipc::failure::{Failure, Step};
use crate::ipc::layout::{LIMITS, PLACES, SUPPORT};
use crate::ipc::machine::Size;
use crate::sys::{self, mounts::NONE};

const SAFE: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

pub struct Scratch<'a> {
    pub disk_mb: u64,
    pub size: Size,
    /// The program may not write; init still can, through the descriptor that `mount` returns.
    pub read_only: bool,
    /// The operator's mounts whose targets lie in scratch space. The root holds them at [`parked`].
    pub late_mounts: &'a [PathBuf],
}

/// Where a root keeps late mount number `index` until scratch space exists.
pub fn parked(index: usize) -> PathBuf {
    format!("{SUPPORT}/mounts/{index}").into()
}

impl Scratch<'_> {
    /// Returns the top of the scratch file system, which no path reaches afterwards.
    pub fn mount(&self) -> Result<OwnedFd, Failure> {
        let options = format!("size={}m,nr_inodes={},mode=755", self.disk_mb, 1024 + self.disk_mb * 256);
        mount(Some("scratch"), "/tmp", Some("tmpfs"), SAFE, Some(options.as_str()))
            .step("mount scratch space")?;
        let top = open("/tmp", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).step("open scratch space")?;
        if self.size != Size::USUAL {
            tell_limits(self.size).step("tell the limits")?;
        }
        for (folder, target) in PLACES {
            mkdirat(&top, folder, Mode::from_bits_truncate(0o755)).step("make a scratch folder")?;
            bind(&Path::new("/tmp").join(folder), target.as_ref())?;
        }
        for (index, target) in self.late_mounts.iter().enumerate() {
            let source = parked(index);
            make_mount_point(target, source.is_dir()).step("make a mount point")?;
            bind(&source, target)?;
        }
        if self.read_only {
            for (_, target) in PLACES {
                sys::misc::restrict_mounts(target.as_ref(), libc::MOUNT_ATTR_RDONLY)
                    .step("make scratch space read-only")?;
            }
        }
        Ok(top)
    }
}

/// While the top of scratch space is at `/tmp`.
fn tell_limits(size: Size) -> std::io::Result<()> {
    let folder = Path::new("/tmp/limits");
    std::fs::create_dir(folder)?;
    size.files().iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text))?;
    mount(Some(folder), LIMITS, NONE, MsFlags::MS_BIND, NONE)?;
    Ok(sys::misc::restrict_mounts(LIMITS.as_ref(), libc::MOUNT_ATTR_RDONLY)?)
}

fn bind(source: &Path, target: &Path) -> Result<(), Failure> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE).step("bind a scratch folder")
}

pub fn make_mount_point(target: &Path, folder: bool) -> std::io::Result<()> {
    if folder {
        return std::fs::create_dir_all(target);
    }
    if !target.exists() {
        std::fs::create_dir_all(target.parent().unwrap_or(target))?;
        std::fs::File::create(target)?;
    }
    Ok(())
}

pub fn mount_kernel_file_systems() -> Result<(), Failure> {
    // hidepid hides init, whose command line is the daemon's.
    mount(Some("proc"), "/proc", Some("proc"), SAFE | MsFlags::MS_NOEXEC, Some("hidepid=ptraceable"))
        .step("mount /proc")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    mount(
        Some("devpts"),
        "/dev/pts",
        Some("devpts"),
        flags,
        Some("newinstance,ptmxmode=0666,mode=620,max=16"),
    )
    .step("mount /dev/pts")
}
