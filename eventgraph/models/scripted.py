"""A provider for tests, which says what it is told to."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models.messages import (
    UNREPORTED,
    Delta,
    Message,
    MessageLike,
    OnDelta,
    Reply,
    Request,
    ToolCall,
    settle,
    to_message,
)
from eventgraph.models.provider import Provider, ScriptExhausted

Answer: TypeAlias = str | ToolCall | MessageLike | Reply | BaseException
Entry: TypeAlias = Answer | Callable[[Request], Answer]

_WORD = re.compile(r"\s*\S+|\s+")


class ScriptedProvider(Provider):
    """Answers each request with the next entry of `script`, and streams it word by word.

    An entry is the text of a reply, a `ToolCall`, a message or its dict, a `Reply`, an exception
    to raise, or a function from the request to one of those. The script may be endless. Replies
    report `usage`, unless their entry is a `Reply`.
    """

    requests: list[Request]
    """Every request so far, in the order in which they took their entries."""

    def __init__(
        self, script: Iterable[Entry], *, model: str = "scripted", usage: Usage = UNREPORTED
    ) -> None:
        if isinstance(script, str | Mapping) or not isinstance(script, Iterable):
            raise InvalidArgument("A script is a list of entries, one for each call.")
        self.model = model
        self.requests = []
        self._script = iter(script)
        self._usage = usage
        self._lock = threading.Lock()

    def complete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        request = self.prepare(request)
        entry = self._next_entry(request)
        reply = self._reply(entry(request) if callable(entry) else entry)
        if on_delta is not None:
            for delta in _deltas(reply.message):
                on_delta(delta)
        return settle(replace(reply, model=reply.model or request.model), request.messages)

    def _next_entry(self, request: Request) -> Entry:
        with self._lock:
            self.requests.append(request)
            for entry in self._script:
                return entry
            raise ScriptExhausted(f"The script has no entry for call {len(self.requests)}.")

    def _reply(self, answer: Answer) -> Reply:
        match answer:
            case BaseException():
                raise answer
            case Reply():
                return answer
            case str():
                message = Message("assistant", answer)
            case ToolCall():
                message = Message("assistant", tool_calls=(answer,))
            case Mapping():
                message = to_message({"role": "assistant", **answer})
            case _:
                message = to_message(answer)
        return Reply(message, usage=self._usage)


def _deltas(message: Message) -> Iterator[Delta]:
    yield from (Delta(reasoning=word) for word in _WORD.findall(message.reasoning))
    yield from (Delta(word) for word in _WORD.findall(message.content))
