"""Writing requests in the Chat Completions format."""

import json
import re
from typing import Any

from msgspec.structs import replace

from eventgraph.models.http.names import acceptable_name
from eventgraph.models.http.provider import HttpProvider
from eventgraph.models.messages import REASONING_FIELDS, Message, ToolCall
from eventgraph.models.openai.reader import ChatReader
from eventgraph.models.request import Request, ToolSpec

_ID_CHARS_MAX = 40
_REGIONS = ("ae", "au", "ca", "eu", "gb", "in", "jp", "kr", "sg", "us")


class OpenAIProvider(HttpProvider):
    """OpenAI, or any server compatible with it, such as Ollama, llama.cpp, vLLM or LM Studio.

    Reads `OPENAI_BASE_URL`, `OPENAI_MODEL` and, for OpenAI's own hosts, `OPENAI_API_KEY`. A
    `base_url` includes the version, as in `http://localhost:11434/v1`.
    """

    _env_prefix = "OPENAI"
    _vendor_url = "https://api.openai.com/v1"
    _vendor_hosts = ("api.openai.com", *(f"{region}.api.openai.com" for region in _REGIONS))
    _path = "/chat/completions"
    _reader = ChatReader

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def _body(self, request: Request, *, stream: bool) -> dict[str, Any]:
        settings = request.settings
        # OpenAI's reasoning models refuse the older name, and many other servers know no other.
        is_vendor = self._endpoint.host.endswith((".openai.com", ".openai.azure.com"))
        messages = map(_for_vendor, request.messages) if is_vendor else request.messages
        body: dict[str, Any] = {
            "model": request.model,
            "messages": [_message(message) for message in messages],
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_completion_tokens" if is_vendor else "max_tokens": settings.max_tokens,
            "stop": settings.stop or None,
        }
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if request.schema is not None:
            schema = {"name": "reply", "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body


def _for_vendor(message: Message) -> Message:
    """OpenAI refuses ids and names that other servers, and so earlier turns, may have given."""

    def short(id: str) -> str:
        return id if len(id) <= _ID_CHARS_MAX else acceptable_name(id, _ID_CHARS_MAX)

    calls = (replace(c, id=short(c.id), name=acceptable_name(c.name)) for c in message.tool_calls)
    return replace(
        message,
        name=message.name and re.sub(r"[\s<|\\/>]", "_", message.name),
        tool_calls=tuple(calls),
        tool_call_id=message.tool_call_id and short(message.tool_call_id),
    )


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        wire["tool_call_id"] = message.tool_call_id
    elif message.name:
        wire["name"] = message.name
    if message.tool_calls:
        wire["content"] = message.content or None
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    for thought in message.thoughts:
        if thought.origin in REASONING_FIELDS:
            wire[thought.origin] = thought.text
    return wire


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    wire = {"id": call.id, "type": "function", "function": function}
    return {**wire, "extra_content": call.extra} if call.extra else wire


def _tool(tool: ToolSpec) -> dict[str, Any]:
    schema = dict(tool.parameters)  # Without both keys, OpenAI refuses the whole request.
    schema.setdefault("type", "object")
    schema.setdefault("properties", {})
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def _tool_choice(choice: str | None) -> object:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}
