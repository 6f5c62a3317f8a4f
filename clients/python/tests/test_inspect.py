import asyncio
import random
import subprocess
import sys

import pytest
import yaml
from debian_root import debian_layer
from harness import Daemon, nscell, wait_until
from images import archive
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from nscell._tasks import compose
from nscell.inspect_ai import NscellConfig, NscellSandboxEnvironment

CREATE_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
SERVICES = """
services:
  victim:
    image: debian:12
    command: sh -c 'echo $$FLAG >/tmp/flag; exec python3 -m http.server -d /tmp 80'
    environment: {FLAG: "${SAMPLE_METADATA_FLAG}"}
    healthcheck: {test: [CMD, python3, -c, "import socket; socket.create_connection(('localhost', 80))"]}
  attacker: {build: ., command: tail -f /dev/null, user: nobody, x-default: true, mem_limit: 256m}
"""


@pytest.fixture(scope="session")
def dockerfile(daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    image = archive(folder / "image.tar", [debian_layer().read_bytes()], ["debian:12"], Env=["PATH=/usr/sbin:/usr/bin"])
    assert nscell("snapshots", "load", image, "--socket", daemon.socket).returncode == 0
    (folder / "Dockerfile").write_text("FROM debian:12\nWORKDIR /task")
    return folder / "Dockerfile"


@pytest.fixture(scope="session")
def without_root(dockerfile):
    """Three of the checks expect a lack of permission, which root never has, under Docker either."""
    (file := dockerfile.with_name("user.Dockerfile")).write_text(
        "FROM debian:12\nRUN useradd -m tester\nUSER tester\nWORKDIR /home/tester"
    )
    return file


@pytest.fixture(params=["plain", "dockerfile"])
async def sandbox_env(request):
    if request.param == "plain" and request.node.originalname in CREATE_USERS:
        reason = "without a Dockerfile, a jail has one user and no root"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    config = str(request.getfixturevalue("without_root")) if request.param == "dockerfile" else None
    environments = await NscellSandboxEnvironment.sample_init("test", config, {})
    yield environments["default"]
    await NscellSandboxEnvironment.sample_cleanup("test", None, environments, False)


async def test_a_compose_file_gives_several_sandboxes(dockerfile):
    (config := dockerfile.with_name("compose.yaml")).write_text(SERVICES)
    environments = await NscellSandboxEnvironment.sample_init("test", str(config), {"flag": "secret"})
    assert list(environments) == ["attacker", "victim"]
    fetch = "import os, urllib.request as r; print(os.getuid(), r.urlopen('http://victim/flag').read())"
    assert (await environments["attacker"].exec(["python3", "-c", fetch])).stdout == "65534 b'secret\\n'\n"
    assert await environments["victim"].read_file("/tmp/flag") == "secret\n"
    with pytest.raises(FileNotFoundError):
        await environments["attacker"].read_file("/tmp/flag")
    await NscellSandboxEnvironment.sample_cleanup("test", None, environments, False)


def test_an_eval_takes_a_dockerfile(dockerfile, tmp_path):
    calls = [
        ("bash", {"command": "id -u; pwd; cat n.txt"}),
        ("text_editor", {"command": "view", "path": "/task/n.txt"}),
    ]
    shown, viewed = tool_replies(("nscell", str(dockerfile)), calls, tmp_path, (bash, text_editor))
    assert shown == "0\n/task\n6" and "1\t6" in viewed


async def test_a_shells_own_126_is_a_result(sandbox_env):
    assert (await sandbox_env.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    assert (await sandbox_env.exec(["no-such-program"])).returncode == 127


async def test_an_ended_session_is_unavailable(sandbox_env):
    await NscellSandboxEnvironment.sample_cleanup("test", None, {"default": sandbox_env}, False)
    with pytest.raises(SandboxUnavailableError, match="^[^/]*unavailable[^/]*$"):
        await sandbox_env.exec(["true"])


async def test_a_sample_waits_for_room():
    with Daemon("[sessions]\nper_user = 1") as daemon:
        config = NscellConfig(socket=str(daemon.socket))
        first = await NscellSandboxEnvironment.sample_init("test", config, {})
        second = asyncio.create_task(NscellSandboxEnvironment.sample_init("test", config, {}))
        await asyncio.to_thread(
            wait_until, lambda: daemon.result("info", versions=False)["errors"].get("busy"), "it is turned away"
        )
        await NscellSandboxEnvironment.sample_cleanup("test", config, first, False)
        assert (await (await second)["default"].exec(["true"])).success


def tool_replies(sandbox, calls, log_dir, tools=(bash, python)):
    outputs = [ModelOutput.for_tool_call("mockllm", *call) for call in calls] + [
        ModelOutput.from_content("mockllm", "done")
    ]
    for output in outputs:
        # Otherwise the scripted model fetches a tokenizer to count them.
        output.usage = ModelUsage()
    sample = Sample("go", files={"n.txt": "data:text/plain;base64,Ng=="})
    task = Task([sample], solver=[use_tools(*(tool() for tool in tools)), generate()], sandbox=sandbox)
    (log,) = eval(task, get_model("mockllm/model", custom_outputs=outputs), log_dir=str(log_dir), display="none")
    assert log.status == "success", log.error
    return [message.text for message in read_eval_log(log.location).samples[0].messages if message.role == "tool"]


def test_an_eval_uses_the_sandbox_and_leaves_no_session(daemon, tmp_path):
    before = daemon.load()["sessions"]
    calls = [
        ("bash", {"command": "echo 7 > m.txt"}),
        ("python", {"code": "print(eval(open('n.txt').read() + '*' + open('m.txt').read()))"}),
    ]
    assert tool_replies("nscell", calls, tmp_path)[1] == "42\n"
    wait_until(lambda: daemon.load()["sessions"] <= before, "the session ends")


def test_injected_tools_work(tmp_path):
    calls = [
        ("text_editor", {"command": "create", "path": "/sandbox/m.txt", "file_text": "7"}),
        ("bash_session", {"action": "type_submit", "input": "cd /sandbox; n=$(cat n.txt)"}),
        ("bash_session", {"action": "type_submit", "input": "echo is$((n * $(cat m.txt)))"}),
    ]
    assert "is42" in tool_replies("nscell", calls, tmp_path, (text_editor, bash_session))[2]


@pytest.mark.parametrize("form", ["object", "file"])
def test_the_budget_holds(form, tmp_path):
    (tmp_path / "nscell.yaml").write_text("allow: [io, proc]\nlimits: {memory_mb: 256}\n")
    config = NscellConfig(allow=["io", "proc"]) if form == "object" else str(tmp_path / "nscell.yaml")
    calls = [("bash", {"command": "cat n.txt"}), ("bash", {"command": "echo 7 > m.txt"})]
    read, written = tool_replies(SandboxEnvironmentSpec("nscell", config), calls, tmp_path)
    assert read == "6" and "[refused]" in written


def test_the_provider_is_found_without_an_import():
    script = "from inspect_ai.util._sandbox.registry import *; print(registry_find_sandboxenv('nscell').__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "NscellSandboxEnvironment\n"


def test_a_damaged_compose_file_is_read_or_refused(tmp_path):
    keys = """aliases build cap_add command context cpus depends_on deploy env_file environment healthcheck interval
    limits links mem_limit memory networks path pids_limit replicas resources retries source target test tmpfs volumes
    """.split()
    odd = [None, True, -1, float("inf"), float("nan"), "9" * 400, "9" * 400 + "s"]
    odd += ["", "'", "\0", "~nobody-has/x", "${", "a:b:c"]
    chance, outcomes = random.Random(1), set()

    def value():
        return chance.choice([lambda: chance.choice(odd)] * 3 + [lambda: [value()], fields])()

    def fields():
        return {chance.choice(keys): value()}

    for _ in range(20_000):
        document = yaml.load(SERVICES, yaml.CSafeLoader)
        service = document["services"]["victim"]
        chance.choice([document, service, service, service["healthcheck"]]).update(fields())
        try:
            outcomes.add(len(compose.read([document], tmp_path, {}, tmp_path)))
        except compose.TaskRefused:
            outcomes.add("refused")
    assert outcomes == {2, "refused"}
