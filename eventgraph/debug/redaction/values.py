"""Stored values, and changes to them, with a secret taken out of every string."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

from eventgraph.core.arguments import BORROWED
from eventgraph.core.changes import diff, patch
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.scalars import BY_TAG
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.wire import TAG, Wire, tagged
from eventgraph.core.redacted import REDACTED
from eventgraph.debug.redaction.secret import Secret

Place: TypeAlias = tuple[Hashable, ...]
"""What a value is part of, then the keys that lead to it. It names a stream of strings."""


class Irreplaceable(Exception):
    """The secret is something that `REDACTED` cannot stand for. The argument says what."""


class Scrubber:
    """`edit` gives the new form of each string, and is called in a repeatable order."""

    def __init__(self, secret: Secret, edit: Callable[[Place, str], str]) -> None:
        self._secret, self._edit = secret, edit

    def value(self, wire: Wire, place: Place) -> Wire:
        kind = type(wire)
        if kind is str:
            return self._edit(place, wire)
        if kind is list:
            return [self.value(item, place) for item in wire]
        if kind is dict and TAG in wire:
            return tagged(wire[TAG], self._tagged_data(wire, place))
        if kind is dict:
            return {new: self.value(wire[key], (*place, key)) for key, new in self._keys(wire)}
        if (kind is int or kind is float) and str(wire) == self._secret.text:
            raise Irreplaceable("a number")
        return wire

    def change(
        self, op: str, operand: Wire, old: Wire, scrubbed_old: Wire, place: Place
    ) -> tuple[str, Wire]:
        """The change that takes `scrubbed_old` to the scrubbed outcome of this change to `old`."""
        if op in ("overwrite", "append"):
            return op, self.value(operand, place)
        if op == "splice":
            start, stop, items, tail = operand
            return op, [start, stop, self.value(items, place), tail]
        if op == "edit" and TAG not in old and TAG not in operand[0]:
            return op, self._edits(operand[0], operand[1], old, scrubbed_old, place)
        # A piece of a string, or of a tagged value, means nothing without the rest.
        new = patch(old, op, operand)
        scrubbed = self.value(new, place)
        untouched = (scrubbed_old, scrubbed) == (old, new)
        return (op, operand) if untouched else diff(scrubbed_old, scrubbed)

    def _edits(
        self, edits: Wire, dropped: list[str], old: Wire, scrubbed_old: Wire, place: Place
    ) -> Wire:
        names = dict(self._keys(old | edits))
        changes = {}
        for key, (op, operand) in edits.items():
            before = old.get(key), scrubbed_old.get(names[key])
            changes[names[key]] = list(self.change(op, operand, *before, (*place, key)))
        return [changes, [names[key] for key in dropped]]

    def _keys(self, keys: dict[str, Wire]) -> Iterable[tuple[str, str]]:
        """Each key with its new form. No two become one."""
        taken = set()
        for key in keys:
            if (new := self._secret.hide(key)) != key:
                while new in keys or new in taken:
                    new += REDACTED
                taken.add(new)
            yield key, new

    def _tagged_data(self, wire: Wire, place: Place) -> Wire:
        tag, data = wire[TAG], wire["v"]
        if tag == "bytes":
            text = self._edit(place, plain(wire).decode("latin-1"))
            return ANY.encode(text.encode("latin-1"))["v"]
        if tag == "str":
            return BY_TAG[tag].write(self._edit(place, plain(wire)))
        if tag == BORROWED:
            before, *run, after = data
            return [self.value(before, place), *run, self.value(after, place)]
        if tag not in BY_TAG or tag.endswith("path"):
            return self.value(data, place)
        text = self._secret.text
        if text == data or (tag == "int" and text.isdecimal() and hex(int(text)) == data):
            raise Irreplaceable(f"a value of type {tag}")
        return data
