"""Setting a thread's channels without its graph."""

from collections.abc import Mapping

from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog, IncompleteRun, InvalidValue, UnknownChannel, suggest
from eventgraph.core.events import ChannelWritten, Updated
from eventgraph.core.state import Frame
from eventgraph.core.topology import ChannelSpec
from eventgraph.log.log import Log

_KINDS: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "str": (str,),
    "list": (list,),
    "dict": (dict,),
}
_KIND_OF_REDUCER = {"append": "list", "merge": "dict"}


def overwrite_channels(log: Log, thread: str, values: Mapping[str, Wire]) -> None:
    """Write stored values past their reducers, all or none, as `Replace` does.

    The log knows a channel's type only by name, so only a value's outermost type is checked.
    """
    journal = log._threads.open(thread)
    specs = journal.thread.top.topology.channels
    for name, value in values.items():
        if name not in specs:
            message = f"There is no channel {name!r}. {suggest(name, specs)}"
            raise UnknownChannel(message, thread=thread, channel=name)
        _check(name, specs[name], read_value(name, value))
        _check_not_undone(thread, journal.thread.top, name)
        journal.record(ChannelWritten(name, value, replace=True))
    journal.record(Updated())
    journal.flush()


def _check_not_undone(thread: str, frame: Frame, channel: str) -> None:
    """Which channels a subgraph takes in and gives back, only the graph knows."""
    adds = frame.topology.channels[channel].reducer in ("append", "add")
    for (node, _), task in frame.in_order():
        older = [write for write in task.writes if task.result and write.channel == channel]
        in_subgraph = task.inner is not None and task.result is None
        if in_subgraph or any(write.replace or not adds for write in older):
            raise IncompleteRun(
                f"Node {node!r} is part of a step that is under way, and could undo a new value of "
                f"{channel!r}. Fork at step {frame.step}, and set it there.",
                thread=thread,
                node=node,
                channel=channel,
            )


def read_value(channel: str, value: Wire) -> object:
    """The plain value of what a person typed in the stored form."""
    try:
        return plain(value)
    except CorruptLog:
        message = f'In the value of {channel!r}, an object with the key "$" is no tagged value.'
        raise InvalidValue(message, channel=channel) from None


def _check(name: str, spec: ChannelSpec, value: object) -> None:
    declared = "" if "|" in spec.type else spec.type.partition("[")[0]
    fallback = "float" if spec.reducer == "add" and spec.type == "Any" else declared
    kind = _KIND_OF_REDUCER.get(spec.reducer, fallback)
    if kind in _KINDS and type(value) not in _KINDS[kind]:
        message = f"Channel {name!r} takes {kind}, not {type(value).__name__}."
        raise InvalidValue(message, channel=name)
