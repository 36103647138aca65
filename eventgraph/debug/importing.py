"""Writing an export's events to a log, through the same journal that first wrote them."""

from datetime import datetime

from msgspec.structs import replace

from eventgraph.core.errors import CorruptLog, ThreadExists
from eventgraph.core.events import Event, Forked, GraphAdopted, Released
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.debug.export_format import End, EventLine, GraphLine, Line, Reader, ThreadLine
from eventgraph.log.chain import root_hash
from eventgraph.log.journal import Journal
from eventgraph.log.positions import check_thread_id, child_thread_id
from eventgraph.log.replay import MALFORMED, Replayed, replay
from eventgraph.log.store import Call, NewThread
from eventgraph.log.threads import Threads
from eventgraph.log.views import plain_state_of, to_microseconds

_COMMIT_EVENTS_MAX = 10_000


class Importer:
    """Imports one file. `threads` are those of an edit, so that an error undoes everything."""

    def __init__(self, threads: Threads, reader: Reader, to: str | None) -> None:
        self._threads, self._reader, self._to = threads, reader, to
        self._digests: dict[str, str] = {}
        self._journal: Journal | None = None
        self._target = NewThread("", deleted=True)
        self._time: datetime | None = None
        self._pending = 0
        self._call: Call | None = None
        self._awaited: list[tuple[str, Call]] = []
        """The children still to come, with their names here. The next is last."""
        self._name, self._ended = "", False

    def run(self) -> str:
        """Returns the thread's name."""
        for line in self._reader:
            try:
                self._take(line)
            except _Misplaced as error:
                raise self._reader.error(str(error)) from None
            except (*MALFORMED, ArithmeticError, RecursionError, CorruptLog) as error:
                problem = f"it does not follow from what precedes it ({error!r})"
                raise self._reader.error(problem) from error
        if not self._ended:
            raise self._reader.error("the file is cut off there")
        return self._name

    def _take(self, line: Line) -> None:
        if self._ended:
            raise _Misplaced("the export has ended before it. Import one file at a time")
        match line:
            case EventLine() if self._journal:
                self._add(self._journal, line)
            case GraphLine():  # An editor that reorders keys changes the digest.
                self._digests[line.digest] = self._threads.topologies.offer(line.topology)
            case ThreadLine() if self._target.deleted:
                self._begin(line)
            case End() if self._journal and not self._target.deleted:
                self._end(self._journal, line)
            case _:
                raise _Misplaced("such a line cannot stand there")

    def _begin(self, line: ThreadLine) -> None:
        name = line.name if line.ancestor else self._to or line.name
        check_thread_id(name)
        if not line.ancestor and self._threads.store.find(name):
            raise ThreadExists(
                f"Thread {name!r} exists already, so nothing was imported. Delete it first, or "
                "import under another name with --to (to=).",
                thread=name,
            )
        start, parent = Replayed(Thread(), root_hash(name)), None
        if self._journal:
            self._commit(self._journal)
            parent = self._journal.id
            start = replay(self._threads.lineage_of(parent), self._threads.topologies)
        call = None if line.ancestor else self._call
        self._target = NewThread(name, parent, start.thread.position, line.ancestor, call)
        self._journal = self._threads.journal(name, self._target, start)

    def _add(self, journal: Journal, line: EventLine) -> None:
        position = journal.thread.position + 1
        if line.position != position:
            raise _Misplaced(f"it has event {line.position}, where event {position} belongs")
        if (type(line.event) is Forked) != (position == self._target.base + 1 > 1):
            raise _Misplaced("a fork's own events begin with 'forked', and no others do")
        if self._pending and (line.time != self._time or self._pending == _COMMIT_EVENTS_MAX):
            self._commit(journal)
        event: Event = line.event
        if type(event) is GraphAdopted:
            event = replace(event, digest=self._digests[event.digest])
        journal.record(event)
        self._time, self._pending = line.time, self._pending + 1

    def _end(self, journal: Journal, line: End) -> None:
        thread = journal.thread
        if line.events != thread.position:
            raise _Misplaced(f"it counts {line.events} events, and there were {thread.position}")
        if thread.owner and self._threads.store.is_alive(thread.owner):
            journal.record(Released(Status.CRASHED))  # That owner runs the original, not this copy.
        self._commit(journal)
        plain_state_of(journal.name, thread, thread.status)  # Refuses a malformed value.
        self._name = self._name or journal.name
        self._awaited += [
            (child_thread_id(journal.name, agent, position), Call(journal.id, position))
            for position, agent in reversed(line.children)
        ]
        if self._awaited:
            self._to, self._call = self._awaited.pop()
            self._journal, self._target = None, NewThread("", deleted=True)
        else:
            self._ended = True

    def _commit(self, journal: Journal) -> None:
        if not (self._pending and self._time):
            raise _Misplaced("the thread before it has no events")
        journal.flush_dated(to_microseconds(self._time))
        self._pending = 0


class _Misplaced(Exception):
    """A line is well formed, but wrong where it stands."""
