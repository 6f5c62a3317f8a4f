//! Files and folders, as E2B describes them.

use serde_json::{Value, json};

use super::error::E2bError;
use super::sandbox::{Sandbox, date};
use crate::protocol::{FileEntry, FileKind};

const MOST_LINKS: usize = 16;

/// `path` is absolute.
pub async fn stat(sandbox: &Sandbox, path: &str) -> Result<Value, E2bError> {
    let entry = sandbox.client.stat(&sandbox.id, path).await?;
    Ok(describe(sandbox, path, &entry).await)
}

/// A link has the type and the metadata of what it leads to.
pub async fn describe(sandbox: &Sandbox, path: &str, entry: &FileEntry) -> Value {
    let (end, found) = follow(sandbox, path, entry).await;
    let (kind, letter) = match found.as_ref().map(|found| found.kind) {
        Some(FileKind::Folder) => ("FILE_TYPE_DIRECTORY", 'd'),
        Some(FileKind::Link) | None => ("FILE_TYPE_SYMLINK", 'L'),
        Some(_) => ("FILE_TYPE_FILE", '-'),
    };
    let found = found.as_ref().unwrap_or(entry);
    let is_link = entry.kind == FileKind::Link;
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    json!({
        "name": entry.name,
        "path": path,
        "type": kind,
        "size": entry.size.to_string(),
        "mode": found.mode & 0o777,
        "permissions": format!("{}{}", if is_link { 'L' } else { letter }, bits.collect::<String>()),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": date(entry.modified_ms),
        "symlinkTarget": is_link.then_some(end),
        "isSymlink": is_link,
        "metadata": found.metadata,
    })
}

/// Where a chain of links ends, and what is there.
async fn follow(sandbox: &Sandbox, path: &str, entry: &FileEntry) -> (String, Option<FileEntry>) {
    let mut path = path.to_owned();
    let mut found = Some(entry.clone());
    for _ in 0..MOST_LINKS {
        let Some(target) = found.as_ref().and_then(|entry| entry.target.as_ref()) else { break };
        path = sandbox.absolute(&if target.starts_with('/') {
            target.clone()
        } else {
            format!("{path}/../{target}")
        });
        found = sandbox.client.stat(&sandbox.id, &path).await.ok();
    }
    (path, found)
}

pub fn is_folder(entry: &Value) -> bool {
    entry["type"] == "FILE_TYPE_DIRECTORY"
}
