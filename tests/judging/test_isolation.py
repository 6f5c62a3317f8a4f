"""`case_isolation` and `total_ms`: what cases share, and what one costs the others."""

import pytest
from harness import Daemon
from outside import cold_and_warm, wait_for_load

SHARED = ["process", "interpreter"]
shared = pytest.mark.parametrize("isolation", SHARED)
EXEC = "import sys\nexec(sys.stdin.readline())"


def statuses(result):
    return [case["status"] for case in result["cases"]]


def lines(*pairs):
    return [{"stdin": stdin, "expected": expected} for stdin, expected in pairs]


@shared
@pytest.mark.host_only
def test_a_bad_case_costs_only_itself(python, isolation):
    bad = {
        "while True: pass": "timeout",
        "import time; time.sleep(600)": "timeout",
        "1 / 0": "error",
        "sys.exit(3)": "error",
        "import os; os._exit(4)": "error",
        "import os; os.abort()": "signaled",
        "x = b'x' * (300 << 20)": "out_of_memory",
        "import os; os.kill(-1, 9) if os.getppid() > 1 else 0; os.kill(os.getpid(), 9)": "signaled",
        "import os; os.closerange(0, 100); os._exit(1)": "error",
        "sys.stdout.close(); sys.stdout = sys.stderr = None": "wrong_answer",
        "import builtins; builtins.print = None": "wrong_answer",
        "import signal; signal.alarm(1)": "wrong_answer",
        "import subprocess; subprocess.Popen('sleep 0.1; echo late', shell=True); sys.exit(2)": "error",
    }
    cases = [case for stdin in bad for case in lines((stdin, "7"), ("print(7)", "7"))]
    result = python(EXEC, cases=cases, case_isolation=isolation, limits={"wall_ms": 3000, "memory_mb": 64})
    assert statuses(result) == [status for wrong in bad.values() for status in (wrong, "ok")]
    assert (result["cases_passed"], result["cases_total"]) == (len(bad), 2 * len(bad))
    assert [case["exit_code"] for case in result["cases"][4:10:2]] == [1, 3, 4]


PROGRAMS = {
    "bytes": "import sys; sys.stdout.buffer.write(sys.stdin.buffer.readline())",
    "descriptors": "import os; os.write(1, os.read(0, os.fstat(0).st_size))",
    "open(0)": "print(open(0).read())",
    "/dev/stdin": "print(open('/dev/stdin').read(), file=open('/dev/stdout', 'w'))",
    "exit()": "print(input()); exit()",
    "global": "def f():\n    global x\n    x = input()\nif __name__ == '__main__':\n    f(); print(x)",
    "a thread": "import threading, time; threading.Thread(target=lambda: (time.sleep(0.01), print(input()))).start()",
    "a pool": "from concurrent.futures import *; pool = ThreadPoolExecutor(); pool.submit(lambda: print(input()))",
    "atexit": "import atexit; atexit.register(print, input())",
    "a finaliser": "import os\nclass A:\n    def __del__(self): print(self.x, os.sep * 0)\na = A(); a.x = input()",
    "a cycle": "import os\nclass A:\n    def __del__(a): os.write(1, a.x)\na = A(); a.x, a.me = input().encode(), a",
    "a wrapper": "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print(input())",
    "fresh names": "assert 'x' not in globals(); x = input(); print(x)",
    "recursion": "def f(n): return n and f(n - 1)\nf(990); print(input())",
    "its own module": "import fractions; print(fractions.echo())",
}


@shared
@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_programs_behave_as_in_a_jail_of_their_own(daemon, isolation, code):
    files = {"fractions.py": "def echo(): return input()"} if "fractions" in code else {}
    cases = lines(*[(f"é{n}\n", f"é{n}") for n in range(3)])
    assert statuses(daemon.run(code, cases=cases, files=files, case_isolation=isolation)) == ["ok"] * 3


def test_an_interpreter_frees_each_cases_memory(daemon):
    code = "import typing\nclass A:\n    def f(self): pass\ntyping.List[A]\nkept = b'x' * (20 << 20)"
    result = daemon.run(code, cases=[{}] * 10, case_isolation="interpreter", limits={"memory_mb": 64})
    assert result["cases_passed"] == 10


@shared
def test_a_traceback_and_the_times_are_the_cases_own(python, isolation):
    spin = "import time; end = time.process_time() + 0.3; [0 for _ in iter(lambda: time.process_time() < end, False)]"
    cases = lines((spin, ""), ("1 / 0", ""))
    apart, together = (python(EXEC, cases=cases, case_isolation=kind)["cases"] for kind in ("jail", isolation))
    assert together[1]["stderr"] == apart[1]["stderr"] and "ZeroDivisionError" in apart[1]["stderr"]
    assert together[0]["cpu_time_ms"] >= 300
    assert together[0]["isolation"]["warm"] == apart[0]["isolation"]["warm"]


LEAVINGS = [
    "echo x > new",
    "echo x > given",
    "rm given",
    "chmod 0 given",
    "mkdir /tmp/d",
    "echo x > ~/f",
    "echo x > /dev/shm/f",
    "setsid sleep 600 &",
    "ipcmk -M 4096",
    "true",
]
LOOK = """ls -l given | cut -c-10; cat given; find . /tmp ~ /dev/shm | sort
cat /proc/sysvipc/shm /proc/[0-9]*/comm | grep -c -e sleep -e 4096"""


@pytest.mark.parametrize(
    ("language", "code"), [("sh", 'eval "$(cat)"'), ("python", "import os, sys; os.system(sys.stdin.read())")]
)
def test_a_process_finds_nothing_of_an_earlier_case(daemon, language, code):
    cases = [{"stdin": each} for leaving in LEAVINGS for each in (LOOK, leaving)] + [{"stdin": LOOK}]
    result = daemon.run(code, language, cases=cases, files={"given": "7\n"}, case_isolation="process")
    seen = {case["stdout"] for case in result["cases"][::2]}
    assert len(seen) == 1 and "\n7\n" in seen.pop()


@shared
@cold_and_warm
def test_cases_share_jails_and_requests_do_not(daemon, isolation, warm):
    code = "import os, random; print(os.stat('/sandbox/main.py').st_ctime_ns, os.getpid(), random.random())"
    runs = [daemon.run(code, cases=[{}] * 40, case_isolation=isolation, warm=warm) for _ in range(2)]
    first, second = ([case["stdout"].split() for case in run["cases"]] for run in runs)
    jails = {jail for jail, _, _ in first}
    assert len(jails) < 20 and not jails & {jail for jail, _, _ in second}
    processes = {(jail, pid) for jail, pid, _ in first}
    assert len(processes) == (40 if isolation == "process" else len(jails))
    assert len({number for _, _, number in first}) == 40


@pytest.mark.parametrize(
    ("language", "code", "isolation"),
    [
        ("python", "def f(:", "process"),
        ("python", "if 1:\nx", "interpreter"),
        ("sh", "if then", "process"),
        *[
            pytest.param(language, "f(( }", "process", marks=pytest.mark.toolchains)
            for language in ("bash", "javascript", "ruby", "r")
        ],
    ],
)
def test_a_program_that_cannot_be_parsed_fails_once(daemon, language, code, isolation):
    result = daemon.run(code, language, cases=[{}] * 101, case_isolation=isolation)
    assert (result["status"], result["cases_passed"], result["cases_total"]) == ("compile_error", 0, 101)
    assert result["stderr"] and "cases" not in result


@shared
def test_a_syntax_error_in_other_text_is_one_cases_failure(daemon, isolation):
    result = daemon.run(EXEC, cases=lines(("(", ""), ("pass", "")), case_isolation=isolation)
    assert statuses(result) == ["error", "ok"]


@pytest.mark.toolchains
def test_compiled_programs_share_jails(daemon):
    code = '#include <stdio.h>\nint main() { int n; scanf("%d", &n); printf("%d", 12 / n); }'
    result = daemon.run(code, "c", cases=lines(("2", "6"), ("0", ""), ("3", "4")), case_isolation="process")
    assert statuses(result) == ["ok", "signaled", "ok"]


@shared
def test_a_budget_holds_for_each_case(daemon, isolation):
    cases = lines(("print(1)", "1"), ("open('f', 'w')", ""), ("import os; os.fork()", ""), ("print(1)", "1"))
    result = daemon.run(EXEC, cases=cases, case_isolation=isolation, allow=["io"])
    assert statuses(result) == ["ok", "refused", "refused", "ok"]


@pytest.mark.parametrize("isolation", ["jail", *SHARED])
@pytest.mark.parametrize("code", ["while True: pass", "import time; time.sleep(600)"], ids=["loop", "sleep"])
def test_an_endless_program_costs_one_budget(daemon, isolation, code):
    limits = {"wall_ms": 600_000, "total_ms": 500}
    result = daemon.run(code, cases=[{}] * 500, case_isolation=isolation, limits=limits)
    assert (result["status"], result["limits_hit"], result["cases_total"]) == ("timeout", ["total_ms"], 500)
    assert len(result["cases"]) < 500


def test_a_failure_before_the_budget_is_spent_stands(daemon):
    cases = lines(("print(1)", "2"), *[("while True: pass", "")] * 50)
    result = daemon.run(EXEC, cases=cases, case_isolation="interpreter", limits={"total_ms": 2000})
    assert (result["status"], result["limits_hit"]) == ("wrong_answer", ["total_ms"])


def test_short_cases_add_up(daemon):
    fields = {"cases": [{}] * 40, "case_isolation": "interpreter"}
    code = "import time; time.sleep(0.05)"
    assert daemon.run(code, limits={"total_ms": 1000}, **fields)["status"] == "timeout"
    assert daemon.run(code, limits={"total_ms": 60_000}, **fields)["cases_passed"] == 40


@shared
def test_many_cases_let_another_client_have_turns_and_can_be_cancelled(isolation):
    code = "import time\nend = time.process_time() + 0.05\nwhile time.process_time() < end: pass"
    with Daemon("[scheduler]\nslots = 1") as daemon, daemon.connect() as greedy:
        greedy.send(1, language="python", code=code, cases=[{}] * 10_000, case_isolation=isolation)
        wait_for_load(daemon, computing=1)
        assert daemon.result(argv=["true"])["status"] == "ok"
        greedy.send(2, "cancel", target=1)
        result = next(reply for reply in iter(greedy.receive, None) if reply["id"] == 1)["result"]
        assert result["status"] == "cancelled" and result["cases_passed"] < 10_000


@pytest.mark.parametrize(
    ("compare", "right", "wrong"),
    [
        ("tokens_any_case", [("YES\nno", "yes NO"), ("É", "é")], [("yes", "yess")]),
        (
            "numbers",
            [("0.3333333", "0.333333333"), ("2.0000001", "2"), ("+7", "7"), ("1000000001.0", "1e9")],
            [
                ("11", "0011"),
                ("1000000001", "1000000000"),
                ("1000000001.0", "1000000000"),
                (f"{10**30 + 1}", f"{10**30}"),
            ],
        ),
        (
            "livecodebench",
            [(" 1.50  2\n\n", "1.5 2.0"), ("a b \r\n c", "a b\nc"), ("-0", "0"), ("1e2", "100")],
            [("a  b", "a b"), ("1\n\n2", "1\n2"), ("1 2", "1\n2"), ("0.1", "0.10000000000000001"), ("A", "a")],
        ),
    ],
)
def test_comparators(daemon, compare, right, wrong):
    result = daemon.result(argv=["cat"], cases=lines(*right, *wrong), compare=compare, case_isolation="process")
    assert statuses(result) == ["ok"] * len(right) + ["wrong_answer"] * len(wrong)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"case_isolation": "process"}, "case_isolation"),
        ({"limits": {"total_ms": 5}}, "total_ms"),
        ({"cases": [{}], "case_isolation": "thread"}, "thread"),
        ({"cases": [{}], "case_isolation": "interpreter", "language": "sh"}, "Python"),
        ({"cases": [{}], "function": "f", "language": "sh"}, "Python"),
        ({"cases": [{}], "function": "f()"}, "function"),
        ({"cases": [{"args": []}]}, "function"),
        ({"cases": [{"expected": ""}], "function": "f"}, "returns"),
        ({"cases": [{}, {"args": [{"$set": [[]]}]}], "function": "f"}, "cases[1].args"),
        ({"cases": [{"returns": {"$pickle": ""}}], "function": "f"}, "$pickle"),
        ({"tests": "pass", "entry_points": ["a b"]}, "entry_points"),
        ({"tests": "pass", "entry_points": ["f"], "cases": [{}]}, "either"),
        ({"checker": {"language": "sh", "code": ":", "protocol": "kattis"}}, "cases"),
    ],
)
def test_fields_that_do_not_go_together_are_named(daemon, fields, named):
    error = daemon.error(**{"language": "python", "code": "pass"} | fields)
    assert error["code"] == "invalid_request" and named in error["message"]


DEEPEST = """import sys
limit = int(input())
if limit: sys.setrecursionlimit(limit)
def down(n):
    try: return down(n + 1)
    except RecursionError: return n
print(sys.getrecursionlimit(), down(0) if limit < 9999 else 0)"""


@shared
def test_the_recursion_limit_is_that_of_a_fresh_python(python, isolation):
    cases = [{"stdin": str(limit)} for limit in [0, 2000, 60, 2**31 - 1, 0] * 4]
    fresh, here = (python(DEEPEST, cases=cases, case_isolation=each)["cases"] for each in ("jail", isolation))
    for expected, found in zip(fresh, here, strict=True):
        (limit, depth), (our_limit, our_depth) = (map(int, case["stdout"].split()) for case in (expected, found))
        # Python counts a call of `exec` only until it has specialised that call.
        assert our_limit == limit and our_depth - depth in (0, 1)


@pytest.mark.parametrize(
    "code",
    [
        "import fileinput; print(next(fileinput.input()))",
        "import asyncio as a; loop = a.get_event_loop(); print(loop.run_until_complete(a.sleep(0, 2))); loop.close()",
        "from decimal import *; print(Decimal('2.1').quantize(1)); getcontext().rounding = ROUND_UP",
        "import sys; print(2 if sys.get_int_max_str_digits() else 0); sys.set_int_max_str_digits(0)",
        "import math; math.kept = getattr(math, 'kept', []) + [b'x' * (40 << 20)]; print(2)",
    ],
)
def test_what_a_script_leaves_in_its_interpreter_fails_no_later_case(daemon, code):
    fields = {"cases": lines(("2", "2")) * 4, "case_isolation": "interpreter", "limits": {"memory_mb": 72}}
    assert statuses(daemon.run(code, **fields)) == ["ok"] * 4


def test_only_a_new_kind_of_crash_is_tried_again(daemon):
    count = "sys.count = getattr(sys, 'count', 0) + 1; print(sys.count)"
    cases = lines((count, "1"), (count, "wrong"), (f"{count}; 1 / 0", ""), (f"{count}; 1 / 0", ""))
    result = daemon.run(EXEC, cases=cases, case_isolation="interpreter")
    assert statuses(result) == ["ok", "wrong_answer", "error", "error"]
    assert [case["stdout"] for case in result["cases"]] == ["1\n", "2\n", "1\n", "2\n"]
