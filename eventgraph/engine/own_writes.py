"""An experiment's writes to memory, which stay in its own thread.

They are notes of the experiment's top thread. So its subagents share them, a fork of it inherits
them, and they go when it is deleted. Its reads see them on top of the real memory.

A write that the source made too is `recorded`, and the source's reads already show it. Any other
outdates the recorded reads that could have seen it, which then run anew.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.events import Extension, MemoryWritten
from eventgraph.core.state import NOTE, Thread
from eventgraph.log.forks import LoggedCall, own_key
from eventgraph.log.journal import Journal
from eventgraph.log.views import now_us

PREFIX = "memory."
"""What the key of each effect of `ctx.memory` begins with. Its verb follows."""
AGAIN = ".again"
"""Ends the key of a write that follows a conflict."""

_READS = frozenset(PREFIX + verb for verb in ("get", "search", "namespaces"))
_WRITES = frozenset(PREFIX + verb + end for verb in ("put", "delete") for end in ("", AGAIN))
MEMORY_KEYS = _READS | _WRITES

_NOTE = "memory.own:"
_READ = re.compile(re.escape(PREFIX) + "[0-9a-f]{24}")
"""The key of a note with the version of an item that was read."""
OVERWRITE = PREFIX + "put"
"""As `fresh`, it lets a recovered run write over what has changed since its earlier steps read."""


def uses_memory(key: str, arguments: Wire) -> bool:
    """Whether it is a call of `ctx.memory`, and no effect of the user's with a key like those."""
    return key in MEMORY_KEYS and not arguments["args"] and "namespace" in arguments["kwargs"]


def writes_memory(key: str, arguments: Wire) -> bool:
    return key in _WRITES and uses_memory(key, arguments)


def forget_reads(thread: Thread) -> list[Extension]:
    """The events that drop the versions which the run's steps have noted."""
    reads = (key for key, text in thread.notes.items() if _READ.fullmatch(key) and text)
    return [Extension(NOTE, [key, ""]) for key in reads]


class _Note(msgspec.Struct, array_like=True):
    version: int
    time_us: int
    write: MemoryWritten
    recorded: bool


class OwnWrites:
    def __init__(self, experiment: Journal) -> None:
        self._journal = experiment
        self._notes: list[_Note] | None = None

    def all(self) -> list[tuple[int, MemoryWritten]]:
        """Each after its time, in order."""
        return [(note.time_us, note.write) for note in self._read()]

    def make(self, write: MemoryWritten) -> int:
        """Keep a write durably. Returns its number, which stands for a version."""
        version = self._add(write, recorded=False)
        self._journal.flush()
        return 0 if write.deleted else version

    def adopt(self, calls: Iterable[LoggedCall]) -> None:
        """Keep the writes among these calls of the source, whose results the experiment takes."""
        for call, given in _arguments(calls, _WRITES):
            place, value = (given["namespace"], given["key"]), given.get("value")
            write = MemoryWritten(
                *place, value, "value" not in given, self._journal.name, call.token
            )
            self._add(write, recorded=True)

    def outdate(self, calls: Iterable[LoggedCall]) -> bool:
        """Whether one of these calls of the source read where the experiment has written anew."""
        return any(
            (write.namespace, write.key) == (given["namespace"], given["key"])
            if "key" in given
            else write.namespace[: len(given["namespace"])] == given["namespace"]
            for _, given in _arguments(calls, _READS)
            for write in (note.write for note in self._read() if not note.recorded)
        )

    def _add(self, write: MemoryWritten, *, recorded: bool) -> int:
        with self._journal.lock:
            notes, key = self._read(), _NOTE + write.token
            if key in self._journal.thread.notes:
                for note in (note for note in notes if note.write == write):
                    return note.version
            version = notes[-1].version + 1 if notes else 1
            notes.append(note := _Note(version, now_us(), write, recorded))
            self._journal.record(Extension(NOTE, [key, to_json(note).decode()]))
            return version

    def _read(self) -> list[_Note]:
        with self._journal.lock:
            if self._notes is None:
                self._notes = []
                for key, text in self._journal.thread.notes.items():
                    if key.startswith(_NOTE):
                        with suppress(msgspec.DecodeError):  # A redaction may have broken it.
                            self._notes.append(msgspec.json.decode(text, type=_Note))
                self._notes.sort(key=lambda note: note.version)
            return self._notes


def _arguments(
    calls: Iterable[LoggedCall], keys: frozenset[str]
) -> Iterator[tuple[LoggedCall, Wire]]:
    for call in calls:
        is_ours = call.completed and call.folded and own_key(call.key) in keys
        if is_ours and call.folded and "namespace" in (given := call.folded.arguments["kwargs"]):
            yield call, given
