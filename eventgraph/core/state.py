"""Everything that is known of a thread at one position. Only `fold.apply` changes it.

    Thread                 its status, its owner, and the caller's writes that have yet to apply
      Frame                one for the thread's own graph, and one for each subgraph under way
        Channels           the values as of the last committed step
        Task               one for each task of the step in flight, with its writes and its result
          Question, Effect, LoggedChild

A snapshot is a `Thread` as bytes. It is only a cache: without it the same state is folded again.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from eventgraph.core.channels import Cell, Channels, LastArguments
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import (
    TOP,
    Address,
    Answered,
    ChildStarted,
    Dispatch,
    EffectCompleted,
    EffectFailed,
    EffectKind,
    EffectPolicy,
    Ending,
    Enqueued,
    Fault,
    Mailed,
    PauseWrite,
    Released,
    Spending,
    Submitted,
    TaskCompleted,
    TaskKey,
    TypeSpec,
    Usage,
    Value,
    WorkspaceBound,
    Write,
)
from eventgraph.core.status import FINISHED, Status
from eventgraph.core.topology import Topology

QUESTION, SLEEP = "?", "~"
"""What the slots of questions and sleeps begin with. A question about an effect has its slot."""

RETRY = "retry"
"""The answer that runs a held effect, or one in doubt."""

NOTE = "eventgraph.note"
"""The namespace of an extension event whose data is a key of `Thread.notes` and its new text."""

REPLAYED = "replayed "
"""Begins the key of a note that is part of a task's input, and so is shown in a replay too."""

KEYS_MAX = 100_000
"""How many keys of its latest messages and inputs a thread remembers."""

PAUSED = Fault("Interrupt", "it paused the thread")
"""The end of an effect whose function asked or slept. It runs again."""


class Question(Struct):
    """What a task waits for. A sleep is one that nobody is shown, and that always times out."""

    position: int
    value: Value
    expects: TypeSpec
    refusal: str | None = None
    child: str | None = None
    deadline_us: int | None = None
    timeout_us: int | None = None
    answered: bool = False
    timed_out: bool = False
    """Its deadline has passed, which also makes it `answered`."""
    answer: Value = None
    unbound: bool = False
    is_upgraded: bool = False
    """The answer is stored as a value of the type `expects`, and no longer as it was given."""
    outdated_by: str | None = None
    """The key of an effect before it that has ended differently since, so no answer holds."""
    writes: list[PauseWrite] = []
    """What the task wrote as it asked. Here `outer` is also set outside a subgraph."""
    topic: str | None = None
    """Set if it is a wait for mail, whose message is then the `answer`."""
    unseen_message: int = 0
    """The position of that message, until the task has started again."""

    @property
    def has_message(self) -> bool:
        return self.topic is not None and self.answered and not self.timed_out


class Effect(Struct):
    key: str
    kind: EffectKind
    arguments: Value
    seed: str
    """The thread's seed when the effect first began, which its idempotency key keeps."""
    in_flight: bool = True
    completed: EffectCompleted | None = None
    allowed: bool = False
    """A person told this very thread to run it with these arguments, so it is not held again."""
    failure: Fault | None = None
    """What it raised, unless that ended the attempt. It is raised again."""
    after: str | None = None
    """As on `EffectStarted`."""
    outcome: EffectCompleted | EffectFailed | None = None
    """How it last ended, even if that has been discarded or it has begun again."""
    began: int = 0
    ended: int = 0
    """The positions of the call that first had that outcome."""
    last_began: int = 0
    failed_at: int = 0
    """The positions of its latest start, and of its latest failure."""
    repeatable: bool = False


def format_1_kind(key: str, arguments: Wire) -> EffectKind:
    """The kind of an effect that was logged with none, from how the first release spelled it."""
    match arguments:
        case {"kwargs": {"model_request": {"messages": {"$": _}}}}:  # A `Request` has a tuple.
            return "model"
    own_key = re.split(r"#\d+/", key)[-1]  # Without the effects that enclose it.
    if own_key.startswith("tool:"):
        return "tool"
    return "agent" if own_key.startswith("agent:") else "plain"


def stored_key(event: Mailed | Enqueued | Submitted) -> str:
    """Its key in `Thread.keys`, where messages and inputs are kept apart."""
    return f"{'m' if isinstance(event, Mailed) else 'i'}{event.key}"


def effect_slot(key: str, occurrence: int) -> str:
    """An effect's name within its task, and that of the question about it when it is in doubt."""
    return f"{occurrence}:{key}"


def is_about_effect(slot: str) -> bool:
    """Whether the question in this slot is about a held effect or one in doubt."""
    return not slot.startswith((QUESTION, SLEEP))


def _kind_of_wait(slot: str) -> str:
    return {QUESTION: "question", SLEEP: "sleep"}.get(slot[:1], "effect")


def is_held(question: Wire) -> bool:
    """Whether a question about an effect is about one that has not begun."""
    return isinstance(question, dict) and question.get("held") is True


class LoggedChild(Struct):
    """A task's child, as far as this thread has logged it."""

    position: int
    start: ChildStarted
    reached: int


class Task(Struct):
    """A task of the step in flight."""

    position: int
    writes: list[Write] = []
    result: TaskCompleted | None = None
    questions: dict[str, Question] = {}
    effects: dict[str, Effect] = {}
    children: dict[str, LoggedChild] = {}
    draws: dict[str, str] = {}
    """The times, UUIDs and random numbers that it was given, by slot."""
    inner: int | None = None
    """The scope of the subgraph that it is running."""
    has_new_answer: bool = False
    """One of its questions has been answered since it last started."""
    refused: list[str] = []
    """The channels of its last result, if the step dropped that."""
    failure: Fault | None = None
    """What it failed with, until it starts again. It stays beside a skip or a fallback."""

    @property
    def parked(self) -> bool:
        """Whether it waits for an answer, and has none to take to a child."""
        if not (questions := self.questions.values()):
            return False
        return any(not q.answered for q in questions) and not any(
            q.answered and q.child for q in questions
        )

    @property
    def asks(self) -> bool:
        """Whether it has an open question that is more than a sleep."""
        return any(not (q.answered or s.startswith(SLEEP)) for s, q in self.questions.items())

    @property
    def awaits_mail(self) -> bool:
        return any(q.topic is not None and not q.answered for q in self.questions.values())

    @property
    def pause_writes(self) -> list[Write]:
        """What it wrote as it asked. Its result begins with these."""
        return [each.write for asked in self.questions.values() for each in asked.writes]

    def went_on_after(self, effect: Effect) -> bool:
        """Whether it began another effect, asked or slept once this effect had ended."""
        return any(other.last_began > effect.failed_at for other in self.effects.values()) or any(
            question.position > effect.failed_at for question in self.questions.values()
        )

    def waits(self, node: str, send: int | None, scope: int) -> list["Waiting"]:
        """Its sleeps and open questions, given its address."""
        return [
            Waiting(f"q{q.position}", q.position, _kind_of_wait(s), (node,), scope, send, s, q)
            for s, q in self.questions.items()
            if not q.answered
        ]

    def deadlines(self) -> dict[str, int]:
        """The deadlines of its sleeps and open questions, by slot."""
        waits = () if self.result else self.questions.items()
        return {s: q.deadline_us for s, q in waits if q.deadline_us is not None and not q.answered}


class Pause(Struct, frozen=True):
    when: Literal["before", "after"]
    node: str
    position: int


class ShownWrite(Struct, frozen=True):
    """A write that was made at a pause, in the terms of the thread's own graph."""

    asked: int
    """The position of its question."""
    write: Write
    outcome: Write | None


class TaskOrigin(Struct, frozen=True):
    """A task as people know it: by its nodes from the top down, and its innermost Send."""

    path: list[str] = []
    send: int | None = None
    input: list[Write] = []


class SkippedTask(Struct, frozen=True):
    """A task that failed, and that its step went on without."""

    position: int
    """That of its first start."""
    step: int
    task: TaskOrigin
    error: Fault
    instead: Literal["skip", "fallback"]
    writes: list[Write]
    child: str = ""
    """If it is a child thread's, that one's slot. `position` and `step` are then its caller's."""


class Frame(Struct, dict=True):
    """One graph's run: the thread's own, or one run of a subgraph."""

    topology: Topology
    channels: Channels
    step: int = 0
    """How many steps have committed."""
    turn_step: int = 0
    """How many steps had committed when the last input came."""
    ready: list[str] = []
    signals: dict[str, list[str]] = {}
    reached_end: bool = False
    ending: Ending | None = None
    pause_after: str | None = None
    """The node whose `interrupt_after` is due."""
    passed: list[str] = []
    """The nodes that have had their `interrupt_before`: once if ready, and once if sent to."""
    pause: Pause | None = None
    tasks: dict[str, Task] = {}
    """The first wave, by node."""
    send_tasks: dict[int, Task] = {}
    exports: list[Write] = []
    """The writes that a subgraph's tasks have committed."""
    shown: list[ShownWrite] = []
    """In the thread's own graph, what the step in flight has written at pauses, at any depth."""
    origin: TaskOrigin = field(default_factory=TaskOrigin)
    """For a subgraph, the task that hosts it."""

    index = cast("SendIndex | None", None)
    """Made by `Thread.sends`. It is no field, so no snapshot or copy has it."""
    host = cast("tuple[int, int | None] | None", None)
    """The scope and the Send of its host, once an index depends on it. It is no field either."""

    def origin_of(self, node: str, send: int | None) -> TaskOrigin:
        path, index = [*self.origin.path, node], send
        if index is None:
            return TaskOrigin(path, self.origin.send, self.origin.input)
        for result in (self.tasks[sender].result for sender in self.ready):
            sends = result.sends if result else []
            if index < len(sends):
                return TaskOrigin(path, send, sends[index].input)
            index -= len(sends)
        raise LookupError(f"the step has no Send {send}")

    def as_shown(self, channels: Channels) -> Channels:
        """Its committed `channels` as a reader sees them: with `shown`, at the same versions."""
        if not self.shown:
            return channels
        seen = channels.copy()
        for each in self.shown:
            name = each.write.channel
            seen.write(each.outcome or each.write, self.topology.channels[name].reducer)
            seen.cells[name] = Cell(channels.cells[name].version, seen.cells[name].value)
        return Channels(seen.cells, channels.counter)

    def task(self, node: str, send: int | None) -> Task | None:
        return self.tasks.get(node) if send is None else self.send_tasks.get(send)

    def sends(self) -> list[Dispatch]:
        """The second wave, which is known once the first has wholly succeeded."""
        sends: list[Dispatch] = []
        for node in self.ready:
            task = self.tasks.get(node)
            if task is None or task.result is None:
                return []
            sends += task.result.sends
        return sends

    @property
    def next_nodes(self) -> list[str]:
        """The nodes that a resume enters. At a Send's breakpoint, the ready ones have run."""
        sent = [send.node for send in self.sends()] if self.pause else []
        return list(dict.fromkeys(sent or self.ready))

    def in_order(self) -> list[tuple[TaskKey, Task]]:
        """The tasks that have started, in task order."""
        tasks: list[tuple[TaskKey, Task]] = [
            ((node, None), self.tasks[node]) for node in self.ready if node in self.tasks
        ]
        if self.send_tasks:
            for index, send in enumerate(self.sends()):
                if task := self.send_tasks.get(index):
                    tasks.append(((send.node, index), task))
        return tasks


class Waiting(Struct):
    """An unanswered question, a sleep or, without `question`, a breakpoint inside a subgraph."""

    id: str
    position: int
    kind: str
    """One of "question", "effect", "sleep" and "breakpoint"."""
    path: tuple[str, ...]
    """The nodes from the outermost host down to the one that waits."""
    scope: int
    send: int | None = None
    slot: str = ""
    question: Question | None = None
    listed: Any = None
    shown: Any = None
    """What `log.views` has made of it, for a summary and for a caller."""


class SendIndex:
    """How the Sends of a step stand, so that an answer to one of them need not visit them all.

    Each is `done`, `parked` or `active`. The fold notes in `stale` those that an event concerns.
    """

    def __init__(self, frame: Frame, scope: int) -> None:
        self._tasks, self._scope = frame.send_tasks, scope
        self.nodes = [send.node for send in frame.sends()]
        self.stale = set(self._tasks)
        self.done: set[int] = set()
        self.parked: set[int] = set()
        """Only an answer or a deadline moves these. One that waits for mail counts as active."""
        self.active: set[int] = set()
        self.asking: set[int] = set()
        self.deadlines: dict[int, int] = {}
        """The first of each Send that has any."""
        self.waits: dict[int, list[Waiting]] = {}
        """This and the two before it cover a Send's subgraph only while the Send is parked."""
        self.last_question: Question | None = None

    def refresh(self, thread: "Thread") -> "SendIndex":
        for send in sorted(self.stale):
            if 0 <= send < len(self.nodes):
                self._file(thread, send, self._tasks[send])
        self.stale.clear()
        return self

    def _file(self, thread: "Thread", send: int, task: Task) -> None:
        for group in self.done, self.parked, self.active, self.asking:
            group.discard(send)
        self.deadlines.pop(send, None)
        rests = thread.is_at_rest(task, self._scope, send)
        (self.done if task.result else self.parked if rests else self.active).add(send)
        self.waits[send] = waits = task.waits(self.nodes[send], send, self._scope)
        if rests and task.inner is not None:
            waits += thread.waits_inside(self.nodes[send], task.inner)
        if any(each.kind != "sleep" for each in waits):
            self.asking.add(send)
        unanswered = [each.question for each in waits if each.question]
        deadlines = [each.deadline_us for each in unanswered if each.deadline_us is not None]
        if deadlines and not task.result:
            self.deadlines[send] = min(deadlines)
        for question in *task.questions.values(), *unanswered:
            if self.last_question is None or question.position > self.last_question.position:
                self.last_question = question


class Thread(Struct):
    position: int = 0
    graph: str | None = None
    """The digest of the topology."""
    frames: dict[int, Frame] = {}
    status: Status = Status.COMPLETED
    """As the log has it: whether a running thread has crashed depends on its `owner`."""
    owner: str | None = None
    released: Released | None = None
    """How the last call ended, unless an answer has come in since."""
    cut: bool = False
    """This is a fork of a run in progress, which `resume` and `recover` may both continue."""
    by_worker: bool = False
    """Whether the last call was a worker's."""
    priority: int = 0
    """That of the current run, if it was submitted."""
    shelved: bool = False
    """This is a fork that nobody has run or answered, so no worker takes it."""
    crashes: int = 0
    """How many runners in a row, before the last one, died with no task ended or effect begun."""
    needs_context: bool = False
    """Whether a call of the current run had a `context`."""
    code: str = ""
    """The fingerprint of the graph that last ran it, if that has no name of its own."""
    last_answer: Answered | None = None
    answered_at: int = 0
    """The current run's latest answer and its position, so that one sent twice is recognised."""
    policy: EffectPolicy | None = None
    """Set in a fork, and in the subagent of an experiment."""
    source_steps: int = 0
    """How many steps a fork's sources had begun when it was taken."""
    seed: str = ""
    """Random, and new in each fork and each copy. Idempotency keys derive from it."""
    salt: str = ""
    """What last set this copy's seed apart from its original's."""
    staged: list[Write] = []
    """A caller's writes, until the event that applies them."""
    input: list[Write] = []
    last_arguments: LastArguments = field(default_factory=LastArguments)
    usage: Usage = field(default_factory=Usage)
    """The tokens of the current run, from its input on."""
    spenders: dict[str, None] = {}
    """The keys of the effects that have reported tokens of their own in the current run."""
    spending: list[Spending] = []
    """The tokens of all its runs, by model."""
    skipped: list[SkippedTask] = []
    """The tasks of the current run, at any depth, that were skipped or fell back."""
    is_workflow: bool = False
    steps_begun: int = 0
    """How many inputs, effects, questions, sleeps and commits there were: a workflow's steps."""
    notes: dict[str, str] = {}
    """What layers above the engine keep for the whole thread, such as a standing approval."""
    metadata: dict[str, Value] | None = None
    """None if it has never had any."""
    workspace: WorkspaceBound | None = None
    """It has no `seal` in a fork or a copy that has yet to get a folder of its own."""
    rewind_from: int = 0
    """The position of a rewind whose files may not all be on disk."""
    mail: dict[str, dict[int, Value]] = {}
    """The unread messages, by topic and position, oldest first."""
    queue: dict[int, Enqueued] = {}
    """The inputs that have yet to be applied, by position, oldest first."""
    keys: dict[str, int] = {}
    """The position of each message and input that had a key, by `stored_key`."""
    run: int = 0
    next_run: int = 0
    """The positions that name the latest run to have begun, and one whose input is being folded."""
    is_between_turns: bool = False
    """That run has finished, and the thread's status is that of the first in the `queue`."""
    is_cancelling: bool = False
    """Its run must stop, even if its runner dies first."""

    @property
    def top(self) -> Frame:
        return self.frames[TOP]

    @property
    def step(self) -> int:
        return self.frames[TOP].step if self.frames else 0

    @property
    def current_run(self) -> int:
        """The run that its status is about."""
        return next(iter(self.queue)) if self.is_between_turns else self.run

    @property
    def replayed_notes(self) -> dict[str, str]:
        return {key: text for key, text in self.notes.items() if key.startswith(REPLAYED)}

    @property
    def shown_step(self) -> int:
        """The step that people are told it is at. A workflow's is the last that has begun."""
        return max(self.steps_begun - 1, 0) if self.is_workflow else self.step

    @property
    def deadline_us(self) -> int | None:
        """When the first of its sleeps ends, or of its open questions times out."""
        deadlines: list[int] = []
        for scope, frame in self._busy_frames():
            for task in frame.tasks.values():
                deadlines += task.deadlines().values() if task.questions else ()
            if frame.send_tasks:
                deadlines += self.sends(scope).deadlines.values()
        return min(deadlines) if deadlines else None

    def tasks(self) -> Iterator[tuple[Address, Task]]:
        """The tasks of the step in flight, with those of its subgraphs."""
        for scope, frame in self.frames.items():
            for key, task in frame.in_order():
                yield (*key, scope), task

    @property
    def asks(self) -> bool:
        """Whether any question is open."""
        for scope, frame in self._busy_frames():
            if frame.send_tasks and self.sends(scope).asking:
                return True
            for task in frame.tasks.values():
                if task.questions and task.asks:
                    return True
        return False

    @property
    def awaited_topics(self) -> list[str]:
        waits = (q for task in self._under_way() for q in task.questions.values())
        return sorted({q.topic for q in waits if q.topic is not None and not q.answered})

    def first(self, topic: str) -> int | None:
        """The position of the oldest unread message on the topic."""
        return next(iter(self.mail.get(topic, ())), None)

    def can_cancel(self, run: int) -> bool:
        """Whether that run is under way or waits. 0 stands for any."""
        has_ended = self.status in FINISHED or self.status in (Status.FAILED, Status.CANCELLED)
        return not has_ended and (not run or (run == self.run and not self.is_between_turns))

    @property
    def has_untaken_answer(self) -> bool:
        """Whether a task that could go on has not run since it was answered."""
        return any(t.has_new_answer and not (t.parked or t.result) for t in self._under_way())

    def sends(self, scope: int) -> SendIndex:
        """Only for a frame whose Sends have begun."""
        frame = self.frames[scope]
        frame.index = frame.index or SendIndex(frame, scope)
        return frame.index.refresh(self)

    def is_at_rest(self, task: Task, scope: int, send: int | None) -> bool:
        """Whether only an answer or a deadline moves the task, or any task of its subgraph."""
        if task.result or task.failure:
            return False
        if task.inner is None:
            return task.parked and not task.awaits_mail
        frame = self.frames[task.inner]
        frame.host = scope, send
        if task.questions or frame.pause or frame.tasks.keys() != set(frame.ready):
            return False
        if frame.send_tasks:
            index = self.sends(task.inner)
            return bool(index.parked) and len(index.parked) + len(index.done) == len(index.nodes)
        unended = [each for each in frame.tasks.values() if not each.result]
        return bool(unended) and all(self.is_at_rest(each, task.inner, None) for each in unended)

    def note_change_in(self, scope: int) -> None:
        """Have the Sends that this scope is inside looked at again."""
        while (frame := self.frames.get(scope)) and frame.host:
            scope, send = frame.host
            if send is not None and (index := self.frames[scope].index):
                index.stale.add(send)

    def _busy_frames(self) -> Iterable[tuple[int, Frame]]:
        """By scope. Those inside Sends that are done or parked are left out."""
        if len(self.frames) < 2:
            return self.frames.items()
        found = [(TOP, self.top)]
        for scope, frame in found:
            active = self.sends(scope).active if frame.send_tasks else ()
            tasks = *frame.tasks.values(), *(frame.send_tasks[send] for send in active)
            found += [(t.inner, self.frames[t.inner]) for t in tasks if t.inner is not None]
        return found

    def under_way(self, scope: int) -> list[tuple[TaskKey, Task]]:
        """Like `Frame.in_order`, without the Sends that are done or parked."""
        frame = self.frames[scope]
        if not frame.send_tasks:
            return frame.in_order()
        index = self.sends(scope)
        first = [((node, None), frame.tasks[node]) for node in frame.ready if node in frame.tasks]
        return [*first, *(((index.nodes[i], i), frame.send_tasks[i]) for i in sorted(index.active))]

    def _under_way(self) -> Iterator[Task]:
        return (task for scope, _ in self._busy_frames() for _, task in self.under_way(scope))

    def delegates(self) -> Iterator[LoggedChild]:
        """The children of the unfinished tasks."""
        for _, task in self.tasks():
            if task.result is None:
                yield from task.children.values()

    def waiting(self, scope: int = TOP) -> list[Waiting]:
        """What waits for a person in `scope` and below, in task order."""
        return [waiting for waiting in self.waits(scope) if waiting.kind != "sleep"]

    def waits(self, scope: int = TOP) -> list[Waiting]:
        """Like `waiting`, with the sleeps."""
        first: list[Waiting] = []
        by_send = self.sends(scope).waits.copy() if self.frames[scope].send_tasks else {}
        for (node, send), task in self.under_way(scope):
            inside = [] if task.inner is None else self.waits_inside(node, task.inner)
            if send is None:
                first += task.waits(node, None, scope) + inside
            elif inside:
                by_send[send] = by_send[send] + inside
        return [*first, *chain.from_iterable(by_send.values())]

    def waits_inside(self, host: str, scope: int) -> list[Waiting]:
        waits = self.waits(scope)
        if pause := self.frames[scope].pause:
            at = pause.position
            waits.insert(0, Waiting(f"q{at}", at, "breakpoint", (pause.node,), scope))
        return [replace(w, path=(host, *w.path), listed=None, shown=None) for w in waits]


# Which threads are a worker's to continue, and from when.


def due_us(thread: Thread) -> int | None:
    """From when a worker may continue the thread. None if it has finished or waits for a person.

    A running thread is due at once, in case its runner dies. "At once" is the start of 1970, less
    a microsecond for each point of priority, so that one index orders the queue.
    """
    if thread.shelved:
        return None
    match thread.status:
        case Status.SUBMITTED | Status.RUNNING:
            return -thread.priority
        case Status.SAFE_POINT if thread.by_worker:
            return -thread.priority
        case Status.INTERRUPTED | Status.SLEEPING if thread.released is None:  # An answer, or mail.
            return -thread.priority
        case Status.INTERRUPTED | Status.SLEEPING:
            return thread.deadline_us
    return None


def is_due(thread: Thread, now_us: int) -> bool:
    due = due_us(thread)
    return due is not None and due <= now_us


# Snapshots.


SNAPSHOT_LAYOUT = b"17"
"""Change it whenever `Thread` or the fold changes, and older snapshots are passed over."""


def dump_cell(cell: Cell) -> Any:
    return [cell.version, cell.value]


def load_cell(_type: type, data: Any) -> Cell:
    return Cell(*data)


dump_snapshot = msgspec.json.Encoder(enc_hook=dump_cell).encode


def load_snapshot(body: bytes) -> Thread:
    return msgspec.json.decode(body, type=Thread, dec_hook=load_cell)


def copy_thread(thread: Thread) -> Thread:
    """A copy that can be folded on by itself. The channels' values never change, and are shared."""
    cells: list[Cell] = []
    body = msgspec.json.encode(thread, enc_hook=cells.append)
    in_order = iter(cells)
    return msgspec.json.decode(body, type=Thread, dec_hook=lambda _type, _null: next(in_order))
