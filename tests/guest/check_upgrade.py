"""What was made with the last release's package works after an upgrade."""

import json
import urllib.request
from pathlib import Path

import pytest
from guest import CONFIG, SHARE, install, purge, sh
from harness import PATIENCE
from package_index import wheel

pytestmark = pytest.mark.skipif(not (SHARE / "nscell-0.deb").exists(), reason="NSCELL_UPGRADE_FROM is not set")

KEY = "0123456789abcdef"
PROBLEM = {"task_id": "HumanEval/0", "prompt": "def f():\n", "entry_point": "f", "test": "def check(f): assert f()"}
EVAL = "nscell eval samples.jsonl --problems problems.jsonl --timeout 60 -k 1 --json -o results.jsonl"


def use_everything():
    code = "import shop; print(shop.__name__)"
    assert sh(f"nscell run --environment mine -c '{code}'").stdout == "shop\n"
    assert json.loads(sh("nscell status --json").stdout)["defaults"]["wall_ms"] == 123_000
    body = json.dumps({"language": "python", "code": "print(42)", "run_timeout": PATIENCE}).encode()
    headers = {"Content-Type": "application/json", "X-API-Key": KEY}
    with urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:8080/run_code", body, headers)) as answer:
        assert json.load(answer)["run_result"]["stdout"] == "42\n"


def test_environments_keys_results_and_the_configuration_outlast_it(monkeypatch):
    (folder := Path("/opt/upgrade")).mkdir()
    monkeypatch.chdir(folder)
    purge()
    install(0)
    CONFIG.write_text("[defaults]\nwall_ms = 123_000\n")
    keys, settings = CONFIG.with_name("keys.toml"), CONFIG.with_name("gateway.env")
    keys.write_text(f'version = 1\n[keys]\nteam = "{KEY}"')
    settings.write_text(f"NSCELL_GATEWAY_KEYS={keys}\n")
    sh(f"chgrp nscell-gateway {keys} && chmod 640 {keys} && nscell reload && systemctl start nscell-gateway")
    wheel(folder, "shop", "1.0")
    sh(f"install {SHARE}/uv /usr/local/bin && UV_OFFLINE=1 nscell env create mine {folder}/*.whl")
    Path("problems.jsonl").write_text(json.dumps(PROBLEM))
    samples = [{"task_id": "HumanEval/0", "completion": f" return {value}"} for value in (1, 0)]
    Path("samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    assert json.loads(sh(EVAL).stdout)["pass@1"] == 0.5
    results, before = Path("results.jsonl").read_text(), sh("nscell --version").stdout
    use_everything()

    sh(f"dpkg --force-confold --install {SHARE}/nscell-1.deb")
    assert sh("nscell --version").stdout != before
    use_everything()
    assert json.loads(sh(f"{EVAL} --resume --same-process").stdout)["pass@1"] == 0.5
    assert Path("results.jsonl").read_text() == results
    assert json.loads(sh(f"{EVAL} --resume").stdout)["pass@1"] == 0.5
    sh(f"nscell env remove mine && systemctl stop nscell-gateway && rm {keys} {settings} /usr/local/bin/uv")
    purge()
