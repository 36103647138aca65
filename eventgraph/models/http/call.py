"""One model call over its attempts: when to try again, and after how long. No I/O."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from eventgraph.models.errors import BrokenReply, ModelError
from eventgraph.models.http.attempt import Attempt
from eventgraph.models.http.endpoint import Endpoint
from eventgraph.models.http.reader import ReplyReader
from eventgraph.models.reply import OnDelta, Reply, settle
from eventgraph.models.request import Request

WAIT_S_MAX = 60.0


@dataclass(frozen=True)
class Patience:
    """How long and how often a provider tries, and how much it reads."""

    timeout: float
    retries: int
    backoff: float
    max_reply_bytes: int


@dataclass(repr=False)
class Call:
    """A driver makes an `attempt`, has it `judge`d, and either has its reply or waits to repeat."""

    request: Request
    body: bytes
    endpoint: Endpoint
    patience: Patience
    new_reader: Callable[[], ReplyReader]
    on_delta: OnDelta | None
    _attempts: int = field(default=0, init=False)
    _maybe_accepted: bool = field(default=False, init=False)

    def attempt(self) -> Attempt:
        """Begin the next attempt."""
        self._attempts += 1
        return Attempt(
            self.endpoint, self.new_reader(), self.on_delta, self.patience.max_reply_bytes
        )

    @property
    def is_on_last_attempt(self) -> bool:
        """If so, it must not risk a used connection, which the server may be closing."""
        return self._attempts > self.patience.retries

    def judge(self, attempt: Attempt) -> Reply | float:
        """Return the reply, or the seconds to wait before another attempt, or raise the error."""
        outcome = attempt.outcome()
        if isinstance(outcome, Reply):
            reply = replace(outcome, model=outcome.model or self.request.model)
            return settle(reply, self.request.messages)
        self._maybe_accepted |= outcome.maybe_accepted
        if self._may_retry(attempt, outcome):
            return self._backoff_s() if outcome.retry_after is None else outcome.retry_after
        outcome.maybe_accepted = self._maybe_accepted
        outcome.attempts = self._attempts
        raise outcome

    def _may_retry(self, attempt: Attempt, error: ModelError) -> bool:
        # A model that was at work gets paid, so only the caller may choose to ask it again.
        was_at_work = attempt.spoke or attempt.timed_out or isinstance(error, BrokenReply)
        return (
            error.retryable
            and not was_at_work
            and not self.is_on_last_attempt
            and (error.retry_after or 0) <= WAIT_S_MAX
        )

    def _backoff_s(self) -> float:
        doubled_s = self.patience.backoff * 2.0 ** min(self._attempts - 1, 32)
        return min(doubled_s, WAIT_S_MAX) * random.uniform(0.5, 1)
