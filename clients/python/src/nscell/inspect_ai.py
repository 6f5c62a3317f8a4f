"""A sandbox provider for Inspect, found through its entry point: `Task(..., sandbox="nscell")`.

A task with a Dockerfile or a compose file gets a system session for each service. Any other gets one plain session.
"""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast, overload

import anyio
import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, Field

from ._adapter import explain, grants, shell_status, with_reason
from ._async import AsyncClient, AsyncSession
from ._errors import Error, RequestError, logger
from ._request import Limits
from ._tasks import compose
from ._tasks.project import Project

__all__ = ["NscellConfig", "NscellSandboxEnvironment"]

_MOST_SECONDS_FOR_ROOM = 1800


class NscellConfig(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """Settings for `SandboxEnvironmentSpec("nscell", NscellConfig(...))`, and the keys of a YAML file of them."""

    allow: list[str] | None = None
    """The effect budget. None is `io`, `fs` and `proc`."""
    limits: dict[str, int | float] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    environment: str | None = None
    """One from `nscell env create`, whose files and variables the sandbox has."""
    language: str | None = None
    """The runtime whose file system the sandbox has."""
    idle_timeout: float | None = None
    """Seconds without a command after which the sandbox ends. None is the daemon's default."""
    socket: str | None = Field(default=None, repr=False)
    """A socket, or a gateway's URL. Inspect writes these settings into its logs, so the key is `NSCELL_KEY`."""

    def __hash__(self) -> int:
        # Inspect keeps its sandbox specifications in sets.
        return hash((tuple(self.allow or ()), frozenset(self.limits.items()), frozenset(self.env.items())))


def _settings(config: SandboxEnvironmentConfigType | None) -> NscellConfig:
    if isinstance(config, str):
        return NscellConfig.model_validate(yaml.safe_load(Path(config).read_bytes()) or {})
    return NscellConfig.model_validate(config or {})


async def _open(client: AsyncClient, settings: NscellConfig) -> AsyncSession:
    """When the daemon has no room for another session, waits for other samples to end theirs."""
    # Inspect installs its own tools under /var/tmp.
    options = settings.model_dump(exclude={"socket"})
    options["writable_root"] = grants(settings.allow, "fs")
    for waited in range(_MOST_SECONDS_FOR_ROOM):
        try:
            return await client.session(**options)
        except RequestError as error:
            if error.code != "busy":
                raise
            if waited == 10:
                logger.warning("waiting for room for a sandbox: %s", error.message)
        await anyio.sleep(1)
    return await client.session(**options)


def _services(config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]) -> list[compose.Service] | None:
    """None unless the task has a Dockerfile or a compose file."""
    if isinstance(config, ComposeConfig):
        return compose.read([config.model_dump(by_alias=True, exclude_none=True)], Path.cwd(), os.environ)
    if not isinstance(config, str):
        return None
    path = Path(config).resolve()
    if is_dockerfile(config):
        # As Inspect's own Docker provider has it, without a network.
        build = compose.Build(path.parent, path)
        return [compose.Service("default", build, command=["tail", "-f", "/dev/null"], reaches_outside=False)]
    variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    return (
        compose.read([compose.load(path)], path.parent, {**os.environ, **variables})
        if is_compose_yaml(config)
        else None
    )


def _is_unknown_user(error: Error) -> bool:
    return isinstance(error, RequestError) and "no user or group" in error.message


@sandboxenv(name="nscell")
class NscellSandboxEnvironment(SandboxEnvironment):
    """One of a sample's sessions."""

    def __init__(self, session: AsyncSession, limits: Limits, ceilings: Limits, project: Project | None = None) -> None:
        super().__init__()
        self._session, self._project = session, project
        # Inspect's `timeout=None` means no limit, and the nearest to that is the most that is allowed.
        self._most_ms = limits.get("wall_ms", ceilings["wall_ms"])
        self._most_output = limits.get("output_bytes", ceilings["output_bytes"])

    @classmethod
    def default_concurrency(cls) -> int:
        return 8

    @classmethod
    def config_files(cls) -> list[str]:
        return ["nscell.yaml", "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return (ComposeConfig if "services" in config else NscellConfig).model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if services := _services(config, metadata):
            return await cls._start_services(task_name, services)
        settings = _settings(config)
        client = AsyncClient(settings.socket)
        limits = cast(Limits, settings.limits)
        ceilings = (await client.info(versions=False))["ceilings"]
        session = await _open(client, settings)
        return {"default": cls(session, limits, ceilings)}

    @classmethod
    async def _start_services(cls, task_name: str, services: list[compose.Service]) -> dict[str, SandboxEnvironment]:
        chosen = [each.name for each in services if each.is_default] or [
            each.name for each in services if each.name == "default"
        ]
        if not chosen:
            raise compose.TaskRefused("one service must be called `default`, or have `x-default: true`")
        project = Project(services, chosen[0], None, task_name)
        async with AsyncClient() as client:
            ceilings = (await client.info(versions=False))["ceilings"]
        await project.start()
        # Inspect takes the first for the default.
        names = sorted(project.containers, key=lambda name: name != chosen[0])
        return {name: cls(project.containers[name].session, {}, ceilings, project) for name in names}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                own = environment.as_type(NscellSandboxEnvironment)
                await (own._project or own._session).close()

    @contextmanager
    def _as(self, user: str | None) -> Iterator[str | None]:
        """Gives the user as the daemon takes it. Inspect shows the model the text of these exceptions."""
        if self._project is None and user not in (None, "sandbox", "1000"):
            raise SandboxUserUnsupportedError(
                f"nscell cannot act as {user!r}: without a Dockerfile, its only user is 'sandbox'."
            )
        try:
            yield user if self._project else None
        except Error as error:
            if _is_unknown_user(error):
                raise SandboxUserUnsupportedError(f"the sandbox has no user {user!r}") from None
            raise SandboxUnavailableError(explain(error)) from None

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits: Limits = {
            "wall_ms": min(round(timeout * 1000), self._most_ms) if timeout else self._most_ms,
            "output_bytes": min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, self._most_output),
        }
        folder = cwd if self._project else cwd and posixpath.join("/sandbox", cwd)
        with self._as(user) as user:
            try:
                result = await self._session.run(
                    argv=cmd, stdin=input, cwd=folder, env=env, user=user, limits=limits, outputs=[]
                )
            except RequestError as error:
                if error.code not in ("invalid_request", "too_large"):
                    raise
                return ExecResult(success=False, returncode=125, stdout="", stderr=explain(error))
        if result.status == "timeout":
            raise SandboxTimeoutError(result.message or "", result.stdout + result.stderr, reason="command")
        if result.stdout_truncated or result.stderr_truncated:
            raise OutputLimitExceededError(f"{limits['output_bytes']} bytes", result.stdout + result.stderr)
        if result.exit_code == 126 and not result.stdout and _not_executable(result.stderr):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, shell_status(result), result.stdout, with_reason(result.stderr, result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with self._as(user) as user:
            try:
                await self._session.write(file, contents, user=user)
            except OSError as error:
                if error.errno == errno.EROFS:
                    raise PermissionError(errno.EACCES, error.strerror, file) from None
                raise

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with self._as(user) as user:
            try:
                data = await self._session.read(file, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, user=user)
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
                raise
        return data.decode() if text else data

    def default_polling_interval(self) -> float:
        return 0.2


def _not_executable(stderr: str) -> bool:
    """Tells nscell's own line about the program from a shell's about one of its commands."""
    return stderr.startswith("nscell: ") and stderr.endswith(" could not be executed: permission denied\n")
