"""Every crate that nscell is built from has a licence that we can ship under ours, and comes from the one registry."""

import json
import re
import subprocess
from collections import Counter

import pytest
from harness import REPO

pytestmark = pytest.mark.host_only

PERMISSIVE = set("Apache-2.0 BSD-2-Clause BSD-3-Clause CDLA-Permissive-2.0 ISC MIT Unicode-3.0 Zlib".split())


def is_permitted(expression):
    """One alternative must need only permissive licences. Brackets are worked out from the inside."""
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_permitted(inner[1]) else "other")
    alternatives = re.split(" OR |/", expression)
    return any({name.strip() for name in each.split(" AND ")} <= PERMISSIVE for each in alternatives)


@pytest.fixture(scope="module")
def crates():
    command = "cargo metadata --locked --format-version=1 --filter-platform=x86_64-unknown-linux-gnu".split()
    found = json.loads(subprocess.check_output(command, cwd=REPO))["packages"]
    return [crate for crate in found if crate["name"] != "nscell"]


def test_expressions_are_read_rightly():
    expressions = ["(MIT OR GPL-2.0) AND ISC", "GPL-2.0/MIT", "MIT AND GPL-2.0", "(GPL-2.0 OR AGPL-3.0) AND MIT", ""]
    assert list(map(is_permitted, expressions)) == [True, True, False, False, False]


def test_licences(crates):
    assert {crate["name"]: crate["license"] for crate in crates if not is_permitted(crate["license"] or "")} == {}


def test_sources(crates):
    sources = Counter(crate["source"] or "a folder" for crate in crates)
    assert len(sources) == 1 and next(iter(sources)).endswith("/crates.io-index"), sources
