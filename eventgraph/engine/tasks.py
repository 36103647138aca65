"""One task of a step, from its start to its saved result."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from inspect import isawaitable, iscoroutine
from itertools import count
from math import inf
from os import urandom
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.errors import (
    EventgraphError,
    InvalidArgument,
    InvalidGraph,
    InvalidValue,
    NodeTimeout,
)
from eventgraph.core.state import Task
from eventgraph.core.status import BROKEN
from eventgraph.engine.context import Context
from eventgraph.engine.effects import discards
from eventgraph.engine.options import RunControl
from eventgraph.engine.outcomes import (
    ASKED,
    ASLEEP,
    STOPPED,
    Done,
    Failed,
    Halt,
    Halted,
    Outcome,
    fault_of,
    raised,
    refused,
)
from eventgraph.engine.questions import postpone, wait_out, wake
from eventgraph.engine.reading import LazyState, State
from eventgraph.engine.results import NodeCompleted, NodeRetry, NodeStarted, StreamEvent
from eventgraph.engine.scheduler import Fiber, Sleep
from eventgraph.engine.writing import explain_none, private, result_of
from eventgraph.graph.builder import pause_after
from eventgraph.graph.program import Function

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.run import Run
    from eventgraph.engine.steps import GraphRun


# Nodes that run on an executor, which may be other processes or machines.
#
# Only a node's function and its state travel. Its result is checked and logged by the runner.


def check_executor(executor: Any) -> "Executor | None":
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor()
    if executor is None or (hasattr(executor, "submit") and not isinstance(executor, type)):
        return executor
    raise InvalidArgument(f"`executor` is a concurrent.futures.Executor, not {executor!r}.")


def call_remotely(attempt: "Attempt", state: Mapping[str, Any]) -> Any:
    """Wait for what the node returns. Without an executor it runs here, under the same rules."""
    function, executor = attempt.function, attempt.run.options.executor
    arguments = (state, _RemoteContext(attempt)) if function.takes_context else (state,)
    if executor is None:
        return function.call(*arguments)
    future = executor.submit(_perform, _Job(function.call, arguments))
    attempt.interrupt = future.cancel
    if attempt.is_over or attempt.run.is_stopping:
        future.cancel()
    if isinstance(returned := future.result(), _Raised):
        raise returned.rebuilt()
    return returned


class _Job:
    """Opaque and unique, since Dask looks into plain arguments and merges calls that are equal."""

    has_travelled = False

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments, self.nonce = function, arguments, urandom(16)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, has_travelled=True)

    def call(self) -> Any:
        returned = self.function(*self.arguments)
        if iscoroutine(returned):
            import asyncio  # It is slow to import.

            return asyncio.run(returned)
        return returned


def _perform(job: _Job) -> Any:
    """What cannot make the way back would break a process pool, and leave Dask's caller waiting."""
    try:
        returned = job.call()
    except Exception as error:
        if job.has_travelled and _obstacle(error):
            return _Raised(error)
        raise
    if job.has_travelled and (obstacle := _obstacle(returned)):
        raise InvalidValue(f"Its result cannot be sent back: {obstacle}. Return plain data.")
    return returned


def _obstacle(value: object) -> Exception | None:
    """Why `value` cannot travel. A copy takes it apart and rebuilds it, as an executor does."""
    try:
        deepcopy(value)
    except Exception as error:
        return error
    return None


class _Raised:
    """The parts that can travel, of an error that cannot."""

    def __init__(self, error: Exception) -> None:
        self._kind, self._traceback = type(error), fault_of(error).traceback
        self._args = (str(error),) if _obstacle(error.args) else error.args
        self._facts = {name: fact for name, fact in vars(error).items() if not _obstacle(fact)}

    def rebuilt(self) -> Exception:
        error = self._kind.__new__(self._kind)
        error.args = self._args
        vars(error).update(self._facts)
        error.add_note(f"On the executor:\n{self._traceback}")
        return error


class _RemoteContext:
    """The facts of a `Context`, and nothing that needs the log."""

    cancelled = False

    def __init__(self, attempt: "Attempt") -> None:
        self.thread, self.attempt = attempt.run.journal.name, attempt.number
        self.step, self.node = attempt.task.step, attempt.task.node

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (name == "context" or hasattr(Context, name)):
            raise AttributeError(name)
        raise InvalidGraph(
            f"Node {self.node!r} is remote, so it cannot use `ctx.{name}`. An executor may run it "
            "twice, and it cannot reach the log, so it must be a pure function of its state. Move "
            "effects and questions to another node, or drop remote=True.",
            node=self.node,
        )


# One call of a node's function.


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


# One task of a step, from its start to its saved result.


class TaskRunner:
    folded: Task
    """The task as the fold has it, once it is announced."""

    def __init__(self, visit: "GraphRun", node: str, send: int | None, received: Channels) -> None:
        self.visit, self.run, self.program = visit, visit.run, visit.program
        self.node, self.send, self.received = node, send, received
        self.plan = visit.program.nodes[node]
        self.step: int = visit.frame.step + 1
        self.address: ev.Address = node, send, visit.scope

    def state(self) -> State:
        return self.visit.reader.state(self.received)

    def announce(self) -> None:
        """The stream hears of every task. The log hears of those that will really run."""
        task = self.visit.frame.task(self.node, self.send)
        if task and task.questions:
            if self.run.journal.status in BROKEN:  # It has shown no question since it broke off.
                postpone(self, task, task.questions)
            wake(self, task)
        if task is None or not (task.result or task.parked):
            self.run.journal.record(ev.TaskStarted(*self.address))
            task = self.visit.frame.task(self.node, self.send)
        assert task is not None
        self.folded = task
        self.emit(NodeStarted)

    def fiber(self) -> Fiber[Failed | Halted | None]:
        """Gives None once the task has a saved result."""
        task = self.folded
        while task.result is None:
            outcome: Outcome
            if task.questions and task.parked:
                outcome = ASKED if task.asks else ASLEEP
            else:
                outcome = yield from self._attempts()
            if isinstance(outcome, Done):
                break
            if outcome not in (ASKED, ASLEEP) or not (yield from wait_out(self)):
                self.run.is_held_up = True
                return outcome
            self.run.journal.record(ev.TaskStarted(*self.address))
        if self.run.streaming:
            reader = self.visit.reader
            own = LazyState(reader, partial(private, reader, self.received, task.writes, self.node))
            self.visit.emit(NodeCompleted(self.step, self.node, send=self.send, state=own))
        return None

    def emit(self, kind: Callable[..., StreamEvent], *fields: Any) -> None:
        if self.run.streaming:
            state = LazyState(self.visit.reader, self.received)
            self.visit.emit(kind(self.step, self.node, *fields, send=self.send, state=state))

    def timed_out(self, deadline: float) -> Failed:
        own = deadline < self.visit.deadline
        why = f"it timed out after {self.plan.timeout:g} s" if own else "its subgraph timed out"
        return raised(NodeTimeout(why, node=self.node), self.node)

    def _attempts(self) -> Fiber[Outcome]:
        journal, body = self.run.journal, self.plan.body
        for number in count(1):
            outcome: Outcome
            if self.visit.deadline < inf and monotonic() >= self.visit.deadline:
                outcome, us = self.timed_out(self.visit.deadline), 0
            elif isinstance(body, Function):
                attempt = Attempt(self, body, number)
                outcome = yield attempt
                attempt.is_over, us = True, attempt.us
            else:
                began = monotonic()
                deadline = min(began + (self.plan.timeout or inf), self.visit.deadline)
                outcome = yield from self.visit.descend(self, body, deadline)
                us = round((monotonic() - began) * 1e6)
            if isinstance(outcome, Done):
                self._save(outcome, us)
            if not isinstance(outcome, Failed):
                break
            outcome, pause = self._judge(outcome, number)
            fault = fault_of(outcome.cause)
            if pause is None:
                journal.record(ev.TaskFailed(*self.address, error=fault, us=us))
                if self.send is not None:
                    outcome.error.add_note(
                        f"It failed in the Send {self.node}[{self.send}]. "
                        "`eventgraph show` gives that Send's input."
                    )
                break
            journal.record(
                ev.TaskRetried(*self.address, attempt=number, error=fault, pause=pause, us=us)
            )
            fresh = self.plan.retry.fresh if self.plan.retry else ()
            for event in list(discards(journal.thread, self.visit.scope, self.address[:2], fresh)):
                journal.record(event)
            self.emit(NodeRetry, number, outcome.cause, pause)
            yield Sleep(min(monotonic() + pause, self.visit.deadline))
        return outcome

    def _judge(self, failure: Failed, number: int) -> tuple[Failed, float | None]:
        """The failure to report, and the pause before the next attempt if there is to be one."""
        retry = self.plan.retry
        if retry is None or self.run.is_stopping or monotonic() >= self.visit.deadline:
            return failure, None
        try:
            return failure, pause_after(retry, number, failure.cause)
        except Exception as error:
            error.__context__ = failure.cause
            return raised(error, self.node, f"The retry condition of node {self.node!r}"), None

    def _save(self, done: Done, us: int) -> None:
        record = self.run.journal.record
        for write in done.writes:
            record(ev.ChannelWritten(write.channel, write.value, write.replace, *self.address))
        record(
            ev.TaskCompleted(
                *self.address, us=us, goto=done.goto, sends=done.sends, ending=done.ending
            )
        )
