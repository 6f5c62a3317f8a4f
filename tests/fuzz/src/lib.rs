//! nscell's parsers, compiled from their own source files, so that they stay private and no daemon is built.
#![allow(dead_code, unused_imports)]

pub mod checks;

#[path = "../../../src/budget/mod.rs"]
mod budget;
#[path = "../../../src/config.rs"]
mod config;
#[path = "../../../src/limits.rs"]
mod limits;
#[path = "../../../src/protocol/mod.rs"]
mod protocol;
#[path = "../../../src/runtime/mod.rs"]
mod runtime;
#[path = "../../../src/text.rs"]
mod text;

#[path = "../../../src/batch"]
mod batch {
    mod decode;
    pub mod object;
    pub mod records;
    pub mod request;
}

#[path = "../../../src/server"]
mod server {
    pub mod compare;
    pub mod decode;
    pub mod intake;
    pub mod peer;
}

/// The runtimes take only names of folders from the jail, and no parser depends on their values.
mod jail {
    pub const WORKSPACE: &str = "/sandbox";
    pub const HOME: &str = "/home";
    pub const BUILD: &str = "/build";
    pub const SUPPORT: &str = "/support";
    pub const PREPARED: &str = "/prepared";
    pub mod scratch {
        pub const PLACES: [(&str, &str); 1] = [("sandbox", super::WORKSPACE)];
    }
}
