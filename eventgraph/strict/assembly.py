"""Building a request from the active epoch, or refusing to."""

from dataclasses import dataclass

from msgspec.structs import replace

from eventgraph.models.request import Request
from eventgraph.models.tokens import estimate_tokens
from eventgraph.strict.epochs import ContextEpoch, messages_of
from eventgraph.strict.errors import ContextTooLarge, EpochError
from eventgraph.strict.lanes import History, Lane

_PROMPT_FIELDS = frozenset({"messages", "system", "prompt", "input", "model", "tools"})
"""Fields of a request's body that `Settings.extra` would lay over the assembled ones."""


@dataclass(frozen=True)
class Demands:
    max_input_tokens: int | None = None
    required: tuple[str, ...] = ()


def assemble(
    lane: Lane, history: History, presented: Request, demands: Demands
) -> tuple[ContextEpoch, Request]:
    """The active epoch, and `presented` with that epoch's messages in place of its own."""
    owner, epoch = lane.owner, history.active()
    if epoch is None:
        message = f"Owner {owner!r} has no active epoch. Call profile.activate(owner, epoch)."
        raise EpochError(message, owner=owner)
    facts, subject = {"owner": owner, "feed": epoch.feed}, f"Epoch {epoch.id:.12} of {owner!r}"
    if missing := sorted({*demands.required} - {artifact.name for artifact in epoch.artifacts}):
        raise EpochError(f"{subject} lacks the required artifacts {missing}.", **facts)
    if overlaid := sorted(_PROMPT_FIELDS.intersection(presented.settings.extra or ())):
        raise EpochError(
            f"{subject} cannot be sent with settings that replace {overlaid}.", **facts
        )
    records = (link.message() for link in lane.chain(epoch.feed).covered(epoch))
    request = replace(presented, messages=messages_of(epoch, records))
    limit = demands.max_input_tokens
    if limit is not None and (tokens := estimate_tokens(request)) > limit:
        raise ContextTooLarge(
            f"{subject} comes to about {tokens} tokens, and max_input_tokens is {limit}. Nothing "
            "is trimmed: activate an epoch of fewer records, or raise the ceiling.",
            tokens=tokens,
            limit=limit,
            **facts,
        )
    return epoch, request
