"""Epochs: exactly what a model may be sent. No I/O."""

from collections.abc import Iterable
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from eventgraph.agents.checks import listed
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.models.messages import Message
from eventgraph.strict.checks import check_name
from eventgraph.strict.errors import EpochError
from eventgraph.strict.stored import digest_of, to_wire

Kind = Literal["instruction", "document", "constraint"]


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


class ContextEpoch(Struct, frozen=True):
    """The records of a feed from `start` up to, but not including, `end`, and their artifacts."""

    owner: str
    feed: str
    start: int
    end: int
    digest: str
    """Of the last of those records, and so of them all. Empty if there are none."""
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


def obstacle(epoch: ContextEpoch, predecessor: ContextEpoch) -> str | None:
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
    problem = obstacle(epoch, predecessor) if predecessor else "there is none to check it against"
    if problem:
        raise EpochError(
            f"Epoch {epoch.id:.12} claims to extend {epoch.extends:.12}, but {problem}. Pass the "
            "right predecessor, or make an epoch without `extends`. The active epoch stays.",
            owner=epoch.owner,
            feed=epoch.feed,
        )
