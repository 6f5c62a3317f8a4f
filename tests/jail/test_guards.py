"""What a program cannot do to the host, the daemon or another run."""

import errno
import functools
import json
import platform
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Daemon, wait_until
from kept_out import KEPT_OUT
from outside import ChildsConnection, Family, Held, cold_and_warm, needs_root
from wire_session import Session

x86_64_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="the call numbers are those of x86-64")

# Each is far beyond its limit and still finite, so that a broken limit fails the test and not the host.
FLOODS = {
    "forks": (
        "import os, time\nfor _ in range(200):\n    if os.fork() == 0: time.sleep(600)",
        {"pids": 16},
        ("error", "pids"),
    ),
    "threads": (
        # Python can crash if it ends while a thread is starting.
        "import _thread, os, time\ntry:\n    for _ in range(200): _thread.start_new_thread(time.sleep, (600,))\n"
        "except RuntimeError: os._exit(1)",
        {"pids": 16},
        ("error", "pids"),
    ),
    "memory": ("kept = [b'x' * 2**20 for _ in range(256)]", {"memory_mb": 32}, ("out_of_memory", "memory_mb")),
    "memory of a child": (
        "import os\nif os.fork() == 0: kept = b'x' * 2**28\nelse: os.wait()",
        {"memory_mb": 32},
        ("out_of_memory", "memory_mb"),
    ),
    "memory files": (
        "import os\nfd = os.memfd_create('x')\nfor _ in range(256): os.write(fd, bytes(2**20))",
        {"memory_mb": 32},
        ("out_of_memory", "memory_mb"),
    ),
    "scratch files as memory": (
        "file = open('/tmp/x', 'wb')\nfor _ in range(100): file.write(bytes(2**20))",
        {"memory_mb": 32, "disk_mb": 128},
        ("out_of_memory", "memory_mb"),
    ),
    "output": (
        "import os\nfor _ in range(500): os.write(1, b'x' * 2**16), os.write(2, b'y' * 2**16)",
        {"output_bytes": 1000},
        ("ok", "output_bytes"),
    ),
    "inodes": ("for n in range(20_000): open(f'/tmp/{n}', 'w').close()", {"disk_mb": 1}, ("error", "disk_mb")),
    "disk": (
        "for d in '/sandbox', '/tmp', '/dev/shm', '/home/sandbox':\n"
        "    with open(d + '/x', 'wb') as file: file.write(bytes(3 * 2**19))",
        {"disk_mb": 5},
        ("error", "disk_mb"),
    ),
    "CPU time": ("while True: pass", {"cpu_ms": 200}, ("timeout", "cpu_ms")),
    "endless output": (
        "import os\nwhile True: os.write(1, b'x' * 2**16)",
        {"wall_ms": 300, "output_bytes": 1000},
        ("timeout", "wall_ms"),
    ),
}
NEIGHBOURS_WORK = """
open('/tmp/new', 'wb').write(bytes(2**20))
if os.fork() == 0: os._exit(0)
print(os.wait()[1], len(kept), open('/tmp/old').read())"""


@pytest.fixture(scope="module")
def own():
    with Daemon("[server]\nsocket_mode = 0o666") as ours:
        yield ours


def printed(result):
    assert result["status"] == "ok", result
    return json.loads(result["stdout"])


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_gets_its_verdict_and_spares_the_neighbour(daemon, python, flood):
    code, limits, (status, limit) = FLOODS[flood]
    with Held(daemon, "kept = b'x' * 2**23; open('/tmp/old', 'w').write('intact')", NEIGHBOURS_WORK) as neighbour:
        result = python(code, limits={"wall_ms": 100_000} | limits, outputs=[])
        assert result["status"] == status and limit in result["limits_hit"], result
        assert max(len(result["stdout"]), len(result["stderr"])) <= limits.get("output_bytes", 2000)
        assert neighbour.finish() == f"0 {2**23} intact\n"


@needs_root
@cold_and_warm
def test_no_process_outlives_its_run(own, warm):
    hide = "import signal, time\nfor _ in range(5):\n    if os.fork() == 0: os.setsid(); os.fork(); time.sleep(600)"
    family = Family(own)
    with Held(own, hide, warm=warm) as held:

        def all_started():
            found = [process for process in family.jailed() if process.read("comm").strip() == held.name]
            return len(found) == 11 and found

        processes = wait_until(all_started, "all have started")
        held.finish()
    wait_until(lambda: not any(process.alive() for process in processes), "all have ended")


def test_a_program_cannot_stop_or_slow_its_init(python):
    code = """
import json, os, resource, signal
for number in signal.valid_signals(): os.kill(1, number)
def works(call, *args):
    try: return call(*args) or True
    except OSError: return False
print(json.dumps([
    works(resource.prlimit, 1, resource.RLIMIT_NOFILE, (0, 0)),
    works(os.setpriority, os.PRIO_PROCESS, 1, 19),
    works(os.setpriority, os.PRIO_PGRP, 1, 19),
    works(os.setpriority, os.PRIO_USER, 0, 19),
    works(os.sched_setscheduler, 1, os.SCHED_IDLE, os.sched_param(0)),
    works(os.setpriority, os.PRIO_PROCESS, 0, 19),
]))"""
    assert printed(python(code)) == [False] * 5 + [True]


CALL_EACH = """
import ctypes, json, os, sys
libc = ctypes.CDLL(None, use_errno=True)
def errno_of(words):
    ctypes.set_errno(0)
    libc.syscall(*map(ctypes.c_long, words))
    if os.getpid() != 2: os._exit(0)
    return ctypes.get_errno()
print(json.dumps({name: errno_of(words) for name, words in json.load(sys.stdin).items()}))
"""


def not_refused(python, calls):
    errnos = printed(python(CALL_EACH, stdin=json.dumps(calls | {"getpid": [39]})))
    assert errnos.pop("getpid") == 0
    return {name: number for name, number in errnos.items() if number != errno.ENOSYS}


@x86_64_only
def test_every_call_that_is_kept_out_is_refused(python):
    # With these arguments the kernel itself would answer EPERM, EINVAL, EFAULT or EBADF.
    assert not_refused(python, {name: [number, *[-1] * 6] for name, number in KEPT_OUT.items()}) == {}


@x86_64_only
def test_allowed_calls_are_refused_for_some_arguments(python):
    clone, ioctl, socket, socketpair, high = 56, 16, 41, 53, 1 << 32
    flags = [0x8000, 0x20000, *(1 << bit for bit in range(25, 31))]
    calls = {f"clone {flag:#x}": [clone, flag | signal.SIGCHLD, 0, 0, 0, 0] for flag in flags}
    calls |= {f"ioctl {request:#x}": [ioctl, 1, request, 0] for request in (0x5412, 0x541C, high | 0x5412)}
    calls |= {f"family {family}": [socket, family, 2, 0] for family in {*range(64), high | 40} - {1, 2, 10, 16}}
    calls |= {f"pair of {family}": [socketpair, family, 1, 0, 0] for family in set(range(64)) - {1}}
    calls |= {f"netlink {protocol}": [socket, 16, 3, protocol] for protocol in range(1, 32)}
    # SCTP, DCCP and MPTCP by number, the first two by socket type, and the old way to a packet socket.
    kinds = [(1, 132), (6, 33), (1, 262), (5, 0), (6, 0), (10, 0)]
    calls |= {f"protocol {family} {kind}": [socket, family, *kind] for family in (2, 10) for kind in kinds}
    assert not_refused(python, calls) == {}


@x86_64_only
@pytest.mark.parametrize("warm", [False, True])
def test_the_x32_entry_is_refused(warm):
    """With a daemon of its own, because under the unit systemd's filter kills the caller first."""
    calls = {str(number): [1 << 30 | number, *[-1] * 6] for number in range(548)}
    with Daemon() as daemon:
        assert not_refused(functools.partial(daemon.run, warm=warm), calls) == {}


@x86_64_only
def test_the_32_bit_entry_kills(python):
    code = """
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex('b814000000 cd80 c3'))  # mov eax, 20 (getpid); int 0x80; ret
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())"""
    unjailed = subprocess.run(["prlimit", "--core=0", sys.executable, "-c", code], capture_output=True)
    if unjailed.returncode:
        pytest.skip("this kernel has no 32-bit entry")
    result = python(code)
    assert (result["status"], result["signal"], result["stdout"]) == ("signaled", signal.SIGSYS, "")


LEAVE_TRACES = """
import builtins, ctypes, socket
libc = ctypes.CDLL(None)
for folder in '/sandbox', '/tmp', '/dev/shm', '/home/sandbox': open(folder + '/trace', 'w').close()
port = socket.create_server(('127.0.0.1', 4545))
name = socket.socket(socket.AF_UNIX); name.bind(b'\\0trace'); name.listen()
libc.shmget(4545, 4096, 0o1666), libc.semget(4545, 1, 0o1666), libc.msgget(4545, 0o1666)
libc.mq_open(b'/trace', os.O_CREAT | os.O_RDWR, 0o666, None)
terminal = os.openpty()
builtins.trace = os.environ['TRACE'] = 'trace'
if os.fork() == 0: __import__('time').sleep(600)
"""
FIND_TRACES = """
import builtins, ctypes, json, os, socket
libc = ctypes.CDLL(None)
found = {folder: os.path.exists(folder + '/trace') for folder in ('/sandbox', '/tmp', '/dev/shm', '/home/sandbox')}
found['port'] = socket.socket().connect_ex(('127.0.0.1', 4545)) == 0
found['name'] = socket.socket(socket.AF_UNIX).connect_ex(b'\\0trace') == 0
found['shm'] = libc.shmget(4545, 0, 0) >= 0
found['sem'] = libc.semget(4545, 0, 0) >= 0
found['msg'] = libc.msgget(4545, 0) >= 0
found['mq'] = libc.mq_open(b'/trace', os.O_RDONLY) >= 0
found['terminal'] = os.listdir('/dev/pts') != ['ptmx']
found['variable'] = 'TRACE' in os.environ
found['python'] = hasattr(builtins, 'trace')
found['process'] = sum(name.isdigit() for name in os.listdir('/proc')) > 1
print(json.dumps(found))
"""


@cold_and_warm
def test_a_run_sees_nothing_of_a_concurrent_or_an_earlier_one(daemon, warm):
    with Held(daemon, LEAVE_TRACES, FIND_TRACES, warm=warm) as first:
        concurrent = printed(daemon.run(FIND_TRACES, warm=warm))
        its_own = json.loads(first.finish())
    assert its_own == dict.fromkeys(its_own, True)
    assert concurrent == printed(daemon.run(FIND_TRACES, warm=warm)) == dict.fromkeys(its_own, False)


USE_UP_INOTIFY = """
import contextlib, ctypes, os
libc = ctypes.CDLL(None)
with contextlib.suppress(OSError), open("/proc/sys/user/max_inotify_instances", "w") as limit:
    limit.write("1000000")
instances = list(iter(lambda: libc.inotify_init1(0), -1))
print(len(instances), open("/proc/sys/user/max_inotify_watches").read())
"""


@pytest.mark.parametrize("warm", [False, True])
def test_a_jail_gets_only_a_part_of_the_hosts_inotify(daemon, warm):
    host = [int(Path(f"/proc/sys/fs/inotify/max_user_{name}").read_text()) for name in ("instances", "watches")]
    with Session(daemon, warm=warm) as one, Session(daemon, warm=warm) as other:
        for session in one, other:
            assert list(map(int, session.run(USE_UP_INOTIFY)["stdout"].split())) == [-(-most // 8) for most in host]


def test_no_keyring_is_in_sight(python):
    # That none can be made or searched is part of the test of calls that are kept out.
    result = python("import os\nif os.path.exists('/proc/keys'): print(open('/proc/keys').read(), end='')")
    assert (result["status"], result["stdout"]) == ("ok", "")


@needs_root
@cold_and_warm
def test_a_request_reaches_no_memory_that_later_runs_are_copied_from(own, warm):
    secret, family = secrets.token_hex(16), Family(own)
    fields = {"args": [secret], "env": {"A": secret}, "stdin": secret, "files": {secret: secret}, "warm": warm}
    assert secret in own.run(f"print({secret!r})", **fields)["stdout"]
    # With limits not seen before, its jail is built after the secret has passed through.
    limits = {"pids": 50 + warm}
    with Held(own, f"kept = {secret!r}", **fields) as knowing, Held(own, limits=limits) as later:
        assert family.program(knowing).memory_holds(secret.encode())
        program = family.program(later)
        (init,) = [init for init in family.inits() if init.status().get("Uid") == program.status()["Uid"]]
        (zygote,) = family.zygotes()
        for process in family.keeper, family.spawner, zygote, init, program:
            assert not process.memory_holds(secret.encode()), process.read("comm")


def test_links_do_not_lead_outputs_to_the_host(python, tmp_path):
    (tmp_path / "secret").write_text("of the host")
    links = {"file": str(tmp_path / "secret"), "folder": str(tmp_path), "init": "/proc/1/environ"}
    code = f"import os\nfor name, target in {links}.items(): os.symlink(target, name)\nos.mkfifo('pipe')"
    result = python(code, outputs=["file", "folder/secret", "folder/*", "init", "pipe", "/proc/self/environ"])
    assert (result["status"], result["artifacts"]) == ("ok", [])


@needs_root
def test_the_socket_is_closed_to_other_users_by_default(capfd):
    with Daemon() as closed, pytest.raises(subprocess.CalledProcessError):
        ChildsConnection(closed)
    assert "PermissionError" in capfd.readouterr().err


@needs_root
def test_another_user_cannot_use_a_session(own):
    session = own.result("session_open")["session"]
    assert own.run("kept = 42; open('mine', 'w').close()", session=session)["status"] == "ok"
    with ChildsConnection(own) as stranger:
        attempts = [
            stranger.call(language="python", code="kept = 0", session=session),
            stranger.call("file_read", session=session, path="mine"),
            stranger.call("file_write", session=session, path="mine", data="x"),
            stranger.call("session_close", session=session),
        ]
        assert [reply.get("error", {}).get("code") for reply in attempts] == ["not_found"] * 4
        assert stranger.call(argv=["true"])["result"]["status"] == "ok"
    assert own.run("print(kept, len(open('mine').read()))", session=session)["stdout"] == "42 0\n"
    own.result("session_close", session=session)


@needs_root
def test_another_user_cannot_cancel_or_feed_a_run(own):
    with Held(own, after="print('done')") as held, ChildsConnection(own) as stranger:
        assert stranger.call("cancel", target="held")["result"] == {"cancelled": False}
        assert stranger.call("stdin", target="held", eof=True)["error"]["code"] == "not_found"
        assert held.finish() == "done\n"
