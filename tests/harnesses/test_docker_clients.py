"""Harnesses that speak only Docker, with no change but DOCKER_HOST."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness import PATIENCE

FIX = "--- a/add.py\n+++ b/add.py\n@@ -1 +1 @@\n-def add(a, b): return a - b\n+def add(a, b): return a + b\n"
NO_FIX = "--- /dev/null\n+++ b/notes\n@@ -0,0 +1 @@\n+nothing\n"
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
: '>>>>> Start Test Output'
python3 -c 'from add import add; print("PASSED" if add(2, 2) == 4 else "FAILED", "test_add"); print("PASSED test_old")'
: '>>>>> End Test Output'
"""


@pytest.fixture(autouse=True)
def docker_host(engine, monkeypatch):
    for name, value in engine.variables.items():
        monkeypatch.setenv(name, value)


def test_swebench(engine, debian, tmp_path):
    repository = "git init -q && echo 'def add(a, b): return a - b' >add.py && git add . && git config user.name a"
    engine.build(f"FROM {debian}\nWORKDIR /testbed\nRUN {repository} && EMAIL=a@b git commit -qm a", tag="task")
    row = {"image": "task", "repo": "a/b", "version": "1", "eval_script": EVAL_SCRIPT, "eval_type": "pass_and_fail"}
    row |= {"log_parser": "parse_log_pytest", "FAIL_TO_PASS": ["test_add"], "PASS_TO_PASS": ["test_old"]}
    patches = {"a__b-1": FIX, "a__b-2": NO_FIX}
    (tmp_path / "rows.json").write_text(json.dumps([row | {"instance_id": name} for name in patches]))
    predictions = [{"instance_id": name, "model_name_or_path": "m", "model_patch": it} for name, it in patches.items()]
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    command = [sys.executable, "-m", "swebench.harness.run_evaluation", "-d=rows.json", "-p=predictions.json", "-id=r"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=PATIENCE)
    report = json.loads((tmp_path / "m.r.json").read_text())
    assert (report["resolved_ids"], report["unresolved_ids"], report["error_ids"]) == (["a__b-1"], ["a__b-2"], [])
    assert engine.sessions() == []


def test_mini_swe_agent(debian):
    from minisweagent.environments.docker import DockerEnvironment

    environment = DockerEnvironment(image=debian, cwd="/made", env={"A": "a"})
    environment.execute({"command": "echo $A >file"})
    done = environment.execute({"command": "pwd; cat file; exit 3"})
    assert (done["output"], done["returncode"]) == ("/made\na\n", 3)


def test_swe_rex(engine, debian):
    from swerex.deployment.docker import DockerDeployment
    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

    dockerfile = f"FROM {debian}\nCOPY rex /rex\nENV PYTHONPATH=/rex PATH=/rex/bin:$PATH\n".encode()
    with tarfile.open(fileobj=(context := io.BytesIO()), mode="w") as archive:
        archive.add(Path(sys.prefix, "in-container"), "rex")
        (info := tarfile.TarInfo("Dockerfile")).size = len(dockerfile)
        archive.addfile(info, io.BytesIO(dockerfile))
    engine.client.images.build(fileobj=io.BytesIO(context.getvalue()), custom_context=True, tag="rex")

    async def use():
        await (deployment := DockerDeployment(image="rex")).start()
        await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=PATIENCE))
        await deployment.runtime.run_in_session(BashAction(command="a=6"))
        done = await deployment.runtime.run_in_session(BashAction(command="echo $((a * 7))"))
        await deployment.stop()
        return done.output.strip()

    assert asyncio.run(use()) == "42"


def test_llm_sandbox(engine, debian, tmp_path):
    from llm_sandbox import SandboxSession

    engine.build(f"FROM {debian}\nRUN ln -s python3 /usr/bin/python", tag="python")
    with SandboxSession(image="python", lang="python", skip_environment_setup=True) as session:
        done = session.run("open('/tmp/made', 'w').write('x'); print(6 * 7); exit(3)")
        session.copy_from_runtime("/tmp/made", str(tmp_path / "made"))
    assert (done.stdout, done.exit_code, os.listdir(tmp_path), engine.sessions()) == ("42\n", 3, ["made"], [])
