//! Packing files as tar streams, and unpacking those. The store uses this for images, and init for a session's files.

pub mod bounded;
pub mod decompress;
pub mod extract;
pub mod files;
pub mod pack;
mod users;
