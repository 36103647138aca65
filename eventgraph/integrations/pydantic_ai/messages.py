"""pydantic-ai's requests and responses as a `Request` and a `Reply`, by way of their JSON forms.

A request must be the same each time that a task runs, so it is logged without the stamps that
pydantic-ai puts on messages: times, and the ids of runs. A reply keeps the whole response.
"""

import json
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from pydantic import TypeAdapter
from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_jsonable_python

from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import Usage
from eventgraph.integrations.prompts import (
    Json,
    system_messages,
    take,
    take_call,
    take_each,
    take_settings,
    take_tool,
)
from eventgraph.models.media import Media
from eventgraph.models.messages import (
    UNREPORTED,
    Message,
    Reply,
    Request,
    StopReason,
    Thought,
    ToolCall,
    ToolSpec,
    settle,
)

_PARAMETERS = TypeAdapter(ModelRequestParameters)
_STAMPS = frozenset(
    {"timestamp", "request_timestamp", "duration", "run_id", "origin_run_id", "conversation_id"}
    | {"record_id", "history_digest", "enqueue_id", "origin", "capability_id", "context_id"}
    | {"metadata", "dynamic_ref"}
)
"""What pydantic-ai notes on its objects for itself. It varies, and no model is sent it."""
_USERS_OWN = frozenset({"args", "arguments", "parameters_json_schema"})
"""Fields that hold a user's data, in which a `timestamp` is content."""
_SECRETS = frozenset({"headers", "authorization_token"})
"""Fields of an MCP server that the model's provider calls."""
_MARKS = frozenset({"kind", "part_kind", "event_kind"})
"""An object of pydantic-ai's own has one of these."""
_STOP_REASONS: dict[object, StopReason] = {
    "length": "length",
    "content_filter": "refusal",
    "tool_call": "tool_calls",
    "error": "other",
}


def comparable(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON data. What has no such form, such as a client, is named by its class."""
    data: dict[str, Any] = to_jsonable_python(
        values, bytes_mode="base64", fallback=lambda value: f"<{type(value).__name__}>"
    )
    return data


def without_stamps(data: Any) -> Any:
    """JSON data of pydantic-ai's classes, without stamps, credentials or fields that are None."""
    if isinstance(data, list):
        return [without_stamps(item) for item in data]
    if not isinstance(data, dict):
        return data
    dropped = _STAMPS | _SECRETS if _MARKS & data.keys() else ()
    is_result = str(data.get("part_kind")).endswith("tool-return")
    own = _USERS_OWN | {"content"} if is_result else _USERS_OWN
    return {
        name: value if name in own else without_stamps(value)
        for name, value in data.items()
        if value is not None and name not in dropped
    }


def as_request(model: str, params: ModelRequestParams) -> Request:
    history = without_stamps(ModelMessagesTypeAdapter.dump_python(params.messages, mode="json"))
    asked = [message.pop("instructions", "") for message in history]
    extra = without_stamps(
        _PARAMETERS.dump_python(params.model_request_parameters, mode="json", exclude_defaults=True)
    )
    parts = extra.pop("instruction_parts", ())
    instructions = "\n\n".join(part["content"] for part in parts) or "".join(asked[-1:])
    extra["messages"] = history
    messages = [*system_messages(instructions), *take_each(extra, "messages", _messages)]
    tools = [*take_each(extra, "function_tools", _tool), *take_each(extra, "output_tools", _tool)]
    settings = without_stamps(comparable(dict(params.model_settings or {})))
    for name in "timeout", "extra_headers":
        settings.pop(name, None)
    for name in "revealed_tool_names", "introduced_tool_names", "deferred_capability_ids":
        if name in extra:  # Sets, whose order differs from one process to the next.
            extra[name] = sorted(extra[name])
    extra |= settings
    return Request(messages, tools, take_settings(extra, extra), model)


def _tool(definition: Json) -> Iterator[ToolSpec]:
    for name in "metadata", "capability_id", "toolset_id":  # Never sent, and perhaps random.
        definition.pop(name, None)
    yield take_tool(definition, "parameters_json_schema")


def _messages(message: Json) -> Iterator[Message]:
    """Only a message's parts reach the model."""
    is_response, parts = message["kind"] == "response", message["parts"]
    message.clear()
    message["parts"] = parts
    if is_response:
        yield _response_message(message)
    else:
        yield from take_each(message, "parts", _request_part)


def _request_part(part: Json) -> Iterator[Message]:
    kind, id = take(part, "part_kind", str, ""), part.get("tool_call_id")
    if kind == "user-prompt" and isinstance(part.get("content"), list):
        items = part.pop("content")
        part["content"] = [item for item in items if not isinstance(item, str)]
        text = "\n".join(item for item in items if isinstance(item, str))
        yield Message("user", text, media=take_each(part, "content", _media))
        return
    content = part.pop("content", None)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    if id and "tool_name" in part:
        del part["tool_call_id"]
        is_error = kind == "retry-prompt" or take(part, "outcome", str, "success") != "success"
        yield Message("tool", text, tool_call_id=id, name=part.pop("tool_name"), is_error=is_error)
    else:
        part.pop("tool_call_id", None)  # A retry that answers no call has a random one.
        yield Message("system" if kind == "system-prompt" else "user", text)


def _media(item: Json) -> Iterator[Media]:
    if item.get("kind") == "binary":
        with suppress(EventgraphError, ValueError):
            yield Media(item["media_type"], urlsafe_b64decode(item["data"]))
            del item["data"]


def _response_message(response: Json) -> Message:
    parts = take_each(response, "parts", _response_part)
    return Message(
        "assistant",
        "\n\n".join(part for part in parts if isinstance(part, str)),
        [part for part in parts if isinstance(part, ToolCall)],
        thoughts=[part for part in parts if isinstance(part, Thought)],
    )


def _response_part(part: Json) -> Iterator[str | ToolCall | Thought]:
    match part["part_kind"]:
        case "text":
            yield take(part, "content", str, "")
        case "thinking":
            yield Thought(take(part, "content", str, ""))
        case "tool-call":
            yield take_call(part, "tool_name", "args", take(part, "tool_call_id", str, ""))
        case _:
            return
    del part["part_kind"]


def as_reply(data: Json) -> Reply:
    """`data` is a model operation's result: a response, or something that holds one."""
    response = _response_in(data)
    return Reply(
        _response_message(deepcopy(response)),
        _STOP_REASONS.get(response.get("finish_reason"), "end"),
        response.get("model_name") or "",
        _usage(response["usage"]),
        _server(response.get("provider_url") or ""),
        raw=data,
    )


def response_data(reply: Reply) -> Json:
    """What `as_reply` was given, unless the reply is a stub or has been edited."""
    message = reply.message
    if reply.raw and "usage" in _response_in(reply.raw):
        recorded = as_reply(reply.raw).message
        if (recorded.content, recorded.tool_calls) == (message.content, message.tool_calls):
            return reply.raw
    text = [{"part_kind": "text", "content": message.content}] if message.content else []
    calls = (
        {"part_kind": "tool-call", "tool_name": c.name, "args": c.arguments, "tool_call_id": c.id}
        for c in settle(reply, ()).message.tool_calls
    )
    return {"kind": "response", "model_name": reply.model, "parts": [*text, *calls]}


def _response_in(data: Json) -> Json:
    response: Json = data.get("response", data)
    return response


def _server(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(
        (parts.scheme, parts.netloc.rpartition("@")[2], parts.path.rstrip("/"), "", "")
    )


def _usage(counts: Json) -> Usage:
    """pydantic-ai gives 0 for a count that the server left out."""
    if not (counts.get("input_tokens") or counts.get("output_tokens")):
        return UNREPORTED
    return Usage(
        counts.get("input_tokens", 0),
        counts.get("output_tokens", 0),
        counts.get("cache_read_tokens", 0),
        counts.get("output_reasoning_tokens") or counts.get("details", {}).get("reasoning_tokens"),
        counts.get("cache_write_tokens", 0),
    )
