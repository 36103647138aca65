"""A workflow's thread as its steps.

To the engine a workflow is one task, and what it calls are that task's effects. To a person each
of those is a step. So they are numbered in the order in which they began, with the inputs, the
questions, the sleeps and the returns, and in a workflow's thread a step number means one of these:

    0  input     topic="owls"
    1  research  ("owls")           -> "..."
    2    search  ("owls", page=1)   -> [...]      called by step 1
    3  question  "Publish?"         -> True
    4  return                       -> "Done."

The fold does the counting, in `Thread.steps_begun`. A step that runs again keeps its number.

What becomes of a step at the point where its thread is forked:

- A step was in flight, and the source has ended it: it has the source's outcome, and does not run.
- It was in flight, and went on to call steps or to ask: it is entered again, and is held first
  unless it is repeatable. Its earlier steps keep their results.
- It was in flight, and the source has not ended it: it is in doubt, unless it is repeatable.
- The step failed the run: it runs again.
- A what-if's `values` change the arguments of an earlier step: that is a new call: live if it is
  repeatable, and else held.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, TypeAlias

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import dict_wire
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.showing import as_row
from eventgraph.core.state import (
    PAUSED,
    SLEEP,
    Effect,
    Question,
    Task,
    Thread,
    effect_slot,
    is_about_effect,
    is_held,
)
from eventgraph.log.views import Step, checkpoint_id

StepKind: TypeAlias = ev.EffectKind | Literal["input", "question", "sleep", "receive", "return"]
StepStatus: TypeAlias = Literal[
    "completed", "failed", "running", "waiting", "held", "in_doubt", "stopped"
]

_Place: TypeAlias = tuple[ev.Address, str]
"""A task, and a slot in it."""

_RESULT = "result"
_WAITS: tuple[StepStatus, ...] = ("waiting", "held", "in_doubt")
_NO_OUTCOME = {"seconds": None, "stored_result": UNSET, "error": None, "usage": None, "ended": 0}
_TIMED_OUT = ev.Fault("Timeout", "nobody answered in time")
_FORKED = ev.Fault("Forked", "the thread was forked while it ran")
_INNERMOST_CALLER = re.compile(r"(.*)#(\d+)/", re.DOTALL)
_CALLER_END = re.compile(r"#\d+/")
_NOT_OF_THE_NAME = re.compile(r"^(?:tool|agent|graph|http):|~try\d+$")
_TRY = re.compile(r"~try(\d{1,9})$")


class WorkflowStep(Step, frozen=True, kw_only=True):
    """A line of a workflow's history. `nodes` holds its name, and `time` is when it began.

    A fork at its `checkpoint_id` keeps it, with the steps that it called and all earlier ones.
    """

    kind: StepKind
    position: int
    """The position of its first event."""
    last: int
    """The position of its checkpoint."""
    key: str = ""
    """Its effect's key, with those of the effects that enclose it."""
    slot: str = ""
    """Its name within its task."""
    callers: tuple[str, ...] = ()
    """The names of the steps that it is inside, from the outermost down."""
    parent: int | None = None
    """The number of the innermost of those."""
    status: StepStatus = "running"
    tries: int = 1
    seconds: float | None = None
    """How long its last try took, or it waited. None unless this thread saw that end."""
    supplied: bool = False
    """Its function was not called: the result is a recorded one, a stub or an answer."""
    stored_arguments: Wire = None
    stored_result: Wire = UNSET
    error: ev.Fault | None = None
    usage: ev.Usage | None = None
    ended: int = 0
    """The position of the event that ended it."""

    @property
    def name(self) -> str:
        return self.nodes[0]

    @property
    def args(self) -> list[Any]:
        return list(plain(self.stored_arguments["args"]))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(plain(self.stored_arguments["kwargs"]))

    @property
    def result(self) -> Any:
        """The result or the answer as plain data, or None if there is none."""
        return None if self.stored_result is UNSET else plain(self.stored_result)


as_row(
    WorkflowStep,
    *("step", "name", "kind", "status", "args", "kwargs", "result", "error", "tries", "seconds"),
    *("parent", "nodes", "writes", "next_nodes", "checkpoint_id", "time"),
)


class WorkflowSteps:
    """Builds the steps of the thread `name` as it is given the thread's events."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread = Thread()
        """The state as far as it has been read. The reader folds it."""
        self.steps: list[WorkflowStep] = []
        self._numbers: dict[tuple[int, str], int] = {}
        """The steps of the run under way, by their task's position and their slot."""
        self._unended: dict[int, datetime] = {}
        """When the latest try of each began."""
        self._callers: set[int] = set()
        self._subjects: dict[int, int] = {}
        """The step that each event is about, by the event's position."""

    def at(self, position: int) -> WorkflowStep:
        """The step that the event is about, or else the last to have begun, or else the first."""
        if position in self._subjects:
            return self.steps[self._subjects[position]]
        begun = bisect_right(self.steps, position, key=lambda step: step.position)
        return self.steps[max(begun - 1, 0)]

    def take(self, event: ev.Event, time: datetime) -> None:
        """Follow the event that has just been folded into `thread`."""
        match event:
            case ev.EffectEvent():
                self._take_in_slot(event, effect_slot(event.key, event.occurrence), time)
            case ev.Asked() | ev.Slept() | ev.Answered() | ev.Woke() | ev.Received():
                self._take_in_slot(event, event.slot, time)
            case ev.Routed(scope=ev.TOP):
                self._take_commit(event, time)
            case ev.TaskFailed():
                self._extend_latest("failed")
            case ev.Released():
                self.stop("running")
                self._extend_latest(*_WAITS)
            case ev.Claimed() | ev.Forked():
                self.stop("running")
            case ev.Abandoned():
                self.stop("running", *_WAITS)

    def stop(self, *statuses: StepStatus) -> None:
        """Note that the steps which stand so have been cut off."""
        for number in self._unended:
            if self.steps[number].status in statuses:
                self._change(number, status="stopped")

    def _take_commit(self, event: ev.Routed, time: datetime) -> None:
        self.stop("running", *_WAITS)
        if isinstance(event, ev.TurnStarted):
            given = [(write.channel, write.value) for write in self.thread.input]
            arguments = {"args": [], "kwargs": dict_wire(given)}
            number = self._begin("input", "input", time, arguments, status="completed")
            self._change(number, writes=[channel for channel, _ in given])
        else:
            number = self._begin("return", "return", time, _call(), status="completed")
            if result := self.thread.top.channels.cells.get(_RESULT):
                self._change(number, writes=[_RESULT], stored_result=result.value)
        self._unended.clear()
        self._numbers.clear()

    def _take_in_slot(self, event: ev.TaskEvent, slot: str, time: datetime) -> None:
        task = self.thread.frames[event.scope].task(event.node, event.send)
        assert task is not None
        if self.thread.steps_begun > len(self.steps):
            self._numbers[task.position, slot] = self._begin_in_slot(task, slot, time)
        if (number := self._numbers.get((task.position, slot))) is None:
            return  # A subagent's question, which the task only passes on.
        self._subjects[self.thread.position] = number
        if isinstance(event, ev.EffectEvent):
            self._follow_effect(self.steps[number], event, task.effects[slot], time)
        elif not is_about_effect(slot):
            self._follow_wait(self.steps[number], event, task.questions[slot], time)
        elif isinstance(event, ev.Asked):
            self._change(number, status="held" if is_held(event.question) else "in_doubt")

    def _follow_effect(
        self, step: WorkflowStep, event: ev.EffectEvent, effect: Effect, time: datetime
    ) -> None:
        match event:
            case ev.EffectStarted():
                self._unended[step.step] = time
                self._change(
                    step.step,
                    kind=effect.kind,
                    status="running",
                    tries=step.tries + (step.status != "waiting"),
                    supplied=event.supplied,
                    stored_arguments=effect.arguments,
                    **_NO_OUTCOME,
                )
            case ev.EffectCompleted(result=result, usage=usage):
                supplied = step.supplied or event.settled
                self._end(step.step, time, stored_result=result, usage=usage, supplied=supplied)
            case ev.EffectFailed(error=error) if error == PAUSED or event.void:
                self._change(step.step, status="waiting" if error == PAUSED else "stopped")
            case ev.EffectFailed(error=error):
                self._end(step.step, time, status="failed", error=error)

    def _follow_wait(
        self, step: WorkflowStep, event: ev.TaskEvent, wait: Question, time: datetime
    ) -> None:
        match event:
            case ev.Received():
                self._end(step.step, time, stored_result=UNSET if wait.timed_out else wait.answer)
            case ev.Asked(question=question):
                self._unended.setdefault(step.step, time)
                self._change(
                    step.step, status="waiting", stored_arguments=_call(question), **_NO_OUTCOME
                )
            case ev.Answered(answer=answer):
                self._end(step.step, time, stored_result=answer)
            case ev.Woke() if step.kind == "question":
                self._end(step.step, time, status="failed", error=_TIMED_OUT)
            case ev.Woke():
                self._end(step.step, time)

    def _begin_in_slot(self, task: Task, slot: str, time: datetime) -> int:
        key = slot.partition(":")[2] if is_about_effect(slot) else slot[1:]
        details: dict[str, Any] = {"slot": slot}
        if caller := _INNERMOST_CALLER.match(key):
            outer_slot = effect_slot(caller[1], int(caller[2]))
            if (parent := self._numbers.get((task.position, outer_slot))) is not None:
                outer = self.steps[parent]
                details |= {"parent": parent, "callers": (*outer.callers, outer.name)}
                self._callers.add(parent)
        if not is_about_effect(slot):
            if (topic := task.questions[slot].topic) is not None:
                call = _call(topic) if topic else _call()
                return self._begin("receive", "receive", time, call, status="waiting", **details)
            kind: StepKind = "sleep" if slot.startswith(SLEEP) else "question"
            return self._begin(kind, kind, time, _call(), status="waiting", **details)
        name = step_names(key)[-1]
        held = task.questions[slot].value if slot in task.questions else None
        arguments = held.get("arguments") if isinstance(held, dict) else _call()
        return self._begin(
            "plain", name, time, arguments, key=key, tries=try_of(key) - 1, **details
        )

    def _begin(
        self, kind: StepKind, name: str, time: datetime, arguments: Wire, **details: Any
    ) -> int:
        number, position = len(self.steps), self.thread.position
        if number - 1 in self._unended:  # A fork there takes its end from this thread.
            self._move_checkpoint(number - 1, position - 1)
        ready, checkpoint = self.thread.top.ready, checkpoint_id(self.name, position)
        details |= {"position": position, "last": position, "stored_arguments": arguments}
        self.steps.append(
            WorkflowStep(number, [name], [], ready, checkpoint, time, kind=kind, **details)
        )
        self._unended[number] = time
        return number

    def _end(self, number: int, time: datetime, **outcome: Any) -> None:
        began, step = self._unended.pop(number, time), self.steps[number]
        # An effect that was cut off is ended by a person or a fork, at any later time.
        is_timed = step.status == "running" or step.kind in ("question", "sleep", "receive")
        seconds = max((time - began).total_seconds(), 0.0) if is_timed else None
        if number == len(self.steps) - 1 or number in self._callers:
            self._move_checkpoint(number, self.thread.position)
        outcome.setdefault("status", "completed")
        self._change(number, seconds=seconds, ended=self.thread.position, **outcome)

    def _extend_latest(self, *statuses: StepStatus) -> None:
        """A fork at the step that stopped the run asks the same question, or tries it again."""
        number = len(self.steps) - 1 if self.steps else None
        while number is not None:
            if self.steps[number].status in statuses:
                self._move_checkpoint(number, self.thread.position)
            number = self.steps[number].parent

    def _move_checkpoint(self, number: int, position: int) -> None:
        self._change(number, last=position, checkpoint_id=checkpoint_id(self.name, position))

    def _change(self, number: int, **changes: Any) -> None:
        self.steps[number] = replace(self.steps[number], **changes)


def step_names(key: str) -> list[str]:
    """The name of the step with this effect's key, after those of the steps that it is inside."""
    return [_NOT_OF_THE_NAME.sub("", part) for part in _CALLER_END.split(key)]


def try_of(key: str) -> int:
    """Which try of a step under a `Retry` has this key. Each is a step of its own."""
    return int(mark[1]) if (mark := _TRY.search(key)) else 1


def _call(*args: Wire) -> Wire:
    return {"args": list(args), "kwargs": {}}


# The steps that are in flight at a fork


def ends_for_fork(fork: Thread, later: Iterable[ev.Event]) -> list[ev.EffectEvent]:
    """The events that end a new fork's steps in flight, given the source's `later` events.

    Such a step began before the fork, so the fork gets its outcome, and pays nothing for it. One
    that went on to call steps, or to ask, must be entered again for the fork to reach those: it is
    given no outcome, and the rule for forks decides whether it runs. One that the source has not
    ended stays in doubt.
    """
    in_flight = {
        (address, slot)
        for address, task in fork.tasks()
        for slot, effect in task.effects.items()
        # A child is forked and goes on, and a doubt that is open is the fork's to settle.
        if effect.in_flight and slot not in task.children and slot not in task.questions
    }
    ends: dict[_Place, ev.EffectCompleted | ev.EffectFailed] = {}
    entered = {
        (address, outer)
        for address, task in fork.tasks()
        for slot in task.children
        if task.effects[slot].in_flight
        for outer in enclosing_slots(task.effects[slot].key)
    }
    for event in later if in_flight else ():
        if isinstance(event, ev.Routed | ev.Abandoned) and event.scope == ev.TOP:
            break
        match event:
            case ev.EffectStarted():
                entered.update((event.address, slot) for slot in enclosing_slots(event.key))
            case ev.EffectCompleted() | ev.EffectFailed():
                place = event.address, effect_slot(event.key, event.occurrence)
                if place in in_flight and not isinstance(ends.get(place), ev.EffectCompleted):
                    ends[place] = event
                if isinstance(event, ev.EffectFailed) and event.error == PAUSED:
                    entered.add(place)
            case ev.TaskFailed() | ev.TaskRetried():
                entered.update((event.address, slot) for slot in event.uncaught)
    return [_inherited(end, is_entered_again=place in entered) for place, end in ends.items()]


def _inherited(
    end: ev.EffectCompleted | ev.EffectFailed, *, is_entered_again: bool
) -> ev.EffectEvent:
    if is_entered_again:
        return ev.EffectFailed(
            *end.address, key=end.key, occurrence=end.occurrence, error=_FORKED, void=True
        )
    return replace(end, usage=None) if isinstance(end, ev.EffectCompleted) else end


def enclosing_slots(key: str) -> Iterator[str]:
    """The slots of the effects that the one with this key is inside, the innermost first."""
    while caller := _INNERMOST_CALLER.match(key):
        key = caller[1]
        yield effect_slot(key, int(caller[2]))
