"""The model step: one reply, through its middleware. `ModelNode` is that step for any graph.

From the outside in, the chain is: the repeat guard, the cutting of results, compaction, the typed
answer, the user's middleware, and the durable call. So the user's sees every call that is made.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from eventgraph.agents.answers import TypedAnswer
from eventgraph.agents.conversation import SendableCache, with_results_first
from eventgraph.agents.middleware import (
    AgentContext,
    Middleware,
    ModelStep,
    State,
    checked_middleware,
    may_suspend,
    model_chain,
    without_loop,
    wraps_models,
)
from eventgraph.agents.notes import logged_finding, tasks_abreast
from eventgraph.agents.safeguards import CallLimit, Fallback, RepeatGuard
from eventgraph.agents.shortening import Compactor, ResultCutter, result_chars_for
from eventgraph.agents.tools import by_name
from eventgraph.core.codec.constants import Constant
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.showing import bounded
from eventgraph.engine.context import Context, host_of
from eventgraph.graph.builder import Command, DeclaredNode, Replace
from eventgraph.graph.schema import can_take
from eventgraph.models.durable import acall_model, call_model_aside
from eventgraph.models.messages import Message, Reply, Request, ToolSpec, is_cut_off
from eventgraph.models.naming import as_provider
from eventgraph.models.provider import Phase, Provider, Speaker, Supervisor

Instructions = str | Callable[[Any, Context], str | Awaitable[str]]


@dataclass(frozen=True)
class Model:
    """A model with its instructions, as the nodes of an agent call it."""

    provider: Provider
    instructions: Instructions
    name: str = ""
    """Empty means the provider's."""
    phase: Phase = ""
    schema: dict[str, Any] | None = None
    """The JSON schema of its replies, for a server that can hold a model to one."""
    is_correction: bool = False
    """With `instructions` and `phase`, what a `Supervisor` is told of the node that calls."""

    def __post_init__(self) -> None:
        if isinstance(self.instructions, str):
            return
        if not (callable(self.instructions) and can_take(self.instructions, 2)):
            raise InvalidArgument(
                "`instructions` is text or a function of (state, ctx), not "
                f"{self.instructions!r:.80}."
            )
        if isinstance(self.provider, Supervisor):
            raise InvalidArgument(
                "A profile takes no system text from a graph's state, so its agent's "
                "`instructions` cannot be a function. Give text, and have the host add artifacts."
            )

    async def reply(self, ctx: Context, messages: Iterable[Message]) -> Message:
        """One call, with no tools and no middleware."""
        return (await self.ask(await self.step(ctx, {}, list(messages)))).message

    async def step(
        self, ctx: Context, state: State, messages: list[Message], tools: Sequence[ToolSpec] = ()
    ) -> ModelStep:
        given = self.instructions
        text: object = given if isinstance(given, str) else given(state, ctx)
        if isawaitable(text):
            text = await text
        if not isinstance(text, str):
            raise InvalidArgument(f"The function `instructions` gave {text!r:.80}, not text.")
        return ModelStep(
            ctx, state, self.provider, text, messages, tools, model=self.name, schema=self.schema
        )

    async def ask(self, step: ModelStep, messages: list[Message] | None = None) -> Reply:
        """The durable call. `messages` are sent in place of the step's."""
        system = [Message("system", step.instructions)] if step.instructions else []
        said = (*system, *(step.messages if messages is None else messages))
        request = Request(said, step.tools, step.settings, step.model, step.schema)
        provider = step.provider
        if isinstance(provider, Supervisor):
            is_correction = self.is_correction or step.purpose == "correction"
            provider = provider.serving(Speaker(step.instructions, self.phase, is_correction))
        key, stream = ("summary", False) if step.purpose == "summary" else ("model", True)
        if may_suspend(step.ctx):
            reply = await acall_model(step.ctx, provider, request, key=key, stream=stream)
        else:
            reply = call_model_aside(step.ctx, provider, request, key=key, stream=stream)
        step.replies.append(reply)
        # A reply from an older log, or one that a person supplied, may lack the mark.
        if is_cut_off(reply) and not reply.message.tool_calls:
            return replace(reply, message=replace(reply.message, partial=True))
        return reply


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What decides the middleware of a model step, and of its tool step."""

    channel: str = "messages"
    output: Any = None
    compact_at: int | None = None
    max_result_chars: int | None = None
    middleware: Sequence[Middleware] = ()
    max_replies: int | None = None
    asks_about_repeats: bool = True
    """If not, a model that keeps repeating its calls fails its node."""

    def chain(self, provider: Provider | None) -> list[Middleware]:
        chain: list[Middleware] = [RepeatGuard(self.channel, self.asks_about_repeats)]
        if self.max_replies:
            chain.append(CallLimit(self.max_replies))
        chars = result_chars_for(self.compact_at)
        if not isinstance(provider, Supervisor):
            limit = self.max_result_chars
            chain.append(ResultCutter(self.channel, chars if limit is None else limit))
        elif self.compact_at or self.max_result_chars:
            raise InvalidArgument(
                "A profile sends its epoch and trims nothing, so `compact_at` and "
                "`max_result_chars` cannot serve it. Have the host append a summary, and "
                "activate an epoch that starts there."
            )
        if self.compact_at:
            chain.append(Compactor(self.channel, self.compact_at))
        if self.output is not None:
            chain.append(TypedAnswer(self.channel, self.output))
        return [*chain, *self.middleware]


class Replier:
    """The model step: one reply, with whatever its middleware writes."""

    def __init__(self, model: Model, specs: Iterable[ToolSpec], options: LoopOptions) -> None:
        self._model, self._specs, self._channel = model, tuple(specs), options.channel
        self._chain = model_chain(options.chain(model.provider), self._ask)
        self._constant = Constant(self._specs)
        has_hooks = any(map(wraps_models, options.middleware)) or callable(model.instructions)
        self.is_quiet = not (has_hooks or isinstance(model.provider, Supervisor))
        """Whether no hook of the user's comes before or after the call."""
        self._is_typed = options.output is not None
        fallbacks = (each for each in options.middleware if isinstance(each, Fallback))
        self.providers = [model.provider, *(p for each in fallbacks for p in each.providers)]

    def blocking(
        self, node: Callable[[State, Context], Coroutine[Any, Any, Command]]
    ) -> Callable[[State, Context], Command] | None:
        """The node that calls `reply` as a sync one, if it has no use for an event loop."""
        acomplete = getattr(self._model.provider.acomplete, "__func__", None)
        if not (self.is_quiet and acomplete is Provider.acomplete):
            return None
        return lambda state, ctx: without_loop(node(state, AgentContext(ctx, is_on_loop=False)))

    async def reply(self, state: State, ctx: Context) -> list[tuple[str, Any]]:
        messages = with_results_first(stored := state[self._channel])
        step = await self._model.step(ctx, state, messages, self._specs)
        # Only a task that is alone may replace the channel. Any request is in order as it is.
        if messages is not stored and await logged_finding(
            ctx, "message between a call and its result", "moved" * (tasks_abreast(ctx) == 1)
        ):
            step.writes.append((self._channel, Replace(messages)))
        reply = await self._chain(step)
        return joined_writes([*step.writes, (self._channel, [reply.message])], self._channel)

    async def _ask(self, step: ModelStep) -> Reply:
        messages = step.messages if isinstance(step.messages, list) else list(step.messages)
        sendable = host_of(step.ctx).reader.derived.setdefault(self._channel, SendableCache())
        reply = await self._model.ask(step, sendable.of(messages))
        is_answer = self._is_typed and not reply.message.tool_calls
        if (is_answer or step.purpose == "summary") and not may_suspend(step.ctx):
            host_of(step.ctx).flush()  # The type's own checks come next, or the provider's code.
        if step.tools is self._specs or not reply.message.tool_calls:
            return reply
        withheld = {spec.name for spec in self._specs} - {spec.name for spec in step.tools}
        calls = [
            replace(call, error=f"The tool {call.name!r} is not available now.")
            if call.name in withheld
            else call
            for call in reply.message.tool_calls
        ]
        return replace(reply, message=replace(reply.message, tool_calls=calls))


def joined_writes(writes: list[tuple[str, Any]], channel: str) -> list[tuple[str, Any]]:
    """The writes, with all those to the conversation as one, which comes first."""
    messages: list[Any] = []
    replaces = False
    for value in (value for name, value in writes if name == channel):
        if type(value) is Replace:
            messages, replaces = list(value.value), True
        else:
            messages += value if isinstance(value, list) else [value]
    others = (write for write in writes if write[0] != channel)
    return [(channel, Replace(messages) if replaces else messages), *others]


@bounded
class ModelNode(DeclaredNode):
    """A node that adds the model's reply to `messages`. Its options are `create_react_graph`'s.

    With `output`, the graph's schema declares `structured_response: Output | None`.
    """

    def __init__(
        self,
        provider: Provider | str,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        instructions: Instructions = "",
        output: Any = None,
        compact_at: int | None = None,
        max_result_chars: int | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> None:
        options = LoopOptions(
            output=output,
            compact_at=compact_at,
            max_result_chars=max_result_chars,
            middleware=checked_middleware(middleware),
        )
        specs = (tool.spec for tool in by_name(tools).values())
        self._replier = Replier(Model(as_provider(provider), instructions), specs, options)
        blocking = self._replier.blocking(self._reply)
        super().__init__(self._reply, providers=self._replier.providers, blocking=blocking)

    async def _reply(self, state: State, ctx: Context) -> Command:
        return Command(update=await self._replier.reply(state, ctx))
