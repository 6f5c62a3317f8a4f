//! The file of named keys. It is read again whenever it has changed.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::protocol::tenant::{TENANT_NAME_RULE, is_tenant_name};
use crate::sys::lock::lock;
use crate::text;

/// The tenant of callers that have no named key.
pub const UNNAMED: &str = "default";
const VERSION: i64 = 1;
const MIN_KEY_BYTES: usize = 16;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Keys are compared by their digests, so that the time taken says nothing about them.
pub type KeyDigest = [u8; 32];

pub fn digest(key: &str) -> KeyDigest {
    Sha256::digest(key).into()
}

pub struct KeysFile {
    path: PathBuf,
    last_read: Mutex<(Option<Stamp>, Arc<Keys>)>,
}

/// The tenant that each key belongs to.
pub type Keys = HashMap<KeyDigest, Arc<str>>;
type Stamp = (u64, u64, i64, i64);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    version: i64,
    #[serde(default)]
    keys: BTreeMap<String, OneOrMore>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl KeysFile {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { last_read: (stamp(path), read(path)?.into()).into(), path: path.into() })
    }

    /// While the file is wrong or gone, the keys that it last had.
    pub fn current(&self) -> Arc<Keys> {
        let mut last_read = lock(&self.last_read);
        let now = stamp(&self.path);
        if std::mem::replace(&mut last_read.0, now) != now {
            match read(&self.path) {
                Ok(keys) => last_read.1 = keys.into(),
                Err(error) => eprintln!("nscell: warning: {error:#}; the keys stay as they were"),
            }
        }
        last_read.1.clone()
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

fn read(path: &Path) -> Result<Keys> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
        parse(&std::fs::read(path)?)
    };
    read().with_context(|| path.display().to_string())
}

/// No error quotes the file.
fn parse(bytes: &[u8]) -> Result<Keys> {
    let source = text::decode(bytes).map_err(|line| anyhow!("line {line} is not UTF-8 text"))?;
    let contents: Contents = toml::from_str(&source).map_err(|error| {
        let line = text::line_of(source.as_bytes(), error.span().map_or(0, |span| span.start));
        anyhow!("line {line}: expected `version = {VERSION}`, then `[keys]` and lines such as NAME = \"KEY\"")
    })?;
    ensure!(
        contents.version == VERSION,
        "it is of version {}, and this nscell reads {VERSION}",
        contents.version
    );
    let mut keys = Keys::new();
    for (name, listed) in contents.keys {
        ensure!(is_tenant_name(&name) && name != UNNAMED, "{TENANT_NAME_RULE}, and is not {UNNAMED}");
        let listed = match listed {
            OneOrMore::One(key) => vec![key],
            OneOrMore::More(keys) => keys,
        };
        for key in listed {
            let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte));
            ensure!(
                plain && key.len() >= MIN_KEY_BYTES,
                "each key must be {MIN_KEY_BYTES} or more letters, digits and -._~ (try `openssl rand -hex 32`)"
            );
            ensure!(keys.insert(digest(&key), name.as_str().into()).is_none(), "a key is listed twice");
        }
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_error_quotes_a_key(before in "[ -~\n]{0,12}", after in "[ -~\n]{0,12}", place in 0..3_usize) {
            let mut lines = ["version = 1\n", "[keys]\n", "team = "].map(String::from);
            lines[place] += &format!("{before}\"secret-0123456789\"{after}");
            if let Err(error) = parse(lines.concat().as_bytes()) {
                prop_assert!(!error.to_string().contains("secret"));
            }
        }
    }
}
