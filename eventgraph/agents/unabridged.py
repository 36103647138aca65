"""Any Python value as JSON data, with nothing left out.

The display of an array or a table drops rows and cuts text, and that of an iterator shows nothing.
So these are taken apart, wherever they stand in a value. They are known by their methods, since
none of their libraries may be imported here.
"""

import json
from collections import UserString
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

import msgspec

from eventgraph.core.errors import LimitExceeded

ITEMS_MAX = 1_000_000
"""How many items an iterator may yield, since it may never end."""

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LISTING_METHODS = ("to_dicts", "to_pylist", "tolist", "to_list")
"""The methods by which polars, Arrow, numpy and pandas give their data as a list."""
_TABLE_MARKS = ("iloc", *_LISTING_METHODS)


def as_data(value: Any) -> Any:
    """Raises `RecursionError` for a value that holds itself."""
    return msgspec.to_builtins(_opened(value), enc_hook=_other_as_data)


def all_items(items: Iterable[Any]) -> list[Any]:
    check_item_count(len(listed := list(islice(items, ITEMS_MAX + 1))))
    return listed


def check_item_count(count: int) -> None:
    if count > ITEMS_MAX:
        message = f"The result yields over {ITEMS_MAX:,} items. Return a part of them."
        raise LimitExceeded(message, limit=ITEMS_MAX)


def _opened(value: Any) -> Any:
    """The value with every container in it, at any depth, as one that msgspec knows."""
    if type(value) in _SCALARS or isinstance(value, type | Enum):
        return value
    if isinstance(value, Mapping):
        return {_key(key): _opened(item) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        return _opened_struct(value)
    if hasattr(type(value), "model_dump"):
        try:
            return value.model_dump(mode="json", fallback=as_data)
        except (TypeError, ValueError):  # It has no JSON form, as with bytes that are not text.
            return _opened(value.model_dump())
    contents = _contents(value)
    if contents is not value:
        return _opened(contents)
    if isinstance(value, str | UserString | bytes | bytearray):
        return value
    if isinstance(value, Iterator | range):
        value = all_items(value)
    return [_opened(item) for item in value] if isinstance(value, Collection) else value


def _opened_struct(value: msgspec.Struct) -> msgspec.Struct:
    """It stays a `Struct`, so that its tag and its names in JSON hold."""
    opened = copy(value)
    for name in value.__struct_fields__:
        msgspec.structs.force_setattr(opened, name, _opened(getattr(value, name)))
    return opened


def _contents(value: Any) -> Any:
    """What a record, a table or an array holds. Any other value is returned as it is."""
    kind = type(value)
    if is_dataclass(value):
        held = {each.name: getattr(value, each.name, msgspec.UNSET) for each in fields(value)}
        return {name: item for name, item in held.items() if item is not msgspec.UNSET}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(kind, "iloc"):
        return _table(value)
    if hasattr(kind, "astype") and getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
        return value.astype(str).tolist()  # Nanoseconds would be listed as bare numbers.
    for method in _LISTING_METHODS:
        if hasattr(kind, method):
            listed = getattr(value, method)()
            return str(value) if type(listed) is kind else listed  # A long double lists itself.
    return value


def _table(table: Any) -> dict[str, Any]:
    """A DataFrame or a Series. Labels may repeat, so they cannot be the keys of an object."""
    labels = {"index": table.index}
    if any(name is not None for name in table.index.names):
        labels = {"index_names": list(table.index.names), **labels}
    if table.ndim == 1:
        return {"name": table.name, **labels, "data": table.tolist()}
    rows = list(table.itertuples(index=False, name=None))
    return {"columns": table.columns, **labels, "data": rows}


def _key(key: Any) -> Any:
    data = key if type(key) in _SCALARS else as_data(key)
    return data if type(data) in _SCALARS else json.dumps(data, ensure_ascii=False)


def _other_as_data(value: Any) -> Any:
    opened = _opened(value)  # It may be a field of an attrs class, which msgspec has taken apart.
    if opened is not value:
        return opened
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    has_display = any("__repr__" in vars(cls) for cls in type(value).__mro__[:-1])
    if has_display and any(hasattr(type(v), m) for v in public.values() for m in _TABLE_MARKS):
        return _opened(public)  # Its display would hold that of an array or a table.
    return str(value)
