"""Which messages a thread's own log accounts for."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import InvalidArgument
from eventgraph.log.log import Log
from eventgraph.models.channel import as_message
from eventgraph.models.messages import Message


class Provenance:
    """Holds the messages that were a run's input, or a model's stored reply."""

    def __init__(self, log: Log, thread: str) -> None:
        self._wires = list(_inputs_and_replies(log, thread))

    def __contains__(self, message: Message) -> bool:
        for wire in reversed(self._wires):  # What is asked about is nearly always recent.
            with suppress(InvalidArgument):  # Input that is no message.
                if message in (known := as_message(plain(wire)), replace(known, name=None)):
                    return True
        return False


def _inputs_and_replies(log: Log, thread: str) -> Iterator[Wire]:
    staged: list[Wire] = []
    for entry in log.scan(thread):
        match entry.event:
            case ev.ChannelWritten(node=None, scope=ev.TOP, value=value):
                staged += value if isinstance(value, list) else [value]
            case ev.TurnStarted(scope=ev.TOP):
                yield from staged
                staged = []
            case ev.Updated() | ev.Forked():
                staged = []
            case ev.EffectCompleted(result={"message": {"role": "assistant"} as reply}):
                yield reply
