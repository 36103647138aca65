"""What lies under a `Log`: its store, its snapshots, its tables and the pages of its file."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import apsw
import msgspec

from eventgraph.log.access import upkeep_of
from eventgraph.log.journal import SnapshotPace
from eventgraph.log.locations import is_url
from eventgraph.log.snapshots import SnapshotDraft

PAGE_BYTES = 1024


def store_of(log):
    """The store that `log` reads and writes, for a test to inspect or to make fail."""
    return upkeep_of(log).store


def events_text(log, thread="t"):
    """All that a thread's events hold. Their repr is cut short, so a secret could hide in it."""
    return repr(msgspec.to_builtins([entry.event for entry in log.events(thread)]))


@contextmanager
def frequent_snapshots(least_bytes=1):
    """A block in which `least_bytes` of events are worth a snapshot, if the state is small."""
    with (
        patch("eventgraph.log.journal.SNAPSHOT_BYTES_MIN", least_bytes),
        patch("eventgraph.log.snapshots.PART_BYTES_MIN", least_bytes),
    ):
        yield


@contextmanager
def snapshot_with_every_commit():
    """A block in which each commit stores a snapshot, whatever the state's size."""

    def always(pace, commit, thread, *_):
        draft = SnapshotDraft.after(pace.prefixes, thread)
        return pace.taken(draft, draft.pack(commit))

    with frequent_snapshots(), patch.object(SnapshotPace, "after", always):
        yield


def root_page(db, name):
    """The slice of a closed SQLite log that holds the root page of this table or index."""
    ((page,),) = sql(db, "SELECT rootpage FROM sqlite_schema WHERE name = ?", name)
    return slice((page - 1) * PAGE_BYTES, page * PAGE_BYTES)


def sql(location, statement, *parameters):
    """A file is opened with apsw, which is safe beside an open log."""
    if is_url(str(location)):
        return _on_server(location, statement, parameters)
    connection = apsw.Connection(str(location))
    try:
        return connection.execute(statement, parameters).fetchall()
    finally:
        connection.close()


def _on_server(url, statement, parameters):
    import psycopg

    # There, text is stored as bytes.
    in_text = r"convert_to(replace(convert_from(\1, 'UTF8'), \2), 'UTF8')"
    statement = re.sub(r"replace\((\w+), ('.*?', '.*?')\)", in_text, statement)
    with psycopg.connect(url, autocommit=True, options="-c search_path=eventgraph") as connection:
        cursor = connection.execute(statement.replace("?", "%s"), parameters or None)
        return [] if cursor.rownumber is None else cursor.fetchall()


@contextmanager
def counted_commits(log):
    """A block that lists the commits which the log's store gives to its readers."""
    kind, commits = type(store_of(log)), []
    read = kind.read

    def counting(*arguments):
        commits.extend(page := read(*arguments))
        return page

    with patch.object(kind, "read", counting):
        yield commits
