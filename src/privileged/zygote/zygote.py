"""A warm Python that forks one worker into each new jail.

It runs inside Python's own start-up, from sitecustomize. `serve` returns in each worker, and Python then runs
/sandbox/main.py itself, so tracebacks, exit codes and the stack are those of a cold run.

The zygote holds CAP_SYS_ADMIN in the spawner's user namespace, to put its children into a jail's pid namespace. It
never sees code, data or output: a worker gets those from its jail's init, after the spawner has checked it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import gc
import io
import json
import os
import select
import struct
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

# What short programs import most. Each costs milliseconds cold.
COMMON = "bisect collections copy functools hashlib heapq itertools math operator random re string typing".split()

# The allocators of pyarrow and polars would start a thread as they load.
NO_THREADS = {"JE_ARROW_MALLOC_CONF": "background_thread:false", "_RJEM_MALLOC_CONF": "background_thread:false"}

# Descriptors from the spawner.
CONTROL, OWN_PID_NAMESPACE = 3, 4
CLONE_NEWPID = 0x20000000
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_READ, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 22, 23, 24, 38
PR_SET_PTRACER = 0x59616D61
SECCOMP_MODE_FILTER, SECCOMP_SET_MODE_FILTER = 2, 1
RLIMIT_STACK = 3
CAPABILITY_VERSION_3 = 0x20080522

libc = ctypes.PyDLL(None, use_errno=True)
setns, prctl, capset, lseek = libc.setns, libc.prctl, libc.capset, libc.lseek


def must(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "system call failed")
    return result


def receive(channel: _socket.socket) -> list[int]:
    """The descriptors of the next message; none once the other end has closed."""
    _, parts, _, _ = channel.recvmsg(1, 64)
    return memoryview(parts[0][2]).cast("i").tolist() if parts else []


def check_forkable(step: str) -> None:
    """A fork would lose the threads, and hand the descriptors to every worker."""
    for thread in os.listdir("/proc/self/task"):
        if int(thread) != os.getpid():
            known = sys.modules["threading"].enumerate() if "threading" in sys.modules else []
            names = [each.name for each in known if each.native_id == int(thread)]
            with open(f"/proc/self/task/{thread}/comm") as comm:
                raise RuntimeError(f"{step} left the thread {(names or [comm.read().strip()])[0]} running")
    for fd in os.listdir("/proc/self/fd"):
        # The listing's own is closed by now.
        if int(fd) > OWN_PID_NAMESPACE and os.path.lexists(path := f"/proc/self/fd/{fd}"):
            raise RuntimeError(f"{step} left {os.readlink(path)} open")


class Zygote:
    def __init__(self) -> None:
        self.control = _socket.socket(fileno=CONTROL)
        settings = json.loads(self.control.recv(1 << 16))
        self.uid, self.namespaces, self.preload = settings["uid"], settings["namespaces"], settings["preload"]
        seal = bytes(settings["seal"])
        self.seal = ctypes.create_string_buffer(seal)
        self.seal_program = struct.pack("HP", len(seal) // 8, ctypes.addressof(self.seal))
        self.capability_header = struct.pack("Ii", CAPABILITY_VERSION_3, 0)
        self.capabilities = range(next(number for number in range(256) if prctl(PR_CAPBSET_READ, number) < 0))

    def import_ahead(self, more: Iterable[str]) -> None:
        unset = {name: value for name, value in NO_THREADS.items() if name not in os.environ}
        os.environ.update(unset)
        for name in chain(COMMON, more, self.preload):
            try:
                __import__(name)
            except ModuleNotFoundError as error:
                if error.name != name.partition(".")[0]:
                    raise RuntimeError(f"importing {name} failed: {error}") from None
            except Exception as error:
                raise RuntimeError(f"importing {name} failed: {error!r}") from None
            check_forkable(f"importing {name}")
        for name in unset:
            os.environ.pop(name, None)
        # With pyarrow, that could start threads.
        if "pandas" in sys.modules and "pyarrow" not in sys.modules:
            exercise_pandas(sys.modules["pandas"])

    def finish_start_up(self) -> None:
        # The rest of start-up would search the path in each worker, with the same answers.
        site: Any = sys.modules["site"]
        if site.ENABLE_USER_SITE:
            site.execusercustomize()
            site.execusercustomize = int
        sys.path_importer_cache[sys.argv[0]] = None
        gc.collect()
        getattr(libc, "malloc_trim", int)(0)
        check_forkable("warming up")

    def fork_workers(self) -> list[int]:
        """Returns only in a worker, with the descriptors of its jail."""
        _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
        child_ended = must(libc.signalfd(-1, struct.pack("Q120x", 1 << _signal.SIGCHLD - 1), 0))
        events = select.poll()
        events.register(CONTROL, select.POLLIN)
        events.register(child_ended, select.POLLIN)
        # A library's fork handler runs before the worker is in its jail. LLVM's OpenMP would leave a file here that is
        # named for the worker's pid, and abort the next worker, whose pid is 2 again. Both folders are our own.
        for folder in "/dev/shm", "/tmp":
            os.chmod(folder, 0o111)
        retired = False
        while True:
            for ready, _ in events.poll():
                if ready == child_ended:
                    os.read(child_ended, 128)
                elif fds := receive(self.control):
                    if self.fork(fds):
                        return fds
                else:
                    retired = True
                    events.unregister(CONTROL)
            if not self.reap() and retired:
                os._exit(0)

    def fork(self, fds: list[int]) -> bool:
        """Forks into the jail's pid namespace, and says whether this is the child."""
        pid_namespace, report = fds[:2]
        try:
            must(setns(pid_namespace, CLONE_NEWPID))
            pid = os.fork()
        except OSError as error:
            os.write(report, f"fail {error.errno} fork a warm worker\n".encode())
        else:
            if pid == 0:
                return True
            os.write(report, b"pid %d\n" % pid)
        must(setns(OWN_PID_NAMESPACE, CLONE_NEWPID))
        for fd in fds:
            os.close(fd)
        return False

    def reap(self) -> bool:
        """Reports the workers that have ended, and says whether any is left."""
        try:
            # Reaped only after the report: if we are killed in between, the spawner inherits the status.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                status = ended.si_status << 8 if ended.si_code == os.CLD_EXITED else ended.si_status
                os.write(CONTROL, b'{"Exited":[%d,%d]}' % (ended.si_pid, status))
                os.waitpid(ended.si_pid, 0)
        except ChildProcessError:
            return False
        return True

    def enter_jail(self, fds: list[int]) -> _socket.socket:
        """The steps of lockdown/setup.rs. Resource limits are inherited. Returns the channel to init."""
        _, report, init_process, init, *cgroups = fds
        step = "join the cgroup"
        try:
            for cgroup in cgroups:
                os.write(cgroup, b"0")
            step = "wait for init"
            if not os.read(init, 1):
                raise BrokenPipeError(32, "init has gone")
            step = "join the jail's namespaces"
            must(setns(init_process, self.namespaces & ~CLONE_NEWPID))
            os.chdir("/sandbox")
            os.setsid()
            step = "take the jail's uid"
            os.setresgid(self.uid, self.uid, self.uid)
            os.setresuid(self.uid, self.uid, self.uid)
            step = "drop capabilities"
            for capability in self.capabilities:
                prctl(PR_CAPBSET_DROP, capability)
            must(capset(self.capability_header, bytes(24)))
            must(prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))
            step = "install the seccomp filter"
            must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
            must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, self.seal_program, 0, 0))
            _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
            self.control.detach()
            os.dup2(init, CONTROL)
        except OSError as error:
            os.write(report, f"fail {error.errno} {step}\n".encode())
            os._exit(1)
        # Closing the report tells the spawner to check us, so it goes last.
        os.closerange(0, CONTROL)
        os.closerange(CONTROL + 1, report)
        os.closerange(report + 1, 64)
        os.close(report)
        return _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CONTROL)


def exercise_pandas(pandas: Any) -> None:
    """Its first calls import modules and fill caches, which each worker would otherwise do again."""
    with sys.modules["warnings"].catch_warnings(record=True), sys.modules["contextlib"].suppress(Exception):
        # Enough for Python to specialise the code.
        for _ in range(10):
            table = pandas.read_csv(io.StringIO("name,count,price\na,1,0.5\nb,2,\na,3,2.5\n"))
            totals = table.groupby("name").sum().reset_index()
            table = table.merge(totals, on="name").sort_values("name").fillna(0)
            str(table[table["count_x"] > 1]["price_x"].mean())
            str(pandas.DataFrame({"number": [1, 2]}).describe())


def find_numpy_key() -> Any:
    """The key of numpy's global generator, in place. Filling it copies one page, and `seed` copies 170."""
    try:
        generator = sys.modules["numpy.random"].get_bit_generator()
        expected = generator.state["state"]["key"].tobytes()
    except (AttributeError, KeyError):
        return None
    if type(generator).__name__ != "MT19937":
        return None
    key = (ctypes.c_char * len(expected)).from_address(generator.ctypes.state_address)
    return key if key.raw == expected else None


def forget_shared_randomness(numpy_key: Any) -> None:
    """Python reseeds `random` at a fork. These it does not."""
    modules: dict[str, Any] = sys.modules
    if numpy_key is not None:
        numpy_key.raw = os.urandom(len(numpy_key))
    elif "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:
        modules["torch"].seed()
    if hasattr(modules.get("sympy.core.random"), "seed"):
        modules["sympy.core.random"].seed()
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = modules["tempfile"].tempdir = None
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)


def submit(orders: bytes, init: _socket.socket) -> None:
    """Installs the budget's filter and sends init the listener, as `submit` in init/supervisor does."""
    seccomp, flags, older_flags, hand_over = struct.unpack_from("4i", orders)
    code = ctypes.create_string_buffer(orders[16:])
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    # Yama would keep init, which is not our ancestor, from reading a call's path. Without Yama this fails.
    prctl(PR_SET_PTRACER, 1, 0, 0, 0)
    listener = libc.syscall(seccomp, SECCOMP_SET_MODE_FILTER, flags, program)
    if listener < 0:
        listener = must(libc.syscall(seccomp, SECCOMP_SET_MODE_FILTER, older_flags, program))
    init.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))], hand_over)
    os.close(listener)


def take_job(init: _socket.socket) -> None:
    # With 0, 1 and 2 free, the standard streams arrive under those numbers.
    orders, parts, _, _ = init.recvmsg(1 << 14, 64)
    fds = memoryview(parts[0][2]).cast("i").tolist() if parts else []
    if len(orders) > 1:
        submit(orders, init)
    init.close()
    if fds[:3] != [0, 1, 2]:
        os._exit(1)
    buffered, count, *words = os.pread(fds[3], os.fstat(fds[3]).st_size, 0).decode().split("\0")
    os.close(fds[3])
    for number, fd in enumerate(fds[4:], 3):
        os.dup2(fd, number)
        os.close(fd)
    arguments, variables = words[: int(count)], words[int(count) :]
    sys.argv += arguments
    getattr(sys, "orig_argv", []).extend(arguments)
    for variable in variables:
        name, _, value = variable.partition("=")
        if name:
            os.environ[name] = value
        else:
            limit_stack(int(value))
    # The zygote's own stream suits a file, which input is unless the client keeps it open.
    if buffered or lseek(0, 0, os.SEEK_CUR) < 0:
        reopen("stdin", 0, "r", not buffered)
    if buffered:
        del os.environ["PYTHONUNBUFFERED"]
        reopen("stdout", 1, "w", False)
        reopen("stderr", 2, "w", False)


def limit_stack(size: int) -> None:
    """Gives the main thread and later ones the stack that they would have after a cold start."""
    limits, attributes = (ctypes.c_ulong * 2)(), ctypes.create_string_buffer(128)
    must(libc.getrlimit(RLIMIT_STACK, limits))
    limits[0] = min(size, limits[1])
    must(libc.setrlimit(RLIMIT_STACK, limits))
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(limits[0]))
    libc.pthread_setattr_default_np(attributes)


def reopen(name: str, fd: int, mode: str, write_through: bool) -> None:
    """Makes a standard stream anew, as start-up would have for this descriptor."""
    old = getattr(sys, name)
    buffer: Any = open(fd, mode + "b", closefd=False)
    buffer.raw.name = old.name
    stream: Any = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", fd == 2, write_through)
    stream.mode = mode
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def serve(
    load: Callable[[str], dict[str, Any]], more: Iterable[str], make_notebook: Any = None, prepare: Any = int
) -> Any:
    """Returns in a worker, with its QuickExit. Nothing may hold that once Python goes on to the program.

    A zygote for sessions makes a notebook in place of its imports. That never ends, so it has no QuickExit.
    """
    try:
        zygote = Zygote()
        quick_exit = None if make_notebook else load("quick_exit")["QuickExit"](libc)
        with load("start_up")["Record"]() as record:
            make_notebook() if make_notebook else zygote.import_ahead(more)
            prepare()
            zygote.finish_start_up()
        numpy_key, summary = find_numpy_key(), record.summary()
        quick_exit.freeze() if quick_exit else gc.freeze()
        os.write(CONTROL, json.dumps({"Ready": summary}).encode())
        init = zygote.enter_jail(zygote.fork_workers())
        forget_shared_randomness(numpy_key)
        if quick_exit:
            quick_exit.renew_main()
        take_job(init)
        return quick_exit
    except BaseException as error:
        # Left to itself, Python would report this and run the script regardless.
        try:
            os.write(2, f"{type(error).__name__}: {error}\n".encode())
        finally:
            os._exit(1)
