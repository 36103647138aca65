"""Reading a thread's model calls back from the log. It needs no graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from eventgraph.core import events as ev
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Reading, Wire
from eventgraph.log.effects import EffectRecord
from eventgraph.log.log import Log
from eventgraph.models.durable import stored_request
from eventgraph.models.messages import Message
from eventgraph.models.reply import Reply
from eventgraph.models.request import Request

T = TypeVar("T")


@dataclass(frozen=True)
class ModelCall:
    """One request to a model, and what came of it."""

    position: int
    step: int
    node: str
    """The node that called, which may be inside a subgraph."""
    reply: Reply | None
    """None if the call failed, was cut short, or is under way."""
    error: ev.Fault | None
    partial: Message | None
    """The text that had arrived, if there is any but no reply."""
    _stored_request: Wire = field(repr=False)

    @cached_property
    def request(self) -> Request:
        """Exactly what the provider was given. It is rebuilt when first read.

        A strict profile sends its epoch in place of the messages: `strict.audit_call` has those.
        """
        return _rebuilt(Request, self._stored_request)


def model_calls(log: Log, thread: str, *, after: int = 0) -> Iterator[ModelCall]:
    """The model calls begun past position `after`, in order, those of subgraphs included."""
    for effect in log.effects(thread, after=after):
        request = stored_request(effect.stored_arguments)
        if request is None:
            continue
        end = effect.end
        reply = _rebuilt(Reply, end.result) if isinstance(end, ev.EffectCompleted) else None
        error = end.error if isinstance(end, ev.EffectFailed) else None
        text = "" if reply else "".join(_streamed(log, thread, effect))
        partial = Message("assistant", text, partial=True) if text else None
        yield ModelCall(effect.position, effect.step, effect.node, reply, error, partial, request)


def _streamed(log: Log, thread: str, effect: EffectRecord) -> Iterator[str]:
    """Read from progress, since a call that was killed or timed out could record nothing more."""
    task = effect.start.node, effect.start.send, effect.start.scope
    for entry in log.scan(thread, after=effect.position):
        event = entry.event
        if isinstance(event, ev.Claimed | ev.Released):
            return
        if isinstance(event, ev.TaskEvent) and event.address == task:
            if not isinstance(event, ev.Progressed):
                return
            yield from (value for value in event.values if isinstance(value, str))


def _rebuilt(kind: type[T], wire: Wire) -> T:
    value: T = shape_of(kind).decode(wire, Reading())
    return value
