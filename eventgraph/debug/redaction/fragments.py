"""Finding a secret whose pieces have other strings between them.

A streamed reply comes token by token. In a task's progress, its tokens may alternate with those of
another reply, or go under another key. In a recorded response, each is wrapped in an event:

    data: {"id": "7", "delta": "It is sk-Zq"}
    data: {"id": "7", "delta": "81xW"}
    data: {"id": "7", "delta": "v47Kp."}

So the secret is the end of one string, some whole later ones, and the beginning of a last.
"""

import json
import re
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Generic, NamedTuple, TypeAlias, TypeVar

Span: TypeAlias = tuple[int, int]
K = TypeVar("K")

_SECRET_CHARS_MIN = 8
"""A shorter text could be put together from unrelated strings."""
_BEGINNING_CHARS_MIN = 16
"""A stream may break off. So this much of the secret, if it is half of it, counts as all."""
_STRINGS_BETWEEN_MAX = 1000
_STREAMS_MAX = 64
"""How many streams may have got equally far into the secret."""

_EVENT_LINE = re.compile(r"^(?:data: ?|(?=[\[,]?\{))([^\r\n]*)", re.MULTILINE)
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)(?:"|$)')


def spellings_in_streams(texts: Iterable[str]) -> list[str]:
    """Each text as it is, inside JSON, and inside JSON that is itself a string of JSON."""
    found = {text for text in texts if len(text) >= _SECRET_CHARS_MIN}
    for _ in range(2):
        found |= {json.dumps(t, ensure_ascii=how)[1:-1] for t in found for how in (True, False)}
    return sorted(found)


class _Beginning(NamedTuple, Generic[K]):
    """Pieces that spell a beginning of the secret."""

    pieces: tuple[tuple[K, Span], ...]
    last_string: int


class Fragments(Generic[K]):
    """Takes strings in order, each under a key that says where it is stored."""

    def __init__(self, spellings: list[str]) -> None:
        self._spellings = spellings
        self._strings = 0
        self._beginnings: dict[str, list[_Beginning[K]]] = {}
        """By the text that they lack. The last is the likeliest to go on."""

    def copy(self) -> "Fragments[K]":
        twin = copy(self)
        twin._beginnings = {rest: each.copy() for rest, each in self._beginnings.items()}
        return twin

    def feed(self, key: K, text: str) -> list[tuple[K, Span]]:
        """The pieces, in this string and earlier ones, that it shows to be the secret's."""
        if not text:
            return []
        self._strings += 1
        found: list[tuple[K, Span]] = []
        grown = [*self._continued(key, text), *self._begun(key, text)]
        for rest, pieces in grown:
            length = sum(stop - start for _, (start, stop) in pieces)
            if not rest or (len(pieces) > 1 and length >= max(_BEGINNING_CHARS_MIN, len(rest))):
                found += pieces
            if rest:
                waiting = self._beginnings.setdefault(rest, [])
                waiting[:] = *waiting[1 - _STREAMS_MAX :], _Beginning(pieces, self._strings)
        for pieces in (pieces for rest, pieces in grown if not rest):
            for waiting in self._beginnings.values():  # They must not be completed again.
                waiting[:] = [each for each in waiting if each.pieces[-1] not in pieces]
        return found

    def _continued(self, key: K, text: str) -> Iterator[tuple[str, tuple[tuple[K, Span], ...]]]:
        oldest = self._strings - _STRINGS_BETWEEN_MAX
        for rest, waiting in list(self._beginnings.items()):
            if not (text.startswith(rest) or rest.startswith(text)):
                continue
            waiting[:] = [each for each in waiting if each.last_string >= oldest]
            if waiting:
                # It stays, as this string may fit by chance. But another stream's now comes first.
                waiting.insert(0, waiting.pop())
                yield rest[len(text) :], (*waiting[0].pieces, (key, (0, min(len(text), len(rest)))))
            else:
                del self._beginnings[rest]

    def _begun(self, key: K, text: str) -> Iterator[tuple[str, tuple[tuple[K, Span], ...]]]:
        for spelling in self._spellings:
            start = max(len(text) - len(spelling), -1)
            while (start := text.find(spelling[0], start + 1)) >= 0:
                if spelling.startswith(text[start:]):
                    yield spelling[len(text) - start :], ((key, (start, len(text))),)


def spans_across_events(text: str, spellings: list[str]) -> set[Span]:
    """Where the pieces stand in a body of server-sent events, or of JSON lines."""
    if not (spellings and "\n" in text):
        return set()
    fragments = Fragments[int](spellings)
    return {
        (offset + start, offset + stop)
        for string in _strings_of_events(text)
        for offset, (start, stop) in fragments.feed(string.start(1), string[1])
    }


def _strings_of_events(text: str) -> Iterator[re.Match[str]]:
    for line in _EVENT_LINE.finditer(text):
        if not line[1].startswith(("{", "[", ",")):
            yield line
        yield from _JSON_STRING.finditer(text, *line.span(1))
