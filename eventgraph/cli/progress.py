"""The live line on a terminal: what a run is doing and, for Sends, a bar with the time left.

`run`, `resume` and `recover` feed an `Activity` from their stream. `wait` runs nothing, so it reads
the log. Nothing is drawn, or read, unless stderr is a terminal.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from time import monotonic

from eventgraph import (
    EventgraphError,
    Log,
    NodeCompleted,
    NodeErrored,
    NodeProgress,
    NodeRetry,
    NodeSkipped,
    NodeStarted,
    SendCounts,
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
    ToolStarted,
)
from eventgraph.cli.printing import live_line
from eventgraph.debug.text import duration, names, preview, safe_line
from eventgraph.engine.context import host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.log.access import read_thread
from eventgraph.log.tasks import progress_of
from eventgraph.log.workflows import step_names

_BAR_CELLS = 12
_RATE_WINDOW_S = 30.0
_POLL_S = 0.25
_POLL_SHARE = 0.1
"""The most of its time that `wait` spends on reading a wide step."""


class SendsBar:
    """Words a step's counts, with the rate at which its Sends have lately ended."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def text(self, counts: SendCounts, now: float, restored: int = 0) -> str:
        """`restored` of the ended Sends came from the log, and say nothing of the rate."""
        ended, samples = counts.done + counts.failed + counts.skipped, self._samples
        if samples and ended - restored < samples[-1][1]:  # Another step, or another call.
            samples.clear()
        if not samples or ended - restored > samples[-1][1]:
            samples.append((now, ended - restored))
        while len(samples) > 2 and samples[1][0] < now - _RATE_WINDOW_S:
            samples.popleft()
        filled = _BAR_CELLS * ended // counts.total
        text = f"[{'#' * filled:-<{_BAR_CELLS}}] {counts}"
        since, earlier = samples[0]
        if len(samples) == 1 or now <= since:
            return text
        rate = (ended - restored - earlier) / (now - since)
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        return f"{text}  {speed}  {duration((counts.total - ended) / rate)} left"


class Activity:
    """What the step in flight is doing, as its stream events tell it."""

    def __init__(self) -> None:
        self._step = 0
        self._calls: dict[EffectCall, str] = {}
        """A workflow's steps in flight."""
        self._begin_step()

    def _begin_step(self) -> None:
        self._running: Counter[str] = Counter()
        self._news = ""
        self._begin_sends((), 0)

    def _begin_sends(self, place: tuple[object, ...], total: int) -> None:
        self._place, self._total, self._restored = place, total, 0
        self._ends: dict[int, str] = {}
        self._counts: Counter[str] = Counter()
        self._bar = SendsBar()

    @contextmanager
    def follow_effect(self, call: EffectCall) -> Iterator[None]:
        """An interceptor, since a stream has no events for a workflow's steps."""
        if (thread := host_of(call.context).thread).is_workflow:
            self._step, self._news = thread.steps_begun, ""
            self._calls[call] = " > ".join(step_names(call.key))
        try:
            yield
        finally:
            self._calls.pop(call, None)

    def update(self, event: StreamEvent) -> None:
        self._count_send(event)
        match event:
            case NodeStarted():
                self._step = max(self._step, event.step)
                self._running[event.node] += 1
            case NodeCompleted(restored=False) | NodeErrored() if self._running[event.node]:
                self._running[event.node] -= 1
            case StepCompleted():
                self._begin_step()
            case _:
                self._news = _news(event) or self._news

    def _count_send(self, event: StreamEvent) -> None:
        """The bar is for one step: the widest that is open, at any depth outside a Send."""
        hosts: tuple[str, ...] = ()
        while isinstance(event, SubgraphEvent) and event.send is None:
            hosts, event = (*hosts, event.node), event.event
        if isinstance(event, StepCompleted) and self._place == (hosts, event.step):
            self._begin_sends((), 0)
        if not isinstance(event, NodeStarted | NodeCompleted | NodeErrored | NodeSkipped):
            return
        if event.total > self._total:
            self._begin_sends((hosts, event.step), event.total)
        if event.send is None or self._place != (hosts, event.step):
            return
        self._counts[self._ends.get(event.send, "")] -= 1
        self._ends[event.send] = end = _ENDS.get(type(event), "")
        self._counts[end] += 1
        self._restored += isinstance(event, NodeCompleted | NodeSkipped) and event.restored

    def __str__(self) -> str:
        running = +self._running.copy()  # Rich draws on a thread of its own.
        parts = [f"step {self._step}", names(self._calls.copy().values()) or ", ".join(running)]
        if (total := self._total) > 1:
            counts = SendCounts(total, *(self._counts[end] for end in _ENDS.values()))
            parts.append(self._bar.text(counts, monotonic(), self._restored))
        return safe_line("  ".join(filter(None, [*parts, self._news])))


_ENDS: dict[type, str] = {NodeCompleted: "done", NodeErrored: "failed", NodeSkipped: "skipped"}


def watching(log: Log, thread: str) -> AbstractContextManager[None]:
    """Show the progress of a thread that runs elsewhere."""
    bar, text, next_poll = SendsBar(), "", 0.0

    def describe() -> str:
        nonlocal text, next_poll
        if (now := monotonic()) >= next_poll:
            with suppress(EventgraphError):  # The wait itself reports it.
                folded, status = read_thread(log, thread).outline().fold_with_status()
                counts = progress_of(folded.thread)
                text = f"{status}  {bar.text(counts, now) if counts else ''}"
            next_poll = now + max(_POLL_S, (monotonic() - now) / _POLL_SHARE)
        return text

    return live_line(describe)


def _news(event: StreamEvent) -> str:
    match event:
        case NodeProgress():
            return f"{event.node}: {preview(event.value)}"
        case NodeRetry():
            cause = type(event.cause).__name__
            return f"{event.node}: try {event.attempt} raised {cause}, next in {event.pause:g} s"
        case ToolStarted():
            return f"{event.name} {preview(event.arguments)}"
        case NodeStarted():
            return event.node
        case SubgraphEvent() if inner := _news(event.event):
            return f"{event.node} > {inner}"
        case _:
            return ""
