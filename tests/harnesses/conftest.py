import socket

import pytest
from debian_root import debian_layer
from docker_engine import Engine

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.fixture(scope="session")
def shared_engine():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], (
        "use the run script"
    )
    with Engine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    for container in shared_engine.client.containers.list(all=True, ignore_removed=True):
        container.remove(force=True)


@pytest.fixture
def client(engine):
    return engine.client


@pytest.fixture(scope="session")
def debian(shared_engine):
    """The tag of an image with bash, git and Python."""
    shared_engine.load("debian:12", debian_layer().read_bytes(), Env=[PATH], Cmd=["bash"])
    return "debian:12"
