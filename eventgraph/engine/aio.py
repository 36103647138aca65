"""`AsyncEngine`, which runs a graph by awaiting.

It makes the same `Calls` as `Engine`, on the pool since they block, and drives the same `Run`.
Async nodes run on the caller's event loop.
"""

import asyncio
import os
import types
import weakref
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Generator,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from contextvars import copy_context
from datetime import timedelta
from functools import cached_property, partial
from math import inf
from threading import get_ident
from typing import Any, Self, TypeVar, Unpack

from msgspec import UNSET

from eventgraph.core.errors import ThreadBusy
from eventgraph.core.porting import CALL_KEYWORDS, with_hints
from eventgraph.engine.attaching import AttachedReader, Position
from eventgraph.engine.attempts import Attempt
from eventgraph.engine.bridge import call_on
from eventgraph.engine.calls import IfBusy, Start
from eventgraph.engine.children import ChildRun
from eventgraph.engine.host import EffectWaits
from eventgraph.engine.options import Options, RunOptions
from eventgraph.engine.outcomes import STOPPED, Outcome
from eventgraph.engine.pool import NoOsThread
from eventgraph.engine.results import RunResult, StreamEvent
from eventgraph.engine.run import Run
from eventgraph.engine.skips import Sends
from eventgraph.engine.sync import CLOSE_WAIT_S, BaseEngine, Values
from eventgraph.log.access import answers_of
from eventgraph.log.forks import EffectChoices
from eventgraph.log.views import ThreadState
from eventgraph.log.waiting import Paused

T = TypeVar("T")
Stream = AsyncGenerator[StreamEvent, None]

_READING_THREADS = 4


class AsyncEngine(BaseEngine):
    """`Engine`, awaited. The disk and sync nodes are kept off the event loop."""

    @with_hints(CALL_KEYWORDS)
    async def run(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """See `Engine.run`."""
        resolved = self._options(options)
        return await self._drive(await self._call(thread, self._calls.run, input, thread, resolved))

    async def resume(
        self,
        thread: Paused,
        answer: Any = UNSET,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """See `Engine.resume`."""
        arguments = thread, answer, answers, update, self._options(options)
        return await self._drive(await self._call(thread, self._calls.resume, *arguments))

    async def recover(
        self,
        thread: str,
        *,
        fresh: Collection[str] = (),
        skip: Sends = (),
        retry: Sends | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """See `Engine.recover`."""
        resolved = self._options(options)
        return await self._drive(
            await self._call(thread, self._calls.recover, thread, fresh, skip, retry, resolved)
        )

    async def ensure(
        self, input: Values | None = None, *, thread: str, **options: Unpack[RunOptions]
    ) -> RunResult:
        """See `Engine.ensure`."""
        start = await self._call(thread, self._calls.ensure, input, thread, self._options(options))
        return start if isinstance(start, RunResult) else await self._drive(start)

    @with_hints(CALL_KEYWORDS)
    def stream(
        self,
        input: Values | None = None,
        *,
        thread: str | None = None,
        children: bool = False,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """See `Engine.stream`."""
        return self._stream(
            thread, self._calls.run, input, thread, self._stream_options(options, children=children)
        )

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
        """See `Engine.stream_resume`."""
        resolved = self._stream_options(options, children=children)
        return self._stream(thread, self._calls.resume, thread, answer, answers, update, resolved)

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
        """See `Engine.stream_recover`."""
        return self._stream(
            thread,
            self._calls.recover,
            thread,
            fresh,
            skip,
            retry,
            self._stream_options(options, children=children),
        )

    async def submit(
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
        """See `Engine.submit`."""
        arguments = input, thread, renames, workspace, priority, if_busy, key, metadata, details
        return await self._call(thread, self._calls.submit, *arguments)

    async def submit_resume(
        self,
        thread: Paused,
        *,
        answers: Values | None = None,
        update: Values | None = None,
        details: Values | None = None,
    ) -> ThreadState:
        """See `Engine.submit_resume`."""
        return await self._call(thread, self._calls.submit_resume, thread, answers, update, details)

    async def wait(self, thread: str, *, timeout: float | timedelta | None = None) -> RunResult:
        """See `Engine.wait`."""
        waiter = answers_of(self.log).waiter(thread, timeout)
        while (journal := await self._call(thread, waiter.look)) is None:
            await asyncio.sleep(await self._call(thread, waiter.next_pause))
        return await self._call(thread, self._calls.stored_result, journal)

    def attach(
        self,
        thread: str,
        *,
        after: Position | None = None,
        run: str | None = None,
        timeout: float | timedelta | None = None,
    ) -> Stream:
        """See `Engine.attach`."""
        return _follow(self._calls.attach(thread, after, run, timeout), self._reads)

    async def set_metadata(self, thread: str, metadata: Values) -> ThreadState:
        """See `Engine.set_metadata`."""
        return await self._call(thread, self._calls.set_metadata, thread, metadata)

    async def abandon(self, thread: str, *, run: str | None = None) -> ThreadState:
        """See `Engine.abandon`."""
        return await self._call(thread, self._calls.abandon, thread, run)

    async def fork(
        self,
        thread: str,
        *,
        at: int | str | None = None,
        to: str | None = None,
        experiment: bool = False,
        effects: EffectChoices | None = None,
    ) -> ThreadState:
        """See `Engine.fork`."""
        return await self._call(thread, self._calls.fork, thread, at, to, experiment, effects)

    @with_hints(CALL_KEYWORDS)
    async def update_state(
        self, thread: str, values: Values, *, renames: Mapping[str, str] | None = None
    ) -> ThreadState:
        """See `Engine.update_state`."""
        return await self._call(thread, self._calls.update_state, thread, values, renames)

    @with_hints(CALL_KEYWORDS)
    async def state(self, thread: str, *, at: int | str | None = None) -> ThreadState:
        """See `Engine.state`."""
        return await self._call(thread, self._calls.state, thread, at)

    async def close(self, *, timeout: float | timedelta = CLOSE_WAIT_S) -> None:
        """See `Engine.close`."""
        for pause in self._let_effects_end(timeout):
            await asyncio.sleep(pause)
        for reference, driver in list(self._streams.items()):
            if stream := reference():
                with suppress(RuntimeError):  # Another task is inside it.
                    await stream.aclose()
            else:
                await driver.wait_for_end()
        for pause in self._let_runs_end():
            await asyncio.sleep(pause)
        vars(self).pop("_reads", None)
        try:
            await self._call(None, self._close)
        except NoOsThread:
            self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    @cached_property
    def _streams(self) -> dict["weakref.ref[Stream]", "_AsyncDriver"]:
        """The streams that hold a claim."""
        return {}

    @cached_property
    def _reads(self) -> ThreadPoolExecutor:
        """Where attached readers read the log. Its OS threads end once nothing refers to it."""
        return ThreadPoolExecutor(_READING_THREADS, "eventgraph-reader")

    def _dropped(self, thread: Paused | None) -> list["_AsyncDriver"]:
        """The thread's streams that their consumers dropped. asyncio closes them a little later."""
        if not self._streams:
            return []
        name, streams = getattr(thread, "thread", thread), self._streams.copy().items()
        return [driver for ref, driver in streams if not ref() and driver.run.journal.name == name]

    async def _call(self, thread: Paused | None, function: Callable[..., T], *arguments: Any) -> T:
        for driver in self._dropped(thread):  # Or `recover` after a `break` would find it busy.
            await driver.wait_for_end()
        return await self._pool.offload(partial(function, *arguments))

    async def _ensure_child(self, input: Values, child: ChildRun, options: Options) -> RunResult:
        start = await self._call(None, self._calls.ensure_child, input, child, options)
        return start if isinstance(start, RunResult) else await self._drive(start)

    async def _drive(self, start: Start) -> RunResult:
        while True:
            driver = _AsyncDriver(self, start, streaming=False)
            try:
                async for _ in driver.drive():
                    pass
            except ThreadBusy as error:
                start = await self._call(error.thread, self._calls.after_lost_race, start, error)
            else:
                return self._ended(start, driver.take_run().result())

    def _stream(
        self, thread: Paused | None, begin: Callable[..., Start], *arguments: Any
    ) -> Stream:
        call = partial(begin, *arguments)
        checked = None if self._dropped(thread) else call()

        async def events() -> Stream:
            start = await self._call(thread, self._calls.begin, checked, call)
            while True:
                self._streams[reference] = driver = _AsyncDriver(self, start, streaming=True)
                try:
                    async with aclosing(driver.drive()) as driven:
                        async for event in driven:
                            yield event
                    break
                except ThreadBusy as error:
                    start = await self._call(thread, self._calls.after_lost_race, start, error)
                finally:
                    del self._streams[reference]
                    driver.ended.set()
            yield self._ended(start, driver.take_run().last_event())

        reference = weakref.ref(stream := events())
        return stream


async def _follow(attachment: AttachedReader[StreamEvent], reads: ThreadPoolExecutor) -> Stream:
    async with aclosing(follow_batches(attachment, reads)) as batches:
        async for batch in batches:
            for event in batch:
                yield event


async def follow_batches(
    attachment: AttachedReader[T], reads: ThreadPoolExecutor
) -> AsyncGenerator[list[T], None]:
    """`attaching.follow`, awaited. Readers share the OS threads of `reads`, and wait on none."""
    loop, woken, home = asyncio.get_running_loop(), asyncio.Event(), get_ident()

    def wake() -> None:
        woken.set() if get_ident() == home else call_on(loop, woken.set)

    with attachment.following(wake) as follower:
        while not attachment.has_ended:
            woken.clear()
            follower.is_woken = False
            if is_reading := not (batch := attachment.unstored()) and attachment.must_read:
                batch = await loop.run_in_executor(reads, attachment.read)
            if batch:
                yield batch
                attachment.patience(has_heard=True)
            elif not is_reading and (seconds := attachment.patience(has_heard=False)) == inf:
                await woken.wait()
            elif not is_reading:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await woken.wait()


class _AsyncDriver:
    """Drives one `Run`. A lone async node runs in the caller's task, and others in their own."""

    def __init__(self, engine: AsyncEngine, start: Start, *, streaming: bool) -> None:
        self._engine, self.bridge, self.log = engine, engine._bridge, engine.log
        self.loop, self.pool = asyncio.get_running_loop(), engine._pool
        self._wakeup, self.ended = asyncio.Event(), asyncio.Event()
        self.run = Run(start, self, streaming=streaming)

    def take_run(self) -> Run:
        """The run, once it has ended. A cycle through the driver would keep its state in memory."""
        run = self.run
        del self.run
        return run

    def wake(self) -> None:
        call_on(self.loop, self._wakeup.set)

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        self.bridge.spawn(self.loop, attempt, awaitable)

    def effect_waits(self, attempt: Attempt) -> EffectWaits:
        return self.bridge.effect_waits(attempt)

    def offload(self, function: Callable[[], Outcome]) -> Awaitable[Outcome]:
        return self.pool.offload(function)

    async def wait_for_end(self) -> None:
        if self.loop is asyncio.get_running_loop():
            await self.ended.wait()

    async def drive(self) -> Stream:
        with self._engine._active(self.run), self.run:
            try:
                while not self.run.released:
                    for event in await self._advance():
                        yield event
                    await self._launch_and_wait()
            except BaseException as error:
                if self.run.stop_after(error):
                    while not self.run.released:
                        await self._advance()
                        await self._launch_and_wait()
                raise

    async def _advance(self) -> list[StreamEvent]:
        self._wakeup.clear()
        events = self.run.advance()
        if not self.run.put_off_flush():
            await self.bridge.flush(self.run.journal)
            self.run.flushed()
        return events

    async def _launch_and_wait(self) -> None:
        for attempt in self.run.take_attempts():
            if self.run.may_run_inline and attempt.function.is_async:
                await self._run_inline(attempt)
            else:
                self._engine._launch(attempt)
        timeout = self.run.timeout
        if timeout is None:
            await self._wakeup.wait()
        elif timeout:
            alarm = self.loop.call_later(timeout, self._wakeup.set)
            try:
                await self._wakeup.wait()
            finally:
                alarm.cancel()

    async def _run_inline(self, attempt: Attempt) -> None:
        """Await the node in the caller's own task, where a cancellation then lands."""
        attempt.is_inline = True
        caller = attempt.interrupt = _CallersTask(self.loop)
        attempt.caller_cancellations = caller.cancellations
        try:
            outcome = await _in_own_context(attempt.acall(None, passing=asyncio.CancelledError))
        except asyncio.CancelledError as error:
            if caller.was_cancelled_by_others:
                self.run.report(attempt, STOPPED)
                raise
            outcome = attempt.outcome_of(error)
        finally:
            attempt.interrupt = None
            caller.give_back()
        self.run.report(attempt, outcome)


class _CallersTask:
    """The asyncio task in which a node is awaited. Calling it cancels the node."""

    __slots__ = ("_loop", "_own_requests", "_requests", "_task", "cancellations")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._task = loop, asyncio.current_task(loop)
        self.cancellations: Callable[[], int] = self._task.cancelling if self._task else int
        self._requests, self._own_requests = self.cancellations(), 0

    def __call__(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._own_requests:
            self._own_requests = self._task.cancel()

    @property
    def was_cancelled_by_others(self) -> bool:
        return self.cancellations() > self._requests + self._own_requests

    def give_back(self) -> None:
        """The node has ended."""
        task, self._task = self._task, None
        if task and self._own_requests:  # The thread was cancelled, and its caller was not.
            task.uncancel()


@types.coroutine
def _in_own_context(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await with a copy of the context variables, as a task would have, without being one."""
    context = copy_context()
    proceed: Callable[[Any], Any] = coroutine.send
    given: Any = None
    while True:
        try:
            awaited = context.run(proceed, given)
        except StopIteration as returned:
            result: T = returned.value
            return result
        try:
            proceed, given = coroutine.send, (yield awaited)
        except BaseException as error:
            proceed, given = coroutine.throw, error
