"""Every relative link in the tracked Markdown files leads to a file, and to a heading if it names one."""

import re
import subprocess
from collections import Counter
from urllib.parse import unquote

import pytest
from harness import REPO

pytestmark = pytest.mark.host_only

FENCED = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.MULTILINE)


def anchors(markdown):
    """As GitHub makes them: lower case, no punctuation, hyphens for spaces, and a number on each repeat."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#{1,6} +(.*?) *$", FENCED.sub("", markdown)):
        text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for link in map("".join, LINK.findall(prose)):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target.read_text())):
            yield link


def test_every_link_resolves():
    tracked = subprocess.check_output(["git", "ls-files", "-z", "*.md"], cwd=REPO, text=True).split("\0")[:-1]
    assert "docs/README.md" in tracked
    assert [f"{name}: {link}" for name in tracked for link in broken_links(REPO / name)] == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `/run_code` route\n## Twice\n## Twice\n```\n# Comment\n[code](code.md)\n```\n"
        "[a](#the-run_code-route) [b](page.md#twice-1) [c](https://example.com) `f[0](x)`\n"
        "[d](#comment) [e](page.md#twice-2) [`f`](gone.md)\n"
    )
    assert list(broken_links(page)) == ["#comment", "page.md#twice-2", "gone.md"]
