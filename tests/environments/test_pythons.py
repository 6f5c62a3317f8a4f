"""The oldest and the newest Python, with today's packages: warm, and the same as cold."""

import os
import subprocess
import sys

import pytest
from environments import Host
from harness import REPO

pytestmark = pytest.mark.toolchains

# What must hold on every version.
PYTHON_TESTS = ["languages/test_warm.py", "languages/test_warm_exit.py"]
# These need more packages or a daemon of their own.
NOT_THERE = ["pandas", "matplotlib", "chosen_by_imports", "zygotes_are_replaced"]
# What docs/runtimes.md says that a warm run can notice; and 3.9 never closes that database, warm or cold.
NOT_ON = {"3.9": ["(ending and traceback)", "(database and shared)"], "3.14": ["(ending and tracer)"]}
PROGRAMS = {
    "numpy": "import numpy; print(numpy.arange(7).sum() * 2)",
    "pandas": "import pandas as pd; print(pd.DataFrame({'k': ['a', 'a'], 'n': [40, 2]}).groupby('k').n.sum().item())",
    "pyarrow": "import pyarrow.compute as c; print(c.sum(list(range(7))).as_py() * 2)",
    "polars": "import polars as pl; print(pl.DataFrame({'k': 'a', 'n': [40, 2]}).group_by('k').sum()['n'][0])",
    "torch": "import torch; print(int((torch.ones(1, 42) @ torch.ones(42, 1)).item()))",
}


def check(host, name, packages):
    for package in packages:
        result = host.run(PROGRAMS[package], environment=name, limits={"memory_mb": 2048})
        assert (result["stdout"], result["stderr"], result["isolation"].get("cold_because")) == ("42\n", "", None)
        assert result["isolation"]["warm"]


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_the_python_tests_pass(tmp_path, version):
    with Host(tmp_path) as host:
        assert f"Python {version}." in host.create("it", "--python", version, "numpy>=2").stdout
        check(host, "it", ["numpy"])
        with host.session(environment="it") as run:
            assert run("import sys; '%d.%d' % sys.version_info[:2]")["value"] == repr(version)
            run("import asyncio, contextvars; it = contextvars.ContextVar('it')")
            run("task = asyncio.create_task(asyncio.sleep(0))")
            run("await task; it.set(asyncio.get_running_loop())")
            result = run("asyncio.run(asyncio.sleep(0, __IPYTHON__)), it.get() is asyncio.get_running_loop()")
            assert (result.get("value"), result["stderr"], result["isolation"]["warm"]) == ("(True, True)", "", True)
        there = {"NSCELL_TEST_SOCKET": str(host.socket), "NSCELL_TEST_ENVIRONMENT": "it"}
        chosen = " and ".join(f"not {words}" for words in NOT_THERE + NOT_ON[version])
        command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, *PYTHON_TESTS]
        done = subprocess.run(command, cwd=REPO / "tests", env=os.environ | there, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_the_oldest_python_runs_cells_cases_tests_and_budgets(tmp_path):
    code = "def double(n): return 2 * n"
    with Host(tmp_path) as host:
        host.create("it", "--python", "3.8")
        with host.session(environment="it") as run:
            assert run("import sys\n%time sys.version_info[:2]")["value"] == "(3, 8)"
        for fields in [
            {"allow": ["io"]},
            {"function": "double", "cases": [{"args": [2], "returns": 4}], "case_isolation": "process"},
            {"tests": "assert double(2) == 4", "entry_points": ["double"]},
        ]:
            result = host.run(code, environment="it", **fields)
            assert (result["status"], result["isolation"]["warm"]) == ("ok", True), result


@pytest.mark.heavy
def test_todays_packages_are_warm(tmp_path):
    with Host(tmp_path) as host:
        host.create("wheels", "--python", "3.14", "numpy>=2", "pandas>=3", "pyarrow", "polars")
        check(host, "wheels", ["numpy", "pandas", "pyarrow", "polars"])
        host.create("conda", "--conda", "pytorch-cpu", "numpy")
        # Its OpenMP takes note of each fork, so later runs differ from the first.
        check(host, "conda", ["torch"] * 3)
