"""Writing requests in the Chat Completions format."""

import json
from typing import Any

from eventgraph.models.http.provider import HttpProvider
from eventgraph.models.messages import REASONING_FIELDS, Message, ToolCall
from eventgraph.models.openai.reader import ChatReader
from eventgraph.models.request import Request, ToolSpec


class OpenAIProvider(HttpProvider):
    """OpenAI, or any server compatible with it, such as Ollama, llama.cpp, vLLM or LM Studio.

    Reads `OPENAI_API_KEY`, `OPENAI_BASE_URL` and `OPENAI_MODEL`. A `base_url` includes the
    version, as in `http://localhost:11434/v1`.
    """

    _env_prefix = "OPENAI"
    _vendor_url = "https://api.openai.com/v1"
    _path = "/chat/completions"
    _reader = ChatReader

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def _body(self, request: Request, *, stream: bool) -> dict[str, Any]:
        settings = request.settings
        # OpenAI's reasoning models refuse the older name, and many other servers know no other.
        is_vendor = self._endpoint.host.endswith((".openai.com", ".openai.azure.com"))
        body: dict[str, Any] = {
            "model": request.model,
            "messages": [_message(message) for message in request.messages],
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
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _tool_choice(choice: str | None) -> object:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}
