"""The vocabulary of stored values: tags, equality, and what a conversion can report."""

import reprlib
from typing import Any, TypeAlias

import msgspec

from eventgraph.core.errors import InvalidValue, ValueTooLarge

Wire: TypeAlias = Any
"""JSON data, never changed once built. `{"$": tag, "v": data}` stands for what JSON lacks."""

TAG = "$"
NAMED = "as"
"""The tag of `[name, data]`, which picks one of several declared types. Nothing is imported."""

DEPTH_MAX = 128
"""Deep enough for real data, and shallow enough that every reader's stack copes."""

to_json = msgspec.json.Encoder().encode
_to_sorted_json = msgspec.json.Encoder(order="sorted").encode


def tagged(tag: str, data: Wire) -> Wire:
    return {TAG: tag, "v": data}


def tag_of(wire: Wire) -> str | None:
    return wire.get(TAG) if type(wire) is dict else None


def identical(a: Wire, b: Wire) -> bool:
    """Whether both are stored alike. Unlike `==`, this tells 1 from 1.0 and True."""
    return a is b or (a == b and to_json(a) == to_json(b))


def equivalent(a: Wire, b: Wire) -> bool:
    """Like `identical`, but the order of a dict's keys does not count."""
    return a is b or _to_sorted_json(a) == _to_sorted_json(b)


class Reading:
    """How one wire value is being read, and what the reading found."""

    __slots__ = ("frozen", "lax", "shareable")

    def __init__(self, *, frozen: bool = False, lax: bool = False) -> None:
        self.frozen = frozen
        """Build frozen lists and dicts."""
        self.lax = lax
        """The data came from outside: take JSON's spellings (text for a date), and validate."""
        self.shareable = True
        """Cleared once a set or a mutable class has been built."""


class Mismatch(Exception):
    """A value does not fit. Containers add their part of the path as this passes them."""

    path = ""

    def within(self, step: str) -> "Mismatch":
        self.path = step + self.path
        return self

    def error(self, subject: str, **facts: Any) -> InvalidValue:
        """The public error, where `subject` says whose value it was."""
        where = f" at {self.path}" if self.path else ""
        return InvalidValue(f"{subject} is invalid{where}: {self}.", path=self.path, **facts)


class WrongType(Mismatch):
    """Takes the expected type's name and the value. Unions raise many, so the text is lazy."""

    def __str__(self) -> str:
        expected, value = self.args[:2]
        kind = type(value).__name__.removeprefix("Frozen")
        if isinstance(value, list | dict):
            kind = kind.lower()
        if kind == expected:
            return f"expected {expected}, got another class of that name. Define it only once"
        simple = isinstance(value, str | float | bool) or (type(value) is int and abs(value) < 1e99)
        got = "None" if value is None else f"{kind} {reprlib.repr(value)}" if simple else kind
        return f"expected {expected}, got {got}"


class Misspelled(WrongType):
    """Also takes advice on how JSON spells the expected type."""

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.args[2]}"


class Declined(Mismatch):
    """An `Accepting` function has said, in the user's terms, why it does not take the value."""


class PastLimit(Mismatch):
    """Takes the limit."""

    complaint: str

    def error(self, subject: str, **facts: Any) -> InvalidValue:
        (limit,) = self.args
        message = f"{subject} {self.complaint.format(limit)}"
        return ValueTooLarge(message, path=self.path, limit=limit, **facts)


class TooDeep(PastLimit):
    complaint = "contains itself, or is nested more than {} deep. Flatten it."


class TooLarge(PastLimit):
    complaint = (
        "is larger than {:,} bytes. Keep it in a file and store the path, or raise the graph's "
        "Limits(value_size=...)."
    )


def deeper(depth: int) -> int:
    """The depth of a container's items."""
    if depth >= DEPTH_MAX:
        raise TooDeep(DEPTH_MAX)
    return depth + 1
