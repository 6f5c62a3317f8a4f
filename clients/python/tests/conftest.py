import pytest
from harness import Daemon

pytest.register_assert_rewrite("tool_checks")


@pytest.fixture(scope="session", autouse=True)
def daemon():
    """The daemon that clients find by default."""
    with Daemon() as ours, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NSCELL_SOCKET", str(ours.socket))
        yield ours
