//! Who asks, and the bounds on what the server holds for them.

pub mod backlog;
pub mod group;
pub mod intake;
pub mod peer;
pub mod reply;
pub mod tenant;
