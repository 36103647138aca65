"""Events as a store has them, with their large values apart, and back again.

    body, values, _ = Packer(thread).pack(events, thread)  # What a commit stores.
    Unpacker(store).events(body)                           # The same events, whole.
    Unpacker(store, bytes_max=0).events(body)              # Their outline: nothing is read.

`core.contents` finds the values, and `core.large` cuts out the large ones. A packer also offers
each as a change to the one that it replaces, so an overwritten value costs what has changed in it.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf
from operator import or_
from types import GenericAlias
from typing import TypeAlias, get_args

import msgspec
from msgspec.json import Decoder
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.contents import USER_DATA, Content, map_contents
from eventgraph.core.deltas import make_delta
from eventgraph.core.large import (
    LARGE_BYTES,
    REFERENCES,
    REPLY_BYTES_MAX,
    Cutter,
    LargeValue,
    Reference,
    Steps,
    restore,
)
from eventgraph.core.state import Thread
from eventgraph.log.large import ContentReader
from eventgraph.log.store import ReadStore

_Versions: TypeAlias = dict[Steps, LargeValue]
"""The large parts of one value, by where they stand in it."""

UNREADABLE = TypeError, LookupError, ValueError, OverflowError, RecursionError, msgspec.DecodeError
"""What unpacking raises for a document that is malformed."""

MAY_BE_LARGE = USER_DATA | {ev.Role.PROSE}
_OUTLINED_BYTES_MAX = {"bytes": 0, "text": REPLY_BYTES_MAX, "json": inf}
"""What no outline exceeds. Lists and dicts give a state its shape, and long texts do not."""
_SENT_MAX = 50_000
_REFERENCES_KEY = b'"%b":' % REFERENCES.encode()


Packed: TypeAlias = tuple[bytes, list[LargeValue], int]
"""A commit's body, the large values that its thread may not hold yet, and the size of them all."""


class Packer:
    """Packs one thread's commits, in order. `start` is the state that the first one follows."""

    def __init__(self, start: Thread) -> None:
        self._start = start.top.channels.cells.copy() if start.frames else {}
        """The channels that have had no large write since."""
        self._latest: dict[str | tuple[type, int], _Versions] = {}
        """What was last written to each channel, and held by each type of other event."""
        self._last_file: tuple[Wire, _Versions] = None, {}
        self._sent: set[bytes] = set()
        """The digests of values that earlier commits hold, and so need not go to the store."""

    def pack(self, events: Sequence[ev.Event], thread: Thread) -> Packed:
        """`thread` has folded the events."""
        if len(body := to_json(events)) < LARGE_BYTES:
            return body, [], 0
        del body  # It may be very large.
        values: dict[bytes, LargeValue] = {}
        documents = [self._document(event, thread, values) for event in events]
        new = [value for digest, value in values.items() if digest not in self._sent]
        if len(self._sent) > _SENT_MAX:
            self._sent.clear()
        self._sent.update(values)
        size = sum(map(_size, values.values()))
        return b"[%b]" % b",".join(documents), new, size

    def _document(self, event: ev.Event, thread: Thread, values: dict[bytes, LargeValue]) -> bytes:
        if len(whole := to_json(event)) < LARGE_BYTES or _has_only_small_sends(event):
            return whole
        del whole
        cutter = Cutter(self.latest_values())

        def cut(content: Content) -> Wire:
            known = len(cutter.values)
            rest = cutter.cut(content.stored)
            if new := dict(cutter.values[known:]):
                old = self._replaced(content, new, known, thread)
                gone = _no_longer_held(old, new)
                for path, value in new.items():
                    if value.digest in self._sent:
                        values.setdefault(value.digest, value)
                    elif value.digest not in values:
                        values[value.digest] = _as_change(value, old.get(path), gone)
            return rest

        return cutter.document(map_contents(event, cut, MAY_BE_LARGE))

    def latest_values(self) -> Iterator[LargeValue]:
        """Those that it keeps in memory, which the next event or snapshot may well repeat."""
        return (versions[()] for versions in self._latest.values() if () in versions)

    def _replaced(self, content: Content, new: _Versions, turn: int, thread: Thread) -> _Versions:
        """Note `new`, which follows `turn` other values of its event. Returns what it replaces."""
        holder = content.holder
        if isinstance(holder, ev.ChannelWritten | ev.Write):
            return self._replaced_in(holder.channel, new, thread)
        if isinstance(holder, ev.FileChange):
            return self._replaced_file(holder.path, new)
        place = type(holder), turn if isinstance(holder, ev.Change) else 0
        old, self._latest[place] = self._latest.get(place, {}), new
        return old

    def _replaced_file(self, path: Wire, new: _Versions) -> _Versions:
        """Only the file that was last written is kept, since a folder's files are many."""
        (last, old), self._last_file = self._last_file, (path, new)
        return old if path == last else {}

    def _replaced_in(self, channel: str, new: _Versions, thread: Thread) -> _Versions:
        spec = thread.top.topology.channels.get(channel) if thread.frames else None
        reducer = spec.reducer if spec else "overwrite"
        if (cell := self._start.pop(channel, None)) and reducer != "append":
            (cutter := Cutter()).cut(cell.value)
            self._latest[channel] = dict(cutter.values)
        old, self._latest[channel] = self._latest.get(channel, {}), new
        if reducer not in ("overwrite", "append"):  # A write may leave a dict's other keys alone.
            now = thread.top.channels.cells[channel].value
            keys = now if type(now) is dict else ()
            self._latest[channel] = {at: v for at, v in old.items() if at and at[0] in keys} | new
        return old


def _has_only_small_sends(event: ev.Event) -> bool:
    """Whether it is large only by the number of its Sends, so that there is nothing to cut."""
    if type(event) is not ev.TaskCompleted:
        return False
    return max(map(len, map(to_json, (replace(event, sends=[]), *event.sends)))) < LARGE_BYTES


def _size(value: LargeValue) -> int:
    return len(value.content)


def _no_longer_held(old: _Versions, new: _Versions) -> list[LargeValue]:
    """Smallest first."""
    held = {value.digest for value in new.values()}
    return sorted((value for value in old.values() if value.digest not in held), key=_size)


def _as_change(new: LargeValue, replaced: LargeValue | None, gone: list[LargeValue]) -> LargeValue:
    """A change to the value that stood in its place or, if it has moved, to one of like size."""
    if replaced and replaced.digest == new.digest:
        return new
    place = bisect(gone, _size(new), key=_size)
    alike = [old for old in gone[max(place - 1, 0) : place + 1] if old is not replaced]
    for old in filter(None, (replaced, *alike)):
        if delta := make_delta(old.content, new.content):
            return replace(new, change=(old.digest, delta))
    return new


def may_refer(body: bytes) -> bool:
    """False for a commit or a snapshot that surely has no large value. It decodes nothing."""
    return _REFERENCES_KEY in body


class Unpacker:
    """Decodes commits, and reads large values. For one OS thread at a time.

    With `bytes_max`, longer values, long texts and all bytes keep their stand-ins, except in the
    events of the type `whole`. The methods raise `BadValue`, or one of `UNREADABLE`.
    """

    def __init__(self, store: ReadStore, bytes_max: float = inf, whole: str = "") -> None:
        self._store, self._bytes_max, self._whole = store, bytes_max, whole
        self._contents: ContentReader | None = None
        self.loaded_bytes = 0
        self.reads_files = True
        """Off for a fold, which passes over a workspace's files."""

    def events(self, body: bytes, start: int = 0, stop: int | None = None) -> Sequence[ev.Event]:
        """The events of a commit. Only those from `start` to `stop` get their large values."""
        if not ((self._bytes_max or self._whole) and _REFERENCES_KEY in body):
            return _EVENTS.decode(body)
        documents = msgspec.json.decode(body, type=list[dict[str, Wire]])
        for document in documents[max(start, 0) : stop]:
            if REFERENCES in document and (self.reads_files or document["type"] != "files"):
                restore(
                    document, self._load if document["type"] == self._whole else self._if_wanted
                )
        return _EVENTS.convert(documents)

    def restore(self, document: dict[str, Wire]) -> None:
        """Put the large values back into a decoded document that is no event."""
        restore(document, self._if_wanted)

    def _if_wanted(self, reference: Reference) -> bytes | None:
        is_bulk = reference.size > _OUTLINED_BYTES_MAX[reference.kind]
        size = inf if is_bulk else reference.size
        return self._load(reference) if size <= self._bytes_max else None

    def _load(self, reference: Reference) -> bytes:
        self._contents = self._contents or ContentReader(self._store.value_chain)
        self.loaded_bytes += reference.size
        return self._contents.content(bytes.fromhex(reference.digest))


class _LearningDecoder:
    """Learns each type of event on meeting it. To prepare for all takes milliseconds."""

    def __init__(self) -> None:
        self._known: tuple[set[type], Decoder[list[ev.Event]]] | None = None

    def decode(self, body: bytes) -> list[ev.Event]:
        if self._known:
            try:
                return self._known[1].decode(body)
            except msgspec.ValidationError:
                pass
        return self._learn(msgspec.json.decode(body, type=list[dict[str, Wire]])).decode(body)

    def convert(self, documents: list[dict[str, Wire]]) -> list[ev.Event]:
        events: list[ev.Event] = msgspec.convert(documents, self._learn(documents).type)
        return events

    def _learn(self, documents: list[dict[str, Wire]]) -> "Decoder[list[ev.Event]]":
        met = {_EVENT_TYPES.get(str(each.get("type")), ev.Claimed) for each in documents}
        if (known := self._known) is None or not met <= known[0]:
            types = met | (known[0] if known else {ev.Claimed})
            self._known = known = types, Decoder(GenericAlias(list, reduce(or_, types)))
        return known[1]


_EVENT_TYPES = {kind.__struct_config__.tag: kind for kind in get_args(ev.AnyEvent)}
_EVENTS = _LearningDecoder()
