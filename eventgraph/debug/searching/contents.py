"""What an event says, as text to search: its values and errors, without the log's own words."""

from collections.abc import Iterator

from msgspec import UNSET

from eventgraph.core import events as ev
from eventgraph.core.arguments import BORROWED
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import NAMED, TAG, Wire

SEPARATOR = "\x1f"
"""Between two texts, so that no match runs from one into the next."""


def text_of(event: ev.Event) -> str:
    """Every key, string and number in the event."""
    if type(event) is ev.Progressed:
        return "".join(_texts(event.values, keys=False))  # Chunks read on from one to the next.
    return SEPARATOR.join(_texts(_values(event), keys=True))


def _values(event: ev.Event) -> list[Wire]:
    match event:
        case ev.ChannelWritten():
            return [event.value]
        case ev.TaskCompleted():
            return [write.value for send in event.sends for write in send.input]
        case ev.Routed() | ev.Updated():
            return [_added(c.op, c.value) for c in event.changes if c.value is not UNSET]
        case ev.Asked() | ev.Reworded():
            return [event.question]
        case ev.Answered():
            return [event.answer]
        case ev.EffectStarted():
            return [event.key, _added(event.op or "overwrite", event.arguments)]
        case ev.EffectCompleted():
            return [event.result]
        case ev.Forked(effects=ev.EffectPolicy(stubs=stubs)):
            return [[stub.key, stub.result] for stub in stubs]
        case ev.Extension():
            return [event.data]
        case ev.TaskFailed() | ev.TaskRetried() | ev.EffectFailed() | ev.Released() if event.error:
            return [str(event.error), event.error.traceback]
    return []


def _added(op: str, operand: Wire) -> Wire:
    """The part of a change that is new data."""
    if op == "splice":
        return operand[2]
    if op == "edit":
        return [[key, _added(*edit)] for key, edit in operand[0].items()]
    return operand


def _texts(wire: Wire, *, keys: bool) -> Iterator[str]:
    kind = type(wire)
    if kind is str:
        yield wire
    elif kind is int or kind is float:
        yield str(wire)
    elif kind is list:
        for item in wire:
            yield from _texts(item, keys=keys)
    elif kind is dict and TAG in wire:
        yield from _texts(_untagged(wire), keys=keys)
    elif kind is dict:
        for key, item in wire.items():
            if keys:
                yield key
            yield from _texts(item, keys=keys)


def _untagged(wire: Wire) -> Wire:
    tag, data = wire[TAG], wire.get("v")
    if tag == "bytes":
        return plain(wire).decode(errors="replace")
    if tag == "str":
        return plain(wire)
    if tag == BORROWED:
        return [data[0], data[-1]]
    return data[1] if tag == NAMED else data
