//! The part of Docker's Engine API that harnesses use, on a Unix socket. A container is a system session, and an image
//! is a snapshot or one of the operator's.

mod account;
mod attach;
mod build;
mod container;
mod containers;
mod copy;
mod create;
mod daemon;
mod error;
mod exec;
mod health;
mod hijack;
mod host_config;
mod image;
mod images;
mod inspect;
mod lifecycle;
mod log;
mod networks;
mod ports;
mod query;
mod record;
mod routes;
mod server;
mod system;
mod transfer;

pub use daemon::Settings;
pub use server::Server;
