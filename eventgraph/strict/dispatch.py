"""A model call under a profile: what is checked before it, and what is logged around it.

The graph holds a `ProfileProvider`, which makes the call an effect. The engine holds an
`Attachment`, which intercepts that effect, and without which nothing is sent. A call then goes:

1. The stepper, if there is one, activates an epoch for it.
2. The request is assembled from the active epoch.
3. The `before_model` hooks may block it.
4. A dispatch receipt is stored.
5. The raw provider is asked, once.
6. The outcome is stored. A request that may have been accepted, with no reply, is in doubt.
7. The `after_model` hooks may block the reply.
"""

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

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.limits import listed
from eventgraph.core.showing import bounded
from eventgraph.engine.context import Context, effect_of_kind, host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.outcomes import fault_of
from eventgraph.engine.pool import ThreadPool
from eventgraph.log.access import read_thread
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.log import Log
from eventgraph.models.durable import complete_with_progress, effect_arguments
from eventgraph.models.messages import Message, OnDelta, Reply, Request, ToolCall
from eventgraph.models.provider import (
    ModelError,
    Provider,
    ServerMisconfigured,
    Speaker,
    Supervisor,
)
from eventgraph.strict.auditing import DISPATCH, OUTCOME, UNSENT, Outcome
from eventgraph.strict.epochs import (
    HOST_LANE,
    Lane,
    RequestLimits,
    assemble,
    turn_digest,
)
from eventgraph.strict.errors import HookBlocked, NotAttached, check_name
from eventgraph.strict.records import ContextEpoch, digest_of, to_wire
from eventgraph.strict.stepper import Stepper, StepperCall

# Hooks: the host's say before and after each model call and each tool.


Point = Literal["before_model", "after_model", "before_tool", "after_tool"]

_POINTS: tuple[Point, ...] = get_args(Point)
_NAMESPACE = "strict.hook"


@bounded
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


@bounded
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


def _run_hooks(hooks: Sequence[Hook], ctx: Context, action: Action) -> None:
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


# One model call.


_LATER_PHASES = ("executor", "responder")


@dataclass(frozen=True, eq=False)
class ProfilePolicy:
    """What a profile limits of every call."""

    provider: Provider
    """The raw provider, with its own retries turned off."""
    limits: RequestLimits
    hooks: Sequence[Hook]


class _MaybeAccepted(BaseException):
    """Not an `Exception`, which the effect would log as a failure, and so could run again."""

    def __init__(self, cause: BaseException) -> None:
        self.cause = cause


@dataclass
class ModelDispatch:
    """One model call. `send` is its effect's function, and works only inside `receipted`."""

    policy: ProfilePolicy
    ctx: Context
    presented: Request
    speaker: Speaker | None
    stream: bool
    is_intercepted: bool = False
    is_delegated: bool = False
    _approved: Request | None = None
    _is_sent: bool = False

    @contextmanager
    def receipted(self, call: EffectCall, open_lane: Callable[[], Lane]) -> Iterator[None]:
        self.is_intercepted = True
        if not call.has_result:
            self._approved = self._approve(call, open_lane())
        try:
            yield
        except _MaybeAccepted as doubt:
            self._record_outcome(call, Outcome.NEEDS_RECONCILIATION, error=_error_text(doubt.cause))
            _reconcile(call, doubt.cause)
        except ModelError as error:
            self._record_outcome(call, Outcome.FAILED, error=_error_text(error))
            raise
        if self._is_sent:
            self._record_outcome(call, Outcome.SUCCEEDED, reply=digest_of(to_wire(call.result)))
        else:
            self._record(call, UNSENT)

    def send(self, **_logged: Request) -> Reply:
        if self._approved is None:
            raise NotAttached("Nothing was sent. Call profile.attach(engine) before running.")
        self._is_sent = True
        try:
            return complete_with_progress(
                self.ctx, self.policy.provider, self._approved, stream=self.stream
            )
        except ServerMisconfigured:  # Its reply has come and is logged, so nothing is in doubt.
            raise
        except BaseException as error:
            if isinstance(error, ModelError) and not error.maybe_accepted:
                raise
            raise _MaybeAccepted(error) from None

    def _approve(self, call: EffectCall, lane: Lane) -> Request:
        """The request, once nothing has blocked it and its receipt is recorded."""
        ctx, policy, history = self.ctx, self.policy, lane.history()
        epoch, request = assemble(lane, history, self.presented, policy.limits)
        # The stepper makes each epoch from the turn that is presented, so the two cannot part.
        turn = self._turn() if lane.name == HOST_LANE else None
        if turn is not None:
            history.check_turn(epoch, turn)
        action = Action("before_model", lane.owner, ctx.thread, ctx.node, epoch, request)
        _run_hooks(policy.hooks, ctx, action)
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
        return turn_digest(self.presented.messages, is_briefed=is_later_phase or self.is_delegated)

    def _record_outcome(self, call: EffectCall, outcome: Outcome, **facts: str) -> None:
        self._record(call, OUTCOME, outcome=outcome.value, **facts)

    def _record(self, call: EffectCall, namespace: str, **facts: str) -> None:
        self.ctx.record(namespace, {"key": call.key, "occurrence": call.occurrence, **facts})


def _reconcile(call: EffectCall, cause: BaseException) -> NoReturn:
    """Ask now what recovery would ask about the effect, unless the run is stopping anyway."""
    if isinstance(cause, Exception):
        call.ask_what_happened()
    raise cause


def _error_text(error: BaseException) -> str:
    fault = fault_of(error)
    return str(fault) if isinstance(error, Exception) else "It was stopped."


# The two halves of a profile: its interceptor on an engine, and its provider in a graph.


Owner = str | Callable[[str], str]
"""A name, or a function from a thread's id to one."""

_dispatch: ContextVar[ModelDispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class Attachment:
    """The interceptor that takes a profile's model calls through its boundaries."""

    policy: ProfilePolicy
    log: Log
    ledgers: Ledgers
    owner: Owner
    stepper: Stepper | None

    def __call__(self, call: EffectCall) -> AbstractContextManager[None]:
        dispatch = _dispatch.get()
        # If the dispatch is intercepted already, another attachment has it or a hook is calling.
        if dispatch and dispatch.policy is self.policy and not dispatch.is_intercepted:
            return dispatch.receipted(call, lambda: self._lane(call, dispatch))
        return nullcontext()

    def owner_of(self, ctx: Context) -> str:
        """A delegated child has the owner of the thread at the top."""
        if not callable(self.owner):
            return self.owner
        callers = read_thread(self.log, ctx.thread).callers()
        owner = self.owner(callers[-1].name if callers else ctx.thread)
        check_name(f"The owner of thread {ctx.thread!r}", owner)
        return owner

    def _lane(self, call: EffectCall, dispatch: ModelDispatch) -> Lane:
        owner = self.owner_of(call.context)
        if not (self.stepper and dispatch.speaker):
            row = read_thread(self.log, call.context.thread).row
            dispatch.is_delegated = row.caller is not None
            return Lane(self.ledgers, owner)
        step = StepperCall(self.stepper, self.ledgers, owner, call, dispatch.speaker)
        step.prepare(self.log, dispatch.presented.messages)
        return step.lane


@contextmanager
def _intercepting(dispatch: ModelDispatch) -> Iterator[None]:
    """Tell the attachment that the effect made in this block is this dispatch."""
    token = _dispatch.set(dispatch)
    try:
        yield
    finally:
        _dispatch.reset(token)


def _owner_in(ctx: Context, policy: ProfilePolicy) -> str | None:
    """None if the run's engine is not attached."""
    for interceptor in host_of(ctx).interceptors:
        if is_attachment(interceptor, policy):
            return interceptor.owner_of(ctx)
    return None


def is_attachment(interceptor: object, policy: ProfilePolicy) -> TypeGuard[Attachment]:
    return isinstance(interceptor, Attachment) and interceptor.policy is policy


class ProfileProvider(Supervisor):
    """`profile.provider`, which is all that a graph is given.

    Hooks that follow an action run outside its effect, so that no replay can skip them.
    """

    def __init__(self, policy: ProfilePolicy, speaker: Speaker | None = None) -> None:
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
        dispatch = ModelDispatch(self._policy, ctx, request, self._speaker, stream)
        logged = effect_arguments(self._policy.provider, request)
        with _intercepting(dispatch):
            reply = effect_of_kind(ctx, "model", key, dispatch.send, **logged)
        self._ask_hooks("after_model", ctx, reply=reply)
        return reply

    def serving(self, speaker: Speaker) -> "ProfileProvider":
        return ProfileProvider(self._policy, speaker)

    def before_tool(self, ctx: Context, call: ToolCall) -> None:
        self._ask_hooks("before_tool", ctx, call=call)

    def after_tool(self, ctx: Context, call: ToolCall, result: Message) -> None:
        self._ask_hooks("after_tool", ctx, call=call, result=result)

    def _ask_hooks(self, point: Point, ctx: Context, **facts: Any) -> None:
        if hooks := self._policy.hooks:
            owner = _owner_in(ctx, self._policy)
            _run_hooks(hooks, ctx, Action(point, owner, ctx.thread, ctx.node, **facts))
