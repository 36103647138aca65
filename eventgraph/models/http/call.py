"""A model call over its attempts, as a state machine that does no I/O.

An `HttpCall` makes one `HttpExchange` for each attempt, and judges what came of it: a reply, a
failure that may pass, a refusal that another dialect may mend, or a turn that the server paused. A
driver moves the bytes, so the sync and the async one share every decision:

    while True:
        attempt = call.attempt()
        attempt.begin(status, headers)
        attempt.feed(chunk)  # For each chunk. `attempt.fail(...)` if the connection breaks.
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        sleep(verdict)
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from eventgraph.core.events import Usage
from eventgraph.models.http.exchange import Endpoint, HttpExchange
from eventgraph.models.http.reading import ReplyReader
from eventgraph.models.messages import Message, OnDelta, Reply, Request, Thought, ToolCall, settle
from eventgraph.models.provider import BrokenReply, ErrorResponse, ModelError, ModelRetry
from eventgraph.models.review import reviewed, tool_named_in
from eventgraph.models.thinking import ThinkingRelay, end_of_untagged_thinking
from eventgraph.models.vendors import (
    MALFORMED_CALL,
    OLLAMA,
    ApiDialect,
    Mend,
    mended,
    mends_for,
    says,
    usual_dialect,
)

_WAIT_S_MAX = 60.0
_MALFORMED_CALLS_MAX = 3
_MALFORMED = "The server could not read the call, so it was not run. Make it again."


@dataclass(frozen=True)
class RetryLimits:
    """How long and how often a provider tries, and how much it reads."""

    timeout: float
    retries: int
    backoff: float
    max_reply_bytes: int
    pauses: int = 10
    """How often it goes on with a turn that the server has paused."""


class WrittenRequest(NamedTuple):
    """A request in a wire format, with the reader of that format."""

    endpoint: Endpoint
    headers: dict[str, str]
    body: bytes
    new_reader: Callable[[], ReplyReader]


class LearntDialects:
    """What one server has turned out to take, for each of its models."""

    def __init__(self, usual: ApiDialect) -> None:
        self._usual = usual
        self._by_model: dict[str, ApiDialect] = {}

    def of(self, model: str) -> ApiDialect:
        return self._by_model.get(model) or usual_dialect(self._usual, model)

    def learn(self, model: str, mends: Iterable[Mend]) -> None:
        """Keep the mends after which a request was accepted, if they hold beyond it."""
        for mend in mends:
            if mend.lasts:
                self._by_model[model] = mended(self.of(model), mend)


class HttpCall:
    """One model call over its attempts: whether to try again, with what, and after how long."""

    def __init__(
        self,
        request: Request,
        write: Callable[[Request, ApiDialect], WrittenRequest],
        dialects: LearntDialects,
        limits: RetryLimits,
        on_delta: OnDelta | None,
    ) -> None:
        self.limits = limits
        self.retry: ModelRetry | None = None
        """Why another attempt follows, if the last one failed."""
        self._request, self._write_in, self._on_delta = request, write, on_delta
        self._dialects, self._dialect = dialects, dialects.of(request.model)
        self._relay: ThinkingRelay | None = None
        if on_delta is not None and self._dialect.may_be_misconfigured:
            self._relay = ThinkingRelay(on_delta, expects_thinking=self._dialect.thinks_untagged)
        self._mends: list[Mend] = []
        self._paused: list[Reply] = []
        self._attempts = self._retries = 0
        self._maybe_accepted = False
        self._take(self._write(self._dialect))

    def attempt(self) -> HttpExchange:
        """Begin the next attempt."""
        self._attempts += 1
        self.retry = None
        self._reader = self._new_reader()
        return HttpExchange(
            self.endpoint, self._reader, self._relay or self._on_delta, self.limits.max_reply_bytes
        )

    @property
    def is_on_last_attempt(self) -> bool:
        """The last attempt must not risk a used connection, which the server may be closing."""
        return self._retries >= self.limits.retries

    def judge(self, attempt: HttpExchange) -> Reply | float:
        """Return the reply, or the seconds to wait before another attempt, or raise the error."""
        outcome = attempt.outcome()
        if isinstance(outcome, Reply):
            return self._accept(_made_by(str(self.endpoint), outcome))
        if reply := self._malformed_call(attempt.complaint or self._reader.complaint):
            return self._finish(reply)
        if self._mend(attempt, outcome):
            return self._retry_after(outcome, 0.0)
        self._maybe_accepted |= outcome.maybe_accepted
        if self._may_retry(attempt, outcome):
            wait_s = self._backoff_s() if outcome.retry_after is None else outcome.retry_after
            self._retries += 1
            return self._retry_after(outcome, wait_s)
        outcome.maybe_accepted = self._maybe_accepted
        outcome.attempts = self._attempts
        raise outcome

    def _write(self, dialect: ApiDialect) -> WrittenRequest:
        messages = (*self._request.messages, *(reply.message for reply in self._paused))
        return self._write_in(replace(self._request, messages=messages), dialect)

    def _take(self, written: WrittenRequest) -> None:
        self.endpoint, self.headers, self.body, self._new_reader = written

    def _accept(self, reply: Reply) -> Reply | float:
        self._maybe_accepted = True
        self._dialects.learn(self._request.model, self._mends)
        may_go_on = len(self._paused) < self.limits.pauses and not reply.message.tool_calls
        if self._reader.paused and may_go_on:
            self._paused.append(reply)
            self._take(self._write(self._dialect))
            return 0.0
        return self._finish(reply)

    def _finish(self, reply: Reply) -> Reply:
        request = self._request
        reply = replace(reply, model=reply.model or request.model)
        for earlier in reversed(self._paused):
            reply = _continued(earlier, reply)
        if self._dialect.may_be_misconfigured:
            reply = self._reviewed(reply)
        if self._relay:
            self._relay.close(reply.message.content)
        return settle(reply, request.messages)

    def _reviewed(self, reply: Reply) -> Reply:
        request, server = self._request, self.endpoint.base
        limit = request.settings.max_tokens
        if self._reader.may_hide_a_cut and limit and reply.usage.output_tokens == limit:
            reply = replace(reply, stop_reason="length")
        is_untagged = end_of_untagged_thinking(reply.message) is not None
        self._dialects.learn(request.model, [Mend((), {"thinks_untagged": is_untagged})])
        is_ollama = says(OLLAMA, f"{server} {self._reader.fingerprint}")
        return reviewed(reply, request, server, counts_truly=is_ollama)

    def _malformed_call(self, complaint: str) -> Reply | None:
        """An error that is the model's own fault, as a call whose result will tell it so."""
        request = self._request
        if not (request.tools and says(MALFORMED_CALL, complaint)):
            return None
        replies = [message for message in request.messages if message.role == "assistant"]
        errors = [c.error or "" for m in replies[-_MALFORMED_CALLS_MAX:] for c in m.tool_calls]
        if sum(error.startswith(_MALFORMED) for error in errors) >= _MALFORMED_CALLS_MAX:
            return None
        name = tool_named_in(complaint, request) or request.tools[0].name
        call = ToolCall(name, error=f"{_MALFORMED} The server said: {complaint}")
        return Reply(Message("assistant", tool_calls=[call]), usage=Usage())

    def _mend(self, attempt: HttpExchange, error: ModelError) -> bool:
        """Rewrite the request, if the server's refusal says how. Each mend is tried once."""
        if not isinstance(error, ErrorResponse) or attempt.has_output:
            return False
        for mend in mends_for(error.status, attempt.complaint):
            dialect = mended(self._dialect, mend)
            if mend not in self._mends and (written := self._write(dialect)).body != self.body:
                self._mends.append(mend)
                self._dialect = dialect
                self._take(written)
                return True
        return False

    def _may_retry(self, attempt: HttpExchange, error: ModelError) -> bool:
        # A model that was at work gets paid, so only the caller may choose to ask it again.
        was_at_work = attempt.has_output or attempt.timed_out or isinstance(error, BrokenReply)
        return (
            error.retryable
            and not was_at_work
            and not self.is_on_last_attempt
            and (error.retry_after or 0) <= _WAIT_S_MAX
        )

    def _backoff_s(self) -> float:
        doubled_s = self.limits.backoff * 2.0 ** min(self._retries, 32)
        return min(doubled_s, _WAIT_S_MAX) * random.uniform(0.5, 1)

    def _retry_after(self, error: ModelError, wait_s: float) -> float:
        status = error.status if isinstance(error, ErrorResponse) else None
        self.retry = ModelRetry(self._attempts, str(error), status, wait_s)
        return wait_s


def _made_by(server: str, reply: Reply) -> Reply:
    """`reply` with the server named on its reasoning, of which a call's signature is a part."""
    thoughts = reply.message.thoughts
    if not thoughts and any(call.extra for call in reply.message.tool_calls):
        thoughts = (Thought(),)
    named = tuple(replace(each, server=server) for each in thoughts)
    return replace(reply, message=replace(reply.message, thoughts=named))


def _continued(paused: Reply, rest: Reply) -> Reply:
    """The continuation of a paused reply, with all that led to it among its thoughts."""
    before, text = list(paused.message.thoughts), paused.message.content
    if text.strip():
        at = next((n for n, each in enumerate(before) if each.position != n), len(before))
        block = {"type": "text", "text": text}
        before.insert(at, Thought(text, "server_tool", server=before[0].server, data=block))
    thoughts = (
        *(replace(each, position=n) for n, each in enumerate(before)),
        *(replace(each, position=len(before) + each.position) for each in rest.message.thoughts),
    )
    message = replace(rest.message, thoughts=thoughts)
    return replace(rest, message=message, usage=paused.usage + rest.usage)
