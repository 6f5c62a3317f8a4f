//! Whose a thing is, and whose caps it counts against.

use std::sync::Arc;

use crate::config::Config;
use crate::config::tenants::{Rules, User};
use crate::host::OWNER;
use crate::protocol::tenant::user_in;

/// The user of the packaged gateway.
const GATEWAY_USER: &str = "nscell-gateway";

/// Sessions, test sets and builds are seen only by connections with the same owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub uid: u32,
    /// Whom the connection acts for.
    pub name: Option<Arc<str>>,
}

impl Owner {
    pub fn is_operator(&self) -> bool {
        self.name.is_none() && [0, OWNER.as_raw()].contains(&self.uid)
    }

    /// Whether it may list and close the sessions of `other`. A user could act for any of its names anyway.
    pub fn may_manage(&self, other: &Self) -> bool {
        self.is_operator() || self == other || (self.uid == other.uid && self.name.is_none())
    }
}

/// Whether the names that this user acts for are tenants of their own. Another user's names count as that user.
pub fn is_gateway(config: &Config, uid: u32) -> bool {
    [0, OWNER.as_raw()].contains(&uid)
        || config.server.gateway_user.or_else(|| User::named(GATEWAY_USER)) == Some(User(uid))
}

#[derive(Clone)]
pub struct Tenant {
    pub name: Arc<str>,
    pub rules: Arc<Rules>,
}

impl Tenant {
    /// For work that the daemon does by itself.
    pub fn internal() -> Self {
        Self { name: "".into(), rules: Arc::default() }
    }

    pub fn named(config: &Config, name: &str) -> Self {
        Self { name: name.into(), rules: config.tenants.rules(name) }
    }

    /// `trusted` is a name that a gateway has given: a key's, or that of the user whom it serves.
    pub fn find(config: &Config, uid: u32, trusted: Option<Arc<str>>) -> Self {
        let of_user =
            |uid: u32| config.tenants.name_of(uid).map_or_else(|| uid.to_string().into(), Into::into);
        let name = match trusted {
            Some(name) => user_in(&name).map_or(name, of_user),
            None => of_user(uid),
        };
        Self { rules: config.tenants.rules(&name), name }
    }
}
