"""`log.memory`: what it keeps, refuses, and lets go of."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pytest

from eventgraph import (
    InvalidArgument,
    InvalidValue,
    LimitExceeded,
    Log,
    MemoryConflict,
    StorageError,
    debug,
)

ADA = "users", "ada"


@pytest.fixture
def log(location):
    with Log(location, durability="normal") as log:
        yield log


def keys(hits):
    return [hit.key for hit in hits]


def on_disk(db):
    return b"".join(path.read_bytes() for path in db.parent.iterdir())


def test_an_item_comes_back_exactly_and_keeps_its_creation_time(log, location, clock):
    value = {"born": date(1815, 12, 10), "tags": ("a", b"\0"), 3: {1.5}, "long": "x" * 9000}
    log.memory.put(ADA, "k", None)
    first = log.memory.item(ADA, "k")
    clock.move(60)
    log.memory.put(ADA, "k", value)
    with Log(location, readonly=True) as other:
        item = other.memory.item(ADA, "k")
        assert (item.namespace, item.value, item.thread) == (ADA, value, None)
        assert item.created == first.created < item.updated
        log.memory.delete(ADA, "k")
        assert other.memory.get(ADA, "k", "none") == "none"
        with pytest.raises(StorageError, match="read-only"):
            other.memory.put(ADA, "k", 1)
    assert log.threads() == []
    assert debug.verify(log).ok


def test_a_prefix_is_made_of_whole_labels(log):
    spaces = [("a",), ("a", "b"), ("a", "b", "c"), ("a.b",), ("ab",), ("a%",), ("a\0b",)]
    for namespace in spaces:
        log.memory.put(namespace, "k", "tea")
    for text in None, "tea":
        assert {hit.namespace for hit in log.memory.search(("a",), text)} == set(spaces[:3])
    assert log.memory.namespaces() == sorted(spaces)
    assert log.memory.namespaces(("a",), depth=2) == [("a",), ("a", "b")]
    assert log.memory.namespaces(limit=2, offset=1) == sorted(spaces)[1:3]


def test_a_filter_and_pages_reach_every_item(db):
    with Log(db, durability="normal") as log:
        log.memory.put_many(ADA, {f"k{n}": {"n": n, "t": {"of": "tea"}} for n in range(700)})
        for text in None, "tea":
            low = {"n": {"$lt": 3}, "t": {"of": "tea"}}
            assert keys(log.memory.search(ADA, text, filter=low)) == ["k2", "k1", "k0"]
            pages = (log.memory.search(ADA, text, limit=300, offset=at) for at in (0, 300, 600))
            assert len({hit.key for page in pages for hit in page}) == 700
        assert log.memory.search(ADA, filter={"t": {"$gt": 1}}) == []


def test_concurrent_updates_all_count_and_a_stale_version_is_refused(log, location):
    def count(_):
        with Log(location, durability="normal") as own:
            for _ in range(10):
                own.memory.update(ADA, "n", lambda n: n + 1, 0)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert log.memory.get(ADA, "n") == 30
    with pytest.raises(MemoryConflict):
        log.memory.put(ADA, "n", 0, version=0)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda m: m.put("users", "k", 1), InvalidArgument),
        (lambda m: m.put(("users", 7), "k", 1), InvalidArgument),
        (lambda m: m.put(("users", ""), "k", 1), InvalidArgument),
        (lambda m: m.put(ADA, "k" * 2000, 1), LimitExceeded),
        (lambda m: m.put(ADA, "k", "x" * 2**21), LimitExceeded),
        (lambda m: m.put_many(ADA, {"a": 1, "b": object()}), InvalidValue),
        (lambda m: m.search(ADA, filter={"n": {"$near": 1}}), InvalidArgument),
        (lambda m: m.search(ADA, limit=-1), InvalidArgument),
    ],
)
def test_bad_input_is_refused_and_nothing_is_stored(call, error):
    with Log(":memory:") as log:
        with pytest.raises(error):
            call(log.memory)
        assert log.memory.search(()) == []


def test_redaction_reaches_values_keys_vectors_and_open_indexes(log, location):
    log.memory.embed_with(lambda texts: [[1, "hunter2" in text] for text in texts], model="m")
    log.memory.put(ADA, "hunter2", "the password is hunter2")
    with Log(location) as other:
        assert keys(other.memory.search(ADA, "hunter2")) == ["hunter2"]
        debug.redact(log, "hunter2")
        assert other.memory.search(ADA, "hunter2") == []
        assert other.memory.get(ADA, "[REDACTED]") == "the password is [REDACTED]"
        embedded = []
        other.memory.embed_with(lambda ts: embedded.extend(ts) or [[1, 0]] * len(ts), model="m")
        other.memory.search(ADA, "password")
        assert embedded == ["password", "[REDACTED]\nthe password is [REDACTED]"]
    assert debug.verify(log).ok


@pytest.mark.parametrize("way", ["redact", "purge", "prune"])
def test_a_secret_leaves_every_file(db, way):
    with Log(db, durability="normal") as log:
        log.memory.put(ADA, "secret", "xyzzyplugh")
        log.memory.put(ADA, "long", "xyzzyplugh " * 900)
        log.memory.put_many(ADA, {f"k{n}": n for n in range(1000)})
        kept = log.memory.item(ADA, "k5")
        assert b"xyzzyplugh" in (db.parent / "runs.db-memory").read_bytes()
        if way == "redact":
            debug.redact(log, "xyzzyplugh")
        else:
            log.memory.delete(ADA, "secret")
            log.memory.put(ADA, "long", "short")
            long_ago = datetime.now(UTC) - timedelta(days=9)
            log.memory.purge() if way == "purge" else debug.prune(log, before=long_ago)
        assert b"xyzzy" not in on_disk(db)
        assert log.memory.item(ADA, "k5") == kept
        assert b"xyzzy" not in on_disk(db)
        assert debug.verify(log).ok


def test_a_purge_and_a_backup_keep_what_counts(log, tmp_path):
    for value in "old", "new":
        log.memory.put(ADA, "k", value)
    item = log.memory.item(ADA, "k")
    assert [log.memory.purge(), log.memory.purge()] == [1, 0]
    debug.backup(log, tmp_path / "copy.db")
    with Log(tmp_path / "copy.db") as copy:
        assert copy.memory.item(ADA, "k") == log.memory.item(ADA, "k") == item


def test_a_damaged_copy_of_the_index_is_passed_over(db):
    with Log(db, durability="normal") as log:
        log.memory.put_many(ADA, {f"k{n}": f"value{n}" for n in range(1000)})
        log.memory.get(ADA, "k1")
        log.memory.put(ADA, "later", 1)
    copy = db.parent / "runs.db-memory"
    for content in copy.read_bytes(), copy.read_bytes().replace(b"value7", b"other7"), b"":
        copy.write_bytes(content)
        with Log(db, readonly=True) as log:
            assert [log.memory.get(ADA, key) for key in ("k7", "later")] == ["value7", 1]
