"""The cursor at rest: what the views may ask about one position."""

from dataclasses import dataclass
from functools import cached_property

from eventgraph import Entry, Status
from eventgraph.debug import Drawing
from eventgraph.debug.browsing.moments import Moment
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.steps import StepRecord, TaskPath, scope_of
from eventgraph.log.positions import checkpoint_id
from eventgraph.tui.blames import Blames
from eventgraph.tui.children import Subagent, subagents


@dataclass(frozen=True)
class Place:
    """A position that is remembered, such as the mark."""

    thread: str
    position: int
    step: int

    @property
    def checkpoint_id(self) -> str:
        return checkpoint_id(self.thread, self.position)


@dataclass(frozen=True)
class Spot:
    """Each fact is read when a view first asks for it."""

    recording: Recording
    position: int
    blames: Blames
    selected: str | None = None
    """The channel that the user last selected."""
    mark: Place | None = None
    drawing: Drawing | None = None

    @cached_property
    def entry(self) -> Entry:
        return self.recording.entry(self.position)

    @cached_property
    def step(self) -> StepRecord:
        return self.recording.step_at(self.position)

    @cached_property
    def moment(self) -> Moment:
        return self.recording.moment(self.position)

    @cached_property
    def subagents(self) -> list[Subagent]:
        return subagents(self.recording, self.latest_work, self.position)

    @property
    def subagent(self) -> Subagent | None:
        """That of the cursor's task, or else the step's first unfinished one, or else its first."""
        event = self.entry.event
        own = [child for child in self.subagents if child.belongs_to(event)]
        unfinished = [child for child in self.subagents if child.status is not Status.COMPLETED]
        return next(iter(own[-1:] or unfinished or self.subagents), None)

    @property
    def place(self) -> Place:
        return Place(self.recording.thread, self.position, self.latest_work.number)

    @property
    def is_head(self) -> bool:
        return self.position == self.recording.head

    @property
    def latest_work(self) -> StepRecord:
        """The cursor's step or, where all that follows a step is the end of its run, that step."""
        step = self.step
        is_epilogue = step.number and not (step.tasks or step.writers or step.committed)
        return self.recording.step(step.number - 1) if is_epilogue else step

    @property
    def hosts(self) -> TaskPath:
        """The tasks whose subgraphs the cursor is in."""
        return self.step.hosts.get(scope_of(self.entry.event), ())

    @property
    def channel(self) -> str | None:
        """The selected channel, or else the cursor's event's, or else the one written last."""
        channels = self.moment.top.channels
        for name in (self.selected, getattr(self.entry.event, "channel", None)):
            if name in channels:
                return name
        return max(channels, key=lambda name: channels[name].version, default=None)
