"""Writes that a caller makes while a step is in flight: an update, or what `abandon` keeps.

An update is kept or refused, and never undone. Finished tasks and paused subgraphs hold writes that
apply when the step commits, which is after the update although they are older. And a paused
subgraph works on its own copy of the state. So:

- The update also reaches each paused subgraph that took the channel in. One that sets the value
  replaces what that subgraph has committed to it. A topology file's subgraphs are not reached.
- What a task wrote as it paused has been shown, so it is applied first, as part of the update.
- Any other update that an older write would undo is refused. Only a declared `overwrite` lets a
  finished function's write win, as it lets the last of parallel tasks win.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.shapes import dict_pairs
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire, equivalent, to_json
from eventgraph.core.errors import EventgraphError, IncompleteRun, InvalidValue
from eventgraph.core.events import Event, Write
from eventgraph.core.rules import Reroute
from eventgraph.core.state import Frame, Thread
from eventgraph.core.topology import BUILT_IN_REDUCERS
from eventgraph.engine.steps import check_input, subgraph_outputs, update_events
from eventgraph.engine.values import StateReader, caller_writes, private_copy, written_value
from eventgraph.graph.builder import AbandonedTask
from eventgraph.graph.program import Program, Subgraph


class ReroutingUpdate(dict[str, Any]):
    """An update after which `reroute` decides anew what runs next."""

    def __init__(self, values: Mapping[str, Any], reroute: Reroute | None) -> None:
        super().__init__(values)
        self.reroute = reroute


def checked_update(
    name: str,
    thread: Thread,
    reader: StateReader,
    writes: list[ev.Write],
    reroute: Reroute | None = None,
) -> list[ev.Event]:
    """The events that store the update. Raises `IncompleteRun` if it would be undone."""
    program, frame = reader.program, thread.top
    paused = _pause_writes(thread, {write.channel for write in writes})
    together = [*(each.outer for _, each in paused if each.outer), *writes]
    *written, updated = update_events(reader, frame.channels, together, reroute)
    assert isinstance(updated, ev.Updated)
    if not frame.tasks:
        return [*written, updated]
    after = private_copy(reader, frame.channels, together, None)
    given = {
        w.channel: _Update(w, program.channels[w.channel].spec.reducer, after.cells[w.channel])
        for w in sorted(together, key=lambda write: write.replace)  # One that sets it counts.
    }
    inward = list(_inward(program, thread, frame, given))
    reached = {(each.scope, each.channel) for each in inward}
    for (node, _, scope), each in paused:
        if each.outer and scope != ev.TOP and (scope, each.write.channel) not in reached:
            raise _would_be_undone(name, frame, node, each.outer.channel)
    for node, older in _older_writes(program, thread, frame, inward):
        is_subgraph = isinstance(program.nodes[node].body, Subgraph)
        for write in writes:
            plan = program.channels[write.channel]
            if plan.has_declared_reducer and plan.spec.reducer == "overwrite" and not is_subgraph:
                continue
            same = [each for each in older if each.channel == write.channel]
            if same and _is_undone(reader, frame.channels, after, write, same):
                raise _would_be_undone(name, frame, node, write.channel)
    return [*written, replace(updated, inward=inward, takes_over=bool(frame.shown))]


def _pause_writes(thread: Thread, channels: set[str]) -> list[tuple[ev.Address, ev.PauseWrite]]:
    """What unfinished tasks wrote to these channels as they asked, in the order of asking."""
    unfinished = [(address, task) for address, task in thread.tasks() if task.result is None]
    asked = [(address, q) for address, task in unfinished for q in task.questions.values()]
    return [
        (address, each)
        for address, question in sorted(asked, key=lambda pair: pair[1].position)
        for each in question.writes
        if each.outer and each.outer.channel in channels
    ]


def _paused_subgraphs(program: Program, frame: Frame) -> Iterator[tuple[ev.TaskKey, Subgraph, int]]:
    for key, task in frame.in_order():
        body = program.nodes[key[0]].body
        if task.result is None and task.inner is not None and isinstance(body, Subgraph):
            yield key, body, task.inner


class _Update(NamedTuple):
    """A caller's write, the reducer of its channel, and what that made of it."""

    write: ev.Write
    reducer: str
    outcome: Cell


def _inward(
    program: Program, thread: Thread, frame: Frame, updates: Mapping[str, _Update]
) -> Iterator[ev.Inward]:
    """How the updates, by their channels' names in `frame`, reach its paused subgraphs."""
    sends = frame.sends()
    for (node, send), body, scope in _paused_subgraphs(program, frame):
        own = set() if send is None else {write.channel for write in sends[send].input}
        reached = {
            target: updates[source]
            for source, target in body.input_map.items()
            if source in updates and source not in own and program.updates_reach_subgraphs
        }
        for target, (write, reducer, outcome) in reached.items():
            sets = write.replace or reducer == "overwrite"
            is_alike = reducer == body.program.channels[target].spec.reducer
            if not sets and is_alike and reducer in BUILT_IN_REDUCERS:
                check_input(body.program, node, ev.Write(target, write.value))
                yield ev.Inward(scope, target, write.channel, reduces=True)
            elif sets or all(each.channel != target for each in thread.frames[scope].exports):
                check_input(body.program, node, ev.Write(target, outcome.value, replace=True))
                yield ev.Inward(scope, target, write.channel)
            else:  # Only the subgraph's own reducer could join this with what it has written.
                raise _would_be_undone(None, thread.top, node, write.channel)
        yield from _inward(body.program, thread, thread.frames[scope], reached)


def _would_be_undone(thread: str | None, frame: Frame, node: str, channel: str) -> IncompleteRun:
    return IncompleteRun(
        f"Node {node!r} has already written channel {channel!r} in the step that is under way, and "
        "could undo this update when the step commits. Update once the step has ended, or fork "
        f"the thread at step {frame.step} and update the fork. Nothing was stored.",
        thread=thread,
        node=node,
        channel=channel,
    )


def _older_writes(
    program: Program, thread: Thread, frame: Frame, inward: list[ev.Inward]
) -> Iterator[tuple[str, list[ev.Write]]]:
    """What each task of the step has written so far, in the terms of `frame`'s graph."""
    yield from ((node, task.writes) for (node, _), task in frame.in_order() if task.result)
    for (node, _), body, scope in _paused_subgraphs(program, frame):
        inner = thread.frames[scope]
        replaced = {each.channel for each in inward if each.scope == scope and not each.reduces}
        writes = [write for write in inner.exports if write.channel not in replaced]
        for _, pending in _older_writes(body.program, thread, inner, inward):
            writes += pending
        yield node, subgraph_outputs(program, node, body, writes)


def _is_undone(
    reader: StateReader, before: Channels, after: Channels, update: ev.Write, older: list[ev.Write]
) -> bool:
    name = update.channel
    reducer, updated = reader.program.channels[name].spec.reducer, after.cells[name].value
    replaces = reducer == "overwrite" or any(write.replace for write in older)
    if reducer in ("append", "add") and not replaces:
        return False
    try:
        final, without = (
            private_copy(reader, c, older, None).cells[name].value for c in (after, before)
        )
    except EventgraphError:
        return False  # The step will say why the reducer refuses it.
    if replaces:
        return not equivalent(final, updated)
    # Under any other reducer, a part of the value is undone if it ends as it would have anyway.
    was, now, will, would = map(_parts, (before.cells[name].value, updated, final, without))
    given = _parts(update.value) if reducer == "merge" else {}
    changed = (key for key in now if key in given or now[key] != was.get(key))
    return any(now[key] != will.get(key) == would.get(key) for key in changed)


def _parts(value: Wire) -> dict[bytes, bytes]:
    """A dict's entries, or any other value as one entry, in a form that compares exactly."""
    pairs = dict_pairs(value)
    return {to_json(k): to_json(v) for k, v in ([(None, value)] if pairs is None else pairs)}


# What a graph keeps of an abandoned step.


def has_on_abandon(program: Program) -> bool:
    """Whether the graph, a node or a subgraph may keep something of an abandoned step."""
    bodies = (plan.body for plan in program.nodes.values())
    return bool(program.on_abandon) or any(isinstance(b, Subgraph) or b.keep for b in bodies)


def abandon_events(program: Program, thread: Thread) -> list[Event]:
    """The events of the update that keeps what subgraphs committed, and what `on_abandon` gives."""
    writes = _kept_writes(program, thread, thread.top)
    return update_events(StateReader(program), thread.top.channels, writes) if writes else []


def _kept_writes(program: Program, thread: Thread, frame: Frame) -> list[Write]:
    writes = _acceptable(program, frame, list(_subgraph_writes(program, thread, frame)))
    bodies = (program.nodes[node].body for (node, _), _ in frame.in_order())
    of_nodes = (body.keep for body in bodies if not isinstance(body, Subgraph) and body.keep)
    if keep := program.on_abandon or next(of_nodes, None):
        state = StateReader(program).state(frame.channels)
        values = keep(state, list(_abandoned_tasks(program, frame)))
        for each in values if isinstance(values, list) else [values]:
            writes += caller_writes(program, each, ignore_unknown=False)
    return writes


def _subgraph_writes(program: Program, thread: Thread, frame: Frame) -> Iterator[list[Write]]:
    """For each task that is a subgraph, what its committed steps have written for its host."""
    for (node, _), task in frame.in_order():
        body = program.nodes[node].body
        if task.inner is None or not isinstance(body, Subgraph):
            continue
        if task.result is None:
            inner, outputs = thread.frames[task.inner], []
            for write in inner.exports + _kept_writes(body.program, thread, inner):
                with suppress(InvalidValue):
                    outputs += subgraph_outputs(program, node, body, [write])
            yield outputs
        elif program.on_abandon is None:  # Otherwise it is shown these, and decides.
            yield task.writes


def _acceptable(program: Program, frame: Frame, by_task: list[list[Write]]) -> list[Write]:
    """Without the channels whose writes would fail the step, since abandoning is its way out."""
    by_channel: defaultdict[str, list[Write]] = defaultdict(list)
    last_values: defaultdict[str, list[Wire]] = defaultdict(list)
    for writes in by_task:
        for write in writes:
            by_channel[write.channel].append(write)
        for name, value in {write.channel: write.value for write in writes}.items():
            last_values[name].append(value)
    kept: list[Write] = []
    for name, writes in by_channel.items():
        first, *others = last_values[name]
        if program.channels[name].has_declared_reducer or all(equivalent(first, v) for v in others):
            with suppress(EventgraphError):
                private_copy(StateReader(program), frame.channels, writes, None)
                kept += writes
    return kept


def _abandoned_tasks(program: Program, frame: Frame) -> Iterator[AbandonedTask]:
    sends = frame.sends()
    for (node, send), task in frame.in_order():
        effects = task.effects.values()
        sent = None if send is None else sends[send].input
        yield AbandonedTask(
            node,
            None if sent is None else {w.channel: written_value(program, w) for w in sent},
            [(w.channel, written_value(program, w)) for w in task.writes] if task.result else None,
            {e.key: plain(e.completed.result) for e in effects if e.completed},
            [effect.key for effect in effects if effect.in_flight],
        )
