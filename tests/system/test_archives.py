"""A system session's files as tar archives, and raw bytes on the wire."""

import gzip
import io
import os
import tarfile

import pytest
from images import entry, folder, layer, link
from system_store import needs_system, out
from wire_session import Session

pytestmark = needs_system


@pytest.fixture
def work(host):
    with host.open(environment="work" if (host.store / "v1/images/work.json").exists() else host.work_image()) as it:
        yield it


def send(session, archive, **fields):
    with session.daemon.connect() as connection:
        connection.send("archive", "archive_write", session=session.id, **fields)
        connection.send("data", "stdin", target="archive", attached=True, eof=True)
        connection.send_bytes(archive)
        return next(reply for reply in iter(connection.receive, None) if reply["id"] == "archive")


def fetch(session, **fields):
    """The archive, or the error."""
    with session.daemon.connect() as connection:
        connection.send(1, "archive_read", session=session.id, **fields)
        data = b""
        while "event" in (frame := connection.receive()):
            data += frame["data"]
        return frame.get("error") or tarfile.open(fileobj=io.BytesIO(data))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_archive_comes_back_as_it_went_in(work, compress):
    large, long = os.urandom(3 << 20), "n" * 200
    entries = [
        entry("BZh9", b"a name that looks like bzip2"),
        folder("d", uid=7, gid=8, mode=0o2750, mtime=5),
        entry(f"d/{long}", large, uid=9, mode=0o4711, mtime=6),
        entry("d/twin", type=tarfile.LNKTYPE, linkname=f"d/{long}"),
        link("d/out", "/etc/passwd"),
    ]
    assert "result" in send(work, compress(layer(*entries)), path="/new/place", make_folders=True)
    archive = fetch(work, path="/new/place/d")
    found = [(each.name, each.uid, each.mode, each.linkname) for each in archive]
    assert found == [
        *[("d", 7, 0o2750, ""), (f"d/{long}", 9, 0o4711, "")],
        *[("d/out", 0, 0o777, "/etc/passwd"), ("d/twin", 9, 0o4711, f"d/{long}")],
    ]
    assert (archive.extractfile(f"d/{long}").read(), archive.getmember("d").mtime) == (large, 5)
    assert fetch(work, path="/new/place", name=".").getnames()[:3] == [".", "./BZh9", "./d"]


def test_failures_name_their_cause(host, work):
    one = layer(entry("new", b"a"))
    assert send(work, one, path="/absent")["error"]["errno"] == fetch(work, path="/absent")["errno"] == "ENOENT"
    assert send(work, one, path="/task/a/large")["error"]["errno"] == "ENOTDIR"
    assert send(work, one, path="/task", user="1000")["error"]["errno"] == "EACCES"
    assert "not a sound tar archive" in send(work, b"x" * 2000, path="/task")["error"]["message"]
    assert "ends inside" in send(work, layer(entry("cut", bytes(9000)))[:2000], path="/task")["error"]["message"]
    with host.open(environment="work", limits={"disk_mb": 16}) as small, Session(host) as plain:
        assert send(small, layer(entry("big", os.urandom(20 << 20))), path="/task")["error"]["code"] == "too_large"
        assert "system session" in fetch(plain, path="/sandbox")["message"]


def test_nothing_of_the_daemons_can_be_packed(work):
    out(work, "ln -s /proc/self /own")
    for path in "/proc/self/environ", "/proc/self/maps", "/own/cmdline", "/own/exe", "/proc/1", "/own":
        assert "code" in fetch(work, path=path, follow=True)
    assert not [name for name in fetch(work, path="/", name="").getnames() if name.startswith("proc")]


def test_a_client_that_hangs_up_leaves_no_process(work):
    with work.daemon.connect() as connection:
        connection.send(1, "archive_write", session=work.id, path="/task")
        out(work, "until set -- /proc/[0-9]*; [ $# -gt 2 ]; do :; done")
    assert out(work, "while set -- /proc/[0-9]*; [ $# -gt 2 ]; do sleep 0.01; done; echo alone") == "alone\n"


def test_a_files_bytes_can_travel_raw(work):
    data = os.urandom(1 << 20)
    with work.daemon.connect() as connection:
        connection.send(1, "file_write", session=work.id, path="/raw", attached=True)
        connection.send_bytes(data)
        assert connection.receive() == {"id": 1, "result": {}}
        assert connection.call("file_read", session=work.id, path="/raw", attach=True)["data"] == data
        assert connection.receive()["result"] == {"data": "", "size": len(data), "eof": True}
