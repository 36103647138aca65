"""Bounds that stop a runaway graph before it has used up the machine, and the checks for them."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import compress
from operator import is_not
from pathlib import PurePath
from types import UnionType
from typing import Any, TypeVar

from msgspec import Struct, structs

from eventgraph.core.codec.constants import once
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.pydantic_models import ModelShape, serialized
from eventgraph.core.codec.records import RecordShape
from eventgraph.core.codec.shapes import GuardedShape, is_text
from eventgraph.core.codec.wire import BY_TYPE, DEPTH_MAX, FrozenDict, FrozenList, TooDeep, TooLarge
from eventgraph.core.errors import InvalidArgument

Stored = Callable[[Sequence[Any]], Sequence[Any]]
"""Gives the items of a list or tuple that will really be stored."""

PRIORITY_MAX = 1_000_000
NAME_CHARS_MAX = 200
"""Of a schedule or a shared limit."""

_ITEM_SIZE = 8
_SMALL = frozenset({float, bool, type(None)})
_SETS_AND_DEQUES = set, frozenset, deque
_WORD_BITS = 64
_LISTS, _DICTS = frozenset({list, tuple, FrozenList}), frozenset({dict, FrozenDict})
_FEW_ITEMS = 128
_CALL_SIZE, _CALL_DEPTH = 64, 3
"""More than an effect's arguments gain from the containers around them."""

_T = TypeVar("_T")


def check_count(name: str, value: object, *, least: int, advice: str = "") -> None:
    """Raise `InvalidArgument` unless the argument called `name` is an integer, `least` or more."""
    if type(value) is not int or value < least:
        message = f"`{name}` is an integer of {least} or more, not {value!r}. {advice}"
        raise InvalidArgument(message.rstrip())


def check_name(kind: str, name: str) -> None:
    if not (is_text(name) and name.isprintable() and 0 < len(name) <= NAME_CHARS_MAX):
        raise InvalidArgument(
            f"A {kind}'s name is printable text of 1 to {NAME_CHARS_MAX} characters, "
            f"not {name!r:.80}."
        )


def check_priority(priority: object) -> None:
    if type(priority) is not int or abs(priority) > PRIORITY_MAX:
        raise InvalidArgument(
            f"`priority` is an integer from {-PRIORITY_MAX:,} to {PRIORITY_MAX:,}, "
            f"not {priority!r:.80}. The higher goes first."
        )


def check_kind(parameter: str, value: object, kind: type | UnionType, expected: str) -> None:
    """Raise `InvalidArgument` unless `value` is a `kind`, which `expected` puts in words."""
    if not isinstance(value, kind):
        raise InvalidArgument(f"`{parameter}` is {expected}, not {value!r:.80}.")


def listed(parameter: str, items: Iterable[_T]) -> tuple[_T, ...]:
    """The items of an argument. A string is one item, never its characters."""
    if not isinstance(items, Iterable):
        raise InvalidArgument(f"`{parameter}` is a list, not {items!r:.80}.")
    return (items,) if isinstance(items, str) else tuple(items)  # type: ignore[return-value]


class Limits(Struct, frozen=True, kw_only=True):
    """Going past one of these raises `LimitExceeded`, and stores nothing of what did."""

    value_size: int = 2**27
    """The size of one value: the length of its text, bytes and long numbers, plus 8 an item."""
    value_depth: int = DEPTH_MAX
    """How deeply a value may nest. The default is also the most that every reader copes with."""
    sends: int = 100_000
    """How many Sends one step may have."""
    subgraph_depth: int = 32

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            check_count(name, value, least=1)
        if self.value_depth > DEPTH_MAX:
            raise InvalidArgument(f"The limit `value_depth` can be {DEPTH_MAX} at most.")


def check_value(value: Any, limits: Limits, stored: Stored | None = None) -> None:
    """Raises a `Mismatch` for a value past the limits, without making a copy of it."""
    kind = type(value)
    if kind is int:
        is_small = value.bit_length() <= _WORD_BITS
    elif kind is str:
        is_small = len(value) <= limits.value_size
    else:
        is_small = kind in _SMALL or _surely_fits(value, limits, stored)
    if not is_small:
        _SizeCounter(limits, stored).size_of((value,), -1, -_ITEM_SIZE)


def _surely_fits(value: Any, limits: Limits, stored: Stored | None) -> bool:
    """A quick test for a few items of plain data and Structs. It never counts too little."""
    level, size, count = [value], 0, 0
    for _ in range(limits.value_depth):
        below: list[Any] = []
        for item in level:
            kind: Any = type(item)
            if kind is str:
                size += len(item)
                continue
            if kind in _SMALL or (kind is int and item.bit_length() <= _WORD_BITS):
                continue
            if kind in _LISTS:
                parts = stored(item) if stored and item else item
            elif kind in _DICTS and len(item) <= _FEW_ITEMS:
                parts = *item, *item.values()
            elif omitted := _omitted_of(kind):
                fields = structs.astuple(item)
                parts = tuple(compress(fields, map(is_not, fields, omitted)))
            else:
                return False
            if (count := count + len(parts)) > _FEW_ITEMS:
                return False
            below += parts
        if not (level := below):
            return size + count * _ITEM_SIZE <= limits.value_size
    return False


@lru_cache(maxsize=256)
def _omitted_of(kind: Any) -> tuple[Any, ...]:
    """As on `RecordClass`. Empty unless it is a Struct that is stored as its fields alone."""
    shape = shape_of(kind) if issubclass(kind, Struct) else None
    if isinstance(shape, RecordShape) and not shape.record.constants:
        return shape.record.omitted
    return ()


def are_small(values: Iterable[Any], limits: Limits) -> bool:
    """A quick test for scalars that are stored as they are, and fit a call with room to spare."""
    size = _CALL_SIZE
    for value in values:
        kind = type(value)
        if kind is str and value.isascii():
            size += len(value)
        elif not (
            value is None or kind is bool or (kind is int and value.bit_length() < _WORD_BITS)
        ):
            return False
        size += _ITEM_SIZE
    return size <= limits.value_size and limits.value_depth >= _CALL_DEPTH


def check_together(values: Iterable[Any], limits: Limits) -> int:
    """Like `check_value`, for values that share one limit of size. Gives that size."""
    return _SizeCounter(limits, None).size_of(values, -1, -_ITEM_SIZE)


class _SizeCounter:
    """Counts a shared part only once, so a value that doubles at each level is refused quickly."""

    __slots__ = ("_foreign", "_known", "_limits", "_stored")

    def __init__(self, limits: Limits, stored: Stored | None) -> None:
        self._limits, self._stored = limits, stored
        self._foreign = 0
        """How many values of unknown size were met, for which a model's serializer may answer."""
        self._known: dict[tuple[int, int], tuple[int, object]] = {}

    def size_of(self, items: Iterable[Any], depth: int, size: int = 0) -> int:
        most = self._limits.value_size
        for item in items:
            kind = type(item)
            size += _ITEM_SIZE
            if kind is str or kind is bytes:
                size += len(item)
            elif kind is int:
                if item.bit_length() > _WORD_BITS:
                    size += item.bit_length() // 8
            elif kind is tuple:
                size += once(item, (self._limits, depth), partial(self._whole, item, depth + 1))
            elif kind not in _SMALL:
                size += self._whole(item, depth + 1)
            if size > most:
                raise TooLarge(most)
        return size

    def _whole(self, value: Any, depth: int) -> int:
        key = id(value), depth
        if key not in self._known:
            parts = self._parts(value)
            if parts is not None and depth >= self._limits.value_depth:
                raise TooDeep(self._limits.value_depth)
            foreign = self._foreign
            size = _length(value) if parts is None else self.size_of(parts, depth)
            if parts is None and _is_foreign(type(value)):
                self._foreign += 1
                return size
            if self._foreign > foreign and isinstance(shape_of(type(value)), ModelShape):
                self._foreign = foreign
                size = max(size, self.size_of([serialized(value)], depth - 1))
            self._known[key] = size, value  # Holding the value keeps its id from being reused.
        return self._known[key][0]

    def _parts(self, value: Any) -> Collection[Any] | None:
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, (list, tuple)):
            return self._stored(value) if self._stored else value
        if isinstance(value, _SETS_AND_DEQUES):
            return value
        shape = shape_of(type(value))
        return shape.parts(value).values() if isinstance(shape, RecordShape) else None


def _length(scalar: Any) -> int:
    """The length of a scalar that is stored as unbounded text, and 0 for any other."""
    return len(str(scalar)) if isinstance(scalar, Decimal | PurePath) else 0


def _is_foreign(kind: type) -> bool:
    return kind not in BY_TYPE and type(shape_of(kind)) is GuardedShape
