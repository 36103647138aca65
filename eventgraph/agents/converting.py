"""Building a typed value from the JSON that a model wrote, with every bound enforced."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args, get_origin

import msgspec
from msgspec import ValidationError

from eventgraph.agents import hints

Converter = Callable[[Any], Any]


def from_json(data: Any, hint: Any) -> Any:
    """Build a `hint`, forgiving the likes of "3" for 3. Raises `msgspec.ValidationError`."""
    return converter_to(hint)(data)


def converter_to(hint: Any) -> Converter:
    """`from_json` for one hint, to keep for many values."""
    return _Converters().of(hint)


class _Converters:
    """Reads each hint once, however many items have it."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, Converter]] = []  # A hint need not be hashable.

    def of(self, hint: Any) -> Converter:
        for known, converter in self._known:
            if known is hint:
                return converter
        made = partial(_by_msgspec, hint)
        if not hints.is_plain(hint):
            base, notes = hints.split(hint)
            made = partial(_checked, self._unchecked(base, notes), notes)
        self._known.append((hint, made))
        return made

    def _unchecked(self, base: Any, notes: list[Any]) -> Converter:
        if hints.is_pydantics(base, notes):
            return partial(_by_pydantic, hints.pydantic_adapter(base, notes))
        if hints.is_plain(base):
            return partial(_by_msgspec, base)
        if (fields := hints.fields_of(base)) is not None:
            return partial(self._record, base, fields)
        if get_origin(base) in hints.UNIONS:
            return partial(self._member, {each: _keys_of(each) for each in get_args(base)})
        if get_origin(base) in hints.MAPPINGS:
            return partial(self._mapping, *get_args(base))
        if get_origin(base) in hints.COLLECTIONS:
            return partial(self._collection, base)
        return partial(_by_msgspec, base)

    def _at(self, place: object, data: Any, hint: Any) -> Any:
        try:
            return self.of(hint)(data)
        except ValidationError as error:
            raise ValidationError(f"at {place!r}: {error}") from None

    def _collection(self, hint: Any, data: Any) -> Any:
        items, kinds = msgspec.convert(data, list), get_args(hint)
        if not hints.is_fixed_tuple(hint):
            kinds = kinds[:1] * len(items)
        elif len(kinds) != len(items):
            raise ValidationError(f"Expected {len(kinds)} items, got {len(items)}")
        built = [self._at(index, item, kinds[index]) for index, item in enumerate(items)]
        return hints.COLLECTIONS[get_origin(hint)](built)

    def _mapping(self, keys: Any, values: Any, data: Any) -> dict[Any, Any]:
        items = msgspec.convert(data, dict).items()
        return {self._at(key, key, keys): self._at(key, item, values) for key, item in items}

    def _record(self, cls: Any, fields: dict[str, hints.Field], data: Any) -> Any:
        if hints.is_named_tuple(cls) and isinstance(data, list):
            data = dict(zip(fields, data, strict=True))
        data, tag = msgspec.convert(data, dict), hints.tag_of_struct(cls)
        problems = [f"{key!r} must be {v!r}" for key, v in tag.items() if data.get(key, v) != v]
        problems += (f"{k!r} is missing" for k, f in fields.items() if f.required and k not in data)
        if getattr(getattr(cls, "__struct_config__", None), "forbid_unknown_fields", False):
            problems += (f"there is no field {key!r}" for key in data.keys() - {*fields, *tag})
        if problems:
            raise ValidationError(", ".join(problems))
        given = {
            f.name: self._at(key, data[key], f.hint) for key, f in fields.items() if key in data
        }
        return (get_origin(cls) or cls)(**given)

    def _member(self, members: dict[Any, set[str] | None], data: Any) -> Any:
        problems = []
        for member in _likeliest(members, data):
            try:
                return self.of(member)(data)
            except ValidationError as error:
                name = getattr(hints.split(member)[0], "__name__", member)
                problems.append(f"As {name}: {error}")
        raise ValidationError(". ".join(problems))


def _likeliest(members: dict[Any, set[str] | None], data: Any) -> list[Any]:
    """The members of a union to try, in order. A class that would drop more keys is left out."""
    if not isinstance(data, dict):
        return sorted(members, key=lambda member: hints.split(member)[0] is not type(data))
    dropped = {each: len(data.keys() - keys) for each, keys in members.items() if keys is not None}
    classes = [each for each, count in dropped.items() if count == min(dropped.values())]
    return classes + [each for each in members if each not in dropped]


def _keys_of(member: Any) -> set[str] | None:
    """The keys that a class takes. None for any other type."""
    base, _ = hints.split(member)
    if hasattr(base, "model_fields"):
        return {field.alias or name for name, field in base.model_fields.items()}
    fields = hints.fields_of(base)
    return None if fields is None else {*fields, *hints.tag_of_struct(base)}


def _by_msgspec(hint: Any, data: Any) -> Any:
    return msgspec.convert(data, hint, strict=False, dec_hook=lambda cls, given: cls(given))


def _by_pydantic(adapter: Any, data: Any) -> Any:
    """A strict model takes text for a date, or a list for a tuple, only if it reads JSON itself."""
    try:
        return adapter.validate_python(data)
    except ValueError:
        return adapter.validate_json(json.dumps(data))


def _checked(convert: Converter, notes: list[Any], data: Any) -> Any:
    try:
        value = convert(data)
        if value is not None and notes:
            _check_bounds(value, notes)
    except (TypeError, ValueError) as error:
        raise ValidationError(str(error)) from error
    return value


def _check_bounds(value: Any, notes: list[Any]) -> None:
    for bound, limit in hints.bounds_in(notes):
        if not bound.holds(value, limit):
            raise ValueError(f"Expected {bound.wording} {getattr(limit, 'pattern', limit)}")
    for note in notes:
        zoned = note.tz if isinstance(note, msgspec.Meta) else None
        if zoned is not None and zoned != (value.tzinfo is not None):
            raise ValueError(f"Expected a time {'with' if zoned else 'without'} a time zone")
    for holds in hints.predicates_in(notes):
        if not holds(value):
            raise ValueError(f"Expected a value that passes {getattr(holds, '__name__', holds)}")


# Models often send a list or an object as JSON text.


_JSON_TYPES = {list: "array", dict: "object", type(None): "null"}
_REFERENCES_MAX = 32
"""How many references in a row are followed, since a server's schema may go in a circle."""


def with_text_decoded(data: Any, schema: dict[str, Any]) -> Any:
    """The data with JSON text decoded, wherever the schema takes what it spells and no text."""
    return _decoded(data, [schema], schema)


def _decoded(data: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    if not isinstance(data, str | list | dict):
        return data
    options = [option for schema in schemas for option in _options(schema, root)]
    if not options or not all("type" in option for option in options):
        return data
    if isinstance(data, str) and not _of_type(options, "string"):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            spelled = msgspec.json.decode(data)
            if type(spelled) in _JSON_TYPES and _of_type(options, _JSON_TYPES[type(spelled)]):
                data = spelled
    if isinstance(data, list):
        arrays = _of_type(options, "array")
        return [_decoded(v, [_item(each, n) for each in arrays], root) for n, v in enumerate(data)]
    if isinstance(data, dict):
        objects = _of_type(options, "object")
        return {key: _decoded(value, _property(objects, key), root) for key, value in data.items()}
    return data


def _options(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives of a schema, with references followed. One with no type takes anything."""
    pending, options, followed = [schema], [], 0
    while pending:
        match pending.pop():
            case {"$ref": str(reference)} if followed < _REFERENCES_MAX:
                named = root.get("$defs") or root.get("definitions") or {}
                pending.append(named.get(reference.rpartition("/")[2]))
                followed += 1
            case {"type": str() | list()} as typed:
                options.append(typed)
            case {"anyOf": list(members)} | {"oneOf": list(members)} | {"allOf": [_] as members}:
                pending += members
            case _:
                options.append({})
    return options


def _of_type(options: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [option for option in options if name in option["type"]]  # One name, or a list of them.


def _item(array: dict[str, Any], index: int) -> Any:
    leading = array.get("prefixItems", ())
    return leading[index] if index < len(leading) else array.get("items")


def _property(objects: list[dict[str, Any]], key: str) -> list[Any]:
    found = ((o.get("properties") or {}).get(key, o.get("additionalProperties")) for o in objects)
    return [schema for schema in found if schema not in (None, False)]
