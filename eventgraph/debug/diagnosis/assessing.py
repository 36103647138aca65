"""A thread's findings: what it shows by itself, judged beside its peers and the clock.

An `Assessment` depends on nothing but the thread's events, so it can be cached under the hash of
the last commit. What may change without a commit is decided each time, in `Assessor.findings`:
whether the runner is alive, how long a wait has become, and what is usual in other threads.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from itertools import islice, zip_longest
from typing import Any, TypeAlias
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.codec.wire import TAG, Wire
from eventgraph.core.errors import CorruptLog, StorageError, ThreadBusy, UnknownThread
from eventgraph.core.quoting import command_for
from eventgraph.core.status import Status
from eventgraph.debug.diagnosis.activity import (
    RelatedActivities,
    ThreadActivity,
    WorkSpan,
    activity_of,
)
from eventgraph.debug.diagnosis.findings import Finding, Reporter, one_line
from eventgraph.debug.diagnosis.outliers import Norm, Suspect, confirmed, norms_and_suspects
from eventgraph.debug.diagnosis.rules import (
    OpenWait,
    Rank,
    Ranked,
    crash,
    open_waits,
    settled_findings,
)
from eventgraph.debug.exports import Source, opened
from eventgraph.debug.files import Meter, OnProgress
from eventgraph.debug.text import duration
from eventgraph.graph.builder import Graph
from eventgraph.log.access import listing_of, read_thread, readers_of, upkeep_of
from eventgraph.log.fork_points import ForkPoints
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.store import Listing, Query, ThreadCache
from eventgraph.log.views import LATEST, now_us

Trait: TypeAlias = str | int | float | bool | None
_ReadActivity: TypeAlias = Callable[[ThreadReader, Callable[[], object] | None], ThreadActivity]

PEERS_MAX = 128
PEER_EVENTS_MAX = 40_000
"""How many threads of a graph say what is usual for it, and how many events they have in all."""

_PEER_PERIODS = 8
_LAYOUT = b"5"
"""Change it whenever an assessment or a rule changes, and cached ones are passed over."""
_BATCH_THREADS = 2000
_RECENT_THREADS = 1000
_TRAITS_MAX = 48
_TRAIT_CHARS_MAX = 40
_TRAIT_DEPTH_MAX = 3
_WORDS_MAX = 16
_WORD = re.compile(r"[^\W\d_]{4,20}")


class Assessment(Struct, frozen=True, array_like=True):
    """All that `why`, `triage` and the thread list need of one thread."""

    thread: str
    graph: str
    is_delegated: bool
    time_us: int
    seconds: float
    """How long it has run, without its pauses."""
    tools: list[str]
    settled: list[Ranked]
    suspects: list[Suspect]
    waits: list[OpenWait]
    crash: Finding | None
    stored_norms: msgspec.Raw
    stored_traits: msgspec.Raw
    """These two are decoded on use, which most threads never have."""

    def norms(self) -> dict[str, Norm]:
        return _decode_norms(self.stored_norms)

    def traits(self) -> dict[str, Trait]:
        """What it was given, what it ran on, and what it called."""
        return _decode_traits(self.stored_traits)


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Assessment).decode
_decode_norms = msgspec.json.Decoder(dict[str, Norm]).decode
_decode_traits = msgspec.json.Decoder(dict[str, Trait]).decode


def why(
    log: Source, thread: str, *, graph: Graph | None = None, context: Any = None
) -> list[Finding]:
    """What went wrong in a thread and its subagents, the gravest first. Nothing for a sound one.

    `log` is a `Log`, or the path of a log or an export. No model is called, and nothing written.
    With `graph`, what `find_cause` proves by experiment comes first. That may call a model.
    """
    with opened(log) as source:
        assessor = Assessor(source)
        findings = assessor.findings(assessor.assess(read_thread(source, thread).row.id))
        if graph is None:
            return findings
        from eventgraph.debug.causes.findings import with_causes  # It brings replay's machinery.
        from eventgraph.debug.causes.investigating import find_cause

        return with_causes(findings, find_cause(graph, source, thread, context=context))


class Assessor:
    """Assesses threads of one log. It learns what is usual once, so make one for each job.

    With `cached`, it keeps its assessments beside the log, if it can. Then `close` it.
    `pace` is called before each commit is read, and may wait, to let other work go first.
    """

    def __init__(
        self, log: Log, *, cached: bool = False, pace: Callable[[], object] | None = None
    ) -> None:
        self._log, self._pace = log, pace
        self._norms: dict[str, dict[str, list[tuple[str, Norm]]]] = {}
        """By graph and by name: each peer, with its norm."""
        self._recent: OrderedDict[tuple[int, bytes], Assessment] = OrderedDict()
        """By thread and last hash. So one that is listed and is also a peer is read once."""
        # It is opened before any thread is read, so that a deletion meanwhile takes it away.
        self._cache = self._open_cache() if cached else None

    def assess(self, thread: int, read: _ReadActivity = activity_of) -> Assessment:
        while True:
            with suppress(ThreadBusy):  # It was redacted meanwhile.
                return _assessment(read(readers_of(self._log).reader_of(thread), self._pace))

    def assess_named(self, threads: Iterable[str]) -> dict[str, Assessment]:
        """Those that are deleted meanwhile, or too damaged to open, are left out."""
        heads = {}
        for name in threads:
            with suppress(UnknownThread, CorruptLog):
                reader = read_thread(self._log, name)
                heads[reader.row.id] = _last_hash(reader)
        return {each.thread: each for each in self._assess_each(heads, activity_of)}

    def assess_all(self, progress: OnProgress | None = None) -> Iterator[Assessment]:
        """Each is followed by its forks, in the order in which they branch off."""
        stored = sorted(upkeep_of(self._log).store.heads(), key=lambda head: head.base)
        heads = [head for head in ForkPoints(stored, copy).order if not head.deleted]
        meter, read = Meter(len(heads), progress), RelatedActivities().of
        for start in range(0, len(heads), _BATCH_THREADS):
            batch = heads[start : start + _BATCH_THREADS]
            yield from meter.over(self._assess_each({head.id: head.hash for head in batch}, read))

    def findings(self, assessed: Assessment) -> list[Finding]:
        ranked = list(assessed.settled)
        if assessed.crash and self._has_crashed(assessed.thread):
            command = command_for("recover", "GRAPH", assessed.thread)
            ranked.append(Ranked(Rank.FATAL, replace(assessed.crash, command=command)))
        for suspect in assessed.suspects:
            peers = self._usual(assessed).get(suspect.key, ())
            norms = [norm for thread, norm in peers if thread != assessed.thread]
            ranked += filter(None, [confirmed(suspect, norms)])
        ranked += filter(None, map(_if_long, assessed.waits))
        return [each.finding for each in sorted(ranked, key=lambda each: each.rank)]

    def forget_norms(self) -> None:
        """Learn anew what is usual, for a log that may have grown."""
        self._norms = {}

    def close(self) -> None:
        if self._cache:
            self._cache.close()
        self._cache = None

    def _has_crashed(self, thread: str) -> bool:
        with suppress(UnknownThread, ThreadBusy, CorruptLog):
            return read_thread(self._log, thread).outline().fold_with_status()[1] is Status.CRASHED
        return False

    def _usual(self, assessed: Assessment) -> Mapping[str, Sequence[tuple[str, Norm]]]:
        """The norms in the sample of its graph's threads, among which it may be itself."""
        if (graph := assessed.graph) not in self._norms:
            usual = self._norms[graph] = {}
            sample = list(_peers(self._log, graph))
            others = self.assess_named(name for name in sample if name != assessed.thread)
            for peer in [*others.values(), *[assessed] * (assessed.thread in sample)]:
                for key, norm in peer.norms().items():
                    usual.setdefault(key, []).append((peer.thread, norm))
        return self._norms[graph]

    # The cache. Each entry begins with a checksum over the thread's last hash and the rest.

    def _assess_each(self, heads: Mapping[int, bytes], read: _ReadActivity) -> Iterator[Assessment]:
        stored, new = self._read_cache(list(heads)), {}
        for thread, last_hash in heads.items():
            entry = stored.get(thread, b"")
            if entry[:4] == _checksum(last_hash, body := entry[4:]):
                yield _decode(body)
                continue
            with suppress(UnknownThread, CorruptLog):
                yield (assessed := self._assess_once(thread, last_hash, read))
                if self._cache and _is_lasting(assessed):
                    new[thread] = _checksum(last_hash, body := _encode(assessed)) + body
        if self._cache and new:
            with suppress(StorageError):
                self._cache.write(new)

    def _assess_once(self, thread: int, last_hash: bytes, read: _ReadActivity) -> Assessment:
        assessed = self._recent.pop((thread, last_hash), None) or self.assess(thread, read)
        if _is_lasting(assessed):
            self._recent[thread, last_hash] = assessed
        if len(self._recent) > _RECENT_THREADS:
            self._recent.popitem(last=False)
        return assessed

    def _open_cache(self) -> ThreadCache | None:
        housekeeping = upkeep_of(self._log).housekeeping
        with suppress(StorageError):  # There can be none, or its folder is read-only.
            return housekeeping.open_cache()
        return None

    def _read_cache(self, threads: Sequence[int]) -> Mapping[int, bytes]:
        with suppress(StorageError):
            return self._cache.read(threads) if self._cache else {}
        return {}


def caching_assessor(log: Log, *, cached: bool = True) -> closing[Assessor]:
    return closing(Assessor(log, cached=cached))


def _checksum(last_hash: bytes, body: bytes) -> bytes:
    return crc32(body, crc32(_LAYOUT + last_hash)).to_bytes(4)


def _last_hash(reader: ThreadReader) -> bytes:
    commit = reader.commit_at(LATEST)
    return commit.hash if commit else b""


def _is_lasting(assessed: Assessment) -> bool:
    """With no commit of the thread, damage may be mended, and a running one's subagents go on."""
    is_running = assessed.crash is not None
    types = (each.finding.evidence.get("type") for each in assessed.settled)
    return not is_running and "CorruptLog" not in types


def _if_long(wait: OpenWait) -> Ranked | None:
    if (seconds := (now_us() - wait.since_us) // 10**6) < wait.long_s:
        return None
    finding = replace(
        wait.finding,
        summary=one_line(f"{wait.finding.summary}, for {duration(seconds)} now"),
        evidence=wait.finding.evidence | {"seconds": seconds},
        command=command_for("show", wait.finding.thread),
    )
    return Ranked(Rank.WAIT, finding)


def _peers(log: Log, graph: str) -> Iterator[str]:
    """A bounded sample of the graph's threads, spread over the time in which it has run.

    Forks are left out, since they repeat their sources' calls.
    """

    def some(count: int, *, before_us: int | None = None, oldest: bool = False) -> list[Listing]:
        query = Query(graph=graph, before_us=before_us, oldest_first=oldest)
        return list(islice(listing_of(log).listings(query), count))

    listing_of(log).restore_summaries()
    if len(sample := some(PEERS_MAX + 1)) > PEERS_MAX:
        first, last = some(1, oldest=True)[0].summary.time_us, sample[0].summary.time_us
        ends = (last + 1 - (last - first) * n // _PEER_PERIODS for n in range(_PEER_PERIODS))
        periods = [some(PEERS_MAX // _PEER_PERIODS, before_us=end) for end in ends]
        sample = [each for row in zip_longest(*periods) for each in row if each]
    room = PEER_EVENTS_MAX
    for name, events in {each.name: each.last for each in sample if not each.parent}.items():
        if events <= room:
            room -= events
            yield name


def _assessment(activity: ThreadActivity) -> Assessment:
    report = Reporter(activity)
    norms, suspects = norms_and_suspects(activity, report)
    calls = [
        span
        for each in activity.family()
        for span in each.spans
        if span.kind == "tool" or (each.is_workflow and span.kind == "plain")
    ]
    return Assessment(
        thread=activity.reader.name,
        graph=activity.graph,
        is_delegated=activity.reader.row.caller is not None,
        time_us=activity.time_us,
        seconds=activity.seconds,
        tools=list(dict.fromkeys(span.names[-1] for span in calls)),
        settled=list(settled_findings(activity, report)),
        suspects=suspects,
        waits=list(open_waits(activity, report)),
        crash=crash(activity, report),
        stored_norms=msgspec.Raw(_encode(norms)),
        stored_traits=msgspec.Raw(_encode(dict(islice(_traits(activity, calls), _TRAITS_MAX)))),
    )


# Traits.


def _traits(activity: ThreadActivity, calls: Sequence[WorkSpan]) -> Iterator[tuple[str, Trait]]:
    yield "graph version", activity.version[:8]
    for model in sorted(activity.models):
        yield f"uses the model {model}", True
    for write in activity.input:
        yield from islice(_leaves(f"input {write.channel}", write.value), _TRAITS_MAX // 2)
    for name, span in {span.name: span for span in calls}.items():
        yield f"calls {name}", True
        match span.arguments:
            case {"args": [dict(arguments)]} if span.kind == "tool":
                yield from _leaves(f"argument {name}", arguments, depth=_TRAIT_DEPTH_MAX - 1)


def _leaves(path: str, value: Wire, depth: int = 0) -> Iterator[tuple[str, Trait]]:
    """The scalars in a value, the words of its texts, and the lengths of its lists."""
    if isinstance(value, dict):
        if "role" in value and "content" in value:  # A message.
            yield from _leaves(path, value["content"], _TRAIT_DEPTH_MAX)
        elif depth < _TRAIT_DEPTH_MAX and TAG not in value:
            for key, item in value.items():
                yield from _leaves(f"{path}.{key[:_TRAIT_CHARS_MAX]}", item, depth + 1)
    elif isinstance(value, list):
        yield f"length of {path}", len(value)
        if value and isinstance(value[-1], dict) and "role" in value[-1]:
            yield from _leaves(path, value[-1], depth)
    elif isinstance(value, str) and (" " in value or len(value) > _TRAIT_CHARS_MAX):
        for word in _WORD.findall(value[: 20 * _WORDS_MAX].lower())[:_WORDS_MAX]:
            yield f'{path} has "{word}"', True
    else:
        yield path, value
