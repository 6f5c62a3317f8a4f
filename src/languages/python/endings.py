"""Doing by hand what Python does around a program: setting up its module, and reporting how it ended."""

from __future__ import annotations

import os
import sys
from types import CodeType, ModuleType
from typing import Any

OURS = "/.nscell/"
MAX_TEXT = 1 << 16
MAX_LIMIT = 2**31 - 1
SOURCE = sys.argv[0]


def compile_source() -> CodeType:
    with open(SOURCE, "rb") as file:
        return compile(file.read(), SOURCE, "exec", dont_inherit=True)


def finish_start_up(frames: int = 8) -> None:
    """We run before Python has put the program's folder on the path, and on top of frames that it would not have.

    Those must not count against its recursion limit. It will start `frames` above the caller.
    """
    sys.path.insert(0, os.path.dirname(SOURCE))
    limit, set_limit, depth = sys.getrecursionlimit(), sys.setrecursionlimit, 1
    # Python refuses a limit below the present depth, in which it counts some calls of C too.
    while True:
        try:
            set_limit(depth)
            break
        except RecursionError:
            depth += 1
    set_limit(limit + depth)
    ours = depth + frames - 4

    def setrecursionlimit(new: int, /) -> None:
        nonlocal limit
        set_limit(min(new + ours, MAX_LIMIT) if isinstance(new, int) and 0 < new <= MAX_LIMIT else new)
        limit = new

    vars(sys).update(setrecursionlimit=setrecursionlimit, getrecursionlimit=lambda: limit)
    setrecursionlimit(limit)


def new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=SOURCE, __cached__=None, __builtins__=sys.modules["builtins"])
    return vars(module)


def shorten(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT // 2]}\n[{len(text) - MAX_TEXT} characters cut]\n{text[-MAX_TEXT // 2 :]}"


def describe(thing: object, how: Any = str) -> str:
    try:
        return shorten(how(thing)).encode(errors="replace").decode()
    except Exception:
        return "<unprintable>"


def complain(text: str) -> None:
    try:
        sys.stderr.write(text)
    except Exception:
        pass


def explain(error: BaseException) -> dict[str, str]:
    """An exception's parts, with a traceback that leaves out our own frames."""
    import traceback

    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(OURS)]
    text = describe("".join(report.format()))
    return {"name": describe(type(error).__name__), "message": describe(error), "traceback": text}


def print_uncaught(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(OURS):
        traceback = traceback.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    except BaseException:
        sys.__excepthook__(type(error), error, traceback)


def exit_code(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return (stop.code or 0) & 0xFF
    complain(f"{describe(stop.code)}\n")
    return 1


def flush() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
