"""Tuples that are stored again and again, such as the tool specs in each of an agent's requests.

    self._specs = Constant(specs)               # For as long as this is kept,
    once(specs, ("wire", depth), encode)        # `encode` is called only the first time.

Their records may hold dicts, which cannot be frozen. So each use compares the tuple's JSON with
what it was, which is far quicker than to encode it.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from eventgraph.core.codec.wire import to_json

T = TypeVar("T")

_by_id: "WeakValueDictionary[int, Constant]" = WeakValueDictionary()


class Constant:
    def __init__(self, items: tuple[Any, ...]) -> None:
        self.items = items
        self.known: tuple[bytes, dict[Hashable, Any]] = b"", {}
        """Its JSON, and what has been worked out for that."""
        if items:
            _by_id[id(items)] = self


def is_constant(items: object) -> bool:
    return id(items) in _by_id


def once(items: tuple[Any, ...], key: Hashable, work_out: Callable[[], T]) -> T:
    """What `work_out` gives. For an unchanged `Constant`, what it last gave under `key`."""
    if (constant := _by_id.get(id(items))) is None:
        return work_out()
    try:
        text = to_json(items)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return work_out()
    known_text, results = constant.known
    if text != known_text:
        constant.known = text, (results := {})
    if key not in results:
        results[key] = work_out()
    result: T = results[key]
    return result
