//! A jail's only way out: the proxy that serves its network grants, and for a system session the router beside it.

mod forward;
mod gate;
mod grants;
mod groups;
mod jail;
mod ledger;
mod names;
mod packets;
mod proxy;
mod router;

pub use grants::Grants;
pub use groups::Member;
pub use ledger::Usage;
pub use proxy::Proxy;
