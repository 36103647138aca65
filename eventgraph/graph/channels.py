"""Channels and their reducers."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from msgspec import UNSET

T = TypeVar("T")
K = TypeVar("K")

Reducer = Callable[[Any, Any], Any]


def overwrite(old: T, new: T) -> T:
    """Keep the last write. Once declared, that also settles between parallel tasks."""
    return new


def append(old: list[T], new: list[T] | T) -> list[T]:
    """Add a list's items, or any other value as one item."""
    return old + (new if isinstance(new, list) else [new])


def merge(old: dict[K, T], new: dict[K, T]) -> dict[K, T]:
    """Add a dict's keys, replacing those that are there."""
    return old | new


def add(old: Any, new: Any) -> Any:
    """Add a number."""
    return old + new


BUILT_IN: dict[str, Reducer] = {f.__name__: f for f in (overwrite, append, merge, add)}


@dataclass(frozen=True)
class Channel:
    """A named part of the state.

    `reducer` is `overwrite`, `append`, `merge`, `add` or any `f(old, new)`. By default it is the
    one that annotates `type`. With none, a write replaces the value, and parallel tasks must not
    differ on it. Without `initial`, such a channel or an overwritten one starts as None, and any
    other as its type's empty value.
    """

    type: Any = Any
    _: KW_ONLY
    reducer: Reducer | None = None
    initial: Any = UNSET


@dataclass(frozen=True)
class Replace:
    """A write that sets the channel to `value`, bypassing its reducer."""

    value: Any


@dataclass(frozen=True)
class ChannelKey(Generic[T]):
    """A channel's name with the type to read it as: `ChannelKey("notes", list[str])`."""

    name: str
    type: type[T]
