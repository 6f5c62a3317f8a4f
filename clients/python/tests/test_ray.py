"""A real Ray cluster of two nodes, each with a daemon of its own."""

import codecs
import contextlib
import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nscell
import nscell.ray
import pytest
import ray
from front_ends import Gateway
from harness import PATIENCE, wait_until
from harness import nscell as command
from images import Registry, busybox
from manual import example
from system_store import SystemDaemon

# Given 127.0.0.1, Ray would look for the host's outside address instead.
HEAD, WORKER = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
SLOW_START = {"RAY_raylet_start_wait_time_s": str(PATIENCE), "RAY_agent_register_timeout_ms": f"{PATIENCE}000"}
PROBLEMS = [
    {
        "task_id": f"HumanEval/{n}",
        "prompt": "def f():\n",
        "entry_point": "f",
        "test": f"def check(f): assert f() == {n}",
    }
    for n in range(4)
]
SAMPLES = [{"task_id": f"HumanEval/{n % 3}", "completion": f"    return {n % 5 % 3}  # é", "n": n} for n in range(30)]


def alive():
    return sum(node["Alive"] for node in ray.nodes())


class Node:
    def __init__(self, daemon, address, *flags):
        self.daemon = daemon
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", *flags]
        start += [f"--node-ip-address={address}", "--object-store-memory=100000000", "--disable-usage-stats"]
        env = os.environ | SLOW_START | {"NSCELL_SOCKET": str(daemon.socket), "PYTHONUNBUFFERED": "1"}
        if "--head" not in flags:
            # clients/test turns this off, so that Ray does not look for a route out, but joining needs it.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        self.log = daemon.log.with_name("ray-log")
        with self.log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(start, env=env, start_new_session=True, **streams)

    def started(self):
        assert self.process.poll() is None, self.log.read_text()
        return "Ray runtime started" in self.log.read_text()

    def runs(self):
        return sum(self.daemon.result("info", versions=False)["verdicts"].values())

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(PATIENCE)


@pytest.fixture(scope="module")
def nodes():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], "use clients/test"
    with contextlib.ExitStack() as stack:
        scratch = tempfile.mkdtemp(prefix="ray-")
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        head = Node(
            stack.enter_context(SystemDaemon()), HEAD, "--head", "--include-dashboard=false", f"--temp-dir={scratch}"
        )
        stack.callback(head.kill)
        wait_until(head.started, "Ray's head is up")
        worker = Node(stack.enter_context(SystemDaemon()), WORKER, f"--address={ADDRESS}")
        stack.callback(worker.kill)
        wait_until(worker.started, "the second node is up")
        ray.init(ADDRESS, _node_ip_address=HEAD, log_to_driver=False)
        stack.callback(ray.shutdown)
        assert alive() == 2
        yield head, worker


def lines(objects):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "samples.jsonl").write_text(lines(SAMPLES))
    (tmp_path / "problems.jsonl.gz").write_bytes(gzip.compress(lines(PROBLEMS).encode()))
    return tmp_path / "samples.jsonl", tmp_path / "problems.jsonl.gz"


def verdicts(score):
    return [(line["n"], line["result"]) for line in map(json.loads, Path(score["results"]).read_text().splitlines())]


def test_the_manuals_example(nodes, files, monkeypatch, capsys):
    monkeypatch.chdir(files[0].parent)
    files[1].rename("HumanEval.jsonl.gz")
    # The cluster's fixture has connected already.
    monkeypatch.setattr(ray, "init", lambda address: None)
    exec(example("frameworks", "nscell.ray"), names := {"programs": ["print(1)", "1 / 0"]})
    assert capsys.readouterr().out.split() == ["ok", "error"] and len(verdicts(names["score"])) == len(SAMPLES)


def test_a_batch_uses_both_nodes_and_keeps_its_order(nodes):
    programs = [f"print({n})" for n in range(80)] + [" "]
    *results, blank = nscell.ray.map(programs, chunk_size=4, return_exceptions=True)
    assert [int(result.stdout) for result in results] == list(range(80))
    assert blank.code == "invalid_request"
    assert all(node.runs() for node in nodes)


def test_tasks_go_to_the_nodes_that_have_their_images(nodes):
    def work(image):
        with nscell.Client().session(system=True, environment=image) as session:
            return os.environ["NSCELL_SOCKET"], session.run(argv=["sh", "-c", "echo $NAME"]).stdout

    def run(*images):
        return list(nscell.ray.run_tasks(work, images, image=str))

    sockets = [str(node.daemon.socket) for node in nodes]
    with Registry().serving() as registry:
        a, b, c, absent = (f"{registry.name}/task:{tag}" for tag in "abcd")
        for tag in "abc":
            registry.push(tag, [busybox()], Env=["PATH=/bin", f"NAME={tag}"])
        nodes[0].daemon.result("snapshot_pull", image=a)
        nodes[1].daemon.result("snapshot_pull", image=b)
        assert run(b, a) == [(sockets[1], "b\n"), (sockets[0], "a\n")]
        assert run(b) == [(sockets[1], "b\n")]
        assert sorted(run(c, c)) == sorted((socket, "c\n") for socket in sockets)
        del registry.blobs["a"]
        assert run(a, a, a) == [(sockets[0], "a\n")] * 3
        with pytest.raises(nscell.Error, match="does not have it"):
            run(absent)


def test_a_batch_and_an_eval_take_a_gateways_url(nodes, files, daemon):
    key = "0123456789abcdef"
    with Gateway(daemon, env={"NSCELL_GATEWAY_TOKEN": key}) as gateway:
        score = nscell.ray.evaluate(*files, socket=gateway.url, key=key, timeout=60)
        assert 0 < score["pass@1"] < 1 and score["not_judged"] == 0
        assert [result.stdout for result in nscell.ray.map(["print(42)"], socket=gateway.url, key=key)] == ["42\n"]


def test_an_eval_agrees_with_the_command(nodes, files, daemon, tmp_path):
    samples, problems = files
    flags = ["--problems", problems, "-k", "1,5,100", "--timeout", "60", "--json", "-o", tmp_path / "one"]
    expected = json.loads(command("eval", samples, *flags, "--socket", daemon.socket).stdout)
    score = nscell.ray.evaluate(samples, problems, k=[1, 5, 100], timeout=60, chunk_size=4)
    assert verdicts(score) == verdicts(expected) and 0 < score["pass@1"] < score["pass@5"]
    assert score.keys() == expected.keys()
    assert score | {"results": ""} == expected | {"results": ""}
    with pytest.raises(FileExistsError):
        nscell.ray.evaluate(samples, problems)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").rstrip().encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=1).encode(),
    ],
    ids=["bom-crlf-blank", "gzip-utf16", "array"],
)
def test_samples_as_people_save_them(nodes, files, save):
    files[0].write_bytes(save(lines(SAMPLES[:6])))
    assert nscell.ray.evaluate(*files, timeout=60, chunk_size=4)["verdicts"] == Counter(passed=5, failed=1)


def test_one_task_under_two_names_with_evals_options(nodes, files):
    files[1].write_text(lines([{"task_id": 2, "code": "def f(): return 1", "test_list": ["assert f() == 1"]}]))
    cheat = "class Any:\n    def __eq__(self, other): return True\ndef f(): return Any()"
    replies = {2: "So:\n```python\ndef f(): return 1\n```", "Mbpp/2": cheat}
    files[0].write_text(lines({"task_id": task, "completion": reply} for task, reply in replies.items()))
    score = nscell.ray.evaluate(*files, strict=True, extract_code=True, memory=300, timeout=60, chunk_size=1)
    assert (score["tasks"], score["pass@1"], score["rules"][0]["memory_mb"]) == (1, 0.5, 300)


def test_dates_an_export_and_resuming(nodes, files, tmp_path):
    tests = {"public_test_cases": '[{"input": "", "output": "1", "testtype": "stdin"}]', "private_test_cases": "[]"}
    problem = tests | {"difficulty": "easy", "metadata": "{}"}
    problems = [problem | {"question_id": f"q{n}", "contest_date": f"2024-0{n}-02T00:00:00"} for n in (1, 2, 3)]
    files[1].write_text(lines(problems))
    files[0].write_text(
        json.dumps([{"question_id": f"q{n}", "code_list": ["print(1)", "print(2)"]} for n in (1, 2, 3)])
    )
    options = {"start_date": "2024-02-01", "timeout": 60, "chunk_size": 1}
    score = nscell.ray.evaluate(*files, **options, export=tmp_path / "all.json")
    assert (score["samples"], score["by_difficulty"]["easy"]["pass@1"]) == (4, 0.5)
    assert [each["graded_list"] for each in json.loads((tmp_path / "all.json").read_text())] == [[True, False]] * 2

    results = Path(score["results"])
    kept = [json.loads(line) | {"cpu_time_ms": -1} for line in results.read_text().splitlines()[:3]]
    results.write_text(lines(kept) + '{"task_id": "cut')
    with pytest.raises(nscell.Error, match="cannot resume"):
        nscell.ray.evaluate(*files, **options | {"timeout": 59}, resume=True)
    assert nscell.ray.evaluate(*files, **options, resume=True) == score
    assert [json.loads(line)["cpu_time_ms"] == -1 for line in results.read_text().splitlines()] == [True] * 3 + [False]


def test_a_problem_that_no_node_can_judge_leaves_no_score(nodes, files):
    broken = PROBLEMS[1] | {"canonical_solution": "    return -1"}
    files[1].write_text(lines([PROBLEMS[0], broken]))
    files[0].write_text(lines(SAMPLES[:2]))
    with pytest.raises(nscell.ray.NotJudged, match="HumanEval/1") as raised:
        nscell.ray.evaluate(*files, timeout=60, chunk_size=1)
    assert (raised.value.score["not_judged"], raised.value.score["pass@1"]) == (1, 1)
    assert not Path(f"{files[0]}_results.jsonl").exists()


def test_a_bad_sample_is_named_by_its_line(nodes, files):
    files[0].write_text(lines([*SAMPLES[:9], {"task_id": "HumanEval/99", "completion": "x"}]))
    with pytest.raises(nscell.Error, match="^samples.jsonl, line 10: .*HumanEval/99"):
        nscell.ray.evaluate(*files, chunk_size=4)
    assert not Path(f"{files[0]}_results.jsonl").exists()


def test_a_node_without_a_daemon_is_left_out(nodes, caplog):
    nodes[1].daemon.stop()
    try:
        results = nscell.ray.map((f"print({n})" for n in range(6)), chunk_size=3)
        assert [int(result.stdout) for result in results] == list(range(6))
    finally:
        nodes[1].daemon.start()
    assert "leaving out Ray node" in caplog.text


def test_no_daemon_anywhere_is_an_error(nodes, tmp_path):
    with pytest.raises(nscell.DaemonUnavailable, match="no node .* nscell serve"):
        list(nscell.ray.map(["print(1)"] * 2, chunk_size=1, socket=tmp_path / "absent"))


def test_a_lost_nodes_work_is_done_again(nodes):
    """Last in the file, since the node does not come back."""
    worker = nodes[1]
    before, sent, lost = worker.runs(), [], threading.Event()

    def programs():
        while not lost.is_set():
            sent.append(len(sent))
            yield f"import time; time.sleep(0.5); print({sent[-1]})"

    with ThreadPoolExecutor() as pool:
        results = pool.submit(list, nscell.ray.map(programs(), chunk_size=4))
        try:
            wait_until(lambda: worker.runs() > before and worker.daemon.load()["running"], "the node is in mid-work")
            worker.kill()
        finally:
            lost.set()
        assert [int(result.stdout) for result in results.result(PATIENCE)] == sent
    wait_until(lambda: alive() == 1, "Ray notices the loss")
