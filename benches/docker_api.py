#!/usr/bin/env python3
"""Docker's API beside podman's, through the Python SDK. It needs root, podman, crun and the `docker` package.

    benches/docker_api.py NSCELL IMAGE.tar

IMAGE.tar is a saved image with one tag, and with `sh`, `sleep` and `true`.
podman gets no network and makes no cgroups, which favours it.
"""

import argparse
import contextlib
import os
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker  # type: ignore[import-untyped, unused-ignore]
from subject import Subject
from system import compare, median_ms

PODMAN_SETTINGS = """
[containers]
cgroups = "disabled"
netns = "none"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
COPIED_BYTES = 1 << 30


@contextlib.contextmanager
def serving(command: list[str], socket: Path, **variables: str) -> Iterator[Any]:
    process = subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)
    try:
        while not socket.exists() and process.poll() is None:
            time.sleep(0.05)
        yield docker.DockerClient(f"unix://{socket}", version="auto", timeout=600)
    finally:
        process.terminate()
        process.wait()


def podman(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """In a mount namespace of its own, with an empty folder in place of the host's cgroups."""
    (settings := folder / "containers.conf").write_text(PODMAN_SETTINGS)
    own = [f"--{name}={folder}/podman-{name}" for name in ("root", "runroot", "tmpdir")]
    command = ["podman", *own, "--storage-driver=overlay", "system", "service", "--time=0", f"unix://{folder}/podman"]
    apart = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"', "sh"]
    return serving([*apart, *command], folder / "podman", CONTAINERS_CONF=str(settings))


def life(api: Any, image: str) -> None:
    container = api.create_container(image, ["sleep", "600"], network_disabled=True)["Id"]
    api.start(container)
    execute(api, container)
    api.remove_container(container, force=True)


def execute(api: Any, container: str) -> None:
    started = api.exec_create(container, ["echo", "a"])["Id"]
    api.exec_start(started)
    assert api.exec_inspect(started)["ExitCode"] == 0


def measure(client: Any, archive: Path, folder: Path) -> dict[str, float]:
    with archive.open("rb") as file:
        image, api = client.images.load(file)[0].id, client.api
    subprocess.run(["sync"], check=True)
    container = api.create_container(image, ["sleep", "600"], network_disabled=True)["Id"]
    api.start(container)

    def copy_in() -> None:
        with (folder / "large.tar").open("rb") as file:
            api.put_archive(container, "/tmp", iter(lambda: file.read(1 << 20), b""))

    def copy_out() -> None:
        with (folder / "out").open("wb") as file:
            file.writelines(api.get_archive(container, "/tmp/large")[0])

    def empty() -> None:
        api.exec_start(api.exec_create(container, ["rm", "-f", "/tmp/large"]))
        settle(folder)

    try:
        return {
            "create, start, exec, remove": median_ms(lambda: life(api, image), 25),
            "one exec": median_ms(lambda: execute(api, container), 50),
            "1 GiB in": median_ms(copy_in, 3, empty),
            "1 GiB out": median_ms(copy_out, 3, lambda: settle(folder)),
        }
    finally:
        api.remove_container(container, force=True)


def settle(folder: Path) -> None:
    (folder / "out").unlink(missing_ok=True)
    subprocess.run(["sync"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nscell", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--alone", action="store_true", help="leave podman out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "large").write_bytes(os.urandom(1 << 20) * (COPIED_BYTES >> 20))
        with tarfile.open(folder / "large.tar", "w") as archive:
            archive.add(folder / "large", "large")
        cp_ms = median_ms(lambda: subprocess.run(["cp", "large", "out"], cwd=folder), 3, lambda: settle(folder))
        with Subject(args.nscell, folder / "daemon", f'storage.dir = "{folder}/store"') as subject:
            gateway = [
                str(args.nscell),
                "gateway",
                f"--socket={subject.socket}",
                "--listen=0",
                f"--docker={folder}/docker",
            ]
            with serving(gateway, folder / "docker") as client:
                ours = measure(client, args.image, folder)
        for what, took in ours.items():
            compare(what, took, *((cp_ms, "cp") if "GiB" in what else (took, "itself")))
        if not args.alone:
            with podman(folder) as client:
                for what, theirs in measure(client, args.image, folder).items():
                    compare(what, ours[what], theirs)


if __name__ == "__main__":
    main()
