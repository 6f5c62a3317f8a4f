"""The asyncio client. Each method does what its namesake in `_sync` does."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _dialogues, _files, _folders, _forward, _snapshots
from ._dialogues import HostPath
from ._drivers import drive_async, finish_async
from ._errors import RequestError
from ._files import Entry
from ._processes import AsyncProcess, Terminal, start_fields
from ._request import (
    Data,
    Fields,
    Program,
    PutAway,
    RunOptions,
    Scope,
    SessionOptions,
    Tools,
    interpreter_fields,
    name_tools,
    session_fields,
)
from ._result import Output, Result
from ._snapshots import Snapshot
from ._talk import Talk
from ._wire import Pool, SocketPath

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _Runner:
    _pool: Pool
    _scope: Scope

    async def run(self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]) -> Result:
        """Runs `code`, or `argv`, to its end. Cancelling the task cancels the run."""
        fields = self._scope.run_fields(code, language, options)
        return cast(Result, await finish_async(self._pool, _dialogues.run, asyncio.get_running_loop, fields))

    def stream(
        self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Output | Result, None]:
        """Yields the output as it appears, and last the result. Closing the generator cancels the run."""
        fields = self._scope.run_fields(code, language, options) | {"stream": True}
        return drive_async(self._pool, _dialogues.run, asyncio.get_running_loop, fields)

    def interact(
        self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]
    ) -> AsyncInteraction:
        """A run whose input stays open: `async with client.interact(code) as run`."""
        return AsyncInteraction(self._pool, self._scope.run_fields(code, language, options))


class AsyncInteraction:
    """`Interaction` for asyncio. The run starts when the block is entered. One task uses it at a time."""

    def __init__(self, pool: Pool, fields: Fields) -> None:
        self._talk = Talk()
        self._steps = drive_async(pool, self._talk.converse, asyncio.get_running_loop, fields)

    async def write(self, data: Data = b"", *, eof: bool = False) -> None:
        """Returns once the program's pipe has taken it; `eof` then ends the input."""
        self._talk.order_write(data, eof)
        self._talk.check_written(await anext(self._steps))

    async def read(self) -> Output | Result:
        """The next piece of output, and after the last one the result."""
        self._talk.order_read()
        return cast("Output | Result", await anext(self._steps))

    async def wait(self) -> Result:
        """Ends the input and returns the result, which has all of the output."""
        self._talk.order_wait()
        return cast(Result, await anext(self._steps))

    async def __aenter__(self) -> Self:
        await anext(self._steps)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._steps.aclose()


class AsyncClient(_Runner):
    """`Client` for asyncio. It is tied to no event loop, so one instance may serve several."""

    def __init__(self, socket: SocketPath = None, *, key: str | None = None) -> None:
        self._pool = Pool(socket, key)
        self._scope = Scope()

    @overload
    def map(
        self,
        programs: Iterable[Program],
        language: str = ...,
        *,
        concurrency: int | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Result, None]: ...

    @overload
    def map(
        self,
        programs: Iterable[Program],
        language: str = ...,
        *,
        concurrency: int | None = ...,
        return_exceptions: bool,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Result | RequestError, None]: ...

    def map(
        self,
        programs: Iterable[Program],
        language: str = "python",
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Result | RequestError, None]:
        """As `Client.map`, for `async for`."""
        return drive_async(
            self._pool,
            _dialogues.run_many,
            asyncio.get_running_loop,
            programs,
            language,
            options,
            concurrency,
            return_exceptions,
        )

    def session(self, **options: Unpack[SessionOptions]) -> _Opening:
        """Opens a session: `async with client.session() as session`, or `await client.session()`."""
        return _Opening(self._pool, options)

    def attach(self, session_id: str, *, tools: Tools | None = None, max_tool_calls: int | None = None) -> AsyncSession:
        """The open session that has this id."""
        return AsyncSession(self._pool, session_id, tools, max_tool_calls)

    async def snapshots(self) -> list[Snapshot]:
        """Those of this user's tenant, oldest first."""
        return await finish_async(self._pool, _snapshots.list_all)

    async def export_snapshot(self, name: str, target: HostPath) -> None:
        """Writes a snapshot and its image as an OCI archive, which another host can load."""
        await finish_async(self._pool, _snapshots.export, name, target)

    async def remove_snapshot(self, name: str) -> None:
        """Sessions and snapshots that were made from it keep their files."""
        await finish_async(self._pool, _dialogues.call, "snapshot_remove", {"snapshot": name})

    async def info(self, *, versions: bool = True) -> dict[str, Any]:
        """The daemon's runtimes, limits and load."""
        return dict(await finish_async(self._pool, _dialogues.call, "info", {"versions": versions}))

    async def close(self) -> None:
        """Closes the connections, which cancels the runs in flight. Sessions stay open."""
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncInterpreter(_Runner):
    """`Interpreter` for asyncio, from `AsyncSession.interpreter`."""

    def __init__(self, pool: Pool, session: Scope, about: Fields) -> None:
        self.name: str = about["interpreter"]
        self.language: str = about["language"]
        self._pool = pool
        self._scope = dataclasses.replace(session, interpreter=self.name, language=self.language)
        self._fields = {"session": session.session, "interpreter": self.name}

    async def restart(self) -> None:
        """Cancels its cells and drops its variables."""
        await finish_async(self._pool, _dialogues.call, "interpreter_restart", self._fields)

    async def close(self) -> None:
        """Cancels its cells and ends it. The session goes on."""
        await finish_async(self._pool, _dialogues.call, "interpreter_close", self._fields)


class AsyncSession(_Runner):
    """`Session` for asyncio, from `AsyncClient.session`."""

    def __init__(
        self, pool: Pool, session_id: str, tools: Tools | None = None, max_tool_calls: int | None = None
    ) -> None:
        self.id = session_id
        self._pool = pool
        self._scope = Scope(session_id, name_tools(tools), max_tool_calls)
        self._owner = os.getpid()

    async def write(self, path: str, data: Data, *, user: str | None = None) -> None:
        """Creates or replaces a file in the session, and makes its folders."""
        await finish_async(self._pool, _files.write, _files.as_user(self.id, user), path, data)

    async def read(self, path: str, *, max_bytes: int | None = None, user: str | None = None) -> bytes:
        """The content of a file in the session."""
        return await finish_async(self._pool, _files.read, _files.as_user(self.id, user), path, max_bytes)

    async def upload(self, source: HostPath, path: str | None = None, *, user: str | None = None) -> None:
        """Copies a host file in, a chunk at a time; by default under its own name."""
        await finish_async(self._pool, _files.upload, _files.as_user(self.id, user), source, path)

    async def download(
        self, path: str, target: HostPath, *, max_bytes: int | None = None, user: str | None = None
    ) -> None:
        """Copies a file out, a chunk at a time. `target` is replaced only once all of it has arrived."""
        await finish_async(self._pool, _files.download, _files.as_user(self.id, user), path, target, max_bytes)

    async def upload_folder(self, source: HostPath, path: str | None = None, *, user: str | None = None) -> list[str]:
        """Copies a host folder in, by default under its own name. Returns the paths that it had to leave out."""
        return await finish_async(self._pool, _folders.upload, _files.as_user(self.id, user), source, path)

    async def download_folder(
        self,
        path: str,
        target: HostPath,
        *,
        max_bytes: int = _folders.MAX_BYTES,
        max_entries: int = _folders.MAX_ENTRIES,
        user: str | None = None,
    ) -> list[str]:
        """Copies a folder out, as the new or empty folder `target`. Beyond a bound, it is an `OSError` with `EFBIG`.

        Returns the paths that it left out, such as links that could lead out of `target`.
        """
        return await finish_async(
            self._pool, _folders.download, _files.as_user(self.id, user), path, target, max_bytes, max_entries
        )

    async def upload_archive(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        """Unpacks a tar file of the host in a system session's folder, which is made. Root keeps the files' owners."""
        await finish_async(self._pool, _files.upload_archive, _files.as_user(self.id, user), source, path)

    async def download_archive(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        """Writes the contents of a system session's folder as a tar file. Do not trust the names and links in that."""
        await finish_async(self._pool, _files.download_archive, _files.as_user(self.id, user), path, target)

    async def listdir(self, path: str = ".", *, user: str | None = None) -> list[Entry]:
        """A folder's entries, sorted by name."""
        return await finish_async(self._pool, _files.listdir, _files.as_user(self.id, user), path)

    async def stat(self, path: str, *, user: str | None = None) -> Entry:
        """Describes what is at `path`. A link is not followed."""
        return await finish_async(self._pool, _files.stat, _files.as_user(self.id, user), path)

    async def mkdir(self, path: str, *, user: str | None = None) -> None:
        """Makes a folder and its parents, unless they exist."""
        await finish_async(self._pool, _files.mkdir, _files.as_user(self.id, user), path)

    async def move(self, path: str, to: str, *, user: str | None = None) -> None:
        """Gives a file or folder the path `to`, whose folders are made. A file there is replaced."""
        await finish_async(self._pool, _files.move, _files.as_user(self.id, user), path, to)

    async def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        """Removes a file, a link or a folder. A folder that is not empty needs `recursive`."""
        await finish_async(self._pool, _files.remove, _files.as_user(self.id, user), path, recursive)

    async def start(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        terminal: Terminal = False,
        user: str | None = None,
    ) -> AsyncProcess:
        """Starts a program beside the cells, on pipes or on a terminal: `True`, or its `(rows, columns)`."""
        fields = start_fields(self.id, argv, env, cwd, terminal) | {"user": user}
        return AsyncProcess(
            self._pool, self.id, await finish_async(self._pool, _dialogues.call, "process_start", fields)
        )

    async def processes(self) -> list[AsyncProcess]:
        """The processes that run or have lately ended, whoever started them. Each reads from the output's start."""
        listed = await finish_async(self._pool, _dialogues.call, "process_list", {"session": self.id})
        return [AsyncProcess(self._pool, self.id, state) for state in listed["processes"]]

    async def interpreter(
        self,
        language: str = "python",
        name: str | None = None,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> AsyncInterpreter:
        """The interpreter called `name`, by default as its language is. It is opened if the session has none such."""
        fields = interpreter_fields(self.id, language, name, cwd, env)
        return AsyncInterpreter(
            self._pool, self._scope, await finish_async(self._pool, _dialogues.call, "interpreter_open", fields)
        )

    async def interpreters(self) -> list[AsyncInterpreter]:
        """Those that are open, oldest first. The first is the session's own Python."""
        listed = await finish_async(self._pool, _dialogues.call, "interpreter_list", {"session": self.id})
        return [AsyncInterpreter(self._pool, self._scope, about) for about in listed["interpreters"]]

    async def snapshot(self, name: str | None = None) -> str:
        """Saves a system session's files at one moment, and returns the name of an environment that has them."""
        saved = await finish_async(self._pool, _dialogues.call, "session_snapshot", {"session": self.id, "name": name})
        return str(saved["snapshot"])

    async def fork(self, count: int = 1) -> list[AsyncSession]:
        """New system sessions with the present files and the same settings. Processes and variables are not copied."""
        forked = await finish_async(self._pool, _dialogues.call, "session_fork", {"session": self.id, "count": count})
        tools, most = self._scope.tools, self._scope.max_tool_calls
        return [AsyncSession(self._pool, each["session"], tools, most) for each in forked["sessions"]]

    async def pause(self, *, put_away: PutAway = "never") -> None:
        """Stops every process, and the clocks. `put_away` says when a system session may lose them to free memory."""
        await finish_async(self._pool, _dialogues.call, "session_pause", {"session": self.id, "put_away": put_away})

    async def resume(self) -> None:
        """Lets a paused session go on."""
        await finish_async(self._pool, _dialogues.call, "session_resume", {"session": self.id})

    async def set_network(self, network: Sequence[str]) -> None:
        """Replaces the session's own list of destinations, and cuts its connections to all others."""
        await finish_async(self._pool, _dialogues.call, "session_update", {"session": self.id, "network": network})

    def forward(self, port: int) -> AbstractAsyncContextManager[tuple[str, int]]:
        """Gives a `(host, port)` on this host's loopback that leads to `port` in the session, for this user alone."""
        return _forward.forward_async(self._pool, self.id, port)

    async def close(self) -> None:
        """Ends the session, with its processes and files, even if the task is cancelled meanwhile."""
        await asyncio.shield(finish_async(self._pool, _dialogues.close_session, self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owner == os.getpid():
            await self.close()


class _Opening:
    """A session that opens when it is awaited or entered."""

    def __init__(self, pool: Pool, options: SessionOptions) -> None:
        self._pool = pool
        self._fields = session_fields(options)
        self._tools = name_tools(options.get("tools"))
        self._max_tool_calls = options.get("max_tool_calls")

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSession:
        opened = await finish_async(self._pool, _dialogues.call, "session_open", self._fields)
        self._session = AsyncSession(self._pool, opened["session"], self._tools, self._max_tool_calls)
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.__aexit__()
