"""What keeps a thread's checkpoints linear in size: each list and record is stored as a change.

A chat recurs in many places: in each checkpoint, in a subgraph's input and output, and inside every
`Send` that carries the state. So lists are numbered in one table for the whole thread. A value
refers to them by number, and an event defines those that are new:

    {"messages": {"$": "as", "v": ["list", 7]}}     with      [6, "append", [the new message]]

Nothing is cut inside a text or a tagged value, so search and redaction find every value whole.
"""

from collections import OrderedDict
from itertools import islice

from eventgraph.core.channels import diff, patch
from eventgraph.core.codec.wire import NAMED, TAG, Wire, identical, tagged
from eventgraph.integrations.langgraph.messages import MARK
from eventgraph.integrations.langgraph.values import KEYS_WALKED_MAX

_REFERENCE = "list"
_ITEMS_WORTH_SHARING = 4
_RECENT_LISTS_MAX = 32


class SharedLists:
    """One thread's table. `definitions` holds `[base, op, operand]` for each list."""

    def __init__(self) -> None:
        self.definitions: list[Wire] = []
        self._recent: OrderedDict[int, list[Wire]] = OrderedDict()
        """The lists that a new one may be a change to, by number."""

    def share(self, wire: Wire) -> Wire:
        """The value with references in place of its long lists, which are added to the table."""
        if type(wire) is list:
            if len(wire) < _ITEMS_WORTH_SHARING:
                return [self.share(item) for item in wire]
            return tagged(NAMED, [_REFERENCE, self._number(wire)])
        if not _is_walked(wire):
            return wire
        if TAG in wire:
            return tagged(NAMED, [wire["v"][0], self.share(wire["v"][1])])
        return {key: self.share(item) for key, item in wire.items()}

    def expand(self, wire: Wire) -> Wire:
        """The value that `share` was given."""
        if type(wire) is list:
            return [self.expand(item) for item in wire]
        if not _is_walked(wire):
            return wire
        if TAG in wire:
            name, data = wire["v"]
            return (
                self._list(data) if name == _REFERENCE else tagged(NAMED, [name, self.expand(data)])
            )
        return {key: self.expand(item) for key, item in wire.items()}

    def _number(self, items: list[Wire]) -> int:
        base = self._closest(items)
        op, operand = ("overwrite", items) if base is None else diff(self._recent[base], items)
        if base is not None and op == "append" and not operand:
            return self._remember(base, items)
        operand = _with_items(op, operand, [self.share(item) for item in _items(op, operand)])
        self.definitions.append([None if op == "overwrite" else base, op, operand])
        if base is not None and op == "append":
            self._recent.pop(base, None)  # Its successor serves as well.
        return self._remember(len(self.definitions) - 1, items)

    def _closest(self, items: list[Wire]) -> int | None:
        """The longest recent list that begins alike, or else one that overlaps."""
        first, recent = items[0], self._recent
        if alike := [number for number in reversed(recent) if recent[number][0] == first]:
            return max(alike, key=lambda number: _agreement(recent[number], items))
        for number in islice(reversed(recent), 8):
            if recent[number][-1] == items[-1] or first in recent[number]:
                return number
        return None

    def _remember(self, number: int, items: list[Wire]) -> int:
        self._recent[number] = items
        self._recent.move_to_end(number)
        if len(self._recent) > _RECENT_LISTS_MAX:
            self._recent.popitem(last=False)
        return number

    def _list(self, number: int) -> list[Wire]:
        changes, base = [], number
        while base is not None and base not in self._recent:
            earlier, *change = self.definitions[base]
            if earlier is not None and earlier >= base:
                raise ValueError("a list is a change to a later one")
            changes.append(change)
            base = earlier
        items = [] if base is None else self._recent[base].copy()
        for op, operand in reversed(changes):
            added = self.expand(_items(op, operand))
            if op == "append":
                items += added
            else:
                items = patch(items, op, _with_items(op, operand, added))
        self._remember(number, items)
        return items


def _agreement(old: list[Wire], new: list[Wire]) -> int:
    """About how many leading items are the same, from a look at a few."""
    count = min(len(old), len(new))
    while count > 1 and old[count - 1] != new[count - 1]:
        count -= 1 + count // 8
    return count


def _is_walked(wire: Wire) -> bool:
    if type(wire) is not dict or MARK in wire:
        return False
    return wire[TAG] == NAMED if TAG in wire else len(wire) <= KEYS_WALKED_MAX


def _items(op: str, operand: Wire) -> list[Wire]:
    items: list[Wire] = operand[2] if op == "splice" else operand
    return items


def _with_items(op: str, operand: Wire, items: list[Wire]) -> Wire:
    return [*operand[:2], items, operand[3]] if op == "splice" else items


def change(old: Wire, new: Wire) -> Wire:
    """What `changed` needs to make `new` of `old`.

    For two plain dicts that is `[changes by key, dropped keys]`. Another list is a whole value in
    brackets, and anything else is the value itself.
    """
    if type(old) is type(new) is dict and TAG not in old and TAG not in new:
        kept = [key for key in old if key in new]
        if kept and kept == list(islice(new, len(kept))):
            edits = {
                key: change(old.get(key), item)
                for key, item in new.items()
                if key not in old or not identical(old[key], item)
            }
            return [edits, [key for key in old if key not in new]]
    return [new] if type(new) is list else new


def changed(old: Wire, change: Wire) -> Wire:
    if type(change) is not list:
        return change
    if len(change) == 1:
        return change[0]
    edits, dropped = change
    new = old | {key: changed(old.get(key), edit) for key, edit in edits.items()}
    for key in dropped:
        new.pop(key, None)
    return new
