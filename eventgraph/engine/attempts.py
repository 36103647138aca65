"""One call of a node's function.

To the scheduler an `Attempt` is a job, which a driver runs on any OS thread or event loop. To the
node's `Context` it is the `TaskHost`. It ends by reporting an `Outcome` to its run, and whatever
follows from that, such as a retry, is for its task (see `tasks`).
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from copy import deepcopy
from functools import partial
from inspect import isawaitable
from math import inf
from queue import Empty, SimpleQueue
from time import sleep
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Mismatch, Wire
from eventgraph.core.errors import (
    EventgraphError,
)
from eventgraph.core.state import Frame, Question, Task
from eventgraph.engine.branches import current_branch
from eventgraph.engine.context import Context, RemoteContext, remote_refusal, slots_of
from eventgraph.engine.current import CurrentTask
from eventgraph.engine.failures import uncaught_failures
from eventgraph.engine.host import (
    EffectWaits,
    Gate,
    Parent,
    TaskFolder,
    TaskHost,
    halt,
    is_pausing,
    may_work,
)
from eventgraph.engine.options import Options
from eventgraph.engine.outcomes import (
    STOPPED,
    Errored,
    Halted,
    Outcome,
    raised,
    refused,
)
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.pool import (
    Ended,
    RemoteCall,
    RemoteError,
    ThreadPool,
    on_worker,
    perform_remotely,
    unwrap,
)
from eventgraph.engine.results import (
    NodeProgress,
    StreamEvent,
)
from eventgraph.engine.values import (
    State,
    StateReader,
    explain_none,
    result_of,
)
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function, NodePlan, Program
from eventgraph.log.clock import monotonic
from eventgraph.log.ctrl_c import WAIT_SLICE_S
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.shared_limits import LimitPlace, SharedLimits, charge, inside

if TYPE_CHECKING:
    from eventgraph.workspace.recording import Workspace

_LANDING_POLL_S = 0.002
_STOP_POLL_S = 0.05

T = TypeVar("T")


class Driver(Protocol):
    """What a run and its tasks need from the engine that waits for them."""

    log: Log
    pool: ThreadPool

    def wake(self) -> None:
        """Have `Run.advance` called soon. From any OS thread."""

    def spawn(self, attempt: "Attempt", awaitable: Awaitable[Any] | None) -> None:
        """Run `attempt.acall` on an event loop, and report its outcome. From any OS thread."""

    def effect_waits(self, attempt: "Attempt") -> EffectWaits:
        """For one async effect of the attempt."""

    def offload(self, function: Callable[[], Outcome]) -> Awaitable[Outcome]:
        """Make a blocking call for code on an event loop."""


class RunningCall(Protocol):
    """What a task needs from its `Run`, which is built on this module."""

    journal: Journal
    options: Options
    driver: Driver
    policy: ForkPolicy | None
    workspace: "Workspace | None"
    streaming: bool
    shows_children: bool
    is_stopping: bool
    is_listening: bool
    is_held_up: bool
    is_delegated: bool
    effects_running: int
    limits: SharedLimits

    @property
    def gives_way(self) -> bool: ...
    def is_closing(self) -> bool: ...
    def task_flushed(self) -> None: ...
    def stops_children(self) -> bool: ...
    def wants_safe_point(self, scope: int) -> bool: ...
    def steer(self, scope: int, reader: StateReader) -> None: ...
    def is_unseen(self, question: Question) -> bool: ...
    def report(self, attempt: "Attempt", outcome: Outcome) -> None: ...
    def collect_mail(self) -> None: ...
    def progressed(self) -> None: ...
    def show(self, event: StreamEvent) -> None: ...
    def pause_writes(
        self, address: ev.Address, slot: str, writes: list[ev.Write]
    ) -> list[ev.PauseWrite]: ...
    def abort(self, error: BaseException) -> None: ...


class RunningGraph(Protocol):
    """What an attempt needs from its `GraphRun`, which is built on this module."""

    run: RunningCall
    program: Program
    reader: StateReader
    frame: Frame
    deadline: float
    steps_left: int
    hosts: tuple[str, ...]


class RunningTask(Protocol):
    """What an attempt needs from its `TaskRunner`, which is built on this module."""

    run: RunningCall
    program: Program
    plan: NodePlan
    node: str
    send: int | None
    step: int
    address: ev.Address
    received: Channels
    folded: Task

    @property
    def graph(self) -> RunningGraph: ...
    def emit(self, kind: Callable[..., StreamEvent], *fields: Any) -> None: ...
    def timed_out(self, deadline: float) -> Errored: ...


class Attempt:
    """One call of a node's function: a job for the scheduler, and the host of its `Context`."""

    halted: Halted | Errored | None = None
    refusal: EventgraphError | None = None
    is_over = is_inline = False
    began, deadline, us = 0.0, inf, 0
    interrupt: Callable[[], object] | None = None
    """Cancels the coroutine or the remote call, if there is one."""
    last_read: Awaitable[None] | None = None
    """Ends once the latest of its async effects has read the sources of its fork."""
    last_end: Awaitable[None] | None = None
    """Ends once the async effect that ended last has returned to the node."""
    caller_cancellations: Callable[[], int] = int
    """How often the caller's task has been cancelled, if the node runs in it."""
    place: LimitPlace | None = None
    """Its own, if a shared limit covers its node."""
    places: tuple[LimitPlace, ...] = ()
    """That one, and those of the calls around its run."""
    _child_cancellers: tuple[Callable[[], object], ...] = ()
    _effects_running = 0
    _has_context = False
    _trunk = 0
    _awaited_as: CurrentTask | None = None
    """Set if a sync function has returned an awaitable, which goes on with its context."""

    def __init__(self, task: RunningTask, function: Function, number: int) -> None:
        self.task, self.run, self.function, self.number = task, task.run, function, number
        self.address, self.expiry = task.address, task.graph.deadline
        self.effects_in_flight: set[Awaitable[None]] = set()
        self.is_quiet = function.is_quiet and not (
            task.graph.hosts or task.run.workspace or task.run.options.interceptors
        )
        """It acts only through its effects, and no hook or folder has a part in those."""

    @property
    def is_instant(self) -> bool:
        """Whether it is quiet and has no effects either, so that its driver can just call it."""
        return self.is_quiet and not (self.function.takes_context or self.function.is_async)

    # Calling the function.

    def call_inline(self) -> None:
        """`call`, by the run's own driver."""
        self.is_inline = True
        copy_context().run(self.call)

    def call(self) -> None:
        """Run a sync function here and now."""
        current = self._enter()
        try:
            returned = self._invoke(current)
            if type(returned) is not dict and isawaitable(returned):
                self.is_inline, self._awaited_as = False, current
                return self.run.driver.spawn(self, returned)
            if current.closers:
                current.close_what_is_open()
            outcome = self._returned(returned, current)
        except BaseException as error:
            outcome = self.outcome_of(error)
        while self._effects_running and self.lets_effects_finish():  # On the node's own threads.
            try:
                sleep(_LANDING_POLL_S)
            except KeyboardInterrupt as error:
                outcome = self.outcome_of(error)
                break
        current.leave()
        return self.run.report(self, self._with_files(outcome) if self.run.workspace else outcome)

    async def acall(
        self, awaitable: Awaitable[Any] | None, *, passing: type[BaseException] = GeneratorExit
    ) -> Outcome:
        """Run an async function, or await what a sync one returned."""
        current = self._enter()
        try:
            try:
                returned = await (self._invoke(current) if awaitable is None else awaitable)
                if current.closers:
                    await on_worker(current.close_what_is_open)
                outcome = self._returned(returned, current)
            except (GeneratorExit, passing):
                raise
            except BaseException as error:
                outcome = self.outcome_of(error)
            await self._let_effects_end()
        finally:
            current.leave()
        if self.run.workspace and not self.is_over:
            return await self.run.driver.offload(partial(self._with_files, outcome))
        return outcome

    def _with_files(self, outcome: Outcome) -> Outcome:
        """Log what the task has changed in the workspace. It blocks."""
        assert self.run.workspace is not None
        try:
            self.run.workspace.record(ev.FilesChanged([], "task", *self.task.address))
        except EventgraphError as error:
            return outcome if isinstance(outcome, Errored) else refused(error)
        except BaseException as error:
            return self.outcome_of(error)
        return outcome

    async def _let_effects_end(self) -> None:
        """One branch of a `gather` ends the node. The others' effects would be left in doubt."""
        while self.effects_in_flight and not self.is_over:
            await self.effects_in_flight.pop()
        while self._effects_running and self.lets_effects_finish():  # On the node's own threads.
            import asyncio  # It is slow to import.

            await asyncio.sleep(_LANDING_POLL_S)

    def lets_effects_finish(self) -> bool:
        """Whether it is pausing, which must leave none of its effects in doubt."""
        return is_pausing(self)

    def _enter(self) -> CurrentTask:
        if not self._awaited_as:
            around = inside.get() or ()
            self.places = (self.place, *around) if self.place else around
        inside.set(self.places)  # An attempt has a context of its own.
        make = self._refuse_context if self.function.remote else self._context
        current = self._awaited_as or CurrentTask(make, self.run.journal.lock)
        current.enter()
        return current

    def _invoke(self, current: CurrentTask) -> Any:
        function, self._trunk = self.function, current_branch()
        state = self._state = self.task.graph.reader.state(self.task.received)
        if function.remote:
            return self._call_remotely(state)
        if function.takes_context:
            return function.call(state, current.context())
        return function.call(state)

    def _context(self) -> Context:
        """Only a node with a context needs a host, so the host's attributes are set here."""
        task, run = self.task, self.run
        self.folded, self.thread = task.folded, run.journal.thread
        self.reader, self.committed = task.graph.reader, task.graph.frame.channels
        self.interceptors, self.policy = run.options.interceptors, run.policy
        self.workspace: TaskFolder | None = run.workspace
        self.failures: dict[str, Exception] = {}
        self.effect_places: dict[LimitPlace, str] = {}
        self._has_context = True
        return Context(
            self, run.journal.name, task.step, self.number, run.options.context, self._trunk
        )

    def _refuse_context(self) -> NoReturn:
        raise remote_refusal(self.task.node, "a step or its context")

    def _call_remotely(self, state: State) -> Any:
        """Wait for what the node returns. Without an executor it runs here, by the same rules."""
        function, executor = self.function, self.run.options.executor
        arguments = (state, RemoteContext(self._context())) if function.takes_context else (state,)
        if executor is None:
            return function.call(*arguments)
        future = executor.submit(perform_remotely, RemoteCall(function.call, arguments))
        self.interrupt = future.cancel
        if self.is_cancelled:
            future.cancel()
        while not future.done():  # On Windows, Ctrl-C ends no wait that has no limit.
            with suppress(TimeoutError):
                future.exception(WAIT_SLICE_S)
        if isinstance(returned := future.result(), RemoteError):
            raise returned.rebuilt()
        return returned

    def _returned(self, returned: Any, current: CurrentTask) -> Outcome:
        task = self.task
        if task.folded.effects and not (self.halted or self.is_cancelled or self.function.remote):
            with self.run.journal.lock:
                slots_of(current.context()).warn_of_unreached()
        try:
            return self.halted or result_of(
                task.program, task.node, task.send is not None, returned, task.received, self._state
            )
        except EventgraphError as error:
            return refused(error)

    def outcome_of(self, error: BaseException) -> Outcome:
        outcome = outcome_of_error(self, self.task.node, self.task.received, error)
        if outcome is None:
            self.run.abort(error)
        return outcome or STOPPED

    def uncaught(self, failure: Errored) -> list[str]:
        """The slots of the effects whose failures this attempt ended with."""
        if not self._has_context:
            return []
        return uncaught_failures(self.folded, dict(self.failures), failure.cause)

    def node_names(self) -> list[str]:
        """Its node and the subgraph nodes around that, each also after its graph's name."""
        graph = self.task.graph
        nodes = [self.task.node, *graph.hosts]
        names = {graph.program.topology.name, self.run.journal.thread.top.topology.name}
        return [*nodes, *(f"{name}.{node}" for name in names for node in nodes)]

    # As the scheduler's job.

    def begin(self, now: float) -> float:
        self.began = now
        self.deadline = min(now + (self.task.plan.timeout or inf), self.expiry)
        return self.deadline

    def cancel(self) -> None:
        if self.interrupt:
            self.interrupt()
        for cancel in self._child_cancellers:
            cancel()

    def give_up(self) -> Outcome:
        self.is_over = True
        self.cancel()
        if self.run.is_stopping:
            return STOPPED
        self.us = round((monotonic() - self.began) * 1e6)
        return self.task.timed_out(self.deadline)

    # As the host of the node's context.

    @property
    def is_delegated(self) -> bool:
        return self.run.is_delegated

    @property
    def is_cancelled(self) -> bool:
        return self.is_over or self.run.is_stopping

    @property
    def ends_in_a_commit(self) -> bool:
        # What a Send has paid for must not wait for another OS thread to flush it.
        is_awaited = self.run.is_listening and self.task.send is None
        return self.is_quiet and (self.is_inline or is_awaited)

    @contextmanager
    def recording(self, *, new_work: bool) -> Iterator[None]:
        with self.run.journal.lock:
            is_late = self.is_over or monotonic() > self.deadline
            if is_late or (new_work and (self.run.is_stopping or not may_work(self))):
                halt(self, self.halted or STOPPED)
            yield

    def record(self, event: ev.Event) -> None:
        self.run.journal.record(event)

    def record_progress(self, value: Any, stored: Wire) -> None:
        self.run.journal.record_progress(*self.address, stored)
        if self.run.streaming:
            # Plain data is copied, since the node may go on changing it.
            self.task.emit(NodeProgress, plain(stored) if _is_plain(value) else value)
        self.run.progressed()

    def flush(self) -> None:
        self.run.journal.flush()
        self.run.task_flushed()

    def begin_effect(self, *, is_nested: bool) -> bool:
        # The effect around it needs it in order to end.
        if self.run.is_closing() and not is_nested:
            return False
        self.run.effects_running += 1
        self._effects_running += 1
        return True

    def end_effect(self) -> None:
        with self.run.journal.lock:
            self.run.effects_running -= 1
            self._effects_running -= 1

    def count_usage(self, usage: ev.Usage) -> None:
        if accumulator := self.run.options.usage:
            accumulator.add(usage)
        if places := inside.get() or self.places:
            with self.run.journal.lock:
                charge(places, usage)

    def gate(
        self, kind: ev.EffectKind, key: str, slot: str, arguments: Callable[[], Wire]
    ) -> Gate | None:
        if not self.run.limits.rules():
            return None
        from eventgraph.engine.limiting import effect_gate  # Other logs do not pay for it.

        return effect_gate(self, kind, key, slot, arguments())

    def effect_waits(self) -> EffectWaits:
        return self.run.driver.effect_waits(self)

    def expect_child(self, slot: str, graph: Graph) -> None:
        """The engine needs no notice, since the effect's function runs the child."""

    def expect_writes(self, slot: str, writes: list[ev.Write]) -> None:
        """The engine needs no notice, since those that the person was shown stand."""

    def collect_mail(self) -> None:
        self.run.collect_mail()

    def expect_mail(self, slot: str, topic: str) -> None:
        """The engine needs no notice, since the task keeps what it has received."""

    def pause_writes(self, slot: str, writes: list[ev.Write]) -> list[ev.PauseWrite]:
        return self.run.pause_writes(self.task.address, slot, writes)

    def as_parent(self) -> Parent:
        run, options, steps_left = self.run, self.run.options, self.task.graph.steps_left
        return Parent(
            run.journal,
            run.driver.log,
            options.context,
            options.usage,
            steps_left,
            run.stops_children,
            self._on_cancel,
            self._show if run.shows_children else None,
            run.workspace,
            options.choices.skipping_children if options.choices else frozenset(),
        )

    def _show(self, event: StreamEvent) -> None:
        if not self.is_over:
            self.run.show(event)

    def _on_cancel(self, cancel: Callable[[], object]) -> None:
        self._child_cancellers += (cancel,)


def stream_event(host: TaskHost, kind: Callable[..., StreamEvent], *fields: Any) -> None:
    """Give the run's stream an event of this task. Outside a real run there is no stream."""
    if isinstance(host, Attempt) and host.run.streaming and not host.is_over:
        with host.run.journal.lock:
            host.task.emit(kind, *deepcopy(fields))  # The task may go on using them.
        host.run.driver.wake()


def call_aside(host: TaskHost, function: Callable[[], T]) -> T:
    """Wait for a blocking call on another OS thread, which a cancelled task leaves behind."""
    if not isinstance(host, Attempt):
        return function()
    news: SimpleQueue[Ended[T] | None] = SimpleQueue()
    host.interrupt = partial(news.put, None)
    host.run.driver.pool.call(function, news.put)
    while True:
        if host.is_cancelled:
            halt(host, STOPPED)
        with suppress(Empty):  # The driver of an inline attempt is inside it, and cannot interrupt.
            if ended := news.get(timeout=_STOP_POLL_S if host.is_inline else None):
                return unwrap(ended)


def outcome_of_error(
    host: TaskHost, node: str, received: Channels, error: BaseException
) -> Errored | Halted | None:
    """How an attempt ends whose node raised. None if the run's caller must get the error itself."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return None
    if host.halted:
        return host.halted
    if error is host.refusal:
        return refused(host.refusal)
    if isinstance(error, Exception):
        failure = raised(error, node)
        explain_none(failure, received)
        return failure
    if host.is_cancelled:
        return STOPPED
    if type(error).__name__ == "CancelledError":  # Told by name, as asyncio is slow to import.
        cause = RuntimeError("something that it awaited was cancelled")
        cause.__cause__ = error
        return raised(cause, node)
    return None


def _is_plain(value: Any) -> bool:
    try:
        ANY.encode(value)
    except Mismatch:
        return False
    return True
