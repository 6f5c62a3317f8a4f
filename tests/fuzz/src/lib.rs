//! nscell's parsers, compiled from their own source files, so that they stay private and no daemon is built.
#![allow(dead_code, unused_imports)]

pub mod checks;

#[path = "../../../src/archive/mod.rs"]
mod archive;
#[path = "../../../src/config/mod.rs"]
mod config;
#[path = "../../../src/grading/mod.rs"]
mod grading;
#[path = "../../../src/languages/mod.rs"]
mod languages;
#[path = "../../../src/object.rs"]
mod object;
#[path = "../../../src/protocol/mod.rs"]
mod protocol;
#[path = "../../../src/text.rs"]
mod text;

#[path = "../../../src/host"]
mod host {
    mod cores;
    mod owner;
    pub use cores::*;
    pub use owner::*;
}

#[path = "../../../src/sys"]
mod sys {
    pub mod lock;
}

#[path = "../../../src/ipc"]
mod ipc {
    pub mod failure;
    pub mod layout;
    pub mod spawner;
}

#[path = "../../../src/front"]
mod front {
    pub mod http {
        pub mod e2b {
            pub mod envelopes;
        }
    }
    pub mod images {
        pub mod dockerfile {
            mod instruction;
            mod lines;
            pub mod pattern;
            pub mod plan;
            pub mod words;
        }
        /// The real module needs the store.
        pub mod oci {
            pub fn architecture() -> &'static str {
                "amd64"
            }
        }
    }
    pub mod records {
        mod formats;
        pub mod reader;
        pub mod request;
        mod unpack;
    }
}

#[path = "../../../src/server"]
mod server {
    pub mod clients {
        pub mod backlog;
        pub mod intake;
    }
    pub mod engine {
        pub mod compare;
        pub mod value;
    }
    pub mod ops {
        pub mod request;
    }
    pub mod transport {
        pub mod decode;
    }
}
