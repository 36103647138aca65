"""Encoding an effect's arguments, with the items that come straight from state as a reference."""

from collections.abc import Sequence
from itertools import compress, count, islice, repeat
from operator import is_, is_not
from typing import Any, TypeAlias

from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import Flattening
from eventgraph.core.codec.wire import BORROWED, FrozenList, Wire, deeper, tagged
from eventgraph.engine.reading import StateReader

_LEAD_IN = 3  # Items that may precede the run, such as a system message.
_LEAD_OUT = 3  # Any more would be stored again at each call; unborrowed, they are a small change.
_SCALARS_WORTH_BORROWING = 16

_Run: TypeAlias = tuple[int, str, int, int]
"""Where it begins in the list, the channel, where it begins in that, and its length."""


class Borrowing(Flattening):
    def __init__(self, lists: dict[str, FrozenList]) -> None:
        super().__init__()
        self._lists = lists
        self._searched: dict[int, tuple[_Run | None, object]] = {}

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) in (list, FrozenList, tuple) and (run := self._run(value)):
            offset, channel, start, length = run
            inner = deeper(depth)
            before = [self.encode(item, inner) for item in value[:offset]]
            after = [self.encode(item, inner) for item in value[offset + length :]]
            items = tagged(BORROWED, [before, channel, start, start + length, after])
            return tagged("tuple", items) if type(value) is tuple else items
        return super().encode(value, depth)

    def own_items(self, items: Sequence[Any]) -> Sequence[Any]:
        """Those that are not stored as a reference."""
        offset, _, _, length = self._run(items) or (0, "", 0, 0)
        return [*items[:offset], *items[offset + length :]] if length else items

    def _run(self, items: Sequence[Any]) -> _Run | None:
        """A list is weighed and then encoded, and one search serves both."""
        if id(items) not in self._searched:
            self._searched[id(items)] = self._search(items), items  # Held, so its id stays.
        return self._searched[id(items)][0]

    def _search(self, items: Sequence[Any]) -> _Run | None:
        """Frozen items are matched by identity, in loops that run in C."""
        for offset, first in enumerate(items[:_LEAD_IN]):
            scalar = first is None or isinstance(first, str | int | float)
            least = max(len(items) - offset - _LEAD_OUT, _SCALARS_WORTH_BORROWING if scalar else 1)
            if least > len(items) - offset:
                continue
            for channel, held in self._lists.items():
                start = next(compress(count(), map(is_, held, repeat(first))), None)
                if start is not None:
                    differs = map(is_not, islice(items, offset, None), islice(held, start, None))
                    most = min(len(items) - offset, len(held) - start)
                    length = next(compress(count(), differs), most)
                    if length >= least:
                        return offset, channel, start, length
        return None


def borrowable(reader: StateReader, committed: Channels) -> dict[str, FrozenList]:
    """The lists that the fold holds too, as tasks were given them."""
    views = {name: reader.known(name, cell) for name, cell in committed.cells.items()}
    return {
        name: view.value
        for name, view in views.items()
        if view and view.shareable and type(view.value) is FrozenList
    }
