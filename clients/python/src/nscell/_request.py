"""From keyword arguments to the fields of a request. The daemon, not this module, judges names and values."""

import base64
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from ._errors import RequestError

Fields = dict[str, Any]
Data = str | bytes | bytearray | memoryview
Program = str | Mapping[str, Any]
Tool = Callable[..., Any]
Tools = Sequence[Tool] | Mapping[str, Tool]

PYTHON_NAMES = ("python", "python3", "py", "py3")


class Limits(TypedDict, total=False):
    """Limits on a run or a session. An absent one takes the daemon's default."""

    wall_ms: int
    cpu_ms: int
    memory_mb: int
    pids: int
    disk_mb: int
    output_bytes: int
    cpus: float
    compile_ms: int
    total_ms: int


class Case(TypedDict, total=False):
    """One input and its right answer: `stdin` and `expected`, or for a function `args` and `returns`."""

    stdin: Data
    expected: Data
    args: Any
    returns: Any


Compare = Literal[
    "exact", "lines", "tokens", "tokens_any_case", "float", "numbers", "numbers_any_case", "codeforces", "livecodebench"
]


class JudgeProgram(TypedDict, total=False):
    """A checker or an interactor."""

    language: str
    code: str
    files: Mapping[str, Data]
    protocol: Literal["testlib", "kattis", "open_r1"]
    args: Sequence[str]
    limits: Limits
    max_points: float


class RunOptions(TypedDict, total=False):
    timeout: float | None
    limits: Limits | None
    allow: Sequence[str] | None
    open_network: bool | None
    imports: Mapping[str, Sequence[str]] | None
    allow_empty: bool | None
    code_bytes: bytes | None
    argv: Sequence[str] | None
    args: Sequence[str] | None
    env: Mapping[str, str] | None
    environment: str | None
    cwd: str | None
    user: str | None
    stdin: Data | None
    files: Mapping[str, Data] | None
    outputs: Sequence[str] | None
    cases: Sequence[Case] | None
    test_set: str | None
    case_isolation: Literal["jail", "process", "interpreter"] | None
    function: str | None
    tests: str | None
    entry_points: Sequence[str] | None
    checker: JudgeProgram | None
    interactor: JudgeProgram | None
    compare: Compare | None
    tolerance: float | None
    stop_on_failure: bool | None
    optimize: bool | None
    warm: bool | None
    preload: bool | None
    group: str | None
    stack_mb: int | None
    rename_code: bool | None
    tools: Tools | None
    max_tool_calls: int | None


PutAway = Literal["never", "when_needed", "now"]


class SessionOptions(TypedDict, total=False):
    timeout: float | None
    idle_timeout: float | None
    limits: Limits | None
    allow: Sequence[str] | None
    env: Mapping[str, str] | None
    environment: str | None
    language: str | None
    label: str | None
    system: bool | None
    ephemeral: bool | None
    user: str | None
    cwd: str | None
    writable_root: bool | None
    user_account: bool | None
    open_network: bool | None
    network: Sequence[str] | None
    groups: Mapping[str, Sequence[str]] | None
    mounts: Sequence[Mapping[str, Any]] | None
    reserve_cpus: float | None
    warm: bool | None
    tools: Tools | None
    max_tool_calls: int | None


def milliseconds(seconds: object, name: str) -> int:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise RequestError("invalid_request", f"{name} must be a positive number of seconds, not {seconds!r}")
    return math.ceil(seconds * 1000)


def name_tools(tools: Tools | None) -> dict[str, Tool]:
    if tools is None:
        return {}
    if not isinstance(tools, Collection) or isinstance(tools, str):
        raise RequestError("invalid_request", "tools must be a list of functions, or a mapping of names to functions")
    pairs = tools.items() if isinstance(tools, Mapping) else [(getattr(tool, "__name__", ""), tool) for tool in tools]
    named: dict[str, Tool] = {}
    for name, tool in pairs:
        if not callable(tool):
            raise RequestError("invalid_request", f"a tool must be callable, and a {type(tool).__name__} is not")
        if not isinstance(name, str) or not name.isidentifier():
            raise RequestError("invalid_request", f"{name!r} cannot be a tool's name; a mapping gives tools names")
        if named.setdefault(name, tool) != tool:
            raise RequestError("invalid_request", f"two tools are called {name}")
    return named


def _wire_fields(options: Mapping[str, Any]) -> Fields:
    fields = {name: value for name, value in options.items() if value is not None}
    if not isinstance(fields.get("limits", {}), Mapping):
        raise RequestError("invalid_request", 'limits must be a mapping, such as {"memory_mb": 1024}')
    if "timeout" in fields:
        fields["limits"] = {**fields.get("limits", {}), "wall_ms": milliseconds(fields.pop("timeout"), "timeout")}
    return fields


def run_fields(program: Program | None, language: str | None, options: Mapping[str, Any]) -> Fields:
    """`program` is source code, or a request whose own fields and limits take the place of those in `options`."""
    shared = _wire_fields(options)
    own = _wire_fields(program if isinstance(program, Mapping) else {"code": program})
    fields = shared | own
    if "limits" in shared and "limits" in own:
        fields["limits"] = {**shared["limits"], **own["limits"]}
    if tools := name_tools(fields.pop("tools", None)):
        fields["tools"] = tools
    if "argv" not in fields:
        fields.setdefault("language", language)
    # A line of a batch file may have these.
    fields.pop("id", None)
    if fields.pop("op", "run") != "run":
        raise RequestError("invalid_request", 'op must be "run"')
    return fields


@dataclass(frozen=True)
class Scope:
    """What a session, or one of its interpreters, adds to each of its runs. A client's own is empty."""

    session: str | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    max_tool_calls: int | None = None
    interpreter: str | None = None
    language: str | None = None

    def run_fields(self, code: str | None, language: str, options: Mapping[str, Any]) -> Fields:
        language = self.language or language
        fields = run_fields(code, language, options)
        if self.session is not None:
            fields["session"] = self.session
        if self.interpreter is not None:
            fields["interpreter"] = self.interpreter
        if self.tools and "argv" not in fields and str(language).lower() in PYTHON_NAMES:
            fields["tools"] = {**self.tools, **fields.get("tools", {})}
        if self.max_tool_calls is not None and "tools" in fields:
            fields.setdefault("max_tool_calls", self.max_tool_calls)
        return fields


def interpreter_fields(
    session: str, language: str, name: str | None, cwd: str | None, env: Mapping[str, str] | None
) -> Fields:
    return _wire_fields({"session": session, "language": language, "interpreter": name, "cwd": cwd, "env": env})


def session_fields(options: Mapping[str, Any]) -> Fields:
    fields = _wire_fields({**options, "tools": None, "max_tool_calls": None})
    if "idle_timeout" in fields:
        fields["idle_ms"] = milliseconds(fields.pop("idle_timeout"), "idle_timeout")
    return fields


def to_json(value: object) -> object:
    """The wire form of a value that the `json` module does not know."""
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | set | frozenset):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is neither text nor bytes")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=to_json)


def to_json_text(value: object) -> bytes:
    try:
        return _ENCODER.encode(value).encode()
    except (TypeError, ValueError) as error:
        raise RequestError("invalid_request", f"the request cannot be sent: {error}") from None


def to_bytes(data: Data) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def from_wire(data: str | Mapping[str, str]) -> bytes:
    return data.encode() if isinstance(data, str) else base64.b64decode(data["base64"])
