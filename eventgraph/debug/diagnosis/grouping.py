"""`triage`: every thread under its first finding, and what sets each group apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple, get_args

from msgspec import Struct

from eventgraph.core.errors import suggest
from eventgraph.core.quoting import command_for
from eventgraph.core.showing import bounded
from eventgraph.debug.diagnosis.assessing import Assessment, Trait, caching_assessor
from eventgraph.debug.diagnosis.findings import Finding, FindingKind, one_line
from eventgraph.debug.exports import Source, opened
from eventgraph.debug.files import OnProgress
from eventgraph.log.log import Log
from eventgraph.log.views import to_time

_EXAMPLES = 3
_THREADS_SAMPLED = 200
_CONTRASTS_MAX = 3
_COMPARED_MAX = 1000
"""So many threads of a group, evenly spread, are compared with as many sound ones."""
_SHARE_MIN, _LEAD_MIN = 0.6, 0.5
"""A trait sets a group apart if that share of it has the trait, and so much more than the rest."""
_CHANCE_MAX = 0.02
"""And if sound threads, picked at random, would hardly all have it."""


@bounded
class Contrast(Struct, frozen=True):
    """Something that most threads of a group have, and few sound ones."""

    trait: str
    share: float
    sound_share: float


@bounded
class FindingGroup(Struct, frozen=True, kw_only=True):
    """The threads of one graph whose first findings are alike."""

    kind: FindingKind
    summary: str
    """The summary of the latest thread's finding."""
    name: str
    graph: str
    count: int
    examples: list[str]
    """The latest threads."""
    began: datetime
    latest: datetime
    """When the first and the last of the threads were last active."""
    sound: int
    """How many threads of the graph have no finding."""
    apart: list[Contrast]
    command: str
    threads: list[str]
    """All of them, the latest first."""


class _GroupMember(NamedTuple):
    assessed: Assessment
    finding: Finding


def triage(
    log: Source, *, graph: str | None = None, cache: bool = True, progress: OnProgress | None = None
) -> list[FindingGroup]:
    """The threads that have findings, in groups: the largest first, and then the gravest.

    A subagent's findings count for its parent. What is learnt of each thread is kept in a file
    beside the log, where there can be one. Without `cache`, the same groups take longer.
    """
    groups: defaultdict[tuple[object, ...], list[_GroupMember]] = defaultdict(list)
    sound: defaultdict[str, list[Assessment]] = defaultdict(list)
    with opened(log) as source, caching_assessor(source, cached=cache) as assessor:
        for each in assessor.assess_all(progress):
            if each.is_delegated or graph not in (None, each.graph):
                continue
            if findings := assessor.findings(each):
                groups[group_key(each.graph, findings[0])].append(_GroupMember(each, findings[0]))
            else:
                sound[each.graph].append(each)
    backgrounds = {name: _Traits(sound[name]) for name in {str(key[0]) for key in groups}}
    found = (_group(members, backgrounds[str(key[0])]) for key, members in groups.items())
    kinds = get_args(FindingKind)
    return sorted(found, key=lambda group: (-group.count, kinds.index(group.kind), group.began))


def about_unknown_graph(log: Log, graph: str) -> str:
    """What to say if no thread is of that graph, so that a typo does not pass for a sound one."""
    if log.threads(graph=graph, limit=1):
        return ""
    hint = suggest(graph, {info.graph for info in log.threads(limit=_THREADS_SAMPLED)})
    return f"No thread is of a graph named {graph!r}. {hint}"


def group_key(graph: str, first: Finding) -> tuple[object, ...]:
    """Equal for the threads of one group, given the first finding of each."""
    return graph, first.kind, first.name, first.evidence.get("type")


def _group(members: list[_GroupMember], sound: "_Traits") -> FindingGroup:
    members.sort(key=lambda member: member.assessed.time_us, reverse=True)
    (latest, finding), threads = members[0], [each.thread for each, _ in members]
    contrasts = _Traits([each for each, _ in members]).beside(sound)
    return FindingGroup(
        kind=finding.kind,
        summary=finding.summary,
        name=finding.name,
        graph=latest.graph,
        count=len(members),
        examples=threads[:_EXAMPLES],
        began=to_time(members[-1].assessed.time_us),
        latest=to_time(latest.time_us),
        sound=sound.total,
        apart=sorted(contrasts, key=lambda each: each.sound_share - each.share)[:_CONTRASTS_MAX],
        command=command_for("why", latest.thread),
        threads=threads,
    )


class _Traits:
    """The traits of some threads, counted."""

    def __init__(self, threads: Sequence[Assessment]) -> None:
        self.total = len(threads)
        sample = threads[:: len(threads) // _COMPARED_MAX + 1]
        self._size = len(sample)
        self._counts = Counter[tuple[str, Trait]]()
        self._numbers: defaultdict[str, list[float]] = defaultdict(list)
        for thread in sample:
            self._counts.update((traits := thread.traits()).items())
            for name, value in traits.items():
                if isinstance(value, int | float) and not isinstance(value, bool):
                    self._numbers[name].append(value)

    def beside(self, sound: "_Traits") -> Iterator[Contrast]:
        if self._size < 2 or not sound._size:
            return
        named = set()
        for (name, value), count in self._counts.items():
            if self._is_telling(count, others := sound._counts[name, value], sound):
                named.add(name)
                text = (
                    name if value is True else f"{name} = {json.dumps(value, ensure_ascii=False)}"
                )
                yield self._contrast(text, count, others, sound)
        for name, values in self._numbers.items():
            if name not in named and len(values) > 2 and (theirs := sound._numbers.get(name)):
                low, high = min(values), max(values)
                above = sum(each >= low for each in theirs), f"{name} >= {low}"
                below = sum(each <= high for each in theirs), f"{name} <= {high}"
                others, text = min(above, below)
                # The bound was chosen to fit one of the threads, so that one proves nothing.
                if self._is_telling(len(values), others, sound, fitted=1):
                    yield self._contrast(text, len(values), others, sound)

    def _is_telling(self, count: int, others: int, sound: "_Traits", fitted: int = 0) -> bool:
        share = count / self._size
        if share < _SHARE_MIN or share - others / sound._size < _LEAD_MIN:
            return False
        return ((others + 0.5) / (sound._size + 1)) ** (count - fitted) <= _CHANCE_MAX

    def _contrast(self, text: str, count: int, others: int, sound: "_Traits") -> Contrast:
        return Contrast(one_line(text), count / self._size, others / sound._size)
