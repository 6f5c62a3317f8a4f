"""A daemon under test, and a bare client of its wire protocol that shares no code with ours."""

import json
import os
import re
import signal
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
NSCELL = os.environ.get("NSCELL_BIN", str(REPO / "target/debug/nscell"))
# A service file. With it, systemd starts each daemon of ours, with all of that unit's settings.
UNIT = os.environ.get("NSCELL_TEST_UNIT")
# An environment for every run, to try the same tests on another Python.
ENVIRONMENT = os.environ.get("NSCELL_TEST_ENVIRONMENT")
# Only ever an upper bound on a hang, never a measurement.
PATIENCE = 120
# Files in memory take a user's extended attributes from this version of Linux on.
HAS_FILE_METADATA = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def nscell(*args, env=None, **options):
    """Runs the binary to its end, with text in and out unless told otherwise."""
    options.setdefault("text", True)
    options.setdefault("timeout", 5 * PATIENCE)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    inherited = {name: value for name, value in os.environ.items() if name != "NSCELL_SOCKET"}
    return subprocess.run([NSCELL, *map(str, args)], capture_output=True, env=inherited | (env or {}), **options)


class Connection:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(PATIENCE)
        self.reader = self.socket.makefile("rb")

    def send_bytes(self, body):
        self.socket.sendall(struct.pack(">I", len(body)) + body)

    def send(self, id, op="run", **fields):
        if ENVIRONMENT and op in ("run", "session_open"):
            fields.setdefault("environment", ENVIRONMENT)
        self.send_bytes(json.dumps({"id": id, "op": op, **fields}).encode())

    def receive(self):
        header = self.reader.read(4)
        if len(header) < 4:
            raise ConnectionError("the daemon closed the connection")
        frame = json.loads(self.reader.read(struct.unpack(">I", header)[0]))
        if frame.get("attached"):
            frame["data"] = self.reader.read(struct.unpack(">I", self.reader.read(4))[0])
        return frame

    def call(self, op="run", **fields):
        self.send(1, op, **fields)
        return self.receive()

    def close(self):
        self.reader.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Endpoint:
    """A daemon that is listening, whoever started it."""

    def __init__(self, path):
        self.socket = Path(path)

    def connect(self):
        return Connection(self.socket)

    def call(self, op="run", **fields):
        with self.connect() as connection:
            return connection.call(op, **fields)

    def result(self, op="run", **fields):
        reply = self.call(op, **fields)
        assert "result" in reply, reply
        return reply["result"]

    def error(self, op="run", **fields):
        reply = self.call(op, **fields)
        assert "error" in reply, reply
        return reply["error"]

    def run(self, code, language="python", **fields):
        return self.result(language=language, code=code, **fields)

    def load(self):
        return self.result("info", versions=False)["load"]


class Service:
    """A command in a unit like `UNIT`, with as much of Popen as `Daemon` needs."""

    def __init__(self, command, log):
        section = Path(UNIT).read_text().partition("[Service]")[2].partition("\n[")[0]
        ours = ("#", "ExecStart=", "ExecReload=", "Restart=")
        settings = [line for line in section.splitlines() if line and not line.startswith(ours)]
        properties = [f"--property={line}" for line in [*settings, f"StandardError=append:{log}"]]
        self.unit = log.parent.name
        subprocess.run(["systemd-run", "-q", "--collect", f"--unit={self.unit}", *properties, *command], check=True)
        self.pid = int(subprocess.check_output(["systemctl", "show", "--value", "--property=MainPID", self.unit]))

    def poll(self):
        return None if Path(f"/proc/{self.pid}").exists() else 0

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, _):
        wait_until(lambda: self.poll() is not None, "the service has stopped")


class Daemon(Endpoint):
    """A daemon of our own, with `config` as its TOML. `wrapper` is a command that executes it."""

    def __init__(self, config="", wrapper=()):
        self.folder = tempfile.TemporaryDirectory(prefix="nscell-test-", dir="/run/nscell" if UNIT else None)
        folder = Path(self.folder.name)
        folder.chmod(0o755)
        super().__init__(folder / "socket")
        self.config, self.log, self.wrapper = folder / "config.toml", folder / "log", wrapper
        self.config.write_text(config)
        self.start()

    def start(self):
        command = [*self.wrapper, NSCELL, "serve", "--socket", self.socket, "--config", self.config]
        if UNIT:
            self.process = Service([*command, "--user", "nscell"], self.log)
        else:
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(self.answers, "the daemon listens")

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.load()
        except OSError:
            return None

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()
