//! Whether this process has a cgroup that it may manage, and how it gets one.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::{Check, is_root, read, scope};

const NAME: &str = "cgroups";
const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// Where a daemon's cgroups will come from.
enum Plan {
    V1,
    Own,
    Scope,
}

pub fn check() -> Check {
    match plan() {
        Ok(Plan::V1) => Check::ok(NAME, "v1, beneath this process's cgroup"),
        Ok(Plan::Own) => Check::ok(NAME, "v2, beneath this process's cgroup"),
        Ok(Plan::Scope) => Check::ok(NAME, "v2, in a scope that systemd delegates"),
        Err(check) => check,
    }
}

/// Leaves this process in a cgroup beneath which it can enforce limits, or says how to get one.
pub fn secure_cgroup() -> anyhow::Result<()> {
    let outcome = plan().and_then(|plan| match plan {
        Plan::V1 | Plan::Own => Ok(()),
        Plan::Scope => enter_scope(),
    });
    outcome.map_err(|check| {
        anyhow!("limits cannot be enforced: {}.\nFix: {}", check.detail, check.fix.unwrap_or_default())
    })
}

fn plan() -> Result<Plan, Check> {
    let Some(own) = own_v2_cgroup() else { return plan_v1() };
    let lacking = missing_controllers(Path::new(MOUNT));
    if !lacking.is_empty() {
        return Err(no_controller(&lacking));
    }
    let Some(obstacle) = obstacle(&own) else { return Ok(Plan::Own) };
    if !scope::has_systemd() {
        return Err(Check::failed(
            NAME,
            format!("{obstacle}, and there is no systemd to ask"),
            by_hand(&own),
        ));
    }
    if !is_root() {
        user_manager()?;
    }
    Ok(Plan::Scope)
}

fn plan_v1() -> Result<Plan, Check> {
    let cgroups = read("/proc/self/cgroup").unwrap_or_default();
    let attached: Vec<_> =
        cgroups.lines().filter_map(|line| line.split(':').nth(1)).flat_map(|list| list.split(',')).collect();
    let lacking: Vec<_> = CONTROLLERS.into_iter().filter(|name| !attached.contains(name)).collect();
    if !lacking.is_empty() {
        return Err(no_controller(&lacking));
    }
    if !is_root() {
        return Err(Check::failed(
            NAME,
            "this host has cgroup v1, which only root can manage",
            "run nscell with sudo, or add `systemd.unified_cgroup_hierarchy=1` to the kernel's command line",
        ));
    }
    Ok(Plan::V1)
}

fn enter_scope() -> Result<(), Check> {
    let failed = |cause: String| {
        let fix = match is_root() {
            true => {
                "start nscell under `sudo systemd-run --scope -p Delegate=yes`, or in a unit with Delegate=yes"
            }
            false => "see `journalctl --user -e`; start nscell from an ssh or console login, or with sudo",
        };
        Check::failed(NAME, format!("systemd gave no delegated scope: {cause}"), fix)
    };
    scope::enter().map_err(|error| failed(format!("{error:#}")))?;
    own_v2_cgroup().and_then(|own| obstacle(&own)).map_or(Ok(()), |obstacle| Err(failed(obstacle)))
}

/// `None` unless the host has cgroup v2 alone.
fn own_v2_cgroup() -> Option<PathBuf> {
    read(Path::new(MOUNT).join("cgroup.controllers"))?;
    let cgroups = read("/proc/self/cgroup")?;
    Some(Path::new(MOUNT).join(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

fn missing_controllers(cgroup: &Path) -> Vec<&'static str> {
    let present = read(cgroup.join("cgroup.controllers")).unwrap_or_default();
    CONTROLLERS.into_iter().filter(|name| !present.split(' ').any(|found| found == *name)).collect()
}

/// Why controllers cannot be enabled beneath `cgroup`.
fn obstacle(cgroup: &Path) -> Option<String> {
    let shown = cgroup.display();
    let files = [".", "cgroup.procs", "cgroup.subtree_control"];
    if let Some(errno) = files.iter().find_map(|file| access(&cgroup.join(file), AccessFlags::W_OK).err()) {
        return Some(format!("the cgroup {shown} cannot be written ({})", errno.desc()));
    }
    let lacking = missing_controllers(cgroup);
    if !lacking.is_empty() {
        return Some(format!("the cgroup {shown} lacks the controllers {}", lacking.join(", ")));
    }
    // Only the kernel's root cgroup, which has no type, may hold processes beside limited children.
    let is_top = !cgroup.join("cgroup.type").exists() && !scope::has_systemd();
    let alone = read(cgroup.join("cgroup.procs")) == Some(std::process::id().to_string());
    (!alone && !is_top).then(|| format!("the cgroup {shown} holds other processes"))
}

/// Checks that this user's own systemd runs, and has every controller to give.
fn user_manager() -> Result<(), Check> {
    let uid = geteuid();
    let user = User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    let manager = Path::new(MOUNT).join(format!("user.slice/user-{uid}.slice/user@{uid}.service"));
    if !manager.is_dir() {
        return Err(Check::failed(
            NAME,
            format!("no systemd runs for the user {user}, so no cgroup is delegated to them"),
            format!("`sudo loginctl enable-linger {user}`, or log in as {user} by ssh or on a console"),
        ));
    }
    let lacking = missing_controllers(&manager);
    if !lacking.is_empty() {
        return Err(Check::failed(
            NAME,
            format!("systemd does not delegate these controllers to users: {}", lacking.join(", ")),
            "`sudo mkdir -p /etc/systemd/system/user@.service.d && \
             printf '[Service]\\nDelegate=cpu memory pids\\n' | sudo tee /etc/systemd/system/user@.service.d/nscell.conf && \
             sudo systemctl daemon-reload`",
        ));
    }
    if !scope::user_bus().exists() {
        return Err(Check::failed(
            NAME,
            format!("the systemd of the user {user} has no D-Bus to ask for a cgroup"),
            "`sudo apt-get install dbus-user-session`, then log out everywhere and log in again",
        ));
    }
    Ok(())
}

fn no_controller(lacking: &[&str]) -> Check {
    Check::failed(
        NAME,
        format!("{MOUNT} lacks the controllers {}", lacking.join(", ")),
        "mount the cgroup file system there. On the kernel's command line, remove any `cgroup_disable=` and add \
         `cgroup_enable=memory`. In a container, the host must pass these controllers on",
    )
}

/// How to delegate a cgroup where no systemd does it, as in a container.
fn by_hand(own: &Path) -> String {
    let writable = is_root() && access(own, AccessFlags::W_OK).is_ok();
    let first = if writable {
        ""
    } else {
        "run as root with a writable cgroup tree (`docker run --privileged`), and "
    };
    format!(
        "{first}start nscell alone in a cgroup. In a container: `cd {MOUNT} && mkdir -p rest nscell && \
         for p in $(cat cgroup.procs); do echo $p >rest/cgroup.procs; done; \
         echo +cpu +memory +pids >cgroup.subtree_control && \
         sh -c 'echo $$ >nscell/cgroup.procs && exec nscell serve'`"
    )
}
