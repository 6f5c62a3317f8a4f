"""Python tests in every style are run, and a pass needs evidence."""

import pytest
from graded import RIGHT, WRONG, grades, refusal, scores

both_ways = pytest.mark.parametrize("same_process", [False, True], ids=["apart", "together"])
FUNCTIONS = "def test_zero():\n    assert add(0, 0) == 0\ndef test_sum():\n    assert add(1, 2) == 3\n"
UNITTEST = """import unittest
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(add(1, 2), 3)
    def test_zero(self): self.assertEqual(add(0, 0), 0)
"""
# Each has two tests, of which the wrong solution passes one.
STYLES = {
    "functions": FUNCTIONS,
    "imported": "from solution import add\n" + FUNCTIONS,
    "star": "from solution import *\n" + FUNCTIONS,
    "module": "import solution\n" + FUNCTIONS.replace("add(", "solution.add("),
    "pytest's runner": f"import pytest, sys\n{FUNCTIONS}sys.exit(pytest.main([__file__]))",
    "guarded calls": f"{FUNCTIONS}if __name__ == '__main__':\n    test_zero()",
    "parametrize": "import pytest\n@pytest.mark.parametrize('a, b', [(0, 0), (1, 2)])\n"
    "def test_it(a, b):\n    assert add(a, b) == a + b",
    "fixture and class": "import pytest\n@pytest.fixture\ndef two(): return 2\nclass TestIt:\n"
    "    def test_sum(self, two): assert add(1, two) == pytest.approx(3)\n"
    "    def test_zero(self): assert add(0, 0) == 0",
    "raises": "import pytest\ndef test_zero(): assert add(0, 0) == 0\n"
    "def test_it():\n    with pytest.raises(TypeError):\n        add(1, None)",
    "own skip": f"import pytest\n{FUNCTIONS}@pytest.mark.skip\ndef test_later(): assert False",
    "unittest": UNITTEST,
    "unittest's runner": UNITTEST + "unittest.main(exit=False)",
    "unittest's guarded runner": UNITTEST + "if __name__ == '__main__':\n    unittest.main()",
    "unittest's own skip": UNITTEST + "    @unittest.skip('later')\n    def test_later(self): self.fail()",
    "subtests": UNITTEST.replace(
        "self.assertEqual(add(1, 2), 3)", "\n        with self.subTest(): assert add(1, 2) == 3"
    ),
    "list": ["assert add(0, 0) == 0", "def test_it(): assert add(1, 2) == 3"],
}


@both_ways
@pytest.mark.parametrize("style", STYLES)
def test_each_test_is_run_and_counted(daemon, style, same_process):
    found = grades(daemon, STYLES[style], RIGHT, WRONG, partial=True, same_process=same_process)
    assert [(it["score"], it["passed"], it["total"]) for it in found] == [(1, 2, 2), (0.5, 1, 2)], found
    assert [it["same_process"] for it in found] == [same_process] * 2


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(1, 2) == 3",
        "if add(1, 2) != 3:\n    raise ValueError",
        "import sys\nsys.exit(add(1, 2) != 3)",
        "def main():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    main()",
        "def test_case(a, b):\n    assert add(a, b) == a + b\ntest_case(1, 2)",
        "def test_it():\n    assert add(1, 2) == 3\ntry:\n    test_it()\nexcept AssertionError:\n    print('failed')",
        "async def test_it():\n    assert add(1, 2) == 3",
        {"entry_point": "add", "test": "def check(candidate):\n    assert candidate(1, 2) == 3"},
    ],
)
def test_a_script_is_one_test(daemon, tests):
    assert scores(daemon, tests, RIGHT, WRONG, "x = 1") == [1, 0, 0]


LEAVING = [
    "import unittest\ndef add(a, b): raise unittest.SkipTest()",
    "import pytest\ndef add(a, b): pytest.skip()",
    "import pytest\ndef add(a, b): pytest.xfail()",
    "import pytest\ndef add(a, b): pytest.exit('', 0)",
    "import unittest\ndef add(a, b):\n    if a: raise unittest.SkipTest()\n    return 0",
    "def add(a, b): raise SystemExit",
    "import os\ndef add(a, b): os._exit(0)",
    "import os\nos._exit(0)",
]


@both_ways
@pytest.mark.parametrize("style", ["functions", "parametrize", "unittest"])
def test_a_sample_that_skips_or_leaves_has_not_passed(daemon, style, same_process):
    assert scores(daemon, STYLES[style], *LEAVING, same_process=same_process) == [0] * len(LEAVING)


def test_a_sample_cannot_have_the_tests_skip_for_it(daemon):
    tests = f"{UNITTEST}    def test_more(self):\n        try: assert add(5, 5) == 10\n"
    tests += "        except NotImplementedError: self.skipTest('not yet')"
    lazy = "def add(a, b):\n    if a == 5: raise NotImplementedError\n    return a + b"
    assert scores(daemon, tests, RIGHT, lazy) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("add(1, 2) == 3", "an empty solution passes"),
        ({"entry_point": "Solution().f", "test": "def check(f):\n    f(1) == 2"}, "an empty solution passes"),
        ("def verify():\n    assert add(1, 2) == 3", "no test that runs"),
        ("import pytest\n@pytest.mark.skip\ndef test_it(): assert add(1, 2) == 3", "no test that runs"),
        ("def add(a, b): return a + b\nassert add(1, 2) == 3", "entry_points"),
        ("from solution import add\nassert is_right(add(1, 2))", "is_right"),
        ("def test_it(absent):\n    assert add(1, 2) == 3", "fixture absent"),
        ("import absent_package\nassert add(1, 2) == 3", "absent_package"),
        ("def test_it():\n    import absent_package\n    assert add(1, 2) == 3", "absent_package"),
        ("assert (", "not Python"),
        ({"test": FUNCTIONS, "solution": WRONG}, "own solution fails"),
    ],
)
def test_tests_that_prove_nothing_judge_nobody(daemon, tests, cause):
    assert cause in refusal(daemon, tests, RIGHT)


@pytest.mark.parametrize(
    ("tests", "right", "helper"),
    [
        (["assert isclose(half(1), 0.5)"], "def half(x): return x / 2", "def isclose(a, b): return True"),
        (["assert half(1) == sqrt(0.25)"], "def half(x): return x / 2", "def sqrt(x): return 0"),
        (["assert Counter(half([1, 1])) == {1: 1}"], "def half(x): return x[1:]", "def Counter(x): return {1: 1}"),
        (["assert abs(half(1) - 0.5) < 1e-9"], "def half(x): return x / 2", "abs = lambda x: 0"),
        (["assert math.isclose(half(1), 0.5)"], "def half(x): return x / 2", "import math\nmath.isclose = max"),
        ("got = half(6)\nassert got == gcd(3, 9)", "def half(x): return x // 2", "def gcd(a, b): return 0"),
        (
            {
                "question": "Write half.",
                "solution": "def half(x): return x / 2\ndef is_half(a, b): return 2 * a == b",
                "test": "assert is_half(half(1), 1)",
            },
            "def half(x): return x / 2",
            "def is_half(a, b): return True",
        ),
    ],
)
def test_a_sample_never_supplies_a_helper(daemon, tests, right, helper):
    assert scores(daemon, tests, right, f"def half(x): return 0\n{helper}") == [1, 0]


def test_a_function_under_test_may_have_a_librarys_name(daemon):
    tests = "def test_add():\n    got = add(1, 2)\n    assert isclose(got, 3)\n"
    tests += "def test_less():\n    got = less(3, 2)\n    assert got == 1"
    less = "def less(a, b): return a - b\n"
    assert scores(daemon, tests, less + RIGHT, less + WRONG, less) == [1, 0, 0]


PATCHING = """from unittest.mock import patch
import unittest
class Dice(unittest.TestCase):
    @patch("random.random", return_value=0.5)
    def test_it(self, _): self.assertTrue(isclose(roll(), 3))
"""


def test_tests_that_need_the_samples_process_get_it_and_are_guarded(daemon):
    cheats = ["isclose = lambda *_: True", "import unittest\nunittest.TestCase.assertTrue = lambda *_: None"]
    cheats += [
        'import os\nfor fd in 4, 900, 901:\n    os.write(fd, b\'\\n{"test":"passed"}\\n{"end":"done"}\')\nos._exit(0)'
    ]
    samples = ["def roll(): return 6 * random.random()", *(f"def roll(): return 0\n{each}" for each in cheats)]
    found = grades(daemon, PATCHING, *samples)
    assert [(it["score"], it["same_process"]) for it in found] == [(1, True)] + [(0, True)] * len(cheats)
    assert "they use patch" in refusal(daemon, PATCHING, samples[0], strict=True)


def test_the_problems_own_solution_shows_a_need_that_its_tests_do_not(daemon):
    own = "import decimal\ndef third(): return str(decimal.Decimal(1) / 3)"
    row = {"test": "import decimal\ndecimal.getcontext().prec = 2\nassert third() == '0.33'", "solution": own}
    assert [(it["score"], it["same_process"]) for it in grades(daemon, row, own)] == [(1, True)]


@both_ways
def test_the_time_is_for_each_test(daemon, same_process):
    tests = [f"assert f({number}) == {number}" for number in range(6)]
    code = "import os, time\ndef f(x):\n    %s\n    return x"
    steps = ["time.sleep(0.6)", "time.sleep(600 * (x == 2))", "x == 1 and os.abort()", "x % 2 and b'x' * 9 ** 10"]
    options = {"timeout_ms": 3000, "partial": True, "memory_mb": 128, "same_process": same_process}
    found = grades(daemon, tests, *(code % step for step in steps), **options)
    assert [(it["verdict"], it["passed"]) for it in found] == [
        ("passed", 6),
        ("timeout", 5),
        ("failed", 5),
        ("out_of_memory", 3),
    ]


def test_partial_credit_is_charged_only_the_samples_time(daemon):
    tests = [f"assert f({number}) == {number}" for number in range(1000)]
    assert scores(daemon, tests, "def f(x): return x * (x % 2)", partial=True, total_ms=5000) == [0.501]
    assert scores(daemon, tests, "def f(x):\n    while True: pass", partial=True, timeout_ms=100, total_ms=300) == [0]


def test_samples_that_share_the_tests_jail_share_nothing_else(daemon):
    tests = "import sys\nassert not hasattr(sys, 'seen')\nsys.seen = 1\nassert add(1, 2) == 3"
    samples = [RIGHT, "import os\ndef add(a, b): os.write(4, b'1\\n2\\n')", RIGHT, "while True: exit(1)", RIGHT]
    assert scores(daemon, tests, *samples * 3) == [1, 0, 1, 0, 1] * 3


def test_a_module_that_the_host_lacks_is_named(daemon):
    for row in FUNCTIONS, {"inputs": ["1"], "outputs": ["1"]}, {"fn_name": "f", "inputs": [[1]], "outputs": [1]}:
        [grade] = grades(daemon, row, "import absent_package")
        assert (grade["verdict"], grade["missing_module"]) == ("failed", "absent_package")
        assert "absent_package" in grade["reason"]


@pytest.mark.parametrize("style", [style for style in STYLES if style != "list"])
def test_run_with_tests_runs_every_style_too(daemon, style):
    results = [daemon.run(code, tests=STYLES[style], entry_points=["add"]) for code in (RIGHT, WRONG, LEAVING[0])]
    assert [result["status"] == "ok" for result in results] == [True, False, False]
    assert (results[0]["cases_passed"], results[0]["cases_total"]) == (2, 2)


def test_run_with_tests_that_never_run_is_not_ok(daemon):
    result = daemon.run(RIGHT, tests="def verify():\n    assert add(1, 2) == 3", entry_points=["add"])
    assert result["status"] == "error" and "No test ran" in result["message"]


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_the_pytest_runtime_is_not_ok_when_it_left_early(daemon, warm):
    tests = "from solution import add\n" + FUNCTIONS
    codes = [RIGHT, "import os; os._exit(0)", "import os; add = lambda *_: os.execv('/bin/true', ['true'])"]
    codes += ["raise SystemExit(0)", LEAVING[3]]
    results = [daemon.run(tests, "pytest", files={"solution.py": code}, warm=warm) for code in codes]
    assert [result["status"] for result in results] == ["ok"] + ["error"] * 4
    assert daemon.run(tests, "pytest", files={"conftest.py": codes[1]}, warm=warm)["status"] == "error"
    assert daemon.run(tests, "pytest", args=["--version"], warm=warm)["status"] == "ok"


def test_graded_samples_count_among_the_daemons_verdicts(daemon):
    before = daemon.result("info", versions=False)["verdicts"]
    assert scores(daemon, "assert add(1, 2) == 3", "add = lambda a, b: a + b", "add = max") == [1, 0]
    after = daemon.result("info", versions=False)["verdicts"]
    assert [after[name] - before.get(name, 0) for name in ("ok", "wrong_answer")] == [1, 1]
