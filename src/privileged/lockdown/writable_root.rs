//! A session's `writable_root`: a folder of scratch space becomes `/`, and all that the root held is mounted in it as
//! it was, so nothing of the host's becomes writable.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{fchdir, getpid};

use super::scratch::make_mount_point;
use crate::ipc::layout::{OWN_FOLDERS, USER_ACCOUNT, WRITABLE_ROOT};
use crate::sys::{self, mounts::NONE};

const OPENED: [&str; 3] = ["home", "mnt", "var"];
/// An image's `/var` is one mount. These folders of it are made again, with their entries mounted in them.
const OPENED_OF_IMAGE: [&str; 3] = ["var", "var/lib", "var/tmp"];

/// `scratch` is the top of scratch space. It comes after all other mounts.
pub fn enter(scratch: &OwnedFd) -> io::Result<()> {
    fchdir(scratch)?;
    fs::create_dir(WRITABLE_ROOT)?;
    mount(Some(WRITABLE_ROOT), WRITABLE_ROOT, NONE, MsFlags::MS_BIND, NONE)?;
    std::env::set_current_dir(WRITABLE_ROOT)?;
    mirror("".as_ref(), fs::metadata("/")?.dev())?;
    // An operator's mount may be in the way of either, and then stays as it is.
    let _ = fs::create_dir("mnt");
    let _ = fs::create_dir_all("var/tmp")
        .and_then(|()| fs::set_permissions("var/tmp", PermissionsExt::from_mode(0o1777)));
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE)?;
    // Joining our own mount namespace takes us to the mount that is now on top of its root.
    Ok(setns(sys::process::pidfd_open(getpid())?, CloneFlags::CLONE_NEWNS)?)
}

/// Names the jail's one account `user`, with its home in the writable root.
pub fn rename_account() -> nix::Result<()> {
    ["passwd", "group"].into_iter().try_for_each(|name| {
        let (source, target) = (Path::new(USER_ACCOUNT).join(name), Path::new("/etc").join(name));
        mount(Some(&source), &target, NONE, MsFlags::MS_BIND, NONE)
    })
}

/// Gives `folder` of the working directory the entries that it has in the root, which is on `device`.
fn mirror(folder: &Path, device: u64) -> io::Result<()> {
    for entry in fs::read_dir(Path::new("/").join(folder))? {
        let entry = entry?;
        let (source, target) = (entry.path(), folder.join(entry.file_name()));
        let found = fs::symlink_metadata(&source)?;
        let is_ours = found.dev() == device && OPENED.iter().any(|opened| target.starts_with(opened));
        if found.is_symlink() && OWN_FOLDERS.iter().any(|own| source == Path::new(own)) {
            fs::create_dir(&target)?;
        } else if found.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else if found.is_dir()
            && (is_ours || OPENED_OF_IMAGE.iter().any(|opened| target == Path::new(opened)))
        {
            fs::create_dir(&target)?;
            mirror(&target, device)?;
        } else {
            make_mount_point(&Path::new(".").join(&target), found.is_dir())?;
            mount(Some(&source), &target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
        }
    }
    Ok(())
}
