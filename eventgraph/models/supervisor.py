"""The seam for a provider that takes charge of an agent's calls, as the strict runtime's does."""

from abc import abstractmethod
from typing import Literal

from msgspec import Struct

from eventgraph.engine.durable.context import Context
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.provider import Provider
from eventgraph.models.reply import Reply
from eventgraph.models.request import Request

Phase = Literal["", "planner", "executor", "responder"]


class Speaker(Struct, frozen=True):
    """What a built-in node says of itself. It comes from code, never from a graph's state."""

    instructions: str = ""
    phase: Phase = ""


class Supervisor(Provider):
    """Its methods may block, so async code calls them on a worker thread."""

    vets_results: bool = False
    """Whether `after_tool` may object, so that a result is withheld until it has passed."""

    @abstractmethod
    def call(self, ctx: Context, request: Request, *, key: str, stream: bool) -> Reply:
        """Make the durable call, in place of `call_model`."""

    @abstractmethod
    def serving(self, speaker: Speaker) -> "Supervisor":
        """This supervisor, for the calls of one built-in node."""

    @abstractmethod
    def before_tool(self, ctx: Context, call: ToolCall) -> None:
        """Raise to keep the tool from running."""

    @abstractmethod
    def after_tool(self, ctx: Context, call: ToolCall, result: Message) -> None:
        """Raise to keep the stored result from the graph."""
