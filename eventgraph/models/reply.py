"""What a model answers."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.usage import Usage
from eventgraph.models.messages import Message, ToolCall

StopReason = Literal["end", "tool_calls", "length", "refusal", "other"]

UNREPORTED = Usage(None, None, None, None)

_CUT_OFF: dict[StopReason, str] = {
    "length": "The call was cut off by the token limit, so it was not run.",
    "refusal": "The call was cut off by a content filter, so it was not run.",
}


class Delta(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The next piece of a streamed reply. The pieces add up to its content and its reasoning."""

    text: str = ""
    reasoning: str = ""


OnDelta = Callable[[Delta], object]


class Reply(Struct, frozen=True, omit_defaults=True):
    """A model's whole answer to one request."""

    message: Message
    stop_reason: StopReason = "end"
    model: str = ""
    """The model that answered, which a server may name more exactly than the request did."""
    usage: Usage = UNREPORTED


def is_cut_off(reply: Reply) -> bool:
    """Whether something stopped the model before it had finished its answer."""
    return reply.message.partial or reply.stop_reason in _CUT_OFF


def settle(reply: Reply, conversation: Sequence[Message]) -> Reply:
    """Return `reply` in a form that is safe to act on. Settling twice changes nothing.

    A message that was cut off is marked `partial`, and its last call gets an `error`. Every call
    gets an id that is unique in the reply. A new id depends on `conversation` alone: it is the
    same whenever that conversation is replayed, and differs from turn to turn.
    """
    if is_cut_off(reply):
        reply = replace(reply, message=replace(reply.message, partial=True))
    calls = list(_with_unique_ids(reply.message.tool_calls, conversation))
    if not calls:
        return reply
    if reply.message.partial:
        error = _CUT_OFF.get(reply.stop_reason, "The call was cut off, so it was not run.")
        # Even if the arguments parse: some servers close the JSON themselves, or send `{}`.
        calls[-1] = replace(calls[-1], error=error)
    return replace(
        reply,
        message=replace(reply.message, tool_calls=tuple(calls)),
        stop_reason="tool_calls" if reply.stop_reason == "end" else reply.stop_reason,
    )


def _with_unique_ids(
    calls: Sequence[ToolCall], conversation: Sequence[Message]
) -> Iterator[ToolCall]:
    unusable = {""}
    for index, call in enumerate(calls):
        yield replace(call, id=_new_id(index, conversation)) if call.id in unusable else call
        unusable.add(call.id)


def _new_id(index: int, conversation: Sequence[Message]) -> str:
    # A digest, where a counter would repeat itself once old messages have been summarised away.
    seed = ascii([index, *((m.role, m.content, m.tool_call_id) for m in conversation)])
    return f"call_{sha256(seed.encode()).hexdigest()[:16]}"
