"""The solution's side: it loads the code, and then does to its objects what the tests ask."""

from __future__ import annotations

import _thread
import builtins
import io
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from functools import lru_cache
from os import _exit
from types import SimpleNamespace
from typing import Any

# A copy, because the solution may replace some.
globals()["__builtins__"] = BUILTINS = dict(vars(builtins))

INCOMING, OUTGOING = 3, 4


def take(iterator: Iterator[Any], count: int) -> tuple[list[Any], BaseException | None]:
    """Up to `count` items, and the exception that came in place of the next."""
    items: list[Any] = []
    try:
        while len(items) < count:
            items.append(next(iterator))
    except Exception as error:
        return items, error
    return items, None


@lru_cache
def prepare(load: Callable[[str], dict[str, Any]]) -> Any:
    """Makes this side's class, and returns it with `endings`. A zygote does that once for all its workers."""
    link, data, endings = (SimpleNamespace(**load(name)) for name in ("testing/link", "plain_data", "endings"))

    def state(value: Any) -> tuple[str, Any]:
        """What the tests compare, in place of asking `__eq__`."""
        copies: dict[type, Any] = {Mapping: dict, Set: set, list: list, tuple: tuple, int: int, float: float}
        for base, copy in copies.items():
            if isinstance(value, base):
                return "value", copy(value)
        if isinstance(value, str):
            return "value", "".join(value)
        if type(value).__module__ in ("collections", "numpy") and hasattr(value, "__len__"):
            return "value", list(value)
        fields, declared = dict(link.fields_of(value)), getattr(type(value), "__dataclass_fields__", None)
        return "fields", {name: fields.get(name) for name in declared if declared[name].compare} if declared else fields

    def special(name: str, value: Any, *args: Any) -> Any:
        result = getattr(type(value), name)(value, *args)
        if name == "__eq__" and result is not NotImplemented:
            return "result", bool(result)
        return ("not implemented",) if result is NotImplemented else ("result", result)

    class Callback:
        """An object of the tests'."""

        def __init__(self, ask: Callable[..., Any]) -> None:
            self.nscell_ask = ask

        def __call__(self, /, *args: Any, **named: Any) -> Any:
            return self.nscell_ask("call", self, args, tuple(named.items()))

        def __getattr__(self, name: str) -> Any:
            return self.nscell_ask("getattr", self, name)

    class CallbackIterator(Callback):
        def __iter__(self) -> Any:
            return self

        def __next__(self) -> Any:
            return self.nscell_ask("next", self)

    class Solution(link.link_class(data, endings)):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(INCOMING, OUTGOING, -1)
            self.names: dict[str, Any] = {}
            # The classes that the tests ask for by name, and the names of those that the tests define too.
            self.named_classes: list[type] = []
            self.record_names: set[str] = set()
            self.wants_tracebacks = True
            self.calls_open = 0
            self.one_at_a_time = _thread.RLock()
            self.operations: dict[str, Callable[..., Any]] = {
                "greet": self.greet,
                "name": self.look_up,
                "set name": lambda name, value: setattr(self.module, name, value),
                "call": lambda function, args, named: function(*args, **dict(named)),
                "getattr": getattr,
                "setattr": setattr,
                "delattr": delattr,
                "truth": operator.truth,
                "special": special,
                "take": take,
                "state": state,
                "seed": lambda module, seed: __import__(module, fromlist=["seed"]).seed(seed),
            }

        def greet(self, classes: list[str], records: list[str], wants_tracebacks: bool) -> None:
            self.record_names, self.wants_tracebacks = set(records), wants_tracebacks
            if self.failure:
                raise self.failure
            self.named_classes = [self.names[name] for name in classes if isinstance(self.names.get(name), type)]

        def look_up(self, name: str) -> Any:
            try:
                return getattr(self.module, name)
            except AttributeError:
                raise NameError(f"the code does not define {name!r}") from None

        def is_copied(self, kind: type) -> bool:
            return not any(kind is each for each in self.named_classes) or issubclass(kind, BaseException)

        def is_record(self, kind: type) -> bool:
            return kind.__name__ in self.record_names and kind.__module__ == "solution"

        def pack_other(self, value: Any, kind: type, depth: int) -> Any:
            # Such as sympy's.
            if (numbers := sys.modules.get("numbers")) and not kind.__module__.startswith(("numpy", "solution")):
                if issubclass(kind, numbers.Integral):
                    return self.pack(int(value), depth)
            return super().pack_other(value, kind, depth)

        def describe(self, value: Any) -> list[Any]:
            if not isinstance(value, type):
                kind = type(value)
                if kind.__name__ == "generator" or kind.__module__ != "solution" and isinstance(value, Iterator):
                    return ["generator"]
                return ["record" if self.is_record(kind) else "handle", self.number_of(kind)]
            if self.is_record(value):
                return ["record class", value.__name__]
            bases = [self.number_of(base) for base in value.__bases__ if base.__module__ == "solution"]
            defined = {name: each for kind in value.__mro__[-2::-1] for name, each in vars(kind).items()}
            specials = [name for name, each in defined.items() if name[:2] == "__" and callable(each)]
            return ["class", value.__name__, bases, specials]

        def create(self, number: int, kind: str, *details: Any) -> Any:
            if kind == "record":
                return object.__new__(self.held[details[0]])
            if kind == "record class":
                return self.record_class(*details)
            if kind == "builtin":
                return getattr(sys.modules[details[0]], details[1])
            if kind == "function":

                def function(*args: Any, **named: Any) -> Any:
                    return self.ask("call", function, args, tuple(named.items()))

                function.__name__, function.__qualname__, function.__doc__ = details[0], *details
                return function
            return (CallbackIterator if kind == "iterator" else Callback)(self.ask)

        def record_class(self, name: str, methods: list[str]) -> type:
            """The solution's own class of that name, with the methods that only the tests' has."""

            def forward(method: str) -> Any:
                return lambda *args, **named: self.ask("method", method, args, tuple(named.items()))

            self.record_names.add(name)
            own = self.names.get(name)
            own = own if isinstance(own, type) and getattr(own, "__new__", None) is object.__new__ else object
            missing = [each for each in methods if getattr(own, each, None) is getattr(object, each, None)]
            if own is not object and not missing:
                return own
            return type(name, (own,), {"__module__": "solution", **{each: forward(each) for each in missing}})

        def ask(self, *request: Any) -> Any:
            """Calls back into the tests, which may call the solution again meanwhile."""
            with self.one_at_a_time:
                if not self.calls_open:
                    raise RuntimeError("the tests can be called only while they wait for the solution")
                self.send(["ask", *request])
                return self.serve()

        def serve(self) -> Any:
            """Returns the answer to a callback, when one comes."""
            while True:
                message = self.receive()
                if message[0] == "returned":
                    return message[1]
                if message[0] == "raised":
                    raise message[1]
                reply = self.carry_out(message)
                try:
                    self.send(reply)
                except data.Unfit as unfit:
                    self.send(["unfit", str(unfit)])

        def carry_out(self, message: list[Any]) -> list[Any]:
            _, capturing, operation, *args = message
            message.clear()
            stdout, captured = sys.stdout, io.StringIO() if capturing else None
            sys.stdout = captured or stdout
            self.calls_open += 1
            try:
                reply = ["returned", self.operations[operation](*args), ""]
            except Exception as error:
                reply = ["raised", error, endings.explain(error)["traceback"] if self.wants_tracebacks else ""]
                if operation in ("greet", "name"):
                    endings.complain(reply[2])
            finally:
                self.calls_open -= 1
                if captured:
                    sys.stdout = stdout
            endings.flush()
            return [*reply, captured.getvalue() if captured else ""]

        def load_code(self) -> None:
            self.names, self.failure = endings.new_module("solution"), None
            self.module = sys.modules["solution"]
            try:
                exec(endings.compile_source(), self.names)
            except Exception as error:
                self.failure = error

    return Solution, endings


def main(load: Callable[[str], dict[str, Any]], _: object) -> None:
    code = 1
    try:
        make_solution, endings = prepare(load)
        solution = make_solution()
        endings.finish_start_up()
        try:
            solution.load_code()
            solution.serve()
        except EOFError:
            code = 0
        except SystemExit as stop:
            code = endings.exit_code(stop)
        except BaseException as error:
            endings.complain(endings.explain(error)["traceback"])
        endings.flush()
    finally:
        # Left to itself, Python would go on to run the file as a script.
        _exit(code)
