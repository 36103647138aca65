"""Why the strict runtime refuses. A node's `Retry` never tries again after any of these."""

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import EventgraphError, InvalidArgument


class StrictError(EventgraphError):
    """The strict runtime refused."""

    owner: str | None = None


class FeedConflict(StrictError):
    """The expected position holds another record, or lies beyond the feed's end."""

    position: int


class EpochError(StrictError):
    """There is no epoch that may be activated or sent."""

    feed: str | None = None
    position: int | None = None
    """The position of the record at fault, if one is."""


class Tampered(EpochError):
    """A record or an epoch is not as it was stored."""


class Redacted(EpochError):
    """`redact` has taken text out of a record or an epoch."""


class ContextTooLarge(EpochError):
    """The request's estimate is above the profile's ceiling."""

    tokens: int
    limit: int


class HostSteppedError(StrictError):
    """The graph has moved on to another turn, and the host has not."""


class HookBlocked(StrictError):
    """A mandatory hook refused, failed or timed out."""

    hook: str
    point: str


class NotAttached(StrictError):
    """A profile's provider was called where it can keep no receipt."""


def check_name(what: str, name: object) -> None:
    if not (is_text(name) and name):
        raise InvalidArgument(f"{what} is non-empty text, not {name!r}.")
