"""Opening a log that must exist already."""

from eventgraph import Log


def open_to_read(db: str) -> Log:
    return Log(db, readonly=True)


def open_to_write(db: str) -> Log:
    open_to_read(db).close()  # Raises for a missing file, which a writer would create.
    return Log(db)
