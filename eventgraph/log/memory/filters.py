"""A search's `filter`: the values that an item's fields must have, or bounds on them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from eventgraph.core.errors import InvalidArgument, suggest

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def check_filter(wanted: Any) -> None:
    for name, inner in wanted.items() if isinstance(wanted, Mapping) else ():
        if isinstance(name, str) and name.startswith("$") and name not in _OPERATORS:
            raise InvalidArgument(f"A filter has no operator {name!r}. {suggest(name, _OPERATORS)}")
        check_filter(inner)


def passes(value: Any, wanted: Any) -> bool:
    """A missing field counts as None, and a value that cannot be compared fails a bound."""
    if not (isinstance(wanted, Mapping) and wanted):
        return bool(value == wanted)
    try:
        return all(
            _OPERATORS[name](value, inner)
            if name in _OPERATORS
            else isinstance(value, Mapping) and passes(value.get(name), inner)
            for name, inner in wanted.items()
        )
    except TypeError:
        return False
