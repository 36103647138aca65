"""What the log says of a task's attempts, beyond what the fold keeps."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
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
    """The attempts that `Retry` got past, each with the task as it left it.

    A `recover` or `resume` drops them, since the code may have been changed before it.
    """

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
        take = replace(self, end=end, faults=dict(self.faults), retried=[])
        effects = {slot: structs.replace(effect) for slot, effect in task.effects.items()}
        questions = {slot: structs.replace(asked) for slot, asked in task.questions.items()}
        self.retried.append((take, Task(task.position, effects=effects, questions=questions)))

    def follow(self, event: ev.TaskEvent) -> None:
        match event:
            case ev.TaskStarted():
                # An answered task goes the same way again. After a failure, it need not.
                self.required = self.required if self.asked else []
                self.number, self.end, self.retried = 1, None, []
            case ev.TaskRetried():
                self.number, self.end, self.required = event.attempt + 1, None, []
            case ev.EffectsDiscarded():
                self.end = None
            case ev.EffectStarted():
                self.required.append(slot := effect_slot(event.key, event.occurrence))
                self.faults.pop(slot, None)
            case ev.EffectFailed():
                self.faults[effect_slot(event.key, event.occurrence)] = event.error
            case ev.Asked() | ev.Reworded():
                self.required.append(event.slot)
