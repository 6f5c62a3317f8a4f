"""An environment for Harbor: `harbor run --env nscell.harbor:NscellEnvironment`. Needs the `harbor` extra."""

from __future__ import annotations

import asyncio
import contextlib
import fnmatch
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir_from_file
from harbor.models.task.config import HealthcheckConfig, NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field

from ._errors import Error
from ._sync import Client
from ._tasks import compose
from ._tasks.container import ROOT, Container, exit_code
from ._tasks.project import ALL_GRANTED, Project

__all__ = ["NscellEnvironment", "NscellOptions"]

# Of one command. The start and the end of longer output are kept.
_KEPT_CHARACTERS = 64 << 20
# The trials that hold CPUs. A trial's second environment must not wait for its first.
_holders: set[object] = set()


class NscellOptions(EnvironmentOptions):
    """What `--environment-kwarg` takes. Harbor writes these into its logs, so a gateway's key is `NSCELL_KEY`."""

    socket: str | None = Field(None, description="The daemon's socket, or a gateway's URL.")
    tasks_per_cpu: float = Field(1, gt=0, description="How many tasks may share each CPU that one asks for.")


def _destinations(policy: NetworkPolicy) -> Sequence[str]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return ALL_GRANTED
    return [f"{host}:*" for host in policy.allowed_hosts]


class NscellEnvironment(BaseEnvironment):
    """A system session for each of the task's services."""

    options_model = NscellOptions
    options: NscellOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._project: Project | None = None
        self._starting: asyncio.Task[None] | None = None
        self._holds_cpus = False
        # What the task may reach and the operator has not granted, since the tests came in.
        self._denied: set[str] = set()

    @staticmethod
    def type() -> str:
        return "nscell"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True, fractional_cpus=True
        )

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        try:
            with Client(cls._parse_options_model(NscellOptions, kwargs).socket) as client:
                client.info(versions=False)
        except Error as error:
            raise SystemExit(str(error)) from None

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _services(self, force_build: bool) -> list[compose.Service]:
        folder, config = self.environment_dir.resolve(), self.task_env_config
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if should_use_prebuilt_docker_image(folder, docker_image=config.docker_image, force_build=force_build):
            main["image"] = config.docker_image
        elif (folder / "Dockerfile").exists():
            main["build"] = "."
        files = [path for path in [folder / "docker-compose.yaml"] if path.exists()] + self.extra_docker_compose_paths
        variables = {
            **os.environ,
            **self._startup_env(),
            **legacy_log_mount_env_vars(self._mounts, host_value="target"),
        }
        variables |= {"CONTEXT_DIR": str(folder), "PREBUILT_IMAGE_NAME": config.docker_image or ""}
        variables |= {"CPUS": str(config.cpus or 0), "MEMORY": f"{config.memory_mb}M" if config.memory_mb else ""}
        # The user's own compose files may name any path, and a task's only its own.
        top = None if self.extra_docker_compose_paths else folder.parent
        documents = [{"services": {MAIN_SERVICE_NAME: main}}, *map(compose.load, files)]
        services = compose.read(documents, folder, variables, top)
        self._apply_task(next(service for service in services if service.name == MAIN_SERVICE_NAME))
        return services

    def _apply_task(self, main: compose.Service) -> None:
        main.env |= self._startup_env()
        if cpus := self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT):
            main.limits["cpus"] = cpus
        if self._effective_memory_mb:
            main.limits["memory_mb"] = self._effective_memory_mb
        if self._effective_storage_mb:
            main.limits["disk_mb"] = self._effective_storage_mb
        main.folders += filter(None, [self.task_env_config.workdir])
        for mount in self._host_mounts:
            if mount["type"] != "bind":
                raise compose.TaskRefused(f"nscell has no mounts of the type {mount['type']}")
            main.mounts.append({key: mount.get(key) or False for key in ("source", "target", "read_only")})

    def _seconds_to_start(self) -> float:
        """Harbor's own limit, which it does not tell an environment."""
        config: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            config = json.loads(self.trial_paths.config_path.read_bytes())
        factor = config.get("environment_build_timeout_multiplier") or config.get("timeout_multiplier") or 1
        return float(self.task_env_config.build_timeout_sec * factor)

    async def start(self, force_build: bool) -> None:
        """Returns early if the task must wait for room, since Harbor's clock would count that. Its next step waits."""
        self._project = Project(self._services(force_build), MAIN_SERVICE_NAME, self.options.socket, self.session_id)
        is_waiting = asyncio.Event()
        self._starting = asyncio.create_task(self._start(self._project, is_waiting))
        waiting = asyncio.create_task(is_waiting.wait())
        try:
            await asyncio.wait([self._starting, waiting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if self._starting.done():
            self._starting.result()

    async def _start(self, project: Project, has_waited: asyncio.Event) -> None:
        loop, seconds = asyncio.get_running_loop(), self._seconds_to_start()
        self._holds_cpus = self.context_id is None or self.context_id not in _holders
        _holders.add(self.context_id)
        cpus = (self._effective_cpus or 1) / self.options.tasks_per_cpu if self._holds_cpus else None

        def on_wait(is_waiting: bool) -> None:
            if is_waiting:
                has_waited.set()
                clock.reschedule(None)
            elif clock.when() is None:
                clock.reschedule(loop.time() + seconds)

        try:
            async with asyncio.timeout(seconds) as clock:
                await project.start(_destinations(self.network_policy), cpus, on_wait)
                await self._upload_environment_dir_after_start()
                await self.ensure_dirs(self._mount_targets(writable_only=True))
        except TimeoutError:
            raise TimeoutError(
                f"the environment did not start within {seconds} s, not counting waits for room"
            ) from None

    async def _ready(self) -> Project:
        if self._project is None or self._starting is None:
            raise RuntimeError("the environment has not been started")
        if asyncio.current_task() is not self._starting:
            await asyncio.shield(self._starting)
        return self._project

    async def _container(self, service: str | None = None) -> Container:
        containers = (await self._ready()).containers
        if (service := service or MAIN_SERVICE_NAME) not in containers:
            raise RuntimeError(f"the task has no service {service}")
        return containers[service]

    async def run_healthcheck(self, healthcheck: HealthcheckConfig | None = None) -> None:
        await self._ready()
        await super().run_healthcheck(healthcheck)

    async def stop(self, delete: bool) -> None:
        project, starting, self._project = self._project, self._starting, None
        if starting:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        if project:
            await project.close()
        if self._holds_cpus:
            _holders.discard(self.context_id)

    async def stop_service(self, service: str) -> None:
        await (await self._container(service)).close()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await (await self._ready()).set_network(_destinations(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        container, cwd = await self._container(), cwd or self.task_env_config.workdir
        argv, env, user = ["bash", "-c", command], self._merge_env(env), self._resolve_user(user)
        result = await self._run(container, argv, cwd, env, timeout_sec, user)
        self._note_denied(await container.denied())
        return result

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(await self._container(service), ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def _run(
        self,
        container: Container,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        """Both streams are `stdout`, as with Harbor's own Docker environment."""
        process = await container.spawn(argv, env, cwd, None if user is None else str(user))
        callback, texts, size = self._output_callback(), list[str](), 0
        try:
            async with asyncio.timeout(timeout_sec or None):
                async for output in process:
                    texts.append(output.text)
                    size += len(output.text)
                    if size > 2 * _KEPT_CHARACTERS:
                        whole, half = "".join(texts), _KEPT_CHARACTERS // 2
                        texts, size = [whole[:half], "\n[nscell has left out output here]\n", whole[-half:]], 2 * half
                    if callback:
                        await callback(output.text, "stdout")
        except BaseException as error:
            with contextlib.suppress(Error):
                await asyncio.shield(process.kill())
            if isinstance(error, TimeoutError):
                raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
            raise
        return ExecResult(stdout="".join(texts) or None, stderr=None, return_code=exit_code(process.state))

    def _note_denied(self, denied: list[str]) -> None:
        policy = self.network_policy
        allowed = ["*.*"] if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts
        new = {name for name in denied if any(fnmatch.fnmatch(name.partition(":")[0], each) for each in allowed)}
        if new - self._denied:
            self.logger.warning("the daemon's network.allow lacks %s", ", ".join(sorted(new)))
        self._denied |= new

    def _check_reward(self, source_dir: str, target_dir: Path) -> None:
        """Tests that could not download their tools fail whatever the agent did."""
        if source_dir != str(EnvironmentPaths.verifier_dir):
            return
        denied, self._denied = self._denied, set()
        rewards: list[Any] = []
        for file in [target_dir / "reward.txt", target_dir / "reward.json"] if denied else []:
            with contextlib.suppress(OSError, ValueError):
                reward = json.loads(file.read_bytes())
                rewards += reward.values() if isinstance(reward, dict) else [reward]
        if denied and not any(rewards):
            cause = (
                f"the tests have failed, and were denied {', '.join(sorted(denied))}, so the task is not scored. "
                "The daemon's operator grants destinations in network.allow"
            )
            # Harbor's summary names only the download that has failed.
            self.logger.error(cause)
            raise Error(cause)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        container, source = await self._container(), Path(source_path)
        with contextlib.suppress(OSError):
            if target_path.endswith("/") or (await container.session.stat(target_path, user=ROOT)).kind == "folder":
                target_path = f"{target_path}/{source.name}"
        await container.copy_in(source, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await (await self._container()).copy_in(Path(source_dir), target_dir)
        if target_dir == str(EnvironmentPaths.tests_dir):
            self._denied.clear()

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)
        self._check_reward(source_dir, Path(target_dir))

    async def download_dir_filtered(self, *, source_dir: str, target_dir: Path | str, **patterns: Any) -> None:
        await super().download_dir_filtered(source_dir=source_dir, target_dir=target_dir, **patterns)
        self._check_reward(source_dir, Path(target_dir))

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await (await self._container(service)).session.download(source_path, target_path, user=ROOT)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with tempfile.TemporaryDirectory(prefix="nscell-") as folder:
            archive = Path(folder, "files.tar")
            await (await self._container(service)).session.download_archive(source_dir, archive, user=ROOT)
            await asyncio.to_thread(extract_dir_from_file, archive, target_dir)
