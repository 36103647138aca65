"""Between Python's types and the JSON that a model reads and writes.

A type goes out to a model as a JSON schema, and a value as text. What comes back is converted to
the type, with problems worded so that the model can mend them. msgspec does most of the work;
pydantic models and paths are added through its hooks.
"""

import json
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any, get_type_hints

import msgspec

from eventgraph.core.codec.records import is_typed_dict, typed_dict_fields

# Types as schemas, and values as JSON.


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
    _add_missing_items(schema)
    return schema


def _add_missing_items(schema: Any) -> None:
    """OpenAI refuses an array's schema that says nothing of its items."""
    if isinstance(schema, dict) and schema.get("type") == "array" and not schema.get("items"):
        schema["items"] = {}
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _add_missing_items(part)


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


# An agent's input and output.


class DoesNotFit(Exception):
    """Data does not fit a type."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


def schema_of(kind: Any) -> dict[str, Any]:
    """The schema of a type, with a class's fields at the top level, where servers want them.

    Raises `TypeError` for a type that has no JSON form.
    """
    holder = object_schema({"value": kind})
    schema, named = holder["properties"]["value"], holder.get("$defs", {})
    if "$ref" in schema:
        reference = json.dumps(schema["$ref"])
        name = schema["$ref"].rpartition("/")[2]
        schema = named[name] if reference in json.dumps(named) else named.pop(name)
    return dict(schema, **{"$defs": named}) if named else dict(schema)


def convert(data: Any, kind: Any) -> Any:
    """Build a `kind`. Raises `DoesNotFit`, with a problem for each field that has one."""
    try:
        return from_json(data, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        found = list(_field_problems(data, kind)) if isinstance(data, dict) else []
        raise DoesNotFit(found or [str(error)]) from None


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
    """The type of each field. A pydantic model gives none, as its error lists every problem."""
    if is_typed_dict(kind):
        return {name: hint for name, (hint, _) in typed_dict_fields(kind).items()}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind, include_extras=True) if is_dataclass(kind) else {}


# Finding a typed value in a model's reply.


_FENCED = re.compile(r"```[\w-]*[ \t]*\n(.*?)```", re.DOTALL)
_OPENING = re.compile(r'\{(?=\s*["}])|\[')
_DECODER = json.JSONDecoder(strict=False)


def find_value(text: str, kind: Any) -> Any:
    """The first JSON value that fits `kind`: the whole reply, then in fences, then in prose.

    Of several in fences or in prose the last is tried first, since a model may quote its input or
    correct itself. Raises `DoesNotFit`, with the problems of the longest.
    """
    if kind is str:
        return text
    failures: list[tuple[int, DoesNotFit]] = []
    for data, length in [*_whole(text), *reversed(list(_embedded(text)))]:
        try:
            return convert(data, kind)
        except DoesNotFit as error:
            failures.append((length, error))
    if not failures:
        raise DoesNotFit(["the reply holds no valid JSON"])
    raise max(failures, key=lambda found: found[0])[1]


def _whole(text: str) -> Iterator[tuple[Any, int]]:
    for block in (text, *reversed(_FENCED.findall(text))):
        with suppress(ValueError, RecursionError):
            yield _DECODER.decode(block), len(block)


def _embedded(text: str) -> Iterator[tuple[Any, int]]:
    end = 0
    while opening := _OPENING.search(text, end):
        try:
            data, end = _DECODER.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, opening.end())  # A part of broken JSON is no value.
        except (ValueError, RecursionError):
            return
        else:
            yield data, end - opening.start()
