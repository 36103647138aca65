"""Finding a text in threads. An index only says where to look: every hit is read from the log."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, islice, takewhile

from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownThread
from eventgraph.debug.progress import OnProgress
from eventgraph.debug.searching.contents import SEPARATOR, text_of
from eventgraph.debug.searching.indexing import Stretch, stretches_with
from eventgraph.log.log import Log
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.threads import Threads
from eventgraph.log.timeline import entries

_CONTEXT_CHARS = 40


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
    """The event's."""
    snippet: str
    span: tuple[int, int]
    """Where in the snippet the text stands."""


def search(
    log: Log,
    text: str,
    *,
    thread: str | None = None,
    limit: int | None = 100,
    index: bool = True,
    progress: OnProgress | None = None,
) -> list[Hit]:
    """The events that hold `text`, taken literally but in any case; the latest thread first.

    What a fork inherits is found under the thread that it came from, unless that is deleted or
    the fork is named as `thread`. The index beside the log is brought up to date first, which
    `progress` follows. Where there can be none, or without `index`, the log is scanned for the
    same hits, and nothing is written.
    """
    if not text:
        raise InvalidArgument("There is no text to search for.")
    threads, wanted = log._threads, text.casefold()
    only = None if thread is None else threads.lineage(thread).row.id
    stretches = stretches_with(threads, wanted, only, progress, use_index=index)
    return list(islice((hit for each in stretches for hit in _hits(threads, each, wanted)), limit))


def _hits(threads: Threads, stretch: Stretch, wanted: str) -> Iterator[Hit]:
    # What precedes damage is still worth finding, and `verify` reports the rest.
    with suppress(CorruptLog, UnknownThread):
        lineage = threads.lineage_of(stretch.thread)
        name, found = lineage.row.name, entries(lineage, stretch.first - 1)
        for entry in takewhile(lambda entry: entry.position <= stretch.last, found):
            event, position = entry.event, entry.position
            if wanted in (text := text_of(event)).casefold():
                place = name, entry.step, getattr(event, "node", None), position
                when = checkpoint_id(name, position), entry.time
                yield Hit(*place, *when, event.type, *_snippet(text, wanted))


def _snippet(text: str, wanted: str) -> tuple[str, tuple[int, int]]:
    start, stop = _span(text, wanted)
    before = text[:start].rpartition(SEPARATOR)[2]
    after = text[stop:].partition(SEPARATOR)[0]
    if len(before) > _CONTEXT_CHARS:
        before = "…" + before[-_CONTEXT_CHARS:]
    if len(after) > _CONTEXT_CHARS:
        after = after[:_CONTEXT_CHARS] + "…"
    snippet = before + text[start:stop] + after
    storable = snippet.encode(errors="replace").decode()  # A lone surrogate becomes "?".
    return storable, (len(before), len(snippet) - len(after))


def _span(text: str, wanted: str) -> tuple[int, int]:
    folded = text.casefold()
    start = folded.index(wanted)
    stop = start + len(wanted)
    if len(folded) == len(text):
        return start, stop
    ends = list(accumulate(len(char.casefold()) for char in text))  # "ß" folds to "ss".
    return sum(end <= start for end in ends), sum(end < stop for end in ends) + 1
