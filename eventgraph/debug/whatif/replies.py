"""Answering a model request from another thread's recording."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import EffectCompleted
from eventgraph.engine.durable.effects import EffectCall
from eventgraph.engine.options import Interceptor
from eventgraph.log.forks import digest_of
from eventgraph.log.log import Log
from eventgraph.models.durable import stored_request


def reuse_replies(log: Log, thread: str, *, after: int = 0) -> Interceptor:
    """An interceptor that serves the model replies that `thread` got past position `after`.

    Each goes once to a request that equals its own, so a node that asks again gets a new reply.
    """
    replies: dict[bytes, deque[Wire]] = {}
    for effect in log.effects(thread, after=after):
        if stored_request(effect.stored_arguments) and isinstance(effect.end, EffectCompleted):
            replies.setdefault(digest_of("", effect.stored_arguments), deque()).append(
                effect.end.result
            )

    @contextmanager
    def intercept(call: EffectCall) -> Iterator[None]:
        if stored_request(call.arguments) and not call.has_result:
            with suppress(LookupError):
                call.reuse(replies[digest_of("", call.arguments)].popleft())
        yield

    return intercept
