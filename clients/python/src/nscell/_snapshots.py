"""The dialogues about snapshots."""

import dataclasses

from ._dialogues import HostPath
from ._files import receive_archive
from ._wire import Connection, Steps, result_of


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Saved files of a system session. `name` is an environment, and `size` its bytes of disk beyond its image."""

    name: str
    created_ms: int
    size: int
    session: str | None
    tags: tuple[str, ...] = ()


def list_all(connection: Connection) -> Steps[list[Snapshot]]:
    listed = result_of((yield from connection.ask("snapshot_list", {})))["snapshots"]
    yield [
        Snapshot(each["snapshot"], each["created_ms"], each["bytes"], each["session"], tuple(each["tags"]))
        for each in listed
    ]


def export(connection: Connection, name: str, target: HostPath) -> Steps[None]:
    return receive_archive(connection, "snapshot_export", {"snapshot": name}, target)
