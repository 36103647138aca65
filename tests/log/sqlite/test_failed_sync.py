"""A sync fails, the process is killed, the next one goes on, and then the power fails."""

import random
from contextlib import ExitStack, suppress

import pytest

from eventgraph import Engine, Log, StorageError
from eventgraph.debug import verify
from eventgraph.log.sqlite import locks
from tests.engines import chain
from tests.simulation.disk import Disk, Fault, Operation, Platter

# apsw reports each error of a VFS in this way, as well as to SQLite.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

GRAPH = chain(a=lambda state: None)


def lay(db, platter):
    for path in db.parent.iterdir():
        path.unlink()
    for name, data in platter.cached.items():
        db.with_name(name).write_bytes(data)


def submit(db, names, timeline, **options):
    """The timeline gains each name as it is acknowledged."""
    with Engine(GRAPH, db, **options) as engine:
        for name in names:
            engine.submit({"x": name * 900}, thread=name)
            timeline.append(name)


def killed_at_a_failed_sync(db, skip, rng):
    """The disk, and the threads that were acknowledged."""
    timeline, platter, acknowledged = [], Platter(), set()
    with Disk() as disk, suppress(StorageError):
        disk.record, disk.fault = timeline.append, Fault("failed sync", skip, 1)
        submit(db, "abc", timeline)
    for entry in timeline:
        if not isinstance(entry, Operation):
            acknowledged.add(entry)
            continue
        platter.play(entry, rng)
        if entry.kind == "failed sync":
            return platter.after_kill(), acknowledged
    return None, None


def check_every_power_loss(db, first):
    rng, skip = random.Random(0), 0
    while (crash := killed_at_a_failed_sync(db, skip, rng))[0]:
        platter, acknowledged = crash
        lay(db, platter)
        timeline = []
        with Disk() as disk, ExitStack() as stack:
            disk.record = timeline.append
            if first == "a reader" and db.with_name(f"{db.name}-wal").exists():
                stack.enter_context(Log(db, readonly=True))
            if first == "a writer that does not sync":
                Log(db, durability="normal").close()
            submit(db, "de", timeline)
        for entry, following in zip(timeline, [*timeline[1:], "the end"], strict=True):
            platter.play(entry, rng) if isinstance(entry, Operation) else acknowledged.add(entry)
            if getattr(following, "kind", "") != "write":
                lay(db, platter.after_power_loss(rng))
                with Log(db, durability="normal") as log:
                    assert acknowledged <= {info.thread for info in log.threads()}
                    assert verify(log).ok
        lay(db, Platter())
        skip += 1
    assert skip > 6


@pytest.mark.parametrize("first", ["a writer", "a reader", "a writer that does not sync"])
@pytest.mark.long
def test_a_failed_sync_a_kill_and_a_power_loss_lose_nothing_acknowledged(first, db):
    check_every_power_loss(db, first)


def test_a_checkpoint_alone_would_not_do(db, monkeypatch):
    monkeypatch.setattr(Disk, "_record_writing_again", lambda *_: None)
    with pytest.raises((AssertionError, StorageError)):
        check_every_power_loss(db, "a writer")


def test_writing_again_changes_no_byte(tmp_path):
    (path := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(3 * 2**20 + 5))
    locks.write_again(path)
    assert path.read_bytes() == data
