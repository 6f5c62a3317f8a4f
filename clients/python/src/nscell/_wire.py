"""Connections to the daemon.

Nothing here blocks. Code that must wait is a generator that yields a `Wait`, and the blocking and the
asynchronous client differ only in how they serve that. A call has a connection to itself, so there is no reader
thread and no lock, and dropping the connection is how a call is cancelled.
"""

from __future__ import annotations

import contextlib
import decimal
import json
import os
import socket
import ssl
import struct
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _gateway, _private
from ._errors import DaemonUnavailable, RequestError
from ._gateway import Gateway
from ._request import Fields, to_json_text

T = TypeVar("T")
# A socket's path, or a gateway's URL.
SocketPath = str | os.PathLike[str] | None
Address = str | Gateway

DEFAULT_SOCKET = "/run/nscell/nscell.sock"
MAX_REQUEST_BYTES = 64 << 20
MAX_IDLE_CONNECTIONS = 16
PAUSE_SECONDS = 0.02
HEADER = struct.Struct(">I")
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@dataclass(frozen=True)
class Wait:
    """Resume when `descriptor` can be read or written, as asked, or `other` is over. Without one, after a pause."""

    descriptor: int | None = None
    writing: bool = False
    reading: bool = True
    other: Wait | None = None

    def descriptors(self) -> Iterator[tuple[int, Wait]]:
        for wait in (self, self.other):
            if wait and wait.descriptor is not None and (wait.reading or wait.writing):
                yield wait.descriptor, wait


Steps = Generator[Wait | T, None, None]


def _usual_socket() -> str:
    return (None if os.path.lexists(DEFAULT_SOCKET) else _private.find_socket()) or DEFAULT_SOCKET


def find_address(named: SocketPath, key: str | None = None) -> Address:
    found = os.fspath(named) if named is not None else os.environ.get("NSCELL_SOCKET") or _usual_socket()
    if not _gateway.is_url(found):
        return found
    return _gateway.parse(found, key if key is not None else os.environ.get("NSCELL_KEY") or None)


def variables_for(address: Address) -> dict[str, str]:
    """Leads the `nscell` command there. A URL may hold a key, and a command's arguments are there for all to see."""
    if isinstance(address, str):
        return {"NSCELL_SOCKET": os.path.abspath(address)}
    return {"NSCELL_SOCKET": f"{address}{address.path}", "NSCELL_KEY": address.key or ""}


def result_of(frame: Fields) -> Any:
    if error := frame.get("error"):
        raise RequestError(error["code"], error["message"])
    return frame["result"]


def _parse(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        # A program may send an integer with more digits than `int` reads.
        return json.loads(body, parse_int=lambda digits: int(decimal.Decimal(digits)))


class Connection:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._owner = os.getpid()
        self._outbox: deque[memoryview] = deque()
        self._inbox = bytearray()
        self._last_id = 0
        self._hung_up = False
        self._unanswered: set[int] = set()
        self.last_frame_bytes = 0
        weakref.finalize(self, self._socket.close)
        _connections.add(self)

    def connect(self) -> Generator[Wait, None, None]:
        if isinstance(self.address, Gateway):
            return self._connect_through(self.address)
        return self._connect_to(self.address)

    def _connect_through(self, gateway: Gateway) -> Generator[Wait, None, None]:
        with contextlib.closing(_gateway.Dialling(gateway)) as dialling:
            yield Wait(dialling.done.fileno())
            link = dialling.take()
        weakref.finalize(self, link.close)
        unused, self._socket = self._socket, link
        unused.close()
        if self._hung_up:
            self.hang_up()

    def _connect_to(self, path: str) -> Generator[Wait, None, None]:
        while True:
            try:
                self._socket.connect(path)
                return
            except BlockingIOError:
                yield Wait()
            except OSError as error:
                advice = (
                    "Join the socket's group (`sudo usermod -aG nscell $USER`) and log in again"
                    if isinstance(error, PermissionError)
                    else "Start a daemon with `sudo nscell serve`, or point NSCELL_SOCKET at a running one"
                )
                cause = error.strerror or error
                raise DaemonUnavailable(f"no nscell daemon answers at {path}: {cause}. {advice}.") from None

    def post(self, op: str, fields: Fields, max_bytes: int = MAX_REQUEST_BYTES) -> int:
        """Queues a request and returns its id. With `attached`, its `data` follows as it is, in a frame of its own."""
        self._last_id += 1
        data = (fields := dict(fields)).pop("data") if fields.get("attached") else None
        body = to_json_text({**fields, "id": self._last_id, "op": op})
        if len(body) > max_bytes:
            message = f"the request is {len(body)} bytes and the most is {max_bytes}; a session takes big files"
            raise RequestError("too_large", message)
        self._outbox.append(memoryview(HEADER.pack(len(body)) + body))
        if data is not None:
            self._outbox.extend(memoryview(part) for part in (HEADER.pack(len(data)), data) if part)
        self._unanswered.add(self._last_id)
        self._flush()
        return self._last_id

    @property
    def backed_up(self) -> bool:
        return bool(self._outbox)

    def receive(self) -> Generator[Wait, None, Fields]:
        """The next frame. Queued requests go out meanwhile, so that neither side waits for the other."""
        while (frame := (yield from self.progress())) is None:
            pass
        return frame

    def ask(self, op: str, fields: Fields) -> Generator[Wait, None, Fields]:
        """The reply to a request, where no other is in flight."""
        self.post(op, fields)
        return (yield from self.receive())

    def progress(self, other: Wait | None = None) -> Generator[Wait, None, Fields | None]:
        """Waits once at most, and returns a frame if one is whole by then. `other` may end the wait too."""
        if (frame := self._take_frame()) is not None:
            return frame
        self._check_open()
        # TLS may hold bytes that the descriptor no longer tells of.
        if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            yield Wait(self._socket.fileno(), self.backed_up, other=other)
        self._flush()
        try:
            data = self._socket.recv(1 << 18)
        except WOULD_BLOCK:
            return None
        except OSError as error:
            raise self._lost(error.strerror) from None
        if not data:
            raise self._lost("it closed the connection")
        self._inbox += data
        return self._take_frame()

    def reusable(self) -> bool:
        """Whether it is this process's own, has nothing in flight, and still has a daemon at its other end."""
        if self._owner != os.getpid() or self._unanswered or self._inbox:
            return False
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, WOULD_BLOCK)
        return False

    def hang_up(self) -> None:
        """Cancels what is in flight. The descriptor stays open, since another thread may be waiting on it."""
        if self._owner == os.getpid():
            self._hung_up = True
            with contextlib.suppress(OSError):
                # A TLS socket's own method would also drop the state that the other thread is using.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()

    def _check_open(self) -> None:
        if self._owner != os.getpid():
            raise self._lost("the call belongs to the process that this one was forked from")

    def _flush(self) -> None:
        flags = 0 if isinstance(self._socket, ssl.SSLSocket) else socket.MSG_NOSIGNAL
        try:
            while self._outbox:
                sent = self._socket.send(self._outbox[0], flags)
                if rest := self._outbox.popleft()[sent:]:
                    self._outbox.appendleft(rest)
        except WOULD_BLOCK:
            pass
        except OSError:
            # Reading tells the cause: the daemon may have said why it hung up.
            self._outbox.clear()

    def _take_frame(self) -> Fields | None:
        if (end := self._end_of_frame(0)) is None:
            return None
        try:
            frame: Fields = _parse(self._inbox[HEADER.size : end])
            request = frame["id"]
        except (ValueError, TypeError, KeyError):
            raise self._lost("its reply is not in nscell's protocol") from None
        if frame.get("attached"):
            start = end + HEADER.size
            if (end := self._end_of_frame(end)) is None:
                return None
            frame["data"] = self._inbox[start:end]
        del self._inbox[:end]
        self.last_frame_bytes = end
        if request is None and "error" in frame:
            result_of(frame)
        if "event" not in frame:
            self._unanswered.discard(request)
        return frame

    def _end_of_frame(self, start: int) -> int | None:
        """None until all of the frame that begins there has come."""
        if len(self._inbox) < start + HEADER.size:
            return None
        end: int = start + HEADER.size + HEADER.unpack_from(self._inbox, start)[0]
        return end if end <= len(self._inbox) else None

    def _lost(self, cause: object) -> DaemonUnavailable:
        return DaemonUnavailable(f"lost the nscell daemon at {self.address}: {cause}")


class Pool:
    """Lends connections. Its containers are changed only by single, atomic operations."""

    def __init__(self, named: SocketPath, key: str | None = None) -> None:
        self._named = named
        self._key = None if key is None else _gateway.check_key(key)
        if _gateway.is_url(named):
            # A wrong URL is an error where it was written.
            find_address(named, key)
        self._idle: deque[Connection] = deque()
        self._lent: set[Connection] = set()

    def __reduce__(self) -> tuple[type[Pool], tuple[SocketPath, str | None]]:
        return Pool, (self._named, self._key)

    def address(self) -> Address:
        return find_address(self._named, self._key)

    def converse(self, dialogue: Callable[..., Steps[T]], *arguments: Any) -> Steps[T]:
        """Holds `dialogue(connection, *arguments)`. If that is abandoned, whatever it had in flight is cancelled."""
        address = self.address()
        idle = self._take_idle(address)
        connection = idle or Connection(address)
        self._lent.add(connection)
        try:
            if idle is None:
                yield from connection.connect()
            yield from dialogue(connection, *arguments)
        finally:
            self._lent.discard(connection)
            if connection.reusable() and len(self._idle) < MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        for connection in self._lent.copy():
            connection.hang_up()
        self._take_idle(None)

    def _take_idle(self, address: Address | None) -> Connection | None:
        """An idle connection to `address`. Those that are of no use on the way to it are closed."""
        with contextlib.suppress(IndexError):
            while True:
                connection = self._idle.pop()
                if connection.address == address and connection.reusable():
                    return connection
                connection.close()
        return None


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_inherited() -> None:
    # A child that kept its copies would keep the parent's runs alive after the parent's death.
    for connection in list(_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
