"""An agent's types as JSON schemas, and a model's JSON checked against them."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import PurePath
from types import UnionType
from typing import Any, TypeVar, get_type_hints

import msgspec

from eventgraph.core.codec.records import is_typed_dict, typed_dict_fields
from eventgraph.core.errors import InvalidArgument

# Checks of the arguments that describe an agent or a profile.


T = TypeVar("T")


def check_kind(parameter: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"`{parameter}` is {expected}, not {value!r:.80}.")


def listed(parameter: str, items: Iterable[T]) -> tuple[T, ...]:
    """The items. A string is one item, never its characters."""
    if not isinstance(items, Iterable):
        raise InvalidArgument(f"`{parameter}` is a list, not {items!r:.80}.")
    return (items,) if isinstance(items, str) else tuple(items)  # type: ignore[return-value]


# Between Python's types and the JSON that a model reads and writes.


def object_schema(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON schema of an object with fields of these types. Raises `TypeError` without one."""
    definitions: dict[str, Any] = {}

    def other_schema(cls: Any) -> dict[str, Any]:
        if hasattr(cls, "model_json_schema"):
            schema: dict[str, Any] = cls.model_json_schema()
            definitions.update(schema.pop("$defs", {}))  # Its references start at the root.
            return schema
        if issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(f"{cls.__name__} has no JSON form")

    schemas, named = msgspec.json.schema_components(fields.values(), schema_hook=other_schema)
    schema: dict[str, Any] = {
        "type": "object",
        "properties": dict(zip(fields, schemas, strict=True)),
    }
    if named or definitions:
        schema["$defs"] = named | definitions
    _give_items(schema)
    return schema


def _give_items(schema: Any) -> None:
    """OpenAI refuses an array's schema that says nothing of its items."""
    if isinstance(schema, dict) and schema.get("type") == "array" and not schema.get("items"):
        schema["items"] = {}
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _give_items(part)


def from_json(data: Any, hint: Any) -> Any:
    """Build a `hint`, forgiving the likes of "3" for 3. Raises `msgspec.ValidationError`."""
    return msgspec.convert(data, hint, strict=False, dec_hook=_other_from_json)


def _other_from_json(cls: Any, data: Any) -> Any:
    return cls.model_validate(data) if hasattr(cls, "model_validate") else cls(data)


def to_text(value: object) -> str:
    """Text as it is, and anything else as JSON or, failing that, as its `repr`."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Generator):
        value = list(value)
    try:
        return json.dumps(msgspec.to_builtins(value, enc_hook=_other_to_json), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _other_to_json(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


# An agent's types as JSON schemas, and a model's JSON checked against them.


class Unfit(Exception):
    """Data does not fit a type."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


def schema_of(kind: Any) -> dict[str, Any]:
    """With a class's own fields at the top, where servers want them. Raises `TypeError`."""
    holder = object_schema({"value": kind})
    schema, named = holder["properties"]["value"], holder.get("$defs", {})
    if "$ref" in schema:
        reference = json.dumps(schema["$ref"])
        name = schema["$ref"].rpartition("/")[2]
        schema = named[name] if reference in json.dumps(named) else named.pop(name)
    return dict(schema, **{"$defs": named}) if named else dict(schema)


def convert(data: Any, kind: Any) -> Any:
    """Build a `kind`. Raises `Unfit`, with a problem for each field that has one."""
    try:
        return from_json(data, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        found = list(_field_problems(data, kind)) if isinstance(data, dict) else []
        raise Unfit(found or [str(error)]) from None


def _field_problems(data: dict[str, Any], kind: Any) -> Iterator[str]:
    """msgspec stops at the first problem, and a model gets only one try to mend them all."""
    hints = _fields(kind)
    required = schema_of(kind).get("required", ())
    for name, hint in hints.items():
        if name in data:
            try:
                from_json(data[name], hint)
            except (msgspec.ValidationError, RecursionError) as error:
                yield f"{name!r}: {error}"
        elif name in required:
            yield f"{name!r} is missing"


def _fields(kind: Any) -> dict[str, Any]:
    """There are none for a pydantic model, whose one error lists every problem."""
    if is_typed_dict(kind):
        return {name: hint for name, (hint, _) in typed_dict_fields(kind).items()}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind, include_extras=True) if is_dataclass(kind) else {}
