"""The bridge between event loops and blocking work, so that no disk or sync function stalls a loop.

Each engine has one. It starts async attempts, flushes for code that runs on a loop, and gives a
sync `Engine` the loop on which its async nodes run. It is imported late, as asyncio is slow.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from math import inf
from time import monotonic
from typing import Any, TypeVar

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.attempts import Attempt
from eventgraph.engine.outcomes import STOPPED, Outcome
from eventgraph.engine.pool import Ended, NoOsThread, ThreadPool, resolve, start_thread, unwrap
from eventgraph.engine.run import CANCEL_GRACE_S
from eventgraph.log.journal import CommitQueue, Journal, Ticket

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

_REPEATABLE_WAIT_S = 1.0
"""How long a pause waits for a repeatable effect that was cancelled, which may never end."""
_STOP_POLL_S = 0.02
"""How often an effect that a pause lets finish looks whether the run has been stopped."""


def call_on(loop: Loop, callback: Callable[[], object]) -> None:
    """Call now on the loop's own thread, else as soon as the loop can. Never if it is closed."""
    if asyncio._get_running_loop() is loop:
        callback()
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)


class Bridge:
    def __init__(self, pool: ThreadPool, queue: CommitQueue) -> None:
        self.pool, self._queue = pool, queue
        self._waiting: dict[Loop, list[tuple[Ticket, asyncio.Future[None]]]] = {}
        self._tasks: set[asyncio.Task[Outcome]] = set()
        self._background: Loop | None = None
        self._stop_background: Callable[[], None] = lambda: None
        self._starting = threading.Lock()

    async def flush(self, journal: Journal, *, may_be_alone: bool = True) -> None:
        """`Journal.flush`. The runs that flush in one turn of the loop share a transaction."""
        if (ticket := journal.seal()) and not ticket.done:
            loop = asyncio.get_running_loop()
            if not (may_be_alone and self.is_alone_on(loop)):
                await self._commit_soon(loop, ticket)
            if not ticket.done:
                self._queue.wait(ticket)
        journal.check()

    def is_alone_on(self, loop: Loop) -> bool:
        """Whether blocking the loop holds nobody up, which saves two changes of OS thread."""
        if loop is not self._background or len(self._tasks) > 1:
            return False
        return len(asyncio.all_tasks(loop)) == 2  # The caller, and what keeps the loop open.

    def _commit_soon(self, loop: Loop, ticket: Ticket) -> "asyncio.Future[None]":
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._commit_waiting, loop)
        future = loop.create_future()
        self._waiting[loop].append((ticket, future))
        return future

    def _commit_waiting(self, loop: Loop) -> None:
        waiting = self._waiting.pop(loop)

        def resolve_all() -> None:
            for _, future in waiting:
                resolve(future)

        def work() -> None:
            # `flush` finds its ticket undone, and meets the error itself.
            with suppress(Exception):
                for ticket, _ in reversed(waiting):
                    if not ticket.done:
                        self._queue.wait(ticket)
            call_on(loop, resolve_all)

        self.pool.submit(work, lambda _: call_on(loop, resolve_all))  # Each then writes its own.

    def effect_waits(self, attempt: Attempt) -> "LoopWaits":
        return LoopWaits(self, attempt)

    def spawn(self, loop: Loop, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        """Run an attempt as a task of `loop`."""

        def ended(task: asyncio.Task[Outcome]) -> None:
            self._tasks.discard(task)
            if task.cancelled() and asyncio.iscoroutine(awaitable):
                awaitable.close()
            attempt.run.report(attempt, STOPPED if task.cancelled() else task.result())

        def begin() -> None:
            task = loop.create_task(attempt.acall(awaitable))
            self._tasks.add(task)
            task.add_done_callback(ended)
            attempt.interrupt = partial(call_on, loop, task.cancel)
            if attempt.is_cancelled:
                task.cancel()

        call_on(loop, begin)

    def background(self) -> Loop:
        """One loop for all the async nodes of a sync engine, so that their clients stay usable."""
        with self._starting:
            if self._background is None:
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                loop, closing = runner.get_loop(), asyncio.Event()

                def serve() -> None:
                    with runner:
                        runner.run(closing.wait())

                try:
                    start_thread(threading.Thread(target=serve, name="eventgraph-loop"))
                except NoOsThread:
                    loop.close()
                    raise
                self._background = loop
                self._stop_background = partial(call_on, loop, closing.set)
            elif asyncio._get_running_loop() is self._background:
                raise InvalidArgument(
                    "An async node called its own sync Engine, which would wait for it for ever. "
                    "Use a subgraph, or make the call with `await asyncio.to_thread(...)`."
                )
            return self._background

    def close(self) -> None:
        with self._starting:
            self._stop_background()
            self._background = None  # A run that is still going gets a new one.


class LoopWaits:
    """The `EffectWaits` of one effect. Its attempt does not end while it is in flight."""

    def __init__(self, bridge: Bridge, attempt: Attempt) -> None:
        self._bridge, self._attempt = bridge, attempt
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._put_off: asyncio.CancelledError | None = None
        self._pause_wait_s, self._caller = inf, asyncio.current_task()
        attempt.effects_in_flight.add(self._ended)

    @property
    def _is_only(self) -> bool:
        """Whether the attempt has no other effect in flight. It is quicker than to count tasks."""
        return len(self._attempt.effects_in_flight) <= 1

    async def read_in_turn(self, read: Callable[[], None] | None) -> None:
        """Concurrent effects take turns, so that they begin in the order of their calls."""
        attempt, before = self._attempt, self._attempt.last_read
        attempt.last_read = done = asyncio.get_running_loop().create_future()
        try:
            if before:
                await asyncio.shield(before)
            if read:
                await self._bridge.pool.offload(read)
        finally:
            if attempt.last_read is done:
                attempt.last_read = None
            resolve(done)

    async def flush(self) -> None:
        while True:
            try:
                await self._bridge.flush(self._attempt.run.journal, may_be_alone=self._is_only)
                return self._attempt.run.task_flushed()
            except asyncio.CancelledError as error:
                if not self._attempt.lets_effects_finish():
                    raise
                self._put_off = error

    async def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, repeatable: bool
    ) -> Any:
        self._pause_wait_s = _REPEATABLE_WAIT_S if repeatable else inf
        if iscoroutinefunction(function):
            return await self._call_in_task(partial(function, *args, **kwargs))
        result = await self._call_on_thread(partial(function, *args, **kwargs))
        return await self._call_in_task(lambda: result) if isawaitable(result) else result

    async def uninterrupted(self, wait: Awaitable[None]) -> None:
        try:
            await wait
        except asyncio.CancelledError as error:
            self._put_off = error

    def drop(self) -> None:
        def cancel() -> None:
            if self._caller and not self._ended.done():
                self._caller.cancel()
            resolve(self._ended)

        self._attempt.effects_in_flight.discard(self._ended)
        call_on(self._ended.get_loop(), cancel)

    async def end(self) -> None:
        self._attempt.effects_in_flight.discard(self._ended)
        resolve(self._ended)
        # A later end may be durable by the time it is looked at, and must not overtake this one.
        loop, before = self._ended.get_loop(), self._attempt.last_end
        self._attempt.last_end = returned = loop.create_future()
        try:
            await self.flush()
            if (
                isinstance(before, asyncio.Future)
                and not before.done()
                and before.get_loop() is loop
            ):
                await self.uninterrupted(asyncio.shield(before))
        finally:
            resolve(returned)
        if self._put_off:
            raise self._put_off

    async def _call_in_task(self, function: Callable[[], Awaitable[T]]) -> T:
        """In a task of its own, a cancellation of the caller reaches it only if it is passed on."""
        loop = asyncio.get_running_loop()
        if self._is_only and self._bridge.is_alone_on(loop):  # No other branch can pause the task.
            return await function()

        async def ended() -> Ended[T]:
            try:
                return await function(), None
            except GeneratorExit:
                raise
            except BaseException as error:  # The loop would take some for its own.
                return None, error

        work = loop.create_task(ended())
        while not work.done():
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError as error:
                if await self._outlasts_pause(work) or not work.cancel():
                    self._put_off = error
        return unwrap(work.result())

    async def _outlasts_pause(self, work: "asyncio.Future[Any]") -> bool:
        """Wait for work whose caller a pause has cancelled, as a `TaskGroup` does.

        Says whether it has ended. The run's own cancellation, or a time-out, ends the wait.
        """
        attempt = self._attempt
        requests = attempt.caller_cancellations()
        deadline = monotonic() + self._pause_wait_s
        while attempt.lets_effects_finish() and not work.done() and monotonic() < deadline:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=_STOP_POLL_S)
            if attempt.caller_cancellations() > requests:
                break
        return work.done()

    async def _call_on_thread(self, function: Callable[[], T]) -> T:
        """A sync function cannot be cancelled. Waiting a little for it saves its result."""
        work = self._bridge.pool.start(function)
        try:
            return unwrap(await asyncio.shield(work))
        except asyncio.CancelledError as error:
            # Unless the node runs in the caller's task, the run cancels it again when time is up.
            if not await self._outlasts_pause(work):
                grace = CANCEL_GRACE_S if self._attempt.is_inline else None
                await asyncio.wait([work], timeout=grace)
            if not work.done() or isawaitable(work.result()[0]):
                raise
            self._put_off = error
            return unwrap(work.result())
