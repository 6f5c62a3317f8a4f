//! Whether another user could connect to the daemon's socket. The gateway has no privilege to try that as the user, so
//! it reads the modes and the access control lists, and decides as `acl(5)` describes.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::sys::lock::lock;
use nix::unistd::{Gid, Uid, User, getgrouplist};

const SEARCH: u32 = 1;
const WRITE: u32 = 2;

/// The tags of an access control list's entries, from `linux/posix_acl.h`.
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;

pub struct SocketPermissions {
    path: PathBuf,
    /// The socket and every folder above it. They stand for the socket while a daemon restarts.
    last_read: Mutex<Vec<File>>,
}

struct File {
    /// The permission that a connection needs on it.
    needed: u32,
    uid: u32,
    gid: u32,
    mode: u32,
    acl: Vec<Entry>,
}

struct Entry {
    tag: u16,
    permissions: u32,
    id: u32,
}

impl SocketPermissions {
    pub fn new(path: PathBuf) -> Self {
        Self { last_read: read_all(&path).unwrap_or_default().into(), path }
    }

    /// `user` is the entry for `uid` in the user database. Without one, it is in no group.
    pub fn admit(&self, uid: Uid, user: Option<&User>) -> bool {
        let groups_of = |user: &User| getgrouplist(&CString::new(&*user.name).ok()?, user.gid).ok();
        let Some(groups) = user.map_or(Some(Vec::new()), groups_of) else { return false };
        let mut files = lock(&self.last_read);
        match read_all(&self.path) {
            Ok(read) => *files = read,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => files.clear(),
        }
        !files.is_empty() && files.iter().all(|file| file.admits(uid.as_raw(), &groups))
    }
}

fn read_all(socket: &Path) -> io::Result<Vec<File>> {
    let socket = socket.canonicalize()?;
    socket.ancestors().map(|path| File::read(path, if path == socket { WRITE } else { SEARCH })).collect()
}

impl File {
    fn read(path: &Path, needed: u32) -> io::Result<Self> {
        let metadata = path.metadata()?;
        let acl = match xattr::get(path, "system.posix_acl_access") {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            other => other?.unwrap_or_default(),
        };
        // A version of four bytes comes first.
        let entries = acl.get(4..).unwrap_or_default().as_chunks().0;
        let entry = |&[t0, t1, permissions, _, id @ ..]: &[u8; 8]| Entry {
            tag: u16::from_le_bytes([t0, t1]),
            permissions: permissions.into(),
            id: u32::from_le_bytes(id),
        };
        let acl = entries.iter().map(entry).collect();
        Ok(Self { needed, uid: metadata.uid(), gid: metadata.gid(), mode: metadata.mode(), acl })
    }

    fn admits(&self, uid: u32, groups: &[Gid]) -> bool {
        let grants = |permissions: u32| permissions & self.needed != 0;
        // With a list, the group's bits of the mode are a mask on its entries.
        let for_owner = self.mode >> 6;
        let for_group = self.mode >> 3;
        let for_others = self.mode;
        if uid == self.uid {
            return grants(for_owner);
        }
        if let Some(own) = self.acl.iter().find(|entry| entry.tag == NAMED_USER && entry.id == uid) {
            return grants(own.permissions & for_group);
        }
        let is_member = |gid: u32| groups.contains(&gid.into());
        let applies = |entry: &&Entry| match entry.tag {
            OWNING_GROUP => is_member(self.gid),
            NAMED_GROUP => is_member(entry.id),
            _ => false,
        };
        let listed = self.acl.iter().filter(applies).map(|entry| entry.permissions & for_group);
        let unlisted = (self.acl.is_empty() && is_member(self.gid)).then_some(for_group);
        grants(listed.chain(unlisted).reduce(|all, more| all | more).unwrap_or(for_others))
    }
}
