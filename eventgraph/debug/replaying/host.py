"""Runs one attempt with the engine's own `Attempt` and `Context`, on this OS thread."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET, structs

from eventgraph.agents.subagents.agent import agent_graphs
from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import NodeTimeout
from eventgraph.core.events import TOP, Event, Fault, TaskKey
from eventgraph.core.state import (
    Frame,
    Question,
    Task,
    Thread,
    effect_slot,
    is_about_effect,
    is_held,
)
from eventgraph.core.status import Status
from eventgraph.debug.replaying.offline import Guard, new_loop
from eventgraph.debug.replaying.reports import Differs, Kind, failing, mismatch, twin
from eventgraph.engine.bridge import Bridge
from eventgraph.engine.calls import Start
from eventgraph.engine.effects import EffectCall, is_nested
from eventgraph.engine.options import Options
from eventgraph.engine.outcomes import STOPPED, Outcome
from eventgraph.engine.policy import Treatment, default_treatment
from eventgraph.engine.pool import ThreadPool
from eventgraph.engine.reading import StateReader
from eventgraph.engine.run import Run
from eventgraph.engine.steps import GraphRun
from eventgraph.engine.tasks import Attempt, TaskRunner
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function
from eventgraph.log.journal import Journal, Ticket
from eventgraph.log.log import Log
from eventgraph.log.reader import Folded
from eventgraph.log.threads import Threads
from eventgraph.models.durable import stored_request

# Raising a recorded error again, so that the node's `except` clauses treat it as they did.


class _Recorded:
    """Has the original's class and message. Its other attributes were never logged."""

    args: tuple[str, ...]

    def __str__(self) -> str:
        return self.args[0]


def rebuild(fault: Fault) -> Exception:
    """Nothing is imported and no `__init__` runs: the name picks among the classes in memory."""
    named = [kind for kind in dict.fromkeys(_kinds(Exception)) if kind.__name__ == fault.type]
    exact = [kind for kind in named if f"\n{_as_printed(kind)}" in fault.traceback]
    candidates = exact or named
    # Namesakes, such as those of a reloaded module, may each be the one that is caught.
    for bases in (candidates, candidates[-1:]):
        with suppress(TypeError):  # A final class, or namesakes that cannot be combined.
            return _instance(fault, bases or [Exception])
    return _instance(fault, [Exception])


def _instance(fault: Fault, bases: list[type[Exception]]) -> Exception:
    kind: type[Exception] = type(fault.type, (_Recorded, *bases), {})
    error = kind.__new__(kind)
    error.args = (fault.message,)
    error.add_note(f"Raised again from the log, which has:\n{fault.traceback}".rstrip())
    return error


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    if not issubclass(base, _Recorded):
        yield base
        for kind in base.__subclasses__():
            yield from _kinds(kind)


def _as_printed(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


# What the log says of a task's attempts, beyond what the fold keeps.


@dataclass(frozen=True)
class End:
    """How an attempt ended, and the circumstances that it ran in."""

    event: ev.TaskCompleted | ev.TaskFailed | ev.TaskRetried | ev.Asked | ev.Slept
    channels: Channels
    thread: str
    seed: str


@dataclass
class RecordedAttempt:
    """A task's latest attempt."""

    number: int = 1
    end: End | None = None
    """None while it runs, and so for good if it was cut off."""
    faults: dict[str, ev.Fault] = field(default_factory=dict)
    """Of the effects that raised, by slot."""
    required: list[str] = field(default_factory=list)
    """The slots that it is known to have reached. What it recalled is not logged again."""
    retried: list[tuple["RecordedAttempt", Task]] = field(default_factory=list)
    """The attempts that `Retry` or an update got past, each with the task as it left it.

    A `recover` drops them, since the code may have been changed before it.
    """
    failure: ev.Fault | None = None
    """What the task failed with, until it starts again."""
    _first_path: list[str] = field(default_factory=list)
    """The slots that attempts numbered 1 have reached, which the next such attempt recalls."""
    _starts: Counter[str] = field(default_factory=Counter)

    @property
    def fault(self) -> ev.Fault | None:
        event = self.end and self.end.event
        return event.error if isinstance(event, ev.TaskFailed | ev.TaskRetried) else None

    @property
    def asked(self) -> ev.Asked | ev.Slept | None:
        """The question or the sleep that it ended on."""
        event = self.end and self.end.event
        return event if isinstance(event, ev.Asked | ev.Slept) else None

    def keep_retried(self, end: End, task: Task) -> None:
        """Copies are kept, since the fold and `follow` go on changing the originals."""
        required = list(self._first_path if self.number == 1 else self.required)
        take = replace(self, end=end, faults=dict(self.faults), required=required, retried=[])
        effects = {slot: structs.replace(effect) for slot, effect in task.effects.items()}
        questions = {slot: structs.replace(asked) for slot, asked in task.questions.items()}
        self.retried.append((take, Task(task.position, effects=effects, questions=questions)))

    def note_update(self, task: Task | None) -> None:
        """On other values a task may go another way, so the way that it went is kept apart."""
        if task and self.end and self.asked and self.required:
            self.keep_retried(self.end, task)
        self.required, self._first_path = [], []

    def follow(self, event: ev.TaskEvent) -> None:
        match event:
            case ev.TaskStarted():
                self._start()
            case ev.TaskFailed():
                self.failure = event.error
            case ev.TaskRetried():
                self.number, self.end, self.required = event.attempt + 1, None, []
            case ev.EffectsDiscarded():
                self.end = None
            case ev.EffectStarted():
                self._reach(slot := effect_slot(event.key, event.occurrence))
                self._starts[slot] += 1
                self.faults.pop(slot, None)
            case ev.EffectCompleted():
                slot = effect_slot(event.key, event.occurrence)
                if event.settled or self._starts[slot] > 1:
                    self._forget_after(slot)
            case ev.EffectFailed():
                self.faults[effect_slot(event.key, event.occurrence)] = event.error
            case ev.Asked() | ev.Reworded():
                self._reach(event.slot)

    def _start(self) -> None:
        """The task goes the same way again, unless it took a change to its code to get further."""
        if self.failure:
            causes = {fault.type for fault in self.faults.values()} | {NodeTimeout.__name__}
            self._first_path = self._first_path if self.failure.type in causes else []
            self.retried = []
        if not self.asked:
            self.required = list(self._first_path)
        self.number, self.end, self.failure = 1, None, None

    def _reach(self, slot: str) -> None:
        self.required.append(slot)
        if self.number == 1:
            self._first_path.append(slot)

    def _forget_after(self, slot: str) -> None:
        """The effect has a new outcome, so what followed its earlier one need not follow now."""
        for slots in (self.required, self._first_path):
            if slot in slots:
                del slots[slots.index(slot) + 1 :]


# Serves one attempt its recorded effects and answers, and notes where it leaves the script.


class RecordedEffects:
    def __init__(self, task: Task, take: RecordedAttempt, *, concurrent: bool) -> None:
        """`concurrent` lets calls with one key come in another order than the recorded one."""
        self._task, self._take, self._concurrent = task, take, concurrent
        self._held = {
            slot: question.value
            for slot, question in task.questions.items()
            if is_about_effect(slot) and not question.child and is_held(question.value)
        }
        self._calls = {slot: (e.key, e.arguments) for slot, e in task.effects.items()} | {
            slot: (asked["effect"], asked["arguments"]) for slot, asked in self._held.items()
        }
        """The key and the arguments of each effect that began or was held."""
        self._keys = dict.fromkeys(key for key, _ in self._calls.values())
        self._reached: set[str] = set()
        self.blank_task = self._blank()
        self.differs: Differs | None = None
        """The first departure. It is not raised, since the node might catch it."""

    def _blank(self) -> Task:
        """The task for the engine to see.

        No effect has a result, so each comes to `intercept`. Every answer is unbound, so the
        engine gives it and tells `hear` which question it went to.
        """
        task, pending = self._task, self._take.asked
        effects = {
            s: structs.replace(e, in_flight=False, completed=None) for s, e in task.effects.items()
        }
        questions = {
            slot: structs.replace(question, unbound=True)
            for slot, question in task.questions.items()
            if not (pending and pending.slot == slot) and slot not in self._held
        }
        return Task(task.position, effects=effects, questions=questions)

    @contextmanager
    def intercept(self, call: EffectCall) -> Iterator[None]:
        """Every way through here supplies a result or raises, so no function is ever called."""
        slot = self._slot_of(call)
        if slot is None:
            call.pause(Status.CANCELLED)
        self._reached.add(slot)
        treatment = default_treatment(
            "replay", has_result=self._has_outcome(slot), repeatable=call.repeatable
        )
        if treatment is Treatment.HELD:
            call.pause(Status.INTERRUPTED)
        if completed := self._task.effects[slot].completed:
            call.reuse(completed.result)
        elif fault := self._take.faults.get(slot):
            raise rebuild(fault)
        else:  # The node went on without it, so it had stopped waiting.
            raise TimeoutError(f"Effect {call.key!r} never ended in the recording.")
        yield

    def hear(self, event: ev.Event) -> None:
        if isinstance(event, ev.Slept):
            self._hear_sleep(event.slot)
        elif isinstance(event, ev.Asked | ev.Reworded):
            self._hear_question(event)

    def _hear_sleep(self, slot: str) -> None:
        """Every sleep is over at once, but for the one that the log ends in."""
        pending = self._take.asked
        is_over = not (pending and pending.slot == slot)
        self.blank_task.questions[slot] = Question(0, None, None, answered=is_over)

    def _hear_question(self, event: ev.Asked | ev.Reworded) -> None:
        self._reached.add(event.slot)
        recorded, pending = self._task.questions.get(event.slot), self._take.asked
        if recorded is None:
            self._note(self._beyond("question", "it asks a new question.", event.question))
            return
        self._note(mismatch("question", "its question differs.", recorded.value, event.question))
        if isinstance(event, ev.Asked) and not (pending and pending.slot == event.slot):
            summary = "the recorded answer does not fit the type that it asks for."
            self._note(Differs("question", summary, plain(recorded.answer)))

    def check_nothing_is_left_out(self) -> None:
        effects, questions = self._task.effects, self._task.questions
        for slot in self._take.required:
            if slot in self._reached or is_nested(slot, effects):
                continue
            if slot in self._calls:
                kind, what, shown = _call(*self._calls[slot])
                raise Differs(kind, f"it no longer makes {what}.", plain(shown))
            if question := questions.get(slot):
                raise Differs("question", "it no longer asks this.", plain(question.value))
        if isinstance(self._take.asked, ev.Slept):
            raise Differs("question", "it no longer sleeps where the log ends.")

    def _slot_of(self, call: EffectCall) -> str | None:
        """The recorded effect that this call is. If there is none, that is noted."""
        calls, key = self._calls, twin(call.key, self._keys)
        slot = effect_slot(key, call.occurrence)
        kind, what, shown = _call(key, call.arguments)
        slots = [slot] if slot in calls else []
        if self._concurrent:
            slots += (other for other, (its_key, _) in calls.items() if its_key == key)
        first = None
        for candidate in (each for each in slots if each not in self._reached):
            *_, recorded = _call(key, calls[candidate][1])
            differs = mismatch(kind, f"{what} differs.", recorded, shown)
            if differs is None:
                return candidate
            first = first or differs
        self._note(first or self._beyond(kind, f"it newly makes {what}.", shown))
        return None

    def _has_outcome(self, slot: str) -> bool:
        """False if the effect is held or in doubt, or its function asked the open question."""
        if slot in self._held:
            return False
        asked, effect = self._take.asked, self._task.effects[slot]
        if effect.completed or not asked:
            return True
        return not (effect.in_flight or is_nested(asked.slot, [slot]))

    def _beyond(self, kind: Kind, summary: str, shown: Wire) -> Differs:
        """It does what the log lacks, perhaps by getting past the failure that the log ends on."""
        if self._take.fault and self._reached.issuperset(self._task.effects):
            return failing(self._take.fault, None)
        return Differs(kind, summary, UNSET, plain(shown))

    def _note(self, differs: Differs | None) -> None:
        self.differs = self.differs or differs


def _call(key: str, arguments: Wire) -> tuple[Kind, str, Wire]:
    """The kind of a divergence in this call, its name in a sentence, and what to compare."""
    if request := stored_request(arguments):
        return "model_request", f"the model request {key!r}", request
    return "effect", f"the call of effect {key!r}", arguments


# Runs one attempt with the engine's own `Attempt` and `Context`, on this OS thread.


T = TypeVar("T")
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class ReplayHost:
    """The driver of a replay's attempts. Its async nodes share one loop, as an engine's do."""

    def __init__(self, log: Log, context: Any, wrap: Wrap | None) -> None:
        self.log, self._threads, self._context, self._wrap = log, log._threads, context, wrap
        self._loop = asyncio.Runner(loop_factory=new_loop)
        self.guard = Guard()
        self.agents: dict[str, Graph] = {}
        """The graphs of the agents that the latest attempt ran, by their effects' slots."""
        self.bridge = Bridge(ThreadPool(), self._threads.queue)

    def perform(
        self,
        reader: StateReader,
        step: int,
        key: TaskKey,
        received: Channels,
        take: RecordedAttempt,
        prompter: RecordedEffects,
    ) -> Outcome:
        """`step` is how many steps the task's graph had committed."""
        (node, send), end = key, take.end
        function = reader.program.nodes[node].body
        assert end is not None
        assert isinstance(function, Function)
        if self._wrap:
            function = structs.replace(function, call=self._wrap(function.call))
        task = prompter.blank_task
        frame = Frame(reader.program.topology, received, step, tasks={node: task})
        frame.send_tasks = {} if send is None else {send: task}
        thread = Thread(frames={TOP: frame}, seed=end.seed)
        journal = _Unwritten(end.thread, thread, self._threads, prompter.hear)
        options = Options(1, 1, context=self._context, interceptors=[prompter.intercept])
        run = _Rehearsal(self._threads, Start(journal, reader, options, "run", []), self)
        runner = TaskRunner(GraphRun(run, reader, TOP, lambda _event: None), node, send, received)
        runner.folded = task
        attempt = Attempt(runner, function, take.number)
        self.agents = {}
        token = agent_graphs.set(self.agents)
        try:
            if function.is_async:
                self.spawn(attempt, None)
            else:
                copy_context().run(attempt.call)
        finally:
            attempt.is_over = True
            agent_graphs.reset(token)
        return run.outcome()

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        run = partial(self._loop.run, attempt.acall(awaitable), context=copy_context())
        attempt.run.report(attempt, _off_loop(run))

    def wake(self) -> None:
        """Nothing waits."""

    def close(self) -> None:
        _off_loop(self._loop.close)


def _off_loop(function: Callable[[], T]) -> T:
    """Call it here, unless this OS thread is already running a loop, as a notebook's is."""
    if asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class _Unwritten(Journal):
    """Shows its events to a listener, and neither folds nor stores them."""

    def __init__(
        self, name: str, thread: Thread, threads: Threads, hear: Callable[[Event], None]
    ) -> None:
        super().__init__(name, 0, Folded(thread), threads.queue, threads.topologies)
        self._hear = hear

    def record(self, event: Event) -> None:
        self._hear(event)

    def seal(self, *, progress: bool = False) -> Ticket | None:
        return None


class _Rehearsal(Run):
    """A run that never claims its thread or takes a step. It only receives one outcome."""

    def __init__(self, threads: Threads, start: Start, stage: ReplayHost) -> None:
        super().__init__(threads, start, stage, streaming=False)
        self._reported: Outcome = STOPPED

    def report(self, attempt: Attempt, outcome: Outcome) -> None:
        self._reported = outcome

    def progressed(self) -> None:
        """There is nothing to store."""

    def outcome(self) -> Outcome:
        if self._abort:
            raise self._abort
        return self._reported
