"""A thread as a tree of what it did, on one time axis.

    2-23  get_order(4015), model x11      repeats: rounds of like steps
      24  parse x200                      a fan-out, with the failed and the slowest first
      26  task → policy                   a step that is one task that is one call
            search_kb("customs fees")     a step of the subagent's thread

The axis spans the whole thread, and leaves out the time in which nothing ran. A short thread is
read whole. Of a long one only the steps around a place are read, and one row stands for all the
earlier steps and one for the later. Its pauses are left out once `RunTimes` has found them.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from statistics import median_low
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import TOP, Claimed, Fault, Forked, Released, task_name
from eventgraph.core.large import has_stand_in, readable
from eventgraph.core.status import Status
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.steps import (
    CallRecord,
    LimitWait,
    Outcome,
    StepRecord,
    TaskRecord,
    Try,
)
from eventgraph.debug.browsing.threads import child_of
from eventgraph.debug.browsing.values import changes, glimpse, parts
from eventgraph.debug.comparison import path_text
from eventgraph.debug.diagnosis.activity import tool_error
from eventgraph.debug.diagnosis.outliers import GROWTH_FACTOR, GROWTH_TOKENS, SLOW_FACTOR, SLOW_S
from eventgraph.debug.steps import call_text, outcome_text, speech
from eventgraph.debug.text import counted, names
from eventgraph.log.reader import ChildRecord, children_in
from eventgraph.log.views import Entry, now_us
from eventgraph.log.workflows import StepStatus, WorkflowStep

WHOLE_STEPS_MAX, _WHOLE_EVENTS_MAX = 2000, 20_000
BLOCK_STEPS = 48
"""Of a longer thread three such blocks are read, with the wanted step in the middle one."""
_EVENTS_NEARBY_MAX = 20_000  # So that a thread of very wide steps opens at once, too.
_ROUNDS_MIN, _ROUND_STEPS_MAX = 3, 6
_FAN_OUT_MIN = 4
_TITLE_CHARS_MAX = 120
_SUBAGENTS_KEPT = 32

_GRAVEST_FIRST: tuple[Outcome, ...] = (
    "failed",
    "skipped",
    "running",
    "limited",
    "asked",
    "awaits",
    "slept",
    "stopped",
    "retried",
)
_OF_WORKFLOW: dict[StepStatus, Outcome] = {
    "completed": "completed",
    "failed": "failed",
    "running": "running",
    "stopped": "stopped",
}
_OF_WAITS: dict[str, Outcome] = {"sleep": "slept", "receive": "awaits"}
_CALLER_DID = {
    "input": "input",
    "updated": "edit",
    "forked": "fork",
    "abandoned": "abandoned",
    "rewound": "rewind",
    "mail": "mail",
    "enqueued": "queued input",
    "cancel": "cancel",
}


class TraceNode(Struct, eq=False, kw_only=True):
    """A row. A step with one task is that task too, and a task with one call is that call."""

    kind: Literal["repeats", "group", "fan-out", "task", "call", "caller", "beyond"]
    key: Hashable
    """Tells it from the other rows of its thread."""
    name: str
    detail: str = ""
    """What follows the name: arguments, or what a model said."""
    position: int
    """Where it has ended, or how far it has got."""
    positions: Sequence[int] = ()
    """Those of its own events, in order."""
    steps: tuple[int, int] | None = None
    """The first and the last, if it stands for whole steps."""
    before: str = ""
    """What the caller did to bring its step about, such as an input."""
    tries: Sequence[Try] = ()
    """When it ran. Those of a row that sums up others are theirs."""
    waits: Sequence[LimitWait] = ()
    outcome: Outcome = "completed"
    error: Fault | None = None
    retries: int = 0
    tokens: int = 0
    seconds: float | None = None
    is_slow: bool = False
    is_costly: bool = False
    children: list["TraceNode"] = []
    subagents: Sequence[ChildRecord] = ()
    task: TaskRecord | None = None
    call: CallRecord | None = None
    workflow_step: WorkflowStep | None = None
    shape: Hashable = None
    """Equal in rows that repeat each other."""

    def walk(self) -> Iterator["TraceNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def owns(self, position: int) -> bool:
        index = bisect_right(self.positions, position)
        return index > 0 and self.positions[index - 1] == position


class StateChange(NamedTuple):
    """A side is `msgspec.UNSET` where there is nothing. Both are for a value too large to read."""

    path: str
    before: Wire
    after: Wire


class TimeAxis:
    """Places times along the stretches in which something ran."""

    def __init__(self, stretches: Iterable[tuple[float, float]]) -> None:
        self._stretches = _merged(stretches)
        self._before = [0.0, *accumulate(end - start for start, end in self._stretches)]
        self.seconds = self._before[-1]

    def share(self, moment: float) -> float:
        """How far along it is, from 0 to 1."""
        index = bisect_right(self._stretches, moment, key=lambda each: each[0]) - 1
        if index < 0 or not self.seconds:
            return 0.0
        start, end = self._stretches[index]
        return (self._before[index] + min(moment, end) - start) / self.seconds


class RunTimes:
    """Finds the stretches in which a thread was being run. Give it each event, in order."""

    def __init__(self) -> None:
        self.stretches: list[tuple[float, float]] = []
        self._is_running = False

    def read(self, entry: Entry) -> None:
        time, event = entry.time.timestamp(), entry.event
        if isinstance(event, Claimed):
            self.stretches.append((time, time))
        elif self._is_running and not isinstance(event, Forked):
            self.stretches[-1] = self.stretches[-1][0], time
        if isinstance(event, Claimed | Released | Forked):
            self._is_running = isinstance(event, Claimed)


class TraceWindow(Struct, frozen=True, eq=False):
    """The rows of some steps, which for a short thread are all."""

    nodes: list[TraceNode]
    axis: TimeAxis


class Trace:
    """The rows of one recording. For one OS thread at a time."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.runs: Sequence[tuple[float, float]] = ()
        """The stretches that `RunTimes` has found, for a long thread's axis."""
        self._long_axis: tuple[Hashable, TimeAxis] | None = None
        self._window: tuple[Hashable, TraceWindow] | None = None
        self._of_step = lru_cache(maxsize=WHOLE_STEPS_MAX + 1)(self._step_node)
        self._changes = lru_cache(maxsize=WHOLE_STEPS_MAX + 1)(self._read_changes)
        self._of_child = lru_cache(maxsize=_SUBAGENTS_KEPT)(self._child_trace)

    def around(self, position: int, marked: Collection[int] = ()) -> TraceWindow:
        """No step that holds a `marked` position is folded among repeats."""
        recording, numbers = self.recording, self._steps_around(position)
        status = recording.info.status
        now = now_us() / 1e6 if status is Status.RUNNING and not recording.damage else None
        key = numbers, recording.head, status, now, tuple(marked), len(self.runs)
        if self._window is None or self._window[0] != key:
            self._window = key, self._read(numbers, now, marked)
        return self._window[1]

    def subagent(self, child: ChildRecord) -> "Trace | None":
        """None before its first commit, and once it is deleted."""
        trace = self._of_child(child.position, child.reached > child.start.reached)
        if trace and child.reached > trace.recording.head:
            trace.recording.refresh()
        return trace

    def changes(self, step: int, appended: frozenset[str]) -> list[StateChange]:
        """What the step's tasks changed. Writes to the `appended` channels need no fold."""
        record = self.recording.step(step)
        return self._changes(record, appended) if record.committed else []

    def _read_changes(self, step: StepRecord, appended: frozenset[str]) -> list[StateChange]:
        writes = [write for task in step.tasks if task.scope == TOP for write in task.writes]
        large = {write.channel for write in writes if has_stand_in(write.value)}
        found = [StateChange(channel, UNSET, UNSET) for channel in sorted(large)]
        compared: dict[str, None] = {}
        for write in (write for write in writes if write.channel not in large):
            if write.channel in appended and not write.replace:
                found += (StateChange(write.channel, UNSET, item) for _, item in parts(write.value))
            else:
                compared[write.channel] = None
        if not compared:
            return found
        began = max(min(task.first for task in step.tasks) - 1, 1)
        before, after = (self.recording.moment(at).top.channels for at in (began, step.last))
        return [
            StateChange(channel + path_text(each.path), each.before, each.after)
            for channel in compared
            if channel in before and channel in after
            for each in changes(before[channel].value, after[channel].value)
        ] + found

    def _child_trace(self, position: int, _has_begun: bool) -> "Trace | None":
        log, thread = self.recording.log, self.recording.thread
        (child,) = children_in([(position, self.recording.entry(position).event)])
        name = child_of(log, thread, position, child.start)
        return Trace(Recording(log, name, outline=True)) if name else None

    def _steps_around(self, position: int) -> range:
        recording, last = self.recording, self.recording.last_step
        if last <= WHOLE_STEPS_MAX and recording.head <= _WHOLE_EVENTS_MAX:
            return range(last + 1)
        events = max(recording.head // (last + 1), 1)
        size = max(min(BLOCK_STEPS, _EVENTS_NEARBY_MAX // (3 * events)), 2)
        block = recording.step_at(position).number // size
        return range(max(block - 1, 0) * size, min((block + 2) * size, last + 1))

    def _read(self, numbers: range, now: float | None, marked: Collection[int]) -> TraceWindow:
        recording, last = self.recording, self.recording.last_step
        if recording.workflow_steps:
            steps = self._workflow_nodes(numbers, now)
        else:
            records = map(recording.step, numbers)
            steps = [self._of_step(each, None if each.committed else now) for each in records]
        nodes = _folded(_with_outliers(steps), marked, {numbers[0], numbers[-1]} - {0, last})
        if len(numbers) > last:
            tries = (each for step in steps for each in (*step.tries, *_times(step.waits)))
            return TraceWindow(nodes, TimeAxis((each.start, each.end) for each in tries))
        axis = self._axis_of_runs(now)
        if numbers.start:
            nodes.insert(0, self._beyond(0, numbers.start - 1, axis))
        if numbers.stop <= last:
            is_only_the_end = not (recording.workflow_steps or recording.step(last).tasks)
            nodes.append(
                self._beyond(numbers.stop, max(last - is_only_the_end, numbers.stop), axis)
            )
        return TraceWindow(nodes, axis)

    def _axis_of_runs(self, now: float | None) -> TimeAxis:
        """The last run that is known reaches to the thread's end."""
        info = self.recording.info
        end = now or info.updated.timestamp()
        if self._long_axis is None or self._long_axis[0] != (len(self.runs), end):
            *earlier, (start, _) = self.runs or [(info.created.timestamp(), end)]
            self._long_axis = (len(self.runs), end), TimeAxis([*earlier, (start, end)])
        return self._long_axis[1]

    def _beyond(self, first: int, last: int, axis: TimeAxis) -> TraceNode:
        """The row of steps that are not read. It leads to the nearest of them."""
        recording = self.recording
        nearest = recording.step(first or last)
        span = (nearest.first, recording.head) if first else (1, nearest.last)
        start, end = (recording.entry(at).time.timestamp() for at in span)
        name = counted(last - first + 1, "later step" if first else "earlier step")
        node = TraceNode(
            kind="beyond", key=("beyond", first, last), name=name, position=nearest.last
        )
        node.steps, node.tries = (first, last), [Try(start, end, nearest.last, "completed")]
        node.seconds = (axis.share(end) - axis.share(start)) * axis.seconds
        return node

    def _step_node(self, step: StepRecord, now: float | None) -> TraceNode:
        children = children_in((entry.position, entry.event) for entry in step.asides)
        nodes = _Builder(children, now).tasks([task for task in step.tasks if task.scope == TOP])
        did = ", ".join(word for kind, word in _CALLER_DID.items() if kind in step.kinds)
        if not nodes:
            node = TraceNode(kind="caller", key=None, name=did or "end", position=step.last)
        elif len(nodes) == 1:
            node = replace(nodes[0], before=did)
        else:
            node = _sum("group", None, names(map(_without_send, nodes)), nodes)
            node.before = did
        inner = {at for child in node.children for each in child.walk() for at in each.positions}
        node.key, node.steps, node.position = step.number, (step.number, step.number), step.last
        node.positions = [at for at in range(step.first, step.last + 1) if at not in inner]
        node.shape = None if did or not nodes else (node.shape, *step.writers)
        return node

    def _workflow_nodes(self, numbers: range, now: float | None) -> list[TraceNode]:
        recording, nodes, tops = self.recording, dict[int, TraceNode](), list[TraceNode]()
        waits: defaultdict[str | None, list[LimitWait]] = defaultdict(list)
        for wait in recording.limit_waits:
            waits[wait.slot].append(replace(wait, time=_as_of(wait.time, now)))
        for call in recording.workflow_steps[numbers.start : numbers.stop]:
            first = recording.end_of_call(call.step - 1) + 1 if call.step else 1
            nodes[call.step] = node = _workflow_node(call, now)
            node.position = recording.end_of_call(call.step)
            node.positions = range(first, node.position + 1)
            node.waits = waits.pop(call.slot, [])
            if call.kind in ("agent", "tool"):
                asides = recording.step(call.step).asides
                node.subagents = children_in((each.position, each.event) for each in asides)
                node.tokens += sum(child.tokens for child in node.subagents)
            parent = nodes.get(call.parent) if call.parent is not None else None
            (parent.children if parent else tops).append(node)
        for node in reversed(nodes.values()):
            node.tokens += sum(child.tokens for child in node.children)
            node.children = _folded(_with_outliers(node.children), (), ())
        for *_, wait in waits.values() if numbers.stop > recording.last_step else ():
            if wait.time.outcome == "running":  # Its step has yet to begin.
                node = TraceNode(
                    kind="call", key=wait.slot, name=wait.name, position=recording.head
                )
                node.outcome, node.waits = "limited", [wait]
                tops.append(node)
        return tops


class _Builder:
    """Makes the rows of one step's tasks. `now` is None unless they may still be running."""

    def __init__(self, children: Iterable[ChildRecord], now: float | None) -> None:
        self._now = now
        self._children: defaultdict[Hashable, list[ChildRecord]] = defaultdict(list)
        for child in children:
            self._children[child.start.address].append(child)

    def tasks(self, tasks: Sequence[TaskRecord]) -> list[TraceNode]:
        """The Sends of one node are gathered, and an agent's dispatcher of tools is left out."""
        nodes: list[TraceNode] = []
        waves: defaultdict[tuple[int, str], list[TraceNode]] = defaultdict(list)
        for task in tasks:
            node, (name, send) = self._task(task), task.path[-1]
            if send is None:
                nodes.append(node)
            else:
                waves[len(nodes), name].append(node)
        for (index, name), wave in reversed(waves.items()):
            sender = nodes[index - 1] if index else None
            members = _with_outliers(wave)
            if len(wave) >= _FAN_OUT_MIN:
                members = [_fan_out(name, wave)]
            if name == "tool" and sender and sender.name == "tools" and not sender.children:
                nodes[index - 1 : index] = members
            else:
                nodes[index:index] = members
        return nodes

    def _task(self, task: TaskRecord) -> TraceNode:
        name, send = task.path[-1]
        delegated = self._children.get((name, send, task.scope), [])
        delegated = [each for each in delegated if each.position > task.first]
        calls = [self._call(task, call, delegated) for call in task.calls]
        inner = _folded(_with_outliers(calls or self.tasks(task.tasks)), (), ())
        title = task_name(name, send)
        node = self._timed("task", task.first, title, task.tries, task.positions)
        node.task, node.children = task, inner
        node.subagents = [each for each in delegated if node.owns(each.position)]
        node.tokens = sum(each.tokens for each in inner) + sum(c.tokens for c in node.subagents)
        if len(calls) == 1 and task.calls[0].kind != "plain" and not node.retries:
            node = _as_its_call(node, calls[0])
        elif asked := tool_call_in(task.question):
            node.name, node.detail = asked[0], _arguments({"kwargs": asked[1]})
        node.waits = [wait for each in inner for wait in each.waits]
        if task.waits:
            self._note_waits(node, task.waits)
        shapes = dict.fromkeys(each.shape for each in node.children)
        node.shape = node.name if node.call else name, node.outcome, node.retries > 0, *shapes
        return node

    def _note_waits(self, node: TraceNode, waits: list[LimitWait]) -> None:
        """A wait that has no end goes on for as long as its task does."""
        is_open = node.outcome == "running" or not node.tries
        now = self._now if is_open else None
        node.waits = [*node.waits, *(replace(each, time=_as_of(each.time, now)) for each in waits)]
        if (last := node.waits[-1]).time.outcome == "running":
            node.outcome, node.position = "limited", last.time.position
        elif not node.tries:
            node.outcome = "stopped" if now is None else "running"
        if last.name and not node.call and not node.children and node.name.startswith("tool["):
            node.name = last.name

    def _call(self, task: TaskRecord, call: CallRecord, delegated: list[ChildRecord]) -> TraceNode:
        node = self._timed("call", call.first, call.name, call.tries, call.positions)
        node.task, node.call = task, call
        node.children = [self._call(task, each, delegated) for each in call.calls]
        node.subagents = [each for each in delegated if node.owns(each.position)]
        node.tokens = (call.usage.total_tokens or 0) if call.usage else 0
        node.tokens += sum(each.tokens for each in node.children)
        node.tokens = max(node.tokens, sum(each.tokens for each in node.subagents))
        if node.subagents:
            node.detail = f" → {names(each.start.agent for each in node.subagents)}"
        elif call.kind == "model":
            node.detail = _said(call.result)
        else:
            node.detail = _arguments(call.arguments, is_tool=call.kind == "tool")
        node.shape = call.name, node.outcome
        return node

    def _timed(
        self,
        kind: Literal["task", "call"],
        first: int,
        name: str,
        tries: Sequence[Try],
        positions: Sequence[int],
    ) -> TraceNode:
        node = TraceNode(kind=kind, key=(kind, first), name=name, position=first)
        node.positions = positions
        if tries:
            node.tries = [*tries[:-1], last := _as_of(tries[-1], self._now)]
            node.position, node.outcome, node.error = last.position, last.outcome, last.error
            node.retries = sum(each.error is not None for each in tries[:-1])
            node.seconds = sum(each.end - each.start for each in node.tries)
        return node


def tool_call_in(question: Wire) -> tuple[str, Wire] | None:
    """The name and the arguments, if the question is an agent's request to approve a call."""
    match question:
        case {"tool": str(name), "arguments": dict(arguments), "call_id": _} if len(question) == 3:
            return name, arguments
    return None


def given_to(arguments: Wire, *, is_tool: bool = False) -> Iterator[tuple[int | str, Wire]]:
    """Each of a call's stored arguments, by its index or its keyword."""
    groups = dict(parts(readable(arguments)))
    args = [value for _, value in parts(groups.get("args"))]
    if is_tool and len(args) == 1 and isinstance(args[0], dict):
        yield from parts(args[0])
    else:
        yield from enumerate(args)
    yield from parts(groups.get("kwargs"))


def _arguments(arguments: Wire, *, is_tool: bool = False) -> str:
    if arguments is UNSET:
        return "(…)"
    given = [value for _, value in given_to(arguments, is_tool=is_tool)][:10]
    return f"({', '.join(glimpse(value, _TITLE_CHARS_MAX) for value in given)})"


def _said(result: Wire) -> str:
    if not isinstance(result, dict) or "message" not in result:
        return ""
    return f" → {speech(result['message'], _TITLE_CHARS_MAX).removeprefix('calls ')}"


def _as_of(attempt: Try, now: float | None) -> Try:
    """A try without an end goes on, unless its process has gone."""
    if attempt.outcome != "running":
        return attempt
    if now is None:
        return replace(attempt, outcome="stopped")
    return replace(attempt, end=max(now, attempt.start))


def _times(waits: Iterable[LimitWait]) -> Iterator[Try]:
    return (each.time for each in waits)


def _as_its_call(task: TraceNode, call: TraceNode) -> TraceNode:
    assert call.call
    merged = replace(call, key=task.key, position=task.position)
    merged.positions = sorted([*task.positions, *call.positions])
    if call.call.kind != "tool":
        merged.name = task.name
    if task.outcome != "completed":
        merged.outcome, merged.error = task.outcome, task.error or call.error
    if (task.seconds or 0) > (call.seconds or 0) + SLOW_S:  # It is slow around its call.
        merged.tries, merged.seconds = task.tries, task.seconds
    return merged


def _workflow_node(call: WorkflowStep, now: float | None) -> TraceNode:
    name, bracket, arguments = call_text(call, _TITLE_CHARS_MAX).partition("(")
    error = call.error or (tool_error(call.stored_result) if call.kind == "tool" else None)
    outcome = _OF_WORKFLOW.get(call.status) or _OF_WAITS.get(call.kind, "asked")
    result = outcome_text(call, _TITLE_CHARS_MAX) if outcome == "completed" and not error else ""
    given = "" if call.kind == "model" and result else bracket + arguments
    node = TraceNode(kind="call", key=call.step, name=name, position=call.last, error=error)
    node.detail, node.outcome = given + f" → {result}" * bool(result), outcome
    node.steps, node.workflow_step, node.seconds = (call.step, call.step), call, call.seconds
    node.tokens, node.retries = call.usage.total_tokens or 0 if call.usage else 0, call.tries - 1
    if call.kind not in ("input", "return", "question", "sleep", "receive"):  # A wait is no work.
        start = call.time.timestamp()
        attempt = Try(start, start + (call.seconds or 0), call.last, outcome, error)
        node.tries = [attempt := _as_of(attempt, now)]
        node.outcome = "failed" if error else attempt.outcome
        node.seconds = attempt.end - start if node.outcome == "running" else call.seconds
        node.shape = name, node.outcome
    return node


# Rows that sum up others


def _sum(
    kind: Literal["repeats", "group", "fan-out"], key: Hashable, name: str, nodes: list[TraceNode]
) -> TraceNode:
    tries = [each for node in nodes for each in node.tries]
    outcomes = {node.outcome for node in nodes}
    return TraceNode(
        kind=kind,
        key=key,
        name=name,
        position=max(node.position for node in nodes),
        tries=tries,
        waits=[wait for node in nodes for wait in node.waits],
        outcome=next((each for each in _GRAVEST_FIRST if each in outcomes), "completed"),
        retries=sum(node.retries for node in nodes),
        tokens=sum(node.tokens for node in nodes),
        seconds=TimeAxis((each.start, each.end) for each in tries).seconds if tries else None,
        is_slow=any(node.is_slow for node in nodes),
        is_costly=any(node.is_costly for node in nodes),
        children=nodes,
        shape=tuple(dict.fromkeys(node.shape for node in nodes)),
    )


def _without_send(node: TraceNode) -> str:
    return node.task.path[-1][0] if node.task and not node.call else node.name


def _fan_out(name: str, wave: list[TraceNode]) -> TraceNode:
    def urgency(node: TraceNode) -> tuple[int, float]:
        return (*_GRAVEST_FIRST, "completed").index(node.outcome), -(node.seconds or 0)

    is_of_tools = all(node.call and node.call.kind == "tool" for node in wave)
    title = names(sorted(node.name for node in wave)) if is_of_tools else f"{name} x{len(wave)}"
    return _sum("fan-out", ("fan-out", wave[0].key), title, sorted(wave, key=urgency))


def _with_outliers(nodes: list[TraceNode]) -> list[TraceNode]:
    """Marks those that took far more time or tokens than is usual among rows like them."""
    alike: defaultdict[Hashable, list[TraceNode]] = defaultdict(list)
    for node in nodes:
        alike[node.shape].append(node)
    for group in (group for shape, group in alike.items() if shape and len(group) > 1):
        seconds = median_low(node.seconds or 0 for node in group)
        tokens = median_low(node.tokens for node in group)
        for node in group:
            node.is_slow |= (node.seconds or 0) >= max(SLOW_S, SLOW_FACTOR * seconds)
            node.is_costly |= node.tokens >= max(GROWTH_TOKENS, GROWTH_FACTOR * tokens)
    return nodes


def _folded(
    nodes: list[TraceNode], marked: Collection[int], edges: Collection[int]
) -> list[TraceNode]:
    """With rounds of like rows as one. More rounds may lie beyond the steps at the `edges`."""

    def stands_out(node: TraceNode) -> bool:
        is_marked = any(each.owns(at) for at in marked for each in node.walk())
        return is_marked or node.is_slow or node.is_costly or node.outcome in ("running", "limited")

    shapes = [None if stands_out(node) else node.shape for node in nodes]
    rows, at = [], 0
    while at < len(nodes):
        periods = range(1, _ROUND_STEPS_MAX + 1)
        found = ((period, _rounds(shapes, at, period)) for period in periods)
        period, rounds = next((each for each in found if each[1] >= _ROUNDS_MIN), (1, 1))
        members = nodes[at : at + period * rounds]
        rows.append(_repeats(members, period, edges) if rounds > 1 else members[0])
        at += len(members)
    return rows


def _rounds(shapes: list[Hashable], at: int, period: int) -> int:
    end = at
    while end < len(shapes) and shapes[end] and shapes[end] == shapes[at + (end - at) % period]:
        end += 1
    return (end - at) // period


def _repeats(members: list[TraceNode], period: int, edges: Collection[int]) -> TraceNode:
    def title(index: int) -> str:
        details = {each.detail.partition(" → ")[0] for each in members[index::period]}
        return members[index].name + (details.pop() if len(details) == 1 else "(…)")

    first, last = members[0], members[-1]
    node = _sum("repeats", ("repeats", first.key), ", ".join(map(title, range(period))), members)
    node.detail, node.position = f" x{len(members) // period}", first.position
    if first.steps and last.steps:
        node.steps = first.steps[0], last.steps[1]
        is_cut = any(abs(edge - step) < period for edge in edges for step in node.steps)
        node.detail += " or more" * is_cut
    return node


def _merged(stretches: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(stretches):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, max(start, end)))
    return merged
