"""OpenAI's Responses API: writing its requests and reading its replies.

The server is told to store nothing. Each request holds the whole conversation as a list of items,
with the model's encrypted reasoning among them, so the log stays the only truth.
"""

import dataclasses
import json
import mimetypes
from collections.abc import Iterator
from io import StringIO
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models.fitting import fitted, flagged_text, is_common_image
from eventgraph.models.http.provider import HttpProvider
from eventgraph.models.http.reading import (
    ReplyReader,
    reported_usage,
    stop_reason_of,
    with_hidden_reasoning,
)
from eventgraph.models.media import PDF, Media, url_of
from eventgraph.models.messages import Delta, Message, Reply, Request, Thought, ToolCall
from eventgraph.models.openai import function_of
from eventgraph.models.schemas import reply_schema
from eventgraph.models.vendors import OPENAI, ApiDialect

_Json = dict[str, Any]

_DOCUMENTS = (PDF, "application/msword", "application/rtf", "application/vnd.")
"""How the types of the files begin that the API reads."""


class OpenAIResponsesProvider(HttpProvider):
    """OpenAI, or any server that offers its Responses API.

    It takes the options, and reads the variables, that `OpenAIProvider` does.
    """

    _vendor = OPENAI
    _path = "/responses"

    def _new_reader(self) -> ReplyReader:
        return ResponsesReader()

    def _can_show(self, media: Media) -> bool:
        return is_common_image(media) or media.type.startswith(_DOCUMENTS)

    def _body(self, request: Request, dialect: ApiDialect, *, stream: bool) -> _Json:
        settings = request.settings
        if settings.stop:
            raise InvalidArgument(
                "The Responses API has no `stop`. Drop it, or use OpenAIProvider."
            )
        call_ids = "plain" if dialect.call_ids == "given" else dialect.call_ids
        messages = fitted(
            request.messages, dataclasses.replace(dialect, call_ids=call_ids, plain_names=True)
        )
        body: _Json = {
            "model": request.model,
            "input": [item for message in messages for item in _items(message)],
            "store": False,
            "include": ["reasoning.encrypted_content"] if dialect.encrypts_reasoning else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": settings.max_tokens,
            "stream": stream or None,
        }
        if request.tools:
            # Unless told otherwise, the server makes every optional argument a required one.
            functions = (function_of(tool, dialect) for tool in request.tools)
            body["tools"] = [{"type": "function", **each, "strict": False} for each in functions]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if request.schema is not None:
            schema = {"name": "reply", "schema": reply_schema(request.schema), "strict": False}
            body["text"] = {"format": {"type": "json_schema", **schema}}
        return body


def _items(message: Message) -> list[_Json]:
    if message.role == "assistant":
        return _reply_items(message)
    if message.role == "tool":
        output = _content(flagged_text(message), message.media)
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": output}]
    return [_spoken(message.role, _content(message.content, message.media))]


def _spoken(role: str, content: object, **more: str) -> _Json:
    return {"type": "message", "role": role, "content": content, **more}


def _reply_items(message: Message) -> list[_Json]:
    phases = (each.data for each in message.thoughts if each.origin == "phase" and each.data)
    items = [_spoken("assistant", message.content, **next(phases, {}))] if message.content else []
    for call in message.tool_calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        function = {"call_id": call.id, "name": call.name, "arguments": arguments}
        items.append({"type": "function_call", **function})
    for thought in message.thoughts:
        if item := _thought_item(thought):  # The API refuses reasoning that nothing follows.
            items.insert(min(thought.position, len(items) - 1), item)
    return items


def _thought_item(thought: Thought) -> _Json | None:
    if thought.origin == "commentary":
        return _spoken("assistant", thought.text, phase="commentary")
    if thought.origin != "reasoning_item" or thought.data is None:
        return None
    item = {"type": "reasoning", **thought.data}
    if thought.signature:
        return {**item, "encrypted_content": thought.signature}
    return item if "content" in item else None  # An id alone names what nobody has stored.


def _content(text: str, media: tuple[Media, ...]) -> str | list[_Json]:
    if not media:
        return text
    return [*([{"type": "input_text", "text": text}] if text else []), *map(_media_part, media)]


def _media_part(media: Media) -> _Json:
    if media.type.startswith("image/"):
        return {"type": "input_image", "image_url": url_of(media), "detail": media.detail or "auto"}
    if media.url:
        return {"type": "input_file", "file_url": media.url}
    name = media.name or f"document{mimetypes.guess_extension(media.type) or ''}"
    return {"type": "input_file", "filename": name, "file_data": url_of(media)}


def _tool_choice(choice: str | None) -> object:
    is_mode = choice in (None, "auto", "none", "required")
    return choice if is_mode else {"type": "function", "name": choice}


# Reading replies.


class _ItemPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct):
    """A message, a function call or reasoning: each has some of these fields."""

    type: str = ""
    id: str | None = None
    status: str | None = None
    content: list[_ItemPart] | None = None
    phase: str | None = None
    summary: list[_ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None

    @property
    def text(self) -> str:
        parts = (*(self.summary or ()), *(self.content or ()))
        return "".join(part.text or part.refusal or "" for part in parts)


class _ResponseTokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _ResponseUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: _ResponseTokenDetails | None = None
    output_tokens_details: _ResponseTokenDetails | None = None


class _IncompleteDetails(Struct):
    reason: str | None = None


class _WireResponse(Struct):
    output: list[_OutputItem] | None = None
    status: str | None = None
    model: str | None = None
    incomplete_details: _IncompleteDetails | None = None
    usage: _ResponseUsage | None = None


class _ResponseEvent(Struct):
    type: str = ""
    delta: Any = None
    item: _OutputItem = field(default_factory=_OutputItem)
    response: _WireResponse = field(default_factory=_WireResponse)


class ResponsesReader(ReplyReader):
    """Reads messages, function calls and reasoning. Other items and events are passed over.

    A stream repeats each item whole when it is done, so its deltas are only passed on.
    """

    may_hide_a_cut = True  # llama.cpp does.

    def __init__(self) -> None:
        super().__init__()
        self._done: list[_OutputItem] = []
        self._text, self._reasoning = StringIO(), StringIO()
        self._response: _WireResponse | None = None

    def read_event(self, data: object) -> None:
        event = msgspec.convert(data, _ResponseEvent, strict=False)
        match event.type.removeprefix("response."), event.delta:
            case "output_text.delta" | "refusal.delta", str(text):
                self._emit(Delta(text))
            case "reasoning_summary_text.delta" | "reasoning_text.delta", str(text):
                self._emit(Delta(reasoning=text))
            case "output_item.added", _:
                self.called |= event.item.type == "function_call"
            case "output_item.done", _:
                self._done.append(event.item)
            case "completed" | "incomplete" as status, _:
                # Some servers leave the items out of the last event.
                output = event.response.output or self._done or self._streamed_message()
                ending = event.response.status or status
                self._response = replace(event.response, output=output, status=ending)
                self.ended = True

    def read_whole(self, data: object) -> None:
        self._response = msgspec.convert(data, _WireResponse, strict=False)
        self.ended = True

    def finish(self) -> Reply | None:
        response = self._response
        if response is None or response.output is None:
            return None
        if response.status not in (None, "completed", "incomplete"):
            return None
        message = _message_of(response.output, is_partial=response.status == "incomplete")
        unsent_reasoning = _rest(message.reasoning, self._reasoning)
        self.deltas.append(Delta(_rest(message.content, self._text), unsent_reasoning))
        reason = (response.incomplete_details or _IncompleteDetails()).reason
        if any(part.refusal for item in response.output for part in item.content or ()):
            reason = "refusal"
        stop_reason = stop_reason_of(reason or ("incomplete" if message.partial else None))
        usage = _usage(response.usage or _ResponseUsage())
        return Reply(message, stop_reason, response.model or "", usage)

    def _emit(self, delta: Delta) -> None:
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self.deltas.append(delta)

    def _streamed_message(self) -> list[_OutputItem]:
        return [_OutputItem("message", content=[_ItemPart("output_text", self._text.getvalue())])]


def _rest(whole: str, streamed: StringIO) -> str:
    sent = streamed.getvalue()
    return whole[len(sent) :] if whole.startswith(sent) else ""


def _message_of(output: list[_OutputItem], *, is_partial: bool) -> Message:
    """Commentary is the content, unless the reply also has a final answer."""
    has_answer = any(item.phase == "final_answer" for item in output)
    texts, calls, thoughts = [], [], []
    for position, item in enumerate(output):
        is_partial |= item.status == "incomplete"
        if item.type == "function_call":
            calls.append(ToolCall.parse(item.name or "", item.arguments, id=item.call_id or ""))
        elif item.type == "reasoning":
            sealed, data = item.encrypted_content or "", dict(_kept_fields(item))
            thoughts.append(Thought(item.text, "reasoning_item", sealed, position, data=data))
        elif item.type == "message" and item.phase == "commentary" and has_answer:
            thoughts.append(Thought(item.text, "commentary", position=position))
        elif item.type == "message":
            texts.append(item.text)
            if item.phase:
                thoughts.append(Thought(origin="phase", data={"phase": item.phase}))
    return Message("assistant", "".join(texts), calls, partial=is_partial, thoughts=thoughts)


def _kept_fields(reasoning: _OutputItem) -> Iterator[tuple[str, Any]]:
    if reasoning.id:
        yield "id", reasoning.id
    yield "summary", msgspec.to_builtins(reasoning.summary or [])
    if reasoning.content:
        yield "content", msgspec.to_builtins(reasoning.content)


def _usage(counts: _ResponseUsage) -> Usage:
    read = counts.input_tokens_details or _ResponseTokenDetails()
    written = counts.output_tokens_details or _ResponseTokenDetails()
    usage = reported_usage(
        counts.input_tokens,
        counts.output_tokens,
        read.cached_tokens,
        written.reasoning_tokens,
        read.cache_write_tokens or 0,
    )
    return with_hidden_reasoning(usage, counts.total_tokens)
