"""Plain SQL on the tables of either store."""

import re

import apsw

from eventgraph.log.locations import is_url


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
