"""The inputs that a busy thread was given: each becomes a later turn, or steers this one.

An input is stored as its writes, and is applied by whoever runs the thread when its time comes,
since only then are the reducers' operands and the routes known.
"""

from contextlib import suppress

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, InvalidValue
from eventgraph.core.state import Frame, Thread
from eventgraph.engine.steps import input_events
from eventgraph.engine.updates import checked_update
from eventgraph.engine.values import StateReader, written_value
from eventgraph.graph.program import Program
from eventgraph.log.journal import Journal


def begin_turn(journal: Journal, reader: StateReader, run: int) -> None:
    """Record the start of the queued `run`. If the graph refuses its input, it stays queued."""
    thread = journal.thread
    writes = _checked_writes(reader.program, thread.queue[run])
    for event in ev.Dequeued(run), *input_events(reader, thread.top.channels, writes):
        journal.record(event)


def steering_runs(thread: Thread) -> list[int]:
    return [run for run, queued in thread.queue.items() if queued.steers]


def steer(journal: Journal, top: Program, scope: int, reader: StateReader) -> None:
    """Apply the steering inputs, now that the graph of `scope` is between two steps.

    One that cannot be applied here waits, with those behind it, and at last is the next turn.
    """
    thread = journal.thread
    if scope != ev.TOP and not all(map(_has_one_task_at_most, thread.frames.values())):
        return  # The tasks beside the subgraph must see one state throughout their step.
    with suppress(EventgraphError):
        for run in steering_runs(thread):
            writes = _checked_writes(top, thread.queue[run])
            trial = StateReader(top)  # A reader remembers what it drafts, and this may be dropped.
            *written, updated = checked_update(journal.name, thread, trial, writes)
            assert isinstance(updated, ev.Updated)
            inward = [each.channel for each in updated.inward if each.scope == scope]
            reached = [write.channel for write in writes] if scope == ev.TOP else inward
            cells = thread.frames[scope].channels.cells
            if writes and not reached:
                return
            if any(_is_mid_exchange(reader.value(name, cells[name])) for name in reached):
                return
            for event in ev.Dequeued(run, steers=True), *written, updated:
                journal.record(event)


def _has_one_task_at_most(frame: Frame) -> bool:
    return not frame.tasks or (len(frame.ready) == 1 and not frame.send_tasks)


def _is_mid_exchange(value: object) -> bool:
    """The class of a list's items may say that nothing must be added now, as `Message` does."""
    judge = (
        getattr(value[-1], "is_mid_exchange", None) if isinstance(value, list) and value else None
    )
    return bool(judge and judge(value))


def _checked_writes(program: Program, queued: ev.Enqueued) -> list[ev.Write]:
    """The graph may have been edited since the input was checked."""
    for write in queued.writes:
        if write.channel not in program.channels:
            raise InvalidValue(
                f"A queued input writes to channel {write.channel!r}, which the graph no longer "
                "has. Use the earlier graph, or abandon that run.",
                channel=write.channel,
            )
        written_value(program, write)
    return queued.writes
