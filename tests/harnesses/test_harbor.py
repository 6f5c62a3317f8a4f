"""Harbor's own command, on tasks of every kind."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from docker_engine import Engine
from front_ends import Gateway
from harness import PATIENCE, wait_until
from images import Registry, busybox, entry, layer
from nscell._tasks import compose

SCORE = "if {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
BASH = layer(entry("bin/bash", b'#!/bin/sh\nexec /bin/sh "$@"\n', mode=0o755))
SERVICES = """
services:
  main:
    depends_on:
      web: {condition: service_healthy}
      once: {condition: service_completed_successfully}
    volumes: ["./given.txt:/etc/given:ro"]
  once: {image: busybox, command: "true"}
  web:
    build: {context: ., dockerfile: web.Dockerfile, args: [WORD=built]}
    environment: {SAID: "${UNSET:-said}"}
    networks: {default: {aliases: [api]}}
    healthcheck: {test: "wget -qO- localhost", interval: 1s, retries: 100}
"""
WEB = """FROM busybox
ARG WORD
RUN echo $WORD >/tmp/index.html
CMD sleep 0.5; echo $SAID >>/tmp/index.html; httpd -fh /tmp
"""


@pytest.fixture(scope="module", autouse=True)
def base(shared_engine):
    shared_engine.load("base", busybox(), BASH)


def task(folder, check="grep -q solved /tmp/answer", solution="echo solved >/tmp/answer", config="", files=None):
    contents = {
        "instruction.md": "Solve it.",
        "task.toml": f'version = "1.0"\n{textwrap.dedent(config)}',
        "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
        "tests/test.sh": f"#!/bin/sh\n{SCORE.format(check)}\n",
    }
    files = {"Dockerfile": "FROM base\nWORKDIR /app"} if files is None else files
    for name, text in (contents | {f"environment/{name}": text for name, text in files.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def start(socket, tasks, *flags, **variables):
    command = [Path(sys.prefix, "bin/harbor"), "run", "--env=nscell.harbor:NscellEnvironment", "--yes", *flags]
    variables |= {"NSCELL_SOCKET": str(socket), "HOME": str(tasks.parent)}
    return subprocess.Popen(
        [*command, f"--path={tasks}", "--jobs-dir=jobs"], cwd=tasks.parent, env=os.environ | variables
    )


def scores(socket, tasks, *flags, agent="oracle", **variables):
    """For each task, its reward or else its error."""
    start(socket, tasks, f"--agent={agent}", f"--job-name={agent}", *flags, **variables).wait(3 * PATIENCE)
    results = [json.loads(file.read_text()) for file in tasks.parent.glob(f"jobs/{agent}/*/result.json")]
    return {
        each["task_name"]: each["verifier_result"]["rewards"]["reward"]
        if each["verifier_result"]
        else each["exception_info"]["exception_traceback"]
        for each in results
    }


def test_tasks_score_1_with_their_solutions_and_0_without(engine, tmp_path):
    tasks = tmp_path / "tasks"
    task(tasks / "dockerfile", "grep -q /app /tmp/answer", "pwd >/tmp/answer")
    prebuilt = '[environment]\ndocker_image = "base"\nworkdir = "/new"\nmemory_mb = 64\nenv = {A = "a"}'
    task(
        tasks / "prebuilt", "grep -q given.a /new/answer", "echo $(cat given) $A >answer", prebuilt, {"given": "given"}
    )
    task(tasks / "user", "grep -q app /tmp/answer && [ $(id -u) = 0 ]", "id -un >/tmp/answer", '[agent]\nuser = "app"')
    files = {"Dockerfile": "FROM base", "docker-compose.yaml": SERVICES, "web.Dockerfile": WEB, "given.txt": "given"}
    solution = "echo $(wget -qO- api) $(cat /etc/given /tmp/index.html) >/tmp/answer"
    task(tasks / "compose", "grep -qx 'built said given' /tmp/answer", solution, files=files)
    names = ["dockerfile", "prebuilt", "user", "compose"]
    assert scores(engine.daemon.socket, tasks) == dict.fromkeys(names, 1)
    assert scores(engine.daemon.socket, tasks, agent="nop") == dict.fromkeys(names, 0)
    assert engine.sessions() == []


def test_what_nscell_lacks_is_never_scored(engine, tmp_path):
    tasks = tmp_path / "tasks"

    def with_service(name, settings):
        task(tasks / name, files={"Dockerfile": "FROM base", "docker-compose.yaml": f"services: {{b: {{{settings}}}}}"})

    with_service("privileged", "image: base, privileged: true")
    with_service("capability", "image: base, cap_add: [NET_ADMIN]")
    with_service("outside", "image: base, volumes: ['/etc:/x']")
    with_service("unhealthy", "image: base, command: sleep 99, healthcheck: {test: echo ill; false, interval: 10ms}")
    task(tasks / "memory", config="[environment]\nmemory_mb = 1000000")
    task(tasks / "build", files={"Dockerfile": "FROM base\nRUN echo why; false"})
    task(tasks / "network", check="wget -q http://tools.example.test/install")
    causes = {
        "privileged": "`privileged`",
        "capability": "NET_ADMIN",
        "outside": "outside the task",
        "unhealthy": "ill",
    }
    causes |= {"memory": "memory_mb", "build": "why", "network": "denied tools.example.test"}
    found = scores(engine.daemon.socket, tasks)
    assert {name: cause for name, cause in causes.items() if cause not in str(found[name])} == {}, found
    task(gpu := tmp_path / "gpu/task", config="[environment]\ngpus = 1")
    assert all("GPU" in str(each) for each in scores(engine.daemon.socket, gpu).values())
    assert engine.sessions() == []


def test_network_rules_through_a_gateway(tmp_path):
    subprocess.run("ip address add 192.0.2.1/32 dev lo".split(), check=True)
    with Registry(host="192.0.2.1").serving() as server:
        server.blobs["file"] = b"served"
        port, key = server.server_port, "0123456789abcdef"
        config = f'[tenants.default]\nsystem = true\n[network]\nallow = ["*.example.test:{port}", "{server.name}"]\n'
        config += '[network.hosts]\n"a.example.test" = ["192.0.2.1"]\n"b.example.test" = ["192.0.2.1"]'
        with Engine(config) as engine, Gateway(engine.daemon, env={"NSCELL_GATEWAY_TOKEN": key}) as gateway:
            engine.load("base", busybox(), BASH)
            load = [os.environ["NSCELL_BIN"], "snapshots", "load", engine.folder / "image.tar", "--socket", gateway.url]
            subprocess.run(load, check=True, env=os.environ | {"NSCELL_KEY": key})
            probe = f"$(for n in a b; do wget -qO- http://$n.example.test:{port}/file || printf denied; done)"
            rules = {
                "public": ("", "servedserved", "servedserved"),
                "closed": ('[environment]\nnetwork_mode = "no-network"', "denieddenied", "denieddenied"),
                "phases": (
                    '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.example.test"]',
                    "serveddenied",
                    "servedserved",
                ),
            }
            for name, (rule, agents, verifiers) in rules.items():
                check = f"grep -qx {agents} /tmp/answer && [ {probe} = {verifiers} ]"
                task(tmp_path / "tasks" / name, check, f"echo {probe} >/tmp/answer", rule)
            assert scores(gateway.url, tmp_path / "tasks", NSCELL_KEY=key) == dict.fromkeys(rules, 1)


def test_tasks_wait_for_room_longer_than_they_may_take_to_start(tmp_path):
    with Engine("scheduler.slots = 1") as engine:
        engine.load("base", busybox(), BASH)
        config = '[environment]\ndocker_image = "base"\ncpus = 1\nbuild_timeout_sec = 5'
        for name in "abc":
            task(
                tmp_path / "tasks" / name,
                solution="sleep 3; echo solved >/tmp/answer",
                config=config,
                files={".keep": ""},
            )
        assert scores(engine.daemon.socket, tmp_path / "tasks") == dict.fromkeys("abc", 1)
        lines = [line for line in engine.daemon.log.read_text().splitlines() if "session " in line]
        assert ["opened" in line for line in lines] == [True, False] * 3


def test_a_harness_that_is_killed_leaves_nothing(engine, tmp_path):
    task(tmp_path / "tasks/long", solution="sleep 1000")
    # The same command, with less patience for a harness that has gone.
    (tmp_path / "sitecustomize.py").write_text("import nscell._tasks.project as p\np.IDLE_SECONDS = 5")
    harbor = start(engine.daemon.socket, tmp_path / "tasks", PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}")

    def is_solving():
        sessions = [each["session"] for each in engine.sessions() if each["label"].endswith("main")]
        return sessions and "solve.sh" in str(engine.daemon.call("process_list", session=sessions[0]))

    wait_until(is_solving, "the agent is at work")
    harbor.kill()
    harbor.wait()
    wait_until(lambda: not engine.sessions(), "its session has ended")


def read(folder, text, **variables):
    (folder / "compose.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return compose.read([compose.load(folder / "compose.yaml")], folder, variables)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_variables_in_a_compose_file(tmp_path, encoding):
    (tmp_path / ".env").write_text(
        "export F='$a b'\r\nG=\"x\\n${F}\" # note\r\nA=lost # note\r\n", encoding="utf-8-sig"
    )
    text = "$A|${A}|$$A|${E:-d}|${E-d}|${U-${A}}|${A:+y}|${U:+y}|$F|$G|é"
    document = f"services:\r\n  a:\r\n    image: a\r\n    environment: ['T={text}', A, U]\r\n".encode(encoding)
    assert read(tmp_path, document, A="a", E="")[0].env == {"T": "a|a|$A|d||a|y||$a b|x\n$a b|é", "A": "a"}


@pytest.mark.parametrize(
    ("services", "cause"),
    [
        ("a: {image: '${U:?set it}'}", "the variable U is needed: set it"),
        ("a: {image: a, depends_on: [b]}", "'b' is missing"),
        ("a: {image: a, depends_on: [b]}, b: {image: b, depends_on: [a]}", "cycle"),
        ("a: {image: a, volumes: ['v:/x']}, b: {image: b, volumes: ['v:/x:ro']}", "a and b share v"),
        ("a: {image: a, network_mode: 'service:b'}", "network_mode"),
        ("a: {image: a, mem_limit: lots}", "not a size"),
        ("a: {image: a, deploy: {resources: {reservations: {devices: [{count: 1}]}}}}", "GPU"),
        ("a: {image: a, command: 7}", "malformed"),
        ("a: &a [*a]", "more than"),
        ("a: [", "cannot read"),
    ],
)
def test_a_compose_file_that_cannot_be_carried_out_is_refused(tmp_path, services, cause):
    with pytest.raises(compose.TaskRefused) as refusal:
        read(tmp_path, f"services: {{{services}}}")
    assert cause in str(refusal.value)
