"""The gateway as its unit runs it."""

import contextlib
import http.client
import json
import re
import socket as sockets
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from guest import CONFIG, SERVICE, changed, install, sh, show
from harness import PATIENCE
from images import archive, busybox

SETTINGS = Path("/etc/nscell/gateway.env")


@pytest.fixture(autouse=True)
def installed():
    if not SERVICE.socket.exists():
        install()
    yield
    sh("systemctl stop nscell-gateway")
    SETTINGS.unlink(missing_ok=True)
    assert show("nscell-gateway", "Result") == "success"


def run_code(url):
    body = json.dumps({"language": "python", "code": "print(6 * 7)", "run_timeout": PATIENCE}).encode()
    request = urllib.request.Request(f"{url}/run_code", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=2 * PATIENCE) as answer:
        return json.load(answer)["run_result"]["stdout"]


def test_it_serves_without_privilege_and_outlives_the_daemon():
    sh("systemctl start nscell-gateway")
    pid = show("nscell-gateway", "MainPID")
    status = dict(re.findall(r"(\w+):\s+(\w+)", Path(f"/proc/{pid}/status").read_text()))
    assert status["Uid"] != "0" and (status["CapBnd"], status["NoNewPrivs"]) == ("0" * 16, "1")
    assert run_code("http://127.0.0.1:8080") == "42\n"
    sh("systemctl restart nscell")
    assert run_code("http://127.0.0.1:8080") == "42\n"
    assert show("nscell-gateway", "MainPID") == pid


def test_it_serves_the_nscell_group_and_nobody_else():
    sh("systemctl start nscell-gateway")
    sh("useradd member --groups nscell && useradd outsider")
    script = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/v2/sandboxes'); "
    script += "print(c.getresponse().status)"
    try:
        for user, status in ("member", "200\n"), ("outsider", "403\n"):
            assert subprocess.check_output([sys.executable, "-c", script], user=user, cwd="/", text=True) == status
    finally:
        sh("userdel member && userdel outsider")


def post(path, body, headers):
    headers = {"Content-Type": "application/json", **headers}
    request = urllib.request.Request(f"http://127.0.0.1:8080{path}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=2 * PATIENCE) as answer:
        return [json.loads(line) for line in answer]


def test_a_tenants_sandbox_outlives_a_restart():
    keys = SETTINGS.with_name("keys.toml")
    keys.write_text('version = 1\n[keys]\nteam = "0123456789abcdef"')
    sh(f"chgrp nscell-gateway {keys} && chmod 640 {keys}")
    SETTINGS.write_text(f"NSCELL_GATEWAY_KEYS={keys}\n")
    sh("systemctl start nscell-gateway")
    (sandbox,) = post("/v2/sandboxes", {}, {"X-API-Key": "0123456789abcdef"})
    headers = {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}
    post("/execute", {"code": "x = 42"}, headers)
    sh("systemctl restart nscell-gateway")
    assert post("/execute", {"code": "x"}, headers)[1]["text"] == "42"
    assert [session["tenant"] for session in SERVICE.result("session_list")["sessions"]] == ["team"]
    sh(f"nscell sessions close {sandbox['sandboxID']}")
    keys.unlink()


def test_its_address_and_token_come_from_a_file_that_only_root_can_read():
    SETTINGS.touch(0o600)
    SETTINGS.write_text("LISTEN=0.0.0.0:8081\nNSCELL_GATEWAY_TOKEN=0123456789abcdef\n")
    sh("systemctl start nscell-gateway")
    assert run_code("http://127.0.0.1:8081/0123456789abcdef") == "42\n"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        run_code("http://127.0.0.1:8081")


def test_it_serves_dockers_api_to_the_nscell_group():
    socket = "/run/nscell-gateway/docker.sock"
    SETTINGS.write_text(f"NSCELL_GATEWAY_DOCKER={socket}\n")
    with changed(CONFIG, "tenants.default.system = true"):
        SERVICE.result("reload")
        sh("systemctl start nscell-gateway")
        assert sh(f"stat -c '%a %G' {socket}").stdout == "660 nscell\n"

        def ask(method, path, body=b""):
            connection = http.client.HTTPConnection("docker")
            connection.sock = sockets.socket(sockets.AF_UNIX)
            connection.sock.connect(socket)
            connection.request(method, path, body)
            with contextlib.closing(connection), connection.getresponse() as answer:
                assert answer.status < 300, answer.read()
                return answer.read()

        ask("POST", "/images/load", archive(Path("/tmp/image.tar"), [busybox()], ["busybox"]).read_bytes())
        ask("POST", "/containers/create?name=it", json.dumps({"Image": "busybox", "Cmd": ["sh", "-c", "id; exit 3"]}))
        ask("POST", "/containers/it/start")
        assert json.loads(ask("POST", "/containers/it/wait"))["StatusCode"] == 3
        assert b"uid=0" in ask("GET", "/containers/it/logs?stdout=1")
        ask("DELETE", "/containers/it")
        ask("DELETE", "/images/busybox")
    SERVICE.result("reload")
