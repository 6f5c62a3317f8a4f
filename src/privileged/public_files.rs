//! Copying what everybody may read of the host into a root.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

/// Copies what `pattern` names in the folder `source`.
pub fn copy_matching(source: &Path, target: &Path, pattern: &str) -> std::io::Result<()> {
    let (first, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
    for entry in fs::read_dir(source).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if first.strip_suffix('*').map_or(name == first, |prefix| name.starts_with(prefix)) {
            fs::create_dir_all(target)?;
            match rest {
                "" => copy_public(&entry.path(), &target.join(name))?,
                _ => copy_matching(&entry.path(), &target.join(name), rest)?,
            }
        }
    }
    Ok(())
}

/// Copies the links, and the files and folders that everybody may read. A copy costs a jail nothing; a mount would.
pub fn copy_public(source: &Path, target: &Path) -> std::io::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(source) else { return Ok(()) };
    let public = metadata.permissions().mode() & 0o004 != 0;
    if metadata.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else if public && metadata.is_file() {
        fs::copy(source, target)?;
    } else if public && metadata.is_dir() {
        fs::create_dir_all(target)?;
        for entry in fs::read_dir(source)?.flatten() {
            copy_public(&entry.path(), &target.join(entry.file_name()))?;
        }
    }
    Ok(())
}
