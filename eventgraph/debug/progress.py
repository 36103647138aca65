"""Telling a caller how far a long job has got."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

OnProgress: TypeAlias = Callable[[int, int], object]
"""Called now and then with how much of the work is done, and how much there is."""

_REPORTS = 200


class Meter:
    def __init__(self, total: int, report: OnProgress | None) -> None:
        self._total, self._report = total, report
        self._done = self._due = 0

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._report and self._done >= self._due:
            self._due = min(self._done + self._total // _REPORTS, self._total)
            self._report(min(self._done, self._total), self._total)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """The items, each of which counts for one once it is dealt with."""
        for item in items:
            yield item
            self.advance(1)
