"""The hash chain: each commit's hash covers the one before it."""

from hashlib import sha256

from eventgraph.core.snapshots import LAYOUT, dump
from eventgraph.core.state import Thread
from eventgraph.log.store import Commit, Snapshot


def root_hash(thread: str) -> bytes:
    """What the first commit of a thread that is no fork follows."""
    return sha256(thread.encode()).digest()


def commit_hash(
    previous: bytes, position: int, last: int, step: int, time_us: int, events: bytes
) -> bytes:
    return sha256(b"%b%d %d %d %d %b" % (previous, position, last, step, time_us, events)).digest()


def snapshot_digest(commit: bytes, state: bytes, layout: bytes = LAYOUT) -> bytes:
    """Ties a snapshot to the commit that it ends at, and to the code that can read it."""
    return sha256(layout + commit + state).digest()


def is_outdated(snapshot: Snapshot, commit: Commit) -> bool:
    """Whether an earlier release took it at this commit. It is then intact, but never used."""
    earlier = (b"%d" % layout for layout in reversed(range(1, int(LAYOUT))))
    return any(snapshot.digest == snapshot_digest(commit.hash, snapshot.state, n) for n in earlier)


def snapshot_of(thread: Thread, commit: Commit) -> Snapshot:
    """Of a thread that is folded up to the end of `commit`."""
    state = dump(thread)
    return Snapshot(thread.position, thread.step, state, snapshot_digest(commit.hash, state))
