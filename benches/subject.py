"""A daemon to measure: starting it, loading it, and reading what its processes cost."""

import json
import os
import selectors
import socket
import struct
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def frame(op: str = "run", **fields: Any) -> bytes:
    body = json.dumps({"id": 1, "op": op, **fields}).encode()
    return struct.pack(">I", len(body)) + body


def receive_frame(connection: socket.socket) -> Json:
    (length,) = struct.unpack(">I", connection.recv(4, socket.MSG_WAITALL))
    message: Json = json.loads(connection.recv(length, socket.MSG_WAITALL))
    return message


def receive(connection: socket.socket) -> Json:
    """One reply's result. A run must have succeeded."""
    reply = receive_frame(connection)
    result: Json = reply.get("result", {"status": "no result"})
    if result.get("status", "ok") != "ok":
        raise RuntimeError(f"{reply!r:.1000}")
    return result


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    return connection


def run_all(requests: Iterable[bytes], connections: list[socket.socket]) -> float:
    """Seconds until the last reply, with one request at a time on each connection. It closes them."""
    pending, start = iter(requests), time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for connection, first in zip(connections, pending, strict=False):
            connection.sendall(first)
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                receive(key.data)
                if request := next(pending, None):
                    key.data.sendall(request)
                else:
                    selector.unregister(key.data)
    for connection in connections:
        connection.close()
    return time.perf_counter() - start


class Subject:
    def __init__(self, binary: Path, folder: Path, config: str = "") -> None:
        folder.mkdir()
        self.binary, self.socket = binary, folder / "socket"
        (folder / "config.toml").write_text(config)
        command = [str(binary), "serve", "--socket", str(self.socket), "--config", str(folder / "config.toml")]
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        while not self.socket.exists():
            if self.process.poll() is not None:
                raise RuntimeError((folder / "log").read_text())
            time.sleep(0.05)
        time.sleep(0.05)
        self.connection = connect(self.socket)

    def __enter__(self) -> "Subject":
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self.process.terminate()
        self.process.wait()

    def call(self, request: bytes) -> Json:
        self.connection.sendall(request)
        return receive(self.connection)

    def time_call(self, request: bytes) -> float:
        start = time.perf_counter()
        self.call(request)
        return time.perf_counter() - start

    def info(self) -> Json:
        return self.call(frame("info", versions=False))

    def run_all(self, requests: Iterable[bytes], clients: int) -> float:
        """Seconds for `clients` connections, one request at a time each, until the last jail is torn down."""
        start = time.perf_counter()
        run_all(requests, [connect(self.socket) for _ in range(clients)])
        # A run's memory stays reserved until its jail is gone.
        while self.info()["load"]["memory_reserved_mb"]:
            time.sleep(0.001)
        return time.perf_counter() - start

    def processes(self) -> dict[str, list[int]]:
        """The daemon's processes by role. Only meaningful while nothing runs."""
        roles: dict[str, list[int]] = {"server": [self.process.pid], "keeper": list(children(self.process.pid))}
        roles["spawner"] = [pid for keeper in roles["keeper"] for pid in children(keeper)]
        roles |= {"zygote": [], "jail": []}
        for spawner in roles["spawner"]:
            for pid in children(spawner):
                in_jail = os.readlink(f"/proc/{pid}/ns/pid") != os.readlink(f"/proc/{spawner}/ns/pid")
                roles["jail" if in_jail else "zygote"].append(pid)
                roles["jail"] += children(pid)
        return roles


def children(pid: int) -> Iterator[int]:
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        yield from map(int, listing.read_text().split())


def cpu_seconds(pids: Iterable[int]) -> float:
    """The processes' own CPU time, without their children's."""
    stats = (stat for pid in pids for stat in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9


def pss_mb(pids: Iterable[int]) -> float:
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6
