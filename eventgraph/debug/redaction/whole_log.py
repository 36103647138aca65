"""Redacting a whole log: planning what changes, and then changing all of it or none.

The plan is made while writers go on, and is brought up to date inside the one transaction that
carries it out. That rewrites the events, chains their hashes anew, and replaces graphs and caches.
Last, the old bytes are erased from the file.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeAlias

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import REDACTED, REDACTION_NAMESPACE, to_json
from eventgraph.core.errors import (
    CorruptLog,
    EventgraphError,
    InvalidArgument,
    StorageError,
    ThreadBusy,
    UnknownThread,
)
from eventgraph.core.events import Event, Extension
from eventgraph.core.showing import bounded
from eventgraph.debug.caseless import fold
from eventgraph.debug.files import Meter, OnProgress
from eventgraph.debug.redaction.fragments import Span
from eventgraph.debug.redaction.rewriting import Rewriter, Rewritten, scrubbed_topology
from eventgraph.debug.redaction.secret import Irreplaceable, Leaf, Place, Secret, blank
from eventgraph.debug.searching import search
from eventgraph.log.access import read_thread, upkeep_of
from eventgraph.log.files import FileHistory
from eventgraph.log.fork_points import ForkPoints
from eventgraph.log.log import Log
from eventgraph.log.reader import MALFORMED, ThreadReader, Topologies
from eventgraph.log.store import Commit, Editor, Head, NotErased, Store
from eventgraph.log.threads import Readers
from eventgraph.log.upkeep import LogEdit, Upkeep

_PLAN_MEMORY_BYTES_MAX = 2**20
"""Beyond this, the new events wait in a temporary file that has no name."""
_NEAR_MISS_CHARS_MIN = 4

_Spans: TypeAlias = defaultdict[Leaf, set[Span]]
"""Where the secret stands in each string of one thread."""
_Points: TypeAlias = ForkPoints[Rewritten]


@bounded
@dataclass(frozen=True)
class Redaction:
    positions: dict[str, list[int]]
    """The events that changed, inherited ones included, in each thread that was chained anew."""
    erased: bool
    """False for a dry run, and on PostgreSQL, whose WAL and replicas are out of reach."""
    files: list[str] = field(default_factory=list)
    """Files in workspaces, forks' too, that still hold the secret. A run would record it again."""


def redact(
    log: Log, secret: str, *, dry_run: bool = False, progress: OnProgress | None = None
) -> Redaction:
    """Put `REDACTED` wherever the log holds `secret`: whole, escaped, encoded or in pieces.

    All threads change or none. Each that does is chained anew, and gets an `Extension` event that
    lists the positions. Raises `ThreadBusy` if one of them is running, `CorruptLog` if any thread
    is damaged, and `InvalidArgument` if the secret is a name or a number, or if the log only has
    a text that differs from it in case or in the marks around it. Raises `StorageError` if
    the events are redacted but the file still has their old bytes. No error shows the secret.
    """
    hidden = Secret(secret)
    try:
        with SpooledTemporaryFile(_PLAN_MEMORY_BYTES_MAX) as file:
            return _redact(log, hidden, _Spool(file), dry_run, progress)
    except EventgraphError as error:
        facts = {k: hidden.hide(v) if isinstance(v, str) else v for k, v in vars(error).items()}
        raise type(error)(hidden.hide(str(error)), **facts) from None


def _redact(
    log: Log, secret: Secret, spool: "_Spool", dry_run: bool, progress: OnProgress | None
) -> Redaction:
    upkeep = upkeep_of(log)
    plan = _Plan(secret, upkeep.store, spool)
    plan.update(upkeep, progress)  # The long part, before any writer has to wait.
    if not plan.edits:
        _refuse_near_miss(log, secret)
    if dry_run:
        return _outcome(log, secret, _positions(plan.edits), erased=False)
    with upkeep.edit() as edit:
        _carry_out(plan, edit)
        edit.housekeeping.drop_index()  # Before the commit, so that no kill leaves it behind.
        edit.drop_memory_cache()
    try:
        upkeep.drop_memory_cache()
        erased = upkeep.housekeeping.compact()
    except StorageError as error:
        raise NotErased(
            f"The events are redacted, but their old bytes are still in the file. {error} "
            "Then redact again."
        ) from None
    return _outcome(log, secret, _positions(plan.edits), erased=erased)


def _outcome(
    log: Log, secret: Secret, positions: dict[str, list[int]], *, erased: bool
) -> Redaction:
    return Redaction(positions, erased, _files_holding(log, secret, positions))


def _refuse_near_miss(log: Log, secret: Secret) -> None:
    """Quotes or a slip of the shift key must not make a secret seem to be gone."""
    core = re.sub(r"^[\W_]+|[\W_]+$", "", secret.text)
    is_telling = len(core) >= _NEAR_MISS_CHARS_MIN and fold(core) not in fold(REDACTED)
    if is_telling and (hits := search(log, core, limit=1, index=False)):
        raise InvalidArgument(
            f"No event holds exactly that text, but thread {hits[0].thread!r} has one at position "
            f"{hits[0].position} that differs only in case, in Unicode form or in the marks around "
            "it. Give the secret as it is stored, without quotes. Nothing was changed."
        )


# Planning. Nothing is written to the log here.


class _Spool:
    """Keeps bytes in a file. `put` gives the slice of it that `get` takes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def put(self, data: bytes) -> slice:
        try:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # It would fail again as it closes, and hide this error.
                self._file.close()
            raise StorageError(
                f"The redacted events cannot be kept in the temporary folder: {error.strerror}. "
                "Make room there, or name another in TMPDIR. Nothing was changed."
            ) from error
        return slice(start, start + len(data))

    def get(self, place: slice) -> bytes:
        self._file.seek(place.start)
        return self._file.read(place.stop - place.start)


@dataclass(frozen=True)
class _Edits:
    """What changes in one stored thread."""

    head: Head
    first: int
    """The position of the first commit whose hash changes."""
    commits: dict[int, slice]
    """Where in the spool the new events of its commits are, by position."""
    positions: list[int]
    """The positions of the events that change, inherited ones included."""


class _Plan:
    """What a redaction changes.

    Each thread is read twice: to find the secret, and to edit it out. Only a later event may show
    that a string was the beginning of the secret.
    """

    def __init__(self, secret: Secret, store: Store, spool: _Spool) -> None:
        self.secret, self.spool = secret, spool
        self.topologies = Topologies(store)
        """Its `texts` are the scrubbed topologies that the new events name."""
        self.edits: list[_Edits] = []
        """For each thread that has to be chained anew, ancestors first."""
        self._found: dict[Head, dict[int, _Spans]] = {}
        """For each thread, what its history shows to be in it or its ancestors, by their ids."""
        self._spans: dict[int, _Spans] = {}

    def update(self, upkeep: Upkeep, progress: OnProgress | None = None) -> None:
        """Read the threads that have changed since the last call."""
        while True:
            heads = upkeep.store.heads()
            try:
                return self._update(upkeep.threads, heads, progress)
            except (CorruptLog, ThreadBusy, UnknownThread):
                if all(upkeep.still_has(head) and _is_as_listed(upkeep, head) for head in heads):
                    raise  # No deletion or other redaction explains it.

    def _update(self, threads: Readers, heads: Sequence[Head], progress: OnProgress | None) -> None:
        meter = Meter(sum(head.last - head.base for head in heads), progress)
        self._found = {head: self._found[head] for head in heads if head in self._found}
        points = ForkPoints(heads, Rewritten.copy)
        for head in points.order:
            if head not in self._found:
                self._found[head] = self._search(threads, head, meter, points)
        spans = self._merged()
        still_good = {edits.head: edits for edits in self.edits} if spans == self._spans else {}
        self._spans, self.edits, edited = spans, [], dict[int, _Edits]()
        points = ForkPoints(heads, Rewritten.copy)
        needed = points.sources_of(h.id for h in heads if h.id in spans and h not in still_good)
        for head in points.order:
            source = edited.get(points.sources.get(head.id, 0))
            inherits = source is not None and source.first <= head.base
            if head.hash and (inherits or head.id in spans):
                known = still_good.get(head)
                edited[head.id] = known or self._edits(threads, head, inherits, points)
            elif head.hash and head.id in needed:
                self._edits(threads, head, inherits, points)  # Only to reach its fork points.
            else:
                points.release(head.id)
        self.edits = sorted(edited.values(), key=lambda edits: edits.head.id)

    def _merged(self) -> dict[int, _Spans]:
        merged: dict[int, _Spans] = {}
        for found in self._found.values():
            for thread, leaves in found.items():
                spans = merged.setdefault(thread, defaultdict(set))
                for leaf, more in leaves.items():
                    spans[leaf] |= more
        return merged

    def _search(
        self, threads: Readers, head: Head, meter: Meter, points: _Points
    ) -> dict[int, _Spans]:
        if self.secret.spans(head.name):
            raise InvalidArgument(
                f"The text is part of the name of thread {head.name!r}, which cannot be changed. "
                "Delete that thread and its forks, then redact again. To keep a thread that is no "
                "fork, first export it and import it under another name. Nothing was changed."
            )
        found: defaultdict[int, _Spans] = defaultdict(lambda: defaultdict(set))
        if not head.hash:
            return found
        reader = threads.reader_of(head.id)
        progress = points.take(reader) or Rewritten()

        def note(place: Place, leaf: Leaf, text: str) -> str:
            for where, span in progress.find(self.secret, place, leaf, text):
                found[reader.holder(where[0]).id][where].add(span)
            return text

        rewriter = Rewriter(self.secret, self.topologies, note, progress)
        for commit, events, is_changed in _rewritten(reader, rewriter, progress, points):
            if is_changed:  # Perhaps outside any value's strings, as in a key or a traceback.
                found.setdefault(reader.holder(commit.position).id, defaultdict(set))
            if commit.position > head.base:
                meter.advance(len(events))
        return found

    def _edits(self, threads: Readers, head: Head, inherits: bool, points: _Points) -> _Edits:
        reader = threads.reader_of(head.id)

        def edit(_place: Place, leaf: Leaf, text: str) -> str:
            leaves = self._spans.get(reader.holder(leaf[0]).id)
            return blank(text, leaves[leaf]) if leaves and leaf in leaves else text

        progress, commits = points.take(reader) or Rewritten(), {}
        rewriter = Rewriter(self.secret, self.topologies, edit, progress)
        for commit, events, is_changed in _rewritten(reader, rewriter, progress, points):
            if is_changed and commit.position > head.base:
                commits[commit.position] = self.spool.put(to_json(events))
        first = min(commits) if commits and not inherits else head.base + 1
        return _Edits(head, first, commits, progress.changed)


def _is_as_listed(upkeep: Upkeep, head: Head) -> bool:
    """A deleted thread keeps the commits that its forks stand on, but not its name."""
    row = upkeep.store.row(head.id) if head.deleted else upkeep.store.find(head.name)
    return row is not None and row.id == head.id


def _rewritten(
    reader: ThreadReader, rewriter: Rewriter, progress: Rewritten, points: _Points
) -> Iterator[tuple[Commit, list[Event], bool]]:
    """Each commit that follows `progress`, with its new events and whether any differs."""
    for commit, events in reader.read(rewriter.position):
        new, known = [], len(progress.changed)
        for event in chain.from_iterable(points.runs(reader, commit, events, progress)):
            new.append(rewritten := _rewrite(reader, rewriter, event))
            if rewritten != event:
                progress.changed.append(progress.old.position)
        yield commit, new, len(progress.changed) > known


def _rewrite(reader: ThreadReader, rewriter: Rewriter, event: Event) -> Event:
    try:
        return rewriter.rewrite(event)
    except Irreplaceable as error:
        raise InvalidArgument(
            f"In thread {reader.row.name!r}, at position {rewriter.position}, the text is "
            f"{error}, which cannot be replaced. Delete that thread and its forks, then "
            "redact again. Nothing was changed."
        ) from None
    except MALFORMED:
        raise reader.damage(rewriter.position, "it cannot be folded once redacted") from None


# Carrying the plan out


def _carry_out(plan: _Plan, edit: LogEdit) -> None:
    plan.update(edit)
    _replace_topologies(plan, edit.store)
    edit.store.drop_offers()
    for edits in plan.edits:
        edit.rechain(edits.head.id, edits.first, partial(_planned_events, edits, plan.spool))
        if not edits.head.deleted:
            journal = edit.threads.reopen(edit.threads.reader_of(edits.head.id))
            journal.record(Extension(REDACTION_NAMESPACE, {"positions": edits.positions}))
            journal.flush()
        edit.recache(edits.head)


def _replace_topologies(plan: _Plan, editor: Editor) -> None:
    """Drop each topology with the secret, even if no thread follows it, and add the new ones."""
    for digest in editor.digests():
        topology = plan.topologies(digest)
        try:
            clean = scrubbed_topology(topology, plan.secret) == topology
        except Irreplaceable:
            clean = False
        if not clean:
            editor.drop_topology(digest)
    for digest, text in plan.topologies.texts.items():
        editor.add_topology(digest, text)


def _planned_events(edits: _Edits, spool: _Spool, old: Commit) -> bytes | None:
    place = edits.commits.get(old.position)
    return spool.get(place) if place else None


def _positions(edited: list[_Edits]) -> dict[str, list[int]]:
    return {edits.head.name: edits.positions for edits in edited if not edits.head.deleted}


# A redaction changes no folder, so it names the files on disk that still hold the secret.


def _files_holding(log: Log, secret: Secret, positions: Mapping[str, list[int]]) -> list[str]:
    """Of the files that the events at `positions` record, those that have the secret on disk."""
    found: set[str] = set()
    for thread, changed in positions.items():
        with suppress(UnknownThread, InvalidArgument):  # It, or its folder, is gone.
            found.update(_in_folder_of(read_thread(log, thread), secret, set(changed)))
    return sorted(map(secret.hide, found))


def _in_folder_of(reader: ThreadReader, secret: Secret, changed: set[int]) -> Iterator[str]:
    bound = reader.outline().fold().thread.workspace
    if not (bound and bound.seal):
        return
    from eventgraph.workspace.disk import HeldFolder  # Not every system has workspaces.
    from eventgraph.workspace.rules import is_inside

    revisions = (each for each in FileHistory(reader).revisions if each.position in changed)
    with closing(HeldFolder(Path(str(plain(bound.folder))), locks=False)) as folder:
        for path in filter(is_inside, {path for each in revisions for path in each.edits}):
            with suppress(OSError):
                if (file := folder.read(path)) and secret.spans(file[1].decode(errors="replace")):
                    yield str(folder.path / path)
