"""LangChain's messages in the stored form of our own, so that every reader sees a chat.

    HumanMessage("Hi", id="1")  <->  {"role": "user", "content": "Hi", "id": "1", "lc": "human"}

Fields that hold their default are left out, and those that we have no name for keep their own.
Content in blocks stays under "blocks", with its text as "content".
"""

from typing import NamedTuple

from eventgraph.core.codec.wire import TAG, Wire

MARK = "lc"
"""The key that tells such a message from a user's own dict. It holds LangChain's `type`."""


class _MessageKind(NamedTuple):
    class_name: str
    role: str
    defaults: dict[str, Wire]


_COMMON: dict[str, Wire] = {
    "additional_kwargs": {},
    "response_metadata": {},
    "name": None,
    "id": None,
}
_OF_REPLY: dict[str, Wire] = {"tool_calls": [], "invalid_tool_calls": [], "usage_metadata": None}
_KINDS = {
    "human": _MessageKind("HumanMessage", "user", _COMMON),
    "system": _MessageKind("SystemMessage", "system", _COMMON),
    "ai": _MessageKind("AIMessage", "assistant", _COMMON | _OF_REPLY),
    "tool": _MessageKind("ToolMessage", "tool", _COMMON | {"artifact": None, "status": "success"}),
}
_TYPES = {
    (f"langchain_core.messages.{name}", kind.class_name): name for name, kind in _KINDS.items()
}


def message_wire(module: str, class_name: str, fields: Wire) -> Wire:
    """The message with these fields. None for another class, or if anything would be lost."""
    if (name := _TYPES.get((module, class_name))) is None or type(fields) is not dict:
        return None
    kind, content = _KINDS[name], fields.get("content")
    wire: dict[str, Wire] = {"role": kind.role, "content": content}
    for key, value in fields.items():
        if key != "type" and not (key in kind.defaults and value == kind.defaults[key]):
            wire[key] = value
    wire[MARK] = name
    try:
        if type(content) is list:
            wire["content"], wire["blocks"] = "".join(map(_text, content)), content
        if name == "ai" and "tool_calls" in wire:
            wire["tool_calls"] = [
                {"name": call["name"], "arguments": call["args"], "id": call["id"]}
                for call in wire["tool_calls"]
            ]
        if name == "tool" and wire.get("status") == "error":
            wire["is_error"] = bool(wire.pop("status"))
        return wire if TAG not in wire and message_fields(wire)[2] == fields else None
    except (LookupError, TypeError):
        return None


def message_fields(wire: dict[str, Wire]) -> tuple[str, str, dict[str, Wire]]:
    """The module, class and fields that `message_wire` was given."""
    name = wire[MARK]
    kind = _KINDS[name]
    fields = kind.defaults | wire
    del fields[MARK], fields["role"]
    fields["type"] = name
    if "blocks" in fields:
        fields["content"] = fields.pop("blocks")
    if name == "ai":
        fields["tool_calls"] = [
            {"name": call["name"], "args": call["arguments"], "id": call["id"], "type": "tool_call"}
            for call in fields["tool_calls"]
        ]
    if name == "tool" and fields.pop("is_error", False):
        fields["status"] = "error"
    return f"langchain_core.messages.{name}", kind.class_name, fields


def _text(block: Wire) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    return ""
