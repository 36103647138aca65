"""Where two plain values differ."""

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, Literal

from msgspec import UNSET, Struct

_ITEMS_ALIGNED_MAX = 2000  # Aligning takes quadratic time. Longer runs are compared in order.

Path = tuple[Any, ...]
Same = Callable[[Any, Any], bool]


class Difference(Struct, frozen=True):
    """One place where two values differ. A side that has nothing there is `msgspec.UNSET`."""

    kind: Literal["added", "removed", "changed"]
    path: Path
    """The keys and indexes that lead there. A removed item has its old index."""
    before: Any
    after: Any


def exactly(a: Any, b: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and True, and takes NaN for itself."""
    return type(a) is type(b) and (a == b or repr(a) == repr(b))


def differences(before: Any, after: Any, *, same: Same = exactly) -> list[Difference]:
    """The smallest parts that differ, where `same` compares what is no dict, list or tuple."""
    return list(_differences(before, after, (), same))


def _differences(before: Any, after: Any, path: Path, same: Same) -> Iterator[Difference]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            sides = before.get(key, UNSET), after.get(key, UNSET)
            yield from _differences(*sides, (*path, key), same)
    elif type(before) is type(after) and isinstance(before, list | tuple):
        for old, new in _aligned(before, after):
            sides = UNSET if old is None else before[old], UNSET if new is None else after[new]
            yield from _differences(*sides, (*path, old if new is None else new), same)
    elif before is UNSET:
        yield Difference("added", path, before, after)
    elif after is UNSET:
        yield Difference("removed", path, before, after)
    elif not same(before, after):
        yield Difference("changed", path, before, after)


def _aligned(
    before: Sequence[Any], after: Sequence[Any]
) -> Iterator[tuple[int | None, int | None]]:
    """The indexes of the items that may differ, paired where one seems to replace the other."""
    old, new = list(map(repr, before)), list(map(repr, after))
    unequal = (i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    shared = next(unequal, min(len(old), len(new)))
    if min(len(old), len(new)) - shared > _ITEMS_ALIGNED_MAX:
        yield from zip_longest(range(shared, len(old)), range(shared, len(new)))
        return
    for tag, *bounds in SequenceMatcher(None, old[shared:], new[shared:]).get_opcodes():
        if tag != "equal":
            old_start, old_stop, new_start, new_stop = (shared + bound for bound in bounds)
            yield from zip_longest(range(old_start, old_stop), range(new_start, new_stop))
