"""Spreads a batch, an eval or tasks over a Ray cluster, each node using its own daemon. Needs the `ray` extra."""

from ._batch import map
from ._eval import NotJudged, evaluate
from ._tasks import run_tasks

__all__ = ["NotJudged", "evaluate", "map", "run_tasks"]
