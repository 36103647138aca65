"""Recognising a model request in the three wire formats, and reading it as a `Request`."""

from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
import msgspec

from eventgraph.core.errors import EventgraphError
from eventgraph.integrations.http.credentials import Credentials
from eventgraph.integrations.http.replies import (
    Writer,
    write_chat,
    write_messages,
    write_responses,
)
from eventgraph.integrations.http.requests import feature_headers, logged_target
from eventgraph.integrations.prompts import (
    Json,
    objects,
    system_messages,
    take,
    take_call,
    take_each,
    take_settings,
    take_tool,
)
from eventgraph.models.anthropic import MessagesReader
from eventgraph.models.http.reading import ReplyReader
from eventgraph.models.media import PDF, Media, read_parts
from eventgraph.models.messages import Message, Request, Role, ToolCall, ToolSpec
from eventgraph.models.openai import ChatReader
from eventgraph.models.responses import ResponsesReader
from eventgraph.workflows.signatures import without_secret_fields


class WireFormat(NamedTuple):
    """One of the three APIs."""

    path: str
    """How the paths of its requests end."""
    take_messages: Callable[[Json], list[Message]]
    new_reader: Callable[[], ReplyReader]
    write: Writer


class WireRequest(NamedTuple):
    """An HTTP request that asks a model."""

    format: WireFormat
    request: Request
    server: str
    is_streamed: bool


def read_model_request(sent: httpx2.Request, credentials: Credentials) -> WireRequest | None:
    """None for any other request, such as one to a chat service's `/messages`."""
    path = sent.url.path.rstrip("/")
    format = next((each for each in _FORMATS if path.endswith(each.path)), None)
    if format is None or sent.method != "POST" or not _asks_a_model(body := _json_of(sent)):
        return None
    model, messages = take(body, "model", str, ""), format.take_messages(body)
    tools = take_each(body, "tools", _tool)
    extra = {"path": logged_target(sent.url, credentials), **feature_headers(sent)}
    settings = take_settings(body, extra)
    extra |= without_secret_fields(body)
    base = f"{sent.url.scheme}://{sent.url.netloc.decode()}{path.removesuffix(format.path)}"
    request = Request(messages, tools, settings, model)
    return WireRequest(format, request, credentials.hide_in_link(base), bool(body.get("stream")))


def _json_of(request: httpx2.Request) -> Any:
    try:
        return msgspec.json.decode(request.content)
    except (ValueError, RecursionError):
        return None


def _asks_a_model(body: object) -> bool:
    match body:
        case {"model": str(), "messages": list()} | {"model": str(), "input": str() | list()}:
            return True
        case {"prompt": {"id": str()}}:  # A stored prompt names its own model.
            return True
    return False


def _tool(tool: Json) -> Iterator[ToolSpec]:
    """A tool that the server runs has no schema, and stays among the settings."""
    function = take(tool, "function", dict, tool)
    for schema in function.keys() & {"parameters", "input_schema"}:
        yield take_tool(function, schema)
        if tool.get("type") == "function":
            del tool["type"]
    if function is not tool:
        tool["function"] = function


# Content, which all three formats give as a text or as a list of parts.


def _take_content(item: Json, name: str, role: Role) -> tuple[str, list[Media]]:
    if isinstance(item.get(name), str):
        return item.pop(name), []
    parts = take_each(item, name, lambda part: _part(part, role))
    return _joined(parts)


def _joined(parts: list[Any]) -> tuple[str, list[Media]]:
    text = "\n".join(part for part in parts if isinstance(part, str))
    return text, [part for part in parts if isinstance(part, Media)]


def _part(part: Json, role: Role) -> Iterator[str | Media]:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str()}:
            del part["type"]
            yield part.pop("text")
        case _ if role in ("user", "tool"):
            with suppress(EventgraphError, ValueError):  # The part stays, and the server judges it.
                yield _take_media(part)


def _take_media(part: Json) -> Media:
    match part:
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            media = Media(kind, b64decode(data, validate=True))
        case {"source": {"type": "url", "url": str(url)}}:
            media = Media("image/*" if part.get("type") == "image" else PDF, url=url)
        case _:
            (media,) = read_parts([part])[1]
    for name in "type", "source", "image_url", "file", "file_data", "file_url", "filename":
        part.pop(name, None)
    return media


def _take_role(item: Json) -> Role:
    """Any other role, such as `developer`, stays in the item."""
    role = item.get("role")
    if role in ("system", "user", "assistant"):
        return item.pop("role")  # type: ignore[no-any-return]
    return "system" if role == "developer" else "user"


def _result(item: Json, id: str, content: str) -> Message:
    text, media = _take_content(item, content, "tool")
    is_error = take(item, "is_error", bool, False)
    call_id = take(item, id, str, "") or "unknown"
    return Message("tool", text, tool_call_id=call_id, is_error=is_error, media=media)


# The conversation of each format.


def _chat_messages(body: Json) -> list[Message]:
    return take_each(body, "messages", _chat_message)


def _chat_message(item: Json) -> Iterator[Message]:
    if item.get("role") == "tool":
        del item["role"]
        yield _result(item, "tool_call_id", "content")
        return
    role = _take_role(item)
    text, media = _take_content(item, "content", role)
    calls = take_each(item, "tool_calls", _chat_call) if role == "assistant" else []
    yield Message(role, text, calls, media=media)


def _chat_call(call: Json) -> Iterator[ToolCall]:
    for function in objects([call.get("function")]):
        call.pop("type", None)
        yield take_call(function, "name", "arguments", take(call, "id", str, ""))


def _responses_messages(body: Json) -> list[Message]:
    instructions = system_messages(take(body, "instructions", str, ""))
    if isinstance(body.get("input"), str):
        return [*instructions, Message("user", body.pop("input"))]
    return [*instructions, *take_each(body, "input", _responses_item)]


def _responses_item(item: Json) -> Iterator[Message]:
    match item.get("type", "message" if "role" in item else None):
        case "function_call":
            call = take_call(item, "name", "arguments", take(item, "call_id", str, ""))
            yield Message("assistant", tool_calls=[call])
        case "function_call_output":
            yield _result(item, "call_id", "output")
        case "message":
            role = _take_role(item)
            text, media = _take_content(item, "content", role)
            yield Message(role, text, media=media)
        case _:
            return
    item.pop("type", None)


def _anthropic_messages(body: Json) -> list[Message]:
    instructions = system_messages(_take_content(body, "system", "system")[0])
    return [*instructions, *take_each(body, "messages", _anthropic_turn)]


def _anthropic_turn(turn: Json) -> Iterator[Message]:
    role = _take_role(turn)
    if isinstance(turn.get("content"), str):
        yield Message(role, turn.pop("content"))
        return
    blocks = take_each(turn, "content", lambda block: _anthropic_block(block, role))
    results = [block for block in blocks if isinstance(block, Message)]
    yield from results
    if len(blocks) > len(results) or not results:
        text, media = _joined(blocks)
        calls = [block for block in blocks if isinstance(block, ToolCall)]
        yield Message(role, text, calls, media=media)


def _anthropic_block(block: Json, role: Role) -> Iterator[str | Media | ToolCall | Message]:
    if block.get("type") == "tool_use" and role == "assistant":
        del block["type"]
        yield take_call(block, "name", "input", take(block, "id", str, ""))
    elif block.get("type") == "tool_result":
        del block["type"]
        yield _result(block, "tool_use_id", "content")
    else:
        yield from _part(block, role)


_FORMATS = (
    WireFormat("/chat/completions", _chat_messages, ChatReader, write_chat),
    WireFormat("/responses", _responses_messages, ResponsesReader, write_responses),
    WireFormat("/messages", _anthropic_messages, MessagesReader, write_messages),
)
