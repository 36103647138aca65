"""Between Python's types and the JSON that a model reads and writes.

A type goes out to a model as a JSON schema, and a value as text. What comes back is converted to
the type, with problems worded so that the model can mend them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain, count
from math import isfinite
from pathlib import PurePath
from typing import Any, get_args, get_origin

import msgspec

from eventgraph.agents import hints
from eventgraph.agents.converting import from_json, with_text_decoded
from eventgraph.agents.unabridged import as_data

Schema = dict[str, Any]

_DEFINITIONS = "#/$defs/"
_LENGTH_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}

# Types as schemas, and values as JSON.


def object_schema(fields: Mapping[str, Any]) -> Schema:
    """The JSON schema of an object with fields of these types. Raises `TypeError` without one."""
    writer = _SchemaWriter()
    schema = {"type": "object", "properties": {name: writer.of(fields[name]) for name in fields}}
    if writer.definitions:
        schema["$defs"] = writer.definitions
    _add_missing_items(schema)
    return schema


class _SchemaWriter:
    """Writes schemas that share their `definitions`, in which each class has a name of its own."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._names: dict[Any, str] = {}

    def of(self, hint: Any) -> Schema:
        if hints.is_plain(hint):
            return self._by_msgspec(hint)
        base, notes = hints.split(hint)
        if hints.is_pydantics(base, notes):
            schema = hints.pydantic_adapter(base, notes).json_schema()
            schema = self._adopted(schema, schema.pop("$defs", {}))
        else:
            schema = self._of_parts(base)
        if description := description_in(notes):
            schema["description"] = description
        for bound, limit in hints.bounds_in(notes):
            _add_bound(schema, bound, limit)
        return schema

    def _of_parts(self, base: Any) -> Schema:
        origin, members = get_origin(base), get_args(base)
        if hints.is_plain(base):
            return self._by_msgspec(base)
        if (fields := hints.fields_of(base)) is not None:
            return self._of_record(base, fields)
        if origin in hints.UNIONS:
            return {"anyOf": [self.of(member) for member in members]}
        if origin in hints.MAPPINGS:
            keys, values = map(self.of, members)
            names = {"propertyNames": keys} if keys.keys() & {"pattern", "maxLength"} else {}
            return {"type": "object", "additionalProperties": values, **names}
        if hints.is_fixed_tuple(base):
            size = dict.fromkeys(["minItems", "maxItems"], len(members))
            return {"type": "array", "prefixItems": [self.of(each) for each in members], **size}
        if origin in hints.COLLECTIONS:
            return {"type": "array", "items": self.of(members[0])}
        return self._by_msgspec(base)

    def _of_record(self, cls: Any, fields: dict[str, hints.Field]) -> Schema:
        if cls not in self._names:  # It is named first, since a field may refer back to it.
            name = self._names[cls] = self._free_name(cls.__name__, {})
            schema = self.definitions[name] = {"title": cls.__name__, "type": "object"}
            tag = hints.tag_of_struct(cls)
            properties: Schema = {key: {"enum": [value]} for key, value in tag.items()}
            for key, field in fields.items():
                default = {"default": field.default} if is_json_scalar(field.default) else {}
                properties[key] = self.of(field.hint) | default
            required = [*tag, *(key for key, field in fields.items() if field.required)]
            schema.update({"properties": properties, "required": required})
        return {"$ref": _DEFINITIONS + self._names[cls]}

    def _by_msgspec(self, hint: Any) -> Schema:
        (schema,), named = msgspec.json.schema_components([hint], schema_hook=_other_schema)
        return self._adopted(schema, named)

    def _adopted(self, schema: Schema, named: dict[str, Schema]) -> Schema:
        """Take in a schema that was written apart, whose names may mean other classes here."""
        if any(self.definitions.get(name, each) != each for name, each in named.items()):
            # Two that read alike may refer to different namesakes, so all are renamed.
            names = {n: self._free_name(n, named) for n in named if n in self.definitions}
            named = {names.get(name, name): _renamed(each, names) for name, each in named.items()}
            schema = _renamed(schema, names)
        self.definitions |= named
        return schema

    def _free_name(self, name: str, also_taken: Mapping[str, object]) -> str:
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        return next(n for n in names if n not in self.definitions and n not in also_taken)


def _renamed(schema: Any, names: Mapping[str, str]) -> Any:
    if isinstance(schema, dict):
        return {key: _renamed(part, names) for key, part in schema.items()}
    if isinstance(schema, list):
        return [_renamed(part, names) for part in schema]
    if isinstance(schema, str) and schema.startswith(_DEFINITIONS):
        name = schema.removeprefix(_DEFINITIONS)
        return _DEFINITIONS + names.get(name, name)
    return schema


def _other_schema(cls: Any) -> Schema:
    if issubclass(cls, PurePath):
        return {"type": "string"}
    raise TypeError(f"{cls.__name__} has no JSON form")


def _add_bound(schema: Schema, bound: hints.Bound, limit: Any) -> None:
    """A bound that JSON Schema cannot state, as on a date, goes into the description."""
    kind = schema.get("type", "")
    if "anyOf" in schema:
        for member in (each for each in schema["anyOf"] if each.get("type") != "null"):
            _add_bound(member, bound, limit)
    elif bound.keyword == "pattern":
        schema["pattern"] = getattr(limit, "pattern", limit)
    elif bound.keyword in ("min", "max") and kind in _LENGTH_KEYWORDS:
        _tighten(schema, bound.keyword + _LENGTH_KEYWORDS[kind], limit)
    elif kind in ("integer", "number"):
        _tighten(schema, bound.keyword, float(limit) if isinstance(limit, Decimal) else limit)
    else:
        said = f"{schema.get('description', '')} Give {bound.wording} {limit}."
        schema["description"] = said.lstrip()


def _tighten(schema: Schema, keyword: str, limit: float) -> None:
    """Of two bounds of one kind, as where an alias is bounded again, the stricter is shown."""
    stricter = min if "max" in keyword.lower() else max
    schema[keyword] = stricter(limit, schema.get(keyword, limit))


def description_in(notes: list[Any]) -> str | None:
    texts = (getattr(note, "description", note) for note in notes)
    return next((text for text in texts if isinstance(text, str)), None)


def is_json_scalar(value: Any) -> bool:
    return type(value) in (bool, int, str) or (type(value) is float and isfinite(value))


def _add_missing_items(schema: Any) -> None:
    """OpenAI refuses an array's schema that says nothing of its items."""
    if isinstance(schema, dict) and schema.get("type") == "array" and not schema.get("items"):
        schema["items"] = {}
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _add_missing_items(part)


def to_text(value: object) -> str:
    """Text as it is, and anything else as JSON or, if it holds itself, as its `repr`."""
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return json.dumps(as_data(value), ensure_ascii=False)
    except RecursionError:
        return repr(value)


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
        data = with_text_decoded(data, schema_of(kind))
        return from_json(data, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        found = list(_field_problems(data, kind)) if isinstance(data, dict) else []
        raise DoesNotFit(found or [str(error)]) from None


def _field_problems(data: dict[str, Any], kind: Any) -> Iterator[str]:
    """msgspec stops at the first problem, and a model gets only one try to mend them all."""
    for name, field in (hints.fields_of(kind) or {}).items():
        if name in data:
            try:
                from_json(data[name], field.hint)
            except (msgspec.ValidationError, RecursionError) as error:
                yield f"{name!r}: {error}"
        elif field.required:
            yield f"{name!r} is missing"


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
        with suppress(DoesNotFit):  # A choice among words may come without its quotes.
            return convert(text.strip(), kind)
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
