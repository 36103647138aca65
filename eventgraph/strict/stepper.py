"""The stepper, which does the host's part of the contract before each call of a built-in node."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from eventgraph.engine.context import Context
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.log import Log
from eventgraph.models.messages import Message
from eventgraph.models.supervisor import Speaker
from eventgraph.strict.chain import Link
from eventgraph.strict.epochs import Artifact, ContextEpoch, checked_artifacts, obstacle
from eventgraph.strict.errors import EpochError, Redacted
from eventgraph.strict.feed import Feed
from eventgraph.strict.lanes import Lane
from eventgraph.strict.provenance import Provenance

_INSTRUCTIONS = "agent instructions"


@dataclass(frozen=True)
class Stepper:
    """Records a run's input, the model's replies and their tools' results, and activates them.

    `artifacts` go into every epoch. Any other message in the graph's state blocks the call,
    unless `accept` returns true for it. A system message always does.
    """

    artifacts: Sequence[Artifact] = ()
    accept: Callable[[Message], bool] = lambda _message: False

    def __post_init__(self) -> None:
        object.__setattr__(self, "artifacts", checked_artifacts(self.artifacts))


def step(
    stepper: Stepper,
    log: Log,
    ledgers: Ledgers,
    owner: str,
    ctx: Context,
    speaker: Speaker,
    presented: Sequence[Message],
) -> Lane:
    """Bring the conversation's own feed up to `presented`, and give the lane that has it active.

    It goes by what is stored, so after a crash at any point it does only what is left.
    """
    name = _feed_name(ctx, speaker)
    feed, lane = Feed(ledgers, owner, name), Lane(ledgers, owner, name)
    own = [Artifact(_INSTRUCTIONS, speaker.instructions)] if speaker.instructions else []
    conversation, active = presented[len(own) :], None
    start, kept = len(feed), 0
    with suppress(Redacted):  # That epoch is spent. The thread's own text has been redacted too.
        active = lane.history().active()
        held = lane.chain(name).read(active.start if active else 0, start)
        if len(held) <= len(conversation) and all(map(Link.holds, held, conversation)):
            start, kept = start - len(held), len(held)
    known = Provenance(log, ctx.thread)
    for index, message in enumerate(conversation[kept:], kept):
        # A loop presents only those results that answer a call.
        is_own = message.role == "tool" or index == _composed(ctx, speaker, conversation)
        if message.role == "system" or not (is_own or message in known or stepper.accept(message)):
            raise _unaccounted(index, message, owner)
    for position, message in enumerate(conversation[kept:], start + kept):
        feed.append(message, at=position)
    _activate(feed, lane, active, start, (*stepper.artifacts, *own))
    return lane


def _feed_name(ctx: Context, speaker: Speaker) -> str:
    node, send, scope = ctx._attempt.task.address
    if speaker.phase in ("planner", "responder"):  # Each of their calls stands alone.
        return f"{ctx.thread}/{node}@{scope}.{ctx.step}{'' if send is None else f'.{send}'}"
    return f"{ctx.thread}/{speaker.phase or 'agent'}@{scope}" if scope else ctx.thread


def _composed(ctx: Context, speaker: Speaker, conversation: Sequence[Message]) -> int | None:
    """The index of the message that built-in code wrote: a briefing, or a request to correct."""
    if speaker.phase in ("executor", "responder"):
        return 0
    return len(conversation) - 1 if (speaker.phase, ctx.node) == ("", "correct") else None


def _unaccounted(index: int, message: Message, owner: str) -> EpochError:
    return EpochError(
        f"The stepper will not record message {index} ({message.role}: {message.content!r:.60}). "
        "It takes a run's input, the model's replies and their tools' results, and no system text. "
        "Nothing was sent. Remove the message, make it an artifact, or let it in with "
        "Stepper(accept=...).",
        owner=owner,
    )


def _activate(
    feed: Feed, lane: Lane, active: ContextEpoch | None, start: int, artifacts: tuple[Artifact, ...]
) -> None:
    if active and (active.start, active.end, active.artifacts) == (start, len(feed), artifacts):
        return
    epoch = feed.epoch(extends=active, start=start, artifacts=artifacts)
    if active and obstacle(epoch, active):
        epoch = feed.epoch(start=start, artifacts=artifacts)
    lane.activate(epoch)
