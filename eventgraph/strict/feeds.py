"""Feeds: the append-only sequences of messages from which a host makes epochs.

Each record's digest covers the digest of the one before it. So an epoch vouches for a whole range
by naming one digest, and a change to any record shows even if the log's own chain was rewritten.
`Feed` is what a host uses, and `Chain` does the linking and checking beneath it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, TypeAlias

from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.errors import CorruptLog, InvalidArgument
from eventgraph.core.events import Extension
from eventgraph.core.limits import check_count
from eventgraph.log.ledgers import Ledgers
from eventgraph.models.messages import Message, Said, as_message
from eventgraph.strict.errors import (
    EpochError,
    FeedConflict,
    Redacted,
    Tampered,
    check_name,
)
from eventgraph.strict.records import (
    Artifact,
    ContextEpoch,
    Record,
    Trust,
    alteration_error,
    checked_artifacts,
    digest_of,
    from_wire,
    ledger_name,
    to_wire,
    trust_of,
)

_NAMESPACE = "strict.record"


class Feed:
    """One owner's append-only sequence of records.

    It holds nothing itself, so any number of OS threads and processes may use one.
    """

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
        return [stored.record() for stored in self._chain.read(*self._range(start, end))]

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
            if isinstance(held, StoredRecord) and held.holds(message):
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


@dataclass
class StoredRecord:
    """A stored record that its digest vouches for. Most readers never need it rebuilt."""

    wire: Wire
    _held: Message | None = None
    """The last object that it was found to hold. A conversation presents the same ones again."""

    @cached_property
    def message(self) -> Message:
        """It is frozen throughout, since every later request has this same object."""
        return from_wire(Message, self.wire["message"], "A record", frozen=True)

    def record(self) -> Record:
        return from_wire(Record, self.wire, "A record")

    def holds(self, message: Message) -> bool:
        if holds := message is self._held or equivalent(self.wire["message"], to_wire(message)):
            self._held = message
        return holds


RecordOrFault: TypeAlias = StoredRecord | EpochError
"""A record, or what is wrong with it."""


class Chain:
    """A feed's records as the log holds them: linked when written, and checked whenever read."""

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
        return StoredRecord(wire).record() if is_stored else None

    def digest_at(self, position: int) -> str:
        """As it was stored, so that the chain goes on past a redacted record."""
        try:
            return str(next(self._ledgers.read(self._ledger, position)).data.get("digest"))
        except CorruptLog:
            raise self._tampered(position) from None

    def inspect(self, start: int, end: int) -> Iterator[RecordOrFault]:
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

    def intact(self, found: Sequence[RecordOrFault]) -> list[StoredRecord]:
        """The records, if all are sound and linked. Tampering is reported before redaction."""
        faults = [each for each in found if isinstance(each, EpochError)]
        for a, b in pairwise(found):
            if (
                type(a) is StoredRecord
                and type(b) is StoredRecord
                and a.wire["digest"] != b.wire["previous"]
            ):
                faults.append(self._tampered(a.wire["position"]))
        if faults:
            raise min(faults, key=lambda fault: isinstance(fault, Redacted))
        return [each for each in found if isinstance(each, StoredRecord)]

    def read(self, start: int, end: int) -> list[StoredRecord]:
        return self.intact(self._found(start, end))

    def covered(self, epoch: ContextEpoch) -> list[StoredRecord]:
        """The epoch's records, read afresh and checked."""
        return self.matching(epoch, self._found(epoch.start, epoch.end))

    def matching(self, epoch: ContextEpoch, found: Sequence[RecordOrFault]) -> list[StoredRecord]:
        """What was found in the epoch's range, if it is what the epoch's digest stands for."""
        records = self.intact(found)
        if (end := epoch.start + len(records)) != epoch.end:
            raise self._tampered(end, "is missing")
        if epoch.digest != (records[-1].wire["digest"] if records else ""):
            raise self._tampered(end - 1, f"is not the one that epoch {epoch.id:.12} ends with")
        return records

    def _found(self, start: int, end: int) -> Sequence[RecordOrFault]:
        """`inspect`, which is quick for sound records that it has met before."""
        try:
            return self._ledgers.reread(self._ledger, self._sound, start, end)
        except (CorruptLog, EpochError):
            return list(self.inspect(start, end))

    def _sound(self, position: int, entry: Extension) -> StoredRecord:
        if isinstance(found := self._inspected(position, entry.data), EpochError):
            raise found
        return found

    def _inspected(self, position: int, wire: Wire) -> RecordOrFault:
        body = {key: value for key, value in wire.items() if key != "digest"}
        if wire.get("digest") != self._digest(body) or wire["position"] != position:
            return alteration_error(wire, self._subject(position), **self._facts(position))
        return StoredRecord(wire)

    def _digest(self, body: Wire) -> str:
        return digest_of([self._owner, self._feed, body])

    def _tampered(self, position: int, problem: str = "has been changed or removed") -> Tampered:
        return Tampered(f"{self._subject(position)} {problem}.", **self._facts(position))

    def _subject(self, position: int) -> str:
        return f"Record {position} of {self}"

    def _facts(self, position: int) -> dict[str, Any]:
        return {"owner": self._owner, "feed": self._feed, "position": position}
