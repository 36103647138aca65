"""One call of a node's function."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from eventgraph.core.errors import EventgraphError
from eventgraph.core.state import Task
from eventgraph.engine.control import RunControl
from eventgraph.engine.durable.context import Context
from eventgraph.engine.stepping.outcomes import STOPPED, Halt, Halted, Outcome, raised, refused
from eventgraph.engine.stepping.remote import call_remotely
from eventgraph.engine.values.slips import explain_none
from eventgraph.engine.values.writing import result_of
from eventgraph.graph.program import Function

if TYPE_CHECKING:
    from eventgraph.engine.stepping.run import Run
    from eventgraph.engine.stepping.task import TaskRunner


class Attempt:
    """Runs on any OS thread or event loop, and reports its outcome to its run."""

    children: tuple[RunControl, ...] = ()
    """Of the child threads that it runs, which are cancelled with it."""
    last_reader: Awaitable[None] | None = None
    """Ends once the latest of its async effects has read the sources of its fork."""

    def __init__(self, task: "TaskRunner", function: Function, number: int) -> None:
        self.task: TaskRunner = task
        self.run: Run = task.run
        self.function = function
        self.number: int = number
        self.began, self.deadline, self.us = 0.0, inf, 0
        self.halted: Halted | None = None
        """Set once the node has been told to wait, in case it swallows the signal."""
        self.refusal: EventgraphError | None = None
        """An error that the context raised, and that the caller should get as it is."""
        self.interrupt: Callable[[], object] | None = None
        """Cancels the coroutine or the remote call, if there is one."""
        self.is_over = self.is_inline = False
        self.effects_in_flight: set[Awaitable[None]] = set()

    def call(self) -> None:
        """Run a sync function here and now."""
        try:
            returned = self._invoke()
            if type(returned) is not dict and isawaitable(returned):
                self.is_inline = False
                return self.run.driver.spawn(self, returned)
            outcome = self._returned(returned)
        except BaseException as error:
            outcome = self.outcome_of(error)
        return self.run.report(self, outcome)

    async def acall(
        self, awaitable: Awaitable[Any] | None, *, passing: type[BaseException] = GeneratorExit
    ) -> Outcome:
        """Run an async function, or await what a sync one returned."""
        try:
            outcome = self._returned(await (self._invoke() if awaitable is None else awaitable))
        except (GeneratorExit, passing):
            raise
        except BaseException as error:
            outcome = self.outcome_of(error)
        # One branch of a `gather` ends the node. The others' effects would be left in doubt.
        while self.effects_in_flight and not self.is_over:
            await self.effects_in_flight.pop()
        return outcome

    def _invoke(self) -> Any:
        function = self.function
        state = self._state = self.task.state()
        if function.remote:
            return call_remotely(self, state)
        return (
            function.call(state, Context(self)) if function.takes_context else function.call(state)
        )

    def _returned(self, returned: Any) -> Outcome:
        task = self.task
        try:
            return self.halted or result_of(
                task.program, task.node, task.send is not None, returned, task.received, self._state
            )
        except EventgraphError as error:
            return refused(error)

    def outcome_of(self, error: BaseException) -> Outcome:
        if isinstance(error, Exception):
            if self.halted:
                return self.halted
            if error is self.refusal:
                return refused(self.refusal)
            failure = raised(error, self.task.node)
            explain_none(failure, self.task.received)
            return failure
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.run.abort(error)
        elif self.halted or self.is_over or self.run.is_stopping:
            return self.halted or STOPPED
        elif type(error).__name__ == "CancelledError":
            cause = RuntimeError("something that it awaited was cancelled")
            cause.__cause__ = error
            return raised(cause, self.task.node)
        else:
            self.run.abort(error)
        return STOPPED

    @contextmanager
    def recording(self, *, new_work: bool) -> Iterator[Task]:
        """Hold the journal. Raises `Halt` if this attempt may log, or begin, nothing more."""
        with self.run.journal.lock:
            late = self.is_over or monotonic() > self.deadline
            if late or (new_work and (self.halted or self.run.is_stopping)):
                self.halted = self.halted or STOPPED
                raise Halt
            yield self.task.folded

    def begin(self, now: float) -> float:
        self.began = now
        self.deadline = min(now + (self.task.plan.timeout or inf), self.task.visit.deadline)
        return self.deadline

    def cancel(self) -> None:
        if self.interrupt:
            self.interrupt()
        for child in self.children:
            child.cancel()

    def give_up(self) -> Outcome:
        self.is_over = True
        self.cancel()
        if self.run.is_stopping:
            return STOPPED
        self.us = round((monotonic() - self.began) * 1e6)
        return self.task.timed_out(self.deadline)
