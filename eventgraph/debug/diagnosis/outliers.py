"""Calls that were far slower, or gave a model far more to read, than is usual for their name.

What is usual is known only beside other threads. So a thread alone gives its `Suspect`s, and its
`Norm` for each name, and `confirmed` later judges a suspect by the norms of the thread's peers.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.codec.wire import to_json
from eventgraph.core.large import size_text
from eventgraph.debug.diagnosis.activity import WAITS, ThreadActivity, WorkSpan
from eventgraph.debug.diagnosis.findings import Finding, Reporter, one_line, title_of
from eventgraph.debug.diagnosis.rules import Rank, Ranked, grouped
from eventgraph.debug.text import duration

SLOW_S = 0.5
SLOW_FACTOR = 10
"""A slow call takes at least that long, and so many times what is usual."""

_AROUND_CALLS_S = 2.0
"""The least for the time around a span's calls, which also holds commits and imports."""

LONE_SLOW_S = 3.0
_LONE_SHARE = 0.9
"""With nothing to compare it to, a slow call takes that long, and this share of its thread."""

_SHARE = 0.05
_STALL_S, _STALL_FACTOR = 2.0, 100
"""Among thousands of calls, some are ten times the median by chance. So a slow one also takes that
share of its thread's time, unless it stalled outright."""

GROWTH_TOKENS = 4000
GROWTH_FACTOR = 5
HUGE_BYTES = 100_000
"""A result of this size is too much for a prompt, however usual it is."""

_BYTES_PER_TOKEN = 4
_BULKY_BYTES = GROWTH_TOKENS * 2  # Even dense text takes that many.
_SUSPECTS_MAX = 20


class Norm(Struct, frozen=True, array_like=True, gc=False):
    """The medians of some calls of one name."""

    seconds: float | None
    work: int
    size: int


class Suspect(Struct, frozen=True, array_like=True):
    finding: Finding
    """The finding's summary does not yet say what is usual for such a call."""
    key: str
    measure: Norm
    others: Norm | None
    """The same measure, over the thread's other calls of this name."""
    stands_alone: bool
    """It is a finding even if there is nothing to compare it to."""
    share: float = 1.0


_Located = tuple[ThreadActivity, WorkSpan]


def norms_and_suspects(
    top: ThreadActivity, report: Reporter
) -> tuple[dict[str, Norm], list[Suspect]]:
    """A fork is no other thread's peer, so it needs norms only to judge suspects of its own."""
    spans = (span for activity in top.family() for span in activity.spans)
    if top.reader.row.parent and not any(
        span.size >= _BULKY_BYTES or (span.seconds or 0) >= SLOW_S for span in spans
    ):
        return {}, []
    ended = (
        (activity, span)
        for activity in top.family()
        for span in activity.spans
        if span.ended and span.kind not in WAITS
    )
    groups = {_key(g[0][1]): g for g in grouped(ended, lambda p: _likeness(p[1]))}
    norms = {key: _norm([span for _, span in group]) for key, group in groups.items()}
    return norms, [*_slow(top, report, groups), *_bulky(top, report, groups)]


def confirmed(suspect: Suspect, peers: Sequence[Norm]) -> Ranked | None:
    norms = [*peers, *filter(None, [suspect.others])]
    if suspect.finding.kind == "slow":
        return _confirmed_slow(suspect, [norm for norm in norms if norm.seconds is not None])
    size, usual = suspect.measure.size, median_low([n.size for n in norms]) if norms else None
    if usual is None or (size >= HUGE_BYTES and suspect.stands_alone):
        is_confirmed = suspect.stands_alone
    else:
        is_confirmed = size >= GROWTH_FACTOR * usual
    facts = {} if usual is None else {"usual_bytes": usual}
    return Ranked(Rank.TOKENS, _amended(suspect.finding, "", facts)) if is_confirmed else None


def _confirmed_slow(suspect: Suspect, norms: Sequence[Norm]) -> Ranked | None:
    if not norms:
        finding = _amended(suspect.finding, f", {suspect.share:.0%} of the run", {})
        return Ranked(Rank.SLOW, finding) if suspect.stands_alone else None
    seconds, usual = suspect.measure.seconds or 0, median_low([n.seconds or 0 for n in norms])
    expected = usual * max(suspect.measure.work / median_low([norm.work for norm in norms]), 1)
    has_stalled = seconds >= max(_STALL_S, _STALL_FACTOR * expected)
    if seconds < SLOW_FACTOR * expected or not (suspect.share >= _SHARE or has_stalled):
        return None
    remark = f", usually {duration(usual)}"
    return Ranked(Rank.SLOW, _amended(suspect.finding, remark, {"usual_seconds": usual}))


def _amended(finding: Finding, remark: str, facts: dict[str, Any]) -> Finding:
    summary = one_line(finding.summary + remark)
    return replace(finding, summary=summary, evidence=finding.evidence | facts)


def _key(span: WorkSpan) -> str:
    kind, _, command = _likeness(span)
    return f"{kind} {span.name}" + (f" {command:x}" if command else "")


def _likeness(span: WorkSpan) -> tuple[str, tuple[str, ...], int]:
    """Equal for calls that can be compared. A shell's are only so if their command is the same."""
    return span.kind, span.names, crc32(to_json(span.arguments)) if span.is_shell else 0


def _own_seconds(span: WorkSpan) -> float | None:
    """Its time, less that of the calls within it."""
    if span.seconds is None or not span.is_timed:
        return None
    return max(span.seconds - span.inner_seconds, 0.0)


def _work(span: WorkSpan) -> int:
    """What a model's time grows with. It reads some twenty times faster than it writes."""
    usage = span.usage
    return 20 + ((usage.output_tokens or 0) + (usage.input_tokens or 0) // 20 if usage else 0)


def _norm(spans: Sequence[WorkSpan]) -> Norm:
    if len(spans) == 1:
        return Norm(_own_seconds(spans[0]), _work(spans[0]), spans[0].size)
    times = [seconds for seconds in map(_own_seconds, spans) if seconds is not None]
    work, size = median_low(map(_work, spans)), median_low([span.size for span in spans])
    return Norm(median_low(times) if times else None, work, size)


def _others(group: Sequence[_Located], suspect: WorkSpan) -> Norm | None:
    return _norm([span for _, span in group if span is not suspect]) if len(group) > 1 else None


# Time.


def _slow(
    top: ThreadActivity, report: Reporter, groups: dict[str, list[_Located]]
) -> Iterator[Suspect]:
    def seconds_of(located: _Located) -> float:
        return _own_seconds(located[1]) or 0.0

    def for_its_work(located: _Located) -> float:
        return seconds_of(located) / _work(located[1])

    def is_long(located: _Located) -> bool:
        return seconds_of(located) >= (_AROUND_CALLS_S if located[1].inner_seconds else SLOW_S)

    long = (
        [each for each in group if (each[1].seconds or 0) >= SLOW_S and is_long(each)]
        for group in groups.values()
    )
    slowest = sorted((max(each, key=for_its_work) for each in long if each), key=seconds_of)
    for activity, span in reversed(slowest[-_SUSPECTS_MAX:]):
        seconds, key = seconds_of((activity, span)), _key(span)
        alike = [each for each in map(seconds_of, groups[key]) if each >= seconds / 2]
        share = min(sum(alike) / max(top.seconds, seconds), 1.0)
        summary = f"{title_of(span)} took {duration(seconds)}"
        finding = report.at_span("slow", summary, activity, span, seconds=seconds)
        has_company = len(groups) > 2  # A run that is one call spends all its time there.
        is_glaring = seconds >= LONE_SLOW_S and share >= _LONE_SHARE and has_company
        stands_alone = is_glaring and span.kind != "model"
        yield Suspect(finding, key, _norm([span]), _others(groups[key], span), stands_alone, share)


# Tokens.


class _Growth(NamedTuple):
    """What a model call read beyond the previous call of its conversation, and that one's reply."""

    before: WorkSpan | None
    call: WorkSpan
    tokens: int | None
    """None if the server did not report them."""


def _bulky(
    top: ThreadActivity, report: Reporter, groups: dict[str, list[_Located]]
) -> Iterator[Suspect]:
    found = [(activity, *each) for activity in top.family() for each in _culprits(activity)]
    found.sort(key=lambda each: -each[1].size)
    largest = [group[0] for group in grouped(found, lambda each: _key(each[1]))]
    for activity, span, growth, stands_out in largest[:_SUSPECTS_MAX]:
        verb = "wrote" if span.kind == "task" else "returned"
        summary = f"{title_of(span)} {verb} {size_text(span.size)}"
        evidence: dict[str, Any] = {"bytes": span.size, "read_by": growth.call.name}
        if growth.tokens is None:
            summary += ", for the model to read"
        else:
            before, after = _input_tokens(growth.before) or 0, _input_tokens(growth.call)
            evidence |= {"input_tokens_before": before, "input_tokens_after": after}
            start = f" from {before:,}" if before else ""
            summary += f", and the prompt grew{start} to {after:,} tokens"
        finding = report.at_span("tokens", summary, activity, span, **evidence)
        key = _key(span)
        yield Suspect(finding, key, _norm([span]), _others(groups[key], span), stands_out)


def _culprits(activity: ThreadActivity) -> Iterator[tuple[WorkSpan, _Growth, bool]]:
    """Each result that made a prompt leap, and whether that stands out in its conversation."""
    bulky = [s for s in activity.spans if s.size >= _BULKY_BYTES and s.ended and s.kind != "model"]
    if not bulky:
        return
    by_branch: defaultdict[WorkSpan | None, list[WorkSpan]] = defaultdict(list)
    for span in sorted(bulky, key=_end):
        for branch in (None, *(each for each in span.outwards() if each.send is not None)):
            by_branch[branch].append(span)
    calls = (span for span in activity.spans if span.kind == "model" and span.ended)
    for *earlier, last in grouped(calls, lambda span: (span.names, _branch(span))):
        # The last call may have failed for the very size of its prompt.
        conversation = [*(call for call in earlier if not call.error), last]
        results = by_branch[_branch(conversation[0])]
        growths = list(map(_growth, [None, *conversation], conversation))
        leap = _least_leap([each.tokens or 0 for each in growths])
        for growth in growths:
            since = bisect(results, growth.before.position if growth.before else 0, key=_end)
            until = bisect(results, growth.call.position, key=_end)
            if culprit := _culprit(results[since:until], growth):
                is_leap = growth.tokens is None or growth.tokens >= leap
                is_huge = culprit.size >= HUGE_BYTES
                yield culprit, growth, growth.before is not None and (is_leap or is_huge)


def _end(span: WorkSpan) -> int:
    return span.ended


def _least_leap(growths: Sequence[int]) -> int:
    """Far more than a conversation's usual growth or, if it has grown once, its first prompt."""
    return GROWTH_FACTOR * median_low(growths[1:]) if len(growths) > 2 else growths[0]


def _culprit(results: Sequence[WorkSpan], growth: _Growth) -> WorkSpan | None:
    """The largest of the results that can account for the growth. A call comes before a task."""
    if growth.tokens is None:  # Only a tool's result is known to have gone to the model.
        least = 3 * GROWTH_TOKENS * _BYTES_PER_TOKEN
        results = [span for span in results if span.kind == "tool" and span.size >= least]
    elif growth.tokens < GROWTH_TOKENS:
        return None
    fitting = (span for span in results if span.size >= (growth.tokens or 0))
    # A step that only hands on the result of one inside it ends later, and so loses a tie.
    return max(fitting, key=lambda span: (span.kind != "task", span.size), default=None)


def _branch(span: WorkSpan) -> WorkSpan | None:
    """The innermost Send that it runs in."""
    return next((each for each in span.outwards() if each.send is not None), None)


def _growth(before: WorkSpan | None, call: WorkSpan) -> _Growth:
    if (read := _input_tokens(call)) is None:
        return _Growth(before, call, None)
    known = before.usage.total_tokens if before and before.usage else 0
    return _Growth(before, call, None if known is None else read - known)


def _input_tokens(call: WorkSpan | None) -> int | None:
    return call.usage.input_tokens if call and call.usage else None
