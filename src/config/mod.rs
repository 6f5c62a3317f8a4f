//! What the operator decides: the configuration file, and the limits, grants, runtimes and roots in it.

mod address;
pub mod budget;
pub mod environment;
mod file;
pub mod folders;
pub mod image;
pub mod limits;
pub mod network;
pub mod reference;
pub mod roots;
pub mod runtime;
pub mod storage;
pub mod tenants;

pub use file::{Config, Scheduler, Server, Source, System, TestSets, Uids, find_socket_group};
