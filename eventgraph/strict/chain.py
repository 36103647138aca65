"""A feed's records as the log holds them: linked when written, and checked whenever read."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.errors import CorruptLog
from eventgraph.log.ledgers import Ledgers
from eventgraph.models.messages import Message
from eventgraph.strict.epochs import ContextEpoch
from eventgraph.strict.errors import EpochError, Redacted, Tampered
from eventgraph.strict.records import Record, Trust
from eventgraph.strict.stored import altered, digest_of, from_wire, ledger_name, to_wire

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
