"""`Feed`: one owner's append-only sequence of records."""

from collections.abc import Iterable

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.options import check_count
from eventgraph.log.ledgers import Ledgers
from eventgraph.models.channel import Said, as_message
from eventgraph.models.messages import Message
from eventgraph.strict.chain import Chain, Link
from eventgraph.strict.checks import check_name
from eventgraph.strict.epochs import Artifact, ContextEpoch, checked_artifacts
from eventgraph.strict.errors import FeedConflict
from eventgraph.strict.records import Record, Trust, trust_of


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
