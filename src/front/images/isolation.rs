//! What keeps an image's files from the host while they are handled: namespaces of our own, and another root.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use caps::{CapSet, Capability};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, chdir, chroot};

use crate::sys::subordinate::{COUNT, Subordinate, enter_alone};

/// What it takes to make files with any owner and mode.
const NEEDED: [Capability; 5] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_SETFCAP,
];

static SUBORDINATE: OnceLock<Subordinate> = OnceLock::new();

/// Lets a user without root mount, and enter those of their own folders that an image has closed. Their subordinate ids
/// become the ids of an image, and their own comes after those. The process must have one thread.
pub fn enter_user_namespace() -> Result<()> {
    let uid = Uid::effective();
    let gid = Gid::effective();
    if uid.is_root() {
        return Ok(());
    }
    if let Ok(ids) = Subordinate::find() {
        match ids.enter(COUNT, 0) {
            Ok(()) => {
                SUBORDINATE.get_or_init(|| ids);
                return Ok(());
            }
            Err(error) => eprintln!("nscell: warning: cannot use your subordinate ids: {error:#}"),
        }
    }
    enter_alone(uid, gid).context("cannot create a user namespace; see `nscell doctor`")
}

/// Those that stand for an image's ids, if this process has entered a namespace with them.
pub fn subordinate_ids() -> Option<Subordinate> {
    SUBORDINATE.get().copied()
}

/// Does `work` on a thread whose `/` is `root`. The kernel then keeps every path and link inside, and the thread can
/// neither leave nor make a device.
pub fn inside<T: Send>(root: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let confined = || {
        unshare(CloneFlags::CLONE_FS)
            .and_then(|()| chroot(root))
            .and_then(|()| chdir("/"))
            .with_context(|| format!("cannot enter {}", root.display()))?;
        let mut kept = caps::read(None, CapSet::Permitted)?;
        kept.retain(|capability| NEEDED.contains(capability));
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join()).map_err(|_| anyhow!("a thread panicked"))?
}
