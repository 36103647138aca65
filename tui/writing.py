"""Everything that the interface appends to a log. Browsing uses a read-only `Log`, and not this."""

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
    ThreadInfo,
    ThreadState,
)
from eventgraph.core.codec.wire import Wire
from eventgraph.core.status import BROKEN, PAUSED
from eventgraph.debug.browsing.values import overwrite_channels, read_value
from eventgraph.debug.text import has_passed
from eventgraph.log.forks import EffectChoices


@dataclass(frozen=True)
class LogWriter:
    path: str = field(repr=False)
    """A URL may hold a password."""
    graph: Graph | None
    command: Callable[[str, str], str]
    """Gives the shell command that applies a verb, such as "resume", to a thread."""
    control: RunControl = field(default_factory=RunControl)
    """Stops every run that was begun here."""

    def answer(self, thread: str, question: str, answer: Any) -> ThreadState:
        with Log(self.path) as log:
            return log.answer(thread, {question: answer})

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
        """If the edits are refused, no fork is left."""
        with Log(self.path) as log:
            fork = log.fork(source.thread, at=at, to=to, experiment=experiment, effects=effects)
            try:
                if edits:
                    self._edit(log, source, to, edits)
            except EventgraphError:
                log.delete(to)
                raise
            return fork

    def can_run(self, info: ThreadInfo) -> bool:
        """A log may hold the threads of many graphs, and only those of ours are run."""
        return self.graph is not None and self.graph.name == info.graph

    def go_on(self, thread: str, status: Status, *, is_confirmed: bool) -> RunResult:
        """Unless the user has confirmed it, sharing the default name is not enough for a graph."""
        assert self.graph is not None
        with Engine(self.graph, self.path) as engine:
            if not is_confirmed:
                engine._calls.check_is_ours(engine.log._threads.open(thread), None)
            call = engine.recover if status in BROKEN else engine.resume
            return call(thread, control=self.control)

    def _edit(self, log: Log, source: ThreadInfo, fork: str, edits: Mapping[str, Wire]) -> None:
        if self.graph is None or not self.can_run(source):
            overwrite_channels(log, fork, edits)
            return
        with Engine(self.graph, log) as engine:  # It knows the whole of each channel's type.
            engine.update_state(fork, {k: Replace(read_value(k, v)) for k, v in edits.items()})


def takes_an_answer(info: ThreadInfo) -> bool:
    questions = (each for each in info.interrupts if each.kind != "breakpoint")
    return any(not has_passed(each.deadline) for each in questions)


def verb_for(status: Status) -> str | None:
    """The call that continues a thread, if one does."""
    return "recover" if status in BROKEN else "resume" if status in PAUSED else None
