//! A template's `COPY` step. It uses file operations, so the image needs no `tar`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tar::EntryType;
use tokio::runtime::Handle;

use super::error::E2bError;
use super::programs::{Shell, as_root};
use super::sandbox::ROOT;
use super::uploads::Archive;
use crate::archive::decompress::decompress;
use crate::archive::extract::each_entry;
use crate::client::Client;
use crate::protocol::{ErrorReply, FileKind};

const CHUNK_BYTES: u64 = 1 << 20;
const PATHS_AT_ONCE: usize = 200;

pub struct Copy {
    pub archive: Arc<Archive>,
    /// As the client wrote it, perhaps with wildcards. The archive's paths begin with it.
    pub source: String,
    /// Absolute.
    pub destination: String,
    pub is_into_folder: bool,
    pub owner: String,
    pub mode: Option<u32>,
}

fn unreadable(error: io::Error) -> E2bError {
    E2bError::invalid(format_args!("the uploaded archive is unreadable: {error}"))
}

fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

impl Copy {
    pub async fn carry_out(self, shell: Shell<'_>) -> Result<(), E2bError> {
        let client = shell.client.clone().with_file_user(Some(ROOT));
        let id = shell.id.to_owned();
        let owner = self.owner.clone();
        let writing =
            tokio::task::spawn_blocking(move || Handle::current().block_on(self.write(&client, &id)));
        let made = writing.await.map_err(ErrorReply::internal)??;
        let owner = if owner.contains(':') { owner } else { format!("{owner}:") };
        for paths in made.chunks(PATHS_AT_ONCE).filter(|_| owner != "root:") {
            let words = ["chown", "-h", "--", &owner].into_iter().chain(paths.iter().map(String::as_str));
            shell.run(&as_root(words), |_| {}).await?;
        }
        Ok(())
    }

    /// Returns the paths that it has made.
    async fn write(&self, client: &Client, id: &str) -> Result<Vec<String>, E2bError> {
        let is_wild = |part: &std::ffi::OsStr| part.to_string_lossy().contains(['*', '?', '[', '{']);
        let start: PathBuf = plain(self.source.as_ref()).iter().take_while(|part| !is_wild(part)).collect();
        let found = client.stat(id, &self.destination).await.ok();
        let is_into_folder =
            self.is_into_folder || found.as_ref().is_some_and(|found| found.kind == FileKind::Folder);
        // Builds may share the archive, so each reads it at an offset of its own.
        let file =
            File::open(format!("/proc/self/fd/{}", self.archive.file.as_raw_fd())).map_err(unreadable)?;
        // The `tar` crate reads an entry's name and attributes into memory, so their sizes are checked first.
        each_entry(decompress(&file).map_err(unreadable)?, |_, _| Ok(()))
            .map_err(|error| unreadable(io::Error::other(format!("{error:#}"))))?;
        io::Seek::rewind(&mut &file).map_err(unreadable)?;
        let mut archive = tar::Archive::new(decompress(&file).map_err(unreadable)?);
        let mut made = Vec::new();
        let place = |name: &Path, is_folder: bool| {
            let rest = name.strip_prefix(&start).ok()?;
            let rest = if rest.as_os_str().is_empty() && !is_folder && is_into_folder {
                name.file_name()?.as_ref()
            } else {
                rest
            };
            Some(
                Path::new(&self.destination)
                    .join(rest)
                    .components()
                    .collect::<PathBuf>()
                    .to_string_lossy()
                    .into_owned(),
            )
        };
        for entry in archive.entries().map_err(unreadable)? {
            let mut entry = entry.map_err(unreadable)?;
            let name = plain(&entry.path().map_err(unreadable)?);
            let kind = entry.header().entry_type();
            let Some(path) = place(&name, kind.is_dir()) else { continue };
            let there = client.stat(id, &path).await.ok().map(|found| found.kind);
            if there.is_some() && kind.is_dir() {
                continue;
            } else if there.is_some() {
                client.remove_file(id, &path, false).await?;
            }
            let target = entry.link_name().map_err(unreadable)?.unwrap_or_default().into_owned();
            match kind {
                EntryType::Directory => client.make_folder(id, &path).await?,
                EntryType::Symlink => client.link_file(id, &path, &target.to_string_lossy()).await?,
                EntryType::Link => {
                    let first = place(&plain(&target), false).unwrap_or_default();
                    Shell { client, id }.run(&as_root(["ln", "--", &first, &path]), |_| {}).await?
                }
                _ => {
                    let mode = self.mode.unwrap_or(entry.header().mode().map_err(unreadable)? & 0o777);
                    let mut offset = 0;
                    loop {
                        let mut chunk = Vec::new();
                        entry.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(unreadable)?;
                        client.write_file_with_mode(id, &path, offset, &chunk, mode).await?;
                        offset += chunk.len() as u64;
                        if offset == entry.size() || chunk.is_empty() {
                            break;
                        }
                    }
                }
            }
            made.push(path);
        }
        made.extend(found.is_none().then(|| self.destination.clone()).filter(|_| !made.is_empty()));
        Ok(made)
    }
}
