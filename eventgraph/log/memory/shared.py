"""`Memory`: the items that all threads of a log share.

Each write is a `MemoryWritten` event in one ledger, and its position there is the item's version.
A writer checks its write against the ledger up to some position, and appends only right after that
position. If another came first it checks again. So no two processes can both change one version,
and a write whose token the ledger has is never made twice.

Reads go to the index, which first catches up with the ledger. A redaction or a purge changes the
ledger's hashes, and every index that had read past that point then starts afresh.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.codec.shapes import ANY, is_text
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import to_json
from eventgraph.core.errors import InvalidArgument, MemoryConflict, ThreadBusy
from eventgraph.core.events import Event, MemoryWritten
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.memory.calls import (
    MemoryCalls,
    MemoryRequest,
    Namespace,
    check_filter,
    get_request,
    passes,
    stored_value,
)
from eventgraph.log.memory.index import MemoryIndex, digest_of, text_of
from eventgraph.log.memory.postings import newest_first
from eventgraph.log.packing import Unpacker
from eventgraph.log.reader import ThreadReader
from eventgraph.log.store import Commit, ReadStore
from eventgraph.log.threads import Threads
from eventgraph.log.upkeep import Upkeep, already_deleted
from eventgraph.log.views import LATEST

if TYPE_CHECKING:
    from eventgraph.log.memory.embeddings import Embedder

LEDGER = "eventgraph.memory"

UNSAVED_WRITES_MIN = 1000
"""The index is copied to disk once so many writes, and a 20th of all, are not in its copy."""
_OPENING_WRITES_MAX = 100
"""A process that finds the copy further behind renews it, to spare the next one that work."""

_READ_AGAIN = (
    "Read it again just before the write, as `memory.update` does, or overwrite it with "
    "version=None."
)
_WRITES_PER_COMMIT = 200
_FUSION_OFFSET = 60
"""By words and by meaning, a hit gains 1 / (this + its rank): reciprocal rank fusion."""


Supposed: TypeAlias = tuple[int, MemoryWritten]
"""A write of an experiment, after its time. Only that experiment's reads see it."""


class Memory(MemoryCalls):
    """A log's `memory`. Safe to share between OS threads."""

    def __init__(self, threads: Threads, *, readonly: bool) -> None:
        self._threads, self._ledgers, self._readonly = threads, Ledgers(threads), readonly
        self._copy = threads.store.housekeeping.memory_cache()
        self._lock = threading.RLock()
        self._index: MemoryIndex | None = None
        self._saved = 0
        self._embedder: Embedder | None = None

    def embed_with(self, function: Callable[[list[str]], Any], *, model: str) -> None:
        """Search by meaning too. `function` gives a vector for each text, and `model` names it.

        A write stores its vector. An item that has none by this model is embedded when searched.
        """
        from eventgraph.log.memory.embeddings import Embedder

        if not (callable(function) and is_text(model) and model):
            raise InvalidArgument("`embed_with` takes a function, and its model's name as `model`.")
        self._embedder = Embedder(function, model)

    def put_many(self, namespace: Namespace, values: Mapping[str, Any]) -> None:
        """`put` each key's value, in few commits. All are checked before any is stored."""
        places = ((get_request(namespace, key).arguments, value) for key, value in values.items())
        writes = iter([event_of({**place, "value": value}) for place, value in places])
        while batch := self._embedded(list(islice(writes, _WRITES_PER_COMMIT))):
            while True:
                with self._current() as index:
                    if self._append(index, batch):
                        break
        with self._current() as index:  # The work of indexing is the writer's, not a searcher's.
            index.under(namespace)
            if len(values) >= UNSAVED_WRITES_MIN and index.position > self._saved:
                self._save(index)

    def purge(self) -> int:
        """Erase deleted items and replaced values from the log's files. Returns how many.

        A thread that wrote or read one has it in its own events, until that is deleted too.
        """
        count = purge_memory(self)
        with already_deleted():
            Upkeep(self._threads).erase()
        return count

    def __repr__(self) -> str:
        return "<Memory>"

    def _perform(self, request: MemoryRequest) -> Any:
        if not request.is_write:
            return read_memory(self, request)
        version = None if request.version is UNSET else request.version
        return write_memory(self, event_of(request.arguments), version)

    # Following the ledger.

    @contextmanager
    def _current(self, supposed: Sequence[Supposed] = ()) -> Iterator[MemoryIndex]:
        """The index at the ledger's end, with these writes for as long as the block lasts."""
        with self._lock:
            index = self._caught_up()
            with index.supposing(supposed) if supposed else nullcontext():
                yield index

    def _caught_up(self) -> MemoryIndex:
        while True:
            index, self._index = self._index, None  # If this is cut short, it starts afresh.
            unsaved_max = max(UNSAVED_WRITES_MIN, self._saved // 20)
            if index is None:
                index = MemoryIndex(self._copy)
                self._saved = index.position
                unsaved_max = _OPENING_WRITES_MAX if self._saved else UNSAVED_WRITES_MIN
            try:
                reader = self._ledgers.reader(LEDGER)
                last = reader and reader.commit_at(LATEST)
                if (last.hash if last else b"") != index.hash:
                    if not (reader and _is_part_of(reader, index)):
                        index, self._saved = MemoryIndex(), 0
                    if reader and not _read_on(reader, index):
                        continue
                    if index.position - self._saved >= unsaved_max:
                        self._save(index)
            except ThreadBusy:  # It was redacted meanwhile.
                continue
            self._index = index
            return index

    def _save(self, index: MemoryIndex) -> None:
        """A redaction removes the copy after it commits. One that came just before is seen here."""
        self._saved = index.position
        if self._copy and not self._readonly:
            index.save(self._copy)
            if not ((reader := self._ledgers.reader(LEDGER)) and _is_part_of(reader, index)):
                self._copy.unlink(missing_ok=True)

    # Writing.

    def _append(self, index: MemoryIndex, writes: Iterable[MemoryWritten]) -> int:
        """Gives the first one's version, or 0 if the ledger has gone past the index."""
        dated = [replace(w, created_us=index.find(w.namespace, w.key).created_us) for w in writes]
        position = max(index.position, 1) + 1  # A ledger's first event is no entry.
        return position if self._ledgers.extend(LEDGER, position, dated) else 0

    def _embedded(self, writes: list[MemoryWritten]) -> list[MemoryWritten]:
        if not (embed := self._embedder) or any(write.deleted for write in writes):
            return writes
        vectors = embed([text_of(write.key, plain(write.value)) for write in writes])
        pairs = zip(writes, vectors, strict=True)
        return [replace(w, model=embed.model, vector=ANY.encode(vector)) for w, vector in pairs]

    # Searching.

    def _search(
        self,
        supposed: Sequence[Supposed],
        namespace: list[str],
        text: str | None,
        filter: dict[str, Any],
        limit: int,
        offset: int,
    ) -> list[dict[str, Any]]:
        check_filter(filter)
        text = (text or "").strip()
        near = self._by_meaning(supposed, namespace, text) if text else []
        with self._current(supposed) as index:
            among = index.under(namespace)
            ranked: Iterable[tuple[int, float | None]]
            if not text:
                ranked = ((version, None) for version in newest_first(among))
            elif near:
                is_among = f"{among:b}"[::-1]  # An item may have gone since it was embedded.
                near = [version for version in near if is_among[version : version + 1] == "1"]
                ranked = _fused([version for version, _ in index.rank(among, text)], near)
            else:
                ranked = index.rank(among, text)
            hits = (hit for hit in ranked if not filter or passes(index.value(hit[0]), filter))
            page = islice(hits, offset, offset + limit)
            return [index.fields(version) | {"score": score} for version, score in page]

    def _by_meaning(
        self, supposed: Sequence[Supposed], namespace: list[str], text: str
    ) -> list[int]:
        """The user's function may be slow, so it is called without the lock."""
        if not (embed := self._embedder):
            return []
        with self._current(supposed) as index:
            end, vectors = index.position, dict(index.vectors(namespace, embed.model))
            lacking = [index.fields(version) for version, vector in vectors.items() if not vector]
        if not vectors:
            return []
        question, *made = embed([text, *(text_of(each["key"], each["value"]) for each in lacking)])
        with self._current() as now:
            for each, vector in zip(lacking, made, strict=True):
                vectors[each["version"]] = vector
                if now is index and each["version"] <= end:  # Neither redacted nor supposed.
                    now.add_vector(each["version"], embed.model, vector)
        versions = list(vectors)
        return [versions[at] for at in embed.nearest(question, list(vectors.values()))]


def _is_part_of(ledger: ThreadReader, index: MemoryIndex) -> bool:
    commit = ledger.commit_at(index.position)
    return (commit.hash if commit else b"") == index.hash


def _read_on(ledger: ThreadReader, index: MemoryIndex) -> bool:
    """Apply the later events. False if the part that was read before has changed meanwhile."""
    with index.transaction():
        for commit, events in ledger.read(max(index.position, 1)):
            if commit.last <= index.position:
                if commit.hash != index.hash:
                    return False
                continue
            for position, event in enumerate(events, commit.position):
                if type(event) is MemoryWritten:
                    index.apply(position, commit.time_us, event)
            index.position, index.hash = commit.last, commit.hash
    return True


def _fused(*rankings: list[int]) -> list[tuple[int, float]]:
    scores: dict[int, float] = {}
    for ranking in rankings:
        for rank, version in enumerate(ranking, _FUSION_OFFSET):
            scores[version] = scores.get(version, 0) + 1 / rank
    return sorted(scores.items(), key=lambda hit: -hit[1])


# For tasks and for upkeep. These are no methods, because `Memory` is public and they are not.


def event_of(
    arguments: Mapping[str, Any], thread: str | None = None, token: str = ""
) -> MemoryWritten:
    """The event for the arguments of a put or a deletion."""
    place, value = (arguments["namespace"], arguments["key"]), arguments.get("value")
    return MemoryWritten(*place, stored_value(value), "value" not in arguments, thread, token)


def read_memory(
    memory: Memory, request: MemoryRequest, supposed: Sequence[Supposed] = ()
) -> list[Any]:
    given = request.arguments
    if request.verb == "search":
        return memory._search(supposed, **given)
    with memory._current(supposed) as index:
        if request.verb == "get":
            version = index.find(given["namespace"], given["key"]).version
            return [index.fields(version)] if version else []
        found = index.namespaces(given["namespace"], given["depth"])
        return [list(each) for each in found[given["offset"] :][: given["limit"]]]


def write_memory(
    memory: Memory,
    write: MemoryWritten,
    expected: int | None,
    *,
    or_own: bool = False,
    advice: str = _READ_AGAIN,
) -> int:
    """Store the write, if the item is at that version. Returns the item's new one.

    With `or_own`, any version will do that the same thread wrote.

    A write whose token is stored is being made again. It is dropped if it is the same, or if it
    was derived from its own result. Otherwise its code now gives another value, which replaces it.
    """
    [write] = memory._embedded([write])
    while True:
        with memory._current() as index:
            wanted, now = expected, index.find(write.namespace, write.key)
            if earlier := write.token and index.write_under(write.token):
                version, digest = earlier
                if digest in (None, digest_of(write)) or (expected or 0) >= version:
                    return 0 if write.deleted else version
                wanted = None if expected is None else version
            if wanted not in (None, now.version) and not (or_own and now.thread == write.thread):
                raise _conflict(write, now.thread if now.version else None, not now.version, advice)
            if write.deleted and not (now.version or write.token):
                return 0
            if version := memory._append(index, [write]):
                return 0 if write.deleted else version


def _conflict(
    write: MemoryWritten, author: str | None, is_gone: bool, advice: str
) -> MemoryConflict:
    change = "deleted" if is_gone else f"changed by thread {author!r}" if author else "changed"
    return MemoryConflict(
        f"The item {write.key!r:.80} of {tuple(write.namespace)!r:.120} was {change} since it was "
        f"read, so this write would lose that. Nothing was stored. {advice}",
        namespace=tuple(write.namespace),
        key=write.key,
    )


def purge_memory(memory: Memory) -> int:
    """Blank the writes that no longer count. Each keeps its position and its token."""
    if (ledger := memory._ledgers.reader(LEDGER)) is None:
        return 0
    upkeep = Upkeep(memory._threads)
    upkeep.threads.queue.audit()
    with memory._current() as index:
        end, held = index.position, index.versions()
    dead = {
        entry.position
        for entry in islice(ledger.outline().entries(), end)
        if type(entry.event) is MemoryWritten and entry.event.key and entry.position not in held
    }

    def without_dead(store: ReadStore, old: Commit) -> bytes | None:
        if dead.isdisjoint(range(old.position, old.last + 1)):
            return None
        events = enumerate(Unpacker(store).events(old.events), old.position)
        return to_json([_blank(event) if at in dead else event for at, event in events])

    if dead:
        with upkeep.edit() as edit:
            # Reading checks the hashes, so that no damage is chained anew as if it were sound.
            first, *_ = (
                c.position for c, _ in edit.threads.reader_of(ledger.row.id).read(min(dead))
            )
            edit.rechain(ledger.row.id, first, partial(without_dead, edit.store))
            edit.drop_memory_cache()
        upkeep.drop_memory_cache()
    return len(dead)


def _blank(event: Event) -> Event:
    return MemoryWritten(token=event.token) if isinstance(event, MemoryWritten) else event


def is_copy_wrong(memory: Memory) -> bool:
    """Whether the index's copy on disk would be believed, and has other items than the ledger."""
    copied, ledger = MemoryIndex(memory._copy), memory._ledgers.reader(LEDGER)
    if not (copied.position and ledger and _is_part_of(ledger, copied)):
        return False
    fresh = MemoryIndex()
    is_read = _read_on(ledger, fresh) and _read_on(ledger, copied)
    return is_read and fresh.hash == copied.hash and fresh.contents() != copied.contents()
