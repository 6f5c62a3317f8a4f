"""The tests' program. It runs them against a solution in another jail, or in its own process.

Apart from the solution, it stays and forks for each job, so that a row's samples can share one jail and one compilation
of the tests. The jobs' descriptors are 3 for the orders, 4 and 5 for the report, and 6 and 7 for the solution.
"""

from __future__ import annotations

import builtins
import gc
import json
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from os import _exit
from types import CodeType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

# A copy, because a solution in the same process may replace some.
globals()["__builtins__"] = dict(vars(builtins))

ORDERS = 3
# Importing these takes long, and does nothing that a test could see.
SLOW_IMPORTS = ("numpy", "pytest", "unittest")
if TYPE_CHECKING:
    Load = Callable[[str], dict[str, Any]]


class Suite:
    """What follows from a job's orders before anything of a solution is known."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.loaded: dict[str, Any] = {}
        self.scripts: dict[tuple[str, str, bool], Any] = {}
        self.codes: dict[str, CodeType] = {}
        self.endings = self.part("endings")

    def prepare_link(self) -> None:
        parts = self.part("testing/link"), self.part("plain_data"), self.endings, self.part("testing/equality")
        self.link_class = self.part("testing/handles").tests_class(*parts)

    def part(self, name: str) -> Any:
        if name not in self.loaded:
            self.loaded[name] = SimpleNamespace(**self.load(name))
        return self.loaded[name]

    def read_orders(self, fd: int) -> None:
        self.orders = SimpleNamespace(**json.loads(os.pread(fd, os.fstat(fd).st_size, 0)))
        os.close(fd)

    def script(self, source: str, candidate: str = "") -> Any:
        key = source, candidate, self.orders.splits_check and len(self.orders.sources) == 1
        if key not in self.scripts:
            self.scripts[key] = self.part("testing/script").Script(*key)
        return self.scripts[key]

    def code(self, source: str) -> CodeType:
        if source not in self.codes:
            self.codes[source] = compile(source, "<tests>", "exec", dont_inherit=True)
        return self.codes[source]

    def compile_all(self) -> list[Any]:
        orders = self.orders
        candidate = orders.candidate or (orders.entry_points[0] if len(orders.entry_points) == 1 else "")
        digits = getattr(sys, "get_int_max_str_digits", int)()
        getattr(sys, "set_int_max_str_digits", int)(0)
        try:
            return [self.script(source, candidate) for source in orders.sources]
        finally:
            getattr(sys, "set_int_max_str_digits", int)(digits)

    def import_ahead(self) -> None:
        texts = [self.orders.setup, *self.orders.sources]
        for name in SLOW_IMPORTS:
            if any(f"import {name}" in text or f"from {name}" in text for text in texts):
                __import__(name)


class Run:
    """One solution against the tests."""

    def __init__(self, suite: Suite) -> None:
        self.suite, self.orders, self.endings = suite, suite.orders, suite.endings
        self.report = suite.part("testing/report").Report(self.endings, self.orders)
        self.frameworks = suite.part("testing/frameworks")
        self.owns: Callable[[Any], bool] = lambda _: False

    def run(self, join: Callable[[Run], None]) -> None:
        """Ends the process. `join` gives the tests their module, with the solution's names in it."""
        report, orders = self.report, self.orders
        report.say(began=True)
        try:
            scripts = self.suite.compile_all()
            self.plan = SimpleNamespace(**(orders.plan or self.survey()))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            report.broken(f"they are not Python, and do not compile: {error}")
        try:
            join(self)
            for source in {each for each in (orders.setup, *orders.sources) if ".main" in each}:
                self.frameworks.silence_own_runners(source)
            self.execute(orders.setup)
            self.run_one_source(scripts[0]) if len(scripts) == 1 else self.run_each_source(scripts)
            if report.failure:
                raise report.failure
        except BaseException as error:
            report.explain(error)
        report.end("done" if report.contacts or report.has_failed or orders.same_process else "unused")

    def survey(self) -> dict[str, Any]:
        survey = self.suite.part("testing/survey")
        if not hasattr(survey.ast, "unparse"):
            self.report.broken("reading them takes Python 3.9 or later")
        try:
            plan: dict[str, Any] = survey.survey(self.orders, self.suite.part("testing/names"))
        except survey.Unusable as cause:
            self.report.broken(str(cause))
        self.report.say(plan=plan)
        if plan["inseparable"] and self.orders.survey and not self.orders.same_process:
            self.report.broken(plan["inseparable"], needs_one_process=True)
        return plan

    def execute(self, source: str) -> None:
        if source:
            exec(self.suite.code(source), self.names)

    def join_other_jail(self) -> None:
        plan, orders, report = self.plan, self.orders, self.report
        self.names = self.endings.new_module("__main__")
        self.module = sys.modules["__main__"]
        self.execute(plan.helpers)
        expects_stop = any("StopIteration" in source for source in orders.sources)
        link = self.suite.link_class(report, self.names, expects_stop)
        link.ask("greet", plan.classes, plan.records, orders.tracebacks)
        theirs = {name: link.ask("name", name) for name in plan.names}
        link.named_classes, self.owns = [theirs[name] for name in plan.classes if link.owns(theirs[name])], link.owns

        class Solution(ModuleType):
            def __getattr__(self, name: str) -> Any:
                if name[:2] == "__":
                    raise AttributeError(name)
                try:
                    return link.ask("name", name)
                except NameError as error:
                    raise AttributeError(*error.args) from None

            def __setattr__(self, name: str, value: Any) -> None:
                link.ask("set name", name, value)

        sys.modules["solution"] = Solution("solution")
        vars(sys.modules["solution"]).update(__all__=list(theirs))
        self.names.update({name: theirs[name] for name in plan.unbound})
        link.variables = [name for name in plan.unbound if not callable(theirs[name])]
        # Reading a constant of the solution's is a use of it too.
        report.contacts = sum(not link.owns(value) for value in theirs.values())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 50_000))

    def join_here(self) -> None:
        plan = self.plan
        self.names = self.endings.new_module("solution")
        self.module = sys.modules["solution"]
        guarded = [builtins, *([__import__("unittest").TestCase] if "unittest" in "".join(self.orders.sources) else [])]
        before = [(each, dict(vars(each))) for each in guarded if self.orders.guard]
        try:
            self.suite.import_ahead()
            exec(self.endings.compile_source(), self.names)
        except SystemExit as stop:
            _exit(self.endings.exit_code(stop))
        for owner, members in before:
            for name, member in members.items():
                if vars(owner).get(name) is not member:
                    setattr(owner, name, member)
        for name in plan.names:
            if self.orders.survey:
                self.names.pop(name, None)
            elif name not in self.names:
                raise NameError(f"the code does not define {name!r}")
        theirs = {name: getattr(self.module, name) for name in plan.names}
        if self.orders.guard or self.orders.survey:
            scratch = {"__name__": "solution"}
            exec(self.suite.code(plan.helpers), scratch)
            # The solution's own classes stay, since its code makes instances of them.
            helpers = {name: scratch.get(name, getattr(builtins, name, None)) for name in plan.helper_names}
            self.names.update(
                {name: helpers[name] for name in helpers if not (name in plan.records and name in self.names)}
            )
            self.names.pop("pytestmark", None)
        self.names.update(theirs)
        if self.orders.survey:
            # pytest would take the stub for its hooks too.
            del self.names["__getattr__"]

    def load_source(self, script: Any) -> Any:
        """Runs its statements, and returns the tests that it has only defined."""
        before, self.report.source = dict(self.names), script.source
        self.run_code(script.code)
        defined = {name: each for name, each in self.names.items() if before.get(name) is not each}
        found = self.frameworks.Found(defined, script.names_used, self.orders.test_classes)
        if script.guard and (script.guard_has_tests or not found.names) and not self.orders.test_classes:
            self.run_code(script.guard)
        return found

    def run_code(self, code: Any) -> None:
        try:
            exec(code, self.names)
        except SystemExit as stop:
            if not self.orders.same_process or not any(name != "<tests>" for name in files_in(stop)):
                if stop.code:
                    raise
            else:
                _exit(self.endings.exit_code(stop))

    def run_one_source(self, script: Any) -> None:
        """Each test that it defines counts by itself. Without any, the source is one test."""
        report, numbers = self.report, iter(range(sys.maxsize))

        def run_assertion(condition: Callable[[], object]) -> None:
            def test() -> None:
                assert condition()

            self.frameworks.run_one(report, next(numbers), test)

        if script.assertions:
            self.names["nscell_test"] = run_assertion
            report.announce(script.assertions)
        found, ran = self.load_source(script), next(numbers)
        if not (found.run(report, self.module, ran) if found.names else ran):
            report.announce(1)
            report.finish()

    def run_each_source(self, scripts: list[Any]) -> None:
        def run_whole(script: Any) -> None:
            self.report.is_within_one = True
            try:
                found = self.load_source(script)
                if found.names:
                    found.run(self.report, self.module, 0)
            finally:
                self.report.is_within_one = False

        self.report.announce(len(scripts))
        for number, script in enumerate(scripts):
            self.frameworks.run_one(self.report, number, lambda: run_whole(script))  # noqa: B023


def files_in(error: BaseException) -> set[str]:
    """Those that it has passed through, but for ours and the standard library's."""
    files, traceback = set(), error.__traceback__
    while traceback:
        files.add(traceback.tb_frame.f_code.co_filename)
        traceback = traceback.tb_next
    return {name for name in files if name.startswith(("<solution", "<tests", "/sandbox/"))}


@lru_cache
def prepare(load: Load) -> Suite:
    """All that is the same for every problem. A zygote does it once."""
    suite = Suite(load)
    for name in "report", "frameworks", "script":
        suite.part(f"testing/{name}")
    suite.prepare_link()
    return suite


def serve_jobs(load: Load) -> NoReturn:
    runner, suite = load("cases")["Runner"](load, ""), prepare(load)
    runner.endings.finish_start_up()
    while True:
        fds = runner.receive()
        runner.use_streams(fds)
        suite.read_orders(fds[ORDERS])
        try:
            suite.compile_all()
            suite.import_ahead()
            suite.code(suite.orders.setup)
            suite.code((suite.orders.plan or {}).get("helpers", ""))
        except Exception:
            # The job meets it again, and says why.
            pass
        gc.freeze()
        if runner.fork_and_wait(fds[ORDERS + 1 :]):
            runner.leave_to_child()
            moved = [suite.part("testing/link").move_aside(fd) for fd in fds[ORDERS + 1 :]]
            for number, fd in enumerate(moved, ORDERS + 1):
                os.dup2(fd, number, inheritable=False)
            Run(suite).run(Run.join_other_jail)


def main(load: Load, _: object, place: str) -> NoReturn:
    try:
        if place == "apart":
            serve_jobs(load)
        suite = Suite(load)
        suite.endings.finish_start_up()
        suite.read_orders(ORDERS)
        Run(suite).run(Run.join_here)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode())
    finally:
        # Left to itself, Python would go on to run the file as a script.
        _exit(1)
