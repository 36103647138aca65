"""An effect's arguments: how they are logged, and when a recorded call had the same ones.

A model call is given the whole conversation each time, so a list that repeats a channel's items is
logged as a reference to them:

    given    ([system, *state["messages"]],)
    stored   {"args": [{"$": "borrowed", "v": [[system], "messages", 0, 400, []]}], "kwargs": {}}
    whole    {"args": [[system, ...the 400 messages]], "kwargs": {}}
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from copy import copy
from functools import partial
from itertools import compress, count, islice, repeat
from operator import is_, is_not
from typing import Any, Self, TypeAlias

from eventgraph.core.channels import Channels, resolve
from eventgraph.core.codec.constants import is_constant, once
from eventgraph.core.codec.untyped import Flattening, plain
from eventgraph.core.codec.upgrades import repeats
from eventgraph.core.codec.wire import (
    BORROWED,
    TAG,
    FrozenList,
    Wire,
    deeper,
    equivalent,
    tagged,
    to_json,
)
from eventgraph.core.limits import are_small
from eventgraph.engine.host import TaskHost, encode, is_same
from eventgraph.engine.values import StateReader

Keywords: TypeAlias = dict[str, Any]


class CallArguments:
    """Those of one call. `stored` is how they were when it was made."""

    def __init__(self, host: TaskHost, key: str, args: tuple[Any, ...], kwargs: Keywords) -> None:
        self._host, self.args, self.kwargs = host, args, kwargs
        self.stored: Wire = {"args": list(args), "kwargs": dict(kwargs)}
        self._whole: Wire = self.stored
        limits = host.reader.program.limits
        if TAG not in kwargs and are_small((key, *args, *kwargs, *kwargs.values()), limits):
            return
        encode(host, key, "key of an effect")
        what = f"call of effect {key!r}"  # Only now, since the key may be huge.
        if lists := _borrowable_lists(host.reader, host.committed):
            token = _spans.set(spans := _Spans(lists))
            try:
                self.stored = encode(host, self.stored, what, _BORROWING, spans.own_items)
            finally:
                _spans.reset(token)
            self._whole = None
        else:
            self.stored = self._whole = encode(host, self.stored, what)

    def whole(self) -> Wire:
        """`stored`, with the lists that it borrows filled in."""
        if self._whole is None:
            self._whole = resolve(self.stored, self._host.committed)
        return self._whole

    def repeat(self, recorded: Wire, formerly: Keywords | None) -> bool:
        """Whether they are the recorded ones, in any of their `spellings` and for any classes."""
        if is_same(recorded, self.whole(), {"args": list(self.args), "kwargs": self.kwargs}):
            return True
        if any(equivalent(recorded, each) for each in self._in_former_folders()):
            return True
        return formerly is not None and repeats({"args": [], "kwargs": formerly}, recorded)

    def spellings(self, formerly: Keywords | None) -> Iterator[Wire]:
        """`whole`, and then what they were in another folder or an earlier release."""
        yield self.whole()
        yield from self._in_former_folders()
        if formerly is not None:
            yield encode(self._host, {"args": [], "kwargs": formerly}, "call of an effect")

    def with_key(self, old: str, new: str, recorded: Wire) -> Self:
        """A copy that has one idempotency key in place of another, and stands for `recorded`."""
        other = copy(self)
        other.args, other.kwargs = _replaced((self.args, self.kwargs), old, new)
        call = {"args": list(other.args), "kwargs": other.kwargs}
        other.stored, other._whole = encode(self._host, call, "call of an effect"), recorded
        return other

    def _in_former_folders(self) -> Iterator[Wire]:
        """A path under `ctx.workspace` names the same file in a fork as in its source."""
        for here, there in self._host.workspace.moves() if self._host.workspace else ():
            if to_json(here)[1:-1] in to_json(self.whole()):
                yield _replaced(self.whole(), here, there)


def _replaced(value: Any, old: str, new: str) -> Any:
    """Plain data with one idempotency key, or one folder, in place of another."""
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, old, new) for item in value)
    if type(value) is dict:
        return {name: _replaced(item, old, new) for name, item in value.items()}
    return value.replace(old, new) if type(value) is str else value


def as_written(arguments: Wire) -> str:
    """Whole arguments as in a call, cut short for a message."""
    call = plain(arguments)
    parts = [*map(repr, call["args"]), *(f"{k}={v!r}" for k, v in call["kwargs"].items())]
    text = ", ".join(parts)
    return f"({text[:200]}{'...' if len(text) > 200 else ''})"


# The items that come straight from the state are stored as a reference.

_ITEMS_BEFORE_MAX = 3  # Such as a system message before the conversation.
_ITEMS_AFTER_MAX = 3
"""More would be stored again at each call. Without a reference they are a small change."""
_SCALARS_WORTH_BORROWING = 16
_SEQUENCES = frozenset({list, FrozenList, tuple})

_Span: TypeAlias = tuple[int, str, int, int]
"""Items that a list shares with a channel: start in the list, channel, start there, length."""


class _Borrowing(Flattening):
    """Encodes a list that repeats a channel's items, such as a conversation, by reference."""

    def encode(self, value: Any, depth: int = 0) -> Wire:
        kind = type(value)
        if kind is str and value.isascii():
            return value
        if kind in _SEQUENCES and value and (span := _spans.get().of(value)):
            offset, channel, start, length = span
            inner = deeper(depth)
            before = [self.encode(item, inner) for item in value[:offset]]
            after = [self.encode(item, inner) for item in value[offset + length :]]
            items = tagged(BORROWED, [before, channel, start, start + length, after])
            return tagged("tuple", items) if kind is tuple else items
        if kind is tuple:
            return once(value, depth, partial(super().encode, value, depth))
        return super().encode(value, depth)


class _Spans:
    """Finds what the lists in one call's arguments share with the channels' `lists`."""

    def __init__(self, lists: dict[str, FrozenList]) -> None:
        self._lists = lists
        self._searched: dict[int, tuple[_Span | None, object]] = {}

    def own_items(self, items: Sequence[Any]) -> Sequence[Any]:
        """The items that are not stored as a reference."""
        offset, _, _, length = self.of(items) or (0, "", 0, 0)
        return [*items[:offset], *items[offset + length :]] if length else items

    def of(self, items: Sequence[Any]) -> _Span | None:
        """A list is measured and then encoded, and one search serves both."""
        if id(items) not in self._searched:
            self._searched[id(items)] = self._search(items), items  # Kept, so its id is unique.
        return self._searched[id(items)][0]

    def _search(self, items: Sequence[Any]) -> _Span | None:
        """Frozen items are matched by identity, in loops that run in C."""
        for offset, first in enumerate(() if is_constant(items) else items[:_ITEMS_BEFORE_MAX]):
            scalar = first is None or isinstance(first, str | int | float)
            least = max(
                len(items) - offset - _ITEMS_AFTER_MAX, _SCALARS_WORTH_BORROWING if scalar else 1
            )
            if least > len(items) - offset or type(first) in (list, dict):  # They are not frozen.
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


_BORROWING = _Borrowing()
_spans: ContextVar[_Spans] = ContextVar("spans")
"""Those of the call that is being encoded. A shape of its own for each would be slow to build."""


def _borrowable_lists(reader: StateReader, committed: Channels) -> dict[str, FrozenList]:
    """The committed lists, as the very objects that tasks were given."""
    return {
        name: view.value
        for name, cell in committed.cells.items()
        if (view := reader.known(name, cell)) and view.shareable and type(view.value) is FrozenList
    }
