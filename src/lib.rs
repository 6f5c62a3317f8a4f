//! A client for the nscell daemon, which runs untrusted code in a fresh Linux jail for every run.
//!
//! ```no_run
//! # async fn example() -> Result<(), nscell::Error> {
//! use nscell::{Client, protocol::RunRequest};
//!
//! let client = Client::connect_default().await?;
//! let result = client.run(&RunRequest::code("python", "print(6 * 7)")).await?;
//! assert_eq!(result.stdout, "42\n");
//! # Ok(())
//! # }
//! ```
#![cfg_attr(not(feature = "cli"), allow(dead_code))]

mod client;
pub mod protocol;

pub use client::{
    Client, Connected, Download, Endpoint, Error, GatewayAddress, PendingAudit, Port, Process,
    ReconnectingClient, Run, RunEvent, Session, Stdin, Upload,
};

#[cfg(feature = "cli")]
mod archive;
#[cfg(feature = "cli")]
mod config;
#[cfg(feature = "cli")]
mod front;
#[cfg(feature = "cli")]
mod grading;
#[cfg(feature = "cli")]
mod hash;
#[cfg(feature = "cli")]
mod host;
#[cfg(feature = "cli")]
mod init;
#[cfg(feature = "cli")]
mod ipc;
#[cfg(feature = "cli")]
mod languages;
#[cfg(feature = "cli")]
mod object;
#[cfg(feature = "cli")]
mod privileged;
#[cfg(feature = "cli")]
mod server;
#[cfg(feature = "cli")]
mod sys;
#[cfg(feature = "cli")]
mod text;

/// The entry point of the `nscell` binary; no part of the library's interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use front::cli::main as __main;
