//! A store worker: the process in which the daemon changes the store. It is root, as the system spawner that forks it is.
//!
//! The server names no path. It gives it the names of layers and holders, which are hexadecimal, and an image to pull or load.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::export::export;
use super::import::{Guest, load_all, pull};
use super::layers::{About, Layers, sync};
use super::registry::NotShown;
use super::snapshot;
use super::usage::{Prune, measure, prune};
use crate::archive::bounded::TOO_LARGE;
use crate::archive::extract::Allowance;
use crate::config::reference::Reference;
use crate::config::storage::{Image, LayerId, Storage};
use crate::ipc::channel::Channel;
use crate::ipc::spawner::HolderId;
use crate::ipc::store::{Added, Request, Trouble};
use crate::sys;
use crate::sys::locked_folder::LockedFolder;

/// As many as the largest disk can have.
const MAX_ENTRIES: u64 = 1 << 24;

struct Worker<'a> {
    storage: Storage,
    server: Channel,
    disk: Option<BorrowedFd<'a>>,
    /// Nothing is pruned while it is open.
    adding: Option<Layers>,
}

/// Returns when the server hangs up.
pub fn main(dir: &Path, server: Channel, disk: Option<BorrowedFd>) -> i32 {
    let _ = nix::sys::prctl::set_name(c"nscell-store");
    // The spawner has no standard streams, so these two may have their numbers. A copy never has.
    let copy = |fd: BorrowedFd| fd.try_clone_to_owned();
    let (Ok(copied), Ok(disk)) = (copy(server.as_fd()), disk.map(copy).transpose()) else { return 1 };
    drop(server);
    let server = Channel::from(copied);
    let disk = disk.as_ref().map(AsFd::as_fd);
    // It must not keep other sessions' disks mounted.
    let closed = sys::fd::close_all_but(&Vec::from_iter(disk.into_iter().chain([server.as_fd()])));
    let (Ok(()), [Ok(_in), Ok(_out), Ok(_error)]) = (closed, ["/dev/null"; 3].map(File::open)) else {
        return 1;
    };
    let mut worker = Worker { storage: Storage::new(dir), server, disk, adding: None };
    while let Ok((request, mut fds)) = worker.server.receive() {
        let is_load = matches!(request, Request::Load { .. });
        if let Err(error) = worker.serve(request, fds.pop()) {
            let text = format!("{error:#}");
            let is_ours = error
                .chain()
                .any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|it| it.raw_os_error().is_some()));
            let trouble = match () {
                () if text.contains(TOO_LARGE) => Trouble::TooLarge,
                () if error.is::<NotShown>() => Trouble::NoImage(text),
                () if is_load && !is_ours => Trouble::BadImage(text),
                () => Trouble::Other(text),
            };
            let _ = worker.server.send(&Err::<(), _>(trouble), &[]);
        }
    }
    if let Some(work) = worker.adding.take().map(|store| store.work.clone()) {
        let _ = fs::remove_dir_all(work);
    }
    0
}

impl Worker<'_> {
    fn answer(&self, answer: impl Serialize, fd: Option<BorrowedFd>) -> Result<()> {
        Ok(self.server.send(&Ok::<_, Trouble>(answer), fd.as_slice())?)
    }

    fn answer_with_images(&self, images: Vec<Image>) -> Result<()> {
        let size = |id: &LayerId| Ok((id.clone(), About::read(&self.storage, id)?.all_bytes()));
        let measured = images.into_iter().map(|image| {
            let sizes = image.layers.iter().map(size).collect::<Result<_>>()?;
            Ok((Added { sizes, stacks: vec![image.layers.clone()] }, image))
        });
        self.answer(measured.collect::<Result<Vec<_>>>()?, None)
    }

    fn open(&mut self, bytes: u64) -> Result<&mut Layers> {
        let allowance = Allowance { bytes, entries: MAX_ENTRIES };
        let store = self.adding.take().map_or_else(|| Layers::open(self.storage.clone(), allowance), Ok)?;
        let store = self.adding.insert(store);
        store.allowance = allowance;
        Ok(store)
    }

    fn serve(&mut self, request: Request, fd: Option<OwnedFd>) -> Result<()> {
        match request {
            Request::Records { create } => {
                return self.answer((), self.records(create)?.as_ref().map(AsFd::as_fd));
            }
            Request::Save(save) => {
                let disk =
                    format!("/proc/self/fd/{}", self.disk.context("the session has ended")?.as_raw_fd());
                let copies = snapshot::copy(self.open(save.most_bytes)?, disk.as_ref(), &save)?;
                self.answer((), None)?;
                let added = snapshot::keep(self.open(save.most_bytes)?, copies, save)?;
                return self.answer(added, None);
            }
            Request::Pull { reference, login, tenant, most_bytes } => {
                let image = pull(
                    self.open(most_bytes)?,
                    Reference::parse(&reference)?,
                    Some(Guest { tenant: &tenant, login }),
                )?;
                return self.answer_with_images(vec![image]);
            }
            Request::Load { tenant, most_bytes } => {
                let images = load_all(
                    self.open(most_bytes)?,
                    fd.context("the archive did not come")?.into(),
                    &tenant,
                )?;
                return self.answer_with_images(images);
            }
            Request::Measure(layers) => return self.answer(measure(&self.storage, &layers), None),
            Request::Forget(holder) => return self.forget(&holder),
            Request::Open => _ = self.open(0)?,
            Request::Pin(holder, layers) => self.storage.pin(&holder, &layers)?,
            Request::Collect => _ = prune(&self.storage, Prune::Patiently)?,
            Request::Sync => sync(&self.storage)?,
            Request::Export { images, most_bytes } => {
                let held = images
                    .iter()
                    .flat_map(|image| &image.layers)
                    .map(|id| self.storage.hold_layer(id))
                    .collect::<Result<Vec<_>, _>>();
                let _held = held.context("one of its layers is missing or damaged")?;
                let archive = export(self.open(most_bytes)?, &images)?;
                return self.answer((), Some(archive.as_fd()));
            }
        }
        self.answer((), None)
    }

    /// The server's uid may differ from one start to the next. So anybody may write there, and only a descriptor leads there.
    fn records(&self, create: bool) -> Result<Option<File>> {
        let folder = self.storage.daemons().join("records");
        if create {
            fs::create_dir_all(self.storage.top())?;
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
        }
        match File::open(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    fn forget(&self, holder: &HolderId) -> Result<()> {
        let disk = self.storage.disk(holder);
        // The blocks of a large file are freed when this is closed, after the answer.
        let _open = File::open(&disk);
        if disk.is_dir() {
            fs::rename(&disk, disk.with_extension(""))?;
            LockedFolder::sweep(&self.storage.disks());
        }
        for file in [disk, self.storage.pins().join(holder.as_str())] {
            fs::remove_file(file)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        self.answer((), None)
    }
}
