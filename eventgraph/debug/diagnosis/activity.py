"""What a thread did, as spans: its tasks, the calls within them, and their waits.

    run "ticket-7"
      task  model            call  model             241 tokens
      task  tool[0]          call  task              error, caused by the one below
        run "ticket-7/policy.31"
          task  tool[0]      call  policy > search   TimeoutError

It is one pass over the thread's outline, with no fold. Large values are told apart by their digests
and measured by their references. One is read only if it may hide an error or a reply's ending.

A failure that ends its caller too is among that one's `causes`, and has `escaped`. So a failure is
reported once, from the top, and not at all if a later try of its caller went well.
"""

import re
from array import array
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.admission import ADMITTED, WAITING
from eventgraph.core.channels import LastArguments
from eventgraph.core.codec.wire import NAMED, STAND_IN, TAG, Wire, to_json
from eventgraph.core.errors import CorruptLog
from eventgraph.core.large import LARGE_BYTES, REPLY_BYTES_MAX, Reference
from eventgraph.core.state import PAUSED, effect_slot, format_1_kind, is_about_effect, is_held
from eventgraph.core.status import Status
from eventgraph.log.large import BadValue
from eventgraph.log.packing import may_refer
from eventgraph.log.reader import MALFORMED, ThreadReader
from eventgraph.log.store import Commit
from eventgraph.log.views import LATEST
from eventgraph.log.workflows import enclosing_slots, step_names, try_of

E = TypeVar("E", bound=ev.Event)

SpanKind: TypeAlias = ev.EffectKind | Literal["task", "question", "sleep", "limit"]

WAITS = frozenset({"question", "sleep", "limit"})
"""The kinds of span in which no work is done."""

REFUSED, INVALID = "ToolError", "InvalidCall"
"""The types given to a tool's own refusal, and to a call that was not fit to run."""

AGENTS_NOTE = "agent.found:"
EVENTS_PER_MARK = 100
"""About as many of the events that it inherits are read again for each fork."""
_MAY_STAND_IN = b"B of "
_CUT_OFF = ("length", "refusal")


class WorkSpan(Struct, eq=False):
    """A task, a call, a question, a sleep, or a wait for the limits in its `arguments`."""

    kind: SpanKind
    names: tuple[str, ...]
    """Its own, after those of the subagents, subgraphs and steps that it is inside."""
    parent: "WorkSpan | None"
    position: int
    step: int
    """As the engine counts, in the thread of its run."""
    began_us: int
    send: int | None = None
    turn: int = 0
    ended: int = 0
    """The position of its end, if it has one."""
    seconds: float | None = None
    """None unless one process saw it begin and end."""
    inner_seconds: float = 0.0
    is_timed: bool = True
    """False once it has waited or delegated, since that time is not its own."""
    arguments: Wire = None
    digests: str = ""
    """The digests of the large values in its arguments."""
    result: Wire = None
    """Left out if it is large."""
    outcome: int = 0
    """A hash of its result or its error."""
    size: int = 0
    """The bytes of its result or, for a task, of its largest write. Media do not count."""
    usage: ev.Usage | None = None
    tries: int = 1
    error: ev.Fault | None = None
    causes: Sequence["WorkSpan"] = ()
    escaped: bool = False
    is_skipped: bool = False
    """It is a task that failed, and that its step went on without."""
    is_explained: bool = False
    """If it failed, that is because its subagent's last reply was cut off."""
    cut_off: str = ""
    """Why a model's reply broke off, if it did."""
    deadline_us: int | None = None

    @property
    def name(self) -> str:
        return " > ".join(self.names)

    @property
    def is_shell(self) -> bool:
        return self.kind == "tool" and self.names[-1] == "shell"

    @property
    def task(self) -> "WorkSpan":
        return self if self.kind == "task" or self.parent is None else self.parent.task

    def outwards(self) -> Iterator["WorkSpan"]:
        """Itself, and then each span that it is inside."""
        span: WorkSpan | None = self
        while span:
            yield span
            span = span.parent


@dataclass(slots=True, eq=False)
class ThreadActivity:
    """The spans of one thread, in the order in which they began."""

    reader: ThreadReader
    names: tuple[str, ...] = ()
    """The subagent whose thread it is, after those above it."""
    caller: WorkSpan | None = None
    """The call, in the thread above, that delegated to this one."""
    children: list["ThreadActivity"] = field(default_factory=list)
    spans: list[WorkSpan] = field(default_factory=list)
    graph: str = ""
    version: str = ""
    """The digest of its topology."""
    is_workflow: bool = False
    step_starts: MutableSequence[int] = field(default_factory=lambda: array("q"))
    """Where each of a workflow's steps began, as `Thread.steps_begun` counts them."""
    input: list[ev.Write] = field(default_factory=list)
    """That of its last turn."""
    models: set[str] = field(default_factory=set)
    seconds: float = 0.0
    """How long calls have run it, which leaves out the pauses between them."""
    status: Status = Status.COMPLETED
    released: ev.Released | None = None
    ending: ev.Ending | None = None
    position: int = 0
    step: int = 0
    turn: int = 0
    time_us: int = 0
    """This and the three before it are as of its last event."""
    damage: str = ""
    """Why it could not be read to its end."""

    def family(self) -> Iterator["ThreadActivity"]:
        yield self
        for child in self.children:
            yield from child.family()


def activity_of(reader: ThreadReader, pace: Callable[[], object] | None = None) -> ThreadActivity:
    """`pace` is called before each commit is read."""
    return _SpanReader(ThreadActivity(reader.outline()), pace).read()


class RelatedActivities:
    """Reads one thread after another. A fork goes on from what it shares with the last one."""

    def __init__(self) -> None:
        self._marks: list[_ReadingMark] = []
        """Along the history of the thread that was read last."""

    def of(self, reader: ThreadReader, pace: Callable[[], object] | None) -> ThreadActivity:
        """Like `activity_of`. The next one may share its spans, so be done with it by then."""
        marks, reader = self._marks, reader.outline()
        while marks and not marks[-1].is_inherited_by(reader):
            marks.pop()
        if marks:
            return marks[-1].resumed_for(reader).read()
        return _SpanReader(ThreadActivity(reader), pace, marks).read()


class _ReadingMark(NamedTuple):
    """How a reading stood between two steps, when all its spans had ended."""

    position: int
    hash: bytes
    reading: "_SpanReader"
    lengths: tuple[int, int, int]
    """Its activity's lists have grown since."""

    def is_inherited_by(self, reader: ThreadReader) -> bool:
        commit = reader.commit_at(self.position) if self.position <= reader.row.base else None
        return commit is not None and commit.hash == self.hash

    def resumed_for(self, reader: ThreadReader) -> "_SpanReader":
        reading = self.reading.copy()
        at, (spans, starts, children) = reading._activity, self.lengths
        at.reader, at.spans = reader, at.spans[:spans]
        at.step_starts, at.children = at.step_starts[:starts], at.children[:children]
        return reading


@dataclass(slots=True)
class _DelegatedChild:
    position: int
    start: ev.ChildStarted
    caller: WorkSpan
    reached: int


class _OpenTask(Struct):
    """A task of the step in flight."""

    span: WorkSpan
    slots: dict[str, WorkSpan] = {}
    failed: list[WorkSpan] = []
    """The calls and the subgraph's tasks that have failed in this attempt."""
    has_tool: bool = False
    questions: dict[str, int] | None = None
    """The position of each that stands, by its slot."""


class _EventReferences(Struct):
    large: Sequence[Reference] = ()


_references_in = msgspec.json.Decoder(list[_EventReferences]).decode


class _SpanReader:
    """Fills an activity from its thread's events, and then those of its children from theirs."""

    _commit: Commit

    def __init__(
        self,
        activity: ThreadActivity,
        pace: Callable[[], object] | None,
        marks: list[_ReadingMark] | None = None,
    ) -> None:
        """It adds to `marks` as it reads."""
        self._activity, self._pace, self._marks = activity, pace, marks
        self._tasks: dict[int, dict[ev.TaskKey, _OpenTask]] = {ev.TOP: {}}
        """By scope."""
        self._hosts: dict[int, _OpenTask] = {}
        self._delegations: list[_DelegatedChild] = []
        self._delegating: dict[tuple[ev.Address, str], _DelegatedChild] = {}
        self._staged: list[ev.Write] = []
        self._arguments = LastArguments()
        self._model_keys: set[str] = set()
        self._tool_arguments: dict[str, Wire] = {}
        """Of the tool calls in LangChain's messages that have no result yet, by id."""
        self._known_names: dict[tuple[str, ...], tuple[str, ...]] = {}
        """Like spans share their names, which saves a fifth of a long thread's memory."""
        self._claimed_us = 0
        self._limited: dict[tuple[object, ...], WorkSpan] = {}
        """The open waits for limits, by task and slot."""
        self._references: list[_EventReferences] | None = None

    def read(self, after: int = 0, until: int = LATEST) -> ThreadActivity:
        """The events past `after` count, up to `until`."""
        try:
            self._read_events(until)
        except CorruptLog as error:
            self._activity.damage = str(error)
        except MALFORMED as error:
            problem = f"it does not follow from what precedes it ({error!r})"
            damage = self._activity.reader.damage(self._activity.position, problem)
            self._activity.damage = str(damage)
        if after:
            spans = self._activity.spans
            spans[:] = [span for span in spans if span.position > after or span.ended > after]
        self._read_children(after)
        return self._activity

    def copy(self) -> Self:
        """Only between steps. The two share their activity's lists."""
        twin = copy(self)
        twin._activity = replace(self._activity, models=set(self._activity.models))
        twin._tasks, twin._hosts, twin._limited = {ev.TOP: {}}, {}, {}
        twin._delegations, twin._delegating, twin._staged = [], {}, list(self._staged)
        twin._arguments = LastArguments(dict(self._arguments.latest))
        twin._model_keys, twin._tool_arguments = set(self._model_keys), dict(self._tool_arguments)
        return twin

    def _leave_mark(self) -> None:
        at, marks = self._activity, self._marks
        if marks is None or self._limited:
            return
        if at.position >= (marks[-1].position if marks else 0) + EVENTS_PER_MARK:
            self._read_children()
            lengths = len(at.spans), len(at.step_starts), len(at.children)
            marks.append(_ReadingMark(at.position, self._commit.hash, self.copy(), lengths))

    def _read_children(self, after: int = 0) -> None:
        delegations, self._delegations = self._delegations, []
        for delegation in delegations:
            if delegation.position > after:
                self._read_child(delegation)

    def _read_events(self, until: int) -> None:
        activity, handler_of = self._activity, _HANDLERS.get
        for commit, events in activity.reader.read(activity.position or 1):
            if commit.position > until:
                return
            if self._pace:
                self._pace()
            if activity.status is Status.RUNNING and type(events[0]) not in _BEGIN_A_CALL:
                activity.seconds += max(commit.time_us - activity.time_us, 0) / 1e6
            self._commit, self._references, activity.time_us = commit, None, commit.time_us
            for event in events[
                activity.position + 1 - commit.position : until + 1 - commit.position
            ]:
                activity.position += 1
                if handler := handler_of(type(event)):
                    handler(self, event)

    def _read_child(self, delegation: _DelegatedChild) -> None:
        activity, start, caller = self._activity, delegation.start, delegation.caller
        if delegation.reached <= start.reached:
            return
        if (reader := activity.reader.child_at(delegation.position, start.thread)) is None:
            return
        names = *caller.names[:-1], start.agent
        child = ThreadActivity(reader.outline(), names, caller)
        _SpanReader(child, self._pace).read(start.reached, delegation.reached)
        activity.children.append(child)
        failed = [s for s in child.spans if s.kind == "task" and s.error and not s.escaped]
        if failed and child.status is Status.FAILED and (caller.error or caller.escaped):
            _blame(caller, [*caller.causes, *failed])
        replies = [span for span in child.spans if span.kind == "model"]
        caller.is_explained = bool(replies and replies[-1].cut_off)

    # The thread as a whole.

    def _graph_adopted(self, event: ev.GraphAdopted) -> None:
        activity = self._activity
        topology = activity.reader.topologies(event.digest)
        activity.graph, activity.version = topology.name, event.digest
        activity.is_workflow = topology.is_workflow
        for tasks in self._tasks.values() if event.renames else ():
            for node, send in list(tasks):
                tasks[event.renames.get(node, node), send] = tasks.pop((node, send))

    def _claimed(self, _event: ev.Claimed) -> None:
        self._activity.status, self._activity.released = Status.RUNNING, None
        self._claimed_us = self._activity.time_us
        self._end_limit_waits()

    def _submitted(self, _event: ev.Submitted | ev.Resumed) -> None:
        self._activity.status, self._activity.released = Status.SUBMITTED, None

    def _released(self, event: ev.Released) -> None:
        self._activity.status = event.status
        self._end_limit_waits()
        self._activity.released = self._with_texts(event) if event.error else event

    def _forked(self, _event: ev.Forked) -> None:
        activity = self._activity
        self._claimed_us = activity.time_us
        self._end_limit_waits()
        if activity.status is Status.RUNNING:
            activity.status = activity.ending.status if activity.ending else Status.SAFE_POINT
        for span in activity.spans:
            if span.kind == "question" and not span.ended:  # The fork has only now begun to wait.
                span.began_us = activity.time_us

    def _abandoned(self, _event: ev.Abandoned) -> None:
        self._activity.status, self._activity.released = Status.ABANDONED, None
        for scope in list(self._tasks):
            self._close(scope)

    def _turn_started(self, event: ev.TurnStarted) -> None:
        if event.scope == ev.TOP:
            activity = self._activity
            activity.turn += 1
            activity.step_starts.append(activity.position)
            activity.input, activity.ending, self._staged = self._staged, event.ending, []

    def _updated(self, _event: ev.Updated) -> None:
        self._staged = []

    def _step_committed(self, event: ev.StepCommitted) -> None:
        for task in self._tasks.get(event.scope, {}).values():
            if not task.span.is_skipped:
                task.span.error = None  # An update led the thread around it.
        self._close(event.scope)
        if event.scope == ev.TOP:
            self._activity.step, self._activity.ending = event.step, event.ending
            self._activity.step_starts.append(self._activity.position)
            if self._hosts:
                self._tasks, self._hosts = {ev.TOP: {}}, {}
            self._leave_mark()

    def _close(self, scope: int) -> None:
        for task in self._tasks.get(scope, {}).values():
            task.span.ended = task.span.ended or self._activity.position
            for span in task.slots.values():
                span.ended = span.ended or self._activity.position
        self._tasks[scope] = {}

    # Tasks.

    def _begin(self, kind: SpanKind, names: tuple[str, ...], parent: WorkSpan | None) -> WorkSpan:
        at, names = self._activity, self._known_names.setdefault(names, names)
        span = WorkSpan(kind, names, parent, at.position, at.step + 1, at.time_us, None, at.turn)
        at.spans.append(span)
        return span

    def _task(self, event: ev.TaskEvent) -> _OpenTask:
        tasks, key = self._tasks[event.scope], (event.node, event.send)
        if (task := tasks.get(key)) is None:
            host = self._hosts[event.scope].span if event.scope else None
            names = *(host.names if host else self._activity.names), event.node
            task = tasks[key] = _OpenTask(self._begin("task", names, host))
            task.span.send = event.send
        return task

    def _task_started(self, event: ev.TaskStarted) -> None:
        span = self._task(event).span
        span.error, span.ended, span.inner_seconds, span.is_skipped = None, 0, 0.0, False

    def _subgraph_entered(self, event: ev.SubgraphEntered) -> None:
        scope = self._activity.position
        self._hosts[scope], self._tasks[scope] = self._task(event), {}
        self._hosts[scope].span.is_timed = False

    def _written(self, event: ev.ChannelWritten) -> None:
        if event.node is None:
            if event.scope == ev.TOP:
                self._staged.append(ev.Write(event.channel, event.value))
        elif task := self._tasks[event.scope].get((event.node, event.send)):
            if len(self._commit.events) >= LARGE_BYTES or may_refer(self._commit.events):
                task.span.size = max(task.span.size, self._measure(event.value)[0])
            if event.send is not None and not task.has_tool:
                self._note_invalid_call(task, event.value)
            for message in _langchain_messages(event.value):
                self._note_langchain_message(task, message)

    def _note_invalid_call(self, task: _OpenTask, written: Wire) -> None:
        """A call that names no tool, or has bad arguments, is no effect: it only gets a result."""
        match written:
            case [{"role": "tool", "is_error": True, "name": str(name), "content": str(text)}]:
                if not any(span.kind == "question" for span in task.slots.values()):
                    span = self._begin("tool", (*task.span.names[:-1], name), task.span)
                    span.error = ev.Fault(INVALID, text.removeprefix("Error: "))
                    span.ended, span.outcome = span.position, hash(text.partition("\n")[0])

    def _note_langchain_message(self, task: _OpenTask, message: Wire) -> None:
        """A LangGraph app's tools need not be steps, and then only its messages tell of them."""
        match message:
            case {"tool_calls": list(calls)}:
                for call in calls:
                    match call:
                        case {"id": str(id), "arguments": arguments}:
                            self._tool_arguments[id] = arguments
            case {"tool_call_id": str(id), "name": str(name), "content": str(text)}:
                arguments = self._tool_arguments.pop(id, None)
                if arguments is None or any(s.names[-1] == name for s in task.slots.values()):
                    return
                span = self._begin("tool", (*task.span.names[:-1], name), task.span)
                span.arguments = {"args": [arguments], "kwargs": {}}
                span.ended, span.result, span.outcome = span.position, text, hash(text)
                if _MAY_STAND_IN in to_json([arguments, text]):
                    span.digests = str(span.position)  # It may differ from one that looks the same.
                if message.get("is_error"):
                    span.error = _langchain_error(text)

    def _task_completed(self, event: ev.TaskCompleted) -> None:
        task = self._task(event)
        span, task.failed = task.span, []
        self._end_limit_waits(span)
        if event.instead:
            span.is_skipped = True
            return
        span.ended, span.seconds, span.error = self._activity.position, event.us / 1e6, None

    def _task_retried(self, event: ev.TaskRetried) -> None:
        span = self._end_attempt(event)
        span.tries, span.inner_seconds = span.tries + 1, 0.0

    def _task_failed(self, event: ev.TaskFailed) -> None:
        event = self._with_texts(event)
        span = self._end_attempt(event)
        span.ended, span.seconds, span.error = self._activity.position, event.us / 1e6, event.error
        if "Timeout" in event.error.type and not span.causes:
            calls = self._task(event).slots.values()
            for hung in [call for call in calls if not call.ended and call.is_timed][-1:]:
                hung.error = event.error
                _blame(span, [hung])
        if event.scope:
            self._hosts[event.scope].failed.append(span)

    def _end_attempt(self, event: ev.TaskRetried | ev.TaskFailed) -> WorkSpan:
        task = self._task(event)
        self._end_limit_waits(task.span)
        uncaught = {task.slots.get(slot) for slot in event.uncaught}
        causes = [
            span
            for span in task.failed
            if span.parent is task.span
            and not span.is_skipped
            and (span.kind == "task" or span in uncaught or _is_same(span.error, event.error))
        ]
        _blame(task.span, causes)
        task.failed = []
        return task.span

    # Calls.

    def _effect_started(self, event: ev.EffectStarted) -> None:
        if event.key.startswith(AGENTS_NOTE):
            return
        task, slot, kind = self._task(event), effect_slot(event.key, event.occurrence), event.kind
        kind = kind or self._format_1_kind(event)
        outer = next(enclosing_slots(event.key), "") if "#" in event.key else ""
        parent = task.slots.get(outer, task.span)
        if (earlier := task.slots.get(slot)) is None:
            self._activity.step_starts.append(self._activity.position)
        if earlier is None or earlier.kind != kind:
            span = task.slots[slot] = self._begin(kind, self._names(event, kind, parent), parent)
            span.tries = try_of(event.key)
        else:
            span = earlier
            span.began_us, span.ended, span.inner_seconds = self._activity.time_us, 0, 0.0
            span.error, span.causes, span.escaped = None, (), False
        if earlier and earlier.kind == "question":
            earlier.ended = earlier.ended or span.position
        span.seconds, span.is_timed = None, span.is_timed and not event.supplied
        task.has_tool |= kind == "tool"
        if kind != "model":
            restore = self._arguments.restore
            span.arguments = restore(event.key, event.lane, event.op, event.arguments)
            span.digests = "".join(each.digest for each in self._large())
            if event.op is not None and _MAY_STAND_IN in to_json(span.arguments):
                span.digests += str(span.position)  # What it shares with earlier calls is unknown.

    def _format_1_kind(self, event: ev.EffectStarted) -> ev.EffectKind:
        """Later requests are stored as changes, which no longer show what they are."""
        if event.op is not None and event.key in self._model_keys:
            return "model"
        if (kind := format_1_kind(event.key, event.arguments)) == "model":
            self._model_keys.add(event.key)
        return kind

    def _names(self, event: ev.EffectStarted, kind: SpanKind, parent: WorkSpan) -> tuple[str, ...]:
        """A tool goes by its own name, and a graph's model call by its node's."""
        name = step_names(event.key)[-1]
        if parent.kind != "task":
            return *parent.names, name
        if self._activity.is_workflow or kind in ("tool", "agent"):
            return *parent.names[:-1], name
        is_only_call = event.key == "model" or name == parent.names[-1]
        return parent.names if is_only_call else (*parent.names, name)

    def _end_call(self, event: ev.EffectEvent) -> WorkSpan | None:
        task, activity = self._task(event), self._activity
        if (span := task.slots.get(effect_slot(event.key, event.occurrence))) is None:
            return None
        if span.kind != "question" and not span.ended and span.began_us >= self._claimed_us:
            span.seconds = max(activity.time_us - span.began_us, 0) / 1e6
        if span.parent:
            span.parent.inner_seconds += max(activity.time_us - span.began_us, 0) / 1e6
        span.ended = activity.position
        return span

    def _effect_completed(self, event: ev.EffectCompleted) -> None:
        if (span := self._end_call(event)) is None:
            return
        result, span.usage, span.error = event.result, event.usage, None
        span.size, span.outcome = self._measure(result)
        span.result = result if span.size < LARGE_BYTES else None
        if event.settled or type(result) is str or span.kind not in ("model", "tool", "agent"):
            return
        if type(result) is dict and (result.get(TAG) == STAND_IN or "error" in result):
            result = self._with_texts(event).result
        if span.kind == "model":
            self._note_reply(span, result)
        else:
            span.error = tool_error(result) if span.kind == "tool" else _agent_error(result)
            if span.error:
                self._blame_inner_calls(span, self._task(event))

    def _note_reply(self, span: WorkSpan, reply: Wire) -> None:
        if type(reply) is not dict or type(message := reply.get("message")) is not dict:
            return
        if type(model := reply.get("model")) is str and model:
            self._activity.models.add(model)
        if (reason := reply.get("stop_reason")) in _CUT_OFF or message.get("partial"):
            span.cut_off = str(reason or "other")
        span.result = message.get("content")
        if message.get("tool_calls"):
            span.outcome = 0  # It is the calls that say whether the reply was new.

    def _effect_failed(self, event: ev.EffectFailed) -> None:
        if (span := self._end_call(event)) is None:
            return
        if event.void or event.error == PAUSED or event.error.type == "CancelledError":
            span.is_timed = False
            return
        span.error, span.outcome = self._with_texts(event).error, hash(str(event.error))
        self._blame_inner_calls(span, task := self._task(event))
        task.failed.append(span)

    def _blame_inner_calls(self, span: WorkSpan, task: _OpenTask) -> None:
        inner = []
        for each in reversed(task.failed):
            if each.position < span.position:
                break
            if each.parent is span and _is_same(each.error, span.error):
                inner.append(each)
        _blame(span, inner[::-1])

    # Waits and children.

    def _asked(self, event: ev.Asked | ev.Slept) -> None:
        task = self._task(event)
        task.span.is_timed = False
        if event.child is not None:  # The child's own thread has it too.
            return
        earlier = task.slots.get(event.slot)
        self._count_wait(task, event.slot)
        if isinstance(event, ev.Asked) and is_about_effect(event.slot):
            if earlier and not is_held(event.question):
                earlier.error, earlier.seconds = _doubt(earlier.error), None
                earlier.ended = self._activity.position
                return
        elif earlier and not earlier.ended:
            return
        names = task.span.names
        if self._activity.is_workflow and isinstance(event, ev.Asked):
            names = *names[:-1], "question"
        kind: SpanKind = "question" if isinstance(event, ev.Asked) else "sleep"
        span = task.slots[event.slot] = self._begin(kind, names, task.span)
        span.deadline_us = event.deadline_us
        if isinstance(event, ev.Asked):
            span.arguments = event.question

    def _count_wait(self, task: _OpenTask, slot: str) -> None:
        """A question that is asked again keeps its number, and drops the later ones."""
        questions = task.questions or {}
        if slot in questions:
            questions = {each: at for each, at in questions.items() if at < questions[slot]}
        elif not (is_about_effect(slot) and slot in task.slots):
            self._activity.step_starts.append(self._activity.position)
        questions[slot] = self._activity.position
        task.questions = questions

    def _wait_ended(self, event: ev.Answered | ev.Woke | ev.Received) -> None:
        span = self._task(event).slots.get(event.slot)
        if span is None or span.kind not in ("question", "sleep"):
            return
        activity = self._activity
        span.ended = activity.position
        span.seconds = max(activity.time_us - span.began_us, 0) / 1e6
        if isinstance(event, ev.Answered):
            span.result, span.outcome = event.answer, self._measure(event.answer)[1]
            span.deadline_us = None

    def _extension(self, event: ev.Extension) -> None:
        if event.namespace not in (WAITING, ADMITTED) or event.node is None:
            return
        address, data = (event.node, event.send, event.scope), event.data
        task, wait = self._task(ev.TaskStarted(*address)), (*address, data.get("slot"))
        if event.namespace == WAITING:
            key = str(data.get("key") or "")
            parent = task.slots.get(next(enclosing_slots(key), ""), task.span)
            is_named = key and key != "model"
            names = (*parent.names, step_names(key)[-1]) if is_named else parent.names
            span = self._limited[wait] = self._begin("limit", names, parent)
            span.arguments = data.get("limits")
        elif wait in self._limited:
            span, seconds = self._limited.pop(wait), data.get("us", 0) / 1e6
            span.ended, span.seconds = self._activity.position, seconds
            if span.parent and data.get("key"):  # A node's own wait is no part of its time.
                span.parent.inner_seconds += seconds

    def _end_limit_waits(self, task: WorkSpan | None = None) -> None:
        """End the waits for limits that were given up: of one task, or of all."""
        for wait, span in list(self._limited.items()):
            if task in (None, span.task):
                self._limited.pop(wait).ended = self._activity.position

    def _received(self, event: ev.Received) -> None:
        task = self._task(event)
        if event.slot in task.slots:
            self._wait_ended(event)
        elif "@" not in event.slot:  # It did not wait. A child's wait is counted in the child.
            self._count_wait(task, event.slot)

    def _child_started(self, event: ev.ChildStarted) -> None:
        task = self._task(event)
        caller = task.slots.get(event.slot, task.span)
        caller.is_timed = False
        if caller.kind == "tool":  # All subagents may share one tool.
            caller.names = *caller.names[:-1], event.agent
        delegation = _DelegatedChild(self._activity.position, event, caller, event.reached)
        self._delegations.append(delegation)
        self._delegating[event.address, event.slot] = delegation

    def _child_advanced(self, event: ev.ChildAdvanced) -> None:
        if delegation := self._delegating.get((event.address, event.slot)):
            delegation.reached = event.reached

    # The large values of the event at hand.

    def _large(self) -> Sequence[Reference]:
        if self._references is None:
            body = self._commit.events
            self._references = _references_in(body) if may_refer(body) else []
        index = self._activity.position - self._commit.position
        return self._references[index].large if self._references else ()

    def _measure(self, value: Wire) -> tuple[int, int]:
        """The size and the hash of the event's value, with its large parts."""
        text, large = to_json(value), self._large()
        if not large:
            return len(text), hash(text)
        size = len(text) + sum(each.size for each in large if each.kind != "bytes")
        return size, hash((text, *(each.digest for each in large)))

    def _with_texts(self, event: E) -> E:
        """The event with those of its large values that are no longer than a message."""
        if self._large():
            index = self._activity.position - self._commit.position
            unpacker = self._activity.reader.outline(REPLY_BYTES_MAX).unpacker()
            with suppress(BadValue):  # `verify` reports it.
                whole = unpacker.events(self._commit.events, index, index + 1)[index]
                assert isinstance(whole, type(event))
                return whole
        return event


_BEGIN_A_CALL = frozenset({ev.Claimed, ev.Forked, ev.GraphAdopted, ev.Reseeded, ev.Abandoned})
"""After a crash, the time until such a commit is nobody's."""

_HANDLERS: dict[type[ev.Event], Callable[[_SpanReader, Any], None]] = {
    ev.GraphAdopted: _SpanReader._graph_adopted,
    ev.Claimed: _SpanReader._claimed,
    ev.Submitted: _SpanReader._submitted,
    ev.Resumed: _SpanReader._submitted,
    ev.Released: _SpanReader._released,
    ev.Forked: _SpanReader._forked,
    ev.Abandoned: _SpanReader._abandoned,
    ev.TurnStarted: _SpanReader._turn_started,
    ev.Updated: _SpanReader._updated,
    ev.StepCommitted: _SpanReader._step_committed,
    ev.TaskStarted: _SpanReader._task_started,
    ev.SubgraphEntered: _SpanReader._subgraph_entered,
    ev.ChannelWritten: _SpanReader._written,
    ev.TaskCompleted: _SpanReader._task_completed,
    ev.TaskRetried: _SpanReader._task_retried,
    ev.TaskFailed: _SpanReader._task_failed,
    ev.EffectStarted: _SpanReader._effect_started,
    ev.EffectCompleted: _SpanReader._effect_completed,
    ev.EffectFailed: _SpanReader._effect_failed,
    ev.Asked: _SpanReader._asked,
    ev.Slept: _SpanReader._asked,
    ev.Answered: _SpanReader._wait_ended,
    ev.Woke: _SpanReader._wait_ended,
    ev.Extension: _SpanReader._extension,
    ev.Received: _SpanReader._received,
    ev.ChildStarted: _SpanReader._child_started,
    ev.ChildAdvanced: _SpanReader._child_advanced,
}


def _blame(span: WorkSpan, causes: Sequence[WorkSpan]) -> None:
    span.causes = causes
    for cause in causes:
        cause.escaped = True


def _is_same(inner: ev.Fault | None, outer: ev.Fault | None) -> bool:
    """Whether `outer` is the error `inner`, or was raised from it."""
    if inner is None or outer is None:
        return False
    return str(inner) == str(outer) or f"{inner}\n" in outer.traceback


def _doubt(error: ev.Fault | None) -> ev.Fault:
    if error is None or error.type == "InDoubt":
        return error or ev.Fault("InDoubt", "it was cut off, and may have taken effect")
    return ev.Fault("InDoubt", str(error), error.traceback)


def tool_error(outcome: Wire) -> ev.Fault | None:
    """A tool's effect completes whatever the tool raises, with one of these outcomes."""
    match outcome:
        case {"error": str(text), "traceback": str(traceback)}:
            kind, colon, message = text.partition(": ")
            # A very long text is left unread, and its stand-in names no class.
            return ev.Fault(kind, message, traceback) if colon else ev.Fault("an error", text)
        case {"error": str(text), "lost": True}:
            return ev.Fault("CallLost", text)
        case {"error": str(text)} if len(outcome) == 1:
            return ev.Fault(REFUSED, text)
    return None


def _langchain_messages(written: Wire) -> list[Wire]:
    """Those that a saver's write, or the change that a hosted app's write is, adds to a list."""
    if type(written) is dict and written.get(TAG) == NAMED:
        written = written["v"][1]
    items = written if type(written) is list else ()
    return [item for item in items if type(item) is dict and "lc" in item]


def _langchain_error(text: str) -> ev.Fault:
    """A ToolNode gives the model the repr of what a tool raised, and then some advice."""
    if raised := re.match(r"Error: (\w+)\((.*)\)\n", text):
        return ev.Fault(raised[1], raised[2])
    return ev.Fault(REFUSED, text.removeprefix("Error: "))


def _agent_error(outcomes: Wire) -> ev.Fault | None:
    match outcomes:
        case [{"reason": reason}]:
            return ev.Fault(REFUSED, f"it gave no report: {to_json(reason).decode()}")
    return None
