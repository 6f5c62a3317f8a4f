"""What the checks in the guest share: commands, logins, and the package."""

import contextlib
import json
import shlex
import subprocess
from pathlib import Path

from harness import PATIENCE, REPO, Endpoint, wait_until

assert Path("/vm/job").exists(), "these checks change the whole machine; start them with tests/guest/run"

SHARE = REPO.parent
CONFIG = Path("/etc/nscell/config.toml")
SERVICE = Endpoint("/run/nscell/nscell.sock")
FIRST_COMMAND = "nscell run -c 'print(6 * 7)'"


def sh(command, check=True, input=""):
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, input=input, timeout=3 * PATIENCE)
    assert not check or done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def login(user, command, **options):
    """Runs a command in a new login session. The shell stays, as a person's would."""
    return sh(f"runuser --login {user} --command {shlex.quote(command + '; exit $?')}", **options)


def add_user(name):
    """An ordinary user who may use sudo."""
    sh(f"id {name} || useradd --create-home --shell /bin/bash {name}")
    Path(f"/etc/sudoers.d/{name}").write_text(f"{name} ALL=(ALL) NOPASSWD: ALL\n")
    return name


def show(unit, name):
    return sh(f"systemctl show --value --property {name} {unit}").stdout.strip()


def install(revision=1):
    return sh(f"dpkg --install {SHARE}/nscell-{revision}.deb")


def purge():
    sh("dpkg --purge nscell")


def wait_until_nothing_is_left():
    wait_until(lambda: sh("pgrep ^nscell", check=False).returncode == 1, "no daemon is left")
    wait_until(lambda: not list(Path("/sys/fs/cgroup").rglob("nscell*")), "no cgroup is left")


@contextlib.contextmanager
def changed(path, content):
    before = path.read_bytes()
    path.write_bytes(content.encode())
    try:
        yield
    finally:
        path.write_bytes(before)


def check_limits(batch):
    """Gives `batch` programs as JSON Lines, and expects the verdict of each limit. Returns their `isolation`."""
    fork = "import os, time\nfor _ in range(40):\n    os.fork() or time.sleep(600)"
    programs = [
        ("print(6 * 7)", {}, "ok", []),
        ("b'x' * (256 << 20)", {"memory_mb": 64}, "out_of_memory", ["memory_mb"]),
        (fork, {"pids": 8}, "error", ["pids"]),
        ("import time; time.sleep(600)", {"wall_ms": 300}, "timeout", ["wall_ms"]),
        ("while True: pass", {"cpu_ms": 300}, "timeout", ["cpu_ms"]),
        ("open('f', 'wb').write(bytes(8 << 20))", {"disk_mb": 2}, "error", ["disk_mb"]),
        ("while True: pass", {"cpus": 0.1, "wall_ms": 2000}, "timeout", ["wall_ms"]),
    ]
    runs = [(*program, warm) for warm in (False, True) for program in programs]
    requests = [{"language": "python", "code": run[0], "limits": run[1], "warm": run[4]} for run in runs]
    replies = batch("".join(json.dumps(request) + "\n" for request in requests)).splitlines()
    for (code, limits, status, hit, warm), reply in zip(runs, map(json.loads, replies), strict=True):
        assert "result" in reply, reply
        result = reply["result"]
        assert result["status"] == status and set(hit) <= set(result["limits_hit"]), (code, result)
        assert (result["isolation"]["cgroup"], result["isolation"]["warm"]) == (2, warm), (code, result)
        if "cpus" in limits:
            assert result["cpu_time_ms"] < result["execution_time_ms"] / 2, result
    return result["isolation"]


def doctor(run):
    """`run` runs a command somewhere. Returns whether `doctor` is content there, and its checks by name."""
    done = run("nscell doctor --json", check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    parts = ("host", "daemon", "layers", "runtimes")
    return report["ok"], {check["name"]: check for part in parts for check in report[part]}
