"""Anthropic's Messages API: writing its requests and reading its replies.

A conversation may have begun with another vendor, so requests are put into the form that this API
insists on: alternating turns, no blank text, and call ids that are plain and unique.

- The token limit includes the model's thinking. A request without `max_tokens` is sent with
  32,000, or with 8,192 or 4,096 if the server refuses that.
- A changed prefix: Claude refuses its earlier thinking after a compaction, new instructions or an
  edited tool. The request is sent again with `drop_block`, so that the server drops just those
  blocks.
- `pause_turn`: the turn is sent back to go on, up to 10 times. The reply's content is the last
  part, and what led to it is among its `thoughts`.
- `schema_enforcement_failed`: the reply is `partial`.
- A `schema`: its objects are closed, and bounds such as `minimum` move into descriptions. One with
  a mapping, a value of any type or recursion cannot be closed, so it goes into the system prompt.
- `temperature`, `top_p`: they are sent if you set them, under API version `2023-06-01`. Opus 4.7
  and later refuse them, and the error says to leave them out.
- System messages: all are joined into the system prompt, wherever they stand.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable
from io import StringIO
from typing import Any, Unpack

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from eventgraph.core.events import Usage
from eventgraph.models.fitting import fitted, is_common_image
from eventgraph.models.http.provider import HttpOptions, HttpProvider
from eventgraph.models.http.reading import ReplyReader, reported_usage, stop_reason_of
from eventgraph.models.media import PDF, Media, base64_of
from eventgraph.models.messages import Delta, Message, Reply, Request, Thought, ToolCall, ToolSpec
from eventgraph.models.schemas import closed_schema, tool_schema
from eventgraph.models.vendors import ANTHROPIC, THINKING_BINDING_BETA, ApiDialect

_Json = dict[str, Any]

_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_FORMAT_1_LIMIT = 4096
_THINKING = ("thinking", "redacted_thinking")


class AnthropicProvider(HttpProvider):
    """Anthropic, or any server that offers its Messages API.

    Reads `ANTHROPIC_BASE_URL`, `ANTHROPIC_MODEL` and, for Anthropic's own hosts,
    `ANTHROPIC_API_KEY`. A `base_url` may end in `/v1` or not. The API demands a `max_tokens`,
    which includes the model's thinking. A request that has none is sent with 32,000.
    """

    _vendor = ANTHROPIC
    _path = "/v1/messages"

    def __init__(self, *, cache: bool = False, **options: Unpack[HttpOptions]) -> None:
        """With `cache`, the server keeps each prompt, so the next turn reads it at a lower price.

        The other options are those of `OpenAIProvider`.
        """
        super().__init__(**options)
        self._cache = cache

    def formerly_prepared(self, request: Request) -> Request | None:
        if request.settings.max_tokens is not None:
            return None
        return replace(request, settings=replace(request.settings, max_tokens=_FORMAT_1_LIMIT))

    def _new_reader(self) -> ReplyReader:
        return MessagesReader()

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})

    def _added_headers(self, dialect: ApiDialect) -> dict[str, str]:
        return {"anthropic-beta": THINKING_BINDING_BETA} if dialect.drops_stale_thinking else {}

    def _can_show(self, media: Media) -> bool:
        return is_common_image(media) or media.type == PDF

    def _body(self, request: Request, dialect: ApiDialect, *, stream: bool) -> _Json:
        settings = request.settings
        schema = None if request.schema is None else closed_schema(request.schema)
        messages = list(request.messages)
        if schema is None and request.schema is not None:
            shown = json.dumps(request.schema, ensure_ascii=False, default=str)
            messages.append(Message("system", f"Answer with only JSON of this schema: {shown}"))
        messages = fitted(messages, _within_the_api(dialect))
        limit = dialect.default_limit if settings.max_tokens is None else settings.max_tokens
        body: _Json = {
            "model": request.model,
            "system": next((m.content for m in messages if m.role == "system"), None),
            "messages": _turns(m for m in messages if m.role != "system"),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_tokens": limit,
            "stop_sequences": settings.stop or None,
            "cache_control": {"type": "ephemeral"} if self._cache else None,
            "stream": stream or None,
        }
        if request.tools:
            body["tools"] = [_tool(tool, dialect) for tool in request.tools]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if schema is not None:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if dialect.drops_stale_thinking:
            binding = {"prefix_mismatch_behavior": "drop_block"}
            body["thinking"] = {"type": "adaptive", "block_binding": binding}
        return body


def _within_the_api(dialect: ApiDialect) -> ApiDialect:
    """`dialect` with what the API itself demands, whoever serves it."""
    call_ids = "plain" if dialect.call_ids == "given" else dialect.call_ids
    return dataclasses.replace(dialect, system="first", call_ids=call_ids, plain_names=True)


def _turns(messages: Iterable[Message]) -> list[_Json]:
    """Group messages into turns that alternate, with tool results first."""
    turns: list[_Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += _blocks(message)
        else:
            turns.append({"role": role, "content": _blocks(message)})
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    match turns:  # The API refuses to continue a reply that ends in a blank.
        case [*_, {"role": "assistant", "content": [*_, {"type": "text"} as last]}]:
            last["text"] = last["text"].rstrip()
    return turns


def _blocks(message: Message) -> list[_Json]:
    if message.role == "tool":
        return [_tool_result(message)]
    blocks = _content(message)
    for call in message.tool_calls:
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        )
    # The API refuses a turn that ends in thinking, or that goes on after its calls.
    closing = 1 if message.tool_calls else 0
    for thought in message.thoughts:
        if thought.origin == "server_tool" and thought.data:
            blocks.insert(min(thought.position, len(blocks) - closing), thought.data)
        elif thought.origin in _THINKING and thought.signature:
            blocks.insert(min(thought.position, len(blocks) - closing), _thinking(thought))
    if blocks and blocks[-1]["type"] in _THINKING:
        blocks.sort(key=lambda block: block["type"] == "text")
    return blocks


def _content(message: Message) -> list[_Json]:
    """The API refuses a text block that is blank."""
    text = [{"type": "text", "text": message.content}] if message.content.strip() else []
    return [*text, *map(_media_block, message.media)]


def _media_block(media: Media) -> _Json:
    source = {"type": "url", "url": media.url}
    if media.data:
        source = {"type": "base64", "media_type": media.type, "data": base64_of(media)}
    if media.type != PDF:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": media.name} if media.name else {})


def _tool_result(message: Message) -> _Json:
    content = _content(message) if message.media else message.content
    block = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    if message.is_error:
        return {**block, "content": content or "The tool failed.", "is_error": True}
    return block


def _thinking(thought: Thought) -> _Json:
    if thought.origin == "redacted_thinking":
        return {"type": "redacted_thinking", "data": thought.signature}
    return {"type": "thinking", "thinking": thought.text, "signature": thought.signature}


def _tool(tool: ToolSpec, dialect: ApiDialect) -> _Json:
    schema = tool_schema(tool.parameters, dialect.tool_schemas)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _tool_choice(choice: str | None) -> _Json | None:
    if choice in _TOOL_CHOICES:
        return {"type": _TOOL_CHOICES[choice]}
    return None if choice is None else {"type": "tool", "name": choice}


# Reading replies.


_STREAMED_FIELDS = ("text", "thinking", "partial_json", "signature")
_SERVER_TOOL_BLOCKS = ("_tool_use", "_tool_result")
"""How the types of the blocks end that hold a call which the server ran itself, or its result."""

# Other servers of this format end a reply that has calls with `end_turn`.
_CALLS_MAY_RUN = (None, "tool_use", "end_turn")
_UNFINISHED = ("pause_turn", "schema_enforcement_failed", "server_timeout", "compaction")


class _ContentBlock(Struct):
    """A content block or a delta to one: they share their field names."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    partial_json: str = ""


class _OutputDetails(Struct):
    thinking_tokens: int | None = None


class _MessagesUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _WireMessage(Struct):
    content: list[_Json] | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: _MessagesUsage | None = None


class _BlockEvent(Struct):
    index: int = 0
    content_block: _Json | None = None
    delta: _ContentBlock = field(default_factory=_ContentBlock)


class MessagesReader(ReplyReader):
    """Reads text, thinking, calls and the server's own tools. The rest is passed over."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_ContentBlock] = []
        self._server_blocks: dict[int, _Json] = {}
        """The blocks of the server's tools as they came, by their position."""
        self._open: dict[int, int] = {}
        """The position in `_blocks` that each of the stream's indexes stands for."""
        self._added: defaultdict[tuple[int, str], StringIO] = defaultdict(StringIO)
        """What the deltas add to a field of a block. `+=` would take quadratic time."""
        self._counts = _MessagesUsage()
        self._model = ""
        self._stop_reason: str | None = None
        self._began = False

    def read_event(self, data: object) -> None:
        match data:
            case {"type": "message_start", "message": message}:
                self._read_reply(message)
                # So far that count is a placeholder, which must not pass for the total.
                self._counts.output_tokens = None
            case {"type": "content_block_start" | "content_block_delta"}:
                self._read_block_event(msgspec.convert(data, _BlockEvent))
            case {"type": "message_delta", "delta": dict(delta), **rest}:
                self._read_reply({**rest, **delta})
            case {"type": "message_stop"}:
                self.ended = True

    def read_whole(self, data: object) -> None:
        self._read_reply(data)
        self.ended = True

    def finish(self) -> Reply | None:
        if not (self._stop_reason or (self._began and self.ended)):
            return None
        while self._added:
            (position, name), added = self._added.popitem()
            block = self._blocks[position]
            setattr(block, name, (getattr(block, name) or "") + added.getvalue())
        lacks_arguments = any(
            b.type == "tool_use" and not (b.partial_json or b.input) for b in self._blocks
        )
        if lacks_arguments and not self._stop_reason:
            return None  # It would run a call with its defaults.
        content = "".join(block.text for block in self._blocks)
        is_unfinished = self._stop_reason in _UNFINISHED
        self.paused = self._stop_reason == "pause_turn" and bool(self._server_blocks)
        message = Message(
            "assistant", content, self._calls(), partial=is_unfinished, thoughts=self._thoughts()
        )
        return Reply(message, stop_reason_of(self._stop_reason), self._model, _usage(self._counts))

    def _calls(self) -> Iterable[ToolCall]:
        reason = self._stop_reason
        for block in self._blocks:
            if block.type == "tool_use":
                call = ToolCall.parse(
                    block.name, block.partial_json or block.input, id=block.id or ""
                )
                error = f"The reply ended with {reason}, so the call was not run."
                yield call if reason in _CALLS_MAY_RUN else replace(call, error=error)

    def _thoughts(self) -> Iterable[Thought]:
        for position, block in enumerate(self._blocks):
            if block.type in _THINKING:
                yield Thought(block.thinking, block.type, block.signature or block.data, position)
            elif whole := self._server_blocks.get(position):
                if block.partial_json:
                    whole = {**whole, "input": ToolCall.parse("", block.partial_json).arguments}
                yield Thought(origin="server_tool", position=position, data=whole)

    def _read_reply(self, data: object) -> None:
        reply = msgspec.convert(data, _WireMessage)
        self._began |= reply.content is not None
        self._model = reply.model or self._model
        self._stop_reason = reply.stop_reason or self._stop_reason
        # Counts are running totals, and each event may leave some out.
        given = {k: v for k, v in asdict(reply.usage or _MessagesUsage()).items() if v is not None}
        self._counts = replace(self._counts, **given)
        for block in reply.content or ():
            self._start(block)

    def _read_block_event(self, event: _BlockEvent) -> None:
        if event.content_block is not None:
            self._open[event.index] = len(self._blocks)
            self._start(event.content_block)
            self.called |= self._blocks[-1].type == "tool_use"
            return
        if event.index not in self._open:
            raise msgspec.ValidationError(f"Block {event.index} was never started")
        position, delta = self._open[event.index], event.delta
        for name in _STREAMED_FIELDS:
            if piece := getattr(delta, name):
                self._added[position, name].write(piece)
        self.deltas.append(Delta(delta.text, delta.thinking))

    def _start(self, data: _Json) -> None:
        block = msgspec.convert(data, _ContentBlock)
        if block.type.endswith(_SERVER_TOOL_BLOCKS):
            self._server_blocks[len(self._blocks)] = data
        self._blocks.append(block)
        self.deltas.append(Delta(block.text, block.thinking))


def _usage(counts: _MessagesUsage) -> Usage:
    """Here `input_tokens` leaves out what went through the cache, which `Usage` includes."""
    cached, written = counts.cache_read_input_tokens, counts.cache_creation_input_tokens or 0
    through_cache = (cached or 0) + written
    return reported_usage(
        None if counts.input_tokens is None else counts.input_tokens + through_cache,
        counts.output_tokens,
        cached,
        (counts.output_tokens_details or _OutputDetails()).thinking_tokens,
        written,
    )
