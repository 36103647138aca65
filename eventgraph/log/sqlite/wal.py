"""A log's WAL, and taking turns at it.

SQLite has a write lock of its own, but two things call for another around it:

- SQLite lets go of its lock before it checkpoints. Among busy writers a checkpoint then never
  catches up, and the WAL grows without end.
- It is a POSIX lock, which the process loses in the middle of a commit if any of its code closes
  the same file, as Python's `sqlite3` does. Two processes would then write the same frames.
"""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import apsw

BUSY_TIMEOUT_S = 60.0
BYTES_KEPT = 8 * 2**20
"""A WAL that has grown past this, behind a slow reader, is cut back when it starts over."""

_PAUSE_S = 0.001
_PIECE_BYTES = 2**20


def wait_for_lock(tries: int) -> bool:
    # SQLite's own handler backs off to 100 ms, so a busy writer starves the others, and it
    # sleeps where Ctrl-C cannot reach.
    time.sleep(_PAUSE_S)
    return tries * _PAUSE_S < BUSY_TIMEOUT_S


def switch_on(connection: apsw.Connection) -> None:
    tries = 0
    while True:
        try:
            connection.pragma("journal_mode", "wal")
            break
        except apsw.BusyError:  # Two creators meet, and SQLite skips the busy handler.
            tries += 1
            if not wait_for_lock(tries):
                raise
    connection.pragma("journal_size_limit", BYTES_KEPT)


def make_durable(connection: apsw.Connection, log: Path) -> None:
    """Put on the disk what earlier writers left in the WAL, and empty it unless it is being read.

    A writer that was killed before its sync leaves a commit that can be read, and yet lost. If
    its sync failed, Linux may even show writes that it has dropped, and that no later sync stores.
    So the WAL is written again, before a checkpoint or a commit builds on it.
    """
    wal = Path(f"{log}-wal")
    if not wal.stat().st_size:
        return
    connection.execute("BEGIN IMMEDIATE")  # Keeps out writers that do not take turns with ours.
    try:
        write_again(wal)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return  # Without room, the log must still open.
    finally:
        connection.execute("ROLLBACK")
    with suppress(apsw.FullError):
        empty(connection)


def write_again(path: Path) -> None:
    """Each byte keeps its value, so a write that is torn does no harm."""
    with path.open("r+b") as file:
        while piece := file.read(_PIECE_BYTES):
            file.seek(-len(piece), os.SEEK_CUR)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def empty(connection: apsw.Connection, patience_ms: int = 0) -> bool:
    """Fold the WAL into the log and cut it to nothing. False if a reader still needs it.

    Every other writer waits for as long as this one does.
    """
    connection.set_busy_timeout(patience_ms)
    try:
        connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
    except apsw.BusyError:
        return False
    finally:
        connection.set_busy_handler(wait_for_lock)
    return True


if sys.platform == "win32":

    class Turn:
        """Locks on Windows belong to a handle, and an open one would keep the WAL from going."""

        def __init__(self, log: Path) -> None: ...
        def take(self) -> None: ...
        def give_up(self) -> None: ...
        def close(self) -> None: ...

else:
    import fcntl

    class Turn:
        """An flock on the `-wal` file, which SQLite itself never locks."""

        def __init__(self, log: Path) -> None:
            self._descriptor = os.open(f"{log}-wal", os.O_RDONLY)

        def take(self) -> None:
            tries = 0
            while True:
                try:
                    return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    tries += 1
                    if not wait_for_lock(tries):
                        raise apsw.BusyError from None

        def give_up(self) -> None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

        def close(self) -> None:
            os.close(self._descriptor)
