"""Reads compose files. A key is carried out, makes no difference here, or is refused by name before anything starts."""

import graphlib
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .._errors import Error
from .._request import Limits
from .interpolation import interpolate, read_env_file

_CARRIED_OUT = """
    build cap_add command container_name cpus depends_on deploy entrypoint env_file environment healthcheck hostname
    image links mem_limit network_mode networks pids_limit platform profiles restart stdin_open tmpfs tty user volumes
    working_dir
""".split()
# These tune what nscell decides by itself, or concern ports and names on the host, which no task uses.
_NO_DIFFERENCE = """
    annotations attach cap_drop cpu_shares expose init labels logging mem_reservation memswap_limit ports pull_policy
    security_opt shm_size stop_grace_period stop_signal ulimits
""".split()
_BUILD_KEYS = "args cache_from cache_to context dockerfile labels no_cache pull tags target".split()
_CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID NET_BIND_SERVICE".split()
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_LAYOUTS = {"environment": "=", "args": "=", "depends_on": None, "networks": None}
_MAX_VALUES = 100_000


class TaskRefused(Error):
    """The task needs something that nscell lacks, or its files are wrong. Nothing of it has run."""


@dataclass(frozen=True)
class Build:
    context: Path
    dockerfile: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None


@dataclass
class Service:
    name: str
    image: str | Build
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    cwd: str | None = None
    limits: Limits = field(default_factory=lambda: Limits())
    groups: dict[str, list[str]] = field(default_factory=dict)
    """Its names in each of its networks."""
    reaches_outside: bool = True
    depends_on: dict[str, str] = field(default_factory=dict)
    """The condition that each must meet first."""
    health: dict[str, Any] = field(default_factory=dict)
    """As an image's `Healthcheck`, in nanoseconds."""
    copies: list[tuple[Path, str]] = field(default_factory=list)
    """Files and folders of the task, in place of mounts."""
    folders: list[str] = field(default_factory=list)
    mounts: list[dict[str, Any]] = field(default_factory=list)
    restart: str = "no"
    has_terminal: bool = False
    has_input: bool = False
    is_default: bool = False


def load(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise TaskRefused(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict | None):
        raise TaskRefused(f"{path} is not a compose file")
    # With aliases, a short file can stand for any number of values.
    values = [document]
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > _MAX_VALUES:
            raise TaskRefused(f"{path} has more than {_MAX_VALUES} values")
    return document or {}


def read(
    documents: Sequence[Mapping[str, Any]], folder: Path, variables: Mapping[str, str], top: Path | None = None
) -> list[Service]:
    """Later documents change earlier ones. Each service comes after those that it needs. No path may leave `top`."""
    where = "the compose file"
    try:
        if (folder / ".env").is_file():
            variables = {**read_env_file(folder / ".env", variables), **variables}
        merged: dict[str, Any] = {}
        for document in documents:
            merged = _merge(merged, interpolate(dict(document), variables))
        _refuse_others(merged, ["name", "networks", "services", "version", "volumes"])
        reader, services = _Reader(merged, folder, variables, top), {}
        for name, given in merged["services"].items():
            where = f"the service {name}"
            if not given.get("profiles"):
                services[name] = reader.service(name, given)
        where = "the compose file"
        reader.finish(services)
        order = graphlib.TopologicalSorter({name: each.depends_on for name, each in services.items()})
        return [services[name] for name in order.static_order()]
    except KeyError as error:
        raise TaskRefused(f"{where}: {error} is missing") from None
    except (ValueError, OSError, OverflowError, RuntimeError) as error:
        raise TaskRefused(f"{where}: {error}") from None
    except (TypeError, AttributeError) as error:
        raise TaskRefused(f"{where} is malformed: {error}") from None


def _merge(earlier: Any, later: Any, key: str = "") -> Any:
    if key == "build" and isinstance(later, str):
        later = {"context": later}
    elif key in _LAYOUTS and isinstance(later, list):
        pairs = (item.partition("=") if _LAYOUTS[key] else (item, "", None) for item in later)
        later = {name: value if sign else None for name, sign, value in pairs}
    if isinstance(later, dict):
        earlier = earlier if isinstance(earlier, dict) else {}
        is_named = key in ("services", *_LAYOUTS)
        return earlier | {
            name: _merge(earlier.get(name), item, "" if is_named else name) for name, item in later.items()
        }
    is_added = isinstance(earlier, list) and isinstance(later, list) and key not in ("command", "entrypoint", "test")
    return earlier + later if is_added else later


def _refuse_others(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for key, value in given.items():
        if value and key not in known and not key.startswith("x-"):
            raise ValueError(f"nscell does not support `{key}`, and will not ignore it")


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _words(value: Any) -> list[str] | None:
    return shlex.split(value) if isinstance(value, str) else None if value is None else list(map(_text, value))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _mebibytes(size: object) -> int:
    if not (found := re.fullmatch(r"([\d.]+) ?([kmgt]?)i?b?", str(size).lower())):
        raise ValueError(f"{size!r} is not a size")
    return math.ceil(float(found[1]) * 1024.0 ** (" kmgt".index(found[2] or " ") - 2))


def _nanoseconds(span: object) -> int:
    parts = re.findall(r"([\d.]+)(ns|us|ms|s|m|h)", str(span))
    if "".join(map("".join, parts)) != str(span) and str(span) != "0":
        raise ValueError(f"{span!r} is not a duration such as 1m30s")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in parts) * 1e9)


def _health(given: Mapping[str, Any]) -> dict[str, Any]:
    spans = "interval", "timeout", "start_period", "start_interval"
    check: dict[str, Any] = {key.title().replace("_", ""): _nanoseconds(given[key]) for key in spans if key in given}
    test = ["NONE"] if given.get("disable") else given.get("test")
    check |= {
        "Test": ["CMD-SHELL", test] if isinstance(test, str) else _words(test),
        "Retries": int(given.get("retries", 0)),
    }
    return {key: value for key, value in check.items() if value}


def _limits(given: Mapping[str, Any]) -> Limits:
    deploy = given.get("deploy") or {}
    _refuse_others({**deploy, "replicas": int(deploy.get("replicas", 1)) != 1}, ["resources"])
    resources = deploy.get("resources") or {}
    if (resources.get("reservations") or {}).get("devices"):
        raise ValueError("it needs a device such as a GPU, and nscell gives none")
    asked, limits = resources.get("limits") or {}, Limits()
    if memory := asked.get("memory") or given.get("mem_limit"):
        limits["memory_mb"] = _mebibytes(memory)
    if cpus := float(asked.get("cpus") or given.get("cpus") or 0):
        limits["cpus"] = cpus
    if (pids := int(asked.get("pids") or given.get("pids_limit") or 0)) > 0:
        limits["pids"] = pids
    return limits


class _Reader:
    def __init__(
        self, document: Mapping[str, Any], folder: Path, variables: Mapping[str, str], top: Path | None
    ) -> None:
        self._networks, self._folder, self._variables, self._top = (
            document.get("networks") or {},
            folder,
            variables,
            top,
        )
        # Each volume or path with a service that mounts it, and whether that may write there.
        self._uses: list[tuple[str | Path, str, bool]] = []
        self._links: list[str] = []

    def _path(self, text: str, base: Path | None = None) -> Path:
        path = ((base or self._folder) / Path(text).expanduser()).resolve()
        if self._top and not path.is_relative_to(self._top.resolve()):
            raise ValueError(f"{text} is outside the task's folder")
        return path

    def _pairs(self, given: Mapping[str, Any] | None) -> dict[str, str]:
        """A name without a value takes this process's."""
        pairs = {name: self._variables.get(name) if value is None else value for name, value in (given or {}).items()}
        return {name: _text(value) for name, value in pairs.items() if value is not None}

    def _image(self, given: Mapping[str, Any]) -> str | Build:
        if not (build := given.get("build")):
            if not given.get("image"):
                raise ValueError("it has neither an image nor a build")
            return str(given["image"])
        _refuse_others(build, _BUILD_KEYS)
        context = self._path(build.get("context", "."))
        arguments = tuple(self._pairs(build.get("args")).items())
        return Build(
            context, self._path(build.get("dockerfile", "Dockerfile"), context), arguments, build.get("target")
        )

    def service(self, name: str, given: Mapping[str, Any]) -> Service:
        _refuse_others(given, _CARRIED_OUT + _NO_DIFFERENCE)
        for capability in given.get("cap_add") or ():
            if capability.upper().removeprefix("CAP_") not in _CAPABILITIES:
                raise ValueError(f"it needs the capability {capability}, which nscell does not give")
        service = Service(name, self._image(given), _words(given.get("entrypoint")), _words(given.get("command")))
        for file in _list(given.get("env_file")):
            path = self._path(file if isinstance(file, str) else file["path"])
            if isinstance(file, str) or file.get("required", True) or path.exists():
                service.env |= read_env_file(path, self._variables)
        service.env |= self._pairs(given.get("environment"))
        service.user, service.cwd = None if given.get("user") is None else str(given["user"]), given.get("working_dir")
        service.limits, service.health = _limits(given), _health(given.get("healthcheck") or {})
        self._links += given.get("links") or ()
        needed = {link.partition(":")[0]: None for link in given.get("links") or ()} | (given.get("depends_on") or {})
        service.depends_on = {other: (how or {}).get("condition", "service_started") for other, how in needed.items()}
        service.restart = given.get("restart") or "no"
        service.has_terminal, service.has_input = bool(given.get("tty")), bool(given.get("stdin_open"))
        service.is_default = bool(given.get("x-default"))
        service.folders = [folder.partition(":")[0] for folder in _list(given.get("tmpfs"))]
        for volume in given.get("volumes") or ():
            self._add_volume(service, volume)
        self._join_networks(service, given)
        return service

    def _add_volume(self, service: Service, volume: Any) -> None:
        if isinstance(volume, str):
            named, target, *options = volume.split(":") if ":" in volume else ("", volume)
            volume = {"source": named, "target": target, "read_only": "ro" in ",".join(options).split(",")}
        named, target = volume.get("source") or "", volume["target"]
        is_path = volume.get("type") == "bind" or named.startswith(("/", ".", "~"))
        # Harbor has its folders for logs mounted on themselves.
        is_logs = named == target and target.startswith("/logs/")
        source: str | Path = self._path(named) if is_path and not is_logs else named
        if isinstance(source, Path) and source.exists():
            if not (source.is_file() or source.is_dir()):
                raise ValueError(f"{source} is neither a file nor a folder")
            service.copies.append((source, target))
        else:
            service.folders.append(target)
        self._uses += [(source, service.name, not volume.get("read_only"))] * bool(source)

    def _join_networks(self, service: Service, given: Mapping[str, Any]) -> None:
        mode = given.get("network_mode")
        if mode not in (None, "none", "bridge", "default"):
            raise ValueError(f"nscell does not support `network_mode: {mode}`")
        joined = {} if mode else given.get("networks") or {"default": None}
        names = [service.name, *(given[key] for key in ("hostname", "container_name") if given.get(key))]
        for network, how in joined.items():
            _refuse_others(how or {}, ["aliases", "priority"])
            service.groups[network] = [*names, *(how or {}).get("aliases", ())]
        is_open = any(not (self._networks.get(network) or {}).get("internal") for network in joined)
        service.reaches_outside = is_open or mode in ("bridge", "default")

    def finish(self, services: Mapping[str, Service]) -> None:
        for other, _, alias in (link.partition(":") for link in self._links):
            for names in services[other].groups.values():
                names += [alias] * bool(alias)
        for source, writer, writes in self._uses:
            if writes and (others := [name for other, name, _ in self._uses if other == source and name != writer]):
                raise ValueError(f"{writer} and {others[0]} share {source}, but here each service has files of its own")
