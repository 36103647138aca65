"""The rows that every pane is made of, and the sheet on which a view lays them out.

A `Row` is one styled line. Its `intent` says what Enter or a click on it asks for, and its `value`
is what gets copied. A stored value is cut before it is formatted, and unfolds on request, so the
cost of a pane follows what it shows.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from msgspec import UNSET
from rich.cells import cell_len
from textual.content import Content

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import Fault
from eventgraph.debug.browsing.values import glimpse, parts, size
from eventgraph.debug.media import StoredMedia
from eventgraph.debug.text import counted
from eventgraph.tui.text import BAD, FAINT, STRONG, Part, line, spread, wrapped

Key: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True)
class Unfold:
    """Show so many items or lines of the value at `key`. With 0 it is folded."""

    key: Key
    count: int


@dataclass(frozen=True)
class Travel:
    position: int


@dataclass(frozen=True)
class OpenThread:
    """Open another thread, at a position or else at its head."""

    thread: str
    position: int | None = None


@dataclass(frozen=True)
class Blame:
    channel: str


@dataclass(frozen=True)
class Answer:
    thread: str
    question: str


@dataclass(frozen=True)
class ShowRequest:
    """Show the request that gave `message`, passing over so many `later` equal replies."""

    message: Wire
    later: int = 0


Intent: TypeAlias = Unfold | Travel | OpenThread | Blame | Answer | ShowRequest


@dataclass(frozen=True, slots=True)
class Row:
    text: Content
    key: Key | None = None
    """Names the same row at other cursors, so that it stays selected."""
    intent: Intent | None = None
    value: Wire = UNSET
    """What is copied or saved."""
    channel: str | None = None
    current: bool = False
    """The row stands for the cursor, and is selected when the cursor arrives."""


Folds = Mapping[Key, int]
"""How many items or lines are shown of the values that the user has folded or unfolded."""

_SHORT_ITEMS = 8
_SHORT_LINES = 6
_SHORT_LEVELS = 3
_UNFOLDED_AT_ONCE = 100
_TRACEBACK_LINES = 40


class RowSheet:
    """The rows of one pane. Further keywords of its methods are fields of `Row`."""

    def __init__(self, width: int, folds: Folds | None = None) -> None:
        self.width, self.folds = width, folds or {}
        self.rows: list[Row] = []

    def add(self, *parts: Part, right: Part = "", indent: int = 0, **row: Any) -> None:
        self.rows.append(Row(spread(line(" " * indent, *parts), right, self.width), **row))

    def gap(self) -> None:
        if self.rows and self.rows[-1].text:
            self.add()

    def heading(self, *parts: Part, right: Part = "", **row: Any) -> None:
        self.gap()
        self.add(line(*parts).stylize_before(STRONG), right=right, **row)

    def note(self, text: str, style: str = FAINT, indent: int = 0) -> None:
        """A message of the interface's own, wrapped and not folded."""
        for each in wrapped(text, self.width - indent, _UNFOLDED_AT_ONCE)[0]:
            self.add((each, style), indent=indent)

    def paragraph(
        self, text: str, key: Key, *, lines: int, style: str = "", indent: int = 0, **row: Any
    ) -> None:
        """Stored text, of which so many `lines` are shown at first."""
        lines = self.folds.get(key, lines)
        shown, is_cut = wrapped(text, self.width - indent, lines)
        row = {"value": text, **row}
        for number, each in enumerate(shown):
            self.add((each, style), indent=indent, key=(*key, "line", number), **row)
        if is_cut:
            self._more(f"{len(text):,} characters in all", key, lines, indent, row)

    def fault(self, error: Fault, key: Key, *, indent: int = 0) -> None:
        summary = str(error)
        self.paragraph(summary, (*key, "error"), lines=_SHORT_LINES, style=BAD, indent=indent)
        if traceback := error.traceback.rstrip():
            self.paragraph(traceback, key, lines=_TRACEBACK_LINES, style=FAINT, indent=indent)

    def value(
        self,
        label: Part,
        value: Wire,
        key: Key,
        *,
        right: Part = "",
        style: str = "",
        indent: int = 0,
        open_levels: int = _SHORT_LEVELS,
        **row: Any,
    ) -> None:
        """`label` and the value: on one line if it fits, else as a tree that is open if short."""
        label, right = line(label), line(right)
        taken = indent + 3 + label.cell_length + (right.cell_length + 1 if right else 0)
        room = max(self.width - taken, 8)
        brief, row = glimpse(value, room + 1), {**row, "value": value}
        head = {"right": right, "indent": indent, "key": key, **row}
        if media := StoredMedia.of(value):
            self.add("  ", label, " ", (f"<{media}>", style), **head)
            return
        if cell_len(brief) <= room or not (size(value) or isinstance(value, str)):
            self.add("  ", label, " ", (brief, style), **head)
            return
        shown = self.folds.get(
            key, _UNFOLDED_AT_ONCE if open_levels > 0 and self._is_short(value) else 0
        )
        head.setdefault("intent", Unfold(key, 0 if shown else _UNFOLDED_AT_ONCE))
        extent = (_extent(value), FAINT)
        if not shown:
            self.add(("▸ ", FAINT), label, " ", extent, " ", (brief, style), **head)
            return
        self.add(("▾ ", FAINT), label, " ", extent, **head)
        row.pop("current", None)
        if isinstance(value, str):
            self.paragraph(value, key, lines=shown, style=style, indent=indent + 4, **row)
            return
        for name, item in islice(parts(value), shown):
            place = {"indent": indent + 2, "open_levels": open_levels - 1, **row}
            del place["value"]
            self.value((f"{name}:", FAINT), item, (*key, name), style=style, **place)
        if size(value) > shown:
            self._more(f"{size(value) - shown:,} more", key, shown, indent + 4, row)

    def _is_short(self, value: Wire) -> bool:
        if isinstance(value, str):
            return len(value) <= self.width * _SHORT_LINES and value.count("\n") < _SHORT_LINES
        return size(value) <= _SHORT_ITEMS

    def _more(self, what: str, key: Key, shown: int, indent: int, row: dict[str, Any]) -> None:
        row = {**row, "intent": Unfold(key, max(shown * 2, _UNFOLDED_AT_ONCE))}
        self.add((f"… {what}", FAINT), indent=indent, **row)


def _extent(value: Wire) -> str:
    if isinstance(value, str):
        return counted(len(value), "char")
    return counted(size(value), "item" if isinstance(value, list) else "key")
