"""Where blocking work runs: on the engine's own OS threads, or on the user's executor.

Sync nodes and blocking calls run on a `ThreadPool`. `ThreadPoolExecutor` does not serve: it has a
fixed size, which attempts that timed out would use up, and it joins its threads at exit, where one
that hangs would keep the process alive.

A remote node runs on an executor, which may be other processes or machines. Only its function and
its arguments travel, as a `RemoteCall`. The engine checks and logs its result as any other.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from contextvars import copy_context
from copy import copy, deepcopy
from functools import partial
from inspect import iscoroutine
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from eventgraph.core.errors import EventgraphError, InvalidArgument, InvalidValue
from eventgraph.engine.outcomes import fault_of

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

P = ParamSpec("P")
T = TypeVar("T")
Ended = tuple[T | None, BaseException | None]
"""What a function returned, or what it raised. A future refuses some errors, as StopIteration."""

OnRefusal = Callable[[EventgraphError], object]

_IDLE_S = 30.0


class NoOsThread(EventgraphError):
    """The system refused an OS thread, so the work that needed it has not begun."""


def start_thread(thread: threading.Thread) -> None:
    """Start it as a daemon, or raise `NoOsThread`."""
    thread.daemon = True
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise NoOsThread(
            "The system refused another OS thread. Lower `max_concurrency`, or raise this "
            "process's limit on threads or memory."
        ) from error


def _raise(error: EventgraphError) -> None:
    raise error


class ThreadPool:
    """Every job gets a thread without waiting for another job to end.

    Only one thread is woken at a time, and it wakes the next if jobs remain. So quick jobs are
    drained by a few threads, and slow ones spread out.

    If the system refuses a thread, the jobs that wait are refused too. They cannot be left for
    the running ones to get to, which may be waiting for them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], object], OnRefusal]] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = self._closed = False

    def submit(self, job: Callable[[], object], on_refusal: OnRefusal = _raise) -> None:
        """Have `job` called, or else `on_refusal`, on any OS thread. Neither may raise.

        Only a pool's sole job may leave `on_refusal` out. `submit` then raises `NoOsThread`.
        """
        with self._lock:
            self._jobs.append((job, on_refusal))
            refusals = self._wake_one()
        for refuse in refusals:
            refuse()

    def start(self, function: Callable[[], T]) -> "asyncio.Future[Ended[T]]":
        """From an event loop, have `function` called with a copy of the context variables."""
        import asyncio  # It is slow to import.

        loop = asyncio.get_running_loop()
        future: asyncio.Future[Ended[T]] = loop.create_future()

        def end(ended: Ended[T]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve, future, ended)

        self.call(function, end)
        return future

    def call(self, function: Callable[[], T], end: Callable[[Ended[T]], object]) -> None:
        """Have `function` called with a copy of the context variables, and then `end`."""
        context = copy_context()

        def work() -> None:
            ended: Ended[T]
            try:
                ended = context.run(function), None
            except BaseException as error:
                ended = None, error
            end(ended)

        self.submit(work, lambda error: end((None, error)))

    async def offload(self, function: Callable[[], T]) -> T:
        """Await a blocking call. If the caller is cancelled, the call still runs to its end."""
        return unwrap(await self.start(function))

    def close(self) -> None:
        """Let the threads end. Those still in a job are not waited for."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    def _wake_one(self) -> Sequence[Callable[[], object]]:
        """Gives the refusals, if any, for the caller to deliver once it has freed the lock."""
        if self._waking:
            return ()
        if self._idle:
            self._idle.pop().release()
        else:
            try:
                start_thread(threading.Thread(target=self._work, name="eventgraph-pool"))
            except NoOsThread as error:
                refused, self._jobs = self._jobs, deque()
                return [partial(on_refusal, copy(error)) for _, on_refusal in refused]
        self._waking = True
        return ()

    def _work(self) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        woken = True
        while True:
            with self._lock:
                self._waking &= not woken
                job = self._jobs.popleft()[0] if self._jobs else None
                refusals = self._wake_one() if self._jobs else ()
                if job is None:
                    if self._closed:
                        return
                    self._idle.append(wakeup)
            for refuse in refusals:
                refuse()
            woken = job is None
            if job:
                job()
                del job
            elif not self._sleep(wakeup):
                return

    def _sleep(self, wakeup: threading.Lock) -> bool:
        if wakeup.acquire(timeout=_IDLE_S):
            return True
        with self._lock:
            if wakeup in self._idle:
                self._idle.remove(wakeup)
                return False
        return wakeup.acquire()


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


# Remote nodes.


def check_executor(executor: Any) -> "Executor | None":
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor()
    if executor is None or (hasattr(executor, "submit") and not isinstance(executor, type)):
        return executor
    raise InvalidArgument(f"`executor` is a concurrent.futures.Executor, not {executor!r}.")


class RemoteCall:
    """Opaque and unique, since Dask looks into plain arguments and merges calls that are equal."""

    _has_travelled = False

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments, self._nonce = function, arguments, os.urandom(16)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _has_travelled=True)

    def _call(self) -> Any:
        returned = self._function(*self._arguments)
        if iscoroutine(returned):
            import asyncio  # It is slow to import.

            return asyncio.run(returned)
        return returned


def perform_remotely(call: RemoteCall) -> Any:
    """Runs on the executor, and returns or raises only what can make the way back.

    Anything else would break a process pool, and leave Dask's caller waiting.
    """
    try:
        returned = call._call()
    except Exception as error:
        if call._has_travelled and _obstacle(error):
            return RemoteError(error)
        raise
    if call._has_travelled and (obstacle := _obstacle(returned)):
        raise InvalidValue(f"Its result cannot be sent back: {obstacle}. Return plain data.")
    return returned


def _obstacle(value: object) -> Exception | None:
    """Why `value` cannot travel. A copy takes it apart and rebuilds it, as an executor does."""
    try:
        deepcopy(value)
    except Exception as error:
        return error
    return None


class RemoteError:
    """Those parts of an error that can travel, where the error as a whole cannot."""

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
