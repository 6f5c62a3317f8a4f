"""The wheel and the .rpm, on a machine that has no Rust."""

import shlex
from itertools import pairwise

import pytest
from guest import CONFIG, FIRST_COMMAND, SHARE, add_user, login, purge, sh, show, wait_until_nothing_is_left
from manual import blocks

PROGRAM = "import nscell\nresult = nscell.run('print(6 * 7)')\nprint(result.stdout, end='')"


def test_a_user_installs_the_wheel_and_gets_a_result():
    purge()
    add_user("bob")
    login("bob", "python3 -m venv --without-pip --system-site-packages venv")
    login(
        "bob",
        f"venv/bin/python -m pip install --no-index --no-compile {SHARE}/*.whl",
    )
    assert login("bob", f"venv/bin/python -c {shlex.quote(PROGRAM)}").stdout == "42\n"
    wait_until_nothing_is_left()


@pytest.mark.parametrize("page", ["running", "training", "agents", "tasks"])
def test_a_guide_works_from_the_wheel(page):
    (_, code), (_, printed) = next(pair for pair in pairwise(blocks(page)) if pair[0][0] == "python")
    assert login("root", f"~bob/venv/bin/python -c {shlex.quote(code)}").stdout.split() == printed.split()
    wait_until_nothing_is_left()


def test_the_rpm_starts_the_service_and_takes_it_away():
    sh(f"rpm --install --nodeps {SHARE}/*.rpm")
    assert show("nscell", "ActiveState") == "active" and sh(FIRST_COMMAND).stdout == "42\n"
    sh("rpm --erase --nodeps nscell && systemctl daemon-reload")
    wait_until_nothing_is_left()
    assert not CONFIG.exists()
