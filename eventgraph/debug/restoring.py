"""Restoring a log from a backup: check the backup, copy it beside the log, and swap the copy in.

It needs room for both copies. The backup is never changed: its copy gets wrong caches rebuilt, and
format 1 migrated. The old log is kept byte for byte before anything changes, so a kill leaves the
old log in place or the new one.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from eventgraph.core.errors import CorruptLog, InvalidArgument, StorageError
from eventgraph.core.showing import bounded
from eventgraph.debug.files import FilePath, OnProgress, expanded
from eventgraph.debug.upkeep import Verification, rebuild, verify
from eventgraph.log.access import upkeep_of
from eventgraph.log.drafts import scratch_folder
from eventgraph.log.locations import locate
from eventgraph.log.log import Log
from eventgraph.log.sqlite.restoring import check_is_replaceable, replace_log
from eventgraph.log.sqlite.upkeep import is_file_of

_NOT_ON_A_SERVER = (
    "restore works on log files, and nothing was changed. A log on PostgreSQL is restored with the "
    "server's own tools, such as pg_dump and pg_restore. What `backup` writes of one is a log "
    "file: restore it to a path, or move its threads to a server with `export` and `import`."
)


@bounded
@dataclass(frozen=True)
class Restoration:
    threads: int
    """How many the log has now."""
    kept: Path | None
    """Where the log that was replaced is. None if there was none."""


def restore(path: FilePath, log: FilePath, *, progress: OnProgress | None = None) -> Restoration:
    """Put a copy of the backup at `path` in place of the log file `log`, which is kept beside it.

    Raises `CorruptLog` if the backup does not verify, and `StorageError` while any program has the
    log open. A kill leaves the old log or the new one. Workers leave the restored threads until
    they are taken up.
    """
    if isinstance(log, Log):
        raise InvalidArgument("A log cannot be restored while open. Close it, and pass its path.")
    source, target, label = _real_file(path), _real_file(log), os.fspath(log)
    if is_file_of(target, source):
        raise InvalidArgument(f"{os.fspath(path)!r} is the log, or a side file. Name a backup.")
    try:
        check_is_replaceable(target, label)
        with scratch_folder(target.parent) as folder:
            threads = _copy_checked(path, folder / "log", progress)
            return Restoration(threads, replace_log(target, label, folder / "log"))
    except OSError as error:
        raise StorageError(
            f"The log {label!r} cannot be replaced: {error.strerror}. It needs a writable folder "
            "with room for both logs, and no program may have it open."
        ) from error


def _real_file(path: FilePath) -> Path:
    if not isinstance(location := locate(path), str):
        raise InvalidArgument(_NOT_ON_A_SERVER)
    if location == ":memory:":
        raise InvalidArgument("restore works on log files, and not on a log in memory.")
    return Path(os.path.realpath(expanded(location)))


def _copy_checked(path: FilePath, draft: Path, progress: OnProgress | None) -> int:
    """Make `draft` a log in today's format with what the backup has. Returns its thread count."""
    with Log(path, readonly=True) as backup:
        if not expanded(path).stat().st_size:  # SQLite takes such a file for an empty database.
            raise CorruptLog(f"{os.fspath(path)!r} is empty, and no backup. Nothing was changed.")
        found = verify(backup, progress=progress)
        _refuse_damage(found, os.fspath(path))
        draft.touch(mode=0o600)
        upkeep_of(backup).housekeeping.backup(draft)
    with Log(draft) as copy:  # A writer switches it to WAL mode, in which readers hold a lock.
        if not found.ok:
            rebuild(copy)
    return found.threads


def _refuse_damage(found: Verification, label: str) -> None:
    if damage := [problem for problem in found.problems if not problem.in_cache]:
        raise CorruptLog(
            f"The backup {label!r} is damaged, so nothing was changed. Use another one. "
            f"{damage[0].message}"
        )
