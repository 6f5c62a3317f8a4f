//! `COPY` and `ADD`, which write a layer without running anything.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::backend::Backend;
use super::instruction::Copy;
use super::sessions::Sessions;
use super::sources::{Parcel, Tree};
use super::words::{Variables, expand, expand_text};
use crate::hash::Hashing;
use crate::protocol::Unpack;

fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

impl Copy {
    pub fn expanded(&self, variables: &Variables, escape: char) -> Result<Self> {
        let mut copy = self.clone();
        let options = [&mut copy.owner, &mut copy.mode, &mut copy.checksum].into_iter().flatten();
        for word in options.chain(&mut copy.sources).chain([&mut copy.destination]) {
            *word = expand(word, variables, escape)?;
        }
        for heredoc in copy.heredocs.iter_mut().filter(|heredoc| heredoc.expands) {
            heredoc.body = expand_text(&heredoc.body, variables)?;
        }
        Ok(copy)
    }

    /// Reads the sources, from `stage` or else from `context`. Returns all that decides the result, and what to unpack.
    pub fn prepare<B: Backend>(
        &self,
        (backend, sessions): (&mut B, &Sessions),
        (stage, context): (Option<&B::Files>, Tree),
        cwd: &Path,
    ) -> Result<(String, Vec<(File, Unpack)>)> {
        let mode = self.mode.as_deref().map(|text| {
            let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
            mode.with_context(|| format!("--chmod={text} is not supported; write the mode in octal"))
        });
        let (urls, paths): (Vec<_>, Vec<_>) =
            self.sources.iter().partition(|source| self.is_add && is_url(source));
        ensure!(self.checksum.is_none() || urls.len() == 1, "--checksum needs one URL");
        let mut parcel = Parcel::new(backend.spare_file()?, stage.is_some(), backend.allowance());
        let archives = match stage {
            Some(stage) => backend.pack_stage(stage, &paths, &mut parcel).map(|()| Vec::new())?,
            None => backend.in_context(context, |tree| parcel.add_sources(tree, &paths, self.is_add))?,
        };
        for heredoc in &self.heredocs {
            parcel.add_file(&heredoc.name, 0o644, heredoc.body.len() as u64, heredoc.body.as_bytes())?;
        }
        for url in urls {
            let mut file = backend.spare_file()?;
            sessions.download(url, &mut file, backend.allowance().bytes)?;
            let size = file.stream_position()?;
            if let Some(wanted) = &self.checksum {
                file.rewind()?;
                let found = format!("sha256:{}", Hashing::new(&file).finish()?);
                ensure!(found == *wanted, "the download's checksum is {found}");
            }
            let name = url.split(['?', '#']).next().and_then(|path| path.rsplit('/').next());
            file.rewind()?;
            parcel.add_file(name.filter(|name| !name.is_empty()).unwrap_or("download"), 0o600, size, file)?;
        }
        let packed = parcel.finish()?;
        let is_into_folder = matches!(self.destination.rsplit('/').next(), Some("" | "." | ".."));
        let options = Unpack {
            path: cwd.join(&self.destination).to_string_lossy().into(),
            make_folders: true,
            as_file: !is_into_folder && !packed.sources.contains(&false),
            owner: self.owner.clone(),
            mode: mode.transpose()?,
        };
        let recipe = format!("copy {} {options:?}", packed.fingerprint);
        Ok((
            recipe,
            archives.into_iter().chain([packed.stream]).map(|stream| (stream, options.clone())).collect(),
        ))
    }
}
