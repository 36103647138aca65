"""Reading LangChain's messages, and their dumps, without importing LangChain.

What a model would be sent is kept. Ids, metadata and a tool's artifact are no part of that.
"""

from collections.abc import Mapping
from typing import Any

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.porting import IMPORT_HINTS

ROLE_NAMES = {"human": "user", "ai": "assistant", "developer": "system"}
"""Other libraries' names for our roles."""

_TYPES = ("human", "ai", "system", "tool", "chat", "remove")
_CALL_BLOCKS = ("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call", "function_call")
"""The kinds of content block that only repeat the message's `tool_calls`."""


def from_langchain(value: Any) -> Any:
    """The dict that `to_message` reads, if `value` is such a message. Otherwise `value`."""
    if any(kind.__module__ == "langchain_core.messages.base" for kind in type(value).__mro__):
        dump = value.model_dump()
    elif isinstance(value, Mapping) and "type" in value:
        dump = value["data"] if isinstance(value.get("data"), Mapping) else value
    else:
        return value
    kind = str(dump.get("type")).removesuffix("MessageChunk").lower()
    if kind not in _TYPES:
        return value
    if kind == "remove":
        raise InvalidArgument(f"Messages have no ids. {IMPORT_HINTS['RemoveMessage']}")
    try:
        return _message(kind, dump)
    except (AttributeError, LookupError, TypeError) as error:
        raise InvalidArgument(f"This is no whole message of LangChain's: {error!r}.") from None


def _message(kind: str, dump: Mapping[str, Any]) -> dict[str, Any]:
    content, thoughts = dump["content"], []
    if reasoning := (dump.get("additional_kwargs") or {}).get("reasoning_content"):
        thoughts.append({"text": reasoning})
    if isinstance(content, list):
        blocks, content = content, []
        for block in blocks:
            block_type = block.get("type") if isinstance(block, Mapping) else None
            if block_type in ("thinking", "reasoning"):
                thoughts.append({"text": block.get(block_type, "")})
            elif block_type not in _CALL_BLOCKS:
                content.append(_part(block))
    calls = [*(dump.get("tool_calls") or ()), *(dump.get("invalid_tool_calls") or ())]
    return {
        "role": dump["role"] if kind == "chat" else kind,
        "content": content or "",
        "name": dump.get("name"),
        "tool_calls": calls,
        "tool_call_id": dump.get("tool_call_id"),
        "is_error": dump.get("status") == "error",
        "thoughts": thoughts,
    }


def _part(block: Any) -> Any:
    """An image or a file in OpenAI's form. Any other block as it is."""
    match block:
        case {"type": "image" | "file", "url": str(url)}:
            pass
        case {"type": "image" | "file", "mime_type": str(kind)}:
            url = f"data:{kind};base64,{block.get('base64') or block['data']}"
        case _:
            return block
    if block["type"] == "image":
        return {"type": "image_url", "image_url": url}
    return {"type": "input_file", "file_url": url, "filename": block.get("filename")}
