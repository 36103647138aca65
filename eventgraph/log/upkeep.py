"""Work on a log as a whole: deleting threads, and the access that checking and rewriting need.

This is the one interface that hands the store to an upper layer, because verifying, importing,
searching and redacting deal in commits and caches. Every change is made inside `edit`:

    with upkeep_of(log).edit() as edit:
        for head in edit.store.heads():
            edit.recache(head)
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import TypeVar

from msgspec.structs import replace

from eventgraph.core.errors import CorruptLog, StorageError, UnknownCheckpoint
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.log.journal import SnapshotPace
from eventgraph.log.ledgers import dropping_ledgers
from eventgraph.log.listing import ThreadList
from eventgraph.log.own_folders import remove_own_folders
from eventgraph.log.packing import Packer, Unpacker, may_refer
from eventgraph.log.reader import Folded, ThreadReader, callers_of, check_not_delegated
from eventgraph.log.store import (
    Call,
    Commit,
    Editor,
    Head,
    NewSnapshot,
    NotErased,
    Store,
    ThreadRow,
    commit_hash,
)
from eventgraph.log.threads import Journals, Threads, busy
from eventgraph.log.views import LATEST, check_thread_id, checkpoint_id, summarise

T = TypeVar("T")

EDIT_S = 0.05
"""After so long, an edit that deletes many threads takes on no further one."""

_WRITERS_TURN_S = 0.01
_PAGE_COMMITS = 256


class Upkeep:
    """A log's store and files, with the readers, journals and thread list over them."""

    def __init__(self, threads: Threads) -> None:
        self.store, self.housekeeping = threads.store, threads.store.housekeeping
        self.threads: Journals = threads
        self.listing, self._location = ThreadList(threads), threads.location

    @contextmanager
    def edit(self) -> Iterator["LogEdit"]:
        """Keep other writers waiting, for changes that are stored whole or not at all."""
        with self.store.edit() as editor:
            yield LogEdit(editor)

    def delete(self, name: str) -> None:
        """Delete a thread that is not running, however damaged it is, and erase its bytes."""
        check_thread_id(name)
        self.threads.queue.audit()
        row = self.store.find(name) or self.threads.reader(name).row
        check_not_delegated(self.store, row)
        last = _last_hash(self.store, row.id)
        if self._is_running(row):
            raise busy(name)
        with self.edit() as edit:
            edit.delete_all([(row, last)])
        remove_own_folders(self._location, name)
        with already_deleted():
            self.erase()

    def erase(self) -> None:
        """Drop the rest of the deleted threads, in short edits, and erase their bytes."""

        def for_one_edit(store: Store) -> Iterator[tuple[ThreadRow, None]]:
            for thread in _for_a_moment(deque(store.half_deleted())):
                if row := store.row(thread):
                    yield row, None

        while self.store.half_deleted():
            sleep(_WRITERS_TURN_S)
            with self.edit() as edit:
                edit.delete_all(for_one_edit(edit.store))
        self.housekeeping.erase()

    def delete_unchanged(self, heads: Iterable[Head]) -> set[str]:
        """Delete the threads that still end there, in edits that keep no writer waiting for long.

        Returns their names. `erase` does the rest.
        """
        pending, deleted = deque(heads), set[str]()

        def for_one_edit(store: Store) -> Iterator[tuple[ThreadRow, bytes]]:
            for head in _for_a_moment(pending):
                row = store.find(head.name)
                if row and (row.id, _last_hash(store, row.id)) == (head.id, head.hash):
                    deleted.add(row.name)
                    yield row, head.hash

        while True:
            with self.edit() as edit:
                edit.delete_all(for_one_edit(edit.store))
            if not pending:
                remove_own_folders(self._location, *deleted)
                return deleted
            sleep(_WRITERS_TURN_S)

    def drop_memory_cache(self) -> None:
        """Call it before and after a commit that takes something out of memory's ledger."""
        if path := self.housekeeping.memory_cache():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                message = f"The cache {str(path)!r} cannot be removed: {error.strerror}."
                raise StorageError(message) from error

    def still_has(self, head: Head) -> bool:
        """False once that history is deleted or redacted, which can look like damage."""
        try:
            # The thread may have grown since, or `head.last` may be the very thing that is damaged.
            found = [self.store.commit_at(head.id, position) for position in (head.last, LATEST)]
        except CorruptLog:
            return True
        return any((commit.hash if commit else b"") == head.hash for commit in found)

    def _is_running(self, row: ThreadRow) -> bool:
        """If the thread's events cannot be read, its summary says who runs it."""
        with suppress(CorruptLog):
            return self.threads.reader(row.name).outline().fold_with_status()[1] is Status.RUNNING
        with suppress(CorruptLog):
            summary = self.store.summary(row.id)
            return bool(summary and summary.owner and self.store.is_alive(summary.owner))
        return False


class LogEdit(Upkeep):
    """The log inside one transaction. Its readers and journals see the changes made so far."""

    store: Editor

    def __init__(self, editor: Editor) -> None:
        super().__init__(Threads(editor))

    def recache(self, head: Head) -> None:
        """Replace the thread's snapshots and summary with those of a fresh fold.

        A fork's fold begins at its sources' snapshots, so replace those first.
        """

        def snapshots() -> Iterator[NewSnapshot]:
            reader = self.threads.reader_of(head.id)
            fork_point = checkpoint_id(reader.name, head.base)
            start = reader.fold(fork_point) if head.base else Folded(Thread())
            pace = SnapshotPace(self.store, start)
            for thread, commit, _, large_bytes in reader.fold_commits(start.thread):
                if head.base and commit.position == head.base + 1:
                    continue  # A fork that is never used stays small.
                if snapshot := pace.after(commit, thread, large_bytes):
                    yield snapshot
            # Only now: a damaged thread keeps its summary, which is how a lost tail is noticed.
            self.store.summarise(head.id, summarise(thread, commit.time_us))

        self.store.recache(head.id, snapshots() if head.hash else ())

    def rechain(
        self, thread: int, first: int, new_events: Callable[[Commit], bytes | None]
    ) -> None:
        """From the commit at `first` on, replace those that `new_events` gives JSON for.

        The thread holds its large values anew, so those that it no longer has lose this holder.
        """
        editor, position = self.store, first
        packer, unpacker = Packer(Thread()), Unpacker(editor)
        editor.let_go(thread, position - 1)
        previous = self.threads.reader_of(thread).hash_before(position)
        while page := editor.read(thread, position, LATEST, _PAGE_COMMITS):
            for old in page:
                events = (new := new_events(old)) or old.events
                if new or may_refer(events):
                    events, values, _ = packer.pack(unpacker.events(events), Thread())
                    editor.hold(thread, old.position, values)
                fields = old.position, old.last, old.step, old.time_us, events
                previous = commit_hash(previous, *fields)
                editor.rewrite(thread, replace(old, events=events, hash=previous))
            position = page[-1].last + 1

    def delete_all(self, doomed: Iterable[tuple[ThreadRow, bytes | None]]) -> None:
        """Delete these threads, keeping only the history that their forks stand on.

        Each comes with the hash of its last commit, and raises `ThreadBusy` if that has changed.
        """
        store, tops = self.store, set[int]()
        with dropping_ledgers(store):
            for row, last in doomed:
                related = row, *store.ancestors(row)
                tops |= {(callers_of(store, each) or [each])[-1].id for each in related}
                if not store.delete(row.id, last):
                    raise busy(row.name)
            for kept in filter(None, map(store.row, tops)):
                if (named := store.find(kept.name)) is None or named.id != kept.id:
                    self._trim(kept, 0)
        self.housekeeping.drop_index()  # Before the commit, so that no crash leaves it behind.

    def _trim(self, row: ThreadRow, seen: int) -> None:
        """Cut a deleted thread after the position `seen`, or after its last fork point.

        A child that was under way there is cut where it then stood.
        """
        end = self.store.cut(row.id, seen)
        with suppress(CorruptLog, UnknownCheckpoint):  # No fork can read a damaged one's children.
            thread = ThreadReader(self.store, self.threads.topologies, row).outline().thread_at(end)
            for logged in thread.delegates():
                if child := self.store.child(Call(row.id, logged.position)):
                    self._trim(child, max(logged.reached, child.base + 1))


def _for_a_moment(pending: deque[T]) -> Iterator[T]:
    """Takes items from the queue until `EDIT_S` have passed, and at least one."""
    deadline = monotonic() + EDIT_S
    while pending:
        yield pending.popleft()
        if monotonic() >= deadline:
            return


def _last_hash(store: Store, thread: int) -> bytes | None:
    last = store.commit_at(thread, LATEST)
    return last.hash if last else None


@contextmanager
def already_deleted() -> Iterator[None]:
    """Around the erasing that follows a deletion, whose errors must not read as a refusal."""
    try:
        yield
    except StorageError as error:
        raise NotErased(
            f"The deletion is stored, but the old bytes are still in the file. {error} "
            "Then any `prune` erases them."
        ) from error
