"""The life of the Debian package. The checks run in order, each on what the last one left."""

import functools
import re
from pathlib import Path

from guest import (
    CONFIG,
    FIRST_COMMAND,
    SERVICE,
    add_user,
    check_limits,
    doctor,
    install,
    login,
    purge,
    sh,
    show,
    wait_until_nothing_is_left,
)
from harness import wait_until

dave = functools.partial(login, "dave")


def test_installing_starts_the_daemon_and_root_can_use_it():
    purge()
    install()
    assert show("nscell", "ActiveState") == "active"
    assert sh("systemctl is-enabled nscell.socket nscell.service").stdout.split() == ["enabled", "enabled"]
    assert show("nscell-gateway", "ActiveState") == "inactive"
    done = login("root", FIRST_COMMAND)
    assert (done.stdout, done.stderr) == ("42\n", "")


def test_a_user_is_told_to_join_the_group_and_can_then_run_programs():
    add_user("dave")
    done = dave(FIRST_COMMAND, check=False)
    assert (done.returncode, done.stdout) == (125, "")
    dave(re.search("`(sudo usermod [^`]*)`", done.stderr)[1])
    done = dave(FIRST_COMMAND)
    assert (done.stdout, done.stderr) == ("42\n", "")


def test_every_limit_gives_its_verdict():
    isolation = check_limits(lambda lines: dave("cat >in.jsonl && nscell batch in.jsonl", input=lines).stdout)
    assert isolation["own_uid"]


def test_doctor_finds_nothing_wrong():
    ok, checks = doctor(dave)
    assert ok and {check["status"] for check in checks.values()} <= {"ok", "missing"}, checks


def test_man_pages_and_completions_are_there():
    assert "NSCELL_SOCKET" in sh("man nscell").stdout
    assert "--config" in sh("man nscell-serve").stdout
    complete = "COMP_WORDS=(nscell doc) COMP_CWORD=1; _nscell nscell doc nscell; echo $COMPREPLY"
    assert sh(f". /usr/share/bash-completion/completions/nscell; {complete}").stdout == "doctor\n"


def test_systemd_and_apparmor_find_no_fault():
    done = sh("systemd-analyze verify /lib/systemd/system/nscell* && systemctl reload apparmor")
    assert done.stdout + done.stderr == ""


def test_an_upgrade_keeps_the_configuration_the_socket_and_a_run_in_flight():
    edited = CONFIG.read_text() + "\n# Mine.\n"
    CONFIG.write_text(edited)
    before, socket = show("nscell", "MainPID"), show("nscell.socket", "InvocationID")
    with SERVICE.connect() as connection:
        connection.send(1, language="bash", code="sleep 600", limits={"wall_ms": 600_000})
        wait_until(lambda: SERVICE.load()["running"], "the run starts")
        install(2)
        # It outlasts the daemon's patience, and hears so.
        assert connection.receive()["error"]["code"] == "busy"
    assert sh("dpkg-query --show nscell").stdout.endswith("-2\n")
    assert show("nscell", "MainPID") not in (before, "0")
    assert show("nscell.socket", "InvocationID") == socket
    assert CONFIG.read_text() == edited
    assert dave(FIRST_COMMAND).stdout == "42\n"


def test_removing_stops_it_and_purging_leaves_nothing():
    sh("dpkg --remove nscell")
    wait_until_nothing_is_left()
    assert CONFIG.exists() and not SERVICE.socket.exists()
    purge()
    assert sh("find /etc /usr /var /run -xdev -name '*nscell*' -not -path '/run/systemd/*'").stdout == ""
    assert not Path("/run/nscell").exists()
