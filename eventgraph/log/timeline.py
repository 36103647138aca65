"""A thread as a list of events, or of steps. Neither needs a fold."""

from collections.abc import Iterator
from itertools import islice

from eventgraph.core import events as ev
from eventgraph.log.lineage import Lineage
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.replay import ends_step
from eventgraph.log.views import Entry, Step, to_time


def entries(lineage: Lineage, after: int) -> Iterator[Entry]:
    step = None
    for commit, events in lineage.read(after + 1):
        if step is None:
            step = _step_before(lineage, commit.position)
        time = to_time(commit.time_us)
        for position, event in enumerate(events, commit.position):
            step = ends_step(event) or step
            if position > after:
                yield Entry(position, step + _is_inside_step(event), time, event)


def _step_before(lineage: Lineage, position: int) -> int:
    before = lineage.commit_at(position - 1)
    if before is None or before.last < position:
        return before.step if before else 0
    # We were forked in the middle of that commit, and its step may be one that we never took.
    *_, last = islice(entries(lineage, before.position - 1), position - before.position)
    return last.step - _is_inside_step(last.event)


def _is_inside_step(event: ev.Event) -> bool:
    if isinstance(event, ev.ChannelWritten | ev.Extension) and event.node is not None:
        return True
    return isinstance(event, ev.TaskEvent) or getattr(event, "scope", ev.TOP) != ev.TOP


def steps(lineage: Lineage) -> Iterator[Step]:
    name, begun = lineage.row.name, False
    written: dict[str, None] = {}
    for commit, events in lineage.read():
        for position, event in enumerate(events, commit.position):
            if type(event) is ev.ChannelWritten:
                if event.scope == ev.TOP and (event.node is not None or not begun):
                    written[event.channel] = None
            elif isinstance(event, ev.Routed) and event.scope == ev.TOP:
                if isinstance(event, ev.StepCommitted) or not begun:
                    step = event.step if isinstance(event, ev.StepCommitted) else 0
                    trace = event.trace if isinstance(event, ev.StepCommitted) else []
                    place = checkpoint_id(name, position), to_time(commit.time_us)
                    yield Step(step, trace, list(written), event.next, *place)
                begun, written = True, {}
