//! Thin wrappers for the system calls that `nix` lacks or marks unsafe. The only unsafe code in the crate.
#![allow(unsafe_code)]

pub mod disks;
pub mod fd;
pub mod lock;
pub mod locked_folder;
pub mod memory;
pub mod misc;
pub mod mounts;
pub mod network;
pub mod notify;
pub mod overlay;
pub mod process;
pub mod reactor;
pub mod seccomp;
pub mod subordinate;

use nix::errno::Errno;

/// Turns the -1 of a raw system call into its errno.
fn check(result: libc::c_long) -> nix::Result<libc::c_long> {
    Errno::result(result)
}
