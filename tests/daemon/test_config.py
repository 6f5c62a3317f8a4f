"""The configuration file, and what `serve` does about its socket."""

import pytest
from harness import Daemon, nscell

GOOD = "# Größe\n[defaults]\nwall_ms = 7000\n\n[ceilings]\nmemory_mb = 100\ncpu_ms = 9000\n"


def check(tmp_path, content):
    (tmp_path / "config.toml").write_bytes(content)
    return nscell("serve", "--check", "--config", tmp_path / "config.toml")


def test_defaults_and_ceilings_apply():
    with Daemon(GOOD) as daemon:
        limits = daemon.run("pass")["isolation"]["limits"]
        assert (limits["wall_ms"], limits["memory_mb"], limits["cpu_ms"]) == (7000, 100, 9000)
        assert daemon.run("pass", limits={"memory_mb": 100})["status"] == "ok"
        for name, value in [("memory_mb", 101), ("cpu_ms", 9001)]:
            error = daemon.error(argv=["true"], limits={name: value})
            assert (error["code"], name in error["message"]) == ("not_permitted", True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    text = GOOD.replace("\n", "\r\n")
    assert check(tmp_path, text.encode(encoding)).returncode == 0
    assert "config.toml:8: ceilings.pid:" in check(tmp_path, (text + "pid = 1\r\n").encode(encoding)).stderr


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b"\n[defaults]\nmemroy_mb = 1", "3: defaults.memroy_mb"),
        (b'[defaults]\nwall_ms = "3s"', "2: defaults.wall_ms"),
        (b"[defaults]\nwall_ms = 3s", "2: wall_ms"),
        (b"[defaults]\n\npids = 0", "3: defaults.pids"),
        (b"[defaults]\nmemory_mb = 9000", "2: defaults.memory_mb"),
        (b"[scheduler]\nslots = 0", "2: scheduler.slots"),
        (b"[server]\nsocket_mode = 660", "2: server.socket_mode"),
        (b"[shedule]", "1: shedule"),
        (b'[runtimes.x]\nbase = "python"\nprefix = "/no/such"', "3: runtimes.x.prefix"),
        (b"\n# \xe9", "2: this is not UTF-8"),
    ],
)
def test_an_error_names_the_file_line_and_key(tmp_path, content, place):
    done = check(tmp_path, content)
    assert done.returncode == 125
    assert f"{tmp_path}/config.toml:{place}" in done.stderr


def test_a_named_file_must_exist(tmp_path):
    done = nscell("serve", "--config", tmp_path / "none.toml", "--socket", tmp_path / "socket")
    assert (done.returncode, "none.toml" in done.stderr) == (125, True)


def test_serve_takes_nobodys_path(daemon, tmp_path):
    (tmp_path / "file").write_text("precious")
    assert "not a socket" in nscell("serve", "--socket", tmp_path / "file").stderr
    assert (tmp_path / "file").read_text() == "precious"
    assert "another daemon" in nscell("serve", "--socket", daemon.socket).stderr
    assert daemon.run("pass")["status"] == "ok"


def test_the_check_finds_a_socket_group_that_does_not_exist(tmp_path):
    (file := tmp_path / "config.toml").write_text('server.socket_group = "no-such-group"')
    done = nscell("serve", "--check", "--config", file)
    assert done.returncode == 125 and "no-such-group" in done.stderr
