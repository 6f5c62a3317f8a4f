"""Runs as Python starts, before the program: hooks figure capture, and turns a zygote into one.

It then steps aside: its folder leaves the path, and the system's own sitecustomize runs.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(__file__)
# For each module, the file whose `capture` gets it once it has loaded.
CAPTURES = {"matplotlib.pyplot": "figures", "matplotlib.font_manager": "fonts", "PIL.ImageShow": "pictures"}

# What a worker's task may need as it starts. Its zygote executes these once.
EXECUTED = ["cases", "endings", "plain_data"]
EXECUTED += [f"testing/{name}" for name in "equality frameworks handles link report script solution suite".split()]
COMPILED: "dict[str, Any]" = {}
LOADED: "dict[str, dict[str, Any]]" = {}


def compiled(name: str) -> "Any":
    path = f"{FOLDER}/{name}.py"
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec")


def load(name: str) -> "dict[str, Any]":
    """Executes a file of this folder without making it a module that the program could see."""
    if name in LOADED:
        return LOADED[name]
    names: dict[str, Any] = {"__name__": f"nscell.{name}", "__file__": f"{FOLDER}/{name}.py"}
    exec(COMPILED.get(name) or compiled(name), names)
    return names


def prepare_tasks() -> None:
    COMPILED.update({name: compiled(name) for name in ("tools", "testing/names", "testing/survey")})
    LOADED.update({name: load(name) for name in EXECUTED})
    for name in "testing/solution", "testing/suite":
        load(name)["prepare"](load)


class PyplotWatcher:
    """An import finder that finds nothing itself, and sets up figure capture once a module that draws has loaded."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec: Any = None
        if name in ("platform", "matplotlib", "matplotlib.font_manager") and "NSCELL_BUDGET" in os.environ:
            spec = load("budget")["find_spec"](name, path)
        elif name in CAPTURES:
            if name == "matplotlib.font_manager":
                load("fonts")["seed"]()
            others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
            spec = next(filter(None, others), None)
        if spec is not None and name in CAPTURES:
            execute = spec.loader.exec_module

            def execute_and_capture(module: "Any") -> None:
                execute(module)
                load(CAPTURES[name])["capture"](module)

            spec.loader.exec_module = execute_and_capture
        return spec


def step_aside() -> None:
    sys.path.remove(FOLDER)
    sys.path_importer_cache.pop(FOLDER, None)
    rest = os.environ.pop("PYTHONPATH").partition(":")[2]
    if rest:
        os.environ["PYTHONPATH"] = rest
    this = sys.modules.pop(__name__)
    try:
        import sitecustomize  # noqa: F401
    except ImportError:
        pass
    finally:
        sys.modules.setdefault(__name__, this)


def start_pytest() -> None:
    """In a zygote for pytest, whose workers go on to pytest's own script. These are the modules that any run loads."""

    def modules() -> "Any":
        yield "pytest"
        yield from (f"_pytest.{name}" for name in sys.modules["_pytest.config"].default_plugins)
        yield from ("faulthandler", "pdb")

    load("zygote")["serve"](load, modules())


def start_notebook() -> None:
    """In a zygote for sessions. It imports only what a cold notebook has before its first cell."""
    sys.meta_path.insert(0, PyplotWatcher)
    notebook = load("notebook")["Ahead"]()
    load("zygote")["serve"](load, [], make_notebook=notebook.make)
    notebook.serve()


def start() -> None:
    sys.meta_path.insert(0, PyplotWatcher)
    quick_exit = None
    # Only a zygote starts without its script. `serve` returns in each worker, and Python goes on to run the program.
    if sys.argv[:1] == ["/sandbox/main.py"] and not os.path.exists(sys.argv[0]):
        quick_exit = load("zygote")["serve"](load, [], prepare=prepare_tasks)
    if "NSCELL_TASK" in os.environ:
        module, *words = os.environ.pop("NSCELL_TASK").split(" ")
        load(module)["main"](load, quick_exit, *words)
    # At Python's end they would keep alive the modules that they import, and whatever is in those modules' caches.
    LOADED.clear()


step_aside()
if pytest_role := os.environ.pop("NSCELL_PYTEST", None):
    if pytest_role == "zygote":
        start_pytest()
    load("testing/pytest_evidence")["install"]()
elif os.environ.pop("NSCELL_NOTEBOOK", None):
    start_notebook()
else:
    start()
