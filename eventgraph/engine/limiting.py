"""How a run keeps to its log's shared limits.

A node's attempt asks for its place once it has a slot, and is held back from the driver until it is
admitted. So it waits on no OS thread, and its time-out has not begun. An effect asks once it is
known not to be recorded, and before its start is logged, so a crash leaves no waiter in doubt.

Only a call that really has to wait logs that in its thread, with two extension events.
"""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from copy import copy
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from eventgraph.core import events as ev
from eventgraph.core.admission import ADMITTED, WAITING, QueueTicket, Target
from eventgraph.core.codec.wire import TAG, Wire
from eventgraph.core.errors import LimitExceeded
from eventgraph.core.status import Status
from eventgraph.engine.host import TaskHost, current_flight, halt
from eventgraph.engine.outcomes import STOPPED, Halted, Outcome
from eventgraph.engine.scheduler import Job, Scheduler
from eventgraph.log.clock import monotonic
from eventgraph.log.journal import Journal
from eventgraph.log.shared_limits import LimitPlace, SharedLimits, inside
from eventgraph.log.workflows import step_names

_LOOK_S = 0.1
"""How often an effect that waits looks whether its task must stop."""
_BYTES_PER_TOKEN = 4
_MEDIA_TOKENS = 1000


class LimitedRun(Protocol):
    """What the limits need from a run."""

    journal: Journal
    limits: SharedLimits
    is_stopping: bool

    @property
    def gives_way(self) -> bool: ...


class LimitedAttempt(TaskHost, Job, Protocol):
    """What the limits need from an attempt, and keep on it."""

    deadline: float
    is_over: bool
    interrupt: Callable[[], object] | None
    place: LimitPlace | None
    places: tuple[LimitPlace, ...]
    effect_places: dict[LimitPlace, str]
    """Those of its effects that may call others, each with the effect's name."""

    @property
    def run(self) -> LimitedRun: ...
    def node_names(self) -> list[str]: ...
    def outcome_of(self, error: BaseException) -> Outcome: ...


A = TypeVar("A", bound=LimitedAttempt)


class _Wait:
    """A place, and what its thread has been told of it."""

    def __init__(
        self, attempt: LimitedAttempt, place: LimitPlace, slot: str = "", key: str = ""
    ) -> None:
        self.place, self._attempt, self._slot, self._key = place, attempt, slot, key
        self._began, self._is_shown = monotonic(), False

    def is_over(self) -> bool:
        """Whether it is admitted. Call it with the journal held, since it logs a real wait."""
        place, journal = self.place, self._attempt.run.journal
        if place.error:  # As if a commit had failed, so that a worker takes the thread again.
            journal.broken = journal.broken or copy(place.error)
            raise journal.broken from place.error
        is_admitted = place.is_admitted
        if place.blockers and not self._is_shown:
            self._is_shown = True
            self._record(WAITING, {"limits": place.blockers, "key": self._key})
        if is_admitted and self._is_shown:
            self._record(
                ADMITTED, {"key": self._key, "us": round((monotonic() - self._began) * 1e6)}
            )
        return is_admitted

    def deadlock(self) -> LimitExceeded:
        names = ", ".join(map(repr, self.place.blockers))
        error = LimitExceeded(
            f"This call would wait for ever for the shared limit {names}, whose holders wait for a "
            "limit that is held around this call. It has not begun, so a `Retry` of the node or "
            "`recover` makes it. To prevent this, nest the limits in one order, or merge them."
        )
        error.retryable = True
        return error

    def _record(self, namespace: str, data: dict[str, Any]) -> None:
        event = ev.Extension(namespace, data | {"slot": self._slot}, *self._attempt.address)
        self._attempt.run.journal.record(event)


class NodeGate(Generic[A]):
    """Stands between a run's scheduler and its driver."""

    def __init__(
        self, limits: SharedLimits, scheduler: Scheduler[A], wake: Callable[[], None]
    ) -> None:
        self._limits, self._scheduler, self._wake = limits, scheduler, wake
        self._waits: dict[A, _Wait] = {}
        self._admitted: list[A] = []

    def let_through(self, attempts: list[A]) -> list[A]:
        """Of these and of those that were held back, the attempts to start now."""
        free = [attempt for attempt in attempts if not self._holds_back(attempt)]
        if self._admitted:
            admitted, self._admitted = self._admitted, []
            for attempt in admitted:
                if attempt.is_over:  # Its subgraph has just timed out.
                    self._end(attempt, STOPPED)
                else:
                    self._scheduler.set_deadline(attempt, attempt.begin(monotonic()))
            return [attempt for attempt in admitted if not attempt.is_over] + free
        return free

    def advance(self) -> None:
        """Take in the news. Call it with the journal held, before the scheduler advances."""
        if self._admitted and self._admitted[0].run.is_stopping:
            while self._admitted:
                self._end(self._admitted.pop(), STOPPED)
        for attempt, wait in list(self._waits.items()):
            if attempt.is_cancelled:
                self._end(attempt, STOPPED)
            elif wait.is_over():
                self._admitted.append(attempt)
            elif wait.place.is_deadlocked:
                self._end(attempt, attempt.outcome_of(wait.deadlock()))
            elif wait.place.blockers and attempt.run.gives_way:
                self._end(attempt, Halted(Status.SAFE_POINT))
            else:
                continue
            del self._waits[attempt]

    def close(self) -> None:
        for attempt in *self._waits, *self._admitted:
            self._leave(attempt)

    def _leave(self, attempt: A) -> None:
        if attempt.place:
            self._limits.leave(attempt.place)

    def _end(self, attempt: A, outcome: Outcome) -> None:
        self._leave(attempt)
        self._scheduler.finish(attempt, outcome)

    def _holds_back(self, attempt: A) -> bool:
        if not (limits := self._limits.covering("nodes", attempt.node_names)):
            return False
        attempt.interrupt = self._wake
        attempt.place = place = LimitPlace(_ticket(attempt, limits, inside.get() or ()), self._wake)
        attempt.deadline = attempt.expiry
        self._scheduler.set_deadline(attempt, attempt.expiry)
        self._waits[attempt] = _Wait(attempt, place)
        self._limits.join(place)
        return True


def _ticket(
    attempt: LimitedAttempt, limits: list[str], within: tuple[LimitPlace, ...], tokens: int = 0
) -> QueueTicket:
    return QueueTicket("", attempt.run.journal.id, limits, [place.id for place in within], tokens)


class _LimitedCall(NamedTuple):
    """What the limits need to know of an effect."""

    kind: ev.EffectKind
    key: str
    slot: str
    arguments: Wire

    @property
    def target(self) -> Target:
        return "models" if self.kind == "model" else "tools" if self.kind == "tool" else "steps"

    @property
    def name(self) -> str:
        if self.kind == "model":
            return str(self._request.get("model") or "")
        return step_names(self.key)[-1]

    @property
    def tokens(self) -> int:
        """A guess from the size of a model's request, and the longest reply that it allows."""
        if self.kind != "model":
            return 0
        reply = (self._request.get("settings") or {}).get("max_tokens")
        return _tokens_in(self._request) + (reply if type(reply) is int else 0)

    @property
    def _request(self) -> dict[str, Any]:
        request = self.arguments["kwargs"].get("model_request")
        return request if type(request) is dict else {}


def _tokens_in(data: Wire) -> int:
    def size(data: Wire) -> int:
        if type(data) is dict:
            is_media = data.get(TAG) == "bytes"
            return _MEDIA_TOKENS * _BYTES_PER_TOKEN if is_media else size(list(data.values()))
        return sum(map(size, data)) if type(data) is list else len(str(data))

    return size(data) // _BYTES_PER_TOKEN + 1


class EffectGate:
    """One effect's place. Its function runs inside `passed` or `apassed`."""

    def __init__(self, attempt: LimitedAttempt, call: _LimitedCall, limits: list[str]) -> None:
        self._attempt, self._call, self._limits = attempt, call, limits

    @contextmanager
    def passed(self) -> Iterator[None]:
        news = threading.Event()
        with self._queued(news.set) as wait:
            while not self._is_over(wait):
                self._attempt.flush()
                news.wait(_LOOK_S)
                news.clear()
            yield

    @asynccontextmanager
    async def apassed(self, flush: Callable[[], Any]) -> AsyncIterator[None]:
        import asyncio  # It is slow to import.

        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def tell() -> None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(news.set)

        with self._queued(tell) as wait:
            while not self._is_over(wait):
                await flush()
                timer = loop.call_later(_LOOK_S, news.set)
                await news.wait()
                timer.cancel()
                news.clear()
            yield

    @contextmanager
    def _queued(self, on_news: Callable[[], object]) -> Iterator[_Wait]:
        attempt, call, around = self._attempt, self._call, inside.get()
        within = self._likely_around() if around is None else around
        place = LimitPlace(_ticket(attempt, self._limits, within, call.tokens), on_news)
        if around is not None and call.kind != "model":
            attempt.effect_places[place] = call.name
        token = inside.set((place, *within))
        try:
            attempt.run.limits.join(place)
            yield _Wait(attempt, place, call.slot, call.key)
        finally:
            attempt.run.limits.leave(place)
            attempt.effect_places.pop(place, None)
            with suppress(ValueError):  # A coroutine that is collected ends in another context.
                inside.reset(token)

    def _likely_around(self) -> tuple[LimitPlace, ...]:
        """An OS thread that the task started has no context. Any other effect may wait for it."""
        held = reversed(self._attempt.effect_places.copy().items())
        effects = (place for place, name in held if place.is_admitted and name != self._call.name)
        return *effects, *self._attempt.places

    def _is_over(self, wait: _Wait) -> bool:
        attempt = self._attempt
        with attempt.recording(new_work=True):
            if wait.is_over():
                return True
            if wait.place.is_deadlocked:
                raise wait.deadlock()
            if wait.place.blockers and attempt.run.gives_way and not current_flight.get():
                halt(attempt, Halted(Status.SAFE_POINT))
        return False


def effect_gate(
    attempt: LimitedAttempt, kind: ev.EffectKind, key: str, slot: str, arguments: Wire
) -> EffectGate | None:
    """None if no limit covers the effect."""
    call = _LimitedCall(kind, key, slot, arguments)
    limits = attempt.run.limits.covering(call.target, lambda: [call.name])
    return EffectGate(attempt, call, limits) if limits else None
