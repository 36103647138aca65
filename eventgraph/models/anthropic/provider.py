"""Writing requests in the Messages format."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from eventgraph.models.anthropic.reader import MessagesReader
from eventgraph.models.http.names import acceptable_name
from eventgraph.models.http.provider import HttpProvider
from eventgraph.models.messages import Message, Thought
from eventgraph.models.request import Request, Settings, ToolSpec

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
    _reader = MessagesReader
    _default_settings = Settings(max_tokens=4096)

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
