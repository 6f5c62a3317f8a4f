//! What makes a whole system of the host's software: some of its `/etc`, its system accounts, and empty folders.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, umount2};

use super::disk::Disks;
use crate::config::roots::SHARED_ROOT;
use crate::host::system::{EMPTY_FOLDERS, HOST_FOLDERS, SYSTEM_ETC, host_folders, made_up_files};
use crate::ipc::failure::{Failure, Step};
use crate::ipc::layout::{BUILD, under};
use crate::privileged::public_files::{copy_matching, copy_public};
use crate::privileged::stage::{STAGE, staged};
use crate::sys::mounts::attach;

const SIZE_MB: u64 = 256;

pub fn path() -> PathBuf {
    Path::new(STAGE).join("host/layer")
}

/// In the system spawner, once. It lies on a disk because a tmpfs can be id-mapped only from Linux 6.3 on.
pub fn make(disks: &mut Disks) -> Result<(), Failure> {
    let (disk, _) = disks.make(SIZE_MB, None)?;
    let top = Path::new(STAGE).join("host");
    let made = fs::create_dir_all(&top).and_then(|()| attach(disk, &top)).and_then(|()| fill(&path()));
    made.inspect_err(|_| _ = umount2(&top, MntFlags::MNT_DETACH)).step("copy the host's settings")
}

fn fill(layer: &Path) -> io::Result<()> {
    let etc = layer.join("etc");
    copy_public(&staged(SHARED_ROOT).join("etc"), &etc)?;
    SYSTEM_ETC.split(' ').try_for_each(|pattern| copy_matching("/etc".as_ref(), &etc, pattern))?;
    for (folder, mode) in EMPTY_FOLDERS.into_iter().chain([(BUILD, 0o777)]) {
        fs::create_dir_all(under(layer, folder))?;
        fs::set_permissions(under(layer, folder), Permissions::from_mode(mode))?;
    }
    for (path, text, mode) in made_up_files() {
        let path = under(layer, path);
        fs::create_dir_all(path.parent().unwrap_or(layer))?;
        // It may be a link that was copied from the host.
        let _ = fs::remove_file(&path);
        fs::write(&path, text)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    host_folders().try_for_each(|(folder, _)| fs::create_dir_all(under(layer, folder)))?;
    let links = HOST_FOLDERS.into_iter().filter_map(|path| Some((path, fs::read_link(path).ok()?)));
    let mut links = links.chain([("/var/run", "/run".into()), ("/var/lock", "/run/lock".into())]);
    links.try_for_each(|(path, target)| symlink(target, under(layer, path)))
}
