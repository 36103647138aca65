"""Matching text in any case and any Unicode form.

    >>> find("In der STRASSE", fold("straße"))
    (7, 14)

Python needs up to twelve bytes a character to fold a text, so a long one is folded in windows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from unicodedata import category, normalize

_WINDOW_CHARS = 16_384
_COMPOSED_CHARS_MAX = 4
"""How many characters may fold into one."""
_MARKS_MAX = 32
"""No script puts so many marks on one letter."""


def fold(text: str) -> str:
    """The one spelling that all cases and forms of `text` share. Accents still count."""
    if text.isascii():
        return text.lower()
    lower = normalize("NFKD", text).casefold()
    # Turkish pairs the dotted and the dotless i otherwise than the other languages do.
    return normalize("NFKC", lower.replace("i\u0307", "i").replace("\u0131", "i"))


def find(text: str, folded: str) -> tuple[int, int] | None:
    """Where the first part of `text` that folds to `folded` starts and stops."""
    for offset, window in windows(text, len(folded)):
        if (index := fold(window).find(folded)) >= 0:
            start, stop = _unfolded(window, index, index + len(folded))
            return offset + start, offset + stop
    return None


def windows(text: str, reach: int) -> Iterator[tuple[int, str]]:
    """Parts of `text`, with their offsets. Any `reach` folded characters are whole in one."""
    overlap, start = reach * _COMPOSED_CHARS_MAX, 0
    while True:
        following = _boundary(text, start + max(_WINDOW_CHARS, overlap))
        stop = _boundary(text, following + overlap)
        yield start, text[start:stop]
        if stop == len(text):
            return
        start = following


def _unfolded(text: str, start: int, stop: int) -> tuple[int, int]:
    """The span of `text` that gives this span of its folded form."""
    if text.isascii():
        return start, stop

    def folded_length(index: int) -> int:
        return len(fold(text[: _boundary(text, index)]))

    indexes = range(len(text) + 1)
    first = max(bisect_right(indexes, start, key=folded_length) - 1, 0)
    return first, _boundary(text, bisect_left(indexes, stop, key=folded_length))


def _boundary(text: str, index: int) -> int:
    """The first place from `index` on that parts no letter from its marks."""
    last = min(index + _MARKS_MAX, len(text))
    return next((i for i in range(index, last) if not _joins_previous(text[i])), last)


def _joins_previous(char: str) -> bool:
    first = normalize("NFKD", char)[0]
    is_hangul_vowel_or_final = "\u1160" <= first <= "\u11ff"
    return is_hangul_vowel_or_final or category(first).startswith("M")
