//! What system sessions need of the host, and what one without an image takes from it.

use std::fs;
use std::path::Path;

const PACKAGES: &str = "/var/lib/dpkg";
/// The host's software, and its record of what is installed. Each is a link, a folder or absent.
pub const HOST_FOLDERS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", PACKAGES];

/// What logins and packages need of the host's /etc, beside what runtimes do. Only what everybody may read is copied.
pub const SYSTEM_ETC: &str = "adduser.conf apt/keyrings apt/trusted.gpg.d bash.bashrc bashrc ca-certificates.conf \
    debconf.conf debian_version default/useradd deluser.conf dpkg inputrc ld.so.conf* login.defs pam.conf pam.d profile \
    security shells skel terminfo ucf.conf";

/// Each with its mode.
pub const EMPTY_FOLDERS: [(&str, u32); 19] = [
    ("/etc/apt/apt.conf.d", 0o755),
    ("/etc/apt/preferences.d", 0o755),
    ("/etc/apt/sources.list.d", 0o755),
    ("/etc/profile.d", 0o755),
    ("/etc/sudoers.d", 0o755),
    ("/home", 0o755),
    ("/mnt", 0o755),
    ("/opt", 0o755),
    ("/root", 0o700),
    ("/run/lock", 0o1777),
    ("/srv", 0o755),
    ("/var/cache/apt/archives/partial", 0o700),
    ("/var/cache/debconf", 0o755),
    ("/var/lib/apt/lists/partial", 0o700),
    ("/var/lib/pam", 0o755),
    ("/var/log/apt", 0o755),
    ("/var/mail", 0o755),
    ("/var/spool", 0o755),
    ("/var/tmp", 0o1777),
];

const SUDOERS: &str = "Defaults secure_path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
root ALL=(ALL:ALL) ALL
%sudo ALL=(ALL:ALL) ALL
#includedir /etc/sudoers.d
";

/// Those of [`HOST_FOLDERS`] that are folders here. Each has a number from 1 on, under which disks and snapshots keep it.
pub fn host_folders() -> impl Iterator<Item = (&'static Path, usize)> {
    let numbered = HOST_FOLDERS.into_iter().map(Path::new).zip(1..);
    numbered.filter(|(path, _)| path.symlink_metadata().is_ok_and(|found| found.is_dir()))
}

pub fn find_mkfs() -> Option<&'static Path> {
    ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"].into_iter().map(Path::new).find(|path| path.exists())
}

/// The path, text and mode of each file that stands in for one of the host's.
pub fn made_up_files() -> Vec<(String, String, u32)> {
    let users = system_accounts("/etc/passwd", 7);
    let groups = system_accounts("/etc/group", 4);
    let lines = |accounts: &[Vec<String>], line: fn(&[String]) -> String| {
        accounts.iter().map(|each| line(each)).collect()
    };
    let user = |all: &[String]| format!("{}:x:{}:{}::{}:{}\n", all[0], all[2], all[3], all[5], all[6]);
    let mut files = vec![
        ("/etc/passwd".into(), lines(&users, user), 0o644),
        ("/etc/shadow".into(), lines(&users, |all| format!("{}:*:::::::\n", all[0])), 0o600),
        ("/etc/group".into(), lines(&groups, |all| format!("{}:x:{}:\n", all[0], all[2])), 0o644),
        ("/etc/nsswitch.conf".into(), "passwd: files\ngroup: files\nhosts: files dns\n".into(), 0o644),
        ("/etc/environment".into(), String::new(), 0o644),
        ("/etc/default/locale".into(), String::new(), 0o644),
    ];
    if Path::new("/etc/sudoers").exists() {
        files.push(("/etc/sudoers".into(), SUDOERS.into(), 0o440));
    }
    // Only the host's root may open the host's.
    let locks = ["lock", "lock-frontend", "triggers/Lock"]
        .map(|name| (format!("{PACKAGES}/{name}"), String::new(), 0o640));
    files.extend(locks.into_iter().filter(|_| host_folders().any(|(folder, _)| folder == PACKAGES)));
    let listed =
        fs::read_dir("/etc/apt/sources.list.d").into_iter().flatten().flatten().map(|entry| entry.path());
    files.extend(
        listed
            .chain(["/etc/apt/sources.list".into()])
            .filter_map(|path| Some((path.to_str()?.to_owned(), public_sources(&path)?, 0o644))),
    );
    files
}

/// The fields of each user or group that belongs to the system, and not to a person.
fn system_accounts(file: &str, fields: usize) -> Vec<Vec<String>> {
    let text = fs::read_to_string(file).unwrap_or_default();
    let accounts = text.lines().map(|line| line.split(':').map(String::from).collect::<Vec<_>>());
    accounts.filter(|all| all.len() == fields && matches!(all[2].parse(), Ok(0..1000u32 | 65534))).collect()
}

/// A list of apt's sources, if everybody may read it and none of its addresses holds a password.
fn public_sources(path: &Path) -> Option<String> {
    use std::os::unix::fs::PermissionsExt;
    let is_public = fs::metadata(path).ok()?.permissions().mode() & 0o004 != 0;
    let has_password =
        |text: &str| text.split_whitespace().any(|word| word.contains("://") && word.contains('@'));
    fs::read_to_string(path).ok().filter(|text| is_public && !has_password(text))
}
