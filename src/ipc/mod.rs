//! What the daemon's own processes say and hand to each other.

pub mod channel;
pub mod cpu_time;
pub mod failure;
pub mod handover;
pub mod init;
pub mod keeper;
pub mod layout;
pub mod machine;
pub mod memory_file;
pub mod operation;
pub mod spawner;
pub mod store;
