"""A thread at any one position, quickly enough to scrub through."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.fold import Topologies, apply
from eventgraph.core.state import Frame, Question, Thread, Waiting
from eventgraph.core.topology import ChannelSpec
from eventgraph.core.usage import Usage
from eventgraph.log.lineage import Lineage
from eventgraph.log.positions import LATEST
from eventgraph.log.replay import MALFORMED, ends_step
from eventgraph.log.views import to_deadline

_BOOKMARK_EVERY_EVENTS = 512
_BOOKMARKS_MAX = 256


class Held(NamedTuple):
    """What a channel holds. `spec` is None once the graph has dropped the channel."""

    value: Wire
    version: int
    spec: ChannelSpec | None


class PendingWrite(NamedTuple):
    """A write that has yet to take effect. A caller's has no task."""

    task: ev.TaskKey | None
    channel: str
    value: Wire


class OpenQuestion(Struct, frozen=True):
    """Or a sleep, which only its deadline answers."""

    id: str
    path: tuple[str, ...]
    kind: str
    value: Wire
    expects: Wire
    """A sketch of the answer's type."""
    refusal: str | None
    """Why the node did not take the last answer."""
    deadline: datetime | None
    agent: str | None
    """The subagent that waits, if the task only passes that on."""


class Scope(Struct, frozen=True):
    """The thread's own graph, or one visit to a subgraph."""

    step: int
    channels: dict[str, Held]
    pending: list[PendingWrite]
    ready: list[str]


class Moment(Struct, frozen=True):
    """A thread just after one event. Its values are as stored: see `stored.py`."""

    position: int
    top: Scope
    inner: Scope | None
    """The subgraph that the event belongs to."""
    questions: list[OpenQuestion]
    sleeps: list[OpenQuestion]
    released: ev.Released | None
    usage: Usage


class Moments:
    """Folds from the nearest of the log's snapshots, its own bookmarks, and where it last was.

    The log takes no snapshot of a state that only grows, such as a long conversation's.
    """

    def __init__(self, lineage: Lineage, topologies: Topologies) -> None:
        self._lineage, self._topologies = lineage, topologies
        self._bookmarks: dict[int, Thread] = {}
        self._last = Thread()

    def at(self, position: int, scope: int) -> Moment:
        thread = self._folded(position)
        inner = thread.frames.get(scope) if scope != ev.TOP else None
        waits = [_opened(thread, each, each.question) for each in thread.waits() if each.question]
        questions = [each for each in waits if each.kind != "sleep"]
        sleeps = [each for each in waits if each.kind == "sleep"]
        top = _scope(thread.top, [] if inner else thread.staged)
        visit = _scope(inner, thread.staged) if inner else None
        return Moment(position, top, visit, questions, sleeps, thread.released, thread.usage)

    def _folded(self, position: int) -> Thread:
        thread, self._last = self._nearest(position), Thread()  # An error may leave it half done.
        marked = thread.position
        try:
            for event in islice(self._events(after=marked), position - marked):
                apply(thread, event, self._topologies)
                is_due = thread.position - marked >= _BOOKMARK_EVERY_EVENTS
                if is_due and ends_step(event) is not None:
                    marked = self._bookmark(thread)
        except MALFORMED as error:
            raise self._lineage.damage(thread.position, repr(error)) from error
        self._last = thread
        return thread

    def _events(self, *, after: int) -> Iterator[ev.Event]:
        for commit, events in self._lineage.read(after + 1):
            yield from events[max(after - commit.position + 1, 0) :]

    def _nearest(self, position: int) -> Thread:
        marked = max((each for each in self._bookmarks if each <= position), default=0)
        is_ahead = marked <= self._last.position <= position
        thread = self._last if is_ahead else _copy(self._bookmarks.get(marked, Thread()))
        if position - thread.position > 2 * _BOOKMARK_EVERY_EVENTS:
            snapshot = self._lineage.snapshot(position, LATEST)
            if snapshot and snapshot.position > thread.position:
                self._bookmark(snapshot)
                return snapshot
        return thread

    def _bookmark(self, thread: Thread) -> int:
        self._bookmarks[thread.position] = _copy(thread)
        if len(self._bookmarks) > _BOOKMARKS_MAX:
            del self._bookmarks[max(self._bookmarks, key=lambda at: abs(at - thread.position))]
        return thread.position


def _copy(part: Any) -> Any:
    """A copy for the fold to change. Cells and the items of lists never change, so are shared."""
    if isinstance(part, Struct) and not part.__struct_config__.frozen:
        return type(part)(*map(_copy, astuple(part)))
    if type(part) is dict:
        return {key: _copy(item) for key, item in part.items()}
    return part.copy() if type(part) is list else part


def _opened(thread: Thread, waiting: Waiting, asked: Question) -> OpenQuestion:
    task = thread.frames[waiting.scope].task(waiting.path[-1], waiting.send)
    child = task.children.get(asked.child) if task and asked.child else None
    return OpenQuestion(
        waiting.id,
        waiting.path,
        waiting.kind,
        asked.value,
        asked.expects,
        asked.refusal,
        to_deadline(asked.deadline_us),
        child.start.agent if child else None,
    )


def _scope(frame: Frame, staged: list[ev.Write]) -> Scope:
    specs = frame.topology.channels
    channels = {
        name: Held(cell.value, cell.version, specs.get(name))
        for name, cell in frame.channels.cells.items()
    }
    pending = [PendingWrite(None, write.channel, write.value) for write in staged]
    for key, task in frame.in_order():
        pending += (PendingWrite(key, write.channel, write.value) for write in task.writes)
    return Scope(frame.step, channels, pending, frame.ready)
