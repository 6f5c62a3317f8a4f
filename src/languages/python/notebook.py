"""A session's Python: runs cells one after another in one `__main__`, as Jupyter's kernel does.

Each message from init brings the three standard streams, the cell, a file for the report, and any socket for tools.
A shell runs the cell's code: IPython where it is installed (ipython_shell.py), and else our own (plain_shell.py).
What a plain cell does not need is in other files, which are loaded on first use.
"""

from __future__ import annotations

import _socket
import contextlib
import contextvars
import functools
import importlib
import io
import os
import select
import signal
import sys
import traceback
import types
from collections.abc import Callable, Coroutine, Generator
from importlib.machinery import PathFinder
from json import dumps, loads
from typing import Any

CHANNEL = 3
FOLDER = os.path.dirname(__file__)
# How the file name of each cell's code begins.
CELL = "<cell "
# The modules that adapt.py changes.
ADAPTED = {
    "IPython.core.display",
    "IPython.core.display_functions",
    "asyncio",
    "multiprocessing.context",
    "pandas",
    "plotly.io._renderers",
    "tqdm.notebook",
}


@functools.lru_cache
def load(name: str) -> Any:
    """Executes a file of this folder without making it a module that a cell could see."""
    module, path = types.ModuleType(f"nscell.{name}"), f"{FOLDER}/{name}.py"
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    return module


shorten, describe, complain = (getattr(load("endings"), name) for name in ("shorten", "describe", "complain"))


class ImportWatcher:
    """An import finder that finds nothing itself, and has each of `ADAPTED` changed once it has loaded."""

    def __init__(self, notebook: Notebook) -> None:
        self.notebook = notebook
        self.searching: set[str] = set()
        for name in ADAPTED.intersection(sys.modules):
            load("adapt").adapt(sys.modules[name], notebook)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ADAPTED or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self.searching.discard(name)
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    load("adapt").adapt(module, self.notebook)

            spec.loader.exec_module = execute_and_adapt
        return spec


class Output(io.FileIO):
    """Beneath stdout or stderr. A script closes it, or drops a wrapper that does, and later cells still need it."""

    def close(self) -> None:
        pass


class Context:
    """The context variables of all cells."""

    def __init__(self) -> None:
        self.variables = contextvars.copy_context()
        # A magic may run a cell inside a cell.
        self.is_entered = False

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self.is_entered:
            return function(*arguments)
        try:
            self.is_entered = True
            return self.variables.run(function, *arguments)
        finally:
            self.is_entered = False

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits it, with each step in this context. A task has only a copy, and takes none before Python 3.11."""
        step: Callable[[Any], Any] = coroutine.send
        argument = None
        while True:
            try:
                awaited = self.call(step, argument)
            except StopIteration as stop:
                return stop.value
            try:
                step, argument = coroutine.send, (yield awaited)
            except BaseException as error:
                step, argument = coroutine.throw, error


class Notebook:
    def __init__(self) -> None:
        # This file's own globals live on through its functions.
        self.module = sys.modules["__main__"]
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.load, self.shorten = load, shorten
        self.cells = 0
        self.running = False
        self.was_interrupted = False
        self.context = Context()
        # An `event_loop.Driver`, from when asyncio is imported. Importing it here would slow every session's start.
        self.driver: Any = None
        self.outcome: dict[str, Any] = {}
        # What the cell has shown so far: a line of JSON for each thing.
        self.shown: list[bytes] = []
        # To the client of the current cell, if that has tools.
        self.line: Any = None
        # For figures.py and pictures.py.
        vars(sys)["nscell_publish"] = lambda bundle, thing=None: self.shell.publish({**self.more(thing), **bundle})
        self.shell: Any = self.start_shell()
        sys.meta_path.insert(0, ImportWatcher(self))

    def start_shell(self) -> Any:
        # IPython writes files as it starts, which a budget may not allow.
        if "NSCELL_BUDGET" not in os.environ and PathFinder.find_spec("IPython"):
            # One that is broken or too old must not cost the session its Python.
            with contextlib.suppress(Exception):
                return load("ipython_shell").Shell(self)
            self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        return load("plain_shell").Shell(self)

    def begin(self) -> None:
        """Takes up what belongs to the session, which a zygote does not know."""
        self.pid = os.getpid()
        self.is_e2b = os.environ.get("NSCELL_DIALECT") == "e2b"
        # As in a notebook, modules are found in the working directory.
        sys.path.insert(0, "")
        expect_installs()

    @functools.cached_property
    def screen(self) -> Any:
        return load("display").Screen(self.shown, self.represent, self.more)

    def more(self, thing: object) -> dict[str, Any]:
        """Its forms beside Jupyter's."""
        return load("e2b_forms").forms(thing) if self.is_e2b else {}

    def represent(self, value: object) -> str:
        return str(shorten(repr(value)))

    def name_next_cell(self) -> str:
        self.cells += 1
        return f"{CELL}{self.cells}>"

    def wait_for(self, coroutine: Any) -> Any:
        __import__("asyncio")
        return self.driver.wait_for(coroutine, lambda: self.was_interrupted)

    def interrupt(self, _: int, frame: types.FrameType | None) -> None:
        # Between cells, an earlier cell's task may be what keeps the next from starting.
        if self.running or (self.driver and self.driver.is_busy(frame) and select.select([CHANNEL], [], [], 0)[0]):
            self.was_interrupted = True
            raise KeyboardInterrupt

    def expect_interrupt(self) -> None:
        """A handler that a cell sets ends with that cell."""
        signal.signal(signal.SIGINT, self.interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def serve(self) -> None:
        channel = _socket.socket(fileno=CHANNEL)
        os.set_inheritable(CHANNEL, False)
        self.expect_interrupt()
        while True:
            channel.send(b"!")
            if self.driver:
                self.driver.run_until_readable(CHANNEL)
            _, parts, _, _ = channel.recvmsg(1, 64, _socket.MSG_CMSG_CLOEXEC)
            if not parts:
                return
            fds = memoryview(parts[0][2]).cast("i").tolist()
            cell, report, *for_tools = fds[3:]
            for number, fd in enumerate(fds[:3]):
                os.dup2(fd, number)
                os.close(fd)
            sys.stdin = sys.__stdin__ = open(0, errors="surrogateescape", newline="\n", closefd=False)  # type: ignore[misc]
            with os.fdopen(cell, "rb") as file:
                request = loads(file.read())
            if (folder := request.pop("start_in")) and not self.cells:
                with contextlib.suppress(OSError):
                    os.chdir(folder)
            if tools := request.pop("tools"):
                self.offer(tools, *for_tools)
            outcome = self.run(**request)
            if self.line:
                self.line.hang_up()
                self.line = None
            last = outcome.pop("last", None)
            if os.getpid() != self.pid:
                # A child that the cell forked has run to the cell's end.
                os._exit(outcome["exit_code"])
            with os.fdopen(report, "wb") as file:
                file.write(dumps(outcome, ensure_ascii=False).encode(errors="replace"))
                file.writelines(b"\n" + line for line in self.shown)
                if last is not None:
                    file.write(b"\n" + last)
            self.shown.clear()
            fill_standard_descriptors()

    def offer(self, names: list[str], fd: int) -> None:
        tools = load("tools")
        self.line = tools.Line(fd, names, vars(load("plain_data")))
        vars(self.main).update({name: tools.stand_in(name, lambda: self.line) for name in names})

    def run(self, code: str, args: list[str], env: dict[str, str], cwd: str | None) -> dict[str, Any]:
        outcome = self.outcome = {"exit_code": 0}
        outer_env = {name: os.environ.get(name) for name in env}
        outer_cwd = os.open(".", os.O_PATH) if cwd else None
        os.environ.update(env)
        sys.argv = ["", *args]
        self.shown.clear()
        mend_streams()
        # Files may have come since the last cell.
        importlib.invalidate_caches()
        try:
            try:
                self.running = True
                self.expect_interrupt()
                if self.was_interrupted:
                    raise KeyboardInterrupt
                if cwd:
                    os.chdir(cwd)
                self.execute(code)
            finally:
                self.running = False
        except BaseException as error:
            self.fail(error)
        self.outcome, self.was_interrupted, self.context.is_entered = {}, False, False
        self.expect_interrupt()
        if self.driver:
            self.driver.release()
        for name in "stdout", "stderr":
            with contextlib.suppress(Exception):
                getattr(sys, name).flush()
        for name, value in outer_env.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        if outer_cwd is not None:
            os.fchdir(outer_cwd)
            os.close(outer_cwd)
        return outcome

    def execute(self, code: str) -> None:
        if self.driver:
            self.driver.hold()
        try:
            self.shell.run(code)
            if self.driver and os.getpid() == self.pid:
                self.driver.run_what_is_ready()
        finally:
            self.show_open_figures()

    def show_open_figures(self) -> None:
        getattr(sys.modules.get("matplotlib.pyplot"), "nscell_save_open_figures", int)()

    def set_value(self, text: str, bundle: dict[str, Any]) -> None:
        """The `repr` of the cell's last expression, and its forms. One that has shown itself has none."""
        self.outcome["value"] = text
        if bundle == {"text/plain": text}:
            self.outcome["last"] = dumps(bundle, ensure_ascii=False).encode(errors="replace")
        elif bundle:
            self.outcome["last"] = self.screen.encode_last(bundle)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            code = error.code
            self.outcome["exit_code"] = code & 0xFF if isinstance(code, int) else int(code is not None)
            if not isinstance(code, int) and code is not None:
                complain(f"{describe(code)}\n")
        else:
            self.outcome.update(exit_code=1, exception=explain(error))
            if not self.is_e2b:
                complain(self.outcome["exception"]["traceback"])


def mend_streams() -> None:
    """A stream that a cell has put in place stays, as in Jupyter, unless it is closed."""
    for fd, name in (1, "stdout"), (2, "stderr"):
        first, current = getattr(sys, f"__{name}__", None), getattr(sys, name, None)
        if not is_open(first) or not isinstance(getattr(first, "buffer", None), Output):
            raw: Any = Output(fd, "w", closefd=False)
            raw.name = f"<{name}>"
            like: Any = first if isinstance(first, io.TextIOWrapper) else io.TextIOWrapper(io.BytesIO())
            stream: Any = io.TextIOWrapper(raw, like.encoding, like.errors, "\n", write_through=True)
            stream.mode = "w"
            setattr(sys, f"__{name}__", stream)
        if current is first or not is_open(current):
            setattr(sys, name, getattr(sys, f"__{name}__"))


def is_open(stream: Any) -> bool:
    try:
        return stream is not None and getattr(stream, "closed", False) is not True
    except ValueError:
        # Its buffer has been detached.
        return False


def fill_standard_descriptors() -> None:
    """If a cell has closed one, the next cell's descriptors must not arrive under its number."""
    with contextlib.suppress(OSError):
        while (fd := os.open(os.devnull, os.O_RDONLY)) <= 2:
            pass
        os.close(fd)


def explain(error: BaseException) -> dict[str, str]:
    """Its parts, with a traceback that leaves out the shell's frames."""
    report = traceback.TracebackException.from_exception(error)
    ours = (FOLDER, *(f"{folder}/" for folder in getattr(sys.modules.get("IPython"), "__path__", ())))
    frames = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    start = next((index for index, frame in enumerate(frames) if frame.filename.startswith(CELL)), 0)
    report.stack[:] = frames[start:]
    text = "".join(report.format())
    return {"name": type(error).__name__, "message": describe(error), "traceback": shorten(text)}


def expect_installs() -> None:
    """Python leaves out the folder in which pip installs, since that does not exist yet."""
    import site

    folder = site.getusersitepackages()
    if site.ENABLE_USER_SITE and folder not in sys.path:
        system = [index for index, path in enumerate(sys.path) if path.endswith("-packages")]
        sys.path.insert(min(system, default=len(sys.path)), folder)


def installed() -> list[object]:
    """Changes when something is installed where Python would find it as it starts."""
    folders = [*sys.path, sys.modules["site"].getusersitepackages()]
    return [os.path.exists(folder) and os.stat(folder).st_mtime_ns for folder in folders]


class Ahead:
    """A notebook that a zygote makes, and each of its workers goes on with."""

    def make(self) -> None:
        self.notebook, self.installed = Notebook(), installed()
        self.notebook.shell.rehearse()

    def serve(self) -> None:
        """If this ends before it has told init that it is ready, init starts a cold Python."""
        try:
            if installed() == self.installed:
                self.notebook.begin()
                self.notebook.serve()
        finally:
            # Left to itself, Python would go on to run this file.
            os._exit(1)


def prepare() -> Notebook:
    # The folder of the script that Python was started with.
    del sys.path[0]
    notebook = Notebook()
    notebook.begin()
    return notebook


if __name__ == "__main__":
    prepare().serve()
