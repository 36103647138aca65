"""Values on their way between a node and the log.

The log and the fold hold stored data (`Wire`), and a node sees values of its channels' types:

    in     `StateReader.state` decodes the channels into the frozen dict that a node is given
    out    `result_of` checks what the node returns, and encodes it as `Write`s
    step   a `Draft` tries the step's writes on a copy of the channels, running custom reducers

The fold runs none of the user's code. So a draft keeps what each custom reducer made as a `Change`,
which the step's event stores, and from which the fold arrives at the same channels.
"""

from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    Sized,
    ValuesView,
)
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, islice
from operator import add, is_, is_not
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from eventgraph.core.channels import Cell, Channels, diff, needs_change
from eventgraph.core.codec.shapes import (
    ANY,
    CollectionShape,
    DictShape,
    ListShape,
    ScalarShape,
    Shape,
    UnionShape,
    dict_pairs,
)
from eventgraph.core.codec.untyped import admit, plain
from eventgraph.core.codec.upgrades import read_stored
from eventgraph.core.codec.wire import (
    TAG,
    FrozenDict,
    FrozenList,
    Mismatch,
    Reading,
    Wire,
    identical,
    tag_of,
)
from eventgraph.core.errors import (
    EventgraphError,
    GraphChanged,
    InvalidValue,
    LimitExceeded,
    NestedSend,
    UnknownChannel,
    UnknownNode,
    suggest,
)
from eventgraph.core.events import Change, Dispatch, Write
from eventgraph.core.limits import check_together, check_value
from eventgraph.core.porting import error_hint, no_attribute, object_hint
from eventgraph.core.showing import bounded_repr
from eventgraph.core.topology import END
from eventgraph.engine.outcomes import Done, Errored, raised
from eventgraph.graph.builder import Command, Replace, Send
from eventgraph.graph.program import Program

# Reading: channel values as code sees them, typed and safe from changes in place.

_PRIVATE_COUNTER = -(2**62)
"""The write counter of a throwaway copy, so that its versions are never taken for real ones."""


_CONTAINERS = frozenset({FrozenList, FrozenDict, tuple})


class _MissingChannel(UnknownChannel, KeyError):
    __str__ = Exception.__str__  # KeyError would quote it.


class State(FrozenDict):
    """What a node or a route is given."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        raise _MissingChannel(f"There is no channel {name!r}. {suggest(name, self)}", channel=name)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            hints = {name: f"It is a dict: use state[{name!r}]."} if name in self else {}
            raise no_attribute(self, name, hints)


class _RebuildingState(State):
    """Holds sets or mutable objects. Each is rebuilt on its first read, for this reader alone."""

    __slots__ = ("unread",)
    unread: dict[str, Callable[[], Any]]

    def __getitem__(self, name: str) -> Any:
        if rebuild := self.unread.get(name):
            dict.__setitem__(self, name, rebuild())
            self.unread.pop(name, None)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        # With this defined, `dict(state)`, `{**state}` and `state.copy()` use `__getitem__`.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)


class _ChannelView(Struct, frozen=True):
    version: int
    value: Any
    shareable: bool
    """The value is frozen throughout, so all readers may have the same object."""
    length: int | None = None
    """A list's or dict's, when read. It shows a change by C code, which freezing cannot stop."""
    size: int | None = None
    """No less than its size as `Limits` counts it, if a custom reducer has made that known."""


class StateReader:
    """Reads one graph's channels, for one thread.

    It keeps each channel's latest view, so an unchanged value costs nothing, and an append or a
    merge decodes only what it adds.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._latest: dict[str, _ChannelView] = {}
        self.derived: dict[object, Any] = {}
        """What nodes have worked out from these views, to be kept for just as long."""

    def under(self, program: Program) -> "StateReader":
        """A reader for `program`, with the views of the channels that have the very same type."""
        if program is self.program:
            return self
        reader, old = StateReader(program), self.program.channels
        for name, plan in program.channels.items():
            if name in self._latest and old[name].shape is plan.shape:
                reader._latest[name] = self._latest[name]
        reader.derived = self.derived
        return reader

    def without_drafts(self, committed: Channels) -> "StateReader":
        """A reader without the views of uncommitted writes, whose versions other writes may get.

        It is a new one, since a stream's events may yet read those writes through this one.
        """
        reader, cells = StateReader(self.program), committed.cells
        views = list(self._latest.items())
        reader._latest = {name: view for name, view in views if view.version <= cells[name].version}
        reader.derived = self.derived
        return reader

    def state(self, channels: Channels) -> State:
        values, unread = {}, {}
        for name, plan in self.program.channels.items():
            cell = channels.cells[name]
            if type(content := cell.content) in plan.shape.verbatim or content is None:
                values[name] = content
                continue
            view = self.view(name, cell)
            values[name] = view.value
            if not view.shareable:
                unread[name] = partial(self.rebuilt, name, cell)
        if not unread:
            return State(values)
        state = _RebuildingState(values)
        state.unread = unread  # type: ignore[assignment]
        return state

    def value(self, name: str, cell: Cell) -> Any:
        """One channel's value, for one reader."""
        view = self.view(name, cell)
        return view.value if view.shareable else self.rebuilt(name, cell)

    def rebuilt(self, name: str, cell: Cell) -> Any:
        return self._decode(name, cell.value, Reading(frozen=True))

    def copies(self, channels: Channels) -> dict[str, Any]:
        """Every value, as ordinary lists and dicts that are the caller's to keep."""
        return {name: self._copy(name, cell) for name, cell in channels.cells.items()}

    def _copy(self, name: str, cell: Cell) -> Any:
        plan = self.program.channels.get(name)
        if plan is None:
            return plain(cell.value)
        if type(cell.content) in plan.shape.verbatim or cell.content is None:
            return cell.content
        if plan.spec.reducer == "append" and name in self._latest:
            view = self.view(name, cell)
            if view.shareable and _CONTAINERS.isdisjoint(map(type, view.value)):
                return list(view.value)  # Frozen objects, such as messages, need no rebuilding.
        return self._decode(name, cell.value, Reading())

    def known(self, name: str, cell: Cell) -> _ChannelView | None:
        """The view of `cell`, if it has been made already."""
        latest = self._latest.get(name)
        return latest if latest and latest.version == cell.version else None

    def view(self, name: str, cell: Cell) -> _ChannelView:
        latest = self._latest.get(name)
        if latest and latest.length is not None and latest.length != len(latest.value):
            latest = None
        if latest and latest.version == cell.version:
            return latest
        return self._keep(name, self._build(name, cell, latest), latest)

    def note_added(
        self, name: str, old: _ChannelView, version: int, added: Wire, size: int
    ) -> None:
        """At `version`, the channel is the value of `old` with these stored items or entries."""
        view = structs.replace(self._with_added(name, old, version, added), size=size)
        self._keep(name, view, self._latest.get(name))

    def _keep(self, name: str, view: _ChannelView, latest: _ChannelView | None) -> _ChannelView:
        if view.version >= (latest.version if latest else 0):
            self._latest[name] = view
        return view

    def _with_added(self, name: str, old: _ChannelView, version: int, added: Wire) -> _ChannelView:
        reading, value = Reading(frozen=True), type(old.value)(old.value)
        grow: Any = list.extend if type(value) is FrozenList else dict.update
        grow(value, self._decode(name, added, reading))
        return _ChannelView(version, value, old.shareable and reading.shareable, len(value))

    def _build(self, name: str, cell: Cell, latest: _ChannelView | None) -> _ChannelView:
        shape = self.program.channels[name].shape
        if latest and type(latest.value) is FrozenDict and _has_free_keys(shape):
            entries = cell.merged_since(latest.version)
            if _has_plain_keys(entries):
                return self._with_added(name, latest, cell.version, entries)
        elif latest and type(latest.value) is FrozenList:
            added = cell.appended_since(latest.version)
            if added is not None:
                return self._with_added(name, latest, cell.version, added)
        wire = cell.value
        if type(wire) in shape.verbatim:
            return _ChannelView(cell.version, wire, True)
        reading = Reading(frozen=True)
        value = self._decode(name, wire, reading)
        length = len(value) if type(value) in (FrozenList, FrozenDict) else None
        return _ChannelView(cell.version, value, reading.shareable, length)

    def _decode(self, name: str, wire: Wire, reading: Reading) -> Any:
        shape = self.program.channels[name].shape
        try:
            return None if wire is None else read_stored(shape, wire, reading)
        except Mismatch as mismatch:
            difference = str(mismatch.error(f"the stored value of channel {name!r}"))
            raise GraphChanged(
                f"As the graph now declares it, {difference} Restore the type, or write a value "
                "that fits with update_state and Replace. A `Log` still shows the stored one.",
                differences=[difference],
            ) from None


def _container(shape: Shape) -> Shape:
    """The member of a union that takes its lists and dicts, if no other can."""
    if type(shape) is not UnionShape:
        return shape
    members = [m for m in shape.members if not isinstance(m, ScalarShape | CollectionShape)]
    return _container(members[0]) if len(members) == 1 else shape


def _has_free_keys(shape: Shape) -> bool:
    """Whether any part of a dict of this type is one too, and a key may be stored as it is."""
    shape = _container(shape)
    return shape is ANY or (type(shape) is DictShape and bool(shape.key.verbatim))


def _has_plain_keys(wire: Wire) -> bool:
    """Whether it is a dict, and its keys are equal only where their stored forms are."""
    pairs = dict_pairs(wire)
    return pairs is not None and (TAG not in wire or all(type(k) in (str, int) for k, _ in pairs))


_AS_DICT: Any = property(dict)


@dataclass(init=False, repr=False, eq=False)
class LazyState(Mapping[str, Any]):
    """The `state` of a stream event. Nothing is worked out until it is read.

    It is a dataclass, with the one field `channels`, because msgspec encodes no other mapping
    than a dict.
    """

    __slots__ = ("_channels", "_reader", "_values")

    channels: dict[str, Any] = _AS_DICT

    def __init__(self, reader: StateReader, channels: Channels | Callable[[], Channels]) -> None:
        self._reader, self._channels = reader, channels
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            if not isinstance(self._channels, Channels):
                self._channels = self._channels()
            if name not in self._reader.program.channels:
                raise KeyError(name)
            self._values[name] = self._reader.value(name, self._channels.cells[name])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.program.channels)

    def __len__(self) -> int:
        return len(self._reader.program.channels)

    def __str__(self) -> str:
        return str(dict(self))

    def __repr__(self) -> str:
        return bounded_repr(dict(self))


# Writing: from what nodes return, and what callers pass, to checked writes.

_MAPPING = dict, Mapping
"""For `isinstance`, which is several times quicker with a class than with an ABC."""


def result_of(
    program: Program, node: str, is_send: bool, returned: Any, received: Channels, state: State
) -> Done:
    """What a node returned, checked. `state` is what it was given, as its view of `received`."""
    if returned is None:
        return Done()
    if type(returned) is not Command and isinstance(returned, _MAPPING):
        return Done(_mapping_writes(program, node, returned, received, state))
    if not isinstance(returned, Command):
        sends = returned if isinstance(returned, list | tuple) else [returned]
        fans_out = any(isinstance(send, Send) for send in sends)
        raise InvalidValue(
            f"Node {node!r} returned a {type(returned).__name__}. "
            + ("Return Command(sends=[...])." if fans_out else _RETURNS)
            + object_hint(sends[0] if sends else None),
            node=node,
        )
    if returned.update is None:
        writes = []
    elif type(returned.update) is not list and isinstance(returned.update, _MAPPING):
        writes = _mapping_writes(program, node, returned.update, received, state)
    else:
        pairs = _pairs(node, _finite(program, node, "update", returned.update))
        _check_nothing_repeats(program, node, pairs, state)
        writes = node_writes(program, node, pairs)
    sends = _listed(returned.sends, program.limits.sends + 1)
    check_sends(program, node, len(sends))
    if sends and is_send:
        raise NestedSend(
            f"Node {node!r} was started by a Send, so it cannot return Sends. Fan out from a "
            "later node, or make it a subgraph.",
            node=node,
        )
    if sends:
        _check_inputs(program, node, sends)
    goto = None
    if returned.goto is not None:
        goto = goto_targets(program, node, _finite(program, node, "goto", returned.goto))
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
    """Limit the inputs together: one event stores them, with a copy each of what they share."""
    inputs = (s.input for s in sends if isinstance(s, Send) and isinstance(s.input, _MAPPING))
    values = [v.value if type(v) is Replace else v for each in inputs for v in each.values()]
    try:
        check_together(values, program.limits)
    except Mismatch as mismatch:
        raise mismatch.error(f"The input of all the Sends of node {node!r}", node=node) from None


def _listed(value: Any, most: int | None = None) -> list[Any]:
    if value is None:
        return []
    many = isinstance(value, (list, tuple, Iterable)) and not isinstance(value, str)
    return list(islice(value, most)) if many else [value]


def _finite(program: Program, node: str, field: str, value: Any) -> list[Any]:
    """The items of a `Command`'s field, which may be a generator that never ends."""
    if isinstance(value, (list, Sized)):
        return _listed(value)
    limit = program.limits.sends
    if len(items := _listed(value, limit + 1)) > limit:
        message = f"The `{field}` of node {node!r} yields over {limit:,} items. Give it a list."
        raise LimitExceeded(message, node=node, limit=limit)
    return items


def _pairs(node: str, pairs: list[Any]) -> Iterable[tuple[str, Any]]:
    if all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        return pairs
    message = f"The update of node {node!r} must be a dict, or a list of (channel, value) pairs."
    raise InvalidValue(message, node=node)


def goto_targets(program: Program, sender: str, targets: Iterable[Any]) -> list[str]:
    """Each is END, a node of the graph, or a node of a graph around it."""
    return [END if to == END else _node(program, sender, to, program.outer_nodes) for to in targets]


def _node(program: Program, sender: str, target: Any, outer: Collection[str] = ()) -> str:
    if isinstance(target, str) and (target in program.nodes or target in outer):
        return str.__str__(target)  # A StrEnum's member becomes its text.
    hint = "Put Sends in Command(sends=...)." if isinstance(target, Send) else None
    raise UnknownNode(
        f"Node {sender!r} leads to {target!r}, which is not a node. "
        + (hint or suggest(target, [*program.nodes, *sorted(outer)])),
        node=sender,
        target=target,
    )


def _dispatch(
    program: Program, sender: str, send: Any, received: Channels, state: State
) -> Dispatch:
    if not (isinstance(send, Send) and isinstance(send.input, _MAPPING)):
        raise InvalidValue(
            f"Each of the sends of node {sender!r} must be Send(node, {{channel: value}})."
            + object_hint(send),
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
    # `{**state, ...}` hands back the None of each unwritten channel, whatever its declared type.
    echoes_state = len(values) > 1 and values.keys() == program.channels.keys()
    writes = []
    for channel, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], Struct):
            _check_nothing_repeats(program, node, [(channel, value)], state)
        is_echo = echoes_state and value is None and received.cells[channel].value is None
        writes.append(
            Write(channel, None, True) if is_echo else _write(program, channel, value, node)
        )
    return writes


def node_writes(program: Program, node: str, pairs: Iterable[tuple[str, Any]]) -> list[Write]:
    return [_write(program, channel, value, node) for channel, value in pairs]


def update_writes(reader: StateReader, node: str, update: Any, committed: Channels) -> list[Write]:
    """The `update` of a node's `ctx.interrupt`, checked as its result would be."""
    if not isinstance(update, Mapping):
        raise InvalidValue(
            f"The `update` of a question in node {node!r} is a dict of {{channel: value}}, not a "
            f"{type(update).__name__}.",
            node=node,
        )
    state = reader.state(committed)
    read = {name: state[name] for name in update if name in reader.program.channels}
    _check_nothing_repeats(reader.program, node, update.items(), read)
    return node_writes(reader.program, node, update.items())


def caller_writes(program: Program, values: Any, *, ignore_unknown: bool) -> list[Write]:
    """An input or an update, where a value may also be the JSON spelling of its type."""
    if not (values is None or isinstance(values, _MAPPING)):
        raise InvalidValue(
            f"Input is a dict of {{channel: value}}, not a {type(values).__name__}. "
            f"The channels are {', '.join(map(repr, program.channels)) or 'none'}."
            + object_hint(values)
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
        error = mismatch.error(subject, node=node, channel=channel)
        error.args = (f"{error}{object_hint(value)}",)
        raise error from None
    return Write(str.__str__(channel), wire, replace)


def written_value(program: Program, write: Write) -> Any:
    """What was handed to the channel: the inverse of encoding a write."""
    if write.replace and write.value is None:
        return None
    plan = program.channels[write.channel]
    try:
        value = read_stored(
            plan.shape if write.replace else plan.write_shape, write.value, Reading()
        )
    except Mismatch as mismatch:
        subject = f"A stored write to channel {write.channel!r}"
        raise mismatch.error(subject, channel=write.channel) from None
    return Replace(value) if write.replace else value


def _writer(node: str | None) -> str:
    return "the caller" if node is None else f"node {node!r}"


def _check_nothing_repeats(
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


def explain_none(failure: Errored, received: Channels) -> None:
    """Add to an error about a None the channels that may have supplied it, or the like."""
    message = str(failure.error)
    if hint := error_hint(failure.cause):
        failure.error.args = (f"{message.rstrip('.')}.{hint}",)
    if isinstance(failure.cause, TypeError | AttributeError) and "NoneType" in message:
        cells = received.cells.items()
        if names := [repr(name) for name, cell in cells if not cell.version and cell.value is None]:
            hint = f"A channel is None until it is written. Not yet written: {', '.join(names)}."
            failure.error.args = (f"{message.rstrip('.')}. {hint}",)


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
                raise _reducer_error(cause, write.channel, node) from cause
            if change:
                self.changes.append(change)

    def _reduce(self, write: Write) -> Change:
        name = write.channel
        plan, cell = self._reader.program.channels[name], self.channels.cells[name]
        view = self._reader.view(name, cell)
        written = read_stored(plan.write_shape, write.value, Reading())
        joins_lists = plan.reducer is add and type(written) is list
        if joins_lists and isinstance(plan.shape, ListShape) and not view.shareable:
            # It never looks at the old items, so mutable ones need not be rebuilt for it.
            view = _ChannelView(cell.version, FrozenList(), True, 0)
        old = view.value if view.shareable else self._reader.rebuilt(name, cell)
        try:
            new = plan.reducer(old, written)
        except (TypeError, AttributeError):
            if old is not None:
                raise
            new = written  # A reducer such as `operator.add` has nothing to add it to yet.
        if view.shareable and _has_free_keys(plan.shape) and (edit := self._edit(name, view, new)):
            return edit
        if view.shareable and _only_adds(plan.shape, view, new):
            op, operand = "append", self._appended(name, view, new)
        else:
            check_value(new, self._reader.program.limits)
            op, operand = diff(cell.value, plan.shape.encode(new))
        return Change(op) if _is_the_write(op, operand, write.value) else Change(op, operand)

    def _appended(self, name: str, view: _ChannelView, new: list[Any]) -> Wire:
        """The items that a list has gained. A declared `list` is limited by those, as `append`."""
        program, items = self._reader.program, new[len(view.value) :]
        if isinstance(shape := program.channels[name].shape, ListShape):
            check_value(items, program.limits)
            return shape.encode(items)
        size, wire = self._size(view, items, new), shape.encode(items)
        self._reader.note_added(name, view, self.channels.counter + 1, wire, size)
        return wire

    def _edit(self, name: str, view: _ChannelView, new: Any) -> Change | None:
        """The change to a dict that has kept its keys. Entries that it kept need no second look."""
        old, stored = view.value, self.channels.cells[name].value
        if not (type(old) is FrozenDict and type(new) is dict and old):
            return None
        if len(new) < len(old) or not all(map(is_, old, new)):
            return None
        changed = list(compress(new, map(is_not, old.values(), new.values())))
        entries = {key: new[key] for key in (*changed, *islice(new, len(old), None))}
        size = self._size(view, entries, new)
        wire = self._reader.program.channels[name].shape.encode(entries)
        if TAG not in stored and TAG not in wire:
            wire = {k: v for k, v in wire.items() if not (k in stored and identical(stored[k], v))}
            edits = {k: list(diff(stored.get(k), v)) for k, v in wire.items()}
        elif tag_of(stored) == "dict" and len(stored["v"]) == len(old) and _has_plain_keys(wire):
            places = compress(count(), map(is_not, old.values(), new.values()))
            edits = {"v": _pairs_edit(stored["v"], list(islice(places, len(changed))), wire)}
        else:
            return None
        self._reader.note_added(name, view, self.channels.counter + 1, wire, size)
        return Change("edit", [edits, []])

    def _size(self, view: _ChannelView, added: Any, whole: Any) -> int:
        """No less than that of `whole`, which is measured only near its limit. Raises past that."""
        limits = self._reader.program.limits
        size = (view.size or limits.value_size) + check_together([added], limits)
        return size if size <= limits.value_size else check_together([whole], limits)


def _pairs_edit(pairs: list[Wire], places: list[int], entries: Wire) -> list[Wire]:
    """The change to a dict's stored pairs. The first entries go to `places`, and the rest last."""
    written = [list(pair) for pair in dict_pairs(entries) or ()]
    placed, added = zip(places, written, strict=False), written[len(places) :]
    changed = {place: pair for place, pair in placed if not identical(pairs[place], pair)}
    if not changed:
        return ["append", added]
    start, stop = min(changed), len(pairs) if added else max(changed) + 1
    between = [changed.get(place, pairs[place]) for place in range(start, stop)]
    return ["splice", [0, start, between + added, len(pairs) - stop]]


def private_copy(
    reader: StateReader, channels: Channels, writes: list[Write], node: str | None
) -> Channels:
    """The channels with `writes` applied, in a copy that the thread never sees."""
    draft = Draft(reader, channels)
    draft.channels.counter = _PRIVATE_COUNTER
    draft.write(writes, node)
    return draft.channels


def _only_adds(shape: Shape, view: _ChannelView, new: Any) -> bool:
    """Whether `new` begins with the very items of a list, which then need no second look."""
    old, member = view.value, _container(shape)
    if not (type(old) is FrozenList and type(new) in (list, FrozenList)):
        return False
    if len(old) != view.length or (new is old and not isinstance(shape, ListShape)):
        return False  # C code, such as that of `heapq`, may have changed it in place.
    takes_any_part = member is ANY or isinstance(member, ListShape)
    return takes_any_part and len(new) >= len(old) and all(map(is_, old, new))


def _is_the_write(op: str, operand: Wire, written: Wire) -> bool:
    one_item = op == "append" and type(written) is not list
    return identical(operand, [written] if one_item else written)


def _reducer_error(cause: Exception, channel: str, node: str | None) -> EventgraphError:
    writer = "the caller's write" if node is None else f"the write of node {node!r}"
    subject = f"The reducer of channel {channel!r}, given {writer},"
    if isinstance(cause, Mismatch):
        subject = f"What the reducer of channel {channel!r} made of {writer}"
        return cause.error(subject, node=node, channel=channel)
    if node is None:
        return InvalidValue(f"{subject} raised {cause!r}. Nothing was stored.", channel=channel)
    return raised(cause, node, subject).error
