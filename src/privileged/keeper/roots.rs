//! The read-only roots, assembled once. A spawner keeps each as a mount namespace, and a jail starts from a copy.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::chown;

use crate::config::roots::{NOT_FROM_IMAGE, Root};
use crate::host::{CORES, VISIBLE_CORES};
use crate::ipc::layout::{ALIASES, PLACES, PREPARED, SUPPORT, under};
use crate::ipc::machine;
use crate::privileged::lockdown::scratch::{make_mount_point, parked};
use crate::privileged::public_files::{copy_matching, copy_public};
use crate::privileged::setting::Setting;
use crate::privileged::stage::{STAGE, late_mounts, staged};
use crate::sys::misc::restrict_mounts;
use crate::sys::mounts::NONE;

const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;

const FROM_HOST: [&str; 7] = ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// What runtimes need of the host's /etc; a `*` ends a prefix. Only what everybody may read is copied.
/// Maven's `settings.xml` stays out, since it may hold passwords.
const HOST_ETC: &str = "alternatives ca-certificates/extracted crypto-policies flexiblasrc* fonts groff \
    java* ld.so.cache ldc2.conf locale.alias matplotlibrc maven/logging maven/m2.conf \
    maven/toolchains.xml mime.types mono os-release papersize php.d php.ini php/*/cli php/*/mods-available \
    pki/ca-trust/extracted pki/java pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf protocols pypy3* python3* R \
    racket services ssl/cert.pem ssl/certs ssl/openssl.cnf X11/rgb.txt";

/// In the keeper: builds every root on the stage. Returns the writable side of the `prepared` folder.
pub fn assemble(setting: &Setting) -> Result<OwnedFd> {
    let prepared = Path::new(STAGE).join("prepared");
    fs::create_dir(&prepared)?;
    chown(&prepared, setting.server.map(|(uid, _)| uid), None)?;
    for (index, root) in setting.recipe.roots.iter().enumerate() {
        let top = staged(index);
        fs::create_dir(&top)?;
        mount_tmpfs(&top)?;
        fill(&top, root, &prepared, &setting.support)?;
        restrict_mounts(&top, READ_ONLY).context("cannot make the root read-only")?;
    }
    Ok(File::open(prepared)?.into())
}

pub fn mount_tmpfs(target: &Path) -> Result<()> {
    mount(Some("nscell"), target, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=755"))
        .context("cannot mount a tmpfs")
}

fn fill(top: &Path, root: &Root, prepared: &Path, support: &[(&str, &str)]) -> Result<()> {
    for folder in ["/proc", "/dev/pts", "/etc"].into_iter().chain(PLACES.map(|(_, place)| place)) {
        fs::create_dir_all(under(top, folder))?;
    }
    let base = root.image.as_deref().unwrap_or("/".as_ref());
    for entry in fs::read_dir(base).with_context(|| format!("cannot list {}", base.display()))? {
        let entry = entry?;
        let name = entry.file_name();
        let among = |names: &[&str]| names.iter().any(|known| name == *known);
        let wanted = if root.image.is_some() { !among(&NOT_FROM_IMAGE) } else { among(&FROM_HOST) };
        if wanted {
            take(&entry.path(), top, &Path::new("/").join(name))?;
        }
    }
    fill_etc(&top.join("etc"), root).context("cannot fill the jail's /etc")?;

    for device in DEVICES {
        bind(&Path::new("/dev").join(device), &top.join("dev").join(device), true)?;
    }
    let possible = fs::read_to_string("/sys/devices/system/cpu/possible").unwrap_or_default();
    for (path, content) in machine::files(VISIBLE_CORES.unwrap_or(*CORES), &possible) {
        write(&under(top, path), &content)?;
    }
    for (path, target) in machine::LINKS {
        link(&under(top, path), target)?;
    }
    for (name, content) in support {
        write(&under(top, SUPPORT).join(name), content)?;
    }
    bind(prepared, &under(top, PREPARED), false)?;
    let late = late_mounts(root);
    // A folder goes before whatever is mounted inside it.
    let mut mounts: Vec<_> = root.mounts.iter().collect();
    mounts.sort_by_key(|mount| mount.target());
    for mount in mounts {
        let target =
            late.iter().position(|target| target == mount.target()).map_or(mount.target().clone(), parked);
        bind(&mount.source, &inside(top, &target)?, false)?;
    }
    for (alias, target) in ALIASES {
        if let Some(free) = inside(top, alias.as_ref()).ok().filter(|path| path.symlink_metadata().is_err()) {
            link(&free, target)?;
        }
    }
    Ok(())
}

/// Gives the root `source` at `path`. A folder in which an alias belongs is taken entry by entry, to leave room for it.
fn take(source: &Path, top: &Path, path: &Path) -> Result<()> {
    let (kind, target) = (source.symlink_metadata()?.file_type(), under(top, path));
    let is_nested = path.parent() != Some("/".as_ref());
    if kind.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else if kind.is_file() && is_nested {
        bind(source, &target, false)?;
    } else if !kind.is_dir() || path == Path::new("/var/tmp") {
        // Left out, as an image's /tmp is.
    } else if ALIASES.iter().any(|(alias, _)| Path::new(alias).parent() == Some(path)) {
        fs::create_dir(target)?;
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            take(&entry.path(), top, &path.join(entry.file_name()))?;
        }
    } else if fs::read_dir(source).map_or(true, |mut entries| entries.next().is_some()) {
        bind(source, &target, false)?;
    }
    Ok(())
}

/// `target` under `top`, unless a link on the way leads out to the host.
fn inside(top: &Path, target: &Path) -> Result<PathBuf> {
    let path = under(top, target);
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(top);
    let contained = existing.canonicalize().is_ok_and(|real| real.starts_with(top));
    anyhow::ensure!(contained, "the mount target {} lies behind an absolute link", target.display());
    anyhow::ensure!(
        existing == path || !statvfs(existing)?.flags().contains(FsFlags::ST_RDONLY),
        "the mount target {} lies in a read-only folder of the jail; create it there, or use one such as /data",
        target.display()
    );
    Ok(path)
}

fn bind(source: &Path, target: &Path, device: bool) -> Result<()> {
    let bound = || -> Result<()> {
        make_mount_point(target, source.is_dir())?;
        mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
        // Otherwise what the host mounts there later would reach the jails, and be writable.
        mount(NONE, target, NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        // At once, so that no later mount point is made in the host's folder.
        Ok(restrict_mounts(
            target,
            READ_ONLY | if device { libc::MOUNT_ATTR_NOEXEC } else { libc::MOUNT_ATTR_NODEV },
        )?)
    };
    bound().with_context(|| format!("cannot mount {} in the jail's root", source.display()))
}

fn write(path: &Path, content: &str) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    // It may be a link that was copied from an image.
    let _ = fs::remove_file(path);
    fs::write(path, content)?;
    Ok(fs::set_permissions(
        path,
        PermissionsExt::from_mode(if content.starts_with("#!") { 0o755 } else { 0o644 }),
    )?)
}

fn link(path: &Path, target: &str) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(symlink(target, path)?)
}

fn fill_etc(etc: &Path, root: &Root) -> std::io::Result<()> {
    match &root.image {
        Some(image) => copy_public(&image.join("etc"), etc),
        None => HOST_ETC.split(' ').try_for_each(|pattern| copy_matching("/etc".as_ref(), etc, pattern)),
    }
}
