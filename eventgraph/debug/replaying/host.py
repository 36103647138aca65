"""One attempt of a node, run against its recording.

A `RecordedAttempt` is what the log says of the attempt. `RecordedEffects` serves the node the
effects and answers in it, and notes where the node departs from them. `ReplayHost` is the
`TaskHost` that puts those behind an ordinary `Context`, and stores nothing.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context as Variables
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from msgspec import UNSET, structs

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import REDACTED, Wire
from eventgraph.core.errors import EventgraphError, NodeTimeout
from eventgraph.core.events import TOP, Event, TaskKey
from eventgraph.core.state import (
    Question,
    Task,
    Thread,
    effect_slot,
    is_about_effect,
    is_held,
)
from eventgraph.core.status import Status
from eventgraph.debug.replaying.offline import new_loop
from eventgraph.debug.replaying.reports import Differs, Kind, failing, mismatch, redacted_twin
from eventgraph.engine.attempts import outcome_of_error
from eventgraph.engine.branches import NEVER
from eventgraph.engine.context import Context, RemoteContext
from eventgraph.engine.current import CurrentTask
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.failures import rebuilt_error
from eventgraph.engine.host import EffectWaits, TaskFolder, halt, may_work
from eventgraph.engine.outcomes import STOPPED, Errored, Halted, Outcome, refused
from eventgraph.engine.own_writes import MEMORY_KEYS
from eventgraph.engine.policy import ForkPolicy, Treatment, default_treatment
from eventgraph.engine.pool import Ended, unwrap
from eventgraph.engine.slots import is_nested
from eventgraph.engine.values import StateReader, result_of
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function
from eventgraph.log.forks import first_try, own_key
from eventgraph.models.durable import stored_request

if TYPE_CHECKING:
    from eventgraph.debug.replaying.folder import ReplayFolder

T = TypeVar("T")
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class AttemptEnd:
    """How an attempt ended, and the circumstances that it ran in."""

    event: ev.TaskCompleted | ev.TaskFailed | ev.TaskRetried | ev.Asked | ev.Slept
    channels: Channels
    thread: str
    seed: str


@dataclass
class RecordedAttempt:
    """What the log says of a task's latest attempt, beyond what the fold keeps."""

    number: int = 1
    began: int = 0
    """The position at which it did."""
    notes: dict[str, str] = field(default_factory=dict)
    """The thread's `replayed_notes`, as they were then."""
    end: AttemptEnd | None = None
    """None while the attempt runs, and for good if it was cut off."""
    faults: dict[str, ev.Fault] = field(default_factory=dict)
    """The errors of the effects that raised, by slot."""
    required: list[str] = field(default_factory=list)
    """The slots that it is known to have reached. What it recalled is not logged again."""
    retried: list[tuple["RecordedAttempt", Task]] = field(default_factory=list)
    """The attempts that `Retry` or a resume got past, each with the task as it left it.

    A `recover` drops them, since the code may have been changed before it.
    """
    failure: ev.Fault | None = None
    """What the task failed with, until it starts again."""
    follows_update: bool = False
    """Whether a caller has changed the state since the task first ran."""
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

    def keep_retried(self, end: AttemptEnd, task: Task) -> None:
        """Copies are kept, since the fold and `follow` go on changing the originals."""
        required = list(self._first_path if self.number == 1 else self.required)
        attempt = replace(self, end=end, faults=dict(self.faults), required=required, retried=[])
        effects = {slot: structs.replace(effect) for slot, effect in task.effects.items()}
        questions = {slot: structs.replace(asked) for slot, asked in task.questions.items()}
        kept = Task(task.position, effects=effects, questions=questions, draws=dict(task.draws))
        self.retried.append((attempt, kept))

    def keep_paused(self, task: Task) -> None:
        """Keep the attempt if it ended on a question or a sleep, and has not been kept yet."""
        if self.end and self.asked and not (self.retried and self.retried[-1][0].end is self.end):
            self.keep_retried(self.end, task)

    def note_update(self, task: Task | None) -> None:
        """After an update the task may go another way, so its earlier attempt is kept apart."""
        if task:
            self.keep_paused(task)
        self.required, self._first_path, self.follows_update = [], [], True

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
            case ev.Slept(topic=str(), child=None):
                self._reach(event.slot)
            case ev.Received() if event.slot not in self.required and not self.asked:
                self._reach(event.slot)
            case ev.Asked() | ev.Reworded():
                self._reach(event.slot)

    def _start(self) -> None:
        """A restarted task goes the same way again, unless only a change of code could help it."""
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


class _RecordedCall(NamedTuple):
    kind: ev.EffectKind | None
    """None for a held call, whose question does not say."""
    key: str
    arguments: Wire


class RecordedEffects:
    """Serves one attempt its recorded effects and answers, and notes its first departure."""

    waits: EffectWaits | None = None
    """No function is called, so no effect waits."""

    def __init__(self, task: Task, attempt: RecordedAttempt, *, concurrent: bool) -> None:
        """`concurrent` lets calls with one key come in another order than the recorded one."""
        self._task, self._attempt, self._concurrent = task, attempt, concurrent
        self.recorded_task = task
        self._held = {
            slot: question.value
            for slot, question in task.questions.items()
            if is_about_effect(slot) and not question.child and is_held(question.value)
        }
        self._calls = {
            s: _RecordedCall(e.kind, e.key, e.arguments) for s, e in task.effects.items()
        } | {s: _RecordedCall(None, q["effect"], q["arguments"]) for s, q in self._held.items()}
        """Each effect that began or was held, by slot."""
        self._keys = dict.fromkeys(call.key for call in self._calls.values())
        self._reached: set[str] = set()
        self.blank_task = self._blank()
        self.differs: Differs | None = None
        """The first departure. It is not raised, since the node might catch it."""
        self._home = threading.get_ident()
        self.has_branches = concurrent
        """Whether the node is async, or has called or asked from another OS thread."""

    def _blank(self) -> Task:
        """The task for the node's context to see.

        No effect has a result, so each comes to `intercept`. Every answer is unbound, so the
        context gives it, and `note_event` learns which question it went to.
        """
        task, pending = self._task, self._attempt.asked
        effects = {
            slot: structs.replace(
                effect,
                in_flight=False,
                completed=None,
                failure=None,
                ended=NEVER if effect.in_flight else effect.ended,
                began=0 if effect.in_flight else effect.began,
            )
            for slot, effect in task.effects.items()
        }
        questions = {
            slot: structs.replace(question, unbound=True, outdated_by=None)
            for slot, question in task.questions.items()
            if not (pending and pending.slot == slot) and slot not in self._held
        }
        return Task(task.position, effects=effects, questions=questions, draws=task.draws)

    @contextmanager
    def intercept(self, call: EffectCall) -> Iterator[None]:
        """Every way through here supplies a result or raises, so no function is ever called."""
        self.has_branches |= threading.get_ident() != self._home
        slot = self._slot_of(call)
        if slot is None:
            call.pause(Status.CANCELLED)
        self._reached.add(slot)
        treatment = default_treatment(
            "replay", has_result=self._has_outcome(slot), repeatable=call.repeatable
        )
        if treatment is Treatment.HELD:
            call.pause(Status.INTERRUPTED)
        effect = self._task.effects[slot]
        if call.name in MEMORY_KEYS and isinstance(effect.outcome, ev.EffectCompleted):
            call.reuse_result(effect.outcome)  # A conflict drops it for the next attempt.
        elif completed := effect.completed:
            call.reuse_result(completed)
        elif fault := self._attempt.faults.get(slot):
            raise rebuilt_error(fault)
        else:  # The node went on without it, so it had stopped waiting.
            raise TimeoutError(f"Effect {call.key!r} never ended in the recording.")
        yield

    def note_event(self, event: ev.Event) -> None:
        self.has_branches |= threading.get_ident() != self._home
        if isinstance(event, ev.Slept | ev.Received):
            self._note_sleep(event.slot, event.topic)
        elif isinstance(event, ev.Asked | ev.Reworded):
            self._note_question(event)

    def note_need_of_log(self) -> None:
        """An effect's function has reached for a log, to use its memory or to run a child."""

    def note_writes(self, slot: str, writes: list[ev.Write]) -> None:
        """After an update the node may draft otherwise, and what was shown stands all the same."""
        asked = self._task.questions.get(slot)
        if asked and not self._attempt.follows_update:
            recorded = {w.write.channel: [w.write.value, w.write.replace] for w in asked.writes}
            made = {write.channel: [write.value, write.replace] for write in writes}
            self._note(mismatch("write", "what it writes as it asks differs.", recorded, made))

    def _note_sleep(self, slot: str, topic: str | None) -> None:
        """Every sleep is over at once, but for the one that the log ends in, and one for mail."""
        pending = self._attempt.asked
        is_over = topic is None and not (pending and pending.slot == slot)
        self.blank_task.questions[slot] = Question(0, None, None, answered=is_over)

    def note_mail(self, slot: str, topic: str) -> None:
        recorded, pending = self._task.questions, self._attempt.asked
        if slot not in recorded and isinstance(pending, ev.Slept) and REDACTED in topic:
            slot = pending.slot if pending.topic == topic else slot  # It was named before that.
        self._reached.add(slot)
        if slot not in recorded and first_try(slot) not in map(first_try, recorded):
            self._note(self._beyond("question", "it newly receives mail on a topic.", topic))

    def _note_question(self, event: ev.Asked | ev.Reworded) -> None:
        self._reached.add(event.slot)
        recorded, pending = self._task.questions.get(event.slot), self._attempt.asked
        if recorded is None:
            self._note(self._beyond("question", "it asks a new question.", event.question))
            return
        differs = mismatch("question", "its question differs.", recorded.value, event.question)
        self._note(differs, event.slot)
        if isinstance(event, ev.Asked) and not (pending and pending.slot == event.slot):
            summary = "the recorded answer does not fit the type that it asks for."
            self._note(Differs("question", summary, plain(recorded.answer)), event.slot)

    def check_nothing_is_left_out(self) -> None:
        effects, questions = self._task.effects, self._task.questions
        for slot in self._attempt.required:
            if slot in self._reached or is_nested(slot, effects):
                continue
            if slot in self._calls:
                kind, what, shown = _described_call(*self._calls[slot])
                raise Differs(kind, f"it no longer makes {what}.", plain(shown), slot=slot)
            if (question := questions.get(slot)) and question.topic is not None:
                raise Differs("question", "it no longer receives mail.", question.topic, slot=slot)
            if question:
                raise Differs(
                    "question", "it no longer asks this.", plain(question.value), slot=slot
                )
        if isinstance(self._attempt.asked, ev.Slept):
            raise Differs("question", "it no longer sleeps where the log ends.")

    def _slot_of(self, call: EffectCall) -> str | None:
        """The recorded effect that this call is. If there is none, that is noted."""
        calls, key = self._calls, redacted_twin(call.key, self._keys)
        slot = effect_slot(key, call.occurrence)
        kind, what, shown = _described_call(call.kind, key, call.arguments)
        slots = [slot] if slot in calls else []
        if self._concurrent:
            slots += (other for other, its in calls.items() if its.key == key)
        first = None
        for candidate in (each for each in slots if each not in self._reached):
            *_, recorded = _described_call(
                calls[candidate].kind or call.kind, key, calls[candidate].arguments
            )
            differs = mismatch(kind, f"{what} differs.", recorded, shown)
            if differs is None or call.repeats(calls[candidate].arguments):
                return candidate
            first = first or differs
        is_changed = first is not None and slot in calls
        differs = first or self._beyond(kind, f"it newly makes {what}.", shown)
        self._note(differs, slot if is_changed else None)
        return None

    def _has_outcome(self, slot: str) -> bool:
        """False if the effect is held or in doubt, or its function asked the open question."""
        if slot in self._held:
            return False
        asked, effect = self._attempt.asked, self._task.effects[slot]
        if effect.completed or not asked:
            return True
        return not (effect.in_flight or is_nested(asked.slot, [slot]))

    def _beyond(self, kind: Kind, summary: str, shown: Wire) -> Differs:
        """The node does what the log lacks, perhaps by getting past its recorded failure."""
        if self._attempt.fault and self._reached.issuperset(self._task.effects):
            return failing(self._attempt.fault, None)
        return Differs(kind, summary, UNSET, plain(shown))

    def _note(self, differs: Differs | None, slot: str | None = None) -> None:
        """Without a `slot`, it stands in the place of the first recorded call yet to be made."""
        if differs and not self.differs:
            unmade = (s for s, c in self._calls.items() if c.key == own_key(c.key))
            differs.slot = slot or next((s for s in unmade if s not in self._reached), None)
            self.differs = differs


def shown_at(task: Task, slot: str | None) -> Any:
    """The task's call or question at this slot, as a divergence shows it. Else `UNSET`."""
    if slot in task.effects:
        effect = task.effects[slot]
        return plain(_described_call(effect.kind, effect.key, effect.arguments)[2])
    return plain(task.questions[slot].value) if slot in task.questions else UNSET


def _described_call(
    kind: ev.EffectKind | None, key: str, arguments: Wire
) -> tuple[Kind, str, Wire]:
    """The kind of a divergence in this call, its name in a sentence, and what to compare."""
    if kind == "model":
        return "model_request", f"the model request {key!r}", stored_request(arguments)
    return "effect", f"the call of effect {key!r}", arguments


class ReplayHost:
    """The `TaskHost` of one replayed attempt. Every effect gets its outcome from `effects`."""

    policy: ForkPolicy | None = None
    workspace: TaskFolder | None = None
    halted: Halted | Errored | None = None
    refusal: EventgraphError | None = None
    is_delegated = False

    def __init__(
        self,
        reader: StateReader,
        key: TaskKey,
        received: Channels,
        seed: str,
        effects: RecordedEffects,
    ) -> None:
        self.address: ev.Address = *key, TOP
        self.folded, self.thread = effects.blank_task, Thread(seed=seed)
        self.reader, self.committed = reader, received
        self.interceptors: Sequence[Callable[[Any], AbstractContextManager[object]]] = [
            effects.intercept
        ]
        self.failures: dict[str, Exception] = {}
        self.is_cancelled = False
        """Set when the node has ended, which stops any thread or task that it left running."""
        self.child_graphs: dict[str, Graph] = {}
        """Today's graph of each child that the node runs, by the slot of its effect."""
        self._effects, self._lock = effects, threading.RLock()

    @property
    def ends_in_a_commit(self) -> bool:
        return False

    @contextmanager
    def recording(self, *, new_work: bool) -> Iterator[None]:
        with self._lock:
            if self.is_cancelled or (new_work and not may_work(self)):
                halt(self, self.halted or STOPPED)
            yield

    def record(self, event: Event) -> None:
        self._effects.note_event(event)

    def expect_child(self, slot: str, graph: Graph) -> None:
        self.child_graphs[slot] = graph

    def expect_writes(self, slot: str, writes: list[ev.Write]) -> None:
        self._effects.note_writes(slot, writes)

    def collect_mail(self) -> None:
        """A replay has only the mail that the run had."""

    def expect_mail(self, slot: str, topic: str) -> None:
        self._effects.note_mail(slot, topic)

    def pause_writes(self, slot: str, writes: list[ev.Write]) -> list[ev.PauseWrite]:
        return []

    def as_parent(self) -> NoReturn:
        """Only an experiment gets here, since a replay calls no effect's function."""
        self._effects.note_need_of_log()
        halt(self, Halted(Status.INTERRUPTED))

    # Nothing is stored, streamed, counted or waited for.

    def record_progress(self, value: Any, stored: Wire) -> None: ...
    def flush(self) -> None: ...
    def end_effect(self) -> None: ...
    def count_usage(self, usage: ev.Usage) -> None: ...
    def gate(
        self, kind: ev.EffectKind, key: str, slot: str, arguments: Callable[[], Wire]
    ) -> None: ...

    def effect_waits(self) -> EffectWaits | None:
        return self._effects.waits

    def begin_effect(self, *, is_nested: bool) -> bool:
        return True


class NodeCaller:
    """Calls a replay's nodes, on this OS thread. Async ones share a loop, as an engine's do."""

    def __init__(
        self, context: Any, wrap: Wrap | None, folder: "ReplayFolder | None" = None
    ) -> None:
        self._context, self._wrap, self._folder = context, wrap, folder
        self._loop = asyncio.Runner(loop_factory=new_loop)
        self.child_graphs: dict[str, Graph] = {}
        """The graphs of the children that the latest attempt expected, by slot."""

    def call(
        self,
        reader: StateReader,
        step: int,
        key: TaskKey,
        received: Channels,
        attempt: RecordedAttempt,
        effects: RecordedEffects,
    ) -> Outcome:
        """`step` is the number of the task's step in its own graph."""
        (node, send), end, program = key, attempt.end, reader.program
        function = program.nodes[node].body
        assert end is not None
        assert isinstance(function, Function)
        host, state = ReplayHost(reader, key, received, end.seed, effects), reader.state(received)
        self.child_graphs, host.thread.notes = host.child_graphs, attempt.notes
        if self._folder:
            self._folder.begin(effects.recorded_task, attempt.began)
            host.workspace = self._folder
        ctx = Context(host, end.thread, step, attempt.number, self._context)
        arguments = [state, RemoteContext(ctx) if function.remote else ctx]
        call = self._wrap(function.call) if self._wrap else function.call
        call, variables = partial(call, *arguments[: 1 + function.takes_context]), copy_context()
        current = CurrentTask(lambda: ctx, nullcontext())
        variables.run(current.enter)
        try:
            returned = self._run(call, variables, is_async=function.is_async)
        except BaseException as error:
            if outcome := outcome_of_error(host, node, received, error):
                return outcome
            raise
        finally:
            host.is_cancelled = True
            current.leave()
        try:
            return host.halted or result_of(
                program, node, send is not None, returned, received, state
            )
        except EventgraphError as error:
            return refused(error)

    def close(self) -> None:
        _off_loop(self._loop.close)
        if self._folder:
            self._folder.close()

    def _run(self, call: Callable[[], Any], variables: Variables, *, is_async: bool) -> Any:
        """What the node returns, once that is awaited if it must be."""
        returned: Any = None if is_async else variables.run(call)
        if not (is_async or isawaitable(returned)):
            return returned

        ended: list[Ended[Any]] = []  # Not the task's result, which the runner would format.

        async def awaited() -> None:
            try:
                ended.append((await (call() if is_async else returned), None))
            except BaseException as error:  # The loop would attempt some for its own.
                ended.append((None, error))

        _off_loop(partial(self._loop.run, awaited(), context=variables))
        return unwrap(ended[0])


def _off_loop(function: Callable[[], T]) -> T:
    """Call it here, unless this OS thread is already running a loop, as a notebook's is."""
    if asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
