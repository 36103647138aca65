"""Running a thread from the command line: show its progress, then say how it ended.

`run`, `resume`, `recover` and `whatif` each hand their stream to a `WatchedRun`. A run that is
refused exits 2 and stores nothing. One that began prints its state, however it ended.
"""

import signal
import sys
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
    NodeFailed,
    NothingToRecover,
    PendingInterrupts,
    RunCancelled,
    RunControl,
    RunResult,
    Status,
    StreamEvent,
    ThreadState,
)
from eventgraph.cli import output
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.printing import live_line
from eventgraph.cli.progress import Activity
from eventgraph.cli.views import brief, print_latest_steps, print_state
from eventgraph.engine.options import RunOptions
from eventgraph.log.tasks import failure_lines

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
    max_concurrency: int | None = None
    _began: bool = field(default=False, init=False)

    def finish(self, stream: Callable[..., Iterable[StreamEvent]]) -> NoReturn:
        """Follow `stream(**options)` to its end, report, and exit."""
        options = RunOptions(renames=self.renames, context=self.context)
        if self.max_steps is not None:
            options["max_steps"] = self.max_steps
        if self.max_concurrency is not None:
            options["max_concurrency"] = self.max_concurrency
        if self.workspace is not None:
            options["workspace"] = self.workspace
        activity = Activity()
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

    def _watch(self, events: Iterable[StreamEvent], activity: Activity) -> RunResult:
        with live_line(activity.__str__):
            for event in events:
                self._began = True
                activity.update(event)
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
        for line in failure_lines([task for task in state.failures if task.send is not None]):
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
            print_state(self.engine.log, state, as_json=self.as_json)
            if not self.as_json:
                print_latest_steps(self.engine.log, state)
        return state

    def _hint(self, state: ThreadState) -> None:
        db, needs_context = self.engine.log.path, self.context is not None
        say_how_to_go_on(state, db=db, graph=self.graph, needs_context=needs_context)


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, EventgraphError) else f"The graph raised {error!r}."


def _reasons_for_stopping(result: RunResult) -> Iterable[str]:
    """What the run skipped and why it stopped, where its status and questions do not say."""
    yield from failure_lines(result.failures)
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
