//! The users of a system session. Init handles files as the user that a request names, and starts programs as that user.
//!
//! Its own uid stays one that the session does not have. Only the ids for files change.

use std::collections::HashMap;
use std::io::Read;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, ResolveFlag};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups, setresgid, setresuid};

use super::workspace::open_regular;
use crate::ipc::layout::SYSTEM_IDS;
use crate::ipc::operation::NO_SUCH_USER;

/// The session writes these files, so it must not be able to make init read for ever.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_GROUPS: usize = 1024;

pub struct Account {
    uid: Uid,
    gid: Gid,
    name: Option<String>,
    home: String,
}

impl Account {
    pub fn is_root(&self) -> bool {
        self.uid.is_root()
    }

    /// `env`, with `HOME` and `USER` where it lacks them.
    pub fn complete(&self, env: &[String]) -> Vec<String> {
        let own = [("HOME=", Some(&self.home)), ("USER=", self.name.as_ref())].into_iter();
        let lacking = own.filter(|(start, _)| !env.iter().any(|variable| variable.starts_with(start)));
        env.iter()
            .cloned()
            .chain(lacking.filter_map(|(start, value)| Some(format!("{start}{}", value?))))
            .collect()
    }

    /// In a child, just before it executes a program.
    pub fn take_for_good(&self) -> nix::Result<()> {
        setresgid(self.gid, self.gid, self.gid)?;
        setresuid(self.uid, self.uid, self.uid)
    }
}

/// From now on, handles files as `user`: a name or a uid, perhaps with `:` and a group. Other jails have none.
pub fn act_as(user: Option<&str>) -> nix::Result<Option<Account>> {
    let Some(user) = user else { return Ok(None) };
    // The kernel gives the capabilities over files to root, and takes them when another uid follows.
    setfsuid(Uid::from_raw(0));
    let (account, groups) = find(user, &read("/etc/passwd"), &read("/etc/group")).ok_or(NO_SUCH_USER)?;
    setgroups(&groups)?;
    setfsgid(account.gid);
    setfsuid(account.uid);
    // These calls report no error, but they return the id that was in force.
    let is_set = setfsgid(account.gid) == account.gid && setfsuid(account.uid) == account.uid;
    if is_set { Ok(Some(account)) } else { Err(Errno::EPERM) }
}

/// The session's names for its users and groups.
pub struct Names([HashMap<u32, String>; 2]);

impl Names {
    pub fn read() -> Self {
        let entry = |line: &str| {
            let mut fields = line.split(':');
            let name = format!("{:.64}", fields.next()?);
            Some((id(fields.nth(1)?)?, name))
        };
        Self(["/etc/passwd", "/etc/group"].map(|file| read(file).lines().rev().filter_map(entry).collect()))
    }

    /// An id without a name is its number.
    pub fn of(&self, uid: u32, gid: u32) -> [String; 2] {
        [(0, uid), (1, gid)]
            .map(|(kind, id)| self.0[kind].get(&id).cloned().unwrap_or_else(|| id.to_string()))
    }
}

fn read(path: &str) -> String {
    let mut bytes = Vec::new();
    let file = open_regular(AT_FDCWD, path.as_ref(), OFlag::O_RDONLY, 0, ResolveFlag::empty());
    let _ = file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).replace('\0', "")
}

fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id < SYSTEM_IDS)
}

/// As in Docker, a number needs no entry, and a group that is named replaces all of the user's own.
fn find(wanted: &str, passwd: &str, groups: &str) -> Option<(Account, Vec<Gid>)> {
    fn entries(text: &str, fields: usize) -> impl Iterator<Item = Vec<&str>> {
        text.lines()
            .map(|line| line.splitn(8, ':').collect::<Vec<_>>())
            .filter(move |entry| entry.len() >= fields)
    }
    let (user, group) = wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
    let entry = entries(passwd, 6)
        .chain(entries("root:x:0:0::/root", 6))
        .find(|entry| id(user).map_or(entry[0] == user, |uid| id(entry[2]) == Some(uid)));
    let (uid, own_gid) = match &entry {
        Some(entry) => (id(entry[2])?, id(entry[3])?),
        None => (id(user)?, 0),
    };
    let name = entry.as_ref().map(|entry| entry[0]);
    let mut all = entries(groups, 4).chain(entries("root:x:0:", 4));
    let gids: Vec<u32> = match group {
        Some(group) => vec![id(group).or_else(|| id(all.find(|entry| entry[0] == group)?[2]))?],
        None => {
            let joined = all.filter(|entry| entry[3].split(',').any(|member| Some(member) == name));
            let others = joined.filter_map(|entry| id(entry[2])).filter(|gid| *gid != own_gid);
            [own_gid].into_iter().chain(others).take(MAX_GROUPS).collect()
        }
    };
    let home = entry.as_ref().map_or("/", |entry| entry[5]).into();
    let account = Account { uid: uid.into(), gid: gids[0].into(), name: name.map(Into::into), home };
    Some((account, gids.into_iter().map(Gid::from_raw).collect()))
}
