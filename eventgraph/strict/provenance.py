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
from eventgraph.strict.stored import digest_of, to_wire


class Provenance:
    """Holds the messages that were a run's input, or a model's stored reply."""

    def __init__(self, log: Log, thread: str) -> None:
        self._unread = list(_inputs_and_replies(log, thread))
        self._known: set[str] = set()

    def __contains__(self, message: Message) -> bool:
        key = _key(message)
        while key not in self._known and self._unread:  # What is asked for is nearly always recent.
            with suppress(InvalidArgument):  # Input that is no message.
                known = as_message(plain(self._unread.pop()))
                # A planner presents its objective without the speaker's name.
                self._known |= {_key(known), _key(replace(known, name=None))}
        return key in self._known


def _key(message: Message) -> str:
    return digest_of(to_wire(replace(message, partial=False)))  # Agents mark cut-off replies so.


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
