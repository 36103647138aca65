"""Between event loops and blocking work, so that neither a slow disk nor a node stalls a loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from eventgraph.engine.outcomes import STOPPED, Outcome
from eventgraph.engine.workers import Workers
from eventgraph.log.commits import CommitQueue, Ticket
from eventgraph.log.journal import Journal

if TYPE_CHECKING:
    from eventgraph.engine.attempt import Attempt

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop


def call_on(loop: Loop, callback: Callable[[], object]) -> None:
    """Call now on the loop's own thread, else as soon as the loop can. Never if it is closed."""
    if asyncio._get_running_loop() is loop:
        callback()
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)


class Bridge:
    def __init__(self, workers: Workers, queue: CommitQueue) -> None:
        self._workers, self._queue = workers, queue
        self._waiting: dict[Loop, list[tuple[Ticket, asyncio.Future[None]]]] = {}
        self._tasks: set[asyncio.Task[Outcome]] = set()
        self._background: Loop | None = None
        self._stop_background: Callable[[], None] = lambda: None
        self._starting = threading.Lock()

    async def offload(self, function: Callable[[], T]) -> T:
        """Call `function` on a worker thread."""
        loop, context = asyncio.get_running_loop(), copy_context()
        future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def work() -> None:
            try:
                ended = context.run(function), None
            except BaseException as error:
                ended = None, error  # type: ignore[assignment]
            call_on(loop, partial(_resolve, future, ended))

        self._workers.submit(work)
        result, error = await future
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    async def flush(self, journal: Journal) -> None:
        """`Journal.flush`. The runs that flush in one turn of the loop share a transaction."""
        if ticket := journal.seal():
            loop = asyncio.get_running_loop()
            if loop not in self._waiting:
                self._waiting[loop] = []
                loop.call_soon(self._commit_waiting, loop)
            future = loop.create_future()
            self._waiting[loop].append((ticket, future))
            await future
            if not ticket.done:
                self._queue.wait(ticket)
        journal.check()

    def _commit_waiting(self, loop: Loop) -> None:
        waiting = self._waiting.pop(loop)

        def resolve_all() -> None:
            for _, future in waiting:
                _resolve(future, None)

        def work() -> None:
            with suppress(Exception):  # `flush` finds its ticket undone, and meets it again.
                for ticket, _ in reversed(waiting):
                    self._queue.wait(ticket)
            call_on(loop, resolve_all)

        self._workers.submit(work)

    def spawn(self, loop: Loop, attempt: "Attempt", awaitable: Awaitable[Any] | None) -> None:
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
            if attempt.is_over or attempt.run.is_stopping:
                task.cancel()

        call_on(loop, begin)

    def background(self) -> Loop:
        """One loop for all the async nodes of a sync engine, so that their clients stay usable."""
        with self._starting:
            if self._background is None:
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                self._background = loop = runner.get_loop()
                closing = asyncio.Event()

                def serve() -> None:
                    with runner:
                        runner.run(closing.wait())

                thread = threading.Thread(target=serve, name="eventgraph-loop", daemon=True)
                thread.start()
                self._stop_background = partial(call_on, loop, closing.set)
            return self._background

    def close(self) -> None:
        self._stop_background()


def _resolve(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)
