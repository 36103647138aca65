"""A model with its instructions, as the nodes of an agent call it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.durable.context import Context
from eventgraph.models.durable import acall_model
from eventgraph.models.messages import Message
from eventgraph.models.provider import Provider
from eventgraph.models.reply import is_cut_off
from eventgraph.models.request import Request, ToolSpec
from eventgraph.models.supervisor import Phase, Speaker, Supervisor


@dataclass(frozen=True)
class Model:
    """A built-in node keeps it as its `model`, which is where the strict runtime looks for it."""

    provider: Provider
    instructions: str
    name: str = ""
    """Empty means the provider's."""
    phase: Phase = ""
    schema: dict[str, Any] | None = None
    """Of its replies, for a server that can hold a model to one."""

    def __post_init__(self) -> None:
        if not isinstance(self.provider, Provider):
            raise InvalidArgument(
                f"An agent needs a Provider, such as OpenAIProvider(model=...), "
                f"not a {type(self.provider).__name__}."
            )

    async def reply(
        self, ctx: Context, messages: Iterable[Message], tools: tuple[ToolSpec, ...] = ()
    ) -> Message:
        system = [Message("system", self.instructions)] if self.instructions else []
        request = Request((*system, *messages), tools, model=self.name, schema=self.schema)
        provider = self.provider
        if isinstance(provider, Supervisor):
            provider = provider.serving(Speaker(self.instructions, self.phase))
        reply = await acall_model(ctx, provider, request)
        # A reply from an older log, or one that a person supplied, may lack the mark.
        cut_off = is_cut_off(reply) and not reply.message.tool_calls
        return replace(reply.message, partial=True) if cut_off else reply.message
