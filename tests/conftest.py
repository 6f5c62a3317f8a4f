import functools
import os

import pytest
from harness import Daemon, Endpoint


@pytest.fixture(scope="session")
def daemon():
    """The daemon that most tests share: ours, or the one at NSCELL_TEST_SOCKET."""
    if socket := os.environ.get("NSCELL_TEST_SOCKET"):
        yield Endpoint(socket)
    else:
        with Daemon() as ours:
            yield ours


@pytest.fixture(params=["cold", "warm"])
def python(daemon, request):
    """Runs Python code; the test happens once cold and once warm."""
    return functools.partial(daemon.run, warm=request.param == "warm")
