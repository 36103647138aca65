"""What a replay finds."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from eventgraph.core.events import Fault
from eventgraph.debug.history.values import Difference, differences
from eventgraph.debug.history.wording import difference_lines
from eventgraph.debug.text import safe_line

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
class Place:
    step: int
    """Of the thread's own graph, also for a node inside a subgraph."""
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in. START stands for the caller."""
    send: int | None
    child: str | None = field(default=None, kw_only=True)
    """The subagent's thread that the place is in, if it is in one."""

    @property
    def node(self) -> str:
        return self.path[-1]

    @property
    def where(self) -> str:
        send = "" if self.send is None else f" (Send {self.send})"
        child = "" if self.child is None else f"child {self.child!r}, "
        return f"{child}step {self.step}, node {' > '.join(map(repr, self.path))}{send}"


@dataclass(frozen=True)
class Divergence(Place):
    """The first place where today's code does something else than the log holds."""

    kind: Kind
    summary: str
    recorded: Any
    replayed: Any
    """This and `recorded` are plain data, or `msgspec.UNSET` for a side that has nothing."""
    error: Exception | None = None
    """What today's code raised there, if it did."""

    @property
    def differences(self) -> list[Difference]:
        return differences(self.recorded, self.replayed)

    def __str__(self) -> str:
        found = self.differences
        lines = list(difference_lines(found[:_DIFFERENCES_SHOWN_MAX]))
        if len(found) > len(lines):
            lines.append(f"and {len(found) - len(lines):,} more")
        return "\n  ".join([safe_line(f"At {self.where}: {self.summary}"), *lines])


@dataclass(frozen=True)
class Failure(Place):
    """A recorded failure that today's code raises again."""

    fault: Fault
    """As it was recorded."""
    error: Exception
    """As it was raised now, with its traceback."""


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
        yield f"Thread {self.thread!r} matches: {self.tasks:,} task{'s' * (self.tasks != 1)} ran."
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
