"""What a wire format supplies in order to have its replies read."""

from abc import ABC, abstractmethod

from eventgraph.core.usage import Usage
from eventgraph.models.reply import Delta, Reply, StopReason

# One table serves both formats, since gateways pass on the word of the model behind them.
_STOP_WORDS: dict[StopReason, tuple[str, ...]] = {
    # Whether there are calls is better told from the calls.
    "end": ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use"),
    "length": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "model_context_window_exceeded",
    ),
    "refusal": (
        "refusal",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "safety",
        "recitation",
    ),
}
_STOP_REASONS = {word: reason for reason, words in _STOP_WORDS.items() for word in words}

_TOKENS_MAX = 2**40


def reported_usage(*counts: int | None) -> Usage:
    """An impossible count, such as -1, is unreported: it would throw off every sum and budget."""
    return Usage(*(n if n is not None and 0 <= n < _TOKENS_MAX else None for n in counts))


class ReplyReader(ABC):
    """Builds one reply from decoded JSON. A wrong shape raises `msgspec.ValidationError`."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        """The text read since the caller last emptied this list."""
        self.called = False
        """Whether any part of a tool call has arrived."""
        self.ended = False
        """Whether the server has said that nothing follows."""

    @abstractmethod
    def read_event(self, data: object) -> None:
        """Take the next event of a stream."""

    @abstractmethod
    def read_whole(self, data: object) -> None:
        """Take a reply that came in one piece."""

    @abstractmethod
    def finish(self) -> Reply | None:
        """Return the reply, or None if what was read falls short of one."""


def stop_reason_of(word: str | None) -> StopReason:
    """Translate a server's reason for stopping. Some servers give none for a whole reply."""
    return _STOP_REASONS.get(word.lower(), "other") if word else "end"
