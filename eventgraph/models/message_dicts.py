"""Reading messages that users write as plain dicts."""

from collections.abc import Mapping
from typing import Any

import msgspec

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.models.messages import REASONING_FIELDS, Message, Thought, ToolCall, check_role

MessageLike = Message | Mapping[str, Any]


_KEYS = frozenset(Message.__struct_fields__).union(REASONING_FIELDS)


def to_message(value: MessageLike) -> Message:
    """Return `value` as a message, leaving it unchanged.

    A dict may have the form in which messages are stored, or OpenAI's. Raises
    `InvalidArgument` rather than drop anything that it says, such as an image.
    """
    if isinstance(value, Message):
        return value
    if not isinstance(value, Mapping) or "role" not in value:
        raise InvalidArgument(
            f"A message is a Message or a dict with 'role' and 'content', not {value!r:.80}."
        )
    try:
        return msgspec.convert(_fields(value), Message)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"Invalid message: {error}") from None


def _fields(value: Mapping[str, Any]) -> dict[str, Any]:
    # Dumps of vendors' objects are padded with empty keys, which say nothing.
    fields = {key: item for key, item in value.items() if item not in (None, [])}
    for key in fields:
        if key not in _KEYS:
            raise InvalidArgument(f"A message has no {key!r}. {suggest(key, _KEYS)}")
    if fields.get("role") == "developer":
        fields["role"] = "system"
    check_role(fields.get("role"))
    if isinstance(parts := fields.get("content"), list | tuple):
        fields["content"] = "".join(map(_text, parts))
    if isinstance(calls := fields.get("tool_calls"), list | tuple):
        fields["tool_calls"] = [_tool_call(call) for call in calls]
    for key in REASONING_FIELDS:
        if text := fields.pop(key, None):
            fields.setdefault("thoughts", [msgspec.convert({"text": text, "origin": key}, Thought)])
    return fields


def _text(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise InvalidArgument(f"Only text parts are supported as content, not {part!r:.80}.")


def _tool_call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            id, extra = str(call.get("id") or ""), call.get("extra_content")
            return ToolCall.parse(name, function.get("arguments"), id=id, extra=extra)
        case {**fields} if unknown := [k for k in fields if k not in ToolCall.__struct_fields__]:
            hint = suggest(unknown[0], ToolCall.__struct_fields__)
            raise InvalidArgument(f"A tool call has no {unknown[0]!r}. {hint}")
    return msgspec.convert(call, ToolCall)
