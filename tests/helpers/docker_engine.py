"""A daemon and a gateway that serves Docker's API, with small images."""

import contextlib
import io
import os
import subprocess
import tempfile
from pathlib import Path

import docker
from front_ends import Gateway
from harness import PATIENCE, wait_until
from images import archive, busybox
from system_store import SystemDaemon


class Engine(contextlib.ExitStack):
    """`flags` are the gateway's. It has the image `busybox`."""

    def __init__(self, config="", *flags):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="nscell-test-")))
        self.folder.chmod(0o755)
        self.daemon, self.flags = self.enter_context(SystemDaemon(config)), flags
        self.socket = self.folder / "docker"
        self.variables = {"DOCKER_HOST": f"unix://{self.socket}", "DOCKER_BUILDKIT": "0", "HOME": str(self.folder)}
        self.start_gateway()
        self.callback(lambda: self.gateway.__exit__())
        self.client = self.connect()
        self.callback(self.client.close)
        self.load("busybox", busybox(), Cmd=["sh"])

    def start_gateway(self):
        self.gateway = Gateway(self.daemon, "--docker", self.socket, *self.flags)
        wait_until(self.socket.exists, "Docker's socket is there")

    def connect(self, timeout=PATIENCE):
        return docker.DockerClient(self.variables["DOCKER_HOST"], version="auto", timeout=timeout)

    def load(self, tag, *layers, **config):
        return self.client.images.load(archive(self.folder / "image.tar", layers, [tag], **config).read_bytes())[0]

    def build(self, dockerfile, **options):
        return self.client.images.build(fileobj=io.BytesIO(dockerfile.encode()), **options)[0]

    def sleeper(self, **options):
        return self.client.containers.run("busybox", ["sleep", "1000"], detach=True, **options)

    def command(self, *words, **options):
        """Runs the `docker` command."""
        options = (
            {"text": True, "timeout": PATIENCE}
            | ({} if "input" in options else {"stdin": subprocess.DEVNULL})
            | options
        )
        return subprocess.run(
            ["docker", *map(str, words)], capture_output=True, env=os.environ | self.variables, **options
        )

    def sessions(self):
        return self.daemon.result("session_list")["sessions"]


def refusal(action, *args, **options):
    """The status and the message with which it fails."""
    try:
        action(*args, **options)
    except docker.errors.APIError as error:
        return error.status_code, error.explanation
    raise AssertionError("it has succeeded")
