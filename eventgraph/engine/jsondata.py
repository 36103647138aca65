"""`to_data`: results, states and events as JSON data, for a response or a message.

It is for readers outside Python, so a value is written as its usual JSON and cannot be read back
as its type. It leaves out what a client has no use for and should not see: tracebacks, and the
whole state beside every token.
"""

import dataclasses
from collections.abc import Collection, Mapping
from enum import Enum
from math import isfinite
from pathlib import PurePath
from typing import Any

import msgspec

from eventgraph.core.codec.wire import without_numpy
from eventgraph.core.errors import EventgraphError, InvalidValue
from eventgraph.core.events import Fault, Usage
from eventgraph.engine.outcomes import storable
from eventgraph.engine.results import StepCompleted, StreamEvent


def to_data(value: Any) -> Any:
    """A result, state, event or error, or any value of a state, as what `json.dumps` takes.

    An event has its class's name as `type`. Only a `StepCompleted` has its `state`. Times are in
    ISO 8601, bytes in base64, and a float that JSON lacks is "nan", "inf" or "-inf".
    """
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, Enum):
        return to_data(value.value)
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, float):
        return float(value) if isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {_key(key): to_data(item) for key, item in value.items()}
    if (parts := _parts(value)) is not None:
        return to_data(parts)
    if (item := without_numpy(value)) is not value:
        return to_data(item)
    if isinstance(value, Collection) and not isinstance(value, bytes | bytearray | memoryview):
        return [to_data(item) for item in value]
    try:
        return to_data(str(value) if isinstance(value, PurePath) else msgspec.to_builtins(value))
    except TypeError:
        raise InvalidValue(f"A {type(value).__name__} has no JSON form.") from None


def _key(key: Any) -> str:
    data = to_data(key)
    return data if isinstance(data, str) else msgspec.json.encode(data).decode()


def _parts(value: Any) -> Any:
    """What a record is written as. None for any other value."""
    if isinstance(value, Fault):
        return {"type": value.type, "message": value.message}
    if isinstance(value, BaseException):
        ours = vars(value) if isinstance(value, EventgraphError) else {}
        facts = {name: ours[name] for name in ("thread", "node") if ours.get(name)}
        return {"type": type(value).__name__, "message": str(value), **facts}
    if isinstance(value, Usage):
        return {**msgspec.structs.asdict(value), "total_tokens": value.total_tokens}
    if isinstance(value, msgspec.Struct):
        return _struct_parts(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # As for bytes that are not text.
            return value.model_dump()
    return None


def _struct_parts(value: msgspec.Struct) -> dict[str, Any]:
    config = value.__struct_config__
    parts = {} if config.tag is None else {config.tag_field or "type": config.tag}
    for name, written in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True):
        if (part := getattr(value, name)) is not msgspec.UNSET:
            parts[written] = part
    if isinstance(value, StreamEvent) and not isinstance(value, StepCompleted):
        del parts["state"]
    return parts
