"""The task host: all that a node's `Context` needs from whoever runs the node.

A `Context`, its effects, its questions and its child runs know a `TaskHost` and nothing behind it.
The engine's `Attempt` implements it on a thread's journal, and replay's `ReplayHost` on a
recording. A layer above the engine gets a node's host from `context.host_of`.

Whatever a task logs, it logs in this way:

    value = encode(host, data, "record")    # Raises if it cannot be stored.
    with host.recording(new_work=True):     # Raises `Halt` if the task must stop.
        host.record(Extension("shop.note", value, *host.address))
    host.flush()                            # Only if it must be durable before the task goes on.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from msgspec import UNSET

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import SHOWN, type_spec
from eventgraph.core.codec.upgrades import Upgrade, layout, repeats
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, equivalent
from eventgraph.core.errors import EventgraphError
from eventgraph.core.limits import Stored, check_value
from eventgraph.core.state import Question, Task, Thread
from eventgraph.engine.outcomes import ASKED, STOPPED, Errored, Halt, Halted, storable
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.results import StreamEvent, UsageAccumulator
from eventgraph.engine.values import StateReader, update_writes
from eventgraph.graph.builder import Graph
from eventgraph.log.files import FileEdits
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import deadline_after, to_seconds

if TYPE_CHECKING:
    from eventgraph.workspace.recording import Workspace


class TaskFolder(Protocol):
    """A thread's workspace. Call `paths`, `record` and `bring`, which block, outside `recording`.

    Paths are relative to the folder. An effect is known by its idempotency key, as a `token`.
    """

    @property
    def path(self) -> Path: ...

    def paths(self) -> list[str]:
        """The files that are there now and are not ignored, in order."""

    def is_private(self, path: str) -> bool:
        """Whether it is a secret file, or part of a repository's own data or of the log."""

    def moves(self) -> list[tuple[str, str]]:
        """The folder's path, paired with each other one that the thread's history was made in."""

    def expect(self, token: str) -> None:
        """The effect begins, and may change files until its `record`."""

    def record(self, author: ev.FilesChanged) -> None:
        """Log what has changed, in events like `author`. Raises `LimitExceeded`."""

    def changed_by(self, token: str) -> list[str]:
        """The files that changed while the effect was in flight."""

    def can_bring(self, edits: FileEdits) -> bool:
        """Whether each file that a recorded effect changed is here as that effect found it."""

    def bring(self, edits: FileEdits) -> None:
        """Make the changes that a recorded effect made in its own thread's folder."""


class EffectWaits(Protocol):
    """How one effect of an async node waits, so that it never blocks its event loop."""

    async def read_in_turn(self, read: Callable[[], None] | None) -> None:
        """Make a blocking read, if there is one, after those of the attempt's earlier effects."""

    def flush(self) -> Awaitable[None]:
        """Wait until all that is recorded is durable."""

    async def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, repeatable: bool
    ) -> Any:
        """What the effect's function returns, be it sync or async."""

    async def uninterrupted(self, wait: Awaitable[None]) -> None:
        """Wait, and put a cancellation off, which would leave a result that is at hand in doubt."""

    def drop(self) -> None:
        """Cancel the effect, and let the attempt end without it. From any OS thread."""

    async def end(self) -> None:
        """Flush, now that the effect is over, and raise a cancellation that `call` put off."""


class Gate(Protocol):
    """An effect's place under shared limits, which it waits for and holds inside the block."""

    def passed(self) -> AbstractContextManager[None]: ...
    def apassed(
        self, flush: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]: ...


class Parent(NamedTuple):
    """What a child thread takes over from the task that runs it."""

    journal: Journal
    log: Log
    context: Any
    usage: UsageAccumulator | None
    steps_left: int
    is_closing: Callable[[], bool]
    on_cancel: Callable[[Callable[[], object]], None]
    """Takes a function to call if the task is cancelled."""
    show: Callable[[StreamEvent], None] | None
    """Streams an event of a child, if the run's caller asked for those. From any OS thread."""
    workspace: "Workspace | None"
    skipping_children: frozenset[tuple[int, int]]
    """As in `SendChoices`."""


class TaskHost(Protocol):
    """Serves one attempt of one task."""

    address: ev.Address
    folded: Task
    """The task as the fold has it, with the effects and questions of its earlier attempts."""
    thread: Thread
    reader: StateReader
    committed: Channels
    """The channels of the task's graph, as its step found them."""
    interceptors: Sequence[Callable[[Any], AbstractContextManager[object]]]
    """Each is given an `EffectCall`."""
    policy: ForkPolicy | None
    """Decides for the effects of a fork, and of its subagents."""
    workspace: TaskFolder | None
    halted: Halted | Errored | None
    """How the attempt ends whatever its node does, once it must wait, stop or fail."""
    refusal: EventgraphError | None
    """An error that the context raised, and that the run's caller should get as it is."""
    failures: dict[str, Exception]
    """What its effects have raised into the node, by slot."""

    @property
    def is_delegated(self) -> bool:
        """Whether a task of another thread runs this one, and so brings it its mail."""

    @property
    def is_cancelled(self) -> bool:
        """Whether the run is stopping, or the attempt is over."""

    @property
    def ends_in_a_commit(self) -> bool:
        """Whether a flush follows the node's effect at once, with no code of the user's between."""

    def recording(self, *, new_work: bool) -> AbstractContextManager[object]:
        """Hold the thread, for `record`. Raises `Halt` if the attempt may log nothing more.

        An attempt that has been told to stop may log how its work ended, but no `new_work`.
        """

    def record(self, event: ev.Event) -> None:
        """Append an event, which `folded` and `thread` then show. Call it within `recording`."""

    def record_progress(self, value: Any, stored: Wire) -> None:
        """Stream `value` now, and store it soon. Call it within `recording`."""

    def flush(self) -> None:
        """Block until all that is recorded is durable."""

    def begin_effect(self, *, is_nested: bool) -> bool:
        """Count an effect as in flight, or return False if the engine is closing."""

    def end_effect(self) -> None:
        """Undo `begin_effect`."""

    def count_usage(self, usage: ev.Usage) -> None:
        """Tell the run's caller of tokens that an effect has spent."""

    def gate(
        self, kind: ev.EffectKind, key: str, slot: str, arguments: Callable[[], Wire]
    ) -> Gate | None:
        """What an effect that is to run must pass, if a shared limit covers it."""

    def effect_waits(self) -> EffectWaits | None:
        """For one effect of an async node. None if no effect of this host ever waits."""

    def expect_child(self, slot: str, graph: Graph) -> None:
        """Note that the effect in `slot` runs `graph` as a child thread."""

    def expect_writes(self, slot: str, writes: list[ev.Write]) -> None:
        """Note that the question in `slot` comes with these writes, even if it is answered."""

    def collect_mail(self) -> None:
        """Bring in the mail that is held for the thread. Call it within `recording`."""

    def expect_mail(self, slot: str, topic: str) -> None:
        """Note that the task has reached the `receive` in `slot`, even if that has its message."""

    def pause_writes(self, slot: str, writes: list[ev.Write]) -> list[ev.PauseWrite]:
        """The writes as the question in `slot` stores them. Call it within `recording`."""

    def as_parent(self) -> Parent:
        """For an effect's function that runs a child thread."""


class Flight:
    """The time for which one effect's function runs."""

    has_landed = False
    is_cut_off = False
    """It has timed out, so what is left of its function must do no more."""
    is_unwound = False
    """A pause or an error of the engine was raised inside it, so what it returns is no result."""

    def __init__(self, host: TaskHost, call: Any) -> None:
        self.host, self.call, self.outer = host, call, flight_of(host)
        self._once = Lock()

    def land(self) -> None:
        """Stop counting the effect as in flight. A second call does nothing."""
        if self._once.acquire(blocking=False):
            self.has_landed = True
            self.host.end_effect()


current_flight: ContextVar[Flight | None] = ContextVar("effect", default=None)
"""Of the effect whose function the current code is part of."""


def flight_of(host: TaskHost) -> Flight | None:
    """The flight of this attempt that the caller is part of, if there is one."""
    flight = current_flight.get()
    return flight if flight and flight.host is host else None


def halt(host: TaskHost, outcome: Halted | Errored) -> NoReturn:
    """Unwind the node, whose attempt then ends with `outcome`."""
    stick(host, outcome)
    raise Halt


def stick(host: TaskHost, outcome: Halted | Errored) -> None:
    """End the attempt so, even if the node or an effect's function swallows what is raised next.

    An earlier error or question stands, whatever the effects that are still in flight run into.
    """
    if not isinstance(host.halted, Errored) and (host.halted != ASKED or type(outcome) is Errored):
        host.halted = outcome
    flight = flight_of(host) if outcome != STOPPED else None
    while flight:
        flight.is_unwound, flight = True, flight.outer


def is_pausing(host: TaskHost) -> bool:
    """Whether the attempt has its outcome, and only waits for its effects in flight."""
    return host.halted is not None and host.halted != STOPPED and not host.is_cancelled


def may_work(host: TaskHost) -> bool:
    """Whether the caller may begin new work. After a pause, only an effect in flight may."""
    if host.halted is None:
        return True
    flight = flight_of(host)
    return bool(flight and not (flight.has_landed or flight.is_unwound)) and is_pausing(host)


def encode(
    host: TaskHost, value: Any, what: str, shape: Shape = SHOWN, stored_items: Stored | None = None
) -> Wire:
    """A task's value as stored data, by default as one that is only ever shown and compared."""
    try:
        check_value(value, host.reader.program.limits, stored_items)
        return shape.encode(value)
    except Mismatch as mismatch:
        raise refusal_of(host, mismatch, f"The {what}") from None


def encode_update(host: TaskHost, update: Any) -> list[ev.Write]:
    """The writes that come with a question."""
    with _as_refusal(host):
        return update_writes(host.reader, host.address[0], update, host.committed)


@contextmanager
def _as_refusal(host: TaskHost) -> Iterator[None]:
    try:
        yield
    except EventgraphError as error:
        host.refusal = error
        raise


def refusal_of(host: TaskHost, mismatch: Mismatch, subject: str) -> EventgraphError:
    """The error to raise for a value that does not fit. The run's caller gets it unwrapped."""
    node = host.address[0]
    host.refusal = mismatch.error(f"{subject} in node {node!r}", node=node)
    return host.refusal


def why_outdated(asked: Question) -> str | None:
    """An answer holds for what the person saw, so not once an effect before it has changed."""
    if asked.outdated_by is None or asked.timed_out or not asked.answered:
        return None
    return (
        f"Effect {asked.outdated_by!r} has run again since this was asked, and ended differently. "
        "The answer was to what it gave before, so look again."
    )


def ask(
    host: TaskHost,
    slot: str,
    question: Wire,
    shape: Shape,
    timeout: float | timedelta | None = None,
    default: Any = None,
    value: Any = UNSET,
    writes: list[ev.Write] | None = None,
) -> Any:
    """The answer in `slot`, if it is an answer to this question. Otherwise asks, and halts.

    `value` is what `question` was encoded from. Call it within `recording`.
    """
    asked, deadline = host.folded.questions.get(slot), None
    if asked and asked.timed_out and timeout in (0, timedelta(0)):
        return default  # Nobody sees such a question, and one that changes would recur for ever.
    why = why_outdated(asked) if asked else None
    holds = asked and asked.answered and not why
    if asked and holds and (asked.unbound or is_same(asked.value, question, value)):
        # The answer fitted the stored `type_spec`. If its class refuses it, ask again.
        try:
            answer = default if asked.timed_out else _answer(host, slot, shape)
        except Mismatch as mismatch:
            why, deadline = storable(str(mismatch.error("The answer"))), asked.deadline_us
        else:
            if asked.unbound:
                host.record(ev.Reworded(*host.address, slot=slot, question=question))
            return answer
    if host.halted:  # An effect in flight asks when the task runs again: one question at a time.
        halt(host, host.halted)
    timeout_us = None if timeout is None else round(to_seconds("timeout", timeout) * 1e6)
    if deadline is None and timeout is not None:
        deadline = deadline_after("timeout", timeout)
    with _as_refusal(host):
        stored = host.pause_writes(slot, writes) if writes else []
    host.record(
        ev.Asked(
            *host.address,
            slot=slot,
            question=question,
            expects=type_spec(shape),
            refusal=why,
            deadline_us=deadline,
            timeout_us=timeout_us,
            writes=stored,
        )
    )
    halt(host, ASKED)


def is_same(recorded: Wire, wire: Wire, value: Any) -> bool:
    """Whether `value`, which is stored as `wire`, is what was recorded under earlier classes."""
    return equivalent(recorded, wire) or (value is not UNSET and repeats(value, recorded))


def _answer(host: TaskHost, slot: str, shape: Shape) -> Any:
    """The answer as its type now reads it. A default that varies is stored, once it is made."""
    asked = host.folded.questions[slot]
    if asked.is_upgraded:
        upgrade = Upgrade(shape, asked.answer, asked.expects)
        answer = shape.decode(upgrade.wire, Reading())
    else:
        was = None if asked.expects == type_spec(shape) else asked.expects
        upgrade = Upgrade(shape, asked.answer, was, lax=True)
        answer = shape.decode(upgrade.wire if was else asked.answer, Reading(lax=True))
    if upgrade.varying:
        with suppress(Mismatch):  # An answer may hold what no log can, such as a lock.
            whole, returns = shape.encode(answer), layout(shape)
            host.record(
                ev.Upgraded(*host.address, slot=slot, value=whole, returns=returns, answer=True)
            )
    return answer
