"""`Context`: a node's way to ask, to act on the world, and to report.

A context works only through its `TaskHost`, so a node cannot tell the engine from a replay. The
functions after the class are for the layers above the engine, and are not part of the public API.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime, timedelta
from hashlib import sha256
from inspect import iscoroutinefunction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload
from uuid import UUID

from msgspec.structs import astuple

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Mismatch, Reading
from eventgraph.core.errors import InvalidArgument, InvalidGraph, InvalidValue
from eventgraph.core.events import Drew, EffectKind, Extension, Slept, Usage
from eventgraph.core.porting import CONTEXT_HINTS, hinting
from eventgraph.core.state import SLEEP
from eventgraph.engine.branches import current_branch
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.host import TaskHost, ask, encode, encode_update, flight_of, halt, is_same
from eventgraph.engine.mail import receive
from eventgraph.engine.outcomes import ASLEEP, Halt
from eventgraph.engine.slots import Slots
from eventgraph.log.views import deadline_after, now_us, to_time

if TYPE_CHECKING:
    from eventgraph.engine.memory import TaskMemory

T = TypeVar("T")
D = TypeVar("D")

_fixed_draws: ContextVar[dict[object, str] | None] = ContextVar("fixed_draws", default=None)


class Context:
    """Given to a node that takes a second argument. It serves one attempt."""

    state: Mapping[str, Any]
    """In a tool, the state of its graph. A node has that as its first argument."""

    def __init__(
        self, host: TaskHost, thread: str, step: int, attempt: int, context: Any, trunk: int = 0
    ) -> None:
        """`trunk` is the `current_branch` in which the node was called, if that is not this one."""
        self.thread: str = thread
        self.step: int = step
        self.node: str = host.address[0]
        self.attempt: int = attempt
        """Counts from 1, anew in each `resume` or `recover`."""
        self.context: Any = context
        self._host, self._slots = host, Slots(host, trunk or current_branch())

    @property
    def cancelled(self) -> bool:
        """Whether the run is stopping or this attempt has timed out. For long sync loops."""
        return self._host.is_cancelled

    @property
    def workspace(self) -> Path:
        """The thread's folder. What changes there is recorded after each effect and task."""
        if self._host.workspace is None:
            raise InvalidArgument(
                f"Thread {self.thread!r} has no workspace. Give it one with workspace=FOLDER, or a "
                "command's --workspace.",
                node=self.node,
            )
        return self._host.workspace.path

    @property
    def memory(self) -> "TaskMemory":
        """What all threads of the log remember. Reads are recorded, and a write happens once."""
        from eventgraph.engine.memory import TaskMemory  # Few graphs need it.

        return TaskMemory(self._host, self._slots, self.thread, self._call)

    def progress(self, value: Any) -> None:
        """Send `value` to the stream at once. It is stored with the next batch."""
        stored = encode(self._host, value, "progress value")
        with self._host.recording(new_work=True):
            self._host.record_progress(value, stored)

    @overload
    def interrupt(
        self, question: Any, *, returns: type[T], update: Mapping[str, Any] | None = None
    ) -> T: ...
    @overload
    def interrupt(
        self,
        question: Any,
        *,
        returns: type[T],
        timeout: float | timedelta | None,
        default: D,
        update: Mapping[str, Any] | None = None,
    ) -> T | D: ...
    @overload
    def interrupt(
        self,
        question: Any,
        *,
        returns: Any = Any,
        timeout: float | timedelta | None = None,
        default: Any = None,
        update: Mapping[str, Any] | None = None,
    ) -> Any: ...
    def interrupt(
        self,
        question: Any,
        *,
        returns: Any = Any,
        timeout: float | timedelta | None = None,
        default: Any = None,
        update: Mapping[str, Any] | None = None,
    ) -> Any:
        """Give the answer to `question`, or pause the task until there is one.

        The node runs again from its top when answered, so put what must happen once in an effect.
        With no answer `timeout` seconds after it was asked, it takes none, and gives `default`.

        `update` is written once, and whoever reads the thread sees it during the pause. Nodes see
        it from the next step on, as they do the task's other writes.
        """
        wire, shape = encode(self._host, question, "question"), shape_of(returns)
        writes = [] if update is None else encode_update(self._host, update)
        with self._host.recording(new_work=True):
            slot = self._slots.take_question(wire, question)
            if (asked := self._slots.carried.get(slot)) and is_same(asked.value, wire, question):
                with suppress(Mismatch):
                    lax = Reading(lax=True)
                    return default if asked.timed_out else shape.decode(asked.answer, lax)
            self._slots.carried.pop(slot, None)
            self._host.expect_writes(slot, writes)
            return ask(self._host, slot, wire, shape, timeout, default, question, writes)

    def sleep(self, seconds: float | timedelta) -> None:
        """Pause the task until a deadline, which is logged and so outlives the process.

        The node runs again from its top when it wakes, and this call then returns at once. So
        does a negative length, which is the time left until a moment that has passed.
        """
        host = self._host
        with host.recording(new_work=True):
            slot = self._slots.take_wait(SLEEP)
            if slot in self._slots.carried:
                return
            if slot not in host.folded.questions:
                if _is_negative(seconds):
                    return
                deadline = deadline_after("seconds", seconds)
                host.record(Slept(*host.address, slot=slot, deadline_us=deadline))
            if not host.folded.questions[slot].answered:
                halt(host, ASLEEP)

    async def asleep(self, seconds: float | timedelta) -> None:
        """`sleep` for an async node."""
        self.sleep(seconds)

    def receive(
        self,
        topic: str | None = None,
        *,
        timeout: float | timedelta | None = None,
        default: Any = None,
        returns: Any = Any,
    ) -> Any:
        """The thread's oldest unread message on `topic`, or `default` after `timeout` seconds.

        Without one the task pauses, as in a sleep. Whenever it runs again, each call gives what
        it gave before. A message that does not fit `returns` is used up, and raises `InvalidValue`.
        """
        return receive(self._host, self._slots, topic, timeout, default, returns)

    async def areceive(self, topic: str | None = None, **options: Any) -> Any:
        """`receive` for an async node."""
        return self.receive(topic, **options)

    def now(self) -> datetime:
        """The time in UTC. When the task runs again, each call gives what it gave at first."""
        return self._draw("now", lambda _: to_time(now_us()).isoformat(), datetime.fromisoformat)

    def uuid(self) -> UUID:
        """A new UUID, which is the same when the task runs again."""
        return self._draw("uuid", lambda noise: str(UUID(bytes=noise[:16], version=4)), UUID)

    def random(self) -> float:
        """A number from 0 up to but not including 1, which is the same when the task runs again."""
        return self._draw(
            "random", lambda noise: repr(int.from_bytes(noise) % 2**53 / 2**53), float
        )

    def _draw(self, kind: str, make: Callable[[bytes], str], parse: Callable[[str], T]) -> T:
        """The task's next value of this kind. A new one is stored with the next commit.

        `make` gets bytes that look random, and that a crash before that commit leaves the same.
        """
        host, task = self._host, self._host.folded
        if host.policy:
            host.policy.read_draws()
        # An effect in flight may need the value in order to end.
        with host.recording(new_work=self._slots.enclosing() is None):
            slot = self._slots.take_wait(f"{kind}:")
            carried = self._slots.carried.get(slot)
            if (text := carried.answer if carried else task.draws.get(slot)) is None:
                text = host.policy.drawn(host.address, slot) if host.policy else None
                if text is None:
                    text = make(
                        sha256(f"{host.thread.seed} {task.position} {slot}".encode()).digest()
                    )
                if kind != "uuid" and (fixed := _fixed_draws.get()) is not None:
                    place = host.thread.step, self.step, *host.address[:2], slot
                    text = fixed.setdefault(place, text)
                host.record(Drew(*host.address, slot=slot, text=text))
        try:
            return parse(text)
        except ValueError:
            raise InvalidValue(
                f"The log has {text!r:.80} for `ctx.{kind}()` in node {self.node!r}, so it was "
                "redacted or edited. Abandon the run, or fork it from before that step.",
                node=self.node,
            ) from None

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

    def add_usage(self, usage: Usage) -> None:
        """From an effect's function, count tokens that it spent, as through another SDK."""
        counts = astuple(usage) if isinstance(usage, Usage) else [usage, -1]
        if not all(n is None or (type(n) is int and 0 <= n < 2**53) for n in counts):
            raise InvalidArgument(
                f"`add_usage` takes a Usage whose counts are whole numbers from 0, or None, not "
                f"{usage!r:.120}."
            )
        effect = self._slots.enclosing()
        if effect is None:
            raise InvalidArgument(
                "`ctx.add_usage` was called outside an effect, where it would count again each "
                "time the node runs. Call it from the function that you give to `ctx.effect`.",
                node=self.node,
            )
        effect.add_usage(usage)

    def idempotency_key(self, key: str) -> str:
        """A token for the effect `key` that is running, or else for its next occurrence.

        It is the same across retries and recovery. A fork, an import and a backup each have their
        own, unless the effect had begun before they were made.
        """
        return self._slots.idempotency_key(key)

    def record(self, namespace: str, data: Any) -> None:
        """Append an extension event, which is stored with the next commit and changes no state."""
        wire = encode(self._host, data, "record")
        with self._host.recording(new_work=False):
            self._host.record(Extension(namespace, wire, *self._host.address))

    def _call(self, kind: EffectKind, key: str, *call: Any) -> EffectCall:
        return EffectCall(self, self._host, self._slots, kind, key, *call)

    if not TYPE_CHECKING:
        __getattr__ = hinting(CONTEXT_HINTS)

        def __getitem__(self, key: object) -> object:
            raise TypeError(
                "A node's second argument is a Context, not a dict. It has the thread's id as "
                "`thread`, and what the call passed for its nodes as `context`."
            )

    def __repr__(self) -> str:
        return f"<Context {self.thread!r}, step {self.step}, node {self.node!r}>"


def _is_negative(duration: object) -> bool:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return isinstance(seconds, int | float) and seconds < 0


class RemoteContext:
    """What a remote node is given: the facts of a `Context`, and nothing that needs the log."""

    cancelled = False

    def __init__(self, ctx: Context) -> None:
        self.thread, self.attempt = ctx.thread, ctx.attempt
        self.step, self.node = ctx.step, ctx.node

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (name == "context" or hasattr(Context, name)):
            raise AttributeError(name)
        raise remote_refusal(self.node, f"`ctx.{name}`")


def remote_refusal(node: str, what: str) -> InvalidGraph:
    return InvalidGraph(
        f"Node {node!r} is remote, so it cannot use {what}. An executor may run it twice, and it "
        "cannot reach the log, so it must be a pure function of its state. Move effects and "
        "questions to another node, or drop remote=True.",
        node=node,
    )


def host_of(ctx: Context) -> TaskHost:
    """The host of a node, which shows what its task has logged and which interceptors it has."""
    return ctx._host


@contextmanager
def fixed_draws(drawn: dict[object, str]) -> Iterator[None]:
    """The block's runs get the times and random numbers of earlier ones with the same `drawn`."""
    token = _fixed_draws.set(drawn)
    try:
        yield
    finally:
        _fixed_draws.reset(token)


def check_not_cut_off(ctx: Context) -> None:
    """Unwind the function of an effect that has timed out, and that Python could not stop."""
    flight = flight_of(ctx._host)
    while flight:
        if flight.is_cut_off:
            raise Halt
        flight = flight.outer


def slots_of(ctx: Context) -> Slots:
    """The names that a node's attempt has given to what it logs."""
    return ctx._slots


def effect_call(
    ctx: Context,
    kind: EffectKind,
    key: str,
    function: Callable[..., Any],
    kwargs: dict[str, Any],
    repeatable: bool,
    returns: Any,
) -> EffectCall:
    """An effect for the caller to perform, whose keyword arguments may have any names."""
    return ctx._call(kind, key, function, (), kwargs, repeatable, returns)


def effect_of_kind(
    ctx: Context,
    kind: EffectKind,
    key: str,
    function: Callable[..., T],
    /,
    *args: Any,
    repeatable: bool = False,
    returns: Any = Any,
    formerly: dict[str, Any] | None = None,
    is_local: bool = False,
    **kwargs: Any,
) -> T:
    """`ctx.effect` for the layers above the engine, which say what kind of effect they make.

    `formerly` are the keyword arguments with which an earlier release made the same call. One
    that `is_local` touches nothing but the workspace.
    """
    call = _call_of_kind(ctx, formerly, kind, key, function, args, kwargs, repeatable, returns)
    call.is_local = is_local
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
    formerly: dict[str, Any] | None = None,
    is_local: bool = False,
    **kwargs: Any,
) -> T:
    """`effect_of_kind` for an async node."""
    call = _call_of_kind(ctx, formerly, kind, key, function, args, kwargs, repeatable, returns)
    call.is_local = is_local
    return await call.aperform()  # type: ignore[no-any-return]


def _call_of_kind(ctx: Context, formerly: dict[str, Any] | None, *call: Any) -> EffectCall:
    effect = ctx._call(*call)
    effect.formerly = formerly
    return effect
