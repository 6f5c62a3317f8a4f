"""Every Python example in the README and the manual runs, and prints the text block after it."""

import re
import subprocess
import sys

import pytest
from manual import PAGES
from programs import PNG

# Theirs need other people's packages, and have tests of their own.
APART = {"agents", "e2b", "frameworks", "mcp"}
TEXT = "".join(path.read_text() for page, path in PAGES.items() if page not in APART)
# The guide that opens this page needs none.
TEXT += PAGES["agents"].read_text().partition("\n## ")[0]
EXAMPLES = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", TEXT, re.DOTALL)


@pytest.mark.usefixtures("either_packages")
@pytest.mark.parametrize(("code", "printed"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(code, printed, tmp_path):
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, text=True)
    assert [line.rstrip() for line in output.strip().splitlines()] == printed.strip().splitlines()
    if "chart.png" in code:
        assert (tmp_path / "chart.png").read_bytes().startswith(PNG)


def test_the_csv_example_is_among_them():
    assert any('upload("sales.csv")' in code and "chart.png" in code for code, _ in EXAMPLES)
