//! Where things are inside a jail. Every process of the daemon must agree on these.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};

use caps::Capability;

/// The uid and gid that a program sees.
pub const USER_ID: u32 = 1000;
/// How many uids and gids a system session has, from 0 on.
pub const SYSTEM_IDS: u32 = 65_536;
pub const WORKSPACE: &str = "/sandbox";
pub const HOME: &str = "/home/sandbox";
/// Where pip and npm install.
pub const INSTALLS: &str = "/home/sandbox/.local";
/// The home of a session whose account is `user`.
pub const USER_HOME: &str = "/home/user";
/// Where a compiler leaves its products, and where a run finds them.
pub const BUILD: &str = "/home/sandbox/.build";
/// The runtimes' support files.
pub const SUPPORT: &str = "/.nscell";
/// What the runtimes' `prepare` commands have built.
pub const PREPARED: &str = "/.nscell/prepared";
/// Where a run with an explicit budget finds the proxy. The port is above those that the kernel hands out.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);
/// A system session's own address on its network device. It is in a block that is set aside for tests.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// Where the server answers a system session's look-ups of names.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Where the server accepts the connections that it has routed. It takes no further port from the session.
pub const ROUTED: SocketAddrV4 = SocketAddrV4::new(OWN_ADDRESS, PROXY.port());
/// The largest packet on that device.
pub const MTU: u16 = 16_384;

/// The folders of the one scratch file system, and where each appears. `/tmp` comes last: it covers the rest.
pub const PLACES: [(&str, &str); 4] =
    [("sandbox", WORKSPACE), ("home", HOME), ("shm", "/dev/shm"), ("tmp", "/tmp")];
/// The folder of scratch space that is `/` in a session with `writable_root`.
pub const WRITABLE_ROOT: &str = "root";

/// Other names for places in scratch space. Each is a link, unless an operator's mount or image has that path.
pub const ALIASES: [(&str, &str); 4] =
    [("/mnt/data", WORKSPACE), ("/var/tmp", "/tmp"), (USER_HOME, WORKSPACE), ("/workspace", WORKSPACE)];
/// The aliases that are folders of their own in a session with `writable_root`.
pub const OWN_FOLDERS: [&str; 2] = [USER_HOME, "/workspace"];
/// The `passwd` and `group` of a session whose account is `user`.
pub const USER_ACCOUNT: &str = "/.nscell/user";
/// Files that tell a jail's limits as a cgroup would. `/sys/fs/cgroup` holds links to them.
pub const LIMITS: &str = "/.nscell/limits";

/// All that a system session's root has, over the session's own files, users, processes and ports.
pub const ROOT_CAPABILITIES: [Capability; 8] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_KILL,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
    Capability::CAP_NET_BIND_SERVICE,
];

/// `path` of the jail, under `root`.
pub fn under(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}
