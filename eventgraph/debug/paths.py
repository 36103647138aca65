"""Paths inside stored values, such as `terms.tax.parts[0]`: reading them, and following them.

A path sees a value as people are shown it: a class as its fields, and a tuple or a set as a list.
`opened` gives that view of one level, with the way back to stored data.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from msgspec import UNSET

from eventgraph.core.codec.shapes import dict_wire
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import MODEL, NAMED, Wire, tag_of, tagged
from eventgraph.core.errors import InvalidArgument

ValuePath: TypeAlias = tuple[Any, ...]
Parts: TypeAlias = dict[Any, Wire] | list[Wire]

_QUOTED = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_KEY = re.compile(rf"\.([^.\[\]]+)|\[(0|-?[1-9][0-9]{{0,17}}|{_QUOTED})\]")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def split_path(text: str, channels: Collection[str]) -> tuple[str, ValuePath]:
    """The channel that `text` begins with, and the keys after it. A channel's own dots win."""
    starts = (
        name for name in channels if text == name or text.startswith((f"{name}.", f"{name}["))
    )
    channel = max(starts, key=len, default=None)
    if channel is None:
        return re.split(r"[.\[]", text)[0] or text, ()
    keys, at = [], len(channel)
    while at < len(text):
        if not (match := _KEY.match(text, at)):
            example = 'terms.tax.parts[0] or prices["a.b"]'
            raise InvalidArgument(f"{text!r} is not a path such as {example}.")
        keys.append(match[1] or json.loads(match[2], strict=False))
        at = match.end()
    return channel, tuple(keys)


def opened(value: Wire) -> tuple[Parts | None, Callable[[Any], Wire]]:
    """The value's parts, or None if it has none, and what makes such a value of other parts."""
    tag = tag_of(value)
    if tag is None:
        return (value if isinstance(value, list | dict) else None), lambda parts: parts
    data = value["v"]
    if tag == NAMED:
        inner, close = opened(data[1])
        return inner, lambda parts: tagged(NAMED, [data[0], close(parts)])
    if tag == MODEL:
        inner, close = opened(data["fields"])
        return inner, lambda parts: tagged(MODEL, data | {"fields": close(parts)})
    if tag == "dict":
        keys = {plain(key): key for key, _ in data}
        inner = {plain(key): part for key, part in data}
        return inner, lambda parts: dict_wire([(keys.get(k, k), v) for k, v in parts.items()])
    if tag in ("tuple", "set", "frozenset"):
        return data, lambda parts: tagged(tag, parts)
    return None, lambda parts: parts


def part_at(value: Wire, path: ValuePath) -> Wire:
    """What the value holds there, or `msgspec.UNSET`. The key "0" also finds the item 0."""
    for key in path:
        parts, _ = opened(value)
        index = int(key) if isinstance(key, str) and _INTEGER.fullmatch(key) else key
        if isinstance(parts, dict):
            value = parts.get(key, parts.get(index, UNSET))
        elif parts and isinstance(index, int) and -len(parts) <= index < len(parts):
            value = parts[index]
        else:
            return UNSET
    return value


def with_part(value: Wire, path: ValuePath, part: Wire) -> Wire:
    """A copy with `part` at a path whose parent exists. `msgspec.UNSET` removes what is there."""
    if not path:
        return part
    key, (parts, close) = path[0], opened(value)
    new = with_part(part_at(value, (key,)), path[1:], part)
    if isinstance(parts, list):
        return close([*parts[:key], *([] if new is UNSET else [new]), *parts[key + 1 :]])
    return close({k: v for k, v in {**(parts or {}), key: new}.items() if v is not UNSET})
