//! Brings an image's layers into the store, from a registry or an archive.

use std::fs::File;
use std::io::Read;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::archive::{self, Archive, Wanted};
use super::credentials;
use super::layers::{Layers, id_after};
use super::oci::{Described, Descriptor};
use super::registry::Registry;
use crate::archive::bounded::{Bounded, TOO_LARGE};
use crate::archive::decompress::decompress;
use crate::archive::extract::Target;
use crate::config::reference::Reference;
use crate::config::storage::{Image, LayerId, MAX_LAYERS};
use crate::hash::Hashing;

const DOWNLOADS_AT_ONCE: usize = 3;

/// Somebody other than the operator, who pulls through the daemon.
pub struct Guest<'a> {
    /// A manifest can name a layer without having it, so a guest gets no layer that another has pulled.
    pub tenant: &'a str,
    /// The value of an `Authorization` header. The operator's logins are not used.
    pub login: Option<String>,
}

/// `source` is what `--image` takes.
pub fn import(store: &mut Layers, source: &str) -> Result<Image> {
    let imported = match archive::locate(source) {
        Some((path, name)) => Archive::open(path, store.spare_file()?, store.allowance.bytes)
            .and_then(|archive| load(store, &archive, Wanted::Named(name), "")),
        None => pull(store, Reference::parse(source.strip_prefix("docker://").unwrap_or(source))?, None),
    };
    imported.with_context(|| format!("failed while fetching the image {source}"))
}

/// Every image of an archive that a tenant has sent.
pub fn load_all(store: &mut Layers, stream: File, tenant: &str) -> Result<Vec<Image>> {
    let archive = Archive::read(stream, store.spare_file()?, store.allowance.bytes)?;
    (0..archive.count()?).map(|index| load(store, &archive, Wanted::At(index), &scope_of(tenant))).collect()
}

fn scope_of(tenant: &str) -> String {
    format!("for {tenant} ")
}

fn load(store: &mut Layers, archive: &Archive, wanted: Wanted, scope: &str) -> Result<Image> {
    let (described, tags) = archive.describe(wanted)?;
    let (mut image, missing) = plan(store, &described, scope)?;
    let tags = tags.iter().filter_map(|tag| Some(Reference::parse(tag).ok()?.canonical()));
    image.tags = tags.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    for index in missing {
        let member = archive.blob(&described.layers[index].0)?;
        let bar = bar(format!("layer {} of {}", index + 1, image.layers.len()), member.left);
        unpack(store, &image.layers, index, &described, bar.wrap_read(member))?;
    }
    Ok(image)
}

pub fn pull(store: &mut Layers, reference: Reference, guest: Option<Guest>) -> Result<Image> {
    let tag = reference.canonical();
    let (scope, login) = match guest {
        Some(Guest { tenant, login }) => (scope_of(tenant), login),
        None => (String::new(), credentials::find(&reference)?.map(|login| login.header())),
    };
    let registry = Registry::new(reference, login)?;
    let described = registry.describe()?;
    let (mut image, missing) = plan(store, &described, &scope)?;
    image.tags = vec![tag];
    let wanted: Vec<_> = missing.iter().map(|index| &described.layers[*index].0).collect();
    let total = wanted.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
    ensure!(total <= store.allowance.bytes, TOO_LARGE);
    if wanted.is_empty() {
        return Ok(image);
    }
    let bar = bar(format!("pulling {} of {} layers", wanted.len(), image.layers.len()), total);
    let mut queue = Vec::new();
    let mut downloads = Vec::<Receiver<Result<File>>>::new();
    for layer in wanted {
        let (done, download) = channel();
        queue.insert(0, (layer, store.spare_file()?, done));
        downloads.push(download);
    }
    let queue = Mutex::new(queue);
    let fetch = |layer: &Descriptor, mut file| registry.download(layer, &mut file, &bar).map(|()| file);
    std::thread::scope(|scope| {
        for _ in 0..DOWNLOADS_AT_ONCE {
            scope.spawn(|| {
                while let Some((layer, file, done)) = queue.lock().ok().and_then(|mut queue| queue.pop()) {
                    let _ = done.send(fetch(layer, file));
                }
            });
        }
        let unpacked = missing.into_iter().zip(downloads).try_for_each(|(index, download)| {
            unpack(store, &image.layers, index, &described, download.recv()??)
        });
        // After a failure, no more downloads begin.
        queue.lock().iter_mut().for_each(|queue| queue.clear());
        unpacked
    })?;
    Ok(image)
}

/// The image, and which of its layers the store lacks. What a layer's entries do depends on the layers beneath, so its
/// name does too.
fn plan(store: &Layers, described: &Described, scope: &str) -> Result<(Image, Vec<usize>)> {
    ensure!(described.layers.len() < MAX_LAYERS, "it has more than {} layers", MAX_LAYERS - 1);
    let mut image = described.image.clone();
    image.plain.digest = Some(described.digest.clone());
    for (_, hash) in &described.layers {
        image.layers.push(id_after(&image.layers, &format!("{scope}{hash}")));
    }
    let missing = (0..image.layers.len()).filter(|index| !store.has(&image.layers[*index])).collect();
    Ok((image, missing))
}

fn unpack(
    store: &mut Layers,
    ids: &[LayerId],
    index: usize,
    described: &Described,
    blob: impl Read + Send,
) -> Result<()> {
    let changed = store.change(&ids[..index], |extraction| {
        // What follows the last entry is bounded too. A megabyte is for the padding.
        let most = extraction.allowance.bytes.saturating_add(1 << 20);
        let mut stream = Hashing::new(Bounded::new(decompress(blob)?, most));
        extraction.unpack(&mut stream, Target::Layer)?;
        ensure!(stream.finish()? == described.layers[index].1, "its content does not match its digest");
        Ok(())
    });
    store.keep(changed.with_context(|| format!("cannot unpack layer {}", index + 1))?.0, &ids[index], None)
}

/// Without a terminal, it is one line.
fn bar(doing: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::new(bytes).with_style(style.expect("the template is constant"));
    if bar.is_hidden() {
        eprintln!("nscell: {doing}, {}", HumanBytes(bytes));
    }
    bar.with_message(doing)
}
