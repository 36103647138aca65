"""What a replay finds, and the comparisons by which it finds it.

Today's values are compared with the log's as stored data. A redacted span matches anything.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import is_not
from pathlib import PurePath
from typing import Any, Literal

from msgspec import UNSET

from eventgraph.core.codec.shapes import dict_wire
from eventgraph.core.codec.untyped import is_as_recorded, plain
from eventgraph.core.codec.wire import Wire, equivalent, stands_for
from eventgraph.core.events import Fault, Write
from eventgraph.core.showing import bounded
from eventgraph.debug.comparison import Difference, difference_lines, differences
from eventgraph.debug.text import counted, safe_line
from eventgraph.engine.outcomes import fault_of

Kind = Literal[
    "write",
    "route",
    "question",
    "effect",
    "model_request",
    "reducer",
    "failure",
    "graph",
    "offline",
]

_DIFFERENCES_SHOWN_MAX = 20


@dataclass(frozen=True)
class ReplayPlace:
    """Where in a thread a finding is."""

    step: int
    """The step of the thread's own graph, also for a node inside a subgraph."""
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in. START stands for the caller."""
    send: int | None
    child: str | None = field(default=None, kw_only=True)
    """The subagent's thread that the place is in, if it is in one."""
    call: str | None = field(default=None, kw_only=True)
    """In a workflow, the name of the step."""

    @property
    def node(self) -> str:
        return self.path[-1]

    @property
    def where(self) -> str:
        send = "" if self.send is None else f" (Send {self.send})"
        child = "" if self.child is None else f"child {self.child!r}, "
        if self.call is not None:
            return f"{child}step {self.step}, {self.call!r}"
        return f"{child}step {self.step}, node {' > '.join(map(repr, self.path))}{send}"


@bounded
@dataclass(frozen=True)
class Divergence(ReplayPlace):
    """The first place where today's code does something else than the log holds."""

    kind: Kind
    summary: str
    recorded: Any
    replayed: Any
    """This and `recorded` are plain data, or `msgspec.UNSET` for a side that has nothing."""
    error: Exception | None = None
    """What today's code raised there, if it did."""
    slot: str | None = field(default=None, repr=False, compare=False)
    """The recorded effect or question at which the task departs from the log, if there is one."""

    @property
    def differences(self) -> list[Difference]:
        return differences(self.recorded, self.replayed)

    def __str__(self) -> str:
        found = self.differences
        lines = list(difference_lines(found[:_DIFFERENCES_SHOWN_MAX]))
        if len(found) > len(lines):
            lines.append(f"and {len(found) - len(lines):,} more")
        return "\n  ".join([safe_line(f"At {self.where}: {self.summary}"), *lines])


@bounded
@dataclass(frozen=True)
class Failure(ReplayPlace):
    """A recorded failure that today's code raises again."""

    fault: Fault
    """As it was recorded."""
    error: Exception
    """As it was raised now, with its traceback."""


@bounded
@dataclass
class ReplayReport:
    """The outcome of one thread's replay. `str` gives it as terminal-safe text."""

    thread: str
    divergence: Divergence | None = None
    failure: Failure | None = None
    tasks: int = 0
    """How many node functions ran, those of its children included."""
    skipped: list[str] = field(default_factory=list)
    """What could not be run again, and why."""

    @property
    def ok(self) -> bool:
        """Whether the code matches the log, which it also does by failing in the same way."""
        return self.divergence is None

    @property
    def error(self) -> Exception | None:
        """The exception that the replay ended on, whether or not the log has it."""
        ending = self.divergence or self.failure
        return ending.error if ending else None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if self.divergence:
            yield f"Thread {self.thread!r} does not match this graph (- recorded, + today)."
            yield str(self.divergence)
            return
        yield f"Thread {self.thread!r} matches: {counted(self.tasks, 'task')} ran."
        if failure := self.failure:
            cause = str(failure.fault)
            yield safe_line(f"It fails as recorded at {failure.where}, with {cause}")
        yield from (safe_line(f"Not run: {note}") for note in self.skipped)


def include(report: ReplayReport, child: ReplayReport) -> None:
    """Add what the replay of one of the thread's children found."""
    report.tasks += child.tasks
    report.skipped += (f"child {child.thread!r}, {note}" for note in child.skipped)
    if found := child.divergence:
        report.divergence = replace(found, child=found.child or child.thread)


# Whether what today's code did is what the log holds. A redacted span matches anything.


_ADDRESS = re.compile(r"(?<= at )0x[0-9A-Fa-f]+")


@dataclass(eq=False)
class Differs(Exception):
    """A divergence, before its place is known."""

    kind: Kind
    summary: str
    recorded: Any = UNSET
    replayed: Any = UNSET
    error: Exception | None = None
    slot: str | None = None

    def at(self, place: ReplayPlace) -> Divergence:
        return Divergence(**vars(place), **vars(self))


_FEW_PARTS = 16


def _without_shared(a: Wire, b: Wire) -> tuple[Wire, Wire]:
    """Both values, less the items that are one object in each, as a request's messages are."""
    if type(a) is type(b) is list and len(a) == len(b):
        own = list(map(is_not, a, b))
        a, b = list(compress(a, own)), list(compress(b, own))
        if len(a) <= _FEW_PARTS:
            pairs = list(map(_without_shared, a, b))
            return [old for old, _ in pairs], [new for _, new in pairs]
    elif type(a) is type(b) is dict and len(a) <= _FEW_PARTS and a.keys() == b.keys():
        parts = {key: _without_shared(a[key], b[key]) for key in a}
        return {key: parts[key][0] for key in a}, {key: parts[key][1] for key in a}
    return a, b


def mismatch(kind: Kind, summary: str, recorded: Wire, replayed: Wire) -> Differs | None:
    if equivalent(*_without_shared(recorded, replayed)) or is_as_recorded(recorded, replayed):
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
        return type(new)(redacted_twin(item, old) for item in new)
    if isinstance(old, dict):
        keys = {key: redacted_twin(key, old) for key in new}
        return {keys[key]: _redacted_like(old.get(keys[key]), new[key]) for key in new}
    return new


def redacted_twin(item: Any, olds: Any) -> Any:
    """The one of `olds` that is `item`, or `item` redacted. Failing that, `item` itself."""
    if item in olds:
        return item
    return next((old for old in olds if _redacted_like(old, item) == old), item)
