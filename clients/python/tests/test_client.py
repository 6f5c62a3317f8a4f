import asyncio
import contextlib
import itertools
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nscell
import pytest
from harness import PATIENCE, Daemon, wait_until
from nscell._request import RunOptions
from programs import PLOT, PNG, SLEEP


def running(daemon, count):
    wait_until(lambda: daemon.load()["running"] == count, f"{count} programs run")


def test_a_run_and_a_session_name_their_environment():
    client = nscell.Client()
    for call in lambda: client.run("pass", environment="absent"), lambda: client.session(environment="absent"):
        with pytest.raises(nscell.RequestError, match='no environment "absent"'):
            call()


def test_a_run_takes_input_and_gives_output_and_files():
    code = (
        "import os, sys; print(input(), sys.argv[1], os.environ['A']); open('out', 'wb').write(open('in', 'rb').read())"
    )
    result = nscell.run(code, stdin="é\n", args=["x"], env={"A": "b"}, files={"in": b"\xff\0"})
    assert (result.ok, result.exit_code, result.stdout) == (True, 0, "é x b\n")
    assert [(file.path, file.data) for file in result.artifacts] == [("out", b"\xff\0")]
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_failing_program_is_a_result():
    result = nscell.run("echo no >&2; exit 3", "sh")
    assert (result.status, result.exit_code, result.stderr) == ("error", 3, "no\n")
    assert nscell.run(SLEEP, timeout=0.2).status == "timeout"


def test_bytes_that_are_not_text_are_exact():
    assert nscell.run(argv=["cat"], stdin=b"a\xff").stdout_bytes == b"a\xff"


def test_cases_are_results_too():
    cases = [{"stdin": "1", "expected": "2"}, {"stdin": b"2", "expected": b"5"}]
    assert [case.status for case in nscell.run("print(2 * int(input()))", cases=cases).cases] == ["ok", "wrong_answer"]


def test_input_may_be_larger_than_a_request():
    data = b"\xff" * (70 << 20)
    assert nscell.run(argv=["wc", "-c"], stdin=data, timeout=PATIENCE).stdout == f"{len(data)}\n"
    assert nscell.run(argv=["true"], stdin=data).ok


@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        ({"language": "cobol"}, "unsupported_language", "cobol"),
        ({"limits": {"memory": 1}}, "invalid_request", "memory"),
        ({"alow": ["io"]}, "invalid_request", "alow"),
        ({"allow": "io"}, "invalid_request", "allow"),
        ({"timeout": 0}, "invalid_request", "timeout"),
        ({"stdin": object()}, "invalid_request", "object"),
        ({"stdin": "\ud800"}, "invalid_request", "surrogate"),
        ({"limits": {"memory_mb": 10**9}}, "not_permitted", "memory_mb"),
        ({"files": {"big": "x" * (64 << 20)}}, "too_large", "session"),
    ],
)
def test_a_bad_request_names_its_cause(options, code, named):
    with pytest.raises(nscell.RequestError, match=named) as caught:
        nscell.run("print(1)", **options)
    assert pickle.loads(pickle.dumps(caught.value)).code == code
    assert nscell.run("print(1)").ok


def test_no_daemon_says_how_to_start_one(tmp_path):
    with pytest.raises(nscell.DaemonUnavailable, match="absent.*nscell serve"):
        nscell.Client(tmp_path / "absent").run("print(1)")
    with pytest.raises(nscell.DaemonUnavailable, match="nscell serve"):
        asyncio.run(nscell.AsyncClient(tmp_path / "absent").info())


def test_a_lost_daemon_is_an_error_and_a_restarted_one_is_found():
    with Daemon() as daemon, nscell.Client(daemon.socket) as client:
        events = client.stream(f"print(1)\n{SLEEP}")
        next(events)
        assert client.run("print(1)").ok
        daemon.stop(signal.SIGKILL)
        with pytest.raises(nscell.DaemonUnavailable):
            list(events)
        daemon.start()
        assert client.run("print(1)").ok


def test_streaming_never_splits_a_character():
    code = "import os, time\nfor b in 'é€'.encode(): os.write(1, bytes([b])); time.sleep(0.02)\nos.write(2, b'e')"
    *pieces, result = nscell.Client().stream(code)
    assert "".join(piece.text for piece in pieces if piece.stream == "stdout") == "é€"
    assert [piece.data for piece in pieces if piece.stream == "stderr"] == [b"e"]
    assert result.ok


def test_leaving_a_stream_cancels_its_run(daemon):
    for event in nscell.Client().stream(f"print('early')\n{SLEEP}", timeout=600):
        assert event.text.startswith("early")
        break
    running(daemon, 0)


def test_closing_the_client_cancels_another_threads_run(daemon):
    client = nscell.Client()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.run, SLEEP, timeout=600)
        running(daemon, 1)
        client.close()
        assert isinstance(call.exception(PATIENCE), nscell.DaemonUnavailable)
    running(daemon, 0)


def test_ctrl_c_cancels_the_run_and_leaves_the_client_usable(daemon):
    interrupter = threading.Thread(target=lambda: (running(daemon, 1), os.kill(os.getpid(), signal.SIGINT)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        interrupter.start()
        nscell.run(SLEEP, timeout=600)
    signal.signal(signal.SIGINT, previous)
    interrupter.join()
    running(daemon, 0)
    assert nscell.run("print(2)").stdout == "2\n"


def test_map_keeps_order_and_lets_a_program_override_the_shared_options():
    programs = [
        "import time; time.sleep(0.3); print(input())",
        {"id": "a", "op": "run", "language": "sh", "code": "cat", "stdin": "own\n", "limits": {"pids": 9}},
        {"argv": ["cat"]},
    ]
    results = list(nscell.Client().map(programs, stdin="shared\n", limits={"memory_mb": 99}))
    assert [result.stdout for result in results] == ["shared\n", "own\n", "shared\n"]
    assert {"pids": 9, "memory_mb": 99}.items() <= results[1].isolation["limits"].items()


def test_map_reports_a_declined_request_in_its_place():
    programs = ["print(1)", " ", {"code": "x", "stdin": object()}, "print(2)"]
    first, blank, odd, last = nscell.Client().map(programs, return_exceptions=True)
    assert (first.stdout, blank.code, odd.code, last.stdout) == ("1\n", "invalid_request", "invalid_request", "2\n")
    results = nscell.Client().map(programs)
    assert next(results).ok
    with pytest.raises(nscell.RequestError):
        next(results)
    with pytest.raises(TypeError, match="iterable of programs"):
        list(nscell.Client().map("print(1)"))


def test_map_holds_little_of_an_endless_batch(daemon):
    text = "x" * 500_000
    tracemalloc.start()
    try:
        results = nscell.Client().map(itertools.repeat({"argv": ["cat"], "stdin": text}), concurrency=4)
        assert all(result.stdout == text for result in itertools.islice(results, 200))
        assert tracemalloc.get_traced_memory()[1] < 60 << 20
    finally:
        tracemalloc.stop()
    results.close()
    running(daemon, 0)


def echo(client, number):
    return int(client.run(argv=["echo", str(number)]).stdout)


def test_threads_share_a_client():
    client = nscell.Client()
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda number: echo(client, number), range(200))) == list(range(200))


def test_forked_children_share_a_client_and_spare_the_parents_run():
    client = nscell.Client()
    events = client.stream("import time; print(1); time.sleep(1); print(2)")
    next(events)
    assert echo(client, 0) == 0

    def child(base):
        events.close()
        assert [echo(client, base + step) for step in range(20)] == list(range(base, base + 20))
        client.close()

    children = [multiprocessing.get_context("fork").Process(target=child, args=[base]) for base in (100, 200, 300)]
    for process in children:
        process.start()
    assert [echo(client, number) for number in range(20)] == list(range(20))
    for process in children:
        process.join(PATIENCE)
    assert [process.exitcode for process in children] == [0, 0, 0]
    assert list(events)[-1].ok


def test_async_runs_streams_and_maps_on_one_loop_after_another():
    client = nscell.AsyncClient()

    async def main():
        assert (await client.run("print(1)")).stdout == "1\n"
        *pieces, result = [event async for event in client.stream("print(2)")]
        assert "".join(piece.text for piece in pieces) == result.stdout == "2\n"
        assert [int(result.stdout) async for result in client.map(f"print({n})" for n in range(9))] == list(range(9))

    asyncio.run(main())
    asyncio.run(main())


def test_more_async_calls_than_descriptors():
    script = """
import asyncio, resource, nscell
resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
async def main(client):
    results = await asyncio.gather(*(client.run(argv=["echo", str(n)]) for n in range(400)))
    assert [int(result.stdout) for result in results] == list(range(400))
asyncio.run(main(nscell.AsyncClient()))
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_cancelling_a_task_cancels_its_run(daemon):
    async def main():
        task = asyncio.create_task(nscell.AsyncClient().run(SLEEP, timeout=600))
        await asyncio.to_thread(running, daemon, 1)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        running(daemon, 0)

    asyncio.run(main())


def test_a_notebook_shows_figures_and_no_markup_of_the_programs():
    result = nscell.run(f"print('<script>')\n{PLOT}", timeout=PATIENCE)
    page = result._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert 'src="data:image/png;base64,iVBOR' in page
    assert result.images[0]._repr_png_().startswith(PNG)


def test_a_summary_keeps_both_ends_the_error_and_the_reason():
    text = nscell.run("print('A' + 'x' * 9000 + 'Z'); raise SystemExit('why')").summary(100)
    assert text.startswith("Axx") and "xxZ\n[stderr]\nwhy\n[error] " in text
    assert "[... 8907 characters cut ...]" in text


def test_every_field_of_a_request_has_a_type(daemon):
    known = set(re.findall(r"`(\w+)`", daemon.error(nonsense=1)["message"].partition("expected one of")[2]))
    # These are arguments or methods of their own.
    known -= {"code", "language", "session", "interpreter", "stream", "stdin_open"}
    assert known == set(RunOptions.__annotations__) - {"timeout"}
