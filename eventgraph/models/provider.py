"""The seam between eventgraph and a language model.

A `Provider` turns a `Request` into a `Reply`, or raises a `ModelError`. It knows nothing of the
log: `call_model` makes its calls durable.

    class Echo(Provider):
        def complete(self, request, on_delta=None):
            return Reply(Message("assistant", request.messages[-1].content))
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.errors import EventgraphError, InvalidArgument, LimitExceeded
from eventgraph.engine.context import Context
from eventgraph.engine.pool import on_worker
from eventgraph.models.media import PDF, Media
from eventgraph.models.messages import Message, OnDelta, Reply, Request, ToolCall


class Provider(ABC):
    """Answers requests. A provider of your own needs only `complete`.

    One provider serves many threads and event loops, at once or in turn.
    """

    model: str = ""
    """The model for requests that name none."""
    server: str = ""
    """Its base URL, if it has one. It is logged, so it must hold no secret."""

    @property
    def identity(self) -> str:
        """How a receipt names this provider. It is logged, so it must hold no secret."""
        return type(self).__name__

    @abstractmethod
    def complete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Return the model's whole reply, or raise a `ModelError`.

        Given `on_delta`, stream the reply to it if the model can. An exception from `on_delta`
        ends the call and reaches the caller.
        """

    async def acomplete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Await `complete`. Unless overridden, it and `on_delta` run in a worker thread."""
        return await on_worker(self.complete, request, on_delta)

    def prepare(self, request: Request) -> Request:
        """Return `request` as it will be sent, with this provider's defaults filled in.

        This is the form to record. Preparing it again changes nothing.
        """
        if not isinstance(request, Request):
            raise InvalidArgument(
                f"A provider takes a Request, not a {type(request).__name__}: "
                "Request([Message('user', text)])."
            )
        model = request.model or self.model
        return request if model == request.model else replace(request, model=model)

    def formerly_prepared(self, request: Request) -> Request | None:
        """A prepared request as a log of format 1 holds it, if that differs.

        A reply that was logged for that form answers this request too.
        """
        return None

    def without_retries(self) -> Self:
        """Return a provider like this one that sends each request at most once."""
        return self


class ModelRetry(Struct, frozen=True):
    """An attempt of a provider that failed, and after which it tried again."""

    attempt: int
    """Its number, from 1."""
    error: str
    status: int | None
    """None if no response arrived."""
    wait: float
    """The seconds until the next attempt. There are none before a request that was mended."""


on_retry: ContextVar[Callable[[ModelRetry], object] | None] = ContextVar("on_retry", default=None)
"""Is told of each retry, and may block. A context variable reaches a provider inside another."""


Phase = Literal["", "planner", "executor", "responder"]


class Speaker(Struct, frozen=True):
    """What a built-in node says of itself. It comes from code, never from a graph's state."""

    instructions: str = ""
    phase: Phase = ""
    is_correction: bool = False
    """Whether the last message is the agent's own request to correct an answer."""


class Supervisor(Provider):
    """A provider that takes charge of an agent's model and tool calls, as a strict profile's does.

    Its methods may block, so async code calls them on a worker thread.
    """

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


# The ways in which a model call fails.


class ModelError(EventgraphError):
    """A model call gave no reply."""

    maybe_accepted: bool = True
    """False only if no attempt can have reached the model, so that resending repeats nothing."""
    attempts: int = 1
    retry_after: float | None = None
    """How long the server asked its caller to wait."""


class ConnectionFailed(ModelError):
    """No response arrived: the connection could not be made, was lost, or timed out."""

    retryable = True


class ErrorResponse(ModelError):
    """The server reported an error, by its status or in the middle of a reply."""

    status: int
    """The HTTP status. For an error inside a reply, the status that the error stands for."""
    code: str | None = None
    """The server's own name for the error, such as `context_length_exceeded`."""


class BrokenReply(ModelError):
    """The reply ended early or cannot be read."""

    retryable = True


class ReplyTooLarge(BrokenReply, LimitExceeded):
    """The body of the response outgrew the provider's `max_reply_bytes`."""

    retryable = False


class ServerMisconfigured(BrokenReply):
    """The server cut the prompt, or left a tool call in the text. The message names its setting."""

    retryable = False
    reply: Reply
    """What came instead, marked `partial`. Do not act on it."""


class ScriptExhausted(ModelError):
    """A `ScriptedProvider` was called more often than its script allows."""

    maybe_accepted = False


# Estimating the size of a request, without any model's tokenizer.


_BYTES_PER_TOKEN = 3  # English prose has about four, and code, JSON and other scripts fewer.
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 1600  # Servers scale a large image down, so its bytes say little.
_TOKENS_PER_PAGE = 2500  # A page is read both as text and as an image.
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_BYTES_PER_PAGE = 50_000


def estimate_tokens(prompt: Request | Iterable[Message]) -> int:
    """A token for every three bytes of UTF-8, and four for each message.

    Tool calls and reasoning count, and so do a request's tools and schema. An image counts as
    1,600 tokens, and a page of a PDF as 2,500.
    """
    if not isinstance(prompt, Request):
        return sum(map(_message_tokens, prompt))
    tools = [[tool.name, tool.description, tool.parameters] for tool in prompt.tools]
    return estimate_tokens(prompt.messages) + _data_tokens(tools) + _data_tokens(prompt.schema)


def _message_tokens(message: Message) -> int:
    calls = [[call.id, call.name, call.arguments] for call in message.tool_calls]
    text = f"{message.name or ''}{message.content}{message.reasoning}"
    shown = sum(map(_media_tokens, message.media))
    return _TOKENS_PER_MESSAGE + _text_tokens(text) + _data_tokens(calls) + shown


def _media_tokens(media: Media) -> int:
    if media.type == PDF:  # One that is compressed hides its pages, so its size stands in.
        pages = len(_PDF_PAGE.findall(media.data)) or len(media.data) // _BYTES_PER_PAGE
        return _TOKENS_PER_PAGE * max(pages, 1)
    if media.type.startswith("text/") and media.data:
        return -(-len(media.data) // _BYTES_PER_TOKEN)
    return _TOKENS_PER_IMAGE


def _data_tokens(data: object) -> int:
    return _text_tokens(json.dumps(data, ensure_ascii=False, default=str)) if data else 0


def _text_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)
