"""Everything that the interface appends to a log. Browsing needs only a read-only `Log`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eventgraph import (
    Engine,
    EventgraphError,
    Graph,
    Log,
    Replace,
    RunControl,
    RunResult,
    Status,
    StorageError,
    ThreadInfo,
    ThreadState,
)
from eventgraph.core.codec.wire import Wire
from eventgraph.core.status import BROKEN, PAUSED
from eventgraph.debug.browsing.values import overwrite_channels, read_value
from eventgraph.debug.text import takes_an_answer
from eventgraph.engine.sync import check_same_code
from eventgraph.log.access import journals_of
from eventgraph.log.forks import EffectChoices


@dataclass(frozen=True)
class LogWriter:
    """Opens the log anew for each write, so that browsing never holds it open for writing."""

    path: str = field(repr=False)
    """Kept out of the repr, since a URL may hold a password."""
    graph: Graph | None
    command: Callable[[str, str], str]
    """Gives the shell command that applies a verb, such as "resume", to a thread."""
    control: RunControl = field(default_factory=RunControl)
    """Stops every run that was begun here."""

    def answer(self, thread: str, question: str, answer: Any) -> ThreadState:
        with Log(self.path) as log:
            return log.answer(thread, {question: answer})

    def send(self, thread: str, value: Any, topic: str) -> None:
        with Log(self.path) as log:
            log.send(thread, value, topic or None)

    def cancel(self, thread: str, run: str | None) -> ThreadState:
        with Log(self.path) as log:
            return log.cancel(thread, run=run)

    def fork(
        self,
        source: ThreadInfo,
        at: str,
        to: str,
        edits: Mapping[str, Wire],
        *,
        experiment: bool,
        effects: EffectChoices,
    ) -> ThreadState:
        """Fork `source` and write `edits` to the fork, which is deleted if they are refused."""
        with Log(self.path) as log:
            fork = log.fork(source.thread, at=at, to=to, experiment=experiment, effects=effects)
            try:
                if edits:
                    self._edit(log, source, to, edits)
            except EventgraphError as refusal:
                try:
                    log.delete(to)
                except StorageError as failure:  # The refusal is still what the user must mend.
                    refusal.add_note(f"The fork {to!r} may not be wholly deleted: {failure}")
                raise
            return fork

    def can_run(self, info: ThreadInfo) -> bool:
        """A log may hold the threads of many graphs, and only those of ours are run."""
        return self.graph is not None and self.graph.name == info.graph

    def go_on(self, thread: str, status: Status, *, is_confirmed: bool) -> RunResult:
        """Resume or recover the thread, in this process.

        Unless the user has confirmed the run, a graph with no name of its own must also be the
        code that began the thread.
        """
        assert self.graph is not None
        with Engine(self.graph, self.path) as engine:
            if not is_confirmed:
                check_same_code(engine, journals_of(engine.log).open(thread))
            call = engine.recover if status in BROKEN else engine.resume
            return call(thread, control=self.control)

    def _edit(self, log: Log, source: ThreadInfo, fork: str, edits: Mapping[str, Wire]) -> None:
        if self.graph is None or not self.can_run(source):
            overwrite_channels(log, fork, edits)
            return
        with Engine(self.graph, log) as engine:  # It knows the whole of each channel's type.
            engine.update_state(fork, {k: Replace(read_value(k, v)) for k, v in edits.items()})


def has_open_question(info: ThreadInfo) -> bool:
    return any(map(takes_an_answer, info.interrupts))


def verb_for(status: Status) -> str | None:
    """The call that continues a thread, if one does."""
    return "recover" if status in BROKEN else "resume" if status in PAUSED else None
