"""Which messages a thread's own log accounts for."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import InvalidArgument
from eventgraph.log.log import Log
from eventgraph.models.channel import as_message
from eventgraph.models.messages import Message
from eventgraph.strict.stored import digest_of, to_wire

_RECENT_EVENTS = 100
"""What is asked for is nearly always among the last so many, which saves reading the rest."""


class Provenance:
    """Holds the messages that were a run's input, a model's reply or a tool's result."""

    def __init__(self, log: Log, thread: str) -> None:
        self._unread = _newest_first(log, thread)
        self._known: set[str] = set()

    def __contains__(self, message: Message) -> bool:
        key = _key(message)
        while key not in self._known and (known := next(self._unread, None)):
            # A planner presents its objective without the speaker's name.
            self._known |= {_key(known), _key(replace(known, name=None))}
        return key in self._known


def _key(message: Message) -> str:
    return digest_of(to_wire(replace(message, partial=False)))  # Agents mark cut-off replies so.


def _newest_first(log: Log, thread: str) -> Iterator[Message]:
    recent = log._threads.lineage(thread).length() - _RECENT_EVENTS
    for after in (recent, 0) if recent > 0 else (0,):
        events = (entry.event for entry in log.scan(thread, after=after))
        for wire in reversed(list(_accounted(events))):
            with suppress(InvalidArgument):  # Input that is no message.
                yield as_message(plain(wire))


def _accounted(events: Iterable[ev.Event]) -> Iterator[Wire]:
    """A caller's writes are an input, an update or what `abandon` kept: the next event tells."""
    written: list[Wire] = []
    is_salvage = False
    for event in events:
        match event:
            case ev.EffectCompleted(result={"message": {"role": "assistant"} as reply}):
                yield reply
            case ev.ChannelWritten(node="tool", value=value):
                yield from _results(_items(value))
            case ev.ChannelWritten(node=None, scope=ev.TOP, value=value):
                written += _items(value)
                continue
            case ev.TurnStarted(scope=ev.TOP):
                yield from written
            case ev.Updated() if is_salvage:
                yield from _results(written)
        written, is_salvage = [], isinstance(event, ev.Abandoned)


def _items(value: Wire) -> list[Wire]:
    return value if isinstance(value, list) else [value]


def _results(items: Iterable[Wire]) -> Iterator[Wire]:
    return (item for item in items if isinstance(item, dict) and item.get("role") == "tool")
