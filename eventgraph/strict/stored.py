"""The stored form of the runtime's data, and the digests that vouch for it."""

from hashlib import sha256
from typing import Any, TypeVar

import msgspec

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, to_json
from eventgraph.core.redacted import REDACTED
from eventgraph.strict.errors import EpochError, Redacted, Tampered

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


def from_wire(kind: type[T], wire: Wire, subject: str, **facts: Any) -> T:
    try:
        value: T = shape_of(kind).decode(wire, Reading())
    except Mismatch:
        raise altered(wire, subject, **facts) from None
    return value


def digest_of(wire: Wire) -> str:
    return sha256(_canonical(wire)).hexdigest()


def bears_redaction(wire: Wire) -> bool:
    return _REDACTED in to_json(wire)


def altered(wire: Wire, subject: str, **facts: Any) -> EpochError:
    """The error for data that its digest no longer vouches for, though the log's chain is whole."""
    if bears_redaction(wire):
        return Redacted(f"{subject} has been redacted.", **facts)
    return Tampered(f"{subject} has been changed since it was stored.", **facts)


def ledger_name(kind: str, owner: str, name: str) -> str:
    """No two owners share one, whatever their names hold."""
    return to_json([kind, owner, name]).decode()
