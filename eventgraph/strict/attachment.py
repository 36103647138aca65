"""A profile's hold on one engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeGuard

from eventgraph.agents.model import Model
from eventgraph.engine.context import Context
from eventgraph.engine.effects import EffectCall
from eventgraph.graph.program import Program, Subgraph
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.log import Log
from eventgraph.strict.dispatch import Dispatch, Policy
from eventgraph.strict.lanes import Lane
from eventgraph.strict.stepper import Stepper, step
from eventgraph.strict.stored import check_name

_dispatch: ContextVar[Dispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class Attachment:
    """The interceptor that takes a profile's model calls through its boundaries."""

    policy: Policy
    log: Log
    ledgers: Ledgers
    owner: str | Callable[[str], str]
    stepper: Stepper | None

    def __call__(self, call: EffectCall) -> AbstractContextManager[None]:
        dispatch = _dispatch.get()
        if dispatch and dispatch.policy is self.policy and not call.has_result:
            return dispatch.receipted(call, self._lane(dispatch))
        return nullcontext()

    def owner_of(self, ctx: Context) -> str:
        owner = self.owner(ctx.thread) if callable(self.owner) else self.owner
        check_name(f"The owner of thread {ctx.thread!r}", owner)
        return owner

    def _lane(self, dispatch: Dispatch) -> Lane:
        ctx, speaker, owner = dispatch.ctx, dispatch.speaker, self.owner_of(dispatch.ctx)
        if self.stepper and speaker:
            messages = dispatch.presented.messages
            return step(self.stepper, self.log, self.ledgers, owner, ctx, speaker, messages)
        return Lane(self.ledgers, owner)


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


def built_in_models(program: Program) -> Iterator[tuple[str, Model]]:
    """Each built-in node at any depth, with its model."""
    for name, node in program.nodes.items():
        if isinstance(node.body, Subgraph):
            yield from built_in_models(node.body.program)
        else:
            holder = getattr(node.body.call, "__self__", node.body.call)
            if isinstance(model := getattr(holder, "model", None), Model):
                yield name, model
