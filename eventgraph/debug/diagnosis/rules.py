"""The findings that a thread shows by itself: errors, loops, cut replies, waits and limits.

Each rule gives one finding for all the like cases of one tool or node, at the first of them.
Findings are listed by their `Rank`, and within one in the order in which they happened.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import groupby
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.codec.wire import BORROWED, TAG, Wire, to_json
from eventgraph.core.errors import CorruptLog
from eventgraph.core.events import EffectCompleted
from eventgraph.core.large import LARGE_BYTES, readable
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.diagnosis.activity import INVALID, REFUSED, WAITS, ThreadActivity, WorkSpan
from eventgraph.debug.diagnosis.findings import VALUE_CHARS_MAX, Finding, Reporter, title_of
from eventgraph.debug.text import counted, duration

T = TypeVar("T")

WAIT_S = 3600
LIMIT_WAIT_S = 5
"""From when a wait is long: for a person or a worker, and for a shared limit."""

TOOL_REPEATS = 4
CALL_REPEATS = 8
"""How many equal calls in a row make a loop. Code has more good reasons to repeat than a model."""

_ROUNDS_AT_LIMIT = 4
_GROUPS_MAX = 20
"""The findings that one rule gives for one thread."""
_TEXT_CHARS_MAX = 4000
_SENDS_LISTED = 20
_CALLS = frozenset({"plain", "tool", "agent", "http"})
_BORROWED_JSON = to_json({TAG: BORROWED})[:-1]
_OUTPUT_CHARS = 600
_EXIT_STATUS = re.compile(r"\(Exit status (-?[1-9]\d*)\.\)\Z")
"""How the result of a workspace's shell ends, if its command failed."""
_YES_OR_NO = re.compile(r"\s*(git )?([ef]?grep|rg|pgrep|diff|cmp|test|\[\[?|which|command -v) ")
"""Commands whose status 1 is an answer, such as that nothing matches."""


class Rank(IntEnum):
    FATAL = 0
    LOOP = 1
    ERROR = 2
    TOKENS = 3
    CUT_OFF = 4
    SLOW = 5
    LIMIT = 6
    WAIT = 7
    MINOR = 8


class Ranked(Struct, frozen=True, array_like=True):
    rank: Rank
    finding: Finding


class OpenWait(Struct, frozen=True, array_like=True):
    """It is a finding once it is long. Its summary lacks how long that is."""

    since_us: int
    finding: Finding
    long_s: int = WAIT_S


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def settled_findings(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    """Those that neither other threads nor the passing of time can change."""
    yield from _errors(top, report)
    yield from _failed_last_command(top, report)
    for activity in top.family():
        loops = list(_loops(activity, report))
        yield from loops
        yield from _ending(activity, report, has_loop=bool(loops), is_top=activity is top)
    yield from _cut_replies(top, report)
    yield from _long_waits(top, report)
    yield from _limit_waits(top, report)


def _spans(
    top: ThreadActivity, wanted: Callable[[WorkSpan], object]
) -> list[tuple[ThreadActivity, WorkSpan]]:
    return [(each, span) for each in top.family() for span in each.spans if wanted(span)]


# Errors.


def _errors(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    failed = _spans(top, lambda span: span.error)
    if not failed:
        return
    homes = {span: activity for activity, span in failed}
    successes = _Successes(top, {each.names for _, span in failed for each in span.outwards()})
    ranked = [
        (rank, root)
        for activity, span in failed
        if not span.escaped and (rank := _rank_of(span, activity, top, successes)) is not None
        for root in _roots(span)
    ]
    ranked.sort(key=lambda pair: pair[0])
    groups = grouped(ranked, lambda pair: (pair[1].names, pair[1].error and pair[1].error.type))
    for group in groups[:_GROUPS_MAX]:
        rank, first = group[0]
        spans = [span for _, span in group]
        yield Ranked(rank, _error(report, homes[first], spans, rank))


class _Successes:
    """Where calls last went well: by name, and within each task by arguments too."""

    def __init__(self, top: ThreadActivity, names: Container[tuple[str, ...]]) -> None:
        """Only calls with those `names` can be asked about."""
        self._last: dict[Hashable, int] = {}
        for activity, span in _spans(top, lambda s: s.kind != "task" and s.ended and not s.error):
            self._last[activity, span.turn, span.kind] = span.position
            if span.names in names:
                self._last[activity, span.turn, span.names] = span.position
                self._last[self._call(span)] = span.position

    def has_later(self, activity: ThreadActivity, span: WorkSpan, key: Hashable) -> bool:
        return self._last.get((activity, span.turn, key), 0) > span.position

    def was_tried_again(self, span: WorkSpan) -> bool:
        """Whether its own code made it again with success, or did so with a step around it."""
        calls = (each for each in span.outwards() if each.kind != "task")
        return any(self._last.get(self._call(each), 0) > each.position for each in calls)

    @staticmethod
    def _call(span: WorkSpan) -> Hashable:
        return span.task, span.names, to_json(span.arguments), span.digests


def _rank_of(
    span: WorkSpan, activity: ThreadActivity, top: ThreadActivity, successes: _Successes
) -> Rank | None:
    """None for a failure that did no harm: it was tried again with success, or corrected."""
    assert span.error
    if span.is_skipped:
        return Rank.ERROR
    if span.kind == "task" or span.error.type == "InDoubt":
        is_current = activity is top and span.step > top.step and span.turn == top.turn
        return Rank.FATAL if is_current and top.status is not Status.ABANDONED else Rank.ERROR
    if successes.was_tried_again(span):
        return None
    if span.is_explained:
        return Rank.MINOR
    if span.error.type == INVALID:
        return None if successes.has_later(activity, span, "tool") else Rank.ERROR
    if span.kind == "tool" and not span.causes and successes.has_later(activity, span, span.names):
        return None if span.error.type == REFUSED and span.is_timed else Rank.ERROR
    return Rank.ERROR


def _roots(span: WorkSpan) -> Iterator[WorkSpan]:
    """The failures at the bottom of this one."""
    if causes := [cause for cause in span.causes if cause.error]:
        for cause in causes:
            yield from _roots(cause)
    else:
        yield span


def _error(
    report: Reporter, activity: ThreadActivity, spans: list[WorkSpan], rank: Rank
) -> Finding:
    first = spans[0]
    error = first.error
    assert error
    verb = {
        REFUSED: "failed",
        INVALID: "was called wrongly",
        "InDoubt": "is in doubt",
    }.get(error.type, f"raised {error.type}")
    evidence: dict[str, Any] = {
        "type": error.type,
        "message": error.message[:_TEXT_CHARS_MAX],
        "fatal": rank is Rank.FATAL,
        "count": len(spans),
    }
    extent = f" {len(spans)} times" if len(spans) > 1 else ""
    if first.kind != "tool" and (task := first.task).send is not None:
        wave = [each for each in activity.spans if _is_sibling(each, task)]
        sends = sorted({s.task.send or 0 for s in spans if _is_sibling(s.task, task)})
        evidence |= {"sends": sends[:_SENDS_LISTED], "of": len(wave)}
        extent = f", {len(sends)} of {len(wave)}"
    if skipped := sum(any(each.is_skipped for each in span.outwards()) for span in spans):
        evidence["skipped"] = skipped
        extent += " (skipped)" if skipped == len(spans) else f" ({skipped} skipped)"
    if (tries := max(span.tries for span in spans)) > 1:
        evidence["tries"] = tries
    if error.traceback:
        evidence["traceback"] = error.traceback[-2 * _TEXT_CHARS_MAX :]
    if rank is not Rank.FATAL:
        evidence |= _later_reply(activity, first)
    summary = f"{title_of(first)} {verb}{extent}" + (f": {error.message}" if error.message else "")
    return report.at_span("error", summary, activity, first, **evidence)


def _later_reply(activity: ThreadActivity, failed: WorkSpan) -> dict[str, str]:
    """The last reply of the turn that went on from a failure, which shows if the model noticed."""
    for span in reversed(activity.spans):
        if span.position <= failed.ended:
            break
        if span.kind == "model" and span.turn == failed.turn:
            has_text = span.result and isinstance(span.result, str)
            return {"last_reply": _glimpse(span.result)} if has_text else {}
    return {}


def _failed_last_command(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    """An agent's commands fail all the time as it works. Only the one that it ended on counts."""
    if top.status not in FINISHED or not (commands := _spans(top, lambda span: span.is_shell)):
        return
    activity, span = max(commands, key=lambda pair: (pair[1].began_us, pair[1].position))
    output = _whole_result(activity, span)
    if not (isinstance(output, str) and (ending := _EXIT_STATUS.search(output))):
        return
    status, output = int(ending[1]), output[: ending.start()].rstrip()
    match span.arguments:
        case {"args": [{"command": str(command)}]} if status == 1 and _is_yes_or_no(command):
            return
    summary = f"the last command of {span.name} exited with status {status}"
    evidence = {"type": "ExitStatus", "output": output[-_OUTPUT_CHARS:]}
    evidence |= _later_reply(activity, span)
    yield Ranked(Rank.ERROR, report.at_span("error", summary, activity, span, **evidence))


def _is_yes_or_no(command: str) -> bool:
    """Judged by the last program in it. Quoted text may hold a `|`, so that is left out."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "''", command.strip())
    return bool(_YES_OR_NO.match(re.split(r"&&|[|;\n]", unquoted)[-1] + " "))


def _whole_result(activity: ThreadActivity, span: WorkSpan) -> Wire:
    if span.size >= LARGE_BYTES and span.ended:
        with suppress(CorruptLog):  # `verify` reports it.
            reader = activity.reader.outline(whole="effect_completed")
            if isinstance(end := next(reader.entries(span.ended - 1)).event, EffectCompleted):
                return end.result
    return span.result


def _is_sibling(span: WorkSpan, task: WorkSpan) -> bool:
    is_sent = span.send is not None and span.step == task.step
    return is_sent and span.parent is task.parent and span.names == task.names


# How a thread ended.


def _ending(
    activity: ThreadActivity, report: Reporter, *, has_loop: bool, is_top: bool
) -> Iterator[Ranked]:
    rank, who = Rank.FATAL if is_top else Rank.ERROR, "".join(f"{n} > " for n in activity.names)
    released, ending, status = activity.released, activity.ending, activity.status

    def error(node: str, text: str, **evidence: Any) -> Ranked:
        summary = f"{who}{node} {text}"
        return Ranked(rank, report.at_end("error", summary, activity, [node], **evidence))

    if activity.damage:
        yield error("log", f"cannot be read: {activity.damage}", type="CorruptLog")
    elif status is Status.FAILED and released and (fault := released.error):
        if not any(s.kind == "task" and s.error and s.step > activity.step for s in activity.spans):
            facts = {"type": fault.type, "traceback": fault.traceback[-2 * _TEXT_CHARS_MAX :]}
            yield error(released.node or activity.graph, f"failed with {fault}", **facts)
    elif status is Status.FAILURE_EXIT and ending:
        text = f"ended the run as a failure: {ending.code}"
        yield error(ending.node or activity.graph, text, type=status.value, code=ending.code)
    elif status is Status.BARRIER_STALLED and ending:
        for stall in ending.stalls[:_GROUPS_MAX]:
            text = f"never ran: it waits for {', '.join(stall.missing)}"
            yield error(stall.node, text, type=status.value, missing=stall.missing)
    elif status is Status.STEP_LIMIT and not has_loop:
        yield from _loop_until_limit(activity, report)
    elif status is Status.BUDGET_EXHAUSTED and (calls := _calls_of(activity, "model")):
        summary = f"{calls[-1].name} used up the budget, in {counted(len(calls), 'call')}"
        finding = report.at_span("limit", summary, activity, calls[-1], calls=len(calls))
        yield Ranked(Rank.LIMIT, finding)


def crash(top: ThreadActivity, report: Reporter) -> Finding | None:
    """The finding to give if the runner of this thread turns out to be dead."""
    if top.status is not Status.RUNNING or top.damage:
        return None
    unended = _spans(top, lambda span: not span.ended and span.kind not in WAITS)
    if not unended:
        summary = f"{top.graph} was cut off between steps: its process ended"
        return report.at_end("error", summary, top, [top.graph], type="crashed")
    activity, span = max(reversed(unended), key=lambda pair: pair[1].kind != "task")
    summary = f"{title_of(span)} was cut off: its process ended"
    return report.at_span("error", summary, activity, span, type="crashed")


def _calls_of(activity: ThreadActivity, kind: str) -> list[WorkSpan]:
    return [span for span in activity.spans if span.kind == kind and span.turn == activity.turn]


# Loops.


def _loops(activity: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    stuck = [each for repeats in _stretches_without_news(activity) for each in _stuck(repeats)]
    for group in grouped(stuck, lambda calls: calls[0].names)[:_GROUPS_MAX]:
        longest = max(group, key=len)
        stuck_on = _arguments_key(longest[0])  # An answer may have parted one loop in two.
        calls = [call for each in group if _arguments_key(each[0]) == stuck_on for call in each]
        first, last = calls[0], calls[-1]
        outcome = "error" if last.error else "result"
        summary = f"{first.name} x{len(calls)}, with the same arguments and {outcome}"
        evidence: dict[str, Any] = {"count": len(calls)}
        if last.error:
            summary += f": {last.error}"
        elif last.result is not None:
            evidence["result"] = _glimpse(last.result)
        yield Ranked(Rank.LOOP, report.at_span("loop", summary, activity, first, **evidence))


def _stretches_without_news(activity: ThreadActivity) -> Iterator[list[list[WorkSpan]]]:
    """The calls that repeat between one piece of news and the next, with the equal ones together.

    News is a call, a reply or an answer that the turn has not had before, or a sleep. A call that
    at last gives another result was a poll, and its stretch is dropped.
    """
    watched = [span for span in activity.spans if span.outcome or _is_sleep(span)]
    if len(watched) < TOOL_REPEATS:
        return
    for _, spans in groupby(watched, lambda span: span.turn):
        latest: dict[Hashable, WorkSpan] = {}
        repeats: dict[tuple[Hashable, int], list[WorkSpan]] = {}
        for span in spans:
            call = span.names, _arguments_key(span)
            earlier, latest[call, span.outcome] = latest.get((call, span.outcome)), span
            if earlier is None or _is_sleep(span):
                if repeats and all(call != repeated for repeated, _ in repeats):
                    yield list(repeats.values())
                repeats = {}
                stretch_began = span.position
            elif span.kind in _CALLS and _follows(span, earlier):
                first = [earlier] if earlier.position >= stretch_began else []
                repeats.setdefault((call, span.outcome), first).append(span)
        yield list(repeats.values())


def _is_sleep(span: WorkSpan) -> bool:
    return span.kind == "sleep"


def _arguments_key(span: WorkSpan) -> Hashable:
    if span.kind == "question":  # Each approval has its own id, and only the answer can be news.
        return None
    text = to_json(span.arguments)
    return span.position if _BORROWED_JSON in text else (text, span.digests)


def _follows(span: WorkSpan, earlier: WorkSpan) -> bool:
    """Whether it repeats `earlier`, and is no further try of it or a parallel task's own call."""
    if span.tries > 1:
        return False
    if span.task is earlier.task:
        return span.parent is earlier.parent  # Else it only serves two different steps.
    if span.kind != "tool" and not (span.arguments and any(span.arguments.values())):
        return False  # A node's call with no arguments may depend on anything.
    return span.step != earlier.step or (
        span.task.parent is not None
        and span.task.parent is earlier.task.parent
        and span.task.position > earlier.task.ended
    )


def _stuck(repeats: list[list[WorkSpan]]) -> Iterator[list[WorkSpan]]:
    for calls in repeats:
        if calls[0].kind == "tool":
            if len(calls) >= TOOL_REPEATS:
                yield calls
        elif len(calls) >= CALL_REPEATS and _says_something(calls[0]):
            yield calls


def _says_something(call: WorkSpan) -> bool:
    """A call that gives nothing, such as a heartbeat, is made for its effect."""
    return call.error is not None or call.result is not None or call.size >= LARGE_BYTES


def _loop_until_limit(activity: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    """Steps that went round until the limit, even if each round differed a little."""
    tools = _calls_of(activity, "tool")
    rounds = tools or [span for span in _calls_of(activity, "task") if span.send is None]
    counts = Counter(span.names for span in rounds)
    if not counts or (most := max(counts.values())) < _ROUNDS_AT_LIMIT:
        return
    cycle = [names for names, count in counts.items() if count >= most - 1]
    first = next(span for span in rounds if span.names in cycle)
    shown = ", ".join(" > ".join(names) for names in cycle)
    summary = f"{shown} x{most}, until the step limit"
    yield Ranked(Rank.LOOP, report.at_span("loop", summary, activity, first, count=most))


# Cut replies, and waits.


def _cut_replies(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    cut = _spans(top, lambda span: span.cut_off)
    if not cut:
        return
    last_calls = {span.task: span for _, span in _spans(top, lambda span: span.kind == "model")}
    for group in grouped(cut, lambda pair: pair[1].names)[:_GROUPS_MAX]:
        activity, span = group[0]
        why = {"length": " at the token limit", "refusal": " by a refusal"}.get(span.cut_off, "")
        evidence: dict[str, Any] = {"stop_reason": span.cut_off, "count": len(group)}
        if span.usage and span.usage.output_tokens:
            evidence["output_tokens"] = span.usage.output_tokens
        if isinstance(span.result, str) and span.result:
            evidence["ends_with"] = span.result[-80:]
        summary = f"the reply of {title_of(span)} was cut off{why}"
        was_asked_again = all(not last_calls[each.task].cut_off for _, each in group)
        rank = Rank.MINOR if was_asked_again else Rank.CUT_OFF
        yield Ranked(rank, report.at_span("cut_off", summary, activity, span, **evidence))


def _long_waits(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    def is_long(span: WorkSpan) -> bool:
        if span.kind != "question" or span.seconds is None:
            return False
        return span.seconds >= WAIT_S or span.deadline_us is not None

    for group in grouped(_spans(top, is_long), lambda pair: _asker(pair[1]))[:_GROUPS_MAX]:
        activity, span = max(group, key=lambda pair: pair[1].seconds or 0)
        outcome = "an answer" if span.deadline_us is None else "an answer that never came"
        summary = f"{_asker(span)} waited {duration(span.seconds or 0)} for {outcome}"
        finding = _wait(report, activity, span, summary, seconds=span.seconds, count=len(group))
        yield Ranked(Rank.WAIT, finding)


def _limit_waits(top: ThreadActivity, report: Reporter) -> Iterator[Ranked]:
    ended = _spans(top, lambda span: span.kind == "limit" and span.seconds)
    for group in grouped(ended, lambda pair: _limits_of(pair[1]))[:_GROUPS_MAX]:
        if (seconds := sum(span.seconds or 0 for _, span in group)) >= LIMIT_WAIT_S:
            activity, span = max(group, key=lambda pair: pair[1].seconds or 0)
            summary = f"{span.name} waited {duration(span.seconds or 0)} for {_limits_of(span)}"
            if len(group) > 1:
                summary += f", and {len(group)} calls {duration(seconds)} in all"
            evidence = {"limits": span.arguments, "seconds": seconds, "count": len(group)}
            yield Ranked(Rank.WAIT, report.at_span("wait", summary, activity, span, **evidence))


def _limits_of(span: WorkSpan) -> str:
    return f"the limit {' and '.join(map(str, span.arguments or ()))}"


def open_waits(top: ThreadActivity, report: Reporter) -> Iterator[OpenWait]:
    """The oldest open question, and a wait for a worker or for a shared limit."""
    if top.status is Status.SUBMITTED:
        summary = f"{top.graph} is waiting for a worker"
        yield OpenWait(top.time_us, report.at_end("wait", summary, top, [top.graph]))
    if top.status not in (Status.INTERRUPTED, Status.SLEEPING, Status.RUNNING):
        return
    for activity, span in _spans(top, lambda span: span.kind == "limit" and not span.ended)[:1]:
        summary = f"{span.name} is waiting for {_limits_of(span)}"
        finding = report.at_span("wait", summary, activity, span, limits=span.arguments)
        yield OpenWait(span.began_us, finding, LIMIT_WAIT_S)
    waits = _spans(top, lambda span: span.kind in ("question", "sleep") and not span.ended)
    if asked := [pair for pair in waits if pair[1].kind == "question"]:
        activity, span = min(asked, key=lambda pair: pair[1].began_us)
        summary = f"{_asker(span)} is waiting for an answer"
        yield OpenWait(span.began_us, _wait(report, activity, span, summary))
    elif timed := [pair for pair in waits if pair[1].deadline_us]:  # Mail need never come.
        activity, span = min(timed, key=lambda pair: pair[1].deadline_us or 0)
        summary = f"{span.name} has slept enough, and is waiting for a worker"
        yield OpenWait(span.deadline_us or 0, report.at_span("wait", summary, activity, span))


def _wait(
    report: Reporter, activity: ThreadActivity, span: WorkSpan, summary: str, **evidence: Any
) -> Finding:
    question = _glimpse(span.arguments)
    finding = report.at_span("wait", summary, activity, span, question=question, **evidence)
    return replace(finding, name=_asker(span))


def _asker(span: WorkSpan) -> str:
    """An approval goes by its tool."""
    match span.arguments:
        case {"tool": str(tool), "arguments": _}:
            return " > ".join([*span.names[:-1], tool])
    return span.name


def _glimpse(value: Wire) -> str:
    return glimpse(readable(value), VALUE_CHARS_MAX)
