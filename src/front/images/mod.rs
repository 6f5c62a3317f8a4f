//! The store of images: pulling, loading, building and pruning. This runs in the operator's command. The daemon runs only
//! what `worker` reaches, in a process of its own.

mod archive;
mod changes;
mod create;
pub mod credentials;
pub mod dockerfile;
mod export;
mod http;
mod import;
mod isolation;
mod layers;
pub mod oci;
mod plain;
pub mod records;
mod registry;
mod snapshot;
pub mod usage;
pub mod worker;

pub use create::create;
pub use import::import;
pub use isolation::enter_user_namespace;
