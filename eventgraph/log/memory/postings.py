"""Which items have which word, and the ranking of items by the words of a question.

A set of items is an integer, in which each item's version is a set bit. Python combines 100,000
bits in microseconds, so every item gets its exact score however common the words are. The scores
are added up in binary: `digits[n]` is the set of the items whose score has the bit `n`.

Each word keeps the versions that have had it, and only ever gains some. Full-text search is used
only on the vocabulary, to find the words that are related to those of the question.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from math import log
from operator import or_

import apsw

from eventgraph.log.memory.words import Clue, has_forms, terms_of

TABLES = """
CREATE TABLE words (id INTEGER PRIMARY KEY, word TEXT UNIQUE, versions BLOB);
CREATE VIRTUAL TABLE vocabulary USING fts5 (
    terms, content = '', detail = none, columnsize = 0, tokenize = 'porter ascii'
);
"""
_ADD = """
INSERT INTO words (word, versions) VALUES (?, ?)
ON CONFLICT DO UPDATE SET versions = CAST(versions || excluded.versions AS BLOB)
"""
_RELATED = "SELECT word FROM vocabulary(?) JOIN words ON id = vocabulary.rowid"
_COMMON_ITEMS_MIN, _COMMON_WORDS_MAX = 1000, 256
_POINTS = 100
"""A score is counted in whole points, so many to a unit."""


class Postings:
    def __init__(self, database: apsw.Connection) -> None:
        self._database = database
        self._added = defaultdict[str, list[int]](list)
        self._common: dict[str, tuple[int, int]] = {}
        """For some common words: how many of their versions have been read, and the set of them."""

    def add(self, version: int, words: Iterable[str]) -> None:
        """Versions may wait outside the database until `flush`."""
        added = self._added
        for word in words:
            added[word].append(version)

    def flush(self) -> None:
        if not self._added:
            return
        rows = [(word, array("I", versions).tobytes()) for word, versions in self._added.items()]
        with self._database as database:
            last = database.execute("SELECT max(id) FROM words").get or 0
            database.executemany(_ADD, rows)
            sql = "SELECT id, word FROM words WHERE id > ?"
            new = [(id, str(word)) for id, word in database.execute(sql, (last,))]
            terms = [(id, terms_of(word)) for id, word in new if has_forms(word)]
            database.executemany("INSERT INTO vocabulary (rowid, terms) VALUES (?, ?)", terms)
        self._added.clear()

    def having(self, word: str) -> int:
        self.flush()
        stored = self._database.execute("SELECT versions FROM words WHERE word = ?", (word,)).get
        count, items = self._common.pop(word, (0, 0))
        versions = memoryview(stored or b"").cast("I")
        items |= _as_set(versions[count:])
        if len(versions) >= _COMMON_ITEMS_MIN:
            self._common[word] = len(versions), items
            if len(self._common) > _COMMON_WORDS_MAX:
                del self._common[next(iter(self._common))]
        return items

    def rank(self, among: int, clues: Iterable[Clue]) -> Iterator[tuple[float, int]]:
        """Each score with its items, the highest first. A rarer clue adds more."""
        self.flush()
        having, total, found, digits = cache(self.having), among.bit_count(), 0, [0] * 24
        for clue in clues:
            items = among & reduce(or_, map(having, self._words_for(clue)), 0)
            rarity = log(1 + (total - (count := items.bit_count()) + 0.5) / (count + 0.5))
            _add_points(digits, items, max(round(clue.weight * rarity * _POINTS), 1))
            found |= items
        return _by_score(found, digits, 0)

    def _words_for(self, clue: Clue) -> Sequence[str]:
        if not has_forms(clue.terms[0]):
            return clue.terms[:1]
        query = " OR ".join(f'"{term}"' for term in clue.terms)
        return [word for (word,) in self._database.execute(_RELATED, (query,))]


def newest_first(items: int) -> Iterator[int]:
    while items:
        yield (version := items.bit_length() - 1)
        items ^= 1 << version


def _as_set(versions: memoryview) -> int:
    if not versions:
        return 0
    digits = bytearray(b"0") * (max(versions) + 1)
    for version in versions:
        digits[version] = 49  # "1"
    return int(digits[::-1], 2)


def _add_points(digits: list[int], items: int, points: int) -> None:
    carry = 0
    for place, old in enumerate(digits):
        added = items if points >> place & 1 else 0
        digits[place], carry = old ^ added ^ carry, (old & added) | (carry & (old ^ added))


def _by_score(items: int, digits: list[int], points: int) -> Iterator[tuple[float, int]]:
    """`points` are the digits above these, which all the items share."""
    if items and digits:
        yield from _by_score(higher := items & digits[-1], digits[:-1], 2 * points + 1)
        yield from _by_score(items ^ higher, digits[:-1], 2 * points)
    elif items:
        yield points / _POINTS, items
