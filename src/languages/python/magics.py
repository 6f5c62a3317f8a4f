"""What `get_ipython()` returns where there is no IPython: the common magics."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
import types
from collections.abc import Callable
from typing import Any

# They set up a front end, which a session does not have.
IGNORED = ("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "precision", "xmode", "colors")
COMMANDS = ("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir")


class UsageError(Exception):
    pass


class Lines(list):  # type: ignore[type-arg]
    """A command's output, with the views that IPython gives it."""

    n = property("\n".join)
    s = property(" ".join)


class Magics:
    """A line magic is a method `line_NAME`, and a cell magic one named `cell_NAME`."""

    def __init__(self, notebook: Any) -> None:
        self.notebook, self.commands = notebook, notebook.load("commands")
        self.user_ns: dict[str, Any] = vars(notebook.main)

    def names(self) -> dict[str, Any]:
        """The variables of the cell's code that called us."""
        frame: Any = sys._getframe()
        while frame is not None and frame.f_globals is not self.user_ns:
            frame = frame.f_back
        return {**self.user_ns, **(frame.f_locals if frame else {})}

    def expand(self, text: str) -> str:
        """Fills in `{expression}` and `$name`. What is not Python's, as in awk or `$HOME`, stays for the shell."""
        names = self.names()

        def fill(found: re.Match[str]) -> str:
            if found[0] in ("{{", "}}", "$$"):
                return found[0][0]
            if found[2]:
                quoted = text.count("'", 0, found.start()) % 2
                return str(names[found[2]]) if found[2] in names and not quoted else found[0]
            try:
                return str(eval(f'f"""{found[1]}"""', names))
            except Exception:
                return found[0]

        return re.sub(r"\{\{|\}\}|\$\$|(?<!\$)(\{[^{}]+\})|\$(\w+)", fill, text)

    def system(self, command: str) -> None:
        self.user_ns["_exit_code"] = self.commands.run(self.commands.in_shell(self.expand(command)))

    def getoutput(self, command: str) -> Lines:
        argv = self.commands.in_shell(self.expand(command))
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        self.user_ns["_exit_code"] = done.returncode
        return Lines(done.stdout.splitlines())

    def run_line_magic(self, name: str, line: str) -> object:
        if name in COMMANDS:
            self.system(f"{name} {line}")
        elif name not in IGNORED:
            return self.find("line_", name, "%")(line.strip())
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> object:
        return self.find("cell_", name, "%%")(line.strip(), cell)

    def find(self, kind: str, name: str, mark: str) -> Callable[..., object]:
        if not hasattr(self, kind + name):
            known = ", ".join(mark + method[len(kind) :] for method in dir(self) if method.startswith(kind))
            raise UsageError(f"{mark}{name} needs IPython, which this session does not have. These work: {known}")
        method: Callable[..., object] = getattr(self, kind + name)
        return method

    def line_pip(self, line: str) -> None:
        self.system(f"{shlex.quote(sys.executable)} -m pip {line}")

    def line_pwd(self, _: str) -> str:
        return os.getcwd()

    def line_cd(self, line: str) -> None:
        words = shlex.split(self.expand(line))
        os.chdir(os.path.expanduser(" ".join(word for word in words if word != "-q") or "/sandbox"))
        if "-q" not in words:
            print(os.getcwd())

    def line_env(self, line: str) -> object:
        name, *value = re.split(r"\s*=\s*|\s+", self.expand(line), maxsplit=1)
        if not value:
            return os.environ[name] if name else dict(os.environ)
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None

    line_set_env = line_env

    def line_run(self, line: str) -> None:
        words = shlex.split(self.expand(line))
        shared = self.user_ns if words[:1] == ["-i"] else None
        words = words[shared is not None :]
        if not words:
            raise UsageError("%run takes a file's name")
        path = words[0] if os.path.exists(words[0]) or words[0].endswith(".py") else f"{words[0]}.py"
        outer, sys.argv = sys.argv, words
        sys.path.insert(0, folder := os.path.dirname(os.path.abspath(path)))
        try:
            names = runpy.run_path(path, shared, "__main__")
            self.user_ns.update({name: value for name, value in names.items() if not name.startswith("__")})
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.argv = outer
            sys.path.remove(folder)

    def variables(self) -> list[str]:
        return sorted(name for name in self.user_ns if not name.startswith("_") and name != "get_ipython")

    def line_who(self, _: str) -> None:
        print(*self.variables())

    def line_whos(self, _: str) -> None:
        for name in self.variables():
            value = self.user_ns[name]
            print(f"{name:<16} {type(value).__name__:<12} {' '.join(repr(value)[:60].split())}")

    def line_reset(self, _: str) -> None:
        for name in self.variables():
            del self.user_ns[name]

    def line_pinfo(self, line: str) -> None:
        import pydoc

        print(pydoc.plain(pydoc.render_doc(eval(line, self.names()), "%s")))

    def line_time(self, line: str) -> object:
        return self.cell_time("", line)

    def cell_time(self, _: str, cell: str) -> object:
        cpu, wall = time.process_time(), time.perf_counter()
        value = self.notebook.shell.execute(cell)
        print(f"CPU times: total: {duration(time.process_time() - cpu)}")
        print(f"Wall time: {duration(time.perf_counter() - wall)}")
        return value

    def line_timeit(self, line: str) -> None:
        options, statement = split_options(line)
        self.cell_timeit(options, statement)

    def cell_timeit(self, line: str, cell: str) -> None:
        options, setup = split_options(line)
        counts = {letter: int(count) for letter, count in re.findall(r"-([nr])\s*(\d+)", options)}
        timer = timeit.Timer(cell, setup or "pass", globals=self.names())
        loops, runs = counts.get("n") or timer.autorange()[0], counts.get("r") or 7
        times = [total / loops for total in timer.repeat(runs, loops)]
        mean = sum(times) / runs
        spread = (sum((each - mean) ** 2 for each in times) / runs) ** 0.5
        print(f"{duration(mean)} ± {duration(spread)} per loop (mean ± std. dev. of {runs} runs, {loops:,} loops each)")

    def cell_script(self, line: str, cell: str) -> None:
        argv = shlex.split(self.expand(line))
        # From a file, so that a command in it that reads its input does not eat the rest.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:
            script.write(cell)
            script.flush()
            if status := self.commands.run([*argv, script.name]):
                raise subprocess.CalledProcessError(status, shlex.join(argv))

    def cell_bash(self, _: str, cell: str) -> None:
        self.cell_script("bash", cell)

    def cell_sh(self, _: str, cell: str) -> None:
        self.cell_script("sh", cell)

    def cell_writefile(self, line: str, cell: str) -> None:
        words = shlex.split(self.expand(line))
        paths = [word for word in words if word not in ("-a", "--append")]
        if len(paths) != 1:
            raise UsageError("%%writefile takes one file's name")
        path, append = os.path.expanduser(paths[0]), paths != words
        doing = ("Appending to" if append else "Overwriting") if os.path.exists(path) else "Writing"
        with open(path, "a" if append else "w", encoding="utf-8") as file:
            file.write(cell if cell.endswith("\n") else f"{cell}\n")
        print(doing, path)

    cell_file = cell_writefile

    def cell_capture(self, line: str, cell: str) -> None:
        out, err, shown = io.StringIO(), io.StringIO(), self.notebook.shown
        before = len(shown)

        def show() -> None:
            print(out.getvalue(), end="")
            print(err.getvalue(), end="", file=sys.stderr)

        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                self.notebook.shell.execute(cell)
        finally:
            del shown[before:]
            for name in filter(str.isidentifier, line.split()):
                self.user_ns[name] = types.SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue(), show=show)

    def show_as(self, mime: str, _: str, cell: str) -> None:
        self.notebook.screen.publish({mime: cell, "text/plain": cell})

    cell_html = functools.partialmethod(show_as, "text/html")
    cell_markdown = functools.partialmethod(show_as, "text/markdown")
    cell_latex = functools.partialmethod(show_as, "text/latex")
    cell_svg = functools.partialmethod(show_as, "image/svg+xml")


def split_options(line: str) -> tuple[str, str]:
    options = re.match(r"(?:-[nrp]\s*\d+\s*|-[qo]\s+)*", line)
    end = options.end() if options else 0
    return line[:end], line[end:]


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * pair[0] >= 1), (1e9, "ns"))
    return f"{seconds * scale:.3g} {unit}"
