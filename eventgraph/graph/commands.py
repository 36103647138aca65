"""What a node returns to steer the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct


class Send(Struct, frozen=True):
    """Runs `node` later in this step, on the state with `input` written to a private copy."""

    node: str
    input: Mapping[str, Any] = {}


class Command(Struct, frozen=True, kw_only=True):
    """A node's writes, together with where to go and what to fan out."""

    update: Mapping[str, Any] | Sequence[tuple[str, Any]] | None = None
    """A dict of writes, or (channel, value) pairs, which may repeat a channel."""
    goto: str | Sequence[str] | None = None
    """One or several nodes, or END. Replaces this task's edges and condition."""
    sends: Sequence[Send] = ()
