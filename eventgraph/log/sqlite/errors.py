"""SQLite's errors in our words."""

import apsw

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.sqlite.locks import BUSY_TIMEOUT_S

_SIGNS_OF_DAMAGE = (
    apsw.CorruptError,
    apsw.SQLError,
    apsw.ConstraintError,
    apsw.MismatchError,
    UnicodeDecodeError,
)


def translate_error(error: Exception, label: str) -> StorageError:
    if isinstance(error, apsw.NotADBError):
        return not_a_log(label)
    if isinstance(error, _SIGNS_OF_DAMAGE):
        return damaged(label, error)
    if isinstance(error, apsw.FullError):
        advice = "the disk is full. Make room, then recover the thread"
    elif getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_SHMSIZE:
        advice = "the disk is full, and even reading needs 32 KiB beside the log. Make room"
    elif isinstance(error, apsw.BusyError):
        advice = f"another program has kept it locked for {BUSY_TIMEOUT_S:g} s. End that program"
    elif isinstance(error, apsw.ReadOnlyError | apsw.CantOpenError | apsw.PermissionsError):
        advice = f"{error}. Check the permissions of the file and of its folder"
    else:
        advice = f"{error}. Check the disk and its free space, then recover the thread"
    return StorageError(f"The log {label!r} cannot be used: {advice}.")


def not_a_log(label: str) -> CorruptLog:
    return CorruptLog(f"{label!r} is not an eventgraph log, and was left as it is. Check the path.")


def damaged(label: str, problem: object) -> CorruptLog:
    return CorruptLog(
        f"The log {label!r} is damaged ({problem}). Restore it from a backup, with "
        "`eventgraph restore`."
    )


def beside_anothers_wal(label: str) -> StorageError:
    return StorageError(
        f"The log {label!r} was put in place of another, whose -wal file is still there and would "
        "damage it. Move the -wal and -shm files away. `eventgraph restore` puts a backup in place "
        "safely."
    )


def used_before_fork(label: str) -> StorageError:
    return StorageError(
        f"The log {label!r} was in use when this process was forked, and SQLite would lose "
        "commits. Start processes with 'spawn', and open the log in each."
    )


def open_in_earlier_release(label: str) -> StorageError:
    return StorageError(
        f"The log {label!r} must be migrated before it is written to, and another process has it "
        "open. If that is of an earlier release, it would go on writing in the old format. End "
        "it, or open the log read-only."
    )


def too_large(size: int, most: int) -> StorageError:
    return StorageError(
        f"A commit of {size:,} bytes is over SQLite's limit of {most:,}. Keep large data in files "
        "and store their paths, or lower `max_concurrency`. Then recover the thread."
    )
