"""A thread's files, as its `FilesChanged` events have them.

The fold keeps no files, so a step and a snapshot cost the same whatever the folder holds. They are
folded here instead, from an outline of the thread, and a content is read only when it is asked for:

    >>> history = FileHistory(read_thread(log, "t"))
    >>> [(revision.event.by, list(revision.edits)) for revision in history.revisions]
    [('person', ['a.txt', 'b.txt']), ('task', ['a.txt'])]
    >>> history.at(history.revisions[0].position)["a.txt"]
    b'as the person left it'

A content is an ordinary value of its event. So a large one is stored once, and export, import,
search, verify, redaction and pruning need to know nothing of files. No event repeats a content's
digest, which a redaction would make wrong.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import CorruptLog
from eventgraph.core.large import Reference
from eventgraph.log.packing import may_refer
from eventgraph.log.reader import ThreadReader
from eventgraph.log.store import Commit
from eventgraph.log.views import LATEST


class FileVersion(NamedTuple):
    """What makes two files equal."""

    digest: bytes
    mode: int
    """Its permission bits. A link has none."""
    is_link: bool = False

    @classmethod
    def of(cls, content: bytes, mode: int, is_link: bool = False) -> "FileVersion":
        return cls(sha256(content).digest(), 0 if is_link else mode & 0o777, is_link)


class StoredFile(Struct, frozen=True):
    version: FileVersion
    size: int
    position: int
    """That of the event which wrote it."""
    read: Callable[[], bytes]
    """Gives its content, which for a link is the target."""

    @property
    def mode(self) -> int:
        return self.version.mode

    @property
    def is_link(self) -> bool:
        return self.version.is_link


FileEdits: TypeAlias = dict[str, tuple[StoredFile | None, StoredFile | None]]
"""By path, the file before and after. None is no file."""


class Revision(NamedTuple):
    position: int
    event: ev.FilesChanged
    """The event as read in outline: a large file's content is a stand-in."""
    edits: FileEdits


class Files(Mapping[str, bytes]):
    """The files at one checkpoint, by relative path. A link's content is its target."""

    def __init__(self, entries: dict[str, StoredFile]) -> None:
        self.entries = entries

    def __getitem__(self, path: str) -> bytes:
        return self.entries[path].read()

    def __contains__(self, path: object) -> bool:
        return path in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.entries))

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<Files: {len(self):,}>"


def file_change(path: str, version: FileVersion | None, content: bytes = b"") -> ev.FileChange:
    """The stored form of a file or, without a `version`, of its removal."""
    if version is None:
        return ev.FileChange(ANY.encode(path))
    value: str | bytes = content
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):
            value = content.decode()
    return ev.FileChange(ANY.encode(path), ANY.encode(value), version.mode, version.is_link)


class _References(Struct):
    """What an outline leaves out of an event."""

    large: list[Reference] = []


class FileHistory:
    """Every change to a thread's files, up to the position `until`."""

    def __init__(self, reader: ThreadReader, until: int = LATEST) -> None:
        self.reader = reader
        self.revisions: list[Revision] = []
        self.latest: dict[str, StoredFile] = {}
        self.bindings: dict[int, str] = {}
        """The folders that it has worked in, by the position from which it did."""
        self._position = 0
        self._last_commit = 0, b""
        self.catch_up(until)

    def catch_up(self, until: int = LATEST) -> None:
        """Read what has been committed since."""
        for commit, events in self.reader.outline().read(self._position + 1):
            references: Sequence[_References] = ()
            for position, event in enumerate(events, commit.position):
                if position > until:
                    return
                if position <= self._position:
                    continue
                if type(event) is ev.FilesChanged:
                    references = references or _references_in(commit)
                    self._revise(position, event, references[position - commit.position].large)
                elif type(event) is ev.WorkspaceBound:
                    self.bindings[position] = str(plain(event.folder))
                self._position, self._last_commit = position, (commit.position, commit.hash)

    def is_part_of(self, reader: ThreadReader) -> bool:
        """Whether that thread begins with what was read. A redaction or a deletion ends that."""
        position, known = self._last_commit
        commit = reader.commit_at(position) if reader.row.id == self.reader.row.id else None
        return commit is not None and commit.hash == known

    @property
    def first_record(self) -> int:
        """The position by which the first folder had been recorded whole."""
        position = min(self.bindings, default=0)
        for revision in self.revisions:
            if revision.position != position + 1:
                break
            position += 1
        return position

    def at(self, position: int) -> Files:
        """The files just after the event at `position`."""
        entries = self.latest.copy()
        for revision in reversed(self.revisions):
            if revision.position <= position:
                break
            for path, (old, _) in revision.edits.items():
                _put(entries, path, old)
        return Files(entries)

    def _revise(self, position: int, event: ev.FilesChanged, references: list[Reference]) -> None:
        large = {reference.at[1:]: reference for reference in references}
        edits: FileEdits = {}
        for index, change in enumerate(event.changes):
            if (index, "path") in large or type(path := plain(change.path)) is not str:
                raise self.reader.damage(position, "a file's path there is no path")
            new = self._file(position, change, large.get((index, "content")))
            edits[path] = self.latest.get(path), new
        for path, (_, new) in edits.items():
            _put(self.latest, path, new)
        self.revisions.append(Revision(position, event, edits))

    def _file(
        self, position: int, change: ev.FileChange, large: Reference | None
    ) -> StoredFile | None:
        if large and large.kind != "json":
            version = FileVersion.of(b"", change.mode, change.link)
            version = version._replace(digest=bytes.fromhex(large.digest))
            read = partial(self.reader.large_value, version.digest, position)
            return StoredFile(version, large.size, position, read)
        if change.content is None:
            return None
        if large or not isinstance(value := plain(change.content), str | bytes):
            raise self.reader.damage(position, "a file's content there is neither text nor bytes")
        content = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        version = FileVersion.of(content, change.mode, change.link)
        return StoredFile(version, len(content), position, partial(bytes, content))


def _references_in(commit: Commit) -> Sequence[_References]:
    if may_refer(commit.events):
        return msgspec.json.decode(commit.events, type=list[_References])
    return [_References()] * (commit.last - commit.position + 1)


def _put(entries: dict[str, StoredFile], path: str, file: StoredFile | None) -> None:
    if file is None:
        entries.pop(path, None)
    else:
        entries[path] = file


def edits_between(old: Mapping[str, StoredFile], new: Mapping[str, StoredFile]) -> FileEdits:
    """What makes `new` of `old`, in the order of the paths."""
    pairs = ((path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys()))
    return {path: (a, b) for path, a, b in pairs if version_of(a) != version_of(b)}


def version_of(file: StoredFile | None) -> FileVersion | None:
    return file.version if file else None


def edits_in_sources(reader_of: Callable[[int], ThreadReader], fork: int) -> dict[str, FileEdits]:
    """What each effect of a fork's sources changed, by its idempotency key."""
    found: dict[str, FileEdits] = {}
    for source, _ in reversed(reader_of(fork).sources()):
        history = FileHistory(reader_of(source), until=0)
        with suppress(CorruptLog):  # No result is taken from past the damage either.
            history.catch_up()
        own: dict[str, FileEdits] = {}
        for _, event, edits in history.revisions:
            for token in _possible_authors(event):
                joined = own.setdefault(token, {})
                for path, (old, new) in edits.items():
                    joined[path] = joined[path][0] if path in joined else old, new
        found |= own
    return found


def files_before(ends: Sequence[ev.EffectEvent], later: Iterable[ev.Event]) -> Iterator[ev.Event]:
    """Of a source's `later` events, the file changes of the effects that a fork gives `ends`."""
    outcomes = (end for end in ends if not (type(end) is ev.EffectFailed and end.void))
    waiting = {(end.address, end.key, end.occurrence) for end in outcomes}
    for event in later if waiting else ():
        if type(event) is ev.FilesChanged:
            task = event.node, event.send, event.scope
            keys = (f"{key}#{n}/" for address, key, n in waiting if address == task)
            if f"{event.key}#{event.occurrence}/".startswith(tuple(keys)):
                yield event
        elif isinstance(event, ev.EffectCompleted | ev.EffectFailed):
            waiting.discard((event.address, event.key, event.occurrence))
            if not waiting:
                return


def _possible_authors(event: ev.FilesChanged) -> list[str]:
    """Code that runs again in a fork brings nothing along, so the effects beside it have to."""
    runs_again = event.local or (event.child_key if event.child else event.key) is None
    return event.calls + event.beside if runs_again else event.calls


def files_at(reader: ThreadReader, at: int | str | None) -> Files:
    """The files at a step number or checkpoint id, or at the end for None."""
    thread = reader.outline().fold(at).thread
    if thread.workspace is None and not reader.callers():
        return Files({})
    position = LATEST if at is None else thread.position
    return Files(FileHistory(*place_in_top_thread(reader, position)).latest)


def place_in_top_thread(reader: ThreadReader, position: int) -> tuple[ThreadReader, int]:
    """Where a subagent's position is in the thread at the top, which has the files of them all."""
    while (caller := reader.caller()) and not reader.has_workspace():
        call = next((at.position for at, c in caller.children() if c.row.id == reader.row.id), 0)
        position = _reached_at(caller, call, min(position, reader.length())) if call else 0
        reader = caller
    return reader, position


def _reached_at(caller: ThreadReader, call: int, reached: int) -> int:
    """The position at which the child that began at `call` is first known to have got that far."""
    entries = caller.outline().entries(call - 1)
    start, position = next(entries).event, call
    assert isinstance(start, ev.ChildStarted)
    for entry in entries:
        event = entry.event
        if isinstance(event, ev.ChildEvent) and (event.address, event.slot) == (
            start.address,
            start.slot,
        ):
            if type(event) is ev.ChildStarted:
                break
            position = entry.position
            if type(event) is ev.ChildAdvanced and event.reached >= reached:
                break
    return position
