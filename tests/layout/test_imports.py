"""The layout of src: who may import whom, where unsafe code is, and how much code is privileged."""

import graphlib
import re

import pytest
from harness import REPO
from rust_imports import NOT_CODE, Crate

SRC = REPO / "src"
# A folder imports only from those before it.
ORDER = "protocol client sys text hash archive host ipc config privileged".split()
ORDER += "init languages object grading server front".split()
INNER_ORDERS = {
    "privileged": "cgroups lockdown spawner system keeper boot".split(),
    "server": "clients supply egress engine ops transport".split(),
}
MOST_PRIVILEGED_LINES = 4500


@pytest.fixture(scope="module")
def imports():
    return Crate(SRC).imports()


def folder(file):
    return file.split("/")[0].removesuffix(".rs")


def may_import(file, other):
    ours, theirs = folder(file), folder(other)
    if ours in ("lib", theirs):
        order, inner = INNER_ORDERS.get(ours, []), [path.split("/")[1:2] for path in (file, other)]
        places = [order.index(name) for part in inner for name in part if name in order]
        return len(places) < 2 or places[0] >= places[1]
    if file.startswith("privileged/boot/") and theirs in ("init", "languages"):
        return True
    if ours in ("server", "init") and theirs == "privileged":
        return False
    if ours == "front" and theirs in ("privileged", "server"):
        return file.startswith(("front/cli/serve.rs", "front/cli/serve/"))
    return theirs in ORDER[: ORDER.index(ours)]


def circle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_a_folder_imports_only_from_those_before_it(imports):
    assert {folder(file) for file in imports} == {"lib", *ORDER}
    assert [(file, other) for file in imports for other in imports[file] if not may_import(file, other)] == []


def test_no_files_import_each_other_in_a_circle(imports):
    found = circle(imports)
    assert not found, found


def test_unsafe_code_is_only_in_sys():
    unsafe = [file for file in SRC.rglob("*.rs") if re.search(r"\bunsafe\b", NOT_CODE.sub(" ", file.read_text()))]
    assert {file.relative_to(SRC).parts[0] for file in unsafe} == {"sys"}


def test_privileged_code_is_small():
    files = [file for file in (SRC / "privileged").rglob("*") if file.is_file() and file.suffix != ".pyc"]
    assert 0 < sum(file.read_text().count("\n") for file in files) < MOST_PRIVILEGED_LINES


@pytest.mark.parametrize(
    ("code", "is_circle"),
    [
        ("use super::Thing;", True),
        ("use crate::{top::{self as t, other::Nothing}};", True),
        ("fn f() { crate::top::helper() }", True),
        ("use super::other::Nothing;", False),
        ('// use super::Thing;\nconst A: &str = "super::Thing";', False),
        ("#[cfg(test)]\nmod tests { fn f() { '}'; } use crate::top::Thing; }", False),
    ],
)
def test_the_check_tells_a_circle_from_none(tmp_path, code, is_circle):
    (tmp_path / "top").mkdir()
    (tmp_path / "lib.rs").write_text("mod top;")
    (tmp_path / "top/mod.rs").write_text("mod child; mod other; pub use child::Thing;")
    (tmp_path / "top/other.rs").write_text("")
    (tmp_path / "top/child.rs").write_text(code)
    assert bool(circle(Crate(tmp_path).imports())) == is_circle
