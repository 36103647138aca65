"""An agent's types as JSON schemas, and a model's JSON checked against them."""

import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, get_type_hints

import msgspec

from eventgraph.agents.tools.jsontypes import from_json, object_schema
from eventgraph.core.codec.hints import is_typed_dict, typed_dict_fields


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
