//! The system spawner's jails, from ids, disk and cgroup to reaping.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::disk::Disks;
use super::host_layer;
use super::ids::{IdRange, IdRanges, SUBORDINATE};
use super::setup::{self, Blueprint};
use super::tree::{Base, Tree};
use crate::config::storage::MAX_LAYERS;
use crate::ipc::channel::Channel;
use crate::ipc::failure::{Failure, Step};
use crate::ipc::machine::Size;
use crate::ipc::spawner::{CHANGES, DiskInfo, FromSpawner, JailId, Spec, SystemSpec};
use crate::privileged::setting::Setting;
use crate::sys;
use crate::sys::locked_folder::LockedFolder;
use crate::sys::mounts::copy_mount;

#[derive(Default)]
struct Jail {
    /// Until it is reaped.
    init: Option<Pid>,
    /// Its cgroups outlive its processes until the server has read them and let go.
    released: bool,
    /// The mount of its disk, through which root can read its changes.
    disk: Option<OwnedFd>,
    /// Its disk in a daemon without root, and then the process that deletes that.
    folder: Option<LockedFolder>,
    remover: Option<Pid>,
    /// Nobody else gets its ids, or deletes its layers, while these are open.
    locks: Vec<File>,
}

pub struct Sessions<'a> {
    setting: &'a Setting<'a>,
    server: &'a Channel,
    all: HashMap<JailId, Jail>,
    ids: IdRanges,
    disks: Disks<'a>,
    has_host_layer: bool,
}

impl<'a> Sessions<'a> {
    pub fn new(setting: &'a Setting, server: &'a Channel) -> Self {
        let (ids, disks) = (IdRanges::new(&setting.recipe.system), Disks::new(&setting.recipe.storage));
        Self { setting, server, all: HashMap::new(), ids, disks, has_host_layer: false }
    }

    pub fn build(&mut self, id: JailId, spec: &Spec, system: &SystemSpec, server: Option<OwnedFd>) {
        if self.all.contains_key(&id) {
            return;
        }
        let recipe = &self.setting.recipe;
        let disk_mb = spec.disk_mb.min(recipe.system.max_disk_mb.get());
        let spec = Spec { disk_mb, session: true, ..recipe.clamp(spec) };
        let mut jail = Jail::default();
        let started = self.start(id, &mut jail, &spec, system, server);
        self.all.insert(id, jail);
        if let Err(failure) = started {
            let _ = self.server.send(&FromSpawner::Failed(id, failure), &[]);
            self.destroy(id);
        }
    }

    fn start(
        &mut self,
        id: JailId,
        jail: &mut Jail,
        spec: &Spec,
        system: &SystemSpec,
        server: Option<OwnedFd>,
    ) -> Result<(), Failure> {
        let server = Channel::from(server.ok_or(Errno::EMFILE).step("receive init's channel")?);
        if prctl::get_no_new_privs() != Ok(false) {
            return Err(Failure::new("let sudo work, since the daemon has no_new_privs", Errno::EPERM));
        }
        let (base, storage) = (self.find_base(spec, system)?, &self.setting.recipe.storage);
        for layer in system.stacks.iter().flatten() {
            jail.locks.push(storage.hold_layer(layer).step("open a layer of the image")?);
        }
        if let Some(name) = system.disk.as_ref().filter(|_| !system.has_run) {
            storage.pin(name, system.stacks.iter().flatten()).step("write to storage.dir")?;
        }
        let (ids, disk, device) = self.make_disk(jail, spec, system)?;
        let disk: &OwnedFd = jail.disk.insert(disk);
        let cgroup = self.setting.cgroups.create_jail(id, spec)?;
        let size = Size { memory_mb: spec.memory_mb, milli_cpus: spec.milli_cpus };
        let folders = &self.setting.recipe.system.folders;
        let blueprint = Blueprint {
            server: &server,
            cgroups: if cgroup.birthplace.is_some() { &[] } else { &cgroup.entrances },
            tree: Tree { base, storage, system, root: spec.root, disk: disk.as_fd(), ids, size, folders },
            filters: &self.setting.filters,
            init: self.setting.init,
        };
        let namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
        let init = sys::process::fork(namespaces, cgroup.birthplace.as_ref().map(AsFd::as_fd), || {
            setup::main(&blueprint)
        });
        jail.init = Some(init.step("create the namespaces")?);

        // This /proc is the host's, so the link holds the pid that clients see.
        let spawner = fs::read_link("/proc/self").step("find the spawner")?;
        let mounted = format!("/proc/{}/fd/{}", spawner.display(), disk.as_raw_fd());
        let top = jail.folder.as_ref().map_or(mounted, |folder| folder.path.display().to_string());
        let built = FromSpawner::BuiltSystem(id, DiskInfo { device, changes: format!("{top}/{CHANGES}") });
        self.server
            .send(&built, &Vec::from_iter(cgroup.for_server.iter().map(AsFd::as_fd)))
            .step("hand over the jail")
    }

    /// Returns the session's ids, a detached mount of its disk, and the number of that one's loop device.
    fn make_disk(
        &mut self,
        jail: &mut Jail,
        spec: &Spec,
        system: &SystemSpec,
    ) -> Result<(IdRange, OwnedFd, Option<u32>), Failure> {
        let storage = &self.setting.recipe.storage;
        if self.setting.has_subordinate_ids {
            let folder = match &system.disk {
                Some(name) => LockedFolder::lasting(&storage.disk(name), system.has_run),
                None => LockedFolder::make(&storage.disks()),
            };
            let mount = folder.and_then(|folder| copy_mount(&jail.folder.insert(folder).path, false));
            return Ok((SUBORDINATE, mount.step("open a folder in storage.dir")?, None));
        }
        let (ids, lock) = self.ids.take().step("find a free range of ids")?;
        jail.locks.push(lock);
        let (disk, device) = match &system.disk {
            Some(name) if system.has_run => self.disks.reopen(name)?,
            name => self.disks.make(spec.disk_mb, name.as_ref())?,
        };
        Ok((ids, disk, Some(device)))
    }

    fn find_base(&mut self, spec: &Spec, system: &SystemSpec) -> Result<Base<'a>, Failure> {
        let root = self.setting.recipe.roots.get(spec.root).ok_or(Errno::EINVAL).step("find the root")?;
        match &root.image {
            _ if system.stacks.iter().any(|stack| stack.len() > MAX_LAYERS) => {
                Err(Errno::E2BIG).step("stack the image's layers")
            }
            _ if system.is_image => Ok(Base::Nothing),
            _ if self.setting.has_subordinate_ids => Err(Errno::EPERM).step("map the host's files"),
            Some(folder) => Ok(Base::Folder(folder)),
            None => {
                if !self.has_host_layer {
                    host_layer::make(&mut self.disks)?;
                    self.has_host_layer = true;
                }
                Ok(Base::Host(root))
            }
        }
    }

    pub fn start_store_worker(&self, id: Option<JailId>, server: OwnedFd) {
        let disk = id.and_then(|id| self.all.get(&id)?.disk.as_ref()).map(AsFd::as_fd);
        let work = || (self.setting.store)(self.setting.recipe.storage.dir(), server.into(), disk);
        let _ = sys::process::fork(CloneFlags::CLONE_NEWNS, None, work);
    }

    pub fn discard(&self, id: JailId) {
        // A disk that is a folder lies on a file system of the host's.
        if let Some(Jail { disk: Some(disk), folder: None, .. }) = self.all.get(&id) {
            let _ = sys::disks::shut_down(disk.as_fd());
        }
    }

    /// Killing init kills its pid namespace. It lets go of the disk last, so the wait for the unmount is its own.
    pub fn destroy(&mut self, id: JailId) {
        let Some(jail) = self.all.get_mut(&id) else {
            let _ = self.server.send(&FromSpawner::Gone(id), &[]);
            return;
        };
        (jail.released, jail.disk) = (true, None);
        if let Some(init) = jail.init {
            let _ = kill(init, Signal::SIGKILL);
        }
    }

    pub fn ended(&mut self, pid: Pid) {
        let children = self.all.values_mut().flat_map(|jail| [&mut jail.init, &mut jail.remover]);
        children.for_each(|child| _ = child.take_if(|child| *child == pid));
    }

    /// Says whether all dead jails are gone. The ids go last, when nothing that they owned is left.
    pub fn remove_leftovers(&mut self) -> bool {
        let is_dead = |jail: &Jail| jail.released && jail.init.is_none() && jail.remover.is_none();
        self.all.retain(|id, jail| {
            if is_dead(jail) {
                let remover = jail.folder.take().and_then(LockedFolder::start_removal);
                jail.remover = remover.map(|child| Pid::from_raw(child.id().cast_signed()));
            }
            let is_gone = is_dead(jail) && self.setting.cgroups.remove_jail(*id);
            if is_gone {
                jail.locks.clear();
                let _ = self.server.send(&FromSpawner::Gone(*id), &[]);
            }
            !is_gone
        });
        !self.all.values().any(is_dead)
    }
}
