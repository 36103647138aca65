"""What `run`, `resume` and `recover` share: watch the run, then say how it ended."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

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
    RunResult,
    Status,
    StreamEvent,
    ThreadState,
)
from eventgraph.cli import output
from eventgraph.cli.exits import Exit
from eventgraph.cli.failures import brief, failed_sends
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.progress import live_progress
from eventgraph.cli.signals import cancel_on_signal
from eventgraph.cli.views import print_state
from eventgraph.engine.options import RunOptions

_WRONG_VERB = (PendingInterrupts, IncompleteRun, InvalidResume, NothingToRecover)


@dataclass
class Runner:
    """One running call on one thread. `graph` is the GRAPH argument, for the next command."""

    engine: Engine
    graph: str
    thread: str
    as_json: bool
    _began: bool = False

    def finish(
        self,
        stream: Callable[..., Iterable[StreamEvent]],
        *,
        max_steps: int | None,
        renames: dict[str, str],
    ) -> NoReturn:
        """Follow `stream(thread=..., **options)` to its end, report, and exit."""
        options = RunOptions(renames=renames)
        if max_steps is not None:
            options["max_steps"] = max_steps
        try:
            with cancel_on_signal() as control:
                result = self._watch(stream(thread=self.thread, control=control, **options))
        except (EventgraphError, SystemExit, KeyboardInterrupt) as error:
            # The type cannot tell whose fault it is: input and nodes both cause `InvalidValue`.
            if self._began or isinstance(error, RunCancelled):
                status = self._report_failure(error)
            elif isinstance(error, NodeFailed):
                status = self._report_false_start(error)
            else:
                status = self._report_refusal(error)
        else:
            status = self._report_result(result)
        click.get_current_context().exit(status)

    def _watch(self, events: Iterable[StreamEvent]) -> RunResult:
        with live_progress() as show:
            for event in events:
                self._began = True
                show(event)
        assert isinstance(event, Completed | Interrupted)
        return event.result

    def _report_result(self, result: RunResult) -> Exit:
        state = self._print(at=result.checkpoint_id)
        for reason in _reasons(result):
            output.remark(reason)
        self._hint(state)
        return Exit.of_run(result.status)

    def _report_failure(self, error: BaseException) -> Exit:
        state = self._print()
        if state.error and state.error.traceback:
            output.remark(brief(state.error.traceback))
        for line in failed_sends(self.engine.log, state):
            output.remark(line)
        output.error(_message(error))
        self._hint(state)
        return Exit.FAILED

    def _report_false_start(self, error: NodeFailed) -> Exit:
        """A reducer or the first condition raised on the input, so there is no state to print."""
        if self.as_json:
            nothing: dict[str, object] = {"values": {}, "interrupts": []}
            with suppress(output.ReaderLeft):
                output.json_line({"thread": self.thread, "status": Status.FAILED, **nothing})
        output.error(f"{error}\nNothing was stored.")
        return Exit.FAILED

    def _report_refusal(self, error: BaseException) -> Exit:
        output.error(_message(error))
        if isinstance(error, _WRONG_VERB):
            self._hint(self.engine.log.state(self.thread))
        elif isinstance(error, GraphChanged):
            output.remark("On the command line, a rename is --rename OLD=NEW.")
        return Exit.USAGE

    def _print(self, at: str | None = None) -> ThreadState:
        state = self.engine.log.state(self.thread, at=at)
        with suppress(output.ReaderLeft):  # The exit status is still the run's.
            print_state(state, as_json=self.as_json)
        return state

    def _hint(self, state: ThreadState) -> None:
        say_how_to_go_on(state, db=self.engine.log.path, graph=self.graph)


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, EventgraphError) else f"The graph raised {error!r}."


def _reasons(result: RunResult) -> Iterable[str]:
    """Why the run stopped, where its status and questions do not say."""
    ending = result.output.get("_eventgraph", {})
    if result.breakpoint:
        yield f"Paused at the breakpoint {result.breakpoint} {result.interrupt_node!r}."
    if failure := ending.get("failure_exit"):
        yield f"Node {failure['node']!r} ended the run with the code {failure['code']!r}."
    for stall in ending.get("barrier_stalled", ()):
        yield f"Node {stall['node']!r} still waits for {', '.join(map(repr, stall['missing']))}."
