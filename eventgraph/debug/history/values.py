"""Where two plain values differ."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, Literal

from msgspec import UNSET, Struct

_ITEMS_ALIGNED_MAX = 2000  # Aligning takes quadratic time. Longer runs are compared in order.

Path = tuple[Any, ...]


class Difference(Struct, frozen=True):
    """One place where two values differ. A side that has nothing there is `msgspec.UNSET`."""

    kind: Literal["added", "removed", "changed"]
    path: Path
    """The keys and indexes that lead there. A removed item has its old index."""
    before: Any
    after: Any


def differences(before: Any, after: Any) -> list[Difference]:
    """The smallest parts that differ. Unlike `==`, it tells 1 from 1.0, and takes NaN for NaN."""
    return list(_differences(before, after, ()))


def _differences(before: Any, after: Any, path: Path) -> Iterator[Difference]:
    if before is after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            sides = before.get(key, UNSET), after.get(key, UNSET)
            yield from _differences(*sides, (*path, key))
    elif type(before) is type(after) and isinstance(before, list | tuple):
        for old, new in _aligned(before, after):
            sides = UNSET if old is None else before[old], UNSET if new is None else after[new]
            yield from _differences(*sides, (*path, old if new is None else new))
    elif before is UNSET:
        yield Difference("added", path, before, after)
    elif after is UNSET:
        yield Difference("removed", path, before, after)
    elif type(before) is not type(after) or (before != after and repr(before) != repr(after)):
        yield Difference("changed", path, before, after)


def _aligned(
    before: Sequence[Any], after: Sequence[Any]
) -> Iterator[tuple[int | None, int | None]]:
    """The indexes of the items that may differ, paired where one seems to replace the other."""
    old, new = list(map(repr, before)), list(map(repr, after))
    shared = shared_length(old, new)
    if min(len(old), len(new)) - shared > _ITEMS_ALIGNED_MAX:
        yield from zip_longest(range(shared, len(old)), range(shared, len(new)))
        return
    for tag, *bounds in SequenceMatcher(None, old[shared:], new[shared:]).get_opcodes():
        if tag != "equal":
            old_start, old_stop, new_start, new_stop = (shared + bound for bound in bounds)
            yield from zip_longest(range(old_start, old_stop), range(new_start, new_stop))


def shared_length(old: Sequence[str], new: Sequence[str]) -> int:
    """How many leading items are equal."""
    unequal = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))
