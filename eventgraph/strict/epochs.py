"""Which epoch is active, and the request that is built from it.

A lane is a ledger of the epochs that have been active for one conversation, in order. It also
notes the turn for which each was first sent, so that a host that forgot to move on cannot send the
same turn twice. `assemble` builds a request from a lane's active epoch, or refuses to.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog
from eventgraph.log.ledgers import Ledgers
from eventgraph.models.messages import Message, Request
from eventgraph.models.provider import estimate_tokens
from eventgraph.strict.errors import (
    ContextTooLarge,
    EpochError,
    HostSteppedError,
    Tampered,
)
from eventgraph.strict.feeds import Chain
from eventgraph.strict.records import (
    ContextEpoch,
    alteration_error,
    check_claim,
    digest_of,
    from_wire,
    ledger_name,
    messages_of,
    to_wire,
)

HOST_LANE = ""
"""The lane of `profile.activate`. The stepper has one more for each of its feeds."""

_KIND = "epochs"
_ACTIVATED = "strict.epoch"
_DISPATCHED = "strict.turn"


@dataclass
class LaneHistory:
    """What a lane's entries add up to."""

    owner: str
    length: int = 0
    active_id: str | None = None
    artifacts: Wire = None
    """The active epoch's artifacts. The next entry leaves its own out if they are the same."""
    epochs: dict[str, Wire] = field(default_factory=dict)
    turns: dict[str, str] = field(default_factory=dict)
    """For each epoch, the turn that its first dispatch presented."""

    def apply(self, namespace: str, data: Wire) -> None:
        self.length += 1
        if namespace == _ACTIVATED:
            self.active_id, self.artifacts = data["id"], data.get("artifacts", self.artifacts)
            self.epochs[data["id"]] = data["epoch"] | {"artifacts": self.artifacts}
        elif namespace == _DISPATCHED:
            self.turns[data["epoch"]] = data["turn"]

    def active(self) -> ContextEpoch | None:
        return self.epoch(self.active_id) if self.active_id else None

    def epoch(self, id: str) -> ContextEpoch:
        """Raises `Tampered` or `Redacted` unless it still has that id."""
        wire, subject = self.epochs[id], f"Epoch {id:.12} of owner {self.owner!r}"
        epoch = from_wire(ContextEpoch, wire, subject, owner=self.owner)
        if epoch.id != id:
            raise alteration_error([id, wire], subject, owner=self.owner)
        return epoch

    def check_turn(self, epoch: ContextEpoch, turn: str) -> None:
        if turn and self.turns.get(epoch.id, turn) != turn:
            raise HostSteppedError(
                "The graph has replies, tool results or a task that are newer than the first "
                f"dispatch of epoch {epoch.id:.12}, so sending it again would repeat that turn. "
                "Under the host-stepped contract, the host appends those messages, "
                "activates an epoch that covers them, then calls `recover`. "
                "`attach(..., stepper=Stepper())` does that for you.",
                owner=self.owner,
            )


class Lane:
    """One ledger of activations. Of two writers, the one that loses reads it again and retries."""

    def __init__(self, ledgers: Ledgers, owner: str, name: str = HOST_LANE) -> None:
        self.owner, self.name = owner, name
        self._ledgers, self._ledger = ledgers, ledger_name(_KIND, owner, name)

    def history(self) -> LaneHistory:
        history = LaneHistory(self.owner)
        try:
            for event in self._ledgers.reread(self._ledger, lambda _, entry: entry):
                history.apply(event.namespace, event.data)
        except (CorruptLog, KeyError) as error:
            message = f"The epochs of owner {self.owner!r} have been changed in the log."
            raise Tampered(message, owner=self.owner) from error
        return history

    def chain(self, feed: str) -> Chain:
        return Chain(self._ledgers, self.owner, feed)

    def activate(self, epoch: ContextEpoch, predecessor: ContextEpoch | None = None) -> None:
        """Check the epoch's claim and its records, and make it the active one."""
        chain = self.chain(epoch.feed)
        while True:
            history = self.history()
            if epoch.id in history.epochs:
                history.epoch(epoch.id)  # Storing it again would undo a redaction, or hide damage.
            is_active = history.active_id == epoch.id
            if epoch.extends and (predecessor or not is_active):
                check_claim(epoch, predecessor or history.active())
            records = chain.covered(epoch)
            if epoch.extends and predecessor:  # Only an active epoch has been checked before.
                chain.matching(predecessor, records[: predecessor.end - epoch.start])
            if is_active or self._append(history, _ACTIVATED, _entry(epoch, history)):
                return

    def bind_turn(self, history: LaneHistory, epoch: ContextEpoch, turn: str) -> None:
        """Note that the epoch is dispatched for this turn, unless it has been for another."""
        entry = {"epoch": epoch.id, "turn": turn}
        while epoch.id not in history.turns and not self._append(history, _DISPATCHED, entry):
            history = self.history()
        history.check_turn(epoch, turn)

    def _append(self, history: LaneHistory, namespace: str, data: Wire) -> bool:
        return self._ledgers.append(self._ledger, history.length, namespace, data)


def turn_digest(presented: Sequence[Message], *, is_briefed: bool) -> str:
    """A digest of the assistant and tool messages that a graph presents. Empty if it has none.

    A subagent or a plan phase `is_briefed`: it begins with a task that a model wrote, which then
    stands for its turn.
    """
    said = [message for message in presented if message.role in ("assistant", "tool")]
    if is_briefed and not said:
        said = list(presented)
    return digest_of([to_wire(message) for message in said]) if said else ""


def active_owners(ledgers: Ledgers) -> list[str]:
    ours = (name for name in ledgers.names() if name.startswith(f'["{_KIND}"'))
    names = (json.loads(name) for name in ours if ledgers.length(name))
    return [owner for _, owner, lane in names if lane == HOST_LANE]


def _entry(epoch: ContextEpoch, history: LaneHistory) -> Wire:
    fields = to_wire(epoch)
    artifacts = fields.pop("artifacts", [])
    entry = {"id": epoch.id, "epoch": fields}
    return entry if artifacts == history.artifacts else entry | {"artifacts": artifacts}


# Building a request.


_PROMPT_FIELDS = frozenset({"messages", "system", "prompt", "input", "model", "tools"})
"""Fields of a request's body that `Settings.extra` would lay over the assembled ones."""


@dataclass(frozen=True)
class RequestLimits:
    """A ceiling on a request's size, and the names of the artifacts that it must have."""

    max_input_tokens: int | None = None
    required: tuple[str, ...] = ()


def assemble(
    lane: Lane, history: LaneHistory, presented: Request, limits: RequestLimits
) -> tuple[ContextEpoch, Request]:
    """The active epoch, and `presented` with that epoch's messages in place of its own."""
    owner, epoch = lane.owner, history.active()
    if epoch is None:
        message = f"Owner {owner!r} has no active epoch. Call profile.activate(owner, epoch)."
        raise EpochError(message, owner=owner)
    facts, subject = {"owner": owner, "feed": epoch.feed}, f"Epoch {epoch.id:.12} of {owner!r}"
    if missing := sorted({*limits.required} - {artifact.name for artifact in epoch.artifacts}):
        raise EpochError(f"{subject} lacks the required artifacts {missing}.", **facts)
    if overlaid := sorted(_PROMPT_FIELDS.intersection(presented.settings.extra or ())):
        raise EpochError(
            f"{subject} cannot be sent with settings that replace {overlaid}.", **facts
        )
    records = (stored.message for stored in lane.chain(epoch.feed).covered(epoch))
    request = replace(presented, messages=messages_of(epoch, records))
    limit = limits.max_input_tokens
    if limit is not None and (tokens := estimate_tokens(request)) > limit:
        raise ContextTooLarge(
            f"{subject} comes to about {tokens} tokens, and max_input_tokens is {limit}. Nothing "
            "is trimmed: activate an epoch of fewer records, or raise the ceiling.",
            tokens=tokens,
            limit=limit,
            **facts,
        )
    return epoch, request
