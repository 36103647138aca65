"""A thread as one self-contained JSON Lines file, and back."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import check_stored
from eventgraph.core.codec.wire import to_json
from eventgraph.core.contents import check_values
from eventgraph.core.errors import (
    CorruptLog,
    InvalidArgument,
    InvalidValue,
    LimitExceeded,
    ThreadExists,
)
from eventgraph.core.events import AnyEvent, ChildStarted, Forked, GraphAdopted
from eventgraph.core.jsontext import END_OF_FILE, check_is_text
from eventgraph.core.limits import check_count
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.core.topology import Topology
from eventgraph.debug.browsing.threads import thread_info
from eventgraph.debug.files import FilePath, Meter, OnProgress, apart_from, expanded, new_file
from eventgraph.log.forks import PERFORMED, PerformedEffects
from eventgraph.log.journal import Journal
from eventgraph.log.locations import is_url
from eventgraph.log.log import Log
from eventgraph.log.reader import (
    MALFORMED,
    Folded,
    Lineage,
    children,
    entries,
    fold_to,
    unknown_word,
)
from eventgraph.log.store import FORMAT_VERSION, Call, Copied, NewThread, root_hash
from eventgraph.log.threads import Threads
from eventgraph.log.views import (
    ThreadInfo,
    check_thread_id,
    child_thread_id,
    plain_state_of,
    to_microseconds,
)

# The lines of an export file, and reading them however the file was saved since.


LINE_CHARS_MAX = 256 * 2**20

_PIECE_CHARS = 2**20


class _Line(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Header(_Line, frozen=True, tag="eventgraph"):
    version: int


class ThreadLine(_Line, frozen=True, tag="thread"):
    """The events that follow are this thread's. After an ancestor's come those of its fork."""

    name: str
    ancestor: bool = False
    performed: list[tuple[str, int]] | None = None
    """For a fork: how often its sources had performed each effect after the fork point."""


class GraphLine(_Line, frozen=True, tag="graph"):
    digest: str
    topology: Topology


class EventLine(_Line, frozen=True, tag="event"):
    """Consecutive events with the same time were committed together."""

    position: int
    event: AnyEvent
    time: Annotated[datetime, Meta(tz=True)]


class End(_Line, frozen=True, tag="end"):
    """Ends a thread, and shows that nothing was cut off."""

    events: int
    children: list[tuple[int, str]] = []
    """The position and the agent of each child. Their lines follow, each ended in this way."""


Line: TypeAlias = Header | ThreadLine | GraphLine | EventLine | End


class ExportReader:
    """The lines after the header, one at a time. `label` names the file in errors."""

    def __init__(
        self, path: Path, label: str, max_line_chars: int, progress: OnProgress | None
    ) -> None:
        check_count("max_line_chars", max_line_chars, least=1)
        self._path, self._label, self._progress = path, label, progress
        self._max_line_chars = max_line_chars
        self._number = 0

    def __iter__(self) -> Iterator[Line]:
        decode, lines = msgspec.json.Decoder(Line).decode, self._texts()
        self._check_header(next(lines, ""))
        for text in lines:
            try:
                yield decode(text)
            except UnicodeError:
                raise self.error("it is not UTF-8 or UTF-16 text. Save it as UTF-8") from None
            except (msgspec.DecodeError, RecursionError) as error:
                unknown = unknown_word(error)
                newer = f"{unknown} is unknown. If a newer release wrote it, upgrade eventgraph"
                raise self.error(newer if unknown else str(error)) from None

    def error(self, problem: str) -> InvalidValue:
        return InvalidValue(
            f"{self._label!r} cannot be imported, at line {self._number}: {problem}. "
            "Nothing was stored."
        )

    def _check_header(self, text: str) -> None:
        if not text:
            raise InvalidValue(f"{self._label!r} is empty, where an export was expected.")
        try:
            version = msgspec.json.decode(text, type=Header).version
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise InvalidValue(
                f"{self._label!r} is not an export, which has one JSON object a line and begins "
                f"with {msgspec.json.encode(Header(FORMAT_VERSION)).decode()}."
            ) from None
        if not 1 <= version <= FORMAT_VERSION:
            raise self.error(
                f"it has format {version}, and this eventgraph reads formats up to "
                f"{FORMAT_VERSION}. A newer eventgraph may import it"
            )

    def _texts(self) -> Iterator[str]:
        try:
            with self._path.open("rb") as file:
                meter = Meter(os.fstat(file.fileno()).st_size, self._progress)
                check_is_text(start := file.peek(), repr(self._label))
                encoding = json.detect_encoding(start[:4])
                # Bad UTF-8 is let through, for the line that holds it to be refused.
                with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                    for line in iter(partial(self._read_line, text), ""):
                        meter.advance(len(line))
                        if stripped := line.strip(f" \t\n\ufeff{END_OF_FILE}"):
                            yield stripped
        except UnicodeError:
            raise self.error("the UTF-16 text after it is damaged") from None
        except OSError as error:
            raise InvalidValue(f"{self._label!r} cannot be read: {error.strerror}.") from error

    def _read_line(self, text: io.TextIOWrapper) -> str:
        """In pieces, so that a line that is too long is refused before it is joined."""
        pieces, length, limit = list[str](), 0, self._max_line_chars
        while piece := text.readline(_PIECE_CHARS):
            self._number += not pieces
            pieces.append(piece)
            ended = piece.endswith("\n")
            length += len(piece) - ended
            if length > limit:
                problem = (
                    f"it is longer than {limit:,} characters. If that is intended, raise "
                    "--max-line-chars (max_line_chars=)"
                )
                raise LimitExceeded(str(self.error(problem)), limit=limit)
            if ended:
                break
        return "".join(pieces)


# Writing an export's events to a log, through the same journal that first wrote them.


_COMMIT_EVENTS_MAX = 10_000


class Importer:
    """Imports one file. `threads` are those of an edit, so that an error undoes everything."""

    def __init__(self, threads: Threads, reader: ExportReader, to: str | None) -> None:
        self._threads, self._reader, self._to = threads, reader, to
        self._digests: dict[str, str] = {}
        self._journal: Journal | None = None
        self._target = NewThread("", deleted=True)
        self._time: datetime | None = None
        self._pending = 0
        self._scopes = {ev.TOP}
        self._call: Call | None = None
        self._awaited: list[tuple[str, Call]] = []
        """The children still to come, with their names here. The next is last."""
        self._name, self._ended = "", False

    def run(self) -> str:
        """Returns the thread's name."""
        for line in self._reader:
            try:
                self._take(line)
            except _Misplaced as error:
                raise self._reader.error(str(error)) from None
            except (CorruptLog, InvalidArgument) as error:
                problem = str(error).rstrip(".")
                raise self._reader.error(problem[:1].lower() + problem[1:]) from error
            except (*MALFORMED, ArithmeticError, RecursionError) as error:
                problem = f"it does not follow from what precedes it ({error!r})"
                raise self._reader.error(problem) from error
        if not self._ended:
            raise self._reader.error("the file is cut off there")
        return self._name

    def _take(self, line: Line) -> None:
        if self._ended:
            raise _Misplaced("the export has ended before it. Import one file at a time")
        match line:
            case EventLine() if self._journal:
                self._add(self._journal, line)
            case GraphLine():  # An editor that reorders keys changes the digest.
                _check_initial_values(line.topology)
                self._digests[line.digest] = self._threads.topologies.offer(line.topology)
            case ThreadLine() if self._target.deleted:
                self._begin(line)
            case End() if self._journal and not self._target.deleted:
                self._end(self._journal, line)
            case _:
                raise _Misplaced("such a line cannot stand there")

    def _begin(self, line: ThreadLine) -> None:
        name = line.name if line.ancestor else self._to or line.name
        check_thread_id(name)
        if not line.ancestor and self._threads.store.find(name):
            raise ThreadExists(
                f"Thread {name!r} exists already, so nothing was imported. Delete it first, or "
                "import under another name with --to (to=).",
                thread=name,
            )
        start, parent = Folded(Thread(), root_hash(name)), None
        if self._journal:
            self._commit(self._journal)
            parent = self._journal.id
            start = fold_to(self._threads.lineage_of(parent), self._threads.topologies)
            if line.performed is not None:
                self._journal.record(ev.Extension(PERFORMED, list(map(list, line.performed))))
                self._pending += 1
                self._commit(self._journal)
        call = None if line.ancestor else self._call
        copied: Copied | None = None if line.ancestor or call else "import"
        self._target = NewThread(name, parent, start.thread.position, line.ancestor, call, copied)
        self._journal = self._threads.journal(name, self._target, start)

    def _add(self, journal: Journal, line: EventLine) -> None:
        position = journal.thread.position + 1
        if line.position != position:
            raise _Misplaced(f"it has event {line.position}, where event {position} belongs")
        if (type(line.event) is ev.Forked) != (position == self._target.base + 1 > 1):
            raise _Misplaced("a fork's own events begin with 'forked', and no others do")
        if self._pending and (line.time != self._time or self._pending == _COMMIT_EVENTS_MAX):
            self._commit(journal)
        event: ev.Event = line.event
        if type(event) is ev.GraphAdopted:
            event = replace(event, digest=self._digests[event.digest])
        if event.scope not in self._scopes:
            raise _Misplaced(
                f"no subgraph was entered at position {event.scope}, which is its scope"
            )
        if type(event) is ev.SubgraphEntered:
            self._scopes.add(position)
        check_values(event)
        journal.record(event)
        self._time, self._pending = line.time, self._pending + 1

    def _end(self, journal: Journal, line: End) -> None:
        thread = journal.thread
        if line.events != thread.position:
            raise _Misplaced(f"it counts {line.events} events, and there were {thread.position}")
        if thread.owner and self._threads.store.is_alive(thread.owner):
            journal.record(ev.Released(Status.CRASHED))  # That owner runs only the original.
        self._commit(journal)
        plain_state_of(journal.name, thread, thread.status)  # Refuses a malformed value.
        self._name = self._name or journal.name
        self._awaited += [
            (child_thread_id(journal.name, agent, position), Call(journal.id, position))
            for position, agent in reversed(line.children)
        ]
        if self._awaited:
            self._to, self._call = self._awaited.pop()
            self._scopes = {ev.TOP}
            self._journal, self._target = None, NewThread("", deleted=True)
        else:
            self._ended = True

    def _commit(self, journal: Journal) -> None:
        if not (self._pending and self._time):
            raise _Misplaced("the thread before it has no events")
        journal.flush_dated(to_microseconds(self._time))
        self._pending = 0


def _check_initial_values(topology: Topology) -> None:
    for channel in topology.channels.values():
        check_stored(channel.initial)
    for node in topology.nodes.values():
        if node.subgraph:
            _check_initial_values(node.subgraph)


class _Misplaced(Exception):
    """A line is well formed, but wrong where it stands."""


# A thread as one self-contained JSON Lines file, and back.


def export_thread(
    log: Log,
    thread: str,
    path: FilePath,
    *,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> None:
    """Write the thread, its graphs, the history that it inherits and its children, an event a line.

    The file appears whole or not at all, and the same events always give the same bytes.
    """
    with new_file(log, path, overwrite=overwrite) as draft, draft.open("wb") as file:
        file.writelines(export_lines(log, thread, progress=progress))


def export_lines(log: Log, thread: str, *, progress: OnProgress | None = None) -> Iterator[bytes]:
    """What `export_thread` writes, a line at a time."""
    return (to_json(line) + b"\n" for line in _lines(log._threads, thread, progress))


def import_thread(
    log: Log,
    path: FilePath,
    *,
    to: str | None = None,
    max_line_chars: int = LINE_CHARS_MAX,
    progress: OnProgress | None = None,
) -> ThreadInfo:
    """Add an exported thread, with its times, whole or not at all. Other writers wait meanwhile.

    Raises `ThreadExists` if its name is taken; `to` gives it another. Its ancestors come as
    history only, and take no names. A thread that was running reads as crashed. Workers leave
    it until it is taken up. A line of more than `max_line_chars` characters raises `LimitExceeded`.
    """
    if to is not None:
        check_thread_id(to)
    apart_from(log, path)  # Its result is no use here: a pipe has no real path.
    reader = ExportReader(expanded(path), os.fspath(path), max_line_chars, progress)
    with log._threads.store.edit() as editor:
        name = Importer(Threads(editor), reader, to).run()
    return thread_info(log, name)


def open_export(path: FilePath, *, max_line_chars: int = LINE_CHARS_MAX) -> Log:
    """A log in memory that holds the exported thread, and no others but its children."""
    log = Log(":memory:")
    try:
        import_thread(log, path, max_line_chars=max_line_chars)
    except BaseException:
        log.close()
        raise
    return log


def _lines(threads: Threads, name: str, progress: OnProgress | None) -> Iterator[Line]:
    lineage = threads.lineage(name)
    yield Header(FORMAT_VERSION)
    yield from _thread_lines(threads, lineage, progress, set())


def _thread_lines(
    threads: Threads, lineage: Lineage, progress: OnProgress | None, digests: set[str]
) -> Iterator[Line]:
    meter, delegates = Meter(lineage.length(), progress), False
    for entry in meter.over(entries(lineage, 0)):
        event = entry.event
        if entry.position == 1 or type(event) is Forked:
            holder = lineage.holder(entry.position)
            is_own = holder.id == lineage.row.id
            is_fork = is_own and type(event) is Forked
            performed = PerformedEffects(threads, holder.id).summary() if is_fork else None
            yield ThreadLine(holder.name, not is_own, performed)
        if type(event) is GraphAdopted and event.digest not in digests:
            digests.add(event.digest)
            yield GraphLine(event.digest, threads.topologies(event.digest))
        delegates |= type(event) is ChildStarted
        yield EventLine(entry.position, event, entry.time)
    found = children(lineage) if delegates else ()
    rows = {(d.position, d.start.agent): row for d, row in found if d.position <= entry.position}
    yield End(entry.position, list(rows))
    for row in rows.values():
        yield from _thread_lines(threads, threads.lineage_of(row.id), None, digests)


# Reading a log or an export file, whichever a path names.


Source: TypeAlias = Log | str | os.PathLike[str]


def opened(source: Source) -> AbstractContextManager[Log]:
    """A `Log` is left open afterwards. A file is never written."""
    if isinstance(source, Log):
        return nullcontext(source)
    try:
        return Log(source, readonly=True)
    except CorruptLog:
        if is_url(os.fspath(source)) or Path(source).suffix in (".db", ".sqlite", ".sqlite3"):
            raise  # A damaged log, then.
    return open_export(source)
