"""A Python that stays, and runs one test case after another: each in a fork of itself, or all in itself.

It starts inside Python's own start-up. Each message from init brings a case's three standard streams, and for a
function its arguments and a pipe for the report. It never sees an answer, so all that it says is the program's word.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import builtins
import ctypes
import gc
import io
import os
import sys
from collections.abc import Callable
from os import _exit, close, dup2, getpid
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

# A copy, because the program may replace some.
globals()["__builtins__"] = BUILTINS = dict(vars(builtins))

CHANNEL = 3
PR_SET_CHILD_SUBREAPER = 36
# Importing these does nothing that a program could see, so forks can share them.
SHAREABLE = set(
    """array cmath contextlib dataclasses datetime decimal enum fractions io json numbers queue statistics struct
    textwrap threading time unicodedata""".split()
)
# What programs often do first. Doing it once fills caches of Python's, which each fork would otherwise fill.
REHEARSAL = """
from collections import Counter, defaultdict, deque
counts = Counter(map(int, "1 2".strip().split()))
print(sorted(counts.items()), Counter(counts), defaultdict(list)[0], deque(null.readline()), file=null, flush=True)
"""

if TYPE_CHECKING:
    Load = Callable[[str], dict[str, Any]]


class Runner:
    def __init__(self, load: Load, function: str) -> None:
        self.endings: Any = SimpleNamespace(**load("endings"))
        self.function = function
        if function:
            self.data: Any = SimpleNamespace(**load("plain_data"))
            self.read_arguments = self.data.reader(self.data.FORMS)
        self.code: CodeType | None = None
        self.blank_main = sys.modules["__main__"]
        self.solution: dict[str, Any] | None = None
        self.libc = ctypes.PyDLL(None)
        # So that it knows of every process that a case leaves.
        self.libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CHANNEL)
        os.set_inheritable(CHANNEL, False)
        self.null = os.open(os.devnull, os.O_RDWR)
        self.drop_streams()
        self.channel.send(b"!")

    def use_streams(self, fds: list[int]) -> None:
        for number in 0, 1, 2:
            dup2(fds[number], number)
            close(fds[number])

    def drop_streams(self) -> None:
        for number in 0, 1, 2:
            dup2(self.null, number)

    def receive(self) -> list[int]:
        _, parts, _, _ = self.channel.recvmsg(1, 64, _socket.MSG_CMSG_CLOEXEC)
        if not parts:
            _exit(0)
        return memoryview(parts[0][2]).cast("i").tolist()

    def reply(self, status: int, goes_on: bool) -> None:
        self.drop_streams()
        self.channel.send((b"!" if goes_on else b".") + status.to_bytes(4, sys.byteorder))

    def fork_for_each(self, quick_exit: Any) -> NoReturn:
        """A fork's cost is the pages that it touches, so all that can be is done before it."""
        fds = self.receive()
        self.prepare_to_fork()
        self.endings.finish_start_up(4 if self.function else 3)
        names = self.endings.new_module("__main__")
        if quick_exit:
            gc.freeze()
            quick_exit.mark()
        self.use_streams(fds)
        while not self.fork_and_wait(fds[3:]):
            fds = self.receive()
            self.use_streams(fds)
        self.leave_to_child()
        if self.function:
            _exit(self.call(*fds[3:]))
        code = self.execute(names)
        del names
        if quick_exit and not _thread._count():
            atexit._run_exitfuncs()
            if quick_exit.leaves_nothing():
                quick_exit.leave(code)
        gc.unfreeze()
        self.libc.Py_Exit(code)
        _exit(code)

    def fork_and_wait(self, childs_fds: list[int]) -> bool:
        """Returns true in the child, and false here once that has ended and init has been told."""
        for name in "random", "numpy.random":
            if name in sys.modules:
                sys.modules[name].seed()
        # With one thread, Python's own steps around a fork have nothing to do but to seed `random`.
        child = self.libc.fork()
        if child == 0:
            return True
        if child < 0:
            raise OSError("the case's process could not be started")
        for fd in childs_fds:
            close(fd)
        while (ended := os.wait())[0] != child:
            pass
        kill_the_rest()
        self.reply(ended[1], True)
        return False

    def leave_to_child(self) -> None:
        os.setpgid(0, 0)
        close(self.channel.detach())
        close(self.null)

    def prepare_to_fork(self) -> None:
        """Does once what every case would do. If that fails, so will they, and they say why."""
        with open(os.devnull, "r+") as null:
            exec(REHEARSAL, {"null": null})
        try:
            self.code = self.endings.compile_source()
            own = {name.partition(".")[0] for name in os.listdir(os.path.dirname(sys.argv[0]))}
            if self.code and not own & getattr(sys, "stdlib_module_names", SHAREABLE):
                for name in sorted(SHAREABLE.intersection(self.code.co_names)):
                    __import__(name)
        except Exception:
            pass

    def execute(self, names: dict[str, Any]) -> int:
        """Runs the program as a script, and returns its exit code."""
        try:
            self.code = self.code or self.endings.compile_source()
            exec(self.code, names)
        except SystemExit as stop:
            return self.endings.exit_code(stop)  # type: ignore[no-any-return]
        except BaseException as error:
            self.endings.print_uncaught(error)
            return 1
        return 0

    def run_each_here(self) -> NoReturn:
        # The zygote's exit handlers are not the program's. Dropping them thaws its objects.
        atexit._clear()
        gc.freeze()
        self.endings.finish_start_up(4)
        recursion_limit, pid = sys.getrecursionlimit(), getpid()
        digits = getattr(sys, "get_int_max_str_digits", int)()
        first: Any = sys.stdin, sys.stdout, sys.stderr
        like = [(stream.encoding, stream.errors, stream.write_through) for stream in first]
        while True:
            fds = self.receive()
            self.use_streams(fds)
            renew_streams(like)
            if self.function:
                code, goes_on = self.call(*fds[3:]), True
            else:
                sys.setrecursionlimit(recursion_limit)
                getattr(sys, "set_int_max_str_digits", int)(digits)
                forget_settings()
                code, goes_on = self.run_script()
            if getpid() != pid:
                # A child that the case forked has run to the case's end.
                _exit(code)
            _signal.alarm(0)
            self.reply(code << 8, goes_on and not _thread._count() and not has_children())

    def run_script(self) -> tuple[int, bool]:
        """The exit code, and whether this process is fit for another case."""
        names = self.endings.new_module("__main__")
        code = self.execute(names)
        goes_on = join_threads()
        atexit._run_exitfuncs()
        getattr(sys.modules.get("matplotlib.pyplot"), "nscell_save_open_figures", int)()
        self.endings.flush()
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        # As at Python's end, finalisers run while the program's names are still there.
        del names
        sys.modules["__main__"] = self.blank_main
        gc.collect()
        # A cache, such as one of `typing`, may keep the names alive, and with them all the case's memory.
        for names in [
            each for each in gc.get_objects() if type(each) is dict and each.get("__file__") is self.endings.SOURCE
        ]:
            while names:
                names.popitem()
        # What survives is frozen, so that the next collection has only the next case's objects to look at.
        gc.freeze()
        self.endings.flush()
        vars(builtins).update(BUILTINS)
        return code, goes_on

    def call(self, arguments: int, report: int) -> int:
        """Writes the report, and returns an exit code."""
        values = self.read_arguments(os.pread(arguments, os.fstat(arguments).st_size, 0))
        close(arguments)
        code, text = 0, b""
        try:
            text = self.describe(self.find_function()(*values))
        except SystemExit as stop:
            code = self.endings.exit_code(stop)
        except BaseException as error:
            exception = self.endings.explain(error)
            self.endings.complain(exception["traceback"])
            code, text = 1, self.data.ENCODE({"exception": exception}).encode()
        self.endings.flush()
        self.endings.write_all(report, text)
        close(report)
        return code

    def find_function(self) -> Any:
        if self.solution is None:
            names = self.endings.new_module("solution")
            self.code = self.code or self.endings.compile_source()
            exec(self.code, names)
            self.solution = names
        owner, _, method = self.function.partition(".")
        if owner not in self.solution:
            raise NameError(f"the code does not define {owner!r}")
        return getattr(self.solution[owner](), method) if method else self.solution[owner]

    def describe(self, value: Any) -> Any:
        shown, data = self.endings.describe(value, repr), self.data
        try:
            return data.dump(lambda careful: {"value": shown, "returned": data.Packer(careful).pack(value, 0)})
        except data.Unfit as unfit:
            return data.ENCODE({"value": shown, "unfit": self.endings.describe(unfit)}).encode()


def forget_settings() -> None:
    """What scripts commonly leave in the standard library's modules."""
    modules: dict[str, Any] = sys.modules
    if hasattr(modules.get("decimal"), "setcontext"):
        modules["decimal"].setcontext(modules["decimal"].Context())
    if "fileinput" in modules:
        modules["fileinput"]._state = None


def has_children() -> bool:
    """Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_the_rest() -> None:
    try:
        while has_children():
            os.kill(-1, _signal.SIGKILL)
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        pass


def renew_streams(like: list[Any]) -> None:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        encoding, errors, write_through = like[fd]
        raw: Any = io.FileIO(fd, "w" if fd else "r", False)
        raw.name = f"<{name}>"
        buffer = io.BufferedWriter(raw) if fd else io.BufferedReader(raw)
        stream: Any = io.TextIOWrapper(buffer, encoding, errors, "\n", fd == 2, write_through)
        stream.mode = raw.mode[0]
        vars(sys)[name] = vars(sys)[f"__{name}__"] = stream


def join_threads() -> bool:
    """Waits as Python does at its end. Says whether threads can still be used afterwards."""
    threading: Any = sys.modules.get("threading")
    if not threading or not _thread._count():
        return True
    if threading._threading_atexits:
        # A pool's idle workers end only when they are told that Python does.
        threading._shutdown()
        return False
    while others := [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]:
        others[0].join()
    return True


def main(load: Load, quick_exit: Any, isolation: str, function: str = "") -> NoReturn:
    try:
        runner = Runner(load, function)
        if isolation == "interpreter":
            runner.run_each_here()
        runner.fork_for_each(quick_exit)
    except BaseException as error:
        # The case has broken something of ours. Left to itself, Python would go on to run the program again.
        try:
            os.write(2, f"{type(error).__name__}: {error}\n".encode())
        finally:
            _exit(1)
