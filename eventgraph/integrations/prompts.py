"""Another library's model request as a `Request`, with nothing lost that could change the answer.

A reader takes out of the library's own data whatever a `Request` has a field for. What is left goes
into `settings.extra`, so two requests are equal only if their sources are:

    {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {...}}]}

gives `Message("user", "Hi")`, and leaves `{"content": [{"cache_control": {...}}]}`.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from zlib import crc32

from eventgraph.engine.context import Context, effect_call
from eventgraph.engine.effects import EffectCall
from eventgraph.models.durable import REQUEST
from eventgraph.models.messages import Message, Reply, Request, Settings, ToolCall, ToolSpec

Json = dict[str, Any]
T = TypeVar("T")

_LANES = 9999


def model_call(ctx: Context, function: Callable[..., Any], request: Request) -> EffectCall:
    """The effect of a model call. Chats that take turns are told apart by how they begin."""
    call = effect_call(ctx, "model", "model", function, {REQUEST: request}, True, Reply)
    first = next((n for n, m in enumerate(request.messages) if m.role != "system"), 0)
    opening = ascii([message.content for message in request.messages[: first + 1]])
    call.lane = 1 + crc32(opening.encode()) % _LANES
    return call


def take(source: Json, name: str, kind: type[T], default: T) -> T:
    """Remove a field and give its value, if that is of this type. Any other value stays."""
    return source.pop(name) if type(source.get(name)) is kind else default


def objects(items: object) -> list[Json]:
    """The objects in what should be a list of them."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def take_call(source: Json, name: str, arguments: str, id: str) -> ToolCall:
    """The call whose name and arguments are in these fields. Arguments that are no object stay."""
    call = ToolCall.parse(take(source, name, str, ""), source.get(arguments), id=id)
    if call.error is None:
        source.pop(arguments, None)
    return call


def take_tool(source: Json, parameters: str) -> ToolSpec:
    name, description = take(source, "name", str, ""), take(source, "description", str, "")
    return ToolSpec(name, description, take(source, parameters, dict, {}))


def take_each(source: Json, name: str, read: Callable[[Json], Iterable[T]]) -> list[T]:
    """What `read` takes from each object of a list. Their remains stay, each under its index."""
    items = take(source, name, list, [])
    taken = [each for item in objects(items) for each in read(item)]
    if remains := {str(index): item for index, item in enumerate(items) if _is_left(item)}:
        source[name] = remains
    return taken


def _is_left(item: object) -> bool:
    """Drops the fields that reading has emptied, and says whether anything remains."""
    if not isinstance(item, dict):
        return True
    for name in [name for name, value in item.items() if value is None or value == {}]:
        del item[name]
    return bool(item)


def take_settings(source: Json, extra: Json) -> Settings:
    """The settings that all formats share, and `extra`, which may be `source` itself."""

    def number(name: str) -> float | None:
        return float(source.pop(name)) if type(source.get(name)) in (int, float) else None

    temperature, top_p = number("temperature"), number("top_p")
    limit = source.pop("max_tokens") if type(source.get("max_tokens")) is int else None
    return Settings(temperature=temperature, top_p=top_p, max_tokens=limit, extra=extra or None)


def system_messages(text: str) -> list[Message]:
    return [Message("system", text)] if text else []
