"""How code finds the task that it is part of, without being passed its `Context`.

Whoever calls a node enters a `CurrentTask`, which sets a context variable. That follows the
node into its asyncio tasks, `asyncio.to_thread` and the worker threads of most frameworks. It does
not follow into a plain `Thread` or `ThreadPoolExecutor`, where a call would then go unlogged.

So code that finds no task, while one is running somewhere, must be told apart: is it a stranger,
such as a web handler or a unit test, or has it lost its task? It counts as a stranger if

    it is on the main thread, or has context variables that were carried from outside any task
    it serves a WSGI request
    its OS thread was started outside any task, and is no pool's worker and takes from no queue,
    either of which anyone may feed

The last is a guess, since work can be handed over in any variable. So it is warned of, once.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any, Literal
from weakref import WeakValueDictionary

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.context import Context, check_not_cut_off
from eventgraph.engine.outcomes import Halt

_POOL_MODULES = frozenset({"concurrent.futures.thread", "multiprocessing.pool"})
_CARRYING_PACKAGES = frozenset({"eventgraph", "asyncio", "anyio", "trio"})
"""Their queues take the context variables along with the work."""
_TAKEN_FROM_BY = {
    "Queue": {"get", "get_nowait"},
    "SimpleQueue": {"get", "get_nowait"},
    "deque": {"pop", "popleft"},
    "Condition": {"wait", "wait_for"},
    "Connection": {"recv"},
}
"""The classes through which work is handed to an OS thread, with the methods that take it."""

_current: ContextVar["CurrentTask | None"] = ContextVar("task", default=None)
_running: set[object] = set()
"""One item for each node that is being called in this process."""

_is_carried: ContextVar[bool] = ContextVar("is_carried", default=False)
"""True in the context that imported this module, and in its copies. A new OS thread has none."""
_is_carried.set(not getattr(sys.flags, "thread_inherit_context", False))

_started_by_tasks: WeakValueDictionary[int, threading.Thread] = WeakValueDictionary()
"""By `id`, as a subclass of `Thread` need not be hashable."""
_watching = threading.Lock()
"""Acquired for good by the first call of `watch_threads`."""
_warning = threading.Lock()
"""Acquired for good by the one warning that a process gets."""


class CurrentTask:
    """One call of a node, for the code inside it to find. Most nodes never need a `Context`."""

    _ctx: Context | None = None
    closers: set[Callable[[], None]] | None = None
    """Each ends an effect that the node has left open, such as a stream, and may block."""

    def __init__(
        self, make_context: Callable[[], Context], lock: AbstractContextManager[Any]
    ) -> None:
        self._make_context: Callable[[], Context] | None = make_context
        self._lock = lock

    def enter(self) -> None:
        """Call it in a copy of the context variables, and then the node."""
        _current.set(self)
        _running.add(self)

    def leave(self) -> None:
        """Copies of the variables may live on, as in a client's pool, but not the run's state."""
        self._make_context = self._ctx = None
        _running.discard(self)

    def close_what_is_open(self) -> None:
        """Call it when the node has returned, while its effects can still be logged."""
        for close in tuple(self.closers or ()):
            close()

    def context(self) -> Context:
        """Unwinds a caller that the node has left running."""
        if ctx := self._ctx:
            return ctx
        with self._lock:
            if (make := self._make_context) is None:
                raise Halt("The task that started this code has ended, so it can log nothing more.")
            self._ctx = ctx = self._ctx or make()
            return ctx


def current_context() -> Context | None:
    """The `Context` of the task that the caller is part of, or None outside any run.

    Raises `InvalidArgument` in an OS thread that has lost the context of a running task.
    """
    if task := _current.get():
        check_not_cut_off(ctx := task.context())
        return ctx
    watch_threads()
    if not _running:
        return None
    origin, name = _origin(), threading.current_thread().name
    if origin == "unknown":
        _warn_of_unknown(name)
    elif origin == "task":
        raise InvalidArgument(
            f"The OS thread {name!r} has lost the context of the "
            "running task, so this call would not be logged. Carry the context over, as in "
            "pool.submit(contextvars.copy_context().run, function, ...), or use "
            "asyncio.to_thread. Work that belongs to no task is handed over in the same way."
        )
    return None


@contextmanager
def as_current(ctx: Context) -> Iterator[None]:
    """Make the block part of the task that `ctx` serves, as a test of one node needs."""
    token = _current.set(task := CurrentTask(lambda: ctx, threading.Lock()))
    try:
        yield
        task.close_what_is_open()
    finally:
        task.leave()
        _current.reset(token)


def closers_of_task() -> set[Callable[[], None]]:
    """The `closers` of the task that the caller is part of, to add to and discard from."""
    task = _current.get()
    assert task is not None
    closers: set[Callable[[], None]] = vars(task).setdefault("closers", set())  # From any thread.
    return closers


def watch_threads() -> None:
    """From now on, note the OS threads that tasks start.

    Python keeps no thread's parent, and before 3.12 has no audit event for a start. So this wraps
    `Thread.start`, and only in a program that has steps or looks for its task.
    """
    if not _watching.acquire(blocking=False):
        return
    plain_start = threading.Thread.start

    @wraps(plain_start)
    def start(self: threading.Thread) -> None:
        if _current.get() or (_running and _origin() == "task"):
            _started_by_tasks[id(self)] = self
        plain_start(self)

    threading.Thread.start = start  # type: ignore[method-assign]
    if _running:  # It is too late to know of these.
        _started_by_tasks.update({id(thread): thread for thread in threading.enumerate()})


def _origin() -> Literal["task", "stranger", "unknown"]:
    """Whose work the caller, which has no task's context, must be taken to do."""
    thread = threading.current_thread()
    if _is_carried.get() or thread is threading.main_thread():
        return "stranger"
    frame: FrameType | None = sys._getframe()
    has_queue = False
    while frame:
        if "start_response" in frame.f_code.co_varnames:
            return "stranger"
        if frame.f_globals.get("__name__") in _POOL_MODULES:
            return "task"
        has_queue = has_queue or _takes_from_a_queue(frame)
        frame = frame.f_back
    return "task" if has_queue or id(thread) in _started_by_tasks else "unknown"


def _takes_from_a_queue(frame: FrameType) -> bool:
    """Whether the function names a queue, as a variable or an attribute, and takes from it."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _CARRYING_PACKAGES:
        return False
    names = frame.f_code.co_names
    named = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    for holder in tuple(named):
        with suppress(AttributeError):  # `getattr` would run the code of a proxy or a property.
            named += map(object.__getattribute__(holder, "__dict__").get, names)
    return any(_is_taken_from(each, names) for each in named)


def _is_taken_from(value: Any, names: tuple[str, ...]) -> bool:
    if type(value) in (MethodType, BuiltinMethodType):
        value, names = value.__self__, (getattr(value, "__name__", ""),)
    methods = (_TAKEN_FROM_BY.get(kind.__name__, ()) for kind in type(value).__mro__)
    return any(method in names for each in methods for method in each)


def _warn_of_unknown(thread: str) -> None:
    import logging  # It is slow to import.

    if _warning.acquire(blocking=False):
        logging.getLogger("eventgraph").warning(
            "While a task is running, the OS thread %r calls a step or a recording client with no "
            "task's context, so the call is not logged. If it works for a task, hand its work over "
            "as contextvars.copy_context().run(function, ...).",
            thread,
        )
