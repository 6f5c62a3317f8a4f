"""Starts all of a task's services. They get room together or not at all, so no two tasks can hold each other up."""

import asyncio
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

from .._async import AsyncSession, _Opening
from .._dialogues import call
from .._drivers import finish_async
from .._errors import RequestError, logger
from .._request import Limits, SessionOptions
from .._wire import Pool, SocketPath
from . import images
from .compose import Service, TaskRefused
from .container import IDLE_SECONDS, Container
from .images import OnWait

# Every name, and every address, that the operator has granted.
ALL_GRANTED = ("*:*", "0.0.0.0/0:*")
# For a service that sets no limit: the one that the task works in, and each of the others.
MAIN_MEMORY_MB, OTHER_MEMORY_MB = 2048, 1024
_POLL_SECONDS = 0.25
# Tasks that wait get room in the order that they came.
_queues: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


class Project:
    def __init__(self, services: Sequence[Service], main: str, socket: SocketPath, label: str) -> None:
        self.containers: dict[str, Container] = {}
        self._services, self._main, self._label = services, main, label[:60]
        self._pool, self._group = Pool(socket), secrets.token_hex(16)

    async def start(
        self,
        network: Sequence[str] = ALL_GRANTED,
        reserve_cpus: float | None = None,
        on_wait: OnWait = lambda is_waiting: None,
    ) -> None:
        """`network` is for the services that reach outside at all."""
        try:
            info = await finish_async(self._pool, call, "info", {"versions": False})
            found = [await images.get(self._pool, service.image, on_wait) for service in self._services]
            wanted = [self._options(*each, info, network) for each in zip(self._services, found, strict=True)]
            wanted[0]["reserve_cpus"] = reserve_cpus
            sessions = await self._open_in_turn(wanted, on_wait)
            for service, image, session in zip(self._services, found, sessions, strict=True):
                self.containers[service.name] = Container(self._pool, service, image["config"], session)
            await self._start_programs()
        except BaseException:
            await asyncio.shield(self.close())
            raise

    def _options(
        self, service: Service, image: dict[str, Any], info: dict[str, Any], network: Sequence[str]
    ) -> SessionOptions:
        usual_mb = MAIN_MEMORY_MB if service.name == self._main else OTHER_MEMORY_MB
        limits: Limits = {"memory_mb": min(usual_mb, info["ceilings"]["memory_mb"]), **service.limits}
        if info["owner_uid"] != 0:
            # Only root can bound a disk, and that daemon's owner has agreed to do without.
            limits.pop("disk_mb", None)
        # A session without any group would have no way to tell what the network has denied it.
        groups = {f"{self._group} {network}": names for network, names in service.groups.items()}
        return {
            "system": True,
            "ephemeral": True,
            "environment": image["snapshot"],
            "label": f"{self._label} {service.name[:60]}",
            "user": service.user,
            "cwd": service.cwd,
            "env": service.env,
            "limits": limits,
            "groups": groups or ({secrets.token_hex(16): []} if service.reaches_outside else None),
            "network": network if service.reaches_outside else None,
            "mounts": service.mounts,
            "idle_timeout": IDLE_SECONDS,
        }

    async def _open_in_turn(self, wanted: list[SessionOptions], on_wait: OnWait) -> list[AsyncSession]:
        queue = _queues.setdefault((asyncio.get_running_loop(), self._pool.address()), asyncio.Lock())
        on_wait(queue.locked())
        async with queue:
            has_told = False
            while isinstance(opened := await self._open_all(wanted), str):
                on_wait(True)
                if not has_told:
                    logger.info("%s waits for room: %s", self._label, opened)
                has_told = True
                await asyncio.sleep(_POLL_SECONDS)
        on_wait(False)
        return opened

    async def _open_all(self, wanted: list[SessionOptions]) -> list[AsyncSession] | str:
        """The sessions, or else why there is no room for them now."""
        opened: list[AsyncSession] = []
        try:
            load = (await finish_async(self._pool, call, "info", {"versions": False}))["load"]
            for options in wanted:
                opened.append(await _Opening(self._pool, options))
        except BaseException as error:
            if is_busy := isinstance(error, RequestError) and error.code == "busy":
                now = (await finish_async(self._pool, call, "info", {"versions": False}))["load"]
            await asyncio.shield(asyncio.gather(*(session.close() for session in opened), return_exceptions=True))
            if not is_busy:
                raise
            if opened and load["sessions"] == 0 and now["sessions"] == len(opened):
                need = sum((options.get("limits") or {}).get("memory_mb", 0) for options in wanted)
                raise TaskRefused(
                    f"the task's {len(wanted)} services need {need} MiB, and would not fit even on an empty daemon. "
                    f"Sessions may take three quarters of its {load['memory_budget_mb']} MiB (scheduler.memory_mb), "
                    "within the caps of the tenant"
                ) from None
            return str(error)
        return opened

    async def _start_programs(self) -> None:
        """Each service comes after those that it needs."""
        for container in self.containers.values():
            for name, condition in container.service.depends_on.items():
                if condition == "service_healthy":
                    await self.containers[name].until_healthy()
                elif condition == "service_completed_successfully":
                    await self.containers[name].until_completed()
            await container.start()
        for container in self.containers.values():
            await container.until_healthy()

    async def set_network(self, network: Sequence[str]) -> None:
        for container in self.containers.values():
            try:
                if container.service.reaches_outside:
                    await container.session.set_network(network)
            except RequestError as error:
                # A service that has done its work is gone.
                if error.code != "not_found":
                    raise

    async def close(self) -> None:
        await asyncio.gather(*(container.close() for container in self.containers.values()), return_exceptions=True)
