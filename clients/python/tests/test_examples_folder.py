"""The programs in `examples` run as they stand."""

import subprocess
import sys

import pytest
from harness import REPO

PRINTED = {
    "data_agent.py": "'north'\n",
    "forked_rollouts.py": "mends the bug: 1\ndoes nothing: 0\nempties the test: 0\n",
    "grpo_reward.py": "reward 1, advantage +1.50\n" + "reward 0, advantage -0.50\n" * 3,
}


@pytest.mark.usefixtures("either_packages")
@pytest.mark.parametrize("name", sorted(path.name for path in (REPO / "examples").glob("*.py")))
def test_example(name, tmp_path):
    printed = subprocess.check_output([sys.executable, REPO / "examples" / name], cwd=tmp_path, text=True)
    assert printed == PRINTED[name]
    assert (tmp_path / "chart.png").exists() == (name == "data_agent.py")
