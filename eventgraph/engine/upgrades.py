"""A thread's stored values, under a graph whose types differ from those that stored them.

`codec.upgrades` says how one value is read. Where that reading needs help (a default to fill in, or
a union's member to name), the thread's own channel is written once more, as the graph is adopted.
What a step in flight holds cannot be written again, so there the call is refused instead.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from eventgraph.core.channels import Channels
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.upgrades import Upgrade
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, equivalent
from eventgraph.core.errors import GraphChanged, InvalidValue
from eventgraph.core.events import TOP, Write
from eventgraph.core.state import Frame, Thread
from eventgraph.core.topology import CUSTOM, ChannelSpec, Topology
from eventgraph.engine.values import StateReader, written_value
from eventgraph.graph.program import Program, Subgraph

MEND_VALUE = (
    "Restore the type, or write a value that fits with update_state and Replace. A `Log` still "
    "shows the stored one."
)
MEND_STEP = (
    "Let the step end under the earlier graph, or abandon the run. A constant default, or a new "
    "member at the end of its union, needs neither."
)


class Upgrades(NamedTuple):
    writes: list[Write]
    """The channels of the thread's own graph that must be stored again."""
    varying: dict[str, str]
    """Those of them in which a default has just been made up, each with such a field."""
    misfits: dict[str, str]
    """Those of its channels that cannot be read, each with the reason."""
    in_flight: list[str]
    """Why the step in flight cannot go on."""


def upgrades(
    thread: Thread, program: Program, before: Mapping[int, Topology], renames: Mapping[str, str]
) -> Upgrades:
    """What a thread needs that has just adopted `program`. `before` had the graph of each scope."""
    found = Upgrades([], {}, {}, [])
    for scope, frame, its in _frames(thread, program):
        changed = changed_channels(before[scope], its, renames)
        if scope == TOP:
            found = upgraded_channels(frame, its, changed)
        for subject, write in _in_flight(frame, is_top=scope == TOP):
            if write.channel in changed and (
                reason := _hindrance(subject, write, its, changed[write.channel])
            ):
                found.in_flight.append(reason)
    return found._replace(in_flight=list(dict.fromkeys(found.in_flight)))


def changed_channels(
    old: Topology, program: Program, renames: Mapping[str, str]
) -> dict[str, ChannelSpec]:
    """How each channel was declared, if that was with another type."""
    earlier = {after: old.channels[name] for name, after in renames.items() if name in old.channels}
    changed = {}
    for name, plan in program.channels.items():
        was, now = old.channels.get(name) or earlier.get(name) or ChannelSpec("", ""), plan.spec
        if (was.type, was.layout, was.write_layout) != (now.type, now.layout, now.write_layout):
            changed[name] = was
    return changed


def upgraded_channels(
    frame: Frame, program: Program, changed: Mapping[str, ChannelSpec]
) -> Upgrades:
    found = Upgrades([], {}, {}, [])
    for name, was in changed.items():
        plan, cell = program.channels[name], frame.channels.cells.get(name)
        if cell is None or cell.value is None:
            continue
        if not cell.version and equivalent(cell.value, plan.spec.initial):
            continue
        try:
            upgrade = Upgrade(plan.shape, cell.value, was.layout, was.type)
            value = plan.shape.decode(upgrade.wire, Reading())
            if not (upgrade.lacks_fields or upgrade.misread):
                continue
            wire = plan.shape.encode(value)
        except Mismatch as mismatch:
            found.misfits[name] = str(mismatch.error(f"the stored value of channel {name!r}"))
            continue
        if not equivalent(wire, cell.value):
            found.writes.append(Write(name, wire, replace=True))
            if upgrade.varying:
                found.varying[name] = upgrade.varying[0]
    return found


def as_declared(name: str, frame: Frame, program: Program) -> Channels:
    """The channels as adopting `program` would leave them, for a call that stores nothing."""
    if frame.topology is program.topology:
        return frame.channels
    found = upgraded_channels(frame, program, changed_channels(frame.topology, program, {}))
    if found.misfits:
        raise type_refusal(name, found.misfits.values())
    for channel, field in found.varying.items():
        difference = f"the stored value of channel {channel!r} lacks {field}"
        raise GraphChanged(
            f"In thread {name!r}, {difference}, whose default may differ each time. The thread's "
            "next run stores one, as does update_state(thread, {}). A `Log` shows it as stored.",
            thread=name,
            differences=[difference],
        )
    channels = frame.channels.copy()
    for write in found.writes:
        channels.write(write, "overwrite")
    return channels


def type_refusal(
    name: str, misfits: Collection[str], in_flight: Collection[str] = ()
) -> GraphChanged:
    differences = [*misfits, *in_flight]
    return GraphChanged(
        f"Thread {name!r} has values of other types. As the graph now declares them, "
        f"{' '.join(differences)} {MEND_STEP if in_flight else MEND_VALUE} Nothing was stored.",
        thread=name,
        differences=differences,
    )


def check_types(reader: StateReader, thread: Thread, *, values: bool) -> None:
    """Raise `GraphChanged` if a value or a saved result no longer fits its declared type."""
    for scope, frame, program in _frames(thread, reader.program):
        if scope != TOP:
            StateReader(program).state(frame.channels)
        elif values:
            reader.state(frame.channels)
        for write in _saved_writes(frame):
            try:
                written_value(program, write)
            except InvalidValue as error:
                message = f"{error} Restore the channel's type, or abandon the run."
                raise GraphChanged(message, differences=[str(error)]) from None


def _frames(
    thread: Thread, program: Program, scope: int = TOP
) -> Iterator[tuple[int, Frame, Program]]:
    """The thread's own graph, and then each subgraph that is under way."""
    frame = thread.frames[scope]
    yield scope, frame, program
    for (node, _), task in frame.in_order():
        if task.inner is not None and task.result is None:
            body = program.nodes[node].body
            if isinstance(body, Subgraph):
                yield from _frames(thread, body.program, task.inner)


def _saved_writes(frame: Frame) -> Iterator[Write]:
    for _, task in frame.in_order():
        if task.result:
            yield from task.writes
            yield from (write for send in task.result.sends for write in send.input)
        else:
            yield from task.pause_writes


def _in_flight(frame: Frame, *, is_top: bool) -> Iterator[tuple[str, Write]]:
    if not is_top:
        for name, cell in frame.channels.cells.items():
            spec = frame.topology.channels.get(name)
            if spec and (cell.version or not equivalent(cell.value, spec.initial)):
                yield "in a subgraph, the value of", Write(name, cell.value, replace=True)
    yield from (("a stored write to", write) for write in [*_saved_writes(frame), *frame.exports])


def _hindrance(subject: str, write: Write, program: Program, was: ChannelSpec) -> str:
    """Why the write would not be read as it was meant, and the same each time."""
    plan, subject = program.channels[write.channel], f"{subject} channel {write.channel!r}"
    if write.replace and write.value is None:
        return ""
    shape: Shape = plan.shape
    layout: Wire = was.layout
    wire, is_custom = write.value, not write.replace and plan.spec.reducer.startswith(CUSTOM)
    if is_custom:
        shape, layout = plan.write_shape, was.write_layout
    elif not write.replace and plan.spec.reducer == "append" and type(wire) is not list:
        wire = [wire]
    try:
        upgrade = Upgrade(shape, wire, layout, was.type)
        shape.decode(upgrade.wire, Reading())
    except Mismatch as mismatch:
        return str(mismatch.error(subject))
    if upgrade.varying:
        return f"{subject} lacks {upgrade.varying[0]}, whose default may differ each time."
    if upgrade.misread:
        return f"{subject} holds a {upgrade.misread[0]}, which would be read as another type."
    return ""
