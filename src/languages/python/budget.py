"""Under an explicit budget, keeps the imports of pandas and matplotlib from using effects of their own.

A zygote has imported them before any budget applies. This makes a cold run and a session agree with it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Execute = Callable[[Any], None]
# It exists, and holds no settings or styles.
EMPTY = "/.nscell/python"


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    names = vars(owner)
    usual = {name: names[name]} if name in names else {}
    names[name] = value
    try:
        yield
    finally:
        del names[name]
        names.update(usual)


def unavailable(*_: Any, **__: Any) -> Any:
    raise OSError("not under a budget")


def open_to_read(path: Any, mode: str = "r", **named: Any) -> Any:
    return open(os.devnull if "w" in mode else path, mode, **named)


def load_platform(execute: Execute, platform: Any) -> None:
    """`processor` would start `uname -p`. An empty answer means unknown, which is what Debian's says."""
    execute(platform)
    if hasattr(platform, "_Processor"):
        platform._Processor.get_linux = str


def load_matplotlib(execute: Execute, matplotlib: Any) -> None:
    """It would make folders for its settings and its cache, and insists that they be writable."""
    if "MPLCONFIGDIR" in os.environ:
        return execute(matplotlib)
    access = os.access
    os.environ["MPLCONFIGDIR"] = EMPTY
    try:
        with replaced(os, "access", lambda path, *rest, **named: path == EMPTY or access(path, *rest, **named)):
            execute(matplotlib)
            # It remembers the answer.
            matplotlib.get_configdir()
    finally:
        del os.environ["MPLCONFIGDIR"]
    matplotlib.get_cachedir = lambda: "/tmp"


def load_font_manager(execute: Execute, font_manager: Any) -> None:
    """Without a prepared list of fonts it would start `fc-list`, and save what it finds."""
    import subprocess

    matplotlib, prepared = sys.modules["matplotlib"], os.environ.get("NSCELL_PREPARED", EMPTY)
    with (
        replaced(matplotlib, "get_cachedir", lambda: prepared),
        replaced(matplotlib.cbook, "_lock_path", contextlib.nullcontext),
        replaced(subprocess, "check_output", unavailable),
        replaced(font_manager, "open", open_to_read),
    ):
        execute(font_manager)


LOADERS = {"platform": load_platform, "matplotlib": load_matplotlib, "matplotlib.font_manager": load_font_manager}


def find_spec(name: str, path: Any) -> Any:
    spec: Any = PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: LOADERS[name](execute, module)
    return spec
