"""Stored values as an interface handles them, without their graph or their declared types.

A value is looked into one level at a time, so that the cost follows what is shown. What a person
types in the stored form can be read back, and written to a thread's channels.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from eventgraph.core.channels import diff
from eventgraph.core.codec.shapes import dict_pairs
from eventgraph.core.codec.untyped import bare, plain
from eventgraph.core.codec.wire import Wire, identical, tag_of
from eventgraph.core.errors import CorruptLog, IncompleteRun, InvalidValue, UnknownChannel, suggest
from eventgraph.core.events import ChannelWritten, Updated
from eventgraph.core.state import Frame
from eventgraph.core.topology import ChannelSpec
from eventgraph.debug.text import preview, safe_line, value_data
from eventgraph.log.access import journals_of
from eventgraph.log.log import Log

if TYPE_CHECKING:
    from eventgraph.debug.comparison import Difference


def parts(value: Wire) -> Iterator[tuple[int | str, Wire]]:
    """The items of a collection by index, or of a dict by the text of their key."""
    value = bare(value)
    if type(value) is list:
        yield from enumerate(value)
    for key, item in dict_pairs(value) or ():
        yield (key if type(key) is str else glimpse(key)), item


def size(value: Wire) -> int:
    """How many `parts` it has."""
    value = bare(value)
    if tag_of(value):
        return len(value["v"]) if tag_of(value) == "dict" else 0
    return len(value) if isinstance(value, list | dict) else 0


def glimpse(value: Wire, chars_max: int = 80) -> str:
    """The value's `preview`, for which only its beginning is decoded."""
    return preview(_beginning(value, iter(range(chars_max))), chars_max)


def holds_text(value: Wire, folded: str) -> bool:
    """Whether a key or a scalar in it holds the text, which has been through `casefold`."""
    if size(value):
        pairs = parts(value)
        return any(holds_text(part, folded) or _is_in_key(folded, key) for key, part in pairs)
    return folded in (value if isinstance(value, str) else glimpse(value)).casefold()


def _is_in_key(folded: str, key: int | str) -> bool:
    return isinstance(key, str) and folded in key.casefold()


def as_json(value: Wire, *, indent: int | None = 2) -> str:
    """JSON that reads back exactly, and holds nothing that a terminal would act on."""

    def escaped(match: re.Match[str]) -> str:
        return match[0] if safe_line(match[0]) == match[0] else f"\\u{ord(match[0]):04x}"

    return re.sub(r"[^\n -~]", escaped, json.dumps(value, indent=indent, ensure_ascii=False))


def changes(before: Wire, after: Wire) -> "list[Difference]":
    """Their `differences`, with stored values as sides. A list that only grew is not decoded."""
    from eventgraph.debug.comparison import Difference, differences  # Slow to import.

    if type(before) is type(after) is list:
        op, added = diff(before, after)
        if op == "append":
            items = enumerate(added, len(before))
            return [Difference("added", (index,), UNSET, item) for index, item in items]
    elif before is not UNSET and after is not UNSET and identical(before, after):
        return []
    return [
        Difference(each.kind, each.path, _stored(each.before), _stored(each.after))
        for each in differences(plain(before), plain(after))
    ]


def _stored(value: Any) -> Wire:
    return value if value is UNSET else value_data(value)


def _beginning(value: Wire, budget: Iterator[int]) -> Any:
    """The plain value, cut off once it has had as many parts as `budget`."""
    value = bare(value)
    if type(value) is list:
        return [_beginning(item, budget) for item, _ in zip(value, budget, strict=False)]
    if type(value) is dict and not tag_of(value):
        pairs = zip(value.items(), budget, strict=False)
        return {key: _beginning(item, budget) for (key, item), _ in pairs}
    try:
        return plain(value)
    except CorruptLog:  # In a raw event, a change to a tagged value only looks like one.
        return value


# Setting a thread's channels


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
    journal = journals_of(log).open(thread)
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
    """Raise if the step under way could overwrite the channel when it commits.

    Any unfinished subgraph could, since only the graph knows which channels it gives back.
    """
    adds = frame.topology.channels[channel].reducer in ("append", "add")
    for (node, _), task in frame.in_order():
        writes = task.writes if task.result else task.pause_writes
        older = [write for write in writes if write.channel == channel]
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
