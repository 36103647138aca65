"""Diff: two values, two places in one thread, or two threads from where they part.

`differences` finds the smallest parts in which two plain values differ, and everything else here
stands on it. `difference_lines` words them for people, with changed text shown word by word.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import dropwhile, groupby, islice, zip_longest
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from eventgraph.core.alignment import unequal_long_runs, unequal_runs
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.events import TOP, StepCommitted
from eventgraph.core.showing import bounded
from eventgraph.debug.blaming import SOURCES, ChannelWrite, Source, channel_writes
from eventgraph.debug.file_diffs import FileDiff, diff_files
from eventgraph.debug.text import preview, safe_line
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import EffectRecord, ThreadReader
from eventgraph.log.views import ThreadState
from eventgraph.log.workflows import WorkflowStep

Path = tuple[Any, ...]

_WORDS_ALIGNED_MAX = 5000
_CONTEXT_CHARS = 40
_VALUE_CHARS_MAX = 400


@bounded
class Difference(Struct, frozen=True):
    """One place where two values differ. A side that has nothing there is `msgspec.UNSET`."""

    kind: Literal["added", "removed", "changed"]
    path: Path
    """The keys and indexes that lead there. A removed item has its old index."""
    before: Any
    after: Any


def differences(before: Any, after: Any) -> list[Difference]:
    """The smallest parts that differ. Unlike `==`, it tells 1 from 1.0, and takes NaN for NaN."""
    return list(_differences(before, after, ()))


def write_differences(write: ChannelWrite) -> list[Difference] | None:
    """What a write changed inside the list, dict or text that it overwrote. None for any other."""
    if write.before is UNSET and not write.path:
        return None
    return differences(write.before, write.value)


def _differences(before: Any, after: Any, path: Path) -> Iterator[Difference]:
    if before is after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            sides = before.get(key, UNSET), after.get(key, UNSET)
            yield from _differences(*sides, (*path, key))
    elif type(before) is type(after) and isinstance(before, list | tuple):
        for old, new in _aligned(before, after):
            sides = UNSET if old is None else before[old], UNSET if new is None else after[new]
            yield from _differences(*sides, (*path, old if new is None else new))
    elif before is UNSET:
        yield Difference("added", path, before, after)
    elif after is UNSET:
        yield Difference("removed", path, before, after)
    elif type(before) is not type(after) or (before != after and repr(before) != repr(after)):
        yield Difference("changed", path, before, after)


def _aligned(
    before: Sequence[Any], after: Sequence[Any]
) -> Iterator[tuple[int | None, int | None]]:
    """The indexes of the items that may differ, paired where one seems to replace the other."""
    old, new = list(map(repr, before)), list(map(repr, after))
    shared = _shared_length(old, new)
    for old_range, new_range in unequal_runs(old[shared:], new[shared:]):
        yield from zip_longest((shared + i for i in old_range), (shared + i for i in new_range))


def _shared_length(old: Sequence[str], new: Sequence[str]) -> int:
    """How many leading items are equal."""
    unequal = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


# Differences as lines for people


def difference_lines(found: Iterable[Difference], name: str = "") -> Iterator[str]:
    """One terminal-safe line each: `+` added, `-` removed, `~` changed. `name` begins each path."""
    for each in found:
        where = _where(name, each.path)
        before, after = (preview(side, _VALUE_CHARS_MAX) for side in (each.before, each.after))
        if each.kind == "added":
            yield f"+ {where}{after}"
        elif each.kind == "removed":
            yield f"- {where}{before}"
        elif isinstance(each.before, str) and isinstance(each.after, str):
            yield f"~ {where}{_word_diff(each.before, each.after)}"
        elif before == after:
            yield f"~ {where}{type(each.before).__name__} -> {type(each.after).__name__} {after}"
        else:
            yield f"~ {where}{before} -> {after}"


def _word_diff(before: str, after: str) -> str:
    """A terminal-safe line such as `Answer in [-English-]{+French+}.`, with long context cut."""
    pieces = []
    for old, new in _stretches(_words(before), _words(after)):
        if old == new:
            pieces.append(_cut(old, _CONTEXT_CHARS))
        else:
            old, new = _cut(old, _VALUE_CHARS_MAX // 2), _cut(new, _VALUE_CHARS_MAX // 2)
            pieces += [f"[-{old}-]" if old else "", f"{{+{new}+}}" if new else ""]
    return safe_line("".join(pieces))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\s+|.", text)


def _stretches(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """The two texts in pairs of pieces, each pair either equal or a replacement."""
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    ends = "".join(old[:head]), "".join(old[len(old) - tail :])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    yield ends[0], ends[0]
    if max(len(old), len(new)) > _WORDS_ALIGNED_MAX:
        reached = 0
        for removed, added in unequal_long_runs(old, new):
            kept, reached = "".join(old[reached : removed.start]), removed.stop
            yield kept, kept
            yield "".join(old[i] for i in removed), "".join(new[i] for i in added)
        ends = ends[0], "".join(old[reached:]) + ends[1]
    else:
        for _, a, b, c, d in SequenceMatcher(str.isspace, old, new).get_opcodes():
            yield "".join(old[a:b]), "".join(new[c:d])
    yield ends[1], ends[1]


def _cut(text: str, chars_each_end: int) -> str:
    if len(text) <= 2 * chars_each_end:
        return text
    return f"{text[:chars_each_end]}…{text[-chars_each_end:]}"


def path_text(path: Path) -> str:
    """Such as `[0].content`."""
    return "".join(
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{preview(key)}]"
        for key in path
    )


def _where(name: str, path: Path) -> str:
    text = safe_line(name + path_text(path)).removeprefix(".")
    return text and f"{text}: "


# States and threads


@bounded
class ChannelDiff(Struct, frozen=True):
    channel: str
    versions: tuple[int | None, int | None]
    """Before and after. None on a side whose graph lacks the channel."""
    differences: list[Difference]


@bounded
class Diff(Struct, frozen=True):
    """How the values and the files differ between two checkpoints."""

    before: str
    after: str
    steps: tuple[int, int]
    channels: list[ChannelDiff]
    unchanged: list[str]
    calls: list[WorkflowStep] = []
    """Between two places in one workflow, the steps that began."""
    files: list[FileDiff] = []


@bounded
class Move(Struct, frozen=True):
    """An input, a step or an update."""

    source: Source
    step: int
    position: int
    nodes: list[str]
    """A step's part of the execution trace."""
    writes: list[ChannelWrite]
    call: WorkflowStep | None = None
    """A workflow's step, which has arguments and a result where a graph's has writes."""


Pair = tuple[Move | None, Move | None]


@bounded
class RequestDiff(Struct, frozen=True):
    """Two model requests that stand in the same place of two threads, and differ."""

    threads: tuple[str, str]
    """The two that were compared, or a subagent's of each."""
    steps: tuple[int | None, int | None]
    """None on a side that made no such request."""
    node: str
    differences: list[Difference]
    """Less those that the requests before them had too."""


@bounded
class ThreadDiff(Struct, frozen=True):
    """Two threads, from their first move that differs."""

    threads: tuple[str, str]
    shared: int
    """How many events they share through forking."""
    moves: list[Pair]
    """Side by side. Empty if they made the same moves."""
    truncated: bool
    ends: Diff
    """Between their latest states."""
    requests: list[RequestDiff] = []


def _diff_states(log: Log, before: ThreadState, after: ThreadState) -> Diff:
    """Compare two states that a `Log` gave, of one thread or of two."""
    channels, unchanged = [], []
    for name in before.values | after.values:
        if found := differences(before.values.get(name, UNSET), after.values.get(name, UNSET)):
            versions = before.versions.get(name), after.versions.get(name)
            channels.append(ChannelDiff(name, versions, found))
        else:
            unchanged.append(name)
    steps = before.step, after.step
    files = diff_files(*(log.files(each.thread, at=each.checkpoint_id) for each in (before, after)))
    return Diff(before.checkpoint_id, after.checkpoint_id, steps, channels, unchanged, files=files)


def diff_steps(
    log: Log, thread: str, before: int | str | None = None, after: int | str | None = None
) -> Diff:
    """Compare two step numbers or checkpoint ids.

    `after` defaults to the thread's end, and `before` to the step before `after`.
    """
    later = log.state(thread, at=after)
    earlier = log.state(thread, at=max(later.step - 1, 0) if before is None else before)
    diff = _diff_states(log, earlier, later)
    if (reader := read_thread(log, thread)).is_workflow():
        first, last = sorted(diff.steps)
        return replace(diff, calls=reader.workflow_steps().steps[first + 1 : last + 1])
    return diff


def diff_threads(log: Log, left: str, right: str, *, limit: int = 100) -> ThreadDiff:
    """Compare a fork with its parent, or any two threads. Gives at most `limit` pairs of moves."""
    readers = read_thread(log, left), read_thread(log, right)
    shared = _shared(*readers)
    pairs = _side_by_side(*(_moves(reader, shared) for reader in readers))
    moves = list(islice(dropwhile(_alike, pairs), limit + 1))
    ends = _diff_states(log, log.state(left), log.state(right))
    unequal = islice(_request_diffs(*readers), limit)
    requests = [each for each in unequal if each.differences or None in each.steps]
    return ThreadDiff((left, right), shared, moves[:limit], len(moves) > limit, ends, requests)


def _shared(left: ThreadReader, right: ThreadReader) -> int:
    """How many events both begin with. A commit's hash covers all before it, so this bisects."""

    def parted(position: int) -> bool:
        return left.commit_at(position) != right.commit_at(position)

    return bisect_left(range(1, min(left.length(), right.length()) + 1), True, key=parted)


def _moves(reader: ThreadReader, after: int) -> Iterator[Move]:
    if reader.is_workflow():  # A step that both threads began may have ended differently.
        for step in reader.workflow_steps().steps:
            kind: Source = "input" if step.kind == "input" else "step"
            yield Move(kind, step.step, step.last, step.nodes, [], step)
        return
    for each in reader.walk(after):
        if (source := SOURCES.get(type(each.event))) and each.event.scope == TOP:
            nodes = each.event.trace if isinstance(each.event, StepCommitted) else []
            yield Move(source, each.step, each.position, nodes, channel_writes(each))


def _side_by_side(lefts: Iterator[Move], rights: Iterator[Move]) -> Iterator[Pair]:
    """Pairs steps with steps. An input or an update that one side lacks is paired with None."""
    left, right = next(lefts, None), next(rights, None)
    while left or right:
        pair = left, right
        if left and right and (left.source == "step") != (right.source == "step"):
            pair = (None, right) if left.source == "step" else (left, None)
        yield pair
        left = next(lefts, None) if pair[0] else left
        right = next(rights, None) if pair[1] else right


def _alike(pair: Pair) -> bool:
    left, right = pair
    if left and right and left.call and right.call:
        return left.nodes == right.nodes and not call_differences(left.call, right.call)
    return bool(left and right and not differences(_comparable(left), _comparable(right)))


def call_differences(left: WorkflowStep, right: WorkflowStep) -> list[Difference]:
    """How two steps of workflows differ in their arguments and their outcomes."""
    found = differences(_outcome(left), _outcome(right))
    if equivalent(left.stored_arguments, right.stored_arguments):
        return found
    calls = ({"args": step.args, "kwargs": step.kwargs} for step in (left, right))
    return differences(*calls) + found


def _outcome(step: WorkflowStep) -> dict[str, Any]:
    """Of a model's reply only the message counts, since its tokens, ids and dates always vary."""
    result = step.result
    if step.kind == "model" and isinstance(result, dict):
        result = result.get("message")
    return {"status": step.status, "result": result, "error": step.error and str(step.error)}


def _comparable(move: Move) -> list[object]:
    return [
        move.source,
        move.nodes,
        *([w.node, w.channel, w.value, w.replace] for w in move.writes),
    ]


# Model requests


def _request_diffs(left: ThreadReader, right: ThreadReader) -> Iterator[RequestDiff]:
    """One for each pair of unequal requests after what the threads share, then their children's."""
    shared, seen = _shared(left, right), set[str]()
    for calls in zip_longest(_model_calls(left, shared), _model_calls(right, shared)):
        found = []
        if all(calls):
            old, new = (call.stored_arguments for call in calls)
            if equivalent(old, new) or not (found := differences(_request(old), _request(new))):
                continue
        fresh = [each for each in found if repr(each) not in seen]
        seen.update(map(repr, fresh))
        first, second = (call.step if call else None for call in calls)
        node = next(call.node for call in calls if call)
        yield RequestDiff((left.name, right.name), (first, second), node, fresh)
    for ours, theirs in zip(_children(left), _children(right), strict=False):
        yield from _request_diffs(ours, theirs)


def _model_calls(reader: ThreadReader, after: int) -> Iterator[EffectRecord]:
    """In task order, since the tasks of one step may begin their calls in any."""
    calls = (effect for effect in reader.effects(after) if effect.kind == "model")
    for _, of_step in groupby(calls, key=lambda call: call.step):
        yield from sorted(of_step, key=lambda call: (call.node, call.start.send or 0))


def _children(reader: ThreadReader) -> list[ThreadReader]:
    """By agent and by Send, since children that run together may begin in any order."""
    found = sorted(
        reader.children(), key=lambda pair: (pair[0].start.agent, pair[0].start.send or 0)
    )
    return [child for _, child in found]


def _request(arguments: Wire) -> Any:
    """The request as plain data, less the ids of tool calls, which a server draws at random."""
    request = plain(arguments["kwargs"].get("model_request"))
    for message in request.get("messages", ()) if isinstance(request, dict) else ():
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            call.pop("id", None)
    return request
