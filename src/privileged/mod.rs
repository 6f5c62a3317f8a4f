//! The code that runs with a capability, but for a store worker's, which is in `front/images` and `archive`.
//! None of it sees a client's code, arguments or variables. docs/security.md says what each process does see.
//!
//! [`boot`] runs as whoever started the daemon. It makes the cgroups, forks the keeper, and drops its own privilege.
//! The [`keeper`] stays root: it assembles the read-only roots, starts the spawners, does both again at a reload, and
//! cleans up at the end. Each
//! [`spawner`] is PID 1 of a user, pid and mount namespace of its own, with no privilege on the host. It builds jails
//! when the server asks, and its death kills them all. [`lockdown`] is a jail's first moments, and `zygote/` is the
//! Python that a spawner keeps warm. [`system`] is the spawner of system sessions, which keeps the keeper's privilege.

pub mod boot;
mod cgroups;
mod keeper;
mod lockdown;
mod public_files;
mod setting;
mod spawner;
mod stage;
mod system;
mod uids;
