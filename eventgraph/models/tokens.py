"""Estimating the size of a request, without any model's tokenizer."""

import json
from collections.abc import Iterable

from eventgraph.models.messages import Message
from eventgraph.models.request import Request

_BYTES_PER_TOKEN = 3  # English prose has about four, and code, JSON and other scripts fewer.
_TOKENS_PER_MESSAGE = 4


def estimate_tokens(prompt: Request | Iterable[Message]) -> int:
    """A token for every three bytes of UTF-8, and four for each message.

    Tool calls and reasoning count, and so do a request's tools and schema.
    """
    if not isinstance(prompt, Request):
        return sum(map(_message_tokens, prompt))
    tools = [[tool.name, tool.description, tool.parameters] for tool in prompt.tools]
    return estimate_tokens(prompt.messages) + _data_tokens(tools) + _data_tokens(prompt.schema)


def _message_tokens(message: Message) -> int:
    calls = [[call.id, call.name, call.arguments] for call in message.tool_calls]
    text = f"{message.name or ''}{message.content}{message.reasoning}"
    return _TOKENS_PER_MESSAGE + _text_tokens(text) + _data_tokens(calls)


def _data_tokens(data: object) -> int:
    return _text_tokens(json.dumps(data, ensure_ascii=False, default=str)) if data else 0


def _text_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)
