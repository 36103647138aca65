"""Writing an export's events to a log, through the same journal that first wrote them."""

from datetime import datetime
from itertools import chain

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import check_stored
from eventgraph.core.codec.sketch import from_sketch
from eventgraph.core.errors import CorruptLog, InvalidArgument, ThreadExists
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.core.topology import Topology
from eventgraph.debug.exchange.export_format import (
    End,
    EventLine,
    GraphLine,
    Line,
    Reader,
    ThreadLine,
)
from eventgraph.log.chain import root_hash
from eventgraph.log.forks import PERFORMED
from eventgraph.log.journal import Journal
from eventgraph.log.positions import check_thread_id, child_thread_id
from eventgraph.log.replay import MALFORMED, Replayed, replay
from eventgraph.log.store import Call, Copied, NewThread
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
        self._scopes = {ev.TOP}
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
            except (CorruptLog, InvalidArgument) as error:
                problem = str(error).rstrip(".")
                raise self._reader.error(problem[:1].lower() + problem[1:]) from error
            except (*MALFORMED, ArithmeticError, RecursionError) as error:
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
                _check_initial_values(line.topology)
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
            if line.performed is not None:
                self._journal.record(ev.Extension(PERFORMED, list(map(list, line.performed))))
                self._pending += 1
                self._commit(self._journal)
        call = None if line.ancestor else self._call
        copied: Copied | None = None if line.ancestor or call else "import"
        self._target = NewThread(name, parent, start.thread.position, line.ancestor, call, copied)
        self._journal = self._threads.journal(name, self._target, start)

    def _add(self, journal: Journal, line: EventLine) -> None:
        position = journal.thread.position + 1
        if line.position != position:
            raise _Misplaced(f"it has event {line.position}, where event {position} belongs")
        if (type(line.event) is ev.Forked) != (position == self._target.base + 1 > 1):
            raise _Misplaced("a fork's own events begin with 'forked', and no others do")
        if self._pending and (line.time != self._time or self._pending == _COMMIT_EVENTS_MAX):
            self._commit(journal)
        event: ev.Event = line.event
        if type(event) is ev.GraphAdopted:
            event = replace(event, digest=self._digests[event.digest])
        if (scope := getattr(event, "scope", ev.TOP)) not in self._scopes:
            raise _Misplaced(f"no subgraph was entered at position {scope}, which is its scope")
        if type(event) is ev.SubgraphEntered:
            self._scopes.add(position)
        _check_values(event)
        journal.record(event)
        self._time, self._pending = line.time, self._pending + 1

    def _end(self, journal: Journal, line: End) -> None:
        thread = journal.thread
        if line.events != thread.position:
            raise _Misplaced(f"it counts {line.events} events, and there were {thread.position}")
        if thread.owner and self._threads.store.is_alive(thread.owner):
            journal.record(ev.Released(Status.CRASHED))  # That owner runs only the original.
        self._commit(journal)
        plain_state_of(journal.name, thread, thread.status)  # Refuses a malformed value.
        self._name = self._name or journal.name
        self._awaited += [
            (child_thread_id(journal.name, agent, position), Call(journal.id, position))
            for position, agent in reversed(line.children)
        ]
        if self._awaited:
            self._to, self._call = self._awaited.pop()
            self._scopes = {ev.TOP}
            self._journal, self._target = None, NewThread("", deleted=True)
        else:
            self._ended = True

    def _commit(self, journal: Journal) -> None:
        if not (self._pending and self._time):
            raise _Misplaced("the thread before it has no events")
        journal.flush_dated(to_microseconds(self._time))
        self._pending = 0


def _check_values(event: ev.Event) -> None:
    """The fold never looks into a value, so a malformed one would fail only when it is read."""
    match event:
        case ev.ChannelWritten(value=value) | ev.EffectCompleted(result=value):
            check_stored(value)
        case ev.Answered(answer=value) | ev.Reworded(question=value):
            check_stored(value)
        case ev.Asked():
            check_stored(event.question)
            from_sketch(event.expects)
        case ev.Forked(effects=ev.EffectPolicy(stubs=stubs)):
            for stub in stubs:
                check_stored(stub.result)
        case ev.Progressed():
            for value in event.values:
                check_stored(value)
        case ev.TaskCompleted():
            for write in chain.from_iterable(send.input for send in event.sends):
                check_stored(write.value)


def _check_initial_values(topology: Topology) -> None:
    for channel in topology.channels.values():
        check_stored(channel.initial)
    for node in topology.nodes.values():
        if node.subgraph:
            _check_initial_values(node.subgraph)


class _Misplaced(Exception):
    """A line is well formed, but wrong where it stands."""
