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
from harness import PATIENCE, Daemon, wait_until
from harness import nscell as command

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
        head = Node(stack.enter_context(Daemon()), HEAD, "--head", "--include-dashboard=false", f"--temp-dir={scratch}")
        stack.callback(head.kill)
        wait_until(head.started, "Ray's head is up")
        worker = Node(stack.enter_context(Daemon()), WORKER, f"--address={ADDRESS}")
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


def test_a_batch_uses_both_nodes_and_keeps_its_order(nodes):
    programs = [f"print({n})" for n in range(80)] + [" "]
    *results, blank = nscell.ray.map(programs, chunk_size=4, return_exceptions=True)
    assert [int(result.stdout) for result in results] == list(range(80))
    assert blank.code == "invalid_request"
    assert all(node.runs() for node in nodes)


def test_an_eval_agrees_with_the_command(nodes, files, daemon, tmp_path):
    samples, problems = files
    flags = ["--problems", problems, "-k", "1,5,100", "--timeout", "60", "--json", "-o", tmp_path / "one"]
    expected = json.loads(command("eval", samples, *flags, "--socket", daemon.socket).stdout)
    score = nscell.ray.evaluate(samples, problems, k=[1, 5, 100], timeout=60, chunk_size=4)
    assert verdicts(score) == verdicts(expected) and 0 < score["pass@1"] < score["pass@5"]
    assert score.keys() == expected.keys()
    for name in score.keys() - {"results"}:
        assert score[name] == pytest.approx(expected[name])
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
