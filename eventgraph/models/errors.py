"""The ways in which a model call fails."""

from eventgraph.core.errors import EventgraphError, LimitExceeded


class ModelError(EventgraphError):
    """A model call gave no reply."""

    maybe_accepted: bool = True
    """False only if no attempt can have reached the model, so that resending repeats nothing."""
    attempts: int = 1
    retry_after: float | None = None
    """How long the server asked its caller to wait."""


class ConnectionFailed(ModelError):
    """No response arrived: the connection could not be made, was lost, or timed out."""

    retryable = True


class ErrorResponse(ModelError):
    """The server reported an error, by its status or in the middle of a reply."""

    status: int
    """The HTTP status. For an error inside a reply, the status that the error stands for."""
    code: str | None = None
    """The server's own name for the error, such as `context_length_exceeded`."""


class BrokenReply(ModelError):
    """The reply ended early or cannot be read."""

    retryable = True


class ReplyTooLarge(BrokenReply, LimitExceeded):
    """The body of the response outgrew the provider's `max_reply_bytes`."""

    retryable = False


class ScriptExhausted(ModelError):
    """A `ScriptedProvider` was called more often than its script allows."""

    maybe_accepted = False
