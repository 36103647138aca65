"""Rewriting JSON schemas into the subsets that servers take.

What a subset cannot say goes into a description, so the model still reads it. Arguments and
reports are checked against their real types afterwards, whatever the model was shown.
"""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from eventgraph.models.vendors import SchemaForm

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_NESTED = (*_COMBINATORS, "prefixItems", "items", "additionalProperties", "not", "propertyNames")
_DEFINITIONS = ("$defs", "definitions")

_EXPANSIONS_MAX = 1000
"""Definitions that each use the next one twice would otherwise double the schema at every level."""
_REF_DEPTH_MAX = 32


def tool_schema(schema: Schema, form: SchemaForm) -> Schema:
    """The schema of a tool's arguments in `form`, and always with a plain object at the top."""
    if form != "full":
        schema = _Inliner(schema).inlined()
    elif any(key in schema for key in ("$ref", *_COMBINATORS)):
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        schema = _Inliner(schema, keeps_recursion=True).inlined() | definitions
    schema = _with_items({"type": "object", **_flattened(schema)})
    if form != "full":
        schema = _plain(schema)
    return _basic(schema) if form == "basic" else schema


def reply_schema(schema: Schema) -> Schema:
    """`schema` without `$ref`, unless it cannot do without. A server holds the model to it."""
    inliner = _Inliner(schema)
    inlined = inliner.inlined()
    return inlined if inliner.is_exact else schema


def closed_schema(schema: Schema) -> Schema | None:
    """`schema` as Claude's structured output takes it, or None if that would rule out answers.

    Every object must list its keys, so a mapping, a value of any type and recursion cannot be said.
    """
    inliner = _Inliner(schema)
    inlined = inliner.inlined()
    try:
        return inlined and _closed(inlined) if inliner.is_exact else None
    except _CannotClose:
        return None


def _map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy with `change` applied to each subschema, and not to data such as a default."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: visit(child) for name, child in value.items()}
        elif key in _NESTED:
            copy[key] = visit(value)
    return copy


def _described(schema: Schema, rules: Schema) -> Schema:
    if not rules:
        return schema
    note = f"Must also satisfy: {json.dumps(rules, ensure_ascii=False, default=str)}"
    return {**schema, "description": f"{schema.get('description', '')}\n{note}".lstrip()}


class _Inliner:
    """Puts each definition in the place of its `$ref`. One inside itself keeps only its type."""

    def __init__(self, root: Schema, *, keeps_recursion: bool = False) -> None:
        self._root, self._keeps_recursion = root, keeps_recursion
        self._open: list[str] = []
        self._expansions = 0
        self.is_exact = True

    def inlined(self) -> Schema:
        return self._inline(self._root)

    def _inline(self, schema: Schema) -> Schema:
        own = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
        ref = own.pop("$ref", None)
        own = _map_children(own, self._inline)
        match own:  # Older generators wrap a `$ref` so, and Ollama drops `allOf` too.
            case {"allOf": [dict(only)], **rest} if "properties" not in rest:
                own = {**only, **rest}
        return {**self._expand(ref), **own} if isinstance(ref, str) else own

    def _expand(self, ref: str) -> Schema:
        target = self._target(ref)
        self._expansions += 1
        is_too_large = self._expansions > _EXPANSIONS_MAX or len(self._open) >= _REF_DEPTH_MAX
        if target is None or ref in self._open or is_too_large:
            self.is_exact = False
            if self._keeps_recursion:
                return {"$ref": ref}
            kind = {"type": target["type"]} if target and "type" in target else {}
            return {**kind, "description": f"Another {ref.rpartition('/')[2]}."}
        self._open.append(ref)
        expanded = self._inline(target)
        self._open.pop()
        return expanded

    def _target(self, ref: str) -> Schema | None:
        document, *path = unquote(ref).split("/")
        found: Any = self._root if document == "#" else None
        for step in path:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else None


def _flattened(schema: Schema) -> Schema:
    """One object with the properties of all its branches. No vendor takes a choice at the top."""
    rules = {key: schema[key] for key in (*_COMBINATORS, "not", "enum") if key in schema}
    if not rules:
        return schema
    forms: dict[str, list[Any]] = {}
    required = list(schema.get("required", ()))
    for key in _COMBINATORS:
        branches = [_flattened(each) for each in rules.get(key, ()) if isinstance(each, dict)]
        for branch in branches:
            for name, form in branch.get("properties", {}).items():
                if form not in forms.setdefault(name, []):
                    forms[name].append(form)
            required += branch.get("required", ()) if key == "allOf" else ()
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    flat = {key: value for key, value in schema.items() if key not in rules}
    flat |= {"type": "object", "properties": merged | schema.get("properties", {})}
    if required:
        flat["required"] = list(dict.fromkeys(required))
    return _described(flat, rules)


def _types(schema: Schema) -> list[Any]:
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def _with_items(schema: Schema) -> Schema:
    """OpenAI refuses an array whose `items` is not one schema."""
    schema = _map_children(schema, _with_items)
    if "array" in _types(schema) and not isinstance(items := schema.get("items"), dict):
        positions = items if isinstance(items, list) else schema.get("prefixItems")
        schema["items"] = {"anyOf": positions} if positions else {}
    return schema


def _plain(schema: Schema) -> Schema:
    """Ollama drops `oneOf` and `const`, and refuses `true` or `false` as a property's schema."""
    schema = _map_children(schema, _plain)
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(properties := schema.get("properties"), dict):
        allowed = {name: form for name, form in properties.items() if form is not False}
        schema["properties"] = {
            name: {} if form is True else form for name, form in allowed.items()
        }
    return schema


_BASIC = ("type", "title", "description", "enum", "anyOf", "properties", "required", "items")


def _basic(schema: Schema) -> Schema:
    kept = {key: value for key, value in schema.items() if key in _BASIC}
    rules = {key: value for key, value in schema.items() if key not in (*_BASIC, "$schema")}
    return _described(_map_children(kept, _basic), rules)


# Claude's structured output.


_SHAPES = ("type", "anyOf", "allOf", "enum", "const")
_ENFORCED = (*_SHAPES, "properties", "required", "additionalProperties", "items")
_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
)


class _CannotClose(Exception):
    pass


def _closed(schema: Schema) -> Schema:
    schema = {("anyOf" if key == "oneOf" else key): value for key, value in schema.items()}
    if "object" in _types(schema) or "properties" in schema:
        others = schema.get("additionalProperties", "properties" not in schema)
        if others is not False:
            raise _CannotClose
        schema = {"type": "object", "properties": {}, **schema, "additionalProperties": False}
    if "array" in _types(schema):
        schema = _with_items(schema)
    if not any(key in schema for key in _SHAPES):
        raise _CannotClose
    kept = {key: value for key, value in schema.items() if _is_taken(key, value)}
    rules = {key: value for key, value in schema.items() if key not in kept}
    return _described(_map_children(kept, _closed), rules)


def _is_taken(key: str, value: object) -> bool:
    if key == "format":
        return value in _FORMATS
    return value in (0, 1) if key == "minItems" else key in (*_ENFORCED, "title", "description")
