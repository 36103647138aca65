"""Whether what today's code did is what the log holds. A redacted span matches anything."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from msgspec import UNSET

from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.shapes import dict_wire
from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.events import Fault, Write
from eventgraph.core.redacted import stands_for
from eventgraph.debug.history.values import differences
from eventgraph.debug.replaying.reports import Divergence, Kind, Place
from eventgraph.engine.stepping.outcomes import fault_of

_ADDRESS = re.compile(r"(?<= at )0x[0-9A-Fa-f]+")


@dataclass(eq=False)
class Differs(Exception):
    """A divergence, before its place is known."""

    kind: Kind
    summary: str
    recorded: Any = UNSET
    replayed: Any = UNSET
    error: Exception | None = None

    def at(self, place: Place) -> Divergence:
        return Divergence(**vars(place), **vars(self))


def mismatch(kind: Kind, summary: str, recorded: Wire, replayed: Wire) -> Differs | None:
    if equivalent(recorded, replayed):
        return None
    old, new = plain(recorded), plain(replayed)
    if not differences(old, new):  # Only the names of classes differ, which plain data lacks.
        return Differs(kind, summary, recorded, replayed)
    new = _redacted_like(old, new)
    return Differs(kind, summary, old, new) if differences(old, new) else None


def expect(kind: Kind, summary: str, recorded: Wire, replayed: Wire) -> None:
    if found := mismatch(kind, summary, recorded, replayed):
        raise found


def expect_failure(recorded: Fault | None, error: Exception | None) -> None:
    """Raise unless both sides succeed, or fail with one type and message."""
    old = described(recorded)
    if _redacted_like(old, described(_fault(error))) != old:
        raise failing(recorded, error)


def failing(recorded: Fault | None, error: Exception | None) -> Differs:
    """One side fails where the other does not, or does in another way."""
    if error is None:
        summary = "it no longer fails. If that is the fix, recover the thread."
    else:
        summary = "it fails in another way." if recorded else "it fails, and did not then."
    sides = described(recorded), described(_fault(error))
    return Differs("failure", summary, *sides, error)


def by_channel(writes: Iterable[Write]) -> Wire:
    """Writes as a node would return them. The order of different channels does not count."""
    values: dict[str, list[Wire]] = {}
    for write in writes:
        value = {"Replace": write.value} if write.replace else write.value
        values.setdefault(write.channel, []).append(value)
    return dict_wire([(k, v[0] if len(v) == 1 else {"writes": v}) for k, v in values.items()])


def _fault(error: Exception | None) -> Fault | None:
    return None if error is None else fault_of(error)


def described(fault: Fault | None) -> Any:
    return _ADDRESS.sub("0x", str(fault)) if fault else UNSET


def _redacted_like(old: Any, new: Any) -> Any:
    """`new`, with each text that fits a redacted one of `old` replaced by that one."""
    if type(old) is not type(new):
        return new
    if isinstance(old, str | bytes):
        return old if stands_for(old, new) else new
    if isinstance(old, PurePath):
        return old if _redacted_like(str(old), str(new)) == str(old) else new
    if isinstance(old, list | tuple):
        return type(new)([*map(_redacted_like, old, new), *new[len(old) :]])
    if isinstance(old, set | frozenset):
        return type(new)(twin(item, old) for item in new)
    if isinstance(old, dict):
        keys = {key: twin(key, old) for key in new}
        return {keys[key]: _redacted_like(old.get(keys[key]), new[key]) for key in new}
    return new


def twin(item: Any, olds: Any) -> Any:
    """The one of `olds` that is `item`, or `item` redacted. Failing that, `item` itself."""
    if item in olds:
        return item
    return next((old for old in olds if _redacted_like(old, item) == old), item)
