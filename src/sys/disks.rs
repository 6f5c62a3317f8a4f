//! Sparse files, loop devices and id-mapped mounts.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{Whence, lseek};

use super::check;

/// Fills the empty `target`, with holes where `source` has them.
pub fn copy_sparse(mut source: &File, mut target: &File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(source, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return target.set_len(source.metadata()?.len()),
            found => found?,
        };
        end = lseek(source, start, Whence::SeekHole)?;
        source.seek(SeekFrom::Start(start as u64))?;
        target.seek(SeekFrom::Start(start as u64))?;
        io::copy(&mut source.take((end - start) as u64), &mut target)?;
    }
}

/// Returns a loop device and its number. It keeps `file` for as long as it is open or mounted.
pub fn new_loop_device(file: &File, block_bytes: u32) -> io::Result<(File, u32)> {
    let control = File::open("/dev/loop-control")?;
    for _ in 0..100 {
        let number = free_loop_device(control.as_fd())?;
        let opened = File::options().read(true).write(true).open(format!("/dev/loop{number}"));
        match opened.and_then(|device| {
            Ok(attach_loop_device(device.as_fd(), file.as_fd(), block_bytes).map(|()| device)?)
        }) {
            // Somebody else took it first.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {}
            attached => return Ok((attached?, number)),
        }
    }
    Err(Errno::EBUSY.into())
}

/// Has the ext4 file system of `mount` drop all that it has yet to write.
pub fn shut_down(mount: BorrowedFd) -> nix::Result<()> {
    const EXT4_IOC_SHUTDOWN: u32 = 0x8004_587D;
    const NOLOGFLUSH: u32 = 2;
    let top = openat(mount, ".", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
    // SAFETY: this request reads one `u32`.
    Errno::result(unsafe { libc::ioctl(top.as_raw_fd(), EXT4_IOC_SHUTDOWN as _, &NOLOGFLUSH) }).map(drop)
}

/// The number of a loop device that was free a moment ago. `control` is `/dev/loop-control`.
fn free_loop_device(control: BorrowedFd) -> nix::Result<u32> {
    const LOOP_CTL_GET_FREE: u32 = 0x4C82;
    // SAFETY: this request takes no argument.
    Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) }).map(i32::cast_unsigned)
}

/// Backs the loop `device` with `file`, past the page cache, until the device is last closed or unmounted.
fn attach_loop_device(device: BorrowedFd, file: BorrowedFd, block_bytes: u32) -> nix::Result<()> {
    const LOOP_CONFIGURE: u32 = 0x4C0A;
    const AUTOCLEAR_AND_DIRECT_IO: u32 = 4 | 16;
    // `struct loop_config`: the file, the block size, and a `loop_info64` with its flags 52 bytes in.
    let mut config = [0u32; 76];
    (config[0], config[1], config[15]) =
        (file.as_raw_fd().cast_unsigned(), block_bytes, AUTOCLEAR_AND_DIRECT_IO);
    // SAFETY: `config` is a whole `loop_config` without pointers, which the kernel only reads.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, config.as_ptr()) }).map(drop)
}

/// Makes a detached `mount` show each owner as the host id that it stands for in the user namespace `users`.
/// It also gets the `MOUNT_ATTR_*` flags in `attributes`.
pub fn map_owners(mount: BorrowedFd, users: BorrowedFd, attributes: u64) -> nix::Result<()> {
    // `struct mount_attr`: set, clear, propagation, user namespace.
    let attr = [libc::MOUNT_ATTR_IDMAP | attributes, 0, 0, users.as_raw_fd() as u64];
    // SAFETY: the path ends with a NUL and `attr` is a whole `mount_attr`; the kernel only reads them.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attr.as_ptr(),
            size_of_val(&attr),
        )
    })
    .map(drop)
}
