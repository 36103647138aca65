"""Where two sequences differ: the items of lists, the words of texts, or the lines of files.

The best alignment takes quadratic time. Longer sequences get one that takes linear time.
"""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

_ITEMS_ALIGNED_MAX = 2000
_RUN_ITEMS = 6
"""So many equal items in a row show that two long sequences are aligned again."""


def unequal_runs(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[range, range]]:
    """The stretches in which two sequences differ, paired."""
    if min(len(old), len(new)) > _ITEMS_ALIGNED_MAX:
        return unequal_long_runs(old, new)
    opcodes = SequenceMatcher(None, old, new).get_opcodes()
    return ((range(a, b), range(c, d)) for tag, a, b, c, d in opcodes if tag != "equal")


def unequal_long_runs(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[range, range]]:
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and old[i] == new[j]:
            i, j = i + 1, j + 1
        else:
            next_i, next_j = _rejoining(old, new, i, j)
            yield range(i, next_i), range(j, next_j)
            i, j = next_i, next_j


def _rejoining(old: Sequence[str], new: Sequence[str], i: int, j: int) -> tuple[int, int]:
    """The nearest indexes from `i` and `j` on at which both go on alike, or else their ends."""
    seen_old: dict[tuple[str, ...], int] = {}
    seen_new: dict[tuple[str, ...], int] = {}
    for offset in range(max(len(old) - i, len(new) - j)):
        a, b = i + offset, j + offset
        ours, theirs = tuple(old[a : a + _RUN_ITEMS]), tuple(new[b : b + _RUN_ITEMS])
        seen_old.setdefault(ours, a)
        seen_new.setdefault(theirs, b)
        if ours and ours in seen_new:
            return a, b if ours == theirs else seen_new[ours]
        if theirs and theirs in seen_old:
            return seen_old[theirs], b
    return len(old), len(new)
