"""Between Python's types and the JSON that a model reads and writes."""

import json
from collections.abc import Generator, Mapping
from pathlib import PurePath
from typing import Any

import msgspec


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
