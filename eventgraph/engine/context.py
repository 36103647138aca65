"""`Context`: a node's way to ask, to act on the world, and to report."""

from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, TypeVar, overload

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Mismatch
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import EffectKind, Extension
from eventgraph.core.state import QUESTION, SLEEP
from eventgraph.engine.effects import EffectCall, idempotency_key, nesting
from eventgraph.engine.questions import ask, shown, sleep
from eventgraph.engine.results import NodeProgress

if TYPE_CHECKING:
    from eventgraph.engine.tasks import Attempt

T = TypeVar("T")
D = TypeVar("D")


class Context:
    """Given to a node that takes a second argument. It serves one attempt."""

    def __init__(self, attempt: "Attempt") -> None:
        task = attempt.task
        self.thread: str = attempt.run.journal.name
        self.step: int = task.step
        self.node: str = task.node
        self.attempt: int = attempt.number
        """Counts from 1, anew in each `resume` or `recover`."""
        self.context: Any = attempt.run.options.context
        self._attempt: Attempt = attempt
        self._turns: Counter[str] = Counter()
        self._occurrences: Counter[str] = Counter()
        self._redacted_keys: list[str] | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the run is stopping or this attempt has timed out. For long sync loops."""
        return self._attempt.is_over or self._attempt.run.is_stopping

    def progress(self, value: Any) -> None:
        """Send `value` to the stream at once. It is stored with the next batch."""
        attempt, task = self._attempt, self._attempt.task
        wire = shown(attempt, value, "progress value")
        with attempt.recording(new_work=True):
            attempt.run.journal.record_progress(*task.address, wire)
            if attempt.run.streaming:
                # Plain data is copied, since the node may go on changing it.
                copy = plain(wire) if _is_plain(value) else value
                task.emit(NodeProgress, copy)
            attempt.run.progressed()

    @overload
    def interrupt(self, question: Any, *, returns: type[T]) -> T: ...
    @overload
    def interrupt(
        self, question: Any, *, returns: type[T], timeout: float | timedelta | None, default: D
    ) -> T | D: ...
    @overload
    def interrupt(
        self,
        question: Any,
        *,
        returns: Any = Any,
        timeout: float | timedelta | None = None,
        default: Any = None,
    ) -> Any: ...
    def interrupt(
        self,
        question: Any,
        *,
        returns: Any = Any,
        timeout: float | timedelta | None = None,
        default: Any = None,
    ) -> Any:
        """Give the answer to `question`, or pause the task until there is one.

        The node runs again from its top when answered, so put what must happen once in an effect.
        With no answer `timeout` seconds after it was asked, it takes none, and gives `default`.
        """
        wire, shape = shown(self._attempt, question, "question"), shape_of(returns)
        with self._attempt.recording(new_work=True) as task:
            slot = self._next_slot(QUESTION)
            return ask(self._attempt, task, slot, wire, shape, timeout, default)

    def sleep(self, seconds: float | timedelta) -> None:
        """Pause the task until a deadline, which is logged and so outlives the process.

        The node runs again from its top when it wakes, and this call then returns at once.
        """
        with self._attempt.recording(new_work=True) as task:
            sleep(self._attempt, task, self._next_slot(SLEEP), seconds)

    async def asleep(self, seconds: float | timedelta) -> None:
        """`sleep` for an async node."""
        self.sleep(seconds)

    def effect(
        self,
        key: str,
        function: Callable[..., T],
        /,
        *args: Any,
        repeatable: bool = False,
        returns: Any = Any,
        **kwargs: Any,
    ) -> T:
        """Call `function` once: when the task runs again, its logged result is given instead.

        Arguments are logged, so pass clients and secrets by closure. An effect that began and
        never ended is in doubt, and pauses the thread with a question, unless it is `repeatable`.
        """
        if iscoroutinefunction(function):
            raise InvalidArgument(f"Effect {key!r} is async. Use `await ctx.aeffect(...)`.")
        return effect_of_kind(
            self, "plain", key, function, *args, repeatable=repeatable, returns=returns, **kwargs
        )

    @overload
    async def aeffect(
        self, key: str, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T: ...
    @overload
    async def aeffect(
        self, key: str, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> T: ...
    async def aeffect(
        self,
        key: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        repeatable: bool = False,
        returns: Any = Any,
        **kwargs: Any,
    ) -> Any:
        """`effect` for an async node. A sync `function` runs on a worker thread."""
        call = EffectCall(self, "plain", key, function, args, kwargs, repeatable, returns)
        await self._attempt.run.driver.bridge.perform(call, self._attempt, function, args, kwargs)
        return call.result

    def idempotency_key(self, key: str) -> str:
        """A token for the effect `key` that is running, or else for its next occurrence.

        It is the same across retries and recovery. A fork has its own, unless the effect had
        begun before the fork.
        """
        return idempotency_key(self, key)

    def record(self, namespace: str, data: Any) -> None:
        """Append an extension event, which is stored with the next commit and changes no state."""
        wire = shown(self._attempt, data, "record")
        with self._attempt.recording(new_work=False):
            self._attempt.run.journal.record(
                Extension(namespace, wire, *self._attempt.task.address)
            )

    def _next_slot(self, kind: str) -> str:
        """The name of a question or a sleep: its turn, in the node or within an effect."""
        prefix = kind + nesting(self)
        self._turns[prefix] += 1
        return f"{prefix}{self._turns[prefix] - 1}"

    if not TYPE_CHECKING:

        def __getitem__(self, key: object) -> object:
            raise TypeError(
                "A node's second argument is a Context, not a dict. It has the thread's id as "
                "`thread`, and what the call passed for its nodes as `context`."
            )

    def __repr__(self) -> str:
        return f"<Context {self.thread!r}, step {self.step}, node {self.node!r}>"


def effect_of_kind(
    ctx: Context,
    kind: EffectKind,
    key: str,
    function: Callable[..., T],
    /,
    *args: Any,
    repeatable: bool = False,
    returns: Any = Any,
    **kwargs: Any,
) -> T:
    """`ctx.effect` for the layers above the engine, which say what kind of effect they make."""
    call = EffectCall(ctx, kind, key, function, args, kwargs, repeatable, returns)
    journal = ctx._attempt.run.journal
    call.read_sources()
    try:
        with call.logged():
            if not call.has_result:
                journal.flush()
                with call.running():
                    call.supply(function(*args, **kwargs))
    finally:
        journal.flush()
    return call.result  # type: ignore[no-any-return]


async def aeffect_of_kind(
    ctx: Context,
    kind: EffectKind,
    key: str,
    function: Callable[..., Awaitable[T]],
    /,
    *args: Any,
    repeatable: bool = False,
    returns: Any = Any,
    **kwargs: Any,
) -> T:
    """`effect_of_kind` for an async node."""
    call = EffectCall(ctx, kind, key, function, args, kwargs, repeatable, returns)
    await ctx._attempt.run.driver.bridge.perform(call, ctx._attempt, function, args, kwargs)
    return call.result  # type: ignore[no-any-return]


def _is_plain(value: Any) -> bool:
    try:
        ANY.encode(value)
    except Mismatch:
        return False
    return True
