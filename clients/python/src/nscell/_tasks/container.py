"""One service while it runs."""

import asyncio
import contextlib
import posixpath
import tarfile
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._async import AsyncSession
from .._dialogues import call
from .._drivers import finish_async
from .._errors import Error
from .._processes import AsyncProcess, ProcessState, start_fields
from .._wire import Pool
from .compose import Service

ROOT = "0"
# A session ends this long after its harness has gone. While the harness lives, one of its requests is always waiting.
IDLE_SECONDS = 60
_RESTART_PAUSE = 0.5
_SHOWN_CHARACTERS = 2000


class ServiceFailed(Error):
    """A service did not start, or did not become healthy."""


def exit_code(state: ProcessState) -> int:
    if state.status is None:
        raise Error(state.message or "the daemon has lost the process")
    return state.exit_code if state.exit_code is not None else 128 + (state.signal or 9)


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    return entry


class Container:
    def __init__(self, pool: Pool, service: Service, config: Mapping[str, Any], session: AsyncSession) -> None:
        self.service, self.session = service, session
        self._pool, self._config = pool, config
        self._main: AsyncProcess | None = None
        self._keeping: asyncio.Task[Any] = asyncio.create_task(self._keep_until_started())

    async def _keep_until_started(self) -> None:
        with contextlib.suppress(Error):
            while True:
                await asyncio.sleep(IDLE_SECONDS / 6)
                await self.session.processes()

    def _argv(self) -> list[str]:
        entrypoint, command = self.service.entrypoint, self.service.command
        if entrypoint is None:
            entrypoint, command = self._config["Entrypoint"], self._config["Cmd"] if command is None else command
        return [*(entrypoint or ()), *(command or ())]

    async def spawn(
        self, argv: list[str], env: Mapping[str, str] | None, cwd: str | None, user: str | None
    ) -> AsyncProcess:
        """Starts a program without input. None of its output is dropped, however slowly that is read."""
        fields = start_fields(self.session.id, argv, env, cwd, False) | {"user": user, "lossless": True}
        process = AsyncProcess(
            self._pool, self.session.id, await finish_async(self._pool, call, "process_start", fields)
        )
        await process.write(eof=True)
        return process

    async def denied(self) -> list[str]:
        """What the network has denied its programs since the last one started."""
        listed = await finish_async(self._pool, call, "session_list", {"session": self.session.id})
        return [name for session in listed["sessions"] for name in session.get("denied", ())]

    async def copy_in(self, source: Path, target: str) -> None:
        """A folder's contents go into `target`, and a file becomes it. Modes, times and links are kept."""
        source = source.resolve(strict=True)
        folder, name = (target, ".") if source.is_dir() else posixpath.split(target)

        def pack(path: str) -> None:
            with tarfile.open(path, "w") as archive:
                archive.add(source, name, filter=_owned_by_root)

        with tempfile.NamedTemporaryFile(prefix="nscell-") as file:
            await asyncio.to_thread(pack, file.name)
            await self.session.upload_archive(file.name, posixpath.join("/", folder), user=ROOT)

    async def start(self) -> None:
        for folder in [*self.service.folders, *self._config["Volumes"]]:
            await self.session.mkdir(folder, user=ROOT)
        for source, target in self.service.copies:
            with contextlib.suppress(OSError):
                # A mount would hide what the image has there.
                await self.session.remove(target, recursive=True, user=ROOT)
            await self.copy_in(source, target)
        if not self._argv():
            raise ServiceFailed(f"the service {self.service.name} has no command, and nor has its image")
        await self._start_main()
        self._keeping.cancel()
        self._keeping = asyncio.create_task(self._follow())

    async def _start_main(self) -> None:
        self._main = await self.session.start(self._argv(), terminal=self.service.has_terminal)
        if not (self.service.has_terminal or self.service.has_input):
            await self._main.write(eof=True)

    async def _follow(self) -> tuple[int, str]:
        """Ends the container with its program. Returns the exit code, and the last of the output."""
        try:
            while self._main:
                code = exit_code(await self._main.wait())
                if self.service.restart == "no" or (code == 0 and self.service.restart.startswith("on-failure")):
                    output = await self._main.read(0)
                    await self.session.close()
                    return code, output[-_SHOWN_CHARACTERS:]
                await asyncio.sleep(_RESTART_PAUSE)
                await self._start_main()
        except Error as error:
            return 255, str(error)
        return 0, ""

    async def until_completed(self) -> None:
        code, output = await asyncio.shield(self._keeping)
        if code:
            raise ServiceFailed(f"the service {self.service.name} has exited with code {code}:\n{output}")

    async def until_healthy(self) -> None:
        """By Docker's rules for failures. A service that comes up sooner than its interval is found sooner."""
        check = (self._config["Healthcheck"] or {}) | self.service.health
        kind, *words = check.get("Test") or ["NONE"]
        interval, timeout, grace = (
            (check.get(key) or usual * 1e9) / 1e9
            for key, usual in [("Interval", 30), ("Timeout", 30), ("StartPeriod", 0)]
        )
        started, pause, output = time.monotonic(), 0.05, ""
        next_verdict, failures = started + grace + interval, 0
        while kind != "NONE" and not self._keeping.done():
            argv = words if kind == "CMD" else ["/bin/sh", "-c", " ".join(words)]
            with contextlib.suppress(Error):
                result = await self.session.run(argv=argv, timeout=min(timeout, 600), outputs=[])
                if result.ok:
                    return
                output = f"{argv}: {result.message}\n{(result.stdout + result.stderr)[-_SHOWN_CHARACTERS:]}"
            if time.monotonic() >= next_verdict:
                next_verdict, failures = time.monotonic() + interval, failures + 1
            if failures >= (check.get("Retries") or 3):
                raise ServiceFailed(f"the service {self.service.name} is unhealthy:\n{output}")
            await asyncio.sleep(pause := min(pause * 1.5, interval, 2))
        if self._keeping.done():
            await self.until_completed()

    async def close(self) -> None:
        self._keeping.cancel()
        await self.session.close()
