"""One model call: assemble, before-hooks, dispatch receipt, provider, outcome receipt."""

import asyncio
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from functools import partial
from inspect import iscoroutine
from typing import Any, Literal, NoReturn, TypeGuard, get_args

from eventgraph.agents.schemas import listed
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.engine.context import Context, effect_of_kind
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.outcomes import fault_of
from eventgraph.engine.pool import ThreadPool
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.log import Log
from eventgraph.models.durable import REQUEST, relayed
from eventgraph.models.messages import Message, OnDelta, Reply, Request, ToolCall
from eventgraph.models.provider import ModelError, Provider, Speaker, Supervisor
from eventgraph.strict.auditing import DISPATCH, OUTCOME, UNSENT, Outcome
from eventgraph.strict.errors import HookBlocked, NotAttached, check_name
from eventgraph.strict.feeds import HOST_LANE, Demands, Lane, assemble, turn_of
from eventgraph.strict.records import ContextEpoch, digest_of, to_wire
from eventgraph.strict.stepper import Step, Stepper

# Hooks: the host's say before and after each model call and each tool.


Point = Literal["before_model", "after_model", "before_tool", "after_tool"]

_POINTS: tuple[Point, ...] = get_args(Point)
_NAMESPACE = "strict.hook"


@dataclass(frozen=True)
class Action:
    """What a hook judges. It gets a copy, so it can change nothing."""

    point: Point
    owner: str | None
    """None on an engine that is not attached, where a tool may run but no model is called."""
    thread: str
    node: str
    epoch: ContextEpoch | None = None
    request: Request | None = None
    """With `epoch`, before a model call: exactly what will be sent."""
    reply: Reply | None = None
    call: ToolCall | None = None
    result: Message | None = None


@dataclass(frozen=True)
class Hook:
    """`function`, sync or async, allows with None or True, and refuses with False or a reason.

    One that is not `mandatory` is an observer: whatever it does, the action goes ahead.
    """

    function: Callable[[Action], object]
    _: KW_ONLY
    on: Point | Collection[Point] = _POINTS
    mandatory: bool = True
    timeout: float = 30.0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InvalidArgument(f"A hook is a function of an Action, not {self.function!r}.")
        timeout = self.timeout
        if not (isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX):
            raise InvalidArgument(f"A hook's timeout is finite and above 0, not {timeout!r}.")
        object.__setattr__(self, "on", listed("on", self.on))
        if not self.on:
            raise InvalidArgument(f"Hook {self.name!r} would never run. Name its points in `on`.")
        for point in self.on:
            if point not in _POINTS:
                raise InvalidArgument(f"{point!r} is no hook point. {suggest(point, _POINTS)}")

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))


def run_hooks(hooks: Sequence[Hook], ctx: Context, action: Action) -> None:
    """In order. Every objection is logged, and the first from a mandatory hook is raised."""
    for hook in hooks:
        if action.point in hook.on and (objection := _objection(hook, deepcopy(action))):
            facts = {"hook": hook.name, "point": action.point}
            ctx.record(_NAMESPACE, facts | {"mandatory": hook.mandatory, "objection": objection})
            if hook.mandatory:
                message = f"At {action.point}, hook {hook.name!r} {objection}"
                raise HookBlocked(message, owner=action.owner, **facts)


def _objection(hook: Hook, action: Action) -> str | None:
    """Why the hook does not allow the action, or None if it does."""
    verdict: Future[object] = Future()

    def ask() -> None:
        try:
            answer = hook.function(action)
            verdict.set_result(asyncio.run(answer) if iscoroutine(answer) else answer)
        except BaseException as error:
            verdict.set_exception(error)

    with closing(ThreadPool()) as pool:  # Closing does not wait for a hook that never returns.
        pool.submit(partial(copy_context().run, ask))
    if not wait([verdict], hook.timeout).done:
        return f"timed out after {hook.timeout:g} s."
    if error := verdict.exception():
        fault = fault_of(error)
        return f"failed with {fault}"
    match answer := verdict.result():
        case None | True:
            return None
        case str(reason) if reason:
            return f"refused: {reason}"
        case False | "":
            return "refused."
    return f"returned {answer!r:.80}, and only None and True allow."


# One model call: assemble, before-hooks, dispatch receipt, provider, outcome receipt.


_LATER_PHASES = ("executor", "responder")


@dataclass(frozen=True, eq=False)
class Policy:
    """What a profile demands of every call."""

    provider: Provider
    """The raw one, with its own retries turned off."""
    demands: Demands
    hooks: Sequence[Hook]


class _Doubt(BaseException):
    """Passes the effect by, which would log an `Exception` as failed and so run again."""

    def __init__(self, cause: BaseException) -> None:
        self.cause = cause


@dataclass
class Dispatch:
    """`send` is the effect's function, and works only inside `receipted`, its interceptor."""

    policy: Policy
    ctx: Context
    presented: Request
    speaker: Speaker | None
    stream: bool
    is_intercepted: bool = False
    is_delegated: bool = False
    _cleared: Request | None = None
    _is_sent: bool = False

    @contextmanager
    def receipted(self, call: EffectCall, open_lane: Callable[[], Lane]) -> Iterator[None]:
        self.is_intercepted = True
        if not call.has_result:
            self._cleared = self._clear(call, open_lane())
        try:
            yield
        except _Doubt as doubt:
            self._close(call, Outcome.NEEDS_RECONCILIATION, error=_text(doubt.cause))
            _reconcile(call, doubt.cause)
        except ModelError as error:
            self._close(call, Outcome.FAILED, error=_text(error))
            raise
        if self._is_sent:
            self._close(call, Outcome.SUCCEEDED, reply=digest_of(to_wire(call.result)))
        else:
            self._record(call, UNSENT)

    def send(self, **_logged: Request) -> Reply:
        if self._cleared is None:
            raise NotAttached("Nothing was sent. Call profile.attach(engine) before running.")
        self._is_sent = True
        try:
            return relayed(self.ctx, self.policy.provider, self._cleared, stream=self.stream)
        except BaseException as error:
            if isinstance(error, ModelError) and not error.maybe_accepted:
                raise
            raise _Doubt(error) from None

    def _clear(self, call: EffectCall, lane: Lane) -> Request:
        """The request, once nothing has blocked it and its receipt is recorded."""
        ctx, policy, history = self.ctx, self.policy, lane.history()
        epoch, request = assemble(lane, history, self.presented, policy.demands)
        # The stepper makes each epoch from the turn that is presented, so the two cannot part.
        turn = self._turn() if lane.name == HOST_LANE else None
        if turn is not None:
            history.check_turn(epoch, turn)
        action = Action("before_model", lane.owner, ctx.thread, ctx.node, epoch, request)
        run_hooks(policy.hooks, ctx, action)
        if turn is not None:
            lane.bind_turn(history, epoch, turn)
        self._record(
            call,
            DISPATCH,
            owner=lane.owner,
            lane=lane.name,
            epoch=epoch.id,
            request_digest=digest_of(to_wire(request)),
            provider=policy.provider.identity,
            model=request.model,
        )
        return request

    def _turn(self) -> str:
        is_later_phase = self.speaker is not None and self.speaker.phase in _LATER_PHASES
        return turn_of(self.presented.messages, is_briefed=is_later_phase or self.is_delegated)

    def _close(self, call: EffectCall, outcome: Outcome, **facts: str) -> None:
        self._record(call, OUTCOME, outcome=outcome.value, **facts)

    def _record(self, call: EffectCall, namespace: str, **facts: str) -> None:
        self.ctx.record(namespace, {"key": call.key, "occurrence": call.occurrence, **facts})


def _reconcile(call: EffectCall, cause: BaseException) -> NoReturn:
    """Ask now what recovery would ask about the effect, unless the run is stopping anyway."""
    if isinstance(cause, Exception):
        with call._attempt.recording(new_work=True) as task:
            call._settle(task, task.effects[call._slot])
    raise cause


def _text(error: BaseException) -> str:
    fault = fault_of(error)
    return str(fault) if isinstance(error, Exception) else "It was stopped."


# A profile's hold on one engine.


Owner = str | Callable[[str], str]
"""A name, or a function from a thread's id to one."""

_dispatch: ContextVar[Dispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class Attachment:
    """The interceptor that takes a profile's model calls through its boundaries."""

    policy: Policy
    log: Log
    ledgers: Ledgers
    owner: Owner
    stepper: Stepper | None

    def __call__(self, call: EffectCall) -> AbstractContextManager[None]:
        dispatch = _dispatch.get()
        # One that is intercepted already has met another attachment, or is running a hook.
        if dispatch and dispatch.policy is self.policy and not dispatch.is_intercepted:
            return dispatch.receipted(call, lambda: self._lane(call, dispatch))
        return nullcontext()

    def owner_of(self, ctx: Context) -> str:
        """A delegated child has the owner of the thread at the top."""
        if not callable(self.owner):
            return self.owner
        threads = self.log._threads
        row = threads.lineage(ctx.thread).row
        owner = self.owner([row, *threads.callers(row)][-1].name)
        check_name(f"The owner of thread {ctx.thread!r}", owner)
        return owner

    def _lane(self, call: EffectCall, dispatch: Dispatch) -> Lane:
        owner = self.owner_of(call.context)
        if not (self.stepper and dispatch.speaker):
            row = self.log._threads.lineage(call.context.thread).row
            dispatch.is_delegated = row.caller is not None
            return Lane(self.ledgers, owner)
        step = Step(self.stepper, self.ledgers, owner, call, dispatch.speaker)
        step.take(self.log, dispatch.presented.messages)
        return step.lane


@contextmanager
def offering(dispatch: Dispatch) -> Iterator[None]:
    """Around the effect that is this dispatch, so that the interceptor knows it."""
    token = _dispatch.set(dispatch)
    try:
        yield
    finally:
        _dispatch.reset(token)


def owner_in(ctx: Context, policy: Policy) -> str | None:
    """None if the run's engine is not attached."""
    for interceptor in ctx._attempt.run.options.interceptors:
        if is_attachment(interceptor, policy):
            return interceptor.owner_of(ctx)
    return None


def is_attachment(interceptor: object, policy: Policy) -> TypeGuard[Attachment]:
    return isinstance(interceptor, Attachment) and interceptor.policy is policy


# `profile.provider`: all that a graph is given.


class ProfileProvider(Supervisor):
    """Hooks that follow an action run outside its effect, so that no replay can skip them."""

    def __init__(self, policy: Policy, speaker: Speaker | None = None) -> None:
        self._policy, self._speaker = policy, speaker
        self.model = policy.provider.model
        self.vets_results = any(hook.mandatory and "after_tool" in hook.on for hook in policy.hooks)

    def prepare(self, request: Request) -> Request:
        return self._policy.provider.prepare(request)

    def complete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        raise NotAttached(
            "Nothing was sent, since a call outside a thread can have no receipt. "
            "In a node, use call_model(ctx, profile.provider, ...)."
        )

    def call(self, ctx: Context, request: Request, *, key: str, stream: bool) -> Reply:
        dispatch = Dispatch(self._policy, ctx, request, self._speaker, stream)
        logged: dict[str, Any] = {REQUEST: request}
        with offering(dispatch):
            reply = effect_of_kind(ctx, "model", key, dispatch.send, returns=Reply, **logged)
        self._pass("after_model", ctx, reply=reply)
        return reply

    def serving(self, speaker: Speaker) -> "ProfileProvider":
        return ProfileProvider(self._policy, speaker)

    def before_tool(self, ctx: Context, call: ToolCall) -> None:
        self._pass("before_tool", ctx, call=call)

    def after_tool(self, ctx: Context, call: ToolCall, result: Message) -> None:
        self._pass("after_tool", ctx, call=call, result=result)

    def _pass(self, point: Point, ctx: Context, **facts: Any) -> None:
        if hooks := self._policy.hooks:
            owner = owner_in(ctx, self._policy)
            run_hooks(hooks, ctx, Action(point, owner, ctx.thread, ctx.node, **facts))
