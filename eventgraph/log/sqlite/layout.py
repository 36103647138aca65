"""Whether a database is a log with the tables that we would have made, and migrating it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cache

import apsw

from eventgraph.log.sqlite import schema
from eventgraph.log.sqlite.errors import damaged, foreign
from eventgraph.log.store import FORMAT_VERSION, check_format, claimed_by_earlier_release

_INSIGNIFICANT = re.compile(r"--.*|\s")
_HAS = """
SELECT 1 FROM sqlite_schema WHERE name = ?1 AND CASE WHEN ?2 = '' THEN 1
    WHEN type = 'table' THEN ?2 IN (SELECT name FROM pragma_table_info(?1, 'main')) END
"""
_CLAIMS = """
SELECT CAST(name AS TEXT), CAST(owner AS TEXT) FROM summaries JOIN threads ON id = thread
WHERE status != 'completed' AND owner IS NOT NULL
"""


def format_of(connection: apsw.Connection, label: str) -> int | None:
    """None for an empty database. Raises for one that is not ours to open."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return None
    if application != schema.APPLICATION_ID:
        raise foreign(label)
    return check_format(label, str(version))


def check_record(connection: apsw.Connection, label: str) -> None:
    """What the columns of these tables mean, and what they refuse, is part of the format."""
    with connection:  # One transaction, since a writer may be migrating the log.
        added = _additions_in(connection)
        names = [*schema.RECORD_OBJECTS, *(name for name in added if "." not in name)]
        if altered := _altered(connection, names, added):
            raise damaged(label, f"{altered[0]!r} is missing or was altered")


def has_caches(connection: apsw.Connection) -> bool:
    return not _altered(connection, schema.CACHE_TABLES)


def is_complete(connection: apsw.Connection, label: str) -> bool:
    return (
        format_of(connection, label) == FORMAT_VERSION
        and _additions_in(connection) == tuple(schema.ADDITIONS)
        and has_caches(connection)
    )


def complete(
    connection: apsw.Connection, label: str, is_alive: Callable[[str], bool] = lambda _: False
) -> None:
    """Give a log of any format, or an empty database, all that it lacks. Needs a transaction.

    `is_alive` says whether an owner still runs its thread. None does in a new copy.
    """
    if (version := format_of(connection, label)) is None:
        connection.execute(schema.RECORD).fetchall()
    for name in _altered(connection, schema.CACHE_TABLES):
        kind = connection.execute("SELECT type FROM sqlite_schema WHERE name = ?", (name,)).get
        connection.execute(f"DROP {'VIEW' if kind == 'view' else 'TABLE'} IF EXISTS {name}")
    connection.execute(schema.CACHES.format(schema="main")).fetchall()
    if version != FORMAT_VERSION:
        for thread, owner in list(connection.execute(_CLAIMS)):
            if is_alive(owner):
                raise claimed_by_earlier_release(label, thread)
        connection.pragma("user_version", FORMAT_VERSION)
    added = _additions_in(connection)
    for name, sql in schema.ADDITIONS.items():
        if name not in added:
            connection.execute(sql).fetchall()


def _additions_in(connection: apsw.Connection) -> tuple[str, ...]:
    return tuple(
        name for name in schema.ADDITIONS if connection.execute(_HAS, name.partition(".")[::2]).get
    )


def _altered(
    connection: apsw.Connection,
    names: Iterable[str],
    added: tuple[str, ...] = tuple(schema.ADDITIONS),
) -> list[str]:
    found, ours = _definitions(connection), _our_definitions(added)
    return [name for name in names if found.get(name) != ours[name]]


def _definitions(connection: apsw.Connection) -> Mapping[str, str]:
    rows = connection.execute("SELECT name, CAST(sql AS TEXT) FROM sqlite_schema")
    return {name: _INSIGNIFICANT.sub("", sql) for name, sql in rows if sql}


@cache
def _our_definitions(added: tuple[str, ...]) -> Mapping[str, str]:
    statements = [schema.RECORD, schema.CACHES.format(schema="main")]
    with closing(apsw.Connection(":memory:")) as connection:
        for sql in (*statements, *(schema.ADDITIONS[name] for name in added)):
            connection.execute(sql).fetchall()
        return _definitions(connection)
