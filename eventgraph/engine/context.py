"""`Context`: a node's way to ask, to act on the world, and to report.

A context works only through its `TaskHost`, so a node cannot tell the engine from a replay. The
functions after the class are for the layers above the engine, and are not part of the public API.
"""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.errors import InvalidArgument, InvalidGraph
from eventgraph.core.events import EffectKind, Extension, Slept
from eventgraph.core.state import QUESTION, SLEEP
from eventgraph.engine.effects import EffectCall, Slots
from eventgraph.engine.host import TaskHost, ask, encode, halt
from eventgraph.engine.outcomes import ASLEEP
from eventgraph.log.views import deadline_after

T = TypeVar("T")
D = TypeVar("D")


class Context:
    """Given to a node that takes a second argument. It serves one attempt."""

    def __init__(self, host: TaskHost, thread: str, step: int, attempt: int, context: Any) -> None:
        self.thread: str = thread
        self.step: int = step
        self.node: str = host.address[0]
        self.attempt: int = attempt
        """Counts from 1, anew in each `resume` or `recover`."""
        self.context: Any = context
        self._host, self._slots = host, Slots()

    @property
    def cancelled(self) -> bool:
        """Whether the run is stopping or this attempt has timed out. For long sync loops."""
        return self._host.is_cancelled

    def progress(self, value: Any) -> None:
        """Send `value` to the stream at once. It is stored with the next batch."""
        stored = encode(self._host, value, "progress value")
        with self._host.recording(new_work=True):
            self._host.record_progress(value, stored)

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
        wire, shape = encode(self._host, question, "question"), shape_of(returns)
        with self._host.recording(new_work=True):
            return ask(self._host, self._slots.take_wait(QUESTION), wire, shape, timeout, default)

    def sleep(self, seconds: float | timedelta) -> None:
        """Pause the task until a deadline, which is logged and so outlives the process.

        The node runs again from its top when it wakes, and this call then returns at once.
        """
        host = self._host
        with host.recording(new_work=True):
            slot = self._slots.take_wait(SLEEP)
            if slot not in host.folded.questions:
                deadline = deadline_after("seconds", seconds)
                host.record(Slept(*host.address, slot=slot, deadline_us=deadline))
            if not host.folded.questions[slot].answered:
                halt(host, ASLEEP)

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
        call = self._call("plain", key, function, args, kwargs, repeatable, returns)
        return call.perform()  # type: ignore[no-any-return]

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
        call = self._call("plain", key, function, args, kwargs, repeatable, returns)
        return await call.aperform()

    def idempotency_key(self, key: str) -> str:
        """A token for the effect `key` that is running, or else for its next occurrence.

        It is the same across retries and recovery. A fork has its own, unless the effect had
        begun before the fork.
        """
        return self._slots.idempotency_key(self._host, key)

    def record(self, namespace: str, data: Any) -> None:
        """Append an extension event, which is stored with the next commit and changes no state."""
        wire = encode(self._host, data, "record")
        with self._host.recording(new_work=False):
            self._host.record(Extension(namespace, wire, *self._host.address))

    def _call(self, kind: EffectKind, key: str, *call: Any) -> EffectCall:
        return EffectCall(self, self._host, self._slots, kind, key, *call)

    if not TYPE_CHECKING:

        def __getitem__(self, key: object) -> object:
            raise TypeError(
                "A node's second argument is a Context, not a dict. It has the thread's id as "
                "`thread`, and what the call passed for its nodes as `context`."
            )

    def __repr__(self) -> str:
        return f"<Context {self.thread!r}, step {self.step}, node {self.node!r}>"


class RemoteContext:
    """What a remote node is given: the facts of a `Context`, and nothing that needs the log."""

    cancelled = False

    def __init__(self, ctx: Context) -> None:
        self.thread, self.attempt = ctx.thread, ctx.attempt
        self.step, self.node = ctx.step, ctx.node

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (name == "context" or hasattr(Context, name)):
            raise AttributeError(name)
        raise InvalidGraph(
            f"Node {self.node!r} is remote, so it cannot use `ctx.{name}`. An executor may run it "
            "twice, and it cannot reach the log, so it must be a pure function of its state. Move "
            "effects and questions to another node, or drop remote=True.",
            node=self.node,
        )


def host_of(ctx: Context) -> TaskHost:
    """The host of a node, which shows what its task has logged and which interceptors it has."""
    return ctx._host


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
    call = ctx._call(kind, key, function, args, kwargs, repeatable, returns)
    return call.perform()  # type: ignore[no-any-return]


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
    call = ctx._call(kind, key, function, args, kwargs, repeatable, returns)
    return await call.aperform()  # type: ignore[no-any-return]
