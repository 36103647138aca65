"""Anthropic's Messages API: writing its requests and reading its replies.

A conversation may have begun with another vendor, so requests are put into the form that this API
insists on: alternating turns, no blank text, and call ids that are plain and unique.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import StringIO
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from eventgraph.core.events import Usage
from eventgraph.models.http.provider import HttpProvider, acceptable_name
from eventgraph.models.http.reading import ReplyReader, reported_usage, stop_reason_of
from eventgraph.models.messages import (
    Delta,
    Message,
    Reply,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
)

_Json = dict[str, Any]

_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class AnthropicProvider(HttpProvider):
    """Anthropic, or any server that offers its Messages API.

    Reads `ANTHROPIC_BASE_URL`, `ANTHROPIC_MODEL` and, for Anthropic's own hosts,
    `ANTHROPIC_API_KEY`. A `base_url` may end in `/v1` or not. The API demands a `max_tokens`,
    which defaults to 4,096.
    """

    _env_prefix = "ANTHROPIC"
    _vendor_url = "https://api.anthropic.com"
    _vendor_hosts = ("api.anthropic.com",)
    _path = "/v1/messages"
    _default_settings = Settings(max_tokens=4096)

    def _new_reader(self) -> ReplyReader:
        return MessagesReader()

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})

    def _body(self, request: Request, *, stream: bool) -> _Json:
        settings = request.settings
        system = [m.content for m in request.messages if m.role == "system" and m.content.strip()]
        body: _Json = {
            "model": request.model,
            "system": "\n\n".join(system) or None,
            "messages": _turns(m for m in request.messages if m.role != "system"),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_tokens": settings.max_tokens,
            "stop_sequences": settings.stop or None,
            "stream": stream or None,
        }
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if request.schema is not None:
            body["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
        return body


def _turns(messages: Iterable[Message]) -> list[_Json]:
    """Group messages into turns that alternate, none of them empty, with tool results first."""
    turns: list[_Json] = []
    for message in _with_acceptable_ids(messages):
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    match turns:  # The API refuses to continue a reply that ends in a blank.
        case [*_, {"role": "assistant", "content": [*_, {"type": "text"} as last]}]:
            last["text"] = last["text"].rstrip()
    return turns


def _with_acceptable_ids(messages: Iterable[Message]) -> Iterator[Message]:
    """The API refuses a call id with odd characters, or one used twice, as other servers give."""
    latest: dict[str | None, str] = {}
    used: set[str] = set()
    for message in messages:
        for call in message.tool_calls:
            id = re.sub(r"[^A-Za-z0-9_-]", "_", call.id)
            while id in used:
                id += f"_{len(used)}"
            latest[call.id] = id
            used.add(id)
        calls = tuple(replace(call, id=latest[call.id]) for call in message.tool_calls)
        answered = latest.get(message.tool_call_id, message.tool_call_id)
        yield replace(message, tool_calls=calls, tool_call_id=answered)


def _blocks(message: Message) -> list[_Json]:
    if message.role == "tool":
        return [_tool_result(message)]
    blocks: list[_Json] = []
    if message.content.strip():  # The API refuses a text block that is blank.
        blocks.append({"type": "text", "text": message.content})
    for call in message.tool_calls:
        name = acceptable_name(call.name)
        blocks.append({"type": "tool_use", "id": call.id, "name": name, "input": call.arguments})
    if blocks:  # It also refuses a turn that ends in thinking, and thinking that is unsigned.
        for thought in message.thoughts:
            if thought.signature:
                blocks.insert(min(thought.position, len(blocks) - 1), _thinking(thought))
    return blocks


def _tool_result(message: Message) -> _Json:
    block = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.content}
    if message.is_error:
        return {**block, "content": message.content or "The tool failed.", "is_error": True}
    return block


def _thinking(thought: Thought) -> _Json:
    if thought.origin == "redacted_thinking":
        return {"type": "redacted_thinking", "data": thought.signature}
    return {"type": "thinking", "thinking": thought.text, "signature": thought.signature}


def _tool(tool: ToolSpec) -> _Json:
    schema = {"type": "object", **tool.parameters}
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _tool_choice(choice: str | None) -> _Json | None:
    if choice in _TOOL_CHOICES:
        return {"type": _TOOL_CHOICES[choice]}
    return None if choice is None else {"type": "tool", "name": choice}


# Reading replies.


_STREAMED_FIELDS = ("text", "thinking", "partial_json", "signature")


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
    content: list[_ContentBlock] | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: _MessagesUsage | None = None


class _BlockEvent(Struct):
    index: int = 0
    content_block: _ContentBlock | None = None
    delta: _ContentBlock = field(default_factory=_ContentBlock)


class MessagesReader(ReplyReader):
    """Reads text, thinking and tool use. Other blocks and events are passed over."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_ContentBlock] = []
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
        calls = tuple(
            ToolCall.parse(block.name, block.partial_json or block.input, id=block.id or "")
            for block in self._blocks
            if block.type == "tool_use"
        )
        thoughts = tuple(
            Thought(block.thinking, block.type, block.signature or block.data, position)
            for position, block in enumerate(self._blocks)
            if block.type in ("thinking", "redacted_thinking")
        )
        is_paused = self._stop_reason == "pause_turn"  # The server stopped its own tool loop.
        message = Message("assistant", content, calls, partial=is_paused, thoughts=thoughts)
        return Reply(message, stop_reason_of(self._stop_reason), self._model, _usage(self._counts))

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
            self.called |= event.content_block.type == "tool_use"
            return
        if event.index not in self._open:
            raise msgspec.ValidationError(f"Block {event.index} was never started")
        position, delta = self._open[event.index], event.delta
        for name in _STREAMED_FIELDS:
            if piece := getattr(delta, name):
                self._added[position, name].write(piece)
        self.deltas.append(Delta(delta.text, delta.thinking))

    def _start(self, block: _ContentBlock) -> None:
        self._blocks.append(block)
        self.deltas.append(Delta(block.text, block.thinking))


def _usage(counts: _MessagesUsage) -> Usage:
    """Here `input_tokens` leaves out what went through the cache, which `Usage` includes."""
    cached = counts.cache_read_input_tokens
    through_cache = (cached or 0) + (counts.cache_creation_input_tokens or 0)
    return reported_usage(
        None if counts.input_tokens is None else counts.input_tokens + through_cache,
        counts.output_tokens,
        cached,
        (counts.output_tokens_details or _OutputDetails()).thinking_tokens,
    )
