"""From what nodes return, and what callers pass, to checked writes."""

from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from operator import is_
from typing import Any

from msgspec import Struct

from eventgraph.core.channels import Channels, diff, needs_change
from eventgraph.core.codec.shapes import ListShape
from eventgraph.core.codec.untyped import admit
from eventgraph.core.codec.wire import FrozenList, Mismatch, Reading, Wire, identical
from eventgraph.core.errors import (
    EventgraphError,
    InvalidValue,
    LimitExceeded,
    NestedSend,
    UnknownChannel,
    UnknownNode,
    suggest,
)
from eventgraph.core.events import Change, Dispatch, Write
from eventgraph.core.limits import check_together, check_value
from eventgraph.core.topology import END
from eventgraph.engine.outcomes import Done, Failed, raised
from eventgraph.engine.reading import PRIVATE, State, StateReader
from eventgraph.graph.builder import Command, Replace, Send
from eventgraph.graph.program import Program

# Two slips in a node that would otherwise go unnoticed, or unexplained.


def check_nothing_repeats(
    program: Program, node: str, writes: Iterable[tuple[str, Any]], state: dict[str, Any]
) -> None:
    """Refuse a write that would append a channel's messages, or other Structs, to themselves."""
    for channel, value in writes:
        # `dict.get` leaves a value that the node has not read unbuilt.
        if (
            isinstance(value, list)
            and isinstance(channel, str)
            and _begins_with(value, dict.get(state, channel))
            and program.channels[channel].spec.reducer == "append"
        ):
            raise InvalidValue(
                f"Node {node!r} wrote all that it read from channel {channel!r} back to it, which "
                "`append` would add a second time. Write only what is new, or Replace(items) to "
                "set the whole list.",
                node=node,
                channel=channel,
            )


def _begins_with(written: list[Any], held: Any) -> bool:
    """Whether these are the very objects. Plain data is appended as it is written."""
    if not (isinstance(held, list) and 0 < len(held) <= len(written)):
        return False
    if len(written) == 1 and written is not held:
        return False  # `[items[-1]]` repeats one item on purpose.
    return isinstance(held[0], Struct) and all(map(is_, held, written))


def explain_none(failure: Failed, received: Channels) -> None:
    """Add to an error about a None the channels that may have supplied it."""
    message = str(failure.error)
    if isinstance(failure.cause, TypeError | AttributeError) and "NoneType" in message:
        cells = received.cells.items()
        if names := [repr(name) for name, cell in cells if not cell.version and cell.value is None]:
            hint = f"A channel is None until it is written. Not yet written: {', '.join(names)}."
            failure.error.args = (f"{message.rstrip('.')}. {hint}",)


# From what nodes return, and what callers pass, to checked writes.


def result_of(
    program: Program, node: str, is_send: bool, returned: Any, received: Channels, state: State
) -> Done:
    """`state` is what the node was given, as its view of `received`."""
    if returned is None:
        return Done()
    if type(returned) is dict or isinstance(returned, Mapping):
        return Done(_mapping_writes(program, node, returned, received, state))
    if not isinstance(returned, Command):
        sends = returned if isinstance(returned, list | tuple) else [returned]
        fans_out = any(isinstance(send, Send) for send in sends)
        raise InvalidValue(
            f"Node {node!r} returned a {type(returned).__name__}. "
            + ("Return Command(sends=[...])." if fans_out else _RETURNS),
            node=node,
        )
    if isinstance(returned.update, Mapping):
        writes = _mapping_writes(program, node, returned.update, received, state)
    else:
        pairs = _pairs(node, _finite(program, node, "update", returned.update))
        check_nothing_repeats(program, node, pairs, state)
        writes = node_writes(program, node, pairs)
    sends = _listed(returned.sends, program.limits.sends + 1)
    check_sends(program, node, len(sends))
    if sends and is_send:
        raise NestedSend(
            f"Node {node!r} was started by a Send, so it cannot return Sends. Fan out from a "
            "later node, or make it a subgraph.",
            node=node,
        )
    _check_inputs(program, node, sends)
    goto = None
    if returned.goto is not None:
        targets = _finite(program, node, "goto", returned.goto)
        goto = [END if to == END else _node(program, node, to) for to in targets]
    return Done(writes, goto, [_dispatch(program, node, send, received, state) for send in sends])


_RETURNS = "Return None, a dict of writes, or a Command."


def check_sends(program: Program, node: str, count: int) -> None:
    if count > (limit := program.limits.sends):
        raise LimitExceeded(
            f"Node {node!r} takes its step past {limit:,} Sends. Give each Send a batch, or raise "
            "the graph's Limits(sends=...).",
            node=node,
            limit=limit,
        )


def _check_inputs(program: Program, node: str, sends: list[Any]) -> None:
    """They are one event, in which each Send has its own copy of what they share."""
    inputs = (s.input for s in sends if isinstance(s, Send) and isinstance(s.input, Mapping))
    values = [v.value if type(v) is Replace else v for each in inputs for v in each.values()]
    try:
        check_together(values, program.limits)
    except Mismatch as mismatch:
        raise mismatch.error(f"The input of all the Sends of node {node!r}", node=node) from None


def _listed(value: Any, most: int | None = None) -> list[Any]:
    if value is None:
        return []
    many = isinstance(value, Iterable) and not isinstance(value, str)
    return list(islice(value, most)) if many else [value]


def _finite(program: Program, node: str, field: str, value: Any) -> list[Any]:
    """A generator may never end."""
    if isinstance(value, Sized):
        return _listed(value)
    limit = program.limits.sends
    if len(items := _listed(value, limit + 1)) > limit:
        message = f"The `{field}` of node {node!r} yields over {limit:,} items. Give it a list."
        raise LimitExceeded(message, node=node, limit=limit)
    return items


def _pairs(node: str, pairs: list[Any]) -> Iterable[tuple[str, Any]]:
    if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        return pairs
    message = f"The update of node {node!r} must be a dict, or a list of (channel, value) pairs."
    raise InvalidValue(message, node=node)


def _node(program: Program, sender: str, target: Any) -> str:
    if isinstance(target, str) and target in program.nodes:
        return str.__str__(target)  # A StrEnum's member becomes its text.
    hint = "Put Sends in Command(sends=...)." if isinstance(target, Send) else None
    raise UnknownNode(
        f"Node {sender!r} leads to {target!r}, which is not a node. "
        + (hint or suggest(target, program.nodes)),
        node=sender,
        target=target,
    )


def _dispatch(
    program: Program, sender: str, send: Any, received: Channels, state: State
) -> Dispatch:
    if not (isinstance(send, Send) and isinstance(send.input, Mapping)):
        raise InvalidValue(
            f"Each of the sends of node {sender!r} must be Send(node, {{channel: value}}).",
            node=sender,
        )
    target = _node(program, sender, send.node)
    for channel in send.input:
        if channel not in program.channels:
            raise UnknownChannel(
                f"There is no channel {channel!r}, which node {sender!r} sends to {target!r}. Each "
                "key of a Send's input is a channel, so declare it in the graph's schema. "
                + suggest(channel, program.channels),
                node=sender,
                channel=channel,
            )
    return Dispatch(target, _mapping_writes(program, sender, send.input, received, state))


def _mapping_writes(
    program: Program, node: str, values: Mapping[str, Any], received: Channels, state: State
) -> list[Write]:
    check_nothing_repeats(program, node, values.items(), state)
    # `{**state, ...}` hands back the None of each unwritten channel, whatever its declared type.
    echoes_state = len(values) > 1 and values.keys() == program.channels.keys()
    return [
        Write(channel, None, replace=True)
        if echoes_state and value is None and received.cells[channel].value is None
        else _write(program, channel, value, node)
        for channel, value in values.items()
    ]


def node_writes(program: Program, node: str, pairs: Iterable[tuple[str, Any]]) -> list[Write]:
    return [_write(program, channel, value, node) for channel, value in pairs]


def caller_writes(program: Program, values: Any, *, ignore_unknown: bool) -> list[Write]:
    """An input or an update, where a value may also be the JSON spelling of its type."""
    if not isinstance(values, Mapping | None):
        raise InvalidValue(
            f"Input is a dict of {{channel: value}}, not a {type(values).__name__}. "
            f"The channels are {', '.join(map(repr, program.channels)) or 'none'}."
        )
    return [
        _write(program, channel, value, None)
        for channel, value in (values or {}).items()
        if not ignore_unknown or channel in program.channels
    ]


def _write(program: Program, channel: str, value: Any, node: str | None) -> Write:
    plan = program.channels.get(channel) if isinstance(channel, str) else None
    if plan is None:
        raise UnknownChannel(
            f"There is no channel {channel!r}, which {_writer(node)} wrote to. "
            + suggest(channel, program.channels),
            node=node,
            channel=channel,
        )
    replace = type(value) is Replace
    shape, value = (plan.shape, value.value) if replace else (plan.write_shape, value)
    try:
        check_value(value, program.limits)
        wire = admit(shape, value) if node is None else shape.encode(value)
    except Mismatch as mismatch:
        subject = f"The value that {_writer(node)} wrote to channel {channel!r}"
        raise mismatch.error(subject, node=node, channel=channel) from None
    return Write(str.__str__(channel), wire, replace)


def written_value(program: Program, write: Write) -> Any:
    """What was handed to the channel: the inverse of encoding a write."""
    if write.replace and write.value is None:
        return None
    plan = program.channels[write.channel]
    try:
        value = (plan.shape if write.replace else plan.write_shape).decode(write.value, Reading())
    except Mismatch as mismatch:
        subject = f"A stored write to channel {write.channel!r}"
        raise mismatch.error(subject, channel=write.channel) from None
    return Replace(value) if write.replace else value


def _writer(node: str | None) -> str:
    return "the caller" if node is None else f"node {node!r}"


# Writes tried out on a copy of the channels, which is where custom reducers run.


class Draft:
    """`channels` is what the fold will make of the same writes, given `changes`."""

    def __init__(self, reader: StateReader, channels: Channels) -> None:
        self._reader = reader
        self.channels = channels.copy()
        self.changes: list[Change] = []

    def write(self, writes: Iterable[Write], node: str | None) -> None:
        """Raises an `EventgraphError` that names `node` if a reducer refuses a write."""
        for write in writes:
            reducer = self._reader.program.channels[write.channel].spec.reducer
            try:
                change = self._reduce(write) if needs_change(write, reducer) else None
                self.channels.write(write, reducer, change)
            except Exception as cause:
                raise _refusal(cause, write.channel, node) from cause
            if change:
                self.changes.append(change)

    def _reduce(self, write: Write) -> Change:
        name = write.channel
        plan, cell = self._reader.program.channels[name], self.channels.cells[name]
        view = self._reader.view(name, cell)
        old = view.value if view.shareable else self._reader.rebuilt(name, cell)
        new = plan.reducer(old, plan.write_shape.decode(write.value, Reading()))
        extends = view.shareable and isinstance(plan.shape, ListShape) and _extends(new, old)
        new = new[len(old) :] if extends else new
        check_value(new, self._reader.program.limits)
        wire = plan.shape.encode(new)
        op, operand = ("append", wire) if extends else diff(cell.value, wire)
        return Change(op) if _is_the_write(op, operand, write.value) else Change(op, operand)


def private(
    reader: StateReader, channels: Channels, writes: list[Write], node: str | None
) -> Channels:
    """A copy with `writes`, which the thread never sees."""
    draft = Draft(reader, channels)
    draft.channels.counter = PRIVATE
    draft.write(writes, node)
    return draft.channels


def _extends(new: Any, old: Any) -> bool:
    """Whether `new` begins with the very items of `old`, which then need no second look."""
    lists = type(old) is FrozenList and type(new) in (list, FrozenList)
    return lists and len(new) >= len(old) and all(map(is_, old, new))


def _is_the_write(op: str, operand: Wire, written: Wire) -> bool:
    one_item = op == "append" and type(written) is not list
    return identical(operand, [written] if one_item else written)


def _refusal(cause: Exception, channel: str, node: str | None) -> EventgraphError:
    writer = "the caller's write" if node is None else f"the write of node {node!r}"
    subject = f"The reducer of channel {channel!r}, given {writer},"
    if isinstance(cause, Mismatch):
        subject = f"What the reducer of channel {channel!r} made of {writer}"
        return cause.error(subject, node=node, channel=channel)
    if node is None:
        return InvalidValue(f"{subject} raised {cause!r}. Nothing was stored.", channel=channel)
    return raised(cause, node, subject).error
