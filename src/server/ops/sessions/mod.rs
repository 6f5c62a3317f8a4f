//! Sessions: long-lived jails whose files and interpreters persist. Each interpreter does one run at a time, and beside
//! those go any number of file operations, processes and connections to ports.

mod archives;
mod disk;
mod endings;
mod entry;
mod files;
mod forks;
mod images;
mod interpreter;
mod interpreters;
mod listing;
mod network;
mod open;
mod pauses;
mod ports;
mod process;
mod process_table;
mod processes;
mod record;
mod registry;
mod restore;
mod rootless;
mod run;
mod session;
mod snapshots;
mod store;
mod system;
mod transcript;
mod transfer;

pub use registry::Sessions;
