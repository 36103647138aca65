"""Checks of the arguments that describe an agent or a profile."""

from collections.abc import Iterable
from types import UnionType
from typing import TypeVar

from eventgraph.core.errors import InvalidArgument

T = TypeVar("T")


def check_kind(parameter: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"`{parameter}` is {expected}, not {value!r:.80}.")


def listed(parameter: str, items: Iterable[T]) -> tuple[T, ...]:
    """The items. A string is one item, never its characters."""
    if not isinstance(items, Iterable):
        raise InvalidArgument(f"`{parameter}` is a list, not {items!r:.80}.")
    return (items,) if isinstance(items, str) else tuple(items)  # type: ignore[return-value]
