"""Building a request from the active epoch, or refusing to."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.errors import CorruptLog, InvalidArgument
from eventgraph.core.limits import check_count
from eventgraph.log.ledgers import Ledgers
from eventgraph.models.messages import Message, Request, Said, as_message
from eventgraph.models.provider import estimate_tokens
from eventgraph.strict.errors import (
    ContextTooLarge,
    EpochError,
    FeedConflict,
    HostSteppedError,
    Redacted,
    Tampered,
    check_name,
)
from eventgraph.strict.records import (
    Artifact,
    ContextEpoch,
    Record,
    Trust,
    altered,
    check_claim,
    checked_artifacts,
    digest_of,
    from_wire,
    ledger_name,
    messages_of,
    to_wire,
    trust_of,
)

# A feed's records as the log holds them: linked when written, and checked whenever read.


_NAMESPACE = "strict.record"


class Link(NamedTuple):
    """A stored record that its digest vouches for. Most readers never need it rebuilt."""

    wire: Wire

    def message(self) -> Message:
        return from_wire(Message, self.wire["message"], "A record")

    def record(self) -> Record:
        return from_wire(Record, self.wire, "A record")

    def holds(self, message: Message) -> bool:
        return equivalent(self.wire["message"], to_wire(message))


Inspected: TypeAlias = Link | EpochError
"""A record, or what is wrong with it."""


class Chain:
    def __init__(self, ledgers: Ledgers, owner: str, feed: str) -> None:
        self._owner, self._feed = owner, feed
        self._ledgers, self._ledger = ledgers, ledger_name("feed", owner, feed)

    def __str__(self) -> str:
        return f"feed {self._feed!r} of owner {self._owner!r}"

    def length(self) -> int:
        return self._ledgers.length(self._ledger)

    def add(self, position: int, trust: Trust, message: Message) -> Record | None:
        """Store the next record. None if another writer has taken that position meanwhile."""
        body = {
            "position": position,
            "trust": trust.value,
            "message": to_wire(message),
            "previous": self.digest_at(position - 1) if position else "",
        }
        wire = body | {"digest": self._digest(body)}
        is_stored = self._ledgers.append(self._ledger, position, _NAMESPACE, wire)
        return Link(wire).record() if is_stored else None

    def digest_at(self, position: int) -> str:
        """As it was stored, so that the chain goes on past a redacted record."""
        try:
            return str(next(self._ledgers.read(self._ledger, position)).data.get("digest"))
        except CorruptLog:
            raise self._tampered(position) from None

    def inspect(self, start: int, end: int) -> Iterator[Inspected]:
        """Each record or its fault, going on past damage. It ends early if the feed does."""
        position = start
        while position < end:
            try:
                for event in islice(self._ledgers.read(self._ledger, position), end - position):
                    yield self._inspected(position, event.data)
                    position += 1
                return
            except CorruptLog:
                yield self._tampered(position)
                position += 1

    def intact(self, found: Sequence[Inspected]) -> list[Link]:
        """The records, if all are sound and linked. Tampering is reported before redaction."""
        faults = [each for each in found if isinstance(each, EpochError)]
        for a, b in pairwise(found):
            if type(a) is Link and type(b) is Link and a.wire["digest"] != b.wire["previous"]:
                faults.append(self._tampered(a.wire["position"]))
        if faults:
            raise min(faults, key=lambda fault: isinstance(fault, Redacted))
        return [each for each in found if isinstance(each, Link)]

    def read(self, start: int, end: int) -> list[Link]:
        return self.intact(list(self.inspect(start, end)))

    def covered(self, epoch: ContextEpoch) -> list[Link]:
        """The epoch's records, read afresh and checked."""
        return self.matching(epoch, list(self.inspect(epoch.start, epoch.end)))

    def matching(self, epoch: ContextEpoch, found: Sequence[Inspected]) -> list[Link]:
        """What was found in the epoch's range, if it is what the epoch's digest stands for."""
        records = self.intact(found)
        if (end := epoch.start + len(records)) != epoch.end:
            raise self._tampered(end, "is missing")
        if epoch.digest != (records[-1].wire["digest"] if records else ""):
            raise self._tampered(end - 1, f"is not the one that epoch {epoch.id:.12} ends with")
        return records

    def _inspected(self, position: int, wire: Wire) -> Inspected:
        body = {key: value for key, value in wire.items() if key != "digest"}
        if wire.get("digest") != self._digest(body) or wire["position"] != position:
            return altered(wire, self._subject(position), **self._facts(position))
        return Link(wire)

    def _digest(self, body: Wire) -> str:
        return digest_of([self._owner, self._feed, body])

    def _tampered(self, position: int, problem: str = "has been changed or removed") -> Tampered:
        return Tampered(f"{self._subject(position)} {problem}.", **self._facts(position))

    def _subject(self, position: int) -> str:
        return f"Record {position} of {self}"

    def _facts(self, position: int) -> dict[str, Any]:
        return {"owner": self._owner, "feed": self._feed, "position": position}


# `Feed`: one owner's append-only sequence of records.


class Feed:
    """It holds nothing itself, so any number of OS threads and processes may use one."""

    def __init__(self, ledgers: Ledgers, owner: str, name: str) -> None:
        check_name("An owner", owner)
        check_name("A feed's name", name)
        self.owner, self.name = owner, name
        self._chain = Chain(ledgers, owner, name)

    def __len__(self) -> int:
        return self._chain.length()

    def __repr__(self) -> str:
        return f"<{self._chain}>"

    def append(
        self, message: Said, *, trust: Trust | str | None = None, at: int | None = None
    ) -> Record:
        """Store a message durably. A system message needs `trust="host"`.

        With `at`, the record must get that position. If the same record has it already, that one
        is returned; anything else raises `FeedConflict`.
        """
        if at is not None:
            check_count("at", at, least=0)
        message = as_message(message)
        trust = trust_of(message, trust)
        while True:
            length = len(self)
            if at is not None and at != length:
                return self._repeated(message, at, length)
            if record := self._chain.add(length, trust, message):
                return record

    def records(self, start: int = 0, end: int | None = None) -> list[Record]:
        """Raises `Tampered` or `Redacted`, naming the record, unless all are as first stored."""
        return [link.record() for link in self._chain.read(*self._range(start, end))]

    def epoch(
        self,
        *,
        extends: ContextEpoch | None = None,
        artifacts: Iterable[Artifact] | None = None,
        start: int | None = None,
        end: int | None = None,
    ) -> ContextEpoch:
        """An epoch of the records from `start` up to `end`, by default all so far.

        With `extends` it claims to extend that epoch, whose start and artifacts are the defaults.
        It is stored, and its claim checked, when it is activated.
        """
        if not isinstance(extends, ContextEpoch | None):
            raise InvalidArgument(f"`extends` is a ContextEpoch, not {extends!r:.80}.")
        if start is None:
            start = extends.start if extends else 0
        if artifacts is None:
            artifacts = extends.artifacts if extends else ()
        start, end = self._range(start, end)
        digest = self._chain.digest_at(end - 1) if end > start else ""
        claim = extends.id if extends else None
        artifacts = checked_artifacts(artifacts)
        return ContextEpoch(self.owner, self.name, start, end, digest, artifacts, claim)

    def _repeated(self, message: Message, at: int, length: int) -> Record:
        problem = f"lies beyond its end, {length}"
        if at < length:
            (held,) = self._chain.inspect(at, at + 1)
            if isinstance(held, Link) and held.holds(message):
                return held.record()
            problem = "holds another record"
        raise FeedConflict(
            f"Position {at} of {self._chain} {problem}. Nothing was stored.",
            owner=self.owner,
            position=at,
        )

    def _range(self, start: int, end: int | None) -> tuple[int, int]:
        length = len(self)
        end = length if end is None else end
        if not (type(start) is type(end) is int and 0 <= start <= end <= length):
            message = f"{start!r} to {end!r} is no range of {self._chain}, which ends at {length}."
            raise InvalidArgument(message)
        return start, end


# A lane: the epochs that have been active for one conversation, one after another.


HOST_LANE = ""
"""The lane of `profile.activate`. The stepper has one more for each of its feeds."""

_KIND = "epochs"
_ACTIVATED = "strict.epoch"
_DISPATCHED = "strict.turn"


@dataclass
class History:
    """A lane, folded."""

    owner: str
    length: int = 0
    active_id: str | None = None
    artifacts: Wire = None
    """The active epoch's, which the next one's entry leaves out if they are the same."""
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
            raise altered([id, wire], subject, owner=self.owner)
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
    def __init__(self, ledgers: Ledgers, owner: str, name: str = HOST_LANE) -> None:
        self.owner, self.name = owner, name
        self._ledgers, self._ledger = ledgers, ledger_name(_KIND, owner, name)

    def history(self) -> History:
        history = History(self.owner)
        try:
            for event in self._ledgers.read(self._ledger):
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
            links = chain.covered(epoch)
            if epoch.extends and predecessor:  # Unlike the active one, nobody has checked it.
                chain.matching(predecessor, links[: predecessor.end - epoch.start])
            if is_active or self._append(history, _ACTIVATED, _entry(epoch, history)):
                return

    def bind_turn(self, history: History, epoch: ContextEpoch, turn: str) -> None:
        """Note that the epoch is dispatched for this turn, unless it has been for another."""
        entry = {"epoch": epoch.id, "turn": turn}
        while epoch.id not in history.turns and not self._append(history, _DISPATCHED, entry):
            history = self.history()
        history.check_turn(epoch, turn)

    def _append(self, history: History, namespace: str, data: Wire) -> bool:
        return self._ledgers.append(self._ledger, history.length, namespace, data)


def turn_of(presented: Sequence[Message], *, is_briefed: bool) -> str:
    """Stands for the assistant and tool messages that a graph presents. Empty if it has none.

    A subagent or a plan phase `is_briefed`: it begins with a task that a model wrote, which then
    stands for its turn.
    """
    said = [message for message in presented if message.role in ("assistant", "tool")]
    if is_briefed and not said:
        said = list(presented)
    return digest_of([to_wire(message) for message in said]) if said else ""


def active_owners(ledgers: Ledgers) -> list[str]:
    names = (json.loads(name) for name in ledgers.names() if ledgers.length(name))
    return [owner for kind, owner, lane in names if (kind, lane) == (_KIND, HOST_LANE)]


def _entry(epoch: ContextEpoch, history: History) -> Wire:
    fields = to_wire(epoch)
    artifacts = fields.pop("artifacts", [])
    entry = {"id": epoch.id, "epoch": fields}
    return entry if artifacts == history.artifacts else entry | {"artifacts": artifacts}


# Building a request from the active epoch, or refusing to.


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
