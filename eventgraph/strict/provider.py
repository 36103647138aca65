"""`profile.provider`: all that a graph is given."""

from typing import Any

from eventgraph.engine.durable.context import Context
from eventgraph.models.durable import REQUEST
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.reply import OnDelta, Reply
from eventgraph.models.request import Request
from eventgraph.models.supervisor import Speaker, Supervisor
from eventgraph.strict.attachment import offering, owner_in
from eventgraph.strict.dispatch import Dispatch, Policy
from eventgraph.strict.errors import NotAttached
from eventgraph.strict.hooks import Action, Point, run_hooks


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
            reply = ctx.effect(key, dispatch.send, returns=Reply, **logged)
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
