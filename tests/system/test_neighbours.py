"""What a system session can share: names with other sessions, the host's folders, and the daemon's CPUs."""

import os
import stat

import pytest
from party import Party
from system_store import SystemDaemon, needs_system, out
from wire_session import Session

pytestmark = needs_system

SERVE = "python3 -um http.server --bind {} --directory /srv {}"
GET = (
    "import sys, urllib.request as r\ntry: print(r.urlopen(sys.argv[1]).read().decode())\nexcept OSError as e: print(e)"
)


def get(session, address):
    return session.result("run", argv=["python3", "-c", GET, f"http://{address}/who"])["stdout"].strip()


def test_sessions_in_a_group_reach_each_other_by_name(host):
    with host.open(groups={"g": ["db", "Other_Name"]}) as server, host.open(groups={"g": ["app"], "h": []}) as app:
        out(server, "mkdir -p /srv; printf db >/srv/who")
        server.start(SERVE.format("0.0.0.0", 80)).read_until(b"Serving")
        server.start(SERVE.format("127.0.0.1", 81)).read_until(b"Serving")
        assert [get(app, "db"), get(app, "other_name"), get(server, "db")] == ["db"] * 3
        assert "refused" in get(app, "db:81")
        assert "not known" in get(app, "example.test")
        app.start("getent hosts example.test; echo over; sleep 60").read_until(b"over")
        assert app.about()["denied"] == ["example.test"]
        with host.open(groups={"h": ["third"]}) as third:
            assert "not known" in get(third, "db")
        server.result("session_close")
        assert "not known" in get(app, "db")


def test_a_group_is_its_owners_alone():
    with SystemDaemon("[tenants.default]\nsystem = true") as host:
        with Session(Party(host, "ada"), system=True, groups={"g": ["db"]}):
            with Session(Party(host, "bob"), system=True, groups={"g": ["app"]}) as other:
                assert "not known" in get(other, "db")
        assert "cannot be a host's name" in host.error("session_open", system=True, groups={"g": ["a b"]})["message"]


@pytest.fixture
def sharing(tmp_path):
    for name, mode in ("own", 0o700), ("data", 0o755), ("open", 0o755), ("private", 0o700):
        (tmp_path / name).mkdir(mode)
        (tmp_path / name / "file").write_text(name)
    os.chown(tmp_path / "own", 1234, 4321)
    (tmp_path / "own/link").symlink_to(tmp_path / "private")
    listed = [("own", "writable = true"), ("open", "writable = true"), ("data", 'tenants = ["0"]')]
    tables = [f'[[system.folders]]\npath = "{tmp_path / name}"\n{more}' for name, more in listed]
    with SystemDaemon("\n".join(["[tenants.default]\nsystem = true", *tables])) as host:
        yield host


def test_a_listed_folder_is_mounted_as_its_owners(sharing, tmp_path):
    mounts = [
        {"source": f"{tmp_path}/own", "target": "/new/own"},
        {"source": f"{tmp_path}/data/file", "target": "/etc/given", "read_only": True},
    ]
    with sharing.open(mounts=mounts) as session:
        assert out(session, "cat /etc/given; echo made >/new/own/made; chmod 4755 /new/own/made") == "data"
        assert "Read-only" in session.sh("echo >/etc/given")["stderr"]
        assert session.sh("cat /new/own/link/file")["status"] == "error"
    made = (tmp_path / "own/made").stat()
    assert (made.st_uid, made.st_gid, stat.S_IMODE(made.st_mode)) == (1234, 4321, 0o4755)


def test_no_other_folder_is_mounted(sharing, tmp_path):
    def refusal(source, target="/x", party=sharing, **more):
        mount = {"source": f"{tmp_path}/{source}", "target": target, **more}
        return party.error("session_open", system=True, mounts=[mount])["message"]

    for source in "private", "own/../private", "owned", "":
        assert "has not listed it" in refusal(source)
    assert "has not listed it" in refusal("data", party=Party(sharing, "ada"), read_only=True)
    assert "read-only" in refusal("data")
    assert "chmod 700" in refusal("open")
    for source, target in ("own/link", "/x"), ("own/absent", "/x"), ("own", "/proc/sys"), ("own", "/proc/self/fd/x"):
        assert "cannot mount a folder of the host" in refusal(source, target)
    assert "absolute" in refusal("own", "x")


def test_reserved_cpus_make_others_wait_but_keep_no_tenant_out():
    with SystemDaemon("scheduler.slots = 2") as host:
        with Session(host, reserve_cpus=1.5) as first, Session(host, reserve_cpus=0.5), Session(host):
            assert host.error("session_open", reserve_cpus=1)["code"] == "busy"
            with Session(Party(host, "ada"), reserve_cpus=0.1):
                first.result("session_close")
                with Session(host, reserve_cpus=1) as later:
                    assert later.about()


def test_a_session_that_is_put_away_makes_room_for_another():
    with SystemDaemon("sessions.per_user = 1\nsystem.put_away_sessions = 2") as host:
        (first := host.open()).result("session_pause", put_away="now")
        second = host.open()
        assert first.error("session_resume")["code"] == "busy"
        second.result("session_pause", put_away="now")
        assert "put_away_sessions" in host.error("session_open", system=True)["message"]
        assert not first.result("session_resume")["paused"]
