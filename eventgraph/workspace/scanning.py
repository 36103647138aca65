"""Finding what has changed in a folder.

A scan takes the status of each file that is not ignored, and reads only those whose status is new.
That status includes the time of the inode's last change, which no program can set back. So an edit
that keeps a file's size and modification time is seen too. Clocks tick coarsely, so a status is
relied on only if the file had been still for a while when it was taken.

What a scanner remembers is a cache. It is never stored, and without it every file is read.
"""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from time import time_ns
from typing import NamedTuple, TypeAlias

from eventgraph.core.errors import LimitExceeded
from eventgraph.log.files import FileVersion
from eventgraph.log.own_folders import own_folders_root
from eventgraph.workspace.disk import AS_FOLDER, FILE_BYTES_MAX, HeldFolder, read_entry
from eventgraph.workspace.rules import (
    DEPTH_MAX,
    IGNORE_FILES,
    PATH_BYTES_MAX,
    IgnoreRules,
    is_private_key,
    is_protected,
    repository_rules,
)

FILES_MAX = 100_000
TOTAL_BYTES_MAX = 500 * 10**6

_FINE_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 3 * 10**9
_LOG_SIDE_FILES = r"(-(wal|shm|journal|owner-[^/]*|search[^/]*))?"

_Status: TypeAlias = tuple[int, int, int, int, int]
"""A file's size, time of change, time of modification, inode and mode."""


class FoundFile(NamedTuple):
    """A file that is not as it was recorded. Without a `version` it is gone, or now ignored."""

    path: str
    version: FileVersion | None = None
    content: bytes = b""


class _Entries(NamedTuple):
    """One folder's entries, as of its `status`."""

    status: _Status | None
    entries: list[tuple[str, bool]]
    """Each name, and whether it is a folder."""
    ignore_files: list[str]


class _Selection(NamedTuple):
    """Those of a listing's entries that its `rules` let through, each as a name and a path."""

    listing: _Entries
    rules: IgnoreRules
    verdicts: dict[tuple[str, bool], bool]
    files: list[tuple[str, str]]
    folders: list[tuple[str, str]]


class _Survey:
    """What one walk has found."""

    def __init__(self) -> None:
        self.began_ns = time_ns()
        self.files: dict[str, _Status] = {}
        self.selections: dict[str, _Selection] = {}
        self.unreadable: list[str] = []
        """The prefixes of the folders that could not be read."""

    def is_settled(self, status: _Status) -> bool:
        """Whether any later change must give another status."""
        changed_ns = status[1]
        tick_ns = _FINE_TICK_NS if changed_ns % 10**7 else _COARSE_TICK_NS
        return changed_ns + tick_ns < self.began_ns


class Scanner:
    """Scans the folder at `root`, for one OS thread at a time. `log` is the log's location."""

    def __init__(self, root: str, log: str) -> None:
        self.root = root
        inside = root.rstrip("/") + "/"
        ours = [(log, _LOG_SIDE_FILES), (str(own_folders_root()), "(/.*)?")]
        patterns = [re.escape(p[len(inside) :]) + end for p, end in ours if p.startswith(inside)]
        self._ours = re.compile("|".join(patterns), re.DOTALL | re.IGNORECASE)
        self._selections: dict[str, _Selection] = {}
        self._known: dict[str, tuple[_Status, FileVersion | None]] = {}

    def is_private(self, path: str) -> bool:
        """Whether it is protected, or part of the log, or of the folder of a fork."""
        return is_protected(path) or self._ours.fullmatch(path) is not None

    def paths(self, folder: HeldFolder) -> list[str]:
        return sorted(self._survey(folder).files)

    def differences(
        self, folder: HeldFolder, recorded: Mapping[str, FileVersion]
    ) -> Iterator[FoundFile]:
        """Raises `LimitExceeded` before it gives any. What cannot be read stays as recorded."""
        survey, known = self._survey(folder), self._known
        suspects = [
            path
            for path, status in survey.files.items()
            if known.get(path) != (status, recorded.get(path))
        ]
        if suspects:
            self._check_sizes(survey.files)
        unreadable = tuple(survey.unreadable)
        gone = [p for p in recorded.keys() - survey.files.keys() if not p.startswith(unreadable)]
        for path in sorted(gone):
            known.pop(path, None)
            yield FoundFile(path)
        for path in sorted(suspects):
            try:
                found = folder.read(path)
            except OSError:
                continue
            version, content = (None, b"") if not found or is_private_key(found[1]) else found
            if survey.is_settled(survey.files[path]):
                known[path] = survey.files[path], version
            if version != recorded.get(path):
                yield FoundFile(path, version, content)

    def _survey(self, folder: HeldFolder) -> _Survey:
        survey = _Survey()
        folder.follow_path()
        self._walk(survey, folder.descriptor, ".", "", repository_rules(folder.path))
        self._selections = survey.selections
        return survey

    def _walk(
        self, survey: _Survey, parent: int, name: str, prefix: str, rules: IgnoreRules
    ) -> None:
        try:
            descriptor = os.open(name, AS_FOLDER, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            survey.unreadable.append(prefix)
            return
        try:
            selection = survey.selections[prefix] = self._select(survey, descriptor, prefix, rules)
            _take_statuses(descriptor, selection.files, survey.files)
            if len(survey.files) > FILES_MAX:
                most = _largest(dict.fromkeys(survey.files, 1), "files")
                raise self._refusal(f"has more than {FILES_MAX:,} files", most, FILES_MAX)
            for inner, path in selection.folders:
                self._walk(survey, descriptor, inner, f"{path}/", selection.rules)
        except OSError:
            survey.unreadable.append(prefix)
        finally:
            os.close(descriptor)

    def _select(self, survey: _Survey, folder: int, prefix: str, rules: IgnoreRules) -> _Selection:
        earlier, status = self._selections.get(prefix), _status_of(os.fstat(folder))
        if earlier and earlier.listing.status == status:
            listing = earlier.listing
        else:
            listing = _list(folder, status if survey.is_settled(status) else None)
        if listing.ignore_files:
            rules = rules.below(prefix, (read_entry(folder, n)[1] for n in listing.ignore_files))
        if earlier is None or earlier.rules != rules:
            return self._selection(listing, prefix, rules, {})
        if earlier.listing is listing:
            return earlier
        return self._selection(listing, prefix, rules, earlier.verdicts)

    def _selection(
        self,
        listing: _Entries,
        prefix: str,
        rules: IgnoreRules,
        known: dict[tuple[str, bool], bool],
    ) -> _Selection:
        selection = _Selection(listing, rules, {}, [], [])
        for entry in listing.entries:
            name, is_folder = entry
            if (verdict := known.get(entry)) is None:
                verdict = self._takes(prefix, name, is_folder, rules)
            selection.verdicts[entry] = verdict
            if verdict:
                (selection.folders if is_folder else selection.files).append((name, prefix + name))
        return selection

    def _takes(self, prefix: str, name: str, is_folder: bool, rules: IgnoreRules) -> bool:
        path = prefix + name
        if is_protected(name) or self._ours.fullmatch(path):
            return False
        if rules.ignores(path, is_folder=is_folder):
            return False
        if path.count("/") > DEPTH_MAX:
            raise self._refusal(f"is more than {DEPTH_MAX} folders deep", repr(prefix), DEPTH_MAX)
        if len(os.fsencode(path)) > PATH_BYTES_MAX:
            problem = f"has a path of more than {PATH_BYTES_MAX:,} bytes"
            raise self._refusal(problem, repr(path), PATH_BYTES_MAX)
        return True

    def _check_sizes(self, files: dict[str, _Status]) -> None:
        sizes = [status[0] for status in files.values()]
        if max(sizes) > FILE_BYTES_MAX:
            large = sorted(path for path, status in files.items() if status[0] > FILE_BYTES_MAX)
            named = ", ".join(map(repr, large[:5])) + ", ..." * (len(large) > 5)
            problem = f"has a file of more than {FILE_BYTES_MAX // 10**6} MB"
            raise self._refusal(problem, named, FILE_BYTES_MAX)
        if sum(sizes) > TOTAL_BYTES_MAX:
            most = _largest(dict(zip(files, sizes, strict=True)), "bytes")
            problem = f"holds more than {TOTAL_BYTES_MAX // 10**6} MB"
            raise self._refusal(problem, most, TOTAL_BYTES_MAX)

    def _refusal(self, problem: str, culprits: str, limit: int) -> LimitExceeded:
        return LimitExceeded(
            f"The workspace {self.root!r} {problem}. Name what need not be recorded in a "
            f"{' or '.join(IGNORE_FILES)} file there, such as {culprits}.",
            limit=limit,
        )


def _list(folder: int, status: _Status | None) -> _Entries:
    with os.scandir(folder) as found:
        entries = {entry.name: entry for entry in found}
        kinds = [(name, entry.is_dir(follow_symlinks=False)) for name, entry in entries.items()]
        present = (name for name in IGNORE_FILES if name in entries)
        ignore_files = [name for name in present if entries[name].is_file(follow_symlinks=False)]
    return _Entries(status, kinds, ignore_files)


def _status_of(s: os.stat_result) -> _Status:
    return s.st_size, s.st_ctime_ns, s.st_mtime_ns, s.st_ino, s.st_mode


def _take_statuses(folder: int, files: list[tuple[str, str]], found: dict[str, _Status]) -> None:
    """Most of a scan's time is spent here, so it makes no call of its own."""
    lstat, is_file, is_link = os.lstat, stat.S_ISREG, stat.S_ISLNK
    for name, path in files:
        try:
            s = lstat(name, dir_fd=folder)
        except FileNotFoundError:
            continue
        if is_file(mode := s.st_mode) or is_link(mode):
            found[path] = s.st_size, s.st_ctime_ns, s.st_mtime_ns, s.st_ino, mode


def _largest(amounts: Mapping[str, int], unit: str) -> str:
    """The entries at the top of the folder that hold the most."""
    totals: Counter[str] = Counter()
    for path, amount in amounts.items():
        top, slash, _ = path.partition("/")
        totals[top + slash] += amount
    return ", ".join(f"{name!r} ({total:,} {unit})" for name, total in totals.most_common(3))
