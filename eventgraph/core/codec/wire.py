"""The stored form of values, and the vocabulary that every conversion shares.

JSON data is stored as it is, and anything else as `{"$": tag, "v": data}`. This module has those
tags and the spelling of each scalar, the `Mismatch`es that a conversion raises, the read-only lists
and dicts that state is read into, and the mark that redaction leaves.
"""

import re
import reprlib
import sys
from base64 import b64encode
from binascii import a2b_base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, NoReturn, TypeAlias
from uuid import UUID

import msgspec

from eventgraph.core.errors import FrozenState, InvalidValue, ValueTooLarge

Wire: TypeAlias = Any
"""JSON data, never changed once built. `{"$": tag, "v": data}` stands for what JSON lacks."""

TAG = "$"
NAMED = "as"
"""The tag of `[name, data]`, which picks one of several declared types. Nothing is imported."""
MODEL = "model"
"""The tag of `{"fields": data, ...}`: a pydantic model, with lists of field names as notes."""
BORROWED = "borrowed"
"""The tag of `[items, channel, start, stop, items]`: a list with a channel's slice inside it."""
STAND_IN = "large"
"""The tag of a text that stands for large bytes or data in an outline. No whole value has it."""

DEPTH_MAX = 128
"""How deeply a value may nest: enough for real data, and little enough for any reader's stack."""

to_json = msgspec.json.Encoder().encode
_to_sorted_json = msgspec.json.Encoder(order="sorted").encode


def tagged(tag: str, data: Wire) -> Wire:
    return {TAG: tag, "v": data}


def tag_of(wire: Wire) -> str | None:
    return wire.get(TAG) if type(wire) is dict else None


def identical(a: Wire, b: Wire) -> bool:
    """Whether both are stored alike. Unlike `==`, this tells 1 from 1.0 and True."""
    return a is b or (a == b and (type(a) is str or to_json(a) == to_json(b)))


def equivalent(a: Wire, b: Wire) -> bool:
    """Like `identical`, but the order of a dict's keys does not count."""
    return a is b or _to_sorted_json(a) == _to_sorted_json(b)


# The scalars that JSON lacks


_ESCAPED = re.compile(r"(?:[^\\]++|\\[\\nrtxuU])*+")


class Scalar(NamedTuple):
    """A type's tag, and the functions from a value to its stored data and back."""

    tag: str
    type: type
    write: Callable[[Any], Wire]
    read: Callable[[Wire], Any]


def _write_clock(value: datetime | time) -> Wire:
    """ISO text, or `[text, details]` for what ISO leaves out."""
    from zoneinfo import ZoneInfo  # Slow to import, and rarely needed.

    details: dict[str, Wire] = {"fold": 1} if value.fold else {}
    zone = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        details["zone"] = zone.key
    elif zone is not None:
        offset = zone.utcoffset(None)
        if offset is None:
            raise Mismatch("its time zone cannot be stored; use zoneinfo.ZoneInfo(key)")
        if zone.tzname(None) != timezone(offset).tzname(None):
            details["name"] = zone.tzname(None)
        if offset and abs(offset) < timedelta(seconds=1):  # `fromisoformat` may read it as UTC.
            raise Mismatch("a time zone less than a second from UTC cannot be stored")
    return [value.isoformat(), details] if details else value.isoformat()


def _read_clock(kind: type[datetime] | type[time], data: Wire) -> datetime | time:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    details: dict[str, Wire]
    text, details = data if type(data) is list else [data, {}]
    value = kind.fromisoformat(text).replace(fold=details.get("fold", 0))
    if "zone" in details:
        try:
            return value.replace(tzinfo=ZoneInfo(details["zone"]))
        except ZoneInfoNotFoundError:
            return value  # A log must open on any machine. The offset keeps the instant.
    if details.get("name") is not None and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset, details["name"]))
    return value


def _unescape(data: str) -> str:
    if not _ESCAPED.fullmatch(data):  # The codec would only warn, and guess.
        raise ValueError("it has an unknown escape")
    return data.encode("ascii").decode("unicode_escape")


SCALARS = (
    Scalar("int", int, hex, lambda data: int(data, 16)),
    Scalar("float", float, repr, float),
    Scalar("str", str, lambda value: value.encode("unicode_escape").decode(), _unescape),
    Scalar(
        "bytes",
        bytes,
        lambda value: b64encode(value).decode(),
        partial(a2b_base64, strict_mode=True),
    ),
    Scalar("datetime", datetime, _write_clock, lambda data: _read_clock(datetime, data)),
    Scalar("time", time, _write_clock, lambda data: _read_clock(time, data)),
    Scalar("date", date, date.isoformat, date.fromisoformat),
    Scalar(
        "timedelta",
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda data: timedelta(*data),
    ),
    Scalar("decimal", Decimal, str, Decimal),
    Scalar("uuid", UUID, str, UUID),
    Scalar("path", type(Path()), str, Path),
    Scalar("posix_path", PurePosixPath, str, PurePosixPath),
    Scalar("windows_path", PureWindowsPath, str, PureWindowsPath),
)
BY_TYPE = {scalar.type: scalar for scalar in SCALARS}
BY_TAG = {scalar.tag: scalar for scalar in SCALARS}


def without_numpy(value: Any) -> Any:
    """The plain value that equals a scalar of numpy's, if there is one. Else `value` itself."""
    numpy = sys.modules.get("numpy")  # Whoever has such a scalar has imported it.
    if not (numpy and isinstance(value, numpy.generic)):
        return value
    item, family = value.item(), value.dtype.kind
    if family in "mM":  # A time in nanoseconds gives an int, and "not a time" gives None.
        return item if isinstance(item, date | timedelta) else value
    return item if family in "biufSU" and type(item) in (bool, int, float, bytes, str) else value


def class_name(value: object) -> str:
    """The name of a value's class. One of numpy's says so, since it may be called `bool`."""
    kind = type(value)
    return f"numpy.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__


# Conversions, and how they fail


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
        kind = class_name(value)
        if isinstance(value, FrozenList | FrozenDict):
            kind = "list" if isinstance(value, list) else "dict"
        if kind == expected:
            return f"expected {expected}, got another class of that name. Define it only once"
        simple = isinstance(value, str | float | bool) or (type(value) is int and abs(value) < 1e99)
        got = "None" if value is None else f"{kind} {reprlib.repr(value)}" if simple else kind
        return f"expected {expected}, got {got}"


class Misspelled(WrongType):
    """A `WrongType` whose third argument says how JSON spells the expected type."""

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.args[2]}"


class Declined(Mismatch):
    """An `Accepting` function has said, in the user's terms, why it does not take the value."""


class _PastLimit(Mismatch):
    """A value goes past a limit, which is this error's one argument."""

    complaint: str

    def error(self, subject: str, **facts: Any) -> InvalidValue:
        (limit,) = self.args
        message = f"{subject} {self.complaint.format(limit)}"
        return ValueTooLarge(message, path=self.path, limit=limit, **facts)


class TooDeep(_PastLimit):
    complaint = "contains itself, or is nested more than {} deep. Flatten it."


class TooLarge(_PastLimit):
    complaint = (
        "is larger than {:,} bytes. Keep it in a file and store the path, or raise the graph's "
        "Limits(value_size=...)."
    )


def deeper(depth: int) -> int:
    """The depth of a container's items."""
    if depth >= DEPTH_MAX:
        raise TooDeep(DEPTH_MAX)
    return depth + 1


# Read-only lists and dicts, which still are `list` and `dict` to other libraries


def _refusal(kind: str, example: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise FrozenState(
            f"This {kind} is part of the state, which changes only through the log. "
            f"Return the change from the node instead, as in `return {example}`, "
            f"or work on a copy: `{kind}(value)`."
        )

    return refuse


class FrozenList(list[Any]):
    """A read-only list. Slices, sums and copies of it are ordinary lists."""

    __slots__ = ()
    _refuse: Any = _refusal("list", '{"channel": [item]}')
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A read-only dict. Unions and copies of it are ordinary dicts."""

    __slots__ = ()
    _refuse: Any = _refusal("dict", '{"channel": value}')
    update = setdefault = pop = popitem = clear = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


# Redacted text


REDACTED = "[REDACTED]"
"""What stands in a stored string where a secret, or a piece of one, stood."""
REDACTION_NAMESPACE = "eventgraph.redaction"
"""The namespace of the extension event that a redaction adds to each thread that it changed."""


def stands_for(stored: Any, text: Any) -> bool:
    """Whether `stored` is `text` with some spans redacted. Both are strings, or both bytes."""
    first, *middle = stored.split(REDACTED if isinstance(stored, str) else REDACTED.encode())
    if not middle:
        return False
    last, position = middle.pop(), len(first)
    for piece in middle:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return bool(text.startswith(first) and text[position:].endswith(last))
