"""What the log needs of a database: the rows that it exchanges, and a protocol for each job.

A store keeps each thread as a chain of commits. It appends a commit only after the one that the
writer expects, and reads commits back by position. It knows nothing of events or graphs.

    ReadStore    finds threads, and reads their commits, snapshots, topologies and large values
    AppendStore  stores batches of commits
    ListStore    keeps the summaries behind the thread list
    Claims       says whether a thread's runner is alive
    Mailbox      carries answers and mail to that runner
    UpkeepStore  checks, copies, rewrites and deletes

`Store` is all of them. It is safe to use from many OS threads, and its errors are `StorageError`s.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path
from typing import Literal, Protocol, TypeAlias, TypeGuard

from msgspec import Struct

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.core.large import LargeValue
from eventgraph.core.state import SNAPSHOT_LAYOUT

Durability: TypeAlias = Literal["full", "normal"]
Copied: TypeAlias = Literal["import", "backup"]
Kind: TypeAlias = Literal["ledger"]
"""What a stored chain of commits is, if it is not a thread that runs."""

FORMAT_VERSION = 2
"""The version of the tables, the events and the exports. Each earlier one is read too."""

PAGE_BYTES_MAX = 2**20
"""A read of commits ends with the one that takes their events to this size."""


class ThreadRow(Struct, frozen=True):
    """A stored thread, apart from its commits."""

    id: int
    name: str
    parent: int | None = None
    base: int = 0
    """For a fork, the last position that it reads from `parent`."""
    reached: int = 0
    """A position that the thread is known to have, so that a lost tail is noticed."""
    caller: int | None = None
    """The thread that delegated to this one."""
    copied: Copied | None = None
    """How the thread was copied, until someone takes it up. A subagent's thread lacks it."""


class Head(Struct, frozen=True, gc=False):
    """Where a thread ends. A deleted one that forks stand on may have no commit of its own."""

    id: int
    name: str
    parent: int | None
    base: int
    deleted: bool
    last: int
    time_us: int
    hash: bytes


class Commit(Struct, frozen=True):
    """The events from `position` to `last`, stored together."""

    position: int
    last: int
    step: int
    """How many steps the thread has committed by the end of it."""
    time_us: int
    events: bytes
    hash: bytes


class Summary(Struct, frozen=True):
    """A thread's line in the thread list and the inbox. A cache."""

    position: int
    time_us: int
    status: str
    graph: str
    owner: str | None
    interrupts: bytes | None
    due_us: int | None = None
    """From when a worker has something to do for the thread. See `core.state.due_us`."""


class Snapshot(Struct, frozen=True):
    """A thread folded up to the end of one commit. A cache."""

    position: int
    step: int
    state: bytes
    digest: bytes


class NewSnapshot(Snapshot, frozen=True):
    values: Sequence[LargeValue] = ()
    """The large values that it refers to, each as often as it does."""


class ValueRow(Struct, frozen=True):
    """A large value as it is stored: its content or, if it has a `base`, a delta from that one."""

    base: bytes | None
    data: bytes


class Call(Struct, frozen=True):
    """The place in a thread at which it delegated."""

    caller: int
    position: int


class NewThread(Struct, frozen=True):
    """The row that is stored together with a thread's first commit."""

    name: str
    parent: int | None = None
    base: int = 0
    deleted: bool = False
    """It is never listed, and leaves its name free: a ledger, or an imported fork's ancestor."""
    call: Call | None = None
    copied: Copied | None = None
    kind: Kind | None = None


class Append(Struct, frozen=True):
    """A commit, to be stored only if the thread's last one has the hash `expected`."""

    thread: int | NewThread
    expected: bytes
    commit: Commit
    summary: Summary | None = None
    snapshot: NewSnapshot | None = None
    topologies: dict[str, bytes] = {}
    owner: str | None = None
    """The claim that it is made under, if a run makes it."""
    takes_up: bool = False
    """With it, the thread stops being a copy."""
    values: Sequence[LargeValue] = ()
    """The commit's large values that the thread may not hold yet, each after its base."""

    def all_values(self) -> Sequence[LargeValue]:
        return [*self.values, *self.snapshot.values] if self.snapshot else self.values


class Listing(Struct, frozen=True):
    """A thread's summary, joined with its row and its last commit."""

    name: str
    parent: str | None
    base: int
    created_us: int
    summary: Summary
    last: int
    """This and the next two come from the thread's last commit, not from the cache."""
    step: int
    time_us: int
    caller: str | None
    copied: Copied | None


class Query(Struct, frozen=True, kw_only=True):
    """Threads by the time of their summary, newest first unless `oldest_first`."""

    status: str | None = None
    not_status: str | None = None
    graph: str | None = None
    parent: str | None = None
    name_contains: str | None = None
    metadata: Mapping[str, str] = {}
    """The text of the value under each key. A store may give others too: `metadata.matches`."""
    with_interrupts: bool = False
    """Only threads whose questions are answered on them, which a child's are not."""
    since_us: int | None = None
    before_us: int | None = None
    due_by_us: int | None = None
    """Only threads that a worker may take by then, which a copy is not. The first due come first.

    It needs `oldest_first`, and `due_from_us`, which for a later page is that of the last thread.
    """
    due_from_us: int | None = None
    oldest_first: bool = False
    after: tuple[int, str] | None = None
    """The summary time and name of the last thread of the previous page."""


# What a store does.


class ReadStore(Protocol):
    """Finds threads, and reads what they hold."""

    def find(self, name: str) -> ThreadRow | None: ...

    def row(self, thread: int) -> ThreadRow | None:
        """Also finds a deleted thread that forks still stand on."""

    def ancestors(self, fork: ThreadRow, limit: int = 2**31 - 1) -> Sequence[ThreadRow]:
        """Its parent, then that one's, as far as each exists and is older, and at most `limit`.

        Their `reached` and `copied` are left out.
        """

    def child(self, call: Call) -> ThreadRow | None:
        """The thread delegated to there. Also finds a deleted one that its caller's forks need."""

    def ledgers(self, after: int) -> Sequence[tuple[int, str]]:
        """The id and name of each ledger whose id is above `after`."""

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        """The commits that start at positions `first` to `last`, in order.

        They are at most `limit`, and fewer where they reach `PAGE_BYTES_MAX`.
        """

    def commit_at(self, thread: int, position: int) -> Commit | None:
        """The last commit that starts at or before `position`."""

    def snapshot(self, thread: int, position: int, before_step: int) -> Snapshot | None:
        """The last snapshot at or before `position` that has not reached `before_step`."""

    def snapshot_states(self, thread: int, position: int, size: int) -> dict[int, bytes]:
        """By position, those of the snapshots from `position` back, until they make up `size`."""

    def topology(self, digest: str) -> bytes | None: ...

    def value_chain(self, digest: bytes, rows_max: int) -> Mapping[bytes, ValueRow]:
        """The rows of a large value, of its base, and so on. `large.ContentReader` checks them."""


class AppendStore(Protocol):
    def append(self, batch: Sequence[Append]) -> Sequence[int | StorageError | None]:
        """Store the batch durably. Gives each one's thread id, or None where it lost a race.

        A store that can lose a claim gives an error for each append that is made under it.
        Repeating an append that is already stored succeeds.
        """

    def has_value(self, digest: bytes) -> bool:
        """Whether that large value is stored, so that one more holder would cost nothing."""


class ListStore(Protocol):
    """The summaries, which list threads without folding them."""

    def page(self, query: Query, limit: int) -> Sequence[Listing]: ...

    def count(self) -> int:
        """How many threads there are, deleted ones aside."""

    def lengths(self, threads: Sequence[int]) -> dict[int, int]:
        """The last position of each of these threads that is not deleted."""

    def unlisted(self) -> Sequence[str]:
        """The threads whose summary is missing."""

    def summary(self, thread: int) -> Summary | None: ...

    def labels(self, thread: int) -> Sequence[tuple[bytes, int]] | None:
        """Each label that the thread is listed under, with its time. None if the log has none."""

    def summarise(self, thread: int, summary: Summary) -> None:
        """Repair a summary, unless the thread has moved on."""

    def wait(self, seen: object, timeout: float) -> object:
        """The store's version, as soon as it is not `seen`, or else after `timeout` seconds.

        A version differs after any commit, by any process, and is never None.
        """


class Claims(Protocol):
    """Tells a running thread from a crashed one, by whether its runner is alive."""

    def claim(self) -> str:
        """A new owner's name, alive until `release`, or until this store or its connection ends."""

    def release(self, owner: str, *, logged: bool) -> None:
        """`logged` says whether the log already shows that the owner is done."""

    def is_alive(self, owner: str) -> bool: ...


class Mailbox(Protocol):
    """Carries messages to the runner of a thread, which alone may append to it."""

    def offer(self, thread: int, token: str, body: bytes) -> None:
        """Leave a message for the thread's runner, unless the thread is deleted.

        An offer is no part of the record. A crash, a redaction or the thread's deletion may drop
        it, and no copy has it, so only the thread's events show that it was accepted.
        """

    def threads_with_offers(self) -> Sequence[int]: ...

    def take_offers(self, thread: int) -> list[tuple[str, bytes]]:
        """Remove and give each token and body, oldest first. Without any, it only reads."""

    def withdraw(self, thread: int, token: str) -> bool:
        """Remove an offer. False if it was no longer there."""


class UpkeepStore(Protocol):
    """What works on the log as a whole. Running a thread needs none of it."""

    @property
    def housekeeping(self) -> "Housekeeping": ...

    def heads(self, only: int | None = None) -> Sequence[Head]:
        """Every thread that `row` finds, or `only` one with its ancestors. Forks come later."""

    def half_deleted(self) -> Sequence[int]:
        """The deleted threads of which an edit has left more than their forks need."""

    def edit(self) -> AbstractContextManager["Editor"]:
        """Keep other writers waiting, for changes that are stored whole or not at all."""


class Store(ReadStore, AppendStore, ListStore, Claims, Mailbox, UpkeepStore, Protocol):
    def close(self) -> None: ...


class Editor(Store, Protocol):
    """A store inside `edit`. It reads its own changes."""

    def delete(self, thread: int, expected: bytes | None) -> bool:
        """Delete the thread and its children, if its last commit has that hash.

        What its forks need is kept. So is whatever would make the edit long, here and in `cut`:
        such threads are then `half_deleted`, and each further `delete`, with any hash, drops more.
        """

    def rewrite(self, thread: int, commit: Commit) -> None:
        """Replace the events and the hash of the commit at that position."""

    def hold(self, thread: int, position: int, values: Iterable[LargeValue]) -> None:
        """Store large values, for as long as the thread has its commit at that position."""

    def let_go(self, thread: int, after: int) -> None:
        """Undo the thread's holds past that position. What nobody holds goes as the edit ends."""

    def recache(self, thread: int, snapshots: Iterable[NewSnapshot]) -> None:
        """Replace all of the thread's snapshots."""

    def digests(self) -> Sequence[str]:
        """The digest of every stored topology, whether or not a thread follows it."""

    def add_topology(self, digest: str, text: bytes) -> None: ...

    def drop_topology(self, digest: str) -> None: ...

    def cut(self, thread: int, position: int) -> int:
        """Drop what a deleted thread has after `position`, or after its last fork point if later.

        Returns the later of the two.
        """

    def drop_offers(self) -> None:
        """Empty the mailbox of every thread."""


# The files behind a store, and the caches beside them.


Mark: TypeAlias = tuple[int, int, bytes]
"""The first and last position that are indexed of a thread, and the hash of the last commit."""


class NotErased(StorageError):
    """A deletion or a redaction is stored, but the log's files still have the old bytes."""


class Block(Struct, frozen=True):
    """The text of some consecutive events of a thread."""

    thread: int
    first: int
    mark: Mark
    """How far the thread is indexed with this block, which ends there."""
    text: str


class TextIndex(Protocol):
    """Says where a text may stand. A cache, whose answers are checked against the log.

    With `only`, a method looks at that thread and no other.
    """

    def marks(self, only: int | None = None) -> Mapping[int, Mark]: ...

    def update(self, forgotten: Iterable[int], blocks: Iterable[Block]) -> None:
        """Forget those threads, then add the blocks."""

    def find(self, text: str, only: int | None = None) -> Sequence[tuple[int, int, int]] | None:
        """The thread, first and last position of each block with `text`. None if it cannot say."""

    def close(self) -> None: ...


class ThreadCache(Protocol):
    """Bytes for each thread's id, which their reader checks. It goes whenever the index does."""

    def read(self, threads: Sequence[int]) -> Mapping[int, bytes]: ...

    def write(self, entries: Mapping[int, bytes]) -> None: ...

    def close(self) -> None: ...


class Housekeeping(Protocol):
    """The files behind a store. One that cannot keep a promise here raises `StorageError`."""

    def owns(self, path: Path) -> bool:
        """Whether this is, or may become, one of the store's own files."""

    def size(self) -> int:
        """The size of the log, in bytes."""

    def check(self) -> Sequence[str]:
        """What is wrong with the storage itself, below the level of commits."""

    def backup(self, path: Path) -> None:
        """Fill this empty file with a log of everything committed, while writers go on.

        Its threads are marked as copies.
        """

    def erase(self) -> bool:
        """Erase what was deleted or rewritten, and the index, and give back free pages. Or raise.

        False if the files are a server's, and so out of reach.
        """

    def compact(self) -> bool:
        """Like `erase`, but it rewrites the whole log, which keeps writers waiting."""

    def open_index(self) -> TextIndex: ...

    def open_cache(self) -> ThreadCache: ...

    def memory_cache(self) -> Path | None:
        """Where the index of the log's memory is kept between processes, if anywhere."""

    def drop_index(self) -> None:
        """Remove the index and the cache."""


# Errors that every store words alike.


def check_format(label: str, version: str) -> int:
    """The stored version as a number. Raises for a format that this release cannot read."""
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise CorruptLog(
            f"The log {label!r} has format {version or 'unknown'}, and this eventgraph reads "
            f"formats up to {FORMAT_VERSION}. It was left as it is. A newer eventgraph may open it."
        )
    return int(version)


def claimed_by_earlier_release(label: str, thread: str) -> StorageError:
    return StorageError(
        f"The log {label!r} must be migrated to format {FORMAT_VERSION} before this release can "
        f"write to it, but a process of an earlier release is running its thread {thread!r}. Stop "
        "that process, then try again. The log was left as it is, and can be opened read-only."
    )


def read_only(label: str) -> StorageError:
    return StorageError(f"The log {label!r} is open read-only.")


def is_outage(error: BaseException | None) -> TypeGuard[StorageError]:
    """Whether a store's error may pass by itself."""
    return isinstance(error, StorageError) and not isinstance(error, CorruptLog)


# The hash chain: each commit's hash covers the one before it.


def root_hash(thread: str) -> bytes:
    """What the first commit of a thread that is no fork follows."""
    return sha256(thread.encode()).digest()


def commit_hash(
    previous: bytes, position: int, last: int, step: int, time_us: int, events: bytes
) -> bytes:
    return sha256(b"%b%d %d %d %d %b" % (previous, position, last, step, time_us, events)).digest()


def snapshot_digest(commit: bytes, state: bytes, layout: bytes = SNAPSHOT_LAYOUT) -> bytes:
    """Ties a snapshot to the commit that it ends at, and to the code that can read it."""
    return sha256(layout + commit + state).digest()


def is_outdated(snapshot: Snapshot, commit: Commit) -> bool:
    """Whether an earlier release took the snapshot. It is then intact, but never used."""
    earlier = (b"%d" % layout for layout in reversed(range(1, int(SNAPSHOT_LAYOUT))))
    return any(snapshot.digest == snapshot_digest(commit.hash, snapshot.state, n) for n in earlier)
