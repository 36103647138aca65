"""A thread as one self-contained JSON Lines file, and back.

    {"kind":"eventgraph","version":2}
    {"kind":"thread","name":"t"}
    {"kind":"graph","digest":"...","topology":{...}}
    {"kind":"event","position":1,"event":{"type":"graph","digest":"..."},"time":"..."}
    {"kind":"end","events":1}

A fork's file begins with its ancestors' events, and the threads of its children follow its end.
A large event that is much like an earlier one is written as a change to it, in a `change` line.
Import trusts nothing in a file: it checks each value, and writes each event through a journal,
which folds it, inside one transaction.

The same events always give the same bytes. Import accepts a BOM, CRLF, UTF-16, blank lines and
reordered keys, but no compression. A fork's ancestors come as history only, and are not listed. A
thread that was running reads as `crashed`.

A `change` line stands for an event of 4,096 bytes or more. Its `parts` are new texts and
`[start, stop]` byte spans of the JSON of the event at `base`, and `crc32` checks the whole. So one
whose base was edited or reordered is refused.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias
from zlib import crc32

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import check_stored
from eventgraph.core.codec.wire import to_json
from eventgraph.core.contents import check_values
from eventgraph.core.deltas import text_delta
from eventgraph.core.errors import (
    CorruptLog,
    InvalidArgument,
    InvalidValue,
    LimitExceeded,
    ThreadExists,
)
from eventgraph.core.large import LARGE_BYTES
from eventgraph.core.limits import check_count
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.core.topology import Topology
from eventgraph.debug.browsing.threads import thread_info
from eventgraph.debug.files import FilePath, Meter, OnProgress, apart_from, expanded, new_file
from eventgraph.log.access import read_thread, readers_of, upkeep_of
from eventgraph.log.forks import PERFORMED, PerformedEffects
from eventgraph.log.journal import Journal
from eventgraph.log.lineage import unknown_word
from eventgraph.log.locations import is_url
from eventgraph.log.log import Log
from eventgraph.log.reader import MALFORMED, Folded, ThreadReader
from eventgraph.log.store import FORMAT_VERSION, Call, Copied, NewThread, root_hash
from eventgraph.log.threads import Journals
from eventgraph.log.views import (
    ThreadInfo,
    check_thread_id,
    child_thread_id,
    plain_state_of,
    to_microseconds,
)

Source: TypeAlias = Log | str | os.PathLike[str]
"""A log, or the path of a log or of an export."""

LINE_CHARS_MAX = 256 * 2**20

_PIECE_CHARS = 2**20
_BASES_MAX, _BASE_BYTES_MAX = 64, 64 * 2**20
"""What a change may refer to. Exports depend on these, so they can never be lowered."""
_COMMIT_EVENTS_MAX = 10_000
_NOT_TEXT = "it is not UTF-8 or UTF-16 text. If it is compressed, unpack it. Else save it as UTF-8"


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
    return (to_json(line) + b"\n" for line in _lines(log, thread, progress))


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
    apart_from(log, path)  # The real path that it returns is not used, since a pipe has none.
    reader = _ExportReader(expanded(path), os.fspath(path), max_line_chars, progress)
    with upkeep_of(log).edit() as edit:
        name = _Importer(edit.threads, reader, to).run()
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


def opened(source: Source) -> AbstractContextManager[Log]:
    """The log or export that `source` is or names. A `Log` stays open, and no file is written."""
    if isinstance(source, Log):
        return nullcontext(source)
    try:
        return Log(source, readonly=True)
    except CorruptLog:
        if is_url(os.fspath(source)) or Path(source).suffix in (".db", ".sqlite", ".sqlite3"):
            raise  # It is a damaged log, and no export.
    return open_export(source)


# The lines, and writing them


class _TaggedLine(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class _HeaderLine(_TaggedLine, frozen=True, tag="eventgraph"):
    version: int


class _ThreadLine(_TaggedLine, frozen=True, tag="thread"):
    """The events that follow are this thread's. After an ancestor's come those of its fork."""

    name: str
    ancestor: bool = False
    performed: list[tuple[str, int]] | None = None
    """For a fork: how often its sources had performed each effect after the fork point."""


class _GraphLine(_TaggedLine, frozen=True, tag="graph"):
    digest: str
    topology: Topology


class _EventLine(_TaggedLine, frozen=True, tag="event"):
    """Consecutive events with the same time were committed together."""

    position: int
    event: ev.AnyEvent
    time: Annotated[datetime, Meta(tz=True)]


class _ChangeLine(_TaggedLine, frozen=True, tag="change"):
    """An event whose JSON is made of new texts, and of byte spans of the event at `base`."""

    position: int
    base: int
    parts: list[tuple[int, int] | str]
    crc32: int
    time: Annotated[datetime, Meta(tz=True)]


class _EndLine(_TaggedLine, frozen=True, tag="end"):
    """Ends a thread, and shows that nothing was cut off."""

    events: int
    children: list[tuple[int, str]] = []
    """The position and the agent of each child. Their lines follow, each ended in this way."""


_Line: TypeAlias = _HeaderLine | _ThreadLine | _GraphLine | _EventLine | _ChangeLine | _EndLine


class _Bases:
    """The latest large event of each sort in one thread, as both export and import keep it."""

    def __init__(self) -> None:
        self._latest: dict[tuple[object, ...], tuple[int, bytes]] = {}

    def shortened(self, line: _EventLine) -> _EventLine | _ChangeLine:
        text = to_json(line.event)
        if (base := self.note(line, text)) and (parts := text_delta(base[1], text)):
            return _ChangeLine(line.position, base[0], parts, crc32(text), line.time)
        return line

    def text_of(self, line: _ChangeLine, bytes_max: int) -> bytes | None:
        """None if it does not fit its base. Raises `LimitExceeded` before it takes the memory."""
        base = memoryview(dict(self._latest.values()).get(line.base, b""))
        pieces = [p.encode() if isinstance(p, str) else base[p[0] : p[1]] for p in line.parts]
        if sum(map(len, pieces)) > bytes_max:
            raise LimitExceeded("The event is too long.", limit=bytes_max)
        return text if crc32(text := b"".join(pieces)) == line.crc32 else None

    def note(self, line: _EventLine, text: bytes) -> tuple[int, bytes] | None:
        """Returns the position and the JSON of the event that this one takes the place of."""
        if len(text) < LARGE_BYTES:
            return None
        event, latest = line.event, self._latest
        files = event.changes[:1] if type(event) is ev.FilesChanged else ()
        names = getattr(event, "channel", None), getattr(event, "key", None)
        sort = event.type, *names, *(to_json(change.path) for change in files)
        old, latest[sort] = latest.pop(sort, None), (line.position, text)
        while len(latest) > 1 and (
            len(latest) > _BASES_MAX or sum(len(t) for _, t in latest.values()) > _BASE_BYTES_MAX
        ):
            del latest[next(iter(latest))]
        return old


def _lines(log: Log, name: str, progress: OnProgress | None) -> Iterator[_Line]:
    reader = read_thread(log, name)
    yield _HeaderLine(FORMAT_VERSION)
    yield from _thread_lines(log, reader, progress, set())


def _thread_lines(
    log: Log, reader: ThreadReader, progress: OnProgress | None, digests: set[str]
) -> Iterator[_Line]:
    """`digests` are those of the graphs that the file has so far."""
    meter, has_children, bases = Meter(reader.length(), progress), False, _Bases()
    for entry in meter.over(reader.entries()):
        event = entry.event
        if entry.position == 1 or type(event) is ev.Forked:
            holder = reader.holder(entry.position)
            is_own = holder.id == reader.row.id
            is_fork = is_own and type(event) is ev.Forked
            performed = PerformedEffects(readers_of(log), holder.id).summary() if is_fork else None
            yield _ThreadLine(holder.name, not is_own, performed)
        if type(event) is ev.GraphAdopted and event.digest not in digests:
            digests.add(event.digest)
            yield _GraphLine(event.digest, reader.topologies(event.digest))
        has_children |= type(event) is ev.ChildStarted
        yield bases.shortened(_EventLine(entry.position, event, entry.time))
    children = {
        (logged.position, logged.start.agent): child
        for logged, child in (reader.children() if has_children else ())
        if logged.position <= entry.position  # The thread may have gone on meanwhile.
    }
    yield _EndLine(entry.position, list(children))
    for child in children.values():
        yield from _thread_lines(log, child, None, digests)


# Reading the lines, and storing them


class _ExportReader:
    """The lines after the header, one at a time. `label` names the file in errors."""

    def __init__(
        self, path: Path, label: str, max_line_chars: int, progress: OnProgress | None
    ) -> None:
        check_count("max_line_chars", max_line_chars, least=1)
        self._path, self._label, self._progress = path, label, progress
        self._max_line_chars = max_line_chars
        self._number, self._bases = 0, _Bases()

    def __iter__(self) -> Iterator[_Line]:
        decode, lines = msgspec.json.Decoder(_Line).decode, self._texts()
        self._check_header(next(lines, ""))
        for text in lines:
            try:
                yield self._whole(decode(text))
            except UnicodeError:
                raise self.error(_NOT_TEXT) from None
            except (msgspec.DecodeError, RecursionError) as error:
                unknown = unknown_word(error)
                newer = f"{unknown} is unknown. If a newer release wrote it, upgrade eventgraph"
                raise self.error(newer if unknown else str(error)) from None

    def _whole(self, line: _Line) -> _Line:
        if isinstance(line, _ChangeLine):
            try:  # A character takes up to four bytes.
                text = self._bases.text_of(line, 4 * self._max_line_chars)
            except LimitExceeded:
                raise self._too_long() from None
            if text is None:
                raise self.error(
                    f"it does not fit event {line.base}, which it is a change to. If one of them "
                    "was edited, or its keys reordered, import the file as it was exported"
                )
            line = _EventLine(line.position, msgspec.json.decode(text, type=ev.AnyEvent), line.time)
        if isinstance(line, _EventLine):
            self._bases.note(line, to_json(line.event))
        elif isinstance(line, _EndLine):
            self._bases = _Bases()
        return line

    def _too_long(self) -> LimitExceeded:
        limit = self._max_line_chars
        problem = (
            f"it is longer than {limit:,} characters. If that is intended, raise "
            "--max-line-chars (max_line_chars=)"
        )
        return LimitExceeded(str(self.error(problem)), limit=limit)

    def error(self, problem: str) -> InvalidValue:
        return InvalidValue(
            f"{self._label!r} cannot be imported, at line {self._number}: {problem}. "
            "Nothing was stored."
        )

    def _check_header(self, text: str) -> None:
        if not text:
            raise InvalidValue(f"{self._label!r} is empty, where an export was expected.")
        if text.startswith("SQLite format 3\0"):
            raise InvalidValue(
                f"{self._label!r} is not an export, but a database. If it is a log, give it as "
                "--db, and name one of its threads."
            )
        try:
            version = msgspec.json.decode(text, type=_HeaderLine).version
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise InvalidValue(
                f"{self._label!r} is not an export, which is text with one JSON object a "
                f"line, and begins with {to_json(_HeaderLine(FORMAT_VERSION)).decode()}. "
                "If it is compressed, unpack it. If it is not UTF-8 or UTF-16, save it as UTF-8."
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
                # Bad UTF-8 is let through, so that the error can name its line.
                encoding = json.detect_encoding(file.peek()[:4])
                with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                    for line in iter(partial(self._read_line, text), ""):
                        meter.advance(len(line))
                        if not line.isspace():
                            yield line
        except UnicodeError:
            raise self.error(_NOT_TEXT) from None
        except OSError as error:
            raise InvalidValue(f"{self._label!r} cannot be read: {error.strerror}.") from error

    def _read_line(self, text: io.TextIOWrapper) -> str:
        """Reads in pieces, to refuse a line that is too long before it fills the memory."""
        pieces, length = list[str](), 0
        while piece := text.readline(_PIECE_CHARS):
            self._number += not pieces
            pieces.append(piece)
            ended = piece.endswith("\n")
            length += len(piece) - ended
            if length > self._max_line_chars:
                raise self._too_long()
            if ended:
                break
        return "".join(pieces)


class _Importer:
    """Imports one file. `threads` are those of an edit, so that an error undoes everything."""

    def __init__(self, threads: Journals, reader: _ExportReader, to: str | None) -> None:
        self._threads, self._reader, self._to = threads, reader, to
        self._digests: dict[str, str] = {}
        self._journal: Journal | None = None
        self._target = NewThread("", deleted=True)
        self._time: datetime | None = None
        self._pending = 0
        self._scopes = {ev.TOP}
        self._call: Call | None = None
        self._awaited: list[tuple[str, Call]] = []
        """The children whose lines are still to come, with their new names. The next is last."""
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

    def _take(self, line: _Line) -> None:
        if self._ended:
            raise _Misplaced("the export has ended before it. Import one file at a time")
        match line:
            case _EventLine() if self._journal:
                self._add(self._journal, line)
            case _GraphLine():  # An editor that reorders keys changes the digest.
                _check_initial_values(line.topology)
                self._digests[line.digest] = self._threads.topologies.offer(line.topology)
            case _ThreadLine() if self._target.deleted:
                self._begin(line)
            case _EndLine() if self._journal and not self._target.deleted:
                self._end(self._journal, line)
            case _:
                raise _Misplaced("such a line cannot stand there")

    def _begin(self, line: _ThreadLine) -> None:
        name = line.name if line.ancestor else self._to or line.name
        check_thread_id(name)
        if not line.ancestor and self._threads.find(name):
            raise ThreadExists(
                f"Thread {name!r} exists already, so nothing was imported. Delete it first, or "
                "import under another name with --to (to=).",
                thread=name,
            )
        start, parent = Folded(Thread(), root_hash(name)), None
        if self._journal:
            self._commit(self._journal)
            parent = self._journal.id
            start = self._threads.reader_of(parent).fold()
            if line.performed is not None:
                self._journal.record(ev.Extension(PERFORMED, list(map(list, line.performed))))
                self._pending += 1
                self._commit(self._journal)
        call = None if line.ancestor else self._call
        copied: Copied | None = None if line.ancestor or call else "import"
        self._target = NewThread(name, parent, start.thread.position, line.ancestor, call, copied)
        self._journal = self._threads.journal(name, self._target, start)

    def _add(self, journal: Journal, line: _EventLine) -> None:
        position = journal.thread.position + 1
        if line.position != position:
            raise _Misplaced(f"it has event {line.position}, where event {position} belongs")
        if (type(line.event) is ev.Forked) != (position == self._target.base + 1 > 1):
            raise _Misplaced("a fork's own events begin with 'forked', and no others do")
        if self._pending and (line.time != self._time or self._pending == _COMMIT_EVENTS_MAX):
            self._commit(journal)
        event = line.event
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

    def _end(self, journal: Journal, line: _EndLine) -> None:
        thread = journal.thread
        if line.events != thread.position:
            raise _Misplaced(f"it counts {line.events} events, and there were {thread.position}")
        if thread.owner and self._threads.claims.is_alive(thread.owner):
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
