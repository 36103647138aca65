"""Effects: calls that are logged, and replayed in place of being made again."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from inspect import iscoroutine
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.channels import resolve
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import FieldsShape, RecordShape
from eventgraph.core.codec.shapes import LiteralShape, Shape, UnionShape, is_text
from eventgraph.core.codec.untyped import SHOWN, plain
from eventgraph.core.codec.wire import (
    REDACTED,
    Mismatch,
    Reading,
    Wire,
    equivalent,
    stands_for,
    to_json,
)
from eventgraph.core.errors import EffectChanged, InDoubt, InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.core.state import QUESTION, RETRY, SLEEP, Effect, Task, Thread, effect_slot, is_held
from eventgraph.core.status import Status
from eventgraph.engine.borrowing import Borrowing, borrowable
from eventgraph.engine.outcomes import STOPPED, Halt, Halted, fault_of
from eventgraph.engine.policy import ForkPolicy, PlannedCall, Treatment
from eventgraph.engine.questions import ask, refusal, shown
from eventgraph.log.forks import digest_of, idempotency_token

if TYPE_CHECKING:
    from eventgraph.engine.context import Context
    from eventgraph.engine.options import Interceptor
    from eventgraph.engine.run import Run
    from eventgraph.engine.tasks import Attempt


# Effects: calls that are logged, and replayed in place of being made again.


_running: ContextVar["EffectCall | None"] = ContextVar("effect", default=None)


class EffectCall:
    """One occurrence of an effect. An interceptor may read it, or `supply` its result."""

    def __init__(
        self,
        context: "Context",
        kind: ev.EffectKind,
        key: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        repeatable: bool,
        returns: Any,
    ) -> None:
        if not (is_text(key) and callable(function)):
            raise InvalidArgument(
                "An effect takes a key (text), then a function and its arguments."
            )
        self.context = context
        self._attempt: Attempt = context._attempt
        shown(self._attempt, key, "key of an effect")
        self.key, self.occurrence = nesting(context) + key, 0
        self.kind, self.repeatable = kind, repeatable
        visit = self._attempt.task.visit
        committed = visit.frame.channels
        lists = borrowable(visit.reader, committed)
        call = {"args": list(args), "kwargs": kwargs}
        subject = f"call of effect {key!r}"
        self._stored = shown(self._attempt, call, subject, Borrowing(lists) if lists else SHOWN)
        self.arguments: Wire = resolve(self._stored, committed)
        """`{"args": [...], "kwargs": {...}}`, as stored data."""
        self.has_result = False
        self.result: Any = None
        self._name, self._shape = key, shape_of(returns)
        self._is_reused = self._is_allowed = self._is_answer = False

    @property
    def task(self) -> ev.Address:
        """The node, Send and scope of the task that calls, as its events give them."""
        return self._attempt.task.address

    @property
    def usage(self) -> Usage:
        """What the run has used so far."""
        return self._attempt.run.journal.thread.usage

    @property
    def spends_tokens(self) -> bool:
        """Whether its result's class has a `usage` field, whose `Usage` the run then counts."""
        return isinstance(self._shape, RecordShape) and "usage" in self._shape.fields

    def supply(self, result: Any) -> None:
        """Give the result. If that happens before the function is called, it is not called."""
        self.result, self.has_result = result, True

    def reuse(self, stored: Wire, *, lax: bool = False) -> None:
        """`supply` stored data, as the declared type. Its tokens do not count as spent.

        With `lax` it may be a person's JSON spelling of that type.
        """
        self.supply(self._rebuilt(stored, lax=lax))
        self._is_reused = True

    def pause(self, status: Status) -> NoReturn:
        """Do not begin. The thread pauses with `status`, and the task runs again on `resume`."""
        self._attempt.halted = Halted(status)
        raise Halt

    @property
    def must_read_sources(self) -> bool:
        policy = self._attempt.run.policy
        return policy is not None and policy.must_read(self.key, repeatable=self.repeatable)

    def read_sources(self) -> None:
        """In a fork, read what its sources did. It blocks, and comes before `logged`."""
        if policy := self._attempt.run.policy:
            policy.read(self.key, repeatable=self.repeatable)

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Around the call. If `has_result` is set on entry, there is nothing to call."""
        with self._attempt.recording(new_work=True) as task:
            self.key = self._key_as_stored(task)
            self.occurrence = self.context._occurrences[self.key]
            self.context._occurrences[self.key] += 1
            if earlier := task.effects.get(self._slot):
                self._recall(task, earlier)
            is_recalled = self.has_result
            if not is_recalled and (task.questions or self._attempt.run.policy):
                self._follow_policy(task)
        if is_recalled:
            yield
            return
        with ExitStack() as interceptors:
            for intercept in self._attempt.run.options.interceptors:
                interceptors.enter_context(intercept(self))
            run = self._attempt.run
            with self._attempt.recording(new_work=True):
                if run.is_closing and not _enclosing(self.context):
                    self.pause(Status.CANCELLED)
                precedents = self._attempt.run.journal.thread.precedents
                op, stored = precedents.shorten(self.key, self._stored)
                self._record(
                    ev.EffectStarted,
                    arguments=stored,
                    op=op,
                    repeatable=self.repeatable,
                    supplied=self.has_result,
                    kind=self.kind,
                )
                run.effects_running += 1
            try:
                yield
                self._complete(settled=self._is_answer)
            finally:
                with run.journal.lock:
                    run.effects_running -= 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the function itself. Anything but an error or a pause leaves it in doubt."""
        token = _running.set(self)
        try:
            yield
        except (Exception, Halt) as error:
            if isinstance(error, InDoubt) and not self.repeatable:
                with self._attempt.recording(new_work=False) as task:
                    self._settle(task, task.effects[self._slot], fault_of(error).message)
            elif isinstance(error, Exception):
                self._fail(fault_of(error))
            elif self._attempt.halted not in (None, STOPPED):
                self._fail(ev.Fault("Interrupt", "it paused the thread"))
            raise
        finally:
            with suppress(ValueError):  # A coroutine that is collected ends in another context.
                _running.reset(token)

    @property
    def _slot(self) -> str:
        return effect_slot(self.key, self.occurrence)

    def _key_as_stored(self, task: Task) -> str:
        """An effect whose key had a secret redacted from it must still be found."""
        context = self.context
        if context._redacted_keys is None:
            context._redacted_keys = [e.key for e in task.effects.values() if REDACTED in e.key]
        for key in context._redacted_keys:
            own, its = (effect_slot(k, context._occurrences[k]) for k in (self.key, key))
            if own not in task.effects and its in task.effects and stands_for(key, self.key):
                return key
        return self.key

    def _recall(self, task: Task, earlier: Effect) -> None:
        self._is_allowed = earlier.allowed and equivalent(earlier.arguments, self.arguments)
        if earlier.in_flight and not self.repeatable and self._held_question(task) is None:
            self._settle(task, earlier)
            self._is_allowed = equivalent(earlier.arguments, self.arguments)
        if earlier.completed is None:
            return
        if equivalent(earlier.arguments, self.arguments):
            self.supply(self._rebuilt(earlier.completed.result))
        elif not self.repeatable:
            raise EffectChanged(
                f"Effect {self.key!r} has run with {_brief(earlier.arguments)}, and is now called "
                f"with {_brief(self.arguments)}. Take clocks and random values from a repeatable "
                "effect, and give concurrent effects keys of their own; "
                f"or run it again with recover(fresh=[{self.key!r}]).",
                node=self.context.node,
                key=self.key,
            )

    def _settle(self, task: Task, earlier: Effect, reason: str = "") -> None:
        """Ask what became of an effect in doubt, or take the answer."""
        question = {
            "effect": self.key,
            "arguments": earlier.arguments,
            "question": 'This effect began, and may or may not have happened. Answer "retry" to '
            'run it again, or {"result": value} if it did happen.',
        }
        if reason:
            question["reason"] = reason
        asked = task.questions.get(self._slot)  # A later attempt does not know the reason.
        wire = asked.value if asked else question
        answer = ask(self._attempt, task, self._slot, wire, _settlement(self._shape))
        if answer != RETRY:
            self.supply(answer["result"])
            self._complete(settled=True)

    def _follow_policy(self, task: Task) -> None:
        """Supply a recorded result or a stub, hold the call, or leave it to run."""
        if held := self._held_question(task):  # The answer holds, whoever runs the thread now.
            self._hold(task, held["reason"])
        elif policy := self._attempt.run.policy:
            self._decide(task, policy)

    def _decide(self, task: Task, policy: ForkPolicy) -> None:
        has_asked = any(is_nested(slot, [self._slot]) for slot in task.questions)
        token = _token(self._attempt.run.journal.thread, task, self._slot)
        # One that is safe to repeat only by its idempotency key would act under the fork's new key.
        is_safe = self.repeatable and not (
            policy.is_experiment and token.encode() in to_json(self.arguments)
        )
        decision = policy.decide(
            PlannedCall(
                self.key,
                self.occurrence,
                digest_of(self.key, self.arguments, token),
                is_safe,
                self.task,
                task.position,
                self.kind == "model",
                has_asked,
            )
        )
        if decision.treatment in (Treatment.RECORDED, Treatment.STUBBED):
            is_stub = decision.treatment is Treatment.STUBBED
            try:
                self.supply(self._shape.decode(decision.result, Reading(lax=is_stub)))
                self._is_reused = True
            except Mismatch as mismatch:
                if is_stub:
                    subject = f"The stub of effect {self.key!r} (fork again with another)"
                    raise refusal(self._attempt, mismatch, subject) from None
                decision = policy.without_result(repeatable=is_safe)
        if decision.treatment is Treatment.HELD and not self._is_allowed:
            self._hold(task, decision.reason)

    def _held_question(self, task: Task) -> Wire:
        asked = task.questions.get(self._slot)
        return asked.value if asked and is_held(asked.value) else None

    def _hold(self, task: Task, reason: str) -> None:
        """Ask whether to run an effect that has not begun, or take the answer."""
        question = {
            "effect": self.key,
            "arguments": self.arguments,
            "held": True,
            "reason": reason,
            "question": 'This effect has not run. Answer "retry" to run it for real, or '
            '{"result": value} to go on as if it had given that.',
        }
        answer = ask(self._attempt, task, self._slot, question, _settlement(self._shape))
        if answer != RETRY:
            self.supply(answer["result"])
            self._is_reused = self._is_answer = True

    def _complete(self, *, settled: bool) -> None:
        if iscoroutine(self.result):
            self.result.close()
            error = InvalidArgument(f"Effect {self.key!r} is async. Use `await ctx.aeffect(...)`.")
            self._fail(fault_of(error))
            raise error
        # It has happened, so if its result is refused it is not logged as failed, but in doubt.
        wire = shown(self._attempt, self.result, f"result of effect {self.key!r}", self._shape)
        usage = getattr(self.result, "usage", None)
        usage = usage if isinstance(usage, Usage) and not self._is_reused else None
        if usage is not None and (accumulator := self._attempt.run.options.usage):
            accumulator.add(usage)
        with self._attempt.recording(new_work=False):
            self._record(ev.EffectCompleted, result=wire, usage=usage, settled=settled)
        self.result = self._rebuilt(wire)  # Exactly what a replay will give.

    def _fail(self, fault: ev.Fault) -> None:
        with self._attempt.recording(new_work=False):
            self._record(ev.EffectFailed, error=fault)

    def _rebuilt(self, wire: Wire, *, lax: bool = False) -> Any:
        try:
            return self._shape.decode(wire, Reading(lax=lax))
        except Mismatch as mismatch:
            subject = f"The recorded result of effect {self.key!r} (recover's `fresh` discards it)"
            raise refusal(self._attempt, mismatch, subject) from None

    def _record(self, event_type: type[ev.EffectEvent], /, **fields: Any) -> None:
        event = event_type(*self.task, key=self.key, occurrence=self.occurrence, **fields)
        self._attempt.run.journal.record(event)


def _settlement(result: Shape) -> Shape:
    happened = FieldsShape('{"result": value}', frozenset({"result"}))
    happened.fields["result"] = result
    return UnionShape([LiteralShape([(RETRY, RETRY)]), happened])


def _brief(arguments: Wire) -> str:
    call = plain(arguments)
    parts = [*map(repr, call["args"]), *(f"{k}={v!r}" for k, v in call["kwargs"].items())]
    text = ", ".join(parts)
    return f"({text[:200]}{'...' if len(text) > 200 else ''})"


def _enclosing(context: "Context") -> EffectCall | None:
    call = _running.get()
    return call if call and call.context is context else None


def enclosing_run() -> "Run | None":
    """The run of the effect whose function is the caller, if one is."""
    call = _running.get()
    return call._attempt.run if call else None


def enclosing_slot(context: "Context") -> str:
    """The slot of the effect whose function is running."""
    outer = _enclosing(context)
    assert outer is not None
    return outer._slot


def forget(context: "Context", key: str) -> None:
    """Before an attempt first calls the effect `key`, discard what earlier attempts got of it."""
    attempt, key = context._attempt, nesting(context) + key
    with attempt.recording(new_work=True) as task:
        stale = any(effect.completed and effect.key == key for effect in task.effects.values())
        if stale and not context._occurrences[key]:
            attempt.run.journal.record(ev.EffectsDiscarded(*attempt.task.address, keys=[key]))


def nesting(context: "Context") -> str:
    """A prefix for what an effect's function asks or does, which a replay of it will skip."""
    outer = _enclosing(context)
    return f"{outer.key}#{outer.occurrence}/" if outer else ""


def is_nested(slot: str, effects: Collection[str]) -> bool:
    """Whether an effect's or a question's slot lies inside one of these effects' slots."""
    name = slot[1:] if slot.startswith((QUESTION, SLEEP)) else slot.partition(":")[2]
    outers = (outer.partition(":") for outer in effects)
    return any(name.startswith(f"{key}#{occurrence}/") for occurrence, _, key in outers)


def idempotency_key(context: "Context", key: str) -> str:
    attempt, outer = context._attempt, _enclosing(context)
    with attempt.recording(new_work=False) as task:
        if outer and outer._name == key:
            slot = outer._slot
        else:
            key = nesting(context) + key
            slot = effect_slot(key, context._occurrences[key])
        return _token(attempt.run.journal.thread, task, slot)


def _token(thread: Thread, task: Task, slot: str) -> str:
    return idempotency_token((task.effects.get(slot) or thread).seed, task.position, slot)


def discards(
    thread: Thread, scope: int, key: ev.TaskKey, fresh: Collection[str]
) -> Iterator[ev.EffectsDiscarded]:
    """The events that drop the `fresh` results of a task that is about to run again."""
    task = thread.frames[scope].task(*key)
    if task is None or task.result or task.parked:
        return
    if keys := sorted({e.key for e in task.effects.values() if e.completed and e.key in fresh}):
        yield ev.EffectsDiscarded(*key, scope, keys=keys)
    if task.inner is not None:
        for inner, _ in thread.frames[task.inner].in_order():
            yield from discards(thread, task.inner, inner, fresh)


# The token budget, as an interceptor.


class TokenBudget(Struct, frozen=True):
    """Pauses before an effect that spends tokens, once this many are used."""

    tokens: int
    payer: Thread | None = None
    """The thread whose usage counts, if that is one above the thread that spends."""

    @contextmanager
    def __call__(self, call: "EffectCall") -> Iterator[None]:
        if call.spends_tokens:
            spent = (self.payer or call).usage.total_tokens
            if spent is None:
                raise InvalidArgument(
                    "The token budget cannot be kept, because the model's server did not report "
                    "its usage. Recover the thread with `token_budget=None`."
                )
            if spent >= self.tokens:
                call.pause(Status.BUDGET_EXHAUSTED)
        yield


def handed_down(interceptors: Iterable["Interceptor"], parent: Thread) -> list["Interceptor"]:
    """A parent's interceptors for its child. Each budget goes on counting where it was set."""
    return [
        TokenBudget(each.tokens, each.payer or parent) if isinstance(each, TokenBudget) else each
        for each in interceptors
    ]
