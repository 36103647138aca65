"""A profile's hold on one engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeGuard

from eventgraph.engine.durable.context import Context
from eventgraph.engine.durable.effects import EffectCall
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.log import Log
from eventgraph.strict.checks import check_name
from eventgraph.strict.dispatch import Dispatch, Policy
from eventgraph.strict.lanes import Lane
from eventgraph.strict.stepper import Step, Stepper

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
