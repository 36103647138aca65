"""One model call: assemble, before-hooks, dispatch receipt, provider, outcome receipt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from eventgraph.engine.durable.context import Context
from eventgraph.engine.durable.effects import EffectCall
from eventgraph.engine.stepping.outcomes import fault_of
from eventgraph.models.durable import relayed
from eventgraph.models.errors import ModelError
from eventgraph.models.provider import Provider
from eventgraph.models.reply import Reply
from eventgraph.models.request import Request
from eventgraph.models.supervisor import Speaker
from eventgraph.strict.assembly import Demands, assemble
from eventgraph.strict.errors import NotAttached
from eventgraph.strict.hooks import Action, Hook, run_hooks
from eventgraph.strict.lanes import HOST_LANE, Lane, turn_of
from eventgraph.strict.receipts import DISPATCH, OUTCOME, UNSENT, Outcome
from eventgraph.strict.stored import digest_of, to_wire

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
