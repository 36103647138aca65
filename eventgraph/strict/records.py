"""The strict runtime's values. No I/O.

A `Record` is a message with a trust class and a place in a feed's hash chain. A `ContextEpoch` is
a range of records with the host's `Artifact`s around them: exactly what a model may be sent.
"""

from collections.abc import Iterable
from enum import StrEnum
from hashlib import sha256
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import REDACTED, Mismatch, Reading, Wire, to_json
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.limits import listed
from eventgraph.core.showing import bounded
from eventgraph.models.messages import Message, Role
from eventgraph.strict.errors import EpochError, Redacted, Tampered, check_name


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


@bounded
class Record(Struct, frozen=True):
    position: int
    """Counts from 0."""
    trust: Trust
    message: Message
    previous: str
    """The digest of the record before it. Empty for the first."""
    digest: str
    """The digest of the other fields, the owner and the feed's name."""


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


# Epochs.


Kind = Literal["instruction", "document", "constraint"]


@bounded
class Artifact(Struct, frozen=True):
    """Text that the host places around an epoch's records."""

    name: str
    text: str
    kind: Kind = "instruction"

    def __post_init__(self) -> None:
        check_name("An artifact's name", self.name)
        if not isinstance(self.text, str):
            raise InvalidArgument(f"Artifact {self.name!r} holds text, not {self.text!r:.80}.")
        if self.kind not in (kinds := get_args(Kind)):
            raise InvalidArgument(f"{self.kind!r} is no kind. {suggest(self.kind, kinds)}")


@bounded
class ContextEpoch(Struct, frozen=True):
    """The records of a feed from `start` up to, but not including, `end`, and their artifacts."""

    owner: str
    feed: str
    start: int
    end: int
    digest: str
    """The digest of the last of those records, which covers them all. Empty if there are none."""
    artifacts: tuple[Artifact, ...] = ()
    extends: str | None = None
    """The id of the epoch that this one claims to extend."""

    def __post_init__(self) -> None:
        force_setattr(self, "artifacts", checked_artifacts(self.artifacts))

    @property
    def id(self) -> str:
        """The hash of all its fields."""
        return digest_of(to_wire(self))


def checked_artifacts(artifacts: Iterable[Artifact]) -> tuple[Artifact, ...]:
    checked = listed("artifacts", artifacts)
    if not all(isinstance(artifact, Artifact) for artifact in checked):
        raise InvalidArgument("`artifacts` is a list of Artifact(name, text, kind).")
    if len(set(names := [artifact.name for artifact in checked])) < len(names):
        raise InvalidArgument(f"Each artifact needs a name of its own, but these are {names}.")
    return checked


def messages_of(epoch: ContextEpoch, records: Iterable[Message]) -> tuple[Message, ...]:
    """Instructions, documents, the records, constraints. Receipts depend on this exact layout."""

    def of(kind: Kind) -> list[Artifact]:
        return [artifact for artifact in epoch.artifacts if artifact.kind == kind]

    return (
        *(Message("system", each.text) for each in of("instruction")),
        *(Message("user", f"[Document: {each.name}]\n{each.text}") for each in of("document")),
        *records,
        *(Message("system", each.text) for each in of("constraint")),
    )


def extension_problem(epoch: ContextEpoch, predecessor: ContextEpoch) -> str | None:
    """Why `epoch` is no extension of `predecessor`, if it is none."""
    conditions = {
        "it names another epoch": epoch.extends == predecessor.id,
        "the owner differs": epoch.owner == predecessor.owner,
        "the feed differs": epoch.feed == predecessor.feed,
        "it starts elsewhere": epoch.start == predecessor.start,
        "it ends no later": epoch.end > predecessor.end,
        "the artifacts or their order differ": epoch.artifacts == predecessor.artifacts,
    }
    return next((problem for problem, holds in conditions.items() if not holds), None)


def check_claim(epoch: ContextEpoch, predecessor: ContextEpoch | None) -> None:
    """Raise `EpochError` unless `epoch` extends `predecessor`, as it claims."""
    problem = (
        extension_problem(epoch, predecessor)
        if predecessor
        else "there is none to check it against"
    )
    if problem:
        raise EpochError(
            f"Epoch {epoch.id:.12} claims to extend {epoch.extends:.12}, but {problem}. Pass the "
            "right predecessor, or make an epoch without `extends`. The active epoch stays.",
            owner=epoch.owner,
            feed=epoch.feed,
        )


# The stored form of these values, and the digests that vouch for it.


T = TypeVar("T")

_REDACTED = REDACTED.encode()
_canonical = msgspec.json.Encoder(order="sorted").encode


def to_wire(value: object) -> Wire:
    """Raises `InvalidValue` for what the log cannot hold exactly."""
    kind = type(value)
    try:
        return shape_of(kind).encode(value)
    except Mismatch as mismatch:
        raise mismatch.error(f"The {kind.__name__}") from None


def from_wire(kind: type[T], wire: Wire, subject: str, *, frozen: bool = False, **facts: Any) -> T:
    try:
        value: T = shape_of(kind).decode(wire, Reading(frozen=frozen))
    except Mismatch:
        raise alteration_error(wire, subject, **facts) from None
    return value


def digest_of(wire: Wire) -> str:
    return sha256(_canonical(wire)).hexdigest()


def is_redacted(wire: Wire) -> bool:
    return _REDACTED in to_json(wire)


def alteration_error(wire: Wire, subject: str, **facts: Any) -> EpochError:
    """The error for data that its digest no longer vouches for, though the log's chain is whole."""
    if is_redacted(wire):
        return Redacted(f"{subject} has been redacted.", **facts)
    return Tampered(f"{subject} has been changed since it was stored.", **facts)


def ledger_name(kind: str, owner: str, name: str) -> str:
    """No two owners share one, whatever their names hold."""
    return to_json([kind, owner, name]).decode()
