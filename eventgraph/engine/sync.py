"""`Engine`, which runs a graph by blocking, and `BaseEngine`, which `AsyncEngine` shares with it.

An engine's call is checked by `Calls`, and carried out by a `Run` under a driver: here the
`SyncDriver`, on the caller's OS thread. The functions at the end are what the layers above may do
with an engine beyond its public API.
"""

import os
import threading
import time
import weakref
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import timedelta
from functools import cached_property, partial
from itertools import filterfalse
from queue import Empty, SimpleQueue
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack
from weakref import WeakSet, ref

from msgspec import UNSET

from eventgraph.core.errors import InvalidArgument, RunCancelled, StorageError, ThreadBusy
from eventgraph.core.limits import check_count
from eventgraph.core.porting import (
    CALL_KEYWORDS,
    ENGINE_HINTS,
    ENGINE_KEYWORDS,
    hinting,
    object_hint,
    with_hints,
)
from eventgraph.engine.attempts import Attempt
from eventgraph.engine.calls import Calls, IfBusy, Start
from eventgraph.engine.children import ChildRun
from eventgraph.engine.effects import EffectCall, enclosing_host
from eventgraph.engine.host import EffectWaits
from eventgraph.engine.options import (
    DEFAULT_MAX_CONCURRENCY,
    Interceptor,
    Options,
    RunOptions,
    resolve_options,
)
from eventgraph.engine.outcomes import Outcome
from eventgraph.engine.pool import ThreadPool, check_executor
from eventgraph.engine.results import RunResult, StreamEvent
from eventgraph.engine.run import CANCEL_GRACE_S, Run
from eventgraph.engine.skips import Sends
from eventgraph.graph.builder import Graph
from eventgraph.graph.prepared import prepare_graph
from eventgraph.log.access import answers_of, is_closed, journals_of
from eventgraph.log.ctrl_c import WAIT_SLICE_S, DeferringHandler
from eventgraph.log.forks import EffectChoices
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log, check_durability
from eventgraph.log.store import Durability
from eventgraph.log.views import ThreadState, to_seconds
from eventgraph.log.waiting import Paused

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.attaching import Position
    from eventgraph.engine.bridge import Bridge


CLOSE_WAIT_S = 30.0
_CLOSE_POLL_S = 0.01

T = TypeVar("T")
Stream = Generator[StreamEvent, None, None]
Values = Mapping[str, Any]


class BaseEngine:
    """What both engines share: their construction, their options, and the steps of closing."""

    @with_hints(ENGINE_KEYWORDS)
    def __init__(
        self,
        graph: Graph,
        log: Log | str | os.PathLike[str],
        *,
        durability: Durability = "full",
        ignore_unknown_input: bool = False,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        executor: "Executor | None" = None,
    ) -> None:
        """Checks the graph, then opens `log`: a path, ":memory:" or a `Log`.

        A `Log` keeps its own durability, and stays open when the engine closes. So does the
        `executor`, which runs the nodes that were added with `remote=True`.
        """
        prepared = prepare_graph(graph)
        if hint := object_hint(log):
            raise InvalidArgument(f"An engine needs a log.{hint}")
        check_durability(durability)
        check_count("max_concurrency", max_concurrency, least=1)
        self.graph, self._executor = graph, check_executor(executor)
        self.log = log if isinstance(log, Log) else Log(log, durability=durability)
        self._owns_log = self.log is not log
        self._calls = Calls(graph, prepared, self.log, ignore_unknown_input=ignore_unknown_input)
        self._max_concurrency = max_concurrency
        self._interceptors: list[Interceptor] = []
        """Entered in every run, after the call's own. The strict runtime attaches itself here."""
        self._pool = ThreadPool()
        self._bridges: list[Bridge] = []
        self._lock = threading.Lock()
        self._runs: set[Run] = set()
        self._closes_after: Run | None = None
        """The run in whose effect `close` was called, as by a signal handler."""
        self._is_closing = False
        self._stop_threads = weakref.finalize(self, _close_all, self._pool, self._bridges)

    def _options(self, given: RunOptions) -> Options:
        if self.log.readonly:
            raise StorageError(f"The log {self.log.path!r} is open read-only, so nothing can run.")
        if self._is_closing:
            raise StorageError("This engine is closed. Build a new one.")
        if is_closed(self.log):
            raise StorageError(f"The log {self.log.path!r} is closed. Open it again.")
        options = resolve_options(given, max_concurrency=self._max_concurrency)
        options.interceptors = [*options.interceptors, *self._interceptors]
        options.executor = self._executor
        return options

    def _stream_options(self, given: RunOptions, *, children: bool) -> Options:
        options = self._options(given)
        options.children, options.begins_later = children, True
        return options

    @property
    def _bridge(self) -> "Bridge":
        if not self._bridges:
            from eventgraph.engine.bridge import Bridge  # asyncio is slow to import.

            with self._lock:
                if not self._bridges:
                    self._bridges.append(Bridge(self._pool, journals_of(self.log).queue))
        return self._bridges[0]

    def _ensure_child(self, input: Values, child: ChildRun, options: Options) -> Any:
        raise NotImplementedError

    def _launch(self, attempt: Attempt) -> None:
        if attempt.function.is_async:
            attempt.run.driver.spawn(attempt, None)
        elif attempt.is_instant:
            attempt.call_inline()
        else:
            self._pool.submit(
                partial(copy_context().run, attempt.call),
                lambda refusal: attempt.run.report(attempt, attempt.outcome_of(refusal)),
            )

    def _ended(self, start: Start, result: T) -> T:
        if not (start.by_worker or start.child):  # Those still look at the journal.
            self._calls.keep(start.journal, start.reader)
        return result

    @contextmanager
    def _active(self, run: Run) -> Iterator[None]:
        self._runs.add(run)
        try:
            if self._is_closing:
                raise StorageError("This engine is closed. Build a new one.")
            yield
        finally:
            self._runs.discard(run)
            if run is self._closes_after:
                self._close()

    def _let_effects_end(self, timeout: float | timedelta) -> Iterator[float]:
        """Cancel each run once it has no effect in flight. Yields how long to sleep meanwhile."""
        deadline = monotonic() + to_seconds("timeout", timeout)
        self._is_closing = True
        runs = self._runs.copy()
        for run in runs:
            run.begin_closing()
        host = enclosing_host()  # An effect that calls `close` cannot end before that returns.
        if own := next(
            (run for run in runs if isinstance(host, Attempt) and host.run is run), None
        ):
            self._closes_after = own
            own.cancel()
            runs.remove(own)
        while runs:
            is_late = monotonic() >= deadline
            for run in [run for run in runs if is_late or not run.effects_running]:
                run.cancel()
                runs.discard(run)
            if runs:
                yield _CLOSE_POLL_S

    def _let_runs_end(self) -> Iterator[float]:
        """Give the cancelled runs time to log their ends. Yields how long to sleep meanwhile."""
        deadline = monotonic() + 1.5 * CANCEL_GRACE_S
        while self._runs - {self._closes_after} and monotonic() < deadline:
            yield _CLOSE_POLL_S

    def _close(self) -> None:
        if self._closes_after in self._runs:
            return
        for run in self._runs.copy():  # Such as one whose sync node holds its caller's OS thread.
            name = run.journal.name
            message = (
                f"Thread {name!r} was cancelled, as its engine closed. `recover` continues it."
            )
            run.cut_off(RunCancelled(message, thread=name))
        self._stop_threads()
        if self._owns_log:
            self.log.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.graph.name!r} on {self.log.path!r}>"

    if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
        __getattr__ = hinting(ENGINE_HINTS)


def _close_all(pool: ThreadPool, bridges: list["Bridge"]) -> None:
    pool.close()
    for bridge in bridges:
        bridge.close()


class Engine(BaseEngine):
    """Runs one graph's threads on one log. Safe to share between OS threads."""

    @with_hints(CALL_KEYWORDS)
    def run(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Start a new thread, or a further turn on a finished one.

        Every running call takes the options `workspace` (a folder whose changes are recorded),
        `context`, `metadata`, `max_steps`, `token_budget`, `max_concurrency`, `park`, `control`,
        `usage`, `renames` and `interceptors`.

        Raises `PendingInterrupts` or `IncompleteRun` if its last run has not finished.
        """
        return self._drive(self._calls.run(input, thread, self._options(options)))

    def resume(
        self,
        thread: Paused,
        answer: Any = UNSET,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Continue a paused thread. `answer` goes to one question, `answers` by id.

        In place of the thread's name, pass the result or `Interrupt` that showed the question, or
        "THREAD:q12": an answer that is sent twice then cannot reach the next question. With a
        bare name it goes to the first open one, unless it may be an approval sent twice.

        `update` is written first. Raises `InvalidResume`, and stores nothing, if the thread is
        not paused or any answer is wrong.
        """
        start = self._calls.resume(thread, answer, answers, update, self._options(options))
        return self._drive(start)

    def recover(
        self,
        thread: str,
        *,
        fresh: Collection[str] = (),
        skip: Sends = (),
        retry: Sends | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Continue a failed, cancelled or crashed thread. No finished task runs again.

        `fresh` names effects whose recorded results the unfinished tasks should not reuse.

        The Sends in `skip` do not run: each gets its node's fallback, or no result. With `retry`,
        the failed Sends that neither names stay failed. Both take indexes, `failures`, or "failed".
        """
        return self._drive(self._calls.recover(thread, fresh, skip, retry, self._options(options)))

    def ensure(
        self, input: Values | None = None, *, thread: str, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Start the thread, continue it, or return its stored result or open questions.

        Safe to repeat. Raises `InputChanged` if its last run had another input.
        """
        start = self._calls.ensure(input, thread, self._options(options))
        return start if isinstance(start, RunResult) else self._drive(start)

    @with_hints(CALL_KEYWORDS)
    def stream(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        children: bool = False,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """`run`, as events. It is checked now, and begins at the first one. Leaving cancels it.

        With `children`, each event of a subagent comes too, as it happens, in a `SubagentEvent`.
        """
        resolved = self._stream_options(options, children=children)
        return self._stream(lambda: self._calls.run(input, thread, resolved))

    def stream_resume(
        self,
        thread: Paused,
        answer: Any = UNSET,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        children: bool = False,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """`resume`, as events."""
        resolved = self._stream_options(options, children=children)
        return self._stream(lambda: self._calls.resume(thread, answer, answers, update, resolved))

    def stream_recover(
        self,
        thread: str,
        *,
        fresh: Collection[str] = (),
        skip: Sends = (),
        retry: Sends | None = None,
        children: bool = False,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """`recover`, as events."""
        resolved = self._stream_options(options, children=children)
        return self._stream(lambda: self._calls.recover(thread, fresh, skip, retry, resolved))

    def submit(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        renames: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        priority: int = 0,
        if_busy: IfBusy = "refuse",
        key: str | None = None,
        metadata: Values | None = None,
        details: Values | None = None,
    ) -> ThreadState:
        """Like `run`, but only log the input, for a `Worker` to run. `wait` gives the result.

        If the thread's last run has not finished, `if_busy="enqueue"` makes the input a later
        turn, and "steer" writes it into that run before its next step. An input whose `key` the
        thread has had is dropped. The state's `run` names the input in `log.runs` and `log.cancel`.

        Workers take runs of a higher `priority` first, and equal ones in order. `details` are
        up to 2,000 bytes of JSON data about the run, which `log.runs` gives back.
        """
        return self._calls.submit(
            input, thread, renames, workspace, priority, if_busy, key, metadata, details
        )

    def submit_resume(
        self,
        thread: Paused,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        details: Values | None = None,
    ) -> ThreadState:
        """Like `resume`, or for a broken thread `recover`, but leave the run to a `Worker`.

        It is a run of its own in `log.runs`, and passes a breakpoint.
        """
        return self._calls.submit_resume(thread, answers, update, details)

    def wait(self, thread: str, *, timeout: float | timedelta | None = None) -> RunResult:
        """The result of a thread that runs elsewhere, once it ends or waits for a person.

        Raises `NodeFailed` or `RunCancelled` as `run` would, and `WaitTimeout` after `timeout`.
        """
        return self._calls.stored_result(answers_of(self.log).waiter(thread, timeout).block())

    def attach(
        self,
        thread: str,
        *,
        after: "Position | None" = None,
        run: str | None = None,
        timeout: float | timedelta | None = None,
    ) -> Stream:
        """The events of a run, whoever runs it. They end where `wait` would return.

        It is the latest run, or the one named. With `after`, which is an event's `position` or a
        state, exactly the later events follow. Leaving early changes nothing. Raises `WaitTimeout`
        after `timeout` without an event.
        """
        from eventgraph.engine.attaching import follow

        return follow(self._calls.attach(thread, after, run, timeout))

    def set_metadata(self, thread: str, metadata: Values) -> ThreadState:
        """Like `Log.set_metadata`, but it creates a thread that does not exist."""
        return self._calls.set_metadata(thread, metadata)

    def abandon(self, thread: str, *, run: str | None = None) -> ThreadState:
        """Drop an unfinished run's uncommitted step, so that `run` may follow.

        With `run`, it raises `NothingToRecover` unless that is the unfinished one.
        """
        return self._calls.abandon(thread, run)

    def fork(
        self,
        thread: str,
        *,
        at: int | str | None = None,
        to: str | None = None,
        experiment: bool = False,
        effects: EffectChoices | None = None,
    ) -> ThreadState:
        """Start the thread `to` with this one's history up to a step number or checkpoint id.

        `Log.fork` says how it treats effects, and what `experiment` and `effects` change.
        """
        return self._calls.fork(thread, at, to, experiment, effects)

    @with_hints(CALL_KEYWORDS)
    def update_state(
        self, thread: str, values: Values, *, renames: Mapping[str, str] | None = None
    ) -> ThreadState:
        """Write `values` through the reducers. The thread stays as paused or finished as it was."""
        return self._calls.update_state(thread, values, renames)

    @with_hints(CALL_KEYWORDS)
    def state(self, thread: str, *, at: int | str | None = None) -> ThreadState:
        """The thread now, or at a step number or checkpoint id, with values of their types."""
        return self._calls.state(thread, at)

    def close(self, *, timeout: float | timedelta = CLOSE_WAIT_S) -> None:
        """Cancel the runs in progress, and close the log if the engine opened it.

        Effects in flight first get `timeout` seconds to end and be recorded. No new one begins.
        """
        for pause in self._let_effects_end(timeout):
            time.sleep(pause)
        for stream in list(self._streams):
            with suppress(ValueError):  # Another OS thread is inside it.
                stream.close()
        for pause in self._let_runs_end():
            time.sleep(pause)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    @cached_property
    def _streams(self) -> WeakSet[Stream]:
        return WeakSet()

    def _ensure_child(self, input: Values, child: ChildRun, options: Options) -> RunResult:
        start = self._calls.ensure_child(input, child, options)
        return start if isinstance(start, RunResult) else self._drive(start)

    def _drive(self, start: Start) -> RunResult:
        while True:
            driver = SyncDriver(self, start, streaming=False)
            try:
                for _ in driver.drive():
                    pass
            except ThreadBusy as error:
                start = self._calls.after_lost_race(start, error)
            else:
                return self._ended(start, driver.take_run().result())

    def _stream(self, begin: Callable[[], Start]) -> Stream:
        checked = begin()

        def events() -> Stream:
            start = self._calls.begin(checked, begin)
            while True:
                driver = SyncDriver(self, start, streaming=True)
                try:
                    yield from driver.drive()
                    break
                except ThreadBusy as error:
                    start = self._calls.after_lost_race(start, error)
            yield self._ended(start, driver.take_run().last_event())

        self._streams.add(stream := events())
        return stream


class SyncDriver:
    """Drives one `Run`. A lone sync node runs on the caller's OS thread, and others on the pool."""

    def __init__(self, engine: Engine, start: Start, *, streaming: bool) -> None:
        self._engine, self.log = engine, engine.log
        self.pool = engine._pool
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self.run = Run(start, self, streaming=streaming)
        self._ctrl_c = _CtrlCHandler(self.run)

    @property
    def bridge(self) -> "Bridge":
        return self._engine._bridge

    def take_run(self) -> Run:
        """The run, once it has ended. A cycle through the driver would keep its state in memory."""
        run = self.run
        del self.run
        return run

    def wake(self) -> None:
        self._wakeups.put(None)

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        self.bridge.spawn(self.bridge.background(), attempt, awaitable)

    def effect_waits(self, attempt: Attempt) -> EffectWaits:
        return self.bridge.effect_waits(attempt)

    def offload(self, function: Callable[[], Outcome]) -> Awaitable[Outcome]:
        return self.pool.offload(function)

    def drive(self) -> Iterator[StreamEvent]:
        with self._engine._active(self.run), self.run:
            try:
                while not self.run.released:
                    yield from self._next_events()
            except BaseException as error:
                if self.run.stop_after(error):
                    while not self.run.released:
                        self._next_events()
                raise

    def _next_events(self) -> list[StreamEvent]:
        """Run until there is something to deliver, or to the end."""
        with self._ctrl_c:
            while True:
                self.launch_and_wait()
                if (events := self._advance()) or self.run.released:
                    return events

    def _advance(self) -> list[StreamEvent]:
        while not self._wakeups.empty():
            self._wakeups.get()
        events = self.run.advance()
        if not self.run.put_off_flush():
            self.run.journal.flush()
            self.run.flushed()
        return events

    def launch_and_wait(self) -> None:
        for attempt in self.run.take_attempts():
            if self.run.may_run_inline and not attempt.function.is_async:
                attempt.call_inline()
            else:
                self._engine._launch(attempt)
        if (timeout := self.run.timeout) != 0:
            with suppress(Empty):
                self._wakeups.get(timeout=min(timeout or WAIT_SLICE_S, WAIT_SLICE_S))


_OURS = ("eventgraph.engine.", "eventgraph.log.", "eventgraph.core.")
_CALLS_USER_CODE = (Attempt._invoke.__code__, EffectCall.perform.__code__)


class _CtrlCHandler(DeferringHandler):
    """The handler for Ctrl-C during a sync run, unless the program has set its own.

    Python raises KeyboardInterrupt between any two instructions, which could leave a lock held or
    a step half recorded. So while the engine's own code is running, the run is asked to stop
    instead, and raises it once that is logged. A second Ctrl-C is raised as soon as no lock
    of the log is held.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(self._stop_run)
        self._run = ref(run)  # The handler is in a cycle, which must not keep the run's state.
        self._replaced: Any = None
        self._pressed = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = getsignal(SIGINT)
            if handler is default_int_handler or isinstance(handler, _CtrlCHandler):
                self._replaced = handler
                signal(SIGINT, self)

    def __exit__(self, *_error: object) -> None:
        replaced, self._replaced = self._replaced, None
        if replaced and (meanwhile := signal(SIGINT, replaced)) is not self:
            signal(SIGINT, meanwhile)

    def _stop_run(self, _number: int, frame: FrameType | None) -> None:
        insisted, self._pressed = self._pressed, True
        while frame and not frame.f_globals.get("__name__", "").startswith(_OURS):
            frame = frame.f_back
        run = self._run()
        if insisted or run is None or frame is None or frame.f_code in _CALLS_USER_CODE:
            raise KeyboardInterrupt
        run.abort(KeyboardInterrupt())

    def __repr__(self) -> str:
        return "<eventgraph's handler for Ctrl-C>"


# For the layers above.


def ensure_child(engine: BaseEngine, child: ChildRun, input: Values, options: RunOptions) -> Any:
    """`engine.ensure` on the thread that `child` holds open. An `AsyncEngine`'s is awaited."""
    return engine._ensure_child(input, child, engine._options(options))


def attach_interceptor(
    engine: BaseEngine, interceptor: Interceptor, *, replaces: Callable[[Interceptor], bool]
) -> None:
    """Enter `interceptor` in the engine's later runs, in place of those that it `replaces`."""
    engine._interceptors = [*filterfalse(replaces, engine._interceptors), interceptor]


def check_can_run(engine: BaseEngine, options: RunOptions) -> None:
    """Raise what any run with these options would, as when the engine or its log is closed."""
    engine._options(options)


def check_same_code(
    engine: BaseEngine, journal: Journal, renames: Mapping[str, str] | None = None
) -> None:
    """Raise `GraphChanged` if the thread shares only a default name with the engine's graph."""
    engine._calls.check_same_code(journal, renames)
