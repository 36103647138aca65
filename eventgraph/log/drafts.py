"""Files that appear whole or not at all, and that leave no hidden copy of a log's data behind.

    with scratch_folder(target.parent) as folder:
        (folder / "draft").write_bytes(data)
        publish(folder / "draft", target)

The folder goes when the block ends, or when SIGTERM or SIGHUP ends the process. What SIGKILL or a
power loss leaves goes when the next such folder is made beside it.
"""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".eventgraph-draft-"
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

_folders: dict[Path, int] = {}
"""The scratch folders that exist, each with the id of the process that made it."""


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new hidden folder in `parent`, private to its owner."""
    folder = parent / f"{_PREFIX}{os.urandom(8).hex()}"
    with _cleaning_up_on_signals(), ExitStack() as stack:
        _folders[folder] = os.getpid()
        stack.callback(_folders.pop, folder)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        with suppress(OSError):  # Not every file system has locks.
            stack.enter_context(_locked(folder, wait=True))
            _remove_abandoned(parent)
        yield folder


def publish(draft: Path, target: Path) -> None:
    """Give a finished file its name, so that both outlast a power loss."""
    with draft.open("r+b") as file:
        _sync(file.fileno())
    draft.replace(target)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's names outlast a power loss, on the systems that can sync a folder."""
    with suppress(OSError), _opened(folder) as descriptor:
        _sync(descriptor)


def _sync(descriptor: int) -> None:
    """On macOS, `fsync` stops at the drive's cache. Not all its file systems can go further."""
    if sys.platform != "win32" and (full_sync := getattr(fcntl, "F_FULLFSYNC", None)):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """A signal that the program handles or ignores is left to it."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, _clean_up_and_end)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _clean_up_and_end(number: int, _frame: object) -> None:
    for folder, maker in list(_folders.items()):
        if maker == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # The first process of a container outlives the signal.


def _remove_abandoned(parent: Path) -> None:
    """An empty folder may be one that its maker is about to lock."""
    if sys.platform != "win32":
        for folder in parent.glob(_PREFIX + "[0-9a-f]" * 16):
            with suppress(OSError), _locked(folder, wait=False):
                if any(folder.iterdir()):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    with _opened(folder) as descriptor:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
    try:
        yield descriptor
    finally:
        os.close(descriptor)
