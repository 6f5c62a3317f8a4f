//! PID 1 of a jail, once it is locked down.
//!
//! It takes work from the server: it writes the input files, starts and times the program, and opens the files that go
//! back. It does all that from inside, without privilege, so no path can lead to the host.

mod account;
mod archives;
mod beside;
mod clock;
mod collect;
mod folders;
mod interrupt;
mod job_channel;
mod jobs;
mod launch;
mod metadata;
mod operations;
mod processes;
mod rehearsal;
mod relay;
mod resident;
mod running;
mod supervisor;
mod threads;
mod traces;
mod users;
mod workspace;

pub use jobs::main;
