"""Whether a database is a log, and has the tables that we would have made."""

import re
from collections.abc import Mapping
from contextlib import closing
from functools import cache

import apsw

from eventgraph.core.errors import CorruptLog
from eventgraph.log.sqlite import schema
from eventgraph.log.sqlite.errors import damaged, foreign

_INSIGNIFICANT = re.compile(r"--.*|\s")


def is_log(connection: apsw.Connection, label: str) -> bool:
    """False for an empty database. Raises for one that is not ours to open."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != schema.APPLICATION_ID:
        raise foreign(label)
    if version != schema.FORMAT_VERSION:
        raise CorruptLog(
            f"The log {label!r} has format {version}, and this eventgraph reads format "
            f"{schema.FORMAT_VERSION}. It was left as it is. A newer eventgraph may open it."
        )
    return True


def check_record(connection: apsw.Connection, label: str) -> None:
    """What the columns of these tables mean, and what they refuse, is part of the format."""
    if altered := _altered(connection, schema.RECORD_OBJECTS):
        raise damaged(label, f"{altered[0]!r} is missing or was altered")


def has_caches(connection: apsw.Connection) -> bool:
    return not _altered(connection, schema.CACHE_TABLES)


def complete(connection: apsw.Connection, label: str) -> None:
    """Give an empty database its tables, and a log the caches it lacks. Needs a transaction."""
    if not is_log(connection, label):
        connection.execute(schema.RECORD).fetchall()
    for name in _altered(connection, schema.CACHE_TABLES):
        kind = connection.execute("SELECT type FROM sqlite_schema WHERE name = ?", (name,)).get
        connection.execute(f"DROP {'VIEW' if kind == 'view' else 'TABLE'} IF EXISTS {name}")
    connection.execute(schema.CACHES.format(schema="main")).fetchall()


def _altered(connection: apsw.Connection, names: tuple[str, ...]) -> list[str]:
    found, ours = _definitions(connection), _our_definitions()
    return [name for name in names if found.get(name) != ours[name]]


def _definitions(connection: apsw.Connection) -> Mapping[str, str]:
    rows = connection.execute("SELECT name, CAST(sql AS TEXT) FROM sqlite_schema")
    return {name: _INSIGNIFICANT.sub("", sql) for name, sql in rows if sql}


@cache
def _our_definitions() -> Mapping[str, str]:
    with closing(apsw.Connection(":memory:")) as connection:
        connection.execute(schema.RECORD + schema.CACHES.format(schema="main")).fetchall()
        return _definitions(connection)
