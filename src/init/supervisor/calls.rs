//! What a waiting system call is about to do.
//!
//! Paths and addresses are read from the caller's memory, which it can change afterwards. So they never decide
//! whether something may happen: a write that was misread meets a read-only mount, and a connection finds no route.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use crate::sys::notify::Notification;

/// It has this number on every architecture, and the `libc` crate names it on few.
const SYS_FCHMODAT2: libc::c_long = 452;
const WRITING: u64 = (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC) as u64;
const DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "ptmx"];
const STREAMS: [&str; 3] = ["stdin", "stdout", "stderr"];
const MESSAGE_BYTES: u64 = size_of::<libc::mmsghdr>() as u64;

/// `None` stands for what could not be read.
pub enum Call {
    Harmless,
    Change(Change, Option<PathBuf>),
    Thread,
    Fork,
    Exec(Option<PathBuf>),
    Connect(Option<SocketAddr>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Write,
    MakeFolder,
    Remove,
    Other,
}

pub fn examine(call: &Notification) -> Call {
    let caller = Caller(call.thread);
    let args = call.args;
    let at = |change, folder: usize| caller.change(change, args[folder] as i32, args[folder + 1]);
    let plain = |change, path: usize| caller.change(change, libc::AT_FDCWD, args[path]);
    match call.number {
        libc::SYS_openat => at(Change::Write, 0),
        libc::SYS_openat2 => match caller.word(args[2]) {
            Some(flags) if flags & WRITING == 0 => Call::Harmless,
            _ => at(Change::Write, 0),
        },
        libc::SYS_mkdirat => at(Change::MakeFolder, 0),
        libc::SYS_unlinkat => at(Change::Remove, 0),
        libc::SYS_mknodat
        | libc::SYS_renameat2
        | libc::SYS_fchmodat
        | SYS_FCHMODAT2
        | libc::SYS_fchownat
        | libc::SYS_utimensat => at(Change::Other, 0),
        libc::SYS_linkat => at(Change::Other, 2),
        libc::SYS_symlinkat => at(Change::Other, 1),
        libc::SYS_truncate
        | libc::SYS_setxattr
        | libc::SYS_lsetxattr
        | libc::SYS_removexattr
        | libc::SYS_lremovexattr => plain(Change::Other, 0),
        libc::SYS_fchmod | libc::SYS_fchown | libc::SYS_fsetxattr | libc::SYS_fremovexattr => {
            caller.change(Change::Other, args[0] as i32, 0)
        }
        libc::SYS_bind => caller.bind(args[1], args[2]),
        libc::SYS_clone if args[0] & libc::CLONE_THREAD as u64 != 0 => Call::Thread,
        libc::SYS_clone => Call::Fork,
        libc::SYS_execve => Call::Exec(caller.path(libc::AT_FDCWD, args[0])),
        libc::SYS_execveat => Call::Exec(caller.path(args[0] as i32, args[1])),
        libc::SYS_connect => caller.destination(args[1], args[2]),
        libc::SYS_sendto => caller.destination(args[4], args[5]),
        libc::SYS_sendmsg => caller.messages(args[1], 1),
        libc::SYS_sendmmsg => caller.messages(args[1], args[2] as u32),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open | libc::SYS_creat => plain(Change::Write, 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mkdir => plain(Change::MakeFolder, 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_unlink | libc::SYS_rmdir => plain(Change::Remove, 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_link | libc::SYS_symlink => plain(Change::Other, 1),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mknod
        | libc::SYS_rename
        | libc::SYS_chmod
        | libc::SYS_chown
        | libc::SYS_lchown
        | libc::SYS_utime
        | libc::SYS_utimes => plain(Change::Other, 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork | libc::SYS_vfork => Call::Fork,
        // renameat and futimesat are all that the filter has left.
        _ => at(Change::Other, 0),
    }
}

/// The thread that made the call.
struct Caller(u32);

impl Caller {
    /// Fills as much of `buffer` as is mapped.
    fn read<'a>(&self, address: u64, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = File::open(format!("/proc/{}/mem", self.0)).ok()?.read_at(buffer, address).ok()?;
        Some(&buffer[..length])
    }

    fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.read(address, &mut [0; 8])?.first_chunk()?))
    }

    /// What a descriptor is open on. Pipes and sockets have names that are not absolute.
    fn descriptor(&self, fd: i32) -> Option<PathBuf> {
        let name = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        fs::read_link(format!("/proc/{}/{name}", self.0)).ok()
    }

    /// A null or empty path means the descriptor itself.
    fn path(&self, folder: i32, address: u64) -> Option<PathBuf> {
        if address == 0 {
            return self.descriptor(folder);
        }
        let mut buffer = [0; libc::PATH_MAX as usize];
        self.resolve(folder, self.read(address, &mut buffer)?)
    }

    /// The text up to its NUL, from `folder`, without `.` and `..`. Links are not followed.
    fn resolve(&self, folder: i32, text: &[u8]) -> Option<PathBuf> {
        let given = Path::new(OsStr::from_bytes(text.split(|byte| *byte == 0).next()?));
        let mut path = if given.is_absolute() { PathBuf::new() } else { self.descriptor(folder)? };
        for part in given.components() {
            match part {
                Component::ParentDir => _ = path.pop(),
                Component::CurDir => {}
                other => path.push(other),
            }
        }
        Some(path)
    }

    fn change(&self, change: Change, folder: i32, address: u64) -> Call {
        let harmless = |path: &PathBuf| match change {
            Change::Write => self.is_no_file(path),
            // `mkdir -p` and its kin ask for folders that exist.
            Change::MakeFolder => path.is_dir(),
            Change::Remove => false,
            Change::Other => is_anonymous(path),
        };
        match self.path(folder, address) {
            Some(path) if harmless(&path) => Call::Harmless,
            path => Call::Change(change, path),
        }
    }

    /// Whether `path` is a device, a stream, or a setting of the process under `/proc`.
    fn is_no_file(&self, path: &Path) -> bool {
        let text = path.to_string_lossy();
        let parts: Vec<&str> = text.split('/').collect();
        let stream = |fd: Option<i32>| {
            // One that is not open is no file either.
            fd.and_then(|fd| self.descriptor(fd))
                .is_none_or(|target| is_anonymous(&target) || is_device(&target))
        };
        match parts[..] {
            ["", "dev", "fd", fd] | ["", "proc", _, "fd", fd] => stream(fd.parse().ok()),
            ["", "dev", name] if STREAMS.contains(&name) => {
                stream(STREAMS.iter().position(|stream| *stream == name).map(|fd| fd as i32))
            }
            ["", "proc", _, _] | ["", "proc", _, "task", _, _] => true,
            _ => is_device(path),
        }
    }

    /// A `sockaddr`, as its family and the rest.
    fn address(&self, address: u64, length: u64) -> Option<(i32, Vec<u8>)> {
        let mut buffer = [0; size_of::<libc::sockaddr_storage>()];
        let length = (length as u32 as usize).min(buffer.len());
        if address == 0 || length < 2 {
            return Some((libc::AF_UNSPEC, Vec::new()));
        }
        let (family, rest) = self.read(address, &mut buffer[..length])?.split_first_chunk()?;
        Some((u16::from_ne_bytes(*family).into(), rest.to_vec()))
    }

    fn bind(&self, address: u64, length: u64) -> Call {
        match self.address(address, length) {
            // An abstract name starts with a NUL.
            Some((libc::AF_UNIX, name)) if name.first().is_some_and(|byte| *byte != 0) => {
                Call::Change(Change::Other, self.resolve(libc::AT_FDCWD, &name))
            }
            Some(_) => Call::Harmless,
            None => Call::Change(Change::Other, None),
        }
    }

    fn destination(&self, address: u64, length: u64) -> Call {
        let Some((family, rest)) = self.address(address, length) else { return Call::Connect(None) };
        let parsed = || {
            let (port, rest) = rest.split_first_chunk()?;
            let ip = match family {
                libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
                libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
                _ => return None,
            };
            Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(*port)))
        };
        parsed().map_or(Call::Harmless, |address| Call::Connect(Some(address)))
    }

    /// The first of `count` message headers whose destination is not the jail itself.
    fn messages(&self, first: u64, count: u32) -> Call {
        let destination = |index: u64| {
            let header = first.wrapping_add(index * MESSAGE_BYTES);
            match (self.word(header), self.word(header.wrapping_add(8))) {
                (Some(name), Some(length)) => self.destination(name, length),
                _ => Call::Connect(None),
            }
        };
        (0..count.min(libc::UIO_MAXIOV as u32).into())
            .map(destination)
            .find(|call| matches!(call, Call::Connect(address) if !address.is_some_and(is_own)))
            .unwrap_or(Call::Harmless)
    }
}

/// Whether `address` is on the jail's own loopback.
pub fn is_own(address: SocketAddr) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified()
}

/// Whether a descriptor with this name is a pipe, a socket or memory.
fn is_anonymous(name: &Path) -> bool {
    !name.is_absolute() || name.as_os_str().as_bytes().starts_with(b"/memfd:")
}

fn is_device(path: &Path) -> bool {
    path.parent() == Some("/dev/pts".as_ref())
        || path.strip_prefix("/dev").is_ok_and(|name| DEVICES.iter().any(|device| name == Path::new(device)))
}
