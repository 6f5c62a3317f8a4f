"""Pulls and builds a service's image. The `nscell` command does the work, as a client of the same daemon."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from .._dialogues import call
from .._drivers import finish_async
from .._errors import logger
from .._private import find_binary
from .._wire import Pool, variables_for
from .compose import Build, TaskRefused

# Told when a wait for room begins, and when it ends.
OnWait = Callable[[bool], None]

_SHOWN_LINES = 40
# Trials of one task build it one after another, so all but the first find it in the cache.
_turns: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


async def _describe(pool: Pool, name: str) -> dict[str, Any] | None:
    listed = await finish_async(pool, call, "snapshot_list", {"snapshot": name, "images": True})
    return next(iter(listed["snapshots"]), None)


async def get(pool: Pool, image: str | Build, on_wait: OnWait) -> dict[str, Any]:
    """The image as the daemon describes it."""
    if isinstance(image, str):
        if found := await _describe(pool, image):
            return found
        what, words = f"pull {image}", ["pull", "--", image]
    else:
        what, words = (
            f"build {image.dockerfile}",
            ["build", f"--dockerfile={image.dockerfile}", f"--context={image.context}"],
        )
        words += [f"--build-arg={name}={value}" for name, value in image.arguments]
        words += [f"--target={image.target}"] * bool(image.target)
    turn = _turns.setdefault((asyncio.get_running_loop(), image), asyncio.Lock())
    on_wait(turn.locked())
    async with turn:
        on_wait(False)
        name = await _carry_out(what, words, variables_for(pool.address()), on_wait)
    if not (found := await _describe(pool, name)):
        raise TaskRefused(f"cannot {what}: the image was removed at once")
    return found


async def _carry_out(what: str, words: list[str], variables: dict[str, str], on_wait: OnWait) -> str:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *(find_binary() or "nscell", "snapshots", *words),
            env=os.environ | variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
        )
    except OSError as error:
        raise TaskRefused(f"cannot {what}: {error}; put nscell on PATH or in NSCELL_BIN") from None
    assert process.stdout and process.stderr
    last: deque[str] = deque(maxlen=_SHOWN_LINES)
    try:
        while data := await process.stderr.read(1 << 16):
            lines = data.decode(errors="replace").splitlines()
            last.extend(line[:1000] for line in lines)
            logger.debug("%s: %s", what, "\n".join(lines))
            on_wait(last[-1].startswith("  waiting: "))
        name = await process.stdout.read()
        if await process.wait():
            raise TaskRefused("\n".join([f"cannot {what}:", *last]))
        return name.decode().strip()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
