"""What the log says of a task's attempts, beyond what the fold keeps."""

from collections import Counter
from dataclasses import dataclass, field, replace

from msgspec import structs

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.errors import NodeTimeout
from eventgraph.core.state import Task, effect_slot


@dataclass(frozen=True)
class End:
    """How an attempt ended, and the circumstances that it ran in."""

    event: ev.TaskCompleted | ev.TaskFailed | ev.TaskRetried | ev.Asked | ev.Slept
    channels: Channels
    thread: str
    seed: str


@dataclass
class Take:
    """A task's latest attempt."""

    number: int = 1
    end: End | None = None
    """None while it runs, and so for good if it was cut off."""
    faults: dict[str, ev.Fault] = field(default_factory=dict)
    """Of the effects that raised, by slot."""
    required: list[str] = field(default_factory=list)
    """The slots that it is known to have reached. What it recalled is not logged again."""
    retried: list[tuple["Take", Task]] = field(default_factory=list)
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
