"""`Engine`: the driver that blocks."""

import time
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator, Mapping
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self, Unpack
from weakref import WeakSet

from msgspec import UNSET

from eventgraph.engine.calls import Start
from eventgraph.engine.drivers.base import CLOSE_WAIT_S, BaseEngine
from eventgraph.engine.drivers.sigint import OrderlyInterrupt
from eventgraph.engine.options import RunOptions
from eventgraph.engine.results import RunResult
from eventgraph.engine.stepping.attempt import Attempt
from eventgraph.engine.stepping.run import Run
from eventgraph.engine.stream import StreamEvent
from eventgraph.log.answers import Paused
from eventgraph.log.awaiting import Vigil
from eventgraph.log.forks import EffectChoices
from eventgraph.log.views import ThreadState

if TYPE_CHECKING:
    from eventgraph.engine.drivers.bridge import Bridge

Stream = Generator[StreamEvent, None, None]
Values = Mapping[str, Any]


class Engine(BaseEngine):
    """Runs one graph's threads on one log. Safe to share between OS threads."""

    def run(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Start a new thread, or a further turn on a finished one.

        Raises `PendingInterrupts` or `IncompleteRun` if its last run has not finished.
        """
        return self._finish(self._calls.run(input, thread, self._options(options)))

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
        return self._finish(start)

    def recover(
        self, thread: str, *, fresh: Collection[str] = (), **options: Unpack[RunOptions]
    ) -> RunResult:
        """Continue a failed, cancelled or crashed thread. No finished task runs again.

        `fresh` names effects whose recorded results the unfinished tasks should not reuse.
        """
        return self._finish(self._calls.recover(thread, fresh, self._options(options)))

    def ensure(
        self, input: Values | None = None, *, thread: str, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Start the thread, continue it, or return its stored result or open questions.

        Safe to repeat. Raises `InputChanged` if its last run had another input.
        """
        start = self._calls.ensure(input, thread, self._options(options))
        return start if isinstance(start, RunResult) else self._finish(start)

    def stream(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """`run`, as events. It begins at the first one; leaving early cancels it."""
        resolved = self._options(options)
        return self._stream(lambda: self._calls.run(input, thread, resolved))

    def stream_resume(
        self,
        thread: Paused,
        answer: Any = UNSET,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """`resume`, as events."""
        resolved = self._options(options)
        return self._stream(lambda: self._calls.resume(thread, answer, answers, update, resolved))

    def stream_recover(
        self, thread: str, *, fresh: Collection[str] = (), **options: Unpack[RunOptions]
    ) -> Stream:
        """`recover`, as events."""
        resolved = self._options(options)
        return self._stream(lambda: self._calls.recover(thread, fresh, resolved))

    def submit(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        renames: Mapping[str, str] | None = None,
    ) -> ThreadState:
        """Like `run`, but only log the input, for a `Worker` to run. `wait` gives the result."""
        return self._calls.submit(input, thread, renames)

    def wait(self, thread: str, *, timeout: float | timedelta | None = None) -> RunResult:
        """The result of a thread that runs elsewhere, once it ends or waits for a person.

        Raises `NodeFailed` or `RunCancelled` as `run` would, and `WaitTimeout` after `timeout`.
        """
        return self._calls.stored_result(Vigil(self._threads, thread, timeout).block())

    def abandon(self, thread: str) -> ThreadState:
        """Drop an unfinished run's uncommitted step, so that `run` may follow."""
        return self._calls.abandon(thread)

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

    def update_state(
        self, thread: str, values: Values, *, renames: Mapping[str, str] | None = None
    ) -> ThreadState:
        """Write `values` through the reducers. The thread stays as paused or finished as it was."""
        return self._calls.update_state(thread, values, renames)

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

    def _finish(self, start: Start) -> RunResult:
        driver = _Driver(self, start, streaming=False)
        for _ in driver.drive():
            pass
        return driver.run.result()

    def _stream(self, begin: Callable[[], Start]) -> Stream:
        def events() -> Stream:
            driver = _Driver(self, begin(), streaming=True)
            yield from driver.drive()
            yield driver.run.last_event()

        self._streams.add(stream := events())
        return stream


class _Driver:
    def __init__(self, engine: Engine, start: Start, *, streaming: bool) -> None:
        self._engine, self.log = engine, engine.log
        self._bell: SimpleQueue[None] = SimpleQueue()
        self.run = Run(engine._threads, start, self, streaming=streaming)
        self._ctrl_c = OrderlyInterrupt(self.run)

    @property
    def bridge(self) -> "Bridge":
        return self._engine._bridge

    def wake(self) -> None:
        self._bell.put(None)

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        self.bridge.spawn(self.bridge.background(), attempt, awaitable)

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
                self._launch_and_wait()
                if (events := self._turn()) or self.run.released:
                    return events

    def _turn(self) -> list[StreamEvent]:
        while not self._bell.empty():
            self._bell.get()
        events = self.run.advance()
        self.run.journal.flush()
        self.run.flushed()
        return events

    def _launch_and_wait(self) -> None:
        for attempt in self.run.take_attempts():
            if self.run.may_run_inline and not attempt.function.is_async:
                attempt.is_inline = True
                copy_context().run(attempt.call)
            else:
                self._engine._launch(attempt)
        if (timeout := self.run.timeout) != 0:
            with suppress(Empty):
                self._bell.get(timeout=timeout)
