"""What a node does for an eval: its own binary grades a chunk, or scores all the results."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._errors import Error
from .._private import find_binary
from .._sync import Client
from .._wire import SocketPath, find_address, variables_for
from ._samples import Chunk
from ._spread import NodeUnfit, Unfinished

OUTSIDE_DATES = "has no samples in it, or none within the dates"


@dataclass(frozen=True)
class Grading:
    samples_name: str
    problems: list[tuple[str, bytes]]
    flags: list[str]
    socket: SocketPath
    key: str | None = field(repr=False)


@dataclass(frozen=True)
class Done:
    """What `nscell eval` printed and wrote. If it failed, `cause` says why."""

    summary: dict[str, Any]
    written: bytes | None
    cause: str = ""


def _eval(
    grading: Grading, samples: bytes, flags: list[str], earlier: bytes = b"", variables: dict[str, str] | None = None
) -> Done:
    """Runs it in a scratch folder, where `flags` may name the file `out`."""
    # Files keep their names, so that an error points into the user's own file.
    files = {f"samples/{grading.samples_name}": samples}
    files |= {f"{number}/{name}": data for number, (name, data) in enumerate(grading.problems)}
    samples_name, *problems = files
    command = [find_binary() or "nscell", "eval", samples_name, "--json", *grading.flags, *flags]
    command += [f"--problems={name}" for name in problems]
    with tempfile.TemporaryDirectory(prefix="nscell-ray-") as scratch:
        for name, data in files.items():
            Path(scratch, name).parent.mkdir()
            Path(scratch, name).write_bytes(data)
        out = Path(scratch, "out")
        if earlier:
            out.write_bytes(earlier)
        try:
            env = os.environ | (variables or {})
            done = subprocess.run(
                command, cwd=scratch, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
        except OSError as error:
            raise NodeUnfit(f"cannot start nscell ({error}); put it on PATH or in NSCELL_BIN") from None
        if done.returncode < 0:
            raise NodeUnfit(f"nscell ended with signal {-done.returncode}")
        cause = done.stderr.strip().rpartition("\nnscell: ")[2].removeprefix("nscell: ").removeprefix("samples/")
        return Done(
            json.loads(done.stdout or "{}"),
            out.read_bytes() if out.exists() else None,
            (cause or f"exit code {done.returncode}") if done.returncode else "",
        )


def grade(chunk: Chunk, grading: Grading) -> Done:
    variables = variables_for(find_address(grading.socket, grading.key))
    with Client(variables["NSCELL_SOCKET"], key=variables.get("NSCELL_KEY") or None) as client:
        client.info(versions=False)
        flags = ["-o", "out", *["--resume"] * bool(chunk.earlier)]
        done = _eval(grading, chunk.text(), flags, b"".join(chunk.earlier), variables)
        if not done.cause:
            return done
        client.info(versions=False)
    if done.summary:
        # This node may lack a runtime or a package that another has.
        raise Unfinished(done)
    if done.cause.endswith(OUTSIDE_DATES) and not chunk.earlier:
        return Done({}, b"")
    # Bad input is refused before there is a results file; after that, the failure is this node's.
    if done.written is not None and "cannot resume" not in done.cause:
        raise NodeUnfit(done.cause)
    raise Error(done.cause)


def score(results: tuple[bytes, bool], grading: Grading) -> Done:
    lines, export = results
    done = _eval(grading, lines, ["--score-only", *["--export=out"] * export])
    if not done.summary:
        raise Error(done.cause)
    return done
