//! The tools that give the model files from the shared folders.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::inbox::{self, Found, MAX_ENTRIES};
use super::report::{SESSION_REPLACED, name_list};
use super::sandbox::Sandbox;
use crate::client::{Error, Session};
use crate::protocol::ErrorReply;

const MAX_LISTED: usize = 200;
const CHUNK_BYTES: u64 = 4 << 20;

pub fn list_files(sandbox: &Sandbox, path: &str) -> Result<String, Error> {
    let folders = &sandbox.settings.in_dirs;
    let mut lines = Vec::new();
    for Found { folder, files, is_whole, .. } in inbox::find(folders, path)? {
        // One folder's own name tells the model nothing.
        let base = if folders.len() > 1 { folder.name() } else { Path::new("") };
        let line = |(path, size): &(PathBuf, u64)| format!("{} ({size} bytes)", base.join(path).display());
        lines.extend(files.iter().take(MAX_LISTED).map(line));
        if files.len() > MAX_LISTED || !is_whole {
            lines.push("[warning] There are more; list a folder inside this one.".into());
        }
    }
    Ok(if lines.is_empty() { "There are no files.".into() } else { lines.join("\n") })
}

/// Copies a file or a folder into the session's working directory, under its own name.
pub async fn add_file(sandbox: &Sandbox, path: &str) -> Result<String, Error> {
    let found = inbox::find(&sandbox.settings.in_dirs, path)?;
    let [found] = &found[..] else {
        return Err(ErrorReply::invalid(format!("several folders have {path:?}; give its whole path")).into());
    };
    if !found.is_whole {
        let message = format!("{path:?} has over {MAX_ENTRIES} entries, or a folder that cannot be read");
        return Err(ErrorReply::invalid(message).into());
    }
    let (names, replaced) = sandbox.in_session(|session| async move { copy(found, &session).await }).await?;
    let added = name_list("[files]", &names).unwrap_or("The folder has no files.".into());
    Ok(if replaced { format!("{SESSION_REPLACED}\n{added}") } else { added })
}

async fn copy(found: &Found<'_>, session: &Session) -> Result<Vec<String>, Error> {
    let parent = found.path.parent().unwrap_or(Path::new(""));
    let mut names = Vec::new();
    for (path, size) in &found.files {
        let name = path.strip_prefix(parent).unwrap_or(path).to_string_lossy().into_owned();
        let unreadable = |error| ErrorReply::invalid(format!("cannot read {name:?}: {error}"));
        let file = found.folder.open(path).map_err(unreadable)?;
        for offset in (0..*size.max(&1)).step_by(CHUNK_BYTES as usize) {
            let mut chunk = Vec::new();
            (&file).take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(unreadable)?;
            session.client().write_file(session.id(), &name, offset, &chunk[..]).await?;
        }
        names.push(name);
    }
    Ok(names)
}
