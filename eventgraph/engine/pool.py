"""OS threads for sync nodes and for blocking calls.

`ThreadPoolExecutor` does not serve: it has a fixed size, which attempts that timed out would use
up, and it joins its threads at exit, where one that hangs would keep the process alive.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

if TYPE_CHECKING:
    import asyncio

P = ParamSpec("P")
T = TypeVar("T")
Ended = tuple[T | None, BaseException | None]
"""What a function returned, or what it raised. A future refuses some errors, as StopIteration."""

_IDLE_S = 30.0


class ThreadPool:
    """Every job gets a thread without waiting for another job to end.

    Only one thread is woken at a time, and it wakes the next if jobs remain. So quick jobs are
    drained by a few threads, and slow ones spread out.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        """`job` must not raise."""
        with self._lock:
            self._jobs.append(job)
            self._wake_one()

    def start(self, function: Callable[[], T]) -> "asyncio.Future[Ended[T]]":
        """From an event loop, have `function` called with a copy of the context variables."""
        import asyncio  # It is slow to import.

        loop, context = asyncio.get_running_loop(), copy_context()
        future: asyncio.Future[Ended[T]] = loop.create_future()

        def work() -> None:
            ended: Ended[T]
            try:
                ended = context.run(function), None
            except BaseException as error:
                ended = None, error
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve, future, ended)

        self.submit(work)
        return future

    async def offload(self, function: Callable[[], T]) -> T:
        """Await a blocking call. If the caller is cancelled, the call still runs to its end."""
        return unwrap(await self.start(function))

    def close(self) -> None:
        """Let the threads end. Those still in a job are not waited for."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    def _wake_one(self) -> None:
        if self._waking:
            return
        if self._idle:
            self._idle.pop().release()
        else:
            threading.Thread(target=self._work, name="eventgraph-pool", daemon=True).start()
        self._waking = True

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        woken = True
        while True:
            with self._lock:
                self._waking &= not woken
                job = self._jobs.popleft() if self._jobs else None
                if self._jobs:
                    self._wake_one()
                elif job is None:
                    if self._closed:
                        return
                    self._idle.append(bell)
            woken = job is None
            if job:
                job()
                del job
            elif not self._sleep(bell):
                return

    def _sleep(self, bell: threading.Lock) -> bool:
        if bell.acquire(timeout=_IDLE_S):
            return True
        with self._lock:
            if bell in self._idle:
                self._idle.remove(bell)
                return False
        return bell.acquire()


def unwrap(ended: Ended[T]) -> T:
    result, error = ended
    if error is not None:
        raise error
    return cast(T, result)


def resolve(future: "asyncio.Future[Any]", value: object = None) -> None:
    """Give the future its result, unless it has been cancelled."""
    if not future.done():
        future.set_result(value)


async def on_worker(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`offload` for code with no engine. Unlike with `asyncio.to_thread`, calls never queue."""
    with closing(ThreadPool()) as pool:  # Nobody would close a shared one, so threads would linger.
        return await pool.offload(partial(function, *args, **kwargs))
