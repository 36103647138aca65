"""The subagents that a step delegated to, as far as it had logged them at the cursor."""

from dataclasses import dataclass

from eventgraph import Status
from eventgraph.core import events as ev
from eventgraph.debug.browsing.families import child_of
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.steps import StepRecord


@dataclass
class Subagent:
    position: int
    start: ev.ChildStarted
    thread: str | None
    """None before its first commit, and once it is deleted."""
    reached: int
    status: Status = Status.RUNNING
    tokens: int = 0

    def belongs_to(self, event: ev.Event) -> bool:
        """Whether the event is about this child, or is another of the task that runs it."""
        if isinstance(event, ev.ChildEvent):
            return _slot(event) == _slot(self.start)
        return isinstance(event, ev.TaskEvent) and event.address == self.start.address


def subagents(recording: Recording, step: StepRecord, position: int) -> list[Subagent]:
    found: list[Subagent] = []
    latest: dict[object, Subagent] = {}
    for entry in step.asides:
        if entry.position > position:
            break
        match event := entry.event:
            case ev.ChildStarted():
                thread = child_of(recording.log, recording.thread, entry.position, event)
                found.append(Subagent(entry.position, event, thread, event.reached))
                latest[_slot(event)] = found[-1]
            case ev.ChildAdvanced():
                child = latest[_slot(event)]
                child.reached, child.status = event.reached, Status.RUNNING
                child.tokens += _tokens(event)
            case ev.ChildStopped():
                latest[_slot(event)].status = event.status
    parent = Status.COMPLETED if step.committed else recording.info.status
    if position >= step.last and parent is not Status.RUNNING:
        for child in found:
            if child.status is Status.RUNNING:  # The parent's run ended before the child's did.
                child.status = parent if parent is Status.CRASHED else Status.CANCELLED
    return found


def delegated_tokens(step: StepRecord) -> int:
    events = (entry.event for entry in step.asides)
    return sum(_tokens(event) for event in events if isinstance(event, ev.ChildAdvanced))


def _tokens(event: ev.ChildAdvanced) -> int:
    return (event.usage.total_tokens or 0) if event.usage else 0


def _slot(event: ev.ChildEvent) -> tuple[object, ...]:
    return *event.address, event.slot
