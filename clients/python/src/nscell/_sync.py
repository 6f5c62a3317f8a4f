"""The blocking client."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _dialogues, _files, _folders, _forward, _snapshots
from ._dialogues import HostPath
from ._drivers import drive, finish
from ._errors import RequestError
from ._files import Entry
from ._loop_thread import tool_loop
from ._processes import Process, Terminal, start_fields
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

    def run(self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]) -> Result:
        """Runs `code`, or `argv`, to its end. A program that fails gives a result, never an exception."""
        fields = self._scope.run_fields(code, language, options)
        return cast(Result, finish(self._pool, _dialogues.run, tool_loop, fields))

    def stream(
        self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]
    ) -> Generator[Output | Result, None, None]:
        """Yields the output as it appears, and last the result. Closing the generator cancels the run."""
        fields = self._scope.run_fields(code, language, options) | {"stream": True}
        return drive(self._pool, _dialogues.run, tool_loop, fields)

    def interact(self, code: str | None = None, language: str = "python", **options: Unpack[RunOptions]) -> Interaction:
        """Starts a run whose input stays open, to write to it and read from it in turn."""
        return Interaction(self._pool, self._scope.run_fields(code, language, options))


class Interaction:
    """A run with open input, from `interact`. Closing it cancels the run. One thread uses it at a time."""

    def __init__(self, pool: Pool, fields: Fields) -> None:
        self._talk = Talk()
        self._steps = drive(pool, self._talk.converse, tool_loop, fields)
        next(self._steps)

    def write(self, data: Data = b"", *, eof: bool = False) -> None:
        """Returns once the program's pipe has taken it; `eof` then ends the input. `BrokenPipeError` if it cannot."""
        self._talk.order_write(data, eof)
        self._talk.check_written(next(self._steps))

    def read(self) -> Output | Result:
        """The next piece of output, and after the last one the result."""
        self._talk.order_read()
        return cast("Output | Result", next(self._steps))

    def wait(self) -> Result:
        """Ends the input and returns the result, which has all of the output."""
        self._talk.order_wait()
        return cast(Result, next(self._steps))

    def close(self) -> None:
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(_Runner):
    """Talks to the daemon at `socket`, else at `NSCELL_SOCKET`, else at `/run/nscell/nscell.sock`, else a private one.

    `socket` may be a gateway's URL, whose key is `key`, else `NSCELL_KEY`.
    It connects when first used, and again after a daemon's restart. Threads and forked processes may share it.
    """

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
    ) -> Generator[Result, None, None]: ...

    @overload
    def map(
        self,
        programs: Iterable[Program],
        language: str = ...,
        *,
        concurrency: int | None = ...,
        return_exceptions: bool,
        **options: Unpack[RunOptions],
    ) -> Generator[Result | RequestError, None, None]: ...

    def map(
        self,
        programs: Iterable[Program],
        language: str = "python",
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
        **options: Unpack[RunOptions],
    ) -> Generator[Result | RequestError, None, None]:
        """Runs many programs at once and yields their results in order, in bounded memory.

        A program is source code, or a mapping of `run`'s arguments. A request that the daemon declines raises its
        `RequestError` when its turn comes, or with `return_exceptions` yields it.
        """
        return drive(
            self._pool, _dialogues.run_many, tool_loop, programs, language, options, concurrency, return_exceptions
        )

    def session(self, **options: Unpack[SessionOptions]) -> Session:
        """Opens a jail that keeps its files and its Python variables from run to run."""
        tools = name_tools(options.get("tools"))
        opened = finish(self._pool, _dialogues.call, "session_open", session_fields(options))
        return self.attach(opened["session"], tools=tools, max_tool_calls=options.get("max_tool_calls"))

    def attach(self, session_id: str, *, tools: Tools | None = None, max_tool_calls: int | None = None) -> Session:
        """The open session that has this id, whichever of this user's processes opened it."""
        return Session(self._pool, session_id, tools, max_tool_calls)

    def snapshots(self) -> list[Snapshot]:
        """Those of this user's tenant, oldest first."""
        return finish(self._pool, _snapshots.list_all)

    def export_snapshot(self, name: str, target: HostPath) -> None:
        """Writes a snapshot and its image as an OCI archive, which another host can load."""
        finish(self._pool, _snapshots.export, name, target)

    def remove_snapshot(self, name: str) -> None:
        """Sessions and snapshots that were made from it keep their files."""
        finish(self._pool, _dialogues.call, "snapshot_remove", {"snapshot": name})

    def info(self, *, versions: bool = True) -> dict[str, Any]:
        """The daemon's runtimes, limits and load. Without `versions` it does not wait for the runtimes to answer."""
        return dict(finish(self._pool, _dialogues.call, "info", {"versions": versions}))

    def close(self) -> None:
        """Closes the connections, which cancels the runs in flight. Sessions stay open."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Interpreter(_Runner):
    """One of a session's interpreters, from `Session.interpreter`. It runs cells in its own language."""

    def __init__(self, pool: Pool, session: Scope, about: Fields) -> None:
        self.name: str = about["interpreter"]
        self.language: str = about["language"]
        self._pool = pool
        self._scope = dataclasses.replace(session, interpreter=self.name, language=self.language)
        self._fields = {"session": session.session, "interpreter": self.name}

    def restart(self) -> None:
        """Cancels its cells and drops its variables."""
        finish(self._pool, _dialogues.call, "interpreter_restart", self._fields)

    def close(self) -> None:
        """Cancels its cells and ends it. The session goes on."""
        finish(self._pool, _dialogues.call, "interpreter_close", self._fields)


class Session(_Runner):
    """A long-lived jail, from `Client.session`. Paths in it are absolute, or relative to `/sandbox`.

    The file methods raise what `open` would: `FileNotFoundError`, `PermissionError` and so on.
    In a system session, `user` is who acts: a name, a uid or `"UID:GID"`.
    """

    def __init__(
        self, pool: Pool, session_id: str, tools: Tools | None = None, max_tool_calls: int | None = None
    ) -> None:
        self.id = session_id
        self._pool = pool
        self._scope = Scope(session_id, name_tools(tools), max_tool_calls)
        self._owner = os.getpid()

    def write(self, path: str, data: Data, *, user: str | None = None) -> None:
        """Creates or replaces a file in the session, and makes its folders."""
        finish(self._pool, _files.write, _files.as_user(self.id, user), path, data)

    def read(self, path: str, *, max_bytes: int | None = None, user: str | None = None) -> bytes:
        """The content of a file in the session. One longer than `max_bytes` is an `OSError` with `EFBIG`."""
        return finish(self._pool, _files.read, _files.as_user(self.id, user), path, max_bytes)

    def upload(self, source: HostPath, path: str | None = None, *, user: str | None = None) -> None:
        """Copies a host file in, a chunk at a time; by default under its own name."""
        finish(self._pool, _files.upload, _files.as_user(self.id, user), source, path)

    def download(self, path: str, target: HostPath, *, max_bytes: int | None = None, user: str | None = None) -> None:
        """Copies a file out, a chunk at a time. `target` is replaced only once all of it has arrived."""
        finish(self._pool, _files.download, _files.as_user(self.id, user), path, target, max_bytes)

    def upload_folder(self, source: HostPath, path: str | None = None, *, user: str | None = None) -> list[str]:
        """Copies a host folder in, by default under its own name. Returns the paths that it had to leave out."""
        return finish(self._pool, _folders.upload, _files.as_user(self.id, user), source, path)

    def download_folder(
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
        return finish(
            self._pool, _folders.download, _files.as_user(self.id, user), path, target, max_bytes, max_entries
        )

    def upload_archive(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        """Unpacks a tar file of the host in a system session's folder, which is made. Root keeps the files' owners."""
        finish(self._pool, _files.upload_archive, _files.as_user(self.id, user), source, path)

    def download_archive(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        """Writes the contents of a system session's folder as a tar file. Do not trust the names and links in that."""
        finish(self._pool, _files.download_archive, _files.as_user(self.id, user), path, target)

    def listdir(self, path: str = ".", *, user: str | None = None) -> list[Entry]:
        """A folder's entries, sorted by name."""
        return finish(self._pool, _files.listdir, _files.as_user(self.id, user), path)

    def stat(self, path: str, *, user: str | None = None) -> Entry:
        """Describes what is at `path`. A link is not followed."""
        return finish(self._pool, _files.stat, _files.as_user(self.id, user), path)

    def mkdir(self, path: str, *, user: str | None = None) -> None:
        """Makes a folder and its parents, unless they exist."""
        finish(self._pool, _files.mkdir, _files.as_user(self.id, user), path)

    def move(self, path: str, to: str, *, user: str | None = None) -> None:
        """Gives a file or folder the path `to`, whose folders are made. A file there is replaced."""
        finish(self._pool, _files.move, _files.as_user(self.id, user), path, to)

    def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        """Removes a file, a link or a folder. A folder that is not empty needs `recursive`."""
        finish(self._pool, _files.remove, _files.as_user(self.id, user), path, recursive)

    def start(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        terminal: Terminal = False,
        user: str | None = None,
    ) -> Process:
        """Starts a program beside the cells, on pipes or on a terminal: `True`, or its `(rows, columns)`."""
        fields = start_fields(self.id, argv, env, cwd, terminal) | {"user": user}
        return Process(self._pool, self.id, finish(self._pool, _dialogues.call, "process_start", fields))

    def processes(self) -> list[Process]:
        """The processes that run or have lately ended, whoever started them. Each reads from the output's start."""
        listed = finish(self._pool, _dialogues.call, "process_list", {"session": self.id})
        return [Process(self._pool, self.id, state) for state in listed["processes"]]

    def interpreter(
        self,
        language: str = "python",
        name: str | None = None,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Interpreter:
        """The interpreter called `name`, by default as its language is. It is opened if the session has none such."""
        fields = interpreter_fields(self.id, language, name, cwd, env)
        return Interpreter(self._pool, self._scope, finish(self._pool, _dialogues.call, "interpreter_open", fields))

    def interpreters(self) -> list[Interpreter]:
        """Those that are open, oldest first. The first is the session's own Python."""
        listed = finish(self._pool, _dialogues.call, "interpreter_list", {"session": self.id})
        return [Interpreter(self._pool, self._scope, about) for about in listed["interpreters"]]

    def snapshot(self, name: str | None = None) -> str:
        """Saves a system session's files at one moment, and returns the name of an environment that has them."""
        saved = finish(self._pool, _dialogues.call, "session_snapshot", {"session": self.id, "name": name})
        return str(saved["snapshot"])

    def fork(self, count: int = 1) -> list[Session]:
        """New system sessions with the present files and the same settings. Processes and variables are not copied."""
        forked = finish(self._pool, _dialogues.call, "session_fork", {"session": self.id, "count": count})
        tools, most = self._scope.tools, self._scope.max_tool_calls
        return [Session(self._pool, each["session"], tools, most) for each in forked["sessions"]]

    def pause(self, *, put_away: PutAway = "never") -> None:
        """Stops every process, and the clocks. `put_away` says when a system session may lose them to free memory."""
        finish(self._pool, _dialogues.call, "session_pause", {"session": self.id, "put_away": put_away})

    def resume(self) -> None:
        """Lets a paused session go on."""
        finish(self._pool, _dialogues.call, "session_resume", {"session": self.id})

    def set_network(self, network: Sequence[str]) -> None:
        """Replaces the session's own list of destinations, and cuts its connections to all others."""
        finish(self._pool, _dialogues.call, "session_update", {"session": self.id, "network": network})

    def forward(self, port: int) -> AbstractContextManager[tuple[str, int]]:
        """Gives a `(host, port)` on this host's loopback that leads to `port` in the session, for this user alone."""
        return _forward.forward(self._pool, self.id, port)

    def close(self) -> None:
        """Ends the session, with its processes and files. One that has already ended is left at that."""
        finish(self._pool, _dialogues.close_session, self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A forked child that leaves the block must not end its parent's session.
        if self._owner == os.getpid():
            self.close()
