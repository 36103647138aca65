"""Finding a text in threads.

`text_of` gives what an event says: its values and its error, without the log's own words. An index
beside the log holds that text in blocks of events, and is brought up to date by each search. The
index only says where to look. Every hit is read from the log, so a search works without one.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, islice, takewhile
from typing import NamedTuple

from eventgraph.core import events as ev
from eventgraph.core.charsets import as_text_file
from eventgraph.core.codec.untyped import KeyPath, Traversal, plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.contents import contents, new_pieces
from eventgraph.core.errors import (
    CorruptLog,
    InvalidArgument,
    StorageError,
    ThreadBusy,
    UnknownThread,
)
from eventgraph.core.showing import bounded
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.caseless import find, fold, windows
from eventgraph.debug.files import Meter, OnProgress
from eventgraph.log.access import upkeep_of
from eventgraph.log.log import Log
from eventgraph.log.store import Block, Head, Mark, TextIndex
from eventgraph.log.upkeep import Upkeep
from eventgraph.log.views import Entry, checkpoint_id

SEPARATOR = "\x1f"
"""Stands between two texts, so that no match runs from one into the next."""

_CONTEXT_CHARS = 40
_BLOCK_EVENTS = 256
_BLOCK_CHARS = 16_000
_ASKED_CHARS_MAX = 64
"""The index is asked for this much of a text, so the blocks of a long value overlap by it."""

_SIGN_OF_A_VALUE = re.compile(r'["\[\]{}\\]|\d, -?\d|\b(?:true|false|null), |^(?:true|false|null)$')
_ADDED_BY_SHOWING = re.compile(r"""\\u\w{0,4}|\\x\w{0,2}|\\.?|[\s"'\[\]{}<>,:]""")


@bounded
@dataclass(frozen=True)
class Hit:
    """An event that holds the text."""

    thread: str
    step: int
    node: str | None
    position: int
    checkpoint_id: str
    time: datetime
    type: str
    """The event's type."""
    snippet: str
    span: tuple[int, int]
    """Where in the snippet the text stands."""
    file: str | None = None
    """The workspace's file whose name or new content holds it."""


def search(
    log: Log,
    text: str,
    *,
    thread: str | None = None,
    limit: int | None = 100,
    index: bool = True,
    progress: OnProgress | None = None,
) -> list[Hit]:
    """The events that hold `text`, literally but in any case or Unicode form; latest first.

    A piece of a value as the commands show it, such as `"rate": 0`, is found too.

    What a fork inherits is found under the thread that it came from, unless that is deleted or
    the fork is named as `thread`. The index beside the log is brought up to date first, which
    `progress` follows. Where there can be none, or without `index`, the log is scanned for the
    same hits, and nothing is written.
    """
    if not text:
        raise InvalidArgument("There is no text to search for.")
    upkeep, wanted = upkeep_of(log), fold(text)
    only = None if thread is None else upkeep.threads.reader(thread).row.id
    stretches = _stretches_with(upkeep, _indexed_part(wanted), only, progress, use_index=index)
    hits = islice((hit for each in stretches for hit in _hits(upkeep, each, wanted)), limit)
    by_thread = groupby(hits, key=lambda hit: hit.thread)
    return [hit for name, found in by_thread for hit in _by_step(upkeep, name, list(found))]


def _by_step(upkeep: Upkeep, thread: str, hits: list[Hit]) -> list[Hit]:
    """In a workflow, a hit has the number and the name of its step."""
    with suppress(CorruptLog, UnknownThread, ThreadBusy):
        reader = upkeep.threads.reader(thread).outline()
        if reader.is_workflow() and (read := reader.workflow_steps()).steps:
            steps = ((hit, read.at(hit.position)) for hit in hits)
            return [replace(hit, step=step.step, node=step.name) for hit, step in steps]
    return hits


def _hits(upkeep: Upkeep, stretch: "_Stretch", wanted: str) -> Iterator[Hit]:
    searched = stretch.first - 1
    # What precedes damage is still worth finding, and `verify` reports the rest.
    with suppress(CorruptLog, UnknownThread):
        while True:
            with suppress(ThreadBusy):  # It was redacted meanwhile, which moves no event.
                reader = upkeep.threads.reader_of(stretch.thread)
                for entry in takewhile(
                    lambda e: e.position <= stretch.last, reader.entries(searched)
                ):
                    searched = entry.position
                    yield from _hits_in(reader.name, entry, wanted)
                return


def _hits_in(thread: str, entry: Entry, wanted: str) -> Iterator[Hit]:
    """At most one, but for a change of files, where each file may have its own."""
    event = entry.event
    for file, text, span in _matches(event, wanted):
        if span:
            place = thread, entry.step, getattr(event, "node", None), entry.position
            when = checkpoint_id(thread, entry.position), entry.time
            yield Hit(*place, *when, event.type, *_snippet(text, *span), file)


def _matches(
    event: ev.Event, wanted: str
) -> Iterator[tuple[str | None, str, tuple[int, int] | None]]:
    """Each text of the event, with its file and where it holds what is wanted."""
    if type(event) is ev.FilesChanged:
        yield from ((file, text, find(text, wanted)) for file, text in _file_texts(event))
        return
    text = text_of(event)
    span = find(text, wanted) if text else None
    if span is None and _may_be_copied(wanted) and _may_show(text, wanted):
        span = find(text := _shown_text(event), wanted)
    yield None, text, span


def _snippet(text: str, start: int, stop: int) -> tuple[str, tuple[int, int]]:
    before = text[max(start - _CONTEXT_CHARS - 1, 0) : start].rpartition(SEPARATOR)[2]
    after = text[stop : stop + _CONTEXT_CHARS + 1].partition(SEPARATOR)[0]
    if len(before) > _CONTEXT_CHARS:
        before = "…" + before[-_CONTEXT_CHARS:]
    if len(after) > _CONTEXT_CHARS:
        after = after[:_CONTEXT_CHARS] + "…"
    snippet = before + text[start:stop] + after
    storable = snippet.encode(errors="replace").decode()  # A lone surrogate becomes "?".
    return storable, (len(before), len(snippet) - len(after))


# What an event says


def text_of(event: ev.Event) -> str:
    """Every key, string and number in the event's values, its error, and its topic and key."""
    if type(event) is ev.Progressed:  # Chunks read on from one to the next.
        chunks = _Texts(with_keys=False)
        chunks.value(event.values)
        return "".join(chunks.found)
    if type(event) is ev.FilesChanged:
        return SEPARATOR.join(text for _, text in _file_texts(event))
    values, error = contents(event), getattr(event, "error", None)
    if not (values or error):
        return ""
    texts = _Texts(with_keys=True)
    for content in values:
        if isinstance(content.holder, (ev.EffectStarted, ev.Stub)):
            texts.found.append(content.holder.key)
        for piece in new_pieces(content.op, content.stored):
            texts.value(piece)
    if isinstance(event, ev.Mailed | ev.Enqueued | ev.Submitted):
        texts.found += filter(None, (event.key, getattr(event, "topic", "")))
    if error:
        texts.found += str(error), error.traceback
    return SEPARATOR.join(texts.found)


def _file_texts(event: ev.FilesChanged) -> Iterator[tuple[str, str]]:
    """Each path, and that with the file's text in whatever encoding it has."""
    for change in event.changes:
        path, content = str(plain(change.path)), plain(change.content)
        if isinstance(content, bytes):
            file = as_text_file(content)
            content = file.text if file else content.decode(errors="replace")
        yield path, f"{content or ''}{SEPARATOR}{path}"


def _shown_text(event: ev.Event) -> str:
    pieces = (piece for each in contents(event) for piece in new_pieces(each.op, each.stored))
    return SEPARATOR.join(glimpse(piece, sys.maxsize - 1) for piece in pieces)


def _may_be_copied(wanted: str) -> bool:
    """Whether it looks like part of a value as the commands show it. Any value has a quote."""
    return bool(_SIGN_OF_A_VALUE.search(wanted)) and any(map(str.isalnum, wanted))


def _indexed_part(wanted: str) -> str:
    """A part of the text that `text_of` has wherever the whole is found. It may be empty."""
    if not _may_be_copied(wanted):
        return wanted
    words = _ADDED_BY_SHOWING.split(wanted)
    return max((word for word in words if word not in "true false null"), key=len, default="")


def _may_show(text: str, wanted: str) -> bool:
    part = _indexed_part(wanted)
    return not part or find(text, part) is not None


class _Texts(Traversal):
    """Collects the leaves of values as text."""

    def __init__(self, *, with_keys: bool) -> None:
        self.found: list[str] = []
        self._with_keys = with_keys

    def keys(self, keys: dict[str, Wire]) -> Iterator[tuple[str, str]]:
        for key in keys:
            if self._with_keys:
                self.found.append(key)
            yield key, key

    def text(self, text: str, path: KeyPath) -> str:
        self.found.append(text)
        return text

    def binary(self, data: bytes, path: KeyPath) -> bytes:
        self.found.append(data.decode(errors="replace"))
        return b""  # The new value is not used, so there is no need to encode the bytes again.

    def number(self, number: float) -> float:
        self.found.append(str(number))
        return number

    def scalar(self, tag: str, data: Wire) -> Wire:
        return self.value(data)


# The index


class _Stretch(NamedTuple):
    """Consecutive events of a thread."""

    thread: int
    first: int
    last: int


def _stretches_with(
    upkeep: Upkeep, wanted: str, only: int | None, progress: OnProgress | None, *, use_index: bool
) -> Iterator[_Stretch]:
    """Where the case-folded text may stand, in the order in which hits are listed."""
    heads = {head.id: head for head in upkeep.store.heads(only)}
    marks = {
        thread: (_first_own(head, heads), head.last, head.hash)
        for thread, head in heads.items()
        if not head.deleted and only in (None, thread)
    }
    found = _ask_index(upkeep, marks, wanted, only, progress) if use_index else None
    if found is None:
        found = [(thread, first, last) for thread, (first, last, _) in marks.items()]
    ranges: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for thread, first, last in found:
        if thread in marks:
            ranges[thread].append((first, last))
    if only in marks and (inherited := marks[only][0] - 1):
        ranges[only].append((1, inherited))
    for thread in sorted(ranges, key=lambda thread: (heads[thread].time_us, thread), reverse=True):
        for first, last in sorted(ranges[thread]):
            yield _Stretch(thread, first, last)


def _first_own(head: Head, heads: Mapping[int, Head]) -> int:
    """The first position that is not searched as part of a living ancestor."""
    base = head.base
    while head.parent and (parent := heads.get(head.parent)) and parent.id < head.id:
        if not parent.deleted:
            break
        head, base = parent, min(base, parent.base)
    return base + 1


def _ask_index(
    upkeep: Upkeep,
    marks: Mapping[int, Mark],
    wanted: str,
    only: int | None,
    progress: OnProgress | None,
) -> Sequence[tuple[int, int, int]] | None:
    housekeeping = upkeep.housekeeping
    try:
        with closing(housekeeping.open_index()) as index:
            _update(index, upkeep, index.marks(only), marks, progress)
            return index.find(wanted[:_ASKED_CHARS_MAX], only)
    except CorruptLog:
        with suppress(StorageError):
            housekeeping.drop_index()  # The next search builds a new one.
    except (StorageError, ThreadBusy):
        pass  # It cannot be written, another search is writing it, or a redaction has outdated it.
    return None


def _update(
    index: TextIndex,
    upkeep: Upkeep,
    indexed: Mapping[int, Mark],
    marks: Mapping[int, Mark],
    progress: OnProgress | None,
) -> None:
    forgotten = [thread for thread in indexed if thread not in marks]
    behind = []
    for thread, mark in marks.items():
        if (old := indexed.get(thread)) == mark:
            continue
        if old and old[0] == mark[0] and _still_holds(upkeep, thread, old):
            behind.append(_Stretch(thread, old[1] + 1, mark[1]))
        else:
            forgotten += [thread] if old else []
            behind.append(_Stretch(thread, mark[0], mark[1]))
    meter = Meter(sum(each.last - each.first + 1 for each in behind), progress)
    blocks = (_blocks(upkeep, each, marks[each.thread][0], meter) for each in behind)
    index.update(forgotten, (block for each in blocks for block in each))


def _still_holds(upkeep: Upkeep, thread: int, mark: Mark) -> bool:
    """Whether what was indexed is unchanged. A commit's hash covers all that precedes it."""
    with suppress(CorruptLog, UnknownThread):
        commit = upkeep.threads.reader_of(thread).commit_at(mark[1])
        return commit is not None and commit.hash == mark[2]
    return False


def _blocks(upkeep: Upkeep, stretch: _Stretch, start: int, meter: Meter) -> Iterator[Block]:
    thread, first, _ = stretch
    texts: list[str] = []
    chars, mark = 0, (start, 0, b"")
    with suppress(CorruptLog, UnknownThread):
        for commit, events in upkeep.threads.reader_of(thread).read(first):
            new = [text_of(event) for event in events[max(first - commit.position, 0) :]]
            mark = start, commit.position + len(events) - 1, commit.hash
            texts += new
            chars += sum(map(len, new))
            meter.advance(len(new))
            if len(texts) >= _BLOCK_EVENTS or chars >= _BLOCK_CHARS:
                yield from (Block(thread, first, mark, text) for text in _folded(texts))
                first, texts, chars = mark[1] + 1, [], 0
    if texts:
        yield from (Block(thread, first, mark, text) for text in _folded(texts))


def _folded(texts: list[str]) -> Iterator[str]:
    """The short texts as one, and each long one in parts."""
    unique = dict.fromkeys(texts)
    yield fold(SEPARATOR.join(text for text in unique if len(text) <= _BLOCK_CHARS))
    for text in unique:
        if len(text) > _BLOCK_CHARS:
            yield from (fold(window) for _, window in windows(text, _ASKED_CHARS_MAX))
