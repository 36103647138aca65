"""What each of the engine's calls checks, and which events it begins with.

Nothing here is stored until everything has been checked.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from math import inf
from typing import Any, Literal

from msgspec import UNSET, Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.wire import equivalent
from eventgraph.core.errors import (
    GraphChanged,
    InputChanged,
    InvalidArgument,
    InvalidResume,
    InvalidValue,
)
from eventgraph.core.evolution import obstacles
from eventgraph.core.state import Frame, Thread
from eventgraph.core.status import BROKEN, FINISHED, PAUSED, Status
from eventgraph.engine import refusals
from eventgraph.engine.durable.effects import discards
from eventgraph.engine.options import Options
from eventgraph.engine.recent import Recent
from eventgraph.engine.results import RunResult, result_at
from eventgraph.engine.salvage import salvage, salvages
from eventgraph.engine.stepping.routing import input_events, update_events
from eventgraph.engine.values.reading import Reader
from eventgraph.engine.values.writing import caller_writes, written_value
from eventgraph.graph.program import Program
from eventgraph.log.answers import check_answers
from eventgraph.log.clock import now_us
from eventgraph.log.forks import EffectChoices, policy_of
from eventgraph.log.journal import Journal
from eventgraph.log.positions import check_thread_id, new_thread_id
from eventgraph.log.threads import Threads
from eventgraph.log.views import ThreadState, state_of


class Start(Struct):
    """A running call that has passed its checks."""

    journal: Journal
    reader: Reader
    options: Options
    call: Literal["run", "resume", "recover"]
    events: list[ev.Event]
    """To follow its claim."""
    recent: Recent | None = None
    """Takes the journal and the reader back, if the run completes."""
    by_worker: bool = False


class Calls:
    def __init__(self, program: Program, threads: Threads, *, ignore_unknown_input: bool) -> None:
        self._program, self._threads = program, threads
        self._ignore_unknown = ignore_unknown_input
        self._recent = Recent(threads.store)
        self._digest = threads.topologies.offer(program.topology)

    def run(self, input: Any, thread: str | None, options: Options) -> Start:
        name = new_thread_id() if thread is None else thread
        check_thread_id(name)
        journal, reader = self._recent.take(name) or (self._threads.open(name, create=True), None)
        if journal.status not in FINISHED:
            raise refusals.of_run(journal)
        start = self._turn(journal, self._writes(input), options, reader)
        start.recent = self._recent
        return start

    def submit(
        self, input: Any, thread: str | None, renames: Mapping[str, str] | None
    ) -> ThreadState:
        journal = self._threads.open(new_thread_id() if thread is None else thread, create=True)
        if journal.status not in FINISHED:
            raise refusals.of_run(journal)
        writes = self._writes(input)
        self._adopt(journal, renames)
        events = input_events(Reader(self._program), journal.thread.top.channels, writes)
        return self._store(journal, [ev.Submitted(), *events], Status.SUBMITTED)

    def take(self, journal: Journal, options: Options) -> Start:
        """A worker's call, on a thread that is due."""
        start = self._go_on(journal, "resume" if journal.status in PAUSED else "recover", options)
        start.by_worker = True
        return start

    def resume(
        self,
        thread: str,
        answer: Any,
        answers: Mapping[str, Any] | None,
        update: Any,
        options: Options,
    ) -> Start:
        journal = self._threads.open(thread)
        if not _allows(journal, PAUSED):
            raise refusals.of_resume(journal)
        self._adopt(journal, options.renames)
        if answer is not UNSET:
            if answers:
                raise InvalidResume("Give `answer` or `answers`, not both.", thread=thread)
            first = next((w for w in journal.thread.waiting() if w.question), None)
            if first is None:
                raise refusals.of_answer(journal)
            answers = {first.id: answer}
        answers = {} if answers is None else answers
        events: list[ev.Event] = []
        reader = Reader(self._program)
        if update:
            channels, writes = journal.thread.top.channels, self._writes(update)
            events += update_events(reader, channels, writes, options._reroute)
        _check_types(reader, journal.thread.top, values=not update)
        events += check_answers(
            thread, journal.thread, answers, self._program.limits, unbound=bool(update)
        )
        return Start(journal, reader, options, "resume", events)

    def recover(self, thread: str, fresh: Collection[str], options: Options) -> Start:
        journal = self._threads.open(thread)
        if not _allows(journal, BROKEN):
            raise refusals.of_recover(journal)
        start = self._go_on(journal, "recover", options)
        keys = [fresh] if isinstance(fresh, str) else fresh
        for key, _ in journal.thread.top.in_order():
            start.events += discards(journal.thread, ev.TOP, key, keys)
        return start

    def ensure(self, input: Any, thread: str, options: Options) -> Start | RunResult:
        link = options._link
        journal = link.journal if link else self._threads.open(thread, create=True)
        state, status, writes = journal.thread, journal.status, self._writes(input)
        if journal.is_new:
            return self._turn(journal, writes, options)
        if options.renames:
            self._adopt(journal, options.renames)
        if not equivalent(_by_channel(writes), _by_channel(state.input)):
            raise InputChanged(
                f"The last run of thread {thread!r} had another input. Pass the same one, use "
                "another thread, or start a further turn with `run`.",
                thread=thread,
            )
        if status is Status.ABANDONED:
            return self._turn(journal, writes, options)
        asks = status is Status.INTERRUPTED and any(w.question for w in state.waiting())
        is_late = (state.deadline_us or inf) <= now_us()
        if status in FINISHED or (asks and state.released and not is_late):
            return self.stored_result(journal)
        return self._go_on(journal, "resume" if status in PAUSED else "recover", options)

    def stored_result(self, journal: Journal) -> RunResult:
        """What the call that last ran the thread returned, or raised."""
        if journal.status in BROKEN:
            raise refusals.of_result(journal)
        return result_at(journal, Reader(self._program), journal.status, [])

    def abandon(self, thread: str) -> ThreadState:
        journal = self._threads.open(thread)
        if journal.status in FINISHED:
            raise refusals.of_abandon(journal)
        kept: list[ev.Event] = []
        if salvages(self._program):
            with suppress(GraphChanged):  # Abandoning is the way out of that.
                self._adopt(journal, None)
                kept = salvage(self._program, journal.thread)
        return self._store(journal, [ev.Abandoned(), *kept], Status.ABANDONED)

    def update_state(
        self, thread: str, values: Any, renames: Mapping[str, str] | None
    ) -> ThreadState:
        journal = self._threads.open(thread)
        self._adopt(journal, renames)
        channels = journal.thread.top.channels
        events = update_events(Reader(self._program), channels, self._writes(values))
        return self._store(journal, events, journal.status)

    def fork(
        self,
        thread: str,
        at: int | str | None,
        to: str | None,
        experiment: bool,
        effects: EffectChoices | None,
    ) -> ThreadState:
        policy = policy_of(self._threads, thread, effects, experiment=experiment)
        journal = self._threads.fork(thread, at, to, policy)
        return self._state(journal.name, journal.thread, journal.thread.status)

    def state(self, thread: str, at: int | str | None) -> ThreadState:
        replayed, status = self._threads.load(self._threads.lineage(thread), at)
        return self._state(thread, replayed.thread, status)

    def _turn(
        self,
        journal: Journal,
        writes: list[ev.Write],
        options: Options,
        reader: Reader | None = None,
    ) -> Start:
        self._adopt(journal, options.renames)
        reader = reader or Reader(self._program)
        events = input_events(reader, journal.thread.top.channels, writes)
        return Start(journal, reader, options, "run", events)

    def _go_on(
        self, journal: Journal, call: Literal["resume", "recover"], options: Options
    ) -> Start:
        self._adopt(journal, options.renames)
        reader = Reader(self._program)
        _check_types(reader, journal.thread.top, values=True)
        return Start(journal, reader, options, call, [])

    def _writes(self, values: Any) -> list[ev.Write]:
        return caller_writes(self._program, values, ignore_unknown=self._ignore_unknown)

    def _adopt(self, journal: Journal, renames: Mapping[str, str] | None) -> None:
        """Put the thread on this engine's graph, if it is on another."""
        if journal.thread.graph == self._digest:
            return
        renames = dict(renames or {})
        if not all(map(is_text, [*renames, *renames.values()])):
            raise InvalidArgument(f"`renames` maps old names to new ones, not {renames!r}.")
        finished = journal.status in FINISHED
        topology = self._program.topology
        if not journal.is_new and (
            found := obstacles(journal.thread, topology, renames, finished=finished)
        ):
            raise GraphChanged(
                f"Thread {journal.name!r} cannot go on under this graph: {'; '.join(found)}. "
                "Pass renames={old: new} for what was renamed, use the earlier graph, or "
                "abandon the run. Nothing was stored.",
                thread=journal.name,
                differences=found,
            )
        journal.record(ev.GraphAdopted(self._digest, renames))

    def _store(self, journal: Journal, events: list[ev.Event], status: Status) -> ThreadState:
        for event in events:
            journal.record(event)
        journal.flush()
        return self._state(journal.name, journal.thread, status)

    def _state(self, name: str, thread: Thread, status: Status) -> ThreadState:
        return state_of(name, thread, status, Reader(self._program).copies(thread.top.channels))


def _check_types(reader: Reader, frame: Frame, *, values: bool) -> None:
    """Raise `GraphChanged` if a value or a saved result no longer fits its declared type."""
    if values:
        reader.state(frame.channels)
    saved = [write for _, task in frame.in_order() if task.result for write in task.writes]
    for write in saved + [write for send in frame.sends() for write in send.input]:
        try:
            written_value(reader.program, write)
        except InvalidValue as error:
            message = f"{error} Restore the channel's type, or abandon the run."
            raise GraphChanged(message, differences=[str(error)]) from None


def _allows(journal: Journal, statuses: Collection[Status]) -> bool:
    return journal.status in statuses or (journal.thread.cut and journal.status not in FINISHED)


def _by_channel(writes: list[ev.Write]) -> dict[str, Any]:
    return {write.channel: [write.value, write.replace] for write in writes}
