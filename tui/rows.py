"""The rows that every pane is made of, and the sheet on which a view lays them out.

A `Row` is one styled line. Its `intent` says what Enter or a click on it asks for, and its `value`
is what gets copied. A stored value is cut before it is formatted, and unfolds on request, so the
cost of a pane follows what it shows.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, TypeAlias

from msgspec import UNSET
from rich.cells import cell_len
from textual.content import Content

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import Fault
from eventgraph.debug.browsing.values import glimpse, holds_text, parts, size
from eventgraph.debug.comparison import path_text
from eventgraph.debug.media import StoredMedia
from eventgraph.debug.text import brief_traceback, counted
from eventgraph.tui.markdown import markdown_lines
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
class Pick:
    """Select the trace's row `key`, and then the row `inner` that is inside it."""

    key: Key
    inner: Key | None = None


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
class Cancel:
    """Offer to take a run out of the open thread's queue."""

    run: str


@dataclass(frozen=True)
class ShowRequest:
    """Show the request that gave `message`, passing over so many `later` equal replies."""

    message: Wire
    later: int = 0


Intent: TypeAlias = Unfold | Travel | Pick | OpenThread | Blame | Answer | Cancel | ShowRequest


@dataclass(frozen=True, slots=True)
class Row:
    text: Content
    key: Key | None = None
    """Names the same row at other cursors, so that it stays selected."""
    intent: Intent | None = None
    value: Wire = UNSET
    """What is copied or saved."""
    path: str | None = None
    """The channel that it shows, or the part of one, such as "terms.tax.parts"."""
    current: bool = False
    """The row stands for the cursor, and is selected when the cursor arrives."""


Folds = Mapping[Key, int]
"""How many items or lines are shown of the values that the user has folded or unfolded."""

_SHORT_ITEMS = 8
_SHORT_LINES = 6
_SHORT_LEVELS = 3
_UNFOLDED_AT_ONCE = 100
_TRACEBACK_LINES = 40
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)(?:\n    (.*))?', re.MULTILINE)


class RowSheet:
    """The rows of one pane. Further keywords of its methods are fields of `Row`."""

    def __init__(self, width: int, folds: Folds | None = None, sought: str = "") -> None:
        """A value that holds the text `sought` is unfolded to it."""
        self.width, self.folds, self._sought = width, folds or {}, sought.casefold()
        self._has_hit = False
        self.rows: list[Row] = []

    def add(self, *parts: Part, right: Part = "", indent: int = 0, **row: Any) -> None:
        text = spread(line(" " * indent, *parts), right, self.width)
        if self._sought and not self._has_hit and row.get("key"):
            self._has_hit = self._sought in text.plain.casefold()
            row["current"] = self._has_hit or row.get("current", False)
        self.rows.append(Row(text, **row))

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
        self,
        text: str,
        key: Key,
        *,
        lines: int,
        style: str = "",
        indent: int = 0,
        is_markdown: bool = False,
        **row: Any,
    ) -> None:
        """Stored text, of which so many `lines` are shown at first."""
        row, width = {"value": text, **row}, self.width - indent
        start = 0 if key in self.folds else self._start_of_excerpt(text, width, lines)
        lines = self.folds.get(key, lines)
        shown: Sequence[Part]
        if is_markdown and not start:
            shown, is_cut = markdown_lines(text, width, lines)
        else:
            plain, is_cut = wrapped("…" * bool(start) + text[start:], width, lines)
            shown = [line((part, style)) for part in plain]
        for number, each in enumerate(shown):
            self.add(each, indent=indent, key=(*key, "line", number), **row)
        if is_cut or start:
            self._more(f"{len(text):,} characters in all", key, lines, indent, row)

    def fault(self, error: Fault, key: Key, *, indent: int = 0, is_brief: bool = False) -> None:
        """A brief one has only the last frames of the user's own code, until it is unfolded."""
        summary = str(error)
        self.paragraph(summary, (*key, "error"), lines=_SHORT_LINES, style=BAD, indent=indent)
        traceback = error.traceback.rstrip()
        frames = _FRAME.findall(brief_traceback(traceback))[-1:] if is_brief else []
        if frames and key not in self.folds:
            (file, number, function, source), whole = frames[0], Unfold(key, _UNFOLDED_AT_ONCE)
            where = f"▸ {PurePath(file).name}:{number} in {function}  "
            self.add((where, FAINT), source, indent=indent, key=key, intent=whole, value=traceback)
        elif traceback:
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
        hit = self._index_of_hit(value)
        if cell_len(brief) <= room and key not in self.folds and not _has_paths(value, key):
            self.add("  ", label, " ", (brief, style), **head)
            return
        if not (size(value) or isinstance(value, str)):
            self.add("  ", label, " ", (brief, style), **head)
            return
        is_open = hit is not None or (open_levels > 0 and self._is_short(value))
        shown = self.folds.get(key, _UNFOLDED_AT_ONCE * is_open)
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
        beyond = islice(parts(value), hit, hit + 1) if hit and hit >= shown else ()
        for name, item in chain(islice(parts(value), shown), beyond):
            place = {"indent": indent + 2, "open_levels": open_levels - 1, **row}
            del place["value"]
            if (path := row.get("path")) and key[0] == "state":
                place["path"] = path + path_text((name,))
            self.value((f"{name}:", FAINT), item, (*key, name), style=style, **place)
        if size(value) > shown:
            self._more(f"{size(value) - shown:,} more", key, shown, indent + 4, row)

    def _index_of_hit(self, value: Wire) -> int | None:
        """Which of its parts first holds the text that is sought. A text is its own first part."""
        if not self._sought:
            return None
        pairs = [("", value)] if isinstance(value, str) else parts(value)
        found = (at for at, pair in enumerate(pairs) if holds_text(list(pair), self._sought))
        return next(found, None)

    def _start_of_excerpt(self, text: str, width: int, lines: int) -> int:
        """Just before the hit, if that lies past the text's first lines."""
        match = re.search(re.escape(self._sought), text, re.IGNORECASE) if self._sought else None
        if match is None or not wrapped(text[: match.end()], width, lines)[1]:
            return 0
        return max(match.start() - width // 4, 0)

    def _is_short(self, value: Wire) -> bool:
        if isinstance(value, str):
            return len(value) <= self.width * _SHORT_LINES and value.count("\n") < _SHORT_LINES
        return size(value) <= _SHORT_ITEMS

    def _more(self, what: str, key: Key, shown: int, indent: int, row: dict[str, Any]) -> None:
        row = {**row, "intent": Unfold(key, max(shown * 2, _UNFOLDED_AT_ONCE))}
        self.add((f"… {what}", FAINT), indent=indent, **row)


def _has_paths(value: Wire, key: Key) -> bool:
    """A dict of the state is a tree even if it would fit, so that each part can be selected."""
    is_keyed = key[:1] == ("state",) and all(isinstance(part, str) for part in key)
    return is_keyed and isinstance(value, dict) and size(value) > 0


def _extent(value: Wire) -> str:
    if isinstance(value, str):
        return counted(len(value), "char")
    return counted(size(value), "item" if isinstance(value, list) else "key")
