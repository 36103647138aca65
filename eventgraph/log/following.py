"""How readers that follow a thread hear that it has moved.

A reader keeps its own place in the log, and nothing is queued for it: it is only woken. So a slow
one costs its thread's runner neither time nor memory. It is woken by

    a commit of this `Log`             at once, by the `CommitQueue`
    progress that is yet to be stored  at once, by the `Journal`, which also shows it the `Tail`
    a commit of any other              by one OS thread, which watches the store for all readers
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from msgspec import Struct

from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import Address
from eventgraph.log.store import ListStore

_LOOK_S = 0.02
"""The least time between two looks at a log that others keep writing."""
_WAIT_S = 0.5


class Tail(Struct):
    """The progress that a runner has yet to commit. Only `values` and `last` ever change."""

    after: int
    """The position of the last event that is no progress."""
    stored: int
    """How many values came between that event and these."""
    begins: int
    """The position of the last event before these."""
    values: list[tuple[Address, Wire]] = []
    last: int = 0
    """The position of the event that has the last value."""


class ThreadFollower:
    """One reader's line to its thread. `wake` is called on any OS thread, and must not block."""

    def __init__(self, thread: int, wake: Callable[[], object]) -> None:
        self.thread, self._wake = thread, wake
        self.is_behind = True
        """The store may have events that it has not read. It clears this before it reads."""
        self.is_woken = False
        """It has been woken since it last cleared this, so once more would add nothing."""
        self.tails: tuple[Tail, ...] = ()
        """The latest two, so that a reader a few values behind need not go to the store."""
        self.length = -1
        """How long the thread was when the reader, or the watcher, last looked."""
        self.heard = 0, 0
        """How far it has had progress from a `Tail`: that one's `after`, and a count of values."""

    def note_stored(self, tail: Tail, count: int, length: int) -> None:
        """A commit has only the tail's first `count` values. Who has those need not read."""
        is_held = any(each is tail for each in self.tails)
        if self._has_heard(tail, 0 if is_held else count):
            self.length = length
        else:
            self.note_commit()

    def note_commit(self) -> None:
        self.is_behind = True
        self._wake_once()

    def note_progress(self, tail: Tail) -> None:
        if not (self.tails and self.tails[-1] is tail):
            *dropped, kept = self.tails or (tail,)
            self.tails = kept, tail
            if any(not self._has_heard(each, len(each.values)) for each in dropped):
                self.is_behind = True
        self._wake_once()

    def _has_heard(self, tail: Tail, count: int) -> bool:
        after, heard = self.heard
        return after == tail.after and heard >= tail.stored + count

    def _wake_once(self) -> None:
        if not self.is_woken:
            self.is_woken = True
            self._wake()


class Followers:
    """Those of one log. While there are none, it has no OS thread."""

    def __init__(self) -> None:
        self._of: dict[int, frozenset[ThreadFollower]] = {}
        self._lock = threading.RLock()  # The garbage collector may end a reader at any point.
        self.are_any = False
        """It stays set, and their OS thread runs, for a moment after the last has left."""

    def of(self, thread: object) -> frozenset[ThreadFollower]:
        return self._of.get(thread, frozenset()) if isinstance(thread, int) else frozenset()

    @contextmanager
    def including(self, follower: ThreadFollower, store: ListStore) -> Iterator[None]:
        with self._lock:
            if not self.are_any:
                name = "eventgraph-followers"
                threading.Thread(target=self._watch, args=[store], name=name, daemon=True).start()
                self.are_any = True
            self._of[follower.thread] = self.of(follower.thread) | {follower}
        try:
            yield
        finally:
            self._remove(follower)

    def _remove(self, follower: ThreadFollower) -> None:
        with self._lock:
            if rest := self.of(follower.thread) - {follower}:
                self._of[follower.thread] = rest
            else:
                self._of.pop(follower.thread, None)

    def _watch(self, store: ListStore) -> None:
        seen: object = None
        pause, lengths = threading.Event(), dict[int, int]()
        while not pause.wait(_LOOK_S):
            with self._lock:
                if not self._of:
                    self.are_any = False
                    return
            earlier, lengths = lengths, {}
            with suppress(EventgraphError):  # Each reader then meets the error itself.
                seen = store.wait(seen, _WAIT_S)
                lengths = store.lengths(list(self._of.copy()))
            for thread, followers in self._of.copy().items():
                for follower in followers:
                    # A runner in this process tells of its commit itself, within one round.
                    length = (earlier if follower.tails else lengths).get(thread, inf)
                    if follower.length < length:
                        follower.note_commit()
