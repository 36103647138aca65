"""RAW records: messages, each with a trust class and a place in a hash chain."""

from enum import StrEnum

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.models.messages import Message, Role


class Trust(StrEnum):
    """Where a record came from, which fixes the one role that it can be sent in."""

    HOST = "host"
    UNTRUSTED = "untrusted"
    MODEL = "model"
    TOOL = "tool"


_BY_ROLE: dict[Role, Trust] = {
    "system": Trust.HOST,
    "user": Trust.UNTRUSTED,
    "assistant": Trust.MODEL,
    "tool": Trust.TOOL,
}


class Record(Struct, frozen=True):
    position: int
    """Counts from 0."""
    trust: Trust
    message: Message
    previous: str
    """The digest of the record before it. Empty for the first."""
    digest: str
    """Of all the above, the owner and the feed's name."""


def trust_of(message: Message, claimed: Trust | str | None) -> Trust:
    """Raises `InvalidArgument` unless the claim fits the role. System text needs one."""
    fitting = _BY_ROLE[message.role]
    if claimed is None and fitting is Trust.HOST:
        raise InvalidArgument(
            "A system message needs an explicit trust class. If the host itself wrote this text, "
            "pass trust='host'; otherwise append it as a user message."
        )
    if claimed not in (None, *Trust):
        hint = suggest(claimed, map(str, Trust))
        raise InvalidArgument(f"{claimed!r} is no trust class. {hint}")
    if claimed not in (None, fitting):
        raise InvalidArgument(f"A record of trust '{claimed}' cannot be a {message.role} message.")
    return fitting
