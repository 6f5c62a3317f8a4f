"""Tasks that each need an image, on the nodes that have it."""

import os
import subprocess
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._dialogues import call
from .._drivers import finish
from .._errors import DaemonUnavailable, Error, logger
from .._private import find_binary
from .._wire import Pool, variables_for

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class _Refusal:
    cause: str
    of_all: bool
    """Whether the node can do no task at all, and not only none with that image."""


@dataclass
class _Node:
    free: int
    has: set[str]
    lacks: dict[str, str] = field(default_factory=dict)
    """The images that it cannot get, each with the cause."""


def _has(image: str) -> bool:
    return bool(finish(Pool(None), call, "snapshot_list", {"snapshot": image, "images": True})["snapshots"])


def _survey(images: list[str]) -> set[str] | _Refusal:
    try:
        return set(filter(_has, images))
    except DaemonUnavailable as error:
        return _Refusal(str(error), True)


def _carry_out(work: Callable[[T], R], task: T, image: str) -> R | _Refusal:
    try:
        if not _has(image):
            command = [find_binary() or "nscell", "snapshots", "pull", "--", image]
            env = os.environ | variables_for(Pool(None).address())
            if (pull := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
                return _Refusal(pull.stderr.strip(), False)
        return work(task)
    except DaemonUnavailable as error:
        return _Refusal(str(error), True)


def _submit(function: Callable[..., Any], node: str, cpus: float, *arguments: object) -> Any:
    remote: Any = ray.remote(function)
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return remote.options(num_cpus=cpus, max_retries=0, scheduling_strategy=strategy).remote(*arguments)


def _outcome(submitted: Any) -> Any:
    try:
        return ray.get(submitted)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        return _Refusal(str(error), True)


def _choose(node: _Node, nodes: Iterable[_Node], wanted: Iterable[str]) -> str | None:
    """An image that it has; else one that no node has; else one that it can fetch while those that have it are busy."""

    def cost(image: str) -> int:
        return 0 if image in node.has else 1 + any(image in other.has for other in nodes)

    return min((image for image in wanted if image not in node.lacks), key=cost, default=None)


def run_tasks(
    work: Callable[[T], R], tasks: Iterable[T], *, image: Callable[[T], str], cpus: float = 1
) -> Generator[R, None, None]:
    """Yields `work(task)` for each task, in order. It runs on a node whose daemon has `image(task)`, or has pulled it.

    A node runs as many at once as it has room for at `cpus` each. The tasks of a lost node are run again on others.
    """
    listed = list(tasks)
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for number, task in enumerate(listed):
        waiting[image(task)].append(number)
    cluster: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    room = {each["NodeID"]: int(each["Resources"].get("CPU", 0) / cpus) for each in cluster if each["Alive"]}
    surveys = {name: _submit(_survey, name, 0, list(waiting)) for name in room if room[name]}
    found = {name: _outcome(survey) for name, survey in surveys.items()}
    nodes = {name: _Node(room[name], has) for name, has in found.items() if not isinstance(has, _Refusal)}
    causes = [refusal.cause for refusal in found.values() if isinstance(refusal, _Refusal)]
    running: dict[Any, tuple[str, str, int]] = {}
    results: dict[int, R] = {}

    def hand_out(may_fetch: bool) -> None:
        for name, node in nodes.items():
            while (
                node.free and (chosen := _choose(node, nodes.values(), waiting)) and (may_fetch or chosen in node.has)
            ):
                number = waiting[chosen].popleft()
                if not waiting[chosen]:
                    del waiting[chosen]
                running[_submit(_carry_out, name, cpus, work, listed[number], chosen)] = name, chosen, number
                node.free -= 1
                node.has.add(chosen)

    def collect(submitted: Any) -> None:
        (name, chosen, number), outcome = running.pop(submitted), _outcome(submitted)
        if node := nodes.get(name):
            node.free += 1
        if not isinstance(outcome, _Refusal):
            results[number] = outcome
            return
        logger.warning("Ray node %s cannot run %s: %s", name, chosen, outcome.cause)
        waiting[chosen].appendleft(number)
        causes.append(outcome.cause)
        if node and outcome.of_all:
            del nodes[name]
        elif node:
            node.has.discard(chosen)
            node.lacks[chosen] = outcome.cause

    for number in range(len(listed)):
        while number not in results:
            hand_out(may_fetch=False)
            hand_out(may_fetch=True)
            if not running:
                why = "; ".join(set(causes)) or f"none has {cpus} CPUs"
                raise Error(f"no node of the Ray cluster can run {next(iter(waiting))}: {why}")
            collect(ray.wait(list(running))[0][0])
        yield results.pop(number)
