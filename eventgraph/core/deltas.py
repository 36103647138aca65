"""A string of bytes as a change to another one.

A delta lists what the new string is made of: spans of the old one, and bytes of its own. It knows
nothing of what the bytes mean, so it serves for text, binary data and the JSON of nested values.

    >>> old = bytes(range(256)) * 4
    >>> delta = make_delta(old, old[:500] + b"new" + old[500:])
    >>> msgspec.msgpack.decode(delta)
    [[0, 500], b'new', [500, 1024]]
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import msgspec

_Part: TypeAlias = tuple[int, int] | bytes

_ANCHOR_BYTES = 32
"""How much of the new string must recur in the old one, for a span to be looked for there."""
_NEAR_BYTES = 1024
_WHOLE_SEARCHES_MAX = 12
_SPANS_MAX = 4096
_PIECE_BYTES_MIN = 4096
"""Shorter pieces are quicker to copy than to keep apart."""


class _SharedSpan(NamedTuple):
    """Bytes that both strings have, with where they start in each."""

    old: int
    new: int
    length: int


def make_delta(old: bytes, new: bytes) -> bytes | None:
    """What `apply_deltas` needs to make `new` of `old`, unless it is over half the new size."""
    spans = list(_Matcher(old, new).spans())
    if 2 * sum(span.length for span in spans) < len(new):
        return None
    parts: list[_Part] = []
    done = 0
    for span in spans:
        parts += new[done : span.new], (span.old, span.old + span.length)
        done = span.new + span.length
    delta = msgspec.msgpack.encode([part for part in (*parts, new[done:]) if part])
    return delta if 2 * len(delta) <= len(new) else None


def apply_deltas(old: bytes, deltas: Iterable[bytes]) -> bytes:
    """What the deltas make of `old`, in turn. Raises `msgspec.DecodeError` for a malformed one.

    The versions in between are lists of views, so a long string is not copied for each.
    """
    pieces = [memoryview(old)]
    for delta in deltas:
        starts = list(accumulate(map(len, pieces), initial=0))
        if len(pieces) > 1 + starts[-1] // _PIECE_BYTES_MIN:
            pieces, starts = [memoryview(b"".join(pieces))], [0, starts[-1]]
        earlier, pieces = pieces, []
        for part in msgspec.msgpack.decode(delta, type=list[_Part]):
            pieces += (
                [memoryview(part)] if isinstance(part, bytes) else _span(earlier, starts, *part)
            )
    return b"".join(pieces)


def text_delta(old: bytes, new: bytes) -> list[tuple[int, int] | str] | None:
    """The parts of a delta between two UTF-8 strings, in which no character is cut."""
    if (delta := make_delta(old, new)) is None:
        return None
    parts: list[tuple[int, int] | str] = []
    done = end = 0
    for part in msgspec.msgpack.decode(delta, type=list[_Part]):
        begin, end = end, end + (len(part) if isinstance(part, bytes) else part[1] - part[0])
        if not isinstance(part, bytes):
            start, stop = _next_character(new, begin, 1), _next_character(new, end, -1)
            if start < stop:
                shift = part[0] - begin
                parts += new[done:start].decode(), (start + shift, stop + shift)
                done = stop
    return [part for part in (*parts, new[done:].decode()) if part]


def _next_character(text: bytes, at: int, direction: int) -> int:
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at += direction
    return at


def _span(pieces: list[memoryview], starts: list[int], start: int, stop: int) -> list[memoryview]:
    """The bytes from `start` to `stop` of the pieces, which begin at `starts`."""
    if not 0 <= start < stop <= starts[-1]:
        raise msgspec.DecodeError("A span lies outside the old string.")
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop) - 1
    span = pieces[first : last + 1]
    span[-1] = span[-1][: stop - starts[last]]
    span[0] = span[0][start - starts[first] :]
    return span


class _Matcher:
    """Goes through both strings together, and after each difference finds where they agree again.

    Its work is linear in their size, since only a few searches cover the whole of the old one.
    """

    def __init__(self, old: bytes, new: bytes) -> None:
        self._old, self._new = old, memoryview(new)
        self._searches_left = _WHOLE_SEARCHES_MAX

    def spans(self) -> Iterator[_SharedSpan]:
        """The shared spans, in the order of the new string. No two overlap there."""
        old_size, new_size = len(self._old), len(self._new)
        span = _SharedSpan(0, 0, self._length_after(0, 0, new_size))
        tail = self._length_before(old_size, new_size, new_size - span.length)
        for _ in range(_SPANS_MAX):
            if span.length:
                yield span
            following = self._next(span.old + span.length, span.new + span.length, new_size - tail)
            if following is None:
                break
            span = following
        if tail:
            yield _SharedSpan(old_size - tail, new_size - tail, tail)

    def _next(self, old_at: int, new_at: int, end: int) -> _SharedSpan | None:
        """The next span between `new_at` and `end`, looked for at ever greater distances."""
        skipped = 0
        while (anchor := new_at + skipped) + _ANCHOR_BYTES <= end:
            found = self._find(self._new[anchor : anchor + _ANCHOR_BYTES], old_at, skipped)
            if found >= 0:
                before = self._length_before(found, anchor, skipped)
                after = self._length_after(found, anchor, end - anchor)
                return _SharedSpan(found - before, anchor - before, before + after)
            skipped = 3 * skipped + _ANCHOR_BYTES
        return None

    def _find(self, anchor: memoryview, near: int, skipped: int) -> int:
        old, reach = self._old, skipped + _NEAR_BYTES
        if (found := old.find(anchor, near, near + reach)) < 0:
            found = old.rfind(anchor, max(near - _NEAR_BYTES, 0), near + _ANCHOR_BYTES)
        if found < 0 and self._searches_left:
            self._searches_left -= 1
            found = old.find(anchor)
        return found

    def _length_after(self, old_at: int, new_at: int, most: int) -> int:
        old, new = self._old, self._new
        return _longest(lambda a, b: old.startswith(new[new_at + a : new_at + b], old_at + a), most)

    def _length_before(self, old_at: int, new_at: int, most: int) -> int:
        old, new = self._old, self._new
        return _longest(
            lambda a, b: old.endswith(new[new_at - b : new_at - a], 0, old_at - a),
            min(most, old_at),
        )


def _longest(agrees: Callable[[int, int], bool], most: int) -> int:
    """How far two strings agree, up to `most`. `agrees` compares them between two offsets."""
    length, stride = 0, _ANCHOR_BYTES
    while length + stride <= most and agrees(length, length + stride):
        length, stride = length + stride, 2 * stride
    while stride := stride // 2:
        if length + stride <= most and agrees(length, length + stride):
            length += stride
    return length
