"""One thread's LangGraph checkpoints and pending writes, as extension events and in memory.

This is the fold for those events: `Checkpoints.take` applies one, whether it was just made or has
been read from the log. Checkpoints form a tree in each namespace. Writes may come before their
checkpoint, or after its successor. All values here are in their stored form.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from langgraph.checkpoint.base import WRITES_IDX_MAP
from msgspec import Struct

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import Extension
from eventgraph.integrations.langgraph.sharing import SharedLists, change, changed

CHECKPOINT, WRITES = "langgraph.checkpoint", "langgraph.writes"
ROOT = ""
"""The namespace of the app's own graph. Each run of a subgraph has another."""
VERSION_DIGITS = 32

Place: TypeAlias = tuple[str, str]
"""A checkpoint's namespace and id."""


class SavedCheckpoint(Struct, frozen=True):
    namespace: str
    id: str
    parent: str | None
    head: dict[str, Wire]
    """The checkpoint's fields, but for its id and its values."""
    metadata: Wire
    values: dict[str, Wire]
    inherited: dict[str, Wire] = {}
    """The `history` of each delta channel, where the ancestors that held it have been pruned."""


class SavedWrite(NamedTuple):
    """These sort in the order in which LangGraph applies them."""

    path: str
    task: str
    number: int
    channel: str
    value: Wire


class _StoredCheckpoint(NamedTuple):
    parent: str | None
    record: dict[str, Wire]
    """The other fields of a `SavedCheckpoint`, with their lists shared."""


class Checkpoints:
    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        """The greatest id in each namespace."""
        self._stored: dict[Place, _StoredCheckpoint] = {}
        self._writes: defaultdict[Place, dict[tuple[str, int], SavedWrite]] = defaultdict(dict)
        self._lists = SharedLists()

    # Events

    def take(self, event: Extension) -> None:
        if event.namespace not in (CHECKPOINT, WRITES):
            return
        data = event.data
        place = namespace, id = data.get("ns", ROOT), data["id"]
        if "lists" in data:
            self._lists.definitions[data["first"] :] = data["lists"]
        if event.namespace == CHECKPOINT:
            record = changed(self._base(namespace, data["parent"]), data["change"])
            self._stored[place] = _StoredCheckpoint(data["parent"], record)
            self.latest[namespace] = max(id, self.latest.get(namespace, id))
        else:
            for number, channel, value in data["writes"]:
                write = SavedWrite(data["path"], data["task"], number, channel, value)
                self._writes[place][write.task, number] = write

    def checkpoint_event(self, saved: SavedCheckpoint) -> Extension:
        """Pass it to `take` before the next event is made. So too for `writes_event`."""
        first, share = len(self._lists.definitions), self._lists.share
        record = {
            "head": _with_versions(saved.head, _short_version),
            "metadata": saved.metadata,
            "values": {name: share(value) for name, value in saved.values.items()},
            "inherited": {name: share(each) for name, each in saved.inherited.items()},
        }
        base = self._base(saved.namespace, saved.parent)
        data = {"parent": saved.parent, "change": change(base, record)}
        return self._event(CHECKPOINT, (saved.namespace, saved.id), first, data)

    def writes_event(self, place: Place, writes: list[SavedWrite]) -> Extension | None:
        """For writes of one task. Of two with one number, the first holds, unless it is special."""
        first, known = len(self._lists.definitions), self._writes.get(place, {})
        new = [
            [write.number, write.channel, self._lists.share(write.value)]
            for write in writes
            if write.channel in WRITES_IDX_MAP or (write.task, write.number) not in known
        ]
        if not new:
            return None
        data = {"task": writes[0].task, "path": writes[0].path, "writes": new}
        return self._event(WRITES, place, first, data)

    def _event(self, kind: str, place: Place, first: int, data: dict[str, Wire]) -> Extension:
        where = {"ns": place[0], "id": place[1]} if place[0] else {"id": place[1]}
        if lists := self._lists.definitions[first:]:
            data |= {"first": first, "lists": lists}
        return Extension(kind, where | data)

    def _base(self, namespace: str, parent: str | None) -> Wire:
        stored = self._stored.get((namespace, parent or ""))
        return stored and stored.record

    # Reading

    def __contains__(self, place: Place) -> bool:
        return place in self._stored

    def __iter__(self) -> Iterator[Place]:
        """In the order in which they were stored."""
        return iter(self._stored)

    def __getitem__(self, place: Place) -> SavedCheckpoint:
        parent, record = self._stored[place]
        values, inherited = (
            {name: self._lists.expand(value) for name, value in record[part].items()}
            for part in ("values", "inherited")
        )
        head = _with_versions(record["head"], _whole_version)
        return SavedCheckpoint(*place, parent, head, record["metadata"], values, inherited)

    def metadata(self, place: Place) -> Wire:
        return self._stored[place].record["metadata"]

    def writes(self, place: Place, channels: Collection[str] | None = None) -> list[SavedWrite]:
        found = sorted(self._writes.get(place, {}).values())
        return [
            write._replace(value=self._lists.expand(write.value))
            for write in found
            if channels is None or write.channel in channels
        ]

    def writers(self, place: Place) -> set[str]:
        """The paths of the tasks that have ended there."""
        return {write.path for write in self._writes.get(place, {}).values() if write.number >= 0}

    def history(self, place: Place, channel: str) -> dict[str, Wire]:
        """A delta channel's last `seed` before that place, and its `writes` since."""
        steps: list[list[Wire]] = []
        found: dict[str, Wire] = {}
        stored, seen = self._stored.get(place), {place}
        while stored:
            if channel in stored.record["inherited"]:
                found = dict(self._lists.expand(stored.record["inherited"][channel]))
                steps.append(found["writes"])
                break
            place = place[0], stored.parent or ""
            if place in seen or not (stored := self._stored.get(place)):
                break
            seen.add(place)
            steps.append([[write.task, write.value] for write in self.writes(place, [channel])])
            if channel in stored.record["values"]:
                found = {"seed": self._lists.expand(stored.record["values"][channel])}
                break
        return found | {"writes": [write for step in reversed(steps) for write in step]}


# A version is a number in 32 digits, so that it sorts among those of LangGraph's own savers.


def _with_versions(head: dict[str, Wire], convert: Any) -> dict[str, Wire]:
    def converted(versions: dict[str, Wire]) -> dict[str, Wire]:
        return {name: convert(version) for name, version in versions.items()}

    seen = {node: converted(versions) for node, versions in head["versions_seen"].items()}
    return head | {"channel_versions": converted(head["channel_versions"]), "versions_seen": seen}


def _short_version(version: Wire) -> Wire:
    if type(version) is str and len(version) == VERSION_DIGITS:
        return int(version) if version.isascii() and version.isdigit() else version
    return [version] if type(version) is int else version


def _whole_version(stored: Wire) -> Wire:
    if type(stored) is int:
        return f"{stored:0{VERSION_DIGITS}}"
    return stored[0] if type(stored) is list else stored
