"""Running a thread from the command line: show its progress, then say how it ended.

`run`, `resume`, `recover` and `whatif` each hand their stream to a `WatchedRun`. A run that is
refused exits 2 and stores nothing. One that began prints its state, however it ended.
"""

import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import click

from eventgraph import (
    Completed,
    Engine,
    EventgraphError,
    GraphChanged,
    IncompleteRun,
    Interrupted,
    InvalidResume,
    NodeCompleted,
    NodeFailed,
    NodeProgress,
    NodeRetry,
    NodeStarted,
    NothingToRecover,
    PendingInterrupts,
    RunCancelled,
    RunControl,
    RunResult,
    Status,
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
    ThreadState,
)
from eventgraph.cli import output
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.views import brief, failed_sends, print_latest_steps, print_state
from eventgraph.debug.text import names, preview, safe_line
from eventgraph.engine.context import host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.options import RunOptions
from eventgraph.log.workflows import step_names

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WRONG_COMMAND = (PendingInterrupts, IncompleteRun, InvalidResume, NothingToRecover)
"""The refusals which mean that another command would continue the thread."""


@dataclass
class WatchedRun:
    """One running call on one thread, with the command's arguments and options."""

    engine: Engine
    graph: str
    """The GRAPH argument, which the hint at the next command repeats."""
    thread: str
    as_json: bool
    max_steps: int | None
    renames: dict[str, str]
    context: Any
    workspace: Path | None
    _began: bool = field(default=False, init=False)

    def finish(self, stream: Callable[..., Iterable[StreamEvent]]) -> NoReturn:
        """Follow `stream(**options)` to its end, report, and exit."""
        options = RunOptions(renames=self.renames, context=self.context)
        if self.max_steps is not None:
            options["max_steps"] = self.max_steps
        if self.workspace is not None:
            options["workspace"] = self.workspace
        activity = _Activity()
        if sys.stderr.isatty():
            options["interceptors"] = [activity.follow_effect]
        try:
            with cancel_on_signal() as control:
                result = self._watch(stream(control=control, **options), activity)
        except (EventgraphError, SystemExit, KeyboardInterrupt) as error:
            # Bad input and a bad node both raise `InvalidValue`. Only `_began` tells them apart.
            if self._began or isinstance(error, RunCancelled):
                status = self._report_failure(error)
            elif isinstance(error, NodeFailed):
                status = self._report_failed_input(error)
            else:
                status = self._report_refusal(error)
        else:
            status = self._report_result(result)
        click.get_current_context().exit(status)

    def _watch(self, events: Iterable[StreamEvent], activity: "_Activity") -> RunResult:
        with _live_progress(activity) as show:
            for event in events:
                self._began = True
                show(event)
        assert isinstance(event, Completed | Interrupted)
        return event.result

    def _report_result(self, result: RunResult) -> ExitStatus:
        state = self._print(at=result.checkpoint_id)
        for reason in _reasons_for_stopping(result):
            output.remark(reason)
        self._hint(state)
        return ExitStatus.of_run(result.status)

    def _report_failure(self, error: BaseException) -> ExitStatus:
        state = self._print()
        if state.error and state.error.traceback:
            output.remark(brief(state.error.traceback))
        for line in failed_sends(self.engine.log, state):
            output.remark(line)
        output.error(_message(error))
        self._hint(state)
        return ExitStatus.FAILED

    def _report_failed_input(self, error: NodeFailed) -> ExitStatus:
        """A reducer or the first condition raised on the input, so there is no state to print."""
        if self.as_json:
            nothing: dict[str, object] = {"values": {}, "interrupts": []}
            with suppress(output.ReaderLeft):
                output.json_line({"thread": self.thread, "status": Status.FAILED, **nothing})
        output.error(f"{error}\nNothing was stored.")
        return ExitStatus.FAILED

    def _report_refusal(self, error: BaseException) -> ExitStatus:
        output.error(_message(error))
        if isinstance(error, _WRONG_COMMAND):
            self._hint(self.engine.log.state(self.thread))
        elif isinstance(error, GraphChanged):
            output.remark("On the command line, a rename is --rename OLD=NEW.")
        return ExitStatus.USAGE

    def _print(self, at: str | None = None) -> ThreadState:
        state = self.engine.log.state(self.thread, at=at)
        with suppress(output.ReaderLeft):  # The exit status is still the run's.
            print_state(state, as_json=self.as_json)
            if not self.as_json:
                print_latest_steps(self.engine.log, state)
        return state

    def _hint(self, state: ThreadState) -> None:
        db, needs_context = self.engine.log.path, self.context is not None
        say_how_to_go_on(state, db=db, graph=self.graph, needs_context=needs_context)


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, EventgraphError) else f"The graph raised {error!r}."


def _reasons_for_stopping(result: RunResult) -> Iterable[str]:
    """Why the run stopped, where its status and questions do not say."""
    ending = result.output.get("_eventgraph", {})
    if result.breakpoint:
        yield f"Paused at the breakpoint {result.breakpoint} {result.interrupt_node!r}."
    if failure := ending.get("failure_exit"):
        yield f"Node {failure['node']!r} ended the run with the code {failure['code']!r}."
    for stall in ending.get("barrier_stalled", ()):
        yield f"Node {stall['node']!r} still waits for {', '.join(map(repr, stall['missing']))}."


# Ctrl-C and SIGTERM


@contextmanager
def cancel_on_signal() -> Iterator[RunControl]:
    """Gives a control that the first signal cancels."""
    control = RunControl()
    with on_signal(control.cancel):
        yield control


@contextmanager
def on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `stop`. A second one ends the process."""

    def handle(*_signal: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop()

    previous = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


# The live line on a terminal


class _Activity:
    """What the step in flight is doing, as its stream events tell it."""

    def __init__(self) -> None:
        self._step = 0
        self._started: Counter[str] = Counter()
        self._completed: Counter[str] = Counter()
        self._news = ""
        self._calls: dict[EffectCall, str] = {}
        """A workflow's steps in flight."""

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
        match event:
            case NodeStarted():
                self._step = max(self._step, event.step)
                self._started[event.node] += 1
            case NodeCompleted():
                self._completed[event.node] += 1
            case StepCompleted():
                self._started, self._completed, self._news = Counter(), Counter(), ""
            case _:
                self._news = _news(event) or self._news

    def __str__(self) -> str:
        tasks = names(self._calls.copy().values()) or ", ".join(
            node if count == 1 else f"{node} {self._completed[node]}/{count}"
            for node, count in self._started.copy().items()  # Rich draws on a thread of its own.
            if self._completed[node] < count
        )
        return safe_line(f"step {self._step}  {tasks}  {self._news}".rstrip())


@contextmanager
def _live_progress(activity: _Activity) -> Iterator[Callable[[StreamEvent], None]]:
    """Gives the function to call with each event. Nothing is drawn unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _event: None
        return
    # Rich is slow to import, and most runs have nobody watching.
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", style="cyan")

    def draw() -> Spinner:
        spinner.update(text=Text(str(activity), no_wrap=True, overflow="ellipsis"))
        return spinner

    with Live(
        console=Console(stderr=True),
        get_renderable=draw,
        transient=True,
        refresh_per_second=10,
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield activity.update


def _news(event: StreamEvent) -> str:
    match event:
        case NodeProgress():
            return f"{event.node}: {preview(event.value)}"
        case NodeRetry():
            cause = type(event.cause).__name__
            return f"{event.node}: try {event.attempt} raised {cause}, next in {event.pause:g} s"
        case NodeStarted():
            return event.node
        case SubgraphEvent() if inner := _news(event.event):
            return f"{event.node} > {inner}"
        case _:
            return ""
