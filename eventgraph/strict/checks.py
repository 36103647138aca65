"""Checks of what a host passes in."""

from collections.abc import Iterable
from typing import TypeVar

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument

T = TypeVar("T")


def check_name(what: str, name: object) -> None:
    if not (is_text(name) and name):
        raise InvalidArgument(f"{what} is non-empty text, not {name!r}.")


def listed(parameter: str, items: Iterable[T]) -> tuple[T, ...]:
    """The items. A string is one item, never its characters."""
    if not isinstance(items, Iterable):
        raise InvalidArgument(f"`{parameter}` is a list, not {items!r:.80}.")
    return (items,) if isinstance(items, str) else tuple(items)  # type: ignore[return-value]
