//! An image's users and groups, read from inside it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_TABLE_BYTES: u64 = 16 << 20;

/// The numbers in the entry for `name` in `/etc/passwd` or `/etc/group`.
fn look_up(table: &str, name: &str) -> Option<(u32, Option<u32>)> {
    let mut text = Vec::new();
    let file = File::open(Some(Path::new(table)).filter(|path| path.is_file())?).ok()?;
    file.take(MAX_TABLE_BYTES).read_to_end(&mut text).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut fields =
        text.lines().map(|line| line.split(':')).find(|fields| fields.clone().next() == Some(name))?.skip(2);
    Some((fields.next()?.parse().ok()?, fields.next().and_then(|gid| gid.parse().ok())))
}

/// `USER` or `USER:GROUP`, each by name or by number.
pub fn resolve(owner: &str) -> Result<(u32, u32)> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let find = |table, name: &str| {
        let name = if name.is_empty() { "0" } else { name };
        let found = name.parse().ok().map(|id| (id, None)).or_else(|| look_up(table, name));
        found
            .or((name == "root").then_some((0, None)))
            .with_context(|| format!("the image's {table} has no {name}"))
    };
    let (uid, own_group) = find("/etc/passwd", user)?;
    let gid = if group.is_empty() { own_group.unwrap_or(uid) } else { find("/etc/group", group)?.0 };
    ensure!(uid.max(gid) <= u16::MAX.into(), "ids above 65535 are not supported");
    Ok((uid, gid))
}
