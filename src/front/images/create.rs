//! Makes an image in a child process, so that this one can clean up however that ends.

use std::io::Write;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::Signal;

use super::layers::Layers;
use super::usage::{Prune, prune, sweep};
use super::{plain, records};
use crate::archive::extract::Allowance;
use crate::config::storage::{Image, Storage};
use crate::ipc::memory_file::{memory_file, read_file};
use crate::sys;

const MAX_RECORD_BYTES: u64 = 64 << 20;

/// `make` brings the layers into the store, and `finish` has the last word on the record. The process must have one thread.
pub fn create(
    storage: &Storage,
    name: &str,
    allowance: Allowance,
    make: impl FnOnce(&mut Layers) -> Result<Image>,
    finish: impl FnOnce(&mut Image),
) -> Result<Image> {
    ensure!(!storage.image_file(name).exists(), records::exists(name));
    let created = Layers::open(storage.clone(), allowance).and_then(|mut store| {
        let mut image = in_child(|| {
            let mut image = make(&mut store)?;
            plain::prepare(&store, &mut image)?;
            Ok(image)
        })?;
        finish(&mut image);
        records::add(&store, name, &image).map(|()| image)
    });
    sweep(storage);
    created.inspect_err(|_| _ = prune(storage, Prune::Lightly))
}

/// The child has a mount namespace of its own. A signal to stop kills it.
fn in_child(work: impl FnOnce() -> Result<Image>) -> Result<Image> {
    crate::front::child::hold_signals()?;
    let mut outcome = memory_file()?;
    let child = sys::process::fork(CloneFlags::CLONE_NEWNS, None, || {
        let made = prctl::set_pdeathsig(Signal::SIGKILL)
            .and_then(|()| {
                mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)
            })
            .context("cannot part from the host's mounts")
            .and_then(|()| work());
        let text = serde_json::to_vec(&made.map_err(|error| format!("{error:#}"))).unwrap_or_default();
        outcome.write_all(&text).is_err().into()
    });
    let child = child.context("cannot start a process in a mount namespace of its own")?;
    let (status, stopped) = crate::front::child::wait(child)?;
    if let Some(signal) = stopped {
        bail!("stopped by {signal}");
    }
    ensure!(status.success(), "the process that made the image ended with {status}");
    let made: Result<Image, String> = serde_json::from_slice(&read_file(&outcome, MAX_RECORD_BYTES)?)?;
    made.map_err(|cause| anyhow!(cause))
}
