//! The commands. All but `serve` are clients of a daemon.

mod child;
pub mod cli;
mod clock;
mod environments;
mod eval;
mod http;
mod images;
mod mcp;
mod out_dir;
mod records;
