"""The dialogues about a session's single files."""

import contextlib
import dataclasses
import errno
import io
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ._dialogues import CHUNK_BYTES, HostPath
from ._request import Data, Fields, to_bytes
from ._wire import Connection, Steps, Wait, result_of

# What each file operation says of its session: the id, and the user to act as.
SessionFields = Mapping[str, str | None]


def as_user(session: str, user: str | None) -> SessionFields:
    return {"session": session, "user": user}


@dataclasses.dataclass(frozen=True)
class Entry:
    """Something in a session's file system. The program chose `name` and `target`: do not trust them on the host."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified_ms: int
    target: str | None = None
    owner: str = ""
    group: str = ""


def _parse_entry(entry: Fields) -> Entry:
    return Entry(**{field.name: entry[field.name] for field in dataclasses.fields(Entry) if field.name in entry})


def file_result(reply: Fields, path: str, other_path: str | None = None) -> Any:
    if number := getattr(errno, reply.get("error", {}).get("errno") or "", None):
        cause = os.strerror(number)
        if reply["error"]["code"] == "too_large":
            # The daemon's message ends with the limit that was reached.
            cause += f" ({reply['error']['message'].rpartition(': ')[2]})"
        raise OSError(number, cause, path, None, other_path)
    return result_of(reply)


def _ask(
    connection: Connection, op: str, session: SessionFields, path: str, **fields: Any
) -> Generator[Wait, None, Any]:
    reply = yield from connection.ask(op, {**session, "path": path, **fields})
    return file_result(reply, path, fields.get("to"))


def entry_at(connection: Connection, session: SessionFields, path: str) -> Generator[Wait, None, Entry]:
    return _parse_entry((yield from _ask(connection, "file_stat", session, path)))


def entries_in(connection: Connection, session: SessionFields, path: str) -> Generator[Wait, None, list[Entry]]:
    return [_parse_entry(entry) for entry in (yield from _ask(connection, "file_list", session, path))["entries"]]


def stat(connection: Connection, session: SessionFields, path: str) -> Steps[Entry]:
    yield (yield from entry_at(connection, session, path))


def listdir(connection: Connection, session: SessionFields, path: str) -> Steps[list[Entry]]:
    yield (yield from entries_in(connection, session, path))


def move(connection: Connection, session: SessionFields, path: str, to: str) -> Steps[object]:
    yield (yield from _ask(connection, "file_move", session, path, to=to))


def remove(connection: Connection, session: SessionFields, path: str, recursive: bool) -> Steps[object]:
    yield (yield from _ask(connection, "file_remove", session, path, recursive=recursive))


def mkdir(connection: Connection, session: SessionFields, path: str) -> Steps[object]:
    yield (yield from _ask(connection, "folder_make", session, path))


def chunks_of(source: BinaryIO) -> Iterator[Fields]:
    """The `offset` and `data` of each write. An empty file has one too."""
    offset = 0
    while (chunk := source.read(CHUNK_BYTES)) or offset == 0:
        yield {"offset": offset, "data": chunk, "attached": True}
        if not chunk:
            return
        offset += len(chunk)


def _write_chunks(connection: Connection, session: SessionFields, path: str, source: BinaryIO) -> Steps[None]:
    for chunk in chunks_of(source):
        yield from _ask(connection, "file_write", session, path, **chunk)
    yield None


def read_chunks(
    connection: Connection, session: SessionFields, path: str, keep: Callable[[bytes], object], max_bytes: int | None
) -> Generator[Wait, None, None]:
    offset = 0
    while True:
        fields = {**session, "path": path, "offset": offset, "length": CHUNK_BYTES, "attach": True}
        frame = yield from connection.ask("file_read", fields)
        data = frame.get("data", b"")
        chunk = file_result((yield from connection.receive()) if "event" in frame else frame, path)
        offset += len(data)
        if max_bytes is not None and max(offset, chunk["size"]) > max_bytes:
            raise OSError(errno.EFBIG, f"File is larger than {max_bytes} bytes", path)
        keep(data)
        if chunk["eof"] or not data:
            return


def write(connection: Connection, session: SessionFields, path: str, data: Data) -> Steps[None]:
    yield from _write_chunks(connection, session, path, io.BytesIO(to_bytes(data)))


def upload(connection: Connection, session: SessionFields, source: HostPath, path: str | None) -> Steps[None]:
    with open(source, "rb") as file:
        yield from _write_chunks(connection, session, Path(source).name if path is None else path, file)


def read(connection: Connection, session: SessionFields, path: str, max_bytes: int | None) -> Steps[bytes]:
    content = io.BytesIO()
    yield from read_chunks(connection, session, path, content.write, max_bytes)
    yield content.getvalue()


@contextlib.contextmanager
def replacing(target: HostPath) -> Iterator[BinaryIO]:
    """A file to write to. If that fails, `target` stays as it was."""
    target = Path(target).resolve()
    if target.exists() and not target.is_file():
        with target.open("wb") as device:
            yield device
        return
    partial = target.with_name(f".nscell-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def download(
    connection: Connection, session: SessionFields, path: str, target: HostPath, max_bytes: int | None
) -> Steps[None]:
    with replacing(target) as file:
        yield from read_chunks(connection, session, path, file.write, max_bytes)
    yield None


def receive_archive(connection: Connection, op: str, fields: Fields, target: HostPath) -> Steps[None]:
    with replacing(target) as file:
        frame = yield from connection.ask(op, fields)
        while "event" in frame:
            file.write(frame["data"])
            frame = yield from connection.receive()
        file_result(frame, fields.get("path", ""))
    yield None


def download_archive(connection: Connection, session: SessionFields, path: str, target: HostPath) -> Steps[None]:
    return receive_archive(connection, "archive_read", {**session, "path": path, "name": "", "follow": True}, target)


def upload_archive(connection: Connection, session: SessionFields, source: HostPath, path: str) -> Steps[None]:
    with open(source, "rb") as file:
        request = connection.post("archive_write", {**session, "path": path, "make_folders": True})
        replies: dict[int, Fields] = {}
        while request not in replies:
            chunk = file.read(CHUNK_BYTES)
            sent = connection.post("stdin", {"target": request, "data": chunk, "attached": True, "eof": not chunk})
            while sent not in replies or (not chunk and request not in replies):
                reply = yield from connection.receive()
                replies[reply["id"]] = reply
    file_result(replies[request], path)
    yield None
