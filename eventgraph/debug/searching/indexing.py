"""Keeping the search index in step with the log, and asking it which events to read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from eventgraph.core.errors import CorruptLog, StorageError, UnknownThread
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.debug.searching.contents import SEPARATOR, text_of
from eventgraph.log.housekeeping import Block, Mark, TextIndex
from eventgraph.log.store import Head
from eventgraph.log.threads import Threads

_BLOCK_EVENTS = 256
_BLOCK_CHARS = 16_000


class Stretch(NamedTuple):
    """Consecutive events of a thread."""

    thread: int
    first: int
    last: int


def stretches_with(
    threads: Threads, wanted: str, only: int | None, progress: OnProgress | None, *, use_index: bool
) -> Iterator[Stretch]:
    """Where the case-folded text may stand, in the order in which hits are listed."""
    heads = {head.id: head for head in threads.store.heads()}
    marks = {
        thread: (_first_own(head, heads), head.last, head.hash)
        for thread, head in heads.items()
        if not head.deleted
    }
    found = _ask_index(threads, marks, wanted, progress) if use_index else None
    if found is None:
        found = [(thread, first, last) for thread, (first, last, _) in marks.items()]
    ranges: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for thread, first, last in found:
        if thread in marks and only in (None, thread):
            ranges[thread].append((first, last))
    if only in marks and (inherited := marks[only][0] - 1):
        ranges[only].append((1, inherited))
    for thread in sorted(ranges, key=lambda thread: (heads[thread].time_us, thread), reverse=True):
        for first, last in sorted(ranges[thread]):
            yield Stretch(thread, first, last)


def _first_own(head: Head, heads: Mapping[int, Head]) -> int:
    """The first position that no living ancestor answers for."""
    base = head.base
    while head.parent and (parent := heads.get(head.parent)) and parent.id < head.id:
        if not parent.deleted:
            break
        head, base = parent, min(base, parent.base)
    return base + 1


def _ask_index(
    threads: Threads, marks: Mapping[int, Mark], wanted: str, progress: OnProgress | None
) -> Sequence[tuple[int, int, int]] | None:
    housekeeping = threads.store.housekeeping
    try:
        with closing(housekeeping.open_index()) as index:
            _update(index, threads, marks, progress)
            return index.find(wanted)
    except CorruptLog:
        with suppress(StorageError):
            housekeeping.drop_index()  # The next search builds a new one.
    except StorageError:
        pass  # It cannot be written, or another search is writing it.
    return None


def _update(
    index: TextIndex, threads: Threads, marks: Mapping[int, Mark], progress: OnProgress | None
) -> None:
    indexed = index.marks()
    forgotten = [thread for thread in indexed if thread not in marks]
    behind = []
    for thread, mark in marks.items():
        if (old := indexed.get(thread)) == mark:
            continue
        if old and old[0] == mark[0] and _still_holds(threads, thread, old):
            behind.append(Stretch(thread, old[1] + 1, mark[1]))
        else:
            forgotten += [thread] if old else []
            behind.append(Stretch(thread, mark[0], mark[1]))
    meter = Meter(sum(each.last - each.first + 1 for each in behind), progress)
    blocks = (_blocks(threads, each, marks[each.thread][0], meter) for each in behind)
    index.update(forgotten, (block for each in blocks for block in each))


def _still_holds(threads: Threads, thread: int, mark: Mark) -> bool:
    """One hash vouches for all before it, so redaction or another file cannot pass unnoticed."""
    with suppress(CorruptLog, UnknownThread):
        commit = threads.lineage_of(thread).commit_at(mark[1])
        return commit is not None and commit.hash == mark[2]
    return False


def _blocks(threads: Threads, stretch: Stretch, start: int, meter: Meter) -> Iterator[Block]:
    thread, first, _ = stretch
    texts: list[str] = []
    chars, mark = 0, (start, 0, b"")
    with suppress(CorruptLog, UnknownThread):
        for commit, events in threads.lineage_of(thread).read(first):
            new = [text_of(event) for event in events[max(first - commit.position, 0) :]]
            mark = start, commit.position + len(events) - 1, commit.hash
            texts += new
            chars += sum(map(len, new))
            meter.advance(len(new))
            if len(texts) >= _BLOCK_EVENTS or chars >= _BLOCK_CHARS:
                yield Block(thread, first, mark, _joined(texts))
                first, texts, chars = mark[1] + 1, [], 0
    if texts:
        yield Block(thread, first, mark, _joined(texts))


def _joined(texts: list[str]) -> str:
    return SEPARATOR.join(dict.fromkeys(texts)).casefold()
