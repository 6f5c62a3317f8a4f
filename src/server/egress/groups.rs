//! Sessions that reach each other by name, as the services of a compose file do.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use super::jail::Jail;
use crate::config::network::Host;
use crate::server::clients::tenant::Owner;
use crate::server::util::lock;

/// A group is its owner's alone, so another's of the same name is another group.
type Key = (Owner, String);

static MEMBERS: LazyLock<Mutex<HashMap<Key, Vec<Weak<Member>>>>> = LazyLock::new(Mutex::default);

/// One session's place in its groups.
pub struct Member {
    /// Its names in each.
    groups: HashMap<Key, Vec<Host>>,
    jail: OnceLock<Weak<Jail>>,
}

impl Member {
    pub fn new(owner: &Owner, groups: &BTreeMap<String, Vec<String>>) -> Result<Self, String> {
        let host = |name: &String| match name.parse() {
            Ok(host @ Host::Name(_)) if !host.is_loopback() => Ok(host),
            _ => Err(format!("groups: {name:.100?} cannot be a host's name")),
        };
        let group = |(group, names): (&String, &Vec<String>)| {
            Ok(((owner.clone(), group.clone()), names.iter().map(host).collect::<Result<_, String>>()?))
        };
        Ok(Self { groups: groups.iter().map(group).collect::<Result<_, String>>()?, jail: OnceLock::new() })
    }

    /// From now on the others find it, for as long as the jail lives.
    pub(super) fn join(self: &Arc<Self>, jail: &Arc<Jail>) {
        self.jail.get_or_init(|| Arc::downgrade(jail));
        let mut all = lock(&MEMBERS);
        all.retain(|_, members| {
            members.retain(|member| member.strong_count() > 0);
            !members.is_empty()
        });
        self.groups.keys().for_each(|key| all.entry(key.clone()).or_default().push(Arc::downgrade(self)));
    }

    pub(super) fn is_called(&self, name: &Host) -> bool {
        self.groups.values().any(|names| names.contains(name))
    }

    /// The jail of the newest member that has this name in one of its groups.
    pub(super) fn find(&self, name: &Host) -> Option<Arc<Jail>> {
        let all = lock(&MEMBERS);
        self.groups.keys().find_map(|key| {
            let members = all.get(key)?.iter().rev().filter_map(Weak::upgrade);
            members
                .filter(|member| member.groups[key].contains(name))
                .find_map(|member| member.jail.get()?.upgrade())
        })
    }
}
