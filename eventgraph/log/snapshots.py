"""Snapshots: a folded thread as bytes, in which a list that grows is not stored again.

A snapshot has all of the state but the lists that reducers build. Of each such list it has the last
part, and a link to the earlier snapshot that has the part before:

    position 400  {"thread": ..., "parts": {"chat": ["a", "b"]}, "links": {}}
    position 800  {"thread": ..., "parts": {"chat": ["c"]}, "links": {"chat": [400, "9f…", 2, 9]}}

So all the snapshots of a chat hold each message once, and a reader joins the parts instead of
folding the commits. A link has the SHA-256 of what it leads to, and stays within one stored thread.
A snapshot whose link leads nowhere is passed over, like a damaged one.

`journal.SnapshotPace` says when to take one.
"""

from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.contents import map_contents
from eventgraph.core.events import TOP
from eventgraph.core.large import REFERENCES, Cutter, LargeValue
from eventgraph.core.state import Thread, dump_cell, dump_snapshot, load_cell, load_snapshot
from eventgraph.log.packing import MAY_BE_LARGE, Unpacker
from eventgraph.log.store import Commit, NewSnapshot, Snapshot, snapshot_digest

PART_BYTES_MIN = 4096
"""A shorter part is repeated in the next snapshot, so a list that grows slowly has few links."""
_AHEAD_BYTES = 2**18
"""How much of the snapshots that a link may lead through is read at once."""

Lists: TypeAlias = dict[str, list[Wire]]


class Link(Struct, frozen=True, array_like=True):
    """Where the first items of a list are: in the snapshot at `position`, and those before it."""

    position: int
    checksum: str
    items: int
    size: int
    """The bytes that those items take, without their large values."""


class Prefix(NamedTuple):
    """The first items of a list, which stored snapshots hold."""

    link: Link
    items: list[Wire]


Prefixes: TypeAlias = Mapping[str, Prefix]


class BrokenLink(LookupError):
    """The snapshot at `position` is not the one that a later one was built on."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Parts(Struct):
    """What a later snapshot needs of a snapshot's state."""

    parts: Lists
    links: dict[str, Link]
    large: list[dict[str, Any]] = []


class _SnapshotState(_Parts, kw_only=True):
    """All of that state. The thread is decoded once its large values are back."""

    thread: Raw


class _RawState(Struct):
    """The same, with no item decoded."""

    parts: dict[str, Raw]
    links: dict[str, Link]


def lists_of(thread: Thread) -> Lists:
    """The lists that are stored in parts. One that is overwritten is a large value instead."""
    if not thread.frames:
        return {}
    specs = thread.top.topology.channels
    return {
        name: cell.value
        for name, cell in thread.top.channels.cells.items()
        if name in specs and specs[name].reducer != "overwrite" and type(cell.value) is list
    }


def checksum(state: bytes) -> str:
    return sha256(state).hexdigest()


def links_of(snapshot: Snapshot) -> dict[str, Link]:
    """Raises one of `UNREADABLE`."""
    return msgspec.json.decode(snapshot.state, type=_RawState).links


# Writing.


class Size(NamedTuple):
    total: int
    parts: int
    """How much of that is in the parts of lists."""


class SnapshotDraft:
    """A snapshot of `thread` that is yet to be packed. `links` lead to the starts of its lists."""

    def __init__(self, thread: Thread, links: Mapping[str, Link]) -> None:
        self._lists = lists = lists_of(thread)
        self.links = {name: links[name] for name in lists if name in links}
        self._parts = lists | {name: lists[name][at.items :] for name, at in self.links.items()}
        self._rest = _with_lists(thread, dict.fromkeys(lists))
        self.large = self.stored = Size(0, 0)
        """Once it is packed, the bytes of its large values, and of its state."""

    @classmethod
    def after(cls, prefixes: Prefixes, thread: Thread) -> "SnapshotDraft":
        """A draft that is linked to each prefix with which its list still begins."""
        lists = lists_of(thread)
        kept = (name for name, old in prefixes.items() if _extends(lists.get(name, []), old.items))
        return cls(thread, {name: prefixes[name].link for name in kept})

    def measure(self) -> Size:
        """Its size, large values included. For a state without any, this is quicker than `pack`."""
        parts = len(to_json(self._parts))
        return Size(len(dump_snapshot(self._rest)) + parts, parts)

    def pack(self, commit: Commit, known: Iterable[LargeValue] = ()) -> NewSnapshot:
        """`commit` is the last that the thread has folded."""
        cutter = Cutter(known)
        parts = {name: cutter.cut(items, syntax=1) for name, items in self._parts.items()}
        in_parts = _bytes_cut(cutter)
        rest = map_contents(self._rest, lambda content: cutter.cut(content.stored), MAY_BE_LARGE)
        document = {"thread": rest, "parts": parts, "links": self.links}
        state = cutter.document(document, dump_cell) if cutter.values else dump_snapshot(document)
        self.large = Size(_bytes_cut(cutter), in_parts)
        sizes = map(len, msgspec.json.decode(state, type=_RawState).parts.values())
        self.stored = Size(len(state), sum(sizes))
        values = [value for _, value in cutter.values]
        digest = snapshot_digest(commit.hash, state)
        return NewSnapshot(rest.position, rest.step, state, digest, values)

    def prefixes(self, packed: Snapshot) -> Prefixes:
        """What the next snapshot can build on, once this one is stored."""
        return _prefixes(packed, self._lists)


def _extends(new: list[Wire], old: list[Wire]) -> bool:
    """The fold shares the items that a write keeps."""
    return len(new) >= len(old) and all(map(is_, old, new))


def _bytes_cut(cutter: Cutter) -> int:
    return sum(len(value.content) for _, value in cutter.values)


def _with_lists(thread: Thread, lists: Mapping[str, list[Wire] | None]) -> Thread:
    if not lists:
        return thread
    old = thread.top.channels
    cells = old.cells | {name: Cell(old.cells[name].version, lists[name]) for name in lists}
    top = replace(thread.top, channels=Channels(cells, old.counter))
    return replace(thread, frames=thread.frames | {TOP: top})


def _prefixes(snapshot: Snapshot, lists: Lists) -> Prefixes:
    if not lists:
        return {}
    stored, prefixes = msgspec.json.decode(snapshot.state, type=_RawState), {}
    for name, items in lists.items():
        link, size = stored.links.get(name), len(stored.parts[name])
        if size >= PART_BYTES_MIN and len(items) > (link.items if link else 0):
            size += link.size if link else 0
            link = Link(snapshot.position, checksum(snapshot.state), len(items), size)
        if link:
            prefixes[name] = Prefix(link, items[: link.items])
    return prefixes


# Reading. All of this raises `BadValue`, or one of `UNREADABLE`.


def load(
    snapshot: Snapshot, states_from: Callable[[int, int], dict[int, bytes]], unpacker: Unpacker
) -> tuple[Thread, Prefixes]:
    """The whole thread. `states_from` is the store's `snapshot_states`, for that thread."""
    stored = msgspec.json.decode(snapshot.state, type=_SnapshotState)
    earlier: dict[tuple[int, str], _Parts] = {}
    ahead: dict[int, bytes] = {}

    def follow(link: Link) -> _Parts:
        if (key := (link.position, link.checksum)) not in earlier:
            if link.position not in ahead:  # If any were read in vain, links are far apart.
                ahead.update(
                    states_from(link.position, 1 if ahead else min(link.size, _AHEAD_BYTES))
                )
            state = ahead.pop(link.position, None)
            if state is None or checksum(state) != link.checksum:
                raise BrokenLink(link.position)
            earlier[key] = msgspec.json.decode(state, type=_Parts)
        return earlier[key]

    lists: Lists = {}
    for name in stored.parts:
        holders: list[_Parts] = [stored]
        while link := holders[-1].links.get(name):
            holders.append(follow(link))
        parts = (_part(holder, name, unpacker) for holder in reversed(holders))
        lists[name] = list(chain.from_iterable(parts))
    return _with_lists(_rest(stored, unpacker), lists), _prefixes(snapshot, lists)


def check_large_values(snapshot: Snapshot, unpacker: Unpacker) -> None:
    """Read those that the snapshot itself refers to."""
    unpacker.restore(msgspec.json.decode(snapshot.state, type=dict))


def _part(stored: _Parts, name: str, unpacker: Unpacker) -> list[Wire]:
    items = stored.parts[name]
    if references := [each for each in stored.large if each["at"][:2] == ["parts", name]]:
        unpacker.restore({"parts": {name: items}, REFERENCES: references})
    return items


def _rest(stored: _SnapshotState, unpacker: Unpacker) -> Thread:
    references = [each for each in stored.large if each["at"][0] == "thread"]
    if not references:
        return load_snapshot(bytes(stored.thread))
    thread = msgspec.json.decode(stored.thread)
    unpacker.restore({"thread": thread, REFERENCES: references})
    return msgspec.convert(thread, Thread, str_keys=True, dec_hook=load_cell)
