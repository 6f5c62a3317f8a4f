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

pub use client::{Client, Error, Run, RunEvent};

#[cfg(feature = "cli")]
mod batch;
#[cfg(feature = "cli")]
mod budget;
#[cfg(feature = "cli")]
mod channel;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod config;
#[cfg(feature = "cli")]
mod eval;
#[cfg(feature = "cli")]
mod gateway;
#[cfg(feature = "cli")]
mod host;
#[cfg(feature = "cli")]
mod jail;
#[cfg(feature = "cli")]
mod limits;
#[cfg(feature = "cli")]
mod mcp;
#[cfg(feature = "cli")]
mod runtime;
#[cfg(feature = "cli")]
mod server;
#[cfg(feature = "cli")]
mod spawner;
#[cfg(feature = "cli")]
mod sys;
#[cfg(feature = "cli")]
mod text;

/// The entry point of the `nscell` binary; no part of the library's interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as __main;
